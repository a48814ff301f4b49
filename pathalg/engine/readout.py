"""A measure, read from the last residual stream of a batch, and its linear map."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from pathalg.engine.measures import Answers, Measure
from pathalg.layers.network import Linear, Network
from pathalg.layers.norm import NormMap, normalise
from pathalg.layers.products import affine, times
from pathalg.layers.secants import cap_secant, soft_cap
from pathalg.layers.transformer import logits as logits_of
from pathalg.model.examples import Row
from pathalg.model.nodes import CHANCE, OUTPUT_BIAS, OUTPUT_CHANGE, Node
from pathalg.model.rules import Rule

TOKENS_IN_A_SUM = 1024


class Readout:
    def __init__(
        self, network: Network[Tensor], rows: Sequence[Row], shifts: Sequence[int], measure: Measure, like: Tensor
    ) -> None:
        """Adding `shifts[b]` to a slot of example b gives its place in the batch's tail."""
        self.measure = measure
        examples = [(r, example) for r, row in enumerate(rows) for example in row.examples]
        made = [(r, b, p) for b, (r, example) in enumerate(examples) for p in example.predictions]
        predictions = [prediction for *_, prediction in made]
        places = torch.tensor([(r, b, p.slot + shifts[b]) for r, b, p in made], device=like.device)
        row, self.example, self.slot = places.T  # of each prediction

        # Unless the measure needs all logits, W_U is cut down to the tokens that the answers name.
        named = sorted({token for prediction in predictions for token in prediction.tokens})
        self.network, column = network, {token: token for token in named}
        if not measure.needs_vocabulary:
            self.network, column = _for_tokens(network, named), {token: i for i, token in enumerate(named)}
        self.W_U = self.network.unembed
        pairs = row.new_tensor([(i, column[token]) for i, p in enumerate(predictions) for token in p.tokens])
        chosen = torch.zeros(len(predictions), len(self.W_U.weight), dtype=torch.bool, device=like.device)
        chosen[pairs[:, 0], pairs[:, 1]] = True
        signs = like.new_tensor([prediction.sign for prediction in predictions])
        self.answers = Answers(chosen, signs, row, [r.cells for r in rows])

    def at_predictions(self, stream: Tensor) -> Tensor:
        """[n, batch, pos, d_model] -> [n, prediction, d_model], with all that the logits are read from."""
        return stream[:, self.example, self.slot, : None if self.network.other_output else self.network.d_model]

    def logits(self, stream: Tensor) -> Tensor:
        """[n, prediction, token]"""
        return logits_of(self.network, self.at_predictions(stream))

    def linear(self, last: Tensor, rule: Rule) -> tuple[Tensor, dict[Node, Tensor]]:
        """For the last stream of each run: the covector that reads it, and each constant's value at each position."""
        read = self.at_predictions(last)[..., : self.network.d_model]
        scores = _with_reference(affine(self.W_U, normalise(self.network.norm, read)))
        own = soft_cap(scores, self.network.cap)
        logits = own if self.network.other_output is None else _with_reference(self.logits(last))
        of_logits = self.measure.covector(logits, self.answers)
        weights = of_logits * cap_secant(scores, self.network.cap)
        direction = _over_vocabulary(weights, self.W_U.weight)
        norm = NormMap.at(self.network.norm, read, rule)
        covector = self._placed(norm.back(direction), last)
        if not rule.has_constants:
            return covector, {OUTPUT_CHANGE: self._placed(torch.linalg.vecdot(of_logits, own[1] - logits[1]), last)}
        bias = direction.new_zeros(len(direction)) if norm.bias is None else direction @ norm.bias
        bias = bias if self.W_U.bias is None else bias + weights @ self.W_U.bias.to(weights)
        chance = self.measure.chance(logits, self.answers)
        return covector, {OUTPUT_BIAS: self._placed(bias, last), CHANCE: self._placed(chance, last)}

    def _placed(self, values: Tensor, last: Tensor) -> Tensor:
        """[prediction, ...] -> [batch, pos, ...]"""
        placed = values.new_zeros(*last.shape[1:3], *values.shape[1:])
        return placed.index_put_((self.example, self.slot), values, accumulate=True)


def _for_tokens(network: Network[Tensor], tokens: list[int]) -> Network[Tensor]:
    """The same model with logits for these tokens alone."""
    W_U, other = network.unembed, network.other_output
    unembed = Linear(W_U.weight[tokens], None if W_U.bias is None else W_U.bias[tokens])
    return replace(network, unembed=unembed, other_output=other and _for_tokens(other, tokens))


def _with_reference(scores: Tensor) -> Tensor:
    """The logits at both ends of the output's secant: those of the two runs, or with no baseline, the run's and
    zeros."""
    return scores if len(scores) == 2 else torch.cat([scores, torch.zeros_like(scores)])


def _over_vocabulary(weights: Tensor, W_U: Tensor) -> Tensor:
    """weights @ W_U. The rows of W_U have a large part in common, which a covector that ignores the logits' offset
    cancels. One long sum in float32 would leave some of it behind, so short sums are added up."""
    parts = zip(weights.split(TOKENS_IN_A_SUM, -1), W_U.split(TOKENS_IN_A_SUM), strict=True)
    return torch.stack([times(some, rows.T) for some, rows in parts]).sum(0)


def as_logits(network: Network[Tensor], rule: Rule, last: Tensor, vectors: Tensor) -> Tensor:
    """[n, row, d_model] -> [n, row, d_vocab], by the maps of the final norm, W_U and any cap. `last`
    [run, row, d_model] is the last stream in the places that are read."""
    last = last[..., : network.d_model]
    logits = times(NormMap.at(network.norm, last, rule)(vectors[..., : network.d_model]), network.unembed.weight)
    return logits * cap_slope(network, last)


def cap_slope(network: Network[Tensor], last: Tensor) -> Tensor | float:
    """[row, d_vocab]: the secant of any cap on the logits, for the last stream [run, row, d_model]."""
    if network.cap is None:
        return 1.0
    scores = affine(network.unembed, normalise(network.norm, last[..., : network.d_model]))
    return cap_secant(_with_reference(scores), network.cap)
