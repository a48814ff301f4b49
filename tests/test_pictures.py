import os
import re
import sys
import xml.etree.ElementTree as ET
from functools import cache

import graphviz
import pytest
import tiny
import tokenizers
from conftest import program

import pathalg as pa
from pathalg.text import visible

HOSTILE = [
    "\\",
    "\\N",
    "<s>",
    "&lt;",
    "a:b",
    "</script>",
    "<img src=x>",
    "\n",
    "\0",
    "\x1b[31m",
    '"',
    "$x^$",
    "{{data}}",
    "=1+1",
    "日本",
]


@cache
def hostile_model():
    words = {token: i for i, token in enumerate([*HOSTILE, *"abcde"])}
    return pa.load(tiny.oracle("gpt2"), tokenizer=tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "a")))


def hostile_run(baseline=(19,) * 15):
    return pa.trace(hostile_model(), range(15), 5, 1, baseline)


def svg_text(file):
    return ["".join(element.itertext()) for element in ET.parse(file).iter("{http://www.w3.org/2000/svg}text")]


@pytest.fixture(params=["dot", "the draw extra"])
def layout(request, monkeypatch):
    program("dot") if request.param == "dot" else monkeypatch.setenv("PATH", "")


@pytest.mark.usefixtures("layout")
def test_tokens_and_names_stay_text_in_a_diagram(tmp_path):
    ranking = pa.rank(hostile_run(), "tok 0.0:v", 15, positions=True)
    pa.render(ranking, tmp_path / "a.svg", names={"<b>&amp;\\N": "0.0"})
    assert {*map(visible, HOSTILE), "<b>&amp;\\N"} <= set(svg_text(tmp_path / "a.svg"))


def test_tokens_stay_text_in_plots_tables_and_csv(tmp_path):
    pa.render(pa.attention(hostile_model(), "0.0", range(15)), tmp_path / "a.svg")
    assert set(map(visible, HOSTILE[:-1])) <= set(svg_text(tmp_path / "a.svg"))
    result = pa.evaluate(hostile_run(), by="token")
    assert all(visible(token) in str(result) for token in HOSTILE)
    assert str(result).replace("\n", "").isprintable()
    assert "<img" not in result._repr_html_()
    pa.bigrams(hostile_model(), 13).save(tmp_path / "a.csv")
    assert (tmp_path / "a.csv").read_text().splitlines()[1].startswith('"\'=1+1"')


@pytest.mark.usefixtures("layout")
@pytest.mark.parametrize(
    ("ending", "start"), [("png", b"\x89PNG"), ("pdf", b"%PDF"), ("svg", b"<?xml"), ("dot", b"digraph")]
)
def test_every_diagram_in_every_file_type(ending, start, tmp_path):
    run = pa.trace("induction", "A B C A", "B", baseline="D B C A")
    things = [(pa.load("3x2+mlp"), None), (pa.expand("2x2"), "expansion"), (pa.rank(run, positions=True), None)]
    for thing, view in [*things, (pa.circuit(run), None), (pa.composition("induction"), None)]:
        assert isinstance(pa.render(thing, tmp_path / f"a.{ending}", view=view), graphviz.Digraph)
        assert (tmp_path / f"a.{ending}").read_bytes().startswith(start)


def test_with_no_graphviz_the_dot_file_is_written(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.setitem(sys.modules, "pygraphviz", None)
    with pytest.warns(pa.PathalgWarning, match=r"pathalg\[draw\]"):
        pa.render(pa.load("2x2"), tmp_path / "a.svg")
    assert os.listdir(tmp_path) == ["a.dot"]
    (tmp_path / "a.dot").write_text("my own work")
    with pytest.raises(pa.PathalgError, match="install Graphviz"):
        pa.render(pa.load("2x2"), tmp_path / "a.svg")
    assert (tmp_path / "a.dot").read_text() == "my own work"


def test_edges_show_their_sign_port_and_size():
    ranking = pa.rank(pa.trace(tiny.model("gpt2"), tiny.IDS, 3, baseline=tiny.OTHER), "0._", 6)
    lines = pa.render(ranking).source.splitlines()
    widths = []
    for row in ranking:
        (line,) = (line for line in lines if f'tooltip="tok to {row.path.steps[0]}"' in line)
        assert ("dashed" in line) == (row.value < 0)
        assert f'headport="{row.path.steps[0].port}:s"' in line
        widths.append(float(line.split("penwidth=")[1].split()[0]))
    assert widths == sorted(widths, reverse=True)
    assert widths[0] > widths[-1]


def test_a_deep_model_folds_and_lights_only_the_set():
    source = pa.render(pa.expand("80x4", "40.2")).source
    assert "layers L = 0 to 39" in source
    assert set(re.findall(r'BGCOLOR="#cfe5f7"[^>]*><FONT[^>]*>([^<]*)', source)) == {"tok", "40.2", "logits"}


def test_a_failed_write_leaves_the_old_file(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    (tmp_path / "a.dot").write_text("old")
    monkeypatch.setattr("pathlib.Path.replace", full)
    with pytest.raises(pa.PathalgError, match="No space"):
        pa.render(pa.load("2x2"), tmp_path / "a.dot")
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {"a.dot": "old"}


def test_things_display_in_a_notebook():
    paths = pa.expand("2x2")
    assert "<svg" in pa.load("2x2")._repr_svg_()
    assert paths._repr_latex_().startswith("\\begin{align*}")
    assert next(iter(paths))._repr_latex_() == "$\\mathrm{Id} \\otimes (W_{U} W_{E})$"
    assert pa.rank(hostile_run(), top=3)._repr_html_().count("<tr>") == 4


@pytest.mark.parametrize("positions", [False, True])
def test_the_report_in_a_browser(tmp_path, positions):
    from playwright.sync_api import sync_playwright

    chromium, run = program("chromium", "chromium-browser", "google-chrome"), hostile_run()
    pa.report(run, tmp_path / "a.html", top=30, positions=positions)
    ranking = pa.rank(run, top=30, positions=positions)
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium).new_page(offline=True)
        faults, requests = [], []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("request", lambda request: requests.append(request.url))
        page.goto((tmp_path / "a.html").as_uri())
        assert page.locator("tbody td:last-child").all_inner_texts() == [str(row.path) for row in ranking]

        at, row = next((i, row) for i, row in enumerate(ranking) if row.path.order)
        page.locator("tbody tr").nth(at).click()
        assert page.locator("#diagram .edge.lit").count() == len(row.path.nodes)
        assert f"{row.value:+.4f}" in page.inner_text("#detail h2")
        assert page.locator(".formula sup").count() == len(row.path.steps)
        assert page.locator(".strip").first.locator(".token").all_text_contents() == list(map(visible, HOSTILE))

        page.locator("tbody tr").nth(at).click()
        page.locator("#slider").fill("1")
        assert page.locator("#diagram .edge[id^=e]:not([id^=edge]):not(.hidden)").count() == len(ranking[0].path.nodes)
        page.get_by_role("button", name="value").click()
        assert page.locator("tbody td:last-child").first.inner_text() == str(min(ranking, key=lambda r: r.value).path)
        assert (faults, len(requests), page.locator("img").count()) == ([], 1, 0)
