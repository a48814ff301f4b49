"""Which dictionaries a file or folder holds, and in whose format."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from pathalg.errors import PathalgError
from pathalg.files import read_object
from pathalg.loading.dictionaries import circuit_tracer, gemma_scope, saelens, sparsify
from pathalg.loading.dictionaries.description import Description
from pathalg.loading.dictionaries.sources import CONFIGS, Source
from pathalg.loading.dictionaries.tensors import cross_layer, pickled
from pathalg.loading.settings import Settings

_WEIGHTS = r"(sae_weights|sae|params)\.safetensors|params\.npz"
_CROSS_LAYER = r"(W_enc|W_dec|params_layer)_\d+\.safetensors"
_PICKLES = (".pt", ".pth", ".pkl", ".pickle", ".bin", ".ckpt", ".pkl.gz")


def describe_all(source: Source, hub_options: Mapping[str, Any]) -> Iterator[Description]:
    """They come one at a time, so that a folder of hundreds is refused at the first two that share a layer."""
    if source.path in source.files and source.path.name not in CONFIGS:
        yield _describe_file(source, source.path)
        return
    any_found = False
    for file in _dictionary_files(source.files):
        any_found = True
        if file.name == "config.yaml":
            yield from circuit_tracer.describe(source, file, hub_options)
        else:
            yield _describe_file(source, file)
    pickles = [file for file in source.files if file.name.endswith(_PICKLES)]
    if pickles and not any_found:
        raise pickled(source.name(pickles[0]))
    if not any_found:
        raise PathalgError(
            f"{source.name(source.path)} holds no dictionary: name a folder with cfg.json and sae_weights.safetensors "
            "(SAELens) or sae.safetensors (sparsify), with params.npz or params.safetensors (Gemma Scope), or with "
            "config.yaml (circuit-tracer)"
        )


def _dictionary_files(files: list[Path]) -> Iterator[Path]:
    """Weights files and circuit-tracer's configs, less any in the folders below a dictionary's own."""
    by_folder: dict[Path, list[Path]] = defaultdict(list)
    for file in files:
        by_folder[file.parent].append(file)
    taken: set[Path] = set()
    for folder, inside in sorted(by_folder.items()):
        if not taken.isdisjoint(folder.parents):
            continue
        if folder / "config.yaml" in inside and circuit_tracer.is_config(folder / "config.yaml"):
            found = [folder / "config.yaml"]
        else:
            pattern = f"{_WEIGHTS}|{_CROSS_LAYER}|{circuit_tracer.LAYER_FILE}"
            found = [file for file in inside if re.fullmatch(pattern, file.name)]
        if found:
            taken.add(folder)
            yield from found


def _describe_file(source: Source, file: Path) -> Description:
    name, folder = file.name, file.parent
    if name.endswith(_PICKLES):
        raise pickled(source.name(file))
    if re.fullmatch(_CROSS_LAYER, name):
        raise cross_layer(source.name(folder))
    if name.endswith(".npz"):
        return gemma_scope.describe_first(source, file)
    if name == "params.safetensors":
        return gemma_scope.describe_second(source, file)
    if re.fullmatch(circuit_tracer.LAYER_FILE, name) and (folder / "config.yaml").is_file():
        return circuit_tracer.describe_layer(source, file)
    if name.endswith(".safetensors") and (folder / "cfg.json").is_file():
        config = Settings(read_object(folder / "cfg.json"), source.name(folder))
        from_sparsify = "d_sae" not in config.fields and name != "sae_weights.safetensors"
        return (sparsify if from_sparsify else saelens).describe(source, file, config)
    raise PathalgError(
        f"nothing says what {source.name(file)} reads or which way round its matrices are: "
        "give a .safetensors file with its maker's cfg.json or config.yaml beside it"
    )
