"""The step of an elementwise optimizer. One kernel serves any parameters and settings.

The formulas of SGD, Adam and AdamW are written by hand, as that takes the least Python in each step.
Those of the others come from `traced.py`. After a kernel has passed over all parameters the interpreter's
memory has left the caches, so a step does as little as it can for each parameter.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Adam, Optimizer

from fuseline.compiler import pipeline
from fuseline.compiler.compiled_graph import CompiledGraph, after_fault
from fuseline.compiler.optimizers import traced
from fuseline.compiler.optimizers.batches import Batch, Changes, Group, members_of
from fuseline.compiler.optimizers.tables import Tables
from fuseline.compiler.options import Options
from fuseline.diagnostics.explain import compilations
from fuseline.diagnostics.explain.step_graphs import step_graph
from fuseline.diagnostics.report.records import Compilation
from fuseline.errors import Error
from fuseline.lowering.optimizers import Update, adam, schedule_updates, sgd
from fuseline.plan.program import Fallback
from fuseline.runtime import host, launch
from fuseline.runtime.arena import ArenaPool


class Stepper:
    def __init__(self, eager: Callable[..., Any], options: Options) -> None:
        self.eager, self.options, self.tables = eager, options, Tables()
        self.graphs: dict[tuple[Update, ...], CompiledGraph] = {}

    def step(self, optimizer: Optimizer) -> None:
        changes = Changes()
        try:
            _check_settings(optimizer)
            with torch.no_grad():
                batches = list(self._batches(optimizer, changes))
                inputs = self.tables.inputs(batches)
        except NotImplementedError as error:
            return self._leave_to_pytorch(optimizer, str(error))
        if inputs.of_kernels:
            if (graph := self._graph(tuple(inputs.of_kernels))).fault:
                with torch.no_grad():
                    graph.run(optimizer)
                return
            graph.run(*(tensor for tensors in inputs.of_kernels.values() for tensor in tensors))
            torch.autograd.graph.increment_version(
                [tensor for batch in batches for row in batch.rows for tensor in row[1:]]
            )
        for change in changes:
            change()

    def _leave_to_pytorch(self, optimizer: Optimizer, reason: str) -> None:
        fallback = Fallback(f"{type(optimizer).__name__}.step", reason)
        with torch.set_grad_enabled(optimizer.defaults["differentiable"]):
            CompiledGraph(lambda: self.eager, (fallback,), self.options.strict).run(optimizer)

    def _batches(self, optimizer: Optimizer, changes: Changes) -> Iterator[Batch]:
        for group in optimizer.param_groups:
            if isinstance(optimizer, SGD):
                yield from _sgd_batches(optimizer, group, changes)
            elif isinstance(optimizer, Adam):
                yield from _adam_batches(optimizer, group, changes)
            else:
                yield from traced.batches(self.eager, optimizer, group, changes)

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


def _check_settings(optimizer: Optimizer) -> None:
    if any(getattr(optimizer, name, None) is not None for name in ("grad_scale", "found_inf")):
        raise NotImplementedError("a gradient scaler hands its work to the optimizer")
    for name in ("differentiable", "capturable"):
        if any(group.get(name) for group in optimizer.param_groups):
            raise NotImplementedError(f"it is {name}")


def _sgd_batches(optimizer: Any, group: Group, changes: Changes) -> Iterator[Batch]:
    sign, momentum = -1 if group["maximize"] else 1, group["momentum"]
    shared = (sign, float(group["weight_decay"]), float(group["lr"]), momentum, 1 - group["dampening"])
    alike = defaultdict[bool, list[Any]](list)
    for parameter in group["params"]:
        if (gradient := parameter.grad) is None:
            continue
        if momentum == 0:
            alike[False].append((gradient, parameter))
        elif (buffer := (state := optimizer.state[parameter]).get("momentum_buffer")) is not None:
            alike[False].append((gradient, parameter, buffer))
        else:
            alike[True].append((gradient, parameter, buffer := torch.empty_like(parameter)))
            changes.append(functools.partial(state.update, momentum_buffer=buffer))
    for is_first, rows in alike.items():
        yield Batch(sgd, (*shared, is_first, group["nesterov"]), rows)


def _adam_batches(optimizer: Any, group: Group, changes: Changes) -> Iterator[Batch]:
    if not (members := members_of(optimizer, group)):
        return
    counters = [state["step"] for _, _, state in members]
    one = counters[0].new_ones(())  # a Python number would be made a tensor for each counter
    changes.append(functools.partial(torch._foreach_add_, counters, one, alpha=1))
    rate, decay, beta1, beta2 = map(float, (group["lr"], group["weight_decay"], *group["betas"]))
    decays = (0, 1 - rate * decay) if group["decoupled_weight_decay"] else (decay, 1)
    shared = (-1 if group["maximize"] else 1, *decays, 1 - beta1, beta2, 1 - beta2)
    moments = itemgetter("exp_avg", "exp_avg_sq", *(["max_exp_avg_sq"] if group["amsgrad"] else []))
    counts = map(Tensor.item, counters) if one.is_cpu else torch.stack(counters).tolist()  # a GPU waits once
    alike = defaultdict(list)
    for count, (gradient, parameter, state) in zip(counts, members, strict=True):
        alike[count + 1].append((gradient, parameter, *moments(state)))
    for step, rows in alike.items():
        yield Batch(adam, (*shared, (1 - beta2**step) ** -0.5, group["eps"], rate / (1 - beta1**step)), rows)
