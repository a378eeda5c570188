"""The list of patches that hold while a graph is traced.

A patch is a function that gives a context manager. Its parameters name the facts that it wants from the
caller of `applied`. Each patch has a program in tests/compiler/patches/test_catalog.py that fails without it.
"""

import enum
import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from fuseline.compiler import torch_internals
from fuseline.compiler.patches import collector
from fuseline.compiler.patches.aot import aliases, donation, floats, node, unused_draws
from fuseline.compiler.patches.dynamo import (
    data_sizes,
    distributions,
    gradient_calls,
    hook_guards,
    missing_guards,
    model_shortcut,
    numbers,
    other_threads,
    overheads,
    scalar_indices,
    symbolic_sizes,
    tensor_hooks,
    traces,
    transformer_layers,
    users_patches,
    value_reads,
)
from fuseline.compiler.patches.loops import (
    associative_scans,
    counted_loops,
    gradients,
    integer_carries,
    operands,
)
from fuseline.compiler.patches.loops import capture as loops
from fuseline.compiler.patches.numpy import calls, dtypes
from fuseline.compiler.patches.ops import (
    arithmetic,
    composites,
    convolution_choice,
    flex_attention,
    grouped_matmul,
    layouts,
    packed_sequences,
    padding,
    quantized_shapes,
    recurrent_layers,
    selections,
    size_decisions,
    whole_attention,
    whole_ops,
)
from fuseline.compiler.patches.python import (
    caught_errors,
    collectives,
    containers,
    data_assignment,
    failed_graphs,
    graph_breaks,
    instance_dictionaries,
    iterators,
    loop_breaks,
    memoized_calls,
    older_releases,
    random_draws,
    set_order,
    side_effects,
)


class Stage(enum.Flag):
    """When a patch holds."""

    DYNAMO = enum.auto()  # while Dynamo traces a frame for our back end, also under `torch.compile`
    OWN_FRAME = enum.auto()  # the same, but only under `fuseline.compile`
    AOT = enum.auto()  # while AOTAutograd traces a graph
    TRAINING = enum.auto()  # the same, but only if the graph may get autograd nodes
    EXPORT = enum.auto()  # while `fuseline.export` traces a model; those of AOT hold then too


@dataclass(frozen=True)
class Patch:
    apply: Callable[..., AbstractContextManager[Any]]
    stages: Stage
    reason: str  # what happens without it
    since: tuple[int, int] = (2, 11)  # an earlier release of torch may lack its target
    fixed_in: tuple[int, int] | None = None  # from this release on, it is not applied
    is_optional: bool = False  # it only saves time or noise, so a missing target is no error

    @property
    def name(self) -> str:
        module = self.apply.__module__.removeprefix("fuseline.compiler.").removeprefix("patches.")
        return f"{module}.{self.apply.__name__}"

    @cached_property
    def facts(self) -> list[str]:
        return list(inspect.signature(self.apply).parameters)


DYNAMO, OWN_FRAME, AOT, TRAINING, EXPORT = Stage

# Where two patches wrap the same function, the later one is called first.
# fmt: off
PATCHES = (
    # The cost of tracing. The collector stops first, or setting up the rest would start a collection.
    Patch(collector.paused, OWN_FRAME, "Python collects again and again, and finds no garbage"),
    Patch(overheads.without_tokenizing, OWN_FRAME, "source files are parsed for a log", is_optional=True),
    Patch(overheads.without_underlining, OWN_FRAME, "lines are parsed for each node", is_optional=True),
    Patch(overheads.without_timing_guards, OWN_FRAME, "guards are timed for a log", is_optional=True),
    Patch(overheads.without_tracebacks, OWN_FRAME, "a bad input's error is printed twice", is_optional=True),
    Patch(overheads.breaking_at_once, OWN_FRAME, "`requires_grad_()` restarts long traces", since=(2, 14)),

    # Which sizes and numbers are symbolic.
    Patch(symbolic_sizes.history_of_one_model, OWN_FRAME, "one model's sizes make another's symbolic"),
    Patch(symbolic_sizes.anticipated, OWN_FRAME, "text compiles again for each size that changes"),
    Patch(symbolic_sizes.kept_constant, OWN_FRAME, "loops over the coordinates of points are symbolic"),
    Patch(symbolic_sizes.shared_by_layers, OWN_FRAME, "each layer's cache has a length of its own"),
    Patch(symbolic_sizes.floats_of_one_frame, OWN_FRAME, "one frame's constant float fixes the next one's"),
    Patch(floats.at_run_time, OWN_FRAME, "most ops compile again for each value of a float"),

    # Guards. `reads_guarded` comes after `kept_apart`, so that it sees the guards before they are split.
    Patch(model_shortcut.kept_apart, DYNAMO, "each call walks thousands of guards on the model"),
    Patch(hook_guards.idle_ones_dropped, DYNAMO, "half of all guards are on hooks that cannot matter"),
    Patch(missing_guards.caches_emptied, DYNAMO, "a reloaded function keeps its old signature"),
    Patch(missing_guards.slots_read_anew, DYNAMO, "a class keeps its old operators", since=(2, 14)),
    Patch(missing_guards.reads_guarded, DYNAMO, "changed methods, hooks, keys and builtins go unnoticed"),
    Patch(missing_guards.absences_guarded, DYNAMO, "a new key or attribute goes unnoticed"),
    Patch(missing_guards.aliases_guarded, DYNAMO, "an argument stays the same object as a global"),
    Patch(missing_guards.constants_compared_exactly, DYNAMO, "the code for 0.0 serves -0.0"),
    Patch(traces.observed, OWN_FRAME, "each process traces each frame again", since=(2, 14)),

    # Other threads.
    Patch(other_threads.generator_not_rewound, DYNAMO, "their random tensors come again"),
    Patch(other_threads.random_not_rewound, DYNAMO, "their numbers from `random` come again"),
    Patch(other_threads.not_told_of_compiling, DYNAMO, "they find `is_compiling()` true", since=(2, 14)),

    # PyTorch's library code, numbers and NumPy.
    Patch(transformer_layers.opened, DYNAMO, "an encoder layer is one opaque op"),
    Patch(transformer_layers.padding_dropped, EXPORT, "an encoder's padded positions are not zeros"),
    Patch(distributions.validated_in_the_graph, DYNAMO, "each check of a parameter breaks the graph"),
    Patch(value_reads.avoided, DYNAMO, "a cumulative batch norm, a Gaussian loss and `cov` break the graph"),
    Patch(gradient_calls.traced, OWN_FRAME, "a loss that calls `autograd.grad` breaks the graph"),
    Patch(tensor_hooks.kept_outside, DYNAMO, "the caller misses what a hook does"),
    Patch(arithmetic.as_in_python, DYNAMO | AOT, "symbolic numbers round and divide unlike Python's"),
    Patch(numbers.preserved, DYNAMO, "`max`, `divmod` and floats such as -0.0 differ from Python's"),
    Patch(dtypes.corrected, DYNAMO | AOT, "NumPy's division of integers breaks the graph"),
    Patch(calls.checked, DYNAMO, "NumPy calls give PyTorch's results"),
    Patch(users_patches.inlined, DYNAMO, "a user's patch of a PyTorch function loses its side effects"),

    # The meaning of Python.
    Patch(graph_breaks.explained, DYNAMO, "valid Python crashes Dynamo, and breaks lose their cause"),
    Patch(loop_breaks.outlined, OWN_FRAME, "a graph break inside a loop abandons its whole frame"),
    Patch(data_sizes.captured, OWN_FRAME, "`nonzero` and masks break the graph"),
    Patch(caught_errors.left_to_python, DYNAMO, "`except` misses an op's error"),
    Patch(collectives.run_once, DYNAMO, "a graph with a collective cannot run again after an error"),
    Patch(containers.tracked, DYNAMO, "changes to deques and ordered dictionaries come out wrong"),
    Patch(data_assignment.checked, DYNAMO, "old views follow a tensor whose `.data` is assigned"),
    Patch(failed_graphs.run_again_in_python, DYNAMO, "a graph that raises drops its frame's side effects"),
    Patch(instance_dictionaries.kept_whole, DYNAMO, "`vars` is empty, or out of order", since=(2, 14)),
    Patch(iterators.kept_lazy, DYNAMO, "a generator that leaves the graph runs to its end"),
    Patch(memoized_calls.served_by_their_caches, DYNAMO, "`functools.cache` is ignored"),
    Patch(older_releases.corrected, DYNAMO, "setters run late, and class counters stick", fixed_in=(2, 14)),
    Patch(random_draws.as_in_python, DYNAMO, "Python's and NumPy's generators give other numbers"),
    Patch(set_order.as_in_python, DYNAMO, "a loop over a set takes another order"),
    Patch(side_effects.kept, DYNAMO, "changes to classes, globals and settings are lost"),

    # Single ops.
    Patch(quantized_shapes.corrected, DYNAMO | AOT, "quantization ops cannot be traced, or get wrong types"),
    Patch(layouts.corrected, DYNAMO | AOT, "some results get other strides than eager's"),
    Patch(grouped_matmul.in_any_type, DYNAMO | AOT, "`grouped_mm` cannot be traced in float32"),
    Patch(selections.bounded_after_broadcasting, DYNAMO | AOT, "a mask may not select more than `x` has"),
    Patch(selections.unique_slices_as_in_eager, DYNAMO | AOT, "`unique` by slices gets a wrong layout"),
    Patch(selections.typed_as_in_eager, DYNAMO | AOT, "counts get wrong types", fixed_in=(2, 14)),
    Patch(selections.index_checked, DYNAMO | AOT, "a symbolic index may be out of range", fixed_in=(2, 14)),
    Patch(scalar_indices.captured, DYNAMO, "indexing by a tensor of no dimensions breaks the graph"),
    Patch(recurrent_layers.admitted, DYNAMO, "a `forward` that calls a recurrent layer is not compiled"),
    Patch(recurrent_layers.as_loops, DYNAMO | AOT, "a recurrent layer compiles again for each length"),
    Patch(packed_sequences.by_masks, DYNAMO, "packing sequences breaks the graph"),
    Patch(whole_ops.kept_whole, AOT, "upsampling and margin losses get slow or wrong gradients"),
    Patch(composites.corrected, AOT, "some composite ops lose their checks or their layout"),
    Patch(composites.checks_kept, AOT, "a singular matrix raises no error", fixed_in=(2, 14)),
    Patch(size_decisions.noted, EXPORT, "a size of 1 takes the path of larger ones"),
    Patch(convolution_choice.unguarded, EXPORT, "a convolution takes only some batch sizes"),
    Patch(padding.corrected, AOT, "circular padding becomes a series of writes"),
    Patch(whole_attention.kept_whole, AOT, "attention with dropout stores its scores"),
    Patch(flex_attention.differentiable_on_cpu, DYNAMO, "`flex_attention` refuses gradients on the CPU"),
    Patch(flex_attention.fake_corrected, DYNAMO | AOT, "its log-sum-exp of float64 is float32"),
    Patch(flex_attention.masks_made_in_the_graph, DYNAMO, "Hugging Face's block masks break the graph"),
    Patch(flex_attention.floats_fixed, DYNAMO, "a float that `score_mod` captures cannot change"),
    Patch(flex_attention.scores_widened, AOT, "the constants of its `score_mod` are rounded to 16 bits"),

    # Loops. The first comes after `scalar_indices`, so that it sees each index first.
    Patch(loops.as_scans, DYNAMO, "a loop over a length compiles again for each length"),
    Patch(operands.may_alias, DYNAMO | AOT, "a branch on two rows of one tensor fails to compile"),
    Patch(operands.traced_apart, AOT, "two variables of a loop that start as one tensor stay equal"),
    Patch(integer_carries.as_tensors, AOT, "a `while_loop` that counts in Python runs in PyTorch"),
    Patch(counted_loops.as_scans, AOT, "a `while_loop` that needs gradients runs in PyTorch"),
    Patch(gradients.by_a_second_scan, DYNAMO | AOT, "a scan saves a copy of its weights for each step"),
    Patch(associative_scans.in_order, DYNAMO, "an associative scan has other ops for each length"),
    Patch(associative_scans.in_order_for_export, EXPORT, "an associative scan cannot be exported"),

    # AOTAutograd's handling of memory.
    Patch(aliases.inputs_taken_as_apart, AOT, "the way that the first call's inputs overlap is built in"),
    Patch(aliases.with_contiguous_gradients, AOT, "overlapping windows overwrite each other's gradients"),
    Patch(aliases.without_idle_expansions, AOT, "a write through `expand` is rounded"),
    Patch(donation.turned_off, AOT, "`retain_graph=True` is refused"),
    Patch(unused_draws.kept, AOT, "an unused random tensor does not move the generator"),
    Patch(node.handed_over, TRAINING, "a hook on an output misses its uses inside the graph"),
)
# fmt: on


@contextmanager
def applied(stages: Stage, **facts: Any) -> Iterator[None]:
    """Applies the patches of these stages. It raises if one of them does not fit this release of torch."""
    release = torch_internals.RELEASE
    with ExitStack() as stack:
        for patch in PATCHES:
            if not patch.stages & stages or (patch.fixed_in and release >= patch.fixed_in):
                continue
            arguments = [facts[name] for name in patch.facts]
            try:
                stack.enter_context(patch.apply(*arguments))
            except torch_internals.MISSING as error:
                if not patch.is_optional and release >= patch.since:
                    raise torch_internals.misfit(f"patch {patch.name}", error) from error
        yield
