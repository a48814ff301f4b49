"""The cues of one prompt: blank its words, try swaps of those that matter most, and choose among them."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from pathalg.engine.cues.scoring import Scorer
from pathalg.engine.cues.shortlist import shares, shortlist
from pathalg.engine.cues.swaps import CLOSE_KIN, KEPT, RIVALS_SHARE, SLIGHT_STRAIN, Swapper, Trial, best
from pathalg.engine.cues.words import Word, blanked, key_of, words_in
from pathalg.questions.spelling import Spelling

# Each blanking and each swap is a forward pass, so a long prompt gets fewer of them.
TOKENS_BLANKED, FEWEST_BLANKINGS = 2048, 8
TOKENS_SWAPPED, FEWEST_SWAPS, MOST_SWAPS = 2048, 14, 32
OWN_WORDS = 0.25  # what a reply's own words count for, beside the prompt's
LEAST_MERIT = 0.1  # beside the best cue's, for one to be listed
FIRST_TRIES = 3  # swaps of each word, before the rest go to those that show promise


@dataclass(frozen=True)
class Tested:
    """A word, the drop when it is blanked, and those of its swaps that can be baselines."""

    word: Word
    drop: float
    swaps: list[Trial]

    @property
    def is_natural(self) -> bool:
        return any(swap.is_natural for swap in self.swaps)

    @property
    def merit(self) -> float:
        """The geometric mean of its drops when it is blanked and when it is swapped, since blanking also disturbs what
        a word does not say. That is discounted if its best swap strains the prompt or brings no rival, and if it is
        the last word, on which any prediction rests: most of all if its swaps bring nothing like the target."""
        swap = max(self.swaps, key=lambda trial: trial.merit)
        discount = 1 + max(0.0, swap.strain) / SLIGHT_STRAIN
        if not swap.followed:
            discount *= 2 if max(trial.kinship for trial in self.swaps) >= CLOSE_KIN else 6
        return math.sqrt(max(self.drop, 0.1) * swap.drop) * (RIVALS_SHARE + swap.rivals) / discount


class Search:
    def __init__(self, scorer: Scorer, spelling: Spelling, fixed: Collection[int]) -> None:
        """Nothing at the `fixed` positions is changed."""
        self.scorer, self.spelling, self.ids = scorer, spelling, scorer.ids
        self.words = words_in(self.ids, fixed, spelling, scorer.probability_at)
        self.drops: dict[Word, float] = {}
        self.n_trials = 0

    def cues(self, named: Sequence[Word], known: dict[tuple[int, ...], float]) -> list[Tested]:
        """The words with swaps that change the answer, strongest first.

        Those that are `named` get more tries if they need them, and are listed even if their swaps are not natural.
        `known` has drops that were already measured, by the positions blanked.
        """
        if not self.words:
            return []
        self.drops = {word: known[word.positions] for word in self.words if word.positions in known}
        unknown = [word for word in self.words if word not in self.drops]
        if len(unknown) > (count := max(FEWEST_BLANKINGS, TOKENS_BLANKED // len(self.ids))):
            unknown = shortlist(unknown, shares(self.spelling.model.shape, self.scorer, self.words), count)
        everywhere = {at for word in self.words for at in word.positions}
        swapper = Swapper(self.scorer, self.spelling, [*self.drops, *unknown, *named], everywhere)
        self._blank(unknown, swapper.own.score)
        tries = min(MOST_SWAPS, max(FEWEST_SWAPS, TOKENS_SWAPPED // len(self.ids)))
        width = round(0.6 * tries / FIRST_TRIES)
        ranked = sorted(self.drops, key=lambda word: -self.drops[word] * self.weight(word))
        first, reserve = ranked[:width], ranked[width : 2 * width]
        if tries > FEWEST_SWAPS:  # that a name is repeated may matter much, though a blank in its place does not
            first += [word for word in ranked[width:] if self._repeats_a_name(word)][:1]
            reserve = [word for word in reserve if word not in first]
        self._blank([word for word in named if word not in self.drops], swapper.own.score)
        swapper.attempt(first, FIRST_TRIES)
        lacking = [word for word in first if _shows_promise(swapper.trials[word])][: width // 2]
        swapper.attempt(lacking, (tries - FIRST_TRIES * width) // max(1, len(lacking)))
        if not any(trial.is_telling for trials in swapper.trials.values() for trial in trials):
            # An answer that is the model's default, such as "he", survives the blanking of its cue, but not a swap.
            for count in (1,) if tries == FEWEST_SWAPS else (FIRST_TRIES, FIRST_TRIES):
                hopeful = [word for word in first if _shows_promise(swapper.trials[word])]
                swapper.attempt([*hopeful, *reserve][: width + 2], count)
        if not any(trial.is_natural for word in named for trial in swapper.trials[word]):
            swapper.attempt(named, 4 * FIRST_TRIES)
        if tries > FEWEST_SWAPS:  # the mean over several swaps says less of any one of them
            found = sorted(self._tested(swapper), key=lambda one: -one.merit)
            swapper.attempt([one.word for one in found[:2] if len(one.swaps) < KEPT], 2 * FIRST_TRIES)
        self.n_trials = sum(map(len, swapper.trials.values()))
        tested = self._tested(swapper)
        natural = any(one.is_natural for one in tested)
        fit = [one for one in tested if one.is_natural or not natural]
        least = LEAST_MERIT * max((one.merit for one in fit), default=0.0)
        listed = [one for one in tested if (one in fit and one.merit >= least) or one.word in named]
        return sorted(listed, key=lambda one: -one.drop)

    def _repeats_a_name(self, word: Word) -> bool:
        earlier = (other for other in self.words if other.positions[0] < word.positions[0])
        return word.text.istitle() and any(other.text.strip() == word.text.strip() for other in earlier)

    def _tested(self, swapper: Swapper) -> list[Tested]:
        """The words that have swaps so far."""
        every = (Tested(word, self.drops[word], best(trials)) for word, trials in swapper.trials.items())
        return [one for one in every if one.swaps]

    def weight(self, word: Word) -> float:
        """A token of a reply is asked about for what it takes from the prompt, more than from the reply so far."""
        return 1.0 if word.positions[0] < len(self.ids) - (self.scorer.row.written or 0) else OWN_WORDS

    def named(self, text: str) -> list[Word]:
        """The words that some text may mean: at all of its places, or at one of the last. "John@10" is only the one at
        position 10, and "John@all" only all together. The text may be a part of a name, or several words in a row."""
        name, _, place = text.rpartition("@")
        if not (name.strip() and (place.isdecimal() or place == "all")):
            name, place = text, ""
        found = [word for word in self.words if word.key == key_of(name)] or self._stretches(name)
        if place.isdecimal():
            return [word for word in found if len(word.spans) == 1 and int(place) in word.positions]
        return found[-1:] if place else found[-3:]

    def _stretches(self, text: str) -> list[Word]:
        free, found = {at for word in self.words for at in word.positions}, []
        tokens = self.spelling.tokens(self.ids)
        for start in sorted(free):
            stop = start + 1
            while stop in free and len("".join(tokens[start:stop]).strip()) < len(text.strip()):
                stop += 1
            if tokens[start].strip() and key_of("".join(tokens[start:stop])) == key_of(text):
                found.append(Word("".join(tokens[start:stop]), (range(start, stop),)))
        return [*found, Word(found[0].text, tuple(word.spans[0] for word in found))] if len(found) > 1 else found

    def _blank(self, words: Sequence[Word], score: float) -> None:
        outcomes = self.scorer.outcomes([blanked(self.ids, [word]) for word in words])
        self.drops |= {word: score - outcome.score for word, outcome in zip(words, outcomes, strict=True)}


def _shows_promise(trials: Sequence[Trial]) -> bool:
    """It lacks natural swaps so far, and not all that were tried broke the grammar."""
    fitting = any(trial.is_natural or (trial.strain <= SLIGHT_STRAIN and not trial.changes_answer) for trial in trials)
    return fitting and sum(trial.is_natural for trial in trials) < KEPT
