"""Models that differ from the tiny ones, made with transformers and torch alone."""

import copy

import hooks
import tiny
import torch

import pathalg as pa

TARGET, VERSUS = 4, 7


def edited(model, wanted=lambda name: True, size=0.2, seed=1):
    """A copy with noise on the parameters whose names are wanted."""
    twin, random = copy.deepcopy(model), torch.Generator().manual_seed(seed)
    for name, parameter in twin.named_parameters():
        if wanted(name):
            parameter.data += size * torch.randn(parameter.shape, generator=random, dtype=parameter.dtype)
    return twin


def swapped(model, donor, wanted):
    """A copy with the donor's parameters where their names are wanted."""
    twin, theirs = copy.deepcopy(model), dict(donor.named_parameters())
    for name, parameter in twin.named_parameters():
        if wanted(name):
            parameter.data = theirs[name].data.clone()
    return twin


def steered(model, layer, function):
    """A copy with a hook on the output of one of its layers."""
    twin = copy.deepcopy(model)

    def hook(module, given, out):
        return (function(out[0]), *out[1:]) if isinstance(out, tuple) else function(out)

    hooks.block(twin, layer).register_forward_hook(hook)
    return twin


def head_writer(model, layer):
    """The matrix that reads a layer's heads."""
    names = ("attn.c_proj", "attention.dense", "self_attn.o_proj")
    return next(module for name, module in hooks.block(model, layer).named_modules() if name in names)


def without_heads(model, heads, instead=lambda layer, z: torch.zeros_like(z)):
    """A copy whose heads, given as (layer, index), have `instead(layer, z)` for z [batch, pos, head, d_head]."""
    twin, n_heads = copy.deepcopy(model), model.config.num_attention_heads
    for layer in {layer for layer, _ in heads}:
        gone = torch.tensor([(layer, index) in heads for index in range(n_heads)])[:, None]

        def hook(module, given, layer=layer, gone=gone):
            z = given[0].unflatten(-1, (n_heads, -1))
            return torch.where(gone, instead(layer, z), z).flatten(-2)

        head_writer(twin, layer).register_forward_pre_hook(hook)
    return twin


def score(model, ids=tiny.IDS):
    logits = hooks.logits(model, ids)
    return float(logits[TARGET] - logits[VERSUS])


def trace(model, other=None, ids=tiny.IDS, **more):
    more = {"target_id": TARGET, "versus_id": VERSUS} | more
    return pa.trace(model, ids=ids, baseline_model=other, dtype="float64", **more)


def sources(run):
    return {name: value for name, value in pa.evaluate(run, by="source").groups.items() if name.startswith("d")}
