"""Which words of a long prompt are worth a forward pass each, from one backward sweep."""

import math
from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from pathalg.engine.cues.scoring import Scorer
from pathalg.engine.cues.words import Word, blanked
from pathalg.engine.executor import Executor
from pathalg.engine.measures import LogProbability
from pathalg.engine.ranks import Ranks
from pathalg.engine.run import extras_of
from pathalg.engine.sweeps import Covectors, sweep_backward
from pathalg.engine.transitions import Binding, Transitions
from pathalg.layers.contract import Sources
from pathalg.model.examples import Tokens
from pathalg.model.graph import lower
from pathalg.model.rules import CONTRAST
from pathalg.model.shape import Shape
from pathalg.paths.selection import select
from pathalg.questions.sequences import rows_of


class _ByPosition(Covectors):
    def __init__(self) -> None:
        self.values: list[Tensor] = []

    def source(self, sources: Sources, values: Tensor) -> None:
        self.values.append(values.sum((0, 1, 3)))


def shares(shape: Shape, scorer: Scorer, words: Sequence[Word]) -> dict[Word, float]:
    """The sum of the paths that start at each word, against a baseline in which all the words are blanked.

    This finds cues more surely than a gradient does, which vanishes where the model is sure.
    """
    (plain,), measure = rows_of([scorer.row], scored=True), LogProbability()
    pairs = (replace(one, baseline=Tokens.plain(blanked(one.prompt.ids, words))) for one in plain.examples)
    rows = [replace(plain, examples=tuple(pairs))]
    graph = lower(shape, CONTRAST, extras_of(rows, measure))
    (batch,) = Executor(scorer.weights, graph, rows, measure, scorer.memory, Ranks()).batches(all_slots=True)
    kept = _ByPosition()
    sweep_backward(Transitions(Binding(select(graph, None), batch.templates), batch), kept)
    by_position = [sum(values) for values in zip(*(source.tolist() for source in kept.values), strict=True)]
    return {word: sum(by_position[at] for at in word.positions if at < batch.width) for word in words}


def shortlist(words: Sequence[Word], share: dict[Word, float], count: int) -> list[Word]:
    """A word must not be listed only for being frequent, so its share is scaled as a sum of noise would be."""
    return sorted(words, key=lambda word: -abs(share[word]) / math.sqrt(len(word.spans)))[:count]
