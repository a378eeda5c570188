"""A graph after fusion: kernels and calls in launch order. Every back end starts from here."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import torch

from fuseline.ir import sizes
from fuseline.ir.buffers import Buffer
from fuseline.ir.index import Axis, Index, volume
from fuseline.ir.node import Node
from fuseline.ir.origin import Origin, Refusal
from fuseline.ir.rewrite import Rewriter, own_cost, walk
from fuseline.ir.sizes import Size
from fuseline.ir.stages import Call, Signature
from fuseline.ir.values import Attend, Contract, Load, Scan, Value
from fuseline.plan import plan

PARTIAL_SUM = "partial_sum"
THREADS = sizes.symbol(plan.THREADS, positive=True)


class Store(Node):
    """`buffer[address] = value`, or with a combiner `buffer[address] = combiner(buffer[address], value)`.

    A `PARTIAL_SUM` adds, in float64, and its rows may meet. Its buffer is in `THREADS` equal parts,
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
        """Its matrix products, those inside attention too."""
        return [value for value in self.values if isinstance(value, Contract)]

    @cached_property
    def attends(self) -> list[Attend]:
        """They all have the same scores. Statistics come last."""
        found = (value for value in self.values if isinstance(value, Attend))
        return sorted(found, key=lambda each: each.is_statistic)

    @cached_property
    def partial_sums(self) -> list[Store]:
        return [store for store in self.stores if store.combiner == PARTIAL_SUM]

    @cached_property
    def is_sequential(self) -> bool:
        """Whether the order of the inner points matters: to a scan, or to stores that may meet."""
        return any(isinstance(value, Scan) for value in self.values) or any(
            store.combiner or store.address.indirects or not store.address.axes.issuperset(self.inner)
            for store in self.element_stores
        )

    @cached_property
    def indices(self) -> list[Index]:
        held = (index for value in self.values for index in value.indices)
        return list(dict.fromkeys([*(store.address for store in self.stores), *held]))

    @cached_property
    def symbols(self) -> list[str]:
        depths = (axis for each in self.contracts for axis in each.over)
        extents = [axis.extent for axis in (*self.outer, *self.inner, *depths)]
        in_extents = sizes.symbols([*extents, *(store.buffer.span for store in self.partial_sums)])
        return sorted({*in_extents, *(name for index in self.indices for name in index.symbols)})

    @cached_property
    def work(self) -> Size:
        """Roughly, the additions that would take as long."""
        products = len(self.contracts) + len(self.attends)
        per_point = products or len(self.loads) + len(self.stores) + sum(map(own_cost, self.values))
        return sizes.normal(volume(self.outer + self.inner) * per_point)

    def rewritten(
        self, outer: tuple[Axis, ...], inner: tuple[Axis, ...], moves: Mapping[Axis, Index]
    ) -> "Nest":
        """The same nest over other axes; `moves` gives the old axes in terms of the new."""
        rewriter = Rewriter(moves, over=inner)
        element_stores = tuple(store.rewritten(rewriter) for store in self.element_stores)
        return Nest(
            outer, inner, element_stores, tuple(store.rewritten(rewriter) for store in self.row_stores)
        )


class Body(Node):
    """A kernel's code, over parameters with canonical names: equal layers share one body."""

    parameters: tuple[Buffer, ...]
    phases: tuple[Nest, ...]  # each ends before the next begins
    private: frozenset[Buffer] = frozenset()  # read by the phase after their writer, and by nothing else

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
