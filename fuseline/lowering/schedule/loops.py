"""A nest's loops: made from a stage, and put in the form that is best for every back end."""

from collections.abc import Sequence
from functools import lru_cache

from fuseline.ir import sizes
from fuseline.ir.index import ZERO, Axis, Index, Quotient, Remainder, make_axes, memory_order
from fuseline.ir.kernels import Nest, Store
from fuseline.ir.rewrite import Rewriter
from fuseline.ir.stages import Define, Scatter
from fuseline.ir.values import Aggregate, Attend, Contract, load


def nest_of(stage: Define | Scatter) -> Nest:
    """The stage alone, with addresses in place of coordinates."""
    flatten = Rewriter(
        replace_load=lambda old: load(old.buffer.flat, [old.address], old.guard), drops_checks=True
    )
    combiner = stage.combiner if isinstance(stage, Scatter) else None
    store = Store(stage.buffer.flat, stage.buffer.address(stage.position), stage.value, combiner).rewritten(
        flatten
    )
    if isinstance(stage.value, Contract | Attend):
        return Nest(stage.axes, stage.value.over, (), (store,))
    if isinstance(stage, Scatter):  # an axis is parallel if it alone decides a coordinate
        inner = tuple(axis for axis in stage.axes if axis.extent != 1 and axis.index not in stage.position)
    else:
        inner = stage.value.over if isinstance(stage.value, Aggregate) else ()
    outer = tuple(axis for axis in stage.axes if axis.extent != 1 and axis not in inner)
    is_per_element = any(axis in stage.axes for axis in inner)
    return _without_divisions(Nest(outer, inner, *(((store,), ()) if is_per_element else ((), (store,)))))


@lru_cache(maxsize=1 << 10)
def tidy(nest: Nest) -> Nest:
    """The fewest loops that need no division, in the order of memory, under canonical names."""
    if nest.contracts:
        return nest
    nest = _without_divisions(nest)
    inner = nest.inner if nest.is_sequential else _in_memory_order(nest.inner, nest)
    moves: dict[Axis, Index] = {}
    outer = _merged(_in_memory_order(nest.outer, nest), "i", nest, moves)
    return nest.rewritten(outer, _merged(inner, "j", nest, moves), moves)


def _without_divisions(nest: Nest) -> Nest:
    """Splits each axis that an index divides: `i // 4` and `i % 4` become axes of their own."""
    while (found := _dividing_axis(nest)) is not None:
        axis, high_extent, low_extent = found
        high, low = Axis(f"{axis.name}h", high_extent), Axis(f"{axis.name}l", low_extent)
        outer, inner = (
            tuple(part for own in axes for part in ((high, low) if own is axis else (own,)))
            for axes in (nest.outer, nest.inner)
        )
        nest = nest.rewritten(outer, inner, {axis: high.index * low_extent + low.index})
    return nest


def _dividing_axis(nest: Nest) -> tuple[Axis, sizes.Size, sizes.Size] | None:
    divisions = (
        atom for index in nest.indices for atom in index.atoms if isinstance(atom, Quotient | Remainder)
    )
    for division in divisions:
        for axis, factor in division.dividend.terms:
            if isinstance(axis, Axis) and sizes.at_most(0, factor):
                low = sizes.exact_quotient(division.divisor, factor) if factor != 1 else division.divisor
                high = sizes.exact_quotient(axis.extent, low) if low is not None and low != 1 else None
                if high is not None and high != 1:
                    return axis, high, low
    return None


def _in_memory_order(axes: Sequence[Axis], nest: Nest) -> list[Axis]:
    addresses = [store.address for store in nest.stores] + [load.address for load in nest.loads]
    telling = [address for address in addresses if all(address.coefficient(axis) != 0 for axis in axes)]
    guide = max(telling, key=lambda address: len(address.axes), default=ZERO)
    return memory_order(axes, guide)


def _merged(axes: Sequence[Axis], prefix: str, nest: Nest, moves: dict[Axis, Index]) -> tuple[Axis, ...]:
    """Joins neighbours that every index steps through as one. Records each old axis in `moves`."""
    forms = [form for index in nest.indices for form in index.linear_forms()]
    runs: list[list[Axis]] = []
    for axis in axes:
        steps = (sizes.normal(form.coefficient(axis) * axis.extent) for form in forms)
        if runs and all(
            form.coefficient(runs[-1][-1]) == step for form, step in zip(forms, steps, strict=True)
        ):
            runs[-1].append(axis)
        else:
            runs.append([axis])
    merged = make_axes(prefix, (sizes.product(axis.extent for axis in run) for run in runs))
    for run, axis in zip(runs, merged, strict=True):
        moves |= dict.fromkeys(run, ZERO) | {run[-1]: axis.index}
    return merged
