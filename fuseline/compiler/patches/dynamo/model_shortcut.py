"""Has a frame check its model in one native pass, and then leave the model's tensors alone.

Dynamo would guard on each part of the model, and then fetch each tensor from it to pass it to the graph:

    graph(self._modules["a"]._parameters["weight"], self._modules["a"]._parameters["bias"], x)

Here one `ModelCheck` stands in for those guards, and the frame calls `call_graph(self, x)`. While the check
finds the model unchanged, that runs a program which was bound to the tensors once.
"""

import math
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch._C._dynamo.eval_frame import set_eval_frame
from torch._dynamo import convert_frame
from torch._dynamo.codegen import PyCodegen
from torch._dynamo.variables.builder import GraphArg
from torch._guards import Guard, Source

from fuseline.compiler.guards import model_guards
from fuseline.compiler.guards.model_guards import ModelCheck, Question
from fuseline.compiler.guards.model_state import SAME_VERSION, Reader
from fuseline.compiler.patches.dynamo import lasting
from fuseline.compiler.patches.replacing import replaced, wrapped

_LITERALS = {"torch": torch, "inf": math.inf}  # what the key of a dictionary may be printed with


@dataclass
class Link:
    """Joins a frame's call of its graph to the check among its guards, which are built later."""

    questions: list[Question] = field(default_factory=list)  # that the binding relies on
    models: list[str] = field(default_factory=list)  # the call's first parameters
    others: list[str] = field(default_factory=list)  # the rest of them
    inputs: list[str] = field(default_factory=list)  # Python for each of the graph's, from those
    bound: list[int] = field(default_factory=list)  # the inputs that come from the models
    check: ModelCheck | None = None


@contextmanager
def kept_apart() -> Iterator[None]:
    link = Link()

    def call_graph(emit_call: Any, codegen: Any, name: str) -> None:
        nonlocal link
        link = Link()  # Dynamo may have started the frame again
        _emit_call(emit_call, codegen, name, link)

    def build(build_all: Any, code: Any, output: Any, *args: Any, **kwargs: Any) -> Any:
        nonlocal link
        own, link = link, Link()
        return build_guards(partial(build_all, code, output, *args, **kwargs), output, own)

    with (
        wrapped(convert_frame, "CheckFunctionManager", build),
        wrapped(PyCodegen, "make_call_generated_code", call_graph),
    ):
        yield


def build_guards(build_all: Callable[[], Any], output: Any, link: Link) -> Any:
    """`build_all` builds whichever guards the output has."""

    def build(guards: Collection[Guard]) -> Any:
        with replaced(output.guards, "inner", guards):
            return build_all()

    if (parts := model_guards.split(output.guards, output, is_bound=bool(link.questions))) is None:
        return build_all()
    main, apart = map(build, parts)
    questions = [*map(model_guards.question, parts[1]), *link.questions]
    has_tensor_guard = any(model_guards.question(guard)[0] == "TENSOR_MATCH" for guard in parts[0])
    link.check = ModelCheck(questions, apart.guard_manager, main.guard_manager, has_tensor_guard)
    apart.guard_manager = main.guard_manager  # what to discard when a type that is known by its id dies
    return main


def _emit_call(emit_call: Any, codegen: Any, name: str, link: Link) -> None:
    output = codegen.tx.output
    graph: Any = getattr(output.global_scope.get(name), "fuseline_graph", None)
    reader, arguments = Reader(output.local_scope, output.global_scope), output.graphargs
    models: dict[Source, str] = {}
    paths: dict[int, str] = {}  # Python from the models to each tensor that can be bound
    for at, argument in enumerate(arguments if graph else ()):
        source = argument.source
        if at not in graph.written and source is not None and reader.covers("TENSOR_MATCH", source, None):
            model, path = reader.path_to(source)
            paths[at] = models.setdefault(model, f"model{len(models)}") + path
            kinds = ("TENSOR_MATCH", SAME_VERSION) if at in graph.frozen else ("TENSOR_MATCH",)
            link.questions += [(kind, source, None) for kind in kinds]
    if not paths:
        return emit_call(codegen, name)
    others = {at: f"input{at}" for at in range(len(arguments)) if at not in paths}
    link.models, link.others, link.bound = list(models.values()), list(others.values()), list(paths)
    link.inputs = [(paths | others)[at] for at in range(len(arguments))]
    passed = [
        *(GraphArg(model, None, False, None, is_tensor=False) for model in models),
        *map(arguments.__getitem__, others),
    ]
    with replaced(type(output), "graphargs", passed):
        return emit_call(codegen, output.install_global("__call_graph", graph_caller(graph, link)))


def graph_caller(graph: Any, link: Link) -> Callable[..., Any]:
    model_count = len(link.models)
    fetch_all = eval(f"lambda {', '.join(link.models + link.others)}: [{', '.join(link.inputs)}]", _LITERALS)

    def bind(*models: Any) -> Callable[..., Any]:
        inputs = fetch_all(*models, *[None] * len(link.others))
        return graph.bind({at: inputs[at] for at in link.bound})

    def call_graph(*args: Any) -> Any:
        callback = set_eval_frame(None)
        try:
            if link.check and (run := link.check.bound_call(args[:model_count], bind)):
                return run(*args[model_count:])
            return graph.run(*fetch_all(*args))
        finally:
            set_eval_frame(callback)

    lasting.never_capture(call_graph)
    call_graph.fuseline_link = link  # type: ignore[attr-defined]
    return call_graph
