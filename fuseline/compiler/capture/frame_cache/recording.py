"""Makes the record of a frame that Dynamo has just traced."""

import inspect
from collections.abc import Container, Iterable, Iterator
from dataclasses import replace
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from torch._dynamo import polyfills
from torch._dynamo.guards import GuardBuilder, convert_to_concrete_values
from torch._dynamo.output_graph import get_builtins_dict
from torch._guards import Guard, Source
from torch.fx import Graph
from torch.fx.node import map_aggregate

from fuseline.compiler import logs
from fuseline.compiler.capture.frame_cache import records
from fuseline.compiler.capture.frame_cache.descriptions import Describer, is_literal
from fuseline.compiler.capture.frame_cache.records import Definitions, Method, Record, StoredGuard
from fuseline.compiler.capture.graph_cache import OpaqueError
from fuseline.compiler.guards import callees, definitions, object_guards, overridden_kernels
from fuseline.compiler.patches.python.failed_graphs import Frame

_POLYFILLS = polyfills.__name__  # Dynamo traces these in the place of native functions
_OF_THE_GRAPH = (callees.guard_unchanged, overridden_kernels.guard_unchanged)


class Recording:
    """`patches/dynamo/traces.py` tells it of the trace."""

    def __init__(self, key: str) -> None:
        self._key = key
        self._described: tuple[Record, Describer] | None = None
        self._folded: dict[Any, None] = {}
        self._addresses: set[int] = set()
        self._addressed: set[Source | None] = set()
        self._obstacle: str | None = None

    def note_address(self, address: int, source: Source | None) -> None:
        """The code called `id`. That is harmless if the result only tells objects apart during the call."""
        self._addresses.add(address)
        self._addressed.add(source)

    def note_folded(self, function: Any) -> None:
        self._folded[function] = None

    def note_unrepeatable(self, what: str) -> None:
        self._obstacle = what

    def note_guarded(self, code: CodeType, output: Any) -> None:
        """The guards have just been built, and the objects are as they expect."""
        if self._obstacle is None:
            try:
                if self._addresses.intersection(_integers_in(output.graph)):
                    raise OpaqueError("call of id")
                self._described = _record_of(code, output, self._folded, self._addressed)
            except Exception as error:  # describing runs the user's properties, which may raise anything
                self._obstacle = str(error) if isinstance(error, OpaqueError) else repr(error)

    def store(self, rewritten: CodeType, shapes: Any) -> None:
        try:
            if self._described is None or self._obstacle is not None:
                raise OpaqueError(self._obstacle)
            record, describer = self._described
            code = rewritten.replace(
                co_consts=tuple(_stored(part, describer) for part in rewritten.co_consts)
            )
            records.write(self._key, replace(record, code=code, shapes=shapes), self._addresses)
        except OpaqueError as error:
            logs.logger("cache").info("frame %s is not cached, because of its %s", rewritten.co_name, error)


def _stored(constant: Any, describer: Describer) -> Any:
    owner = describer.number_of(constant.__self__) if type(constant) is MethodType else None
    return constant if owner is None else Method(owner, constant.__name__)


def _integers_in(graph: Graph) -> list[int]:
    arguments: list[Any] = []
    for node in graph.nodes:
        map_aggregate((node.args, node.kwargs), arguments.append)
    return [argument for argument in arguments if type(argument) is int]


def _record_of(
    code: CodeType, output: Any, folded: Iterable[Any], addressed: Container[Source | None]
) -> tuple[Record, Describer]:
    scope, extra = output.global_scope, vars(output).pop("extra_guards")
    installed = {name: _recipe(name, scope[name], scope) for name in output.installed_globals}
    graphs = [graph for kind, graph in installed.values() if kind == "graph"]
    if len(graphs) != 1 or graphs[0] is None or output.aotautograd_guards:
        raise OpaqueError("graph")
    names = frozenset(extra.used.names)
    describer = Describer(output.local_scope, scope, names)
    in_order = sorted(output.guards, key=Guard.sort_key)  # each object comes before its parts
    guards = tuple(dict.fromkeys(_stored_guards(in_order, output, describer, addressed)))
    on_sizes = next(guard.code_list or () for guard in in_order if guard.create_fn is GuardBuilder.SHAPE_ENV)
    if any(name in condition for condition in on_sizes for name in installed):
        raise OpaqueError("size that comes from a new global")
    record = Record(
        code=code,
        imports=dict(output.import_sources),
        installed=installed,
        names=names,
        guards=guards,
        definitions=_definitions(extra.used, describer, code, output.tracing_context.traced_code),
        ordered=frozenset(output.guard_on_key_order),
        on_sizes=tuple(on_sizes),
        in_python=extra.in_python,
        builtins=tuple((_name_of(lookup.owner, scope), lookup.name) for lookup in extra.builtins),
        folded=tuple((function, repr(function())) for function in folded),
        graph=graphs[0],
        shapes=None,
    )
    return record, describer


def _recipe(name: str, value: Any, scope: dict[str, Any]) -> tuple[str, Any]:
    """How `restoring.py` can make this global again."""
    if value is get_builtins_dict(scope):
        return "builtins", None
    if isinstance(value, ModuleType):
        return "module", value.__name__
    if type(value) is dict and value is not scope:
        return "globals", records.name_of_globals(value)
    if type(value) is FunctionType:
        if graph := vars(value).get("fuseline_graph"):
            return "graph", graph.stored
        if link := vars(value).get("fuseline_link"):
            return "call", replace(link, check=None)
        if isinstance(frame := getattr(inspect.unwrap(value), "__self__", None), Frame):
            return "rerun", frame.has_handlers
        if name.startswith("__function"):
            return "function", value
    raise OpaqueError(f"global {name}")


def _stored_guards(
    guards: Iterable[Guard], output: Any, describer: Describer, addressed: Container[Source | None]
) -> Iterator[StoredGuard]:
    for guard in guards:
        create, source = guard.inner_create_fn(), guard.originating_source
        kind, keywords = create.__name__, dict(getattr(guard.create_fn, "keywords", {}))
        if create in _OF_THE_GRAPH:
            continue
        if create is object_guards.DISTINCT:
            if keywords.pop("address") != id(describer.value_of(source)):
                continue
        elif kind == "TENSOR_MATCH":
            layout = output.input_source_to_sizes_strides[source]
            keywords = {part: tuple(convert_to_concrete_values(layout[part])) for part in ("size", "stride")}
        elif kind in ("ID_MATCH", "EQUALS_MATCH"):
            keywords = {"only_for_address": True} if kind == "ID_MATCH" and source in addressed else {}
        if getattr(guard.create_fn, "args", ()) or not all(map(_is_portable, keywords.values())):
            raise OpaqueError(f"guard {kind} on {source.name}")
        expects = describer.expectation(kind, source, keywords)
        yield StoredGuard(kind, source, tuple(keywords.items()), expects)


def _is_portable(keyword: Any) -> bool:
    return isinstance(keyword, Source) or is_literal(keyword)


def _definitions(
    used: definitions.Used, describer: Describer, entry: CodeType, traced: Iterable[CodeType]
) -> Definitions:
    others: list[Any] = []
    expects: list[str] = []
    for definition in sorted({*filter(definitions.is_mutable, used.classes), *used.functions}, key=_by_name):
        if describer.number_of(definition) is None and not _by_name(definition)[0].startswith(_POLYFILLS):
            others.append(definition)
            expects.append(describer.exactly(definition))
    described = (value for value in describer.met if type(value) is CodeType)
    known = {code for outer in (entry, *described) for code in _with_inner_code(outer)}
    for code in traced:
        if code not in known and not callees.is_trusted(code):
            raise OpaqueError(f"function {code.co_qualname}, to which no guard leads")

    def numbers(values: Iterable[Any]) -> tuple[int, ...]:
        return tuple(sorted(number for value in values if (number := describer.number_of(value)) is not None))

    replaceable = (code for code, is_so in used.is_replaceable.items() if is_so)
    expects.append(describer.virtual_subclasses())
    return Definitions(
        tuple(others), tuple(expects), numbers(used.classes), numbers(used.functions), numbers(replaceable)
    )


def _by_name(definition: Any) -> tuple[str, str]:
    return str(definition.__module__), definition.__qualname__


def _with_inner_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        yield from _with_inner_code(constant) if type(constant) is CodeType else ()


def _name_of(namespace: dict[str, Any], scope: dict[str, Any]) -> str | None:
    """None stands for the frame's own globals."""
    return None if namespace is scope else records.name_of_globals(namespace)
