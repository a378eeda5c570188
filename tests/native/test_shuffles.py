"""Every fixed shuffle of simd/memory.h, as compilers have picked wrong instructions for some."""

import subprocess
from pathlib import Path

import pytest
from harness import cpu_that_runs_here

from fuseline import native
from fuseline.codegen.cpp.lanes import MOST_INTERLEAVED
from fuseline.runtime.build.toolchain import Toolchain
from fuseline.target import CPUS


@pytest.mark.parametrize("cpu", CPUS)
def test_each_lane_arrives(cpu, tmp_path):
    source, program = Path(__file__).with_name("shuffles.cpp"), tmp_path / "shuffles"
    options = [f"-DMOST_INTERLEAVED={MOST_INTERLEAVED}", "-I", native.FOLDER, source, "-o", program]
    subprocess.run([*Toolchain.of(cpu_that_runs_here(cpu)).command, *options], check=True)
    assert subprocess.check_output([program], text=True) == ""
