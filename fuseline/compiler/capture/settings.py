"""How Dynamo is set up while it traces for us, and only then."""

import functools
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch._dynamo import config, convert_frame, eval_frame, guards, pgo, symbolic_convert
from torch._functorch._aot_autograd import graph_compile
from torch._subclasses import fake_tensor

from fuseline.compiler.guards import model_guards
from fuseline.compiler.patches import collector, python_semantics
from fuseline.compiler.patches.dynamo import (
    distributions,
    missing_guards,
    numbers,
    other_threads,
    scalar_indices,
    transformer_layers,
    users_patches,
)
from fuseline.compiler.patches.ops import layouts, quantized_shapes
from fuseline.compiler.patches.replacing import replaced

_CONFIG = {
    # Dynamo counts the versions of a code object across all models; `capture` counts for each.
    "recompile_limit": sys.maxsize,
    "accumulated_recompile_limit": sys.maxsize,
    "skip_fwd_side_effects_in_bwd_under_checkpoint": True,  # capture Hugging Face's checkpointed layers
    "optimize_ddp": False,  # it would cut graphs up and run the parts on fake tensors
    "record_runtime_overhead": False,  # profiler marks, at a cost to each call
    "log_compilation_metrics": False,
    "run_gc_after_compile": False,
}
_DYNAMIC = {
    None: {},
    True: {"assume_static_by_default": False},
    False: {"assume_static_by_default": True, "automatic_dynamic_shapes": False},
}


@contextmanager
def faithful() -> Iterator[None]:
    """What eager's answer needs, whoever started the trace. Hold Dynamo's compile lock around this."""
    with (
        model_guards.kept_apart(),
        missing_guards.added(),  # after the line above, so that it sees the guards before they are split
        other_threads.undisturbed(),
        transformer_layers.opened(),
        distributions.validated_in_the_graph(),
        numbers.preserved(),
        users_patches.inlined(),
        python_semantics.preserved(),
        quantized_shapes.corrected(),
        layouts.corrected(),
        scalar_indices.captured(),
    ):
        yield


@contextmanager
def applied(
    dynamic: bool | None, shape_history: dict[Any, Any], is_entry: bool, floats_vary: bool
) -> Iterator[None]:
    """For `fuseline.compile`. Hold Dynamo's compile lock around this: some of the state is global."""
    # An entry frame without ops may have some for other arguments, so it needs guards, not a skip.
    changes = {**_CONFIG, **_DYNAMIC[dynamic], "allow_empty_graphs": is_entry}
    with (
        collector.paused(),  # first, or setting up the patches would start a full collection
        config.patch(changes),
        # The floats that one frame has to treat as constants are named by position, as the next frame's are.
        replaced(symbolic_convert.TensorifyState, "force_specializations", set()),
        replaced(pgo, "_CODE_STATE", shape_history),
        # It tokenizes each source file, only to word messages for Dynamo's debug log.
        replaced(symbolic_convert, "get_funcname", lambda filename, line: None),
        # It flushes the processor's caches, only to log how long the guards take.
        replaced(guards, "profile_guard_manager", lambda *_: 0.0),
        # It would print a traceback for a bad input, before the call raises its own error.
        replaced(fake_tensor.log, "exception", fake_tensor.log.debug),
        replaced(convert_frame, "SpeculationLog", _breaking_at_requires_grad),
        _floats_at_run_time() if floats_vary else nullcontext(),
        faithful(),
    ):
        yield


@functools.cache
def prepare_torch() -> None:
    """Makes the lasting changes that Dynamo needs, less the one that stops distributions from validating."""
    with replaced(torch.distributions.Distribution, "set_default_validate_args", lambda value: None):
        eval_frame.TorchPatcher.patch.__wrapped__()  # not through its cache, so torch.compile still does all


def _breaking_at_requires_grad() -> Any:
    """Hugging Face's checkpointing calls `requires_grad_()` on the embeddings. Dynamo would find that
    it must break there only at the end of the model, and again for each frame up the stack."""
    log: Any = symbolic_convert.SpeculationLog()
    log.graph_break_on_requires_grad_ = True
    return log


def _floats_at_run_time() -> AbstractContextManager[Any]:
    """AOTAutograd bakes a Python float in unless plain arithmetic takes it. Any of our rules can."""
    return replaced(graph_compile, "tensorify_python_scalars", lambda *_: None)
