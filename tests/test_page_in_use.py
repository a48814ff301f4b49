"""Using the page of `report`, in Chromium: zooming, the keyboard, saving, copying, printing and contrast."""

import html
import io
import subprocess
import xml.etree.ElementTree as ET

import pytest
import tiny
from conftest import LAPTOP, PHONE, program
from matplotlib.image import imread
from page import (
    BASELINE,
    MODEL,
    PROMPT,
    assert_is_readable,
    both_widths,
    figures,
    pair,
    rows,
    shown,
    texts,
    usual_page,
)

import pathalg as pa
from pathalg.rendering.style import NEGATIVE, POSITIVE

pytestmark = pytest.mark.xdist_group("page")


@both_widths
def test_a_crowded_diagram_stays_readable_zooms_and_lets_the_page_scroll(visit, size):
    page = visit(pa.report(pair(), top=40, positions=True, groups=1).html, size, "#view=paths&drawn=40")

    def letters():
        return page.locator("#stage .node text").first.evaluate("text => 13 * text.getScreenCTM().a")

    opening = letters()
    assert opening >= 11
    assert page.locator("#viewport").bounding_box()["height"] > 300
    assert (
        page.locator("#viewport, #stage").evaluate_all("all => all.map(e => getComputedStyle(e).touchAction)")
        == ["auto"] * 2
    )
    page.click("#zoom-in")
    assert letters() > 1.2 * opening
    page.click("#fit")
    assert page.locator("#viewport").evaluate("v => v.scrollWidth <= v.clientWidth")
    assert page.locator("#paths td.words").first.bounding_box()["width"] > 150


@both_widths
def test_long_names_leave_room_for_all_else(visit, size):
    names = {"negative name mover heads": "2._", "S-inhibition and other long-named heads": "1._", "early": "m0"}
    page = visit(pa.report(pair(), top=5, names=names).html, size)
    assert min(box.bounding_box()["width"] for box in page.locator("#groups td.words").all()) > 150
    assert_is_readable(page)
    rows(page, "routes").first.click()
    box = page.locator("#detail").bounding_box()
    assert 0 <= box["x"] < box["x"] + box["width"] <= size["width"]
    assert 0 <= box["y"] < box["y"] + box["height"] <= size["height"] + 1
    assert_is_readable(page)


@both_widths
def test_choosing_a_row_moves_nothing(visit, size):
    page = visit(usual_page().html, size, "#view=paths")
    for i in (2, 25):
        row = rows(page, "paths").nth(i)
        row.evaluate("row => row.scrollIntoView({block: 'start'})")
        before = row.bounding_box()
        row.dblclick()
        assert (row.bounding_box(), row.get_attribute("aria-selected")) == (before, "true")


def test_the_keyboard_goes_down_and_back_up_and_a_reload_keeps_the_place(visit):
    page, explanation = visit(usual_page().html), pa.explain(pair())
    group = next(i for i, group in enumerate(explanation.groups) if group.has_heads)
    for key in ["ArrowDown"] * (group + 2) + ["ArrowUp"]:
        page.keyboard.press(key)
    assert rows(page, "groups").nth(group).get_attribute("aria-selected") == "true"
    headings = [texts(page, "#detail h2")]
    page.keyboard.press("Enter")  # into the group's members
    page.keyboard.press("Enter")  # into its first head
    headings.append(texts(page, "#detail h2"))
    assert headings[1][0].startswith(explanation.groups[group].members[0])
    page.get_by_role("button", name="Show the largest").press("Enter")
    rows(page, "paths").first.press("Enter")
    opened = page.inner_text("main")
    page.keyboard.press("ArrowDown")
    page.wait_for_function("() => document.getElementById('detail').scrollTop > 0")
    page.reload()
    assert page.inner_text("main") == opened
    for heading in headings[::-1]:
        page.keyboard.press("Escape")
        assert (texts(page, "#detail h2"), page.locator("#groups").count()) == (heading, 1)
    page.go_back()
    assert texts(page, "#detail h2") == headings[1]
    page.click("#reset")
    assert (texts(page, "[aria-selected=true]"), texts(page, "#detail h2")) == ([], ["How to read this"])
    page.locator("#g0").press("Enter")
    assert page.evaluate("document.activeElement.id") == "g0"
    page.keyboard.press("/")
    page.keyboard.type("m0")
    assert page.input_value("#search") == "m0"


def test_every_route_lights_a_way_from_the_input_to_the_logits(visit):
    page = visit(usual_page().html)
    for i, route in enumerate(pa.explain(pair()).routes):
        rows(page, "routes").nth(i).click()
        assert page.locator("#stage .node.chosen").count() == len(route.groups)
        assert page.locator("#stage .edge:not(.faded), #stage .hop").count() >= len(route.groups) + 1


@pytest.mark.parametrize(("target", "versus"), [(5, 1), (1, 5)])
def test_a_colour_is_the_sign_of_a_value_whatever_the_sign_of_the_effect(visit, target, versus):
    run = pa.trace(tiny.model(MODEL), PROMPT, target, versus, BASELINE)
    page = visit(pa.report(run, top=2).html)
    for i, group in enumerate(pa.explain(run).groups):
        assert page.locator(f"#g{i} path").first.get_attribute("stroke") == (NEGATIVE if group.value < 0 else POSITIVE)
        assert rows(page, "groups").nth(i).locator(".lowers").count() == (group.value < 0)
    for arrow in page.locator("#stage .edge").all():
        is_negative = ": −" in arrow.get_attribute("aria-label")
        assert arrow.locator("path").first.get_attribute("stroke") == (NEGATIVE if is_negative else POSITIVE)


def test_an_address_that_names_nothing_opens_the_page(visit):
    page = visit(usual_page().html, address="#view=x&route=99&group=length&node=constructor&row=7&path=y&drawn=-3")
    assert texts(page, "#detail h2") == ["How to read this"]


def saved(page, folder, ending):
    with page.expect_download() as saving:
        page.click(f"#save-{ending}")
    saving.value.save_as(folder / f"a.{ending}")
    return folder / f"a.{ending}"


@pytest.mark.parametrize(("view", "table"), [("explanation", "routes"), ("paths", "paths")])
def test_a_saved_picture_stands_alone_and_keeps_its_highlight_outside_a_browser(visit, tmp_path, view, table):
    def coloured(pixels):
        return int((abs(pixels[..., 2] - pixels[..., 0]) > 0.35).sum())

    def rendered():
        drawn = subprocess.run([program("rsvg-convert"), saved(page, tmp_path, "svg")], capture_output=True, check=True)
        return imread(io.BytesIO(drawn.stdout))

    page = visit(usual_page().html, address=f"#view={view}", theme="dark")
    plain = rendered()
    rows(page, table).nth(1).click()
    lit, pixels = rendered(), imread(saved(page, tmp_path, "png"))
    assert 0 < coloured(lit) < 0.7 * coloured(plain)
    assert coloured(pixels) == pytest.approx(9 * coloured(lit), rel=0.35)
    assert (pixels[0, 0].min(), lit[0, 0].min()) == (1, 1)
    words = [text.text for text in ET.parse(tmp_path / "a.svg").iterfind(".//{*}text")]
    assert set(texts(page, "#stage text")) < set(words)
    expected = [pair().question.model, "prompt: <3><7><2><9><4><7>", "baseline: <3><7><5>", "Lit: ", "raises the score"]
    assert [text for text in expected if text not in "".join(words)] == []


def test_a_pattern_and_a_command_are_copied(visit):
    page = visit(usual_page().html, address="#route=0")
    page.get_by_role("button", name="Copy the pattern").click()
    assert page.evaluate("navigator.clipboard.readText()") == pa.explain(pair()).routes[0].pattern
    page.get_by_role("button", name="Copy the command").first.click()
    assert page.evaluate("navigator.clipboard.readText()") == "pa.explain(run, check=True)"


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


@pytest.mark.parametrize(("size", "theme"), [(LAPTOP, "light"), (PHONE, "dark")], ids=["light", "dark"])
def test_all_text_has_a_contrast_of_four_and_a_half(visit, size, theme):
    page = visit(usual_page().html, size, theme=theme)
    paper = "getComputedStyle(document.body).backgroundColor == 'rgb(255, 255, 255)'"
    for is_light in (theme == "light", theme == "dark"):
        assert page.evaluate(paper) == is_light
        page.click("#theme")
    steps = [rows(page, "routes").first, page.locator("#to-paths"), rows(page, "paths").filter(has_text=":").first]
    for step in (page.locator("h1"), *steps, page.locator("#to-glossary")):
        step.click()
        contrast, text = page.evaluate(LEAST_CONTRAST)
        assert contrast >= 4.5, text
    assert {"value", "baseline", "↑, ↓", "arrow, q +55%", "patch", "@10, @-1"} <= {*texts(page, "#glossary dt")}


def test_a_notebook_shows_the_same_page_as_the_file(visit, tmp_path):
    written = pa.report(pair(), tmp_path / "a.html")
    assert (tmp_path / "a.html").read_text("utf-8") == written.html
    assert html.escape(written.html) in written._repr_html_()
    assert written.html.count("Permission is hereby granted") == 1
    frame = visit(written._repr_html_(), {"width": 900, "height": 800}).frame_locator("iframe")
    rows(frame, "routes").first.click()
    assert figures(frame, "#detail .figure") == shown([pa.explain(pair()).routes[0].value])


@pytest.mark.parametrize(("options", "says"), [({"top": 301}, "300"), ({"names": {"a": "9.9"}}, "no head 9.9")])
def test_bad_input_writes_nothing(tmp_path, options, says):
    with pytest.raises(pa.PathalgError, match=says):
        pa.report(pair(), tmp_path / "a.html", **options)
    assert list(tmp_path.iterdir()) == []
