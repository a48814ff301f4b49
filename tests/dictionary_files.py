"""Random dictionaries in each maker's format, and the means to read and check them."""

import json
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
import yaml
from conftest import DATA
from safetensors.torch import load_file, save_file

from pathalg.errors import PathalgError
from pathalg.layers.encoder import encode, reconstruct
from pathalg.loading.dictionaries import read_dictionaries
from pathalg.loading.families import blueprint
from pathalg.loading.settings import Settings

MADE = DATA / "dictionaries"
EXPECTED = load_file(MADE / "expected.safetensors")
X = EXPECTED["x"]
WEIGHTS = "sae_weights.safetensors"


def write_sae(
    folder, layer, site, d_model, n_features, seed, architecture=None, *, reads="mlp.hook_in", bias=0.0, **fields
):
    """Write one and return its folder. `site` is resid_pre, resid_mid, resid_post, mlp_out or transcoder.

    Rows have a length of about 1, and `bias` is added to every encoder bias, so a negative one makes fewer features
    fire. `reads` is a transcoder's input hook. Other fields, such as k or metadata, go into the config.
    """
    architecture = architecture or ("transcoder" if site == "transcoder" else "standard")
    random = torch.Generator().manual_seed(seed)

    def noise(*shape, scale=0.2):
        return torch.randn(shape, generator=random).mul_(scale)

    tensors = {
        "W_enc": noise(d_model, n_features, scale=d_model**-0.5),
        "W_dec": noise(n_features, d_model, scale=d_model**-0.5),
        "b_dec": noise(d_model),
    }
    tensors |= {
        key: noise(n_features) + bias for key in (["b_gate", "b_mag"] if architecture == "gated" else ["b_enc"])
    }
    if architecture == "gated":
        tensors["r_mag"] = noise(n_features)
    if "jumprelu" in architecture:
        tensors["threshold"] = noise(n_features).abs() + 0.1
    if "skip" in architecture:
        tensors["W_skip"] = noise(d_model, d_model, scale=d_model**-0.5)
    config = {"architecture": architecture, "d_in": d_model, "d_sae": n_features, "dtype": "float32"}
    metadata = {"sae_lens_version": "6.0.0", "hook_name": f"blocks.{layer}.hook_{site}"}
    if site == "transcoder":
        config |= {"d_out": d_model, "apply_b_dec_to_input": False}
        metadata |= {"hook_name": f"blocks.{layer}.{reads}", "hook_name_out": f"blocks.{layer}.hook_mlp_out"}
    if "topk" in architecture:
        config["k"] = min(5, n_features)
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "cfg.json").write_text(json.dumps(config | fields | {"metadata": metadata | fields.get("metadata", {})}))
    save_file(tensors, folder / "sae_weights.safetensors")
    return folder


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
