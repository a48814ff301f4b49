"""The page that the browser tests open, and ways to read what it shows."""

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


def settle(page):
    """Zooming and panning take effect in the next frames."""
    page.evaluate("async () => { for (let i = 0; i < 3; i++) await new Promise(requestAnimationFrame) }")


def assert_attention_is_the_models(page, runs):
    blocks = page.locator(".attention").all()
    assert blocks
    for block in blocks:
        (layer, head), query = map(int, block.get_attribute("data-head").split(".")), block.get_attribute("data-query")
        for ids, strip in zip(runs, block.locator(".strip").all(), strict=True):
            patterns = tiny.oracle(MODEL)(torch.tensor([ids]), output_attentions=True).attentions
            expected = patterns[layer][0, head, int(query), : int(query) + 1].tolist()
            assert [float(text or 0) for text in texts(strip, "small")] == pytest.approx(expected, abs=0.0051)
