"""circuit-tracer's per-layer transcoders: config.yaml, with layer_N.safetensors beside it or a list of other files."""

import re
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import yaml

from pathalg.errors import PathalgError, brief
from pathalg.files import read_text, reason
from pathalg.loading.dictionaries import gemma_scope
from pathalg.loading.dictionaries.description import Description, Weights
from pathalg.loading.dictionaries.sources import Fetch, Source, hub_file
from pathalg.loading.dictionaries.tensors import Tensors, cross_layer
from pathalg.loading.settings import Settings
from pathalg.text import visible

LAYER_FILE = r"layer_(\d{1,9})\.safetensors"
_TOP_128 = "crv-8b-instruct-transcoders"  # circuit-tracer knows this release to be top-k, whatever its config says


def is_config(file: Path) -> bool:
    """Other tools leave a config.yaml too."""
    return "model_kind" in read_text(file)


def describe(source: Source, config_file: Path, hub_options: Mapping[str, Any]) -> Iterator[Description]:
    config, folder = _read_config(source, config_file), config_file.parent
    listed = config.get("transcoders")
    if listed is None:
        files = [file for file in source.files if file.parent == folder and re.fullmatch(LAYER_FILE, file.name)]
        if not files:
            raise PathalgError(f"{config.name} has a config.yaml and no layer_N.safetensors: fetch the whole set again")
        yield from (_describe_beside(source, file, config) for file in files)
        return
    if not (listed and isinstance(listed, list) and all(isinstance(entry, str) for entry in listed)):
        raise config.error("transcoders should list one file for each layer")
    for layer, entry in enumerate(listed):
        if entry.startswith("hf://"):
            yield _describe(visible(entry), hub_file(entry, hub_options), layer, config)
            continue
        # circuit-tracer reads a local path from the working directory. A config from the hub names only its own files.
        file = folder / entry
        if source.downloads and file not in source.downloads:
            raise config.error(f"the file {brief(entry, 200)} is listed, and is not in the repository")
        if not source.downloads and not file.is_file():
            file = Path(entry).absolute()
        yield _describe(source.name(file), partial(source.fetch, file), layer, config)


def describe_layer(source: Source, file: Path) -> Description:
    return _describe_beside(source, file, _read_config(source, file.parent / "config.yaml"))


def _describe_beside(source: Source, file: Path, config: Settings) -> Description:
    return _describe(source.name(file), partial(source.fetch, file), int(file.stem.removeprefix("layer_")), config)


def _read_config(source: Source, file: Path) -> Settings:
    text = read_text(file)
    try:
        fields = yaml.safe_load(text)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise PathalgError(
            f"{source.name(file)} is not plain, valid YAML ({reason(error)}): mend it or fetch it again"
        ) from None
    config = Settings(fields if isinstance(fields, dict) else {}, source.name(file.parent))
    if config.get("model_kind") == "cross_layer_transcoder":
        raise cross_layer(config.name)
    if config.get("model_kind") != "transcoder_set":
        raise config.error("model_kind should be transcoder_set")
    for key in ("feature_input_hook", "feature_output_hook"):
        if not isinstance(config.get(key), str):
            raise config.error(f"{key} should name a hook")
    if config.get("activation") not in (None, "relu", "topk", "jump_relu"):
        raise config.error(f"the activation is {brief(config.get('activation'))}, and should be relu or topk")
    if any(part.endswith(_TOP_128) for part in file.parts):
        return config.over({**config.fields, "activation": "topk", "k": 128})
    return config


def _describe(name: str, fetch: Fetch, layer: int, config: Settings) -> Description:
    hook, hook_out = (f"blocks.{layer}.{config.get(f'feature_{end}_hook')}" for end in ("input", "output"))
    lens_version = config.optional_size("transformer_lens_version")
    return Description(name, fetch, partial(_read, config), hook, hook_out, lens_version=lens_version)


def _read(config: Settings, tensors: Tensors) -> Weights:
    if "threshold" in tensors:  # its own files name this activation_function.threshold
        return gemma_scope.read(tensors)
    d_model, n_features = tensors.d_model, tensors.count_features("W_dec")
    weights: Weights = {
        "n_features": n_features,
        "W_enc": tensors.take("W_enc", n_features, d_model),
        "b_enc": tensors.take("b_enc", n_features),
        "W_dec": tensors.take("W_dec", n_features, d_model),
        "b_dec": tensors.take("b_dec", d_model),
        "W_skip": tensors.take("W_skip", d_model, d_model) if "W_skip" in tensors else None,
    }
    threshold = "activation_function.threshold"
    if config.get("activation") == "topk":
        stored_k = tensors.left.pop("k", None)
        k = config.with_defaults(k=stored_k if stored_k is None else stored_k.squeeze()).size("k", most=n_features)
        weights |= {"activation": "raw_topk", "k": k}
    elif config.get("activation") == "jump_relu" or (config.get("activation") is None and threshold in tensors):
        weights |= {"activation": "jump", "threshold": tensors.take_threshold(threshold, n_features)}
    return weights
