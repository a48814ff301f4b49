"""A layer of heads: the real thing, and its linear map for each port.

    q = R W_Q x,   k = R W_K x,   v = W_V x,   A = softmax(q·k),   z = A v,   out = Σ_h W_O z

With no baseline A is held fixed, only `v` is a port, and a head is the paper's A ⊗ W_OV. With one, write L for the
logarithmic mean of the two patterns and a bar for the mean of the two runs:

    v:    Δz = Ā Δv
    q, k: Δz = ΔA v̄ = u v̄ − (Σ u) ṽ,   u = L ⊙ Δs,   ṽ = Σ L v̄ / Σ L,   Δs = Δq·k̄ or q̄·Δk
"""

from collections.abc import Callable, Collection
from copy import copy
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pathalg.layers import network
from pathalg.layers.contract import Cache, Layer, Linearised, LinearLayer, Sources, Transposable, where_nonzero, writing
from pathalg.layers.norm import NormMap, normalise
from pathalg.layers.products import affine, times
from pathalg.layers.projection import Projection, ProjectionMap, times_each
from pathalg.layers.secants import cap_secant, logarithmic_mean, soft_cap
from pathalg.layers.slots import Slots
from pathalg.model.nodes import Node
from pathalg.model.rules import Rule
from pathalg.model.shape import LayerShape

ALL = slice(None)
MAX_SCORES = 2**23  # held at once


class Attention(Layer):
    """A pass has the tensors `pattern` [run, batch, head, query, key], and `q`, `k`, `v` and `z`
    [run, batch, pos, head, d_head]. Its others are for the linear map."""

    def __init__(self, shape: LayerShape, weights: network.Attention[Tensor]) -> None:
        super().__init__(shape)
        self.weights = weights
        if weights.out_norm is not None:
            self.after_branch = partial(normalise, weights.out_norm)
        size, spans = (weights.n_heads, weights.d_head), weights.norms_span_heads
        self.projections = {
            "q": Projection(weights.q, *size, weights.q_norm, spans),
            "k": Projection(weights.k, *size, weights.k_norm, spans),
            "v": Projection(weights.v, *size),
        }
        self.W_O = weights.o.weight.unflatten(1, size).transpose(0, 1)  # [head, d_model, d_head]

    def forward(self, x: Tensor, slots: Slots) -> Cache:
        normed = normalise(self.weights.norm, x)
        tensors = {}
        for port, projection in self.projections.items():
            tensors[f"raw {port}"] = projection.raw(normed)
            tensors[f"unplaced {port}"] = slots.unpack(projection.finish(tensors[f"raw {port}"]))
            tensors[port] = self.place(tensors[f"unplaced {port}"], port, slots, ALL, 0)
        tensors |= self.attend(tensors["q"], tensors["k"], tensors["v"], slots.score_offsets(self.weights.window))
        tensors["branch"] = affine(self.weights.o, slots.pack(tensors["z"]).flatten(-2))
        return Cache(self, x, normalise(self.weights.out_norm, tensors["branch"]), tensors)

    def output(self, x: Tensor, slots: Slots) -> Tensor:
        """Without forming the pattern, which in a long prompt costs more than all the weights."""
        if slots.runs > 1 or slots.start or slots.flagged:
            return super().output(x, slots)
        inputs = {port: self.read(x[None], port, slots) for port in self.projections}
        return self.write(self.combine(inputs, slots, {port: inputs[port][0, :, :0] for port in "kv"}))[0]

    def place(self, x: Tensor, port: str, slots: Slots, run: int | slice, start: int) -> Tensor:
        """Give queries or keys, from the slot `start` on, the positions of a run."""
        if port == "v":
            return x
        if slots.shortformer is not None:
            x = x + self.project_positions(slots.shortformer[run, :, start:], port)
        return x if self.weights.rotary is None else slots.rotary(self.weights.rotary).of(run, start)(x)

    def project_positions(self, embedded: Tensor, port: str) -> Tensor:
        """What a shortformer's position embeddings add to its queries or keys."""
        projection = self.projections[port]
        return projection.by_head(projection.for_norm(times(embedded, projection.linear.weight)))

    def comparable(self, k: Tensor) -> Tensor:
        """Softmax ignores what all keys share, so that is taken out unless a cap must see it. In Pythia it puts the
        scores near 1e5, where float32 rounds them by 0.01."""
        return k if self.weights.cap is not None else k - k[..., -1:, :, :]

    def attend(self, q: Tensor, k: Tensor, v: Tensor, offsets: Tensor) -> dict[str, Tensor]:
        scores = torch.einsum("...qhd,...khd->...hqk", q * self.weights.scale, self.comparable(k))
        log_pattern = (soft_cap(scores, self.weights.cap) + offsets).log_softmax(-1)
        A = log_pattern.exp()
        z = torch.einsum("...hqk,...khd->...qhd", A, v)
        return {"scores": scores, "log pattern": log_pattern, "pattern": A, "z": z}

    def read(self, x: Tensor, port: str, slots: Slots) -> Tensor:
        projection = self.projections[port]
        read = projection.finish(projection.raw(self._normed(x, slots)))
        return _with_flag(read, x[..., None, -1:]) if slots.flagged and port == "k" else read

    def read_each(self, x: Tensor, port: str, slots: Slots) -> Tensor:
        read = self.projections[port].each(self._normed(x, slots))
        return _with_flag(read, x[..., -1:].movedim(0, 2)) if slots.flagged and port == "k" else read

    def combine(self, inputs: dict[str, Tensor], slots: Slots, shared: dict[str, Tensor]) -> Tensor:
        """The position flag, as the key port has it at each query, says whose position ids that query sees."""

        def after_shared(port: str, tail: Tensor) -> Tensor:
            return torch.cat([shared[port].expand(len(tail), -1, -1, -1, -1), tail], 2)

        def with_positions_of(run: int) -> Tensor:
            q, k = (
                self.place(inputs[port][..., : self.weights.d_head], port, slots, run, slots.start) for port in "qk"
            )
            offsets = slots.score_offsets(self.weights.window)[run, ..., slots.start :, :]
            k, v = after_shared("k", k), after_shared("v", inputs["v"])
            if self.weights.cap is not None:
                return self.attend(q, k, v, offsets)["z"]
            by_head = (x.transpose(2, 3).flatten(0, 1) for x in (q, self.comparable(k), v))
            mask = offsets.expand(len(q), -1, -1, -1, -1).flatten(0, 1)
            z = F.scaled_dot_product_attention(*by_head, mask, scale=self.weights.scale)
            return z.unflatten(0, q.shape[:2]).transpose(2, 3)

        if not slots.unequal:
            return with_positions_of(0)
        flag = inputs["k"][..., -1:]
        if not flag.requires_grad and (bool((flag == 0).all()) or bool((flag == 1).all())):
            return with_positions_of(int(flag.flatten()[0]))
        return torch.lerp(with_positions_of(0), with_positions_of(1), flag)

    def write(self, z: Tensor) -> Tensor:
        return normalise(self.weights.out_norm, affine(self.weights.o, z.flatten(-2)))

    def branch_each(self, z: Tensor) -> Tensor:
        """Heads share the bias equally."""
        heads = torch.einsum("nbthd,hmd->hnbtm", z, self.W_O.to(z))
        return heads if self.weights.o.bias is None else heads + self.weights.o.bias.to(z) / len(heads)

    def linearise(self, cache: Cache, slots: Slots, rule: Rule, sources: Collection[Node]) -> Linearised:
        x, bias = slots.tail(cache.x), self.shape.bias
        block = AttentionMap(self, x, cache.tensors, slots, rule)
        constants = [Sources(bias, block.constant())] if bias in sources else []
        shared = {port: cache.tensors[port][0, :, : slots.start].clone() for port in "kv"}
        z = cache.tensors["z"][:, :, slots.start :].contiguous()
        return Linearised(self, slots, x, slots.tail(cache.out), [block], constants, shared, z)

    def attention_from(self, part: Linearised, position: int) -> Tensor:
        slots, normed = part.slots, normalise(self.weights.norm, part.x)
        q, k = (self.projections[port].finish(self.projections[port].raw(normed)) for port in "qk")
        q, k = self.place(q, "q", slots, ALL, slots.start), self.place(k, "k", slots, ALL, slots.start)
        k = torch.cat([part.shared["k"].expand(len(k), -1, -1, -1, -1), k], 2)
        scores = torch.einsum("rbhd,rbkhd->rbhk", q[:, :, position] * self.weights.scale, self.comparable(k))
        offsets = slots.score_offsets(self.weights.window)[..., slots.start + position, :]
        return (soft_cap(scores, self.weights.cap) + offsets).softmax(-1)

    def _normed(self, x: Tensor, slots: Slots) -> Tensor:
        return normalise(self.weights.norm, x[..., :-1] if slots.flagged else x)


class _ScoreTerms(NamedTuple):
    """What the map of a query or key port needs, for some heads."""

    L: Tensor  # [batch, head, 1, query, key]
    other_side: Tensor  # k̄ for the query port, and q̄ for the key port
    v: Tensor  # v̄
    v_tilde: Tensor


class AttentionMap(LinearLayer):
    """The formulas at the top of this file. `q`, `k`, `v` and `A` are means over the runs. `L` also takes in the scale
    of the scores and the slope of any cap on them, so that u = L ⊙ (Δq·k̄)."""

    counts_towards_order = True

    def __init__(self, real: Attention, x: Tensor, cache: dict[str, Tensor], slots: Slots, rule: Rule) -> None:
        weights, start = real.weights, slots.start
        self.real, self.slots, self.members, self.ports = real, slots, real.members, real.shape.ports_under(rule)
        self.norm = NormMap.at(weights.norm, x, rule)
        # The map of an absent norm never looks at its input, so x stands in for what would have to be copied.
        self.out_norm = NormMap.at(weights.out_norm, slots.tail(cache["branch"]) if weights.out_norm else x, rule)
        self.read = _keeping_flag(self.norm) if slots.flagged else self.norm
        self.out = writing(self.out_norm, slots)
        mean_rotary = None if weights.rotary is None else slots.rotary(weights.rotary).of(ALL, start).mean()
        self.projections = {
            port: ProjectionMap(
                projection,
                slots.tail(cache[f"raw {port}"]) if projection.norm else x,
                None if port == "v" else mean_rotary,
                rule,
            )
            for port, projection in real.projections.items()
        }
        # Queries are those of the tail, and keys and values are from the first slot on.
        self.q, self.k, self.v = cache["q"][:, :, start:].mean(0), cache["k"].mean(0), cache["v"].mean(0)
        self.A = cache["pattern"][..., start:, start:].mean(0)  # [batch, head, query, key]
        if rule.uses_baseline:
            L = logarithmic_mean(cache["log pattern"][..., start:, :])
            total = L.sum(-1, keepdim=True).clamp(min=torch.finfo(L.dtype).tiny)
            self.k = real.comparable(self.k)
            self.v_tilde = torch.einsum("bhqk,bkhd->bqhd", L / total, self.v)
            self.L = L * (cap_secant(cache["scores"][..., start:, :], weights.cap) * weights.scale)
            if slots.flagged:
                self.z_per_flag = -self._change_from_positions(cache, L)  # the flag's own change is −1

    def project(self, x: Tensor, port: str) -> Tensor:
        projected = self.projections[port](x[..., :-1] if self.slots.flagged else x)
        return _with_flag(projected, x[..., None, -1:]) if self._reads_flag(port) else projected

    def moves(self, port: str) -> bool:
        return port != "q"

    def mix(self, projected: Tensor, port: str, heads: Tensor | slice = ALL) -> Tensor:
        if port == "v":
            return torch.einsum("bhqk,nbkhd->nbqhd", self.A[:, heads], projected)
        L, other_side, v, v_tilde = self._through_scores(port, heads)
        scores = "nbqhd,bkhd->bhnqk" if port == "q" else "nbkhd,bqhd->bhnqk"
        parts = []
        for part in projected[..., : v.shape[-1]].split(max(1, MAX_SCORES // L.numel())):
            u = torch.einsum(scores, part, other_side) * L
            sum_u = u.sum(-1).permute(2, 0, 3, 1)[..., None]  # [n, batch, query, head, 1]
            parts.append(torch.einsum("bhnqk,bkhd->nbqhd", u, v) - sum_u * v_tilde)
        z = _joined(parts, 0)
        return z.addcmul_(projected[..., -1:], self.z_per_flag[:, :, heads]) if self._reads_flag(port) else z

    def step_back(self, gz: Tensor, port: str) -> Tensor:
        g = self.projections[port].back(self._mix_back(gz, port, ALL))
        return self._flag_back(g, gz, port, ALL, lambda by_head: by_head.sum(-1))

    def write(self, z: Tensor) -> Tensor:
        return self.out(times(z.flatten(-2), self.real.weights.o.weight))

    def write_back(self, g: Tensor) -> Tensor:
        W_O = self.real.weights.o.weight
        gz = where_nonzero(self.out.back(g), W_O.shape[1], lambda rows, _: times(rows, W_O.T))
        return gz.unflatten(-1, (len(self.members), -1))

    def write_metric(self) -> Tensor:
        W_O = self.real.W_O.to(self.v)
        return W_O.mT @ W_O

    def step_each(self, x: Tensor, port: str, units: Tensor) -> Tensor:
        projected = self.projections[port].each(x[..., :-1] if self.slots.flagged else x, units)
        if self._reads_flag(port):
            projected = _with_flag(projected, x[..., -1:].movedim(0, 2))
        parts = [self.mix(part, port, heads) for part, heads in self._in_chunks(projected, units)]
        return _joined(parts, 3)[0].movedim(2, 0)

    def step_back_each(self, gz: Tensor, port: str, units: Tensor) -> Tensor:
        gz = gz.movedim(0, 2)[None]  # each vector stands where a head would
        parts = [self._mix_back(part, port, heads) for part, heads in self._in_chunks(gz, units)]
        g = self.projections[port].back_each(_joined(parts, 3), units)
        return self._flag_back(g, gz, port, units, lambda by_head: by_head[0].movedim(2, 0))

    def write_each(self, z: Tensor, units: Tensor) -> Tensor:
        return self.out(times_each(z, self.real.W_O, units))

    def from_position(self, first: int) -> "AttentionMap":
        later = copy(self)
        later.slots = replace(self.slots, start=self.slots.start + first)
        later.norm, later.out_norm = self.norm.from_position(first), self.out_norm.from_position(first)
        later.read = _keeping_flag(later.norm) if self.slots.flagged else later.norm
        later.out = writing(later.out_norm, later.slots)
        later.projections = {port: projection.from_position(first) for port, projection in self.projections.items()}
        later.q, later.A = self.q[:, first:], self.A[..., first:, first:]
        if "q" in self.ports:
            later.L, later.v_tilde = self.L[..., first:, :], self.v_tilde[:, first:]
        if self.slots.flagged:
            later.z_per_flag = self.z_per_flag[:, first:]
        return later

    def constant(self) -> Tensor:
        """What the layer writes when the stream is zero. A's rows sum to 1, so a constant value passes unchanged."""
        return self.out_norm.affine(affine(self.real.weights.o, self.port_constant("v").flatten(-2)))

    def port_constant(self, port: str) -> Tensor:
        """[batch, pos, head, d_head]: what the biases alone put into a port."""
        zero = self.q.new_zeros(*self.q.shape[:2], self.real.W_O.shape[1])
        return self.projections[port].constant(self.norm.affine(zero))

    def _mix_back(self, gz: Tensor, port: str, heads: Tensor | slice) -> Tensor:
        if port == "v":
            return torch.einsum("bhqk,nbqhd->nbkhd", self.A[:, heads], gz)
        L, other_side, v, v_tilde = self._through_scores(port, heads)
        scores_back = "bhnqk,bkhd->nbqhd" if port == "q" else "bhnqk,bqhd->nbkhd"
        parts = []
        for part in gz.split(max(1, MAX_SCORES // L.numel())):
            level = torch.linalg.vecdot(part, v_tilde).permute(1, 3, 0, 2)[..., None]  # [batch, head, n, query, 1]
            g_scores = torch.einsum("nbqhd,bkhd->bhnqk", part, v).sub_(level).mul_(L)
            parts.append(torch.einsum(scores_back, g_scores, other_side))
        return _joined(parts, 0)

    def _through_scores(self, port: str, heads: Tensor | slice) -> _ScoreTerms:
        """A query meets every key, but only the tail's keys change."""
        keys = ALL if port == "q" else slice(self.slots.start, None)
        other_side = self.k if port == "q" else self.q
        L = self.L[..., keys][:, heads, None]
        return _ScoreTerms(L, other_side[:, :, heads], self.v[:, keys][:, :, heads], self.v_tilde[:, :, heads])

    def _in_chunks(self, x: Tensor, heads: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Each vector takes a copy of its head's pattern and values, so only so many go at once."""
        batch, keys, _, d_head = self.v.shape
        size = max(1, MAX_SCORES // 4 // (batch * keys * (self.slots.width + d_head)))
        return list(zip(x.split(size, 3), heads.split(size), strict=True))

    # What follows is for unequal pairs alone.

    def _change_from_positions(self, cache: dict[str, Tensor], L: Tensor) -> Tensor:
        """The part of Δz [batch, pos, head, d_head] that does not come through the stream.

        Scores change by the offsets of repeated tokens, and by ΔR x̄, the other half of Δ(Rx) = R̄ Δx + ΔR x̄.
        A key that the window shows in only one run adds ΔA (v̄ − ṽ) of its own.
        """
        real, slots, start = self.real, self.slots, self.slots.start
        moved = {}
        for port in "qk":
            moved[port] = torch.zeros_like(self.k)
            if real.weights.rotary is not None:
                moved[port] = slots.rotary(real.weights.rotary).change()(cache[f"unplaced {port}"].mean(0))
            if slots.shortformer is not None:
                moved[port] = real.project_positions(slots.shortformer[0] - slots.shortformer[-1], port)
        d_scores = torch.einsum("bqhd,bkhd->bhqk", moved["q"][:, start:], self.k)
        d_scores += torch.einsum("bqhd,bkhd->bhqk", self.q, moved["k"])
        offsets, A = slots.score_offsets(real.weights.window)[..., start:, :], cache["pattern"][..., start:, :]
        seen_in_both = offsets.isfinite().all(0)
        by_scores = self.L * d_scores + L * (offsets[0] - offsets[-1])  # offsets come after the scale and the cap
        u = torch.where(seen_in_both, by_scores, A[0] - A[1])
        sum_u = u.sum(-1).transpose(1, 2)[..., None]  # [batch, query, head, 1]
        return torch.einsum("bhqk,bkhd->bqhd", u, self.v) - sum_u * self.v_tilde

    def _reads_flag(self, port: str) -> bool:
        return self.slots.flagged and port == "k"

    def _flag_back(
        self, g: Tensor, gz: Tensor, port: str, heads: Tensor | slice, gather: Callable[[Tensor], Tensor]
    ) -> Tensor:
        """g with its coordinate for the flag. `gather` turns [n, batch, pos, head] into g's [n, batch, pos]."""
        if not self._reads_flag(port):
            return F.pad(g, (0, 1)) if self.slots.flagged else g
        return torch.cat([g, gather(torch.linalg.vecdot(gz, self.z_per_flag[:, :, heads]))[..., None]], -1)


def _keeping_flag(norm: NormMap) -> Transposable:
    return Transposable(
        lambda x: torch.cat([norm(x[..., :-1]), x[..., -1:]], -1),
        lambda g: torch.cat([norm.back(g[..., :-1]), g[..., -1:]], -1),
    )


def _with_flag(x: Tensor, flag: Tensor) -> Tensor:
    return torch.cat([x, flag.expand(*x.shape[:-1], 1)], -1)


def _joined(parts: list[Tensor], dimension: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, dimension)
