"""Dictionaries read from files compute what their makers' libraries do, or what their formats' descriptions say."""

import pickle
import shutil

import numpy as np
import pytest
import tiny
import torch
import torch.nn.functional as F
from dictionary_files import (
    EXPECTED,
    MADE,
    WEIGHTS,
    X,
    assert_computes,
    by_formula,
    circuit_tracer,
    edit,
    gemma_scope_1,
    gemma_scope_2,
    jump_weights,
    read,
    refused,
    sae,
)
from safetensors.torch import load_file, save_file

import pathalg as pa
from pathalg.errors import PathalgError
from pathalg.layers.encoder import decoder_rows, encode, encoder_rows, output_scale, reconstruct

SITES = {
    "saelens/standard": (0, "resid_pre"),
    "saelens/no-input-bias": (1, "resid_pre"),
    "saelens/constant-norm": (0, "resid_post"),
    "saelens/gated": (0, "resid_mid"),
    "saelens/jumprelu": (1, "resid_post"),
    "saelens/topk": (0, "mlp_out"),
    "saelens/topk-rescaled": (1, "mlp_out"),
    "saelens/topk-layer-norm": (1, "resid_mid"),
    "saelens/abstopk": (0, "resid_post"),
    "saelens/abstopk-rescaled": (1, "resid_pre"),
    "saelens/batchtopk": (0, "resid_post"),
    "saelens/transcoder": (0, "transcoder"),
    "saelens/skip-transcoder": (1, "transcoder"),
    "saelens/jumprelu-transcoder": (1, "transcoder"),
    "saelens/jumprelu-skip-transcoder": (0, "transcoder"),
    "saelens/old-standard": (1, "resid_pre"),
    "saelens/old-topk": (0, "resid_post"),
    "saelens/old-signed": (0, "resid_post"),
    "saelens/topk-transcoder": (0, "transcoder"),
    "saelens/topk-skip-transcoder": (1, "transcoder"),
    "sparsify/topk/layers.0": (0, "resid_post"),
    "sparsify/topk/layers.1": (1, "resid_post"),
    "sparsify/groupmax/h.0.mlp": (0, "mlp_out"),
    "sparsify/transcoder/layers.1.mlp": (1, "transcoder"),
    "sparsify/skip/layers.0.mlp": (0, "transcoder"),
}


@pytest.mark.parametrize("name", SITES)
def test_activations_and_outputs_equal_the_makers_own(name):
    [dictionary] = read(MADE / name)
    assert (dictionary.layer, dictionary.site, dictionary.n_features) == (*SITES[name], 40)
    expected = EXPECTED[f"{name}:activations"], EXPECTED[f"{name}:output"]
    assert_computes(dictionary, *expected)
    copy = pickle.loads(pickle.dumps(dictionary))
    assert_computes(copy, *(t.view(2, 4, -1) for t in expected), X.view(2, 4, -1))
    torch.testing.assert_close(encode(dictionary, X.double()).float(), expected[0])


@pytest.mark.parametrize("name", SITES)
def test_a_feature_adds_its_decoder_row_times_the_output_scale(name):
    [dictionary] = read(MADE / name)
    x, features = X.double(), torch.arange(40)
    activations = EXPECTED[f"{name}:activations"].double()
    written = activations @ decoder_rows(dictionary, features, x) * output_scale(dictionary, x)
    silent = reconstruct(dictionary, x, torch.zeros_like(activations))
    torch.testing.assert_close((silent + written).float(), EXPECTED[f"{name}:output"])


@pytest.mark.parametrize("name", ["saelens/gated", "saelens/topk-rescaled", "sparsify/topk/layers.0"])
def test_an_encoder_row_is_the_slope_of_a_firing_feature(name):
    [dictionary] = read(MADE / name)
    x = X[1].double()
    firing = encode(dictionary, x).nonzero()[:, 0]
    slopes = (encode(dictionary, x + 1e-6 * torch.eye(24).double()) - encode(dictionary, x)).T / 1e-6
    torch.testing.assert_close(encoder_rows(dictionary, firing, x), slopes[firing])


@pytest.mark.parametrize(
    ("name", "reads", "before_out_norm"),
    [
        ("saelens/transcoder", "mlp_in", False),
        ("saelens/skip-transcoder", "stream", True),
        ("saelens/jumprelu-transcoder", "normalised", False),
        ("saelens/topk", "mlp_in", False),
        ("saelens/topk-transcoder", "mlp_in", True),
        ("saelens/topk-skip-transcoder", "stream", False),
        ("sparsify/groupmax", "mlp_in", True),
        ("sparsify/transcoder", "mlp_in", True),
    ],
)
def test_hooks_say_on_which_side_of_each_norm_a_dictionary_sits(name, reads, before_out_norm):
    [dictionary] = read(MADE / name, family="gemma2")
    assert (dictionary.reads, dictionary.before_out_norm) == (reads, before_out_norm)


def test_hooks_whose_meaning_depends_on_the_library(tmp_path):
    folded = {"model_from_pretrained_kwargs": {"fold_ln": True}}
    assert read(sae(tmp_path / "b", "transcoder", metadata=folded))[0].reads == "normalised"
    assert read(sae(tmp_path / "c", "transcoder", reads="hook_mlp_in"))[0].reads == "stream"
    modules = {"hf_hook_name": "model.layers.0.pre_feedforward_layernorm.output"}
    modules["hf_hook_name_out"] = "model.layers.0.post_feedforward_layernorm.output"
    converted = sae(tmp_path / "d", "transcoder", reads="hook_mlp_in", metadata=modules)
    assert read(converted, family="gemma3_text")[0].reads == "mlp_in"


@pytest.mark.parametrize(
    ("metadata", "after_gain"),
    [
        ({"sae_lens_version": "6.31.0"}, True),
        ({"sae_lens_version": "6.60.9", "sae_lens_training_version": "5.3.0"}, True),
        ({"sae_lens_version": "6.40.0", "transformer_lens_version": 2}, True),
        ({"sae_lens_version": "6.40.0", "transformer_lens_version": 3}, False),
        ({"sae_lens_version": "6.57.1"}, False),
        ({"model_from_pretrained_kwargs": {"fold_ln": True}}, False),
    ],
)
def test_hook_normalized_is_on_the_side_of_the_gain_that_its_trainer_had_it(tmp_path, metadata, after_gain):
    w = load_file(sae(tmp_path, "transcoder", reads="ln2.hook_normalized", metadata=metadata) / WEIGHTS)
    norm, kept = tiny.oracle("opt").model.decoder.layers[0].final_layer_norm, []
    with norm.register_forward_hook(lambda _, x, out: kept.append(out if after_gain else F.layer_norm(x[0], (24,)))):
        tiny.logits("opt", tiny.IDS)
    run = pa.trace(pa.load(tiny.oracle("opt"), features=tmp_path), tiny.IDS, 3, 4, measure="logit")
    expected = (kept[0].view(-1, 24) @ w["W_enc"] + w["b_enc"]).relu()
    torch.testing.assert_close(run.activations("f0").float(), expected, atol=1e-4, rtol=0)


def test_hook_normalized_is_refused_where_it_could_mean_either(tmp_path):
    either = sae(tmp_path / "a", "transcoder", reads="ln2.hook_normalized", metadata={"sae_lens_version": "6.40.0"})
    for folder in (either, circuit_tracer(tmp_path / "b", feature_input_hook="ln2.hook_normalized")):
        refused("set transformer_lens_version", folder)
        assert read(folder, family="llama")[0].reads == "normalised"
        refused("no norm before its MLPs", folder, family="olmo2")
    stated = circuit_tracer(tmp_path / "b", feature_input_hook="ln2.hook_normalized", transformer_lens_version=2)
    assert read(stated)[0].reads == "mlp_in"


@pytest.mark.parametrize(
    ("metadata", "centred"),
    [
        ({"sae_lens_version": "3.19.1", "model_from_pretrained_kwargs": {}}, True),
        ({"sae_lens_training_version": "3.2.0"}, True),
        ({"sae_lens_version": "3.19.2"}, False),
        ({"sae_lens_version": "3.2.0", "sae_lens_training_version": None}, False),
        ({"sae_lens_version": "3.2.0", "model_from_pretrained_kwargs": {"center_writing_weights": False}}, False),
    ],
)
def test_early_saelens_centred_the_model_unless_told_not_to(tmp_path, metadata, centred):
    w = load_file(sae(tmp_path, metadata=metadata | {"model_name": "pythia-70m"}) / WEIGHTS)
    f = ((X - centred * X.mean(-1, keepdim=True) - w["b_dec"]) @ w["W_enc"] + w["b_enc"]).relu()
    assert_computes(read(tmp_path)[0], f, f @ w["W_dec"] + w["b_dec"])


def test_centring_is_read_from_the_config_or_known_from_the_release(tmp_path):
    stated = sae(tmp_path / "a", metadata={"model_from_pretrained_kwargs": {"center_writing_weights": True}})
    known = sae(tmp_path / "GPT2-Small-SAEs-Reformatted" / "blocks.0.hook_resid_post")
    early = shutil.copytree(MADE / "saelens/old-standard", tmp_path / "copy")
    edit(early / "cfg.json", model_name="gpt2-small")
    for folder in (stated, known, early):
        w = load_file(folder / WEIGHTS)
        f = ((X - X.mean(-1, keepdim=True) - w["b_dec"]) @ w["W_enc"] + w["b_enc"]).relu()
        assert_computes(read(folder)[0], f, f @ w["W_dec"] + w["b_dec"])
    assert not read(stated, family="llama")[0].centred


def test_old_saelens_tensors(tmp_path):
    folder = shutil.copytree(MADE / "saelens/batchtopk", tmp_path / "a")
    logs = load_file(folder / WEIGHTS)["threshold"].log()
    edit(folder / WEIGHTS, threshold=None, log_threshold=logs, scaling_factor=torch.ones(40))
    assert_computes(read(folder)[0], EXPECTED["saelens/batchtopk:activations"], EXPECTED["saelens/batchtopk:output"])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_weights_keep_their_stored_type(tmp_path, dtype):
    file = gemma_scope_2(tmp_path, "transcoder", skip=True) / "params.safetensors"
    stored = {key: t.to(dtype) for key, t in jump_weights().items()}
    save_file(stored, file)
    [dictionary] = read(file)
    assert dictionary.W_enc.dtype == dictionary.W_dec.dtype == dtype
    assert_computes(dictionary, *by_formula({key: t.float() for key, t in stored.items()}, skip=True))


@pytest.mark.parametrize(("save", "order"), [(np.savez, "C"), (np.savez, "F"), (np.savez_compressed, "C")])
@pytest.mark.parametrize(("kind", "site"), [("res", "resid_post"), ("mlp", "mlp_out"), ("transcoders", "transcoder")])
def test_gemma_scope_1(tmp_path, kind, site, save, order):
    gemma_scope_1(tmp_path, kind, save=save, order=order)
    [dictionary] = read(tmp_path / f"gemma-scope-2b-pt-{kind}", family="gemma2", name="google/gemma-2-2b")
    assert (dictionary.layer, dictionary.site, dictionary.before_out_norm) == (1, site, False)
    assert site != "transcoder" or dictionary.reads == "normalised"
    assert_computes(dictionary, *by_formula(jump_weights()))


@pytest.mark.parametrize("configured", [False, True])
@pytest.mark.parametrize(
    ("site", "reads", "writes"),
    [
        ("resid_post", "output", "output"),
        ("mlp_out", "post_feedforward_layernorm.output", "post_feedforward_layernorm.output"),
        ("transcoder", "pre_feedforward_layernorm.output", "post_feedforward_layernorm.output"),
    ],
)
def test_gemma_scope_2(tmp_path, site, reads, writes, configured):
    skip = site == "transcoder"
    config = {"hf_hook_point_in": f"model.layers.1.{reads}", "hf_hook_point_out": f"model.layers.1.{writes}"}
    config |= {"model_name": "gemma-v3-270m-pt", "affine_connection": skip}
    folder = gemma_scope_2(tmp_path, "any", skip, **config) if configured else gemma_scope_2(tmp_path, site, skip)
    [found] = read(folder, family="gemma3_text", name="google/gemma-3-270m")
    assert (found.layer, found.site, found.reads, found.before_out_norm) == (1, site, "mlp_in", False)
    assert_computes(found, *by_formula(jump_weights(), skip=skip))


@pytest.mark.parametrize("n_features", [40, 24])
@pytest.mark.parametrize(
    ("extras", "config", "activation"),
    [
        ([], {}, torch.relu),
        (["activation_function.threshold", "W_skip"], {}, None),
        (["k"], {"activation": "topk", "k": 22}, lambda z: z * (z >= z.sort().values[:, -22, None])),
    ],
)
def test_circuit_tracer(tmp_path, extras, config, activation, n_features):
    found = read(circuit_tracer(tmp_path, extras, n_features, **config), family="llama")
    assert [(d.layer, d.site, d.reads) for d in found] == [(0, "transcoder", "stream"), (1, "transcoder", "stream")]
    for layer, dictionary in enumerate(found):
        assert_computes(dictionary, *by_formula(jump_weights(n_features, layer), activation, "W_skip" in extras))
    assert [d.layer for d in read(tmp_path / "layer_1.safetensors")] == [1]


@pytest.mark.parametrize("shape", [(), (1,)])
def test_one_threshold_may_serve_every_feature(tmp_path, shape):
    file = circuit_tracer(tmp_path) / "layer_0.safetensors"
    edit(file, **{"activation_function.threshold": torch.full(shape, 0.5)})
    assert_computes(read(file)[0], *by_formula(jump_weights(), lambda z: z * (z > 0.5)))


def test_sparsifys_signed_top_k_keeps_the_largest_magnitudes(tmp_path):
    folder = shutil.copytree(MADE / "sparsify/topk/layers.0", tmp_path / "layers.0")
    edit(folder / "cfg.json", signed=True)
    w = load_file(folder / "sae.safetensors")
    z = (X - w["b_dec"]) @ w["encoder.weight"].T + w["encoder.bias"]
    f = z * (z.abs() >= z.abs().sort().values[:, -5, None])
    assert_computes(read(folder)[0], f, f @ w["W_dec"] + w["b_dec"])


def test_a_parent_folder_opens_every_layer_and_a_file_opens_one(monkeypatch):
    assert [d.layer for d in read(MADE / "sparsify/topk")] == [0, 1]
    assert [d.layer for d in read(MADE / "saelens/jumprelu" / WEIGHTS, str(MADE / "saelens/gated"))] == [0, 1]
    monkeypatch.chdir(MADE / "sparsify/topk/layers.1")
    assert [read(source)[0].layer for source in (".", "sae.safetensors", "cfg.json", "../layers.0")] == [1, 1, 1, 0]


def test_only_the_decoder_rows_of_firing_features_are_touched(tmp_path):
    w = load_file(sae(tmp_path) / WEIGHTS)
    w["b_enc"][7], w["W_dec"][7] = -100, torch.nan
    edit(tmp_path / WEIGHTS, **w)
    [dictionary] = read(tmp_path)
    assert reconstruct(dictionary, X, encode(dictionary, X)).isfinite().all()
    with pytest.raises(PathalgError, match=r"decoder of .* has NaN"):
        decoder_rows(dictionary, torch.tensor([7]), X)
    edit(tmp_path / WEIGHTS, W_enc=torch.full((24, 40), torch.nan))
    with pytest.raises(PathalgError, match=r"encoder of .* has NaN"):
        encode(read(tmp_path)[0], X)
