"""An MLP: the real thing, and its linear map, whole or neuron by neuron.

    out = W_out φ(W_in x),   or if it is gated,   out = W_out (φ(W_gate x) ⊙ W_in x)

Either way the map is W_out Σ slope ⊙ (W x). A plain MLP's slope is Δφ/Δz, or φ(z)/z with no baseline. A gated one
has the slope φ̄ on W_in, and with a baseline a second term, for W_gate, by the product rule.
"""

from collections.abc import Collection
from dataclasses import replace
from itertools import product

import torch
from torch import Tensor

from pathalg.layers.contract import (
    VECTORS_AT_ONCE,
    Cache,
    Component,
    Layer,
    Linearised,
    LinearLayer,
    Sources,
    reading,
    where_nonzero,
    writing,
)
from pathalg.layers.members import Numbered
from pathalg.layers.network import FeedForward
from pathalg.layers.norm import NormMap, normalise
from pathalg.layers.patterns import joined
from pathalg.layers.products import affine, rows_of, times
from pathalg.layers.secants import ACTIVATIONS, secant
from pathalg.layers.slots import Slots
from pathalg.model.graph import Split
from pathalg.model.kinds import NEURON
from pathalg.model.nodes import REST, Node
from pathalg.model.rules import Rule
from pathalg.model.shape import LayerShape

IN_CACHE = 2**16  # numbers
WORTH_A_MATRIX = 0.6  # vectors at a position, for each dimension of the stream


class Mlp(Layer):
    """A pass has the packed tensor `activations` [batch, pos, d_mlp]. Its others are for the linear map."""

    def __init__(self, shape: LayerShape, weights: FeedForward[Tensor]) -> None:
        super().__init__(shape)
        self.weights, self.phi = weights, ACTIVATIONS[weights.activation]

    def hidden(self, x: Tensor) -> dict[str, Tensor]:
        normed = normalise(self.weights.norm, x)
        up = affine(self.weights.up, normed)
        if self.weights.gate is None:
            return {"up": up, "activations": self.phi(up)}
        gate = affine(self.weights.gate, normed)
        return {"up": up, "gate": gate, "activations": self.phi(gate) * up}

    def branch(self, x: Tensor) -> Tensor:
        """The output, before any norm on it."""
        return affine(self.weights.down, self.hidden(x)["activations"])

    def forward(self, x: Tensor, slots: Slots) -> Cache:
        tensors = self.hidden(x)
        tensors["branch"] = affine(self.weights.down, tensors["activations"])
        return Cache(self, x, normalise(self.weights.out_norm, tensors["branch"]), tensors)

    def read(self, x: Tensor, port: str, slots: Slots) -> Tensor:
        return self.branch(x[..., :-1] if slots.flagged else x)[..., None, :]

    def write(self, z: Tensor) -> Tensor:
        return normalise(self.weights.out_norm, z[..., 0, :])

    def linearise(self, cache: Cache, slots: Slots, rule: Rule, sources: Collection[Node]) -> Linearised:
        x, branch, out = (slots.tail(t) for t in (cache.x, cache.tensors["branch"], cache.out))
        out_norm = NormMap.at(self.weights.out_norm, branch, rule)
        linearised = Linearised(self, slots, x, out, [], recorded_z=branch[..., None, :])
        if not rule.mlps_are_steps:
            activations = slots.tail(cache.tensors["activations"])[0]
            return replace(linearised, sources=[RecordedOutput(self, out[0], activations, out_norm)])
        norm, bias = NormMap.at(self.weights.norm, x, rule), self.shape.bias
        block = MlpMap(self, norm, self._slopes(cache, slots, rule), out_norm, slots)
        return replace(linearised, blocks=[block], sources=[Sources(bias, block.constant())] if bias in sources else [])

    def split(self, whole: Linearised, split: Split) -> Linearised:
        if ("m", self.layer) not in split:
            return whole
        blocks: list[LinearLayer] = [NeuronMap(block) for block in whole.blocks if isinstance(block, MlpMap)]
        sources = [source.split(split) for source in whole.sources]
        return replace(whole, component=Neurons(self), blocks=blocks, sources=sources, recorded_z=None)

    def neurons(self) -> Numbered:
        return Numbered(self.members[0].part(NEURON, 0), torch.arange(len(self.weights.up.weight)))

    def _slopes(self, cache: Cache, slots: Slots, rule: Rule) -> list[tuple[Tensor, Tensor]]:
        """Each input matrix, with its slope [batch, pos, d_mlp]."""
        W_in, up = self.weights.up.weight, slots.tail(cache.tensors["up"])
        if self.weights.gate is None:
            # φ(0) is 0, so one run's φ(z)/z is the secant from zero.
            return [(W_in, self._secant(up[0], up[1] if rule.uses_baseline else torch.zeros_like(up[0])))]
        gate = slots.tail(cache.tensors["gate"])
        slopes = [(W_in, self.phi(gate).mean(0))]
        if rule.uses_baseline:
            slopes.append((self.weights.gate.weight, up.mean(0) * self._secant(gate[0], gate[1])))
        return slopes

    def _secant(self, a: Tensor, b: Tensor) -> Tensor:
        """A secant is a dozen passes over its input, so that is taken in parts that stay in the processor's cache."""
        parts = zip(a.flatten().split(IN_CACHE), b.flatten().split(IN_CACHE), strict=True)
        return torch.cat([secant(self.phi, *part) for part in parts]).view(a.shape)


class MlpMap(LinearLayer):
    def __init__(
        self, real: Mlp, norm: NormMap, slopes: list[tuple[Tensor, Tensor]], out_norm: NormMap, slots: Slots
    ) -> None:
        self.real, self.members, self.slopes, self.slots = real, real.members, slopes, slots
        self.norm, self.out_norm, self.W_out = norm, out_norm, real.weights.down.weight
        self.read, self.out = reading(norm, slots), writing(out_norm, slots)

    def hidden(self, x: Tensor) -> Tensor:
        first, *others = (times(x, W).mul_(slope) for W, slope in self.slopes)
        return sum(others, first)

    def hidden_back(self, g_hidden: Tensor, places: Tensor) -> Tensor:
        """For covectors [n, d_mlp] at the given places of the flattened [batch, pos]."""
        first, *others = (times(s.flatten(0, 1).index_select(0, places).mul_(g_hidden), W.T) for W, s in self.slopes)
        return sum(others, first)

    def project(self, x: Tensor, port: str) -> Tensor:
        if len(x) >= WORTH_A_MATRIX * x.shape[-1]:
            return self._by_matrices(x, back=False)[..., None, :]
        parts = x.split(max(1, 2 * VECTORS_AT_ONCE // (x.shape[1] * x.shape[2])))
        return joined([times(self.hidden(part), self.W_out) for part in parts], 0)[..., None, :]

    def step_back(self, gz: Tensor, port: str) -> Tensor:
        g = gz[..., 0, :]
        many = WORTH_A_MATRIX * g.shape[-1]
        if len(g) >= many and g.any(-1).sum() >= many * g.shape[1] * g.shape[2]:
            return self._by_matrices(g, back=True)
        return where_nonzero(g, g.shape[-1], lambda rows, places: self.hidden_back(times(rows, self.W_out.T), places))

    def write(self, z: Tensor) -> Tensor:
        return self.out(z[..., 0, :])

    def write_back(self, g: Tensor) -> Tensor:
        return self.out.back(g)[..., None, :]

    def from_position(self, first: int) -> "MlpMap":
        slopes = [(W, slope[:, first:].contiguous()) for W, slope in self.slopes]
        return MlpMap(self.real, self.norm.from_position(first), slopes, self.out_norm.from_position(first), self.slots)

    def constant(self) -> Tensor:
        """What the MLP writes when the stream is zero."""
        W_in, slope = self.slopes[0]
        normed = self.norm.affine(slope.new_zeros(*slope.shape[:2], W_in.shape[1]))
        return self.out_norm.affine(affine(self.real.weights.down, affine(self.real.weights.up, normed) * slope))

    def _by_matrices(self, x: Tensor, back: bool) -> Tensor:
        """For many vectors: form each position's d_model × d_model matrix, and apply that."""
        result = torch.empty_like(x)
        for b, at in product(*map(range, x.shape[1:3])):
            first, *others = (W.to(x).T * slope[b, at] for W, slope in self.slopes)
            matrix = times(self.W_out.to(x), sum(others, first))
            result[:, b, at] = times(x[:, b, at], matrix.T if back else matrix)
        return result


class Neurons(Component):
    """The same MLP, where z is its activations."""

    def __init__(self, mlp: Mlp) -> None:
        self.mlp, self.layer, self.members = mlp, mlp.layer, mlp.neurons()

    def read(self, x: Tensor, port: str, slots: Slots) -> Tensor:
        return self.mlp.hidden(x[..., : len(self.mlp.weights.down.weight)])["activations"][..., None]

    def write(self, z: Tensor) -> Tensor:
        return normalise(self.mlp.weights.out_norm, affine(self.mlp.weights.down, z[..., 0]))


class NeuronMap(LinearLayer):
    """The same map, as a sum over neurons: units of one dimension each."""

    def __init__(self, whole: MlpMap) -> None:
        self.whole, self.read = whole, whole.read
        self.members = whole.real.neurons()

    def project(self, x: Tensor, port: str) -> Tensor:
        return self.whole.hidden(x)[..., None]

    def step_back(self, gz: Tensor, port: str) -> Tensor:
        return where_nonzero(gz[..., 0], len(self.whole.W_out), self.whole.hidden_back)

    def write(self, z: Tensor) -> Tensor:
        return self.whole.out(times(z[..., 0], self.whole.W_out))

    def write_back(self, g: Tensor) -> Tensor:
        W_out = self.whole.W_out
        return where_nonzero(self.whole.out.back(g), W_out.shape[1], lambda rows, _: times(rows, W_out.T))[..., None]

    def step_each(self, x: Tensor, port: str, units: Tensor) -> Tensor:
        first, *others = (torch.linalg.vecdot(x, W)[..., None] * slope for W, slope in self._of(units, x))
        return sum(others, first)

    def step_back_each(self, gz: Tensor, port: str, units: Tensor) -> Tensor:
        first, *others = (gz * slope * W for W, slope in self._of(units, gz))
        return sum(others, first)

    def write_each(self, z: Tensor, units: Tensor) -> Tensor:
        return self.whole.out(z * rows_of(self.whole.W_out.T, units, z)[:, None, None])

    def from_position(self, first: int) -> "NeuronMap":
        return NeuronMap(self.whole.from_position(first))

    def _of(self, units: Tensor, like: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Each neuron's input weights [n, 1, 1, d_model] and slope [n, batch, pos, 1]."""
        return [
            (rows_of(W, units, like)[:, None, None], slope[..., units].movedim(-1, 0)[..., None])
            for W, slope in self.whole.slopes
        ]


class RecordedOutput(Sources):
    """Where MLPs are not steps, what one wrote is a source."""

    def __init__(self, real: Mlp, out: Tensor, activations: Tensor, out_norm: NormMap) -> None:
        super().__init__(real.members[0], out)
        self.real, self.activations, self.out_norm = real, activations, out_norm

    def split(self, split: Split) -> Sources:
        return RecordedNeurons(self)


class RecordedNeurons(Sources):
    """Each neuron's activation times its output weights. The output's bias is one more, which is always 1."""

    def __init__(self, whole: RecordedOutput) -> None:
        down, neurons = whole.real.weights.down, whole.real.neurons()
        self.W_out, self.activations, self.out_norm = down.weight, whole.activations, whole.out_norm
        self.members = neurons
        if down.bias is not None:
            self.W_out = torch.cat([down.weight.to(down.bias), down.bias[:, None]], 1)
            self.activations = torch.cat([self.activations, torch.ones_like(self.activations[..., :1])], -1)
            self.members = replace(neurons, indices=torch.cat([neurons.indices, torch.tensor([REST])]))

    def read(self, g: Tensor) -> Tensor:
        return times(self.out_norm.back(g), self.W_out.T).mul_(self.activations)

    def write(self, weights: Tensor) -> Tensor:
        return self.out_norm(times(weights * self.activations, self.W_out))

    def each(self, units: Tensor) -> Tensor:
        activations = self.activations[..., units].movedim(-1, 0)[..., None]
        return self.out_norm(activations * rows_of(self.W_out.T, units, activations)[:, None, None])
