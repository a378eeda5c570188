"""Bans a few tokens by their indices, where the library searches its whole vocabulary for them at each step.

before:  scores = where(isin(arange(vocabulary), banned), -inf, scores)
after:   scores = scores.index_fill(-1, banned, -inf)
"""

import copy
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fuseline.compiler.capture.huggingface.tracing import is_original

_LIBRARY = "transformers.generation.logits_process"
_TOKENS_IN = {
    "MinLengthLogitsProcessor": "eos_token_id",
    "MinNewTokensLengthLogitsProcessor": "eos_token_id",
    "SuppressTokensLogitsProcessor": "suppress_tokens",
    "SuppressTokensAtBeginLogitsProcessor": "begin_suppress_tokens",
}


def by_index(processors: Any) -> Any:
    """A list of logits processors that gives the same scores."""
    if not is_original(processors, _LIBRARY, ["LogitsProcessorList"], "__call__"):
        return processors
    return type(processors)(
        _Ban(each) if is_original(each, _LIBRARY, _TOKENS_IN, "__call__") else each for each in processors
    )


@dataclass(frozen=True)
class _Ban:
    processor: Any

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        attribute = _TOKENS_IN[type(self.processor).__name__]
        tokens = getattr(self.processor, attribute, None)
        if not (scores.is_cpu and isinstance(tokens, Tensor) and tokens.dtype == torch.int64):
            return self.processor(input_ids, scores)
        # The processor itself says whether the ban holds at this step, on a vocabulary of one token.
        trial, score = copy.copy(self.processor), scores.new_zeros(1, 1)
        setattr(trial, attribute, tokens.new_zeros(1))
        if (processed := trial(input_ids, score)) is score:
            return scores
        listed = tokens.flatten().tolist() if processed.item() else ()
        banned = tokens.new_tensor([token for token in listed if 0 <= token < scores.shape[-1]])
        return scores.index_fill(-1, banned, -math.inf)
