"""The manual's examples run, and print what the manual shows."""

import os
import re
import runpy
import shlex
from pathlib import Path

import pytest
from conftest import ROOT, hub_model

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")), *sorted((ROOT / "models").glob("*.md"))]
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


@pytest.mark.xdist_group("hub")
@pytest.mark.parametrize(
    "page", [page for page in PAGES if re.search("```(python|console)", page.read_text())], ids=lambda page: page.name
)
def test_examples(page, cli, capsys):
    names, printed = {}, ""
    for kind, block in re.findall(r"```(python|console|text)\n(.*?)```", page.read_text(), re.DOTALL):
        if "gpt2" in block:
            hub_model("gpt2")
        if kind == "python":
            exec(block, names)
            printed = capsys.readouterr().out
        elif kind == "text":
            assert_shows(block, printed)
        for command, shown in re.findall(r"^\$ (.*)\n((?:[^$].*\n|\n)*)", block.replace("\\\n", ""), re.MULTILINE):
            status, out, errors = cli(*shlex.split(command)[1:])
            assert status == (2 if "error:" in shown else 0), errors
            assert_shows(shown, errors + out)


@pytest.mark.parametrize(
    "page", [*PAGES, ROOT / "renderings" / "README.md"], ids=lambda page: str(page.relative_to(ROOT))
)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert os.path.exists(target)
        assert not anchor or re.search(rf"^#+ `?{anchor.replace('-', '.')}`?$", target.read_text(), re.I | re.M), anchor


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
