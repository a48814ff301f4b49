"""From a config's rotary settings, in their older or newer spelling, to frequencies.

transformers has these formulas too, but importing them would make every start of such a model a second slower.
"""

import math

from pathalg.layers.network import RotarySettings
from pathalg.loading.settings import Settings


def rope_settings(config: Settings, **defaults: object) -> Settings:
    """`rope_scaling` overrides `rope_parameters`, and fields at the top level fill the gaps in both."""
    given = config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")
    top = {key: config.get(key) for key in ("rope_theta", "partial_rotary_factor") if config.get(key) is not None}
    original = config.get("original_max_position_embeddings")
    stated = {**given.fields, **({"original_max_position_embeddings": original} if original else {})}
    return config.over({**defaults, **top, **stated})


def rotary(rope: Settings, d_head: int, n_ctx: int, partial: bool = False) -> RotarySettings:
    kinds = {kind: kind for kind in ("default", "linear", "llama3", "yarn")}
    kind = rope.option("rope_type", rope.get("type", "default"), kinds, "rotary type")
    share = 0.0 if rope.get("partial_rotary_factor") == 0 else rope.number("partial_rotary_factor", 1.0)
    rope.refuse("rotary scaling on part of each head", share != 1 and not partial and kind != "default")
    base, width = rope.number("rope_theta", 10_000.0), int(d_head * share) if partial else d_head
    plain = frequencies(rope, base, width, d_head)
    if kind == "default":
        return RotarySettings(plain)
    trained = rope.number("original_max_position_embeddings", n_ctx)
    factor, amplitude = rope.number("factor", n_ctx / trained if kind == "yarn" else None), 1.0
    # Each frequency lies between its own and its own over the factor. `slowed` says how far along.
    if kind == "linear":
        slowed = [1.0] * len(plain)
    elif kind == "llama3":
        low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
        slowed = [1 - _ramp(trained * f / math.tau, low, high) for f in plain]
    else:
        turns = rope.number("beta_fast", 32), rope.number("beta_slow", 1)
        low, high = (width * math.log(trained / (t * math.tau)) / (2 * math.log(base)) for t in turns)
        if rope.flag("truncate", True):
            low, high = math.floor(low), math.ceil(high)
        slowed = [_ramp(i, max(low, 0), min(high, width - 1)) for i in range(len(plain))]
        amplitude = rope.number("attention_factor", _yarn_amplitude(rope, factor))
    return RotarySettings(
        tuple(f * (1 - s + s / factor) for f, s in zip(plain, slowed, strict=True)), amplitude=amplitude
    )


def frequencies(config: Settings, base: float, width: int, d_head: int) -> tuple[float, ...]:
    config.refuse("rotary positions on an odd number of dimensions", width % 2 == 1)
    if width > d_head or base <= 1:
        raise config.error(f"rotary positions cannot turn {width} of a head's {d_head} dimensions with base {base}")
    return tuple(base ** (-i / width) for i in range(0, width, 2))


def _ramp(x: float, low: float, high: float) -> float:
    return min(1.0, max(0.0, (x - low) / (high - low or 0.001)))


def _yarn_amplitude(rope: Settings, factor: float) -> float:
    def growth(strength: float) -> float:
        return 1 + 0.1 * strength * math.log(max(factor, 1))

    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return growth(rope.number("mscale")) / growth(rope.number("mscale_all_dim"))
    return growth(1)
