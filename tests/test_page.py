"""The page of `report`, in Chromium: what it shows is compared with what the library and transformers give."""

import pytest
import tiny
import tokenizers
import torch
from conftest import PHONE
from dictionary_files import write_sae
from page import (
    BASELINE,
    MODEL,
    PROMPT,
    assert_attention_is_the_models,
    assert_is_readable,
    both_widths,
    figures,
    pair,
    percent,
    rows,
    shares,
    shown,
    signed,
    texts,
    usual_page,
)
from test_pictures import HOSTILE, hostile_run

import pathalg as pa
from pathalg.analyses.report.rows import MAX_ROWS
from pathalg.rendering import style
from pathalg.rendering.graphviz_files import NoGraphvizError
from pathalg.text import pictured, visible

pytestmark = pytest.mark.xdist_group("page")


@both_widths
def test_it_opens_on_the_explanation(visit, size):
    page, explanation = visit(usual_page().html, size), pa.explain(pair(), check=True)
    assert signed(explanation.total) in page.inner_text("h1")
    assert page.inner_text("#summary").replace("\xa0", " ") == explanation.summary
    values = [*(route.value for route in explanation.routes), explanation.remainder]
    assert figures(page, "#routes td.value") == shown(values)
    assert shares(page, "#groups td.share") == [percent(g.value / explanation.total) for g in explanation.groups]
    assert shares(page, "#groups td.patched") == [percent(g.patched / explanation.total) for g in explanation.groups]
    assert texts(rows(page, "routes").first, ".chip") == explanation.routes[0].groups
    assert signed(explanation.routes[0].patch_effect) in rows(page, "routes").first.inner_text()
    assert page.locator("#stage .node[role=button]").count() == len(explanation.groups)
    assert_is_readable(page)
    page.click("#to-paths")
    assert signed(explanation.total) in page.inner_text("#coverage")
    assert_is_readable(page)


@both_widths
def test_a_group_opens_into_heads_and_a_head_into_its_attention(visit, size):
    page, groups = visit(usual_page().html, size), pa.explain(pair()).groups
    i, group = next((i, group) for i, group in enumerate(groups) if group.attends)
    page.locator(f"#g{i}").click()
    assert rows(page, "groups").nth(i).get_attribute("aria-selected") == "true"
    assert texts(page, "#members code") == group.members
    words = [[w for w in group.pattern.split(",") if w.startswith(f"{member}:")] for member in group.members]
    expected = [pa.evaluate(pair(), f"through {','.join(own)}") for own in words]
    assert figures(page, "#members td.value") == shown(expected)
    rows(page, "members").first.click()
    assert figures(page, "#detail .figure") == shown([pa.evaluate(pair(), f"through {group.members[0]}")])
    assert_attention_is_the_models(page, [PROMPT, BASELINE])


@pytest.mark.parametrize("rule", ["contrast", "frozen", "gate"])
def test_an_mlp_opens_into_its_neurons(visit, rule):
    run = pair() if rule == "contrast" else pa.trace(tiny.model(MODEL), PROMPT, 5, 1, rule=rule)
    page = visit(pa.report(run, paths="through m1").html)
    page.locator('#stage [data-name="m1"]').click()
    nodes = pa.nodes(run, split="m1", positions=rule == "contrast" and "named").nodes
    neurons = [node for node in nodes if node["node"].startswith("m1.")][:12]
    assert texts(page, "#parts code") == [node["node"] for node in neurons]
    assert figures(page, "#parts td.value") == shown(node["value"] for node in neurons)
    assert figures(page, "#detail .figure") == shown([pa.evaluate(run, "through m1")])
    rows(page, "parts").first.click()
    assert figures(page, "#detail .figure") == shown([pa.evaluate(run, texts(page, ".copyable code")[-1])])


@pytest.mark.parametrize(("site", "split"), [("resid_mid", None), ("resid_mid", "f1"), ("transcoder", ["f1", "m2"])])
def test_a_dictionary_opens_into_its_features(visit, tmp_path, site, split):
    folder = write_sae(tmp_path / "sae", 1, site, tiny.oracle(MODEL).config.hidden_size, 30, 0)
    with pytest.warns(pa.PathalgWarning, match="reconstruction error"):
        run = pa.trace(pa.load(tiny.oracle(MODEL), features=folder, dtype="float64"), PROMPT, 5, 1, BASELINE)
    page = visit(pa.report(run, split=split).html)
    assert figures(page, "#routes tbody td.value") == shown(r.value for r in pa.explain(run, split=split).routes)
    page.get_by_role("button", name="f1", exact=True).click()
    features = [n for n in pa.nodes(run, split="f1", positions="named").nodes if n["node"].startswith("f1.")][:12]
    assert figures(page, "#parts td.value") == shown(node["value"] for node in features)
    assert figures(page, "#detail .figure") == shown([pa.evaluate(run, "through f1._")])
    page.click("#to-paths")
    assert texts(page, "#paths .path") == [str(row.path) for row in pa.rank(run, top=40, split=split)]
    if split:
        rows(page, "paths").filter(has_text="f1.rest").first.click()
        page.locator("#detail li").get_by_role("button", name="f1.rest").click()
        assert figures(page, "#detail .figure") == shown([pa.evaluate(run, "through f1.rest")])


def test_the_list_is_the_ranking_and_can_be_sorted(visit):
    page, ranking = visit(usual_page().html, address="#view=paths"), pa.rank(pair(), top=40, check=True)
    everything = [str(row.path) for row in ranking]
    assert texts(page, "#paths .path") == everything
    assert figures(page, "#paths td.value") == shown(row.value for row in ranking)
    assert signed(ranking[0].restore_effect) in rows(page, "paths").first.inner_text()
    assert "no failed check" in page.inner_text("#detail")
    page.get_by_role("button", name="value", exact=True).click()
    assert figures(page, "#paths td.value") == shown(sorted(row.value for row in ranking))
    page.locator('#stage [data-name="m0"]').click()
    assert sorted(texts(page, "#paths .path")) == sorted(path for path in everything if "m0" in path.split())


def test_the_search_finds_patterns_printed_paths_and_tokens(visit):
    page, ranking = visit(usual_page().html, address="#view=paths"), pa.rank(pair(), top=40)

    def found(text):
        page.fill("#search", text)
        return texts(page, "#paths .path")

    for pattern in ("through 1.0", "through m0-1 avoiding head:q", "order 1-2", "through 2._:v,m2"):
        chosen = pa.expand(tiny.model(MODEL), pattern, rule="contrast")
        assert found(pattern) == [str(row.path) for row in ranking if row.path in chosen] != []
    route = pa.explain(pair()).routes[0]
    placed = [str(row.path) for row in pa.rank(pair(), route, top=3, positions="named")]
    assert found(route.pattern)[:3] == placed
    assert placed[0] in found(placed[0])
    assert found('"<9>"') == found("@after") != []
    assert found("7.7") == []
    assert "None of the page's paths fits" in page.inner_text("#list")


def test_the_diagram_is_of_the_paths_shown_and_a_chosen_path_has_its_own_sign(visit):
    page, ranking = visit(usual_page().html, address="#view=paths"), pa.rank(pair(), top=40)
    wide = page.evaluate("document.querySelector('#stage svg').viewBox.baseVal.width")
    page.locator("#drawn").fill("1")
    assert sorted(texts(page, "#stage .node text:first-of-type")) == sorted(
        [*map(str, ranking[0].path.nodes), "logits"]
    )
    assert page.evaluate("document.querySelector('#stage svg').viewBox.baseVal.width") < wide / 2
    page.locator("#drawn").fill("20")
    for sign, colour in ((-1, style.NEGATIVE), (1, style.POSITIVE)):
        i, row = [(i, row) for i, row in enumerate(ranking) if sign * row.value > 0][-1]
        rows(page, "paths").nth(i).click()
        lines = page.locator("#stage .lit path").all()
        assert [line.get_attribute("stroke") for line in lines] == [colour] * len(row.path.nodes)
        assert len({line.get_attribute("stroke-width") for line in lines}) == 1
        assert page.locator(".formula sup").count() == len(row.path.steps)


def test_the_user_chooses_the_row_and_a_position_that_it_lacks_has_no_attention(visit):
    prompts, baselines = [[3, 7, 2], PROMPT] * 5, [[3, 8, 2], BASELINE] * 5
    run = pa.trace(tiny.model(MODEL), prompts, 5, 1, baselines)
    ranking = pa.rank(run, top=40, positions="numbered")
    page = visit(pa.report(run, positions="numbered", groups=1).html, address="#view=paths")
    assert len(texts(page, "#row option")) == MAX_ROWS
    assert f"the first {MAX_ROWS} rows" in page.inner_text("#row-answer")
    i, row = next((i, row) for i, row in enumerate(ranking) if row.path.order and row.path.positions[0] == -4)
    rows(page, "paths").nth(i).click()
    assert "Row 1 has no token at @-4" in page.inner_text("#detail")
    assert page.locator(".attention").count() == 0
    page.select_option("#row", "1")
    assert signed(ranking.by_row[1][str(row.path)]) in page.inner_text("#in-row")
    written = [at for step, at in zip(row.path.steps, row.path.positions[1:], strict=True) if step.is_head]
    assert [int(b.get_attribute("data-query")) for b in page.locator(".attention").all()] == [6 + at for at in written]
    assert_attention_is_the_models(page, [PROMPT, BASELINE])


def test_an_unequal_pair_shows_each_runs_own_tokens_and_attention(visit):
    longer = [3, 7, 5, 8, 9, 4, 7]
    page = visit(pa.report(pa.trace(tiny.model(MODEL), PROMPT, 5, 1, longer), paths="1.0:v").html)
    rows(page, "paths").first.click()
    for ids, strip in zip((PROMPT, longer), page.locator(".strip").all(), strict=True):
        expected = tiny.oracle(MODEL)(torch.tensor([ids]), output_attentions=True).attentions[1][0, 0, -1].tolist()
        assert [float(text or 0) for text in texts(strip, "small")] == pytest.approx(expected, abs=0.0101)


def test_with_no_baseline_it_opens_on_the_paths_and_says_how_to_get_an_explanation(visit):
    run = pa.trace(tiny.model(MODEL), PROMPT, 5, 1, rule="frozen")
    page, ranking = visit(pa.report(run, prove=True).html), pa.rank(run, top=40)
    assert texts(page, "#paths .path") == [str(row.path) for row in ranking]
    assert all(words in page.inner_text("#detail") for words in ("leave out --rule", "Proven"))
    rows(page, "paths").nth(next(i for i, row in enumerate(ranking) if row.path.order > 1)).click()
    assert page.locator(".attention").last.get_attribute("data-query") == str(len(PROMPT) - 1)
    assert_attention_is_the_models(page, [PROMPT])


@pytest.mark.parametrize(("pattern", "why"), [("2.0 0.0", "No path fits"), ("tok@0 ...", "a token that differs")])
def test_a_result_with_no_paths_says_why(visit, pattern, why):
    with pytest.warns(pa.PathalgWarning, match="is empty|no path of"):
        page = visit(pa.report(pair(), paths=pattern).html)
    assert why in page.inner_text("#list")


def test_without_graphviz_only_the_explanations_figure_is_missing(visit, monkeypatch):
    def missing(*_):
        raise NoGraphvizError("install Graphviz")

    monkeypatch.setattr("pathalg.analyses.report.pictures.laid_out", missing)
    page = visit(pa.report(pair()).html)
    assert "install Graphviz" in page.inner_text("#picture")
    page.click("#to-paths")
    assert page.locator("#stage .node").count() > 2


def test_bytes_are_grouped_under_their_character_and_a_long_prompt_is_folded(visit):
    words = ["<0xC3>", "<0xA9>", "caf", "<0xE6>", "<0x9C>", "<0xAC>", "a very long token indeed " * 20, "x"]
    vocabulary = tokenizers.models.WordLevel({word: i for i, word in enumerate(words)}, "x")
    model = pa.load(tiny.oracle(MODEL), tokenizer=tokenizers.Tokenizer(vocabulary))
    run = pa.trace(model, [6, 6, 6, 2, 0, 1, 3, 4, 5, 7], 5, 1)
    page = visit(pa.report(run, paths="1.0").html, PHONE)
    assert page.inner_text(".typed").endswith("café本x")
    assert page.locator("header").bounding_box()["height"] < PHONE["height"] / 3
    rows(page, "paths").first.click()
    assert texts(page, ".token span")[3:] == ["caf", "é", "本", "x"]
    weights = run.pattern("1.0")[-1]
    assert float(texts(page, ".token small")[5] or 0) == pytest.approx(float(weights[6:9].sum()), abs=0.015)


def test_hostile_tokens_and_names_stay_text(visit):
    names = {"</script><img src=x>": "1._", "__proto__ {{data}}\n": "m0"}
    page = visit(pa.report(hostile_run(), positions=True, names=names).html)
    assert texts(page, ".typed")[0] == "".join(map(pictured, HOSTILE))
    assert sorted(texts(page, "#groups .chip")) == sorted(map(visible, names))
    page.click("#to-paths")
    page.locator("#drawn").fill("40")
    assert sorted(texts(page, "#legend .label")) == sorted(map(visible, names))
    rows(page, "paths").filter(has_text=":v@14").first.click()
    assert texts(page.locator('[data-query="14"] .strip').first, ".token span") == list(map(pictured, HOSTILE))
    assert (page.locator("img, s").count(), page.locator("script").count()) == (0, 3)


def test_names_that_cannot_be_groups_still_label_the_diagram(visit):
    page = visit(pa.report(pair(), names={"input": "tok"}).html)
    assert texts(page, "#groups .chip") == [group.name for group in pa.explain(pair()).groups]
    page.click("#to-paths")
    assert texts(page, "#legend .label") == ["input"]
