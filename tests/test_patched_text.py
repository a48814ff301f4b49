"""The text that a patched model writes, and scales with no baseline, against hooks on transformers."""

import json

import pytest
import shrunken
import tiny
import torch
from test_ablations import BASELINES, IDS, OTHER, PROMPTS, check, hooked, on

import pathalg as pa

COUNT = 6


def greedy(name, prompt, replacements, at=slice(None)):
    """`replacements` gives the activations to put in, for the tokens that have been written so far."""
    written = []
    while len(written) < COUNT and tiny.oracle(name).config.eos_token_id not in written:
        written.append(int(hooked(name, [prompt + written], replacements(written), at).argmax()))
    return written


def mean_then_last(name, word, rows, more):
    mean = on(name, word, rows).mean(0, keepdim=True)
    return torch.cat([mean, mean[:, -1:].expand(-1, more, -1)], 1)


@pytest.mark.parametrize("word", ["0.1", "m0"])
@pytest.mark.parametrize("name", ["gpt2", "gemma2"])
def test_the_text_is_that_of_transformers_under_a_hook(name, word):
    alone, paired = (pa.trace(tiny.model(name), PROMPTS, 3, 4, baselines) for baselines in (None, BASELINES))

    def own(written):
        return on(name, word, [IDS + written])

    def mean(written):
        return mean_then_last(name, word, PROMPTS, len(written))

    cases = [
        (paired, {}, lambda written: on(name, word, [OTHER + written])),
        (paired, {"replacement": "zero"}, lambda _: 0),
        (alone, {"replacement": "mean"}, mean),
        (alone, {"scale": -3}, lambda written: -3 * own(written)),
        (alone, {"replacement": "mean", "scale": 5}, lambda written: torch.lerp(mean(written), own(written), 5)),
    ]
    plain, texts = greedy(name, IDS, lambda _: {}), []
    for run, options, new in cases:
        generated = pa.patch(run, f"through {word}", generate=COUNT, **options).generated
        texts.append(greedy(name, IDS, lambda written, new=new: {word: new(written)}))
        assert (generated.before_ids, generated.after_ids) == (plain, texts[-1]), options
    assert any(text != plain for text in texts)


def test_restoring_starts_from_the_baselines_text():
    run = pa.trace(tiny.model("gemma2"), IDS, 3, 4, [8, 1, 6, 6])
    generated = pa.patch(run, "through m0", restore=True, generate=COUNT).generated
    assert generated.before_ids == greedy("gemma2", [8, 1, 6, 6], lambda _: {})
    assert generated.after_ids == greedy("gemma2", [8, 1, 6, 6], lambda new: {"m0": on("gemma2", "m0", [IDS + new])})


@pytest.mark.parametrize("other", [[5, 7], [1, 2, 5, 9, 3, 8]])
def test_patching_all_paths_writes_an_unequal_baselines_text(other):
    run = pa.trace(tiny.model("gemma2"), IDS, 3, 4, other)
    for paths in ("...", pa.circuit(run, edges=10**4)):
        assert pa.patch(run, paths, generate=COUNT).generated.after_ids == greedy("gemma2", other, lambda _: {})


def test_any_set_writes_what_patches_of_the_longer_prompts_predict():
    model, pattern, written = tiny.model("gpt2"), "... 0.1 ... 1._:k,m1.0-9 ...", []
    generated = pa.patch(pa.trace(model, IDS, 3, 4, OTHER), pattern, scale=-9, generate=4).generated
    for _ in generated.after_ids:
        longer = pa.trace(model, IDS + written, 3, 4, OTHER + written)
        written.append(pa.patch(longer, pattern, scale=-9).predictions["after"][0]["id"])
    assert generated.after_ids == written


def test_a_position_stays_on_the_prompts_token():
    generated = pa.patch(pa.trace(tiny.model("gemma2"), IDS, 3, 4), "through m0@-1", scale=0, generate=COUNT).generated
    assert generated.after_ids == greedy("gemma2", IDS, lambda _: {"m0": 0}, at=len(IDS) - 1)


def test_the_text_ends_with_the_models_context():
    model = tiny.model("gpt2")
    prompt = [4, 7] * (model.network.n_ctx // 2 - 1)
    generated = pa.patch(pa.trace(model, prompt, 3, 4), "through 0.1", scale=0, generate=9).generated
    assert len(generated.before_ids) == len(generated.after_ids) == 2


@pytest.mark.parametrize("scale", [0, 0.5, 2])
@pytest.mark.parametrize("name", ["gpt2", "gemma2"])
def test_with_no_baseline_a_scale_multiplies_what_a_component_writes(name, scale):
    run = pa.trace(tiny.model(name), PROMPTS, 3, 4)
    for word in ("0.1", "m0"):
        own = on(name, word, PROMPTS)
        check(pa.patch(run, f"through {word}", scale=scale), hooked(name, PROMPTS, {word: scale * own}))
        about_mean = hooked(name, PROMPTS, {word: torch.lerp(own.mean(0), own, scale)})
        check(pa.patch(run, f"through {word}", replacement="mean", scale=scale), about_mean)
        at_one = hooked(name, PROMPTS, {word: scale * own}, at=-1)
        check(pa.patch(run, f"through {word}@-1", scale=scale), at_one)


@pytest.mark.parametrize("rows", [[IDS], [IDS, [1, 2, 3], [4, 5, 6]]], ids=["one row", "among others"])
def test_a_prompt_with_no_other_of_its_length_gets_the_mean_over_positions(rows):
    written = [on("gpt2", "0.1", [ids])[0] for ids in rows]
    first, later = torch.stack([x[0] for x in written]).mean(0), torch.cat([x[1:] for x in written]).mean(0)
    logits = hooked("gpt2", [IDS], {"0.1": torch.stack([first, later, later, later])[None]})[0]
    patch = pa.patch(pa.trace(tiny.model("gpt2"), rows, 3, 4), "through 0.1", replacement="mean")
    assert patch.by_row[0]["patched"] == pytest.approx(float(logits[3] - logits[4]), abs=1e-4)
    assert "mean over positions" in " ".join(str(patch).split())


def test_the_command_prints_and_saves_both_texts(cli):
    asked = ["patch", "induction", "through 1.0", "--prompt", "A B C D A", "--scale", "0", "--generate", "3"]
    generated = json.loads(cli(*asked, "--json", "--save", "a.json")[1])["generated"]
    assert generated["before"].split() == ["B", "C", "D"] != generated["after"].split()
    assert f'text after: "{generated["after"]}"' in str(pa.read("a.json"))
    assert "leave one out" in cli(*asked, "--each", "position")[2]


@pytest.mark.parametrize("kind", ["lfm2", "mixtral"])
def test_derived_layers_write_and_verify(kind):
    oracle = shrunken.oracle(kind)
    model, settings = pa.load(oracle), {"max_new_tokens": 4, "do_sample": False, "use_cache": False}
    plain, other = (oracle.generate(torch.tensor([ids]), **settings)[0, 4:].tolist() for ids in (IDS, OTHER))
    run = pa.trace(model, IDS, 3, 4, OTHER)
    generated = pa.patch(run, "...", generate=4).generated
    assert (generated.before_ids, generated.after_ids) == (plain, other)
    layer = oracle.model.layers[0]
    word, module = ("s0", layer.conv) if kind == "lfm2" else ("m0", layer.mlp)
    with module.register_forward_hook(lambda *x: -40 * x[2]):
        scaled = oracle.generate(torch.tensor([IDS]), **settings)[0, 4:].tolist()
    assert pa.patch(pa.trace(model, IDS, 3, 4), f"through {word}", scale=-40, generate=4).generated.after_ids == scaled
    assert scaled != plain
    found = pa.verify(run, f"{word},1.0", random=1)
    others = [str(node) for layer in model.shape.layers for node in layer.nodes if str(node)[0] in (word[0], "0", "1")]
    outside = ",".join(name for name in others if name not in (word, "1.0"))
    assert found.faithfulness.value == pytest.approx(
        1 + pa.patch(run, f"through {outside}").effect / run.output, abs=1e-3
    )
