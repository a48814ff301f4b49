"""EleutherAI's sparsify: cfg.json and sae.safetensors, in a folder named for the module that they were trained on."""

import re
from functools import partial
from pathlib import Path

from pathalg.errors import PathalgError, brief
from pathalg.loading.dictionaries.description import Description, Weights
from pathalg.loading.dictionaries.sources import Source
from pathalg.loading.dictionaries.tensors import Tensors
from pathalg.loading.settings import Settings


def describe(source: Source, file: Path, config: Settings) -> Description:
    activation = config.option("activation", "topk", {"topk": "topk", "groupmax": "group_max"}, "activation")
    if config.flag("signed"):  # an option of early versions, which had only top-k
        config.refuse("signed group-max activations", activation != "topk")
        activation = "abs_topk"
    if config.refusals:
        raise PathalgError(f"{config.name} uses {' and '.join(config.refusals)}: use a dictionary of a supported kind")
    folder = file.parent
    if re.fullmatch(r"seed\d+", folder.name):  # a run with several seeds puts each in a folder of its own
        folder = folder.parent
    module = folder.name
    if not re.search(r"\.\d|embed|^wte$", module):
        raise PathalgError(
            f"sparsify records a site only in its folder's name, and {brief(module)} names none: "
            "rename it for the module that it was trained on, such as layers.3 or layers.3.mlp"
        )
    hook, hook_out = (f"{module}.input", module) if config.flag("transcode") else (module, None)
    read = partial(_read, config, activation)
    return Description(config.name, partial(source.fetch, file), read, hook, hook_out, config.size("d_in"))


def _read(config: Settings, activation: str, tensors: Tensors) -> Weights:
    d_model, n_features = tensors.d_model, tensors.count_features("W_dec")
    stated = config.size("num_latents", 0, least=0) or d_model * config.size("expansion_factor", 32)
    if stated != n_features:
        raise tensors.error(f"there are {n_features} features, and the config says {stated}")
    k = config.size("k", 32, most=n_features)
    if activation == "group_max" and n_features % k:
        raise config.error(f"{n_features} features do not divide into {k} groups")
    b_dec = tensors.take("b_dec", d_model)
    return {
        "n_features": n_features,
        "activation": activation,
        "k": k,
        "W_enc": tensors.take("encoder.weight", n_features, d_model),
        "b_enc": tensors.take("encoder.bias", n_features),
        "W_dec": tensors.take("W_dec", n_features, d_model),
        "b_dec": b_dec,
        "b_in": None if config.flag("transcode") else b_dec,
        "W_skip": tensors.take("W_skip", d_model, d_model) if config.flag("skip_connection") else None,
    }
