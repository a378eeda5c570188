"""A kernel as a Python module of Triton functions, with the data that says how to launch them.

Each function takes the kernel's parameters, then its symbols, then what is fixed when it is built.
"""

import re
from collections.abc import Sequence
from functools import lru_cache

from fuseline.codegen.triton.attention import emit_attention
from fuseline.codegen.triton.library import library_calls
from fuseline.codegen.triton.loops import emit_loops
from fuseline.codegen.triton.matmul import emit_matmul
from fuseline.codegen.triton.tiling import plan
from fuseline.ir import sizes
from fuseline.ir.buffers import Buffer
from fuseline.ir.index import Atom, Axis, Index, Indirect, Quotient, volume
from fuseline.ir.kernels import Body, Nest
from fuseline.plan.triton import Function, Library, Module, Phase, Pointer

_IMPORTS = """\
import triton
import triton.language as tl
from triton.language.extra import libdevice

from fuseline.runtime.triton import helpers as fl
from fuseline.runtime.triton.helpers import ceil_div
"""


@lru_cache(maxsize=1 << 10)
def emit(body: Body, name: str, deterministic: bool) -> Module:
    """The name is for profilers. `deterministic` forbids atomics, as it does in PyTorch."""
    emitter = _Emitter(body, deterministic)
    stem = f"fuseline_{re.sub('[^a-z0-9]+', '_', name.lower())}"
    phases = tuple(
        emitter.phase(f"{stem}_{at}" if len(body.phases) > 1 else stem, nest, body.parameters)
        for at, nest in enumerate(body.phases)
    )
    return Module("\n\n".join(emitter.parts), tuple(body.symbols), phases)


class _Emitter:
    def __init__(self, body: Body, deterministic: bool) -> None:
        self.symbols, self.deterministic = body.symbols, deterministic
        self.parts = [_IMPORTS]

    def phase(self, name: str, nest: Nest, parameters: Sequence[Buffer]) -> Phase:
        if nest.attends:
            functions = [emit_attention(name, nest)]
        elif nest.contracts:
            functions = [emit_matmul(name, nest)]
        else:
            planned = plan(nest, self.deterministic)
            nest, functions = planned.nest, emit_loops(name, planned)
        for function, lines in functions:
            self._define(function, parameters, lines)
        reaches = [sizes.text(volume(axes)) for axes in (nest.outer, nest.inner)]
        reaches += [_reach(form) for index in nest.indices for form in index.linear_forms()]
        return Phase(
            tuple(_pointer(each, nest) for each in parameters),
            tuple(function for function, _ in functions),
            f"max([{', '.join(dict.fromkeys(reaches + self.symbols))}])",
            self._library(name, nest, parameters) if nest.contracts and not nest.attends else None,
        )

    def _library(self, name: str, nest: Nest, parameters: Sequence[Buffer]) -> Library | None:
        if (calls := library_calls(nest, parameters)) is None:
            return None
        products, temporaries, rest = calls
        epilogue = self.phase(f"{name}_epilogue", rest, [*parameters, *temporaries]) if rest.stores else None
        return Library(tuple(products), epilogue)

    def _define(self, function: Function, parameters: Sequence[Buffer], lines: Sequence[str]) -> None:
        fixed = [name for name, _ in function.tilings[0].blocks]
        fixed += ["INDEX", *(["PRECISION"] if function.has_precision else [])]
        arguments = [*(each.name for each in parameters), *self.symbols]
        arguments += [f"{name}: tl.constexpr" for name in fixed]
        head = f"@triton.jit\ndef {function.name}({', '.join(arguments)}):"
        self.parts.append("\n    ".join([head, *lines]) + "\n")


def _pointer(buffer: Buffer, nest: Nest) -> Pointer:
    written = [_reach(store.address) for store in nest.stores if store.buffer is buffer]
    return Pointer(buffer.dtype, f"1 + max([{', '.join(written)}])" if written else None)


def _reach(index: Index) -> str:
    """Python for a bound on the magnitude of an index, and of each partial sum in it."""
    terms = [f"{_magnitude(factor)} * {_atom_reach(atom)}" for atom, factor in index.terms]
    return " + ".join([*terms, _magnitude(index.offset)])


def _atom_reach(atom: Atom) -> str:
    if isinstance(atom, Quotient):
        return f"ceil_div({_reach(atom.dividend)}, {sizes.text(atom.divisor)})"
    if isinstance(atom, Axis | Indirect):
        return sizes.text(atom.extent if isinstance(atom, Axis) else atom.bound)
    return sizes.text(atom.divisor)


def _magnitude(size: sizes.Size) -> str:
    return str(abs(size)) if isinstance(size, int) else f"abs({sizes.text(size)})"
