"""With precision="fast", chooses the attention that multiplies in 16 bits.

    before:  y[i, c] = attend(dot(q[i, d], k[j, d] for d), v[j, c] for j)
    after:   y[i, c] = attend(rounded(q[i, d], k[j, d] for d), v[j, c] for j)

The driver then rounds the weights and the values too, as native/attention/rounded.h describes.
"""

from dataclasses import replace

import torch

from fuseline.ir import sizes
from fuseline.ir.index import volume
from fuseline.ir.rewrite import Rewriter, walk
from fuseline.ir.stages import Define, Graph, Stage
from fuseline.ir.values import Attend, Dot, Value
from fuseline.native.constants import ATTENTION_ROUNDED_LENGTH, ATTENTION_ROUNDED_WIDTH, ROUNDED_BLOCK
from fuseline.target import Target


def round_attention(graph: Graph, target: Target) -> Graph:
    """The choice depends only on the scores, which a softmax shares with its statistics."""

    def rounded(stage: Stage) -> Stage:
        if not (isinstance(stage, Define) and isinstance(attend := stage.value, Attend)):
            return stage
        lengths = map(sizes.estimate, (stage.axes[-2].extent, volume(attend.over)))
        if attend.dtype != torch.float32 or min(lengths) < ATTENTION_ROUNDED_LENGTH:
            return stage
        dots = (value for value in walk([attend]) if isinstance(value, Dot) and _has_fitting_depth(value))
        marked: dict[Value, Value] = {dot: dot.replaced(algorithm="rounded") for dot in dots}
        return stage.rewritten(Rewriter(done=marked)) if target.is_cpu(stage.buffer.device) else stage

    return replace(graph, stages=tuple(map(rounded, graph.stages))) if target.rounds_on_cpu else graph


def _has_fitting_depth(dot: Dot) -> bool:
    """The driver checks a symbolic depth, as it does the lengths."""
    depth = volume(dot.over)
    return not isinstance(depth, int) or ATTENTION_ROUNDED_WIDTH <= depth <= ROUNDED_BLOCK
