"""The C++ back end."""

from fuseline.codegen.cpp.attention import attention_library
from fuseline.codegen.cpp.source import HEADERS, RUNNER, Source, emit, gemm_library

__all__ = ["HEADERS", "RUNNER", "Source", "attention_library", "emit", "gemm_library"]
