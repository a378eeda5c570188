"""`fuseline doctor`: what Fuseline finds on this machine, and whether it works."""

import os
import platform
import subprocess
import textwrap
from collections.abc import Callable
from functools import partial

import torch

from fuseline.command import cache, trials
from fuseline.command.versions import own_version
from fuseline.compiler.options import Options, unknown_variables
from fuseline.errors import Error
from fuseline.runtime import host
from fuseline.runtime.build.toolchain import Toolchain

_NAME_WIDTH = 15
_LEAST_GPU = (8, 0)  # as Triton itself asks


def examine() -> bool:
    """Prints each finding as it is made, and says whether all is well."""
    checks: dict[str, Callable[[], str]] = {
        "Fuseline": lambda: f"{own_version()}, on Python {platform.python_version()}",
        "PyTorch": lambda: torch.__version__,
        "compiler": _compiler,
        "vector width": _vector_width,
        "threads": lambda: f"{torch.get_num_threads()}, on {len(os.sched_getaffinity(0))} available cores",
        "Triton": _triton,
        "GPU": lambda: "\n".join(map(_gpu, range(torch.cuda.device_count()))) or "none",
        "cache": _cache,
        "variables": _variables,
        "trial kernel": trials.on_cpu,
    }
    if device := gpu_device():
        checks |= {f"GPU {name}": partial(trials.on_gpu, name, device) for name in trials.GPU_TRIALS}
    is_well = True
    for name, check in checks.items():
        try:
            finding = check()
        except Exception as error:  # the other checks may still tell why
            is_well, finding = False, f"FAILED: {error}"
        print(name.ljust(_NAME_WIDTH) + textwrap.indent(finding, " " * _NAME_WIDTH).strip(), flush=True)
    return is_well


def gpu_device() -> str | None:
    return "cuda" if torch.cuda.is_available() else None


def _gpu(index: int) -> str:
    card, gpu = torch.cuda.get_device_properties(index), host.gpu(torch.device("cuda", index))
    is_old = torch.version.hip is None and (card.major, card.minor) < _LEAST_GPU
    return (
        f"{card.name} ({gpu.name}): {gpu.multiprocessors} multiprocessors, "
        f"{gpu.shared_memory_bytes >> 10} KiB of shared memory for a program"
        + (". It is older than sm_80, the least that is supported." if is_old else "")
    )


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
