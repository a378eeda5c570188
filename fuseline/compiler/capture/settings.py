"""How Dynamo is set up while it traces a frame for `fuseline.compile`, and only then."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch._dynamo import config

from fuseline.compiler.capture.huggingface import tracing as huggingface
from fuseline.compiler.patches import catalog
from fuseline.compiler.patches.catalog import Stage

_CONFIG = {
    # Dynamo counts the versions of a code object across all models. `frames` counts them for each model.
    "recompile_limit": sys.maxsize,
    "accumulated_recompile_limit": sys.maxsize,
    "optimize_ddp": False,  # it would cut graphs up and run the parts on fake tensors
    "record_runtime_overhead": False,  # profiler marks, at a cost to each call
    "log_compilation_metrics": False,
    "run_gc_after_compile": False,
    **huggingface.DYNAMO_CONFIG,
}
_DYNAMIC = {
    None: {},
    True: {"assume_static_by_default": False},
    False: {"assume_static_by_default": True, "automatic_dynamic_shapes": False},
}


@contextmanager
def applied(dynamic: bool | None, is_entry: bool, **facts: Any) -> Iterator[None]:
    """Hold Dynamo's compile lock around this, because the patches are global. They ask for the facts."""
    stages = Stage.DYNAMO | Stage.OWN_FRAME
    # By default Dynamo records a stack for each side effect, only to word messages for its debug log.
    is_quiet = config.side_effect_replay_policy == "info"
    quiet = {"side_effect_replay_policy": "silent"} if is_quiet else {}
    with (
        catalog.applied(stages, **facts),
        # An entry frame without ops may have some for other arguments, so it needs guards, not a skip.
        config.patch({**_CONFIG, **_DYNAMIC[dynamic], **quiet, "allow_empty_graphs": is_entry}),
    ):
        yield
