"""Chooses what to fuse: each stage in turn joins its producers and siblings, unless that makes a cycle."""

import heapq
import logging
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from fuseline.ir.control import written_by
from fuseline.ir.index import volume
from fuseline.ir.kernels import THREADS, Nest
from fuseline.ir.origin import Origin, Refusal, merged_origins
from fuseline.ir.stages import Call, Define, Graph, Scatter
from fuseline.lowering.schedule.fusion import fuse, streamed_loads, too_costly
from fuseline.lowering.schedule.loops import nest_of
from fuseline.lowering.schedule.partial_sums import as_partial_sums
from fuseline.lowering.schedule.policy import Policy
from fuseline.lowering.schedule.splitting import split_reduction
from fuseline.lowering.uses import may_raise

log = logging.getLogger("fuseline.fusion")

RECENT_SIBLINGS = 6
_NOT_ADJACENT, _NOTHING_SHARED = "another kernel must run between them", "they would share no reading"


@dataclass(eq=False)
class Group:
    """A nest or a call, as a node of the dependence graph."""

    work: Nest | Call
    origins: tuple[Origin, ...]
    sites: set[str]  # the user's calls whose results it computes
    position: int  # of its last stage
    members: int  # a bit for each stage
    is_sealed: bool  # fuses with nothing
    is_split: bool = False  # holds part of a split reduction
    may_raise: bool = False
    writes_input: bool = False
    upstream: int = 0  # the members of every group that must run before it
    before: set["Group"] = field(default_factory=set)
    after: set["Group"] = field(default_factory=set)
    refusals: dict["Group", Refusal] = field(default_factory=dict)  # by the neighbour that it did not join

    @property
    def ends_partial_sums(self) -> bool:
        return isinstance(self.work, Nest) and any(axis.extent == THREADS for axis in self.work.inner)


def group(graph: Graph, in_place: Mapping[str, str], policy: Policy) -> list[Group]:
    """The graph's stages, fused, in an order that they can run in."""
    grouper = _Grouper(in_place, policy.disabled)
    has_partial_sums = policy.reorders_sums and "reduction" not in policy.disabled
    for stage in graph.stages:
        raises = bool(in_place) and may_raise(stage)
        if isinstance(stage, Call):
            grouper.add(stage, (stage.origin,), is_sealed=True, may_raise=raises)
        elif volume(stage.axes) != 0:
            base = stage.base.name if isinstance(stage, Scatter) else None
            nest = nest_of(stage)
            by_thread = as_partial_sums(nest, policy.target) if has_partial_sums else None
            has_host = by_thread and grouper.has_host(by_thread[0], stage.origins[-1].site)
            nests = by_thread if by_thread and has_host else split_reduction(nest, policy.target)
            is_sealed = isinstance(stage, Scatter) and not (stage.name in in_place and stage.is_whole)
            is_sealed |= nest.is_sort
            is_split = len(nests) > 1 or (isinstance(stage, Define) and stage.is_split)
            for nest in nests:
                grouper.add(
                    nest,
                    stage.origins,
                    is_sealed=is_sealed,
                    is_split=is_split,
                    may_raise=raises,
                    overwritten=base,
                )
    grouper.settle_refusals()
    return _in_order(grouper.groups)


class _Grouper:
    def __init__(self, in_place: Mapping[str, str], disabled: frozenset[str]) -> None:
        self.in_place, self.disabled = in_place, disabled
        self.groups: dict[Group, None] = {}
        self.absorbed_by: dict[Group, Group] = {}
        self.writers: dict[str, Group] = {}
        self.readers: dict[str, list[Group]] = defaultdict(list)
        self.checks: list[Group] = []  # the groups that may raise
        self.last_effect: Group | None = None
        self.last_barrier: Group | None = None
        self.last_measure: Group | None = None

    def add(
        self,
        work: Nest | Call,
        origins: tuple[Origin, ...],
        *,
        is_sealed: bool,
        is_split: bool = False,
        may_raise: bool = False,
        overwritten: str | None = None,
    ) -> None:
        position = len(self.groups) + len(self.absorbed_by)
        new = Group(work, origins, {origins[-1].site}, position, 1 << position, is_sealed, is_split)
        reads = (
            work.reads
            if isinstance(work, Call)
            else list(dict.fromkeys(load.buffer.name for load in work.loads))
        )
        producers = self._current(self.writers.get(name) for name in reads)
        earlier = [*producers, self.last_barrier, self.last_measure]
        if isinstance(work, Call) and work.measures:
            self.last_measure = new
        if overwritten is not None:
            earlier += [self.writers.get(overwritten), *self.readers[overwritten]]
        new.may_raise, new.writes_input = may_raise, overwritten in self.in_place.values()
        if new.writes_input:  # a graph that raises must not have made a write that eager never reaches
            earlier += self.checks
        if may_raise:
            self.checks.append(new)
        if isinstance(work, Call) and work.mutates:
            earlier, self.last_barrier = list(self.groups), new
        if isinstance(work, Call) and work.has_effects:
            earlier, self.last_effect = [*earlier, self.last_effect], new
        for predecessor in self._current(earlier):
            new.before.add(predecessor)
            predecessor.after.add(new)
            new.upstream |= predecessor.upstream | predecessor.members
        self.groups[new] = None

        siblings = [] if isinstance(work, Call) else self._siblings(work)
        for name in reads:
            self.readers[name].append(new)
        for name in (
            written_by(work) if isinstance(work, Call) else [store.buffer.name for store in work.stores]
        ):
            self.writers[name] = new
        for candidate in producers + siblings:
            if not (is_sealed or candidate.is_sealed) and candidate in self.groups and candidate is not new:
                self._try_to_absorb(new, candidate)
        for producer in producers:
            if (
                (is_sealed or producer.is_sealed)
                and isinstance(work, Nest)
                and isinstance(producer.work, Nest)
            ):
                reason = "a scatter, which writes only some elements, has loops of its own"
                reason = "a sort has loops of its own" if work.is_sort or producer.work.is_sort else reason
                new.refusals[producer] = Refusal(producer.origins[-1], origins[-1], reason)

    def settle_refusals(self) -> None:
        """Keeps only the latest refusal for each pair of groups that are still apart."""
        for member in self.groups:
            settled = {self._current([other])[0]: refusal for other, refusal in member.refusals.items()}
            member.refusals = {other: refusal for other, refusal in settled.items() if other is not member}

    def has_host(self, nest: Nest, site: str) -> bool:
        """Whether the nest of the user's call `site`, if it were added, would join an earlier one."""
        producers = self._current(self.writers.get(load.buffer.name) for load in nest.loads)
        for host in producers + self._siblings(nest):
            if isinstance(host.work, Nest) and not host.is_sealed:
                if _kind(host.work, nest, host not in producers) in self.disabled and site not in host.sites:
                    continue
                fused = fuse(host.work, nest, self.in_place)
                is_next = not any(producer.upstream & host.members for producer in producers)
                if is_next and isinstance(fused, Nest) and not too_costly(fused):
                    return True
        return False

    def _siblings(self, nest: Nest) -> list[Group]:
        shared = (load.buffer.name for load in streamed_loads(nest))
        return self._current(reader for name in shared for reader in self.readers[name][-RECENT_SIBLINGS:])

    def _current(self, groups: Iterable[Group | None]) -> list[Group]:
        """The groups that these have become, latest first."""
        found = set()
        for member in filter(None, groups):
            while member in self.absorbed_by:
                member = self.absorbed_by[member]
            found.add(member)
        return sorted(found, key=lambda member: -member.position)

    def _try_to_absorb(self, new: Group, other: Group) -> None:
        first, second = (new, other) if new in other.before else (other, new)
        fused = self._fused(first, second)
        if isinstance(fused, str):
            log.info("%s and %s stay apart: %s", first.origins[-1].op, second.origins[-1].op, fused)
            # Two kernels that merely read the same tensor are seldom expected to be one.
            if first in second.before or fused not in (_NOT_ADJACENT, _NOTHING_SHARED):
                new.refusals[other] = Refusal(first.origins[-1], second.origins[-1], fused)
            return
        new.work, new.origins = fused, merged_origins(first.origins, second.origins)
        new.sites |= other.sites
        new.refusals = other.refusals | new.refusals
        new.is_split |= other.is_split
        new.may_raise |= other.may_raise
        new.writes_input |= other.writes_input
        new.members |= other.members
        new.upstream = (new.upstream | other.upstream) & ~new.members
        for neighbours, theirs in ((new.before, other.before), (new.after, other.after)):
            neighbours |= theirs
            neighbours -= {new, other}
        for predecessor in other.before - {new}:
            predecessor.after = predecessor.after - {other} | {new}
        for successor in other.after - {new}:
            successor.before = successor.before - {other} | {new}
        del self.groups[other]
        self.absorbed_by[other] = new
        waiting = list(new.after)
        while waiting:
            later = waiting.pop()
            if (new.upstream | new.members) & ~later.upstream:
                later.upstream |= new.upstream | new.members
                waiting += later.after

    def _fused(self, first: Group, second: Group) -> Nest | str:
        assert isinstance(first.work, Nest) and isinstance(second.work, Nest)
        for a, b in ((first, second), (second, first)):
            if any(between.upstream & a.members for between in b.before - {a}):
                return _NOT_ADJACENT
            if a.may_raise and b.writes_input:
                return "an input is only written once all checks have passed"
        is_sibling = first not in second.before
        kind = _kind(first.work, second.work, is_sibling)
        if kind in self.disabled and first.sites.isdisjoint(second.sites):
            return f"{kind} fusion is disabled"
        fused = fuse(first.work, second.work, self.in_place)
        if isinstance(fused, str):
            return fused
        if is_sibling and len(streamed_loads(fused)) >= len(
            streamed_loads(first.work) + streamed_loads(second.work)
        ):
            return _NOTHING_SHARED
        return too_costly(fused) or fused


def _kind(first: Nest, second: Nest, is_sibling: bool) -> str:
    if is_sibling or (first.contracts and second.contracts):
        return "horizontal"
    if first.contracts or second.contracts:
        return "epilogue"
    return "reduction" if first.inner or second.inner else "pointwise"


def _in_order(groups: Iterable[Group]) -> list[Group]:
    """The groups in an order that they can run in, which is the program's where possible.

    Plain Python goes first, so as not to break a run of kernels.
    So does the nest that adds up the threads' partial sums.
    """

    def entry(member: Group) -> tuple[bool, int, Group]:
        is_plain_python = isinstance(member.work, Call) and member.work.reason is None
        return not (is_plain_python or member.ends_partial_sums), member.position, member

    waiting_for = {member: len(member.before) for member in groups}
    ready = sorted(entry(member) for member, count in waiting_for.items() if count == 0)
    order: list[Group] = []
    while ready:
        order.append(heapq.heappop(ready)[-1])
        for successor in order[-1].after:
            waiting_for[successor] -= 1
            if waiting_for[successor] == 0:
                heapq.heappush(ready, entry(successor))
    assert len(order) == len(waiting_for), "fusion made a cycle"
    return order
