"""Makes one kernel of neighbours that are worth running in row tiles (see `ir.row_tiles`)."""

from collections.abc import Sequence

from fuseline.ir.buffers import Buffer
from fuseline.ir.kernels import Nest
from fuseline.ir.row_tiles import UNCACHED_BYTES, find_row_tiling
from fuseline.lowering.schedule.grouping import Group
from fuseline.lowering.schedule.loops import tidy
from fuseline.target import Target

LONGEST_CHAIN = 8  # kernels


def tile_rows(
    kernels: Sequence[list[Group]], kept: set[str], target: Target
) -> list[tuple[list[Group], set[str]]]:
    """Each kernel's phases, and the buffers that need only ever hold a row tile. Those in `kept` cannot."""
    waiting, done = list(kernels), []
    while waiting:
        chain = _chain(waiting[-LONGEST_CHAIN:], kept, target)
        private = {each.name: each for each in map(_result, chain[:-1]) if each}
        is_large = any(each.estimated_bytes >= UNCACHED_BYTES for each in private.values())
        nests = [tidy(each.work) for each in chain if is_large and isinstance(each.work, Nest)]
        tiling = find_row_tiling(nests, set(private.values()))
        chain = chain[-len(tiling.phases) :] if tiling else []
        phases = waiting.pop()
        while chain and chain[0] not in phases:
            phases = waiting.pop() + phases
        ahead = [each for each in phases if each not in chain]
        done.append(([*ahead, *chain], {each.name for each in map(_result, chain[:-1]) if each}))
    return done[::-1]


def _chain(kernels: Sequence[list[Group]], kept: set[str], target: Target) -> list[Group]:
    """The phases up to the last, of which each is the only reader of the one before it."""
    chain = [kernels[-1][-1]]
    for phases in reversed(kernels):
        if phases[-1] is not chain[0] and not _feeds(phases[-1], chain[0], kept, target):
            break
        for each in reversed(phases):
            if _feeds(each, chain[0], kept, target) and (each is phases[-1] or each.sites <= chain[0].sites):
                chain.insert(0, each)
    return chain


def _feeds(writer: Group, reader: Group, kept: set[str], target: Target) -> bool:
    result = _result(writer)
    return (
        result is not None
        and result.name not in kept
        and target.is_cpu(result.device)
        and writer.after == {reader}
        and isinstance(reader.work, Nest)
        and not (reader.is_sealed or reader.work.partial_sums or reader.ends_partial_sums)
        and any(  # and not as a table, which is the same for all rows
            each.buffer is result and not each.axes.isdisjoint(reader.work.outer[-2:-1])
            for each in reader.work.loads
        )
    )


def _result(group: Group) -> Buffer | None:
    is_single = isinstance(group.work, Nest) and len(group.work.stores) == 1
    return group.work.stores[0].buffer if is_single else None  # type: ignore[union-attr]
