"""Makes a program callable: loads its native code and gives its launcher what it refers to."""

import ctypes
import importlib.util
import struct
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NoReturn

import torch

from fuseline.errors import DivisionByZeroError, Error, IndexOutOfRangeError, InvalidValueError, Requirement
from fuseline.native.constants import INDEX_OUT_OF_RANGE
from fuseline.plan.program import Phase, Program, resolved
from fuseline.runtime import formulas, host, openmp, stepping
from fuseline.runtime.arena import ArenaPool
from fuseline.runtime.build import libraries
from fuseline.runtime.build.toolchain import Toolchain
from fuseline.runtime.cuda_graphs import Recorder, Replayer
from fuseline.runtime.tensor_memory import read_address

_FRAME_HEADER = 4  # words before the slots, as in runner/runner.cpp
_CPU = torch.device("cpu")


def load(
    program: Program, arenas: ArenaPool, cuda_graphs: bool = False, around: stepping.Around | None = None
) -> Callable[..., tuple[Any, ...]]:
    """With `around`, kernels are launched one at a time, each by a call of it."""
    namespace = {
        **{name: resolved(each) for name, each in program.constants.items()},
        **formulas.NAMES,
        **{"allocate": _allocate, "conform": _conform, "with_storage": _with_storage},
        "read_address": read_address,
        **{"thread_count": torch.get_num_threads, "take_arena": arenas.take, "give_back": arenas.give_back},
        **(_native_names(program, around) if program.runs else {}),
        **(_triton_names(program, around) if program.triton_runs else {}),
    }
    exec(compile(program.launcher, "<fuseline launcher>", "exec"), namespace)
    run = namespace.pop("run")  # left in, it would be a cycle that keeps the arenas alive
    if cuda_graphs and not around and program.replay and program.replay.device.type == "cuda":
        return Replayer(run, program.replay, Recorder(program.replay.device))
    return run


def _triton_names(program: Program, around: stepping.Around | None) -> dict[str, Any]:
    if importlib.util.find_spec("triton") is None:
        raise Error(
            'Fuseline needs Triton for CUDA tensors and for target="triton", but it is not installed. '
            "Install it (pip install triton); FUSELINE_DISABLE=1 runs everything in PyTorch."
        )
    from fuseline.runtime.triton.launch import Runner

    runs = stepping.triton_runs(program, Runner, around) if around else map(Runner, program.triton_runs)
    return {f"triton{at}": run for at, run in enumerate(runs)}


def _native_names(program: Program, around: stepping.Around | None) -> dict[str, Any]:
    if missing := host.lacks(program.cpu):
        raise Error(f"Cannot run code for {program.cpu.name}: this machine lacks {', '.join(missing)}.")
    tools = Toolchain.of(program.cpu)
    sources = [
        program.runner,
        *(each for run in program.runs for phase in run for each in (phase.library, phase.source)),
    ]
    started = {
        source: libraries.library(source, program.headers, tools)
        for source in dict.fromkeys(sources)
        if source
    }
    loaded = {source: each.result() for source, each in started.items()}
    openmp.connect(loaded[program.runner])
    run_kernels, tables = loaded[program.runner].fuseline_run, []

    def framer(phases: Sequence[Phase], slots: int) -> Callable[..., bytes]:
        tables.append(_phase_table(phases, loaded))
        return partial(struct.Struct(f"{_FRAME_HEADER + slots}q").pack, ctypes.addressof(tables[-1]))

    names: dict[str, Any] = {"run_kernels": run_kernels, "raise_fault": _raise_fault, "tables": tables}
    for at, run in enumerate(program.runs):
        frame_of = partial(framer, slots=1 + max(slot for phase in run for slot in phase.slots))
        names[f"frame{at}"] = stepping.native_run(run, frame_of) if around else frame_of(run)
    if around:
        names["run_kernels"] = partial(stepping.run_frames, run_kernels, around, _raise_fault)
    return names


def _phase_table(run: Sequence[Phase], libraries: Mapping[str, ctypes.CDLL]) -> ctypes.Array[ctypes.c_int64]:
    def address(source: str, function: str) -> int:
        return ctypes.cast(getattr(libraries[source], function), ctypes.c_void_p).value or 0

    words: list[int] = []
    for phase in run:
        driver = address(phase.library, "fuseline_driver") if phase.library else 0
        words += [address(phase.source, phase.function), driver, len(phase.slots), *phase.slots]
    return (ctypes.c_int64 * (len(words) + 1))(*words)


def _allocate(
    shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, device: torch.device = _CPU
) -> torch.Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device=device)


def _conform(
    result: torch.Tensor, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype
) -> torch.Tensor:
    """An op's result in the layout that tracing predicted, which is what kernels were built for."""
    if result.shape != shape:
        raise Error(f"an op gave shape {tuple(result.shape)}, but its fake implementation promised {shape}")
    matters = [dim for dim, extent in enumerate(shape) if extent > 1 and 0 not in shape]
    if result.dtype == dtype and all(result.stride(dim) == strides[dim] for dim in matters):
        return result
    return _allocate(shape, strides, dtype, result.device).copy_(result)


def _with_storage(tensor: torch.Tensor) -> torch.Tensor:
    """Autograd makes tensors of zeros that have no memory at all."""
    if not tensor._is_zerotensor():
        return tensor
    return _allocate(tensor.shape, tensor.stride(), tensor.dtype, tensor.device).zero_()


def _raise_fault(faults: int) -> NoReturn:
    for requirement in Requirement:  # first, as a refused value may go on to become a bad index
        if faults & requirement.bit:
            raise InvalidValueError(requirement.value)
    if faults & INDEX_OUT_OF_RANGE:
        raise IndexOutOfRangeError(
            "index out of range: an index is out of bounds for the dimension that it selects from"
        )
    raise DivisionByZeroError("ZeroDivisionError: integer division by zero")
