"""Fuseline: a JIT compiler for PyTorch that fuses a model's ops into generated kernels.

Each name is imported when it is first used, so that `fuseline.load` needs no PyTorch.
"""

import importlib
from typing import TYPE_CHECKING, Any

from fuseline.errors import Error, Unsupported
from fuseline.runtime import forks as _forks  # noqa: F401  (a child may be the first to compile)

if TYPE_CHECKING:
    from fuseline.compiler.api import compile, explain, export, refresh
    from fuseline.compiler.custom_ops import register_lowering
    from fuseline.diagnostics.report.report import Report
    from fuseline.runtime.saved.model import load

__all__ = [
    "Error",
    "Report",
    "Unsupported",
    "compile",
    "explain",
    "export",
    "load",
    "refresh",
    "register_lowering",
]

_HOMES = {
    **dict.fromkeys(("compile", "explain", "export", "refresh"), "compiler.api"),
    "register_lowering": "compiler.custom_ops",
    "Report": "diagnostics.report.report",
    "load": "runtime.saved.model",
}


def __getattr__(name: str) -> Any:
    if name != "quantization" and name not in _HOMES:
        raise AttributeError(f"module 'fuseline' has no attribute {name!r}")
    try:
        module = importlib.import_module(f"fuseline.{_HOMES.get(name, name)}")
    except ModuleNotFoundError as error:
        error.add_note(
            f"fuseline.{name} needs Fuseline's dependencies. Only fuseline.load does without them."
        )
        raise
    globals()[name] = found = getattr(module, name) if name in _HOMES else module
    return found


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
