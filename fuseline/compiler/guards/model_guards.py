"""Skips Dynamo's guards on a model and on its code while nothing that they read has changed.

There are thousands, and once a call has swept the caches, the walk over them waits for memory at each step.
Any change at all sends the call back to those guards, which alone can refuse it.
"""

import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch._dynamo import convert_frame
from torch._guards import Guard, Source

from fuseline.compiler.guards.model_state import Reader, State, versions_follow_attributes
from fuseline.compiler.guards.shortcuts import Shortcut, Variables
from fuseline.compiler.patches.replacing import replaced

_Question = tuple[str, Source, Any]  # a guard's kind, its source, and a second source or a name

_LEAST_GUARDS = 200  # fewer are checked sooner than Python is called
_PATIENCE = 50  # reading the state of a model that keeps changing may take one part in so many of the time


@contextmanager
def kept_apart() -> Iterator[None]:
    build_all = convert_frame.CheckFunctionManager

    def build(code: Any, output: Any, *args: Any, **kwargs: Any) -> Any:
        def build_from(guards: Collection[Guard]) -> Any:
            with replaced(output.guards, "inner", guards):
                return build_all(code, output, *args, **kwargs)

        reader = Reader(output.local_scope, output.global_scope)
        covered: list[Guard] = []
        rest: list[Guard] = []
        for guard in output.guards:
            (covered if reader.covers(*_question(guard)) else rest).append(guard)
        if len(covered) < _LEAST_GUARDS or not versions_follow_attributes():
            return build_all(code, output, *args, **kwargs)
        walked: list[Guard] = []
        for guard in _once_for_each_class(rest, covered, reader):
            (covered if reader.covers_with_bindings(*_question(guard)) else walked).append(guard)
        main, apart = build_from(walked), build_from(covered)
        _Check(list(map(_question, covered)), apart.guard_manager, main.guard_manager)
        apart.guard_manager = main.guard_manager  # what to discard when a type that is known by its id dies
        return main

    with replaced(convert_frame, "CheckFunctionManager", build):
        yield


def _question(guard: Guard) -> _Question:
    """A guard, without its hold on all that was traced."""
    keywords = getattr(guard.create_fn, "keywords", {})
    operand = keywords.get("source_b") or keywords.get("attr")
    return guard.inner_create_fn().__name__, guard.originating_source, operand


def _once_for_each_class(guards: Sequence[Guard], covered: Sequence[Guard], reader: Reader) -> list[Guard]:
    """Each layer that calls `super()` brings guards on its class, and the way to them through the model."""
    typed = {source.name for kind, source, _ in map(_question, covered) if kind == "TYPE_MATCH"}
    distinct: dict[Any, Guard] = {}
    for guard in guards:
        key: Any = id(guard)
        if (found := reader.class_behind(guard.originating_source)) and found[0].name in typed:
            key = guard.create_fn, found[1], guard.name.replace(found[0].name, "x")
        distinct.setdefault(key, guard)
    return list(distinct.values())


class _Check(Shortcut):
    """Stands in for `guards`, among those of `main`. It knows the model's state, and the ids of its parts."""

    def __init__(self, questions: Sequence[_Question], guards: Any, main: Any) -> None:
        super().__init__(main, "the model is as it was")
        self._questions, self._guards = questions, guards
        self._next_reading = 0.0
        # Dynamo checks that the inputs and the model's parts are distinct, which neither half can see alone.
        self._inputs, self._parts = _distinct_objects(main), _distinct_objects(guards)
        check_main = main.root.check_verbose
        main.check_verbose = lambda variables: (
            verdict if not (verdict := guards.check_verbose(variables)).result else check_main(variables)
        )

    def passes(self, variables: Variables) -> bool:
        if (known := self._known) is not None and known[0].holds(variables):
            part_ids = known[1]
        elif self._guards.check(variables):
            part_ids = frozenset(map(id, self._parts(variables)))
            self._remember(variables, part_ids)
        else:
            return False
        return part_ids.isdisjoint(map(id, self._inputs(variables)))

    def _remember(self, variables: Variables, part_ids: frozenset[int]) -> None:
        self.forget()
        if (start := time.perf_counter()) < self._next_reading:
            return
        reader = Reader(variables, self._guards.global_scope["G"])
        if all(reader.covers_with_bindings(*asked) for asked in self._questions):
            state = State(reader, self.forget)
            if self._guards.check(variables):  # another thread may have changed something meanwhile
                self._known = state, part_ids
        self._next_reading = start + _PATIENCE * (time.perf_counter() - start)


def _distinct_objects(guards: Any) -> Any:
    names = ", ".join(guards.no_tensor_aliasing_sources)
    return eval(f"lambda L: [{names}]", {**guards.global_scope, **guards.closure_vars})
