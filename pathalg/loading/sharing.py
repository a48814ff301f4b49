"""Two models that are held together keep one copy of each tensor that is the same in both."""

import copy
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import fields, is_dataclass, replace
from typing import Any

import torch
from torch import Tensor

from pathalg.layers.weights import Weights
from pathalg.loading.derived import DerivedOrigin
from pathalg.loading.model import Model


class _Held:
    """A model's tensors, to be looked up by their values. A matrix is also held the other way round."""

    def __init__(self, model: Model, weights: Weights) -> None:
        self.tensors: dict[object, list[Tensor]] = defaultdict(list)
        origin = model.origin
        own = (
            origin.module.parameters()
            if isinstance(origin, DerivedOrigin)
            else _tensors((weights.network, _copy(model)))
        )
        for tensor in own:
            for view in (tensor, tensor.T) if tensor.ndim == 2 else (tensor,):
                self.tensors[_key(view)].append(view.detach())

    def equal_to(self, tensor: Tensor) -> Tensor | None:
        return next((own for own in self.tensors.get(_key(tensor), ()) if torch.equal(own, tensor)), None)


def weights_beside(other: Model, model: Model, weights: Weights, dtype: object) -> Weights:
    """The other model's, on the device of `weights`, which are the first model's.

    No value changes, and nothing is ever written to a weight, so either model can still be used alone.
    """
    held, origin = _Held(model, weights), other.origin
    if isinstance(origin, DerivedOrigin):
        # Its layers hold views of its weights, so they are derived again, from a module that has the shared ones.
        shared = {id(own): held.equal_to(own) for own in origin.module.parameters()}
        kept = {id(own): own for own in origin.module.parameters()}
        if any(same is not None for same in shared.values()):
            kept |= {key: torch.nn.Parameter(same, False) for key, same in shared.items() if same is not None}
            other = Model(other.shape, replace(origin, module=copy.deepcopy(origin.module, kept), latest={}))
        return other.weights(dtype, weights.device)
    theirs = other.weights(dtype, weights.device)
    for own in _tensors((theirs.network, _copy(other))):
        if (same := held.equal_to(own)) is not None:
            own.data = same
    return theirs


def _copy(model: Model) -> tuple[object, ...]:
    """What a model that came from memory keeps, to assemble its weights from."""
    return tuple(model.origin.weights.values()) if isinstance(model.origin.weights, dict) else ()


def _key(tensor: Tensor) -> object:
    corner = tuple(tensor[(0,) * (tensor.ndim - 1)][:4].tolist()) if tensor.ndim and tensor.numel() else ()
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device, corner


def _tensors(tree: Any) -> Iterator[Tensor]:
    if isinstance(tree, Tensor):
        yield tree
    elif isinstance(tree, tuple):
        for item in tree:
            yield from _tensors(item)
    elif is_dataclass(tree):
        yield from _tensors(tuple(getattr(tree, field.name) for field in fields(tree)))
