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
    whole: Ids = ()  # the swap, if it is `token` respelt


@dataclass
class _Draft:
    """A swap that the model is still writing."""

    word: Word
    ids: Ids  # from the start of the prompt
    promise: float
    due: list[int]  # tokens of the word, in place of each of which one of the same form must still come
    is_open: bool  # its last word may go on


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
        twins = {word: twin[0] for word in words if len(twin := self._spaced(word.text)) == 1 < len(word.spans[0])}
        tokens = sorted({self.ids[at] for word in words for at in changeable(word)} | set(twins.values()))
        near = dict(zip(tokens, self.neighbours.nearest(tokens), strict=True)) if tokens else {}
        starts = {
            word: self._respelt(word, twins[word], near[twins[word]])
            if word in twins
            else [start for at in changeable(word) for start in self._starts_at(word, at, near[self.ids[at]])]
            for word in words
        }
        return {word: sorted(own, key=lambda start: -start.promise) for word, own in starts.items()}

    def telling_token(self, word: Word, swap: Ids) -> int:
        """The token by which a swap is compared with the starts of others."""
        if len(swap) > 1 and len(twin := self._spaced(self.spelling.text(swap))) == 1:
            return twin[0]
        return swap[min(changeable(word).start - word.spans[0].start, len(swap) - 1)]

    def _spaced(self, text: str) -> Ids:
        return self.spelling.ids(" " + text.strip())

    def _respelt(self, word: Word, twin: int, near: dict[int, float]) -> list[Start]:
        """A prompt's first word may be in pieces only for want of a space, as "P", "eter" is. Its swaps are then the
        words that are near " Peter"."""
        swaps = ((t, self.spelling.ids(self.spelling.text([t]).strip())) for t in self._alike(twin, near))
        return [Start(word.spans[0].start, t, NEARNESS * near[t], whole) for t, whole in swaps if whole]

    def _alike(self, own: int, near: dict[int, float]) -> list[int]:
        """The nearest tokens of the same form, but for other spellings of the same word."""
        form, key = self.spelling.form(own), key_of(self.spelling.text([own]))
        alike = (t for t in near if self.spelling.form(t) == form and key_of(self.spelling.text([t])) != key)
        return list(islice(alike, POOL))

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
        pool = self._alike(own, near)
        likelier = (self.before[at][pool] - self.before[at][own]).tolist() if at else [0.0] * len(pool)
        return [Start(at, token, gain + NEARNESS * near[token]) for token, gain in zip(pool, likelier, strict=True)]

    def finished(self, starts: Mapping[Word, Sequence[Start]]) -> dict[Word, list[Ids]]:
        """Whole swaps, the likeliest first. The model writes the tokens after the start, so that "Michael Jordan"
        becomes "David Beckham", and not "David Jordan". A swap has as many words as what it replaces, each as long as
        the model makes it. A number, or text with no spaces between words, keeps its number of tokens."""
        drafts = [self._draft(word, start) for word, own in starts.items() for start in own]
        while going := [draft for draft in drafts if draft.due or draft.is_open]:
            for draft, log_p in zip(going, self.scorer.next_after([draft.ids for draft in going]), strict=True):
                self._extend(draft, log_p)
        swaps: dict[Word, list[Ids]] = {word: [] for word in starts}
        for draft in sorted(drafts, key=lambda draft: -draft.promise):
            swap = draft.ids[draft.word.spans[0].start :]
            text = self.spelling.text(swap)
            if self.spelling.is_usual(swap) and key_of(text) != draft.word.key and not _is_cut_short(text, draft.word):
                swaps[draft.word].append(swap)
        return swaps

    def _draft(self, word: Word, start: Start) -> _Draft:
        ids, rest = self.ids[: start.position], range(start.position + 1, word.spans[0].stop)
        if start.whole or len(word.spans[0]) == 1:
            return _Draft(word, ids + (start.whole or (start.token,)), start.promise, [], False)
        is_open = all(letter.isupper() or letter.islower() for letter in word.text.replace(" ", ""))
        due = [self.ids[at] for at in rest if not (is_open and self.spelling.form(self.ids[at]) in WORD_ENDS)]
        own = sum(float(self.before[at][self.ids[at]]) for at in rest)
        return _Draft(word, (*ids, start.token), start.promise - own, due, is_open)

    def _extend(self, draft: _Draft, log_p: Tensor) -> None:
        form, likely = self.spelling.form, log_p.topk(min(ENDINGS, len(log_p))).indices.tolist()
        if draft.is_open and form(likely[0]) in WORD_ENDS and len(draft.ids) < draft.word.spans[0].stop + 2:
            token = likely[0]
        elif draft.due:
            own = draft.due.pop(0)
            token = next((t for t in likely if t != own and form(t) == form(own)), own)
        else:
            draft.is_open = False
            return
        draft.ids += (token,)
        draft.promise += float(log_p[token])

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
        return [self.spelling.ids(_like(word.text, word.text, one)) for one in new if not _is_cut_short(one, word)]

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


def _is_cut_short(swap: str, word: Word) -> bool:
    """Whether a name ends in an initial, as "Robert A" does, where the word does not."""
    return len(swap.split()) > 1 and len(swap.split()[-1]) == 1 < len(word.text.split()[-1])


def _like(occurrence: str, first: str, swap: str) -> str:
    """The swap of a word's first occurrence, respelt for another."""
    text, theirs = swap.strip(), occurrence.strip()
    if theirs != first.strip():
        text = text.upper() if theirs.isupper() and theirs[1:] else text.title() if theirs.istitle() else text.lower()
    return occurrence.removesuffix(occurrence.lstrip()) + text
