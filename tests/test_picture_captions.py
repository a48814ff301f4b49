"""A picture that is saved stands alone, and fits a page."""

import re
import xml.etree.ElementTree as ET

import pytest
import shrunken
import tiny
import torch
from conftest import program

import pathalg as pa
from pathalg.rendering.captions import plot_caption

SHIP = "She saw the {} ship. It was a green"


@pytest.mark.parametrize("analysis", [pa.nodes, pa.decode, pa.patch, lambda run: pa.evaluate(run, by="order")])
def test_a_plot_names_its_model_prompt_and_answer(analysis):
    run = pa.trace("two-layer", SHIP.format("green"), " ship", baseline=SHIP.format("small"))
    result = analysis(run, "1.5") if analysis is pa.patch else analysis(run)
    for caption in (True, False):
        words = " ".join(pa.render(result, caption=caption).get_supxlabel().split())
        assert [text in words for text in ("two-layer", SHIP.format("green"), '" small" for')] == [caption] * 3
        assert '" ship"' in words or not caption


def test_a_waterfall_has_each_rows_standard_error_and_names_no_one_rows_answer_as_all_rows():
    rows = [([3, 7, 2], 5, [3, 8, 2]), ([4, 7, 9], 6, [4, 1, 9]), ([9, 2, 2], 7, [9, 5, 2])]
    prompts, targets, baselines = map(list, zip(*rows, strict=True))
    ranking = pa.rank(pa.trace(tiny.model("gpt2"), prompts, targets, 1, baselines), top=3)
    alone = [pa.trace(tiny.model("gpt2"), prompt, target, 1, baseline) for prompt, target, baseline in rows]
    expected = [float(torch.tensor([pa.evaluate(run, row) for run in alone]).std()) / 3**0.5 for row in ranking]
    figure = pa.render(ranking, view="waterfall")
    whiskers = figure.axes[0].collections[0].get_segments()
    assert [(right - left) / 2 for (left, _), (right, _) in whiskers] == pytest.approx(expected, rel=1e-4)
    assert "each row's target" in figure.get_supxlabel()


@pytest.mark.parametrize("pattern", ["... 8.6 9.9:q", "0.1 m1 2.2 3.0 m4 5.5 6.9 7.3 8.6 9.9 10.7 11.10"])
def test_gpt2s_architecture_fits_a_page(pattern, tmp_path):
    program("dot")
    pa.render(pa.expand("12x12+mlp", pattern, rule="contrast"), tmp_path / "a.svg")
    _, _, width, height = map(float, ET.parse(tmp_path / "a.svg").getroot().get("viewBox").split())
    assert 13 * min(7.5 * 72 / width, 10 * 72 / height) >= 9  # a name's size in points, on 7.5 by 10 inches


def test_a_target_of_several_bytes_is_named_by_its_character():
    assert pa.trace("two-layer", "猫猫", "猫").question.target == '"猫"'


def test_a_long_prompts_caption_starts_with_a_whole_word():
    for pad in range(6):
        prompt = "She saw the extraordinary ship. " * 5 + "a " * pad + "It was"
        (shown,) = re.findall('"…(.*)"', plot_caption(pa.nodes(pa.trace("two-layer", prompt), top=1), "")[0])
        assert prompt.endswith(shown)
        assert shown.startswith(" ")


def test_an_architecture_says_how_many_experts_a_mixture_has():
    assert "m1: 6 experts" in pa.render(pa.load(shrunken.oracle("mixtral"))).source
