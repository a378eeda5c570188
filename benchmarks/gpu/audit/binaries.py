"""Builds a variant for a GPU, and counts what is in its machine code."""

import ast
import hashlib
import inspect
import json
import re
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cache
from typing import NamedTuple

import triton
from triton._C.libtriton import get_cache_invalidating_env_vars
from triton.backends.compiler import GPUTarget

from fuseline.runtime.build import cache as disk
from fuseline.runtime.triton import build as building
from fuseline.runtime.triton.build import Variant

_INSTRUCTION = re.compile(r"^\s*/\*([0-9a-f]{4,})\*/\s+(@!?U?P\w+\s+)?([A-Z][\w.]*)([^;]*);", re.MULTILINE)
_MAIN_WORK = ("LDG", "LDGSTS", "UTMALDG", "HMMA", "HGMMA")  # loads from global memory, and tensor cores
# These two are counted in the PTX, where each stands for at least one instruction of the machine.
_TENSOR_CORE = re.compile(r"\b(?:mma\.sync|wgmma\.mma_async)\S*\.(?:b?f16|tf32)\b")
_ASYNCHRONOUS_LOAD = re.compile(r"\bcp\.async\.(?:ca|cg|bulk\S*)\.shared\S*\.global")
_SPILL_SLOT = re.compile(r"\[R1(\+0x[0-9a-f]+)?\]")  # an array in local memory has a computed address


@dataclass(frozen=True)
class Binary:
    """The counts are of instructions in the code, however often they run."""

    registers: int  # of one thread
    shared_bytes: int
    spills: int  # stores and loads
    spills_in_loops: int  # only loops that read global memory or use tensor cores count
    tensor_core: int
    asynchronous_loads: int
    wide_products: int  # uses of `tl.dot` on float32 or float64


class Instruction(NamedTuple):
    op: str  # without its modifiers
    operands: str
    is_conditional: bool


def standalone(variant: Variant) -> Variant:
    """The variant's function alone, under a fixed name, so that equal functions are built once."""
    header, functions = _parts(variant.source)
    body = functions[variant.name].replace(f"def {variant.name}(", "def kernel(", 1)
    return replace(variant, source=f"{header}\n\n{body}\n", name="kernel")


def examine(variant: Variant, architecture: str) -> Binary:
    """The result is cached by all that decides the binary, so it outlasts other changes to Fuseline."""
    setting = (variant, variant.function.cache_key, architecture, _recipe())
    entry = disk.path("audit", hashlib.sha256(repr(setting).encode()).hexdigest()[:40])
    stored = disk.produce(entry, lambda: json.dumps(asdict(_read(variant, architecture))).encode())
    return Binary(**json.loads(stored))


def _read(variant: Variant, architecture: str) -> Binary:
    kernel = building.build_anew(variant, GPUTarget("cuda", int(architecture.removeprefix("sm_")), 32))
    registers, stack_bytes = building.resources(kernel)
    assert registers, "cuobjdump did not tell the registers"
    # Disassembling takes longer than most builds, and without a stack nothing can be spilled.
    code = _disassembled(kernel.asm["cubin"]) if stack_bytes else {}
    spills = {
        at for at, (op, operands, _) in code.items() if op in ("STL", "LDL") and _SPILL_SLOT.search(operands)
    }
    return Binary(
        registers,
        kernel.metadata.shared,
        len(spills),
        len(spills & main_loops(code)) if spills else 0,
        len(_TENSOR_CORE.findall(kernel.asm["ptx"])),
        len(_ASYNCHRONOUS_LOAD.findall(kernel.asm["ptx"])),
        len(re.findall(r"tt\.dot .*: tensor<[\dx]+xf(?:32|64)> \*", kernel.asm["ttir"])),
    )


def _disassembled(cubin: bytes) -> dict[int, Instruction]:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-sass", file.name]
        listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    code = {
        int(address, 16): Instruction(op.partition(".")[0], operands, bool(predicate))
        for address, predicate, op, operands in _INSTRUCTION.findall(listing)
    }
    assert code, f"cuobjdump printed something unexpected:\n{listing[:1000]}"
    return code


def main_loops(code: Mapping[int, Instruction]) -> set[int]:
    """The addresses in the loops that read global memory or use tensor cores.

    A branch backwards need not close a loop: it may return from a rare path at the end of the function.
    """
    addresses = sorted(code)
    successors: dict[int, list[int]] = {at: [] for at in addresses}
    predecessors: dict[int, list[int]] = {at: [] for at in addresses}
    for at, following in zip(addresses, [*addresses[1:], None], strict=True):
        op, operands, is_conditional = code[at]
        goes_on = is_conditional or op not in ("BRA", "EXIT", "RET") or "," in operands
        targets = [following] if goes_on else []
        targets += [int(operands.split()[-1], 16)] if op == "BRA" else []
        for target in filter(code.__contains__, targets):
            successors[at].append(target)
            predecessors[target].append(at)
    found: set[int] = set()
    for head in {target for at in addresses for target in successors[at] if target <= at}:
        loop = _reached(head, successors) & _reached(head, predecessors)
        if any(code[at].op in _MAIN_WORK for at in loop):
            found |= loop
    return found


def _reached(start: int, edges: Mapping[int, Sequence[int]]) -> set[int]:
    """The addresses that are one or more edges away."""
    found: set[int] = set()
    waiting = list(edges[start])
    while waiting:
        if (at := waiting.pop()) not in found:
            found.add(at)
            waiting += edges[at]
    return found


@cache
def _parts(source: str) -> tuple[str, dict[str, str]]:
    """A module's imports, and the text of its functions by name."""
    lines, statements = source.splitlines(), ast.parse(source).body
    functions = {
        node.name: "\n".join(lines[node.decorator_list[0].lineno - 1 : node.end_lineno])
        for node in statements
        if isinstance(node, ast.FunctionDef)
    }
    return "\n".join(
        ast.unparse(node) for node in statements if not isinstance(node, ast.FunctionDef)
    ), functions


@cache
def _recipe() -> str:
    """All the code that builds and reads binaries, with the settings that change Triton's output."""
    settings = (triton.__version__, sorted(get_cache_invalidating_env_vars().items()))
    return inspect.getsource(building) + inspect.getsource(sys.modules[__name__]) + repr(settings)
