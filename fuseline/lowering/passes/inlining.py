"""Decides which elementwise stages are recomputed where they are read, and prunes what nothing needs.

before:  t[i] = x[i] * 2
         y[i] = t[i] + b[i]
after:   y[i] = x[i] * 2 + b[i]
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace

from fuseline.ir.buffers import nesting_order
from fuseline.ir.choices import alternatives
from fuseline.ir.control import Control, written_by
from fuseline.ir.index import MOST_DIVISIONS, Axis, substitute, volume
from fuseline.ir.origin import merged_origins
from fuseline.ir.rewrite import Rewriter, at, can_fault, cost, is_choice, loads, own_cost, walk
from fuseline.ir.scalar_ops import BYTES, HALVES
from fuseline.ir.sizes import estimate
from fuseline.ir.stages import Call, Define, Graph, Scatter, Stage, references
from fuseline.ir.values import Aggregate, Attend, Const, Contract, Dot, Load, Value, reduced_axes, uncast
from fuseline.lowering.builder import is_free
from fuseline.lowering.passes.updates import checks_before_updates
from fuseline.lowering.uses import Use, overwrites_input, seen_outside_kernels, uses_of
from fuseline.target import Target

LARGEST_INLINED = 64  # values; anything larger is stored, and may still join its reader's kernel
MOST_COPIED, LONGEST_GUARD = 64, 8  # pieces, and the tests of each
CHEAP = 4  # additions that are worth repeating to save a trip through memory
LARGEST_PROLOGUE = 24  # additions; each thread computes a matmul's operand for itself
LARGEST_REPEATED_PROLOGUE = 12  # additions; a large operand is computed again for each tile of the result
HELD_OPERAND, LONGEST_TILE = 1 << 16, 256  # elements
LARGEST_OPERAND = 48  # additions; attention computes its keys again for each group of rows
LONGEST_GPU_TILE = 128  # elements
SHORTEST_HOISTED_LOOP = 8
SLOW_IN_SCALARS, SHORTEST_LOOP_AFTER_SCALARS = 16, 128  # additions, and the elements whose work hides them


def prune(graph: Graph) -> Graph:
    """Drops the stages that no output and no effect needs."""
    needed = set(references(graph.signature.outputs))
    kept: list[Stage] = []
    for stage in reversed(graph.stages):
        has_effects = isinstance(stage, Call) and (stage.has_effects or stage.mutates)
        if not needed.isdisjoint(written_by(stage)) or has_effects or overwrites_input(stage, graph):
            kept.append(stage := _pruned(stage, needed) if isinstance(stage, Control) else stage)
            needed.update(stage.reads)
    constants = {name: value for name, value in graph.signature.constants.items() if name in needed}
    return Graph(replace(graph.signature, constants=constants), tuple(reversed(kept)))


def _pruned(control: Control, needed: Collection[str]) -> Control:
    """A carry is needed too if a step reads it for something that is."""
    live = {name for name, result in control.results.items() if name in needed or result is control.flag}
    while True:
        bodies = [
            replace(body, windows=tuple(window for window in body.windows if window.owner.name in live))
            for body in control.bodies
        ]
        bodies = [body.holding(prune(body.graph()).stages) for body in bodies]
        if not (more := {name for body in bodies for name in body.reads} & control.results.keys() - live):
            starts = {name: start for name, start in control.starts.items() if name in live}
            return replace(control, bodies=tuple(bodies), starts=starts)
        live |= more


def inline(graph: Graph, target: Target, disabled: frozenset[str]) -> Graph:
    pinned, uses = seen_outside_kernels(graph) | checks_before_updates(graph), uses_of(graph)
    for stage in graph.stages:
        if isinstance(stage, Scatter):
            # An input's new elements must not be computed from its old ones while those are overwritten.
            pinned.update(stage.reads if overwrites_input(stage, graph) else [stage.base.name])

    kinds = _kinds_of_calls(graph.stages)
    only_copied = _only_copied(graph, uses, target)
    inlined: dict[str, Define] = {}
    stored: dict[str, Stage] = {}
    for stage in graph.stages:
        stage = stage if isinstance(stage, Call) else with_producers(stage, inlined)
        if (
            isinstance(stage, Define)
            and stage.name not in pinned
            and not isinstance(stage.value, Aggregate)
            and all(_fusion_kind(stage, reader, kinds) not in disabled for reader, _ in uses[stage.name])
            and (
                (stage.name in only_copied and _stays_a_copy(stage, uses[stage.name]))
                or _is_worth_inlining(stage, uses[stage.name], stored, target)
            )
            and (target.is_cpu(stage.buffer.device) or _suits_gpu_loops(stage, uses[stage.name]))
            and (target.is_cpu(stage.buffer.device) or not _rounds_attention(stage, stored))
            and _keeps_indices_short(stage, uses[stage.name])
        ):
            # A stage that only reads what its own op has stored does none of that op's work.
            owners = (stored.get(name) for name in stage.reads if is_free(stage.value))
            is_done = any(
                isinstance(owner, Define) and owner.origins[-1] is stage.origins[-1] for owner in owners
            )
            inlined[stage.name] = replace(stage, origins=()) if is_done else stage
        else:
            stored[stage.name] = stage
    return replace(graph, stages=tuple(stored.values()))


def with_producers(stage: Define | Scatter, inlined: dict[str, Define]) -> Define | Scatter:
    producers = [inlined[name] for name in stage.reads if name in inlined]
    if not producers:
        return stage

    def computed(load: Load) -> Value:
        producer = inlined.get(load.buffer.name)
        return load if producer is None else at(producer.value, producer.axes, load.position, load.guard)

    origins = merged_origins(*(producer.origins for producer in producers), stage.origins)
    return replace(stage.rewritten(Rewriter(replace_load=computed)), origins=origins)


def _is_copy(stage: Stage) -> bool:
    """Whether it only joins, pads or moves elements of other buffers."""
    return isinstance(stage, Define) and all(
        isinstance(piece, Load | Const) and not piece.operands for piece in alternatives(stage.value)
    )


def _only_copied(graph: Graph, uses: Mapping[str, Sequence[Use]], target: Target) -> set[str]:
    """The copies that nothing but copies follow. On the CPU their pieces can go straight to the last."""
    found: set[str] = set()
    for name, stage in reversed(list(graph.defines.items())):
        is_last = all(reader.name in found for reader, _ in uses[name])
        if is_last and target.is_cpu(stage.buffer.device) and _is_copy(stage):
            found.add(name)
    return found


def _stays_a_copy(stage: Define, uses: Sequence[Use]) -> bool:
    """Whether it is still one with its producers inlined, and leaves its readers few enough pieces."""
    is_small = len(stage.loads) * len(uses) <= MOST_COPIED
    is_small = is_small and all(len(load.guard) <= LONGEST_GUARD for load in stage.loads)
    return _is_copy(stage) and (is_small or all(is_free(reader.value) for reader, _ in uses))


def _is_worth_inlining(stage: Define, uses: Sequence[Use], stored: dict[str, Stage], target: Target) -> bool:
    if is_free(stage.value):
        return True
    if len(walk([stage.value])) > LARGEST_INLINED:
        return False
    is_guarded = any(load.guard for _, load in uses)
    if is_guarded and can_fault([stage.value]):  # it would be computed from elements that were not read
        return False
    readers = {reader for reader, _ in uses}
    if any(isinstance(reader.value, Attend) for reader in readers):
        return _suits_attention(stage, readers, stored)
    is_padding = len(stage.loads) == 1 and bool(stage.loads[0].guard)
    could_be_an_epilogue = not is_padding and any(
        isinstance(stored.get(name), Define) for name in stage.reads
    )
    if any(isinstance(reader.value, Contract) for reader in readers):
        largest = LARGEST_REPEATED_PROLOGUE if any(_is_repeated(*use) for use in uses) else LARGEST_PROLOGUE
        is_simple = cost([stage.value]) <= largest and not can_fault([stage.value])
        return len(readers) == 1 and is_simple and not could_be_an_epilogue
    if is_dequantized(stage):
        return True
    if stage.buffer.dtype in BYTES and cost([stage.value]) > CHEAP:
        return False  # the stage quantizes, and its bytes are the cheapest thing to store
    if len(readers) > 1 and any(_is_product(stored.get(name)) for name in stage.reads):
        return False  # computing it once, as the product's epilogue, is cheaper
    elements = estimate(volume(stage.axes))
    is_in_a_window = any(_slides(*use) for use in uses)
    is_padded = is_guarded and any(len(reader.loads) == 1 and len(reader.axes) > 3 for reader in readers)
    if (is_in_a_window or is_padded) and could_be_an_epilogue:
        return False
    is_slow = target.is_cpu(stage.buffer.device) and cost([stage.value]) > SLOW_IN_SCALARS
    evaluations = sum(_evaluations(*use, is_slow) for use in uses)
    is_a_piece = is_guarded and len(uses) == 1 and not any(load.guard for load in stage.loads)
    if evaluations <= elements * (4 if is_a_piece and not is_in_a_window else 1):
        return True
    bytes_read = sum(_bytes(load.axes, load.dtype.itemsize) for load in stage.loads)
    return cost([stage.value]) <= CHEAP and bytes_read <= elements * stage.buffer.dtype.itemsize


def _rounds_attention(stage: Define, stored: Mapping[str, Stage]) -> bool:
    """On a GPU this stays in attention's kernel, which uses tensor cores only if it rounds its result."""
    element = uncast(stage.value)
    source = stored.get(element.buffer.name) if isinstance(element, Load) else None
    return stage.buffer.dtype in HALVES and isinstance(source, Define) and isinstance(source.value, Attend)


def _keeps_indices_short(stage: Define, uses: Sequence[Use]) -> bool:
    """Whether no index of the stage would have too many divisions at a position where it is read."""
    divided = [index for value in walk([stage.value]) for index in value.indices if index.divisions]
    moves = (dict(zip(stage.axes, load.position, strict=True)) for _, load in uses)
    return all(substitute(index, move).divisions <= MOST_DIVISIONS for move in moves for index in divided)


def _suits_attention(
    stage: Define, readers: Collection[Define | Scatter], stored: Mapping[str, Stage]
) -> bool:
    """Whether to inline an elementwise stage that attention reads: a mask, or a rotary embedding."""
    whole = [load for load in stage.loads if volume(load.axes) == volume(stage.axes)]
    source = stored.get(whole[0].buffer.name) if len(whole) == 1 and not whole[0].guard else None
    could_be_an_epilogue = isinstance(source, Define)
    return (
        (not whole or all(isinstance(reader.value, Attend) for reader in readers))
        and not any(isinstance(reader.value, Contract) for reader in readers)
        and not could_be_an_epilogue
        and cost([stage.value]) <= LARGEST_OPERAND
        and not can_fault([stage.value])
    )


def _suits_gpu_loops(stage: Define, uses: Sequence[Use]) -> bool:
    """Whether the stage may be computed in the loop around `tl.dot` of each product that reads it.

    A plain load is copied to shared memory while the tensor cores work. Anything else passes through
    registers, again for each tile of the result. That pays only if it reads fewer bytes, or saves a launch.
    """
    source = uncast(stage.value)
    is_widened = source.dtype in HALVES and stage.buffer.dtype.itemsize > 2 and is_free(source)
    if is_free(stage.value) or is_widened or is_dequantized(stage):
        return True
    for reader, load in uses:
        if isinstance(reader.value, Attend):
            keys = [value.right for value in walk([reader.value]) if isinstance(value, Dot)]
            if load in loads([*keys, reader.value.value]):
                return False
        elif isinstance(reader.value, Contract):
            others = volume(axis for axis in reader.axes if axis not in load.axes)
            is_read_once = isinstance(others, int) and others <= LONGEST_GPU_TILE
            is_small = estimate(volume(load.axes)) <= HELD_OPERAND
            if cost([stage.value]) > CHEAP or not (is_read_once or is_small):
                return False
    return True


def is_dequantized(stage: Define) -> bool:
    """Whether the stage cheaply widens one tensor of bytes. Reading those beats reading a wider copy."""
    whole = [load for load in stage.loads if load.axes and load.axes == stage.value.axes]
    if len(whole) != 1 or whole[0].dtype not in BYTES or stage.buffer.dtype in BYTES:
        return False
    steps = (value for value in walk([stage.value]) if value.axes == stage.value.axes)
    return not isinstance(stage.value, Aggregate) and sum(map(own_cost, steps)) <= CHEAP


def _is_product(stage: Stage | None) -> bool:
    return isinstance(stage, Define) and isinstance(stage.value, Contract)


def _is_repeated(reader: Define | Scatter, load: Load) -> bool:
    """Whether a product's operand is too large to be kept, and meets the other one in several tiles."""
    others = [axis for axis in reader.axes if axis not in load.axes]
    return estimate(volume(load.axes)) > HELD_OPERAND and estimate(volume(others)) > LONGEST_TILE


def _slides(reader: Define | Scatter, load: Load) -> bool:
    """Whether the reader reduces a window that moves over the elements."""
    over = reduced_axes(reader.value)
    return any(not index.axes.isdisjoint(over) and not index.axes.issubset(over) for index in load.position)


def _evaluations(reader: Define | Scatter, load: Load, is_slow: bool) -> int:
    """How often the reader would compute the value: hardly at all if it is constant in the innermost loop."""
    order = nesting_order(reader.buffer.shape, reader.buffer.strides) if isinstance(reader, Define) else None
    loops = list(reader.axes) if order is None else [reader.axes[dim] for dim in order]
    loops += reduced_axes(reader.value)
    constant_run = 1
    for axis in reversed(loops):
        if axis in load.axes:
            break
        constant_run *= estimate(axis.extent)
    if constant_run == 2 and is_choice(reader.value):  # it interleaves two values, as of a complex number
        return estimate(volume(loops)) // 2
    if is_slow and SHORTEST_HOISTED_LOOP <= constant_run < SHORTEST_LOOP_AFTER_SCALARS:
        return estimate(volume(loops)) // constant_run
    return 0 if constant_run >= SHORTEST_HOISTED_LOOP else estimate(volume(loops))


def _bytes(axes: Iterable[Axis], itemsize: int) -> int:
    return estimate(volume(axes)) * itemsize


def _kinds_of_calls(stages: Iterable[Stage]) -> dict[str, str]:
    """For each of the user's calls that holds an aggregate, the fusion that takes in its consumers."""
    return {
        stage.origins[-1].site: "epilogue" if isinstance(stage.value, Contract | Attend) else "reduction"
        for stage in stages
        if isinstance(stage, Define) and isinstance(stage.value, Aggregate)
    }


def _fusion_kind(producer: Define, reader: Define | Scatter, kinds: dict[str, str]) -> str | None:
    """The name under which users can turn this inlining off. One call always stays whole."""
    ours, theirs = producer.origins[-1].site, reader.origins[-1].site
    if ours == theirs:
        return None
    if isinstance(reader.value, Contract | Attend):
        return "prologue"
    return kinds.get(ours) or kinds.get(theirs, "pointwise")
