"""The result of `explain`."""

import os
from pathlib import Path

from fuseline.diagnostics.report import text
from fuseline.diagnostics.report.findings import Findings
from fuseline.errors import Error


class Report(Findings):
    """What one call ran. It prints as a table, and shows as a page in Jupyter and through `save`."""

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the report as one HTML file, which needs no other file and no network."""
        from fuseline.diagnostics.report import page  # it imports Jinja, which takes a while

        if not isinstance(path, str | os.PathLike):
            raise Error(f"Cannot save the report to {path!r}: pass the path of a file.")
        document = page.render(self, is_document=True).encode(errors="backslashreplace")
        try:
            Path(os.path.expanduser(path)).write_bytes(document)
        except OSError as error:
            raise Error(f"Cannot save the report to {os.fspath(path)!r}: {error.strerror}.") from error

    def __str__(self) -> str:
        return text.render(self)

    __repr__ = __str__  # the fields hold pages of source

    def _repr_html_(self) -> str:
        from fuseline.diagnostics.report import page

        return page.render(self, is_document=False)
