"""The manual's examples: `python` and `console` blocks run in order, and `sh` blocks hold slow commands."""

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


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch, request):
    shutil.copytree(ROOT / "constraints", tmp_path / "constraints")
    monkeypatch.chdir(tmp_path)
    text, names = page.read_text(encoding="utf-8"), {}
    for target in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (page.parent / target).exists(), target
    for language, code in re.findall(r"^```(python|console)\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        if "DATA /" in code:
            names["DATA"] = request.getfixturevalue("data")
        if language == "python":
            exec(compile(code, page.name, "exec"), names)
        else:
            assert all(main(shlex.split(line)[1:]) == 0 for line in code.splitlines())


def test_docstring_examples():
    for path in (ROOT / "neurosym").rglob("*.py"):
        if ">>>" in path.read_text(encoding="utf-8"):
            module = importlib.import_module(".".join(path.relative_to(ROOT).with_suffix("").parts))
            assert doctest.testmod(module).failed == 0, path
