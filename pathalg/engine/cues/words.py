"""A prompt's tokens, gathered into the words and names that can be blanked or swapped."""

import re
import unicodedata
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from pathalg.engine.generation import Ids
from pathalg.model.examples import MEAN_TOKEN
from pathalg.questions.spelling import Spelling
from pathalg.text import readable

Probability = Callable[[Ids, int], float]  # that the model gives the token at a position
EXPECTED = 0.01  # after "Mark", " Zuckerberg" is at least this likely, and after "When", " John" is not


@dataclass(frozen=True)
class Word:
    """A word or a name, at one place or at every place that it occurs. `text` is its first, with any leading space."""

    text: str
    spans: tuple[range, ...]

    @property
    def positions(self) -> tuple[int, ...]:
        return tuple(at for span in self.spans for at in span)

    @property
    def key(self) -> str:
        return key_of(self.text)


def blanked(ids: Ids, words: Sequence[Word]) -> Ids:
    hidden = {at for word in words for at in word.positions}
    return tuple(MEAN_TOKEN if at in hidden else token for at, token in enumerate(ids))


def key_of(text: str) -> str:
    """What all occurrences of a word share, however they are spaced and capitalised."""
    return text.strip().casefold()


def words_in(ids: Ids, fixed: Collection[int], spelling: Spelling, probability: Probability) -> list[Word]:
    """Each word and name of the prompt, outside the `fixed` positions and the special tokens. One that is repeated is
    also listed once more, for all of its places together."""
    words: list[Word] = []
    for piece in readable(spelling.tokens(ids)):
        if any(at in fixed or ids[at] in spelling.special for at in piece.positions):
            continue
        word = Word(piece.text, (piece.positions,))
        if words and _adjacent(words[-1], word) and _inside_word(words[-1].text, word.text):
            word = _joined(words.pop(), word)
        words.append(word)
    single = [word for word in words if word.key]
    if not spelling.has_whole_words:
        single = _with_names(single, ids, spelling, probability)
    places: dict[str, list[Word]] = {}
    for word in single:
        places.setdefault(word.key, []).append(word)
    repeated = [same for same in places.values() if len(same) > 1]
    return single + [Word(same[0].text, tuple(word.spans[0] for word in same)) for same in repeated]


def _with_names(words: Sequence[Word], ids: Ids, spelling: Spelling, probability: Probability) -> list[Word]:
    """Capitalised words in a row are one name, unless the first is a common word that only starts the sentence.

    If the prompt ends with the start of a name, the model is to finish it. The rest is then a word of its own, since
    swapping the start too would leave nothing to finish."""

    def continues_name(before: Word | None, first: Word, second: Word) -> bool:
        if not (_adjacent(first, second) and second.text[0] == " " and _capitalised(first) and _capitalised(second)):
            return False
        if first.key.split()[-1] == words[-1].key:
            return False
        is_known = key_of(first.text + second.text) in {word.key for word in named}
        if (
            is_known
            or " " in first.text.strip()
            or (before and _adjacent(before, first) and re.search(r"[\w,]$", before.text))
        ):
            return True
        at = second.spans[0].start  # a name that the prompt has had already is likely after any word
        return not spelling.is_common_word(first.text) or (ids[at] not in ids[:at] and probability(ids, at) >= EXPECTED)

    named: list[Word] = []
    for word in words:
        joins = named and continues_name(named[-2] if len(named) > 1 else None, named[-1], word)
        named.append(_joined(named.pop(), word) if joins else word)
    return named


def _capitalised(word: Word) -> bool:
    text = word.text.strip()
    return text[0].isupper() and len(text) > 1


def _adjacent(first: Word, second: Word) -> bool:
    return first.spans[0].stop == second.spans[0].start


def _joined(first: Word, second: Word) -> Word:
    return Word(first.text + second.text, (range(first.spans[0].start, second.spans[0].stop),))


def _inside_word(before: str, after: str) -> bool:
    """Chinese and Japanese, whose characters are wide, do not show where a word ends. "n't" is part of its word, but
    the "'s" of "John's" is not part of the name."""
    pair = before[-1:] + after[:1]
    letters = all(unicodedata.category(c)[0] in "LMN" and unicodedata.east_asian_width(c) != "W" for c in pair)
    return letters or (before.endswith("n") and after == "'t")
