"""Recognizes the step of one of PyTorch's optimizers, and gives a compiled step in its place.

The optimizer keeps its own state, in eager's form, so compiled and eager steps may alternate.
"""

import functools
import inspect
from collections.abc import Callable, Iterator
from dataclasses import replace
from types import MethodType
from typing import Any

import torch
from torch.nn.utils import clip_grad_norm_, clip_grad_value_, clip_grads_with_norm_, get_total_norm
from torch.optim import SGD, Adafactor, Adam, Optimizer, SparseAdam

from fuseline.compiler.capture import frames
from fuseline.compiler.optimizers import adafactor, sparse_adam, traced
from fuseline.compiler.optimizers.elementwise import Stepper
from fuseline.compiler.options import Options
from fuseline.compiler.torch_internals import spelled

_TAKING_ITERABLES = (clip_grad_norm_, clip_grad_value_, clip_grads_with_norm_, get_total_norm)
_KNOWN = (SGD, Adam, Adafactor, SparseAdam, *traced.ELEMENTWISE)

# A scheduler replaces the optimizer's step by a closure, and marks that.
_SCHEDULERS_MARK = spelled("_wrapped_by_lr_sched", "optim/lr_scheduler.py")
_SCHEDULERS_OPTIMIZER = spelled("opt_ref", "optim/lr_scheduler.py", "{}()")


def optimizer_of(step: Any) -> Optimizer | None:
    """The optimizer that `step` belongs to, if it is the unchanged step of an optimizer that we know."""
    optimizer = step.__self__ if hasattr(step, "__self__") else _scheduled_optimizer(step)
    innermost = inspect.unwrap(step, stop=_is_users_wrapper)
    is_known = any(isinstance(optimizer, cls) and innermost is inspect.unwrap(cls.step) for cls in _KNOWN)
    return optimizer if is_known else None


def _scheduled_optimizer(step: Any) -> Any:
    """The optimizer, if `step` is the closure that a scheduler has put in place of its method."""
    if not (inspect.isfunction(step) and hasattr(step, _SCHEDULERS_MARK)):
        return None
    cells = inspect.getclosurevars(step).nonlocals
    return cells[_SCHEDULERS_OPTIMIZER]() if _SCHEDULERS_OPTIMIZER in cells else None


def _is_users_wrapper(function: Any) -> bool:
    """`functools.wraps` copies a function's module, but not the globals that its code runs in."""
    home = getattr(function, "__globals__", {}).get("__name__", "")
    return home.partition(".")[0] not in ("torch", "fuseline")


def is_compiled(step: Any) -> bool:
    return hasattr(step, "_fuseline_step") and optimizer_of(step) is not None


def compile_step(eager: Any, optimizer: Optimizer, options: Options) -> Callable[..., Any]:
    """Gives a bound method, which can replace the optimizer's own before or after a scheduler is made."""
    take_step: Callable[[Optimizer], None] = Stepper(inspect.unwrap(eager), options).step
    if isinstance(optimizer, Adafactor):
        update = frames.compile_function(adafactor.update, replace(options, dynamic=False))
        take_step = functools.partial(adafactor.step, update)
    elif isinstance(optimizer, SparseAdam):
        update = frames.compile_function(sparse_adam.update, replace(options, dynamic=None))
        take_step = functools.partial(sparse_adam.step, update)

    @functools.wraps(inspect.unwrap(eager))
    def step(optimizer: Any, closure: Callable[[], Any] | None = None) -> Any:
        optimizer._opt_called = True  # or a scheduler warns that it was stepped first
        with torch.enable_grad():
            loss = None if closure is None else closure()
        take_step(optimizer)
        return loss

    function: Any = torch.compiler.disable(Optimizer.profile_hook_step(step))
    function._fuseline_step = True
    if hasattr(eager, _SCHEDULERS_MARK):
        setattr(function, _SCHEDULERS_MARK, True)
    return MethodType(function, optimizer)


def compile_function(function: Any, options: Options) -> Callable[..., Any]:
    """Compiles any function, also those of a training step that Dynamo cannot enter from outside."""
    if (optimizer := _scheduled_optimizer(function)) is not None:
        # The closure only notes the call, or the scheduler warns that it was stepped first.
        optimizer._opt_called = True
        compiled = frames.compile_function(MethodType(function.__wrapped__, optimizer), options)
        setattr(compiled, _SCHEDULERS_MARK, True)
        return compiled
    compiled = frames.compile_function(function, options)
    return _with_lists(compiled) if any(function is known for known in _TAKING_ITERABLES) else compiled


def _with_lists(compiled: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo cannot enter a generator from outside. These functions make a list of theirs anyway."""

    def listed(value: Any) -> Any:
        return list(value) if isinstance(value, Iterator) else value

    @functools.wraps(compiled)
    def call(*args: Any, **kwargs: Any) -> Any:
        return compiled(*map(listed, args), **{name: listed(value) for name, value in kwargs.items()})

    return call
