"""Sparse autoencoders and transcoders, read from their makers' files without their makers' libraries.

Every config is read and checked against the model first, so that no weights are fetched only to be refused.
"""

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from pathalg.errors import PathalgError, warn
from pathalg.files import PathLike
from pathalg.layers.network import Network
from pathalg.loading.blueprint import Param
from pathalg.loading.dictionaries.description import Description
from pathalg.loading.dictionaries.finding import describe_all
from pathalg.loading.dictionaries.locations import locate
from pathalg.loading.dictionaries.sites import fit
from pathalg.loading.dictionaries.tensors import Tensors
from pathalg.loading.source import BUNDLED
from pathalg.model.dictionary import Dictionary
from pathalg.text import visible

_KNOWN_MODEL = r"(distil)?gpt2|gpt-(neo|j)|(pythia|llama|gemma|mistral|opt)-\d|qwen\d|smollm"


def read_dictionaries(
    sources: Sequence[PathLike], network: Network[Param], model_name: str, hub_options: Mapping[str, Any]
) -> tuple[Dictionary[Tensor], ...]:
    """All the dictionaries that the sources hold, in order of layer.

    A source is a folder, a weights file, or `owner/repository[/subfolder][@revision]` on the hub. The `revision`
    among the hub options is the model's, and is not used.
    """
    by_layer: dict[int, tuple[Description, dict[str, Any]]] = {}
    for source in [sources] if isinstance(sources, str | os.PathLike) else sources:
        for found in describe_all(locate(source, hub_options)):
            site = fit(found, network, model_name)
            if site["layer"] in by_layer:
                raise PathalgError(
                    f"{by_layer[site['layer']][0].name} and {found.name} are both for layer {site['layer']}, and a "
                    "layer takes one dictionary: name the folder of each one that you want"
                )
            by_layer[site["layer"]] = found, site
    dictionaries = []
    for _, (found, site) in sorted(by_layer.items()):
        tensors = Tensors(found.file.fetch(), found.name, network.d_model)
        weights = found.read(tensors)
        tensors.check_all_taken()
        dictionaries.append(Dictionary(name=found.name, **site, **weights))
    for other in sorted({found.model for found, _ in by_layer.values() if _differ(found.model, model_name)}):
        first = next(found.name for found, _ in by_layer.values() if found.model == other)
        warn(
            f"{first} was trained on {visible(other)}, and the model is {visible(model_name)}: "
            "its features may mean nothing here"
        )
    return tuple(dictionaries)


def _differ(trained_on: str, model: str) -> bool:
    if not (_names_a_model(trained_on) and _names_a_model(model)):
        return False
    # A folder's name often has more in it than the model's.
    return _plain(trained_on) not in _plain(model) if os.path.exists(model) else _plain(trained_on) != _plain(model)


def _names_a_model(name: str) -> bool:
    """A class's name does not say which model it is, and nor do the names of most folders."""
    on_hub = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name) and not os.path.exists(name)
    known = re.match(_KNOWN_MODEL, _plain(name)) and not re.search("(Model|CausalLM|Generation)$", name)
    return bool(on_hub or known or name in BUNDLED)


def _plain(name: str) -> str:
    """One spelling for the names that the hub, TransformerLens and the makers give to the same model."""
    last = re.split(r"[/\\]", name.rstrip("/\\"))[-1].lower().replace("_", "-").replace("gemma-v", "gemma-")
    return re.sub(r"^meta-|-(hf|pt|v0\.1)$|(?<=^gpt2)-small$", "", last)
