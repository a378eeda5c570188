"""The C++ back end."""

from fuseline.codegen.cpp.source import HEADERS, RUNNER, Source, emit, gemm_library

__all__ = ["HEADERS", "RUNNER", "Source", "emit", "gemm_library"]
