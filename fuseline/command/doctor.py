"""`fuseline doctor`: what Fuseline finds on this machine, and whether it works."""

import os
import platform
import subprocess
import tempfile
import textwrap
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib.metadata import version

import torch

from fuseline.command import cache
from fuseline.compiler import api
from fuseline.compiler.options import Options, is_disabled, unknown_variables
from fuseline.errors import Error
from fuseline.runtime import host
from fuseline.runtime.build.toolchain import Toolchain

_NAME_WIDTH = 14


def examine() -> bool:
    """Prints each finding as it is made, and says whether all is well."""
    checks: dict[str, Callable[[], str]] = {
        "Fuseline": lambda: f"{version('fuseline')}, on Python {platform.python_version()}",
        "PyTorch": lambda: torch.__version__,
        "compiler": _compiler,
        "vector width": _vector_width,
        "threads": lambda: f"{torch.get_num_threads()}, on {len(os.sched_getaffinity(0))} available cores",
        "Triton": _triton,
        "GPU": lambda: ", ".join(map(torch.cuda.get_device_name, range(torch.cuda.device_count()))) or "none",
        "cache": _cache,
        "variables": _variables,
        "trial kernel": partial(_trial, "cpu"),
    }
    if torch.cuda.is_available():
        checks["trial on GPU"] = partial(_trial, "cuda")
    is_well = True
    for name, check in checks.items():
        try:
            finding = check()
        except Exception as error:  # the other checks may still tell why
            is_well, finding = False, f"FAILED: {error}"
        print(name.ljust(_NAME_WIDTH) + textwrap.indent(finding, " " * _NAME_WIDTH).strip(), flush=True)
    return is_well


def _compiler() -> str:
    command = Toolchain.of(host.cpu()).command
    answer = subprocess.run(
        [*command, "--version"], capture_output=True, text=True, errors="replace", check=False
    )
    return f"{command[0]}: {next(iter(answer.stdout.splitlines()), 'it tells no version')}"


def _vector_width() -> str:
    cpu = host.cpu()
    return f"{8 * cpu.vector_bytes} bits ({cpu.name}), {cpu.vector_bytes // 4} lanes of float32"


def _triton() -> str:
    try:
        import triton
    except ModuleNotFoundError:
        return "not installed; only GPUs need it"
    return triton.__version__


def _cache() -> str:
    if reason := cache.problem():
        raise Error(f"{reason}. FUSELINE_CACHE_DIR names another folder.")
    return cache.summary()


def _variables() -> str:
    Options().with_environment()  # refuses a misspelt name
    names = sorted(name for name in os.environ if name.upper().startswith("FUSELINE_"))
    if messages := unknown_variables():
        raise Error("\n".join(messages))
    return "\n".join(f"{name}={os.environ[name]}" for name in names) or "none"


@contextmanager
def _environment(**variables: str) -> Iterator[None]:
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(before)


def _trial(device: str) -> str:
    if is_disabled():
        raise Error("FUSELINE_DISABLE is set, so everything runs in PyTorch.")

    def trial(x: torch.Tensor) -> torch.Tensor:
        return (x * 2 + 1).softmax(-1)

    x, start = torch.randn(512, 500, device=device), time.perf_counter()  # enough for all the threads
    # An empty cache makes the compiler run. The user's choice of ops is for their models, not for this.
    with (
        tempfile.TemporaryDirectory() as empty,
        _environment(FUSELINE_CACHE_DIR=empty, FUSELINE_ALLOW_OPS="", FUSELINE_DENY_OPS=""),
    ):
        torch.testing.assert_close(api.compile(trial, strict=True)(x), trial(x))
    return f"ok: compiled in {time.perf_counter() - start:.1f} s, and agrees with PyTorch"
