"""The C++ back end."""

from fuseline.codegen.cpp.attention import attention_library
from fuseline.codegen.cpp.groups import groups_library
from fuseline.codegen.cpp.matmul import LIBRARIES, gemm_library
from fuseline.codegen.cpp.source import Source, emit

__all__ = ["LIBRARIES", "Source", "attention_library", "emit", "gemm_library", "groups_library"]
