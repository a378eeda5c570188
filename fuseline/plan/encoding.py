"""A plan as the 64-bit words that the native runner reads (see native/runner/runner.cpp).

A call has a *frame*: an array of slots, which hold its sizes and addresses. Instructions refer to slots.
"""

import enum
import struct
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

from fuseline.plan.expressions import READS, Expression, Operation, total
from fuseline.plan.plan import THREADS, Arena, Call, Control, Kernel, Loop, Plan, Region, Run, Step, nested

# The first slots of each frame. The caller fills the first three, and the runner the others.
Slot = enum.IntEnum("Slot", "THREADS ARENA SCRATCH ARENA_BYTES SCRATCH_BYTES", start=0)
Item = enum.IntEnum("Item", "END PHASE WINDOW LOOP BRANCH", start=0)

_ON_INTEGERS = (
    *("add", "mul", "floordiv", "ceil_div", "mod", "max", "min", "and_", "or_"),
    *("lt", "le", "eq", "ne", "ge", "gt"),
)
_ON_FLOATS = ("add", "mul", "truediv", "sqrt")
_TO_INTEGER = ("trunc", "floor", "ceil", "round")
Opcode = enum.IntEnum(  # type: ignore[misc]
    "Opcode",
    [
        "END",
        "TO_FLOAT",
        *(name.upper() for name in (*_ON_INTEGERS, *_TO_INTEGER)),
        *(f"FLOAT_{name.upper()}" for name in _ON_FLOATS),
    ],
    start=0,
)


def declarations() -> str:
    """C++ for the names above."""
    enums = (
        f"enum class {kind.__name__} : long {{ {', '.join(kind.__members__)} }};"
        for kind in (Slot, Item, Opcode)
    )
    return "".join(f"{line}\n" for line in enums)


@dataclass(frozen=True)
class Function:
    """A native function, by the position of its library among those of a program."""

    library: int
    name: str


@dataclass(frozen=True)
class Address:
    """Of a buffer that does not lie in the arena."""

    buffer: str


@dataclass(frozen=True)
class Phase:
    function: Function
    driver: Function | None


PhasesOf = Callable[[Kernel], Sequence[Phase]]


class Encoder:
    """Gives slots to a plan's sizes and addresses as they are asked for."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self.frame = [0] * len(Slot)  # as each call starts with it
        self.reads: dict[Operation, int] = {}  # the caller puts these sizes of the inputs in their slots
        self.addresses: dict[Address | Function, int] = {}  # and these
        self.computed: dict[int, Expression] = {}  # the sizes that were asked for and vary, by slot
        self.lacking: str | None = None  # an operation that the runner cannot compute, so the caller must
        self._code: list[int] = []
        self._slots: dict[Hashable, int] = {THREADS: Slot.THREADS}
        self._floats: set[int] = set()
        arenas = filter(None, (plan.arena, *plan.workspaces))
        self._arenas = {name: arena for arena in arenas for name in arena.offsets}
        controls = [step for step in nested(plan.steps) if isinstance(step, Control)]
        self._windows = {
            name: window for step in controls for body in step.bodies for name, window in body.windows.items()
        }
        counters = (
            name for step in controls if isinstance(step, Loop) for name in (step.counter, step.parity)
        )
        self._slots |= {name: self._new_slot() for name in (*counters, *map(_offset_of, self._windows))}
        self._variables = set(self._slots)  # the symbols that do not follow from the inputs
        for name, size in plan.sizes.items():
            self._slots[name] = self._slot(size)
        for slot, size in (
            (Slot.ARENA_BYTES, plan.arena.bytes if plan.arena else 0),
            (Slot.SCRATCH_BYTES, plan.scratch_bytes),
        ):
            if isinstance(size, int):
                self.frame[slot] = size
            else:
                self._code += [Opcode["ADD"], slot, self._slot(size), self._slot(0)]
                self.computed[slot] = size

    @property
    def size_code(self) -> list[int]:
        """For each instruction: its opcode, the slot of its result, and those of two operands."""
        return [*self._code, Opcode["END"]]

    def step_code(self, step: Run | Control, phases_of: PhasesOf) -> list[int]:
        """The slot that says whether to use threads, the slots that each thread needs a copy of, and items.

        Each item starts with its kind, and END follows the last. A place is the slots of an address and of
        an offset from it.

            PHASE   the slots of its function and of its driver, the number of its arguments, their places
            WINDOW  the slot of its offset, and those of the start, the index and the stride that give it
            LOOP    the slots of its counter, its parity and its count, its flag's place or 0, 0, and a body
            BRANCH  its flag's place, and two bodies

        A body is its length, and then its items.
        """
        items, is_parallel = self._items([step], phases_of), self.slot(step.is_parallel)
        return [is_parallel, len(self.frame) if isinstance(step, Control) else 0, *items]

    def _items(self, steps: Iterable[Step], phases_of: PhasesOf) -> list[int]:
        words: list[int] = []
        for step in steps:
            assert not isinstance(step, Call)
            if isinstance(step, Run):
                words += (word for kernel in step.kernels for word in self._phases(kernel, phases_of(kernel)))
                continue
            if isinstance(step, Loop):
                words += [Item.LOOP, *map(self.slot, (step.counter, step.parity, step.count))]
            else:
                words.append(Item.BRANCH)
            words += self.place(step.flag) if step.flag else (0, 0)
            for body in step.bodies:
                items = [word for move in self.moves(body) for word in (Item.WINDOW, *move)]
                items += self._items(body.steps, phases_of)
                words += [len(items), *items]
        return [*words, Item.END]

    def _phases(self, kernel: Kernel, phases: Iterable[Phase]) -> Iterator[int]:
        zero = self.slot(0)
        places = [*map(self.place, kernel.buffers), *((self.slot(size), zero) for size in kernel.symbols)]
        for phase in phases:
            driver = self.address(phase.driver) if phase.driver else zero
            yield from (Item.PHASE, self.address(phase.function), driver, len(places))
            yield from chain.from_iterable(places)

    def place(self, name: str) -> tuple[int, int]:
        """Of a native kernel's buffer."""
        owner, offset = self.memory_of(name)
        return Slot.ARENA if isinstance(owner, Arena) else self.address(Address(owner)), self.slot(offset)

    def memory_of(self, name: str) -> tuple[Arena | str, Expression]:
        """The arena or the tensor that a buffer lies in, and its offset there."""
        if window := self._windows.get(name):
            return self.memory_of(window.owner)[0], _offset_of(name)
        arena = self._arenas.get(name)
        return (arena, arena.offsets[name]) if arena else (name, 0)

    def moves(self, body: Region) -> list[tuple[int, ...]]:
        """For each of its windows, the slots of a WINDOW item."""
        moves = []
        for name, window in body.windows.items():
            start = total([self.memory_of(window.owner)[1], window.start])
            moves.append(tuple(map(self.slot, (_offset_of(name), start, window.index, window.stride))))
        return moves

    def named_slots(self) -> set[int]:
        return {self._slots[name] for name in self._plan.sizes}

    def address(self, of: Address | Function) -> int:
        if of not in self.addresses:
            self.addresses[of] = self._new_slot()
        return self.addresses[of]

    def slot(self, size: Expression) -> int:
        """Of an integer."""
        slot = self._slot(size)
        if size not in self._variables and (not isinstance(size, int) or size.bit_length() >= 64):
            self.computed.setdefault(slot, size)
        return slot

    def _slot(self, size: Expression) -> int:
        key = _key(size)
        if key not in self._slots:
            self._slots[key] = self._encoded(size)
        return self._slots[key]

    def _encoded(self, size: Expression) -> int:
        assert not isinstance(size, str), f"the plan does not define {size}"
        if isinstance(size, float):
            self._floats.add(slot := self._new_slot(*struct.unpack("q", struct.pack("d", size))))
        elif isinstance(size, int) and size.bit_length() < 64:
            slot = self._new_slot(size)
        elif isinstance(size, Operation) and size.name in READS:
            slot = self.reads[size] = self._new_slot()
        else:
            slot = self._instruction(size)
        return slot

    def _instruction(self, size: int | Operation) -> int:
        name, operands = size if isinstance(size, Operation) else ("", ())
        slots = list(map(self._slot, operands))
        has_floats = not self._floats.isdisjoint(slots)
        if name == "float":
            return self._as_float(slots[0])
        if name in _TO_INTEGER and len(slots) == 1:
            return self._emit(name.upper(), slots) if has_floats else slots[0]
        if name in _ON_INTEGERS and len(slots) == 2 and not has_floats:
            return self._emit(name.upper(), slots)
        if name in _ON_FLOATS:
            self._floats.add(slot := self._emit(f"FLOAT_{name.upper()}", list(map(self._as_float, slots))))
            return slot
        self.lacking = name or "an integer of more than 64 bits"
        return self._new_slot()

    def _as_float(self, slot: int) -> int:
        if slot not in self._floats:
            self._floats.add(slot := self._emit("TO_FLOAT", [slot]))
        return slot

    def _emit(self, opcode: str, operands: Sequence[int]) -> int:
        self._code += [Opcode[opcode], result := self._new_slot(), operands[0], operands[-1]]
        return result

    def _new_slot(self, value: int = 0) -> int:
        self.frame.append(int(value))
        return len(self.frame) - 1


def _offset_of(window: str) -> str:
    """The symbol for where a window now lies."""
    return f"offset of {window}"


def _key(size: Expression) -> Hashable:
    """To Python 2 and 2.0 are equal, also inside a tuple."""
    return size if type(size) in (int, str) else repr(size)
