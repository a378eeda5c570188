"""Runs one sample in eager and compiled, and compares all that it returns, changes and differentiates."""

import copy
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import fuseline
from conformance import exclusions
from conformance.catalogues import Case, Sample
from fuseline.diagnostics.explain.recorder import Recorder, recording

# Each tolerance is both relative and absolute.
TOLERANCES = {torch.float64: 1e-7, torch.float32: 5e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}
ERROR_RATIO = 2  # how many times as far from the float64 answer as eager a result may also be


@dataclass(frozen=True)
class Verdict:
    outcome: str  # "agrees", "excluded", "wrong", "crashed", or "invalid" if eager itself raises
    detail: str = ""
    fallbacks: tuple[tuple[str, str], ...] = ()

    @property
    def is_failure(self) -> bool:
        return self.outcome in ("wrong", "crashed")


def judge(case: Case, make: Callable[[], Sample], **options: Any) -> Verdict:
    with warnings.catch_warnings(action="ignore"):
        warnings.filterwarnings("error", "Fuseline failed")
        torch.manual_seed(0)
        sample = make()
        try:
            expected, is_random = _observed(sample, lambda function: function)
        except Exception as error:
            return Verdict("invalid", _summary(error))
        try:
            with recording() as report, patch.object(Recorder, "run", _run_plainly):
                actual, _ = _observed(sample, fuseline.compile(**options))
        except Exception as error:
            return Verdict("wrong", _summary(error))
        reason = exclusions.reason_for(case.name)
        is_excluded = reason is not None and (is_random or reason != exclusions.RANDOM)
        difference = _difference(sample, actual, expected, is_excluded)
    fallbacks = tuple(dict.fromkeys((fallback.op, fallback.reason) for fallback in report.fallbacks))
    return Verdict("wrong" if difference else "excluded" if is_excluded else "agrees", difference, fallbacks)


def _run_plainly(recorder: Recorder, source: Any, inputs: Any) -> Any:
    """Runs the graph as an ordinary call does. `explain` would run it twice, and time each kernel."""
    return source.load(source.program, None)(*inputs)


def _observed(
    sample: Sample, prepare: Callable[[Any], Any], in_float64: bool = False
) -> tuple[dict[str, Any], bool]:
    """What a call on a copy of the sample gives, by name, and whether it drew random numbers."""

    def leaf(x: torch.Tensor) -> torch.Tensor:
        plain = x.detach().double() if in_float64 and x.is_floating_point() else x.detach()
        return plain.requires_grad_(x.requires_grad)

    given = tree_map_only(torch.Tensor, leaf, (sample.args, sample.kwargs))
    sparse = {
        id(tensor): leaf(tensor.clone()) for tensor in _tensors(given) if tensor.layout != torch.strided
    }
    function, (args, kwargs) = copy.deepcopy((sample.function, given), sparse)
    module = function if isinstance(function, torch.nn.Module) else torch.nn.Module()
    module.double() if in_float64 else None
    state = torch.manual_seed(0).get_state()
    with torch.set_grad_enabled(sample.has_gradients):
        results = prepare(function)(*args, **kwargs)
    is_random = not torch.equal(state, torch.get_rng_state())
    inputs = _tensors((args, kwargs, list(module.parameters()), list(module.buffers())))
    gradients = _gradients(sample.differentiated(results), inputs) if sample.has_gradients else ()
    groups = {"output": tree_leaves(results), "input": inputs, "gradient": gradients}
    return {
        f"{kind} {at}": value for kind, group in groups.items() for at, value in enumerate(group)
    }, is_random


def _gradients(results: Any, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
    outputs = [_dense(tensor) for tensor in _tensors(results) if tensor.requires_grad]
    inputs = [tensor for tensor in inputs if tensor.requires_grad]
    if not outputs or not inputs:
        return []
    generator = torch.Generator().manual_seed(0)
    # The gradients are multiples of 1/8, which every type holds exactly.
    slopes = [
        (torch.randint(-12, 13, output.shape, generator=generator) / 8).to(output.dtype) for output in outputs
    ]
    found = torch.autograd.grad(outputs, inputs, slopes, allow_unused=True)
    return [
        torch.zeros_like(x) if gradient is None else gradient
        for x, gradient in zip(inputs, found, strict=True)
    ]


def _difference(sample: Sample, actual: dict[str, Any], expected: dict[str, Any], is_excluded: bool) -> str:
    if actual.keys() != expected.keys():
        return f"it gives {list(actual)}, and eager {list(expected)}"
    for name, wanted in expected.items():
        got = actual[name]
        if _form(got) != _form(wanted):
            return f"{name} is {_form(got)}, and in eager {_form(wanted)}"
        if is_excluded or not isinstance(wanted, torch.Tensor | int | float | complex):
            continue
        got, wanted = (_dense(torch.as_tensor(value)).detach() for value in (got, wanted))
        tolerance = TOLERANCES.get(wanted.dtype.to_real(), 0)
        try:
            torch.testing.assert_close(got, wanted, rtol=tolerance, atol=tolerance, equal_nan=True)
        except AssertionError as error:
            if not (wanted.is_floating_point() and _is_as_accurate(sample, name, got, wanted)):
                return f"{name}: {_summary(error)}"
    for name, wanted in expected.items():
        if name.startswith("output") and _steps(actual[name]) != _steps(wanted):
            return f"{name} has strides {actual[name].stride()}, and in eager {wanted.stride()}"
    return ""


def _steps(value: Any) -> list[int]:
    """The strides that say where an element is."""
    if not isinstance(value, torch.Tensor) or value.layout != torch.strided or not value.numel():
        return []
    return [stride for stride, extent in zip(value.stride(), value.shape, strict=True) if extent > 1]


def _is_as_accurate(sample: Sample, name: str, got: torch.Tensor, wanted: torch.Tensor) -> bool:
    """Where eager's own rounding exceeds the tolerance, the answer in float64 decides."""
    try:
        exact = _dense(_observed(sample, lambda function: function, in_float64=True)[0][name]).detach()
    except RuntimeError:  # the sample names its type
        return False
    worst = (wanted - exact).abs().nan_to_num(0, 0).max().item()
    tolerance = TOLERANCES[wanted.dtype]
    is_near = torch.isclose(got.double(), exact.double(), tolerance, tolerance + ERROR_RATIO * worst)
    return bool((is_near | torch.isclose(got, wanted, tolerance, tolerance, equal_nan=True)).all())


def _form(value: Any) -> Any:
    return (value.dtype, tuple(value.shape), value.layout) if isinstance(value, torch.Tensor) else type(value)


def _tensors(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _dense(x: torch.Tensor) -> torch.Tensor:
    return x if x.layout == torch.strided else x.to_dense()


def _summary(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
