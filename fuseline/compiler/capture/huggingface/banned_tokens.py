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


def spare(processors: Any, tokens: list[int]) -> bool:
    """Whether the processors, from `by_index`, do nothing but ban other tokens than these."""
    return not any(type(ban) is not _Ban or may_hold(ban.tokens(), tokens) for ban in processors)


def may_hold(listed: Any, tokens: list[int]) -> bool:
    """Whether a processor's or a criterion's tokens may include one of these."""
    if not (isinstance(listed, Tensor) and listed.is_cpu and listed.dim() == 1):
        return True
    return not set(listed.tolist()).isdisjoint(tokens)


@dataclass(frozen=True)
class _Ban:
    processor: Any

    def tokens(self) -> Any:
        return getattr(self.processor, _TOKENS_IN[type(self.processor).__name__], None)

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        attribute, tokens = _TOKENS_IN[type(self.processor).__name__], self.tokens()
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
