"""A model's tensors, ready for arithmetic."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from pathalg.layers.network import Network
from pathalg.model.dictionary import Dictionary
from pathalg.model.nodes import Node

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class BaselineModel:
    """The model that runs the baseline, where that is not the prompt's."""

    network: Network[torch.Tensor]
    changes: frozenset[Node] = frozenset()  # the sources that are not zero
    removed: frozenset[Node] = frozenset()  # components that are taken out of it
    # What those write in place of zero, [position id, d], after a prompt of each length.
    means: Mapping[int, Mapping[Node, torch.Tensor]] | None = None


@dataclass(frozen=True)
class Weights:
    network: Network[torch.Tensor]
    dtype: torch.dtype  # of the arithmetic; a tensor may be stored narrower, or on another device
    device: torch.device
    dictionaries: tuple[Dictionary[torch.Tensor], ...] = ()
    baseline: BaselineModel | None = None
