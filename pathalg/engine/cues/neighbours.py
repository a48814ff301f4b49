"""Which tokens are near one another: the cosine between whitened embeddings.

Plain embeddings share a few large directions, such as frequency, which decide a plain cosine whatever the words mean.
"""

from __future__ import annotations

from collections.abc import Sequence
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor

from pathalg.layers.products import rows_of, times
from pathalg.layers.weights import Weights
from pathalg.loading.model import Model

SAMPLE = 8  # tokens for each dimension, from which the covariance is estimated
SHRINKAGE = 0.01  # of the mean variance, added in every direction
TINY = 1e-12  # a variance or a length, where all embeddings are the same
SHORTLIST = 256  # tokens whose cosine is computed exactly

_KNOWN: WeakKeyDictionary[Model, dict[object, tuple[Tensor, Tensor, Tensor]]] = WeakKeyDictionary()


class Neighbours:
    def __init__(self, model: Model, weights: Weights) -> None:
        self.W_E, self.like = weights.network.embed, torch.empty(0, dtype=weights.dtype, device=weights.device)
        known, key = _KNOWN.setdefault(model, {}), (weights.dtype, weights.device)
        if key not in known:
            known[key] = self._whitening()
        self.mean, self.whiten, self.lengths = known[key]

    def _whitening(self) -> tuple[Tensor, Tensor, Tensor]:
        """The mean embedding, the matrix that whitens, and each embedding's distance from the mean."""
        d_vocab, d_model = self.W_E.shape
        sample = self.W_E[:: max(1, d_vocab // (SAMPLE * d_model))].to(self.like)
        mean = sample.mean(0)
        covariance = (sample - mean).T @ (sample - mean) / len(sample)
        covariance.diagonal().add_(SHRINKAGE * covariance.diagonal().mean() + TINY)
        identity = torch.eye(d_model).to(covariance)
        whiten = torch.linalg.solve_triangular(torch.linalg.cholesky(covariance), identity, upper=False)
        lengths = torch.cat([(part.to(mean) - mean).norm(dim=1) for part in self.W_E.split(512)])
        return mean, whiten.contiguous(), lengths.clamp(min=TINY)

    def embeddings(self, tokens: Sequence[int]) -> Tensor:
        return rows_of(self.W_E, torch.tensor(tokens, dtype=torch.long), self.like)

    def directions(self, tokens: Sequence[int]) -> Tensor:
        """[token, d_model], of unit length."""
        return F.normalize(times(self.embeddings(tokens) - self.mean, self.whiten), dim=-1)

    def nearest(self, tokens: Sequence[int]) -> list[dict[int, float]]:
        """For each token, the others that are nearest to it, nearest first, with their cosines.

        Whitening the whole vocabulary would cost many forward passes, so a shortlist is made without it.
        """
        own = self.directions(tokens)
        back = own @ self.whiten
        rough = (times(back, self.W_E) - (back @ self.mean)[:, None]) / self.lengths
        found = []
        for token, direction, scores in zip(tokens, own, rough, strict=True):
            listed = [other for other in scores.topk(min(SHORTLIST, len(scores))).indices.tolist() if other != token]
            cosines = (self.directions(listed) @ direction).tolist()
            found.append(dict(sorted(zip(listed, cosines, strict=True), key=lambda pair: -pair[1])))
        return found
