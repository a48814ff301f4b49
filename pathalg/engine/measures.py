"""Measures: the quantity that paths add up to, as a function of the logits, with its exact covector.

A covector is the measure's secant between the logits of two runs. With no baseline the second run is a model that knows
nothing, whose logits are all 0, and what the measure is there becomes the source `chance`. For a token t,

    log p(t) = (e_t − w) · logits − log V,   w = L / ΣL,   L = (p − 1/V) / (log p + log V)

To add a measure, subclass Measure and list it in MEASURES.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, SupportsFloat

import numpy as np
import torch
from torch import Tensor

from pathalg.errors import PathalgError, brief, warn
from pathalg.files import reason
from pathalg.layers.secants import log_sum_exp_secant, logarithmic_mean, softmax_secant
from pathalg.model.examples import Row
from pathalg.text import counted

QUADRATURE_POINTS = 16
LARGEST_LEFTOVER = 0.01  # of a function's change
Function = Callable[[Tensor, dict[str, Any]], SupportsFloat]
MeasureLike = str | Function


@dataclass(frozen=True)
class Answers:
    """A batch's predictions. Logits are [..., prediction, token], over the whole vocabulary or the tokens named."""

    chosen: Tensor  # [prediction, token]: which count
    sign: Tensor  # [prediction]: 1 for a target and −1 for a rival
    row: Tensor  # [prediction]
    cells: Sequence[Mapping[str, Any]]  # for each row

    @property
    def firsts(self) -> list[int]:
        """Each row's first prediction, which is its target's, straight after its prompt."""
        rows = self.row.tolist()
        return [rows.index(row) for row in range(len(self.cells))]

    def by_row(self, values: Tensor) -> Tensor:
        """[..., prediction] -> [..., row]"""
        return values.new_zeros(*values.shape[:-1], len(self.cells)).index_add_(-1, self.row, values)

    def log_probabilities(self, logits: Tensor) -> Tensor:
        """[..., prediction]: of any of the tokens that count."""
        return logits.masked_fill(~self.chosen, -math.inf).logsumexp(-1) - logits.logsumexp(-1)

    def whole_answers(self, log_p: Tensor) -> Tensor:
        """[..., prediction]: the log-probability of all of the answer that each prediction is part of."""
        target, rival = (self.by_row(log_p * (self.sign == sign))[..., self.row] for sign in (1, -1))
        return torch.where(self.sign > 0, target, rival)


class Measure(ABC):
    name: str
    words: str  # as a result's heading says it
    linear = False  # in the logits, and so 0 where they all are
    needs_vocabulary = True
    negligible = 0.1  # an effect smaller than this is not worth explaining
    compares_lengths = True  # answers of unequal numbers of tokens can be set against each other
    compares_sequences = True  # and so can answers whose later tokens are read from different sequences
    scores_answers = True  # if not, it reads the logits after the prompt, and no answer is fed in

    def quantity(self, target: str, versus: str | None) -> str:
        return f"{self.words} of {target}" + (f" less that of {versus}" if versus else "")

    def check(self, rows: Sequence[Row]) -> None:
        """Logits have an arbitrary offset at each position, which cancels only if both answers are read there."""
        for i, row in enumerate(rows, 1):
            signs = [prediction.sign for example in row.examples for prediction in example.predictions]
            target, versus = signs.count(1), signs.count(-1)
            if versus not in (0, target) and not self.compares_lengths:
                cause = f"the target has {counted(target, 'token')} and the versus {versus}"
            elif len(row.examples) > 1 and not self.compares_sequences:
                cause = "the later tokens of the target and of the versus follow different text"
            else:
                continue
            where = f"row {i}: " * (len(rows) > 1)
            raise PathalgError(f"{where}{cause}, so their {self.words}s do not compare: use --measure logprob")

    @abstractmethod
    def value(self, logits: Tensor, answers: Answers, reference: Tensor) -> Tensor:
        """[n, row], for logits [n, prediction, token]. `reference` is those of the prompt's own run."""

    def covector(self, logits: Tensor, answers: Answers) -> Tensor:
        """[prediction, token]: weights whose product with the logits' change between the runs is the measure's."""
        raise NoGradientError(f"paths cannot add up to the {self.words}: use it for a patch")

    def chance(self, logits: Tensor, answers: Answers) -> Tensor:
        """[prediction]: the measure where all logits are equal. A row's is put at its first prediction."""
        values = self.value(torch.zeros_like(logits[:1]), answers, logits[0])[0]
        return torch.zeros_like(answers.sign).index_copy_(0, answers.row.new_tensor(answers.firsts), values)

    def gradient(self, logits: Tensor, answers: Answers) -> Tensor:
        """[prediction, token], at the logits of one run: the covector between that run and itself."""
        return self.covector(torch.stack([logits, logits]), answers)


class NoGradientError(PathalgError):
    """The measure can be patched, but not split into paths."""


class Logit(Measure):
    """The mean logit of a set of tokens, summed over an answer's positions."""

    name = words = "logit"
    linear, needs_vocabulary, compares_lengths, compares_sequences = True, False, False, False

    def value(self, logits: Tensor, answers: Answers, reference: Tensor) -> Tensor:
        return answers.by_row((logits * self.covector(logits, answers)).sum(-1))

    def covector(self, logits: Tensor, answers: Answers) -> Tensor:
        return answers.chosen * (answers.sign / answers.chosen.sum(-1))[:, None]


class CentredLogit(Logit):
    """The logit less the mean logit of the vocabulary."""

    name, words, needs_vocabulary, compares_sequences = "centred", "centred logit", True, True

    def covector(self, logits: Tensor, answers: Answers) -> Tensor:
        return super().covector(logits, answers) - answers.sign[:, None] / logits.shape[-1]


class LogProbability(Measure):
    name, words = "logprob", "log-probability"

    def value(self, logits: Tensor, answers: Answers, reference: Tensor) -> Tensor:
        return answers.by_row(answers.log_probabilities(logits) * answers.sign)

    def covector(self, logits: Tensor, answers: Answers) -> Tensor:
        chosen = logits.masked_fill(~answers.chosen, -math.inf)
        return (log_sum_exp_secant(chosen) - log_sum_exp_secant(logits)) * answers.sign[:, None]

    def chance(self, logits: Tensor, answers: Answers) -> Tensor:
        return answers.log_probabilities(torch.zeros_like(logits[0])) * answers.sign


class Probability(Measure):
    """The summed probability of a set of tokens. That of several tokens in a row is the product of theirs."""

    name, words, negligible = "prob", "probability", 1e-3

    def value(self, logits: Tensor, answers: Answers, reference: Tensor) -> Tensor:
        whole = answers.whole_answers(answers.log_probabilities(logits)).exp()
        length = answers.whole_answers(torch.ones_like(answers.sign))
        return answers.by_row(whole / length * answers.sign)

    def covector(self, logits: Tensor, answers: Answers) -> Tensor:
        """With L the logarithmic mean, a product P of probabilities p changes by L(P) Σ Δp / L(p)."""
        log_p = answers.log_probabilities(logits)
        of_one = logarithmic_mean(log_p).clamp(min=torch.finfo(log_p.dtype).tiny)
        weight = answers.sign * logarithmic_mean(answers.whole_answers(log_p)) / of_one
        return softmax_secant(logarithmic_mean(logits.log_softmax(-1)), answers.chosen.to(logits)) * weight[:, None]


class Divergence(Measure):
    """KL(prompt's run ‖ this one), summed over the positions that predict the target. It is for patches."""

    name, words = "kl", "KL divergence from the prompt's run"

    def quantity(self, target: str, versus: str | None) -> str:
        return self.words

    def value(self, logits: Tensor, answers: Answers, reference: Tensor) -> Tensor:
        p, q = reference.log_softmax(-1), logits.log_softmax(-1)
        return answers.by_row((p.exp() * (p - q)).sum(-1) * (answers.sign > 0))


class UserFunction(Measure):
    """Any function of one row's logits [d_vocab] after the prompt, and of its cells."""

    name, scores_answers, negligible = "function", False, 0.0

    def __init__(self, function: Function) -> None:
        self.function, self.warned = function, False
        self.words = f"function {getattr(function, '__name__', type(function).__name__)}"

    def quantity(self, target: str, versus: str | None) -> str:
        return self.words

    def value(self, logits: Tensor, answers: Answers, reference: Tensor) -> Tensor:
        rows = list(zip(answers.firsts, answers.cells, strict=True))
        return logits.new_tensor([[float(self._call(run[at], cells).detach()) for at, cells in rows] for run in logits])

    def covector(self, logits: Tensor, answers: Answers) -> Tensor:
        """The gradient, averaged along the segment between the runs' logits. What that leaves of the function's
        change is added along the segment, so that the paths add up."""
        covector, values = torch.zeros_like(logits[0]), self.value(logits, answers, logits[0])
        points, weights = (t.tolist() for t in np.polynomial.legendre.leggauss(QUADRATURE_POINTS))
        for row, at in enumerate(answers.firsts):
            prompt, baseline = logits[:, at]
            for point, weight in zip(points, weights, strict=True):
                covector[at] += weight / 2 * self._gradient(baseline.lerp(prompt, (point + 1) / 2), answers.cells[row])
            segment, change = prompt - baseline, float(values[0, row] - values[1, row])
            leftover, length = change - float(covector[at] @ segment), float(segment @ segment)
            covector[at] += segment * (leftover / length if length else 0.0)
            rounding = 256 * torch.finfo(logits.dtype).eps * float(values[:, row].abs().max())
            if abs(leftover) > max(LARGEST_LEFTOVER * abs(change), rounding) and not self.warned:
                self.warned = True
                warn(
                    f"the gradient of the {self.words} misses {leftover:+.3g} of its change of {change:+.3g}, as it "
                    "does if the function jumps. Paths still add up, but that part is spread over all logits: "
                    "use a smooth function, or patch"
                )
        return covector

    def _call(self, logits: Tensor, cells: Mapping[str, Any]) -> Tensor:
        """The function gets copies, so that it cannot change a run."""
        try:
            result = self.function(logits.clone(), dict(cells))
        except Exception as error:
            if logits.requires_grad and "grad" in str(error):
                raise self._no_gradient() from error
            raise PathalgError(
                f"the {self.words} raised {type(error).__name__} ({reason(error)}): it is called as "
                f"function(logits, row), with logits [{len(logits)}] and a row with the cells {brief(list(cells))}"
            ) from error
        value = logits.new_tensor(float(result)) if isinstance(result, int | float | np.number) else result
        if not isinstance(value, Tensor) or value.numel() != 1 or value.is_complex():
            what = f"a tensor of shape {list(value.shape)}" if isinstance(value, Tensor) else brief(value, 40)
            raise PathalgError(f"the {self.words} returned {what}: a measure must return one number, a scalar")
        if not bool(value.isfinite()):
            raise PathalgError(f"the {self.words} returned {float(value.detach())}: it must be finite for every row")
        return value.reshape(())

    def _gradient(self, logits: Tensor, cells: Mapping[str, Any]) -> Tensor:
        with torch.enable_grad():
            value = self._call(logits.requires_grad_(), cells)
            (gradient,) = torch.autograd.grad(value, logits, allow_unused=True) if value.requires_grad else (None,)
        if gradient is None or not bool(gradient.isfinite().all()):
            raise self._no_gradient()
        return gradient

    def _no_gradient(self) -> NoGradientError:
        return NoGradientError(
            f"the {self.words} has no gradient, so it cannot be split into paths: compute it from the logits with "
            "torch, without .item(), float(), numpy or argmax. A patch needs no gradient"
        )


MEASURES: dict[str, Measure] = {m.name: m for m in (Logit(), CentredLogit(), LogProbability(), Probability())}
PATCH_MEASURES = MEASURES | {Divergence.name: Divergence()}


def measure_from(given: object, named: Mapping[str, Measure] = MEASURES) -> Measure:
    if callable(given):
        return UserFunction(given)
    if not isinstance(given, str) or given not in named:
        raise PathalgError(f"unknown measure {brief(given)}: choose from {', '.join(named)}, or give a function")
    return named[given]
