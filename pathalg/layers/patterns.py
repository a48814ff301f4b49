"""Attention between queries, keys and values: the real thing, and its linear map for each port.

Write L for the logarithmic mean of the two runs' patterns, and a bar for the mean of the two runs:

    v:    Δz = Ā Δv
    q, k: Δz = ΔA v̄ = u v̄ − (Σ u) ṽ,   u = L ⊙ Δs,   ṽ = Σ L v̄ / Σ L,   Δs = Δq·k̄ or q̄·Δk

No pattern is ever held whole. Queries are taken a band at a time, against the keys up to the band's end, which skips
the half of the pattern that is masked and keeps the rest in the processor's cache.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pathalg.layers.secants import cap_secant, soft_cap

ALL = slice(None)
BAND = 64  # queries
FUSED_BAND = 256  # for torch's fused attention, which holds no scores
MAX_SCORES = 2**21  # held at once


@dataclass(frozen=True)
class Scores:
    """The queries are those of the last slots, and the keys those of all."""

    q: Tensor  # [run, batch, query, head, d_head]
    k: Tensor  # [run, batch, key, head, d_head]
    offsets: Tensor  # [run, batch, 1, query, key], or with one run for all
    scale: float
    cap: float | None

    @cached_property
    def keys(self) -> Tensor:
        """[run, batch, head, key, d_head]. Softmax ignores what all keys share, so that is taken out unless a cap must
        see it. In Pythia it puts the scores near 1e5, where float32 rounds them by 0.01."""
        return _by_head(self.k if self.cap is not None else self.k - self.k[:, :, -1:])

    def from_query(self, first: int) -> Scores:
        return replace(self, q=self.q[:, :, first:], offsets=self.offsets[..., first:, :])

    def of_first(self, slots: int) -> Scores:
        """The first run's scores among its first slots."""
        q, k, offsets = self.q[:1, :, :slots], self.k[:1, :, :slots], self.offsets[:1, ..., :slots, :slots]
        return replace(self, q=q, k=k, offsets=offsets)

    def bands(self, size: int) -> list[slice]:
        return [slice(first, min(first + size, self.q.shape[2])) for first in range(0, self.q.shape[2], size)]

    def seen_by(self, queries: slice) -> slice:
        """The keys up to the last of some queries."""
        return slice(self.k.shape[2] - self.q.shape[2] + queries.stop)

    def uncapped(self, queries: slice, heads: slice = ALL) -> Tensor:
        """[run, batch, head, query, key seen]"""
        q = self.q[:, :, queries, heads].transpose(2, 3) * self.scale
        return q @ self.keys[:, :, heads, self.seen_by(queries)].mT

    def masked(self, uncapped: Tensor, queries: slice) -> Tensor:
        """The scores as softmax gets them."""
        return soft_cap(uncapped, self.cap) + self.offsets[..., queries, self.seen_by(queries)]

    def pattern(self, queries: slice, heads: slice = ALL) -> Tensor:
        """[run, batch, head, query, key seen]"""
        return self.masked(self.uncapped(queries, heads), queries).softmax(-1)

    def attend(self, v: Tensor) -> Tensor:
        """z [run, batch, query, head, d_head], for v [run, batch, key, head, d_head]."""
        v, parts = _by_head(v), []
        for queries in self.bands(FUSED_BAND if self.cap is None else BAND):
            seen = self.seen_by(queries)
            if self.cap is not None:
                parts.append(self.pattern(queries) @ v[..., seen, :])
                continue
            mask = self.offsets[..., queries, seen].expand(len(v), -1, -1, -1, -1)
            inputs = self.q[:, :, queries].transpose(2, 3), self.keys[..., seen, :], v[..., seen, :], mask
            q, k, values, mask = (x.flatten(0, 1) for x in inputs)
            z = F.scaled_dot_product_attention(q, k, values, mask, scale=self.scale)
            parts.append(z.unflatten(0, v.shape[:2]))
        return torch.cat([z.transpose(2, 3) for z in parts], 2)


class _Band(NamedTuple):
    """The linear map at some queries. Tensors are [batch, head, query, ...], and with no baseline there is only A."""

    A: Tensor  # Ā, on the keys of the queries' own slots
    L: Tensor  # on all keys. It takes in the slope of any cap, so that u = L ⊙ Δs for the scores before the cap
    v_tilde: Tensor
    z_per_flag: Tensor  # for unequal pairs alone


@dataclass(frozen=True)
class Mixing:
    """The formulas at the top of this file, and their transposes. Each band is worked out when it is first needed.

    Both take and give [n, batch, pos, head, d_head]. `heads` says which head each one along that axis is.
    """

    scores: Scores
    v: Tensor  # v̄ [batch, key, head, d_head]
    moved: tuple[Tensor, Tensor] | None  # for an unequal pair, what the change of positions adds to Δq and to Δk
    first: int = 0  # the query at which the vectors' positions begin
    _bands: dict[int, _Band] = field(default_factory=dict)

    def from_position(self, first: int) -> Mixing:
        return replace(self, first=self.first + first)

    def forward(self, x: Tensor, port: str, heads: Tensor | slice = ALL) -> Tensor:
        mix = {"q": self._by_queries, "k": self._by_keys, "v": self._by_values}[port]
        parts = [joined(list(mix(rows, heads)), 2) for rows in self._chunks(x, port)]
        return joined([z.permute(3, 0, 2, 1, 4) for z in parts], 0).contiguous()

    def back(self, gz: Tensor, port: str, heads: Tensor | slice = ALL) -> Tensor:
        g, first = gz.new_zeros(gz.shape), 0
        for rows in self._chunks(gz, port):
            mine = g[first : (first := first + rows.shape[3])].permute(1, 3, 2, 0, 4)
            for positions, part in self._to_values(rows, heads) if port == "v" else self._to_scores(rows, port, heads):
                mine[:, :, positions] += part
        return g

    @cached_property
    def z_per_flag(self) -> Tensor:
        """[batch, pos, head, d_head]: for an unequal pair, the z that one unit of the position flag gives."""
        return torch.cat([band.z_per_flag for *_, band in self._each_band()], 2).transpose(1, 2)

    def _chunks(self, x: Tensor, port: str) -> Iterator[Tensor]:
        """Some vectors at a time, as [batch, head, pos, n, d_head], which is how the methods below take and give them.
        Each vector has scores of its own, unless it enters by the values."""
        scores = x.shape[1] * x.shape[3] * min(BAND, x.shape[2]) * self.v.shape[1]
        for some in (x,) if port == "v" else x.split(max(1, MAX_SCORES // scores)):
            yield some.permute(1, 3, 2, 0, 4).contiguous()

    def _by_values(self, dv: Tensor, heads: Tensor | slice) -> Iterator[Tensor]:
        for own, _, _, band in self._each_band():
            yield (band.A[:, heads] @ dv[:, :, : own.stop].flatten(3)).unflatten(3, dv.shape[3:])

    def _by_queries(self, dq: Tensor, heads: Tensor | slice) -> Iterator[Tensor]:
        k, v = self._k[:, heads], self.v.transpose(1, 2)[:, heads]
        for own, _, keys, band in self._each_band():
            u = _times(dq[:, :, own], k[:, :, : keys.stop].mT).mul_(band.L[:, heads, :, None])  # [..., query, n, key]
            z = _times(u, v[:, :, : keys.stop])
            yield z.addcmul_(u.sum(-1, keepdim=True), band.v_tilde[:, heads, :, None], value=-1)

    def _by_keys(self, dk: Tensor, heads: Tensor | slice) -> Iterator[Tensor]:
        q, v = self._q[:, heads], self.v.transpose(1, 2)[:, heads]
        for own, queries, keys, band in self._each_band():
            L = band.L[..., keys][:, heads].mT.contiguous()
            u = _times(dk[:, :, : own.stop], q[:, :, queries].mT).mul_(L[..., None, :])  # [..., key, n, query]
            z = (u.flatten(3).mT @ v[:, :, keys]).unflatten(2, u.shape[3:])
            yield z.addcmul_(u.sum(2)[..., None], band.v_tilde[:, heads, None], value=-1).transpose(2, 3)

    def _to_values(self, gz: Tensor, heads: Tensor | slice) -> Iterator[tuple[slice, Tensor]]:
        """What each band adds to the covectors, and at which positions."""
        for own, _, _, band in self._each_band(gz):
            yield slice(own.stop), (band.A[:, heads].mT @ gz[:, :, own].flatten(3)).unflatten(3, gz.shape[3:])

    def _to_scores(self, gz: Tensor, port: str, heads: Tensor | slice) -> Iterator[tuple[slice, Tensor]]:
        """The same for the query or the key port. A query meets every key, but only the vectors' own keys change."""
        other_side, v = (self._k if port == "q" else self._q)[:, heads], self.v.transpose(1, 2)[:, heads]
        for own, queries, keys, band in self._each_band(gz):
            keys = slice(keys.stop) if port == "q" else keys
            level = torch.linalg.vecdot(gz[:, :, own], band.v_tilde[:, heads, :, None])[..., None]
            g = _times(gz[:, :, own], v[:, :, keys].mT).sub_(level).mul_(band.L[..., keys][:, heads, :, None])
            if port == "q":
                yield own, _times(g, other_side[:, :, keys])
            else:
                to_keys = (g.flatten(3).mT @ other_side[:, :, queries]).unflatten(2, g.shape[3:])
                yield slice(own.stop), to_keys.transpose(2, 3)

    @cached_property
    def _q(self) -> Tensor:
        return _by_head(self.scores.q.mean(0)).mul_(self.scores.scale)

    @cached_property
    def _k(self) -> Tensor:
        return self.scores.keys.mean(0).mul_(self.scores.scale)

    def _each_band(self, covectors: Tensor | None = None) -> Iterator[tuple[slice, slice, slice, _Band]]:
        """Each band's place among the vectors' positions and among the queries, the keys at the vectors' positions
        that it sees, and its map. Bands at which the covectors hold nothing are left out."""
        first, bands = self.first, self.scores.bands(BAND)
        wanted = []
        for whole in reversed(bands[first // BAND :]):  # the widest first, so that the others fit in what it frees
            queries = slice(max(first, whole.start), whole.stop)
            own = slice(queries.start - first, queries.stop - first)
            if covectors is None or len(bands) == 1 or bool(covectors[:, :, own].any()):
                wanted.append((whole, queries, own))
                if whole.start not in self._bands:
                    self._bands[whole.start] = self._band(whole)
        for whole, queries, own in reversed(wanted):
            band, stop = self._bands[whole.start], self.scores.seen_by(whole).stop
            if first:
                band = band._replace(A=band.A[..., first:])
                band = _Band(*(x[:, :, queries.start - whole.start :] for x in band))
            yield own, queries, slice(stop - own.stop, stop), band

    def _band(self, queries: slice) -> _Band:
        scores, seen = self.scores, self.scores.seen_by(queries)
        uncapped = scores.uncapped(queries)
        log_A = scores.masked(uncapped, queries).log_softmax(-1)
        if len(log_A) == 1:
            return _Band(*[_exp_(log_A)[0]] * 4)
        # With h = Δlog A / 2, the logarithmic mean is Ā tanh(h) / h, which loses no digits when the runs are close.
        h = (log_A[0] - log_A[1]).mul_(0.5)
        A = _exp_(log_A)
        mean = torch.lerp(A[0], A[1], 0.5)
        L = h.tanh().div_(h).nan_to_num_(1.0).mul_(mean)
        v = self.v[:, seen].transpose(1, 2)
        v_tilde = (L @ v).div_(L.sum(-1, keepdim=True).clamp_(min=torch.finfo(L.dtype).tiny))
        sloped = L if scores.cap is None else L * cap_secant(uncapped, scores.cap)
        own_keys = mean[..., -queries.stop :].contiguous()
        if self.moved is None:
            return _Band(own_keys, sloped, v_tilde, v_tilde)

        # Part of Δz does not come through the stream. Scores change by the offsets of repeated tokens, and by ΔR x̄,
        # the other half of Δ(Rx) = R̄ Δx + ΔR x̄. A key that the window shows in only one run adds ΔA (v̄ − ṽ).
        dq, dk = self.moved[0][:, queries].transpose(1, 2), self.moved[1][:, seen].transpose(1, 2)
        d_scores = dq @ self._k[:, :, seen].mT + self._q[:, :, queries] @ dk.mT
        offsets = scores.offsets[..., queries, seen]
        u = torch.where(offsets.isfinite().all(0), sloped * d_scores + L * (offsets[0] - offsets[-1]), A[0] - A[1])
        dz = u @ v - u.sum(-1, keepdim=True) * v_tilde
        return _Band(own_keys, sloped, v_tilde, -dz)  # the flag's own change is −1


def _exp_(log_A: Tensor) -> Tensor:
    """In place. Weights far under rounding level become 0, since numbers that underflow are very slow."""
    least = math.log(torch.finfo(log_A.dtype).tiny) / 2
    return torch.threshold_(log_A.clamp_(min=least - 1).exp_(), math.exp(least), 0.0)


def _by_head(x: Tensor) -> Tensor:
    return x.transpose(-2, -3).contiguous()


def _times(x: Tensor, matrices: Tensor) -> Tensor:
    """[batch, head, pos, n, a] @ [batch, head, a, b]"""
    return (x.flatten(2, 3) @ matrices).unflatten(2, x.shape[2:4])


def joined(parts: list[Tensor], dimension: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, dimension)
