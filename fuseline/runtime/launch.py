"""Makes a program callable: turns each step of its plan into a function of one call's values and frame.

The native runner computes the sizes, lays out the arena and runs the C++ kernels. Python is left with
allocating tensors, with calls, and with launching Triton's kernels.
"""

import ctypes
import importlib.util
from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from fuseline.errors import Error, fault_error
from fuseline.plan import triton
from fuseline.plan.encoding import Address, Encoder, Function, Slot
from fuseline.plan.expressions import Expression
from fuseline.plan.plan import Arena, Call, Control, Layout, Loop, Plan, Run, Step, buffers_of, nested
from fuseline.plan.program import Program, resolved
from fuseline.runtime import control, host, runner
from fuseline.runtime.arena import ArenaPool
from fuseline.runtime.arguments import Arguments, Frame, LinkedStep, Values, picker
from fuseline.runtime.build import libraries
from fuseline.runtime.build.toolchain import Toolchain
from fuseline.runtime.cuda_graphs import Recorder, Replayer
from fuseline.runtime.measures import Measures
from fuseline.runtime.sizes import size_computer
from fuseline.runtime.tensor_memory import read_address
from fuseline.runtime.tensors import conform, empty_on_cpu, with_storage

Launch = Callable[..., Any]
# Stands around each kernel and each call. It gets their position in launch order, and must launch them.
Around = Callable[[int, Callable[[], None]], None]


def load(
    program: Program,
    arenas: ArenaPool,
    cuda_graphs: bool = False,
    around: Around | None = None,
    bound: Mapping[int, torch.Tensor] | None = None,
) -> Launch:
    """`bound` gives some inputs once, by position, and the result takes only the others.

    Their addresses are read now, so the result serves only while their memory stays where it is.
    """
    run = _Linker(program, bound or {}, around).link(arenas)
    if cuda_graphs and not around and program.replay and program.replay.device.type == "cuda":
        return Replayer(run, program.replay, Recorder(program.replay.device))
    return run


class _Linker:
    def __init__(self, program: Program, bound: Mapping[int, torch.Tensor], around: Around | None) -> None:
        self.program, self.plan, self.around = program, program.plan, around
        plan = self.plan
        self.passed = [given.name for at, given in enumerate(plan.inputs) if at not in bound]
        self.bound = {plan.inputs[at].name: tensor for at, tensor in bound.items()}
        self.fixed: dict[str, Any] = self.bound | {
            name: resolved(value) for name, value in program.constants.items()
        }
        self.positions = _Positions({name: at for at, name in enumerate(self.passed)})
        self.encoder = Encoder(plan)
        self.arguments = Arguments(self.positions, self.encoder)
        self.measures = Measures(plan, self.encoder, self.positions)
        self.launches = 0  # kernels and calls so far

    def link(self, arenas: ArenaPool) -> Launch:
        plan = self.plan
        functions = _native_functions(self.program)
        steps = list(self._steps())
        outputs = self.arguments.getter(plan.outputs)
        if self.measures.calls:  # its steps compute the sizes, and borrow the arena
            steps, compute_sizes, plan = self.measures.around(steps, arenas), None, replace(plan, arena=None)
        else:
            compute_sizes = size_computer(plan, self.encoder, self.positions)
        for of, slot in self.encoder.addresses.items():
            if isinstance(of, Function):
                self.encoder.frame[slot] = functions(of)
            elif of.buffer in self.bound:
                self.encoder.frame[slot] = self._reader(of.buffer)(self.bound[of.buffer])
        others = [self.fixed.get(name) for name in list(self.positions)[len(self.passed) :]]
        run = _runner(array("q", self.encoder.frame), others, compute_sizes, steps, outputs, plan, arenas)
        run.tensors = self.bound  # type: ignore[attr-defined]  # the frame has only their addresses
        return run

    def _steps(self) -> Iterator[LinkedStep]:
        plan = self.plan
        for given in plan.inputs if plan.takes_over else ():
            # No guard has seen it, and a hook may have laid it out anew. An effect's token is empty, or None.
            if given.layout and 0 not in given.layout.shape:
                yield self._conformer(given.name, given.layout)
        yield from self._workspaces()
        yield from self._linked(plan.steps)
        allocated = {name for step in nested(plan.steps) for name in step.allocates}
        yield from (self._allocator(*tensor) for tensor in plan.tensors.items() if tensor[0] not in allocated)

    def _linked(self, steps: Iterable[Step]) -> Iterator[LinkedStep]:
        for step in steps:
            yield from (self._allocator(name, self.plan.tensors[name]) for name in step.allocates)
            if isinstance(step, Control):
                yield self._control(step)
            else:
                yield from self._call_steps(step) if isinstance(step, Call) else self._run_steps(step)
            if freed := [self.positions[name] for name in step.frees if self._is_owned(name)]:
                yield partial(_free, freed)

    def _workspaces(self) -> Iterator[LinkedStep]:
        for workspace in self.plan.workspaces:
            layout = Layout("uint8", (workspace.bytes,), (1,), workspace.device)
            yield self._allocator(_name_of(workspace), layout)

    def _control(self, step: Control) -> LinkedStep:
        is_true = self._flag_reader(step.flag) if step.flag else None
        if not step.is_native or self.around:
            bodies = [(self.encoder.moves(body), list(self._linked(body.steps))) for body in step.bodies]
            return control.in_python(step, bodies, is_true, self.encoder)
        if isinstance(step, Loop) and is_true:
            return control.in_rounds(self._native_run(replace(step, count=control.ROUND)), is_true)
        return self._native_run(step)

    def _flag_reader(self, name: str) -> control.Test:
        owner, offset = self.encoder.memory_of(name)
        if isinstance(owner, Arena):
            return partial(control.flag_in_arena, self.encoder.slot(offset))
        at = self.positions[name]
        return lambda values, frame: bool(values[at])

    def _call_steps(self, call: Call) -> Iterator[LinkedStep]:
        yield self._watched(self._call(call))
        if call.measures:
            yield self.measures.after(call.result)
            yield from self._workspaces()
        if call.layout:
            yield self._conformer(call.result, call.layout)

    def _run_steps(self, run: Run) -> Iterator[LinkedStep]:
        """Whoever stands around the kernels gets them one at a time."""
        parts = [replace(run, kernels=(kernel,)) for kernel in run.kernels] if self.around else [run]
        for part in parts:
            yield self._watched(self._native_run(part) if run.is_native else self._triton_run(part))

    def _is_owned(self, name: str) -> bool:
        """Whether dropping it can free it. The caller holds its inputs, unless the plan takes them over."""
        return name not in self.fixed and (self.plan.takes_over or self.positions[name] >= len(self.passed))

    def _watched(self, step: LinkedStep) -> LinkedStep:
        around, at = self.around, self.launches
        if around is None:
            return step
        self.launches += 1

        def launch(values: Values, frame: Frame) -> None:
            if faults := step(values, frame):
                raise fault_error(faults)

        return lambda values, frame: around(at, partial(launch, values, frame))

    def _allocator(self, name: str, layout: Layout) -> LinkedStep:
        at, dtype, device = self.positions[name], getattr(torch, layout.dtype), torch.device(layout.device)
        shape, strides = self.arguments.sizes(layout.shape), self.arguments.sizes(layout.strides)

        def allocate(values: Values, frame: Frame) -> None:
            values[at] = torch.empty_strided(shape(frame), strides(frame), dtype=dtype, device=device)

        def allocate_on_cpu(values: Values, frame: Frame) -> None:
            values[at] = empty_on_cpu(shape(frame), strides(frame), dtype)

        return allocate_on_cpu if device.type == "cpu" else allocate

    def _conformer(self, name: str, layout: Layout) -> LinkedStep:
        at, dtype = self.positions[name], getattr(torch, layout.dtype)
        shape, strides = self.arguments.sizes(layout.shape), self.arguments.sizes(layout.strides)

        def step(values: Values, frame: Frame) -> None:
            values[at] = conform(values[at], shape(frame), strides(frame), dtype)

        def step_for_complex(values: Values, frame: Frame) -> None:
            values[at] = conform(values[at].resolve_conj(), shape(frame), strides(frame), dtype)

        return step_for_complex if dtype.is_complex else step

    def _call(self, call: Call) -> LinkedStep:
        at, function = self.positions[call.result], self.fixed[call.function]
        args, kwargs = self.arguments.getter(call.args), self.arguments.getter(call.kwargs)

        def step(values: Values, frame: Frame) -> None:
            values[at] = function(*args(values, frame), **kwargs(values, frame))

        return step

    def _native_run(self, run: Run | Control) -> LinkedStep:
        code = self.encoder.step_code(run, self.program.phases_of)
        owners = (self.encoder.memory_of(name)[0] for name in buffers_of(run))
        reads = self._address_reads(owner for owner in owners if isinstance(owner, str))
        return runner.step("run_kernels", [(*read, with_storage) for read in reads], code)

    def _triton_run(self, run: Run) -> LinkedStep:
        # A place is a tensor and an offset in it. Buffers that share one are one pointer to the kernels.
        places: dict[str, tuple[str, Expression]] = {}
        for name in buffers_of(run):
            owner, offset = self.encoder.memory_of(name)
            places[name] = _name_of(owner) if isinstance(owner, Arena) else owner, offset
        distinct = list(dict.fromkeys(places.values()))
        symbols = list(dict.fromkeys(symbol for kernel in run.kernels for symbol in kernel.symbols))
        slots: dict[Any, int] = {argument: at for at, argument in enumerate([*distinct, *symbols])}
        kernels = tuple(
            (
                self.program.module_of(kernel),
                tuple(
                    slots[argument]
                    for argument in (*map(places.__getitem__, kernel.buffers), *kernel.symbols)
                ),
            )
            for kernel in run.kernels
        )
        launch = _triton_runner(triton.Run(torch.device(run.device), kernels))
        reads = self._address_reads(owner for owner, _ in distinct)
        bases = picker([self.encoder.address(Address(owner)) for owner, _ in distinct])
        owners = picker([self.positions[owner] for owner, _ in distinct])
        starts, sizes = (
            self.arguments.sizes([offset for _, offset in distinct]),
            self.arguments.sizes(symbols),
        )

        def step(values: Values, frame: Frame) -> None:
            for slot, at, read in reads:
                if not (address := read(values[at])):
                    address = read(tensor := with_storage(values[at]))
                    values[at] = tensor
                frame[slot] = address
            launch(tuple(map(int.__add__, bases(frame), starts(frame))), sizes(frame), owners(values))

        return step

    def _address_reads(self, tensors: Iterable[str]) -> list[tuple[int, int, Callable[[Any], int]]]:
        """For each tensor whose address a run needs anew: its slot, its position and what reads it."""
        names = [name for name in dict.fromkeys(tensors) if name not in self.bound]
        return [
            (self.encoder.address(Address(name)), self.positions[name], self._reader(name)) for name in names
        ]

    def _reader(self, name: str) -> Callable[[Any], int]:
        """Asking for an address to write to tells frozen models of the write."""
        return torch._C.TensorBase.data_ptr if name in self.plan.written else read_address


def _runner(
    first_frame: "array[int]",
    others: Values,
    compute_sizes: Callable[[Values, Frame], Frame] | None,
    steps: Sequence[LinkedStep],
    outputs: Callable[[Values, Frame], Any],
    plan: Plan,
    arenas: ArenaPool,
) -> Launch:
    takes_over, has_arena = plan.takes_over, plan.arena is not None
    take, give_back, thread_count = arenas.take, arenas.give_back, torch.get_num_threads
    threads_at, arena_at, scratch_at, arena_bytes_at, scratch_bytes_at = map(int, Slot)

    def run(*inputs: Any) -> Any:
        if takes_over:
            values = inputs[0] + others
            inputs[0].clear()
        else:
            values = [*inputs, *others]
        frame: Frame = first_frame[:]
        frame[threads_at] = threads = thread_count()
        if compute_sizes:
            frame = compute_sizes(values, frame)
        if has_arena:
            arena = take(frame[arena_bytes_at], threads * frame[scratch_bytes_at])
            if takes_over:  # the forward pass's part would lie idle beside the gradients
                arena.shed(frame[arena_bytes_at])
            frame[arena_at], frame[scratch_at] = arena.address, arena.sparse_address
        for step in steps:
            if faults := step(values, frame):
                raise fault_error(faults)
        if has_arena:
            give_back(arena)
        return outputs(values, frame)

    return run


class _Positions(dict[str, int]):
    """Where each buffer is among a call's values. Only those that Python touches get a place."""

    def __missing__(self, name: str) -> int:
        return self.setdefault(name, len(self))


def _native_functions(program: Program) -> Callable[[Function], int]:
    """Builds or loads a program's libraries, and gives the address of any function in them."""
    if program.libraries and (missing := host.lacks(program.cpu)):
        raise Error(f"Cannot run code for {program.cpu.name}: this machine lacks {', '.join(missing)}.")
    tools = Toolchain.of(program.cpu) if program.libraries else None
    started = [libraries.library(source, tools) for source in program.libraries if tools]
    loaded = [library.result() for library in started]
    return lambda function: ctypes.cast(loaded[function.library][function.name], ctypes.c_void_p).value or 0


def _triton_runner(run: triton.Run) -> Callable[..., None]:
    if importlib.util.find_spec("triton") is None:
        raise Error(
            'Fuseline needs Triton for CUDA tensors and for target="triton", but it is not installed. '
            "Install it (pip install triton); FUSELINE_DISABLE=1 runs everything in PyTorch."
        )
    from fuseline.runtime.triton.launch import Runner

    return Runner(run)


def _name_of(workspace: Arena) -> str:
    """Triton's buffers lie in a tensor, as PyTorch's allocator knows about streams and CUDA graphs."""
    return f"workspace on {workspace.device}"


def _free(positions: Sequence[int], values: Values, frame: Frame) -> None:
    for at in positions:
        values[at] = None
