"""What one sequence's forward pass held, for whoever wants to go on from there in torch."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from pathalg.layers.contract import Cache
from pathalg.layers.dictionary import Features
from pathalg.layers.encoder import encode
from pathalg.layers.mlp import Mlp
from pathalg.layers.transformer import embed, forward
from pathalg.layers.weights import Weights
from pathalg.model.examples import Tokens

KEPT = ("pattern", "z", "activations", "branch")


@dataclass(frozen=True)
class Activations:
    """Of sequences of one length. Each tensor has the batch first."""

    weights: Weights
    attention: list[Cache]  # by layer
    mlps: list[Cache]
    last: Tensor

    @staticmethod
    def of(weights: Weights, sequences: list[Tokens], n_layers: int | None = None) -> "Activations":
        """With `n_layers`, the pass stops there."""
        network = replace(weights.network, layers=weights.network.layers[:n_layers])
        attention: list[Cache] = []
        mlps: list[Cache] = []

        def keep(caches: list[Cache]) -> None:
            for cache in caches:
                kept = replace(cache, tensors={name: cache.tensors[name] for name in KEPT if name in cache.tensors})
                (attention if "pattern" in cache.tensors else mlps).append(kept)

        return Activations(
            weights, attention, mlps, forward(network, embed(weights, [sequences], [0] * len(sequences)), keep)
        )

    def pattern(self, layer: int) -> Tensor:
        """[batch, head, query, key]"""
        return self.attention[layer].tensors["pattern"][0]

    def head_outputs(self, layer: int) -> Tensor:
        """[batch, head, pos, d_model]: z W_O, without the layer's bias or any norm on its branch."""
        z = self.attention[layer].tensors["z"][0]
        W_O = self.weights.network.layers[layer].attention.o.weight.unflatten(1, z.shape[2:])
        return torch.einsum("bthd,mhd->bhtm", z, W_O.to(z))

    def stream(self, layer: int) -> Tensor:
        """[batch, pos, d_model], as it enters a layer, or after the last."""
        return self.attention[layer].x if layer < len(self.attention) else self.last

    def units(self, kind: str, layer: int) -> Tensor:
        """[batch, pos, unit]: the activations of an MLP's neurons ("m") or of a dictionary's features ("f")."""
        if kind == "m":
            return self.mlps[layer].tensors["activations"]
        (dictionary,) = (d for d in self.weights.dictionaries if d.layer == layer)
        entering = self.attention[layer]
        on_stream = {
            "resid_pre": entering.x,
            "resid_mid": entering.x + entering.out,
            "resid_post": self.stream(layer + 1),
        }
        if dictionary.site in on_stream:
            return encode(dictionary, on_stream[dictionary.site])
        cache = self.mlps[layer]
        assert isinstance(cache.layer, Mlp)
        rebuilt = cache.tensors["branch"] if dictionary.before_out_norm else cache.out
        return encode(dictionary, Features(dictionary, cache.layer, flagged=False).encoded(cache.x, rebuilt))
