"""Gives Dynamo a frame's recorded code with new guards, if the frame is as it was recorded."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch._C._dynamo.eval_frame import _debug_get_cache_entry_list
from torch._dynamo import convert_frame, disable, guards, utils
from torch._dynamo.output_graph import OutputGraphGuardsState, get_builtins_dict
from torch._dynamo.source import GlobalStateSource
from torch._dynamo.types import ConvertFrameReturn, GuardedCode, wrap_guarded_code
from torch._guards import CompileContext, Guard, GuardsSet, compile_context

from fuseline.compiler import logs
from fuseline.compiler.capture.frame_cache import records
from fuseline.compiler.capture.frame_cache.descriptions import Describer
from fuseline.compiler.capture.frame_cache.records import Method, Record
from fuseline.compiler.capture.graph_cache import OpaqueError
from fuseline.compiler.capture.graphs import Backend
from fuseline.compiler.guards import callees, definitions, lookups, object_guards, overridden_kernels
from fuseline.compiler.patches.dynamo import model_shortcut
from fuseline.compiler.patches.dynamo.missing_guards import ExtraGuards
from fuseline.compiler.patches.python import failed_graphs


def find(
    key: str, frame: Any, frame_state: Any, backend: Backend, patches: AbstractContextManager[None]
) -> tuple[ConvertFrameReturn, Any] | None:
    """Dynamo's result, and its history of sizes. The patches are those that held for the recording."""
    state, log = torch._C._dynamo.guards.GlobalStateGuard(), logs.logger("cache")
    with patches if (candidates := records.read(key)) else nullcontext():
        for stored in candidates:
            try:
                with ExitStack() as undoing:
                    restoration = _Restoration(stored, frame, backend, undoing)
                    result = convert_frame.preserve_global_state(restoration.result)(state, frame_state)
                    undoing.pop_all()
            except Exception as error:  # a source may lead nowhere in this frame, or through any property
                cause = error if type(error) is OpaqueError else repr(error)
                log.info("frame %s differs in %s", key[:12], cause)
            else:
                log.info("frame %s: hit", key[:12])
                return result, restoration.record.shapes
    return None


class _Restoration:
    def __init__(self, stored: records.Unpickler, frame: Any, backend: Backend, undoing: ExitStack) -> None:
        self.record: Record = stored.load()
        self._frame, self._scope, self._backend = frame, frame.f_globals, backend
        self._variables = dict(frame.f_locals)
        self._describer = Describer(self._variables, self._scope, self.record.names)
        self._names = {name: stored.renamed(name) for name in self.record.installed}
        self._undoing, self._cleanups = undoing, list[Any]()

    def result(self, state: Any, frame_state: Any) -> ConvertFrameReturn:
        record, original = self.record, self._frame.f_code
        for alias, name in record.imports.items():
            if self._scope.setdefault(alias, module := records.module_named(name)) is not module:
                raise OpaqueError(f"module {name}")
        self._install("builtins", lambda _: get_builtins_dict(self._scope))
        self._install("module", records.module_named)
        self._install("globals", records.globals_named)
        self._install("function", lambda function: function)
        with torch._C.DisableTorchFunction():
            extra = self._compared()
        examples = [self._describer.value_of(source) for source in record.graph.inputs]
        load, called = self._backend.find(record.graph, examples)
        link = next((link for kind, link in record.installed.values() if kind == "call"), None)
        with compile_context(CompileContext(identity := convert_frame.get_compile_id(frame_state))):
            manager = self._guard_manager(state, called.reached, link or model_shortcut.Link(), extra)
        if not manager.check(self._variables):
            raise OpaqueError(manager.check_verbose(self._variables).verbose_code_parts[0])
        graph = load()
        self._install("graph", lambda _: disable(graph.as_function()))
        self._install("call", partial(model_shortcut.graph_caller, graph))
        self._install("rerun", partial(failed_graphs.rerunner, original, self._scope, has_draws=False))
        code = record.code.replace(
            co_names=tuple(self._names.get(name, name) for name in record.code.co_names),
            co_consts=tuple(map(self._constant, record.code.co_consts)),
        )
        # Dynamo's books, by which `torch.compiler.reset` finds the code, and the globals die with it.
        convert_frame.input_codes.add(original)
        convert_frame.output_codes.add(code)
        utils.orig_code_map[code], utils.CleanupManager.instance[code] = original, self._cleanups
        return wrap_guarded_code(GuardedCode(code, manager, identity, f"Torch-Compiled Region: {identity}"))

    def _constant(self, stored: Any) -> Any:
        return getattr(self._describer.met[stored.owner], stored.name) if type(stored) is Method else stored

    def _install(self, kind: str, make: Any) -> None:
        for name, (other, recipe) in self.record.installed.items():
            if other == kind:
                self._cleanups.append(utils.CleanupHook.create(self._scope, self._names[name], make(recipe)))
                self._undoing.callback(self._cleanups[-1])

    def _compared(self) -> ExtraGuards:
        """Raises at the first difference, so that nothing is read from an object of another class."""
        record, describer = self.record, self._describer
        for guard in record.guards:
            if describer.expectation(guard.kind, guard.source, dict(guard.keywords)) != guard.expects:
                raise OpaqueError(guard.source.name)
        stored = record.definitions
        if (*map(describer.exactly, stored.others), describer.virtual_subclasses()) != stored.expects:
            raise OpaqueError("its classes or functions")
        if any(repr(function()) != result for function, result in record.folded):
            raise OpaqueError("the state of PyTorch")
        classes, functions, replaceable = (
            {describer.met[number] for number in numbers}
            for numbers in (stored.classes, stored.functions, stored.replaceable)
        )
        used = definitions.Used(classes, functions, set(record.names), dict.fromkeys(replaceable, True))
        builtins = [
            lookups.Lookup(records.globals_named(module) if module else self._scope, name)
            for module, name in record.builtins
        ]
        return ExtraGuards(used, record.in_python, builtins)

    def _guard_manager(self, state: Any, reached: Any, link: model_shortcut.Link, extra: ExtraGuards) -> Any:
        record = self.record
        (made := GuardsSet()).inner.update(self._guards(reached))
        layouts = {
            guard.source: dict(guard.keywords) for guard in record.guards if guard.kind == "TENSOR_MATCH"
        }
        output = OutputGraphGuardsState(
            local_scope=self._variables,
            global_scope=self._scope,
            torch_function_mode_stack=[],
            guard_on_key_order=set(record.ordered),
            input_source_to_sizes_strides=layouts,  # type: ignore[arg-type]
            dual_level=-1,
            functorch_layers=[],
            current_device=None,
            global_state_guard=state,
            _guards=made,
            _aotautograd_guards=[],
            skip_guards_check=True,
        )
        conditions: Any = SimpleNamespace(exprs=list(record.on_sizes))
        on_sizes = guards.ShapeCodeParts(conditions, conditions, None, True, [])
        versions = _debug_get_cache_entry_list(code := self._frame.f_code)
        build = partial(guards.CheckFunctionManager, code, output, versions, shape_code_parts=on_sizes)  # type: ignore[arg-type]
        manager = model_shortcut.build_guards(build, output, link).guard_manager
        extra.add_to(manager, output)
        return manager

    def _guards(self, reached: list[lookups.Lookup]) -> Iterator[Guard]:
        for guard in self.record.guards:
            create: Any = getattr(guards.GuardBuilder, guard.kind, None)
            if guard.kind == "DISTINCT":
                create = partial(object_guards.DISTINCT, address=id(self._describer.value_of(guard.source)))
            elif guard.keywords and guard.kind not in ("TENSOR_MATCH", "ID_MATCH"):
                create = partial(create, **dict(guard.keywords))
            yield Guard(guard.source, create)
        yield Guard(GlobalStateSource(), partial(callees.guard_unchanged, reached=reached))
        yield Guard(GlobalStateSource(), overridden_kernels.guard_unchanged)
