"""Checkpoints that no family file covers, and that transformers reads for us."""

import json

import pytest
import tiny
import torch
import transformers
from safetensors.torch import load_file, save_file

import pathalg as pa

TEXT = {"vocab_size": 20, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "head_dim": 16}
TEXT |= {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.3, "pad_token_id": 0}
VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "image_size": 32}
IDS = torch.tensor([tiny.IDS])


def saved(folder, kind, auto=transformers.AutoModelForCausalLM, **fields):
    torch.manual_seed(0)
    model = auto.from_config(transformers.AutoConfig.for_model(kind, **fields)).eval()
    model.save_pretrained(folder)
    return model


def edit_config(folder, **fields):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | fields))


def assert_derived(given, model, **options):
    loaded = pa.load(given, **options)
    assert loaded.network.is_derived
    assert (pa.trace(loaded, tiny.IDS).logits() - model(IDS).logits[0]).abs().max() < 1e-4


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_mixture_of_experts(dtype, tmp_path):
    model = saved(tmp_path, "mixtral", **TEXT, num_local_experts=4)
    assert_derived(tmp_path, model, dtype=dtype)
    assert_derived(model, model, dtype=dtype)


def test_longrope_on_both_sides_of_its_switch(tmp_path):
    factors = {"short_factor": [1.0] * 8, "long_factor": [3.0] * 8, "original_max_position_embeddings": 24}
    rope = {"rope_type": "longrope", "rope_theta": 50.0, "factor": 4.0, **factors}
    model = saved(tmp_path, "llama", **TEXT, max_position_embeddings=96, rope_parameters=rope)
    for ids in (tiny.IDS, tiny.IDS * 3):
        expected = model(torch.tensor([ids])).logits[0, -1].log_softmax(-1)[3]
        assert pa.evaluate(pa.trace(tmp_path, ids, 3)) == pytest.approx(expected.item(), abs=1e-4)


def test_a_multimodal_model_runs_on_ids_alone(tmp_path):
    parts = {"text_config": TEXT | {"model_type": "llama"}, "vision_config": VISION}
    model = saved(tmp_path, "llava", transformers.AutoModelForImageTextToText, **parts)
    assert_derived(tmp_path, model)


def test_quantised_weights_are_dequantised(tmp_path):
    model, file = saved(tmp_path, "llama", **TEXT), tmp_path / "model.safetensors"
    state = load_file(file)
    for key in [key for key in state if key.endswith("proj.weight")]:
        state[key], state[f"{key}_scale_inv"] = (state[key] * 8).to(torch.float8_e4m3fn), torch.full((2, 2), 1 / 8)
        model.get_parameter(key).data = state[key].float() / 8
    save_file({key: tensor.clone() for key, tensor in state.items()}, file)
    edit_config(tmp_path, quantization_config={"quant_method": "fp8", "weight_block_size": [16, 16]})
    assert_derived(tmp_path, model)
    edit_config(tmp_path, quantization_config={"quant_method": "mine"})
    with pytest.raises(pa.PathalgError, match=r"cannot dequantise .* 'mine'"):
        pa.load(tmp_path)


@pytest.mark.parametrize(
    ("kind", "fields", "says"),
    [("bert", {}, "later tokens"), ("llama", {"is_encoder_decoder": True}, "an encoder")],
)
def test_what_is_no_causal_language_model_is_refused(kind, fields, says, tmp_path):
    saved(tmp_path, kind, **TEXT | fields)
    with pytest.raises(pa.PathalgError, match=says):
        pa.load(tmp_path)


def test_a_checkpoints_own_code_runs_only_when_it_is_trusted(tmp_path, monkeypatch):
    folder = tmp_path / "own"
    model = saved(folder, "llama", **TEXT)
    edit_config(folder, model_type="own", auto_map={"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"})
    (folder / "own.py").write_text(f"""
import transformers
open({str(tmp_path / "ran")!r}, "w").close()
class Config(transformers.LlamaConfig):
    model_type = "own"
class Model(transformers.LlamaForCausalLM):
    config_class = Config
""")
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    with pytest.raises(pa.PathalgError, match="trust_remote_code"):
        pa.load(folder)
    assert not (tmp_path / "ran").exists()
    assert_derived(folder, model, trust_remote_code=True)
