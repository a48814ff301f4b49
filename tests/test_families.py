import copy
import json
from types import SimpleNamespace

import pytest
import tiny
import torch
import transformers
from conftest import DATA

import pathalg as pa
from pathalg.layers.transformer import final_stream, logits
from pathalg.loading.families import FAMILIES


def our_logits(model, ids):
    machine = model.weights()
    return logits(machine.network, final_stream(machine, [ids]))[0].float()


@pytest.mark.parametrize("name", tiny.CONFIGS)
def test_logits_match_transformers_from_memory_and_from_a_folder(name, tmp_path):
    tiny.oracle(name).save_pretrained(tmp_path)
    for model in (tiny.model(name, "float32"), pa.load(tmp_path)):
        assert (our_logits(model, tiny.IDS) - tiny.logits(name, tiny.IDS)).abs().max() < 1e-4


@pytest.mark.parametrize("rule", ["frozen", "gate", "contrast"])
@pytest.mark.parametrize("name", tiny.CONFIGS)
def test_paths_add_up_to_the_logit_or_its_change(name, rule):
    run = pa.trace(tiny.model(name), tiny.IDS, 3, 4, tiny.OTHER, rule=rule)
    assert pa.evaluate(run, "order 0-1") + pa.evaluate(run, "order 2-9") == pytest.approx(run.output, abs=1e-9)
    assert pa.evaluate(run, by="source").value == pytest.approx(run.output, abs=1e-9)
    prompt, baseline = (tiny.logits(name, ids)[-1, 3:5] for ids in (tiny.IDS, tiny.OTHER))
    cap = tiny.CONFIGS[name].get("final_logit_softcapping")
    if rule != "contrast" and cap:
        assert "before the model's final cap" in str(run)
        prompt = cap * torch.atanh(prompt.double() / cap)
    expected = prompt - baseline * (rule == "contrast")
    assert run.output == pytest.approx(float(expected[0] - expected[1]), abs=1e-4)


@pytest.mark.parametrize("name", ["folded", "layernorm", "shortformer"])
def test_transformer_lens_checkpoints(name):
    folder = DATA / "lens" / name
    expected = json.loads((folder / "expected.json").read_text())
    state, config = torch.load(folder / "model_final.pth"), json.loads((folder / "config.json").read_text())
    for model in (pa.load(folder), pa.load(state, config=config), pa.load(folder / "model_final.pth", config=config)):
        assert our_logits(model, expected["ids"])[-1].tolist() == pytest.approx(expected["last_logits"], abs=1e-3)
    run = pa.trace(model, expected["ids"], 7)
    assert pa.evaluate(run, by="order").value == pytest.approx(expected["last_logits"][7], abs=1e-3)


@pytest.mark.parametrize(
    ("name", "old"),
    [
        ("gpt_neox", {"rotary_pct": 0.5, "rotary_emb_base": 50}),
        (
            "llama/yarn",
            {"rope_theta": 50, "rope_scaling": {"type": "yarn", "factor": 2, "original_max_position_embeddings": 8}},
        ),
        (
            "gemma3_text",
            {"rope_theta": 30, "rope_local_base_freq": 5, "rope_scaling": {"rope_type": "linear", "factor": 3.0}},
        ),
        ("gemma3_text", {"layer_types": None, "sliding_window_pattern": 1}),
        ("qwen2", {"layer_types": None, "use_sliding_window": False}),
        ("mistral", {"sliding_window": None}),
        ("smollm3", {"layer_types": None, "no_rope_layers": [0, 1]}),
        ("phi", {"partial_rotary_factor": 0.25, "rope_theta": 50.0}),
        ("phi3", {"partial_rotary_factor": 0.75, "rope_theta": 50.0, "sliding_window": None}),
    ],
)
def test_older_spellings_mean_what_they_do_in_transformers(name, old, tmp_path):
    tiny.oracle(name).save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    del config["rope_parameters"]
    (tmp_path / "config.json").write_text(json.dumps(config | old))
    oracle = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation="eager")
    expected = oracle(torch.tensor([tiny.IDS])).logits[0]
    assert (our_logits(pa.load(tmp_path), tiny.IDS) - expected).abs().max() < 1e-4


@pytest.mark.parametrize("both", [False, True])
@pytest.mark.parametrize(
    "name", [name for name in FAMILIES if transformers.CONFIG_MAPPING[name].attribute_map and name in tiny.CONFIGS]
)
def test_a_field_may_go_by_its_alias_in_transformers(name, both):
    oracle = tiny.oracle(name)
    config = oracle.config.to_dict()
    for alias, key in oracle.config.attribute_map.items():
        config[alias] = config.pop(key)
        if both:
            config[key] = config[alias] if "layer" in key else 2 * config[alias]
            assert getattr(type(oracle.config).from_dict(dict(config)), key) == config[alias]
    model = pa.load(oracle.state_dict(), config=config)
    assert (our_logits(model, tiny.IDS) - tiny.logits(name, tiny.IDS)).abs().max() < 1e-4


@pytest.mark.parametrize(("key", "own"), [("rope_theta", "rotary_emb_base"), ("partial_rotary_factor", "rotary_pct")])
def test_a_neox_setting_that_transformers_would_ignore_gets_a_warning(key, own):
    config = tiny.oracle("gpt_neox").config.to_dict()
    rope = config["rope_parameters"] = dict(config["rope_parameters"])
    config[key] = rope.pop(key)
    with pytest.warns(pa.PathalgWarning, match=f"{key} only at its top level.*name it {own}"):
        model = pa.load(tiny.oracle("gpt_neox").state_dict(), config=config)
    assert (our_logits(model, tiny.IDS) - tiny.logits("gpt_neox", tiny.IDS)).abs().max() < 1e-4


def test_gemma3_inside_its_image_model(tmp_path):
    vision = {
        "hidden_size": 8,
        "intermediate_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "image_size": 32,
    }
    config = transformers.Gemma3Config(
        text_config=tiny.oracle("gemma3_text").config.to_dict(), vision_config=vision, mm_tokens_per_image=4
    )
    whole = transformers.Gemma3ForConditionalGeneration(config)
    whole.model.language_model.load_state_dict(tiny.oracle("gemma3_text").model.state_dict())
    whole.save_pretrained(tmp_path)
    for model in (pa.load(whole), pa.load(tmp_path)):
        assert (our_logits(model, tiny.IDS) - tiny.logits("gemma3_text", tiny.IDS)).abs().max() < 1e-4


@pytest.mark.parametrize("form", ["shards", "pickle", "old pickle"])
def test_other_file_forms(form, tmp_path):
    oracle = tiny.oracle("llama")
    oracle.save_pretrained(tmp_path, max_shard_size="8KB" if form == "shards" else "1GB")
    if form != "shards":
        (tmp_path / "model.safetensors").unlink()
        torch.save(oracle.state_dict(), tmp_path / "pytorch_model.bin", _use_new_zipfile_serialization=form == "pickle")
    assert (our_logits(pa.load(tmp_path), tiny.IDS) - tiny.logits("llama", tiny.IDS)).abs().max() < 1e-4


@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("fits", [True, False])
def test_narrow_files_are_computed_in_float32(stored, fits, tmp_path, monkeypatch):
    tiny.oracle("gemma2").save_pretrained(tmp_path / "wide")
    load = transformers.AutoModelForCausalLM.from_pretrained
    load(tmp_path / "wide", dtype=stored).save_pretrained(tmp_path / "narrow")
    expected = load(tmp_path / "narrow", dtype=torch.float32, attn_implementation="eager")(torch.tensor([tiny.IDS]))
    if not fits:
        monkeypatch.setattr("pathalg.loading.checkpoint.physical_memory", lambda: 1000)
    model = pa.load(tmp_path / "narrow", dtype="bfloat16" if stored == torch.bfloat16 else "float32")
    assert model.weights().network.embed.dtype == (torch.float32 if fits and stored == torch.float16 else stored)
    assert (our_logits(model, tiny.IDS) - expected.logits[0]).abs().max() < 1e-4
    ranking = pa.rank(pa.trace(model, tiny.IDS, 3, 4, tiny.OTHER), prove=True)
    assert ranking.total == pytest.approx(ranking.output, abs=1e-4)


def test_a_model_in_memory_is_copied_and_left_alone():
    state, config = tiny.lens()
    before = {key: tensor.clone().requires_grad_() for key, tensor in state.items()}
    model = pa.load(before, config=config, dtype="float64")
    pa.heads(model)
    assert all(torch.equal(before[key], state[key]) for key in state)
    before["embed.W_E"].data.zero_()
    assert pa.trace(model, tiny.IDS, 3).output == pa.trace(tiny.load_lens(), tiny.IDS, 3).output


class Bridge(torch.nn.Module):
    """What is used of a TransformerLens 4 bridge, around a transformers model."""

    def __init__(self, inner, tampered):
        super().__init__()
        self.original_model, self.tampered, self.cfg = inner, tampered, type("Config", (), {"model_name": "bridge"})

    def tl_parameters(self):
        raise AssertionError("only families with fused QKV are read this way")

    def forward(self, ids, **_):
        return self.original_model(ids).logits * (2 if self.tampered else 1)


def test_a_bridge_is_checked_against_its_own_output():
    model = pa.load(Bridge(tiny.oracle("llama"), tampered=False))
    assert (our_logits(model, tiny.IDS) - tiny.logits("llama", tiny.IDS)).abs().max() < 1e-4
    with pytest.raises(pa.PathalgError, match="its own output"):
        pa.load(Bridge(tiny.oracle("llama"), tampered=True))


class SplitBridge(torch.nn.Module):
    """A bridge around GPT-2. It has split the fused Q, K and V into weights of its own, which have since been
    edited, so the model inside it is out of date."""

    def __init__(self, edited):
        super().__init__()
        self.original_model, self.edited = tiny.oracle("gpt2"), edited
        sizes = {"n_layers": 2, "n_heads": 2, "d_model": 24, "d_head": 12, "d_mlp": 20, "n_ctx": 16, "d_vocab": 20}
        self.cfg = SimpleNamespace(model_name="bridge", normalization_type="LN", act_fn="gelu_new", **sizes)

    def tl_parameters(self):
        inner = self.edited.transformer
        state = {"embed.W_E": inner.wte.weight, "pos_embed.W_pos": inner.wpe.weight, "unembed.W_U": inner.wte.weight.T}
        state |= {"ln_final.w": inner.ln_f.weight, "ln_final.b": inner.ln_f.bias}
        for i, block in enumerate(inner.h):
            fused, out, mlp = block.attn.c_attn, block.attn.c_proj, block.mlp
            own = {"attn.W_O": out.weight.view(2, 12, 24), "attn.b_O": out.bias}
            for port, weight, bias in zip("QKV", fused.weight.chunk(3, 1), fused.bias.chunk(3), strict=True):
                own[f"attn.W_{port}"] = weight.unflatten(1, (2, 12)).transpose(0, 1)
                own[f"attn.b_{port}"] = bias.view(2, 12)
            for name, linear in (("in", mlp.c_fc), ("out", mlp.c_proj)):
                own |= {f"mlp.W_{name}": linear.weight, f"mlp.b_{name}": linear.bias}
            for name, norm in (("ln1", block.ln_1), ("ln2", block.ln_2)):
                own |= {f"{name}.w": norm.weight, f"{name}.b": norm.bias}
            state |= {f"blocks.{i}.{key}": tensor for key, tensor in own.items()}
        return state

    def forward(self, ids, **_):
        return self.edited(ids).logits


def test_a_bridge_that_has_split_its_fused_qkv_is_read_from_its_own_weights():
    edited = copy.deepcopy(tiny.oracle("gpt2"))
    edited.transformer.h[0].attn.c_attn.weight[:, 48:60] *= -1
    expected = edited(torch.tensor([tiny.IDS])).logits[0]
    assert (expected - tiny.logits("gpt2", tiny.IDS)).abs().max() > 0.1
    assert (our_logits(pa.load(SplitBridge(edited)), tiny.IDS) - expected).abs().max() < 1e-4


def test_scores_far_below_zero_never_let_attention_see_the_future():
    state, config = tiny.lens(biases=True)
    state |= {"blocks.0.attn.b_Q": torch.full((2, 4), 500.0), "blocks.0.attn.b_K": torch.full((2, 4), -500.0)}
    pattern = pa.attention(pa.load(state, config=config), "0.0", tiny.IDS).pattern
    assert not pattern.triu(1).any()
    assert pattern.sum(1).tolist() == pytest.approx([1] * len(tiny.IDS))
