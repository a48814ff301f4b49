"""A model's shape: its stages of layers, as each layer describes itself. It is all that the paths depend on."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

from pathalg.arguments import whole_number
from pathalg.errors import PathalgError
from pathalg.model.kinds import HEAD, MLP, NEURON, Kind
from pathalg.model.nodes import Node
from pathalg.model.rules import PORTS, Rule

MAX_LAYERS = 256
MAX_HEADS = 512


class NoMeaningError(PathalgError):
    """A rule cannot be applied to one of a model's layers."""


@dataclass(frozen=True)
class DictionaryShape:
    layer: int
    site: str  # as in model/dictionary.py
    n_features: int

    @property
    def on_stream(self) -> bool:
        return self.site.startswith("resid")


@dataclass(frozen=True)
class LayerShape:
    """What one layer's heads, one MLP or any other component says about itself."""

    kind: Kind
    layer: int
    n_units: int = 1  # its nodes, which share an input but can be crossed apart, as heads can
    ports: tuple[str, ...] = ("",)  # the inputs that a path can enter by, with a baseline
    held_ports: tuple[str, ...] = ()  # those that remain when what is not linear is held fixed, if that has a meaning
    moving_ports: tuple[str, ...] = ()  # those that are read at earlier positions than the one written
    biased: bool = False  # with what is not linear held fixed, it writes something even if the stream is zero
    biased_ports: tuple[str, ...] = ()
    # Parts matter only to paths that go inside a layer, so models that differ in them share their other sets.
    part: Kind | None = field(default=None, compare=False)
    n_parts: int = field(default=0, compare=False)  # 0 if that is not known
    has_rest: bool = field(default=False, compare=False)  # the numbered parts leave something over

    @property
    def nodes(self) -> tuple[Node, ...]:
        return tuple(Node(self.kind, self.layer, index) for index in range(self.n_units))

    @property
    def carries(self) -> bool:
        """Whether it takes the place of its stage's skip. It then has no units."""
        return self.kind.role == "carry"

    @property
    def bias(self) -> Node:
        return Node(self.kind.bias, self.layer)

    def ports_under(self, rule: Rule) -> tuple[str, ...]:
        """With none, the layer's recorded output is a source."""
        if rule.uses_baseline or self.carries:
            return self.ports
        if not rule.mlps_are_steps and self.kind.role != "head":
            return ()
        if not self.held_ports:
            raise NoMeaningError(
                f"the {rule} rule has no meaning for {self.nodes[0]}, since this {self.kind.noun} has no gates that "
                "can be held fixed: use the frozen rule, or give a baseline"
            )
        return self.held_ports


def heads_shape(layer: int, n_heads: int, biased: bool = False, biased_ports: tuple[str, ...] = ()) -> LayerShape:
    return LayerShape(HEAD, layer, n_heads, PORTS, ("v",), ("k", "v"), biased, biased_ports)


def mlp_shape(layer: int, d_mlp: int = 0, biased: bool = False) -> LayerShape:
    return LayerShape(MLP, layer, held_ports=("",), biased=biased, part=NEURON, n_parts=d_mlp)


@dataclass(frozen=True)
class Shape:
    name: str = field(compare=False)
    stages: tuple[tuple[LayerShape, ...], ...]  # the layers of one stage all read the stream at the same point
    pos: bool = False  # positions are added to the stream
    shortformer: bool = False  # positions are added to the query and key inputs
    output_bias: bool = False
    dictionaries: tuple[DictionaryShape, ...] = field(default=(), compare=False)

    @property
    def layers(self) -> Iterator[LayerShape]:
        return (layer for stage in self.stages for layer in stage)

    @cached_property
    def n_layers(self) -> int:
        """By the model's own numbering, in which heads and the MLP after them are one layer."""
        return max((layer.layer + 1 for layer in self.layers), default=0)

    @cached_property
    def n_heads(self) -> int:
        """In the layer that has most."""
        return max((layer.n_units for layer in self.of("head")), default=0)

    @property
    def heads(self) -> list[Node]:
        return [head for layer in self.of("head") for head in layer.nodes]

    @property
    def mlp(self) -> bool:
        return bool(self.of("m"))

    @property
    def parallel(self) -> bool:
        return any(len(stage) > 1 for stage in self.stages)

    def of(self, key: str) -> list[LayerShape]:
        """The layers of one kind, by the letter of their names or by "head"."""
        return [layer for layer in self.layers if layer.kind.key == key]

    def layer_of(self, node: Node) -> LayerShape | None:
        """The layer that a node is, or is in."""
        return self._by_name.get((node.whole.kind.key, node.layer))

    @cached_property
    def _by_name(self) -> dict[tuple[str, int], LayerShape]:
        return {(layer.kind.key, layer.layer): layer for layer in self.layers}


def uniform_shape(
    name: str,
    n_layers: int,
    n_heads: int,
    mlp: bool = False,
    parallel: bool = False,
    pos: bool = False,
    shortformer: bool = False,
    attention_bias: bool = False,
    query_bias: bool = False,
    key_bias: bool = False,
    mlp_bias: bool = False,
    output_bias: bool = False,
    d_mlp: int | None = None,
    dictionaries: tuple[DictionaryShape, ...] = (),
) -> Shape:
    """A model whose layers are all alike, as a name such as 12x12+mlp or a saved circuit describes one."""
    whole_number(f"{name}'s number of layers", n_layers, 0, MAX_LAYERS)
    whole_number(f"{name}'s number of heads", n_heads, min(1, n_layers), MAX_HEADS)
    stages: list[tuple[LayerShape, ...]] = []
    for layer in range(n_layers):
        heads = heads_shape(layer, n_heads, attention_bias, ("q",) * query_bias + ("k",) * key_bias)
        both = (heads, mlp_shape(layer, d_mlp or 0, mlp_bias)) if mlp else (heads,)
        stages += [both] if parallel else [(one,) for one in both]
    return Shape(name, tuple(stages), pos, shortformer, output_bias, dictionaries)


def parse_shape(text: str) -> Shape | None:
    """`2x4` or `12x12+mlp`, and None for any other name."""
    match = re.fullmatch(r"([0-9]{1,30})[xX]([0-9]{1,30})(\+.*)?", text)
    if match is None:
        return None
    if match[3] not in (None, "+mlp"):
        raise PathalgError(f"unknown shape {text!r}: write LAYERSxHEADS or LAYERSxHEADS+mlp, such as 2x4")
    return uniform_shape(text, int(match[1]), int(match[2]), mlp=bool(match[3]))
