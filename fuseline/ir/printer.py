"""The IR as text."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch

from fuseline.ir import sizes
from fuseline.ir.buffers import Buffer, View
from fuseline.ir.control import Control, Loop
from fuseline.ir.formats import Format, GroupFormat
from fuseline.ir.index import Atom, Axis, Index, Indirect, Quotient
from fuseline.ir.kernels import Body, Nest, RowTile, Store
from fuseline.ir.rewrite import walk
from fuseline.ir.stages import Call, Define, Graph, Stage, Variable
from fuseline.ir.sweeps import sweeps
from fuseline.ir.values import Attend, Const, Contract, IndexValue, Load, Op, Reduce, Scan, Sort, Value

_INFIX = {
    **{"add": "+", "sub": "-", "mul": "*", "div": "/", "bit_and": "&", "bit_or": "|", "bit_xor": "^"},
    **{"eq": "==", "ne": "!=", "lt": "<", "le": "<="},
}
_AGGREGATE = {"add": "sum", "mul": "product", "maximum": "max", "minimum": "min", "logaddexp": "logsumexp"}
_LONGEST_EXPRESSION = 72


def sum_text(index: Index, atom_text: Callable[[Atom], str]) -> str:
    """An index as a sum, in a syntax that Python and C share."""
    parts = [
        {1: "", -1: "-"}.get(factor, f"{sizes.text(factor)}*") + atom_text(atom)
        for atom, factor in index.terms
    ]
    if index.offset != 0 or not parts:
        parts.append(sizes.text(index.offset))
    return " + ".join(parts).replace("+ -", "- ")


def body_text(name: str, body: Body) -> str:
    lines = [f"kernel {name}({', '.join(map(_buffer_text, body.parameters))}):"]
    tiles = [*[None] * (len(body.phases) - len(body.row_tiles)), *body.row_tiles]
    for phase, tile in zip(body.phases, tiles, strict=True):
        lines += (f"  {line}" for line in _nest_lines(phase, tile))
    return "\n".join(lines)


def graph_text(graph: Graph) -> str:
    lines = [f"graph({', '.join(map(_buffer_text, graph.signature.inputs))}):"]
    lines += (f"  {line}" for stage in graph.stages for line in _stage_lines(stage))
    return "\n".join([*lines, f"  return {_argument_text(graph.signature.outputs)}"])


class _Lines:
    """Prints values as nested expressions, naming those that are shared or long."""

    def __init__(self, roots: Sequence[Value]) -> None:
        self.uses = Counter([*roots, *(operand for value in walk(roots) for operand in value.operands)])
        self.texts: dict[Value, str] = {}
        self.names = 0
        self.lines: list[str] = []

    def value(self, root: Value) -> str:
        for value in walk([root], self.texts):
            text = self.texts[value] = self._spelled(value)
            if value.operands and (self.uses[value] > 1 or len(text) > _LONGEST_EXPRESSION):
                self.name(value)
        return self.texts[root]

    def name(self, value: Value, prefix: str = "") -> None:
        text = self.texts[value]
        if text.isidentifier() and self.lines and self.lines[-1].startswith(f"{text} = "):
            self.lines[-1] = prefix + self.lines[-1]
        else:
            self.texts[value] = f"v{self.names}"
            self.names += 1
            self.lines.append(f"{prefix}{self.texts[value]} = {_bare(text)}")

    def assign(self, buffer: Buffer, position: Sequence[Index], value: Value, combiner: str | None) -> None:
        target, text = f"{buffer.name}[{self.indices(position)}]", _bare(self.value(value))
        self.lines.append(f"{target} = {combiner}({target}, {text})" if combiner else f"{target} = {text}")

    def store(self, store: Store) -> None:
        self.assign(store.buffer, [store.address], store.value, store.combiner)

    def take(self, indent: str) -> list[str]:
        taken, self.lines = self.lines, []
        return [indent + line for line in taken]

    def indices(self, indices: Iterable[Index]) -> str:
        return ", ".join(sum_text(index, self._atom) for index in indices)

    def _atom(self, atom: Atom) -> str:
        if isinstance(atom, Axis):
            return atom.name
        if isinstance(atom, Indirect):
            check = "wrapped" if atom.wraps else "checked"
            return f"{check}({_bare(self.value(atom.value))}, {sizes.text(atom.bound)})"
        dividend = self.indices([atom.dividend])
        dividend = dividend if dividend.isidentifier() else f"({dividend})"
        return f"({dividend} {'//' if isinstance(atom, Quotient) else '%'} {sizes.text(atom.divisor)})"

    def _spelled(self, value: Value) -> str:
        if isinstance(value, Const):
            return f"{value.number:.9g}" if value.dtype == torch.float32 else repr(value.number)
        if isinstance(value, IndexValue):
            return f"({self.indices([value.index])}{' >= 0' if value.dtype == torch.bool else ''})"
        if isinstance(value, Load):
            guard = " and ".join(f"{self.indices([index])} >= 0" for index in value.guard)
            return f"{value.buffer.name}[{self.indices(value.position)}{f' if {guard}' if guard else ''}]"
        args = [self.texts[operand] for operand in value.operands]
        if isinstance(value, Op) and value.name in _INFIX:
            return f"({args[0]} {_INFIX[value.name]} {args[1]})"
        if isinstance(value, Op):
            name = _dtype_text(value.dtype) if value.name == "cast" else value.name
            return f"{name}({', '.join(map(_bare, args))})"
        if isinstance(value, Attend):
            shown = args[:1] if value.is_statistic else args
            return f"attend_{value.kind}({', '.join(map(_bare, shown))} for {_axes_text(value.over)})"
        if isinstance(value, Contract):
            name = type(value).__name__.lower() if value.algorithm == "matmul" else value.algorithm
            args = list(map(_in_format, args, value.formats))
        elif isinstance(value, Sort):
            name = f"argsort_{value.method}{'_descending' * value.is_descending}"
            args.insert(0, self.indices([value.count]))
        else:
            assert isinstance(value, Reduce | Scan)
            name = f"{'running_' if isinstance(value, Scan) else ''}{_AGGREGATE[value.combiner]}"
        return f"{name}({', '.join(map(_bare, args))} for {_axes_text(value.over)})"


def _nest_lines(nest: Nest, tile: RowTile | None) -> list[str]:
    printer = _Lines([operand for store in nest.stores for operand in store.operands])
    tiling = f" in row tiles of {tile.height} along {tile.row.name}" if tile else ""
    lines = [f"for {_axes_text(nest.outer)}{tiling}:"]
    for sweep in sweeps(nest):
        lines.append(f"  sweep {_axes_text(nest.inner)}:")
        earlier = set(printer.texts)
        for kept in sweep.keeps:
            printer.value(kept)
            printer.name(kept, "keep ")
        for reduction in sweep.reductions:
            printer.texts[reduction] = (
                f"{_AGGREGATE[reduction.combiner]}({_bare(printer.value(reduction.body))})"
            )
            printer.name(reduction)
        for store in sweep.stores:
            printer.store(store)
        lines += printer.take("    ")
        for value in set(printer.texts) - earlier - set(sweep.keeps):
            if not value.axes.isdisjoint(nest.inner):
                del printer.texts[value]
    for store in nest.row_stores:
        printer.store(store)
    return lines + printer.take("  ")


def _control_lines(control: Control) -> Iterator[str]:
    for name, result in control.results.items():
        yield _buffer_text(result) + (f" from {control.starts[name].name}" if name in control.starts else "")
    flag = control.flag and control.flag.name
    headings = [f"if {flag}:", "else:"]
    if isinstance(control, Loop):
        limit = f"while {flag}" if control.count is None else f"< {sizes.text(control.count)}"
        headings = [f"loop for {control.counter} {limit}:"]
    for heading, body in zip(headings, control.bodies, strict=True):
        yield heading
        yield from (f"  {line}" for stage in body.steps for line in _stage_lines(stage))
        for window in body.windows:
            start = sizes.text(sizes.normal(window.start + window.index * window.stride))
            yield f"  {window.buffer.name} lies in {window.owner.name} at {start}"


def _stage_lines(stage: Stage) -> list[str]:
    if isinstance(stage, Control):
        return list(_control_lines(stage))
    if isinstance(stage, Call):
        arguments = [_argument_text(argument) for argument in stage.args]
        arguments += (f"{key}={_argument_text(argument)}" for key, argument in stage.kwargs.items())
        return [f"{stage.name} = call {stage.origin.op}({', '.join(arguments)})"]
    printer = _Lines([stage.value])
    combiner, source = (
        (None, "") if isinstance(stage, Define) else (stage.combiner, f" from {stage.base.name}")
    )
    printer.assign(stage.buffer, stage.position, stage.value, combiner)
    return [f"{_buffer_text(stage.buffer)}{source} for {_axes_text(stage.axes)}:", *printer.take("  ")]


def _bare(text: str) -> str:
    """Drops the brackets around a whole expression: only infix ops and indices begin with one."""
    return text[1:-1] if text.startswith("(") else text


def _in_format(operand: str, format: Format | GroupFormat | None) -> str:
    if format is None:
        return operand
    if isinstance(format, GroupFormat):
        return f"groups{format.group_size}_of_{format.bits}_bits({_bare(operand)})"
    return f"{'panels' if format.interleave == 1 else 'vnni'}{format.panel_width}({_bare(operand)})"


def _axes_text(axes: Sequence[Axis]) -> str:
    return ", ".join(f"{axis.name} < {sizes.text(axis.extent)}" for axis in axes) or "once"


def _dtype_text(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _buffer_text(buffer: Buffer | Variable) -> str:
    if isinstance(buffer, Variable):
        return buffer.name
    return f"{buffer.name}: {_dtype_text(buffer.dtype)}[{', '.join(map(sizes.text, buffer.shape))}]"


def _argument_text(argument: Any) -> str:
    if isinstance(argument, Variable):
        return argument.name
    if isinstance(argument, View):
        layout = f".as_strided({argument.shape}, {argument.strides}, {argument.offset})"
        return argument.buffer.name + ("" if argument == View.of(argument.buffer) else layout)
    if isinstance(argument, list | tuple):
        return f"[{', '.join(map(_argument_text, argument))}]"
    return repr(argument)
