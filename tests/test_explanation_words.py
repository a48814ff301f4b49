"""What an explanation says: its verdict, its words for each group, its refusals, and its command."""

import json
from functools import cache
from pathlib import Path

import pytest
import shrunken
import tiny
import torch
import transformers
from conftest import ROOT
from explained import pair

import pathalg as pa

# Verdicts


@pytest.mark.filterwarnings("ignore::pathalg.PathalgWarning")
def test_an_effect_that_cancels_is_not_a_circuit():
    there_and_back = [tiny.IDS, tiny.OTHER]
    explanation = pa.explain(pa.trace(tiny.model("gpt2"), there_and_back, 3, 4, there_and_back[::-1]))
    assert explanation.verdict == "near zero"
    assert "no circuit" in explanation.summary
    assert "of the effect" not in str(explanation)
    assert all(route.share is None for route in explanation.routes)
    assert "near zero" in pa.render(explanation).source
    json.dumps(explanation.to_dict(), allow_nan=False)


def test_an_effect_shared_by_many_like_heads_is_spread_thin():
    """Forty copies of a head each carry under the share that a group's member needs."""
    state, config = tiny.lens(n_layers=1, n_heads=1)
    state = {key: value.repeat(40, 1, 1) if ".attn." in key else value for key, value in state.items()}
    state["blocks.0.attn.W_Q"] *= 0
    model = pa.load(state, config=config | {"n_heads": 40}, dtype="float64")
    explanation = pa.explain(pa.trace(model, tiny.IDS, 3, 4, tiny.OTHER))
    assert (explanation.verdict, explanation.groups) == ("spread thin", [])
    assert "not a circuit" in " ".join(str(explanation).split())


SHIP = {"prompt": "She saw the green ship. It was a green", "baseline": "She saw the small ship. It was a green"}

TOKENIZER = transformers.PreTrainedTokenizerFast(tokenizer_file=str(ROOT / "models/weights/text/tokenizer.json"))


@cache
def ship():
    return pa.trace("two-layer", **SHIP, target=" ship")


def test_groups_that_miss_the_effect_are_said_to():
    explanation = pa.explain(ship(), names={"idle": "0.0"})
    assert explanation.verdict == "spread thin"
    assert "leave much of it out" in str(explanation)


def test_listing_few_routes_does_not_change_the_verdict():
    assert pa.explain(pair(), top=1).verdict == pa.explain(pair()).verdict


# Words


@pytest.mark.parametrize("name", ["gpt2", "qwen3/narrow", "gemma2", "mixtral"])
def test_attention_is_that_of_transformers(name):
    """The first row is the shorter, so that it is padded."""
    oracle = shrunken.oracle(name) if name == "mixtral" else tiny.oracle(name)
    prompts, baselines = [tiny.IDS, [1, 2, *tiny.IDS]], [tiny.OTHER, [3, 2, *tiny.OTHER]]
    run = pa.trace(oracle, prompts, [3, 3], [4, 4], baselines)
    groups = pa.explain(run, names={"values": "head:v", "queries": "head:q@-1"}).groups
    patterns = {
        run: oracle(torch.tensor([ids]), output_attentions=True).attentions
        for run, ids in (("prompt", tiny.IDS), ("baseline", tiny.OTHER))
    }
    looks = [look for group in groups for look in group.looks]
    assert looks
    for look in looks:
        for run, layers in patterns.items():
            heads = [map(int, head.split(".")) for head in look["heads"]]
            weights = [float(layers[layer][0, h, look["from"], look[run]["position"]]) for layer, h in heads]
            assert look[run]["weight"] == pytest.approx(sum(weights) / len(weights), abs=1e-4)


def test_a_head_is_named_for_its_score_only_where_it_attends_so():
    induction = {head["head"] for head in pa.heads("two-layer").heads if head["induction"] > 0.6}
    groups = pa.explain(ship()).groups
    assert {"0.7"} <= set(groups[0].roles["previous token"])
    assert induction & set(groups[-1].roles["induction"])
    assert (groups[-1].attends["prompt"]["token"], groups[-1].raises[0]) == (" ship", " ship")
    no_repeat = pa.trace("two-layer", "She saw the green", " and", baseline="She saw a green")
    assert pa.explain(no_repeat, names={"same heads": sorted(induction)}).groups[0].roles == {}


def test_tokens_raised_are_likely_ones():
    run = ship()
    likely = {i for baseline in (False, True) for i in run.logits(baseline=baseline)[-1].topk(10).indices.tolist()}
    last = pa.explain(run).groups[-1]
    assert set(last.raises + last.lowers) <= {TOKENIZER.decode([i]) for i in likely}


# Errors and the command


@pytest.mark.parametrize(
    ("settings", "says"),
    [
        ({"names": {"a": "9.9"}}, "no head 9.9"),
        ({"names": {"a": "m0.20"}}, "no neuron"),
        ({"names": {"a": "0.0@40"}}, "no such position"),
        ({"names": {"a": "tok"}}, "heads, MLPs, neurons or features"),
        ({"names": {"a": "0.0*"}}, "not one word"),
        ({"names": {"a": ""}}, "names nothing"),
        ({"names": {"a": []}}, "names no group"),
        ({"names": {"a": 0.1}}, "names no group"),
        ({"names": {" ": "0.1"}}, "has no name"),
        ({"names": {1: "0.1", "1": "0.0"}}, "same name"),
        ({"names": ["0.1"]}, "give a dict"),
        ({"names": {f"g{i}": "0.0" for i in range(11)}}, "limit of 10"),
        ({"groups": 11}, "groups"),
        ({"top": 0}, "top"),
    ],
)
def test_bad_settings_are_refused(settings, says):
    with pytest.raises(pa.PathalgError, match=says):
        pa.explain(pair(), **settings)


QUESTION = ["--prompt", SHIP["prompt"], "--baseline", SHIP["baseline"], "--target", " ship"]


def test_the_command_explains_the_log_probability_unless_there_is_a_versus(cli):
    """Both sides are in float64, since in float32 the paths' sum and the forward pass round differently."""
    fields = json.loads(cli("explain", "two-layer", *QUESTION, "--dtype", "float64", "--json")[1])
    run = pa.trace("two-layer", **SHIP, target=" ship", dtype="float64")
    prompt, baseline = (run.logits(baseline=baseline)[-1].log_softmax(-1) for baseline in (False, True))
    (target,) = TOKENIZER.encode(" ship", add_special_tokens=False)
    assert fields["measure"] == "logprob"
    assert fields["total"] == pytest.approx(float(prompt[target] - baseline[target]))
    assert json.loads(cli("explain", "two-layer", *QUESTION, "--versus", " house", "--json")[1])["measure"] == "logit"


def test_a_printed_pattern_can_be_pasted(cli):
    text = cli("explain", "two-layer", *QUESTION, "--top", "2", "--details")[1]
    pattern = text.splitlines()[-2].removeprefix("1  ")
    value = json.loads(cli("sum", "two-layer", pattern, *QUESTION, "--json")[1])["value"]
    assert value == pytest.approx(pa.explain(ship()).routes[0].value, abs=1e-4)


@pytest.mark.filterwarnings("ignore::pathalg.PathalgWarning")
def test_odd_tokens_and_names_stay_text_within_the_width(cli):
    odd = '<b>&"\\N $x$ \x1b[31m'
    question = [
        "--prompt",
        f"{odd} 本 green ship, green",
        "--baseline",
        f"{odd} 本 <i> ship, green",
        "--target",
        " ship",
    ]
    names = ["--name", f"{odd}=0.7, 0.4", "--name", f"={'long ' * 30}=1._", "--check"]
    status, text, errors = cli("explain", "two-layer", *question, *names, "--draw", "a.svg", "--save", "a.csv")
    assert status == 0, errors
    assert "\x1b" not in text + Path("a.csv").read_text() + Path("a.svg").read_text()
    assert "<b>" not in Path("a.svg").read_text()
    assert "&lt;b&gt;&amp;" in Path("a.svg").read_text()
    assert max(map(len, text.partition("Each route as a pattern")[0].splitlines())) <= 100
    assert "<b>" not in pa.explain(ship(), names={odd: "0.7"})._repr_html_()
