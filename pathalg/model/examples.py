"""A question as token ids: the sequences to run, and what to read from them.

A prompt and its baseline share one row of slots. Where one is shorter it repeats a token, at one position id. A token
that is repeated n times, with the score of its keys lowered by log n, changes nothing in a model's output.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

MEAN_TOKEN = -1  # stands for the mean of all embeddings


def copies(positions: Sequence[int]) -> list[int]:
    """The slots that only repeat the token before them, given one run's position id in each slot."""
    return [slot for slot in range(1, len(positions)) if positions[slot] == positions[slot - 1]]


@dataclass(frozen=True)
class Tokens:
    """One run's token and position id in each slot."""

    ids: tuple[int, ...]
    positions: tuple[int, ...]

    @staticmethod
    def plain(ids: tuple[int, ...]) -> "Tokens":
        return Tokens(ids, tuple(range(len(ids))))

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def own_ids(self) -> tuple[int, ...]:
        """Without the copies."""
        repeated = set(copies(self.positions))
        return tuple(token for slot, token in enumerate(self.ids) if slot not in repeated)

    def followed_by(self, ids: tuple[int, ...]) -> "Tokens":
        first = self.positions[-1] + 1
        return Tokens(self.ids + ids, self.positions + tuple(range(first, first + len(ids))))

    def cut(self, length: int) -> "Tokens":
        return Tokens(self.ids[:length], self.positions[:length])


@dataclass(frozen=True)
class Prediction:
    """The tokens that count at one slot: the target's (sign 1) or its rival's (sign −1)."""

    slot: int
    tokens: tuple[int, ...]
    sign: int


@dataclass(frozen=True)
class Example:
    """One sequence that the model is run on: a prompt, and any earlier tokens of an answer."""

    prompt: Tokens
    baseline: Tokens | None
    predictions: tuple[Prediction, ...]
    # Negative positions count back from here, and examples line up here in a batch. It is the same for all of a
    # row's examples, so that a token has one position whatever the lengths of the answers.
    end: int
    models_differ: bool = False  # the baseline is run by another model, so the runs can differ at any slot

    @cached_property
    def first_difference(self) -> int:
        """The first slot whose token or position id differs between the runs, or the length if there is none."""
        if self.models_differ:
            return 0
        a, b = self.prompt, self.baseline or self.prompt
        return next((i for i in range(len(a)) if a.ids[i] != b.ids[i] or a.positions[i] != b.positions[i]), len(a))

    @property
    def unequal(self) -> bool:
        return self.baseline is not None and self.baseline.positions != self.prompt.positions

    @property
    def prompt_length(self) -> int:
        """In slots, without the answer."""
        return min(prediction.slot for prediction in self.predictions) + 1

    @property
    def baseline_length(self) -> int:
        """In the baseline's own tokens, without the answer."""
        return (self.baseline or self.prompt).positions[self.prompt_length - 1] + 1


@dataclass(frozen=True)
class Respelling:
    """An answer that was typed with no space before it, and the first token that it has with and without one."""

    what: str
    text: str
    typed: int
    spaced: int


@dataclass(frozen=True)
class Row:
    """One question. A target and its rival may each need an example of their own; the first has the target."""

    examples: tuple[Example, ...]
    cells: Mapping[str, Any] = field(default_factory=dict)  # as the user gave them, for a measure of the user's own
    respellings: tuple[Respelling, ...] = ()
