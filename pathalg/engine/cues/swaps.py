"""Trying swaps in the model, and judging which of them make a minimal pair with the prompt."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from torch import Tensor

from pathalg.engine.cues.candidates import NEARNESS, Candidates, Start
from pathalg.engine.cues.neighbours import Neighbours
from pathalg.engine.cues.scoring import Outcome, Scorer
from pathalg.engine.cues.words import Word
from pathalg.engine.generation import Ids
from pathalg.questions.spelling import Spelling

LEAST_DROP = 0.7  # nats: the answer must become half as likely
WINDOW = 6  # tokens after a swap, whose likelihood shows whether it fits
SLIGHT_STRAIN, MOST_STRAIN = 3.0, 8.0  # nats
RIVALS = 10  # top tokens, among which rivals of the target are sought
KINSHIP = 0.1  # the least cosine between a plain word and its rival
CLOSE_KIN = 0.3  # the cosine between answers such as " Paris" and " Berlin"
RIVALS_SHARE = 0.3  # of those tokens' probability, for the swap to count as bringing a rival
MOST_RIVALS = 0.7  # the same, for it to bring little else
FELLOWS = 8  # words that the model is asked for, which take two tries in three
KEPT, MERIT_RANGE = 4, 4.0  # swaps of one word, and how far in merit they may be from the best


@dataclass(frozen=True)
class Trial:
    """One swap, and what the model does with it."""

    swap: Ids
    ids: Ids  # the whole prompt
    drop: float  # in the answer's score
    prediction: int  # in place of the target's token that falls most
    kinship: float  # the cosine between the prediction and that token
    changes_answer: bool
    strain: float  # how much less likely the swap and the next few tokens are than the prompt's own
    rivals: float  # the share of the model's other likely answers that are of the target's kind
    followed: bool  # by some word of the prompt, which could show that it breaks the grammar

    @property
    def is_natural(self) -> bool:
        """A swap that only breaks the grammar changes the answer too, but to another kind of word."""
        limit = MOST_STRAIN if self.rivals >= RIVALS_SHARE else SLIGHT_STRAIN if self.followed else -float("inf")
        return self.changes_answer and self.strain <= limit

    @property
    def is_telling(self) -> bool:
        """It is natural, and leaves no doubt that the model still answers the same question."""
        return self.is_natural and self.followed and (self.kinship >= CLOSE_KIN or self.rivals >= MOST_RIVALS)

    @property
    def merit(self) -> float:
        """In nats. A drop beyond a few makes the pair no better."""
        return min(self.drop, 4.0) + 4.0 * self.rivals - max(self.strain, 0.0)


def best(trials: Sequence[Trial]) -> list[Trial]:
    """The natural swaps, or if there are none, any that change the answer. None is much worse than the best.

    The first is the one that is shown in full, so it is the one whose prediction is most like the target.
    """
    usable = [trial for trial in trials if trial.is_natural] or [trial for trial in trials if trial.changes_answer]
    usable.sort(key=lambda trial: -trial.merit)
    kept = [trial for trial in usable[:KEPT] if trial.merit > usable[0].merit - MERIT_RANGE]
    return sorted(kept, key=lambda trial: -round(trial.kinship, 2))


def _window(spans: Sequence[range], length: int) -> list[int]:
    return sorted({at for span in spans for at in range(max(1, span.start), min(length, span.stop + WINDOW))})


class Swapper:
    """Tries the swaps of some words, a few at a time. `others` are the positions of all the prompt's words."""

    def __init__(self, scorer: Scorer, spelling: Spelling, words: Sequence[Word], others: Collection[int]) -> None:
        self.scorer, self.spelling, self.ids, self.last = scorer, spelling, scorer.ids, max(others)
        self.neighbours = Neighbours(spelling.model, scorer.weights)
        positions = _window([span for word in words for span in word.spans], len(self.ids))
        (self.own,) = scorer.outcomes([self.ids], [positions])
        self.before = dict(zip(positions, self.own.prompt, strict=True))
        self.candidates = Candidates(scorer, spelling, self.neighbours, self.before, others)
        self.untried: dict[Word, list[Start]] = {}
        self.fellows: dict[Word, list[Ids]] = {}
        self.trials: dict[Word, list[Trial]] = {word: [] for word in words}

    def attempt(self, words: Sequence[Word], count: int) -> None:
        """Try up to `count` more swaps of each word."""
        self.untried |= self.candidates.starts([word for word in words if word not in self.untried])
        # Many starts of a long word lead to no good ending, so more are taken, and the likeliest are tried.
        starts = {word: self._take(word, count if len(word.spans[0]) == 1 else 2 * count) for word in words}
        swaps = self.candidates.finished(starts)
        for word in starts:
            if word not in self.fellows:
                self.fellows[word] = self.candidates.fellows(word, FELLOWS)
            share = (2 * count + 1) // 3
            swaps[word] = self.fellows[word][:share] + swaps[word]
            del self.fellows[word][:share]
            tried = {trial.swap for trial in self.trials[word]}
            swaps[word] = [swap for swap in dict.fromkeys(swaps[word]) if swap not in tried]
        made = [(word, swap, *self.candidates.placed(word, swap)) for word in starts for swap in swaps[word][:count]]
        room = self.scorer.weights.network.n_ctx - max(len(self.scorer.row.target), len(self.scorer.row.versus)) + 1
        made = [one for one in made if len(one[2]) <= room]
        windows = [_window(spans, len(ids)) for *_, ids, spans in made]
        outcomes = self.scorer.outcomes([ids for _, _, ids, _ in made], windows)
        for (word, swap, ids, _), window, outcome in zip(made, windows, outcomes, strict=True):
            own = sum(float(self.before[at][self.ids[at]]) for at in _window(word.spans, len(self.ids)))
            strain = own - sum(float(log_p[ids[at]]) for at, log_p in zip(window, outcome.prompt, strict=True))
            self.trials[word].append(self._judged(word, swap, ids, outcome, strain))

    def _take(self, word: Word, count: int) -> list[Start]:
        """Where "Laura" for "Sarah" left the answer alone, so will "Anna": swaps like those are put back."""
        starts = self.untried[word]
        idle = [self.candidates.telling_token(word, t.swap) for t in self.trials[word] if not t.changes_answer]
        if idle and starts:
            cosines = self.neighbours.directions([s.token for s in starts]) @ self.neighbours.directions(idle).T
            likeness = dict(zip(starts, cosines.amax(1).tolist(), strict=True))
            starts = sorted(starts, key=lambda start: NEARNESS * likeness[start] - start.promise)
        self.untried[word] = starts[count:]
        return starts[:count]

    def _judged(self, word: Word, swap: Ids, ids: Ids, outcome: Outcome, strain: float) -> Trial:
        falls = [a - b for a, b in zip(self.own.target, outcome.target, strict=True)]
        i = falls.index(max(falls))
        target, prediction = self.scorer.row.target[i], int(outcome.answer[i].argmax())
        drop, beaten = self.own.score - outcome.score, bool(self.scorer.row.versus) and outcome.score < 0
        changes = drop >= LEAST_DROP and (prediction not in target or beaten)
        rivals = self._rivals_share(outcome.answer[i], target, swap) if changes else 0.0
        kinship = float((self.neighbours.directions([prediction]) @ self.neighbours.directions(target).T).max())
        return Trial(swap, ids, drop, prediction, kinship, changes, strain, rivals, word.positions[-1] < self.last)

    def _rivals_share(self, log_p: Tensor, target: Sequence[int], swap: Ids) -> float:
        """Of the probability of the top tokens beside the target, the share of those of its kind: they have its form,
        and if that is a plain word's, they are near it or copy the swap."""
        top = [t for t in log_p.topk(min(RIVALS, len(log_p))).indices.tolist() if t not in target] or [target[0]]
        cosines = (self.neighbours.directions(top) @ self.neighbours.directions(target).T).amax(1).tolist()
        form = self.spelling.form(target[0])
        is_plain = form is None or not any(c in form for c in "A0")
        kin = [
            self.spelling.form(token) == form and (not is_plain or cosine >= KINSHIP or token in swap)
            for token, cosine in zip(top, cosines, strict=True)
        ]
        return float(log_p[top].softmax(0)[kin].sum())
