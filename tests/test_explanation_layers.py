"""Explanations of models with mixtures of experts, with other mixers than heads, and with no heads at all."""

from functools import cache

import pytest
import shrunken
import tiny
import torch

import pathalg as pa

pytestmark = pytest.mark.filterwarnings("ignore::pathalg.PathalgWarning")


@cache
def explained(kind, baseline=tuple(tiny.OTHER)):
    """The answers are the tokens that the change raises and lowers most."""
    oracle = shrunken.oracle(kind)
    ours, theirs = (oracle(torch.tensor([ids]), use_cache=False).logits[0, -1] for ids in (tiny.IDS, baseline))
    change = ours - theirs
    run = pa.trace(oracle, tiny.IDS, int(change.argmax()), int(change.argmin()), list(baseline))
    return run, pa.explain(run, top=64), float(change.max() - change.min())


@pytest.mark.parametrize(
    ("kind", "baseline"),
    [
        *((kind, tuple(tiny.OTHER)) for kind in ("mixtral", "qwen3_next", "mamba", "openai-gpt")),
        ("lfm2", (5, 9, 8, 4, 13, 6)),
    ],
    ids=str,
)
def test_routes_add_up_and_each_group_is_its_pattern(kind, baseline):
    run, explanation, effect = explained(kind, baseline)
    assert explanation.groups
    assert sum(route.value for route in explanation.routes) == pytest.approx(effect, abs=1e-3)
    assert pa.evaluate(run, explanation.routes[0]) == pytest.approx(explanation.routes[0].value, abs=1e-3)
    for group in explanation.groups[:2]:
        assert pa.evaluate(run, group) == pytest.approx(group.value, abs=1e-3)
        assert pa.patch(run, group, restore=True).effect == pytest.approx(group.restore_effect, abs=1e-3)
    assert explanation.groups[0].members[0] in explanation.details()
    assert pa.render(explanation).source


def test_a_model_with_no_heads_is_explained_by_its_mixers():
    _, explanation, _ = explained("mamba")
    assert {group.kind for group in explanation.groups} == {"mixers"}
    assert (explanation.routing, explanation.experts) == (None, [])
    assert "head" not in explanation.details()


def test_routing_and_the_largest_experts_are_measured_and_said():
    run, explanation, effect = explained("mixtral")
    assert explanation.routing == pytest.approx(effect - pa.evaluate(run, "avoiding m0:r,m1:r"), abs=1e-3)
    assert f"{explanation.routing / effect:.0%} of the effect goes through routing" in explanation.summary
    assert explanation.experts[0]["node"] in explanation.summary
    for expert in explanation.experts:
        assert expert["value"] == pytest.approx(pa.evaluate(run, f"through {expert['node']}"), abs=1e-3)


def test_experts_that_are_split_form_groups():
    explanation = pa.explain(explained("mixtral")[0], split="mlp")
    assert "experts" in {group.kind for group in explanation.groups}
