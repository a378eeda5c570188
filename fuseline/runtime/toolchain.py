"""The C++ compiler, and the vector instructions to build for."""

import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch

from fuseline.errors import Error

# Never -ffast-math, and no contraction: it would fuse a multiply and an add that eager rounds apart.
_FLAGS = (
    *("-std=c++17", "-O2", "-fPIC", "-shared", "-pipe", "-w", "-fwrapv", "-ffp-contract=off"),
    *("-fno-math-errno", "-fno-strict-aliasing", "-fno-exceptions", "-fvisibility=hidden", "-nodefaultlibs"),
)
_LIBRARIES = ("-lm", "-lc", "-lgcc")
_TRIAL = "namespace trial {}"
_ADVICE = "Install g++ or clang++, or point CXX at one; FUSELINE_DISABLE=1 runs everything in PyTorch."
_AVX2 = ("-mavx2", "-mfma", "-mf16c")

# By the name that PyTorch gives the host's instruction set: the bytes in a vector, and the flags.
INSTRUCTION_SETS = {
    "AVX512": (64, (*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl")),
    "AVX2": (32, _AVX2),
    "DEFAULT": (16, ()),  # NEON, or SSE2
}


class BuildError(Exception):
    """The compiler rejected generated code."""


@dataclass(frozen=True)
class Toolchain:
    command: tuple[str, ...]
    vector_bytes: int
    fingerprint: str  # all that decides what it builds; knowing it starts no process

    def build(self, source: str, headers: str) -> bytes:
        """The shared object for a source."""
        with tempfile.TemporaryDirectory(prefix="fuseline") as folder:
            output = Path(folder) / "kernel.so"
            command = [*self.command, "-I", headers, "-x", "c++", "-", "-o", str(output), *_LIBRARIES]
            result = subprocess.run(
                command, input=source, capture_output=True, text=True, errors="replace", check=False
            )
            if result.returncode and source == _TRIAL:
                raise Error(f"{self.command[0]} cannot build C++. {_ADVICE}\n{result.stderr}")
            if result.returncode:
                self.build(_TRIAL, headers)  # tells a broken compiler from a bug of ours
                raise BuildError(f"{self.command[0]} failed:\n{result.stderr[:4000]}\n{source}")
            return output.read_bytes()


def instruction_set() -> str:
    """That of PyTorch's own kernels, so ATEN_CPU_CAPABILITY lowers both."""
    capability = torch.backends.cpu.get_cpu_capability()
    return capability if capability in INSTRUCTION_SETS else "DEFAULT"


def host() -> Toolchain:
    name, *options = shlex.split(os.environ.get("CXX", "")) or [""]
    compiler = (
        shutil.which(name) if name else next(filter(None, map(shutil.which, ("g++", "clang++", "c++"))), None)
    )
    if compiler is None:
        problem = (
            f"CXX names {name!r}, which is not a program" if name else "there is no g++ or clang++ on PATH"
        )
        raise Error(f"Fuseline needs a C++ compiler, but {problem}. {_ADVICE}")
    vector_bytes, isa_flags = INSTRUCTION_SETS[instruction_set()]
    command = (compiler, *options, *_FLAGS, *isa_flags)
    status = os.stat(compiler)
    identity = (command, status.st_size, status.st_mtime_ns, platform.machine())
    return Toolchain(command, vector_bytes, repr(identity))
