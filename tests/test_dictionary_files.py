"""Dictionaries read from files compute what their makers' libraries do, or what their formats' descriptions say."""

import json
import pickle
import re
import shutil
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import tiny
import torch
import yaml
from conftest import DATA
from dictionary_files import write_sae
from safetensors.torch import load_file, save_file

from pathalg.errors import PathalgError, PathalgWarning
from pathalg.layers.encoder import decoder_rows, encode, encoder_rows, output_scale, reconstruct
from pathalg.loading.dictionaries import read_dictionaries
from pathalg.loading.families import blueprint
from pathalg.loading.settings import Settings

pytestmark = pytest.mark.filterwarnings("error::pathalg.errors.PathalgWarning")

MADE = DATA / "dictionaries"
EXPECTED = load_file(MADE / "expected.safetensors")
X = EXPECTED["x"]
WEIGHTS = "sae_weights.safetensors"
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
    "sparsify/topk/layers.0": (0, "resid_post"),
    "sparsify/topk/layers.1": (1, "resid_post"),
    "sparsify/groupmax/h.0.mlp": (0, "mlp_out"),
    "sparsify/transcoder/layers.1.mlp": (1, "transcoder"),
    "sparsify/skip/layers.0.mlp": (0, "transcoder"),
}


def read(*sources, family="gpt2", name="model", **hub_options):
    config = tiny.lens(d_model=24)[1] if family == "lens" else tiny.oracle(family).config.to_dict()
    return read_dictionaries(sources, blueprint(Settings(config, name)).network, name, hub_options)


def assert_computes(dictionary, activations, output, x=X):
    assert 0 < activations.count_nonzero() < activations.numel()
    ours = encode(dictionary, x)
    torch.testing.assert_close(ours, activations.to(x))
    torch.testing.assert_close(reconstruct(dictionary, x, ours), output.to(x))


def refused(message, *sources, **options):
    with pytest.raises(PathalgError, match=message):
        read(*sources, **options)


def edit(file, **changes):
    """Replace a config's fields or a file's tensors. None removes one."""
    if file.suffix == ".json":
        file.write_text(json.dumps(json.loads(file.read_text()) | changes))
    else:
        save_file({key: t.clone() for key, t in (load_file(file) | changes).items() if t is not None}, file)


def sae(folder, site="resid_post", layer=0, **fields):
    return write_sae(folder, layer, site, 24, 40, 0, **fields)


def jump_weights(n_features=40, seed=0):
    """Under Gemma Scope 2's names. Some thresholds are negative, where a jump differs from a ReLU."""
    random = torch.Generator().manual_seed(seed)
    shapes = {"w_enc": (24, n_features), "w_dec": (n_features, 24), "b_enc": (n_features,), "b_dec": (24,)}
    shapes |= {"threshold": (n_features,), "affine_skip_connection": (24, 24)}
    return {key: 0.3 * torch.randn(shape, generator=random) for key, shape in shapes.items()}


def by_formula(w, activation=None, skip=False):
    z = X @ w["w_enc"] + w["b_enc"]
    f = activation(z) if activation else z * (z > w["threshold"])
    return f, f @ w["w_dec"] + w["b_dec"] + (X @ w["affine_skip_connection"] if skip else 0)


def gemma_scope_1(root, kind="res", layer="layer_1", save=np.savez, order="C", **changes):
    folder = root / f"gemma-scope-2b-pt-{kind}" / layer / "width_16k" / "average_l0_82"
    folder.mkdir(parents=True)
    arrays = {k.replace("w_", "W_"): np.asarray(t, order=order) for k, t in jump_weights().items() if "skip" not in k}
    save(folder / "params.npz", **arrays | changes)
    return folder


def gemma_scope_2(root, kind, skip=False, **config):
    folder = root / kind / "layer_1_width_16k_l0_small"
    folder.mkdir(parents=True)
    save_file({k: t for k, t in jump_weights().items() if skip or "skip" not in k}, folder / "params.safetensors")
    if config:
        (folder / "config.json").write_text(json.dumps({"architecture": "jump_relu", **config}))
    return folder


def circuit_tracer(folder, extras=(), n_features=40, **config):
    folder.mkdir(parents=True, exist_ok=True)
    hooks = {"feature_input_hook": "hook_resid_mid", "feature_output_hook": "mlp.hook_out"}
    (folder / "config.yaml").write_text(yaml.safe_dump({"model_kind": "transcoder_set", **hooks, **config}))
    for layer in range(2):
        w = jump_weights(n_features, layer)
        optional = {"activation_function.threshold": w["threshold"], "k": torch.tensor(30)}
        optional["W_skip"] = w["affine_skip_connection"].T.contiguous()
        tensors = {"W_enc": w["w_enc"].T.contiguous(), "W_dec": w["w_dec"], "b_enc": w["b_enc"], "b_dec": w["b_dec"]}
        save_file(tensors | {key: optional[key] for key in extras}, folder / f"layer_{layer}.safetensors")
    return folder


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
        ("sparsify/groupmax", "mlp_in", True),
        ("sparsify/transcoder", "mlp_in", True),
    ],
)
def test_hooks_say_on_which_side_of_each_norm_a_dictionary_sits(name, reads, before_out_norm):
    [dictionary] = read(MADE / name, family="gemma2")
    assert (dictionary.reads, dictionary.before_out_norm) == (reads, before_out_norm)


def test_hooks_whose_meaning_depends_on_the_library(tmp_path):
    with pytest.warns(PathalgWarning, match="before the LayerNorm's gain"):
        assert read(sae(tmp_path / "a", "transcoder", reads="ln2.hook_normalized"))[0].reads == "normalised"
    folded = {"model_from_pretrained_kwargs": {"fold_ln": True}}
    assert read(sae(tmp_path / "b", "transcoder", metadata=folded))[0].reads == "normalised"
    assert read(sae(tmp_path / "c", "transcoder", reads="hook_mlp_in"))[0].reads == "stream"
    modules = {"hf_hook_name": "model.layers.0.pre_feedforward_layernorm.output"}
    modules["hf_hook_name_out"] = "model.layers.0.post_feedforward_layernorm.output"
    converted = sae(tmp_path / "d", "transcoder", reads="hook_mlp_in", metadata=modules)
    assert read(converted, family="gemma3_text")[0].reads == "mlp_in"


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


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"site": "attn_out"}, "'blocks.0.hook_attn_out', which is no supported site"),
        ({"metadata": {"hook_name": "blocks.0.attn.hook_z"}, "d_in": 48}, "hook_z', which is no supported site"),
        ({"metadata": {"hook_name": "blocks.0.mlp.hook_in"}}, "no supported site"),
        ({"metadata": {"hook_name": None}}, "hook_name should name"),
        ({"site": "transcoder", "metadata": {"hook_name_out": None}}, "hook_name_out should name"),
        ({"site": "transcoder", "metadata": {"hook_name_out": "blocks.1.hook_mlp_out"}}, "cross-layer"),
        ({"layer": 2}, "layer 2, and model has 2 layers"),
        ({"d_in": 768}, "width of 768, and the model's is 24"),
        ({"d_sae": 41}, "40 features, and the config says 41"),
        ({"architecture": "matching_pursuit"}, "architecture 'matching_pursuit'"),
        ({"activation_fn_str": "tanh-relu"}, "activation 'tanh-relu'"),
        ({"architecture": "topk", "k": 41}, "k in .* is 41"),
        ({"normalize_activations": "expected_average_only_in"}, "not folded"),
        ({"normalize_activations": True}, "not folded"),
        ({"normalize_activations": "covariance_whitening"}, "not folded"),
        ({"normalize_activations": ["none"]}, "normalisation"),
        ({"apply_b_dec_to_input": "false"}, "true or false"),
    ],
)
def test_configs_that_are_refused(tmp_path, fields, message):
    refused(message, sae(tmp_path, **fields))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"b_enc": None}, "b_enc is missing"),
        ({"W_enc": torch.zeros(40, 24)}, r"W_enc has the shape \[40, 24\], and should be \[24, 40\]"),
        ({"W_enc": torch.zeros(24, 40, dtype=torch.int8)}, "quantised"),
        ({"W_dec": torch.zeros(40, 2, 24)}, "cross-layer"),
        ({"b_dec": torch.full((24,), torch.inf)}, "NaN or infinite"),
        ({"threshold": torch.zeros(40)}, "no place for 'threshold'"),
        ({"scaling_factor": torch.full((40,), 1.1)}, "fine-tuned"),
    ],
)
def test_tensors_that_are_refused(tmp_path, changes, message):
    edit(sae(tmp_path) / WEIGHTS, **changes)
    refused(message, tmp_path)


def test_sites_that_the_model_lacks():
    for name in ("gated", "skip-transcoder"):
        refused("in parallel", MADE / "saelens" / name, family="gpt_neox")
    for name in ("gated", "topk", "transcoder"):
        refused("sits at an MLP, and model has none", MADE / "saelens" / name, family="lens")
    assert read(MADE / "saelens/standard", family="lens")[0].site == "resid_pre"
    refused("both for layer 0", MADE / "saelens/standard", MADE / "saelens/topk")


def test_what_is_refused_of_sparsify(tmp_path):
    for name, message in [("best", "rename it"), ("layers.0.attention", "no supported site"), ("layers.0", "site")]:
        refused(message, shutil.copytree(MADE / "sparsify/skip/layers.0.mlp", tmp_path / name))
    folder = shutil.copytree(MADE / "sparsify/groupmax/h.0.mlp", tmp_path / "h.1" / "seed2")
    assert read(folder)[0].layer == 1
    edit(folder / "cfg.json", k=7)
    refused("do not divide into 7 groups", folder)
    edit(folder / "cfg.json", signed=True)
    refused("signed", folder)


def test_what_is_refused_of_gemma_scope(tmp_path):
    refused("hook_z", gemma_scope_1(tmp_path, "att"))
    refused("'embedding', which is no supported site", gemma_scope_1(tmp_path, layer="embedding"))
    refused("keep them as published", gemma_scope_1(tmp_path, "unknown"))
    refused("pickled", gemma_scope_1(tmp_path / "a", threshold=np.array([{}], dtype=object)))
    refused("width of 30", gemma_scope_1(tmp_path / "b", W_dec=np.zeros((40, 30)), b_dec=np.zeros(30)))
    refused("hook_z", gemma_scope_2(tmp_path, "attn_out"))
    refused("cross-layer", gemma_scope_2(tmp_path, "clt"))
    refused("keep them as published", gemma_scope_2(tmp_path, "unknown"))
    refused("affine_skip_connection is missing", gemma_scope_2(tmp_path, "transcoder_all", affine_connection=True))


def test_what_is_refused_of_circuit_tracer(tmp_path):
    refused("cross-layer", circuit_tracer(tmp_path, model_kind="cross_layer_transcoder"))
    refused("no place for 'k'", circuit_tracer(tmp_path, ["k"]))
    refused("absent.safetensors is missing", circuit_tracer(tmp_path, transcoders=["absent.safetensors"]))
    square = {key.replace("w_", "W_"): t for key, t in jump_weights(24).items()}
    save_file(square, tmp_path / "square.safetensors")
    refused("orientation cannot be told", circuit_tracer(tmp_path, transcoders=["square.safetensors"]))
    (tmp_path / "config.yaml").write_text("model_kind: !!python/name:builtins.print")
    refused("not plain, valid YAML", tmp_path)


def test_sources_that_hold_no_dictionary(tmp_path):
    refused("holds no dictionary", tmp_path)
    refused("no folder, no file", tmp_path / "absent")
    for source in (3, None, ""):
        refused("names no dictionary", source)
    torch.save({"cfg": Path()}, tmp_path / "sae.pt")
    refused("pickled classes", tmp_path)
    refused("pickled classes", tmp_path / "sae.pt")
    (sae(tmp_path / "bare") / "cfg.json").unlink()
    refused("cfg.json or config.yaml beside it", tmp_path / "bare")
    for file in (sae(tmp_path / "cut") / WEIGHTS, gemma_scope_1(tmp_path) / "params.npz"):
        file.write_bytes(file.read_bytes()[:-100])
        refused("truncated or damaged", file)


@pytest.mark.parametrize(
    ("trained_on", "model", "warns"),
    [
        ("gpt2-small", "gpt2", False),
        ("gpt2", "openai-community/gpt2", False),
        ("pythia-70m", "EleutherAI/pythia-70m", False),
        ("meta-llama/Meta-Llama-3-8B", "unsloth/llama-3-8b", False),
        ("gemma-2-2b", "GPT2LMHeadModel", False),
        ("gpt2-small", "/checkpoints/run-3", False),
        ("gpt2-small", "distilbert/distilgpt2", True),
        ("pythia-70m-deduped", "EleutherAI/pythia-70m", True),
        ("gemma-2-2b", "google/gemma-2-2b-it", True),
    ],
)
def test_a_dictionary_for_another_model_gets_a_warning(tmp_path, trained_on, model, warns):
    sae(tmp_path, metadata={"model_name": trained_on})
    if warns:
        with pytest.warns(PathalgWarning, match=re.escape(f"trained on {trained_on}, and the model is {model}")):
            read(tmp_path, name=model)
    else:
        assert len(read(tmp_path, name=model)) == 1


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Serve tmp_path/owner/repository as the hub would, and list each (file, revision) that is fetched."""
    fetched = []

    def listing(name, **options):
        if not (tmp_path / name).is_dir():
            raise ConnectionError("no route")
        return [file.relative_to(tmp_path / name).as_posix() for file in (tmp_path / name).rglob("*") if file.is_file()]

    def download(name, file, revision=None, **options):
        fetched.append((file, revision))
        return str(tmp_path / name / file)

    monkeypatch.setattr(huggingface_hub, "list_repo_files", listing)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    return fetched


def test_only_the_files_needed_are_fetched(tmp_path, hub):
    for layer in range(2):
        (sae(tmp_path / f"lab/saes/blocks.{layer}", layer=layer) / "sparsity.safetensors").touch()
    [dictionary] = read("lab/saes/blocks.1@v2", revision="the-models-own")
    assert (dictionary.name, dictionary.layer) == ("lab/saes/blocks.1@v2", 1)
    assert hub == [("blocks.1/cfg.json", "v2"), (f"blocks.1/{WEIGHTS}", "v2")]
    assert [d.layer for d in read("lab/saes", revision="the-models-own")] == [0, 1]
    assert {revision for _, revision in hub[2:]} == {None}
    refused("choose from 'blocks.0, blocks.1' in lab/saes", "lab/saes/blocks.2")
    refused("not in the cache, and the hub did not list its files", "lab/absent")


def test_no_weights_are_fetched_for_a_repository_that_is_refused(tmp_path, hub):
    folder = gemma_scope_1(tmp_path / "google")
    shutil.copytree(folder, folder.with_name("average_l0_22"))
    refused("both for layer 1", "google/gemma-scope-2b-pt-res")
    assert hub == []


def test_a_circuit_tracer_config_may_list_gemma_scope_files(tmp_path, hub):
    gemma_scope_1(tmp_path / "google", "transcoders")
    gemma_scope_2(tmp_path / "google/scope", "transcoder", skip=True)
    listed = [
        "hf://google/gemma-scope-2b-pt-transcoders/layer_1/width_16k/average_l0_82/params.npz?revision=r",
        "hf://google/scope/transcoder/layer_1_width_16k_l0_small/params.safetensors",
    ]
    circuit_tracer(tmp_path / "lab/set", transcoders=listed)
    first, second = read("lab/set", family="gemma2")
    assert_computes(first, *by_formula(jump_weights()))
    assert_computes(second, *by_formula(jump_weights(), skip=True))
    assert [revision for file, revision in hub if file != "config.yaml"] == ["r", None]


def test_the_cache_serves_offline(tmp_path):
    repository, commit = tmp_path / "models--lab--saes", "a" * 40
    sae(repository / "snapshots" / commit / "blocks.1", layer=1)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    for name in ("lab/saes", f"lab/saes/blocks.1@{commit}"):
        assert [d.layer for d in read(name, cache_dir=tmp_path, local_files_only=True)] == [1]
    refused("offline mode is on", "lab/other", cache_dir=tmp_path, local_files_only=True)
