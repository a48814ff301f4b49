"""Where each token of a batch stands. Sequences are padded on the left, so their ends line up."""

from __future__ import annotations

from dataclasses import dataclass, field

import torch
from torch import Tensor

from pathalg.graph.layers import Rotary


@dataclass(frozen=True)
class Places:
    positions: Tensor  # [batch, pos], negative on padding
    shortformer: Tensor | None  # [batch, pos, d_model]: what joins the query and key inputs
    _turns: dict[Rotary, tuple[Tensor, Tensor]] = field(default_factory=dict)

    def tail(self, start: int) -> Places:
        return Places(self.positions[:, start:], None if self.shortformer is None else self.shortformer[:, start:])

    def hidden(self, start: int, window: int | None) -> Tensor:
        """[batch, 1, query, key]: the keys that the queries from `start` on may not see.

        Padding sees itself, so that no softmax is empty.
        """
        keys = self.positions[:, None, None, :]
        distance = self.positions[:, None, start:, None] - keys
        hidden = (distance < 0) | ((keys < 0) & (distance > 0))
        return hidden if window is None else hidden | (distance >= window)

    def rotate(self, rotary: Rotary | None, x: Tensor, back: bool = False) -> Tensor:
        """Turn x [..., batch, pos, head, d_head] by its position. The transpose turns it back."""
        if rotary is None:
            return x
        if rotary not in self._turns:
            angles = self.positions[..., None, None].to(x) * x.new_tensor(rotary.frequencies)
            self._turns[rotary] = angles.cos() * rotary.amplitude, angles.sin() * rotary.amplitude
        cos, sin = self._turns[rotary]
        sin, pairs = -sin if back else sin, len(rotary.frequencies)
        turned, rest = x[..., : 2 * pairs], x[..., 2 * pairs :]
        a, b = (turned[..., ::2], turned[..., 1::2]) if rotary.adjacent else turned.chunk(2, -1)
        turned = torch.stack([a * cos - b * sin, a * sin + b * cos], -1 if rotary.adjacent else -2).flatten(-2)
        return torch.cat([turned, rest], -1) if rest.shape[-1] else turned
