"""Rows with no baseline -> rows whose baselines are the swaps of a cue, and what was found on the way."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from pathalg.engine.cues.reply import Reliance
from pathalg.engine.cues.scoring import Scorer
from pathalg.engine.cues.search import Search, Tested
from pathalg.engine.cues.swaps import LEAST_DROP, Trial
from pathalg.engine.ranks import Ranks
from pathalg.engine.replies import at_tokens
from pathalg.errors import PathalgError, brief
from pathalg.layers.weights import Weights
from pathalg.progress import track
from pathalg.questions.alignment import aligned
from pathalg.questions.as_text import as_given
from pathalg.questions.cues import AUTO, Cue, Findings, ReplyToken, Swap
from pathalg.questions.reader import Reader
from pathalg.questions.sequences import Tokenised
from pathalg.questions.spelling import Spelling
from pathalg.text import counted, quoted

TOKENS_TRIED = 3  # of a reply, in search of one that has a cue


@dataclass(frozen=True)
class _Found:
    row: Tokenised  # with the target that the cues are of
    cues: list[Cue]
    pairs: list[Tokenised]  # the row, against each swap of its chosen cue
    reply: list[ReplyToken] | None
    nothing: str | None


def find(
    reader: Reader, rows: Sequence[Tokenised], cue: object, weights: Weights, memory: int, ranks: Ranks
) -> tuple[list[Tokenised], list[Tokenised], Findings]:
    """The rows with the targets that were chosen for them, the same against their baselines, and the findings.

    One prompt is set against each swap of its cue. Many are each set against their best, so that all weigh the same,
    and those with no cue are left out.
    """
    if not isinstance(cue, str) or not cue.strip():
        raise PathalgError(
            f"the cue is {brief(cue)}: give a word of the prompt, or {AUTO!r} for the best that is found"
        )
    finder = _Finder(reader, weights, memory, None if cue == AUTO else cue)
    mine = track(ranks.share(len(rows)), "finding cues")
    found = ranks.gather([finder.of(rows[i], i, None if len(rows) == 1 else 1) for i in mine])
    pairs = [pair for one in found for pair in one.pairs]
    nothing = None if pairs else ("in every row, as in the first, " * (len(rows) > 1)) + str(found[0].nothing)
    findings = Findings(
        cues=[cue for one in found for cue in one.cues],
        baselines=[pair.asked.cells["baseline"] for pair in pairs],
        reply=next((one for one in found if one.pairs), found[0]).reply,
        left_out=[i for i, one in enumerate(found) if not one.pairs],
        nothing=nothing,
    )
    return [one.row for one in found], pairs, findings


class _Finder:
    def __init__(self, reader: Reader, weights: Weights, memory: int, named: str | None) -> None:
        self.reader, self.weights, self.memory, self.named = reader, weights, memory, named
        self.spelling = Spelling(reader.model)

    def of(self, row: Tokenised, number: int, most: int | None) -> _Found:
        """Of a reply, the token that was named is explained, or else the most telling one that has a cue."""
        fixed = self.reader.template_positions(row.asked)
        if not row.reply:
            return self._of_target(row, number, most, fixed, {})
        reliance = Reliance(Scorer(self.weights, row, self.memory), self.spelling, fixed)
        if row.written is None:
            choices = [at_tokens(row, range(i, i + 1)) for i in reliance.most_telling(self.named)[:TOKENS_TRIED]]
        else:
            choices = [row]
        attempts = []
        for choice in choices:
            start = choice.written or 0
            known = reliance.known_drops(start) if len(choice.target) == 1 else {}
            found = self._of_target(choice, number, most, fixed, known)
            attempts.append(replace(found, reply=reliance.table(range(start, start + len(choice.target)))))
            if any(cue.chosen and cue.natural for cue in found.cues):
                return attempts[-1]
        return next((found for found in attempts if found.pairs), attempts[0])

    def _of_target(
        self, row: Tokenised, number: int, most: int | None, fixed: set[int], known: dict[tuple[int, ...], float]
    ) -> _Found:
        search = Search(Scorer(self.weights, row, self.memory), self.spelling, fixed)
        named = [] if self.named is None else search.named(self.named)
        if self.named is not None and not named:
            why = f"the cue {quoted(self.named)} is not a word of the prompt's own text: copy it from there"
            return _Found(row, [], [], None, why)
        tested = search.cues(named, known)
        allowed = [one for one in tested if not named or one.word in named]
        chosen = max(allowed, key=lambda one: (one.is_natural, one.merit * search.weight(one.word)), default=None)
        cues = [self._cue(row, one, one is chosen, number) for one in tested]
        if chosen is None:
            return _Found(row, cues, [], None, self._why_nothing(row, search))
        swaps = next(cue.swaps for cue in cues if cue.chosen)
        pairs = [_against(row, trial, swap) for trial, swap in zip(chosen.swaps[:most], swaps, strict=False)]
        return _Found(row, cues, pairs, None, None)

    def _cue(self, row: Tokenised, tested: Tested, chosen: bool, number: int) -> Cue:
        swaps = [
            Swap(
                text=self.spelling.text(trial.swap),
                drop=trial.drop,
                prediction=self.reader.model.tokens([trial.prediction])[0],
                baseline=as_given(self.reader, row, trial.ids),
            )
            for trial in tested.swaps
        ]
        word = tested.word
        return Cue(word.text, list(word.positions), tested.drop, swaps, tested.is_natural, chosen, number)

    def _why_nothing(self, row: Tokenised, search: Search) -> str:
        target, repair = self.reader.describe(row.target), "Give a baseline of your own (--baseline)"
        if not search.drops:
            return f"the prompt has no word of its own for {target} to rest on. {repair}"
        tried = f"none of {counted(search.n_trials, 'swap')} changes the answer"
        if self.named is not None:
            return f"no swap of {quoted(self.named)} changes the answer, {target}. Name another cue, or give a baseline"
        word, drop = max(search.drops.items(), key=lambda pair: pair[1])
        if drop < LEAST_DROP:
            return f"no word matters to {target}: no blanking halves its probability, and {tried}. {repair}"
        mask = quoted(word.text.strip())
        return f"blanking {mask} lowers {target} by {drop:.2f}, but {tried}. {repair}, or blank it (--mask {mask})"


def _against(row: Tokenised, trial: Trial, swap: Swap) -> Tokenised:
    prompt, baseline = aligned(row.prompt.ids, trial.ids)
    asked = replace(row.asked, cells=row.asked.cells | {"baseline": swap.baseline})
    return replace(row, prompt=prompt, baseline=baseline, asked=asked)
