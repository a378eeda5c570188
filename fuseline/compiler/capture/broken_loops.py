"""The functions that have a graph break inside a loop, from which Dynamo cannot resume.

Such a function's loop runs in Python, and its other code is compiled in pieces (see `outlining.py`). A piece
or a resumed frame may turn out to hold another such loop. The next call then has smaller pieces.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from types import CellType, CodeType, FunctionType
from typing import Any

import torch
from torch._dynamo import eval_frame
from torch._dynamo.resume_execution import ContinueExecutionCache

from fuseline.compiler.capture.outlining import Source
from fuseline.compiler.patches.dynamo import lasting
from fuseline.compiler.patches.python.failed_graphs import by_position

_TORCH = Path(torch.__file__).parent


@dataclass(eq=False)
class Outlined:
    source: Source
    scope: dict[str, Any]
    cause: Any = None  # the first break, as Dynamo describes it
    lines: set[int] = field(default_factory=set)
    code: Any = None  # what is left of the function
    pieces: list[CodeType] = field(default_factory=list)

    def run(self, args: tuple[Any, ...], cells: tuple[CellType, ...]) -> Any:
        return FunctionType(self.code, self.scope, closure=cells)(*args)


lasting.never_capture(Outlined.run)


class BrokenLoops:
    def __init__(self) -> None:
        self._functions: dict[int, Outlined] = {}  # by the identity of their code, and of each piece's

    def outlined(self, code: CodeType) -> Outlined | None:
        """What runs in the place of this code."""
        function = self._functions.get(id(code))
        return function if function and function.source.code is code else None

    def is_piece(self, code: CodeType) -> bool:
        function = self._functions.get(id(_resumed_from(code)))
        return function is not None and function.source.code is not _resumed_from(code)

    def note_break(
        self, code: CodeType, scope: dict[str, Any], line: int, describe: Callable[[], Any]
    ) -> None:
        """Outlines the function if the line is in one of its loops."""
        code = _resumed_from(code)
        function = self._functions.get(id(code))
        if function is None and not Path(code.co_filename).is_relative_to(_TORCH):
            function = Outlined(source, scope) if (source := Source.of(code, scope)) else None
        if function is None or line in function.lines or not function.source.has_loop_at(line):
            return
        try:
            rest, pieces = function.source.outlined({*function.lines, line})
        except SyntaxError:
            return
        eval_frame.skip_code(rest := by_position(rest))
        function.lines.add(line)
        function.code, function.cause = rest, function.cause or describe()
        function.pieces += pieces
        self._functions |= dict.fromkeys(map(id, (function.source.code, *pieces)), function)

    def forget(self, code: CodeType) -> None:
        if self.outlined(code):
            del self._functions[id(code)]


def _resumed_from(code: CodeType) -> CodeType:
    resumed = ContinueExecutionCache.generated_code_metadata.get(code)
    return resumed.code if resumed else code
