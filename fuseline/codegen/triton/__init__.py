"""The Triton back end. Only generated code imports Triton itself."""

from fuseline.codegen.triton.source import emit

__all__ = ["emit"]
