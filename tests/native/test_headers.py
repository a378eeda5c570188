"""What Python and the C++ headers each state for themselves must agree."""

import subprocess

import pytest
import torch

from fuseline.codegen import cpp
from fuseline.codegen.cpp import attention, fills, matmul, winograd
from fuseline.codegen.cpp.drivers import driver_source
from fuseline.ir import attention as attention_ir
from fuseline.ir import vnni
from fuseline.ir import winograd as winograd_ir
from fuseline.lowering.schedule import fusion
from fuseline.runtime import host, launch
from fuseline.runtime.build.toolchain import Toolchain

AGREEMENTS = {
    ("runner/runner.cpp", None): {
        "INDEX_OUT_OF_RANGE": launch._INDEX_OUT_OF_RANGE,
        "__builtin_offsetof(Frame, slots) / sizeof(i64)": launch._FRAME_HEADER,
    },
    ("gemm/int8.cpp", None): {
        "GEMM_SCRATCH_BYTES": matmul.SCRATCH_BYTES,
        "GEMM_MAX_PRODUCTS": fusion.MOST_PRODUCTS,
        "GEMM_MAX_TOUCHED": matmul.MOST_TOUCHED,
        "GEMM_MAX_DEPTH_UNIT": fills.LONGEST_UNIT,
        "gemm::WORD": vnni.WORD,
    },
    ("winograd/winograd.cpp", "f32"): {
        "winograd::SCRATCH_BYTES": winograd.SCRATCH_BYTES,
        "winograd::STEP_BYTES": winograd.STEP_BYTES,
        "winograd::DEPTH": winograd.DEPTH,
        "winograd::BLOCK": winograd_ir.BLOCK,
        "winograd::TAPS": winograd_ir.TAPS,
        "winograd::TILE": winograd_ir.TILE,
    },
    ("attention/attention.cpp", "f32"): {
        "attention::TILE_SPACING": attention.TILE_SPACING,
        "attention::RESULT_SPACING": attention.RESULT_SPACING,
        "attention::GROUP_ROWS + attention::KEYS": attention.ROWS_IN_SCRATCH,
        "attention::MOST_LINES * sizeof(char*)": attention.LOOKAHEAD_BYTES,
        "attention::MOST_DOTS": attention_ir.MOST_DOTS,
        "attention::MOST_SUMS": attention_ir.MOST_SUMS,
        "attention::NEGLIGIBLE": attention_ir.NEGLIGIBLE[torch.float32],
    },
    ("attention/attention.cpp", "f64"): {"attention::NEGLIGIBLE": attention_ir.NEGLIGIBLE[torch.float64]},
}


@pytest.mark.parametrize(("file", "element"), AGREEMENTS)
def test_both_languages_state_the_same_numbers(file, element):
    claims = (f"static_assert({name} == {number});" for name, number in AGREEMENTS[file, element].items())
    source = "\n".join([driver_source(file, element), "using namespace fl;", *claims])
    command = [*Toolchain.of(host.cpu()).command, "-fsyntax-only", "-I", cpp.HEADERS, "-x", "c++", "-"]
    result = subprocess.run(command, input=source, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
