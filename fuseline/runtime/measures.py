"""Computes a plan's sizes in instalments, if some of them come from data.

A size is computed after the last of the calls that it needs, and is 0 until then. The bytes of an arena are
the most that any buffer reaches, so they are brought up to date after each call, and the arena is taken anew.
"""

from collections import ChainMap, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial

from fuseline.errors import InvalidValueError
from fuseline.plan import expressions
from fuseline.plan.encoding import Encoder, Opcode, Slot
from fuseline.plan.expressions import Expression
from fuseline.plan.plan import THREADS, Plan
from fuseline.runtime import runner
from fuseline.runtime.arena import ArenaPool
from fuseline.runtime.arguments import Frame, LinkedStep, Values
from fuseline.runtime.sizes import size_reader

_START = 0  # the instalment that needs only the inputs. The nth call's is number n.
_record: ContextVar[dict[str, int] | None] = ContextVar("fuseline_measured", default=None)


@contextmanager
def recorded(symbols: dict[str, int]) -> Iterator[None]:
    """A plan that measures sizes meanwhile leaves the values of its symbols here."""
    token = _record.set(symbols)
    try:
        yield
    finally:
        _record.reset(token)


class Measures:
    def __init__(self, plan: Plan, encoder: Encoder, positions: Mapping[str, int]) -> None:
        self.plan, self.encoder, self.positions = plan, encoder, positions
        self.calls = {name: number for number, name in enumerate(plan.measures, _START + 1)}
        needs = expressions.measured_by(plan.sizes, self.calls)
        self._instalments = self.calls | {name: self.calls[call] for name, call in needs.items()}
        self._updates: list[LinkedStep] = []

    def after(self, call: str) -> LinkedStep:
        """The step that follows a call. It works once `around` has seen all the steps."""
        updates, number = self._updates, self.calls[call]
        return lambda values, frame: updates[number](values, frame)

    def around(self, steps: Sequence[LinkedStep], arenas: ArenaPool) -> list[LinkedStep]:
        plan, encoder = self.plan, self.encoder
        checks: defaultdict[int, list[int]] = defaultdict(list)
        for assumption in plan.assumptions:
            if (number := self._instalment(assumption)) != _START:
                checks[number].append(encoder.slot(assumption))
        symbols = {name: encoder.slot(name) for name in plan.sizes}
        growing = {
            Slot.ARENA_BYTES,
            Slot.SCRATCH_BYTES,
            *(encoder.slot(part.bytes) for part in plan.workspaces),
        }
        is_native = plan.arena is not None and not encoder.lacking
        computers = self._natively(growing) if is_native else self._in_python(growing)
        arena_at = self.positions["the arena"] if plan.arena else None
        for number, compute in enumerate(computers):
            self._updates.append(partial(_update, compute, checks[number], arenas, arena_at))
        return [self._updates[_START], *steps, partial(_finish, symbols, arenas, arena_at)]

    def _instalment(self, size: Expression) -> int:
        return max(
            (self._instalments.get(name, _START) for name in expressions.names_in(size)), default=_START
        )

    def _natively(self, growing: set[int]) -> Iterator[LinkedStep]:
        words = self.encoder.size_code
        instructions = [words[at : at + 4] for at in range(0, len(words) - 1, 4)]
        named = self.encoder.named_slots()
        for _, result, *operands in reversed(instructions):
            if result in growing and result not in named:
                growing.update(operands)
        when: defaultdict[int, set[int]] = defaultdict(lambda: {_START})  # by slot
        reads, code = defaultdict(list), defaultdict[int, list[int]](list)
        for read, slot in self.encoder.reads.items():
            when[slot] = {number := self._instalment(read)}
            reads[number].append((slot, self.positions[str(read.operands[0])], size_reader(read), None))
        for opcode, result, left, right in instructions:
            changes = when[left] | when[right]
            when[result] = changes if result in growing and result not in named else {max(changes)}
            for number in when[result]:
                code[number] += [opcode, result, left, right]
        for number in range(len(self.calls) + 1):
            yield runner.step("compute_sizes", reads[number], [*code[number], Opcode["END"]])

    def _in_python(self, growing: set[int]) -> Iterator[LinkedStep]:
        symbols_at, sizes = self.positions["the symbols"], self.plan.sizes
        names = defaultdict(list)
        slots: defaultdict[int, dict[int, Expression]] = defaultdict(dict)
        inputs: defaultdict[int, dict[str, int]] = defaultdict(dict)
        for name in sizes:
            names[self._instalments.get(name, _START)].append(name)
        for slot, size in self.encoder.computed.items():
            for number in range(len(self.calls) + 1) if slot in growing else [self._instalment(size)]:
                slots[number][slot] = size
        for read in self.encoder.reads:
            inputs[self._instalment(read)][str(read.operands[0])] = self.positions[str(read.operands[0])]

        def compute(number: int, values: Values, frame: Frame) -> None:
            if number == _START:
                values[symbols_at] = dict.fromkeys(sizes, 0) | {THREADS: frame[Slot.THREADS]}
            known = ChainMap(values[symbols_at], {name: values[at] for name, at in inputs[number].items()})
            for name in names[number]:
                known[name] = expressions.evaluate(sizes[name], known)
            for slot, size in slots[number].items():
                frame[slot] = expressions.evaluate(size, known)

        return (partial(compute, number) for number in range(len(self.calls) + 1))


_THREADS, _ARENA, _SCRATCH, _ARENA_BYTES, _SCRATCH_BYTES = map(int, Slot)


def _update(
    compute: LinkedStep,
    checks: Sequence[int],
    arenas: ArenaPool,
    at: int | None,
    values: Values,
    frame: Frame,
) -> None:
    if compute(values, frame) or not all(map(frame.__getitem__, checks)):
        raise InvalidValueError("a size that comes from data is not as the compiled graph assumes")
    if at is not None:
        if values[at] is not None:
            arenas.give_back(values[at])
        values[at] = arena = arenas.take(frame[_ARENA_BYTES], frame[_THREADS] * frame[_SCRATCH_BYTES])
        frame[_ARENA], frame[_SCRATCH] = arena.address, arena.sparse_address


def _finish(
    symbols: Mapping[str, int], arenas: ArenaPool, at: int | None, values: Values, frame: Frame
) -> None:
    if at is not None:
        arenas.give_back(values[at])
    if (record := _record.get()) is not None:
        record.update({name: frame[slot] for name, slot in symbols.items()})
