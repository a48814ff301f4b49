"""A model's tensors, ready for arithmetic."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from pathalg.layers.network import Network
from pathalg.model.dictionary import Dictionary

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class Weights:
    network: Network[torch.Tensor]
    dtype: torch.dtype  # of the arithmetic; a tensor may be stored narrower, or on another device
    device: torch.device
    dictionaries: tuple[Dictionary[torch.Tensor], ...] = ()
