"""The page's main uses once more, in Firefox. Playwright drives only its own build of that, so Marionette does here."""

import json
import subprocess
import xml.etree.ElementTree as ET

import pytest
import tiny
import torch
from conftest import program
from marionette_driver import Wait
from marionette_driver.keys import Keys
from marionette_driver.marionette import Marionette
from matplotlib.image import imread
from page import BASELINE, MODEL, PROMPT, pair, shown, usual_page

import pathalg as pa

pytestmark = pytest.mark.xdist_group("page")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("firefox")


@pytest.fixture(scope="module")
def firefox(folder):
    """It has a profile of its own, in which it writes the port that it chose."""
    settings = {"marionette.port": 0, "browser.download.folderList": 2, "browser.download.dir": str(folder)}
    (folder / "user.js").write_text("".join(f'user_pref("{k}", {json.dumps(v)});\n' for k, v in settings.items()))
    command = [program("firefox", "firefox-esr"), "--headless", "--marionette", "--no-remote", "--profile", folder]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            (folder / "page.html").write_text(usual_page().html, "utf-8")
            port = Wait(None, 60, ignored_exceptions=OSError).until(
                lambda _: (folder / "MarionetteActivePort").read_text()
            )
            browser = Marionette(port=int(port))
            browser.start_session()
            yield browser
            browser.delete_session()
        finally:
            process.kill()


@pytest.fixture
def page(firefox, folder):
    firefox.set_window_rect(width=1366, height=850)
    firefox.navigate("about:blank")
    firefox.navigate((folder / "page.html").as_uri())
    return firefox


def find(page, selector):
    return page.find_element("css selector", selector)


def click(page, selector):
    """With the mouse, since WebDriver's own click cannot reach a table's row or a part of a picture."""
    element = find(page, selector)
    page.execute_script("arguments[0].scrollIntoView({block: 'center'})", [element])
    page.execute_script("scrollBy(0, arguments[0].getBoundingClientRect().top - innerHeight / 4)", [element])
    page.actions.sequence("pointer", "mouse", {"pointerType": "mouse"}).click(element).perform()


def texts(page, selector):
    return page.execute_script(
        "return [...document.querySelectorAll(arguments[0])].map(e => e.textContent)", [selector]
    )


def figures(page, selector):
    return [float(text.replace("−", "-") or 0) for text in texts(page, selector)]


@pytest.mark.parametrize("width", [1366, 500])  # Firefox's window goes no narrower
def test_the_explanation_opens_down_to_a_heads_attention(page, width):
    page.set_window_rect(width=width, height=850)
    explanation = pa.explain(pair())
    assert figures(page, "#routes td.value") == shown([*(r.value for r in explanation.routes), explanation.remainder])
    assert page.execute_script("return document.documentElement.scrollWidth <= innerWidth")
    i, group = next((i, group) for i, group in enumerate(explanation.groups) if group.attends)
    click(page, f"#g{i}")
    assert texts(page, "#members code") == group.members
    click(page, "#members tbody tr")
    assert figures(page, "#detail .figure") == shown([pa.evaluate(pair(), f"through {group.members[0]}")])
    layer, head = map(int, group.members[0].split("."))
    query = int(find(page, ".attention").get_attribute("data-query"))
    patterns = tiny.oracle(MODEL)(torch.tensor([PROMPT, BASELINE]), output_attentions=True).attentions
    expected = patterns[layer][:, head, query, : query + 1].flatten().tolist()
    assert figures(page, ".attention .strip small")[: len(expected)] == pytest.approx(expected, abs=0.0051)


def test_the_paths_are_filtered_chosen_by_key_and_kept_over_a_reload(page):
    ranking = pa.rank(pair(), top=40)
    click(page, "#to-paths")
    assert figures(page, "#paths td.value") == shown(row.value for row in ranking)
    click(page, "#paths tbody tr")
    page.get_active_element().send_keys(Keys.ARROW_DOWN)
    page.refresh()
    assert texts(page, "#paths [aria-selected=true] .path") == [str(ranking[1].path)]
    find(page, "#search").send_keys("m0")
    assert texts(page, "#paths .path") == [str(row.path) for row in ranking if "m0" in str(row.path).split()]


def test_the_diagram_zooms_and_is_saved(page, folder):
    click(page, "#to-paths")
    opening = find(page, "#stage .node text").rect["width"]
    click(page, "#zoom-in")
    Wait(page).until(lambda _: find(page, "#stage .node text").rect["width"] > 1.2 * opening)

    def saved(ending):
        click(page, f"#save-{ending}")
        return Wait(page, 20).until(lambda _: next((f for f in folder.glob(f"*.{ending}") if f.stat().st_size), None))

    svg = ET.parse(saved("svg")).getroot()
    assert {text.text for text in svg.iterfind(".//{*}text")} > set(texts(page, "#stage text"))
    assert imread(saved("png")).shape[1] == pytest.approx(3 * float(svg.get("width")), abs=3)
