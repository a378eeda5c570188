"""The steps of PyTorch's elementwise optimizers. One kernel serves any parameters and settings.

The formulas of SGD, Adam and AdamW are written by hand, as that takes the least Python in each step.
Those of the others come from `traced_steps.py`. Adafactor is not elementwise, and is a graph of its own.
The optimizer keeps its own state, in eager's form, so compiled and eager steps may alternate.
"""

import functools
import inspect
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from types import MethodType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._C._dynamo.guards import TensorGuards
from torch.nn.utils import clip_grad_norm_, clip_grad_value_, clip_grads_with_norm_, get_total_norm
from torch.optim import SGD, Adafactor, Adam, Optimizer

from fuseline.compiler import adafactor, pipeline, traced_steps
from fuseline.compiler.capture import frames
from fuseline.compiler.compiled_graph import CompiledGraph, after_fault
from fuseline.compiler.options import Options
from fuseline.compiler.torch_internals import spelled
from fuseline.compiler.traced_steps import Changes, Row
from fuseline.diagnostics.explain import compilations
from fuseline.diagnostics.explain.step_graphs import step_graph
from fuseline.diagnostics.report.records import Compilation
from fuseline.errors import Error
from fuseline.ir.scalar_ops import widened
from fuseline.lowering.graph import DEVICE_TYPES
from fuseline.lowering.optimizers import PIECE_LENGTHS, Update, adam, schedule_updates, sgd
from fuseline.plan.program import Fallback
from fuseline.runtime import host, launch
from fuseline.runtime.arena import ArenaPool

_DTYPES = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
_STATE = ("momentum_buffer", "exp_avg", "exp_avg_sq", "max_exp_avg_sq")  # of SGD and Adam
_TAKING_ITERABLES = (clip_grad_norm_, clip_grad_value_, clip_grads_with_norm_, get_total_norm)
_KNOWN = (SGD, Adam, Adafactor, *traced_steps.ELEMENTWISE)

# A scheduler replaces the optimizer's step by a closure, and marks that.
_SCHEDULERS_MARK = spelled("_wrapped_by_lr_sched", "optim/lr_scheduler.py")
_SCHEDULERS_OPTIMIZER = spelled("opt_ref", "optim/lr_scheduler.py", "{}()")

Group = dict[str, Any]


def optimizer_of(step: Any) -> Optimizer | None:
    """The optimizer that `step` belongs to, if it is the unchanged step of an optimizer that we know."""
    optimizer = getattr(step, "__self__", None)
    if optimizer is None and hasattr(step, _SCHEDULERS_MARK):
        cells = inspect.getclosurevars(step).nonlocals if inspect.isfunction(step) else {}
        optimizer = cells[_SCHEDULERS_OPTIMIZER]() if _SCHEDULERS_OPTIMIZER in cells else None
    innermost = inspect.unwrap(step, stop=_is_users_wrapper)
    is_known = any(isinstance(optimizer, cls) and innermost is inspect.unwrap(cls.step) for cls in _KNOWN)
    return optimizer if is_known else None


def _is_users_wrapper(function: Any) -> bool:
    """`functools.wraps` copies a function's module, but not the globals that its code runs in."""
    home = getattr(function, "__globals__", {}).get("__name__", "")
    return home.partition(".")[0] not in ("torch", "fuseline")


def is_compiled(step: Any) -> bool:
    return hasattr(step, "_fuseline_step") and optimizer_of(step) is not None


def compile_step(eager: Any, optimizer: Optimizer, options: Options) -> Callable[..., Any]:
    """Gives a bound method, which can replace the optimizer's own before or after a scheduler is made."""
    take_step: Callable[[Optimizer], None] = _Stepper(inspect.unwrap(eager), options).step
    if isinstance(optimizer, Adafactor):
        update = frames.compile_function(adafactor.update, replace(options, dynamic=False))
        take_step = functools.partial(adafactor.step, update)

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


def with_lists(function: Any, compiled: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo cannot enter a generator from outside. These functions make a list of theirs anyway."""
    if not any(function is known for known in _TAKING_ITERABLES):
        return compiled

    def listed(value: Any) -> Any:
        return list(value) if isinstance(value, Iterator) else value

    @functools.wraps(compiled)
    def call(*args: Any, **kwargs: Any) -> Any:
        return compiled(*map(listed, args), **{name: listed(value) for name, value in kwargs.items()})

    return call


class _Stepper:
    def __init__(self, eager: Callable[..., Any], options: Options) -> None:
        self.eager, self.options = eager, options
        self.graphs: dict[tuple[Update, ...], CompiledGraph] = {}
        self.pieces: dict[Update, tuple[list[int], list[Tensor]]] = {}  # with the sizes that they are for
        self.fitting: tuple[list[int], Any] | None = None  # how many tensors each parameter had, and guards

    def step(self, optimizer: Optimizer) -> None:
        if not isinstance(optimizer, SGD | Adam):
            traced_steps.add_missing_state(optimizer)
        if reason := next(self._obstacles(optimizer), None):
            return self._leave_to_pytorch(optimizer, reason)
        batches: dict[tuple[Any, ...], list[Row]] = defaultdict(list)
        written, changes = [], Changes()
        try:
            with torch.no_grad():
                for formula, (gradient, *tensors), numbers in self._rows(optimizer, changes):
                    written += tensors
                    parameter, *state = map(_local, tensors)
                    if parameter.numel():
                        row = [_laid_out_like(_local(gradient), parameter), parameter, *state]
                        kind = formula, len(row), len(numbers), parameter.dtype, parameter.device
                        batches[kind].append((formula, row, numbers))
        except NotImplementedError as error:
            return self._leave_to_pytorch(optimizer, str(error))
        if updates := {Update(*kind): rows for kind, rows in batches.items()}:
            if (graph := self._graph(tuple(updates))).fault:
                with torch.no_grad():
                    graph.run(optimizer)
                return
            graph.run(*(tensor for item in updates.items() for tensor in self._inputs(*item)))
            torch.autograd.graph.increment_version(written)
        for change in changes:
            change()

    def _leave_to_pytorch(self, optimizer: Optimizer, reason: str) -> None:
        fallback = Fallback(f"{type(optimizer).__name__}.step", reason)
        with torch.set_grad_enabled(optimizer.defaults["differentiable"]):
            CompiledGraph(lambda: self.eager, (fallback,), self.options.strict).run(optimizer)

    def _rows(self, optimizer: Optimizer, changes: Changes) -> Iterator[Row]:
        for group in optimizer.param_groups:
            if isinstance(optimizer, SGD):
                yield from _sgd_rows(optimizer, group, changes)
            elif isinstance(optimizer, Adam):
                yield from _adam_rows(optimizer, group, changes)
            else:
                yield from traced_steps.rows(self.eager, optimizer, group, changes)

    def _obstacles(self, optimizer: Optimizer) -> Iterator[str]:
        """Why PyTorch must take this step. The kernel trusts all that is checked here."""
        if any(getattr(optimizer, name, None) is not None for name in ("grad_scale", "found_inf")):
            yield "a gradient scaler hands its work to the optimizer"
        for group in optimizer.param_groups:
            yield from (f"it is {name}" for name in ("differentiable", "capturable") if group.get(name))
        operands = list(_operands(optimizer))
        counts, tensors = list(map(len, operands)), [tensor for row in operands for tensor in row]
        # In Python the checks take a fifth of the kernel's time, so Dynamo's guards repeat them.
        if not (self.fitting and self.fitting[0] == counts and self.fitting[1].check(*tensors)):
            yield from _misfits(operands)
            if all(_local(tensor) is tensor for tensor in tensors):
                guards = TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
                self.fitting = counts, guards
        filled = (row for row in operands if _local(row[0]).numel())
        addresses = [_local(tensor).data_ptr() for row in filled for tensor in (row[0], *row[2:])]
        if len({0, *addresses}) <= len(addresses):
            yield "parameters share memory, or have none"

    def _graph(self, updates: tuple[Update, ...]) -> CompiledGraph:
        if updates not in self.graphs:
            try:
                self.graphs[updates] = self._compile(updates)
            except Error:
                raise
            except Exception as fault:
                self.graphs[updates] = after_fault(self.eager, fault, self.options.strict)
        return self.graphs[updates]

    def _compile(self, updates: tuple[Update, ...]) -> CompiledGraph:
        schedule, arenas = schedule_updates(updates), ArenaPool()
        target = host.target(self.options.target, [update.device for update in updates])
        with compilations.recorded(Compilation("the optimizer's step"), "building and loading"):
            program = pipeline.to_program(schedule, target)
            return CompiledGraph.of(
                replace(program, step_graph=step_graph(schedule, None)),
                lambda program, around: launch.load(program, arenas, around=around),
                (),
                self.options.strict,
            )

    def _inputs(self, update: Update, rows: Sequence[Row]) -> list[Tensor]:
        counts = [tensors[0].numel() for _, tensors, _ in rows]
        if update not in self.pieces or self.pieces[update][0] != counts:
            self.pieces[update] = counts, [_table(pieces, torch.int64, update) for pieces in _pieces(counts)]
        tensors = [tensor for _, row, _ in rows for tensor in row]
        addresses = np.array([tensor.data_ptr() for tensor in tensors]).reshape(len(rows), -1)
        offsets = _table((addresses - addresses.min()) // update.dtype.itemsize, torch.int64, update)
        numbers = _table(np.array([settings for *_, settings in rows], float), widened(update.dtype), update)
        return [tensors[addresses.argmin()], offsets, numbers, *self.pieces[update][1]]


def _table(array: np.ndarray, dtype: torch.dtype, update: Update) -> Tensor:
    return torch.from_numpy(array).to(dtype).to(update.device, non_blocking=True)


def _pieces(counts: Sequence[int]) -> Iterator[np.ndarray]:
    """Cuts the parameters into pieces, longest first. Each length has a table of (parameter, offset)."""
    done = np.zeros(len(counts), np.int64)
    for length in PIECE_LENGTHS:
        fitting = (np.array(counts) - done) // length
        owners = np.repeat(np.arange(len(counts)), fitting)
        ranks = np.arange(len(owners)) - (fitting.cumsum() - fitting)[owners]
        yield np.stack([owners, done[owners] + ranks * length], axis=1)
        done += fitting * length


def _sgd_rows(optimizer: Any, group: Group, changes: Changes) -> Iterator[Row]:
    sign, momentum = -1 if group["maximize"] else 1, group["momentum"]
    shared = (sign, float(group["weight_decay"]), float(group["lr"]), momentum, 1 - group["dampening"])
    for parameter in (weight for weight in group["params"] if weight.grad is not None):
        tensors, is_first = [parameter.grad, parameter], False
        if momentum != 0:
            state = optimizer.state[parameter]
            is_first = state.get("momentum_buffer") is None
            tensors.append(torch.empty_like(parameter) if is_first else state["momentum_buffer"])
            if is_first:
                changes.append(functools.partial(state.update, momentum_buffer=tensors[-1]))
        yield sgd, tensors, (*shared, is_first, group["nesterov"])


def _adam_rows(optimizer: Any, group: Group, changes: Changes) -> Iterator[Row]:
    lists: list[list[Tensor]] = [[] for _ in range(6)]
    optimizer._init_group(group, *lists)
    parameters, gradients, means, squares, peaks, steps = lists
    if not parameters:
        return
    one = steps[0].new_ones(())  # a Python number would be made a tensor for each step
    changes.append(functools.partial(torch._foreach_add_, steps, one, alpha=1))
    rate, decay, beta1, beta2 = map(float, (group["lr"], group["weight_decay"], *group["betas"]))
    decays = (0, 1 - rate * decay) if group["decoupled_weight_decay"] else (decay, 1)
    shared = (-1 if group["maximize"] else 1, *decays, 1 - beta1, beta2, 1 - beta2)
    columns = (gradients, parameters, means, squares, *([peaks] if peaks else []))
    for step, *tensors in zip((torch.stack(steps) + 1).tolist(), *columns, strict=True):
        yield adam, tensors, (*shared, (1 - beta2**step) ** -0.5, group["eps"], rate / (1 - beta1**step))


def _operands(optimizer: Optimizer) -> Iterator[list[Tensor]]:
    """Each parameter that has a gradient, that gradient, and its state so far."""
    is_traced = not isinstance(optimizer, SGD | Adam)
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if (gradient := parameter.grad) is not None:
                state = optimizer.state.get(parameter, {})
                tensors = traced_steps.elements_of(state).values() if is_traced else map(state.get, _STATE)
                yield [parameter, gradient, *[tensor for tensor in tensors if tensor is not None]]


def _misfits(operands: Iterable[list[Tensor]]) -> Iterator[str]:
    """What is wrong with the tensors' kinds and layouts."""
    for tensors in operands:
        if len({getattr(tensor, "placements", None) for tensor in tensors}) > 1:
            yield "a parameter is sharded otherwise than its gradient"
        parameter, _, *state = tensors = list(map(_local, tensors))
        if not all(map(_is_plain, tensors)):
            yield "only plain strided tensors of real numbers are supported"
        if len({(tensor.dtype, tensor.device, tensor.shape) for tensor in tensors}) > 1:
            yield "a parameter differs from its gradient or its state in type, device or shape"
        if not (_is_dense(parameter) and all(_has_layout(tensor, parameter) for tensor in state)):
            yield "a parameter has gaps, or is laid out otherwise than its state"


def _local(tensor: Tensor) -> Tensor:
    """This process's part of a DTensor."""
    return getattr(tensor, "_local_tensor", tensor)


def _is_plain(tensor: Tensor) -> bool:
    return (
        type(tensor) in (Tensor, torch.nn.Parameter)
        and tensor.layout == torch.strided
        and tensor.dtype in _DTYPES
        and tensor.device.type in DEVICE_TYPES
        and not (tensor.is_neg() or tensor.is_nested or tensor._is_zerotensor())
    )


def _is_dense(tensor: Tensor) -> bool:
    return tensor.is_contiguous() or _has_layout(torch.empty_like(tensor, device="meta"), tensor)


def _has_layout(tensor: Tensor, model: Tensor) -> bool:
    ours, theirs = tensor.stride(), model.stride()
    return ours == theirs or all(
        a == b for extent, a, b in zip(model.shape, ours, theirs, strict=True) if extent > 1
    )


def _laid_out_like(tensor: Tensor, model: Tensor) -> Tensor:
    return tensor if _has_layout(tensor, model) else torch.empty_like(model).copy_(tensor)
