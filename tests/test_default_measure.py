"""The default measure is the model's own log-probability, with or without a baseline."""

import json
import math
import re
from pathlib import Path

import pytest
import tiny
import torch
from conftest import hub_model
from tiny import IDS, OTHER, with_letters

import pathalg as pa

pytestmark = pytest.mark.filterwarnings("ignore:.*is several tokens")


def log_probability(name, prompt, answer):
    ids = [0] + [ord(c) - 96 for c in prompt + answer]
    log_p = tiny.logits(name, ids).log_softmax(-1)
    return float(log_p[range(len(prompt), len(ids) - 1), ids[1 + len(prompt) :]].sum())


@pytest.mark.parametrize("rule", ["frozen", "gate"])
@pytest.mark.parametrize("name", ["gptj", "gemma2"])
def test_with_no_baseline_paths_add_up_to_the_log_probability(name, rule):
    run = pa.trace(with_letters(name), "abc", "de", "fgh", rule=rule, bos=True)
    expected = log_probability(name, "abc", "de") - log_probability(name, "abc", "fgh")
    assert pa.evaluate(run) == pytest.approx(expected, abs=1e-5)
    assert pa.evaluate(run, "chance") == pytest.approx((3 - 2) * math.log(20))
    assert pa.edges(run).nodes["logits"]["score"] == pytest.approx(expected, abs=1e-5)
    ranking = pa.rank(run, top=5, positions=True, prove=True)
    assert [row.value for row in ranking] == pytest.approx([pa.evaluate(run, row) for row in ranking])


def test_a_set_starts_from_its_share_of_the_vocabulary():
    run = pa.trace(tiny.model("gpt2"), IDS, {3, 4, 5})
    expected = tiny.logits("gpt2", IDS)[-1].softmax(-1)[3:6].sum().log()
    assert (pa.evaluate(run), pa.evaluate(run, "chance")) == pytest.approx(
        (float(expected), math.log(3 / 20)), abs=1e-5
    )


def test_an_offset_on_all_logits_moves_no_path():
    model = tiny.oracle("gptj")
    shifted = model.state_dict() | {"lm_head.bias": model.lm_head.bias + 50}
    plain, moved = (
        pa.evaluate(pa.trace(pa.load(state, config=model.config, dtype="float64"), IDS, 3), by="source").groups
        for state in (model.state_dict(), shifted)
    )
    assert moved == pytest.approx(plain, abs=1e-5)


def test_a_capped_logit_is_the_models_own():
    logits = tiny.logits("gemma2", IDS)[-1]
    run = pa.trace(tiny.model("gemma2"), IDS, 3, 4)
    assert pa.evaluate(run) == pytest.approx(float(logits[3] - logits[4]), abs=1e-5)
    assert torch.allclose(pa.decode(run).logits.float(), logits - logits.mean(), atol=1e-5)


@pytest.mark.parametrize(
    ("measure", "versus", "cause"),
    [("logit", "fg", "follow different text"), ("logit", "d", "2 tokens"), ("centred", "fgh", "the versus 3")],
)
def test_logits_that_do_not_compare_are_refused(measure, versus, cause):
    model = with_letters("gpt2")
    with pytest.raises(pa.PathalgError, match=cause):
        pa.trace(model, "abc", "de", versus, measure=measure)
    with pytest.raises(pa.PathalgError, match=cause):
        pa.patch(pa.trace(model, "abc", "de", versus, "akc"), measure=measure)


def test_chance_is_no_source_of_a_difference():
    with pytest.raises(pa.PathalgError, match="only a run with no baseline"):
        pa.evaluate(pa.trace(tiny.model("gpt2"), IDS, 3, baseline=OTHER), "chance")


@pytest.mark.xdist_group("hub")
@pytest.mark.parametrize(
    ("prompt", "target", "head", "figures"),
    [
        (
            "Dr. Zorblat met Quenthil yesterday. Later that night, Dr. Zor",
            "bl",
            "7.10",
            (-0.0008, 2.0606, 1.6033, 0.8405),
        ),
        ("The capital of France is the city of", " Paris", "9.8", (-2.3312, -0.8743, 1.1344, 2.7847)),
    ],
)
def test_gpt2s_log_probability_in_float32(prompt, target, head, figures):
    run = pa.trace(hub_model("gpt2"), prompt, target)
    found = [pa.evaluate(run, pattern) for pattern in ("...", "m11", "m10", f"through {head}", "chance")]
    assert found == pytest.approx([*figures, -10.8249], abs=1e-3)
    centred = pa.trace(hub_model("gpt2"), prompt, target, measure="centred")
    assert pa.evaluate(centred) == pytest.approx(centred.output, abs=1e-3)


@pytest.mark.xdist_group("hub")
def test_answers_of_several_tokens_give_gpt2s_log_odds():
    model = hub_model("gpt2")
    run = pa.trace(
        model, "The Statue of Liberty stands in", " New York", " Los Angeles", "The Hollywood sign stands in"
    )
    assert pa.evaluate(run) == pytest.approx(3.4401, abs=1e-3)
    run = pa.trace(model, "It started to rain, so", " he opened his umbrella.", " he sang.")
    assert pa.evaluate(run) == pytest.approx(-1.9732, abs=1e-3)


@pytest.mark.xdist_group("hub")
def test_every_command_answers_the_same_question(cli):
    prompt, baseline = "The capital of France is", "The capital of Italy is"
    question = ["gpt2", "--prompt", prompt, "--baseline", baseline, "--target", " Paris"]
    run = pa.trace(hub_model("gpt2"), prompt, " Paris", baseline=baseline)
    totals = [pa.explain(run).total, json.loads(cli("sum", *question, "--json")[1])["value"]]
    totals.append(json.loads(cli("explain", *question, "--json")[1])["total"])
    assert cli("report", *question)[0] == 0
    page = json.loads(re.search(r'id="data">(.*?)</script>', Path("report.html").read_text(), re.S)[1])
    totals.append(page["accounts"][0]["effect"])
    assert totals == pytest.approx([2.1802] * 4, abs=1e-3)
