"""Using the page of `report`, in Chromium: zooming, the keyboard, saving, copying, printing and contrast."""

import csv
import html
import json
import shlex
import xml.etree.ElementTree as ET

import pytest
from matplotlib.image import imread
from page import (
    both_widths,
    figures,
    pair,
    rows,
    settle,
    shown,
    texts,
    usual_page,
)

import pathalg as pa

pytestmark = pytest.mark.xdist_group("page")


@both_widths
def test_a_crowded_diagram_stays_readable_and_zooms(visit, size):
    page = visit(pa.report(pair(), top=120, positions=True).html, size, "#view=paths&drawn=120")

    def letters():
        settle(page)
        label = page.locator("#stage .node text").first
        return label.bounding_box()["width"] / label.evaluate("text => text.getBBox().width") * 13

    opening = letters()
    assert opening >= 10.5
    assert page.locator("#cropped").is_visible()
    page.click("#zoom-in")
    assert letters() > 1.2 * opening
    page.click("#fit")
    assert letters() < opening
    assert page.locator("#paths td.words").first.bounding_box()["width"] > 180


@both_widths
def test_choosing_a_row_moves_nothing(visit, size):
    page = visit(usual_page().html, size, "#view=paths")
    for i in (2, 25):
        row = rows(page, "paths").nth(i)
        row.evaluate("row => row.scrollIntoView({block: 'start'})")
        before = row.bounding_box()
        row.dblclick()
        settle(page)
        assert (row.bounding_box(), row.get_attribute("aria-selected")) == (before, "true")


def test_the_keyboard_goes_down_and_back_up_and_a_reload_keeps_the_place(visit):
    page = visit(usual_page().html)
    for key in ("ArrowDown", "ArrowDown", "ArrowUp"):
        page.keyboard.press(key)
    assert rows(page, "routes").first.get_attribute("aria-selected") == "true"
    crossed = pa.explain(pair()).routes[0].groups
    assert texts(page, "#groups .related .chip") == crossed
    assert page.locator("#stage .node[role=button]:not(.faded)").count() == len(crossed)

    path = texts(page, "#route-paths .path")[0]
    page.keyboard.press("Enter")
    page.keyboard.press("Enter")
    opened = page.inner_text("main")
    assert texts(page, "#paths [aria-selected=true] .path") == [path]
    page.reload()
    assert page.inner_text("main") == opened
    page.go_back()
    assert texts(page, "#route-paths .path")[0] == path
    page.go_forward()
    for _ in range(3):
        page.keyboard.press("Escape")
    assert (texts(page, "[aria-selected=true]"), texts(page, "#detail h2")) == ([], ["How to read this"])
    page.keyboard.press("/")
    page.keyboard.type("m0")
    assert page.input_value("#search") == "m0"


def test_an_address_that_names_nothing_opens_the_page(visit):
    page = visit(usual_page().html, address="#view=x&route=99&group=length&node=constructor&row=7&path=y&drawn=-3")
    assert texts(page, "#detail h2") == ["How to read this"]


@pytest.mark.parametrize("view", ["route=0", "view=paths"])
def test_the_view_is_saved_as_svg_and_png(visit, tmp_path, view):
    page = visit(usual_page().html, address=f"#{view}")
    for ending in ("svg", "png"):
        with page.expect_download() as saving:
            page.click(f"#save-{ending}")
        saving.value.save_as(tmp_path / f"a.{ending}")
    svg, pixels = ET.parse(tmp_path / "a.svg").getroot(), imread(tmp_path / "a.png")
    assert [text.text for text in svg.iterfind(".//{*}text")] == texts(page, "#stage text")
    assert pixels.shape[1] == pytest.approx(3 * float(svg.get("width")), abs=3)
    assert pixels[..., 3].min() == 1
    assert ((pixels[..., 2] - pixels[..., 0]) > 0.3).mean() > 0.001  # blue edges


def test_the_commands_page_copies_a_pattern_and_a_command_that_runs(visit, cli, tmp_path):
    with open("rows.csv", "w", newline="") as file:
        pairs = [("A B C A", "D B C A", "B"), ("E C D F C", "E G D F C", "D")]
        csv.writer(file).writerows([("prompt", "baseline", "it's"), *pairs])
    asked = ["--data", "rows.csv", "--column", "target=it's", "--measure", "logprob"]
    status, _, errors = cli("report", "induction", *asked, "--named-positions", "--name", "copiers=1._", "--check")
    assert status == 0, errors
    page = visit((tmp_path / "report.html").read_text("utf-8"), address="#route=0")
    route = json.loads(cli("explain", "induction", *asked, "--name", "copiers=1._", "--json")[1])["routes"][0]
    page.get_by_role("button", name="Copy the pattern").click()
    assert page.evaluate("navigator.clipboard.readText()") == route["pattern"]
    page.get_by_role("button", name="Copy the command").click()
    ranking = json.loads(cli(*shlex.split(page.evaluate("navigator.clipboard.readText()"))[1:], "--json")[1])
    assert figures(page, "#detail .figure") == shown([ranking["total"]])


def test_printing_keeps_every_row_and_the_shading(visit):
    page = visit(usual_page().html, address="#view=paths")
    rows(page, "paths").filter(has_text=":").first.click()
    page.emulate_media(media="print")
    clipped = """[...document.querySelectorAll('main, main *')].filter(
        (e) => getComputedStyle(e).overflowY != 'visible' && e.clientHeight && e.scrollHeight > e.clientHeight + 1)"""
    assert page.evaluate(f"{clipped}.map((e) => e.id || e.tagName)") == []
    assert page.locator(".token").first.evaluate("e => getComputedStyle(e).printColorAdjust") == "exact"
    assert page.locator("#glossary-in-print").is_visible()


LEAST_CONTRAST = """() => {
  const pen = document.createElement("canvas").getContext("2d", {willReadFrequently: true});
  const light = (colours) => {
    for (const colour of ["#fff", ...colours]) { pen.fillStyle = colour; pen.fillRect(0, 0, 1, 1); }
    const [r, g, b] = [...pen.getImageData(0, 0, 1, 1).data].map((c) => c / 255)
      .map((c) => (c <= 0.04045 ? c / 12.92 : ((c + 0.055) / 1.055) ** 2.4));
    return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
  };
  const hasText = (e) => e.checkVisibility() && [...e.childNodes].some((n) => n.nodeType == 3 && n.data.trim());
  return [...document.querySelectorAll("body *")].filter(hasText).map((e) => {
    const behind = [];
    for (let above = e; above; above = above.parentElement) behind.unshift(getComputedStyle(above).backgroundColor);
    const box = e.closest("g.node")?.querySelector("rect, path, polygon");
    if (box && getComputedStyle(box).fill != "none") behind.push(getComputedStyle(box).fill);
    const [a, b] = [light(behind), light([...behind, getComputedStyle(e)[e.closest("svg") ? "fill" : "color"]])];
    return [Math.max(a / b, b / a), e.textContent];
  }).sort((a, b) => a[0] - b[0])[0];
}"""


@both_widths
def test_all_text_has_a_contrast_of_four_and_a_half(visit, size):
    page = visit(usual_page().html, size)
    steps = [rows(page, "routes").first, page.locator("#to-paths"), rows(page, "paths").filter(has_text=":").first]
    for step in (*steps, page.locator("#to-glossary")):
        step.click()
        contrast, text = page.evaluate(LEAST_CONTRAST)
        assert contrast >= 4.5, text
    assert {"value", "order", "patch", "restore", "formula", "@10, @-1"} <= {*texts(page, "#glossary dt")}


def test_a_notebook_shows_the_same_page_as_the_file(visit, tmp_path):
    written = pa.report(pair(), tmp_path / "a.html")
    assert (tmp_path / "a.html").read_text("utf-8") == written.html
    assert html.escape(written.html) in written._repr_html_()
    assert written.html.count("Permission is hereby granted") == 2
    frame = visit(written._repr_html_(), {"width": 900, "height": 800}).frame_locator("iframe")
    rows(frame, "routes").first.click()
    assert figures(frame, "#detail .figure") == shown([pa.explain(pair()).routes[0].value])


@pytest.mark.parametrize(("options", "says"), [({"top": 301}, "300"), ({"names": {"a": "9.9"}}, "no head 9.9")])
def test_bad_input_writes_nothing(tmp_path, options, says):
    with pytest.raises(pa.PathalgError, match=says):
        pa.report(pair(), tmp_path / "a.html", **options)
    assert list(tmp_path.iterdir()) == []
