"""A layer of heads: the real thing, and its linear map for each port.

    q = R W_Q x,   k = R W_K x,   v = W_V x,   A = softmax(q·k),   z = A v,   out = Σ_h W_O z

With no baseline A is held fixed, only `v` is a port, and a head is the paper's A ⊗ W_OV. With one, all three are ports,
and patterns.py has the maps from Δq, Δk and Δv to Δz.
"""

from collections.abc import Callable, Collection
from copy import copy
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from pathalg.layers import network
from pathalg.layers.contract import Cache, Layer, Linearised, LinearLayer, Sources, Transposable, where_nonzero, writing
from pathalg.layers.norm import NormMap, normalise
from pathalg.layers.patterns import ALL, BAND, MAX_SCORES, Mixing, Scores, joined
from pathalg.layers.products import affine, times
from pathalg.layers.projection import Projection, ProjectionMap, times_each
from pathalg.layers.slots import Slots
from pathalg.model.nodes import Node
from pathalg.model.rules import Rule
from pathalg.model.shape import LayerShape


class Attention(Layer):
    """A pass has the tensors `q`, `k`, `v` and `z` [run, batch, pos, head, d_head], and others for the maps."""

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
        scores = self._scores(tensors["q"], tensors["k"], slots.score_offsets(self.weights.window))
        z = scores.from_query(slots.start).attend(tensors["v"]).transpose(0, 1).flatten(1, 2)
        if slots.start:  # before that slot both runs are the same
            z = torch.cat([scores.of_first(slots.start).attend(tensors["v"][:1, :, : slots.start])[0], z], 1)
        tensors["z"], tensors["branch"] = slots.unpack(z), affine(self.weights.o, z.flatten(-2))
        return Cache(self, x, normalise(self.weights.out_norm, tensors["branch"]), tensors, scores=scores)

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
            offsets = slots.score_offsets(self.weights.window)[run, None, ..., slots.start :, :]
            return self._scores(q, after_shared("k", k), offsets).attend(after_shared("v", inputs["v"]))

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
        assert cache.scores is not None
        block = AttentionMap(self, x, cache.tensors, cache.scores, slots, rule)
        constants = [Sources(bias, block.constant())] if bias in sources else []
        shared = {port: cache.tensors[port][0, :, : slots.start].clone() for port in "kv"}
        z = cache.tensors["z"][:, :, slots.start :].contiguous()
        return Linearised(self, slots, x, slots.tail(cache.out), [block], constants, shared, z)

    def attention_from(self, part: Linearised, position: int) -> Tensor:
        slots, normed = part.slots, normalise(self.weights.norm, part.x)
        q, k = (self.projections[port].finish(self.projections[port].raw(normed)) for port in "qk")
        q, k = self.place(q, "q", slots, ALL, slots.start), self.place(k, "k", slots, ALL, slots.start)
        k = torch.cat([part.shared["k"].expand(len(k), -1, -1, -1, -1), k], 2)
        offsets = slots.score_offsets(self.weights.window)[..., slots.start :, :]
        seen = self._scores(q, k, offsets).pattern(slice(position, position + 1))[..., 0, :]
        return F.pad(seen, (0, slots.width - position - 1))

    def _scores(self, q: Tensor, k: Tensor, offsets: Tensor) -> Scores:
        return Scores(q, k, offsets, self.weights.scale, self.weights.cap)

    def _normed(self, x: Tensor, slots: Slots) -> Tensor:
        return normalise(self.weights.norm, x[..., :-1] if slots.flagged else x)


class AttentionMap(LinearLayer):
    """The maps of the norms, the projections and the rotation, around those of `Mixing`."""

    counts_towards_order = True

    def __init__(
        self, real: Attention, x: Tensor, cache: dict[str, Tensor], scores: Scores, slots: Slots, rule: Rule
    ) -> None:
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
        moved = self._moved(cache) if slots.flagged and rule.uses_baseline else None
        self.mixing = Mixing(scores.from_query(start), cache["v"].mean(0), moved)

    def project(self, x: Tensor, port: str) -> Tensor:
        projected = self.projections[port](x[..., :-1] if self.slots.flagged else x)
        return _with_flag(projected, x[..., None, -1:]) if self._reads_flag(port) else projected

    def moves(self, port: str) -> bool:
        return port != "q"

    def mix(self, projected: Tensor, port: str, heads: Tensor | slice = ALL) -> Tensor:
        z = self.mixing.forward(projected[..., : self.real.weights.d_head], port, heads)
        return z.addcmul_(projected[..., -1:], self.mixing.z_per_flag[:, :, heads]) if self._reads_flag(port) else z

    def step_back(self, gz: Tensor, port: str) -> Tensor:
        g = self.projections[port].back(self.mixing.back(gz, port))
        return self._flag_back(g, gz, port, ALL, lambda by_head: by_head.sum(-1))

    def write(self, z: Tensor) -> Tensor:
        return self.out(times(z.flatten(-2), self.real.weights.o.weight))

    def write_back(self, g: Tensor) -> Tensor:
        W_O = self.real.weights.o.weight
        gz = where_nonzero(self.out.back(g), W_O.shape[1], lambda rows, _: times(rows, W_O.T))
        return gz.unflatten(-1, (len(self.members), -1))

    def write_metric(self) -> Tensor:
        W_O = self.real.W_O.to(self.mixing.v)
        return W_O.mT @ W_O

    def step_each(self, x: Tensor, port: str, units: Tensor) -> Tensor:
        projected = self.projections[port].each(x[..., :-1] if self.slots.flagged else x, units)
        if self._reads_flag(port):
            projected = _with_flag(projected, x[..., -1:].movedim(0, 2))
        parts = [self.mix(part, port, heads) for part, heads in self._in_chunks(projected, units)]
        return joined(parts, 3)[0].movedim(2, 0)

    def step_back_each(self, gz: Tensor, port: str, units: Tensor) -> Tensor:
        gz = gz.movedim(0, 2)[None]  # each vector stands where a head would
        parts = [self.mixing.back(part, port, heads) for part, heads in self._in_chunks(gz, units)]
        g = self.projections[port].back_each(joined(parts, 3), units)
        return self._flag_back(g, gz, port, units, lambda by_head: by_head[0].movedim(2, 0))

    def write_each(self, z: Tensor, units: Tensor) -> Tensor:
        return self.out(times_each(z, self.real.W_O, units))

    def from_position(self, first: int) -> "AttentionMap":
        later = copy(self)
        later.mixing = self.mixing.from_position(first)
        later.norm, later.out_norm = self.norm.from_position(first), self.out_norm.from_position(first)
        later.read = _keeping_flag(later.norm) if self.slots.flagged else later.norm
        later.out = writing(later.out_norm, self.slots)
        later.projections = {port: projection.from_position(first) for port, projection in self.projections.items()}
        return later

    def constant(self) -> Tensor:
        """What the layer writes when the stream is zero. A's rows sum to 1, so a constant value passes unchanged."""
        return self.out_norm.affine(affine(self.real.weights.o, self.port_constant("v").flatten(-2)))

    def port_constant(self, port: str) -> Tensor:
        """[batch, pos, head, d_head]: what the biases alone put into a port."""
        zero = self.mixing.v.new_zeros(len(self.mixing.v), self.slots.width, self.real.W_O.shape[1])
        return self.projections[port].constant(self.norm.affine(zero))

    def _in_chunks(self, x: Tensor, heads: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Each vector takes a copy of its head's pattern and values, so only so many go at once."""
        batch, keys, _, d_head = self.mixing.v.shape
        size = max(1, MAX_SCORES // (batch * keys * (min(BAND, self.slots.width) + d_head)))
        return list(zip(x.split(size, 3), heads.split(size), strict=True))

    # What follows is for unequal pairs alone.

    def _moved(self, cache: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        """The parts of Δq in the tail, and of Δk at all slots, that are due to the runs' different position ids."""
        real, slots, moved = self.real, self.slots, {}
        for port in "qk":
            moved[port] = torch.zeros_like(cache[port][0])
            if real.weights.rotary is not None:
                moved[port] = slots.rotary(real.weights.rotary).change()(cache[f"unplaced {port}"].mean(0))
            if slots.shortformer is not None:
                moved[port] = real.project_positions(slots.shortformer[0] - slots.shortformer[-1], port)
        return moved["q"][:, slots.start :], moved["k"]

    def _reads_flag(self, port: str) -> bool:
        return self.slots.flagged and port == "k"

    def _flag_back(
        self, g: Tensor, gz: Tensor, port: str, heads: Tensor | slice, gather: Callable[[Tensor], Tensor]
    ) -> Tensor:
        """g with its coordinate for the flag. `gather` turns [n, batch, pos, head] into g's [n, batch, pos]."""
        if not self._reads_flag(port):
            return F.pad(g, (0, 1)) if self.slots.flagged else g
        return torch.cat([g, gather(torch.linalg.vecdot(gz, self.mixing.z_per_flag[:, :, heads]))[..., None]], -1)


def _keeping_flag(norm: NormMap) -> Transposable:
    return Transposable(
        lambda x: torch.cat([norm(x[..., :-1]), x[..., -1:]], -1),
        lambda g: torch.cat([norm.back(g[..., :-1]), g[..., -1:]], -1),
    )


def _with_flag(x: Tensor, flag: Tensor) -> Tensor:
    return torch.cat([x, flag.expand(*x.shape[:-1], 1)], -1)
