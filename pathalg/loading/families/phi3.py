"""Phi-3 and Phi-4 are Llama with fused matrices: all Q, then all K, then all V; and the gate, then the MLP's input.
Rotary positions may turn only part of each head, and any window holds for every layer."""

from dataclasses import replace
from itertools import accumulate, pairwise

from pathalg.layers.network import DecoderLayer, Linear
from pathalg.loading.blueprint import Blueprint, Param, View, linear
from pathalg.loading.families.llama import stack
from pathalg.loading.rotary import rope_settings
from pathalg.loading.settings import Settings


def _fused(name: str, *parts: Linear[Param]) -> list[Linear[Param]]:
    """The same projections, read from one matrix that stacks them."""

    def rows(start: int, stop: int) -> View:
        return lambda w: w[start:stop]

    ends = [0, *accumulate(part.weight.shape[0] for part in parts)]
    return [linear(name, ends[-1], parts[0].weight.shape[1], False, rows(*span)) for span in pairwise(ends)]


def read(config: Settings) -> Blueprint:
    config = config.with_defaults(
        vocab_size=32064, hidden_size=3072, intermediate_size=8192, max_position_embeddings=4096, rms_norm_eps=1e-5
    )
    rope = rope_settings(config)
    # In this family "su" and "yarn" are older names for longrope, and there is no other scaling.
    if rope.get("rope_type", rope.get("type")) in ("longrope", "su", "yarn"):
        config.refuse("the rotary type 'longrope', whose frequencies change with the length of the prompt")
        config = config.over({**config.fields, "rope_scaling": None, "rope_parameters": None})
    plan = stack(config, 1, "", config.activation("hidden_act", "silu"), partial=True)
    window = config.optional_size("sliding_window")

    def layer(i: int, plain: DecoderLayer[Param]) -> DecoderLayer[Param]:
        attention, mlp = plain.attention, plain.mlp
        assert mlp is not None
        q, k, v = _fused(f"layers.{i}.self_attn.qkv_proj", attention.q, attention.k, attention.v)
        gate, up = _fused(f"layers.{i}.mlp.gate_up_proj", mlp.up, mlp.up)
        return DecoderLayer(replace(attention, q=q, k=k, v=v, window=window), replace(mlp, gate=gate, up=up))

    layers = tuple(layer(i, plain) for i, plain in enumerate(plan.network.layers))
    return replace(plan, network=replace(plan.network, layers=layers))
