"""The C++ back end."""

from fuseline.codegen.cpp.source import HEADERS, RUNNER, Source, annotated, emit, gemm_library

__all__ = ["HEADERS", "RUNNER", "Source", "annotated", "emit", "gemm_library"]
