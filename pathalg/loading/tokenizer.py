"""Text <-> token ids."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import tokenizers

from pathalg.errors import PathalgError, brief
from pathalg.files import read_object, read_text, reason
from pathalg.loading.store import Store

# Byte-level vocabularies spell the printable bytes as themselves, and the others from U+0100 on.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTES = {chr(b): b for b in _PRINTABLE} | {
    chr(256 + i): b for i, b in enumerate(sorted({*range(256)} - {*_PRINTABLE}))
}


class Tokenizer:
    def __init__(self, backend: tokenizers.Tokenizer, bos: object = None) -> None:
        self.backend = backend
        backend.no_padding()
        backend.no_truncation()
        self.bos: int | None = backend.token_to_id(bos) if isinstance(bos, str) else None
        if self.bos is None and self._anchor:
            added = backend.encode(backend.decode(self._anchor))
            self.bos = added.ids[0] if added.special_tokens_mask[:1] == [1] else None

    def encode(self, text: str) -> list[int]:
        """With no special token added."""
        try:
            ids: list[int] = self.backend.encode(text, add_special_tokens=False).ids
        except Exception as error:  # the library raises a bare Exception
            size = self.backend.get_vocab_size()
            known = " ".join(self.backend.id_to_token(i) or "" for i in range(min(size, 100)))
            repair = f"its only tokens are {known}" if size <= 100 else f"{reason(error)}. Give valid Unicode text"
            raise PathalgError(f"the tokenizer cannot read {brief(text)}: {repair}") from None
        return ids

    def continuation(self, text: str) -> list[int]:
        """The ids of text that follows other text. Some tokenizers put a space before text that stands alone."""
        alone = self.encode(text)
        if self._decode(alone) == text:
            return alone
        line = self.encode("\n")
        after = self.encode("\n" + text)
        return after[len(line) :] if after[: len(line)] == line and len(after) > len(line) else alone

    def token(self, i: int) -> str:
        """A token's own text. Bytes that are no whole character are spelt out."""
        spelling: str | None = self.backend.id_to_token(i)
        if spelling is None:
            return f"<{i}>"
        text = spelling if self.backend.decoder is None else self._decode([i])
        if "\ufffd" in text and all(c in _BYTES for c in spelling):
            return bytes(_BYTES[c] for c in spelling).decode("utf-8", "backslashreplace")
        return text or spelling

    @cached_property
    def _anchor(self) -> list[int]:
        found = (self.backend.token_to_id(letter) for letter in ("a", "A", "0"))
        return [i for i in found if i is not None][:1]

    def _decode(self, ids: list[int]) -> str:
        """As it reads after another token, since decoders drop a space that comes first."""
        text: str = self.backend.decode(self._anchor + ids, skip_special_tokens=False)
        return text[len(self.backend.decode(self._anchor, skip_special_tokens=False)) :]


def read_tokenizer(store: Store) -> Tokenizer | None:
    whole = store.find("tokenizer.json")
    vocabulary, merges = (None, None) if whole else (store.find("vocab.json"), store.find("merges.txt"))
    if not whole and not (vocabulary and merges):
        return None
    named: dict[str, Any] = {}
    for name in ("special_tokens_map.json", "tokenizer_config.json"):
        named |= {k: v for k, v in read_object(file).items() if v is not None} if (file := store.find(name)) else {}
    special = {k: v.get("content") if isinstance(v, dict) else v for k, v in named.items() if k.endswith("_token")}
    text = read_text(whole) if whole else ""
    try:
        if whole:
            return Tokenizer(tokenizers.Tokenizer.from_str(text), special.get("bos_token"))
        backend = tokenizers.Tokenizer(tokenizers.models.BPE.from_file(str(vocabulary), str(merges)))
        backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(
            add_prefix_space=bool(named.get("add_prefix_space"))
        )
        backend.decoder = tokenizers.decoders.ByteLevel()
        candidates = (*special.values(), "<|endoftext|>")
        backend.add_special_tokens([t for t in candidates if isinstance(t, str) and backend.token_to_id(t) is not None])
        return Tokenizer(backend, special.get("bos_token"))
    except Exception as error:  # the library raises a bare Exception
        raise PathalgError(f"{store.name}'s tokenizer is damaged ({reason(error)}): fetch or save it again") from None


def adopt_tokenizer(given: object) -> Tokenizer:
    """A copy of a tokenizer from `tokenizers` or `transformers`, which is left as it was."""
    backend = getattr(given, "backend_tokenizer", given)
    if not isinstance(backend, tokenizers.Tokenizer):
        raise PathalgError(f"{brief(given, 40)} is no tokenizer: give a fast tokenizer, or its name or folder")
    return Tokenizer(tokenizers.Tokenizer.from_str(backend.to_str()), getattr(given, "bos_token", None))
