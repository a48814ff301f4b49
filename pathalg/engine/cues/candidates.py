"""What a word might be swapped for: near tokens of the same form, which are likely after the text before."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice

from torch import Tensor

from pathalg.engine.cues.neighbours import Neighbours
from pathalg.engine.cues.scoring import Scorer
from pathalg.engine.cues.words import Word, key_of
from pathalg.engine.generation import Ids
from pathalg.questions.spelling import Spelling

POOL = 48  # near tokens that are considered for each token of a word
NEARNESS = 8.0  # nats of likelihood that a cosine of 1 is worth
LONGEST = 6  # tokens at the end of a word, of which any may be the first to change
NAME_STARTS, WORD_STARTS = (" Aa", " A alone"), (" a", " a alone")  # forms of tokens, as `Spelling.form` gives them
WORD_ENDS = ("Aa", "a", "a alone")
ENDINGS = 200  # of the model's top tokens, among which one of the right form is sought


@dataclass(frozen=True)
class Start:
    """The first token in which a swap differs from its word."""

    position: int
    token: int
    promise: float


def changeable(word: Word) -> range:
    """The positions at which a swap may start."""
    return word.spans[0][-LONGEST:]


class Candidates:
    """`before` has, for each changeable position but 0, the log-probability of every token there."""

    def __init__(
        self,
        scorer: Scorer,
        spelling: Spelling,
        neighbours: Neighbours,
        before: dict[int, Tensor],
        others: Collection[int],
    ) -> None:
        self.scorer, self.ids, self.spelling, self.neighbours = scorer, scorer.ids, spelling, neighbours
        self.before, self.others = before, others  # `others` are the positions of all the prompt's words

    def starts(self, words: Sequence[Word]) -> dict[Word, list[Start]]:
        """The most promising first."""
        tokens = sorted({self.ids[at] for word in words for at in changeable(word)})
        near = dict(zip(tokens, self.neighbours.nearest(tokens), strict=True)) if tokens else {}
        return {
            word: sorted(
                (start for at in changeable(word) for start in self._starts_at(word, at, near[self.ids[at]])),
                key=lambda start: -start.promise,
            )
            for word in words
        }

    def _starts_at(self, word: Word, at: int, near: dict[int, float]) -> list[Start]:
        """A word that the prompt already has would be a repetition, which is another question. But where the word is
        itself one, as the second "John" is, the prompt's other words are its natural swaps."""
        own, form = self.ids[at], self.spelling.form(self.ids[at])
        present = list(dict.fromkeys(self.ids[other] for other in self.others))
        if own in self.ids[: word.spans[0].start]:
            cosines = self.neighbours.directions(present) @ self.neighbours.directions([own])[0]
            fellows = sorted(zip(present, cosines.tolist(), strict=True), key=lambda pair: -pair[1])
            near = dict([pair for pair in fellows if self.spelling.form(pair[0]) == form][1:3]) | near
        elif len(word.spans[0]) == 1:
            near = {token: cosine for token, cosine in near.items() if token not in present} or near
        key = key_of(self.spelling.text([own]))
        alike = (t for t in near if self.spelling.form(t) == form and key_of(self.spelling.text([t])) != key)
        pool = list(islice(alike, POOL))
        likelier = (self.before[at][pool] - self.before[at][own]).tolist() if at else [0.0] * len(pool)
        return [Start(at, token, gain + NEARNESS * near[token]) for token, gain in zip(pool, likelier, strict=True)]

    def finished(self, starts: Mapping[Word, Sequence[Start]]) -> dict[Word, list[Ids]]:
        """Whole swaps, in as many tokens as their words, the likeliest first. The model writes the tokens after the
        start, so that "Michael Jordan" becomes "David Beckham", and not "David Jordan"."""
        words = [word for word, own in starts.items() for _ in own]
        spans = [word.spans[0] for word in words]
        texts = [(*self.ids[: start.position], start.token) for own in starts.values() for start in own]
        promise = [start.promise for own in starts.values() for start in own]
        while going := [i for i, span in enumerate(spans) if len(texts[i]) < span.stop]:
            for i, log_p in zip(going, self.scorer.next_after([texts[i] for i in going]), strict=True):
                at, likely = len(texts[i]), log_p.topk(min(ENDINGS, len(log_p))).indices.tolist()
                own, form = self.ids[at], self.spelling.form(self.ids[at])
                token = next((t for t in likely if t != own and self.spelling.form(t) == form), own)
                texts[i] += (token,)
                promise[i] += float(log_p[token] - self.before[at][own])
        swaps: dict[Word, list[Ids]] = {word: [] for word in starts}
        for i in sorted(range(len(texts)), key=lambda i: -promise[i]):
            if self.spelling.is_usual(swap := texts[i][spans[i].start :]):
                swaps[words[i]].append(swap)
        return swaps

    def fellows(self, word: Word, count: int) -> list[Ids]:
        """For a word of several tokens, others of any length that the model would list beside it: what follows "Mark
        Zuckerberg and", or "my sister and my". No one token says what such a word is, so near tokens seldom do."""
        span, text, form = word.spans[0], word.text.strip(), self.spelling.form
        is_name, before = text.istitle(), key_of(self.spelling.text(self.ids[: span.start][-1:]))
        if len(span) == 1 or not (is_name or text.islower()) or self.spelling.tokenizer is None:
            return []
        repeated = f" {before}" if before == "the" or (before.isalpha() and not is_name) else ""
        lead = self.ids[: span.stop] + self.spelling.ids(" and" + repeated)
        likely = self.scorer.next_after([lead])[0].topk(min(ENDINGS, len(self.neighbours.W_E))).indices.tolist()
        starts, ends = (NAME_STARTS, NAME_STARTS + WORD_ENDS) if is_name else (WORD_STARTS, WORD_ENDS)
        going: list[Ids] = [(token,) for token in islice((t for t in likely if form(t) in starts), count)]
        found: list[Ids] = []
        while going and len(going[0]) <= LONGEST:
            tops = [int(log_p.argmax()) for log_p in self.scorer.next_after([lead + ids for ids in going])]
            found += [ids for ids, token in zip(going, tops, strict=True) if form(token) not in ends]
            going = [(*ids, token) for ids, token in zip(going, tops, strict=True) if form(token) in ends]
        texts = (self.spelling.text(ids) for ids in sorted(found, key=lambda ids: abs(len(ids) - len(span))))
        prompt = self.spelling.text(self.ids).casefold()
        new = (one for one in texts if (" " in one.strip()) == (" " in text) and key_of(one) not in prompt)
        return [self.spelling.ids(_like(word.text, word.text, one)) for one in new]

    def placed(self, word: Word, swap: Ids) -> tuple[Ids, list[range]]:
        """The prompt with the swap at each of the word's places, spaced and capitalised as the word is there; and
        where those places now are."""
        ids: Ids = ()
        spans, done, first = [], 0, word.spans[0]
        for span in word.spans:
            own = self.ids[span.start : span.stop]
            same = own == self.ids[first.start : first.stop]
            new = (
                swap if same else self.spelling.ids(_like(self.spelling.text(own), word.text, self.spelling.text(swap)))
            )
            new = new or swap
            ids += self.ids[done : span.start]
            spans.append(range(len(ids), len(ids) + len(new)))
            ids, done = ids + new, span.stop
        return ids + self.ids[done:], spans


def _like(occurrence: str, first: str, swap: str) -> str:
    """The swap of a word's first occurrence, respelt for another."""
    text, theirs = swap.strip(), occurrence.strip()
    if theirs != first.strip():
        text = text.upper() if theirs.isupper() and theirs[1:] else text.title() if theirs.istitle() else text.lower()
    return occurrence.removesuffix(occurrence.lstrip()) + text
