"""Where NumPy makes floats of integers they are float64, but Dynamo's stand-in leaves them to PyTorch.

It also gives 0 as the sign of NaN. With these corrections, such calls can stay in the graph.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch._dynamo import utils
from torch.overrides import TorchFunctionMode

from fuseline.compiler.patches.replacing import replaced

_CALLS = (utils.numpy_to_tensor_wrapper, utils.numpy_method_wrapper, utils.numpy_operator_wrapper)
_DIVISIONS = (torch.true_divide, torch.divide, torch.div, torch.Tensor.div, torch.Tensor.__truediv__)


class _InFloat64(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, pair = kwargs or {}, args[-2:]
        if function is torch.sign and args[0].is_floating_point():
            return torch.where(args[0].isnan(), args[0], function(*args, **kwargs))
        is_division = function in _DIVISIONS and not kwargs.get("rounding_mode")
        is_choice = function is torch.where and any(isinstance(operand, float) for operand in pair)
        if (is_division or is_choice) and not any(map(_has_fractions, pair)):
            args = (*args[:-2], *map(_in_float64, pair))
        return function(*args, **kwargs)


def _has_fractions(operand: Any) -> bool:
    return isinstance(operand, torch.Tensor) and (operand.is_floating_point() or operand.is_complex())


def _in_float64(operand: Any) -> torch.Tensor:
    is_tensor = isinstance(operand, torch.Tensor)
    return operand.double() if is_tensor else torch.scalar_tensor(operand, dtype=torch.float64)


@contextmanager
def corrected() -> Iterator[None]:
    with ExitStack() as stack:
        for wrapper in _CALLS:
            stack.enter_context(replaced(wrapper, "__call__", _correcting(wrapper.__call__)))
        yield


def _correcting(call: Callable[..., Any]) -> Callable[..., Any]:
    def corrected_call(*args: Any, **kwargs: Any) -> Any:
        with _InFloat64():
            return call(*args, **kwargs)

    return corrected_call
