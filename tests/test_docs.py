"""The manual's examples: `python` and `console` blocks run in order, and `sh` blocks hold slow commands.

A `csv` block is the start of a file that exists by then.
"""

import doctest
import importlib
import re
import shlex
import shutil
from pathlib import Path

import pytest

from neurosym.cli import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def starts_with(path, shown):
    """But for probabilities, which differ between machines."""
    expected, lines = (re.sub(r"\d\.\d+", "p", text) for text in (shown, path.read_text(encoding="utf-8")))
    return lines.startswith(expected)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch, request):
    for folder in ("constraints", "examples"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    monkeypatch.chdir(tmp_path)
    text, names = page.read_text(encoding="utf-8"), {}
    for language, code in re.findall(r"^```(python|console|csv)\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        if "DATA /" in code:
            names["DATA"] = request.getfixturevalue("data")
        if language == "python":
            exec(compile(code, page.name, "exec"), names)
        elif language == "csv":
            assert any(starts_with(path, code) for path in tmp_path.rglob("*.csv")), code
        else:
            assert all(main(shlex.split(line)[1:]) == 0 for line in code.splitlines())


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL | re.MULTILINE)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_somewhere_and_tables_are_whole(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), (file, anchor)
    for table in re.findall(r"(?:^\|.*\n)+", prose(page), re.MULTILINE):
        bars = {len(re.findall(r"(?<!\\)\|", row)) for row in table.splitlines()}
        assert len(bars) == 1, table


def test_docstring_examples():
    for path in (ROOT / "neurosym").rglob("*.py"):
        if ">>>" in path.read_text(encoding="utf-8"):
            module = importlib.import_module(".".join(path.relative_to(ROOT).with_suffix("").parts))
            assert doctest.testmod(module).failed == 0, path
