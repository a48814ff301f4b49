"""The manual's examples run, and print what the manual shows."""

import copy
import inspect
import os
import re
import runpy
import shlex
import warnings
from itertools import pairwise
from pathlib import Path

import nbclient
import nbformat
import pytest
import typer
from conftest import ROOT, hub_model

import pathalg as pa
from pathalg.cli.main import app

FOLDERS = (".", "docs", "examples", "benchmarks", "models", "renderings")
PAGES = [page for folder in FOLDERS for page in sorted((ROOT / folder).glob("*.md"))]
HUB_MODELS = ("gpt2", "EleutherAI/pythia-70m", "HuggingFaceTB/SmolLM2-135M-Instruct")
NUMBER = r"(?<![\w.])[+-]?\d+\.\d{3,}(?:e[+-]\d+)?|[+-]?\d\.\d\de-\d+"


def alike(shown, printed):
    """The same words, and the same numbers to 2e-3, since processors round differently."""
    if re.sub(NUMBER, "#", shown).split() != re.sub(NUMBER, "#", printed).split():
        return False
    ours, theirs = (list(map(float, re.findall(NUMBER, line))) for line in (shown, printed))
    return ours == pytest.approx(theirs, abs=2e-3)


def assert_shows(shown, printed):
    """A line of `…` stands for lines that are left out."""
    lines = iter(printed.splitlines())
    for line in filter(lambda line: line.strip() not in ("", "…"), shown.splitlines()):
        assert any(alike(line, other) for other in lines), f"{line!r} is not in:\n{printed}"


def assert_warnings_are_shown(shown, printed):
    assert shown.count("warning:") == printed.count("warning:"), printed


def run_python(block, names, capsys):
    """What a block prints, after its warnings as the command would print them."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", pa.PathalgWarning)
        exec(block, names)
    ours = [f"warning: {warning.message}\n" for warning in caught if warning.category is pa.PathalgWarning]
    return "".join(ours) + capsys.readouterr().out


def run_console(block, cli):
    """`cat FILE` makes the file that it shows."""
    for command, shown in re.findall(r"^\$ (.*)\n((?:[^$\n].*\n|\n)*)", block.replace("\\\n", ""), re.MULTILINE):
        program, *arguments = shlex.split(command)
        if program == "cat":
            Path(*arguments).write_text(shown)
            continue
        status, out, errors = cli(*arguments)
        assert status == (2 if "error:" in shown else 0), errors
        assert_warnings_are_shown(shown, errors)
        assert_shows(shown, errors + out)


@pytest.mark.xdist_group("hub")
@pytest.mark.parametrize(
    "page", [page for page in PAGES if re.search("```(python|console)", page.read_text())], ids=lambda page: page.name
)
def test_examples(page, cli, capsys):
    """A text block shows what the Python block before it prints."""
    blocks, names = re.findall(r"```(python|console|text)\n(.*?)```", page.read_text(), re.DOTALL), {}
    for (kind, block), (next_kind, next_block) in pairwise([*blocks, ("", "")]):
        for name in HUB_MODELS:
            if name in block and kind != "text":
                hub_model(name)
        if kind == "python":
            shown, printed = next_block if next_kind == "text" else "", run_python(block, names, capsys)
            assert_warnings_are_shown(shown, printed)
            assert_shows(shown, printed)
        elif kind == "console":
            run_console(block, cli)


@pytest.mark.xdist_group("hub")
def test_the_tutorial_runs_and_shows_what_it_stores(tmp_path, monkeypatch):
    def printed(cell):
        return "".join(output.get("text", "") for output in cell.outputs if output.get("name") == "stdout")

    def pictures(cell):
        return [kind for output in cell.outputs for kind in output.get("data", ()) if kind.startswith("image/")]

    hub_model("gpt2")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    stored = nbformat.read(ROOT / "docs" / "tutorial.ipynb", 4)
    fresh = nbclient.execute(copy.deepcopy(stored), cwd=str(tmp_path))
    code = [pair for pair in zip(stored.cells, fresh.cells, strict=True) if pair[0].cell_type == "code"]
    assert sum(bool(pictures(cell)) for _, cell in code) >= 3
    for old, new in code:
        assert "PathalgWarning" not in str(new.outputs)
        assert pictures(old) == pictures(new)
        assert_shows(printed(old), printed(new))


@pytest.mark.parametrize(
    "page",
    [*PAGES, ROOT / "docs" / "tutorial.ipynb"],
    ids=lambda page: str(page.relative_to(ROOT)),
)
def test_links_lead_somewhere(page):
    text = page.read_text()
    links = re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text) + re.findall(r'<img src="([^"]*)"()', text)
    for file, anchor in links:
        target = page.parent / file if file else page
        assert os.path.exists(target)
        assert not anchor or re.search(rf"^#+ `?{anchor.replace('-', '.')}[`?]?$", target.read_text(), re.I | re.M), (
            anchor
        )


def test_the_references_build_with_every_function_and_command(tmp_path):
    runpy.run_path(str(ROOT / "docs" / "rebuild.py"))["build"](tmp_path)
    python, commands = ((tmp_path / name).read_text() for name in ("python.md", "commands.md"))
    functions = [name for name in pa.__all__ if inspect.isfunction(getattr(pa, name))]
    assert [name for name in functions if f"### `{name}`" not in python] == []
    assert [name for name in typer.main.get_command(app).commands if f"## `{name}`" not in commands] == []


def test_help_lists_every_command_under_a_job(cli):
    status, text, _ = cli("--help")
    listed = re.findall(r"^  (\w+)  ", text[text.index("Get started:") : text.index("Terms:")], re.MULTILINE)
    assert status == 0
    assert sorted(listed) == sorted(typer.main.get_command(app).commands)


GALLERY = [
    entry for entry in runpy.run_path(str(ROOT / "renderings" / "rebuild.py"))["GALLERY"] if "gpt2" not in entry.command
]


@pytest.mark.parametrize("entry", GALLERY, ids=lambda entry: entry.name)
def test_the_gallery_is_what_the_code_draws(entry, cli):
    status, text, _ = cli(*entry.arguments("a.dot" if entry.diagram else "a.svg"))
    assert status == 0
    for ending, made in [("txt", text), ("dot", Path("a.dot").read_text() if entry.diagram else "")]:
        file = ROOT / "renderings" / f"{entry.name}.{ending}"
        kept = file.read_text().splitlines() if made else []
        assert len(kept) == len(made.splitlines())
        assert [pair for pair in zip(kept, made.splitlines(), strict=True) if not alike(*pair)] == []
