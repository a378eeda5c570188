"""`make lint` really refuses Dynamo and AOTAutograd outside compiler/."""

import subprocess
import sys
from pathlib import Path

import pytest

USES = """\
import torch
import torch._dynamo.config
from torch import _functorch
from torch._C._dynamo import guards

torch._dynamo.reset()
"""


@pytest.mark.parametrize(("folder", "refusals"), [("lowering", 4), ("runtime/frozen", 4), ("compiler", 0)])
def test_only_the_compiler_may_use_dynamo(folder, refusals):
    command = [sys.executable, "-m", "ruff", "check", "--output-format", "concise", "--stdin-filename"]
    found = subprocess.run(
        [*command, f"fuseline/{folder}/new.py"],
        input=USES,
        cwd=Path(__file__).parents[1],
        text=True,
        capture_output=True,
    ).stdout
    assert "F401" in found and found.count("TID251") == refusals
