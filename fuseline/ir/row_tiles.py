"""Phases that can run in row tiles, so that the images between them never leave a core's cache.

A row tile is a few rows of the last phase's result. Each earlier phase computes just the rows that the next
one reads. Where windows overlap, neighbouring tiles both compute those at their border. The shapes alone
fix the tiles, so results do not depend on the number of threads.
"""

from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

from fuseline.ir import sizes
from fuseline.ir.buffers import Buffer
from fuseline.ir.index import ZERO, Axis, Index, memory_order, volume
from fuseline.ir.kernels import Body, Nest
from fuseline.ir.rewrite import can_fault
from fuseline.ir.sizes import Size, estimate
from fuseline.ir.values import Contract, Load

CACHED_BYTES = 576 << 10  # what a row tile may keep in a core's cache
UNCACHED_BYTES = 1 << 20  # a smaller image stays in the caches anyway
FEWEST_TILES = 8  # to keep threads busy
BYTE_COST, RESULT_COST = 4, 12  # in multiplications: of a byte written and read back, and of an epilogue


@dataclass(frozen=True)
class Rows:
    """A phase as rows of its result, each `pitch` elements long."""

    nest: Nest
    sample: Axis | None
    row: Axis
    pitch: int

    @property
    def result(self) -> Buffer:
        return self.nest.stores[0].buffer

    @property
    def row_bytes(self) -> int:
        return self.pitch * self.result.dtype.itemsize


@dataclass(frozen=True)
class Link:
    """Row r of a phase reads rows `stride * r + low` to `stride * r + high` of the phase before it."""

    stride: int
    low: int
    high: int


@dataclass(frozen=True)
class RowTiling:
    phases: tuple[Rows, ...]
    links: tuple[Link, ...]  # between each phase and the next
    heights: tuple[int, ...]  # the rows that each phase computes for one row tile

    @property
    def count(self) -> int:
        """In each sample."""
        return self.phases[-1].row.extent // self.heights[-1]

    @property
    def slots(self) -> tuple[int, int]:
        """The bytes of two places, which the images take in turn."""
        held = [each.row_bytes * height for each, height in zip(self.phases[:-1], self.heights, strict=False)]
        return max(held[::2]), max(held[1::2], default=0)

    @property
    def gain(self) -> float:
        """In multiplications: the traffic that is saved, less what is computed twice."""
        images = (each.result.estimated_bytes for each in self.phases[:-1])
        gain: float = BYTE_COST * sum(size for size in images if size >= UNCACHED_BYTES)
        for each, height in zip(self.phases, self.heights, strict=True):
            per_result = RESULT_COST + estimate(volume(each.nest.inner))
            gain -= (height * self.count / each.row.extent - 1) * estimate(each.result.span) * per_result
        return gain


def row_tiling_of(body: Body) -> RowTiling | None:
    return find_row_tiling(body.phases, body.private) if body.private else None


def find_row_tiling(phases: Sequence[Nest], private: Container[Buffer]) -> RowTiling | None:
    """The best way to run the last few phases, if any pays. Only the next phase reads a private buffer."""
    gains, best = [0.0], None  # the most that can be gained before each phase
    for end in range(1, len(phases) + 1):
        choices = [(gains[-1], None)] + [
            (each.gain + gains[end - len(each.phases)], each) for each in _ending(phases[:end], private)
        ]
        gain, best = max(choices, key=lambda choice: choice[0])
        gains.append(gain)
    return best


def _ending(phases: Sequence[Nest], private: Container[Buffer]) -> Iterator[RowTiling]:
    """The chains that end with the last phase."""
    for samples in (None, *(axis.extent for axis in _result_axes(phases[-1])[:1])):
        chain: list[Rows] = []
        links: list[Link] = []
        for nest in reversed(phases):
            if (rows := _as_rows(nest, samples)) is None:
                break
            if chain:
                is_private = len(nest.stores) == 1 and rows.result in private
                if not is_private or (link := _link(rows, chain[0])) is None:
                    break
                links.insert(0, link)
            chain.insert(0, rows)
            if links and _are_independent(chain) and (tiling := _tallest(tuple(chain), tuple(links))):
                yield tiling


@lru_cache(maxsize=1 << 8)
def _as_rows(nest: Nest, samples: Size | None) -> Rows | None:
    if nest.attends or nest.element_stores or any(type(each) is not Contract for each in nest.contracts):
        return None
    if samples is not None and not nest.contracts:
        nest = _with_samples_apart(nest, samples)
    axes = _result_axes(nest)
    sample = axes.pop(0) if samples is not None and axes else None
    if len(axes) < 2 or (sample and sample.extent != samples) or can_fault(nest.values):
        return None
    address, row = nest.stores[0].address, axes[0]
    pitch = address.coefficient(row)
    if not isinstance(pitch, int) or not isinstance(row.extent, int):
        return None
    if any(not each.right.axes.isdisjoint((sample, row)) for each in nest.contracts):
        return None
    corner = (row.index + (sample.index * row.extent if sample else 0)) * pitch
    return Rows(nest, sample, row, pitch) if (address - corner).within(pitch) else None


def _result_axes(nest: Nest) -> list[Axis]:
    """In the order of memory."""
    address = nest.stores[0].address if nest.stores and nest.stores[0].address.is_affine else ZERO
    return memory_order(sorted(address.axes, key=lambda axis: axis.name), address)


def _with_samples_apart(nest: Nest, samples: Size) -> Nest:
    """A nest without a window has one loop for its samples and its positions."""
    for whole in _result_axes(nest)[:1]:
        if (length := sizes.exact_quotient(whole.extent, samples)) not in (None, 1):
            sample, row = Axis(f"{whole.name}h", samples), Axis(f"{whole.name}l", length)
            outer = (sample, row, *(axis for axis in nest.outer if axis is not whole))
            return nest.rewritten(outer, nest.inner, {whole: sample.index * length + row.index})
    return nest


@lru_cache(maxsize=1 << 8)
def _link(writer: Rows, reader: Rows) -> Link | None:
    reads = [each for each in reader.nest.loads if each.buffer is writer.result]
    strides = {sizes.exact_quotient(each.address.coefficient(reader.row), writer.pitch) for each in reads}
    if len(strides) != 1 or not isinstance(stride := strides.pop(), int) or stride < 1:
        return None
    corner = reader.row.index * stride
    if writer.sample and reader.sample:
        corner += reader.sample.index * writer.row.extent
        tests = (test for each in reads for test in each.guard)
        if any(reader.sample in test.axes for test in tests):
            return None
    ends = []
    for each in reads:
        within = each.address - corner * writer.pitch
        if not within.is_affine or within.symbols or not within.axes.isdisjoint((reader.sample, reader.row)):
            return None
        if any(not isinstance(axis.extent, int) for axis in within.axes):
            return None
        ends += [_least(within, each) // writer.pitch, -_least(within * -1, each) // writer.pitch]
    return Link(stride, min(ends), max(ends))


def _least(index: Index, load: Load) -> int:
    """A lower bound where the load's guard holds, so that padding at the sides reaches no other row."""
    for test in load.guard:
        if test.terms and test.is_affine and not test.symbols and test.axes <= index.axes:
            axis, step = test.terms[0]
            trial = index - test * max(0, index.coefficient(axis) // step)
            index = max(index, trial, key=_lowest)
    return _lowest(index)


def _lowest(index: Index) -> int:
    assert index.bounds is not None
    return index.bounds[0]


def _are_independent(chain: Sequence[Rows]) -> bool:
    """Whether no row tile reads what another writes, and one driver serves all of the phases."""
    written = {store.buffer for each in chain for store in each.nest.stores}
    allowed = [set(), *({each.result} for each in chain)]
    reads = [each.nest.loads for each in chain[:-1]] + [_without_residual(chain[-1].nest)]
    return len({product.dtype for each in chain for product in each.nest.contracts}) <= 1 and all(
        written.intersection(load.buffer for load in loads) == own
        for loads, own in zip(reads, allowed, strict=False)
    )


def _without_residual(last: Nest) -> list[Load]:
    """Its loads, but for one of the element that it replaces. No two tiles share a row of the last phase."""
    replaced = {(store.buffer, store.address) for store in last.stores}
    return [load for load in last.loads if (load.buffer, load.address) not in replaced]


def _tallest(chain: tuple[Rows, ...], links: tuple[Link, ...]) -> RowTiling | None:
    last = chain[-1]
    weights = {load.buffer for each in chain for load in each.nest.loads if each.row not in load.axes}
    room = CACHED_BYTES - sum(each.estimated_bytes for each in weights)
    samples = 1 if last.sample is None or not isinstance(last.sample.extent, int) else last.sample.extent
    tallest = min(last.row.extent * samples // FEWEST_TILES, last.row.extent, room // chain[-2].row_bytes)
    for height in range(tallest, 0, -1):
        heights = [height]
        for writer, link in zip(reversed(chain[:-1]), reversed(links), strict=True):
            heights.insert(
                0, min(link.stride * (heights[0] - 1) + link.high - link.low + 1, writer.row.extent)
            )
        tiling = RowTiling(chain, links, tuple(heights))
        if last.row.extent % height == 0 and sum(tiling.slots) <= room:
            return tiling
    return None
