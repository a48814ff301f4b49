"""A prompt's tokens, gathered into the words and names that can be blanked or swapped."""

import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass

from pathalg.engine.generation import Ids
from pathalg.loading.model import Model
from pathalg.model.examples import MEAN_TOKEN
from pathalg.text import BYTE, as_typed, readable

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

    def blanked(self, ids: Ids) -> Ids:
        hidden = set(self.positions)
        return tuple(MEAN_TOKEN if at in hidden else token for at, token in enumerate(ids))


def key_of(text: str) -> str:
    """What all occurrences of a word share, however they are spaced and capitalised."""
    return text.strip().casefold()


class Spelling:
    """Ids as text, and back. In a model with no tokenizer, each token is a word that is named by its id."""

    def __init__(self, model: Model) -> None:
        self.model, self.tokenizer = model, model.any_tokenizer
        added = {} if self.tokenizer is None else self.tokenizer.backend.get_added_tokens_decoder()
        self.special = {i for i, token in added.items() if token.special} | {model.bos()}
        self._spaced = self.tokenizer is None or self.tokenizer.backend.decoder is None  # a space parts all tokens

    def tokens(self, ids: Iterable[int]) -> list[str]:
        return [" " * self._spaced + token for token in self.model.tokens(ids)]

    def text(self, ids: Iterable[int]) -> str:
        return as_typed(self.tokens(ids))

    def ids(self, text: str) -> Ids:
        """Of text that follows other text."""
        return tuple(self.model.need_tokenizer().continuation(text))

    def is_usual(self, ids: Ids) -> bool:
        """Whether these are the tokens that their own text is read as, so that the text can stand for them."""
        return self.tokenizer is None or self.ids(self.text(ids)) == ids

    def form(self, token: int) -> str | None:
        """What a token shares with those that can take its place: its spacing, its case, and whether it is letters,
        digits, marks or a part of a character. None for a special token, or one that the tokenizer does not have."""
        if token in self.special or (self.tokenizer and self.tokenizer.backend.id_to_token(token) is None):
            return None
        if self._spaced:
            return "word"
        (text,) = self.tokens([token])
        if BYTE.search(text):
            return " " * text.startswith(" ") + "%" * len(BYTE.findall(text))
        classes = re.sub(r"([aL.])\1+", r"\1", "".join(map(_class_of, text)))
        return re.sub("AA+", "AA", classes) + " alone" * (len(text.strip()) == 1)

    def is_common_word(self, text: str) -> bool:
        """Whether a word has its capital only for starting a sentence. Vocabularies list commoner tokens first."""
        lower, upper = self.ids(" " + text.strip().lower()), self.ids(" " + text.strip())
        return len(lower) == 1 and (len(upper) > 1 or lower[0] < upper[0])


def _class_of(character: str) -> str:
    if character.isspace():
        return character
    if character.isalpha():
        return "A" if character.isupper() else "a" if character.islower() else "L"
    return "0" if character.isdigit() else "."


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
    single = _with_names([word for word in words if word.key], ids, spelling, probability)
    places: dict[str, list[Word]] = {}
    for word in single:
        places.setdefault(word.key, []).append(word)
    repeated = [same for same in places.values() if len(same) > 1]
    return single + [Word(same[0].text, tuple(word.spans[0] for word in same)) for same in repeated]


def _with_names(words: Sequence[Word], ids: Ids, spelling: Spelling, probability: Probability) -> list[Word]:
    """Capitalised words in a row are one name, unless the first is a common word that only starts the sentence."""

    def continues_name(before: Word | None, first: Word, second: Word) -> bool:
        if not (_adjacent(first, second) and second.text[0] == " " and _capitalised(first) and _capitalised(second)):
            return False
        is_known = key_of(first.text + second.text) in {word.key for word in named}
        if is_known or " " in first.text.strip() or (before and _adjacent(before, first) and re.search(r"[\w,]$", before.text)):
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
