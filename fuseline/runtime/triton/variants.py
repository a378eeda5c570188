"""Which candidates of a phase suit a call, and which variants of its functions they launch.

Nothing here needs a GPU or builds anything.
"""

from dataclasses import dataclass
from functools import cached_property

from fuseline.plan.expressions import Expression, Symbols, apply, evaluate
from fuseline.plan.triton import Candidate, Condition, Function, Launch, Module, Phase, Tiling, without_loops
from fuseline.runtime.triton.build import Variant

LARGEST_NARROW_INDEX = 2**31 - 2**16  # leaves room for the overhang of a tile


@dataclass(frozen=True)
class Choice:
    """A candidate with a variant for each of its launches."""

    candidate: Candidate
    variants: tuple[Variant, ...]
    programs: tuple[Expression, ...]  # for each variant
    condition: Condition  # the choice is right for all other sizes of its class for which this holds


@dataclass(frozen=True)
class Site:
    """A phase, and everything about a call that decides how to launch it."""

    module: Module
    phase: Phase
    is_aligned: tuple[bool, ...]  # whether each parameter's address is a multiple of 16
    sizes: tuple[int, ...]
    precision: str  # of float32 matrix products

    @cached_property
    def symbols(self) -> dict[str, int]:
        return dict(zip(self.module.symbols, self.sizes, strict=True))

    @cached_property
    def choices(self) -> dict[str, Choice]:
        """The candidates that suit the sizes, by name and in their order."""
        suitable = filter(lambda candidate: holds(candidate.condition, self.symbols), self.phase.candidates)
        return {candidate.name: self._choice(candidate) for candidate in suitable}

    def _choice(self, candidate: Candidate) -> Choice:
        dtypes = dict(self.module.parameters)
        is_aligned = dict(zip(dtypes, self.is_aligned, strict=True))
        dtypes |= {temporary.name: temporary.dtype for temporary in candidate.temporaries}
        variants, programs, condition = [], [], list(candidate.condition)
        for launch in (step for step in without_loops(candidate.steps) if isinstance(step, Launch)):
            function, tiling = self._tiling(launch)
            room = apply("add", LARGEST_NARROW_INDEX, apply("mul", -1, launch.reach))
            is_wide = not holds((room,), self.symbols) or any(size.bit_length() > 31 for size in self.sizes)
            multiples_of_16 = [is_aligned.get(pointer, True) for pointer in launch.pointers]
            multiples_of_16 += [size % 16 == 0 for size in self.sizes] + [False] * launch.takes_first_row
            variants.append(
                Variant(
                    self.module.source,
                    function.name,
                    tuple(dtypes[pointer] for pointer in launch.pointers),
                    tuple(multiples_of_16),
                    tiling.blocks,
                    tiling.warps,
                    tiling.stages,
                    is_wide,
                    self.precision if function.has_precision else None,
                )
            )
            programs.append(tiling.programs)
            condition += tiling.condition if is_wide else (*tiling.condition, room)
        varying = tuple(dict.fromkeys(term for term in condition if not isinstance(term, int)))
        return Choice(candidate, tuple(variants), tuple(programs), varying)

    def _tiling(self, launch: Launch) -> tuple[Function, Tiling]:
        return next(
            (function, tiling)
            for function in launch.functions
            for tiling in function.tilings
            if holds(tiling.condition, self.symbols)
        )


def size_class(sizes: tuple[int, ...]) -> tuple[int, ...]:
    """Sizes of one class have the same highest bits, and the same ones among them are multiples of 16."""
    return tuple([size.bit_length() * 2 + (size % 16 == 0) for size in sizes])


def holds(condition: Condition, symbols: Symbols) -> bool:
    return not condition or min([evaluate(term, symbols) for term in condition]) >= 0
