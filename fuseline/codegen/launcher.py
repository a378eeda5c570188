"""The Python function that runs a schedule: one call for each run of kernels, PyTorch between them.

It uses the names that `runtime.launch` provides, and `constant<n>` for every object but an integer,
so that nothing of the user's is ever written as code.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

import sympy
import torch

from fuseline.ir import sizes
from fuseline.ir.buffers import Buffer, View
from fuseline.ir.kernels import Kernel, Schedule
from fuseline.ir.sizes import Size
from fuseline.ir.stages import Call, Variable, references

LEAST_PARALLEL_WORK = 1 << 17  # below it, waking the other threads takes longer than they save
LEAST_TURNOVER = 1 << 20  # bytes allocated or freed, that are worth a return to Python
ALIGNMENT, PAGE = 64, 4096
SKEW = 5 * ALIGNMENT  # between blocks, or equal sizes would put their elements in the same cache sets
GPU_ALIGNMENT = 256

Slotted = list[tuple[Kernel, tuple[int, ...]]]  # the kernels of a run, with each one's slots


@dataclass
class Launcher:
    lines: list[str] = field(default_factory=list)
    constants: dict[str, Any] = field(default_factory=dict)
    runs: list[Slotted] = field(default_factory=list)
    triton_runs: list[Slotted] = field(default_factory=list)

    @property
    def source(self) -> str:
        return "\n    ".join(self.lines) + "\n"


def emit_launcher(
    schedule: Schedule, scratch_bytes: Sequence[Size], triton_devices: Sequence[torch.device]
) -> Launcher:
    """The kernels on `triton_devices` are Triton's, and the others native."""
    return _Emitter(schedule, triton_devices).emit(scratch_bytes)


def function_name(call: Call) -> str:
    """Each call has its own, so that `explain` can put a timer in its place."""
    return f"make_{call.name}"


class _Emitter:
    def __init__(self, schedule: Schedule, triton_devices: Sequence[torch.device]) -> None:
        self.schedule = schedule
        self.workspaces = {device: f"workspace{at}" for at, device in enumerate(triton_devices)}
        self.launcher = Launcher(constants=dict(schedule.signature.constants))
        self.line = self.launcher.lines.append
        self.unallocated = dict(schedule.storage.tensors)
        self.starts: dict[int, int | str] = {}  # of the blocks

    def emit(self, scratch_bytes: Sequence[Size]) -> Launcher:
        signature, steps = self.schedule.signature, self.schedule.steps
        inputs = ", ".join(each.name for each in signature.inputs)
        self.line(f"def run({'given' if signature.takes_over else inputs}):")
        if signature.takes_over:
            self.line(f"[{inputs}] = given")
            self.line("given.clear()")
        for name, formula in signature.symbols.items():
            self.line(f"{name} = {formula}")
        for each in signature.inputs if signature.takes_over else ():
            # No guard has seen it, and a hook may have laid it out anew. An effect's token is empty, or None.
            if isinstance(each, Buffer) and 0 not in each.shape:
                self._conform(each)
        has_arena = any(isinstance(step, Kernel) and step.device not in self.workspaces for step in steps)
        if has_arena:
            self._take_arena(scratch_bytes)
        for place in self.workspaces:
            self._take_workspace(place)

        lasting = {*references(signature.outputs), *signature.constants, *self.schedule.storage.block_of}
        last_use = {name: step for step in steps for name in step.reads if name not in lasting}
        for device, group in groupby(steps, lambda step: step.device if isinstance(step, Kernel) else None):
            launch = self._triton_call if device in self.workspaces else self._native_call
            for batch in self._runs(group, last_use) if device else ([step] for step in group):
                self._allocate([name for step in batch for name in step.reads])
                launch(batch) if device else self._call(batch[0])  # type: ignore[arg-type]
                if dead := [name for step in batch for name in step.reads if last_use.get(name) is step]:
                    self.line(f"del {', '.join(dead)}")

        self._allocate(list(references(signature.outputs)))
        if has_arena:
            self.line("give_back(arena)")
        self.line(f"return {self._argument(signature.outputs)}")
        return self.launcher

    def _runs(self, kernels: Iterable[Any], last_use: Mapping[str, Any]) -> Iterator[list[Any]]:
        """All in one, unless inputs can be freed on the way, so that later results take their place."""
        signature = self.schedule.signature
        tensors = {each.name: each for each in signature.inputs if isinstance(each, Buffer)}
        tensors |= self.schedule.storage.tensors
        run, turnover = [], 0
        for kernel in kernels:
            run.append(kernel)
            changing = [tensors.get(name) for name in kernel.reads if last_use.get(name) is kernel]
            changing += map(self.unallocated.get, kernel.reads)
            turnover += sum(each.estimated_bytes for each in changing if each)
            if signature.takes_over and turnover >= LEAST_TURNOVER:
                yield run
                run, turnover = [], 0
        if run:
            yield run

    def _take_arena(self, scratch_bytes: Sequence[Size]) -> None:
        """The arena holds the blocks, then each thread's scratch."""
        self.line("threads = thread_count()")
        self.line(f"scratch = {_largest(scratch_bytes, PAGE)}")
        self._lay_out(torch.device("cpu"), ALIGNMENT, SKEW)
        self.line("arena = take_arena(end, threads * scratch)")
        if self.schedule.signature.takes_over:  # the forward pass's part would lie idle beside the gradients
            self.line("arena.shed(end)")
        self.line("base, scratch_base = arena.address, arena.sparse_address")

    def _lay_out(self, device: torch.device, alignment: int, gap: int) -> None:
        """Decides where each of the device's blocks starts, and sets `end` past them all."""
        ends: dict[int, int | str] = {}
        for at, block in enumerate(self.schedule.storage.blocks):
            if block.device == device:
                start = self._held(f"block{at}", _greatest(ends[each] for each in sorted(block.above)))
                size = _largest([block.size + gap], alignment)
                is_known = isinstance(start, int) and isinstance(size, int)
                self.starts[at] = start
                ends[at] = self._held(f"end{at}", start + size if is_known else f"{start} + {size}")  # type: ignore[operator]
        self.line(f"end = {_greatest(ends.values())}")

    def _held(self, name: str, value: int | str) -> int | str:
        """An integer as it is, and a formula in a variable."""
        if isinstance(value, int) or value.isidentifier():
            return value
        self.line(f"{name} = {value}")
        return name

    def _take_workspace(self, device: torch.device) -> None:
        """Triton's blocks lie in a tensor: PyTorch's allocator knows about streams and CUDA graphs."""
        if all(each.device != device for each in self.schedule.storage.blocks):
            return
        self._lay_out(device, GPU_ALIGNMENT, 0)
        name = self.workspaces[device]
        self.line(f"{name} = allocate((end,), (1,), torch.uint8, {self._argument(device)})")
        self.line(f"{name}_base = {name}.data_ptr()")

    def _allocate(self, names: Sequence[str]) -> None:
        for buffer in filter(None, (self.unallocated.pop(name, None) for name in names)):
            layout = f"{self._argument(buffer.shape)}, {self._argument(buffer.strides)}"
            device = "" if buffer.device.type == "cpu" else f", {self._argument(buffer.device)}"
            self.line(f"{buffer.name} = allocate({layout}, {self._argument(buffer.dtype)}{device})")

    def _slotted(self, kernels: Sequence[Kernel], base: str) -> tuple[dict[str, str], list[str], Slotted]:
        """A run's slots: Python for each address, with a buffer that lies there; then the sizes."""
        blocks, inputs = (
            self.schedule.storage.block_of,
            {each.name for each in self.schedule.signature.inputs},
        )

        def address(name: str) -> str:
            if name in blocks:
                return f"{base} + {self.starts[blocks[name]]}"
            if name in self.schedule.signature.frozen:
                return f"read_address({name})"
            otherwise = f" or ({name} := with_storage({name})).data_ptr()" if name in inputs else ""
            return f"{name}.data_ptr(){otherwise}"

        addresses = {address(name): name for kernel in kernels for name in kernel.arguments}
        symbols = list(dict.fromkeys(name for kernel in kernels for name in kernel.body.symbols))
        slots = {each: at for at, each in enumerate([*addresses, *symbols])}
        run = [
            (kernel, tuple(slots[each] for each in [*map(address, kernel.arguments), *kernel.body.symbols]))
            for kernel in kernels
        ]
        self.line(f"# {', '.join(dict.fromkeys(kernel.name for kernel in kernels))!a}")
        return addresses, symbols, run

    def _triton_call(self, kernels: Sequence[Kernel]) -> None:
        """Passes the addresses, the sizes, and the tensor that each address lies in."""
        workspace = self.workspaces[kernels[0].device]
        addresses, symbols, run = self._slotted(kernels, f"{workspace}_base")
        owners = [
            workspace if name in self.schedule.storage.block_of else name for name in addresses.values()
        ]
        groups = (f"({', '.join(group)},)" if group else "()" for group in (addresses, symbols, owners))
        self.line(f"triton{len(self.launcher.triton_runs)}({', '.join(groups)})")
        self.launcher.triton_runs.append(run)

    def _native_call(self, kernels: Sequence[Kernel]) -> None:
        addresses, symbols, run = self._slotted(kernels, "base")
        work = sizes.normal(sum(phase.work for kernel in kernels for phase in kernel.body.phases))
        threads = f"threads if {sizes.text(work)} >= {LEAST_PARALLEL_WORK} else 1"
        words = ", ".join([threads, "scratch_base", "scratch", *addresses, *symbols])
        frame = f"frame{len(self.launcher.runs)}({words})"
        self.line(f"if faults := run_kernels({frame}):")
        self.line("    raise_fault(faults)")
        self.launcher.runs.append(run)

    def _call(self, call: Call) -> None:
        arguments = [self._argument(each) for each in call.args]
        arguments += [f"**{self._argument(call.kwargs)}"] if call.kwargs else []
        self.launcher.constants[function_name(call)] = call.function
        self.line(f"{call.name} = {function_name(call)}({', '.join(arguments)})")
        if isinstance(call.result, Buffer):
            self._conform(call.result)

    def _conform(self, buffer: Buffer) -> None:
        name, layout = buffer.name, self._argument((buffer.shape, buffer.strides, buffer.dtype))
        self.line(f"if ({name}.shape, {name}.stride(), {name}.dtype) != {layout}:")
        self.line(f"    {name} = conform({name}, *{layout})")

    def _argument(self, item: Any) -> str:
        if isinstance(item, Variable):
            return item.name
        if isinstance(item, View):
            return self._view(item)
        if isinstance(item, Mapping):
            return f"{{{', '.join(f'{key!r}: {self._argument(each)}' for key, each in item.items())}}}"
        if isinstance(item, list | tuple):
            items = "".join(f"{self._argument(each)}, " for each in item).rstrip()
            return f"[{items}]" if isinstance(item, list) else f"({items})"
        if item is None or type(item) in (int, bool):
            return repr(item)
        if isinstance(item, sympy.Expr):
            return sizes.text(item)
        constants = self.launcher.constants
        name = next((name for name, each in constants.items() if each is item), f"constant{len(constants)}")
        constants[name] = item
        return name

    def _view(self, view: View) -> str:
        name = view.buffer.name
        if view == View.of(view.buffer):
            return name
        offset = f"{name}.storage_offset() + {sizes.text(view.offset)}"
        return f"{name}.as_strided({self._argument(view.shape)}, {self._argument(view.strides)}, {offset})"


def _largest(candidates: Sequence[Size], alignment: int) -> int | str:
    """The largest of some sizes, rounded up."""
    largest = _greatest(each if isinstance(each, int) else sizes.text(each) for each in candidates)
    if isinstance(largest, int):
        return sizes.rounded_up(largest, alignment)
    return f"ceil_div({largest}, {alignment}) * {alignment}"


def _greatest(candidates: Iterable[int | str]) -> int | str:
    """Among integers and Python formulas, which are not negative."""
    distinct = dict.fromkeys(candidates)
    fixed = max((each for each in distinct if isinstance(each, int)), default=0)
    varying = [each for each in distinct if isinstance(each, str)] + [str(fixed)] * bool(fixed)
    if all(isinstance(each, int) for each in distinct):
        return fixed
    return varying[0] if len(varying) == 1 else f"max({', '.join(varying)})"
