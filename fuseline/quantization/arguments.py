"""Checks what users pass, and forgives how they spell it."""

import difflib
import numbers
import re
from collections.abc import Collection, Iterable, Mapping

from torch import Tensor, nn

from fuseline.errors import Error
from fuseline.quantization.groups import BITS, GROUP_SIZES


def checked_scheme(argument: str, given: object, allowed: Collection[str]) -> str:
    if isinstance(given, str):
        for scheme in allowed:
            if re.sub(r"[\s_-]", "", given.lower()) == scheme.replace("_", ""):
                return scheme
    raise Error(f"{given!r} is not a scheme that `{argument}` takes. Choose from: {', '.join(allowed)}.")


def checked_bits(argument: str, given: object) -> int:
    if not isinstance(given, numbers.Integral) or not 2 <= int(given) <= 16:
        raise Error(f"`{argument}` must be a whole number from 2 to 16, not {given!r}.")
    return int(given)


def checked_groups(bits: object, group_size: object) -> tuple[int, int]:
    if not isinstance(bits, numbers.Integral) or bits not in BITS:
        raise Error(f"`bits` must be 4 or 8, not {bits!r}.")
    if not isinstance(group_size, numbers.Integral) or int(group_size) not in GROUP_SIZES:
        raise Error(
            f"`group_size` must be a multiple of {GROUP_SIZES.step}, up to {GROUP_SIZES[-1]}, "
            f"such as 32 or 128, not {group_size!r}."
        )
    return int(bits), int(group_size)


def checked_batches(taker: str, given: object) -> Iterable[object]:
    if isinstance(given, Tensor | Mapping | str) or not isinstance(given, Iterable):
        raise Error(f"`{taker}` takes a list of batches, not a {type(given).__name__}: try `[batch]`.")
    return given


def checked_axis(given: object) -> int:
    if not isinstance(given, numbers.Integral):
        raise Error(f"`axis` must be a whole number, not {given!r}.")
    return int(given)


def checked_rate(given: object) -> float:
    if not isinstance(given, numbers.Real) or not 0 <= float(given) <= 1:
        raise Error(f"`moving_rate` must be a number from 0 to 1, not {given!r}.")
    return float(given)


def require_module(function: str, given: object) -> None:
    if not isinstance(given, nn.Module):
        raise Error(f"`{function}` takes a torch.nn.Module, not a {type(given).__name__}.")


def named(names: list[str]) -> str:
    """Some modules' names, for a message."""
    shown = ", ".join(repr(name) if name else "the model" for name in names[:3])
    return shown if len(names) <= 3 else f"{shown} and {len(names) - 3} more"


def skipped_modules(model: nn.Module, skip: str | Iterable[str] | None) -> set[nn.Module]:
    """The modules with these names, and all inside them."""
    modules = dict(model.named_modules(remove_duplicate=False))
    names: list[str] = []
    if skip is None or (isinstance(skip, str) and not skip):
        return set()
    for item in skip if isinstance(skip, Iterable) and not isinstance(skip, str) else [skip]:
        if not isinstance(item, str):
            raise Error(f"`skip` takes the names of modules, not a {type(item).__name__}.")
        parts = [item] if item in modules else filter(None, map(str.strip, re.split("[,;]", item)))
        names += (name for part in parts for name in ([part] if part in modules else part.split()))
    return {inner for name in names for inner in modules[_resolved(name, modules)].modules()}


def _resolved(name: str, known: Collection[str]) -> str:
    if not _words(name):
        raise Error(f"`skip` names {name!r}, which is the whole model: nothing would be quantized.")
    if name in known:
        return name
    alike = [other for other in known if _words(other) == _words(name)]
    if len(alike) == 1:
        return alike[0]
    words = _words(name)
    ending = [other for other in known if _words(other)[-len(words) :] == words]
    nearest = alike or ending[:3] or difflib.get_close_matches(name, known)
    hint = f"Did you mean {' or '.join(map(repr, nearest))}?" if nearest else "See `named_modules()`."
    raise Error(f"`skip` names {name!r}, but the model has no such module. {hint}")


def _words(name: str) -> list[str]:
    return re.findall(r"[^\s./\[\]]+", name.lower())
