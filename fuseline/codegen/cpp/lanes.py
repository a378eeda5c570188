"""How a nest maps onto vector lanes: which axis they run along, and how each address then moves."""

import math
from dataclasses import dataclass
from functools import cached_property, lru_cache

from fuseline.ir import sizes
from fuseline.ir.index import Axis, Index, Quotient, Remainder, substitute, volume
from fuseline.ir.kernels import PARTIAL_SUM, Nest, Store
from fuseline.ir.ragged import ragged_bounds
from fuseline.ir.rewrite import own_cost
from fuseline.ir.sizes import Size, estimate
from fuseline.ir.values import Load, Reduce, Scan, Value, uncast

MOST_INTERLEAVED = 8

# Costs of one vector's worth, in additions.
_TILED = 6
_BETWEEN_WRAPS = 5
_LANE_BY_LANE = 2  # for each lane
_COMBINING_LANES = 12
_SCALAR_WORK = 12  # so little is done sooner in scalars than its lanes are taken apart for a scatter
_OUT_OF_ORDER = 1.1  # a factor, for loops that do not follow memory


@dataclass(frozen=True)
class Lanes:
    """Lanes run along `axis`: it stands for `count * vector + lane`.

    Accesses that are strided along it but contiguous along `tiled` go through transposed tiles.
    """

    axis: Axis
    count: int
    tiled: Axis | None = None
    may_interleave: bool = False  # only where no block can end within a short tiled axis

    @cached_property
    def vector(self) -> Axis:
        return Axis(f"{self.axis.name}_vector", sizes.rounded_up_quotient(self.axis.extent, self.count))

    @cached_property
    def lane(self) -> Axis:
        return Axis("lane", self.count)

    @property
    def has_tail(self) -> bool:
        return sizes.exact_quotient(self.axis.extent, self.count) is None

    def split(self, index: Index) -> Index:
        return substitute(index, {self.axis: self.vector.index * self.count + self.lane.index})

    def step(self, index: Index) -> Size | None:
        """The distance from one lane to the next, if it is the same throughout."""
        return None if any(self.axis in atom.value.axes for atom in index.indirects) else _step(self, index)

    def direct_step(self, index: Index) -> Size | None:
        """As `step`, where the indirect atoms are known to be the same in all lanes."""
        return _step(self, index)

    def is_shuffled(self, step: Size | None) -> bool:
        """Whether a few loads and shuffles fetch lanes that lie this far apart."""
        return isinstance(step, int) and (step == -1 or 2 <= step <= max(2, self.count // 2))

    def step_between_wraps(self, index: Index) -> tuple[Size, list[tuple[Index, int, Size]]] | None:
        """The step of a divided index in a vector within which no quotient changes, if most are such.

        With it come the dividends that move from lane to lane, each with its step and its divisor.
        """
        step, dividends = index.coefficient(self.axis), []
        for atom, factor in index.terms:
            if isinstance(atom, Quotient | Remainder) and self.axis in atom.dividend.atoms:
                if (inner := self.step_between_wraps(atom.dividend)) is None or not isinstance(inner[0], int):
                    return None
                if estimate(atom.divisor) < 2 * self.count * abs(inner[0]):
                    return None
                dividends += inner[1] + [(atom.dividend, inner[0], atom.divisor)] * (inner[0] != 0)
                step = sizes.normal(step + factor * inner[0] * int(isinstance(atom, Remainder)))
        return step, dividends

    def goes_through_tile(self, access: Load | Store) -> bool:
        address = access.address
        is_plain = (
            not (access.guard if isinstance(access, Load) else access.combiner) and not address.indirects
        )
        if self.tiled is None or not is_plain or self.step(address) in (0, 1, None):
            return False
        return address.coefficient(self.tiled) == 1 and address.atoms.count(self.tiled) == 1

    def interleave_factor(self, access: Load | Store) -> int | None:
        """How many vectors interleave in the access's tile, if they are few and leave no gaps."""
        step = self.step(access.address)
        is_dense = self.may_interleave and self.tiled is not None and step == self.tiled.extent
        return (
            step if is_dense and isinstance(step, int) and step <= min(MOST_INTERLEAVED, self.count) else None
        )


@lru_cache(maxsize=1 << 12)
def _step(lanes: Lanes, index: Index) -> Size | None:
    split = lanes.split(index)
    step = split.coefficient(lanes.lane)
    return step if split.atoms.count(lanes.lane) == (step != 0) else None


def choose_lanes(nest: Nest, vector_bytes: int) -> Lanes | None:
    """The cheapest mapping of a nest onto lanes. A nest without axes has none."""
    inner = nest.inner[-1:] if nest.is_sequential else nest.inner
    choices: list[tuple[Axis, Axis | None]] = [(axis, None) for axis in reversed(nest.outer + inner)]
    choices += [
        (axis, tiled) for axis in nest.outer for tiled in nest.inner[-1:] or nest.outer if tiled is not axis
    ]
    choices += [(axis, tiled) for axis in inner for tiled in inner if tiled is not axis]
    if not choices:
        return None
    best = cheapest(nest, vector_bytes, choices, may_interleave=True)
    is_scattered = any(store.address.indirects and best.step(store.address) is None for store in nest.stores)
    if (
        is_scattered
        and sum(own_cost(value) for value in nest.values if best.axis in value.axes) <= _SCALAR_WORK
    ):
        return Lanes((nest.outer + nest.inner)[-1], 1)
    return best


def choose_block_lanes(nest: Nest, vector_bytes: int) -> Lanes:
    """The cheapest mapping for a block of the last two axes, with lanes along the last."""
    slow, fast = nest.outer[-2:]
    return cheapest(nest, vector_bytes, [(fast, None), (fast, slow)])


def cheapest(
    nest: Nest, vector_bytes: int, choices: list[tuple[Axis, Axis | None]], *, may_interleave: bool = False
) -> Lanes:
    mappings = (
        Lanes(axis, vector_bytes // _widest(nest, axis), tiled, may_interleave) for axis, tiled in choices
    )
    return min(mappings, key=lambda lanes: cost(nest, lanes))


def cost(nest: Nest, lanes: Lanes) -> float:
    """The time for each point of the nest."""
    extent, length = estimate(lanes.axis.extent), estimate(volume(nest.inner))
    total = repeated = 1.0
    if any(lanes.axis in bound.axes for value in nest.values for bound in ragged_bounds(value) or ()):
        return math.inf  # each lane would need a loop of its own length
    parts: list[Value | Store] = [*nest.values, *nest.stores]
    for part in parts:
        axes = part.address.axes if isinstance(part, Store) else part.axes
        own = _access_cost(part, lanes) if isinstance(part, Load | Store) else own_cost(part)
        total += own / (length if axes.isdisjoint(nest.inner) else 1)
        repeated += own if lanes.tiled in axes or lanes.axis not in axes else 0
    looked_up = {axis for load in nest.loads for atom in load.address.indirects for axis in atom.value.axes}
    if (
        lanes.tiled is not None
        and not nest.inner
        and lanes.axis in looked_up
        and lanes.tiled not in looked_up
    ):
        # The loop over a tiled axis lies innermost, so lookups along it find their places once.
        turns = min(estimate(lanes.tiled.extent), lanes.count)
        total = min(total, _OUT_OF_ORDER * (repeated + (total - repeated) / turns))
    total *= sizes.rounded_up_quotient(extent, lanes.count) / extent
    if lanes.axis in nest.inner:
        total += _COMBINING_LANES * sum(isinstance(value, Reduce) for value in nest.values) / length
        total += _LANE_BY_LANE * lanes.count * sum(map(is_in_order, nest.values))
    return total


def _access_cost(access: Load | Store, lanes: Lanes) -> float:
    step = lanes.step(access.address)
    if step == 1 or (step == 0 and not (isinstance(access, Store) and access.combiner == PARTIAL_SUM)):
        return 1
    if lanes.tiled is not None and lanes.goes_through_tile(access):
        return lanes.interleave_factor(access) or _TILED * lanes.count / min(
            estimate(lanes.tiled.extent), lanes.count
        )
    if isinstance(access, Load) and lanes.is_shuffled(step):
        return max(3, 2 * estimate(step) - 1)
    if isinstance(access, Load) and not access.address.indirects:
        between = lanes.step_between_wraps(access.address)
        if between is not None and between[0] in (0, 1):
            return _BETWEEN_WRAPS
    return _LANE_BY_LANE * lanes.count


def is_in_order(value: Value) -> bool:
    """Whether this is a scan whose steps must be eager's.

    In another order a product could overflow, and a sum of terms that are not negative could fall by a
    rounding error, unless it has digits to spare.
    """
    if not isinstance(value, Scan) or not value.dtype.is_floating_point:
        return False
    is_widened = uncast(value.body).dtype.itemsize < value.dtype.itemsize
    return value.combiner == "mul" or (value.combiner == "add" and not is_widened)


def _widest(nest: Nest, axis: Axis) -> int:
    """The bytes in the widest lane: no vector may be wider than the hardware's."""
    varying = [value for value in nest.values if axis in value.axes or isinstance(value, Reduce)]
    varying += [store.value for store in (nest.element_stores if axis in nest.inner else nest.stores)]
    return max([4, *(value.dtype.itemsize for value in varying)])
