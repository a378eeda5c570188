"""Tries a NumPy call on sample arrays, both in NumPy and in the stand-in that Dynamo traces in its place."""

import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import torch
from torch._dynamo.utils import np
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

# A call gets the first kind of values on which NumPy neither raises nor warns. Indices need the last ones.
_KINDS = ("with NaN", "signed", "nonzero", "positive", "small", "zeros")
_TOLERANCES = {2: 2e-2, 4: 1e-3, 8: 1e-9}  # by the bytes of a real number, relative to the largest result
COPY_FOR_VIEW = "a copy for a view"
_SHORT = 8  # longer dimensions are shortened, if the call allows


@dataclass(frozen=True)
class Operand:
    """An argument of which only the type and the layout are known."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    kind: str  # "array", "scalar" or "tensor"


@dataclass(frozen=True)
class Trial:
    """What NumPy made of a pair of arguments and keywords that hold `Operand`s."""

    arguments: Any
    kind: str
    operands: Any  # the samples, after the call
    result: Any

    def difference(self, stand_in: Callable[..., Any], has_values: bool) -> str | None:
        """What the stand-in gets wrong."""
        operands = tree_map(_as_tensor, _sampled(self.arguments, self.kind))
        try:
            with warnings.catch_warnings(action="ignore"):
                result = stand_in(*operands[0], **operands[1])
        except Exception:
            return "an error"
        if isinstance(result, list) != isinstance(self.result, list):
            return "another kind of result"
        results, arrays = _pairs(result, self.result), _pairs(operands, self.operands)
        if not results:
            return "another number of results"
        arrays = [(tensor, array) for tensor, array in arrays if _is_array(array)]
        found = [_difference(*pair, has_values) for pair in results]
        found += [_difference(*pair, True) for pair in arrays]
        found += [_difference_in_sharing(*pair) for pair in product(results, arrays)]
        return next(filter(None, found), None)


def numpy_type(dtype: torch.dtype) -> Any:
    return np.dtype(str(dtype).removeprefix("torch."))


def run(function: Callable[..., Any], arguments: Any) -> Trial | None:
    """Calls NumPy on samples until it accepts one. The result is None if it accepts none."""
    for described, kind in product(_small_and_whole(arguments), _KINDS):
        operands = tree_map_only(torch.dtype, numpy_type, _sampled(described, kind))
        try:
            with np.errstate(all="raise"), warnings.catch_warnings(action="ignore"):
                return Trial(described, kind, operands, function(*operands[0], **operands[1]))
        except Exception:
            continue
    return None


def _small_and_whole(arguments: Any) -> Iterator[Any]:
    shapes = [leaf.shape for leaf in tree_leaves(arguments) if isinstance(leaf, Operand)]
    long = sorted({extent for shape in shapes for extent in shape if extent > _SHORT})
    short = {extent: _SHORT + 1 + at for at, extent in enumerate(long)}

    def shortened(operand: Operand) -> Operand:
        return replace(operand, shape=tuple(short.get(extent, extent) for extent in operand.shape))

    if long:
        yield tree_map_only(Operand, shortened, arguments)
    yield arguments


def _sampled(arguments: Any, kind: str) -> Any:
    generator = np.random.default_rng(0)
    return tree_map_only(Operand, lambda operand: _sample(operand, kind, generator), arguments)


def _sample(operand: Operand, kind: str, generator: Any) -> Any:
    dtype, shape = numpy_type(operand.dtype), operand.shape
    values = _values(generator.permutation(int(np.prod(shape))), dtype, kind).astype(dtype)
    order = sorted(range(len(shape)), key=lambda dim: -operand.strides[dim])
    array = values.reshape([shape[dim] for dim in order]).transpose(np.argsort(order).tolist())
    if operand.kind == "tensor":
        return torch.from_numpy(array)
    return array[()] if operand.kind == "scalar" else array


def _values(ranks: Any, dtype: Any, kind: str) -> Any:
    """Sample values. They are distinct if possible, since the order of equal ones is often unspecified."""
    count = len(ranks)
    if kind == "zeros":
        return 0 * ranks
    if dtype.kind == "b":
        return ranks % 3 != 1
    if kind == "small":
        return ranks % 2 if dtype.kind in "iu" else (ranks + 1) / (count + 2)
    if kind == "positive" or count == 1:
        values = 3 * ranks + 2
    else:
        values = 3 * (ranks - count // 2) + (kind == "nonzero")
    if dtype.kind in "iu":
        return values
    values = values / (2 if count <= 16 else count / 7)  # halves are ties for rounding
    if kind == "with NaN" and count > 2:
        values[0] = np.nan
    return values + 1j * ranks / count if dtype.kind == "c" else values


def _is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray | np.generic)


def _as_tensor(value: Any) -> Any:
    return torch.from_numpy(np.asarray(value)) if _is_array(value) else value


def _pairs(ours: Any, theirs: Any) -> list[tuple[Any, Any]]:
    ours, theirs = tree_leaves(ours), tree_leaves(theirs)
    return list(zip(ours, theirs, strict=True)) if len(ours) == len(theirs) else []


def _difference(got: Any, wanted: Any, has_values: bool) -> str | None:
    if isinstance(got, torch.Tensor) != _is_array(wanted):
        return "another kind of result"
    if not _is_array(wanted):
        return None if type(got) is type(wanted) and got == wanted else "another result"
    array = got.numpy(force=True)
    if (array.dtype, array.ndim) != (wanted.dtype, wanted.ndim):
        return f"{array.ndim} dimensions of {array.dtype} for {wanted.ndim} of {wanted.dtype}"
    if array.shape != wanted.shape:
        return "another shape"
    return "other values" if has_values and not _are_close(array, wanted) else None


def _are_close(got: Any, wanted: Any) -> bool:
    if wanted.dtype.kind not in "fc":
        return bool(np.array_equal(got, wanted))
    largest = float(np.abs(np.where(np.isfinite(wanted), wanted, 0)).max(initial=1))
    tolerance = _TOLERANCES[wanted.real.dtype.itemsize] * largest
    with np.errstate(all="ignore"):
        return bool(np.allclose(got, wanted, rtol=0, atol=tolerance, equal_nan=True))


def _difference_in_sharing(results: tuple[Any, Any], operands: tuple[Any, Any]) -> str | None:
    (got, wanted), (tensor, array) = results, operands
    if not isinstance(got, torch.Tensor) or not _is_array(wanted) or not wanted.size:
        return None
    is_view = np.may_share_memory(wanted, array)
    if is_view == torch._C._is_alias_of(got, tensor):  # type: ignore[attr-defined]
        return None
    return COPY_FOR_VIEW if is_view else "a view for a copy"
