"""Eager against the IR's interpreter and both back ends. For a long campaign: make fuzz."""

import os
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st
from random_programs import programs, run

import fuseline
from fuseline.compiler import graph_cache, pipeline
from fuseline.compiler.options import FUSIONS
from fuseline.ir.interpreter import interpret
from fuseline.runtime import launch, native

SCALE, SEED = int(os.environ.get("FUZZ_SCALE", 1)), int(os.environ.get("FUZZ_SEED", 0))

options = st.fixed_dictionaries(
    {},
    optional={
        "disable_fusions": st.sampled_from(FUSIONS),
        "deny_ops": st.sampled_from(["add", "sum", "flip", "transpose"]),
    },
)


def examples(count, salt):
    chosen = settings(
        max_examples=count * SCALE, deadline=None, database=None, suppress_health_check=HealthCheck
    )
    return lambda test: seed(3 * SEED + salt)(chosen(test))


def assert_compiles(program, **options):
    fast = fuseline.compile(program.function(), dynamic=len(program.calls) > 1, fullgraph=True, **options)
    for inputs in program.calls:
        actual, expected = (run(each, inputs, program.has_gradients) for each in (fast, program.function()))
        for kind, ours, theirs in zip(("result", "input", "gradient"), actual, expected, strict=True):
            for at, (got, wanted) in enumerate(zip(ours, theirs, strict=True)):
                assert_near(got, wanted, f"{kind} {at}: {{}}".format)
        assert sharing(*actual[:2]) == sharing(*expected[:2])


def assert_near(got, wanted, describe):
    size = wanted.double().nan_to_num(0, 0, 0).abs().max().item() if wanted.numel() else 0
    tolerance = 2e-4 * (1 + size) if wanted.dtype in (torch.float32, torch.float64) else 0
    torch.testing.assert_close(got, wanted, rtol=0, atol=tolerance, equal_nan=True, msg=describe)


def sharing(results, inputs):
    tensors = [each for each in (*inputs, *results) if each.numel()]
    return [[torch._C._is_alias_of(a, b) for b in tensors] for a in tensors]


@contextmanager
def interpreted(is_fused):
    """Graphs run in the IR's interpreter, as stages or as kernels, and nothing is built."""
    to_kernels, forms = pipeline.to_kernels, []

    def recording(stages, *args):
        kernels = to_kernels(stages, *args)
        forms.append(kernels if is_fused else stages)
        return kernels

    def load(*_, **__):
        form = forms[-1]
        return lambda *inputs: interpret(form, *(inputs[0] if form.signature.takes_over else inputs))

    with (
        mock.patch.object(pipeline, "to_kernels", recording),
        mock.patch.object(launch, "load", load),
        mock.patch.object(native, "library", lambda *_: None),
        mock.patch.object(graph_cache, "key_of", lambda *_: None),
    ):
        yield


@examples(12, salt=0)
@given(programs(), st.booleans())
def test_interpreter(program, is_fused):
    with interpreted(is_fused):
        assert_compiles(program)


@examples(10, salt=1)
@given(programs(), options)
def test_cpp(program, options):
    assert_compiles(program, target="cpp", **options)


@examples(6, salt=2)
@given(programs())
def test_triton(program):
    pytest.importorskip("triton")
    import targets

    with targets.bounds_checked():
        assert_compiles(program, target="triton")
