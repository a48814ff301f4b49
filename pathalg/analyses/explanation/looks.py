"""Where heads look from one token, and whether that bears out the name that their scores give them."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from pathalg.analyses.heads import LEAST_LOOK
from pathalg.model.examples import MEAN_TOKEN, Tokens

LEAST_WEIGHT = 0.05  # of a head's attention, for a token to be worth naming
LEAST_FIT = 0.2  # and for it to be much, or to bear out a role


@dataclass(frozen=True)
class Gaze:
    """One head's attention from one slot, in one run. The copies of a repeated token count as one token."""

    weights: Tensor  # [token]
    ids: list[int]  # up to and including the one that attends
    slots: list[int]  # each token's first
    starts: bool  # the first token is the start token, where heads rest when they find nothing

    @staticmethod
    def of(attention: Tensor, run: Tokens, slot: int, bos: int | None) -> "Gaze":
        """`attention` is [key], over slots."""
        positions = run.positions[: slot + 1]
        slots = [positions.index(position) for position in range(positions[-1] + 1)]
        weights = attention.new_zeros(len(slots)).index_add_(0, torch.tensor(positions), attention[: slot + 1])
        return Gaze(weights, [run.ids[first] for first in slots], slots, run.ids[0] == bos and len(slots) > 1)

    def favourite(self, earliest: int) -> int:
        """The token most attended to. Those before the slot `earliest`, and then the start token, are named only if
        no other gets much."""
        for first in (max(self._token_at(earliest), int(self.starts)), int(self.starts)):
            if float(self.weights[first:].max()) >= LEAST_WEIGHT:
                return first + int(self.weights[first:].argmax())
        return int(self.weights.argmax())

    def dwells_on(self, token: int) -> bool:
        return float(self.weights[token]) >= LEAST_FIT

    def fits(self, role: str, earliest: int) -> bool:
        """Whether much of the attention that leaves the start token goes where a head of this kind would send it.
        Attention to tokens before the slot `earliest` carries nothing, and so earns no name."""
        here = len(self.ids) - 1
        copies = self._earlier_copies()
        expected = {
            "previous token": [here - 1] if here > self.starts else [],
            "duplicate token": copies,
            "induction": [token + 1 for token in copies],
        }[role]
        expected = [token for token in expected if token >= self._token_at(earliest)]
        weight, active = float(self.weights[expected].sum()), float(self.weights[int(self.starts) :].sum())
        return weight >= max(LEAST_FIT, LEAST_LOOK * active)

    def _earlier_copies(self) -> list[int]:
        """Of the token that attends. Blanks are no text, and in an unbroken run of one token every head seems to find
        a copy, so neither counts."""
        last = self.ids[-1]
        other = max((token for token, id_ in enumerate(self.ids) if id_ != last), default=0)
        return [token for token in range(other) if self.ids[token] == last != MEAN_TOKEN]

    def _token_at(self, slot: int) -> int:
        return max(token for token, first in enumerate(self.slots) if first <= slot)


def mean_weight(gazes: Sequence[Gaze], token: int) -> float:
    return sum(float(gaze.weights[token]) for gaze in gazes) / len(gazes)
