"""Makes the arguments of a plan's calls, and its outputs, from the values and sizes of one call."""

from collections.abc import Callable, Mapping, MutableSequence, Sequence
from operator import itemgetter
from typing import Any

from fuseline.plan.encoding import Encoder
from fuseline.plan.expressions import Expression
from fuseline.plan.plan import Argument, Reference, Size, View

Values = list[Any]  # the tensors and other objects of one call
Frame = MutableSequence[int]
Getter = Callable[[Values, Frame], Any]
LinkedStep = Callable[[Values, Frame], int | None]  # gives the bits of any faults


class Arguments:
    def __init__(self, positions: Mapping[str, int], encoder: Encoder) -> None:
        """`positions` says where each buffer is among the values."""
        self._positions, self._encoder = positions, encoder

    def getter(self, argument: Argument) -> Getter:
        match argument:
            case Reference(name):
                at = self._positions[name]
                return lambda values, frame: values[at]
            case Size(expression):
                slot = self._encoder.slot(expression)
                return lambda values, frame: frame[slot]
            case View():
                return self._view(argument)
            case Mapping():
                keys, items = list(argument), self.getter(tuple(argument.values()))
                return lambda values, frame: dict(zip(keys, items(values, frame), strict=True))
            case tuple() if all(isinstance(item, Reference) for item in argument):
                pick = picker([self._positions[item.name] for item in argument])
                return lambda values, frame: pick(values)
            case list() | tuple():
                kind, getters = type(argument), list(map(self.getter, argument))
                return lambda values, frame: kind([get(values, frame) for get in getters])
        return lambda values, frame: argument

    def sizes(self, sizes: Sequence[Expression]) -> Callable[[Frame], tuple[int, ...]]:
        return picker(list(map(self._encoder.slot, sizes)))

    def _view(self, view: View) -> Getter:
        at, offset = self._positions[view.name], self._encoder.slot(view.offset)
        shape, strides = self.sizes(view.shape), self.sizes(view.strides)

        def get(values: Values, frame: Frame) -> Any:
            base = values[at]
            return base.as_strided(shape(frame), strides(frame), base.storage_offset() + frame[offset])

        return get


def picker(positions: Sequence[int]) -> Callable[[Any], tuple[Any, ...]]:
    """As `itemgetter`, but it always gives a tuple."""
    if len(positions) > 1:
        return itemgetter(*positions)
    if positions:
        (at,) = positions
        return lambda items: (items[at],)
    return lambda items: ()
