"""Runs the manual. Each page gets an empty folder, and its blocks run in order:

- `python` blocks share a namespace. One whose first line is `# name.py` is saved under that name.
- In `console` blocks, each `$ tdsl ...` line must succeed.
- `toml` blocks must hold valid settings.
- `sh` blocks install things or take minutes, so only the targets and files that they name are checked.
"""

import importlib
import re
import shlex
import sys
import types
from pathlib import Path

import pytest
from typer.testing import CliRunner

import tdsl
from tdsl import cli
from tdsl.runtime import settings

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def run_python(code, module, number):
    named = re.match(r"# (\w+\.py)\n", code)
    path = Path(named[1] if named else f"block{number}.py").resolve()
    path.write_text(code, encoding="utf-8")
    exec(compile(code, str(path), "exec"), vars(module))


def run_commands(text):
    for line in re.findall(r"^\$ tdsl (.*)", text, re.MULTILINE):
        words = [
            str(ROOT / word) if word.startswith("examples/") else word
            for word in shlex.split(line, comments=True)
        ]
        result = CliRunner().invoke(cli.app, words)
        assert result.exit_code == 0, f"tdsl {line}\n{result.output}\n{result.exception!r}"


def check_names(text):
    for target in re.findall(r"^make ([a-z-]+)", text, re.MULTILINE):
        assert re.search(rf"^{target}:", (ROOT / "Makefile").read_text(), re.MULTILINE), target
    for path in re.findall(r"\b(?:examples|benchmarks|tests)/[\w/]+\.py", text):
        assert (ROOT / path).is_file(), path


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_code_block_runs(page, tmp_path, monkeypatch, own_primitives):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TDSL_TUNING_CACHE", str(tmp_path / "tuning_cache"))
    monkeypatch.syspath_prepend(tmp_path)
    module = types.ModuleType("page")
    monkeypatch.setitem(sys.modules, "page", module)
    text = page.read_text(encoding="utf-8")
    check_names(text)
    for number, (language, code) in enumerate(FENCE.findall(text)):
        if language == "python":
            run_python(code, module, number)
        elif language == "console":
            run_commands(code)
        elif language == "toml":
            Path("pyproject.toml").write_text(code, encoding="utf-8")
            settings.resolve()
            Path("pyproject.toml").unlink()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    links = re.findall(r"\]\((?!\w+:)([^)#]+)", FENCE.sub("", page.read_text(encoding="utf-8")))
    assert [link for link in links if not (page.parent / link).exists()] == []


@pytest.mark.parametrize(
    "name", ["tdsl", "tdsl.nn", "tdsl.random", "tdsl.optim", "tdsl.fp16", "tdsl.testing"]
)
def test_every_public_name_exists_and_is_in_the_api_page(name):
    module = importlib.import_module(name)
    documented = set(re.findall(r"`(?:\w+\.)?(\w+)", (ROOT / "docs" / "api.md").read_text(encoding="utf-8")))
    assert [public for public in module.__all__ if not hasattr(module, public)] == []
    assert set(module.__all__) - documented == set()


def test_every_operation_in_the_api_page_is_public():
    text = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
    operations = text[text.index("| Creation") : text.index("| Beyond the standard")]
    assert set(re.findall(r"`(\w+)`", operations)) <= set(tdsl.__all__)
