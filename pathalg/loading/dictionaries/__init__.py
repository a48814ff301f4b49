"""Sparse autoencoders and transcoders, read from their makers' files without their makers' libraries.

Every config is read and checked against the model first, so that no weights are fetched only to be refused.
"""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from pathalg.errors import PathalgError
from pathalg.files import PathLike
from pathalg.isolation import plain_torch
from pathalg.layers.network import Network
from pathalg.loading.blueprint import Param
from pathalg.loading.dictionaries.description import Description
from pathalg.loading.dictionaries.finding import describe_all
from pathalg.loading.dictionaries.sites import fit
from pathalg.loading.dictionaries.sources import open_source
from pathalg.loading.dictionaries.tensors import Tensors
from pathalg.model.dictionary import Dictionary


@plain_torch()
def read_dictionaries(
    sources: Sequence[PathLike], network: Network[Param], model_name: str, hub_options: Mapping[str, Any]
) -> tuple[Dictionary[Tensor], ...]:
    """All the dictionaries that the sources hold, in order of layer.

    A source is a folder, a weights file, or `owner/repository[/subfolder][@revision]` on the hub. The `revision`
    among the hub options is the model's, and is not used.
    """
    by_layer: dict[int, tuple[Description, dict[str, Any]]] = {}
    for source in [sources] if isinstance(sources, str | os.PathLike) else sources:
        for found in describe_all(open_source(source, hub_options), hub_options):
            site = fit(found, network, model_name)
            if site["layer"] in by_layer:
                raise PathalgError(
                    f"{by_layer[site['layer']][0].name} and {found.name} are both for layer {site['layer']}, and a "
                    "layer takes one dictionary: name the folder of each one that you want"
                )
            by_layer[site["layer"]] = found, site
    dictionaries = []
    for _, (found, site) in sorted(by_layer.items()):
        tensors = Tensors(found.fetch(), found.name, network.d_model)
        weights = found.read(tensors)
        tensors.check_all_taken()
        dictionaries.append(Dictionary(name=found.name, **site, **weights))
    return tuple(dictionaries)
