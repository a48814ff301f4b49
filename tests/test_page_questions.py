"""The top of the page: rows with answers of their own, long texts, cues and replies."""

import json
import shlex

import pytest
from conftest import PHONE
from page import assert_is_readable, both_widths, figures, in_python, rows, shown, signed, texts

import pathalg as pa

pytestmark = pytest.mark.xdist_group("page")
SHIP = "She saw the green ship. It was a green"


def plain(page, selector):
    return " ".join(texts(page, selector)).replace("\xa0", " ")


@both_widths
def test_each_row_has_its_own_prompt_answers_and_tokens(visit, size):
    prompts = [SHIP, "After a long and <b>rather</b> dull day he sold the old house. It was an old"]
    baselines = [SHIP.replace("green", "small", 1), prompts[1].replace("old h", "new h")]
    answers = [(" ship", " house"), (" house", " man")]
    run = pa.trace("two-layer", prompts, *map(list, zip(*answers, strict=True)), baselines)
    page = visit(pa.report(run, top=2, groups=3).html, size)
    assert "each row's target less that of its versus" in plain(page, "h1")
    assert '" ship" less' not in plain(page, "h1, #summary")
    for i, (word, (target, versus)) in enumerate(zip(["green", "old"], answers, strict=True)):
        page.select_option("#row", str(i))
        alone = pa.trace("two-layer", prompts[i], target, versus, baselines[i])
        assert f'"{target}" less that of "{versus}" is {signed(alone.output)}' in plain(page, "#row-answer")
        assert texts(page, ".typed")[0].endswith(prompts[i])
        assert plain(page, "#output text") == f'"{target}" vs "{versus}"'
        assert f'"{word}"' in plain(page, "#input text")
        assert f'{len(alone.tokens) - 1}:" {word}"' in plain(page, "#groups .description")
        assert ("green" in plain(page, "#stage text, #groups")) == (word == "green")
        assert_is_readable(page)


def test_a_long_prompt_says_what_it_leaves_out_and_opens(visit):
    filler = "They walked over the hills and far away. " * 4
    prompt = f"👩\u200d💻\u3000猫 a\\nb\n{filler}She saw the green ship. {filler}It was a green"
    page = visit(pa.report(pa.trace("two-layer", prompt, " ship", mask="green ship"), top=2, groups=2).html, PHONE)
    folded = texts(page, ".typed")[0]
    assert all(
        text in folded for text in ("👩\u200d💻\u3000猫 a\\nb↵", "the green ship", " tokens …", "It was a green")
    )
    assert len(folded) < 0.6 * len(prompt)
    assert "<mean>" not in plain(page, "#stage text")
    assert_is_readable(page)
    page.locator(".typed button").first.click()
    assert prompt.replace("\n", "↵") in texts(page, ".typed")[0]


def test_one_prompt_opens_on_its_cues_and_moves_between_their_explanations(visit):
    run = pa.trace("two-layer", SHIP)
    page, found = visit(pa.report(run, top=2, groups=2).html), pa.cues(run)
    assert {cue.text.strip() for cue in found.cues} == set(texts(page, "mark.cue"))
    swaps = [f'"{swap.text}" → "{swap.prediction}"' for cue in found.cues for swap in cue.swaps]
    assert [text.replace("\xa0", " ") for text in texts(page, ".swap")] == swaps
    names = texts(page, "#cue-choice button")
    assert len(names) > 1
    for i, name in enumerate(names):
        page.locator("#cue-choice button").nth(i).press("Enter")
        explanation = pa.explain(run, cue=name, groups=2)
        assert plain(page, "#summary") == explanation.summary
        assert figures(page, "#routes tbody td.value") == shown(route.value for route in explanation.routes)
        assert texts(page, ".typed")[1].endswith(explanation.baselines[0])
        assert texts(page, "#cues [aria-selected=true] mark") == [name]
    page.wait_for_url("**#*cue=*")
    page.reload()
    assert plain(page, "#summary") == explanation.summary
    command = texts(page, "#lists .command code")[0]
    assert in_python(run)(command)["baselines"] == explanation.baselines


def test_every_cue_of_a_reply_explains_the_same_token_by_the_command_that_is_offered(visit, cli, tmp_path):
    asked = ["two-layer", "--prompt", "Tom met the old king. Then Tom met the", "--generate", "3"]
    assert cli("report", *asked, "--top", "2", "--groups", "2")[0] == 0
    page, first = visit((tmp_path / "report.html").read_text("utf-8")), json.loads(cli("cues", *asked, "--json")[1])
    assert plain(page, "#reply") == "".join(token["token"] for token in first["reply"])
    assert texts(page, "#reply mark") == [token["token"].strip() for token in first["reply"] if token["chosen"]]
    assert rows(page, "reply-tokens").count() == 3
    page.locator("#cue-choice button[aria-pressed=false]").first.click()
    other = json.loads(cli(*shlex.split(texts(page, "#lists .command code")[0])[1:], "--json")[1])
    assert other["target"] == first["target"]
    assert other["baselines"] != first["baselines"]
    assert figures(page, "#routes tbody td.value") == shown(route["value"] for route in other["routes"])
