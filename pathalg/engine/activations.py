"""What one sequence's forward pass held, for whoever wants to go on from there in torch."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from pathalg.errors import PathalgError
from pathalg.layers.contract import Cache
from pathalg.layers.dictionary import Features
from pathalg.layers.encoder import encode
from pathalg.layers.mlp import Mlp
from pathalg.layers.transformer import embed, forward
from pathalg.layers.weights import Weights
from pathalg.model.examples import Tokens
from pathalg.model.kinds import NEURON

KEPT = ("pattern", "z", "activations", "branch")


@dataclass(frozen=True)
class Activations:
    """What a forward pass held, for some sequences of one length. Each tensor has the batch first."""

    weights: Weights
    caches: dict[tuple[str, int], Cache]  # by the key of a layer's kind, and its number
    streams: dict[int, Tensor]  # as they enter each layer
    last: Tensor

    @staticmethod
    def of(weights: Weights, sequences: list[Tokens], n_layers: int | None = None) -> "Activations":
        """With `n_layers`, the pass stops there."""
        kept: dict[tuple[str, int], Cache] = {}
        streams: dict[int, Tensor] = {}

        def keep(caches: list[Cache]) -> None:
            for cache in caches:
                tensors = {name: cache.tensors[name] for name in KEPT if name in cache.tensors}
                kept[cache.layer.shape.kind.key, cache.layer.layer] = replace(cache, tensors=tensors, record=None)
                streams.setdefault(cache.layer.layer, cache.x)

        embedded = embed(weights, [sequences], [0] * len(sequences))
        return Activations(weights, kept, streams, forward(weights.network, embedded, keep, n_layers))

    def pattern(self, layer: int) -> Tensor:
        """[batch, head, query, key]"""
        pattern = self._cache("head", layer).pattern()
        assert pattern is not None
        return pattern[0]

    def head_outputs(self, layer: int) -> Tensor:
        """[batch, head, pos, d_model]: z W_O, without the layer's bias or any norm on its branch."""
        cache = self._cache("head", layer)
        z = cache.tensors["z"]
        written = cache.layer.branch_each(torch.cat([z, torch.zeros_like(z)]))
        return (written[:, 0] - written[:, 1]).transpose(0, 1)[..., : self.weights.network.d_model]

    def stream(self, layer: int) -> Tensor:
        """[batch, pos, d_model], as it enters a layer, or after the last."""
        return self.streams.get(layer, self.last)[..., : self.weights.network.d_model]

    def _cache(self, key: str, layer: int) -> Cache:
        if (key, layer) not in self.caches:
            raise PathalgError(f"layer {layer} has no {'heads' if key == 'head' else 'MLP'}: choose another layer")
        return self.caches[key, layer]

    def units(self, kind: str, layer: int) -> Tensor:
        """[batch, pos, unit]: the activations of an MLP's neurons ("m") or of a dictionary's features ("f")."""
        if kind == "m":
            cache = self._cache("m", layer)
            if cache.layer.shape.part != NEURON:
                raise PathalgError(f"m{layer} has no neurons of its own: --split m{layer} lists any parts that it has")
            return cache.layer.activations(cache)
        (dictionary,) = (d for d in self.weights.dictionaries if d.layer == layer)
        entering = self._cache("head", layer)
        on_stream = {
            "resid_pre": entering.x,
            "resid_mid": entering.x + entering.out,
            "resid_post": self.stream(layer + 1),
        }
        if dictionary.site in on_stream:
            return encode(dictionary, on_stream[dictionary.site])
        cache = self._cache("m", layer)
        assert isinstance(cache.layer, Mlp)
        rebuilt = cache.tensors["branch"] if dictionary.before_out_norm else cache.out
        return encode(dictionary, Features(dictionary, cache.layer, flagged=False).encoded(cache.x, rebuilt))
