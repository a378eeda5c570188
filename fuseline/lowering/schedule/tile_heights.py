"""Decides which of a chain of phases run in row tiles, and how many rows each computes for one tile.

A tile is a few rows of the last phase's result. Each earlier phase computes just the rows that the next
one reads, so the images between them never leave a core's cache. Where windows overlap, neighbouring tiles
both compute the rows at their border. The shapes and the cache fix the tiles, and the thread count does not.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache

from fuseline.ir import sizes
from fuseline.ir.buffers import Buffer
from fuseline.ir.index import ZERO, Axis, Index, memory_order, volume
from fuseline.ir.kernels import Nest, RowTile
from fuseline.ir.rewrite import can_fault
from fuseline.ir.sizes import Size, estimate
from fuseline.ir.values import Contract, Load
from fuseline.native.constants import CACHE_LINE
from fuseline.target import Cpu

CACHED_SHARE = 9 / 8  # of a core's L2: what a tile may keep, with its weights
SMALLEST_IMAGE = 1 << 20  # bytes; a smaller image is not worth tiles, and nor is one that fits in L2
FEWEST_TILES = 8  # to keep threads busy; where there are more threads, several share each tile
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
class Tiling:
    phases: tuple[Rows, ...]
    links: tuple[Link, ...]  # between each phase and the next
    heights: tuple[int, ...]  # the rows that each phase computes for one tile

    @property
    def slots(self) -> tuple[int, int]:
        """The bytes of two places in scratch, which the images take in turn."""
        held = [rows.row_bytes * height for rows, height in zip(self.phases[:-1], self.heights, strict=False)]
        return max(held[::2]), max(held[1::2], default=0)

    @property
    def repeated_work(self) -> float:
        """In multiplications, what is computed more than once."""
        tiles, total = self.phases[-1].row.extent // self.heights[-1], 0.0
        for rows, height in zip(self.phases, self.heights, strict=True):
            per_result = RESULT_COST + estimate(volume(rows.nest.inner))
            total += (height * tiles / rows.row.extent - 1) * estimate(rows.result.span) * per_result
        return total

    @property
    def row_tiles(self) -> tuple[RowTile, ...]:
        """The decision, as a kernel's body records it."""
        offsets, last = (0, sizes.rounded_up(self.slots[0], CACHE_LINE)), self.phases[-1]
        earlier = (
            RowTile(rows.sample, rows.row, height, rows.pitch, link.stride, link.low, offsets[at % 2])
            for at, (rows, height, link) in enumerate(
                zip(self.phases, self.heights, self.links, strict=False)
            )
        )
        return (*earlier, RowTile(last.sample, last.row, self.heights[-1], last.pitch))


@dataclass(frozen=True)
class Search:
    cpu: Cpu
    memory: Mapping[str, str]  # the buffer that each of these lies in

    def is_uncached(self, image: Buffer) -> bool:
        return image.estimated_bytes >= max(SMALLEST_IMAGE, self.cpu.level2_bytes)

    def best(self, phases: Sequence[Nest]) -> Tiling | None:
        """The best way to tile the last few phases, if any pays. Each is read by the next alone."""
        gains, best = [0.0], None  # the most that can be gained before each phase
        for end in range(1, len(phases) + 1):
            choices = [(gains[-1], None)] + [
                (self._gain(tiling) + gains[end - len(tiling.phases)], tiling)
                for tiling in self._ending(phases[:end])
            ]
            gain, best = max(choices, key=lambda choice: choice[0])
            gains.append(gain)
        return best

    def _gain(self, tiling: Tiling) -> float:
        """In multiplications: the traffic that is saved, less the work that is repeated."""
        images = filter(self.is_uncached, (rows.result for rows in tiling.phases[:-1]))
        return BYTE_COST * sum(image.estimated_bytes for image in images) - tiling.repeated_work

    def _ending(self, phases: Sequence[Nest]) -> Iterator[Tiling]:
        """The tilings that end with the last phase."""
        for samples in (None, *(axis.extent for axis in _result_axes(phases[-1])[:1])):
            chain: list[Rows] = []
            links: list[Link] = []
            for nest in reversed(phases):
                if (rows := _as_rows(nest, samples)) is None:
                    break
                if chain:
                    if (link := _link(rows, chain[0])) is None:
                        break
                    links.insert(0, link)
                chain.insert(0, rows)
                if links and self._are_independent(chain) and (tiling := self._tallest(chain, links)):
                    yield tiling

    def _are_independent(self, chain: Sequence[Rows]) -> bool:
        """Whether no tile reads what another writes, and one driver serves all of the phases."""

        def place(buffer: Buffer) -> str:
            return self.memory.get(buffer.name, buffer.name)

        written = {place(store.buffer) for rows in chain for store in rows.nest.stores}
        # No two tiles share a row of the last phase, so it may read an element that it replaces.
        replaced = {(place(store.buffer), store.address) for store in chain[-1].nest.stores}
        reads = [rows.nest.loads for rows in chain[:-1]]
        reads += [
            [load for load in chain[-1].nest.loads if (place(load.buffer), load.address) not in replaced]
        ]
        allowed = [set(), *({rows.result.name} for rows in chain[:-1])]
        return len({product.dtype for rows in chain for product in rows.nest.contracts}) <= 1 and all(
            written.intersection(place(load.buffer) for load in loads) == images
            for loads, images in zip(reads, allowed, strict=True)
        )

    def _tallest(self, chain: Sequence[Rows], links: Sequence[Link]) -> Tiling | None:
        last = chain[-1]
        weights = {load.buffer for rows in chain for load in rows.nest.loads if rows.row not in load.axes}
        room = int(CACHED_SHARE * self.cpu.level2_bytes) - sum(weight.estimated_bytes for weight in weights)
        samples = 1 if last.sample is None or not isinstance(last.sample.extent, int) else last.sample.extent
        tallest = min(last.row.extent * samples // FEWEST_TILES, last.row.extent, room // chain[-2].row_bytes)
        for height in range(tallest, 0, -1):
            heights = [height]
            for writer, link in zip(reversed(chain[:-1]), reversed(links), strict=True):
                needed = link.stride * (heights[0] - 1) + link.high - link.low + 1
                heights.insert(0, min(needed, writer.row.extent))
            tiling = Tiling(tuple(chain), tuple(links), tuple(heights))
            if last.row.extent % height == 0 and sum(tiling.slots) <= room:
                return tiling
        return None


@lru_cache(maxsize=1 << 8)
def _as_rows(nest: Nest, samples: Size | None) -> Rows | None:
    if nest.attends or nest.element_stores or not all(map(_has_plain_driver, nest.contracts)):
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
    if any(not product.right.axes.isdisjoint((sample, row)) for product in nest.contracts):
        return None
    corner = (row.index + (sample.index * row.extent if sample else 0)) * pitch
    return Rows(nest, sample, row, pitch) if (address - corner).within(pitch) else None


def _has_plain_driver(product: Contract) -> bool:
    """Whether the floating-point matmul driver computes it. No other runs in row tiles."""
    return product.algorithm == "matmul" and product.dtype.is_floating_point


def _result_axes(nest: Nest) -> list[Axis]:
    """The axes of its result, in the order of memory."""
    address = nest.stores[0].address if nest.stores and nest.stores[0].address.is_affine else ZERO
    return memory_order(sorted(address.axes, key=lambda axis: axis.name), address)


def _with_samples_apart(nest: Nest, samples: Size) -> Nest:
    """Splits the one loop that a nest without a window has for its samples and its positions."""
    for whole in _result_axes(nest)[:1]:
        if (length := sizes.exact_quotient(whole.extent, samples)) not in (None, 1):
            sample, row = Axis(f"{whole.name}h", samples), Axis(f"{whole.name}l", length)
            outer = (sample, row, *(axis for axis in nest.outer if axis is not whole))
            return nest.rewritten(outer, nest.inner, {whole: sample.index * length + row.index})
    return nest


@lru_cache(maxsize=1 << 8)
def _link(writer: Rows, reader: Rows) -> Link | None:
    reads = [load for load in reader.nest.loads if load.buffer is writer.result]
    strides = {sizes.exact_quotient(load.address.coefficient(reader.row), writer.pitch) for load in reads}
    if len(strides) != 1 or not isinstance(stride := strides.pop(), int) or stride < 1:
        return None
    corner = reader.row.index * stride
    if writer.sample and reader.sample:
        corner += reader.sample.index * writer.row.extent
        tests = (test for load in reads for test in load.guard)
        if any(reader.sample in test.axes for test in tests):
            return None
    ends = []
    for load in reads:
        within = load.address - corner * writer.pitch
        if not within.is_affine or within.symbols or not within.axes.isdisjoint((reader.sample, reader.row)):
            return None
        if any(not isinstance(axis.extent, int) for axis in within.axes):
            return None
        ends += [_least(within, load) // writer.pitch, -_least(within * -1, load) // writer.pitch]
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
