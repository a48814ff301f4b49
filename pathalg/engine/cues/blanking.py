"""How far an answer falls when a word is replaced by the mean embedding."""

from collections.abc import Sequence

from torch import Tensor

from pathalg.engine.batch import Batch
from pathalg.engine.cues.scoring import Scorer
from pathalg.engine.cues.words import Word
from pathalg.engine.measures import LogProbability
from pathalg.engine.run import extras_of
from pathalg.engine.sweeps import Covectors, sweep_backward
from pathalg.engine.transitions import Binding, Transitions
from pathalg.model.graph import lower
from pathalg.model.rules import CONTRAST
from pathalg.model.shape import Shape
from pathalg.paths.selection import select
from pathalg.questions.sequences import rows_of


class _AtTheInput(Covectors):
    def enter(self, n: int, g: Tensor) -> Tensor:
        self.covector = g  # the first stage is entered last
        return g


def sensitivities(shape: Shape, scorer: Scorer) -> Tensor:
    """[pos]: the length of the score's gradient in the embedding at each position, from one backward sweep.

    Under `contrast` a row with no baseline is its own, and the secant between a run and itself is the derivative.
    """
    measure, rows = LogProbability(), rows_of([scorer.row], scored=True)
    graph = lower(shape, CONTRAST, extras_of(rows, measure))
    batch, kept = Batch(scorer.weights, graph, rows, measure, all_slots=True), _AtTheInput()
    sweep_backward(Transitions(Binding(select(graph, None), batch.templates), batch), kept)
    return kept.covector[..., : scorer.weights.network.d_model].sum((0, 1, 2)).norm(dim=-1)


def shortlist(words: Sequence[Word], sensitivity: Tensor, count: int) -> list[Word]:
    by_position = sensitivity.tolist()
    return sorted(words, key=lambda word: -max(by_position[at] for at in word.positions))[:count]
