import json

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
    expected = prompt - baseline * (rule == "contrast")
    assert run.output == pytest.approx(float(expected[0] - expected[1]), abs=1e-4)


@pytest.mark.parametrize("name", ["folded", "layernorm", "shortformer"])
def test_transformer_lens_checkpoints(name):
    folder = DATA / "lens" / name
    expected = json.loads((folder / "expected.json").read_text())
    state, config = torch.load(folder / "model_final.pth"), json.loads((folder / "config.json").read_text())
    for model in (pa.load(folder), pa.load(state, config=config), pa.load(folder / "model_final.pth", config=config)):
        assert our_logits(model, expected["ids"])[-1].tolist() == pytest.approx(expected["last_logits"], abs=1e-3)
    run = pa.trace(model, expected["ids"], 7, measure="logit")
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


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("gpt_neox", {"rope_parameters": None, "rope_theta": 50.0, "rotary_pct": 0.5}),
        ("gpt_neox", {"rope_parameters": None, "num_attention_heads": 3, "partial_rotary_factor": 0.5}),
        ("gpt_neo", {"attention_layers": ["local", "local"]}),
        ("llama", {"is_llama_config": True, "sliding_window": 2, "final_logit_softcapping": 1.0, "lr": 0.1}),
        ("mistral", {"attention_bias": True, "partial_rotary_factor": 0.5}),
    ],
)
def test_a_field_is_heeded_just_when_transformers_heeds_it(name, fields, tmp_path):
    tiny.oracle(name).save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(json.loads((tmp_path / "config.json").read_text()) | fields))
    oracle = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation="eager")
    expected = oracle(torch.tensor([tiny.IDS])).logits[0]
    assert (our_logits(pa.load(tmp_path), tiny.IDS) - expected).abs().max() < 1e-4


@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_knows_every_field_that_transformers_declares(name):
    config = transformers.CONFIG_MAPPING[name]()
    assert pa.load({}, config=config).n_layers == config.get_text_config().num_hidden_layers


def test_gemma3_inside_its_image_model(tmp_path):
    vision = {
        "hidden_size": 8,
        "intermediate_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "image_size": 32,
    }
    text = tiny.oracle("gemma3_text").config.to_dict() | {"final_logit_softcapping": 1.0}  # which it does not apply
    config = transformers.Gemma3Config(text_config=text, vision_config=vision, mm_tokens_per_image=4)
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
        monkeypatch.setattr("pathalg.memory.physical_memory", lambda: 1000)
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


def test_scores_far_below_zero_never_let_attention_see_the_future():
    state, config = tiny.lens(biases=True)
    state |= {"blocks.0.attn.b_Q": torch.full((2, 4), 500.0), "blocks.0.attn.b_K": torch.full((2, 4), -500.0)}
    pattern = pa.attention(pa.load(state, config=config), "0.0", tiny.IDS).pattern
    assert not pattern.triu(1).any()
    assert pattern.sum(1).tolist() == pytest.approx([1] * len(tiny.IDS))
