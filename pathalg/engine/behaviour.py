"""What the model really does on a question, and the warnings that follow when the question looks mistaken."""

from collections.abc import Sequence
from statistics import median_high

import torch
from torch import Tensor

from pathalg.engine.batch import Batch
from pathalg.engine.measures import LogProbability
from pathalg.errors import warn
from pathalg.loading.model import Model
from pathalg.model.examples import Row
from pathalg.questions.tables import RawRow
from pathalg.text import quoted
from pathalg.types import Record

IMPLAUSIBLE_RANK = 100
REAL_VOCABULARY = 1000  # tokens; in a toy's, a rank says little
FIGURES = ("top", "log_top", "log_target", "log_versus", "rank", "offset", "respelt")


def observe(batch: Batch) -> Tensor:
    """[row, figure], as FIGURES names them. It costs one unembedding for each prediction."""
    readout = batch.readout(LogProbability())
    answers, both = readout.answers, readout.logits(batch.last)
    log_p, firsts = answers.log_probabilities(both[0]), answers.firsts
    logits = both[0, firsts]
    best = logits.log_softmax(-1).max(-1)
    likeliest = logits.masked_fill(~answers.chosen[firsts], -torch.inf).amax(-1, keepdim=True)
    mean = both[:, firsts].mean(-1)
    respelt = [
        next((i for i, r in enumerate(row.respellings) if r.spaced < len(own) and own[r.spaced] > own[r.typed]), -1)
        for row, own in zip(batch.rows, logits, strict=True)
    ]
    figures = (
        best.indices,
        best.values,
        answers.by_row(log_p * (answers.sign > 0)),
        answers.by_row(log_p * (answers.sign < 0)),
        1 + (logits > likeliest).sum(-1),
        mean[0] - mean[1] if batch.graph.rule.uses_baseline else mean[0],
        torch.tensor(respelt),
    )
    return torch.stack([figure.cpu().double() for figure in figures], 1)


class Behaviour:
    def __init__(self, model: Model, rows: Sequence[Row], asked: Sequence[RawRow], observed: Tensor) -> None:
        self.model, self.rows, self.asked = model, rows, asked
        self.figures = dict(zip(FIGURES, observed.T, strict=True))
        self.offset = float(self.figures["offset"].mean())  # the mean logit, or its change

    def record(self, has_target: bool, has_versus: bool) -> Record:
        """Of the first row, and then over all rows."""
        f = self.figures
        wins = f["log_target"] > f["log_versus"] if has_versus else f["rank"] == 1
        return {
            "top": self.model.tokens([int(f["top"][0])])[0],
            "top_probability": float(f["log_top"][0].exp()),
            "target_probability": float(f["log_target"].exp().mean()) if has_target else None,
            "versus_probability": float(f["log_versus"].exp().mean()) if has_versus else None,
            "median_rank": int(median_high(f["rank"].tolist())) if has_target else None,
            "wins": int(wins.sum()) if has_target else None,
        }

    def warn_of_doubts(self) -> None:
        ranks, respelt = self.figures["rank"], self.figures["respelt"]
        likelier = (respelt >= 0).nonzero()[:, 0].tolist()
        if likelier and 2 * len(likelier) >= sum(bool(row.respellings) for row in self.rows):
            first = self.rows[likelier[0]].respellings[int(respelt[likelier[0]])]
            warn(
                f"{self._where(likelier[0])}the {first.what} {quoted(first.text)} is taken as typed, but to this "
                f"model {quoted(' ' + first.text)} is likelier here: a word's token usually starts with its space"
            )
        typical = median_high(ranks.tolist())
        if typical > IMPLAUSIBLE_RANK and self.model.network.d_vocab >= REAL_VOCABULARY:
            i = int((ranks > IMPLAUSIBLE_RANK).nonzero()[0])
            target = self.rows[i].examples[0].predictions[0].tokens[0]
            token, top = map(quoted, self.model.tokens([target, int(self.figures["top"][i])]))
            overall = f" (the median over rows is {typical:,.0f})" if len(self.rows) > 1 else ""
            warn(
                f"{self._where(i)}the target is implausible: {token} (id {target}), from "
                f"{self.asked[i].sources.get('target', 'the target argument')}, has rank {ranks[i]:,.0f} among the "
                f"model's predictions{overall}, and it predicts {top}. Check the column, a missing space, and that "
                "any ids are this model's"
            )

    def _where(self, row: int) -> str:
        return f"{self.asked[row].where}: " if self.asked[row].where else ""
