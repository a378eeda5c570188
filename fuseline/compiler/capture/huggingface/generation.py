"""What a compiled model adds to `generate`: caches that grow in place, a quick loop, and a compiled encoder.

Whatever the quick loop cannot do takes the library's own, so every way of generating keeps its meaning.
"""

import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch._C._dynamo.eval_frame import get_eval_frame_callback
from torch.compiler import is_dynamo_compiling

from fuseline.compiler.capture.huggingface import banned_tokens, growing_caches, quick_loop
from fuseline.compiler.capture.huggingface.known_code import is_known
from fuseline.compiler.capture.huggingface.tracing import is_cache
from fuseline.compiler.patches.dynamo.lasting import never_capture

_TOKENS = ("decoder_input_ids", "input_ids", "inputs_embeds")  # the first that is given has the new tokens

Compile = Callable[[nn.Module], nn.Module]


class _Running(threading.local):
    grown: list[Any] | None = None  # the layers of caches that this thread's `generate` has changed


def bases_for(cls: type[nn.Module], compile_part: Compile) -> tuple[type, ...]:
    """The classes to put ahead of `cls` among a compiled subclass's bases: none, unless it generates text."""
    if not (hasattr(cls, "generate") and hasattr(cls, "prepare_inputs_for_generation")):
        return ()
    base: Any = type("Generating", (), {})
    running = _Running()
    encoders = weakref.WeakKeyDictionary[nn.Module, dict[nn.Module, nn.Module]]()  # they die with the model

    def generate(model: Any, /, *args: Any, **kwargs: Any) -> Any:
        outer, grown = running.grown, list[Any]()
        running.grown = grown
        try:
            return super(base, model).generate(*args, **kwargs)
        finally:
            running.grown = outer
            for layer in grown:
                growing_caches.restore(layer)

    def prepare_inputs_for_generation(model: Any, /, *args: Any, **kwargs: Any) -> Any:
        inputs = super(base, model).prepare_inputs_for_generation(*args, **kwargs)
        tokens = next((x for x in map(inputs.get, _TOKENS) if isinstance(x, Tensor) and x.dim() > 1), None)
        if running.grown is not None and tokens is not None:
            for cache in filter(is_cache, inputs.values()):
                growing_caches.make_room(cache, tokens.shape[1], running.grown)
        return inputs

    def _sample(model: Any, /, *args: Any, **kwargs: Any) -> Any:
        if "logits_processor" in kwargs:
            kwargs["logits_processor"] = banned_tokens.by_index(kwargs["logits_processor"])
        library: Any = super(base, model)
        grown = running.grown
        is_traced = is_dynamo_compiling() or get_eval_frame_callback() is not None
        if is_traced or grown is None or not quick_loop.can_run(model, library, args, kwargs):
            return library._sample(*args, **kwargs)
        has_plain_inputs = (
            getattr(model.prepare_inputs_for_generation, "__func__", None) is prepare_inputs_for_generation
            and is_known(library, "prepare_inputs_for_generation")
            and is_known(model, "_update_model_kwargs_for_generation")
        )
        make_room = functools.partial(growing_caches.make_room, tokens=1, grown=grown)
        return quick_loop.run(model, make_room if has_plain_inputs else None, *args, **kwargs)

    def get_encoder(model: Any, /, *args: Any, **kwargs: Any) -> Any:
        """`generate` calls the encoder directly, not through `forward`."""
        encoder = super(base, model).get_encoder(*args, **kwargs)
        if is_dynamo_compiling() or running.grown is None or encoder is model:
            return encoder
        if encoder not in encoders.get(model, ()):
            encoders[model] = {encoder: compile_part(encoder)}
        return encoders[model][encoder]

    def get_compiled_call(model: Any, /, *args: Any, **kwargs: Any) -> Any:
        """With a static cache on a GPU, the library would have `torch.compile` and Inductor decode."""
        return model.__call__

    for method in (generate, prepare_inputs_for_generation, _sample, get_encoder, get_compiled_call):
        if original := getattr(cls, method.__name__, None):
            never_capture(method)
            setattr(base, method.__name__, functools.wraps(original)(method))  # the library reads signatures
    return (base,)
