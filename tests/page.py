"""The page that the browser tests open, and ways to read what it shows."""

from collections import Counter
from functools import cache

import pytest
import tiny
import torch
from conftest import LAPTOP, PHONE

import pathalg as pa

both_widths = pytest.mark.parametrize("size", [LAPTOP, PHONE], ids=["laptop", "phone"])
MODEL, PROMPT, BASELINE = "gpt2/deep", [3, 7, 2, 9, 4, 7], [3, 7, 5, 9, 4, 7]
ROUNDED = 0.00006  # figures are shown to four decimals


@cache
def pair():
    return pa.trace(tiny.model(MODEL), PROMPT, 5, 1, BASELINE)


@cache
def usual_page():
    return pa.report(pair(), check=True)


def texts(page, selector):
    return page.locator(selector).all_text_contents()


def figures(page, selector):
    return [float(text.replace("−", "-")) for text in texts(page, selector)]


def shown(values):
    return pytest.approx(list(values), abs=ROUNDED)


def signed(value):
    return f"{value:+.4f}".replace("-", "−")


def rows(page, table):
    return page.locator(f"#{table} tbody tr")


def percent(share):
    return pytest.approx(100 * share, abs=0.51)


def shares(page, selector):
    return [float(text.replace("−", "-").rstrip("%")) for text in texts(page, selector)]


def assert_is_readable(page):
    """No letter of the diagram is under 11 px or outside its frame, and nothing is wider than the screen."""
    sizes = "texts => texts.map(t => parseFloat(getComputedStyle(t).fontSize) * t.getScreenCTM().a)"
    assert min(page.locator("#stage text").evaluate_all(sizes)) >= 11
    assert page.locator("#viewport").evaluate(
        "v => [v.scrollWidth - v.clientWidth, v.scrollHeight - v.clientHeight]"
    ) == [0, 0]
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    assert page.locator("#detail, #lists").evaluate_all("panes => panes.every(p => p.scrollWidth <= p.clientWidth)")


# Opens everything in turn, and reads each command that is offered with the table above it, or else the main figure.
OFFERS = """() => {
  const offers = new Map();
  const read = (changes) => {
    choose(changes, true);
    for (const offer of document.querySelectorAll(".copyable.command")) {
      const above = offer.previousElementSibling.previousElementSibling;
      const command = offer.firstChild.textContent;
      const table = /explain[ (]/.test(command) ? byId("routes") : above?.matches("table") && above;
      const cells = (row) => [row.querySelector(".path, code")?.textContent, row.querySelector(".value").textContent];
      const figure = document.querySelector(".figure")?.textContent;
      offers.set(command, table ? [...table.tBodies[0].rows].map(cells) : figure);
    }
  };
  read({ view: "paths" });
  read({ view: "explanation" });
  for (const kind of ["route", "group", "arrow"]) explanation?.[`${kind}s`].forEach((_, i) => read({ [kind]: i }));
  for (const node of Object.keys(account.components)) read({ node });
  return [...offers];
}"""


def assert_offers_are_true(page, answer):
    """`answer` gives the JSON of what a command gives. The commands' kinds come back, with their numbers."""
    kinds = Counter()
    for command, above in page.evaluate(OFFERS):
        found = answer(command)
        kinds[found["kind"]] += 1
        if isinstance(above, str):
            if found["kind"] == "sum":
                assert [float(above.replace("−", "-"))] == shown([found["value"]]), command
            continue
        listed = next(found[key] for key in ("routes", "paths", "nodes") if key in found)
        assert [name for name, _ in above] == [row.get("path") or row.get("node") for row in listed], command
        assert [float(value.replace("−", "-")) for _, value in above] == shown(row["value"] for row in listed), command
    return kinds


def in_python(run, **names):
    def answer(command):
        result = eval(command, {"pa": pa, "run": run, **names})
        return {"kind": "sum", "value": result} if isinstance(result, float) else result.to_dict()

    return answer


def assert_attention_is_the_models(page, runs):
    blocks = page.locator(".attention").all()
    assert blocks
    for block in blocks:
        (layer, head), query = map(int, block.get_attribute("data-head").split(".")), block.get_attribute("data-query")
        for ids, strip in zip(runs, block.locator(".strip").all(), strict=True):
            patterns = tiny.oracle(MODEL)(torch.tensor([ids]), output_attentions=True).attentions
            expected = patterns[layer][0, head, int(query), : int(query) + 1].tolist()
            assert [float(text or 0) for text in texts(strip, "small")] == pytest.approx(expected, abs=0.0051)
