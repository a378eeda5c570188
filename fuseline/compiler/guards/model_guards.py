"""Skips Dynamo's guards on a model and on its code while nothing that they read has changed.

There are thousands, and once a call has swept the caches, the walk over them waits for memory at each step.
Any change at all sends the call back to those guards, which alone can refuse it.
"""

import time
import weakref
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

from torch._guards import Guard, Source

from fuseline.compiler.guards.model_state import Reader, quick_check, versions_follow_attributes
from fuseline.compiler.guards.shortcuts import Shortcut, Variables
from fuseline.compiler.torch_internals import guard_kinds

Question = tuple[str, Source, Any]  # a guard's kind, its source, and a second source or a name

_ON_SAVED_TENSORS = guard_kinds("AUTOGRAD_SAVED_TENSORS_HOOKS")
_LEAST_GUARDS = 200  # fewer are checked sooner than Python is called
_PATIENCE = 50  # reading the state of a model that keeps changing may take one part in so many of the time


def split(guards: Collection[Guard], output: Any, is_bound: bool) -> tuple[list[Guard], list[Guard]] | None:
    """The guards that Dynamo must still walk, and those that a `ModelCheck` can stand in for, if it pays."""
    reader = Reader(output.local_scope, output.global_scope)
    covered: list[Guard] = []
    rest: list[Guard] = []
    for guard in guards:
        (covered if reader.covers(*question(guard)) else rest).append(guard)
    if not (is_bound or len(covered) >= _LEAST_GUARDS) or not versions_follow_attributes():
        return None
    walked: list[Guard] = []
    for guard in _once_for_each_class(rest, covered, reader):
        if not (is_bound and question(guard)[0] in _ON_SAVED_TENSORS):  # a bound graph saves none
            (covered if reader.covers_with_bindings(*question(guard)) else walked).append(guard)
    return walked, covered


def question(guard: Guard) -> Question:
    """What a guard asks. The guard itself would keep alive all that was traced."""
    keywords = getattr(guard.create_fn, "keywords", {})
    operand = keywords.get("source_b") or keywords.get("attr")
    return guard.inner_create_fn().__name__, guard.originating_source, operand


def _once_for_each_class(guards: Sequence[Guard], covered: Sequence[Guard], reader: Reader) -> list[Guard]:
    """Each layer that calls `super()` brings guards on its class, and the way to them through the model."""
    typed = {source.name for kind, source, _ in map(question, covered) if kind == "TYPE_MATCH"}
    distinct: dict[Any, Guard] = {}
    for guard in guards:
        key: Any = id(guard)
        if (found := reader.class_behind(guard.originating_source)) and found[0].name in typed:
            operands = repr(getattr(guard.create_fn, "keywords", None))
            key = guard.inner_create_fn(), operands, found[1], guard.name.replace(found[0].name, "x")
        distinct.setdefault(key, guard)
    return list(distinct.values())


@dataclass
class _Seen:
    """The models that a quick check is for, and what has been bound to their tensors meanwhile."""

    models: dict[int, weakref.ref[Any]]
    bound_for: tuple[int, ...] | None = None
    run: Callable[..., Any] | None = None


class ModelCheck(Shortcut):
    """Stands in for `guards`, beside those of `main`."""

    def __init__(self, questions: Sequence[Question], guards: Any, main: Any, has_tensor_guard: bool) -> None:
        """`has_tensor_guard` says whether `main` has a guard on any tensor."""
        super().__init__(main, "the model is as it was")
        self._questions, self._guards, self._has_tensor_guard = questions, guards, has_tensor_guard
        self._seen: _Seen | None = None
        self._next_reading = 0.0
        # Dynamo checks that the inputs and the model's parts are distinct, which neither half can see alone.
        self._scope = {**main.global_scope, **main.closure_vars}
        self._input_sources = list(main.no_tensor_aliasing_sources)
        self._inputs, self._parts = _distinct_objects(main), _distinct_objects(guards)
        check_main = main.root.check_verbose
        main.check_verbose = lambda variables: (
            verdict if not (verdict := guards.check_verbose(variables)).result else check_main(variables)
        )

    def passes(self, variables: Variables) -> bool:
        if not self._guards.check(variables):  # what is remembered may be right for another model
            return False
        part_ids = frozenset(map(id, self._parts(variables)))
        if not part_ids.isdisjoint(map(id, self._inputs(variables))):
            return False
        self.remembered = self._seen = None
        if (start := time.perf_counter()) >= self._next_reading:
            self._remember(variables, part_ids)
            self._next_reading = start + _PATIENCE * (time.perf_counter() - start)
        return True

    def forget(self, _: object = None) -> None:
        """A full collection is no sign that the model keeps changing, and takes longer than a reading."""
        self.remembered, self._seen, self._next_reading = None, None, 0.0

    def bound_call(
        self, models: Sequence[Any], bind: Callable[..., Callable[..., Any]]
    ) -> Callable[..., Any] | None:
        """What `bind(*models)` gave for the state that the guard has just found unchanged, if there is one.

        Another thread may have put a later state in its place, which serves too if it is of these models.
        """
        has_passed, self.has_passed = self.has_passed, False  # a stance of torch.compiler may skip guards
        if not has_passed or (seen := self._seen) is None:
            return None
        ids = (id(models[0]),) if len(models) == 1 else tuple(map(id, models))
        if seen.bound_for is None and all(model in seen.models for model in ids):
            seen.run = bind(*models)
            seen.bound_for = ids
        return seen.run if seen.bound_for == ids else None

    def _remember(self, variables: Variables, part_ids: frozenset[int]) -> None:
        reader = Reader(variables, self._guards.global_scope["G"])
        if all(reader.covers_with_bindings(*asked) for asked in self._questions):
            check = quick_check(reader, self._input_sources, part_ids, self._scope, self._has_tensor_guard)
            models = {id(model): weakref.ref(model, self.forget) for model in reader.models.values()}
            if self._guards.check(variables):  # another thread may have changed something meanwhile
                self._seen, self.remembered = _Seen(models), check


def _distinct_objects(guards: Any) -> Any:
    names = ", ".join(guards.no_tensor_aliasing_sources)
    return eval(f"lambda L: [{names}]", {**guards.global_scope, **guards.closure_vars})
