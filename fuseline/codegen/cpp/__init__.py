"""The C++ back end."""

from fuseline.codegen.cpp.attention import attention_library
from fuseline.codegen.cpp.matmul import gemm_library
from fuseline.codegen.cpp.source import HEADERS, RUNNER, Source, emit

__all__ = ["HEADERS", "RUNNER", "Source", "attention_library", "emit", "gemm_library"]
