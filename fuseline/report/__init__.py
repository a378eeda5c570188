"""The result of `explain`: as data, as a table and as a page."""

from fuseline.report.report import Report

__all__ = ["Report"]
