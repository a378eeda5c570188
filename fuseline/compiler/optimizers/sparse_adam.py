"""SparseAdam's step. PyTorch sorts each gradient and adds up its repeats, and a graph updates those rows."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._dynamo import maybe_mark_dynamic


@torch.no_grad()
def step(compiled_update: Callable[..., None], optimizer: Any) -> None:
    """All that a schedule or the step count changes reaches the graph in one tensor."""
    for group in optimizer.param_groups:
        parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
        if not all(parameter.grad.is_sparse for parameter in parameters):
            raise RuntimeError("SparseAdam takes only sparse gradients. Use Adam for the dense ones.")
        rate, beta1, beta2 = map(float, (group["lr"], *group["betas"]))
        for parameter in parameters:
            if not (state := optimizer.state[parameter]):
                state.update(
                    step=0, exp_avg=torch.zeros_like(parameter), exp_avg_sq=torch.zeros_like(parameter)
                )
            count, gradient = state["step"] + 1, parameter.grad.coalesce()
            if gradient._values().numel():
                size = rate * (1 - beta2**count) ** 0.5 / (1 - beta1**count)
                numbers = (-1 if group["maximize"] else 1, 1 - beta1, 1 - beta2, group["eps"], size)
                wide = torch.promote_types(parameter.dtype, torch.float32)
                tensors = parameter.detach(), state["exp_avg"], state["exp_avg_sq"]
                table = torch.tensor(numbers, dtype=wide).to(parameter.device)
                indices, values = gradient._indices().detach(), gradient._values().detach()
                maybe_mark_dynamic(indices, 1)
                maybe_mark_dynamic(values, 0)
                compiled_update(*tensors, indices, values, table)
            state["step"] = count


def update(
    parameter: Tensor, means: Tensor, squares: Tensor, indices: Tensor, gradient: Tensor, numbers: Tensor
) -> None:
    direction, mean_share, square_share, eps, size = numbers
    places, slope = indices.unbind(), gradient.to(numbers.dtype) * direction
    mean = means[places] + (slope - means[places]) * mean_share
    square = squares[places] + (slope * slope - squares[places]) * square_share
    moved = parameter[places] - size * (mean / (square.sqrt() + eps))
    for tensor, rows in ((parameter, moved), (means, mean), (squares, square)):
        tensor[places] = rows.to(tensor.dtype)
