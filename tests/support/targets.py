"""Where `check` runs Triton kernels: in the interpreter, watched and then built for GPUs, or on a GPU."""

import zlib
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from unittest import mock

import numpy as np
import torch
from triton.backends.compiler import GPUTarget
from triton.runtime.interpreter import InterpreterBuilder

from fuseline.runtime.triton import launch, steps
from fuseline.runtime.triton.build import build
from fuseline.runtime.triton.interpreter import Interpreter
from fuseline.runtime.triton.tuning import Tuner

ARCHITECTURES = {
    "sm_90": GPUTarget("cuda", 90, 32),
    "sm_80": GPUTarget("cuda", 80, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}
# One kernel in so many is built for each architecture, by the value of --builds.
SHARES = {
    "sample": {"sm_90": 4, "sm_80": 17, "gfx942": 19},
    "all": {"sm_90": 1, "sm_80": 5, "gfx942": 7},
}


@cache
def assembly(variant, architecture="sm_90"):
    return build(variant, ARCHITECTURES[architecture]).asm["amdgcn" if architecture == "gfx942" else "ptx"]


def build_share(variants, builds):
    for variant in variants:
        for architecture, share in SHARES[builds].items():
            if zlib.crc32(repr(variant).encode()) % share == 0:
                assert variant.name in assembly(variant, architecture)


@contextmanager
def bound_variants():
    """Gives a list of the variants that the interpreter is asked for."""
    variants, bind = [], Interpreter.bind

    def recording(self, variant):
        if variant not in variants:  # `explain` binds them again
            variants.append(variant)
        return bind(self, variant)

    with mock.patch.object(Interpreter, "bind", recording):
        yield variants


def every_candidate(work):
    """Calls `work`, which compiles and checks something, until each candidate of each phase has run.

    Gives the names of the candidates.
    """
    turn, turns, names = 0, 1, set()

    def in_turn(tuner):
        nonlocal turns
        choices = list(tuner.site.choices.values())
        turns = max(turns, len(choices))
        choice = choices[min(turn, len(choices) - 1)]
        names.add(choice.candidate.name)
        return [choice]

    with mock.patch.object(Tuner, "_preferred", in_turn), bounds_checked():
        while turn < turns:
            work()
            turn += 1
    return names


@contextmanager
def bounds_checked():
    """Fails on an access outside a run's tensors, which the interpreter would make without a word."""
    ranges, call, allocate = [], launch.Runner.__call__, steps.allocate

    def watched_allocation(*args):
        temporary = allocate(*args)
        ranges.append((temporary.data_ptr(), temporary.data_ptr() + temporary.nbytes))
        return temporary.fill_(float("nan") if temporary.is_floating_point() else 1)

    def watched_replacement(result, *args, can_replace=steps._can_replace):
        if is_adopted := can_replace(result, *args):  # a library's result becomes a temporary
            ranges.append((result.data_ptr(), result.data_ptr() + result.nbytes))
        return is_adopted

    def watched_call(self, addresses, sizes, owners):
        storages = (owner.untyped_storage() for owner in owners)
        ranges[:] = {(storage.data_ptr(), storage.data_ptr() + storage.nbytes()) for storage in storages}
        call(self, addresses, sizes, owners)

    def watched(name, mask_at):
        access = getattr(InterpreterBuilder, name)

        def checked(self, pointers, *args):
            touched = pointers.data[np.broadcast_to(args[mask_at].data, pointers.data.shape)]
            if touched.size:
                assert any(start <= touched.min() and touched.max() < end for start, end in ranges)
            return access(self, pointers, *args)

        return mock.patch.object(InterpreterBuilder, name, checked)

    with (
        mock.patch.object(launch.Runner, "__call__", watched_call),
        mock.patch.object(steps, "allocate", watched_allocation),
        mock.patch.object(steps, "_can_replace", watched_replacement),
        watched("create_masked_load", 0),
        watched("create_masked_store", 1),
    ):
        yield


@contextmanager
def relocated_to(device):
    """Runs the kernels of CPU tensors on a copy of their memory, so that CPU eager stays the reference."""
    runner = launch.Runner

    def relocating(run):
        there = runner(replace(run, device=device))

        def call(addresses, sizes, owners):
            storages = [owner.untyped_storage() for owner in owners]
            memories = {
                storage.data_ptr(): torch.empty(0, dtype=torch.uint8).set_(storage) for storage in storages
            }
            copies = {start: memory.to(device, copy=True) for start, memory in memories.items()}
            starts = [storage.data_ptr() for storage in storages]
            moved = (
                copies[start].data_ptr() + at - start for at, start in zip(addresses, starts, strict=True)
            )
            there(tuple(moved), sizes, [copies[start] for start in starts])
            for start, memory in memories.items():
                memory.copy_(copies[start])

        return call

    with mock.patch.object(launch, "Runner", relocating):
        yield
