"""The page of models that have experts, routers, other mixers and gated heads, and of a change to a model."""

import pytest
import shrunken
import tiny
import torch
import two_models
from page import assert_is_readable, assert_offers_are_true, figures, in_python, rows, shown, signed, texts

import pathalg as pa

pytestmark = pytest.mark.xdist_group("page")


def test_experts_routers_mixers_and_gates_have_boxes_and_details(visit):
    run = pa.trace(shrunken.oracle("qwen3_next"), tiny.IDS[:6], 5, 1, tiny.OTHER[:6])
    page = visit(pa.report(run, paths="through m0.e_", top=6, groups=3).html)
    assert_is_readable(page)
    assert {"x", "r"} & set(texts(page, '#stage [data-name^="m0.e"] text'))
    expert = page.locator('#stage [data-name^="m0.e"]').first
    name = expert.get_attribute("data-name")
    expert.click()
    assert f"expert {name[-1]} of the mixture of layer 0" in page.inner_text("#detail h2")
    assert figures(page, "#detail .figure") == shown([pa.evaluate(run, f"through {name}")])
    page.locator("#detail").get_by_role("button", name="m0", exact=True).click()
    assert {text.partition("@")[0] for text in texts(page, "#ports code")} == {"m0:x", "m0:r"}
    assert all(text.startswith(("m0.e", "m0.shared")) for text in texts(page, "#parts code"))
    page.click("#reset")
    page.locator('#stage [data-name="s0"]').click()
    assert "the mixer of layer 0" in page.inner_text("#detail h2")
    assert assert_offers_are_true(page, in_python(run))["nodes"] > 3


def test_a_model_with_no_heads_has_a_page(visit):
    run = pa.trace(shrunken.oracle("mamba"), tiny.IDS[:6], 5, 1, tiny.OTHER[:6])
    page = visit(pa.report(run, top=3).html)
    assert figures(page, "#routes tbody td.value") == shown(route.value for route in pa.explain(run).routes)
    assert "mixer" in page.inner_text("#groups")
    assert_is_readable(page)


def test_an_ablation_shows_where_its_paths_start_and_the_attention_of_the_changed_model(visit):
    run = pa.trace(tiny.model("gpt2"), tiny.IDS, 5, 1, baseline_without="0.0,0.1")
    page = visit(pa.report(run, top=6, groups=2).html)
    assert "0.0, 0.1 zeroed" in page.inner_text("#other-model")
    sources = texts(page, "#sources code")
    assert sorted(sources) == ["d0.0", "d0.1"]
    assert figures(page, "#sources td.value") == shown(pa.evaluate(run, f"{source} ...") for source in sources)
    assert all(source in " ".join(texts(page, "#input text")) for source in sources)
    assert_is_readable(page)
    rows(page, "responders").filter(has_text="head").first.click()
    block = page.locator(".attention").first
    head, query = int(block.get_attribute("data-head")[2]), int(block.get_attribute("data-query"))
    changed = two_models.without_heads(tiny.oracle("gpt2"), {(0, 0), (0, 1)})
    expected = changed(torch.tensor([tiny.IDS]), output_attentions=True).attentions[1][0, head, query, : query + 1]
    in_baseline = [float(text or 0) for text in texts(block.locator(".strip").last, "small")]
    assert in_baseline == pytest.approx(expected.tolist(), abs=0.0051)
    assert assert_offers_are_true(page, in_python(run))["sum"] > 2


def test_an_effect_that_is_mostly_repaired_has_no_shares(visit, monkeypatch):
    monkeypatch.setattr("pathalg.analyses.explanation.account.is_repaired", lambda *_: True)
    run = pa.trace(tiny.model("gpt2"), tiny.IDS, 5, 1, baseline_without="0.0")
    page = visit(pa.report(run, top=2, groups=2).html)
    assert page.locator("td.share").count() == 0
    assert f"Percentages are of {signed(pa.explain(run).scale)}" in page.inner_text("#legend")
