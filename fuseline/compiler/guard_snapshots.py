"""Skips the guards on a model and on its libraries while nothing that they read has changed.

There are thousands, and once a call has swept the caches, Dynamo's walk over them waits for memory at each
step: about 10 microseconds for each submodule. A flat list of the same objects is checked far sooner.
"""

import gc
import weakref
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any
from unittest.mock import patch

from torch import nn
from torch._C._dynamo.guards import TensorGuards
from torch._dynamo import convert_frame
from torch._guards import Guard

from fuseline.compiler.footprints import Footprint, OpaqueError, Question, dictionaries_have_versions, span_of
from fuseline.errors import Error
from fuseline.runtime import memory_watch

_LEAST_GUARDS = 100  # fewer are checked sooner than Python is called
_HITS_THAT_REPAY = 32  # what taking a snapshot costs

_checks: weakref.WeakSet["_Check"] = weakref.WeakSet()


@contextmanager
def in_use(for_buffers: bool) -> Iterator[None]:
    """Without `for_buffers`, Dynamo goes on checking that no argument is one of the model's buffers."""
    build_all = convert_frame.CheckFunctionManager

    def build(code: Any, output: Any, *args: Any, **kwargs: Any) -> Any:
        def build_from(guards: Collection[Guard]) -> Any:
            with patch.object(output.guards, "inner", guards):
                return build_all(code, output, *args, **kwargs)

        groups = _groups(output.guards, {"L": output.local_scope, "G": output.global_scope}, for_buffers)
        moved = {id(guard) for guards in groups.values() for guard in guards}
        result = build_from([guard for guard in output.guards if id(guard) not in moved])
        for description, guards in groups.items():
            part = build_from(guards)
            check = _Check(list(map(Question.of, guards)), part.guard_manager, output.global_scope)
            result.guard_manager.root.add_epilogue_lambda_guard(check.passes, [description], None)
            part.guard_manager = result.guard_manager  # what to discard when an object known by its id dies
        return result

    with patch.object(convert_frame, "CheckFunctionManager", build):
        yield


def _groups(guards: Any, scope: Mapping[str, Any], for_buffers: bool) -> dict[str, list[Guard]]:
    """The model's guards are apart from the others, which may read the globals of a running script."""
    if len(guards) < _LEAST_GUARDS or not dictionaries_have_versions():
        return {}
    groups, footprint = defaultdict(list), Footprint(scope)
    for guard in guards:
        question = Question.of(guard)
        is_buffer = "._buffers[" in guard.name
        if question.kind != "TENSOR_MATCH" or "._parameters[" in guard.name or (is_buffer and for_buffers):
            with suppress(OpaqueError):
                is_model = any(isinstance(each, nn.Module) for each in footprint.add(question))
                subject = "submodules, hooks, settings and kinds of weights" if is_model else "globals"
                groups[f"the {subject} are as they were"].append(guard)
    return {description: each for description, each in groups.items() if len(each) >= _LEAST_GUARDS}


class _Snapshot:
    def __init__(self, footprint: Footprint, global_scope: Mapping[str, Any]) -> None:
        self._find_anchors = eval(f"lambda L: [{', '.join(footprint.anchors)}]", {"G": global_scope})
        self._anchors = list(map(id, footprint.anchors.values()))
        spans = list(map(span_of, footprint.objects.values()))
        self._tensors = tuple(footprint.tensors.values())
        self._unchanged = memory_watch.watch(spans, memory_watch.read(spans))
        self._layouts = TensorGuards(*self._tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        # A model must be free to die. Its memory is read only in a call that has it as an anchor.
        models = set(map(id, footprint.models))
        self._kept = [each for identity, each in footprint.objects.items() if identity not in models]

    def holds(self, frame_locals: Mapping[str, Any]) -> bool:
        try:
            anchors = list(map(id, self._find_anchors(frame_locals)))
        except (LookupError, AttributeError, TypeError):
            return False
        return anchors == self._anchors and self._unchanged() and self._layouts.check(*self._tensors)


class _Check:
    def __init__(self, questions: Sequence[Question], guards: Any, global_scope: Mapping[str, Any]) -> None:
        self._questions, self._guards, self._global_scope = questions, guards, global_scope
        self.forget()
        _checks.add(self)

    def passes(self, frame_locals: Mapping[str, Any]) -> bool:
        if (snapshot := self._snapshot) is not None and snapshot.holds(frame_locals):
            self._hits += 1
            return True
        if not self._guards.check(frame_locals):
            return False
        self._misses = 1 if self._hits >= _HITS_THAT_REPAY else self._misses + 1
        self._snapshot, self._hits = None, 0
        if self._misses.bit_count() == 1:  # ever more rarely, if something changes in each call
            with suppress(OpaqueError, Error):  # the latter if there is no C++ compiler
                self._take_snapshot(frame_locals)
        return True

    def forget(self, _: object = None) -> None:
        self._snapshot: _Snapshot | None = None
        self._hits = self._misses = 0

    def _take_snapshot(self, frame_locals: Mapping[str, Any]) -> None:
        footprint = Footprint({"L": frame_locals, "G": self._global_scope})
        for question in self._questions:
            footprint.add(question)
        snapshot = _Snapshot(footprint, self._global_scope)
        if self._guards.check(frame_locals):  # another thread may have changed something meanwhile
            self._deaths = [weakref.ref(each, self.forget) for each in footprint.models]
            self._snapshot = snapshot


def _before_collection(phase: str, info: Mapping[str, int]) -> None:
    """Dynamo keeps guards for ever, and a snapshot may hold a model through a submodule that refers to it."""
    if phase == "start" and info["generation"] == 2:
        for check in list(_checks):
            check.forget()


gc.callbacks.append(_before_collection)
