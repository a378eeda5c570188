"""Fills a call's frame with its sizes: natively, or in Python where 64 bits or the runner would not do."""

import ctypes
from array import array
from collections.abc import Callable, Mapping
from functools import partial
from operator import methodcaller
from typing import Any

from fuseline.plan import expressions
from fuseline.plan.encoding import Encoder, Slot
from fuseline.plan.plan import THREADS, Plan
from fuseline.runtime import runner
from fuseline.runtime.arguments import Frame, Values


def size_computer(
    plan: Plan, encoder: Encoder, positions: Mapping[str, int]
) -> Callable[[Values, Frame], Frame] | None:
    """Call it once the encoder has given out all its slots. None if every size is a constant."""
    if not encoder.computed:
        return None
    names = {read: str(read.operands[0]) for read in encoder.reads}
    inputs = {name: positions[name] for name in names.values()}
    in_python = partial(_compute_exactly, plan.sizes, encoder.computed, inputs)
    if encoder.lacking or not plan.arena:  # Triton's kernels alone need no C++ compiler
        return in_python
    reads = [(slot, inputs[names[read]], size_reader(read), None) for read, slot in encoder.reads.items()]
    compute = runner.step("compute_sizes", reads, encoder.size_code)
    return lambda values, frame: in_python(values, frame) if compute(values, frame) else frame


class _ExactFrame(array):
    """Kernels see each size in 64 bits, and Python sees all of it."""

    exact: dict[int, int]

    def __getitem__(self, slot: Any) -> Any:
        return self.exact[slot] if slot in self.exact else super().__getitem__(slot)


def _compute_exactly(
    sizes: Mapping[str, expressions.Expression],
    computed: Mapping[int, expressions.Expression],
    inputs: Mapping[str, int],
    values: Values,
    frame: Frame,
) -> Frame:
    symbols = {THREADS: frame[Slot.THREADS], **{name: values[at] for name, at in inputs.items()}}
    for name, size in sizes.items():
        symbols[name] = expressions.evaluate(size, symbols)
    too_large = {}
    for slot, size in computed.items():
        number = expressions.evaluate(size, symbols)
        frame[slot] = word = ctypes.c_int64(number).value
        if word != number:
            too_large[slot] = number
    if too_large:
        frame = _ExactFrame("q", frame)
        frame.exact = too_large
    return frame


def size_reader(read: expressions.Operation) -> Callable[[Any], int]:
    if read.name == "part_size":
        return lambda tensors: expressions.READS[read.name](tensors, *read.operands[1:])
    return int if read.name == "value" else methodcaller(read.name, *read.operands[1:])
