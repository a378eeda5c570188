"""Nested blocks of C++, to which lines can still be added while inner blocks are open."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch

from fuseline.ir.index import Axis, Indirect
from fuseline.ir.values import Value

ELEMENT_TYPES = {
    torch.float64: "f64",
    torch.float32: "f32",
    torch.bfloat16: "bf16",
    torch.float16: "f16",
    torch.int64: "i64",
    torch.int32: "i32",
    torch.int16: "i16",
    torch.int8: "i8",
    torch.uint8: "u8",
    torch.bool: "b8",
}


@dataclass(frozen=True)
class Local:
    """A C++ variable or literal that holds a value."""

    text: str
    is_vector: bool
    depth: int  # of the block that declares it


@dataclass
class Scope:
    axes: frozenset[Axis]  # the loop variables that it binds
    lines: list[str] = field(default_factory=list)
    locals: dict[Value | Indirect, Local] = field(default_factory=dict)
    last_inner: int = 0  # the line at which its latest inner block starts


class Writer:
    """The body of one function."""

    def __init__(self, arguments: Mapping[str, str]) -> None:
        self.arguments = arguments  # the line that declares each
        self.blocks = [Scope(frozenset())]
        self._names: Counter[str] = Counter()

    @property
    def depth(self) -> int:
        return len(self.blocks) - 1

    def line(self, text: str, depth: int = -1) -> None:
        """Adds a line to a block. In an outer block it lands before the blocks that are open."""
        self.blocks[depth].lines.append(text)

    @contextmanager
    def block(self, head: str, axes: Iterable[Axis] = (), tail: str = "}") -> Iterator[None]:
        outer = self.blocks[-1]
        # What an `else` adds to the outer block must land before its `if`, not between the two.
        start = outer.last_inner if head.startswith("else") else len(outer.lines)
        outer.lines, held = outer.lines[:start], outer.lines[start:]
        self.blocks.append(Scope(frozenset(axes)))
        yield
        inner, outer.last_inner = self.blocks.pop(), len(outer.lines)
        outer.lines += [*held, f"{head} {{".lstrip(), *(f"  {line}" for line in inner.lines), tail]

    def fresh(self, stem: str) -> str:
        self._names[stem] += 1
        return f"{stem}_{self._names[stem] - 1}"

    def depth_binding(self, axes: frozenset[Axis]) -> int:
        """The outermost block inside which all of these axes are known."""
        return max((depth for depth, block in enumerate(self.blocks) if block.axes & axes), default=0)

    def find(self, key: Value | Indirect) -> Local | None:
        return next((block.locals[key] for block in self.blocks if key in block.locals), None)

    def __contains__(self, key: object) -> bool:
        return any(key in block.locals for block in self.blocks)

    def function(self, head: str) -> list[str]:
        """The finished function, which declares the arguments that it uses."""
        words = set(re.findall(r"\w+", "\n".join(self.blocks[0].lines)))
        declarations = [line for name, line in self.arguments.items() if name in words]
        return [f"{head} {{", *(f"  {line}" for line in declarations + self.blocks[0].lines), "}", ""]

    def phase(self, name: str) -> list[str]:
        """The finished function, as the runner calls it."""
        return self.function(f"FL_EXPORT void {name}(const i64* args, const Team& team)")
