"""The Python in the README and in docs/ runs as it stands, and their links lead somewhere."""

import ast
import json
import os
import re
import sys
from pathlib import Path
from types import ModuleType
from unittest.mock import patch

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), ROOT / "tutorials/README.md"]


def blocks(page, fence="python"):
    """Each with its own line numbers, so that a traceback points into the page."""
    text = page.read_text()
    found = re.finditer(rf"^```{fence}\n(.*?)^```", text, re.MULTILINE | re.DOTALL)
    return ["\n" * text.count("\n", 0, match.start(1)) + match[1] for match in found]


def case(page):
    downloads = any("pretrained" in block for block in blocks(page))
    return pytest.param(page, id=page.name, marks=[pytest.mark.sweep] if downloads else [])


@pytest.mark.parametrize("page", [case(page) for page in PAGES if blocks(page)])
def test_the_code_of_a_page_runs(page, tmp_path, monkeypatch):
    module = ModuleType(f"page_{page.stem}")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    monkeypatch.chdir(tmp_path)
    with patch.dict(os.environ):
        for block in blocks(page):
            exec(compile(block, page, "exec"), vars(module))


def test_excerpts_are_python():
    for page in PAGES:
        for block in blocks(page, "python excerpt"):
            ast.parse(block, page)


def test_links_lead_to_a_file_and_a_heading():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
        return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}

    broken = []
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!\w+:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert not broken


@pytest.mark.parametrize("notebook", sorted(ROOT.glob("tutorials/*.ipynb")), ids=lambda path: path.stem)
def test_a_tutorial_is_stored_with_clean_outputs(notebook):
    """`make tutorials` runs them. A warning would show a path of whoever stored it."""
    cells = [cell for cell in json.loads(notebook.read_text())["cells"] if cell["cell_type"] == "code"]
    outputs = [output for cell in cells for output in cell["outputs"]]
    assert [cell["execution_count"] for cell in cells] == list(range(1, len(cells) + 1))
    assert any("image/png" in output.get("data", ()) for output in outputs)
    assert not [
        output for output in outputs if output["output_type"] == "error" or output.get("name") == "stderr"
    ]
