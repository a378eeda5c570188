"""Turns fused groups into kernels that store only what is read later."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from fuseline.ir.buffers import Buffer
from fuseline.ir.control import Control
from fuseline.ir.index import Index, volume
from fuseline.ir.kernels import Body, Kernel, Nest, Schedule, Store
from fuseline.ir.origin import Origin, merged_origins
from fuseline.ir.rewrite import Rewriter, loads
from fuseline.ir.sizes import estimate
from fuseline.ir.stages import Call, Graph, Scatter
from fuseline.ir.values import Value
from fuseline.lowering.schedule.attention_gradients import join_attention_gradients
from fuseline.lowering.schedule.buffer_reuse import overwritten
from fuseline.lowering.schedule.grouping import Group, group
from fuseline.lowering.schedule.loops import tidy
from fuseline.lowering.schedule.policy import Policy
from fuseline.lowering.schedule.row_tiling import Phases, tile_rows
from fuseline.lowering.schedule.storage import plan_storage
from fuseline.lowering.uses import seen_outside_kernels

TABLE_SHARE = 4  # a table joins its reader's kernel if the reader is so many times as large
LONGEST_NAME = 5  # ops
_HEAVY = re.compile(r"mm\.|mv\.|convolution|attention")


def schedule(graph: Graph, policy: Policy) -> Schedule:
    steps = _steps(graph, policy)
    return Schedule(graph.signature, steps, plan_storage(graph, steps, policy))


def _steps(graph: Graph, policy: Policy) -> tuple[Kernel | Call, ...]:
    scatters = [stage for stage in graph.stages if isinstance(stage, Scatter)]
    in_place = {
        scatter.name: scatter.base.name for scatter in scatters if scatter.base in graph.signature.inputs
    }
    bases: dict[str, str] = {}
    for scatter in reversed(scatters):  # all scatters of a chain write the last one's memory
        if scatter.name not in in_place:
            bases[scatter.base.name] = bases.get(scatter.name, scatter.name)
    loops = (stage for stage in graph.stages if isinstance(stage, Control))
    starts = {start.name: name for loop in loops for name, start in loop.starts.items()}

    memory = in_place | bases | starts  # the buffer whose memory each of these is
    groups, seen = group(graph, in_place, policy), seen_outside_kernels(graph)
    needed = seen | memory.keys() | {scatter.name for scatter in scatters}
    needed |= {
        load.buffer.name for member in groups if isinstance(member.work, Nest) for load in member.work.loads
    }
    lasting = (seen | in_place.keys()) - starts.keys()
    for member in groups:
        if isinstance(member.work, Nest):
            member.work = _without_spare_stores(member.work, needed, lasting, memory)

    joined = join_attention_gradients(_as_phases(groups, seen, policy.disabled), policy.target)
    kernels = tile_rows(joined, seen, memory, policy)
    if policy.reuses_memory:
        apart = seen.union(memory, memory.values(), *(phases.images for phases in kernels))
        memory |= overwritten([phases.nests for phases in kernels if phases.nests], apart, policy.target)
    return tuple(
        _scheduled(first, policy)
        if isinstance(first := phases.groups[0].work, Call)
        else _kernel(phases, memory)
        for phases in kernels
    )


def _scheduled(call: Call, policy: Policy) -> Call:
    """A loop or a branch gets kernels for its stages. Those before it already write its starts in place."""
    if not isinstance(call, Control):
        return call
    bodies = tuple(body.holding(_steps(body.graph(), policy)) for body in call.bodies)
    return replace(call, bodies=bodies, starts={})


def _without_spare_stores(nest: Nest, needed: set[str], seen: set[str], memory: dict[str, str]) -> Nest:
    """Drops unread stores and private copies of public results, whose readers `memory` redirects."""

    def content(store: Store) -> tuple[Buffer, Index, Value]:
        return store.buffer.renamed(""), store.address, store.value

    public = {content(store): store.buffer.name for store in nest.stores if store.buffer.name in seen}

    def is_kept(store: Store) -> bool:
        name = store.buffer.name
        if name in needed and name not in seen and name not in memory and content(store) in public:
            twin = public[content(store)]
            memory[name] = memory.get(twin, twin)
            return False
        return name in needed

    return Nest(
        nest.outer,
        nest.inner,
        tuple(filter(is_kept, nest.element_stores)),
        tuple(filter(is_kept, nest.row_stores)),
    )


def _as_phases(groups: Sequence[Group], seen: set[str], disabled: frozenset[str]) -> list[list[Group]]:
    """Makes one kernel of a split reduction's parts, or of a nest and the small tables only it reads."""
    tables: dict[Group, list[Group]] = {}
    kernels: list[list[Group]] = []
    for member in groups:
        phases = [*tables.pop(member, []), member]
        if (reader := _reader_of_table(member, seen)) and (
            "pointwise" not in disabled or reader.sites & member.sites
        ):
            tables.setdefault(reader, []).extend(phases)
        elif kernels and _finishes(kernels[-1], member, disabled):
            kernels[-1] += phases
        else:
            kernels.append(phases)
    return kernels


def _finishes(phases: Sequence[Group], candidate: Group, disabled: frozenset[str]) -> bool:
    """Whether the candidate would have been a sweep of the same nest, had a reduction not been split."""
    last = phases[-1]
    if candidate.ends_partial_sums:
        return any(
            isinstance(phase.work, Nest) and phase.work.partial_sums for phase in candidate.before & {*phases}
        )
    if not all(isinstance(phase.work, Nest) and not phase.work.contracts for phase in (last, candidate)):
        return False
    if last.ends_partial_sums and any(
        isinstance(phase.work, Nest) and phase.work.contracts for phase in phases
    ):
        return False
    is_split = candidate.is_split or any(phase.is_split for phase in phases)
    if is_split and last.origins[-1] == candidate.origins[-1]:
        return True
    is_same_call = any(phase.is_split and phase.sites & candidate.sites for phase in phases)
    is_neighbour = last.is_split or (
        candidate.is_split and isinstance(last.work, Nest) and not last.work.inner
    )
    return last in candidate.before and (is_same_call or (is_neighbour and "reduction" not in disabled))


def _reader_of_table(candidate: Group, seen: set[str]) -> Group | None:
    """The group whose kernel the candidate should join, as a table that only this group reads."""
    nest = candidate.work
    if not isinstance(nest, Nest) or nest.inner or candidate.is_sealed or len(candidate.after) != 1:
        return None
    (reader,) = candidate.after
    if not isinstance(reader.work, Nest) or any(store.buffer.name in seen for store in nest.stores):
        return None
    written = {store.buffer for store in nest.stores}
    if any(load.buffer in written for load in loads(reader.work.attends or reader.work.contracts)):
        return reader if candidate.sites <= reader.sites else None  # an operand, laid out for its own call
    points = reader.work.outer + (() if reader.work.contracts else reader.work.inner)
    return reader if estimate(volume(nest.outer)) * TABLE_SHARE <= estimate(volume(points)) else None


def _kernel(phases: Phases, memory: Mapping[str, str]) -> Kernel:
    groups, nests = phases.groups, phases.nests
    written = {memory.get(store.buffer.name, store.buffer.name) for nest in nests for store in nest.stores}
    parameters: dict[str, Buffer] = {}

    def parameter(buffer: Buffer) -> Buffer:
        name = memory.get(buffer.name, buffer.name)
        if name not in parameters:
            alike = sum((other in written) == (name in written) for other in parameters)
            parameters[name] = buffer.renamed(f"{'out' if name in written else 'in'}{alike}")
        return parameters[name]

    rewriter = Rewriter(replace_load=lambda load: load.from_buffer(parameter(load.buffer)))

    def renamed(stores: tuple[Store, ...]) -> tuple[Store, ...]:
        moved = [store.rewritten(rewriter) for store in stores]
        return tuple(
            Store(parameter(store.buffer), store.address, store.value, store.combiner) for store in moved
        )

    own = [
        Nest(nest.outer, nest.inner, renamed(nest.element_stores), renamed(nest.row_stores)) for nest in nests
    ]
    untiled = len(own) - len(phases.row_tiles)
    body = Body(tuple(parameters.values()), (*map(tidy, own[:untiled]), *own[untiled:]), phases.row_tiles)
    origins = merged_origins(*(member.origins for member in groups))
    refusals = (why for member in groups for other, why in member.refusals.items() if other not in groups)
    return Kernel(_name(origins), body, tuple(parameters), origins, tuple(refusals))


def _name(origins: Sequence[Origin]) -> str:
    """Names a kernel after its matmul, convolution or attention, its first ops, and its last op."""
    heavy = (origin for origin in origins if _HEAVY.search(origin.op))
    names = [(origin.call or origin.op.split(".")[:2][-1]).strip("_") for origin in (*heavy, *origins)]
    return "_".join(dict.fromkeys([*list(dict.fromkeys(names))[: LONGEST_NAME - 1], names[-1]]))
