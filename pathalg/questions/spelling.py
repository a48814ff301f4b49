"""How a model's tokens are spelt."""

import re
from collections.abc import Iterable

from pathalg.errors import PathalgError
from pathalg.loading.model import Model
from pathalg.text import BYTE, as_typed

Ids = tuple[int, ...]


class Spelling:
    """Ids as text, and back. In a model with no tokenizer, each token is a word that is named by its id."""

    def __init__(self, model: Model) -> None:
        self.model, self.tokenizer = model, model.any_tokenizer
        added = {} if self.tokenizer is None else self.tokenizer.backend.get_added_tokens_decoder()
        self.special = {i for i, token in added.items() if token.special} | {model.bos()}
        self.has_whole_words = self.tokenizer is None or self.tokenizer.backend.decoder is None  # parted by spaces

    def tokens(self, ids: Iterable[int]) -> list[str]:
        return [" " * self.has_whole_words + token for token in self.model.tokens(ids)]

    def text(self, ids: Iterable[int]) -> str:
        return as_typed(self.tokens(ids))

    def ids(self, text: str) -> Ids:
        """Of text that follows other text. There are none if a small vocabulary cannot spell it."""
        try:
            return tuple(self.model.need_tokenizer().continuation(text))
        except PathalgError:
            return ()

    def is_usual(self, ids: Ids) -> bool:
        """Whether these are the tokens that their own text is read as, so that the text can stand for them."""
        return self.tokenizer is None or self.ids(self.text(ids)) == ids

    def form(self, token: int) -> str | None:
        """What a token shares with those that can take its place: its spacing, its case, and whether it is letters,
        digits, marks or a part of a character. None for a special token, or one that the tokenizer does not have."""
        if token in self.special or (self.tokenizer and self.tokenizer.backend.id_to_token(token) is None):
            return None
        if self.has_whole_words:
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
