"""A dictionary as a way to split a map, never to replace it.

A transcoder splits its MLP's map, an autoencoder on an MLP's output splits the same map after the fact, and one on the
stream splits the identity. A feature's step is v -> (Δf / Δz) ⟨v, encoder⟩ decoder, and `rest` is the whole map less
all the features. So paths add up whatever the dictionary misses.
"""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from pathalg.layers.contract import (
    IDENTITY,
    Component,
    Linearised,
    LinearLayer,
    LinearMap,
    Transposable,
    reading,
    writing,
)
from pathalg.layers.encoder import decoder_rows, encode, encoder_rows, output_scale, reconstruct
from pathalg.layers.members import Listed, Numbered
from pathalg.layers.mlp import Mlp, MlpMap
from pathalg.layers.norm import centred, normalise
from pathalg.layers.products import times
from pathalg.layers.slots import Slots
from pathalg.model.dictionary import Dictionary
from pathalg.model.kinds import DICTIONARY, FEATURE
from pathalg.model.nodes import REST, Node

MAX_SLOPE = 2.0  # a threshold or a top-k can move f far while z barely moves; the excess stays in `rest`


class Features(Component):
    """The real thing, for patching. z is every feature's activation, and then the coordinates of the rest."""

    def __init__(self, dictionary: Dictionary[Tensor], mlp: Mlp | None, flagged: bool) -> None:
        self.dictionary, self.mlp, self.layer = dictionary, mlp, dictionary.layer
        self.d_model = dictionary.W_dec.shape[1]
        self.first = (Node(DICTIONARY, self.layer) if mlp is None else mlp.members[0]).part(FEATURE, 0)
        rest = torch.full((self.d_model + (flagged and mlp is None),), REST)
        self.members = Numbered(self.first, torch.cat([torch.arange(dictionary.n_features), rest]))

    def encoded(self, x: Tensor, rebuilt: Tensor) -> Tensor:
        """What the encoder is given, from the stream and from what the dictionary stands for."""
        if self.mlp is None or self.dictionary.site != "transcoder":
            return rebuilt[..., : self.d_model]
        norm = None if self.dictionary.reads == "stream" else self.mlp.weights.norm
        if norm is not None and self.dictionary.reads == "normalised":
            norm = replace(norm, gain=None, bias=None)
        return normalise(norm, x[..., : self.d_model])

    def read(self, x: Tensor, port: str, slots: Slots) -> Tensor:
        rebuilt = x
        if self.mlp is not None:
            rebuilt = self.mlp.branch(x[..., : self.d_model])
            rebuilt = rebuilt if self.dictionary.before_out_norm else normalise(self.mlp.weights.out_norm, rebuilt)
        given = self.encoded(x, rebuilt)
        f = encode(self.dictionary, given) * output_scale(self.dictionary, given)
        return torch.cat([f, rebuilt - self._decoded(f, rebuilt.shape[-1])], -1)[..., None]

    def write(self, z: Tensor) -> Tensor:
        f, rest = z[..., : self.dictionary.n_features, 0], z[..., self.dictionary.n_features :, 0]
        out = rest + self._decoded(f, rest.shape[-1])
        return normalise(self.mlp.weights.out_norm, out) if self.mlp and self.dictionary.before_out_norm else out

    def _decoded(self, f: Tensor, width: int) -> Tensor:
        firing = f.flatten(0, -2).any(0).nonzero()[:, 0]
        return F.pad(f[..., firing] @ decoder_rows(self.dictionary, firing, f), (0, width - self.d_model))


def split_stream(dictionary: Dictionary[Tensor], stream: Tensor, slots: Slots) -> Linearised:
    """For the stream [run, batch, pos, d_model] at the site, with its position flag if it has one."""
    real = Features(dictionary, None, slots.flagged)
    features = FeatureMap(real, stream, stream, reading(IDENTITY, slots), IDENTITY, slots)
    return Linearised(real, slots, stream, stream, [features, RestMap(features, IDENTITY, IDENTITY)])


def split_mlp(dictionary: Dictionary[Tensor], whole: Linearised) -> Linearised:
    (mlp,), slots = whole.blocks, whole.slots
    assert isinstance(mlp, MlpMap)
    early = dictionary.before_out_norm
    before, after = (IDENTITY, mlp.out_norm) if early else (mlp.out_norm, IDENTITY)
    rebuilt_map = Transposable(
        lambda x: before(mlp.step(mlp.read(x), "")[..., 0, :]),
        lambda g: mlp.read.back(mlp.step_back(before.back(g)[..., None, :], "")),
    )
    norms: dict[str, LinearMap] = {"stream": IDENTITY, "normalised": replace(mlp.norm, gain=None), "mlp_in": mlp.norm}
    encoded_map = reading(norms[dictionary.reads], slots) if dictionary.site == "transcoder" else rebuilt_map
    real, rebuilt = Features(dictionary, mlp.real, slots.flagged), whole.z[..., 0, :] if early else whole.out
    features = FeatureMap(real, whole.x, rebuilt, encoded_map, after, slots)
    blocks = [features, RestMap(features, rebuilt_map, writing(after, slots))]
    return replace(whole, component=real, blocks=blocks, recorded_z=None)


class FeatureMap(LinearLayer):
    """Its units are the features that fire in either run."""

    def __init__(
        self, real: Features, x: Tensor, rebuilt: Tensor, read: LinearMap, after: LinearMap, slots: Slots
    ) -> None:
        dictionary, given = real.dictionary, real.encoded(x, rebuilt)
        self.real, self.read, self.out = real, read, writing(after, slots)
        present = slots.present[:, slots.start :, None]
        activations = encode(dictionary, given) * present
        firing = activations.flatten(0, -2).any(0).nonzero()[:, 0]
        firing = firing if len(firing) else firing.new_zeros(1)
        self.members = Numbered(real.first, firing.cpu())
        self.encoder, self.decoder = encoder_rows(dictionary, firing, x), decoder_rows(dictionary, firing, x)
        if (dictionary.centred and dictionary.site != "transcoder") or dictionary.normalisation == "layer_norm":
            self.encoder = centred(self.encoder)

        f = activations[..., firing] * output_scale(dictionary, given)
        d_f, d_z = f[0] - f[1], times(given[0] - given[1], self.encoder)
        # Where z has not moved beyond rounding, the slope is that of the activation itself: 1 while it fires.
        still = d_z.abs() <= 64 * torch.finfo(f.dtype).eps * f.abs().amax(0)
        self.slope = torch.where(still, (f != 0).all(0).to(f), d_f / d_z).clamp_(-MAX_SLOPE, MAX_SLOPE)

        wanted = rebuilt[..., : real.d_model]
        wanted = centred(wanted) if dictionary.centred else wanted
        missed = (reconstruct(dictionary, given, activations) - wanted).square().sum(-1)
        self.error = missed / wanted.square().sum(-1).clamp(min=torch.finfo(f.dtype).tiny)  # [run, batch, pos]
        self.n_firing = (f != 0).sum(-1)

    def project(self, x: Tensor, port: str) -> Tensor:
        return times(x, self.encoder).mul_(self.slope)[..., None]

    def step_back(self, gz: Tensor, port: str) -> Tensor:
        return (gz[..., 0] * self.slope) @ self.encoder

    def write(self, z: Tensor) -> Tensor:
        return self.out(z[..., 0] @ self.decoder)

    def write_back(self, g: Tensor) -> Tensor:
        return times(self.out.back(g), self.decoder)[..., None]

    def step_each(self, x: Tensor, port: str, units: Tensor) -> Tensor:
        return torch.linalg.vecdot(x, self.encoder[units, None, None])[..., None] * self._slopes(units)

    def step_back_each(self, gz: Tensor, port: str, units: Tensor) -> Tensor:
        return gz * self._slopes(units) * self.encoder[units, None, None]

    def write_each(self, z: Tensor, units: Tensor) -> Tensor:
        return self.out(z * self.decoder[units, None, None])

    def _slopes(self, units: Tensor) -> Tensor:
        return self.slope[..., units].movedim(-1, 0)[..., None]


class RestMap(LinearLayer):
    """The map that the dictionary stands for, less all its features."""

    def __init__(self, features: FeatureMap, rebuilt: LinearMap, out: LinearMap) -> None:
        self.features, self.rebuilt, self.read, self.out = features, rebuilt, IDENTITY, out
        self.members = Listed((replace(features.real.first, index=REST),))

    def project(self, x: Tensor, port: str) -> Tensor:
        features, whole = self.features, self.rebuilt(x)
        given = whole if features.read is self.rebuilt else features.read(x)
        explained = features.project(given, "")[..., 0] @ features.decoder
        return (whole - F.pad(explained, (0, whole.shape[-1] - explained.shape[-1])))[..., None, :]

    def step_back(self, gz: Tensor, port: str) -> Tensor:
        features, g = self.features, gz[..., 0, :]
        explained = features.step_back(times(g[..., : features.real.d_model], features.decoder)[..., None], "")
        if features.read is self.rebuilt:
            return self.rebuilt.back(g - explained)
        return self.rebuilt.back(g) - features.read.back(explained)

    def write(self, z: Tensor) -> Tensor:
        return self.out(z[..., 0, :])

    def write_back(self, g: Tensor) -> Tensor:
        return self.out.back(g)[..., None, :]
