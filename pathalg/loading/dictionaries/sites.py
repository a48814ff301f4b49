"""From the makers' names for what a dictionary reads and writes, to a site in this model."""

import re
from typing import Any

from pathalg.errors import PathalgError, brief
from pathalg.layers.network import Network
from pathalg.loading.blueprint import Param
from pathalg.loading.dictionaries.description import Description
from pathalg.loading.dictionaries.tensors import cross_layer, wrong_width
from pathalg.text import counted, visible

_IN_BLOCK = r"(?:(?:model|language_model|transformer|gpt_neox|decoder)\.)*(?:blocks|layers|h)\.(\d{1,9})(?:\.(.+))?"

# Names within a block: TransformerLens's hooks, then transformers' modules, which stand for their outputs.
_STREAM = {
    "hook_resid_pre": "resid_pre",
    "hook_in": "resid_pre",
    "ln1.hook_in": "resid_pre",
    "hook_resid_mid": "resid_mid",
    "ln2.hook_in": "resid_mid",
    "hook_resid_post": "resid_post",
    "hook_out": "resid_post",
    "": "resid_post",
}
_MLP_INPUT = {
    "hook_resid_mid": "stream",
    "hook_mlp_in": "stream",
    "ln2.hook_in": "stream",
    "ln2.hook_normalized": "normalised",
    "ln2.hook_out": "mlp_in",
    "mlp.hook_in": "mlp_in",
    "mlp.in.hook_in": "mlp_in",
    "pre_feedforward_layernorm": "mlp_in",
    "mlp.input": "mlp_in",
}
_BEFORE_OUT_NORM = {
    "hook_mlp_out": False,
    "ln2_post.hook_out": False,
    "post_feedforward_layernorm": False,
    "ln2_post.hook_in": True,
    "mlp.hook_out": True,
    "mlp.out.hook_out": True,
    "mlp": True,
}


def fit(found: Description, network: Network[Param], model_name: str) -> dict[str, Any]:
    """The fields of a Dictionary that say where it sits, once it is known that the model has such a place."""
    name, model = found.name, visible(model_name)
    layer, reads = _split(found, found.hook)
    layer_out, writes = _split(found, found.hook_out or found.hook)
    if layer_out != layer:
        raise cross_layer(name)
    if found.hook_out is None and (reads in _STREAM or reads in _BEFORE_OUT_NORM):
        site = _STREAM.get(reads, "mlp_out")
    elif found.hook_out is not None and reads in _MLP_INPUT and writes in _BEFORE_OUT_NORM:
        site = "transcoder"
    else:
        raise _other_site(found)
    if found.width not in (None, network.d_model):
        raise wrong_width(name, found.width or 0, network.d_model)
    if layer >= len(network.layers):
        raise PathalgError(
            f"{name} is for layer {layer}, and {model} has {counted(len(network.layers), 'layer')}, numbered from 0: "
            "use the model that it was trained on"
        )
    mlp = network.layers[layer].mlp
    if mlp is None and site not in ("resid_pre", "resid_post"):
        raise PathalgError(f"{name} sits at an MLP, and {model} has none: use one on a block's input or output")
    if mlp is not None and mlp.norm is None and reads.startswith("ln2."):
        raise PathalgError(
            f"{name} reads {reads}, and {model} has no norm before its MLPs: use the model that it was trained on"
        )
    if network.parallel and (site == "resid_mid" or reads == "hook_resid_mid"):
        raise PathalgError(
            f"{name} reads resid_mid, which {model} lacks, since its attention and MLP run in parallel: "
            "use one on a block's input or output"
        )
    # TransformerLens centres no weights in a model with RMSNorm, even when it is asked to.
    norm = network.layers[layer].attention.norm
    layer_norm = norm is not None and norm.centre
    place = {"layer": layer, "site": site, "centred": found.centred and layer_norm}
    if mlp is not None and mlp.out_norm is not None:
        place["before_out_norm"] = _BEFORE_OUT_NORM.get(writes, False)
    if site == "transcoder":
        place["reads"] = _transcoder_input(found, reads, layer_norm)
    return place


def _transcoder_input(found: Description, hook: str, layer_norm: bool) -> str:
    if found.folded and _MLP_INPUT[hook] != "stream":
        return "normalised"  # folding moves the norm's gain and bias into the MLP's own weights
    if hook != "ln2.hook_normalized" or not layer_norm:
        return _MLP_INPUT[hook]
    if found.lens_version is None:
        raise PathalgError(
            f"{found.name} reads ln2.hook_normalized, which comes after a LayerNorm's gain and bias in TransformerLens "
            "2, and before them from version 3 on. Say which it was trained with: set transformer_lens_version to 2 "
            "or 3 in its config"
        )
    return "mlp_in" if found.lens_version < 3 else "normalised"


def _split(found: Description, hook: str) -> tuple[int, str]:
    match = re.fullmatch(_IN_BLOCK, hook.removesuffix(".output"), re.ASCII)
    if match is None:
        raise _other_site(found)
    return int(match[1]), match[2] or ""


def _other_site(found: Description) -> PathalgError:
    writes = "" if found.hook_out is None else f" and writes {brief(found.hook_out)}"
    return PathalgError(
        f"{found.name} reads {brief(found.hook)}{writes}, which is no supported site: "
        "name a dictionary on the residual stream, on an MLP's output, or across one MLP"
    )
