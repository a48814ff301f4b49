"""Zero, mean, scale and patches by position, against hooks on transformers."""

import json
from contextlib import ExitStack
from functools import partial

import pytest
import tiny
import torch

import pathalg as pa

PROMPTS, BASELINES = [[5, 9, 3, 7], [4, 6, 1, 2], [8, 8, 3, 1]], [[5, 2, 3, 7], [4, 6, 7, 2], [9, 8, 3, 1]]
IDS, OTHER = PROMPTS[0], BASELINES[0]


def hook(name, word, function):
    """Apply a function to the stream before a layer ("r1"), to what an MLP writes, or to some heads' z."""
    model = tiny.oracle(name)
    block = (model.transformer.h if name == "gpt2" else model.model.layers)[int(word.lstrip("mr")[0])]
    if word[0] == "r":
        return block.register_forward_pre_hook(lambda _, x: (function(x[0]), *x[1:]))
    if word[0] == "m":
        return getattr(block, "post_feedforward_layernorm", block.mlp).register_forward_hook(lambda *x: function(x[2]))
    module, width = (block.attn.c_proj, 12) if name == "gpt2" else (block.self_attn.o_proj, 8)
    start, stop = (0, 10**6) if word[2] == "_" else (width * int(word[2]), width * int(word[2]) + width)
    return module.register_forward_pre_hook(
        lambda _, x: torch.cat([x[0][..., :start], function(x[0][..., start:stop]), x[0][..., stop:]], -1)
    )


def read(name, word, **inputs):
    kept = []
    with hook(name, word, lambda x: kept.append(x) or x):
        tiny.oracle(name)(**inputs)
    return kept[0]


def on(name, word, rows):
    return read(name, word, input_ids=torch.tensor(rows))


def hooked(name, rows, replacements, at=slice(None)):
    """Logits [row, token], with some activations replaced at some positions."""

    def replaced(new, x):
        x = x.clone()
        x[:, at] = new[:, at] if torch.is_tensor(new) else new
        return x

    with ExitStack() as stack:
        for word, new in replacements.items():
            stack.enter_context(hook(name, word, partial(replaced, new)))
        return tiny.oracle(name)(torch.tensor(rows)).logits[:, -1]


def check(patch, logits):
    expected = (logits[:, 3] - logits[:, 4]).tolist()
    assert [row["patched"] for row in patch.by_row] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("baselines", [None, BASELINES], ids=["alone", "paired"])
@pytest.mark.parametrize("words", [["0.1"], ["m0"], ["0.0", "1.1", "m1"]], ids=",".join)
@pytest.mark.parametrize("name", ["gpt2", "gemma2", "olmo2"])
def test_zero_and_mean_replace_what_components_write(name, words, baselines):
    run, pattern = pa.trace(tiny.model(name), PROMPTS, 3, 4, baselines), f"through {','.join(words)}"
    check(pa.patch(run, pattern, replacement="zero"), hooked(name, PROMPTS, dict.fromkeys(words, 0)))
    means = {word: on(name, word, baselines or PROMPTS).mean(0, keepdim=True) for word in words}
    check(pa.patch(run, pattern, replacement="mean"), hooked(name, PROMPTS, means))
    check(pa.patch(run, f"avoiding {','.join(words)}", replacement="mean", restore=True), hooked(name, PROMPTS, means))


@pytest.mark.parametrize("other", [[5, 7], [5, 9, 2, 2, 3, 7], [1, 2, 5, 9, 3, 7]])
@pytest.mark.parametrize("name", ["gpt2", "gemma2"])
def test_zero_takes_no_account_of_an_unequal_baseline(name, other):
    run = pa.trace(tiny.model(name), IDS, 3, 4, other)
    check(pa.patch(run, "through 0.1,m1", replacement="zero"), hooked(name, [IDS], {"0.1": 0, "m1": 0}))
    tokens = pa.patch(pa.trace(tiny.model(name), IDS, 3, 4), "tok 1.1:v", replacement="zero")
    assert pa.patch(run, "tok 1.1:v", replacement="zero").patched == pytest.approx(tokens.patched)


@pytest.mark.filterwarnings("ignore:.*is several tokens")
def test_the_mean_does_not_depend_on_the_answers():
    def first_row(targets):
        run = pa.trace(tiny.with_letters("gpt2"), ["abc", "def", "ghi"], targets, baseline=["akc", "dkf", "gki"])
        return pa.patch(run, "through 0.1", replacement="mean").by_row[0]

    means = on("gpt2", "0.1", [[0, 1, 11, 3], [0, 4, 11, 6], [0, 7, 11, 9]]).mean(0, keepdim=True)
    expected = float(hooked("gpt2", [[0, 1, 2, 3]], {"0.1": means})[0].log_softmax(-1)[1])
    assert first_row(["a", "bcd", "ef"])["patched"] == pytest.approx(expected, abs=1e-4)
    assert first_row(["ab", "bcd", "ef"]) == pytest.approx(first_row(["ab", "b", "ra"]))


@pytest.mark.parametrize("scale", [0, 0.5, 1, 2, -1])
@pytest.mark.parametrize("name", ["gpt2", "gemma2"])
def test_a_scale_feeds_a_set_from_between_the_embeddings(name, scale):
    own, other = (tiny.oracle(name).get_input_embeddings()(torch.tensor(rows)) for rows in (PROMPTS, BASELINES))
    scaled = read(name, "1.1", inputs_embeds=other + scale * (own - other))
    run = pa.trace(tiny.model(name), PROMPTS, 3, 4, BASELINES)
    check(pa.patch(run, "through 1.1", scale=scale), hooked(name, PROMPTS, {"1.1": scaled}))


@pytest.mark.parametrize("name", ["gpt2", "gemma2"])
def test_the_ends_of_a_scale_are_the_two_runs_of_an_unequal_pair(name):
    run = pa.trace(tiny.model(name), [IDS, IDS], 3, 4, [[5, 7], [1, 5, 9, 2, 2, 7]])
    for pattern in ("...", "through 1.1:k", "pos ..."):
        assert pa.patch(run, pattern, scale=1).effect == pytest.approx(0, abs=1e-9)
        assert pa.patch(run, pattern, scale=0).effect == pytest.approx(pa.patch(run, pattern).effect, abs=1e-9)


@pytest.mark.parametrize("name", ["gpt2", "gemma2"])
def test_each_position_patches_the_stream_or_a_layers_output_there(name):
    run = pa.trace(tiny.model(name), PROMPTS, 3, 4, BASELINES)
    forms = {
        None: {"resid_pre 0": "r0", "resid_pre 1": "r1"},
        "through {}": {word: word for word in ("0._", "m0", "1._", "m1")},
        "through 0.1@{}": {"": "0.1"},
    }
    for pattern, rows in forms.items():
        patches = pa.patch(run, pattern, each="position").patches
        assert set(patches) == {f"{row}@{at}" for row in rows for at in range(4)}
        for (row, word), at in ((row, at) for row in rows.items() for at in range(4)):
            check(patches[f"{row}@{at}"], hooked(name, PROMPTS, {word: on(name, word, BASELINES)}, at))


def test_each_position_of_mixed_templates_is_by_name(cli, tmp_path):
    (tmp_path / "a.csv").write_text("prompt,baseline,target\nA B C D A,E B C D A,B\nF G H A B C G,F D E H A B C G,H\n")
    status, text, _ = cli("patch", "induction", "--data", "a.csv", "--each", "position", "--json", "--draw", "a.svg")
    found = json.loads(text)
    effects = {sender["sender"]: sender["effect"] for sender in found["senders"]}
    assert status == 0
    assert min(effects, key=effects.get) in ("resid_pre 0@changed", "resid_pre 1@after")
    assert effects["resid_pre 1@after"] == pytest.approx(found["baseline"] - found["clean"], rel=0.2)


@pytest.mark.parametrize("restore", [False, True])
def test_a_patch_lists_the_predictions_before_and_after(restore):
    own, other = (BASELINES, PROMPTS) if restore else (PROMPTS, BASELINES)
    run = pa.trace(tiny.model("gemma2"), [IDS, [1, 2, 3, 4, 5, 6]], 3, 4, [OTHER, [9, 2, 3]])
    found = pa.patch(run, "through m0", restore=restore).predictions
    for when, replaced in (("before", {}), ("after", {"m0": on("gemma2", "m0", other)})):
        best = hooked("gemma2", own, replaced)[0].softmax(-1).topk(5)
        assert [token["id"] for token in found[when]] == best.indices.tolist()
        assert [token["probability"] for token in found[when]] == pytest.approx(best.values.tolist(), abs=1e-5)


@pytest.mark.parametrize(
    ("options", "says"),
    [
        ({"scale": "2"}, "give a finite number"),
        ({"scale": float("nan")}, "give a finite number"),
        ({"replacement": "noise"}, "choose from baseline, mean, zero"),
    ],
)
def test_a_bad_replacement_is_refused(options, says):
    with pytest.raises(pa.PathalgError, match=says):
        pa.patch(pa.trace(tiny.model("gpt2"), IDS, 3, 4, OTHER), **options)
