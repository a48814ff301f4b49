"""The token and bigram counts of a model's training text, which the bundled models come with."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import torch
from safetensors.torch import load_file
from torch import Tensor

from pathalg.analyses.weights import Folded
from pathalg.errors import PathalgError
from pathalg.files import reason

LEAST_COUNT = 5  # for a bigram to count as attested
CONTINUED = 0.1  # a token is a piece of a word if letters follow it more often than this


@dataclass(frozen=True)
class Counts:
    """Of the training text. A bigram (a, b) is numbered a · d_vocab + b."""

    tokens: Tensor
    bigrams: Tensor
    bigram_counts: Tensor

    @staticmethod
    def of(weights: Folded) -> Counts | None:
        file, size = weights.model.text_file("counts.safetensors"), weights.network.d_vocab
        if file is None:
            return None
        try:
            saved = load_file(file, str(weights.raw.device))
            counts = Counts(*(saved[key].long() for key in ("token_counts", "bigrams", "bigram_counts")))
            if len(counts.tokens) != size or counts.bigrams.max() >= size**2:
                raise ValueError("it is for another vocabulary")
        except Exception as error:  # the reader raises many kinds
            raise PathalgError(f"cannot use {file} ({reason(error)}): write it again, or remove it") from None
        return counts

    def after(self, token: int) -> Tensor:
        mine = self.bigrams // len(self.tokens) == token
        return torch.zeros_like(self.tokens).index_add_(
            0, self.bigrams[mine] % len(self.tokens), self.bigram_counts[mine]
        )

    def between(self, first: Tensor, second: Tensor) -> Tensor:
        """How often each of the first tokens is followed by each of the second: [first, second]."""
        numbers, order = self._sorted
        wanted = first[:, None] * len(self.tokens) + second
        at = torch.searchsorted(numbers, wanted).clamp(max=len(numbers) - 1)
        return self.bigram_counts[order[at]] * (numbers[at] == wanted)

    def whole_words(self, spellings: list[str]) -> Tensor:
        """Which tokens are a space and letters, that the corpus has, and seldom goes on from with more letters."""
        size, device = len(self.tokens), self.tokens.device
        starts = torch.tensor([text[:1] == " " and text[1:].isalpha() for text in spellings], device=device)
        continues = torch.tensor([text[:1].isalpha() for text in spellings], device=device)
        continued = torch.zeros_like(self.tokens).index_add_(
            0, self.bigrams // size, self.bigram_counts * continues[self.bigrams % size]
        )
        return starts & (self.tokens >= LEAST_COUNT) & (continued <= CONTINUED * self.tokens)

    @cached_property
    def _sorted(self) -> tuple[Tensor, Tensor]:
        return self.bigrams.sort()
