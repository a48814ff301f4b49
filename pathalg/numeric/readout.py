"""The quantity that is explained, and its linear map from the last residual stream."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from pathalg.graph.layers import Linear, Network
from pathalg.numeric.forward import logits
from pathalg.numeric.norm import NormMap, normalise
from pathalg.numeric.products import affine, times
from pathalg.numeric.secants import cap_secant, log_sum_exp_secant, soft_cap


@dataclass(frozen=True)
class Read:
    """The mean logit of some tokens, or the log of their summed probability, at one position."""

    position: int  # negative: from the end
    tokens: tuple[int, ...]
    sign: int


@dataclass(frozen=True)
class Feed:
    """One sequence that the model is run on. Its value is the signed sum of its reads."""

    ids: tuple[int, ...]
    baseline: tuple[int, ...] | None
    reads: tuple[Read, ...]


class Readout:
    def __init__(self, network: Network[Tensor], feeds: Sequence[Feed], measure: str, like: Tensor) -> None:
        self.network, self.measure, self.batch = network, measure, len(feeds)
        reads = [(b, read) for b, feed in enumerate(feeds) for read in feed.reads]
        self.feed = torch.tensor([b for b, _ in reads], device=like.device)
        self.position = self.feed.new_tensor([read.position for _, read in reads])
        self.sign = like.new_tensor([read.sign for _, read in reads])
        # Logits need only the tokens that are read. Probabilities need the whole vocabulary.
        named = sorted({token for _, read in reads for token in read.tokens})
        columns = named if measure == "logit" else range(network.d_vocab)
        column_of = {token: i if measure == "logit" else token for i, token in enumerate(named)}
        pairs = self.feed.new_tensor([(r, column_of[t]) for r, (_, read) in enumerate(reads) for t in read.tokens])
        self.chosen = torch.zeros(len(reads), len(columns), dtype=torch.bool, device=like.device)
        self.chosen[pairs[:, 0], pairs[:, 1]] = True
        self.head = network.unembed
        if measure == "logit":
            self.head = Linear(self.head.weight[named], None if self.head.bias is None else self.head.bias[named])

    def value(self, stream: Tensor, capped: bool = True) -> Tensor:
        """[n, batch], from streams [n, batch, pos, d_model]."""
        scores = soft_cap(self._scores(stream), self.network.cap if capped else None)
        if self.measure == "logit":
            return self._by_feed((scores * self.chosen).sum(-1) / self.chosen.sum(-1) * self.sign)
        chosen = scores.masked_fill(~self.chosen, -math.inf)
        return self._by_feed((chosen.logsumexp(-1) - scores.logsumexp(-1)) * self.sign)

    def divergence(self, reference: Tensor, stream: Tensor) -> Tensor:
        """KL(reference ‖ stream) over the vocabulary, summed over the positions that predict the target."""
        p, q = (logits(self.network, self._at(x)).log_softmax(-1) for x in (reference, stream))
        return self._by_feed((p.exp() * (p - q)).sum(-1) * (self.sign > 0))

    def linear(self, stream: Tensor) -> tuple[Tensor, Tensor]:
        """For the stream [run, batch, pos, d_model]: the covector that reads it, and the constant `bU`
        at each position."""
        if self.measure == "logit":
            weights = self.chosen.to(stream) / self.chosen.sum(-1, keepdim=True)
        if len(stream) == 2:
            scores = self._scores(stream)
            if self.measure != "logit":
                capped = soft_cap(scores, self.network.cap)
                weights = log_sum_exp_secant(capped.masked_fill(~self.chosen, -math.inf)) - log_sum_exp_secant(capped)
            weights = weights * cap_secant(scores, self.network.cap)
        weights = weights * self.sign[:, None]
        direction = times(weights, self.head.weight.T)
        norm = NormMap.at(self.network.norm, self._at(stream))
        covector, constant = torch.zeros_like(stream[0]), torch.zeros_like(stream[0, ..., 0])
        covector.index_put_((self.feed, self.position), norm.back(direction), accumulate=True)
        if len(stream) == 1:
            offsets = (affine(self.head, norm.affine(torch.zeros_like(direction))) * weights).sum(-1)
            constant.index_put_((self.feed, self.position), offsets, accumulate=True)
        return covector, constant

    def _at(self, stream: Tensor) -> Tensor:
        return stream[:, self.feed, self.position]

    def _scores(self, stream: Tensor) -> Tensor:
        normed = normalise(self.network.norm, self._at(stream))
        return affine(self.head, normed)

    def _by_feed(self, values: Tensor) -> Tensor:
        return values.new_zeros(len(values), self.batch).index_add_(1, self.feed, values)
