"""Gemma Scope: JumpReLU throughout. The first generation has params.npz and no config, so its folders' names give the
site. The second has params.safetensors, usually with a config.json."""

import re
from functools import partial
from pathlib import Path

from pathalg.errors import PathalgError
from pathalg.files import read_object
from pathalg.loading.dictionaries.description import Description, Weights
from pathalg.loading.dictionaries.sources import Source
from pathalg.loading.dictionaries.tensors import Tensors, cross_layer
from pathalg.loading.settings import Settings

# What each kind reads and, if it is a transcoder, writes. Only the second generation's input has the norm's gain in it.
_FIRST = {
    "res": ["hook_resid_post"],
    "mlp": ["hook_mlp_out"],
    "att": ["attn.hook_z"],
    "transcoders": ["ln2.hook_normalized", "hook_mlp_out"],
}
_SECOND = {
    "resid_post": ["hook_resid_post"],
    "mlp_out": ["hook_mlp_out"],
    "attn_out": ["attn.hook_z"],
    "transcoder": ["mlp.hook_in", "hook_mlp_out"],
}


def describe_first(source: Source, file: Path) -> Description:
    name = source.name(file.parent if file.name == "params.npz" else file)
    release = _nearest(file, rf".*gemma-scope-\d+b-(?:pt|it)-({'|'.join(_FIRST)})(?:-canonical)?")
    layer = _nearest(file, r"layer_(\d+)|embedding")
    if release is None or layer is None:
        raise _unplaced(name, "gemma-scope-2b-pt-res/layer_12/width_16k/average_l0_82/params.npz")
    hook, *written = [f"blocks.{layer[1]}.{hook}" for hook in _FIRST[release[1]]] if layer[1] else ["embedding"]
    return Description(name, partial(source.fetch, file), read, hook, written[0] if written else None)


def describe_second(source: Source, file: Path) -> Description:
    name, beside = source.name(file.parent), file.parent / "config.json"
    config = Settings(read_object(beside) if beside.is_file() else {}, name)
    if config.get("architecture", "jump_relu") != "jump_relu":
        raise config.error("the architecture should be jump_relu")
    kind = _nearest(file, rf"({'|'.join(_SECOND)}|clt|crosscoder)(?:_all)?")
    layer = _nearest(file, r"layer_(\d+)(?:_.*)?")
    if isinstance(config.get("hf_hook_point_in"), list) or (kind and kind[1] not in _SECOND):
        raise cross_layer(name)
    if hook := config.get("hf_hook_point_in"):
        written = [config.get("hf_hook_point_out")] if config.get("hf_hook_point_out", hook) != hook else []
    elif kind and layer:
        hook, *written = (f"blocks.{layer[1]}.{hook}" for hook in _SECOND[kind[1]])
    else:
        raise _unplaced(name, "resid_post/layer_12_width_16k_l0_medium/params.safetensors")

    def read_as_stated(tensors: Tensors) -> Weights:
        if config.flag("affine_connection") and "affine_skip_connection" not in tensors:
            raise tensors.error("affine_skip_connection is missing")
        return read(tensors)

    hook_out = str(written[0]) if written else None
    return Description(name, partial(source.fetch, file), read_as_stated, str(hook), hook_out)


def read(tensors: Tensors) -> Weights:
    encoder, decoder = ("w_enc", "w_dec") if "w_dec" in tensors else ("W_enc", "W_dec")
    d_model, n_features = tensors.d_model, tensors.count_features(decoder)
    if n_features == d_model and encoder == "W_enc" and not tensors.from_npz:
        raise PathalgError(
            f"{tensors.name} has a square W_enc, whose orientation cannot be told, since makers differ: "
            "store it as w_enc [d_model, features], beside w_dec"
        )
    skip = "affine_skip_connection"
    return {
        "n_features": n_features,
        "activation": "jump",
        "W_enc": tensors.take(encoder, d_model, n_features).T,
        "b_enc": tensors.take("b_enc", n_features),
        "W_dec": tensors.take(decoder, n_features, d_model),
        "b_dec": tensors.take("b_dec", d_model),
        "threshold": tensors.take_threshold("threshold", n_features),
        "W_skip": tensors.take(skip, d_model, d_model).T if skip in tensors else None,
    }


def _nearest(file: Path, pattern: str) -> re.Match[str] | None:
    """The innermost of the folders around a file whose name matches."""
    return next(filter(None, (re.fullmatch(pattern, part) for part in reversed(file.parent.parts))), None)


def _unplaced(name: str, example: str) -> PathalgError:
    return PathalgError(f"only its folders' names can say what {name} reads: keep them as published, as in {example}")
