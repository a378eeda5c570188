"""Greedy search and sampling with few ops for each token, where the library's loop takes about forty.

The model is called as ever, so its guards and hooks see each token. What the user gave is called as ever too.
Only the library's own steps are shortened, and only where their result is plain to see.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fuseline.compiler.capture.huggingface import banned_tokens
from fuseline.compiler.capture.huggingface.known_code import is_known

_GROWING_TYPES = ("token_type_ids", "mm_token_type_ids", "moe_mm_token_type_ids")

Inputs = dict[str, Any]


def can_run(model: Any, library: Any, args: tuple[Any, ...], kwargs: Inputs) -> bool:
    """`library` has the model's methods without ours, and the rest was given to its `_sample`."""
    if not (is_known(library, "_sample") and is_known(model, "_has_unfinished_sequences")):
        return False
    config, processors, criteria = map(
        kwargs.get, ("generation_config", "logits_processor", "stopping_criteria")
    )
    stop_check = inspect.unwrap(library._sample).__globals__["StopCheck"]
    return (
        all(is_known(owner, "__call__") for owner in (processors, criteria, stop_check))
        and len(args) == 1
        and type(ids := args[0]) is Tensor
        and ids.is_cpu
        and len(ids) > 0
        and not kwargs.get("synced_gpus")
        and _is_plain(config, processors, criteria)
    )


def _is_plain(config: Any, processors: Any, criteria: Any) -> bool:
    """The library refuses a processor with more parameters, and an end of text with no padding."""
    pad = config._pad_token_tensor
    return (
        not config.return_dict_in_generate
        and config.compile_config is None
        and all(len(inspect.signature(processor.__call__).parameters) <= 2 for processor in processors)
        and (not _pads(criteria) or (pad is not None and pad.dim() == 0))
    )


def run(
    model: Any,
    make_room: Callable[[Any], None] | None,
    ids: Tensor,
    /,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    synced_gpus: bool = False,
    streamer: Any = None,
    **model_kwargs: Any,
) -> Tensor:
    """As `_sample`. `make_room` readies a cache for a token, unless the model prepares its own inputs."""
    config, pads, samples = generation_config, _pads(stopping_criteria), generation_config.do_sample
    pad, may_stop = config._pad_token_tensor, _stop_test(stopping_criteria)
    ended = [False] * len(ids)
    outputs = model._prefill(ids, config, model_kwargs, is_first_iteration=not config.is_assistant)
    inputs = _NextInputs(model, model_kwargs, make_room)
    while True:
        inputs.follow(outputs)
        scores = _last_scores(outputs.logits)
        del outputs  # a prompt's logits may be large
        tokens = _chosen(ids, scores, logits_processor, samples)
        if pads and any(ended):
            tokens = pad.cpu().where(ids.new_tensor(ended, dtype=torch.bool), tokens)
        ids = torch.column_stack((ids, tokens))
        if may_stop(ids.shape[1], tokens):
            verdicts = stopping_criteria(ids, None).flatten().tolist()
            ended = [bool(before or now & 1) for before, now in zip(ended, verdicts, strict=True)]
        if streamer is not None:
            streamer.put(tokens)
        if all(ended):
            break
        outputs = model(**inputs.after(ids), return_dict=True)
    if streamer is not None:
        streamer.end()
    return ids


def _pads(criteria: Any) -> bool:
    return any(hasattr(criterion, "eos_token_id") for criterion in criteria)


def _last_scores(logits: Tensor) -> Tensor:
    """In memory of their own, as a processor may write to them."""
    last = logits.select(1, -1)
    return torch.empty_like(last, dtype=torch.float32, device="cpu").copy_(last)


def _chosen(ids: Tensor, scores: Tensor, processors: Any, samples: bool) -> Tensor:
    if not samples and type(scores) is Tensor and not scores.requires_grad:
        best = scores.numpy().argmax(-1)  # NumPy's is vectorized, and also takes the first of equals or NaNs
        if banned_tokens.spare(processors, best.tolist()):
            return torch.from_numpy(best)
    for processor in processors:
        scores = processor(ids, scores)
    return scores.softmax(-1).multinomial(1).flatten() if samples else scores.argmax(-1)


def _stop_test(criteria: Any) -> Callable[[int, Tensor], bool]:
    """Gives a test of the length and the new tokens, which is false only if the criteria would do nothing."""
    are_known = all(is_known(type(criterion), "__call__") for criterion in criteria)

    def may_stop(length: int, tokens: Tensor) -> bool:
        for criterion in criteria:
            if (ends := getattr(criterion, "eos_token_id", None)) is not None:
                if banned_tokens.may_hold(ends, tokens.tolist()):
                    return True
            elif length >= criterion.max_length or length > (criterion.max_position_embeddings or length):
                return True
        return False

    return may_stop if are_known else lambda length, tokens: True


class _NextInputs:
    """The library prepares the first new token's inputs. Later ones differ only in what grows by a token."""

    def __init__(self, model: Any, model_kwargs: Inputs, make_room: Callable[[Any], None] | None) -> None:
        self._model, self._kwargs, self._make_room = model, model_kwargs, make_room
        self._has_encoder = model.config.is_encoder_decoder
        prefix = "decoder_" if self._has_encoder else ""
        self._ids, self._positions, self._mask = (
            prefix + name for name in ("input_ids", "position_ids", "attention_mask")
        )
        self._inputs: Inputs | None = None  # once the library is no longer needed
        self._next_positions: Tensor | None = None

    def follow(self, outputs: Any) -> None:
        if (inputs := self._inputs) is None:
            update = self._model._update_model_kwargs_for_generation
            self._kwargs = update(outputs, self._kwargs, is_encoder_decoder=self._has_encoder)
            return
        inputs["cache"] = outputs.get("cache", inputs["cache"])
        if (mask := inputs.get(self._mask)) is not None:
            inputs[self._mask] = torch.constant_pad_nd(mask, (0, 1), 1)

    def after(self, ids: Tensor) -> Inputs:
        if (inputs := self._inputs) is not None and self._make_room:
            inputs[self._ids] = ids.narrow_copy(1, ids.shape[1] - 1, 1)
            if self._next_positions is not None:
                inputs[self._positions] = self._next_positions
            self._make_room(inputs["cache"])
        else:
            unseen = {"next_sequence_length": 1 if self._kwargs["use_cache"] else None}
            inputs = self._model.prepare_inputs_for_generation(ids, **unseen, **self._kwargs)
            if not self._can_advance(inputs):
                return inputs
            self._inputs = inputs
        if (positions := inputs.get(self._positions)) is not None:
            self._next_positions = positions + 1  # now, as a hook may write to them
        return inputs

    def _can_advance(self, inputs: Inputs) -> bool:
        return (
            self._make_room is not None
            and self._kwargs["use_cache"]
            and getattr(inputs.get("cache"), "is_compileable", None) is False  # or it takes a mask of its own
            and inputs[self._ids].is_cpu
            and not self._model.is_remote_code()
            and all(inputs.get(name) is None for name in _GROWING_TYPES)
        )
