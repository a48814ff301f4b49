"""Layers that are derived from a model's own code, against transformers, enumeration, hooks and the tuned layers."""

import copy
import pickle
from functools import cache

import hooks
import pytest
import shrunken
import slow
import tiny
import torch
import transformers
from safetensors.torch import save_file

import pathalg as pa

pytestmark = pytest.mark.filterwarnings("ignore:.*(is empty|so it is 0)")

IDS, OTHER, SHORTER = [15, 19, 13, 17, 21, 12, 19], [15, 19, 28, 17, 21, 31, 19], [15, 19, 28, 21, 12, 19]
# Each differs in kind. The names are those of its blocks, with "head" for a layer of heads and "n" for a carry.
KINDS = {
    "mixtral": "head m head m",
    "gpt_oss": "head m head m",  # sinks, and experts with biases
    "deepseek_v3": "head m head m",  # latent attention, and a shared expert
    "llama4_text": "head m head m",  # complex rotary positions, and gates on the experts' inputs
    "qwen3_next": "s m head m",  # a triangular solve, and an output gate
    "mamba": "s s",
    "falcon_h1": "head s m head s m",  # heads beside a state space
    "lfm2": "s m head m",
    "recurrent_gemma": "s m s m head m",
    "qwen4_moe_text": "s n m n s n m n",  # several streams, which gates mix
    "bloom": "head m head m",  # a norm on the embedding, and an autograd function
    "openai-gpt": "head n m n head n m",  # a norm after each sum
    "gemma4_text": "head m y n head m y n head m y n head m y",  # shared keys, and embeddings for each layer
}
SMALL = ["mixtral", "qwen3_next", "mamba", "openai-gpt"]  # with few enough paths to list


@cache
def derived(kind, dtype="float32"):
    return pa.load(shrunken.oracle(kind), dtype=dtype)


@cache
def narrow(kind):
    sizes = {"n_head": 2} if kind == "openai-gpt" else {"num_attention_heads": 2, "num_key_value_heads": 1}
    return pa.load(shrunken.build(shrunken.config(kind, **{} if kind == "mamba" else sizes)), dtype="float64")


def own(module, ids):
    logits = module(torch.tensor([ids]), use_cache=False).logits[0, -1]
    return float(logits[20] - logits[21])


def traced(model, ids=IDS, baseline=OTHER):
    return pa.trace(model, ids=ids, baseline_ids=baseline, target_id=20, versus_id=21)


@pytest.mark.parametrize("kind", KINDS)
def test_paths_add_up_to_transformers_output(kind):
    model, module = derived(kind), shrunken.oracle(kind)
    assert " ".join("n" if layer.carries else layer.kind.key for layer in model.shape.layers) == KINDS[kind]
    assert pa.evaluate(traced(model, IDS, None)) == pytest.approx(own(module, IDS), abs=2e-5)
    prompts, baselines = [IDS, IDS, SHORTER[:4]], [OTHER, SHORTER, IDS[:6]]
    expected = [own(module, a) - own(module, b) for a, b in zip(prompts, baselines, strict=True)]
    run = traced(model, prompts, baselines)
    assert list(pa.evaluate(run, by="row").groups.values()) == pytest.approx(expected, abs=2e-5)
    mean = sum(expected) / 3
    assert sum(pa.evaluate(run, by="last").groups.values()) == pytest.approx(mean, abs=2e-5)
    assert pa.patch(run, "...").effect == pytest.approx(-mean, abs=2e-5)


@pytest.mark.parametrize("kind", SMALL)
@pytest.mark.parametrize("baseline", [OTHER[:4], SHORTER[:3], None])
def test_a_ranking_equals_sorted_enumeration(kind, baseline):
    run = traced(narrow(kind), IDS[:4], baseline)
    values = {str(path): value for path, value in slow.values(narrow(kind), run).items()}
    for prove in (False, True):
        hooks.assert_top(pa.rank(run, top=5, prove=prove), values, 5, 1e-9)
    for row in pa.rank(run, top=3):
        assert pa.evaluate(run, str(row.path)) == pytest.approx(row.value, abs=1e-9)


def patched_by_hook(module, part, mix=lambda ours, theirs: theirs, before=False):
    """The change in the output when a part's output, or its input, is taken from the baseline's run."""
    kept = []

    def hook(_, given, out=None):
        value = given[0] if before else out
        kept.append(value)
        if len(kept) > 1:
            return (mix(value, kept[0]), *given[1:]) if before else mix(value, kept[0])

    with (part.register_forward_pre_hook if before else part.register_forward_hook)(hook):
        own(module, OTHER)
        patched = own(module, IDS)
    return patched - own(module, IDS)


def head_2(ours, theirs):
    return torch.cat([ours[..., :16], theirs[..., 16:24], ours[..., 24:]], -1)


@pytest.mark.parametrize(
    ("kind", "pattern", "part", "how"),
    [
        ("mixtral", "m0", "model.layers.0.mlp", {}),
        ("mixtral", "m0:r", "model.layers.0.mlp.gate", {"before": True}),
        ("mixtral", "m0:x", "model.layers.0.mlp.experts", {"before": True}),
        ("mixtral", "m0.e0-5:x", "model.layers.0.mlp.experts", {"before": True}),
        ("mixtral", "m0.e0-5:r", "model.layers.0.mlp.gate", {"before": True}),
        ("deepseek_v3", "m1.shared", "model.layers.1.mlp.shared_experts", {}),
        ("deepseek_v3", "m0.16-23", "model.layers.0.mlp.down_proj", {"before": True, "mix": head_2}),
        ("gpt_oss", "0.2", "model.layers.0.self_attn.o_proj", {"before": True, "mix": head_2}),
        ("gpt_oss", "1._:v", "model.layers.1.self_attn.v_proj", {}),
        ("qwen3_next", "s0", "model.layers.0.linear_attn", {}),
        ("qwen3_next", "1.2", "model.layers.1.self_attn.o_proj", {"before": True, "mix": head_2}),
        ("mamba", "s0", "backbone.layers.0.mixer", {}),
        ("falcon_h1", "s0", "model.layers.0.mamba", {}),
        ("openai-gpt", "m0", "transformer.h.0.mlp", {}),
        ("gemma4_text", "2.2", "model.layers.2.self_attn.o_proj", {"before": True, "mix": head_2}),
    ],
)
def test_a_patch_equals_a_hook(kind, pattern, part, how):
    module = shrunken.oracle(kind)
    expected = patched_by_hook(module, module.get_submodule(part), **how)
    assert abs(expected) > 1e-4
    assert pa.patch(traced(derived(kind)), f"through {pattern}").effect == pytest.approx(expected, abs=2e-5)


@pytest.mark.parametrize("kind", ["deepseek_v3", "openai-gpt", "gemma4_text"])
def test_a_circuit_of_edges_has_the_value_and_the_patch_of_its_paths(kind):
    run = traced(derived(kind, "float64"))
    circuit = pa.circuit(run, edges=10**6)
    assert pa.evaluate(run, circuit) == pytest.approx(run.output, abs=1e-9)
    edges = pa.edges(run)
    for sender, pattern in (("m0", "... m0"), ("0.1", "... 0.1")):
        (edge,) = edges[sender]["logits"].values()
        assert edge["score"] == pytest.approx(pa.evaluate(run, pattern), abs=1e-9)
    some = pa.circuit(run, edges=60)
    assert 0 < len(listed := list(some)) < 2000
    assert pa.patch(run, some).effect == pytest.approx(pa.patch(run, listed).effect, abs=1e-9)


@pytest.mark.parametrize("kind", ["gpt_oss", "deepseek_v3", "llama4_text"])
@pytest.mark.parametrize("baseline", [OTHER, None])
def test_experts_add_up_to_their_mixture(kind, baseline):
    run = traced(derived(kind, "float64"), IDS, baseline)
    parts = [pa.evaluate(run, f"through m1.e{expert}") for expert in range(6)]
    parts += [] if kind == "gpt_oss" and baseline else [pa.evaluate(run, "through m1.shared")]
    assert sum(map(bool, parts)) >= 2
    assert sum(parts) == pytest.approx(pa.evaluate(run, "through m1"), abs=1e-9)


@cache
def with_idle_hook(name):
    module = copy.deepcopy(tiny.oracle(name))
    module.get_input_embeddings().register_forward_hook(lambda *_: None)
    return pa.load(module, dtype="float64")


@pytest.mark.parametrize("name", [name for name in tiny.CONFIGS if "/" not in name])
def test_derived_and_tuned_layers_give_the_same_values(name):
    """They differ only in where rotary angles are rounded to float32."""
    models = with_idle_hook(name), tiny.model(name)
    assert [model.network.is_derived for model in models] == [True, False]
    windowed = any(layer.attention.window for layer in models[1].network.layers)
    for baseline in (tiny.OTHER, None, *[tiny.OTHER[:4] + tiny.OTHER[5:]] * (not windowed)):
        runs = [pa.trace(model, ids=tiny.IDS, baseline_ids=baseline, target_id=3) for model in models]
        ours, theirs = ({str(row.path): row.value for row in pa.rank(run, top=12)} for run in runs)
        assert ours == pytest.approx(theirs, abs=1e-5)


def test_an_operator_with_no_exact_map_is_refused_by_name():
    module = copy.deepcopy(tiny.oracle("llama"))
    module.model.layers[1].mlp.register_forward_hook(lambda _, __, out: out.sort(-1).values)
    with pytest.raises(pa.PathalgError, match=r"operator sort in model\.layers\.1\.mlp"):
        pa.load(module)


def test_what_has_no_meaning_is_refused_by_its_cause():
    model = derived("mamba")
    with pytest.raises(pa.PathalgError, match="gate rule has no meaning for s0"):
        pa.trace(model, ids=IDS, rule="gate")
    for analysis in (pa.heads, pa.composition, pa.bigrams):
        with pytest.raises(pa.PathalgError, match="derived from its code"):
            analysis(derived("mixtral"))


def test_attention_is_transformers_own():
    module = shrunken.oracle("qwen3_moe")
    expected = module(torch.tensor([IDS]), output_attentions=True).attentions[1][0, 2]
    assert torch.allclose(pa.attention(derived("qwen3_moe"), "1.2", ids=IDS).pattern.float(), expected, atol=1e-5)


def test_a_saved_model_in_sixteen_bits_and_a_pickled_one(tmp_path):
    module = copy.deepcopy(shrunken.oracle("jamba"))
    for parameter in module.parameters():
        parameter.data = parameter.data.bfloat16().float()
    module.save_pretrained(tmp_path)
    model = pickle.loads(pickle.dumps(pa.load(tmp_path, dtype="bfloat16")))
    assert pa.evaluate(traced(model)) == pytest.approx(own(module, IDS) - own(module, OTHER), abs=2e-5)


@pytest.mark.parametrize("ids", [IDS[:1], IDS * 5])
def test_one_token_and_several_chunks(ids):
    module, other = shrunken.oracle("mamba2"), [28, *ids[1:]]
    expected = own(module, ids) - own(module, other)
    assert pa.evaluate(traced(derived("mamba2"), ids, other)) == pytest.approx(expected, abs=2e-5)


def test_the_text_side_of_a_model_whose_other_parts_cannot_be_built(tmp_path):
    """Gemma 3n's vision tower needs timm."""
    module = shrunken.oracle("gemma3n_text")
    state = {key.replace("model.", "model.language_model."): t.clone() for key, t in module.state_dict().items()}
    save_file(state, tmp_path / "model.safetensors")
    transformers.Gemma3nConfig(text_config=module.config.to_dict()).save_pretrained(tmp_path)
    assert pa.evaluate(traced(pa.load(tmp_path))) == pytest.approx(own(module, IDS) - own(module, OTHER), abs=2e-5)


@pytest.mark.parametrize("kind", ["qwen3_next", "openai-gpt"])
def test_all_paths_decode_to_the_change_in_transformers_logits(kind):
    logits = shrunken.oracle(kind)(torch.tensor([IDS, OTHER]), use_cache=False).logits[:, -1]
    change = (logits[0] - logits[1]) - (logits[0] - logits[1]).mean()
    raised = pa.decode(traced(derived(kind)), top=4).raises
    assert [token["id"] for token in raised] == change.topk(4).indices.tolist()
    assert [token["value"] for token in raised] == pytest.approx(change.topk(4).values.tolist(), abs=2e-5)
