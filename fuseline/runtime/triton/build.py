"""Turns generated source into Triton's functions, and builds GPU binaries from them."""

import functools
import hashlib
import linecache
import logging
import os
import pickle
import re
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import triton
import triton.language as tl
from triton._C.libtriton import get_cache_invalidating_env_vars
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel

from fuseline.runtime import forks
from fuseline.runtime.build import cache

log = logging.getLogger("fuseline.timing")

# The interpreter replaces parts of triton.language while it runs.
LANGUAGE_LOCK = threading.RLock()
forks.wait_for(LANGUAGE_LOCK)

_OPTIONS = {
    "enable_fp_fusion": False,  # it would fuse a multiply and an add that eager rounds apart
    "enable_reflect_ftz": False,  # eager keeps subnormal numbers
    "debug": True,  # or assertions are dropped
    "sanitize_overflow": False,  # integers wrap
}
_MOST_REGISTERS, _REGISTER_FILE = 255, 1 << 16  # of one thread, and of one multiprocessor
_TYPE_NAMES = {
    **{torch.float64: "fp64", torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"},
    **{torch.int64: "i64", torch.int32: "i32", torch.int16: "i16", torch.int8: "i8"},
    **{torch.uint8: "u8", torch.bool: "u1"},
}


@dataclass(frozen=True)
class Variant:
    """A function with all that is fixed when it is built."""

    source: str
    name: str
    dtypes: tuple[torch.dtype, ...]  # of the pointers
    multiples_of_16: tuple[bool, ...]  # for each address, then each size: these allow 16-byte accesses
    blocks: tuple[tuple[str, int], ...]
    warps: int
    stages: int
    is_wide: bool  # whether indices take 64 bits
    precision: str | None  # of float32 matrix products

    @property
    def function(self) -> Any:
        return _definitions(self.source)[self.name]

    @property
    def types(self) -> list[str]:
        """The types of the arguments that a launch gives."""
        sizes = ["i64" if self.is_wide else "i32"] * (len(self.multiples_of_16) - len(self.dtypes))
        return [f"*{_TYPE_NAMES[dtype]}" for dtype in self.dtypes] + sizes

    @property
    def constants(self) -> dict[str, Any]:
        """The remaining arguments, in order."""
        constants = {**dict(self.blocks), "INDEX": tl.int64 if self.is_wide else tl.int32}
        return constants | ({"PRECISION": self.precision} if self.precision else {})


def build(variant: Variant, target: GPUTarget) -> CompiledKernel:
    """Needs no GPU."""
    with _compiling():
        return _binary(_source(variant), variant, target)


def build_anew(variant: Variant, target: GPUTarget) -> CompiledKernel:
    """Leaves Fuseline's cache alone, for a binary that is only looked at."""
    with _compiling():
        return _compile(_source(variant), variant, target)


def build_all(variants: Sequence[Variant], target: GPUTarget) -> dict[Variant, CompiledKernel]:
    """Builds in threads, as Triton's passes and its assembler run without the GIL. Failures are left out."""
    with _compiling():
        pool = ThreadPoolExecutor(len(os.sched_getaffinity(0)), "fuseline-triton")
        try:
            builds = {
                variant: pool.submit(_binary, _source(variant), variant, target) for variant in variants
            }
            return {variant: done.result() for variant, done in builds.items() if not done.exception()}
        finally:
            pool.shutdown(cancel_futures=True)


@contextmanager
def _compiling() -> Iterator[None]:
    with LANGUAGE_LOCK, triton.knobs.compilation.scope():
        triton.knobs.compilation.always_compile = True  # Triton does not check what its own cache holds
        yield


def _source(variant: Variant) -> ASTSource:
    function, constants = variant.function, variant.constants
    types = variant.types + ["constexpr"] * len(constants)
    aligned = (position for position, is_multiple in enumerate(variant.multiples_of_16) if is_multiple)
    hints = {(position,): [["tt.divisibility", 16]] for position in aligned}
    return ASTSource(function, dict(zip(function.arg_names, types, strict=True)), constants, hints)


def _binary(source: ASTSource, variant: Variant, target: GPUTarget) -> CompiledKernel:
    setting = (triton.__version__, sorted(get_cache_invalidating_env_vars().items()), target, variant)
    entry = cache.path("triton", cache.digest(repr(setting)))
    identity, files = pickle.loads(cache.produce(entry, lambda: _pickled(_compile(source, variant, target))))
    with tempfile.TemporaryDirectory(prefix="fuseline") as folder:  # a CompiledKernel reads them at once
        for name, content in files.items():
            Path(folder, name).write_bytes(content)
        return CompiledKernel(source, {name: os.path.join(folder, name) for name in files}, identity)


def _compile(source: ASTSource, variant: Variant, target: GPUTarget) -> CompiledKernel:
    start = time.perf_counter()
    options = {**_OPTIONS, "num_warps": variant.warps, "num_stages": variant.stages}
    binary = triton.compile(source, target=target, options=options)
    if target.backend == "cuda" and variant.stages > 1:
        # The assembler accepts a few spills so that more programs fit on a multiprocessor. But shared
        # memory already limits the programs of a pipelined loop, so we tell it to use more registers.
        limit = min(_MOST_REGISTERS, _REGISTER_FILE // (variant.warps * target.warp_size))
        registers, stack_bytes = resources(binary)
        if stack_bytes and registers < limit:
            roomier = triton.compile(source, target=target, options={**options, "maxnreg": limit})
            binary = roomier if resources(roomier)[1] < stack_bytes else binary
    log.info("built %s in %.2f s", variant.name, time.perf_counter() - start)
    return binary


def _pickled(binary: CompiledKernel) -> bytes:
    files = {name: Path(path).read_bytes() for name, path in binary.metadata_group.items()}
    return pickle.dumps((binary.hash, files))


def resources(binary: CompiledKernel) -> tuple[int, int]:
    """A thread's registers, and the bytes of its stack, which holds what is spilled. Zeros if unknown."""
    with suppress(OSError, RuntimeError), tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(binary.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        listing = subprocess.run(command, capture_output=True, text=True, check=False).stdout
        if usage := re.search(r"REG:(\d+) STACK:(\d+)", listing):
            return int(usage[1]), int(usage[2])
    return 0, 0


@functools.cache
def _definitions(source: str) -> dict[str, Any]:
    name = f"fuseline_{hashlib.sha256(source.encode()).hexdigest()[:16]}"
    # Triton reads a function's text through `inspect`, which looks here before it looks for a file.
    linecache.cache[f"<{name}>"] = (len(source), None, source.splitlines(keepends=True), f"<{name}>")
    definitions: dict[str, Any] = {"__name__": name}
    exec(compile(source, f"<{name}>", "exec"), definitions)
    return definitions
