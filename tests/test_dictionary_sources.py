"""Where dictionaries are found, what is fetched for them, and what is refused."""

import shutil
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import torch
from dictionary_files import (
    MADE,
    WEIGHTS,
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
from huggingface_hub.utils import filter_repo_objects
from safetensors.torch import save_file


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
    refused("signed group-max", folder)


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


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Serve tmp_path/owner/repository as the hub would, and list each (file, revision) that is fetched.

    A revision is its own commit.
    """
    fetched, from_cache = [], huggingface_hub.snapshot_download

    def listing(name, **options):
        if not (tmp_path / name).is_dir():
            raise ConnectionError("no route")
        return [file.relative_to(tmp_path / name).as_posix() for file in (tmp_path / name).rglob("*") if file.is_file()]

    def cached(name, revision):
        return tmp_path / "cache" / f"models--{name.replace('/', '--')}" / "snapshots" / (revision or "main")

    def download(name, file, revision=None, **options):
        fetched.append((file, revision or "main"))
        (cached(name, revision) / file).parent.mkdir(parents=True, exist_ok=True)
        return str(shutil.copy(tmp_path / name / file, cached(name, revision) / file))

    def snapshot(name, allow_patterns, revision=None, local_files_only=False):
        if local_files_only:
            return from_cache(name, cache_dir=tmp_path / "cache", local_files_only=True)
        for file in filter_repo_objects(listing(name), allow_patterns=allow_patterns):
            download(name, file, revision)
        return str(cached(name, revision))

    monkeypatch.setattr(huggingface_hub, "list_repo_files", listing)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    return fetched


def test_only_the_files_needed_are_fetched(tmp_path, hub):
    for layer in range(2):
        (sae(tmp_path / f"lab/saes/blocks.{layer}", layer=layer) / "sparsity.safetensors").touch()
    [dictionary] = read("lab/saes/blocks.1@v2", revision="the-models-own")
    assert (dictionary.name, dictionary.layer) == ("lab/saes/blocks.1@v2", 1)
    assert hub == [("blocks.1/cfg.json", "v2"), (f"blocks.1/{WEIGHTS}", "v2")]
    assert [d.layer for d in read("lab/saes", revision="the-models-own")] == [0, 1]
    assert {revision for _, revision in hub[2:]} == {"main"}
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
    assert [revision for file, revision in hub if file != "config.yaml"] == ["r", "main"]


def test_the_cache_serves_offline(tmp_path):
    repository, commit = tmp_path / "models--lab--saes", "a" * 40
    sae(repository / "snapshots" / commit / "blocks.1", layer=1)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    for name in ("lab/saes", f"lab/saes/blocks.1@{commit}"):
        assert [d.layer for d in read(name, cache_dir=tmp_path, local_files_only=True)] == [1]
    refused("offline mode is on", "lab/other", cache_dir=tmp_path, local_files_only=True)
