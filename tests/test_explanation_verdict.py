"""An explanation is tested by patching, its verdict follows from that, and its summary states what was measured."""

import re
from functools import cache

import pytest
import tiny
import torch
from conftest import hub_model
from explained import MIXED, pair

import pathalg as pa

pytestmark = pytest.mark.filterwarnings("ignore::pathalg.PathalgWarning")


def test_a_groups_patches_are_those_of_a_hook_on_transformers():
    oracle = tiny.oracle("gpt2")
    mlp = oracle.transformer.h[0].mlp

    def difference(ids, fed_from=None):
        """With m0's output at slot 3 taken from another run."""
        held = []
        with mlp.register_forward_hook(lambda *arguments: held.append(arguments[2])):
            oracle(torch.tensor([fed_from or ids]))
        at_3 = (torch.arange(len(ids)) == 3)[:, None]
        with mlp.register_forward_hook(lambda _, __, out: torch.where(at_3, held[0], out)):
            logits = oracle(torch.tensor([ids])).logits[0, -1]
        return (logits[3] - logits[4]).item()

    taken_out = difference(tiny.IDS, tiny.OTHER) - difference(tiny.IDS)
    put_back = difference(tiny.OTHER, tiny.IDS) - difference(tiny.OTHER)
    group, _ = pa.explain(pair(), names={"early": "m0@3", "late": "1.0:q,m1@-1"}).groups
    assert (group.patch_effect, group.restore_effect) == pytest.approx((taken_out, put_back), abs=1e-4)
    assert group.patched == pytest.approx((put_back - taken_out) / 2, abs=1e-4)


@pytest.mark.parametrize("at_once", [1, 2048])
def test_groups_patched_together_are_patched_as_they_are_alone(at_once, monkeypatch):
    monkeypatch.setattr("pathalg.engine.patcher.VECTORS_AT_ONCE", at_once)
    run = pa.trace(tiny.model("gpt2"), **MIXED | {"baseline": [*MIXED["baseline"][:3], [3, 2, 2, 1, 1, 5]]})
    names = {"a": "0.0:q@changed,0.1", "b": "m0@after,m1.2", "c": "1._:k@-1", "idle": "m1@0"}
    for group in pa.explain(run, names=names).groups:
        alone = [pa.patch(run, group, restore=restore).effect for restore in (False, True)]
        assert [group.patch_effect, group.restore_effect] == pytest.approx(alone, abs=1e-9)


def asking(target):
    return pa.trace(tiny.model("gpt2"), tiny.IDS, target, target + 1, [*tiny.IDS[:6], 9, 4, 1])


@cache
def many():
    """One pair of prompts with different answers, which between them earn most verdicts."""
    return [pa.explain(asking(target), top=64) for target in range(6)]


def test_what_patches_contradict_or_only_cancels_is_never_called_explained():
    assert {"explained", "not borne out", "cancelling"} <= {explanation.verdict for explanation in many()}
    for explanation in many():
        large = [g for g in explanation.groups if max(abs(g.value), abs(g.patched)) >= abs(explanation.total) / 5]
        contradicted = [group for group in large if not 1 / 3 < group.patched / group.value < 3]
        against = sum(route.share for route in explanation.routes if (route.share or 0) < 0)
        if contradicted or against < -2:
            assert explanation.verdict != "explained"
        if explanation.verdict == "not borne out":
            assert "not a tested circuit" in explanation.summary
            assert "does not bear" in pa.render(explanation).source
        if explanation.verdict == "cancelling":
            assert f"add up to {against:+.0%}" in explanation.summary
            assert "main route" not in explanation.summary


def test_large_values_that_patching_shows_to_be_idle_are_set_aside_and_named():
    loud = []
    for target, explanation in enumerate(many()):
        run = asking(target)
        for idle in explanation.set_aside:
            assert idle["pattern"] not in [group.pattern for group in explanation.groups]
            moved = [pa.patch(run, f"through {idle['pattern']}", restore=way).effect for way in (False, True)]
            assert max(map(abs, moved)) < abs(run.output) / 5
            if abs(idle["value"]) > abs(run.output) / 5:
                loud.append("only cancel: they are patched at" in explanation.summary)
    assert loud
    assert all(loud)


def test_heads_that_write_opposite_things_are_never_one_group():
    regrouped = 0
    for target in range(4):
        run = pa.trace(tiny.model("gpt2"), tiny.IDS, target, target + 1, tiny.OTHER)
        explanation = pa.explain(run)
        for group in (group for group in explanation.groups if group.has_heads and group.position == -1):
            writes = {name: pa.evaluate(run, f"... {name}") for name in group.pattern.split(",")}
            writes = {name: value for name, value in writes.items() if abs(value) >= 0.04 * abs(explanation.scale)}
            assert len({value > 0 for value in writes.values()}) <= 1
            regrouped += sum(value * pa.evaluate(run, f"through {name}") < 0 for name, value in writes.items())
    assert regrouped


def test_groups_in_series_are_said_to_be():
    """Both tokens must be right for induction to fire, so neither group does anything alone."""
    run = pa.trace("induction", "A B C A", "B", "C", "D B C E")
    explanation = pa.explain(run, names={"keys": "1.0:k", "queries": "1.0:q"})
    for group in explanation.groups:
        assert (-group.patch_effect / run.output, group.restore_effect / run.output) == pytest.approx((1, 0), abs=0.2)
    assert re.search("works only in series.*The same holds for", explanation.summary)
    assert "backed up" not in explanation.summary


def test_groups_that_back_each_other_up_are_said_to():
    """The other way round, either change alone is enough to stop it."""
    run = pa.trace("induction", "D B C E", "C", "B", "A B C A")
    summary = pa.explain(run, names={"keys": "1.0:k", "queries": "1.0:q"}).summary
    assert re.search("is backed up by other parts.*The same holds for", summary)
    assert "only in series" not in summary


@pytest.mark.xdist_group("hub")
def test_copying_a_name_that_gpt2_is_sure_of_is_not_called_explained():
    """Previous-token heads feed induction heads, and are of no use alone."""
    prompt = "Dr. Zorblat met Quenthil yesterday. Later that night, Dr. Zor"
    explanation = pa.explain(pa.trace(hub_model("gpt2"), prompt, "bl", mask="Zorblat"))
    (previous,) = (group for group in explanation.groups if "4.11" in group.members)
    assert explanation.verdict == "not borne out"
    assert f"{previous.name} works only in series" in explanation.summary


def test_the_summary_says_what_the_model_says_what_that_rests_on_and_the_route():
    text = "She saw the {} ship. It was a green"
    run = pa.trace("two-layer", text.format("green"), " ship", baseline=text.format("small"))
    explanation = pa.explain(run)
    ours, theirs = (run.logits(baseline=baseline)[-1].softmax(-1) for baseline in (False, True))
    (rival,) = run.model.tokens([int(theirs.argmax())])
    assert explanation.summary.startswith(
        f'two-layer predicts " ship" (p = {ours.max():.2g}). With " small" in place of " green" it predicts '
        f'"{rival}" (p = {theirs.max():.2g}), and the log-probability of " ship" is {run.output:.3g} lower.'
    )
    assert re.search(r'0\.7.* at " ship" \(A\), then .*1\.5.* at " green" \(B\)', explanation.summary)
    assert " ".join(str(explanation).split()).startswith(explanation.summary)


@pytest.mark.parametrize("question", [{"baseline": "{} small ship. It was a green"}, {}], ids=["given", "found"])
def test_a_long_prompt_prints_on_one_screen_and_patterns_only_on_request(question):
    start = "It was late, and all the men had gone to bed. " * 7 + "She saw the"
    given = {key: text.format(start) for key, text in question.items()}
    explanation = pa.explain(pa.trace("two-layer", f"{start} green ship. It was a green", " ship", **given))
    lines = str(explanation).splitlines()
    assert (len(lines) <= 40, max(map(len, lines)) <= 100) == (True, True)
    assert explanation.routes[0].pattern not in str(explanation)
    assert explanation.routes[0].pattern in explanation.details()


@pytest.mark.parametrize("ids", [(1, -1, -1, -1), (1, 7, 7, 7), (1, -1, 5, -1)], ids=["blanks", "a run", "two masks"])
def test_equal_tokens_that_are_no_repeat_of_text_earn_no_role(ids):
    from pathalg.analyses.explanation.looks import Gaze

    looks_after_the_first = torch.tensor([0.0, 0.0, 1.0, 0.0])
    assert Gaze(looks_after_the_first, [1, 7, 5, 7], [0, 1, 2, 3], starts=True).fits("induction", 0)
    assert not Gaze(looks_after_the_first, list(ids), [0, 1, 2, 3], starts=True).fits("induction", 0)


@pytest.mark.parametrize("target", [0, 1, 4])
def test_first_layers_whose_values_cancel_count_as_the_embedding(target, tmp_path):
    run = pa.trace(tiny.model("gpt2/deep"), tiny.IDS, target, target + 1, [5, 9, 3, 9, *tiny.IDS[4:]])
    explanation = pa.explain(run)
    early = explanation.set_aside[0]
    value = sum(pa.evaluate(run, f"through {name}") for name in early["pattern"].split(","))
    out, back = (pa.patch(run, f"through {early['pattern']}", restore=way).effect for way in (False, True))
    assert (early["value"], early["patched"]) == pytest.approx((value, (back - out) / 2))
    assert value / run.output < -0.4
    assert not 1 / 3 < early["patched"] / value < 3
    named = ",".join([*(group.pattern for group in explanation.groups), *(n["node"] for n in explanation.missed)])
    assert not re.search(r"(^|,)(m0|0\.\d)[^,]*@changed", named)
    explanation.save(tmp_path / "a.json")
    assert "layer 0 counts as part of the embedding" in pa.read(tmp_path / "a.json").summary
    assert "layer 0 counts" in pa.render(explanation).source


def test_first_layers_that_truly_go_against_the_effect_stay_in_the_account():
    run = pa.trace(tiny.model("gpt2/deep"), tiny.IDS, 16, 17, [5, 9, 3, 4, *tiny.IDS[4:]])
    paths = "through 0.1:q@changed"
    assert max(pa.evaluate(run, paths) / run.output, pa.patch(run, paths, restore=True).effect / run.output) < -0.4
    explanation = pa.explain(run)
    assert explanation.embedding_layers == 0
    assert "0.1:q@changed" in [group.pattern for group in explanation.groups]
