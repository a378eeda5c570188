"""The ways to take one phase at given sizes, each ready to be launched again and again."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from fuseline.plan.triton import Function, Library, Matrix, Module, Phase, Tiling
from fuseline.runtime import formulas
from fuseline.runtime.tensor_memory import read_address
from fuseline.runtime.triton.build import Variant
from fuseline.runtime.triton.executor import Executor

LARGEST_NARROW_INDEX = 2**31 - 2**16  # leaves room for the overhang of a tile

# Takes the stream, a kernel's addresses and sizes, and for each address the tensor that it lies in.
Step = Callable[[int, Sequence[int], Sequence[torch.Tensor]], None]


@dataclass(frozen=True)
class Site:
    """A phase, and all about a call that decides how to launch it."""

    executor: Executor
    module: Module
    phase: Phase
    is_aligned: tuple[bool, ...]
    sizes: tuple[int, ...]
    precision: str

    def evaluate(self, formula: str) -> Any:
        symbols = dict(zip(self.module.symbols, self.sizes, strict=True))
        return eval(formula, {**formulas.NAMES, **symbols})

    def candidates(self) -> dict[str, Callable[[], Step]]:
        """What builds each step that suits the sizes, by name, the likeliest to be fastest first."""
        found: dict[str, Callable[[], Step]] = {
            " ".join(f"{name}={length}" for name, length in tiling.blocks): partial(
                self._kernel, function, tiling
            )
            for function in self.phase.functions
            for tiling in function.tilings
            if self.evaluate(tiling.condition)
        }
        if self.phase.library:
            found["library"] = partial(self._library, self.phase.library)
        return found

    def _kernel(self, function: Function, tiling: Tiling) -> Step:
        variant = Variant(
            self.module.source,
            function.name,
            tuple(pointer.dtype for pointer in self.phase.pointers),
            self.is_aligned + tuple(size % 16 == 0 for size in self.sizes),
            tiling.blocks,
            tiling.warps,
            tiling.stages,
            self.evaluate(self.phase.reach) > LARGEST_NARROW_INDEX,
            self.precision if function.has_precision else None,
        )
        launch = self.executor.bind(variant, self.evaluate(tiling.programs))
        return lambda stream, arguments, owners: launch(stream, arguments)

    def _library(self, library: Library) -> Step:
        count = len(self.phase.pointers)
        products: list[list[Any]] = [
            [
                each and self._view(each)
                for each in (product.left, product.right, product.addend, product.result)
            ]
            for product in library.products
        ]
        epilogue = None
        if library.epilogue:
            is_aligned = self.is_aligned + (True,) * len(products)
            site = Site(self.executor, self.module, library.epilogue, is_aligned, self.sizes, self.precision)
            (make,) = site.candidates().values()
            epilogue = make()

        def step(stream: int, arguments: Sequence[int], owners: Sequence[torch.Tensor]) -> None:
            results = [_multiply(*(view and view(arguments, owners) for view in views)) for views in products]
            if epilogue:
                addresses = [result.data_ptr() for result in results]
                epilogue(stream, (*arguments[:count], *addresses, *arguments[count:]), ())

        return step

    def _view(self, matrix: Matrix) -> Callable[..., torch.Tensor]:
        """A temporary is allocated here: if the product did that, autocast could change its type."""
        at = matrix.pointer
        shape, strides, offset = self.evaluate(matrix.layout)
        if at >= len(self.phase.pointers):
            assert self.phase.library is not None and self.phase.library.epilogue is not None
            wanted = self.phase.library.epilogue.pointers[at].dtype
            return lambda _, owners: owners[0].new_empty_strided(shape, strides, dtype=wanted)
        dtype = self.phase.pointers[at].dtype

        def view(arguments: Sequence[int], owners: Sequence[torch.Tensor]) -> torch.Tensor:
            owner = owners[at] if owners[at].dtype == dtype else owners[at].view(dtype)
            start = owner.storage_offset() + (arguments[at] - read_address(owner)) // dtype.itemsize
            return owner.as_strided(shape, strides, start + offset)

        return view


def _multiply(
    left: Any, right: Any, addend: torch.Tensor | None, result: torch.Tensor | None
) -> torch.Tensor:
    if addend is None:
        return (torch.mm if left.dim() == 2 else torch.bmm)(left, right, out=result)
    if addend.dim() == 2 and (addend.stride(0) == 0 or len(addend) == 1):
        addend = addend[0]  # cuBLAS adds a bias itself only if it is given as a vector
    return (torch.addmm if left.dim() == 2 else torch.baddbmm)(addend, left, right, out=result)
