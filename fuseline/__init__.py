"""Fuseline: a JIT compiler for PyTorch that fuses a model's ops into generated kernels."""

from fuseline.compiler.api import compile, explain, refresh
from fuseline.compiler.custom_ops import register_lowering
from fuseline.diagnostics.report.report import Report
from fuseline.errors import Error, Unsupported

__all__ = ["Error", "Report", "Unsupported", "compile", "explain", "refresh", "register_lowering"]
