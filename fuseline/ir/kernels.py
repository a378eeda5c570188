"""A graph after fusion: kernels and calls in launch order. Every back end starts from here."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import torch

from fuseline.ir import sizes
from fuseline.ir.buffers import Buffer
from fuseline.ir.index import Axis, Index, always_equal, flat_index, substitute, volume
from fuseline.ir.node import Node
from fuseline.ir.origin import Origin, Refusal
from fuseline.ir.rewrite import Rewriter, own_cost, walk
from fuseline.ir.sizes import Size
from fuseline.ir.stages import Call, Signature
from fuseline.ir.values import Attend, Contract, Load, Scan, Sort, Value
from fuseline.plan import plan

PARTIAL_SUM = "partial_sum"
THREADS = sizes.symbol(plan.THREADS, positive=True)
_SORT_WORK = 64  # additions for each key


class Store(Node):
    """`buffer[address] = value`, or with a combiner `buffer[address] = combiner(buffer[address], value)`.

    A `PARTIAL_SUM` adds, in float64, and rows may share addresses. Its buffer is in `THREADS` equal parts,
    which start as zeros: each value goes to its address in any one of them.
    """

    buffer: Buffer
    address: Index
    value: Value
    combiner: str | None

    @property
    def operands(self) -> tuple[Value, ...]:
        return (self.value, *(atom.value for atom in self.address.indirects))

    def rewritten(self, rewriter: Rewriter) -> "Store":
        return Store(self.buffer, rewriter.index(self.address), rewriter.value(self.value), self.combiner)


class Nest(Node):
    """Parallel `outer` axes around the sequential `inner` axes that all of its aggregates run over.

    Each point of `outer` is a row. Buffers are flat. Loads see memory as it was before the nest.
    """

    outer: tuple[Axis, ...]
    inner: tuple[Axis, ...]
    element_stores: tuple[Store, ...]  # once at each point of `inner`
    row_stores: tuple[Store, ...]  # once in each row

    @property
    def stores(self) -> tuple[Store, ...]:
        return self.element_stores + self.row_stores

    @cached_property
    def values(self) -> list[Value]:
        """Every value in the nest, operands first."""
        return walk(operand for store in self.stores for operand in store.operands)

    @cached_property
    def loads(self) -> list[Load]:
        return [value for value in self.values if isinstance(value, Load)]

    @cached_property
    def contracts(self) -> list[Contract]:
        """The nest's matrix products, including those inside attention."""
        return [value for value in self.values if isinstance(value, Contract)]

    @cached_property
    def attends(self) -> list[Attend]:
        """The nest's attention values, which all have the same scores. Statistics come last."""
        found = (value for value in self.values if isinstance(value, Attend))
        return sorted(found, key=lambda attend: attend.is_statistic)

    @cached_property
    def is_sort(self) -> bool:
        """Whether the nest stores a `Sort`, and so nothing else."""
        return any(isinstance(value, Sort) for value in self.values)

    @cached_property
    def partial_sums(self) -> list[Store]:
        return [store for store in self.stores if store.combiner == PARTIAL_SUM]

    @cached_property
    def is_sequential(self) -> bool:
        """Whether the order of the inner points matters: to a scan, a sort, or to stores that may meet."""
        return any(isinstance(value, Scan | Sort) for value in self.values) or any(
            store.combiner or store.address.indirects or not store.address.axes.issuperset(self.inner)
            for store in self.element_stores
        )

    @cached_property
    def indices(self) -> list[Index]:
        held = (index for value in self.values for index in value.indices)
        return list(dict.fromkeys([*(store.address for store in self.stores), *held]))

    @cached_property
    def symbols(self) -> list[str]:
        depths = (axis for product in self.contracts for axis in product.over)
        extents = [axis.extent for axis in (*self.outer, *self.inner, *depths)]
        in_extents = sizes.symbols([*extents, *(store.buffer.span for store in self.partial_sums)])
        return sorted({*in_extents, *(name for index in self.indices for name in index.symbols)})

    @cached_property
    def work(self) -> Size:
        """The nest's rough cost, as a number of additions."""
        products = len(self.contracts) + len(self.attends)
        per_point = products or len(self.loads) + len(self.stores) + sum(map(own_cost, self.values))
        return sizes.normal(volume(self.outer + self.inner) * (per_point + _SORT_WORK * self.is_sort))

    def rewritten(
        self, outer: tuple[Axis, ...], inner: tuple[Axis, ...], moves: Mapping[Axis, Index]
    ) -> "Nest":
        """The same nest over other axes; `moves` gives the old axes in terms of the new."""
        rewriter = Rewriter(moves, over=inner)
        for product in self.contracts:
            if product.roles or any(product.formats):
                forgotten = self._outdated_records(product, outer, inner, moves)
                rewriter.done[product] = rewriter.value(product).replaced(**forgotten)
        element_stores = tuple(store.rewritten(rewriter) for store in self.element_stores)
        return Nest(
            outer, inner, element_stores, tuple(store.rewritten(rewriter) for store in self.row_stores)
        )

    def _outdated_records(
        self, product: Contract, outer: tuple[Axis, ...], inner: tuple[Axis, ...], moves: Mapping[Axis, Index]
    ) -> dict[str, object]:
        """The fields of a contraction that no longer hold over other axes, each with its blank value."""

        def is_renamed(old: Axis, new: Axis) -> bool:
            return old.extent == new.extent and moves.get(old, old.index) is new.index

        is_same_rank = (len(self.outer), len(self.inner)) == (len(outer), len(inner))
        keeps_axes = is_same_rank and all(map(is_renamed, self.outer + self.inner, outer + inner))
        outdated: dict[str, object] = {} if keeps_axes else {"roles": ()}
        if product.algorithm == "winograd" and not keeps_axes:
            outdated["algorithm"] = "matmul"
        keeps_depth = always_equal(substitute(flat_index(self.inner), moves), flat_index(inner))
        for field, at in (("left_format", -2), ("right_format", -1)):
            if not (keeps_depth and is_renamed(self.outer[at], outer[at])):
                outdated[field] = None
        return outdated


class RowTile(Node):
    """The part of a phase that one tile of its kernel computes: `height` points of `row`, in one sample.

    The tiles of the last phase lie side by side. Those of an earlier phase hold just the rows that the next
    phase reads, from `stride * first + lead` on, where `first` is the next phase's first row.
    """

    sample: Axis | None
    row: Axis
    height: int
    pitch: int  # the elements in a row of the phase's result
    stride: int = 1
    lead: int = 0
    offset: int = 0  # in bytes: where those rows lie in a thread's scratch


class Body(Node):
    """A kernel's code, over parameters with canonical names: equal layers share one body."""

    parameters: tuple[Buffer, ...]
    phases: tuple[Nest, ...]  # each ends before the next begins
    row_tiles: tuple[RowTile, ...] = ()  # for the last few phases, if they run tile by tile

    @property
    def tiled_phases(self) -> tuple[Nest, ...]:
        return self.phases[len(self.phases) - len(self.row_tiles) :]

    @cached_property
    def private(self) -> frozenset[Buffer]:
        """The images between tiled phases. Only a tile's rows of them exist at a time, in scratch."""
        return frozenset(phase.stores[0].buffer for phase in self.tiled_phases[:-1])

    @cached_property
    def symbols(self) -> list[str]:
        return sorted({name for phase in self.phases for name in phase.symbols})

    @cached_property
    def written(self) -> frozenset[Buffer]:
        return frozenset(store.buffer for phase in self.phases for store in phase.stores)


@dataclass(frozen=True, eq=False)
class Kernel:
    name: str
    body: Body
    arguments: tuple[str, ...]  # the graph's buffer for each parameter
    origins: tuple[Origin, ...]
    refusals: tuple[Refusal, ...] = ()

    @property
    def device(self) -> torch.device:
        return self.body.parameters[0].device

    @property
    def written(self) -> dict[str, Buffer]:
        """The parameter for each of the graph's buffers that it writes."""
        pairs = zip(self.arguments, self.body.parameters, strict=True)
        return {name: parameter for name, parameter in pairs if parameter in self.body.written}

    @property
    def reads(self) -> list[str]:
        return list(self.arguments)


@dataclass(frozen=True)
class Block:
    """Part of a device's arena. Blocks that are never in use together may overlap."""

    device: torch.device
    size: Size  # in bytes
    above: frozenset[int]  # it starts where the last of these earlier blocks ends


@dataclass(frozen=True)
class Storage:
    """Where the buffers that kernels write live."""

    tensors: Mapping[str, Buffer]  # those that PyTorch sees get a tensor each
    block_of: Mapping[str, int]  # the rest share blocks
    blocks: tuple[Block, ...]


@dataclass(frozen=True)
class Schedule:
    signature: Signature
    steps: tuple[Kernel | Call, ...]
    storage: Storage
