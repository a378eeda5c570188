"""Finds the formula and the numbers of an elementwise optimizer by running its own step on one stand-in.

The stand-in has no elements, and notes each op. Whatever the step computes in Python, such as a bias
correction, reaches those ops as numbers. So the formula depends on neither shapes nor settings.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, optim

from fuseline.compiler.optimizers.batches import SCALAR_STATE, Batch, Changes, Group, elements_of, members_of
from fuseline.lowering.optimizers import TRACED_OPS, Operand, TracedFormula

ELEMENTWISE = (
    *(optim.Adadelta, optim.Adagrad, optim.Adamax, optim.ASGD),
    *(optim.NAdam, optim.RAdam, optim.RMSprop, optim.Rprop),
)


def batches(step: Callable[..., Any], optimizer: Any, group: Group, changes: Changes) -> Iterator[Batch]:
    """The step runs once for all parameters of the group that have the same scalar state."""
    alike = defaultdict(list)
    for gradient, parameter, state in members_of(optimizer, group):
        scalars = [state[name].item() for name in SCALAR_STATE if name in state]
        alike[parameter.dtype, *state, *scalars].append((gradient, parameter, state))
    for members in alike.values():
        trace, after = _trace(step, optimizer, group, *members[0][1:])
        for name in (name for name in SCALAR_STATE if name in after):
            scalars = [state[name] for *_, state in members]
            changes.append(functools.partial(torch._foreach_copy_, scalars, [after[name]] * len(scalars)))
        names = list(elements_of(after))
        rows = [
            (gradient, parameter, *(state[name] for name in names)) for gradient, parameter, state in members
        ]
        yield Batch(trace.formula(type(optimizer).__name__.lower()), trace.numbers, rows)


def _trace(
    step: Callable[..., Any], optimizer: Any, group: Mapping[str, Any], real: Tensor, state: Mapping[str, Any]
) -> tuple["_Trace", dict[str, Any]]:
    trace = _Trace()
    gradient, parameter = trace.element(real.dtype), trace.element(real.dtype)
    parameter.grad = gradient
    own: dict[str, Any] = {name: trace.element(real.dtype) for name in elements_of(state)}
    own |= {name: state[name].clone() for name in SCALAR_STATE if name in state}
    twin = object.__new__(type(optimizer))
    settings = {**group, "params": [parameter], "foreach": False, "fused": False}
    vars(twin).update(vars(optimizer), state={parameter: own}, param_groups=[settings])
    step(twin)
    return trace, own


class _Trace:
    def __init__(self) -> None:
        self.elements: list[_StandIn] = []
        self.ops: list[tuple[str, tuple[Operand, ...]]] = []
        self.numbers: list[float] = []

    def element(self, dtype: torch.dtype) -> "_StandIn":
        self.elements.append(_StandIn(self, ("element", len(self.elements)), dtype))
        return self.elements[-1]

    def formula(self, name: str) -> TracedFormula:
        return TracedFormula(name, tuple(self.ops), tuple(element.value for element in self.elements[1:]))

    def note(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> "_StandIn":
        name = op.overloadpacket.__name__
        if name.rstrip("_") not in TRACED_OPS:
            raise NotImplementedError(f"its step calls {op}")
        names, defaults = _parameters(op)
        given = defaults | dict(zip(names, args, strict=False)) | dict(kwargs)
        written = given.pop("out", args[0] if name.endswith("_") else None)
        operands = (self._operand(given[key]) for key in names if key in given and key not in _IGNORED)
        self.ops.append((name.rstrip("_"), tuple(operands)))
        if written is None:
            written = _StandIn(self, None, torch.bool if name in ("eq", "gt", "lt") else args[0].dtype)
        written.value = ("op", len(self.ops) - 1)
        return written

    def _operand(self, value: Any) -> Operand:
        if isinstance(value, list):  # the indices of `x[mask] = number`
            (value,) = value
        if isinstance(value, _StandIn):
            return value.value
        self.numbers.append(float(value))
        return "number", len(self.numbers) - 1


_IGNORED = ("memory_format", "non_blocking", "accumulate")


@functools.cache
def _parameters(op: Any) -> tuple[list[str], dict[str, Any]]:
    arguments = op._schema.arguments
    defaults = {
        argument.name: argument.default_value for argument in arguments if argument.has_default_value()
    }
    return [argument.name for argument in arguments], defaults


class _StandIn(Tensor):
    record: _Trace
    value: Operand

    @staticmethod
    def __new__(cls: Any, trace: _Trace, value: Any, dtype: torch.dtype) -> Any:
        stand_in: Any = Tensor._make_wrapper_subclass(cls, (2,), dtype=dtype, device=torch.device("cpu"))
        stand_in.record, stand_in.value = trace, value
        return stand_in

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return args[0].record.note(op, args, kwargs or {})
