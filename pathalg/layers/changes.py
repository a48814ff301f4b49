"""The sources of a run whose baseline is another model.

With f the prompt's model's layer and g the baseline's, on the two runs' streams x and x′,

    f(x) − g(x′) = [f(x) − f(x′)] + [f(x′) − g(x′)]

The first part is what f's linear map gives, as in any run. The second is a source, which is zero where the models
agree. In a patch, the paths from such a source get g in place of f, on whatever input the patch gives that layer.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from pathalg.errors import PathalgError
from pathalg.layers.ablation import by_unit
from pathalg.layers.contract import Cache, Layer, Linearised, Sources, padded_to
from pathalg.layers.counterparts import Described, counterparts
from pathalg.layers.members import Listed
from pathalg.layers.network import Network, Norm
from pathalg.layers.norm import normalise
from pathalg.layers.slots import Slots
from pathalg.layers.transformer import Embedded, Visitor
from pathalg.model.changes import change_in, stream_changes
from pathalg.model.nodes import EMBEDDING_CHANGE, OUTPUT_CHANGE, Node
from pathalg.model.rules import CONTRAST

# Gives z [n, batch, pos, unit, d] of a layer that has the inputs of the stage's layer with this number.
Compute = Callable[[int, Linearised], Tensor]


class Change(Sources):
    """Some sources, with `vectors` [unit, batch, pos, d_model]. `gaps` [unit, batch, pos] is the size of what differs
    in each, as a share of all that its layer writes."""

    def __init__(self, nodes: Sequence[Node], vectors: Tensor, gaps: Tensor) -> None:
        self.members, self.vectors, self.gaps = Listed(tuple(nodes)), vectors, gaps

    def read(self, g: Tensor) -> Tensor:
        return torch.einsum("nbtd,ubtd->nbtu", g, self.vectors)

    def write(self, weights: Tensor) -> Tensor:
        weights = weights.to(self.vectors).expand(*weights.shape[:-3], *self.vectors.shape[1:3], len(self.members))
        return torch.einsum("...btu,ubtd->...btd", weights, self.vectors)

    def each(self, units: Tensor) -> Tensor:
        return self.vectors[units]

    def alters(self, share: Tensor) -> bool:
        return bool(share.any())

    def applied(self, x: Tensor, share: Tensor, entering: Tensor, compute: Compute) -> Tensor:
        """The streams x [n, batch, pos, d_model] after this stage, with the baseline's model in place of the prompt's
        where `share` [n, batch, pos, unit] is 1. `entering` is what the stage's skip brought."""
        return x - self.write(share)


class _Theirs:
    """A layer of the baseline's model, and the packed streams that it has run on."""

    def __init__(self, described: Described, slots: Slots, x: Tensor) -> None:
        self.layer, self.slots, self.x = described[1].build(described[0], slots), slots, x

    def forward(self) -> Cache:
        return self.layer.forward(self.x, self.slots)

    @cached_property
    def part(self) -> Linearised:
        """Only a patch needs it, and needs no maps."""
        return replace(self.layer.linearise(self.forward(), self.slots, CONTRAST, ()), blocks=[], carry=None)


class _Onward:
    """Some stages of the baseline's model, and then a norm, as a function of the stream. `out` is that of x."""

    def __init__(self, stages: list[list[Described]], norm: Norm[Tensor] | None, slots: Slots, x: Tensor) -> None:
        self.stages: list[list[_Theirs]] = []
        self.norm, self.width = norm, x.shape[-1]
        for stage in stages:
            self.stages.append([_Theirs(described, slots, x) for described in stage])
            outs = [theirs.forward().out for theirs in self.stages[-1]]
            x = outs[0] if stage[0][0].carries else sum(outs, x)
        self.out = normalise(norm, x)

    def __call__(self, x: Tensor) -> Tensor:
        """Any position flag is passed on."""
        flag = x[..., self.width :]
        for stage in self.stages:
            outs = [theirs.layer.write(theirs.part.compute(x)) for theirs in stage]
            x = torch.cat([outs[0] if stage[0].layer.shape.carries else sum(outs, x[..., : self.width]), flag], -1)
        return torch.cat([normalise(self.norm, x[..., : self.width]), flag], -1)


class LayerChange(Change):
    """Heads share their layer's bias equally. Where a norm follows their sum, each head has the mean of what swapping
    it alone does in the two models, and the heads that differ share what that leaves over."""

    part: Linearised  # the prompt's model's, once it is linearised

    def __init__(self, number: int, cache: Cache, theirs: _Theirs | None, units: list[int], slots: Slots) -> None:
        self.number, self.ours, self.theirs, self.units = number, cache.layer, theirs, units
        other = None if theirs is None else theirs.forward()
        out = slots.unpack(cache.out)[-1:]
        whole = out if other is None else out - slots.unpack(other.out)[-1:]
        z = [by_unit(each, slots)[-1:] for each in (cache, other) if each is not None]
        branch, differences = self._branches(*z)
        gaps = _relative(differences[:, 0], branch[0])
        vectors = differences[:, 0]
        if self._finishes:
            alone = torch.eye(len(units), dtype=out.dtype, device=out.device)[:, None, None]
            vectors = (self._lost(branch, differences, alone) + whole - self._lost(branch, differences, 1 - alone)) / 2
            in_the_norm = _relative(self._lost(branch, 0 * differences, alone.sum(0)[None]), out[0])
            gaps = gaps.maximum(in_the_norm) if len(units) == self.ours.shape.n_units else gaps
        vectors = vectors + (whole - vectors.sum(0)) / len(units)
        nodes = [change_in(self.ours.shape.nodes[unit]) for unit in units]
        super().__init__(nodes, vectors, gaps.minimum(_relative(whole, out[0]).amax() * len(units)))

    def applied(self, x: Tensor, share: Tensor, entering: Tensor, compute: Compute) -> Tensor:
        def units_of(part: Linearised) -> Tensor:
            z = compute(self.number, part)
            return z if self._of_heads else part.component.write(z)[..., None, :]

        parts = [self.part] if self.theirs is None else [self.part, self.theirs.part]
        return x - padded_to(self._lost(*self._branches(*map(units_of, parts)), share), x.shape[-1])

    @property
    def _of_heads(self) -> bool:
        return self.ours.shape.kind.role == "head"

    @property
    def _finishes(self) -> bool:
        layers = [self.ours] if self.theirs is None else [self.ours, self.theirs.layer]
        return self._of_heads and any(layer.after_branch is not None for layer in layers)

    def _branches(self, ours: Tensor, theirs: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """From `by_unit` of each model: the sum of our units, and [unit, n, ...], what each writes more than theirs."""

        def each(layer: Layer, z: Tensor) -> Tensor:
            return layer.branch_each(z) if self._of_heads else z.movedim(-2, 0)

        own = each(self.ours, ours)
        differences = own if self.theirs is None or theirs is None else own - each(self.theirs.layer, theirs)
        return own.sum(0), differences[self.units]

    def _lost(self, branch: Tensor, differences: Tensor, share: Tensor) -> Tensor:
        """Our layer's output, less what it is with a share of each unit taken from the baseline's model."""
        lost = (differences * share.movedim(-1, 0)[..., None]).sum(0)
        if not self._finishes:
            return lost
        ours, theirs = (
            (layer and layer.after_branch) or (lambda x: x) for layer in (self.ours, self.theirs and self.theirs.layer)
        )
        return ours(branch) - torch.lerp(ours(branch - lost), theirs(branch - lost), share.mean(-1, keepdim=True))


class StreamChange(Change):
    """After an ordinary stage, or in place of a carry, which is then the stage's one layer."""

    def __init__(self, node: Node, x: Tensor, onward: _Onward, replaces_carry: bool, slots: Slots) -> None:
        ours, theirs = (slots.unpack(each)[-1:] for each in (x, onward.out))
        super().__init__([node], ours - theirs, _relative(ours - theirs, ours[0]))
        self.onward, self.replaces_carry = onward, replaces_carry

    def applied(self, x: Tensor, share: Tensor, entering: Tensor, compute: Compute) -> Tensor:
        return torch.lerp(x, self.onward(entering if self.replaces_carry else x), share)


class OutputChange(Change):
    """Its value lies in the logits, which no stream can hold. So the last stream gets further channels: what the
    baseline's model would read its logits from, and the share of them to take. `transformer.logits` reads those."""

    def __init__(self, onward: _Onward, d_model: int) -> None:
        self.members, self.onward, self.d_model = Listed((OUTPUT_CHANGE,)), onward, d_model

    def alters(self, share: Tensor) -> bool:
        return True

    def applied(self, x: Tensor, share: Tensor, entering: Tensor, compute: Compute) -> Tensor:
        return self.joined(x, self.onward(x), share)

    def joined(self, x: Tensor, theirs: Tensor, share: Tensor) -> Tensor:
        return torch.cat([x, theirs[..., : self.d_model], share.expand(*x.shape[:-1], 1)], -1)


def _relative(differences: Tensor, whole: Tensor) -> Tensor:
    return differences.norm(dim=-1) / whole.norm(dim=-1).clamp(min=torch.finfo(whole.dtype).tiny)


def their_output(ours: Network[Tensor], theirs: Network[Tensor]) -> Network[Tensor]:
    """Where a carry holds our final norm, theirs stands against that carry, and only their unembedding is left."""
    return replace(theirs, norm=None) if _ends_in_carry(ours) else theirs


def _ends_in_carry(network: Network[Tensor]) -> bool:
    return any(stage[0][0].carries for stage in network.stages()[-1:])


class Divergence:
    """A forward pass of the prompt's model that keeps its last run on the course that the baseline's model takes, and
    finds the `wanted` changes on the way. `found` gets those of the embeddings, and then of each stage."""

    def __init__(
        self,
        ours: Network[Tensor],
        theirs: Network[Tensor],
        wanted: Collection[Node],
        their_start: Embedded,
        found: Callable[[list[Change]], None],
    ) -> None:
        self.ours, self.theirs, self.wanted, self.their_start, self.found = ours, theirs, wanted, their_start, found
        self.counterparts, self.final = counterparts(ours, theirs)
        self.in_stream = stream_changes(ours.shape(""))

    def forward(self, embedded: Embedded, visit: Visitor = lambda caches: None) -> Tensor:
        """The last stream, as a packed row."""
        slots = self.slots = embedded.slots
        x, changes = slots.pack(embedded.tok + embedded.pos), []
        if EMBEDDING_CHANGE in self.wanted:
            ours, theirs = ((each.tok + each.pos)[-1:] for each in (embedded, self.their_start))
            changes.append(Change([EMBEDDING_CHANGE], ours - theirs, _relative(ours - theirs, ours[0])))
            x = self._less(x, changes[0])
        self.found(changes)
        for n, stage in enumerate(self.ours.stages()):
            visit(caches := [sublayer.build(shape, slots).forward(x, slots) for shape, sublayer in stage])
            x = self._after_stage(n, caches)
        if not bool(x.square().sum(-1).isfinite().all()):
            raise PathalgError("one of the two models overflows on this input: check the weights, or use float64")
        return x

    def _after_stage(self, n: int, caches: list[Cache]) -> Tensor:
        counterpart, node, slots = self.counterparts[n], self.in_stream[n], self.their_start.slots
        carries = caches[0].layer.shape.carries
        x = caches[0].out if carries else sum((cache.out for cache in caches), caches[0].x)
        changes: list[Change] = []
        for number, (cache, described) in enumerate(zip(caches, counterpart.layers, strict=True)):
            if units := [i for i, unit in enumerate(cache.layer.shape.nodes) if change_in(unit) in self.wanted]:
                theirs = None if described is None else _Theirs(described, slots, cache.x)
                changes.append(LayerChange(number, cache, theirs, units, self.slots))
                x = self._less(x, changes[-1])
        if node is not None and node in self.wanted:
            last = carries and n + 1 == len(self.counterparts)
            stages, norm = counterpart.onward + self.final * last, self.theirs.norm if last else None
            onward = _Onward(stages, norm, slots, caches[0].x if carries else x)
            changes.append(StreamChange(node, x, onward, carries, self.slots))
            x = self._less(x, changes[-1])
        self.found(changes)
        return x

    def output(self, x: Tensor) -> OutputChange:
        """For the last packed stream."""
        stages = [] if _ends_in_carry(self.ours) else self.final
        return OutputChange(_Onward(stages, None, self.their_start.slots, x), self.ours.d_model)

    def _less(self, x: Tensor, change: Change) -> Tensor:
        *others, last = self.slots.unpack(x)
        return self.slots.pack(torch.stack([*others, last - change.vectors.sum(0)]))
