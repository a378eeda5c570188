"""What every module with scales shares, and the one that quantizes a value on its own."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Self

import torch
from torch import Tensor, nn

from fuseline.errors import Error
from fuseline.quantization import ranks
from fuseline.quantization.arguments import checked_axis, checked_bits, checked_rate, checked_scheme
from fuseline.quantization.quantizer import ABS_MAX, MOVING_AVERAGE, SCHEMES, STATISTICS, Quantizer

FORMAT_VERSION = 1


class Scaled(nn.Module):
    """A module that quantizes some tensors. Their scales are its own buffers rather than those of
    submodules, which tensor parallelism would take for more linear layers."""

    quantizers: dict[str, Quantizer]

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Scales stay in float32 when the model goes to half precision."""
        kept = [quantizer.buffer(self, name) for quantizer in self.quantizers.values() for name in STATISTICS]

        def converted(tensor: Tensor) -> Tensor:
            result = fn(tensor)
            is_narrowed = result.itemsize < 4 and any(tensor is scale for scale in kept)
            return tensor.to(result.device) if is_narrowed else result

        return super()._apply(converted, recurse)

    def extra_repr(self) -> str:
        settings = (
            f"{name}={quantizer.scheme}/{quantizer.bits}" for name, quantizer in self.quantizers.items()
        )
        return ", ".join(filter(None, [super().extra_repr(), *settings]))


class Prepared(Scaled):
    """A module that rounds in floating point, and learns its scales."""

    is_calibrating = False

    def add_scale(self, quantizer: Quantizer, initial: Tensor) -> None:
        for name in STATISTICS if quantizer.scheme == MOVING_AVERAGE else ("scale",):
            self.register_buffer(quantizer.prefix + name, initial.clone())

    def quantized(self, name: str, x: Tensor) -> Tensor:
        return self.quantizers[name].fake(self, x, self.training or self.is_calibrating)


class Converted(Scaled):
    """A module that rounds to int8, with fixed scales."""

    def quantized(self, name: str, x: Tensor) -> Tensor:
        return self.quantizers[name].through_int8(self, x)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any, **kwargs: Any) -> None:
        for quantizer in self.quantizers.values():
            key = f"{prefix}{quantizer.prefix}format"
            if key in state_dict and (saved := read_format(state_dict, key)) != (
                quantizer.scheme,
                quantizer.bits,
            ):
                raise Error(
                    f"{key!r} was saved as {saved[0]} with {saved[1]} bits, but this model has "
                    f"{quantizer.scheme} with {quantizer.bits}. `quantization.load` takes the saved settings."
                )
            _require_sound(state_dict, prefix + quantizer.prefix, quantizer.levels)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


def _require_sound(state_dict: Mapping[str, Any], prefix: str, levels: int) -> None:
    """Loading would convert any tensor to its buffer's type, and the model would then compute nonsense."""
    for name in ("int8", *STATISTICS):
        saved = state_dict.get(prefix + name)
        if not isinstance(saved, Tensor) or saved.is_meta:  # PyTorch reports what is no tensor
            continue
        saved = ranks.whole(saved)
        if name == "int8":
            is_sound = saved.dtype == torch.int8 and ((saved >= -levels) & (saved <= levels)).all()
            wanted = f"int8 numbers from {-levels} to {levels}"
        else:
            is_sound = saved.is_floating_point() and (saved.float().isfinite() & (saved >= 0)).all()
            wanted = "floating-point numbers that are finite and not negative"
        if not is_sound:
            raise Error(f"{prefix + name!r} is damaged: it should hold {wanted}.")


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Puts the model in evaluation mode. Afterwards each module gets its own mode back."""
    modes = {module: module.training for module in model.modules()}
    try:
        model.eval()
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode


def format_of(quantizer: Quantizer, device: torch.device | None) -> Tensor:
    return torch.tensor([FORMAT_VERSION, SCHEMES.index(quantizer.scheme), quantizer.bits], device=device)


def read_version(state_dict: Mapping[str, Tensor], key: str, newest: int) -> Any:
    """The numbers that were saved under `key`, of which the first is the format's version."""
    if key not in state_dict:
        raise Error(f"The state_dict lacks {key!r}.")
    match numbers := ranks.whole(saved).tolist() if isinstance(saved := state_dict[key], Tensor) else None:
        case [int(version), *_] if version > newest:
            raise Error(f"{key!r} was saved in format {version}, by a newer Fuseline: upgrade to load it.")
    return numbers


def read_format(state_dict: Mapping[str, Tensor], key: str) -> tuple[str, int]:
    """The scheme and the number of bits that were saved under `key`."""
    match read_version(state_dict, key, FORMAT_VERSION):
        case [1, scheme, bits] if scheme in range(len(SCHEMES)) and bits in range(2, 9):
            return SCHEMES[int(scheme)], int(bits)
    raise Error(f"{key!r} is damaged: it should hold a version, a scheme and a number of bits.")


class FakeQuantize(Prepared):
    """Rounds any value as `prepare` rounds a layer's input. Gradients pass straight through.

    With `record_only` it returns the value unchanged, and only keeps its `scale`.
    `axis` is that of the channels, for "channel_wise_abs_max".
    """

    def __init__(
        self,
        scheme: str = MOVING_AVERAGE,
        bits: int = 8,
        *,
        moving_rate: float = 0.9,
        axis: int = 0,
        record_only: bool = False,
        across_ranks: bool = True,
    ) -> None:
        super().__init__()
        with_one_scale = (ABS_MAX, MOVING_AVERAGE)
        argument, allowed = ("record_only", with_one_scale) if record_only else ("scheme", SCHEMES)
        scheme, bits = checked_scheme(argument, scheme, allowed), checked_bits("bits", bits)
        quantizer = Quantizer("", scheme, bits, checked_rate(moving_rate), across_ranks, checked_axis(axis))
        self.quantizers, self.record_only = {"value": quantizer}, record_only
        if scheme in with_one_scale:
            self.add_scale(quantizer, torch.zeros((), dtype=torch.float32))

    def forward(self, x: Tensor) -> Tensor:
        if not self.record_only:
            return self.quantized("value", x)
        if self.training or self.is_calibrating:
            self.quantizers["value"].observe(self, x)
        return x
