"""PyTorch's three catalogues of tests, in one form."""

import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any
from unittest.mock import patch

import torch
from torch.utils._pytree import tree_map_only

# Importing the catalogues would forbid setting torch.backends' flags for the rest of the process.
with patch.object(torch.backends, "disable_global_flags"):
    from torch.testing._internal import common_methods_invocations, common_modules, common_nn
    from torch.testing._internal.common_utils import noncontiguous_like, set_default_dtype

DTYPES = ("float32", "float64", "bfloat16", "float16", "int64", "uint8", "bool")

# It seeds the generator inside a random op's call, where no compiler can capture that. `judge` seeds outside.
common_methods_invocations.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)


@dataclass(frozen=True)
class Sample:
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)
    has_gradients: bool = True
    differentiated: Callable[[Any], Any] = lambda results: results  # the part that has a defined gradient


@dataclass(frozen=True)
class Case:
    catalogue: str
    name: str
    variant: str  # a dtype, or a module's mode
    generate: Callable[[], list[Callable[[], Sample]]]
    fixed_layout: bool = False  # the op reads memory by its own strides

    def __str__(self) -> str:
        return f"{self.catalogue}/{self.name}/{self.variant}"

    def samples(self, seed: int) -> list[Callable[[], Sample]]:
        """Each sample in both layouts, shuffled, so that any first few are a fair choice and alternate."""
        torch.manual_seed(seed)
        random.seed(seed)
        chance, made = random.Random(f"{self}/{seed}"), self.generate()
        chance.shuffle(made)
        if self.fixed_layout:
            return made
        pairs = [(make, partial(_with_gaps, make)) for make in made]
        first = chance.randrange(2)
        return [pair[(first + lap + at) % 2] for lap in (0, 1) for at, pair in enumerate(pairs)]


@cache
def cases() -> list[Case]:
    return [*_nn_cases(), *_module_cases(), *_op_cases()]


def _with_gaps(make: Callable[[], Sample]) -> Sample:
    def spaced(x: torch.Tensor) -> torch.Tensor:
        return noncontiguous_like(x) if x.layout == torch.strided else x

    sample = make()
    args, kwargs = tree_map_only(torch.Tensor, spaced, (sample.args, sample.kwargs))
    return replace(sample, args=args, kwargs=kwargs)


def _nn_cases() -> Iterator[Case]:
    seen: list[str] = []
    for test in (*common_nn.module_tests, *common_nn.get_new_module_tests(), *common_nn.criterion_tests):
        name = test.get("fullname") or "_".join(filter(None, (test["module_name"], test.get("desc"))))
        seen.append(name)
        dtype = test.get("default_dtype") or torch.float32
        name += f"_{seen.count(name)}" * (seen.count(name) > 1)
        make = partial(_nn_sample, test, dtype)
        yield Case("common_nn", name, str(dtype).removeprefix("torch."), lambda make=make: [make])


def _nn_sample(test: dict[str, Any], dtype: torch.dtype) -> Sample:
    is_criterion = "target_fn" in test or "target_size" in test
    constructor = test.get("constructor") or getattr(torch.nn, test["module_name"])
    kind = common_nn.CriterionTest if is_criterion else common_nn.NewModuleTest
    built = kind(**{**test, "constructor": constructor})
    with set_default_dtype(dtype):
        module, given = constructor(*built.constructor_args), built._get_input()
        args = given if isinstance(given, tuple) else (given,)
        return Sample(module, (*args, built._get_target(), *built.extra_args) if is_criterion else args)


def _module_cases() -> Iterator[Case]:
    for info in common_modules.module_db:
        for mode in ("train", "eval"):
            yield Case("module_db", info.name, mode, partial(_module_samples, info, mode == "train"))


def _module_samples(info: Any, training: bool) -> list[Callable[[], Sample]]:
    # Where the mode changes nothing, evaluation tries the graph without gradients instead.
    has_gradients = training or info.train_and_eval_differ

    def make(given: Any) -> Sample:
        module = info.module_cls(*given.constructor_input.args, **given.constructor_input.kwargs)
        call = given.forward_input
        return Sample(module.float().train(training), call.args, call.kwargs, has_gradients)

    inputs = info.module_inputs_func(
        info, device="cpu", dtype=torch.float32, requires_grad=has_gradients, training=training
    )
    return [partial(make, sample) for sample in inputs if sample.forward_input is not None]


def _op_cases() -> Iterator[Case]:
    for name in DTYPES:
        for info in common_methods_invocations.op_db:
            if (dtype := getattr(torch, name)) in info.supported_dtypes("cpu"):
                generate = partial(_op_samples, info, dtype)
                yield Case("op_db", info.full_name, name, generate, "as_strided" in info.name)


def _op_samples(info: Any, dtype: torch.dtype) -> list[Callable[[], Sample]]:
    has_gradients = info.supports_autograd and dtype in info.supported_backward_dtypes("cpu")
    has_gradients &= dtype.is_floating_point
    op = info.get_op()

    def call(*args: Any, **kwargs: Any) -> Any:
        return op(*args, **kwargs)

    return [
        partial(
            Sample,
            call,
            (sample.input, *sample.args),
            sample.kwargs,
            has_gradients,
            sample.output_process_fn_grad,
        )
        for sample in info.sample_inputs_func(info, "cpu", dtype, has_gradients)
    ]
