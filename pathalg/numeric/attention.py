"""A layer of heads as linear maps, one for each port.

Under `contrast`, with L the logarithmic mean of the two patterns and a bar the mean of the two runs:

    v:    Δz = Ā Δv
    q, k: Δz = Δp v̄ = u v̄ − (Σ u) ṽ,   u = L ⊙ Δs,   ṽ = Σ L v̄ / Σ L,   Δs = Δq·k̄ or q̄·Δk

With one run only `v` is a port, and Ā is the pattern itself.
"""

import torch
from torch import Tensor

from pathalg.graph.nodes import PORTS, Head
from pathalg.numeric.blocks import ALL, Block, where_nonzero
from pathalg.numeric.forward import AttentionPass, head_readers, head_writers, per_head
from pathalg.numeric.norm import NormMap
from pathalg.numeric.places import Places
from pathalg.numeric.products import affine, times
from pathalg.numeric.secants import cap_secant, logarithmic_mean

MAX_SCORES = 2**23  # held at once


class AttentionMap(Block):
    def __init__(self, done: AttentionPass, x: Tensor, start: int, places: Places) -> None:
        super().__init__(done, x, start)
        layer = self.layer = done.layer
        self.nodes = tuple(Head(done.index, h) for h in range(layer.n_heads))
        self.ports = PORTS if len(x) == 2 else ("v",)
        self.start, self.places = start, places
        self.q = done.placed["q"][:, :, start:].mean(0)  # [batch, pos, head, d_head]
        self.k, self.v = done.placed["k"].mean(0), done.placed["v"].mean(0)  # from the first position on
        self.head_norms = {
            port: NormMap.at(norm, done.projected[port][:, :, start:])
            for port, norm in (("q", layer.q_norm), ("k", layer.k_norm))
        }
        log_pattern = done.log_pattern[..., start:, :]
        self.pattern = log_pattern[..., start:].exp().mean(0)  # [batch, head, query, key]
        if len(x) == 2:
            weights = logarithmic_mean(log_pattern)
            self.v_tilde = torch.einsum("bhqk,bkhd->bqhd", weights / weights.sum(-1, keepdim=True), self.v)
            self.weights = weights.mul_(cap_secant(done.scores[..., start:, :], layer.cap) * layer.scale)

    def project(self, normed: Tensor, port: str, units: slice = ALL) -> Tensor:
        x = times(normed, self._reader(port, units))
        return self._place(per_head(self.layer, x) if units == ALL else x[..., None, :], port, units)

    def mix(self, projected: Tensor, port: str, units: slice = ALL) -> Tensor:
        if port == "v":
            return torch.einsum("bhqk,nbkhd->nbqhd", self.pattern[:, units], projected)
        weights, other, v, v_tilde = self._through_scores(port, units)
        product = "nbqhd,bkhd->bhnqk" if port == "q" else "nbkhd,bqhd->bhnqk"
        parts = []
        for part in projected.split(max(1, MAX_SCORES // weights.numel())):
            u = torch.einsum(product, part, other) * weights
            parts.append(torch.einsum("bhnqk,bkhd->nbqhd", u, v) - u.sum(-1).permute(2, 0, 3, 1)[..., None] * v_tilde)
        return _joined(parts)

    def step_back(self, gz: Tensor, port: str, units: slice = ALL) -> Tensor:
        return self.project_back(self._mix_back(gz, port, units), port, units)

    def project_back(self, g: Tensor, port: str, units: slice = ALL) -> Tensor:
        g, weight = self._place_back(g, port, units), self._reader(port, units)
        shared = len(weight) // self.layer.d_head
        if shared < g.shape[-2]:
            g = g.unflatten(-2, (shared, -1)).sum(-2)
        return times(g.flatten(-2), weight.T)

    def step_each(self, normed: Tensor, port: str) -> Tensor:
        x = torch.einsum("hbtm,mhd->bthd", normed, head_readers(self.layer, port).to(normed))
        return self.mix(self._place(x[None], port, ALL), port)

    def step_back_each(self, gz: Tensor, port: str) -> Tensor:
        g = self._place_back(self._mix_back(gz, port, ALL), port, ALL)
        return torch.einsum("bthd,mhd->hbtm", g[0], head_readers(self.layer, port).to(g))

    def write_each(self, z: Tensor) -> Tensor:
        return self.out_norm(torch.einsum("nbthd,mhd->hnbtm", z, head_writers(self.layer).to(z)).flatten(0, 1))

    def write(self, z: Tensor, units: slice = ALL) -> Tensor:
        return self.out_norm(times(z.flatten(-2), head_writers(self.layer)[:, units].flatten(1)))

    def write_back(self, g: Tensor) -> Tensor:
        weight = self.layer.o.weight
        gz = where_nonzero(self.out_norm.back(g), weight.shape[1], lambda rows, _: times(rows, weight.T))
        return gz.unflatten(-1, (self.layer.n_heads, -1))

    def constant(self) -> Tensor:
        """A pattern's rows sum to 1, so a constant value passes through it unchanged."""
        return self.out_norm.affine(affine(self.layer.o, self.port_constant("v").flatten(-2)))

    def port_constant(self, port: str) -> Tensor:
        """[batch, pos, head, d_head]: what the biases alone put into a port."""
        normed = self.norm.affine(self.q.new_zeros(*self.q.shape[:2], len(self.layer.o.weight)))
        x = per_head(self.layer, affine(getattr(self.layer, port), normed))
        return x if port == "v" else self.places.rotate(self.layer.rotary, self.head_norms[port].affine(x))

    def _place(self, x: Tensor, port: str, units: slice) -> Tensor:
        return x if port == "v" else self.places.rotate(self.layer.rotary, self.head_norms[port].heads(units)(x))

    def _place_back(self, g: Tensor, port: str, units: slice) -> Tensor:
        if port == "v":
            return g
        return self.head_norms[port].heads(units).back(self.places.rotate(self.layer.rotary, g, back=True))

    def _mix_back(self, gz: Tensor, port: str, units: slice) -> Tensor:
        if port == "v":
            return torch.einsum("bhqk,nbqhd->nbkhd", self.pattern[:, units], gz)
        weights, other, v, v_tilde = self._through_scores(port, units)
        product = "bhnqk,bkhd->nbqhd" if port == "q" else "bhnqk,bqhd->nbkhd"
        parts = []
        for part in gz.split(max(1, MAX_SCORES // weights.numel())):
            level = torch.linalg.vecdot(part, v_tilde).permute(1, 3, 0, 2)[..., None]
            gu = torch.einsum("nbqhd,bkhd->bhnqk", part, v).sub_(level).mul_(weights)
            parts.append(torch.einsum(product, gu, other))
        return _joined(parts)

    def _reader(self, port: str, units: slice) -> Tensor:
        """A port's matrix for all heads, or for one."""
        weight: Tensor = getattr(self.layer, port).weight
        if units == ALL:
            return weight
        heads = weight.unflatten(0, (-1, self.layer.d_head))
        return heads[units.start * len(heads) // self.layer.n_heads]

    def _through_scores(self, port: str, units: slice) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """L, the other side of the score, v̄ and ṽ. A query meets every key; only later keys change."""
        keys = ALL if port == "q" else slice(self.start, None)
        other = self.k if port == "q" else self.q
        weights = self.weights[:, units, None, :, keys]
        return weights, other[:, :, units], self.v[:, keys, units], self.v_tilde[:, :, units]


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)
