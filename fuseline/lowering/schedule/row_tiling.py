"""Makes one kernel of neighbours whose images are too large for the cache, and runs it in row tiles.

    before:  for each row: a[row] = f(x)        then  for each row: y[row] = g(a[row - 1], a[row + 1])
    after:   for each tile: a = f(x) for just the rows that the tile reads, in a thread's scratch;
                            y[row] = g(a[row - 1], a[row + 1]) for the tile's rows

This file finds the phases that could share a kernel, and `tile_heights` decides whether that pays.
"""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass

from fuseline.ir.buffers import Buffer
from fuseline.ir.kernels import Nest, RowTile
from fuseline.lowering.schedule.grouping import Group
from fuseline.lowering.schedule.loops import tidy
from fuseline.lowering.schedule.policy import Policy
from fuseline.lowering.schedule.tile_heights import Search
from fuseline.target import Target

LONGEST_CHAIN = 8  # kernels


@dataclass(frozen=True)
class Phases:
    """The groups that become one kernel."""

    groups: list[Group]
    row_tiles: tuple[RowTile, ...] = ()  # for the last few groups, whose loops are then final

    @property
    def nests(self) -> list[Nest]:
        return [group.work for group in self.groups if isinstance(group.work, Nest)]

    @property
    def images(self) -> set[str]:
        """The buffers that only ever hold the rows of one tile."""
        tiled = self.nests[-len(self.row_tiles) :] if self.row_tiles else []
        return {nest.stores[0].buffer.name for nest in tiled[:-1]}


def tile_rows(
    kernels: Sequence[list[Group]], seen: set[str], memory: Mapping[str, str], policy: Policy
) -> list[Phases]:
    """The buffers in `seen` must be stored whole. `memory` names the buffer that another lies in."""
    if "row_tiles" in policy.disabled:
        return list(map(Phases, kernels))
    whole = seen.union(memory, memory.values())
    search = Search(policy.target.cpu, memory)
    waiting, done = list(kernels), []
    while waiting:
        chain = _chain(waiting[-LONGEST_CHAIN:], whole, policy.target)
        tiling = None
        if any(search.is_uncached(image) for image in map(_result, chain[:-1]) if image):
            tiling = search.best([tidy(group.work) for group in chain if isinstance(group.work, Nest)])
        if tiling is None:
            done.append(Phases(waiting.pop()))
            continue
        chain, groups = chain[-len(tiling.phases) :], waiting.pop()
        while chain[0] not in groups:
            groups = waiting.pop() + groups
        for group, rows in zip(chain, tiling.phases, strict=True):
            group.work = rows.nest
        done.append(Phases([*(group for group in groups if group not in chain), *chain], tiling.row_tiles))
    return done[::-1]


def _chain(kernels: Sequence[list[Group]], whole: Container[str], target: Target) -> list[Group]:
    """The phases up to the last, of which each is the only reader of the one before it."""
    chain = [kernels[-1][-1]]
    for phases in reversed(kernels):
        if phases[-1] is not chain[0] and not _feeds(phases[-1], chain[0], whole, target):
            break
        for phase in reversed(phases):
            is_same_work = phase is phases[-1] or phase.sites <= chain[0].sites
            if is_same_work and _feeds(phase, chain[0], whole, target):
                chain.insert(0, phase)
    return chain


def _feeds(writer: Group, reader: Group, whole: Container[str], target: Target) -> bool:
    result = _result(writer)
    return (
        result is not None
        and result.name not in whole
        and target.is_cpu(result.device)
        and writer.after == {reader}
        and isinstance(reader.work, Nest)
        and not (reader.is_sealed or reader.work.partial_sums or reader.ends_partial_sums)
        and any(  # and not as a table, which is the same for all rows
            load.buffer is result and not load.axes.isdisjoint(reader.work.outer[-2:-1])
            for load in reader.work.loads
        )
    )


def _result(group: Group) -> Buffer | None:
    nest = group.work
    return nest.stores[0].buffer if isinstance(nest, Nest) and len(nest.stores) == 1 else None
