"""A kind of layer that the package has never heard of: a short causal convolution, in two groups of channels.

It says what it is, and gives its forward pass and its forward map. Everything else is the package's defaults.
"""

from dataclasses import dataclass, replace
from functools import cache

import hooks
import pytest
import slow
import tiny
import torch
import torch.nn.functional as F

import pathalg as pa
from pathalg.layers import network
from pathalg.layers.contract import LinearLayer
from pathalg.layers.sequences import InSlots, SequenceLayer
from pathalg.loading.model import Model
from pathalg.model.kinds import Kind
from pathalg.model.shape import LayerShape

CONVOLUTION = Kind("c", "convolution", "layer", "C", numbers=2)
TAPS = torch.randn(3, 2, 24, dtype=torch.float64, generator=torch.Generator().manual_seed(0))  # [lag, group, channel]


def convolved(x):
    """[..., pos, group, channel], from an input for each group."""
    return sum(F.pad(x, (0, 0, 0, 0, lag, 0))[..., : x.shape[-3], :, :] * taps for lag, taps in enumerate(TAPS))


class Convolution(SequenceLayer):
    def combine(self, inputs, sequences):
        return convolved(inputs[""]).square() / 10

    def write(self, z, sequences):
        return z.sum(-2)

    def linear(self, record, rule):
        return ConvolutionMap(self.members, convolved(record.inputs[""]).mean(0) / 5)


class ConvolutionMap(LinearLayer):
    width = 24

    def __init__(self, members, slope):
        self.members, self.slope = members, slope

    def project(self, x, port):
        return convolved(x[..., None, :]) * self.slope

    def write(self, z):
        return z.sum(-2)


class ConvolutionWeights:
    def shape(self, layer, d_model):
        return LayerShape(CONVOLUTION, layer, n_units=2, moving_ports=("",))

    def memory(self, d_model):
        return network.Memory(4 * d_model)

    def build(self, shape, slots):
        return InSlots(Convolution(shape), slots)


@dataclass(frozen=True)
class ConvolutionLayer(network.DecoderLayer):
    @property
    def sublayers(self):
        return ConvolutionWeights(), self.mlp


class WithConvolution(Model):
    """A tiny GPT-2, with the convolution in place of its first heads."""

    def weights(self, dtype=None, device=None):
        weights = tiny.model("gpt2").weights()
        first, second = weights.network.layers
        return replace(weights, network=replace(weights.network, layers=(ConvolutionLayer(None, first.mlp), second)))


@cache
def model():
    return WithConvolution(WithConvolution.weights(None).network.shape("toy"), tiny.model("gpt2").origin)


def own(ids, first_group_from=None):
    """The same model in transformers. The first group may read the stream of other ids."""
    module = hooks.double("gpt2")

    def output_of(ids):
        x = module.transformer.wte(torch.tensor(ids)) + module.transformer.wpe.weight[: len(ids)]
        return convolved(x[:, None]).square() / 10

    written = output_of(first_group_from or ids)[:, 0] + output_of(ids)[:, 1]
    logits = hooks.logits(module, ids, module.transformer.h[0].attn, lambda _: (written[None], None), after=True)
    return float(logits[3] - logits[4])


IDS, OTHER, SHORTER = [5, 9, 3, 7, 11], [5, 2, 3, 8, 11], [5, 2, 7, 11]


def traced(baseline=OTHER):
    return pa.trace(model(), ids=IDS, baseline_ids=baseline, target_id=3, versus_id=4)


def test_it_sums_for_pairs_of_any_lengths_and_with_no_baseline():
    assert pa.evaluate(traced(None)) == pytest.approx(own(IDS), abs=1e-9)
    run = pa.trace(model(), ids=[IDS, IDS, SHORTER], baseline_ids=[OTHER, SHORTER, OTHER[:4]], target_id=3, versus_id=4)
    expected = [own(IDS) - own(OTHER), own(IDS) - own(SHORTER), own(SHORTER) - own(OTHER[:4])]
    assert list(pa.evaluate(run, by="row").groups.values()) == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize("baseline", [OTHER, SHORTER])
@pytest.mark.parametrize("prove", [False, True])
def test_it_ranks_and_proves(baseline, prove):
    run = traced(baseline)
    values = {str(path): value for path, value in slow.values(model(), run).items() if "c0.1" in str(path)}
    hooks.assert_top(pa.rank(run, "through c0.1", top=6, prove=prove), values, 6, 1e-9)


@pytest.mark.parametrize("baseline", [OTHER, SHORTER])
def test_a_wrong_map_is_refused(baseline, monkeypatch):
    monkeypatch.setattr(ConvolutionMap, "write", lambda self, z: 1.01 * z.sum(-2))
    with pytest.raises(pa.PathalgError, match="cannot be exact"):
        traced(baseline)


def test_it_patches():
    assert pa.patch(traced(), "through c0.0").patched == pytest.approx(own(IDS, first_group_from=OTHER), abs=1e-9)
    run = traced()
    assert pa.patch(run, pa.circuit(run, edges=10**6)).patched == pytest.approx(own(OTHER), abs=1e-9)


def test_it_prints_and_draws():
    paths = pa.expand(model(), "c0.1 m0", rule="contrast")
    assert [str(path) for path in paths] == ["tok c0.1 m0"]
    assert "C" in str(paths.expr)
    assert "c0.1" in pa.render(pa.rank(traced(), "through c0.1", top=3)).source
    assert "c0.1" in pa.render(paths).source
