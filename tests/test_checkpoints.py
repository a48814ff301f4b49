"""A loaded model is its own: no later change to a file, and no setting of the caller's, alters it."""

import copy
import os
import pickle
import shutil

import pytest
import tiny
import torch
import torch.nn.functional as F
from conftest import ROOT
from safetensors.torch import save, save_file
from test_families import our_logits

import pathalg as pa

STATE, CONFIG = tiny.lens()
OTHER_STATE = tiny.lens(seed=1)[0]


def output(model, **settings):
    return pa.trace(model, tiny.IDS, 3, 4, **settings).output


def write(state, file):
    """In place, as `cp` and `torch.save` do."""
    file.write_bytes(save(state)) if file.suffix == ".safetensors" else torch.save(state, file)


def replace(file):
    write(OTHER_STATE, file.with_stem("new"))
    file.with_stem("new").replace(file)


@pytest.fixture(params=["one.pt", "model.safetensors", "pytorch_model.bin"])
def saved(request, tmp_path):
    file = tmp_path / request.param
    write(STATE, file)
    os.utime(file, (0, 0))  # so that a change within one tick of the clock still shows
    return file, pa.load(file if request.param == "one.pt" else tmp_path, config=CONFIG, dtype="float64")


changes = pytest.mark.parametrize(
    "change", [lambda file: write(OTHER_STATE, file), replace, lambda file: os.truncate(file, 10), os.remove]
)


@changes
@pytest.mark.parametrize("large", [0, 2**23])
def test_weights_that_fit_outlive_their_file(saved, change, large, monkeypatch):
    monkeypatch.setattr("pathalg.loading.checkpoint._LARGE", large)
    file, model = saved
    output(model)
    change(file)
    with pytest.raises(pa.PathalgError, match="changed since it was loaded"):
        output(model, dtype="float32")
    assert output(model) == pytest.approx(output(tiny.load_lens()), abs=1e-12)


@changes
def test_a_change_before_the_first_use_is_refused(saved, change):
    file, model = saved
    change(file)
    with pytest.raises(pa.PathalgError, match="changed since it was loaded"):
        output(model)


def test_new_weights_beside_the_old_are_not_read_in_their_place(tmp_path):
    torch.save(STATE, tmp_path / "pytorch_model.bin")
    model = pa.load(tmp_path, config=CONFIG)
    save_file(OTHER_STATE, tmp_path / "model.safetensors")
    with pytest.raises(pa.PathalgError, match="changed since it was loaded"):
        output(model)


def test_a_loaded_model_takes_another_dtype_and_otherwise_keeps_its_own():
    single = pa.load(STATE, config=CONFIG)
    double = pa.load(single, dtype="float64")
    assert output(double) == output(tiny.load_lens()) != output(single)
    assert pa.load(double) is double
    assert output(pa.load(double, device="cpu")) == output(double)
    assert output(pa.load(double, dtype="float32")) == output(single)
    with pytest.raises(pa.PathalgError, match="device 'nowhere'"):
        output(pa.load(double, device="nowhere"))


@pytest.mark.parametrize("used", [False, True])
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_model_can_be_pickled_and_copied(clone, used, saved):
    for model in (saved[1], pa.load(tiny.oracle("gpt2")), pa.load("induction")):
        if used:
            output(model)
        assert output(clone(model)) == pytest.approx(output(model), abs=1e-6)
    assert pa.trace(clone(model), "A B A", "B").tokens == pa.trace("induction", "A B A", "B").tokens
    assert clone(pa.load("2x4")).n_heads == 4


def test_a_pickle_holds_no_access_token():
    for name in ("induction", "two-layer"):
        model = pa.load(name, token="not-a-real-token")
        assert b"not-a-real-token" not in pickle.dumps(pa.trace(model, "A B A", "B"))


@pytest.mark.parametrize("pickled", [False, True])
def test_loading_ignores_torchs_defaults(pickled, tmp_path):
    tiny.oracle("gemma2").save_pretrained(tmp_path)
    if pickled:
        (tmp_path / "model.safetensors").unlink()
        torch.save(tiny.oracle("gemma2").state_dict(), tmp_path / "pytorch_model.bin")
    torch.set_default_dtype(torch.float16)
    try:
        with torch.device("meta"), torch.inference_mode(), torch.autocast("cpu"):
            model = pa.load(tmp_path)
            network = model.weights().network
    finally:
        torch.set_default_dtype(torch.float32)
    assert not network.embed.is_inference()
    assert network.norm.gain.dtype == torch.float32  # not every device has float64
    assert (our_logits(model, tiny.IDS) - tiny.logits("gemma2", tiny.IDS)).abs().max() < 1e-4


@pytest.mark.parametrize("version", [3, 4])
def test_the_biases_of_a_gated_transformer_lens_mlp(version):
    state, config = tiny.lens(n_layers=1, attn_only=False, gated_mlp=True, biases=True, d_mlp=7, act_fn="silu")
    state["blocks.0.attn.W_O"].zero_()
    shapes = {"W_in": (12, 7), "W_gate": (12, 7), "W_out": (7, 12), "b_in": (7,), "b_out": (12,)}
    shapes |= {"b_gate": (7,)} if version == 4 else {}
    random = torch.Generator().manual_seed(0)
    w = {key: torch.randn(shape, generator=random, dtype=torch.float64) for key, shape in shapes.items()}
    stream = state["embed.W_E"][tiny.IDS[-1]] + state["pos_embed.W_pos"][len(tiny.IDS) - 1]
    x = F.layer_norm(stream, [12])
    if version == 4:
        hidden = F.silu(x @ w["W_gate"] + w["b_gate"]) * (x @ w["W_in"] + w["b_in"])
    else:
        hidden = F.silu(x @ w["W_gate"]) * (x @ w["W_in"]) + w["b_in"]
    logits = F.layer_norm(stream + hidden @ w["W_out"] + w["b_out"], [12]) @ state["unembed.W_U"]
    model = pa.load(state | {f"blocks.0.mlp.{key}": t for key, t in w.items()}, config=config, dtype="float64")
    assert output(model) == pytest.approx(float(logits[3] - logits[4]), abs=1e-9)


def test_an_escape_code_in_a_folders_name_is_spelt_out(tmp_path):
    folder = shutil.copytree(ROOT / "models" / "weights" / "induction", tmp_path / "\x1b[31mred")
    model = pa.load(folder)
    texts = [repr(model), repr(pa.expand(model)), str(pa.heads(model)), repr(pa.trace(model, "A B A", "B"))]
    for damaged in ("model.safetensors", "config.json"):
        (folder / damaged).write_text("{")
        with pytest.raises(pa.PathalgError) as raised:
            pa.heads(folder)
        texts.append(str(raised.value))
    assert all("\x1b" not in text and r"\x1b[31mred" in text.replace("\n  ", "") for text in texts)  # unfolded
