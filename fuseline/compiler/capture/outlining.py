"""Moves the code around and inside some of a function's loops into inner functions, its *pieces*.

    before:  def f(x):                    after:  def f(x):
                 y = x.exp() + 1                      def piece0(): nonlocal y; y = x.exp() + 1
                 while y.norm() > 1:                  def piece1(): return y.norm() > 1
                     y = y.sin() / 2                  def piece2(): nonlocal y; y = y.sin() / 2
                                                      piece0()
                                                      while piece1(): piece2()

What is left of the function runs in Python, and Dynamo compiles each piece as a frame of its own. A variable
that no other piece could read stays local, so that it need not be stored, unless it may own a resource.
"""

import __future__

import ast
import copy
import inspect
import linecache
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from types import CodeType
from typing import Any

from torch import Tensor

FEWEST_OPERATIONS = 2  # in a piece; one op gains less than entering a compiled frame costs

_PIECE, _RESULT, _KEPT = "_fuseline_piece", "_fuseline_result", "_fuseline_kept_"
_IMPORT = f"from {__name__} import owns_nothing as _fuseline_owns_nothing"
_KEEP = f"if not _fuseline_owns_nothing({{name}}) or {_KEPT}{{name}} is not None: {_KEPT}{{name}} = {{name}}"
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp)
_LOOPS = (ast.For, ast.While, *_COMPREHENSIONS)
_RUN_LATER = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda, ast.GeneratorExp)
_MOVABLE = (ast.Assign, ast.AugAssign, ast.Expr, ast.Assert, ast.Pass, ast.If, ast.With, ast.For, ast.While)
_OPERATIONS = (ast.Call, ast.BinOp, ast.UnaryOp, ast.Compare, ast.Subscript, ast.AugAssign)
_KINDS = inspect.CO_OPTIMIZED | inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_SEE_THEIR_FRAME = {"locals", "vars", "dir", "eval", "exec", "_getframe", "currentframe", "breakpoint"}


@dataclass(frozen=True)
class Source:
    """A function's definition, in a module that compiles to exactly the code that runs."""

    code: CodeType
    module: ast.Module
    scope: dict[str, Any]

    @staticmethod
    def of(code: CodeType, scope: dict[str, Any]) -> "Source | None":
        is_a_def = code.co_name.isidentifier() and code.co_flags & _KINDS == inspect.CO_OPTIMIZED
        if not is_a_def or not _SEE_THEIR_FRAME.isdisjoint(code.co_names):
            return None
        try:
            whole = ast.parse("".join(linecache.getlines(code.co_filename, scope)))
            alone = [part for part in whole.body if _holds(part, code.co_firstlineno)]
            # A notebook compiles each statement of a cell on its own.
            sources = (Source(code, module, scope) for module in (whole, ast.Module(alone, [])))
            return next((source for source in sources if source._compiled(source.module) == code), None)
        except (SyntaxError, ValueError):
            return None

    def has_loop_at(self, line: int) -> bool:
        return any(_is_loop_at(node, [line]) for node in _own_nodes(self._definition(self.module).body))

    def outlined(self, lines: Collection[int]) -> tuple[CodeType, list[CodeType]]:
        """The code that is left when the loops at these lines stay in Python, and its pieces."""
        module = copy.deepcopy(self.module)
        definition = self._definition(module)
        _Outliner(definition, lines).outline()
        code = self._compiled(ast.fix_missing_locations(module))
        assert code is not None and code.co_freevars == self.code.co_freevars
        names = {"co_name": code.co_name, "co_qualname": code.co_qualname}
        pieces = {
            at: constant.replace(**names)  # type: ignore[arg-type]
            for at, constant in enumerate(code.co_consts)
            if isinstance(constant, CodeType) and constant.co_name.startswith(_PIECE)
        }
        constants = tuple(pieces.get(at, constant) for at, constant in enumerate(code.co_consts))
        return code.replace(co_consts=constants), list(pieces.values())

    def _definition(self, module: ast.Module) -> ast.FunctionDef:
        functions = (node for node in ast.walk(module) if isinstance(node, ast.FunctionDef))
        return next(function for function in functions if _first_line(function) == self.code.co_firstlineno)

    def _compiled(self, module: ast.Module) -> CodeType | None:
        code = self.code
        flags = code.co_flags & __future__.annotations.compiler_flag
        pending = [compile(module, code.co_filename, "exec", flags, dont_inherit=True)]
        for found in pending:
            if (found.co_name, found.co_firstlineno) == (code.co_name, code.co_firstlineno):
                return found
            pending += (constant for constant in found.co_consts if isinstance(constant, CodeType))
        return None


class _Outliner:
    def __init__(self, function: ast.FunctionDef, lines: Collection[int]) -> None:
        self.function, self.lines = function, lines
        self.pieces: list[ast.FunctionDef] = []

    def outline(self) -> None:
        nodes = list(_own_nodes(self.function.body))
        globals_, outer = (
            {name for node in nodes if isinstance(node, kind) for name in node.names}
            for kind in (ast.Global, ast.Nonlocal)
        )
        captured = _names(node for node in nodes if isinstance(node, _RUN_LATER))
        body = self._block(self.function.body)
        # A `:=` may be passed over, so nothing can read its variable afterwards to keep it.
        unsure = _names(node.target for node in nodes if isinstance(node, ast.NamedExpr))
        shared = _names(body) | captured | outer | unsure
        for piece in self.pieces:
            shared |= _read_before_written(piece.body, set())
        kept = {_KEPT + name for name in _written(self.pieces) - shared - globals_}
        cells: set[str] = set()
        for piece in self.pieces:
            _keep_owners(piece, shared | globals_)
            written = _written(piece.body)
            own, foreign = sorted(written & (shared | kept) - globals_), sorted(written & globals_)
            piece.body[:0] = [
                kind(names) for kind, names in ((ast.Nonlocal, own), (ast.Global, foreign)) if names
            ]
            cells.update(own)
        # Code that never runs is enough to make a variable the function's own.
        binding = f"if False: {' = '.join([*sorted(cells - outer), _RESULT])} = None"
        lines = (binding, _IMPORT, " = ".join([*sorted(kept), "None"]))
        declarations = [
            kind(sorted(names)) for kind, names in ((ast.Global, globals_), (ast.Nonlocal, outer)) if names
        ]
        start = (_parsed(line, self.function) for line in lines)
        self.function.body = [*declarations, *start, *self.pieces, *body]

    def _block(self, statements: Sequence[ast.stmt]) -> list[ast.stmt]:
        block: list[ast.stmt] = []
        run: list[ast.stmt] = []
        for statement in map(_plain, statements):
            appended = _appended(statement)
            if not appended and self._can_move(statement):
                run.append(statement)
                continue
            # What the statement evaluates first can be the result of the piece before it.
            if appended and self._can_move(appended.args[0]):
                before, appended.args[0] = self._piece(run, appended.args[0])
            elif isinstance(statement, ast.If) and self._can_move(statement.test):
                before, statement.test = self._piece(run, statement.test)
            elif isinstance(statement, ast.Return) and statement.value and self._can_move(statement.value):
                before, statement.value = self._piece(run, statement.value)
            else:
                before = self._piece(run, None)[0]
            if isinstance(statement, ast.While) and self._can_move(statement.test):
                statement.test = self._call([], statement.test) or statement.test
            self._descend(statement)
            block, run = [*block, *before, statement], []
        return block + self._piece(run, None)[0]

    def _descend(self, node: ast.AST) -> None:
        if not isinstance(node, _RUN_LATER):
            for field in ("body", "orelse", "finalbody"):
                if isinstance(statements := getattr(node, field, None), list):
                    setattr(node, field, self._block(statements))
            for clause in (*getattr(node, "handlers", ()), *getattr(node, "cases", ())):
                self._descend(clause)

    def _piece(self, run: list[ast.stmt], result: Any) -> tuple[list[ast.stmt], Any]:
        """The statements that stand for the run, and the expression that then stands for the result."""
        if (call := self._call(run, result)) is None:
            return run, result
        if result is None:
            return [ast.copy_location(ast.Expr(call), call)], None
        assignment = ast.copy_location(ast.Assign([ast.Name(_RESULT, ast.Store())], call), call)
        return [assignment], ast.copy_location(ast.Name(_RESULT, ast.Load()), result)

    def _call(self, run: list[ast.stmt], result: ast.expr | None) -> ast.expr | None:
        body = [*run, *([ast.copy_location(ast.Return(result), result)] if result else [])]
        nodes = list(_own_nodes(body))
        has_loops = any(isinstance(node, _LOOPS) for node in nodes)
        if not has_loops and sum(isinstance(node, _OPERATIONS) for node in nodes) < FEWEST_OPERATIONS:
            return None
        piece: Any = ast.parse(f"def {_PIECE}{len(self.pieces)}(): pass").body[0]
        piece.body = body
        self.pieces.append(ast.copy_location(piece, body[0]))
        return ast.copy_location(ast.Call(ast.Name(piece.name, ast.Load()), [], []), body[0])

    def _can_move(self, root: ast.AST) -> bool:
        return not _leaves_its_loop(root) and not any(
            _is_loop_at(node, self.lines)
            or (isinstance(node, ast.stmt) and not isinstance(node, (*_MOVABLE, ast.Break, ast.Continue)))
            or (isinstance(node, ast.Name) and node.id == "super")  # it looks for the frame's first argument
            for node in ast.walk(root)
        )


def owns_nothing(value: Any) -> bool:
    """Whether it makes no difference when this is released, as it does for a temporary file."""
    if isinstance(value, tuple):
        return all(owns_nothing(item) for item in value)
    return value is None or isinstance(value, (Tensor, int, float, str))


def _keep_owners(node: Any, shared: set[str]) -> None:
    """Has the function hold on to what a piece's own variables are given, if that may own a resource."""

    def keeping(targets: Iterable[ast.AST], place: ast.stmt) -> list[ast.stmt]:
        return [_parsed(_KEEP.format(name=name), place) for name in sorted(_written(targets) - shared)]

    for field in ("body", "orelse"):
        bound = [node.target] if isinstance(node, ast.For) else getattr(node, "items", [])
        block = keeping(bound, node) if field == "body" else []
        for statement in getattr(node, field, ()):
            _keep_owners(statement, shared)
            is_simple = isinstance(statement, ast.Assign | ast.AugAssign | ast.Expr)
            block += [statement, *keeping([statement] if is_simple else [], statement)]
        if block:
            setattr(node, field, block)


def _parsed(line: str, place: ast.stmt) -> ast.stmt:
    return ast.increment_lineno(ast.parse(line).body[0], place.lineno - 1)


def _plain(statement: ast.stmt) -> ast.stmt:
    """Without what cannot stand in a piece, or must come first in the function."""
    if isinstance(statement, ast.AnnAssign) and isinstance(statement.target, ast.Name) and statement.value:
        return ast.copy_location(ast.Assign([statement.target], statement.value), statement)
    is_declaration = isinstance(statement, ast.Global | ast.Nonlocal)
    return ast.copy_location(ast.Pass(), statement) if is_declaration else statement


def _appended(statement: ast.stmt) -> ast.Call | None:
    """A piece that appended to a list would be compiled again for each of its lengths."""
    match statement:
        case ast.Expr(ast.Call(ast.Attribute(_, "append"), [item], []) as call) if (
            type(item) is not ast.Starred
        ):
            return call if not any(isinstance(node, ast.Call) for node in ast.walk(call.func)) else None
    return None


def _leaves_its_loop(node: ast.AST) -> bool:
    if isinstance(node, ast.For | ast.While):
        return any(map(_leaves_its_loop, node.orelse))
    return isinstance(node, ast.Break | ast.Continue) or any(
        map(_leaves_its_loop, ast.iter_child_nodes(node))
    )


def _read_before_written(statements: Iterable[ast.stmt], written: set[str]) -> set[str]:
    """`written` has the variables that surely have been, and gains those of the statements."""
    read: set[str] = set()
    for statement in statements:
        if isinstance(statement, ast.Assign):
            parts = [statement.value, *statement.targets]
            read |= _names(parts, ast.Load) - written
            written |= _written(target for target in statement.targets)
        elif isinstance(statement, ast.For):
            read |= _names([statement.iter, statement.target], ast.Load) - written
            read |= _read_before_written(statement.body, written | _written([statement.target]))
            read |= _read_before_written(statement.orelse, set(written))
        elif isinstance(statement, ast.If | ast.While):
            read |= _names([statement.test]) - written
            for branch in (statement.body, statement.orelse):
                read |= _read_before_written(branch, set(written))
        else:
            read |= _names([statement]) - written
    return read


def _names(roots: Iterable[ast.AST], context: type = ast.expr_context) -> set[str]:
    nodes = (node for root in roots for node in ast.walk(root))
    return {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, context)}


def _written(roots: Iterable[ast.AST]) -> set[str]:
    """The function's variables that these assign. A comprehension's own are not among them."""
    nodes = [node for root in roots for node in ast.walk(root)]
    private = {
        id(name) for node in nodes if isinstance(node, ast.comprehension) for name in ast.walk(node.target)
    }
    stores = (node for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store))
    return {store.id for store in stores if id(store) not in private}


def _own_nodes(roots: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """Those that run in the function's own frame, and the outermost of the others."""
    for root in roots:
        yield root
        yield from () if isinstance(root, _RUN_LATER) else _own_nodes(ast.iter_child_nodes(root))


def _is_loop_at(node: ast.AST, lines: Iterable[int]) -> bool:
    return isinstance(node, _LOOPS) and any(_holds(node, line) for line in lines)


def _holds(node: Any, line: int) -> bool:
    return _first_line(node) <= line <= node.end_lineno


def _first_line(node: Any) -> int:
    return min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))
