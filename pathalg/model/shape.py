"""A model's shape: all that its paths depend on."""

import re
from dataclasses import dataclass, field

from pathalg.arguments import whole_number
from pathalg.errors import PathalgError

MAX_LAYERS = 256
MAX_HEADS = 512


@dataclass(frozen=True)
class DictionaryShape:
    layer: int
    site: str  # as in model/dictionary.py
    n_features: int

    @property
    def on_stream(self) -> bool:
        return self.site.startswith("resid")


@dataclass(frozen=True)
class Shape:
    name: str = field(compare=False)
    n_layers: int
    n_heads: int
    mlp: bool = False
    parallel: bool = False  # a layer's heads and MLP read the same junction
    pos: bool = False  # positions are added to the stream
    shortformer: bool = False  # positions are added to the query and key inputs
    attention_bias: bool = False
    query_bias: bool = False
    key_bias: bool = False
    mlp_bias: bool = False
    output_bias: bool = False
    # These matter only to paths that go inside a layer, so models that differ in them share their other sets.
    d_mlp: int | None = field(default=None, compare=False)
    dictionaries: tuple[DictionaryShape, ...] = field(default=(), compare=False)

    def __post_init__(self) -> None:
        whole_number(f"{self.name}'s number of layers", self.n_layers, 0, MAX_LAYERS)
        whole_number(f"{self.name}'s number of heads", self.n_heads, min(1, self.n_layers), MAX_HEADS)


def parse_shape(text: str) -> Shape | None:
    """`2x4` or `12x12+mlp`, and None for any other name."""
    match = re.fullmatch(r"([0-9]{1,30})[xX]([0-9]{1,30})(\+.*)?", text)
    if match is None:
        return None
    if match[3] not in (None, "+mlp"):
        raise PathalgError(f"unknown shape {text!r}: write LAYERSxHEADS or LAYERSxHEADS+mlp, such as 2x4")
    return Shape(text, int(match[1]), int(match[2]), mlp=bool(match[3]))
