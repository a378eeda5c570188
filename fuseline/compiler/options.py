"""The options of a compilation: checked arguments, and the environment variables that add to them."""

import difflib
import os
import re
import warnings
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, fields, replace
from typing import Any

import torch

from fuseline.compiler import op_names
from fuseline.compiler.suggestions import unknown_name
from fuseline.errors import Error
from fuseline.target import CPUS, GPUS

FUSIONS = ("pointwise", "reduction", "epilogue", "prologue", "attention", "horizontal", "row_tiles")
TARGETS = ("cpp", "triton", *CPUS, *GPUS)
PRECISIONS = ("full", "fast")
_PREFIX = "FUSELINE_"
_VARIABLES = (
    "ALLOW_OPS",
    "DENY_OPS",
    "DISABLE_FUSIONS",
    "PRECISION",
    "VERIFY",
    "DISABLE",
    "CACHE_DIR",
    "CACHE_LIMIT",
    "LOG",
)

_warnings_given: set[str] = set()

GraphPass = Callable[[torch.fx.GraphModule], torch.fx.GraphModule | None]


@dataclass(frozen=True)
class Options:
    """See `fuseline.compile`. Names of ops are in the form that `op_names.parse` gives."""

    freeze: bool = False
    dynamic: bool | None = None
    fullgraph: bool = False
    strict: bool = False
    cuda_graphs: bool = False
    target: str | None = None
    precision: str | None = None
    allow_ops: frozenset[str] = frozenset()
    deny_ops: frozenset[str] = frozenset()
    disable_fusions: frozenset[str] = frozenset()
    passes: tuple[GraphPass, ...] = ()
    verify: bool = False

    @staticmethod
    def parse(**arguments: Any) -> "Options":
        _check_known("option", arguments, _PARSERS, "the options")
        return Options(**{name: _PARSERS[name](name, value) for name, value in arguments.items()})

    def arguments(self) -> dict[str, Any]:
        """What `parse` needs to make these options again."""
        values = ((field, getattr(self, field.name)) for field in fields(self))
        return {field.name: value for field, value in values if value != field.default}

    def with_environment(self) -> "Options":
        merged = {}
        for name in ("allow_ops", "deny_ops", "disable_fusions"):
            variable = f"FUSELINE_{name.upper()}"
            merged[name] = getattr(self, name) | _PARSERS[name](variable, os.environ.get(variable, ""))
        default = parse_precision("FUSELINE_PRECISION", os.environ.get("FUSELINE_PRECISION") or "full")
        verify = _is_set("FUSELINE_VERIFY") or self.verify
        return replace(self, **merged, precision=self.precision or default, verify=verify)


def unknown_variables() -> list[str]:
    """A message for each environment variable that looks like one of ours, and is not."""
    known = [_PREFIX + name for name in _VARIABLES]
    messages = []
    for name in sorted(os.environ):
        if name.upper().startswith(_PREFIX) and name not in known:
            (nearest,) = difflib.get_close_matches(name.upper().removeprefix(_PREFIX), _VARIABLES, 1, 0)
            messages.append(
                f"Unknown variable {name!r} in the environment. Did you mean {_PREFIX + nearest!r}?"
            )
    return messages


def warn_of_unknown_variables() -> None:
    """Python's own record of warnings is reset whenever a filter changes, so it would repeat them."""
    for message in unknown_variables():
        if message not in _warnings_given:
            _warnings_given.add(message)
            warnings.warn(message, stacklevel=2)


def is_disabled() -> bool:
    return _is_set("FUSELINE_DISABLE")


def _is_set(variable: str) -> bool:
    value = os.environ.get(variable, "").strip().lower()
    if value not in ("", "0", "false", "no", "off", "1", "true", "yes", "on"):
        raise Error(f"{variable} must be 1 or 0, not {value!r}.")
    return value in ("1", "true", "yes", "on")


def parse_choices(kind: str, choices: Collection[str], source: str, value: Any) -> frozenset[str]:
    names = _split(source, value)
    _check_known(kind, names, choices, source)
    return frozenset(names)


def parse_precision(source: str, value: Any) -> str:
    if (name := value.strip().lower() if isinstance(value, str) else value) not in PRECISIONS:
        raise Error(f'{source} must be "full" or "fast", not {value!r}.')
    return name


def _check_known(kind: str, names: Iterable[str], known: Collection[str], source: str) -> None:
    for name in names:
        if name not in known:
            raise unknown_name(kind, name, known, source)


def _split(source: str, value: Any) -> list[str]:
    items = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    if not all(isinstance(item, str) for item in items):
        raise Error(f"{source} must be a string or a list of strings, not {value!r}.")
    names = re.split("[;,]", ",".join(items).lower())
    return [name.strip() for name in names if name.strip()]


def _flag(source: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise Error(f"{source} must be True or False, not {value!r}.")
    return value


def _optional_flag(source: str, value: Any) -> bool | None:
    if not isinstance(value, bool | None):
        raise Error(f"{source} must be True, False or None, not {value!r}.")
    return value


def _target(source: str, value: Any) -> str | None:
    if (name := value.strip().lower() if isinstance(value, str) else value) not in (None, *TARGETS):
        raise Error(f"{source} must be None or one of {', '.join(TARGETS)}, not {value!r}.")
    return name


def _ops(source: str, value: Any) -> frozenset[str]:
    return frozenset(op_names.parse(name, source) for name in _split(source, value))


def _fusions(source: str, value: Any) -> frozenset[str]:
    return parse_choices("fusion", FUSIONS, source, value)


def _passes(source: str, value: Any) -> tuple[GraphPass, ...]:
    passes = tuple(value) if isinstance(value, Iterable) else (value,)
    if not all(map(callable, passes)):
        raise Error(f"{source} must be a list of callables that take a GraphModule, not {value!r}.")
    return passes


_PARSERS: dict[str, Callable[[str, Any], Any]] = {
    "freeze": _flag,
    "dynamic": _optional_flag,
    "fullgraph": _flag,
    "strict": _flag,
    "cuda_graphs": _flag,
    "target": _target,
    "precision": lambda source, value: None if value is None else parse_precision(source, value),
    "allow_ops": _ops,
    "deny_ops": _ops,
    "disable_fusions": _fusions,
    "passes": _passes,
    "verify": _flag,
}
