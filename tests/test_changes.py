"""A baseline that is another model. Expected values come from transformers, with weights swapped or hooks added."""

import hooks
import pytest
import shrunken
import tiny
import torch
from two_models import TARGET, VERSUS, edited, head_writer, score, sources, steered, swapped, trace, without_heads

import pathalg as pa

SHORTER = [5, 9, 8, 11, 2, 4, 13, 6]
CLOSE = 2e-5  # transformers does parts of some models in float32
DIRECTION = torch.linspace(-1, 1, 24, dtype=torch.float64).sin()


def near(value):
    return pytest.approx(value, abs=CLOSE)


def in_mlp(layer):
    return lambda name: f".{layer}.mlp." in name


@pytest.mark.parametrize(
    ("name", "baseline"),
    [("gpt2", None), ("gpt2", tiny.OTHER), *((name, SHORTER) for name in (*tiny.NARROW, "olmo2/narrow"))],
)
def test_paths_add_up_to_the_difference_between_two_models(name, baseline):
    ours, theirs = hooks.double(name), edited(hooks.double(name))
    run = trace(tiny.model(name), theirs, baseline_ids=baseline, versus_id=None)
    own, other = hooks.logits(ours, tiny.IDS), hooks.logits(theirs, baseline or tiny.IDS)
    assert pa.evaluate(run) == near(float((own.log_softmax(-1) - other.log_softmax(-1))[TARGET]))
    assert list(sources(run)) == ["dE", "d0.0", "d0.1", "dm0", "d1.0", "d1.1", "dm1", "dU"]
    assert torch.allclose(run.logits(baseline=True)[-1], other, atol=CLOSE)
    assert pa.patch(run, "...").effect == near(-run.output)
    centred = (own - other) - (own - other).mean()
    assert torch.allclose(pa.decode(run).logits, centred, atol=CLOSE)


@pytest.mark.parametrize("name", ["gpt2/untied", "gemma2/narrow"])
def test_for_a_small_change_each_source_is_the_effect_of_swapping_its_weights(name):
    ours = hooks.double(name)
    theirs = edited(ours, lambda key: "embed_tokens" not in key, size=1e-6 if name.startswith("gpt2") else 3e-4)
    found = sources(trace(tiny.model(name), theirs))
    parts = {
        "dm0": lambda key: in_mlp(0)(key) or ".0.ln_2" in key or (".0." in key and "feedforward" in key),
        "d1.": lambda key: ".1." in key and any(part in key for part in ("attn", "attention", "ln_1", "input_")),
        "dU": lambda key: any(part in key for part in ("lm_head", "ln_f", "model.norm")),
    }
    for source, wanted in parts.items():
        value = sum(value for name, value in found.items() if name.startswith(source))
        assert value == pytest.approx(score(ours) - score(swapped(ours, theirs, wanted)), rel=0.02)


def test_an_edit_in_one_component_gets_all_of_the_effect():
    ours = hooks.double("gpt2/deep")
    theirs = edited(ours, in_mlp(1))
    assert sources(trace(tiny.model("gpt2/deep"), theirs)) == {"dm1": near(score(ours) - score(theirs))}
    theirs = edited(ours, lambda name: False)
    head_writer(theirs, 1).weight.data[12:] *= 2
    assert sources(trace(tiny.model("gpt2/deep"), theirs)) == {"d1.1": near(score(ours) - score(theirs))}


@pytest.mark.parametrize("name", ["gpt2/untied", "gpt_neox", "olmo2/narrow"])
def test_patching_the_paths_from_a_source_swaps_its_weights(name):
    ours = hooks.double(name)
    parts = {
        "dE": lambda key: any(part in key for part in ("wte", "wpe", "embed_in", "embed_tokens")),
        "dm0": in_mlp(0),
        "d1._": lambda key: ".1." in key and ("attn" in key or ".attention." in key),
        "dU": lambda key: "lm_head" in key or "embed_out" in key,
    }
    theirs = edited(ours, lambda key: any(wanted(key) for wanted in parts.values()))
    run = trace(tiny.model(name), theirs)
    for source, wanted in parts.items():
        assert pa.patch(run, f"{source} ...").patched == near(score(swapped(ours, theirs, wanted)))
        assert pa.patch(run, f"{source} ...", restore=True).patched == near(score(swapped(theirs, ours, wanted)))


@pytest.mark.parametrize("name", ["gpt2/deep", "gpt_neox", "gemma2/narrow"])
def test_heads_are_taken_out_as_a_hook_takes_them_out(name):
    ours, run = hooks.double(name), trace(tiny.model(name), baseline_without="0.1,1.0", baseline_ids=SHORTER)
    assert pa.evaluate(run) == near(score(ours) - score(without_heads(ours, {(0, 1), (1, 0)}), SHORTER))
    assert list(sources(run)) == ["d0.1", "d1.0"]
    assert pa.patch(run, "d1.0 ...").patched == near(score(without_heads(ours, {(1, 0)})))
    assert not run.head_output("1.0", baseline=True).any()


def test_an_mlp_is_taken_out_with_its_bias():
    ours = hooks.double("gpt2")
    logits = hooks.logits(ours, tiny.IDS, hooks.block(ours, 0).mlp, torch.zeros_like, after=True)
    run = trace(tiny.model("gpt2"), baseline_without="m0", baseline_ids=tiny.IDS)
    assert sources(run) == {"dm0": near(score(ours) - float(logits[TARGET] - logits[VERSUS]))}


def test_a_mean_is_over_the_rows_of_one_length_or_else_over_positions():
    ours, rows = hooks.double("gpt2"), [tiny.IDS, tiny.OTHER, SHORTER]
    z = [hooks.entering(ours, ids, head_writer(ours, 1)).unflatten(-1, (2, -1)) for ids in rows]
    first, later = torch.stack([each[0] for each in z]).mean(0), torch.cat([each[1:] for each in z]).mean(0)
    means = [(z[0] + z[1]) / 2] * 2 + [torch.stack([first, *[later] * (len(SHORTER) - 1)])]
    ablated = [without_heads(ours, {(1, 1)}, lambda layer, z, mean=mean: mean) for mean in means]
    expected = [score(ours, ids) - score(model, ids) for ids, model in zip(rows, ablated, strict=True)]
    run = trace(tiny.model("gpt2"), ids=rows, baseline_without="1.1", ablation="mean")
    assert list(pa.evaluate(run, by="row").groups.values()) == near(expected)


HOOKS = {
    "adding": (1, lambda x: x + DIRECTION, "dr1", "dr1"),
    "projecting out": (0, lambda x: x - (x @ DIRECTION)[..., None] * DIRECTION / 8, "dr0", "dr0"),
    "adding a product": (0, lambda x: x + x @ DIRECTION.outer(DIRECTION.cos()) / 20, "dy0", "dr0"),
    "after the last layer": (2, lambda x: x + DIRECTION, "dr2", "dU"),
}


@pytest.mark.parametrize("hook", HOOKS)
def test_a_steering_hook_is_one_source_whichever_model_has_it(hook):
    layer, function, in_prompt, in_baseline = HOOKS[hook]
    plain = hooks.double("gpt2/deep")
    hooked = steered(plain, layer, function)
    models = pa.load(hooked, dtype="float64"), tiny.model("gpt2/deep")
    effect = score(hooked) - score(plain)
    assert sources(trace(*models)) == {in_prompt: near(effect)}
    assert sources(trace(*models[::-1])) == {in_baseline: near(-effect)}
    run = trace(*models, baseline_ids=SHORTER)
    assert pa.evaluate(run) == near(score(hooked) - score(plain, SHORTER))
    assert pa.patch(run, "changes ...").patched == near(score(plain))
    run = trace(*models[::-1], baseline_ids=SHORTER)
    assert pa.evaluate(run) == near(score(plain) - score(hooked, SHORTER))
    assert pa.patch(run, "changes ...").patched == near(score(hooked))


def test_a_hook_that_silences_a_head_is_that_heads_change():
    plain = hooks.double("gpt2")
    hooked = without_heads(plain, {(0, 1)})
    assert sources(trace(hooked, tiny.model("gpt2"))) == {"d0.1": near(score(hooked) - score(plain))}


@pytest.mark.parametrize(("kind", "source"), [("mixtral", "dm1"), ("lfm2", "ds0"), ("falcon", "d0._")])
def test_derived_layers_have_sources_too(kind, source):
    ours = shrunken.oracle(kind)
    wanted = {"dm1": ".1.mlp.", "ds0": ".0.conv.", "d0._": ".0.self_attention."}[source]
    theirs = edited(ours, lambda name: wanted in name or "lm_head" in name or "embed" in name)
    run = trace(ours, theirs, baseline_ids=SHORTER)
    assert pa.evaluate(run) == near(score(ours) - score(theirs, SHORTER))
    assert pa.patch(run, f"{source} ...").patched == near(score(swapped(ours, theirs, lambda name: wanted in name)))


def test_a_ranking_and_its_proof_equal_sorted_enumeration():
    run = trace(tiny.model("gpt2"), edited(hooks.double("gpt2"), lambda name: ".h." in name or "ln_f" in name))
    values = {path: float(run.values(run.select(path))) for path in run.select("changes ...")}
    for prove in (False, True):
        hooks.assert_top(pa.rank(run, top=12, prove=prove), values, 12)
