"""Writes the tables that describe a saved model to its runner (see native/saved/tables.h)."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import cast

import torch

from fuseline.compiler.export.declaration import Condition, Declaration
from fuseline.compiler.export.interface import Input
from fuseline.compiler.export.shapes import extent_of
from fuseline.compiler.export.variants import Variant
from fuseline.errors import Requirement, Unsupported, fault_error
from fuseline.native.constants import DIVISION_BY_ZERO, INDEX_OUT_OF_RANGE
from fuseline.plan import encoding
from fuseline.plan.encoding import Address, Encoder, Function
from fuseline.plan.plan import Layout, Plan, Run
from fuseline.plan.program import Program
from fuseline.target import Cpu

_NO_PLAN = Plan(inputs=(), sizes={}, tensors={}, written=frozenset(), steps=(), outputs=())


def output_layouts(program: Program) -> list[Layout]:
    return [program.plan.tensors[output.name] for output in program.plan.outputs]


class Tables:
    def __init__(self, cpu: Cpu, inputs: Sequence[Input]) -> None:
        self._cpu, self._inputs = cpu, inputs
        self.functions: dict[str, set[str]] = {}  # the names that each library's source defines
        self._definitions: list[str] = []
        self._variants: list[str] = []
        self._longest_frame = 0

    def add(self, variant: Variant, offsets: Mapping[str, int]) -> None:
        """`offsets` says where its weights lie in their file."""
        program = variant.programs[self._cpu]
        plan, encoder = program.plan, Encoder(program.plan)
        fits = encoder.slot(variant.fits)
        steps = [self._array(encoder.step_code(cast(Run, step), program.phases_of)) for step in plan.steps]
        given = plan.inputs[len(variant.trace.weights) :][: len(self._inputs)]
        addresses = [encoder.address(Address(buffer.name)) for buffer in (*given, *plan.outputs)]
        extents = [encoder.slot(extent) for layout in output_layouts(program) for extent in layout.shape]
        weights = (f"{{{encoder.address(Address(name))}, {offset}}}" for name, offset in offsets.items())
        linked = [
            f"{{{slot}, {self._linked(program.libraries[of.library], of.name)}}}"
            for of, slot in encoder.addresses.items()
            if isinstance(of, Function)
        ]
        parts = (
            *(fits, self._array(addresses), self._array(extents)),
            *(self._list("Placed", weights), self._list("Linked", linked), self._list("i64* const", steps)),
        )
        self._variants.append(f"{{{self._sizes(encoder)}, {', '.join(map(str, parts))}}}")

    def source(self, declared: Declaration, outputs: Sequence[Layout], weight_bytes: int) -> str:
        encoder = Encoder(_NO_PLAN)
        conditions = [_condition(condition, encoder) for condition in declared.conditions()]
        sizes = self._sizes(encoder)
        bits = (*(requirement.bit for requirement in Requirement), INDEX_OUT_OF_RANGE, DIVISION_BY_ZERO)
        fields = (
            _text(self._cpu.name),
            self._list("char* const", map(_text, self._cpu.features)),
            f"{weight_bytes}, {self._longest_frame}",
            self._list(
                "TensorType",
                (_type(given.name, given.example.dtype, given.example.dim()) for given in self._inputs),
            ),
            self._list(
                "TensorType",
                (_type("", getattr(torch, layout.dtype), len(layout.shape)) for layout in outputs),
            ),
            sizes,
            self._list("Condition", conditions),
            self._list("Variant", self._variants),
            self._list("Fault", (f"{{{bit}, {_text(str(fault_error(bit)))}}}" for bit in bits)),
        )
        head = f'{encoding.declarations()}#include "saved/model.cpp"\n'
        return "\n".join([head, *self._definitions, f"const Tables tables{{{', '.join(fields)}}};\n"])

    def units(self) -> Iterable[str]:
        """Each library's source, such that they can be linked into one without any name meeting another."""
        for at, (source, names) in enumerate(self.functions.items()):
            # A namespace does not hide `extern "C"` functions, some of which only their source calls.
            exported = names.union(re.findall(r"FL_EXPORT void (\w+)", source))
            renames = "".join(f"#define {name} unit{at}_{name}\n" for name in sorted(exported))
            yield f"{renames}#define FL_LINKED\nnamespace unit{at} {{\n{source}\n}}\n"

    def _linked(self, source: str, name: str) -> str:
        names = self.functions.setdefault(source, set())
        symbol = f"unit{list(self.functions).index(source)}_{name}"
        if name not in names:
            names.add(name)
            self._definitions.append(f'extern "C" void {symbol}();')
        return symbol

    def _sizes(self, encoder: Encoder) -> str:
        """Call it last, as it fixes the frame."""
        places = ((at, dim) for at, given in enumerate(self._inputs) for dim in range(given.example.dim()))
        extents = [encoder.slot(extent_of(*place)) for place in places]
        if encoder.lacking:
            raise Unsupported(f"Cannot export the model, as it computes a size with {encoder.lacking}.")
        self._longest_frame = max(self._longest_frame, len(encoder.frame))
        parts = self._list("i64", encoder.frame), self._array(extents), self._array(encoder.size_code)
        return f"{{{', '.join(parts)}}}"

    def _array(self, words: Iterable[int]) -> str:
        return self._define("i64", [str(int(word)) for word in words])

    def _list(self, kind: str, items: Iterable[object]) -> str:
        texts = list(map(str, items))
        return f"{{{self._define(kind, texts)}, {len(texts)}}}"

    def _define(self, kind: str, items: Sequence[str]) -> str:
        if not items:
            return "nullptr"
        name = f"table{len(self._definitions)}"
        self._definitions.append(f"static const {kind} {name}[] = {{{', '.join(items)}}};")
        return name


def _condition(condition: Condition, encoder: Encoder) -> str:
    expected = -1 if condition.expected is None else encoder.slot(condition.expected)
    slots = f"{encoder.slot(condition.holds)}, {encoder.slot(condition.found)}, {expected}"
    return f"{{{slots}, {_text(condition.before)}, {_text(condition.after)}}}"


def _type(name: str, dtype: torch.dtype, rank: int) -> str:
    return f"{{{_text(name)}, {_text(str(dtype).removeprefix('torch.'))}, {rank}}}"


def _text(text: str) -> str:
    """A string literal. The user's names go into it byte by byte, so that they stay text."""
    data = text.encode(errors="backslashreplace")
    return (
        '"'
        + "".join(
            chr(byte) if chr(byte).isascii() and chr(byte).isalnum() else f"\\{byte:03o}" for byte in data
        )
        + '"'
    )
