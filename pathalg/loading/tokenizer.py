"""Text to token ids and back. The ids are those of transformers' AutoTokenizer."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import tokenizers

from pathalg.errors import PathalgError, brief
from pathalg.files import reason
from pathalg.loading.source import Source
from pathalg.loading.tokenizer_file import read_directly
from pathalg.text import visible

# Byte-level vocabularies spell the printable bytes as themselves, and the others from U+0100 on.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTES = {chr(b): b for b in _PRINTABLE} | {
    chr(256 + i): b for i, b in enumerate(sorted({*range(256)} - {*_PRINTABLE}))
}

_FILES = ("tokenizer.json", "vocab.json", "tokenizer.model", "tokenizer_config.json")


class Tokenizer:
    """`special_tokens` has their text by role, such as eos_token, and None for a role that is declared to be empty.

    Chats are written by transformers' tokenizer, which is `original` or else is read from `source` when it is needed.
    """

    def __init__(
        self,
        backend: tokenizers.Tokenizer,
        special_tokens: Mapping[str, str | None],
        source: Source | None = None,
        original: Any = None,
    ) -> None:
        self.backend, self.special_tokens, self.source, self._original = backend, special_tokens, source, original
        backend.no_padding()
        backend.no_truncation()
        named, self.eos = self._id("bos_token"), self._id("eos_token")
        trial = backend.encode(backend.decode(self._anchor))
        first = trial.ids[0] if trial.special_tokens_mask[:1] == [1] else None
        added = first if self._anchor or first == named else None  # with no text, an end token would come first too
        self.bos: int | None = added if named is None else named
        self.adds_bos = added is not None
        self.disowns_bos = special_tokens.get("bos_token", "") is None

    def chat_writer(self) -> Any:
        """A tokenizer of transformers with this one's chat templates and special tokens, if there is one."""
        if self._original is None and self.source is not None:
            from transformers import PreTrainedTokenizerFast  # which is quicker to import than AutoTokenizer

            self._original = _from_pretrained(PreTrainedTokenizerFast, self.source, **self.special_tokens)
        return self._original

    def encode(self, text: str) -> list[int]:
        """With no special token added."""
        return list(self._encoding(text).ids)

    def spans(self, text: str) -> list[tuple[int, int]]:
        """For each token of `encode(text)`, where it starts and ends in the text, its leading space included.

        Tokens that share a character each have all of it.
        """
        return list(self._encoding(text, self._untrimmed).offsets)

    @cached_property
    def _untrimmed(self) -> tokenizers.Tokenizer:
        """Post-processors may trim spaces from offsets, and are otherwise needed only for special tokens."""
        backend = tokenizers.Tokenizer.from_str(self.backend.to_str())
        backend.encode_special_tokens = self.backend.encode_special_tokens
        backend.post_processor = tokenizers.processors.ByteLevel(trim_offsets=False)
        return backend

    def _encoding(self, text: str, backend: tokenizers.Tokenizer | None = None) -> tokenizers.Encoding:
        try:
            return (backend or self.backend).encode(text, add_special_tokens=False)
        except Exception as error:  # the library raises a bare Exception
            size = self.backend.get_vocab_size()
            known = " ".join(self.backend.id_to_token(i) or "" for i in range(min(size, 100)))
            repair = f"its only tokens are {known}" if size <= 100 else f"{reason(error)}. Give valid Unicode text"
            raise PathalgError(f"the tokenizer cannot read {brief(text)}: {repair}") from None

    def _id(self, role: str) -> int | None:
        text = self.special_tokens.get(role)
        return None if text is None else self.backend.token_to_id(text)

    def continuation(self, text: str) -> list[int]:
        """The ids of text that follows other text. Some tokenizers put a space before text that stands alone."""
        alone = self.encode(text)
        if self.decode(alone) == text:
            return alone
        line = self.encode("\n")
        after = self.encode("\n" + text)
        return after[len(line) :] if after[: len(line)] == line and len(after) > len(line) else alone

    def token(self, i: int) -> str:
        """A token's own text. Bytes that are no whole character are spelt out."""
        spelling: str | None = self.backend.id_to_token(i)
        if spelling is None:
            return f"<{i}>"
        text = spelling if self.backend.decoder is None else self.decode([i])
        if "\ufffd" in text and all(c in _BYTES for c in spelling):
            return bytes(_BYTES[c] for c in spelling).decode("utf-8", "backslashreplace")
        return text or spelling

    @cached_property
    def _anchor(self) -> list[int]:
        found = (self.backend.token_to_id(letter) for letter in ("a", "A", "0"))
        return [i for i in found if i is not None][:1]

    def decode(self, ids: list[int]) -> str:
        """The text of some ids as it reads after another token, since decoders drop a space that comes first."""
        text: str = self.backend.decode(self._anchor + ids, skip_special_tokens=False)
        return text[len(self.backend.decode(self._anchor, skip_special_tokens=False)) :]


def has_tokenizer(source: Source) -> bool:
    return any(source.find(name) for name in _FILES)


def read_tokenizer(source: Source, model_name: str, trust_remote_code: bool = False) -> Tokenizer | None:
    """The tokenizer in a folder or repository, or None if it has none."""
    if not has_tokenizer(source):
        return None
    if found := read_directly(source, model_name):
        return Tokenizer(*found, source)
    from transformers import AutoTokenizer

    original = _from_pretrained(AutoTokenizer, source, trust_remote_code=trust_remote_code)
    # With no vocabulary to read, AutoTokenizer makes a tokenizer that knows only its special tokens.
    return _wrapped(original, source) if len(original) > len(original.get_added_vocab()) + 1 else None


def adopt_tokenizer(given: object) -> Tokenizer:
    """A copy of a tokenizer from `tokenizers` or `transformers`, which is left as it was."""
    if isinstance(given, tokenizers.Tokenizer):
        return Tokenizer(copy.deepcopy(given), {})
    return _wrapped(copy.deepcopy(given), None)


def _wrapped(original: Any, source: Source | None) -> Tokenizer:
    backend = getattr(original, "backend_tokenizer", None)
    if not isinstance(backend, tokenizers.Tokenizer):
        raise PathalgError(
            f"{brief(original, 40)} is no tokenizer that says where its tokens lie in a text: "
            "give one that the `tokenizers` library backs, or its name or folder"
        )
    backend.encode_special_tokens = original.split_special_tokens
    declared_empty = {"bos_token": None} if "bos_token" in original.init_kwargs else {}
    return Tokenizer(backend, {**declared_empty, **original.special_tokens_map}, source, original)


def _from_pretrained(kind: Any, source: Source, **keywords: Any) -> Any:
    try:
        return kind.from_pretrained(**source.for_transformers(), **keywords)
    except Exception as error:  # transformers raises many kinds
        raise PathalgError(
            f"transformers cannot read the tokenizer of {source.name} ({visible(reason(error))[:300]}): "
            "fetch or save it again, or pass another as tokenizer="
        ) from None
