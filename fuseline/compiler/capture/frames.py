"""Runs a function under Dynamo.

While a compiled function runs, the interpreter looks each new frame up among the versions that
Dynamo made of it for our back end, and calls `_FrameCompiler` if none fits. All our bookkeeping
happens there, so that it costs a call nothing.
"""

import functools
import inspect
import sys
import time
import warnings
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from types import CodeType, FrameType, FunctionType
from typing import Any

import torch
from torch._C._dynamo.eval_frame import _debug_get_cache_entry_list, get_eval_frame_callback, set_eval_frame
from torch._dynamo import config, convert_frame, eval_frame, exc, pgo, trace_rules, utils
from torch._dynamo.hooks import Hooks
from torch._dynamo.types import ConvertFrameReturn, FrameAction, FrameExecStrategy
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from fuseline.compiler import logs
from fuseline.compiler.capture import early_builds, graph_breaks, settings
from fuseline.compiler.capture.broken_loops import BrokenLoops
from fuseline.compiler.capture.dynamic_shapes import Forecast
from fuseline.compiler.capture.frame_cache import records, restoring
from fuseline.compiler.capture.frame_cache.recording import Recording
from fuseline.compiler.capture.graph_breaks import GraphBreak
from fuseline.compiler.capture.graphs import Backend
from fuseline.compiler.compiled_graph import refusal
from fuseline.compiler.options import Options
from fuseline.compiler.patches.dynamo import lasting
from fuseline.compiler.torch_internals import spelled
from fuseline.diagnostics.explain import compilations
from fuseline.errors import Error, Unsupported
from fuseline.plan.program import Fallback
from fuseline.runtime import host
from fuseline.runtime.frozen.prepared import Store

# Neither of these results marks the code object, which other models share.
_RUN_FRAME_EAGERLY = ConvertFrameReturn(FrameExecStrategy(FrameAction.SKIP, FrameAction.DEFAULT), False)
_RUN_CALLEES_EAGERLY_TOO = ConvertFrameReturn(FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP), False)
_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_TORCH_COMPILES_WRAPPER = spelled("compile_wrapper", "_dynamo/eval_frame.py", "def {}(")
_REFUSALS = spelled("unimplemented", "_dynamo/exc.py", 'category: str = "{}"')  # a key of Dynamo's counters
# All calls together may compile this many times as often as the calls with one set of arguments. So may text
# generation, which takes two graphs for each kind of batch and of cache.
_LIMIT_FACTOR = 4
_MOST_RETRIES = 100  # a look-up that misses more often than this has not merely lost a race

_backends: weakref.WeakKeyDictionary[Callable[..., Any], Backend] = weakref.WeakKeyDictionary()


class GraphBreakError(Unsupported, exc.Unsupported):
    """What `fullgraph=True` raises: ours, and also what `torch.compile` would raise."""


class TracingError(Error, exc.TorchRuntimeError):
    """An op refused its operands while it was traced, and running it in PyTorch is forbidden."""


class _VersionMissedError(Exception):
    """Another thread made the version that fits, or moved it during the look-up. Nothing has run yet."""


def compile_function(function: Callable[..., Any], options: Options) -> Callable[..., Any]:
    source, backend = _plain_function(function), Backend(options, Store())
    compiler = _FrameCompiler(source, backend)
    new_breaks = compiler.new_breaks

    @functools.wraps(function)
    def call_compiled(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():  # becomes part of the caller's graph
            return function(*args, **kwargs)
        if forward_ad._current_level >= 0:  # no guard tells a dual tensor from a plain one
            _uncaptured(compiler.admit_transform, "forward-mode differentiation")
            return function(*args, **kwargs)
        entry = compiler.entry
        if (
            source.__code__ is not compiler.source_code
            or source.__defaults__ is not entry.__defaults__
            or source.__kwdefaults__ is not entry.__kwdefaults__
        ):
            entry = _uncaptured(compiler.follow, source)
        stance, retries = eval_frame._stance, 0  # `_FrameCompiler` reads `retries` from this frame
        is_default = stance.stance == "default" and stance.backend is None
        outer = set_eval_frame(
            compiler if is_default else _uncaptured(eval_frame._callback_from_stance, compiler)
        )
        try:
            while True:
                try:
                    return entry(*args, **kwargs)
                except _VersionMissedError:
                    retries += 1
        except Exception:
            _uncaptured(compiler.withdraw_new_breaks)
            raise
        finally:
            set_eval_frame(outer)
            if new_breaks:
                new_breaks.clear()

    lasting.never_capture(call_compiled)
    _backends[call_compiled] = backend
    release_with(call_compiled, call_compiled)
    return call_compiled


def release_with(owner: object, compiled: Callable[..., Any]) -> None:
    """Frees the memory that `compiled` runs in when `owner` dies. Dynamo may keep its graphs for ever."""
    weakref.finalize(owner, _backends[compiled].release).atexit = False


def backend_of(function: Any) -> Backend | None:
    return _backends.get(function) if isinstance(function, FunctionType) else None


def is_compiled(function: Any) -> bool:
    """Whether this is a result of `compile_function` or of `torch.compile`."""
    code = getattr(function, "__code__", None)
    return _is_our_call(code) or (code is not None and code.co_name == _TORCH_COMPILES_WRAPPER)


def _uncaptured(function: Callable[..., Any], *args: Any) -> Any:
    callback = set_eval_frame(None)
    try:
        return function(*args)
    finally:
        set_eval_frame(callback)


def is_running() -> bool:
    """Whether a compiled function is among the callers."""
    return get_eval_frame_callback() is not None


lasting.never_capture(_uncaptured)
lasting.never_capture(is_running)


@dataclass
class _History:
    """What compiling has learnt about one model."""

    shapes: dict[Any, Any] = field(default_factory=lambda: defaultdict(pgo.CodeState))
    # Dynamo's keys differ between processes, so the entry's sizes, which the frame cache stores, lie apart.
    entry_shapes: Any = field(default_factory=pgo.CodeState)
    versions: Counter[CodeType] = field(default_factory=Counter)
    # The same count, for each set of arguments that the code was called with.
    by_arguments: dict[CodeType, Counter[Hashable]] = field(default_factory=lambda: defaultdict(Counter))
    skipped: dict[CodeType, tuple[GraphBreak, ConvertFrameReturn]] = field(default_factory=dict)
    versions_made: dict[CodeType, compilations.Versions] = field(
        default_factory=lambda: defaultdict(compilations.Versions)
    )

    def limit_reached(self, frame: Any, forecast: Forecast) -> int | None:
        """The limit that forbids another version of this frame, if one does.

        Each set of optional arguments needs versions for one text and for a batch, so it is counted apart.
        """
        limit, code = config.recompile_limit, frame.f_code
        if self.versions[code] >= _LIMIT_FACTOR * limit:
            return _LIMIT_FACTOR * limit
        is_reached = self.by_arguments[code][forecast.argument_names] >= limit
        return limit if is_reached and not forecast.is_generating else None


class _FrameCompiler:
    """Dynamo's frame callback, with a recompile limit and a shape history for each model."""

    def __init__(self, source: FunctionType, backend: Backend) -> None:
        lasting.prepare_torch()
        self._backend, self._options = backend, backend.options
        self.source_code, self.entry = source.__code__, _private_copy(source)
        hooks = Hooks()
        convert: Any
        if self._options.fullgraph:
            convert = convert_frame.convert_frame_assert(backend)
        else:
            convert = convert_frame.convert_frame(backend, hooks)
        self._convert = convert_frame.catch_errors_wrapper(convert, hooks)
        self._torchdynamo_orig_backend = convert  # Dynamo follows this chain to tell whose a version is
        # By model, then by number of threads.
        self._histories: weakref.WeakKeyDictionary[Any, dict[int, _History]] = weakref.WeakKeyDictionary()
        self._versions: weakref.WeakSet[Any] = weakref.WeakSet()  # their guard managers
        self._broken_loops = BrokenLoops()
        self.new_breaks: list[tuple[GraphBreak, _History, CodeType, Hashable]] = []  # of the current call

    def __call__(self, frame: Any, cache_entry: Any, frame_state: Any) -> ConvertFrameReturn:
        code, call = frame.f_code, _call_in_progress()
        history = self._history(call.get("args", ()))
        if code in history.skipped:
            graph_break, result = history.skipped[code]
            self._admit(graph_break)
            return result
        with convert_frame.compile_lock:
            if (transform := torch._C._functorch.peek_interpreter_stack()) is not None:
                self.admit_transform(f"torch.func's {transform.key().name.lower()} transform")
                return _RUN_CALLEES_EAGERLY_TOO
            if _is_traced_by_another_tool():
                return _RUN_CALLEES_EAGERLY_TOO
            if call.get("retries", 0) < _MOST_RETRIES and self._has_version_for(frame):
                if code is self.entry.__code__:
                    raise _VersionMissedError
                return _RUN_CALLEES_EAGERLY_TOO
            if not frame_state:  # Dynamo knows nothing of this code, as after torch.compiler.reset()
                del history.versions[code]
                history.by_arguments[code].clear()
            forecast = Forecast(frame.f_locals, history.versions[code])
            if (limit := history.limit_reached(frame, forecast)) is not None:
                return self._give_up(code, history, limit)
            return self._compile(frame, cache_entry, frame_state, history, forecast, self._name(code, call))

    def follow(self, source: FunctionType) -> FunctionType:
        """Updates the entry after the function's code or defaults were replaced, as by autoreload."""
        if source.__code__ is not self.source_code:
            self.entry = _private_copy(source)
            self.source_code = source.__code__
        self.entry.__defaults__, self.entry.__kwdefaults__ = source.__defaults__, source.__kwdefaults__
        return self.entry

    def admit_transform(self, transform: str) -> None:
        """A transform needs to see PyTorch's ops. `explain` reports that, and `strict` refuses it."""
        cause = f"it was called under {transform}; compile the transformed function instead"
        self._admit(
            GraphBreak([graph_breaks.describe_skip(self.source_code, cause)], self._options.strict, ())
        )

    def withdraw_new_breaks(self) -> None:
        """Dynamo breaks the graph where a call raises. One bad input must not slow all later calls."""
        for graph_break, history, code, argument_names in self.new_breaks:
            graph_break.withdrawn = True
            history.versions[code] -= 1
            history.by_arguments[code][argument_names] -= 1
            history.skipped.pop(code, None)
            self._broken_loops.forget(code)

    def _history(self, arguments: Sequence[Any]) -> _History:
        """The model is the call's first argument: the instances of a class share its compiled method."""
        model = next(iter(arguments), None)
        owner = model if isinstance(model, torch.nn.Module) else self
        # Dynamo traces again for each number of threads, which must not use up the limit.
        return self._histories.setdefault(owner, defaultdict(_History))[torch.get_num_threads()]

    def _name(self, code: CodeType, call: Mapping[str, Any]) -> str:
        """A model's entry is named after the model, because its `forward` is often a decorator's wrapper."""
        model = next(iter(call.get("args", ())), None)
        if code is not self.entry.__code__ or not isinstance(model, torch.nn.Module):
            return graph_breaks.describe_code(code)
        method = getattr(call.get("function"), "__name__", "")
        if hasattr(type(model), method):
            return f"{type(model).__name__}.{method}"
        return type(model).__name__ if graph_breaks.is_ours(code) else graph_breaks.describe_code(code)

    def _has_version_for(self, frame: Any) -> bool:
        managers = (entry.guard_manager for entry in _debug_get_cache_entry_list(frame.f_code))
        return any(manager in self._versions and manager.check(frame.f_locals) for manager in managers)

    def _give_up(self, code: CodeType, history: _History, limit: int) -> ConvertFrameReturn:
        cause = f"it hit the recompile limit of {limit}"
        fallback = graph_breaks.describe_skip(code, cause)
        if self._options.fullgraph:
            raise GraphBreakError(refusal("fullgraph", [fallback]))
        graph_break = GraphBreak([fallback], self._options.strict, history.versions_made[code].made)
        self._admit(graph_break)
        if self._broken_loops.is_piece(code):  # its loop may well pass it something new each time
            history.skipped[code] = graph_break, _RUN_FRAME_EAGERLY
            return _RUN_FRAME_EAGERLY
        history.skipped[code] = graph_break, _RUN_CALLEES_EAGERLY_TOO
        warnings.warn(
            f"{fallback.reason}. Calls that fit no compiled version run in PyTorch. To see what keeps "
            "changing, set TORCH_LOGS=recompiles; to allow more, raise torch._dynamo.config.recompile_limit.",
            RuntimeWarning,
            stacklevel=3,
        )
        return _RUN_CALLEES_EAGERLY_TOO

    def _compile(
        self, frame: Any, cache_entry: Any, frame_state: Any, history: _History, forecast: Forecast, name: str
    ) -> Any:
        code = frame.f_code
        start = time.perf_counter()
        compilation = history.versions_made[code].next(name, frame.f_locals)
        with compilations.recorded(compilation, "Dynamo"):
            result, fallbacks = self._restore_or_trace(frame, cache_entry, frame_state, history, forecast)
        if result.guarded_code is None and not fallbacks:
            return result  # library code, or a frame without tensors
        graph_break = GraphBreak(fallbacks, self._options.strict, compilation.versions)
        if fallbacks:
            self._admit(graph_break)
            self.new_breaks.append((graph_break, history, code, forecast.argument_names))
        history.versions[code] += 1
        history.by_arguments[code][forecast.argument_names] += 1
        if result.guarded_code is None:
            history.skipped[code] = graph_break, _RUN_FRAME_EAGERLY
            return _RUN_FRAME_EAGERLY
        manager = result.guarded_code.guard_manager
        if fallbacks:
            manager.root.add_epilogue_lambda_guard(
                self._is_current(code), ["no other version is better"], None
            )
        self._versions.add(manager)
        history.versions_made[code].add(compilation, manager)
        logs.log_time(f"capture and compilation of {code.co_name}", start)
        if fallbacks:
            # An epilogue guard is checked last, so only when this version is about to run.
            manager.root.add_epilogue_lambda_guard(graph_break.admit, ["the graph break is allowed"], None)
        return result

    def _is_current(self, code: CodeType) -> Callable[[Any], bool]:
        """A version with a break gives way to the outlined function, and that to any version with none."""
        loops = self._broken_loops
        if not loops.outlined(code):
            return lambda frame_locals: not loops.outlined(code)
        managers = (entry.guard_manager for entry in _debug_get_cache_entry_list(code))
        earlier = [manager for manager in managers if manager in self._versions]

        def is_needed(frame_locals: Any) -> bool:
            with torch._C._EnableTorchFunction():  # guards turn it off, and also check that it is on
                return not any(manager.check(frame_locals) for manager in earlier)

        return is_needed

    def _restore_or_trace(
        self, frame: Any, cache_entry: Any, frame_state: Any, history: _History, forecast: Forecast
    ) -> tuple[Any, list[Fallback]]:
        """The frame cache holds the entries that became one graph."""
        code, is_entry = frame.f_code, frame.f_code is self.entry.__code__
        version = history.versions[code]
        patched = functools.partial(
            settings.applied,
            self._options.dynamic,
            is_entry,
            shape_history=defaultdict(lambda: history.entry_shapes) if is_entry else history.shapes,
            forecast=forecast,
            broken_loops=self._broken_loops,
            # The graph is traced again after the user's passes, which a run-time float does not survive.
            floats_vary=version > 0 and not self._options.passes,
        )
        key = records.key_of(frame, history.entry_shapes, version, self._backend) if is_entry else None
        if key and (found := restoring.find(key, frame, frame_state, self._backend, patched(observer=None))):
            result, history.entry_shapes = found
            return result, []
        recording = Recording(key) if key else None
        result, fallbacks = self._trace(frame, cache_entry, frame_state, patched(observer=recording))
        if recording and result.guarded_code and not fallbacks:
            recording.store(result.guarded_code.code, history.entry_shapes)
        return result, fallbacks

    def _trace(
        self, frame: Any, cache_entry: Any, frame_state: Any, patches: AbstractContextManager[None]
    ) -> tuple[Any, list[Fallback]]:
        """Gives Dynamo's result and the code that it left uncaptured, which only its statistics record."""
        code, is_entry = frame.f_code, frame.f_code is self.entry.__code__
        if is_entry:
            early_builds.start_for_call(
                frame.f_locals.values(), host.target(self._options.target, precision=self._options.precision)
            )
        break_count, refusals = len(utils.graph_break_reasons), utils.counters[_REFUSALS].copy()
        try:
            with patches:
                result = self._convert(frame, cache_entry, frame_state)
        except exc.Unsupported as error:
            raise GraphBreakError(f"Cannot capture {code.co_name} as one graph: {error}") from None
        except exc.TorchRuntimeError as error:
            # Either eager raises too, with a better message, or only the op's fake implementation does.
            skip = graph_breaks.describe_skip(code, str(error))
            if self._options.strict or self._options.fullgraph:
                message = f"{skip.reason}\nPyTorch itself probably refuses these arguments too."
                raise TracingError(message, error.real_stack) from None
            return _RUN_FRAME_EAGERLY, [skip]
        except IndexError as error:  # an op's, which Dynamo lets out before the frame has done anything
            if self._options.strict or self._options.fullgraph:
                raise
            return _RUN_FRAME_EAGERLY, [graph_breaks.describe_skip(code, str(error))]
        except (exc.InternalTorchDynamoError, AssertionError) as fault:
            skip = graph_breaks.describe_skip(code, f"tracing failed: {fault}")
            if self._options.strict or self._options.fullgraph:
                raise Unsupported(
                    refusal("strict" if self._options.strict else "fullgraph", [skip])
                ) from fault
            message = f"Fuseline failed to compile: {skip.reason}\nIt runs in PyTorch."
            warnings.warn(message, RuntimeWarning, stacklevel=4)
            return _RUN_FRAME_EAGERLY, [skip]
        if result.guarded_code is not None:
            breaks = utils.graph_break_reasons[break_count:]
            return result, list(dict.fromkeys(map(graph_breaks.describe_break, breaks)))
        messages = list(utils.counters[_REFUSALS] - refusals)
        if is_entry:
            messages.append("Dynamo skipped it")
        elif code.co_flags & _RESUMABLE:  # generators are only ever captured as part of their caller
            messages.clear()
        return result, [graph_breaks.describe_skip(code, message) for message in messages[:1]]

    @staticmethod
    def _admit(graph_break: GraphBreak) -> None:
        if not graph_break.admit() and graph_break.strict:
            raise Unsupported(refusal("strict", graph_break.fallbacks))


def _plain_function(function: Any) -> Any:
    """Dynamo starts only from plain functions outside PyTorch, though it inlines any callable."""

    def forward(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    can_start = isinstance(function, FunctionType) and not (
        trace_rules.check(function.__code__) or _is_our_call(function.__code__)
    )
    return function if can_start else forward


def _private_copy(source: FunctionType) -> FunctionType:
    """Dynamo stores versions and skip marks on a code object. A copy keeps ours apart from any others."""
    code = source.__code__.replace()
    entry = FunctionType(code, source.__globals__, None, source.__defaults__, source.__closure__)
    entry.__kwdefaults__ = source.__kwdefaults__
    lasting.always_capture(code)
    return entry


def _call_in_progress() -> Mapping[str, Any]:
    """The variables of the innermost `call_compiled`."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and not _is_our_call(frame.f_code):
        frame = frame.f_back
    return frame.f_locals if frame else {}


def _is_our_call(code: CodeType | None) -> bool:
    return code is not None and code.co_name == "call_compiled" and code.co_filename == __file__


def _is_traced_by_another_tool() -> bool:
    """Export, FX, TorchScript and dispatch modes need to see PyTorch's ops."""
    return (
        torch.compiler.is_exporting()
        or torch.fx._symbolic_trace.is_fx_symbolic_tracing()
        or torch._C._is_tracing()
        or torch._C._len_torch_dispatch_stack() > 0
    )
