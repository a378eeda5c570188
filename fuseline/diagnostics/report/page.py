"""The report as HTML. It has no script: radio buttons and style rules do the selecting."""

import functools
import uuid
from collections import defaultdict

import jinja2

from fuseline.diagnostics.report import picture, summary, wording
from fuseline.diagnostics.report.findings import Findings
from fuseline.diagnostics.report.records import GraphRun


def render(report: Findings, is_document: bool) -> str:
    """A whole document, or a part of one whose styles and names reach nothing else in a notebook."""
    totals = summary.Summary(report)
    graphs: dict[int, list[GraphRun]] = defaultdict(list)
    for run in report._runs:
        graphs[id(run.program)] += [run] if run.measures else []
    return _template().render(
        is_document=is_document,
        id=f"fuseline-{uuid.uuid4().hex[:8]}",
        subject=report._subject,
        report=report,
        summary=totals,
        pictures=[picture.draw(runs, totals) for runs in graphs.values() if runs],
        picture_width=picture.WIDTH,
        figures_width=picture.FIGURES_WIDTH,
    )


@functools.cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("fuseline.diagnostics.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    filters = (wording.counted, wording.figure, wording.printable, wording.scaled, wording.short)
    environment.filters |= {function.__name__: function for function in filters}
    environment.filters["duration"] = lambda seconds: wording.duration(seconds).replace("us", "µs")
    environment.filters["percent"] = "{:.1%}".format
    return environment.get_template("page.html")
