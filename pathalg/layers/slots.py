"""Where each token of a batch stands, and what that does to attention.

Two runs agree up to their first difference, so the forward pass works on a packed row: the slots that they share,
once, and then each run's own. Linear maps cover only those later slots, the tail.

In a run with unequal pairs, the stream has one more coordinate: the position flag. It is 0 in the prompt's run and 1
in the baseline's. Only the source `pos` writes it, and only a head's key port reads it, so that what the two runs'
position ids do to a head's scores belongs to the path `pos L.H:k`, and needs no mechanism of its own.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from pathalg.layers.network import RotarySettings


class Rotary(NamedTuple):
    """Rotary positions. `cos` and `sin` are [..., pos, 1, pair], and need not be those of one angle."""

    cos: Tensor
    sin: Tensor
    adjacent: bool
    rest: float = 1.0  # multiplies the dimensions that are not turned

    def __call__(self, x: Tensor) -> Tensor:
        """For x [..., pos, head, d_head]."""
        width = 2 * self.cos.shape[-1]
        turned, rest = x[..., :width], x[..., width:]
        a, b = (turned[..., ::2], turned[..., 1::2]) if self.adjacent else turned.chunk(2, -1)
        pairs = [a * self.cos - b * self.sin, a * self.sin + b * self.cos]
        turned = torch.stack(pairs, -1 if self.adjacent else -2).flatten(-2)
        return torch.cat([turned, rest * self.rest], -1) if rest.shape[-1] else turned

    def back(self, g: Tensor) -> Tensor:
        return self._replace(sin=-self.sin)(g)

    def of(self, run: int | slice, start: int) -> Rotary:
        return self._replace(cos=self.cos[run, ..., start:, :, :], sin=self.sin[run, ..., start:, :, :])

    def mean(self) -> Rotary:
        """R̄, over the runs."""
        return self._replace(cos=self.cos.mean(0), sin=self.sin.mean(0))

    def change(self) -> Rotary:
        """ΔR"""
        return Rotary(self.cos[0] - self.cos[-1], self.sin[0] - self.sin[-1], self.adjacent, 0.0)


def rotary_at(settings: RotarySettings, positions: Tensor) -> Rotary:
    """For position ids [..., pos], given in the type of the arithmetic."""
    angles = positions[..., None, None] * positions.new_tensor(settings.frequencies)
    return Rotary(angles.cos() * settings.amplitude, angles.sin() * settings.amplitude, settings.adjacent)


@dataclass(frozen=True)
class Slots:
    ids: Tensor  # [run, batch, pos]
    positions: Tensor  # [run, batch, pos] of position ids, with one run if both have the same
    present: Tensor  # [batch, pos], false on padding
    runs: int
    start: int  # of the tail
    flagged: bool  # the stream has the position flag
    shortformer: Tensor | None  # [run, batch, pos, d_model]: what joins the query and key inputs
    _rotaries: dict[RotarySettings, Rotary] = field(default_factory=dict)
    _offsets: dict[int | None, Tensor] = field(default_factory=dict)

    @property
    def unequal(self) -> bool:
        return len(self.positions) > 1

    @property
    def width(self) -> int:
        return self.present.shape[1] - self.start

    def pack(self, x: Tensor) -> Tensor:
        """[run, batch, pos, ...] -> [batch, shared and then each run's tail, ...]"""
        return x[0] if self.runs == 1 else torch.cat([x[0], x[1, :, self.start :]], 1)

    def unpack(self, x: Tensor) -> Tensor:
        """The inverse of `pack`."""
        if not self.start or self.runs == 1:
            return x.unflatten(1, (self.runs, -1)).transpose(0, 1)
        return torch.cat([x[:, : self.start].expand(self.runs, *[-1] * x.ndim), self.tail(x)], 2)

    def tail(self, x: Tensor) -> Tensor:
        """The tail of a packed row, as [run, batch, pos, ...]."""
        return x[:, self.start :].unflatten(1, (self.runs, -1)).transpose(0, 1).contiguous()

    def rotary(self, settings: RotarySettings) -> Rotary:
        if settings not in self._rotaries:
            self._rotaries[settings] = rotary_at(settings, self.positions)
        return self._rotaries[settings]

    def score_offsets(self, window: int | None) -> Tensor:
        """[run, batch, 1, query, key]: −∞ on the keys that a query may not see, and −log n on each of the n copies
        of a token that it sees. Padding sees itself, so that no softmax is empty."""
        if window not in self._offsets:
            order = torch.arange(self.present.shape[1], device=self.present.device)
            distance = self.positions[..., :, None] - self.positions[..., None, :]
            seen = (order[:, None] >= order) & self.present[:, None, :]
            if window is not None:
                seen = seen & (distance < window)
            seen = seen | (order[:, None] == order)
            # Of each key's token, the copies up to and including the query's slot.
            copies = ((distance == 0) & self.present[:, :, None]).cumsum(-2).clamp_(min=1).to(self.positions)
            self._offsets[window] = copies.log_().neg_().masked_fill_(~seen, -math.inf)[:, :, None]
        return self._offsets[window]
