"""Shape -> networkx graph -> the stages that every sweep runs over.

The graph's edge paths from a source to the logits are exactly the terms of the expansion.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import astuple, dataclass
from functools import cached_property, lru_cache

import networkx as nx

from pathalg.errors import PathalgError
from pathalg.model.nodes import (
    CHANCE,
    OUTPUT_BIAS,
    POS,
    REST,
    TOK,
    Head,
    Junction,
    Logits,
    Mlp,
    Node,
    Origin,
    Source,
    Step,
    StreamSite,
    Unit,
    Whole,
    whole_of,
)
from pathalg.model.rules import Rule
from pathalg.model.shape import Shape

Split = frozenset[tuple[str, int]]  # ("m", 10) tells apart layer 10's neurons, and ("f", 6) layer 6's features


Extras = frozenset[Source]  # the sources that a question brings, beside the model's own
ANY_QUESTION: Extras = frozenset({POS, CHANCE})


@dataclass(frozen=True)
class Stage:
    """What is added to the stream between two junctions. The first stage holds the embeddings, and
    the last is the unembedding with its constant."""

    sources: tuple[Origin, ...]
    steps: tuple[Step, ...]

    @property
    def site(self) -> StreamSite | None:
        """A dictionary on the stream is a stage that cannot be skipped: its units add up to the identity."""
        whole = whole_of(self.steps[0].node) if self.steps else None
        return whole if isinstance(whole, StreamSite) else None


@dataclass(frozen=True, eq=False)
class Graph:
    shape: Shape
    rule: Rule
    extras: Extras
    split: Split
    network: nx.MultiDiGraph[Node]

    @property
    def unequal(self) -> bool:
        """Whether a prompt and its baseline differ in length, so that their positions are a source."""
        return POS in self.extras

    @cached_property
    def stages(self) -> tuple[Stage, ...]:
        """Read off the network: what writes to each junction, and by which ports it reads the one before."""
        junctions = sorted((n for n in self.network if isinstance(n, Junction)), key=lambda n: n.stage)
        stages = []
        written: list[Node] = [*junctions, Logits()]
        for n, above in enumerate(written):
            sources, steps = [], []
            for node in self.network.predecessors(above):
                if isinstance(node, Source | Unit) and not self.network.in_degree(node):
                    sources.append(node)
                elif isinstance(node, Head | Mlp | Unit):
                    steps += [Step(node, str(port)) for port in self.network[junctions[n - 1]][node]]
            stages.append(Stage(tuple(sources), tuple(steps)))
        return tuple(stages)

    @cached_property
    def stage_of(self) -> dict[Whole, int]:
        """The stage that holds each source and component, from input to output."""
        stages: dict[Whole, int] = {}
        for n, stage in enumerate(self.stages):
            stages.update({whole_of(step.node): n for step in stage.steps})
            stages.update({whole_of(source): n for source in stage.sources})
        return stages

    def splitting(self, more: Collection[tuple[str, int]]) -> Graph:
        return (
            self if self.split.issuperset(more) else lower(self.shape, self.rule, self.extras, self.split.union(more))
        )


def lower(shape: Shape, rule: Rule, extras: Collection[Source] = (), split: Split = frozenset()) -> Graph:
    """Extra sources that have no meaning under the rule are left out."""
    meant = frozenset(source for source in extras if (source == CHANCE) != rule.uses_baseline)
    return _lower(shape, astuple(shape), rule, meant, split)


@lru_cache(maxsize=16)
def _lower(shape: Shape, _every_field: object, rule: Rule, extras: Extras, split: Split) -> Graph:
    """Shapes compare without their names and widths, so those are in the cache's key too."""
    network: nx.MultiDiGraph[Node] = nx.MultiDiGraph(name=shape.name, rule=rule.name)
    stages = _stages(shape, rule, extras, split)
    for n, stage in enumerate(stages):
        below, above = Junction(n - 1), Logits() if n == len(stages) - 1 else Junction(n)
        if n and stage.site is None:
            network.add_edge(below, above, "skip")
        for step in stage.steps:
            network.add_edge(below, step.node, step.port)
        for writer in (*dict.fromkeys(step.node for step in stage.steps), *stage.sources):
            network.add_edge(writer, above, "write")
    return Graph(shape, rule, extras, split, nx.freeze(network))


def _stages(shape: Shape, rule: Rule, extras: Extras, split: Split) -> list[Stage]:
    dictionaries = {d.layer: d for d in shape.dictionaries if ("f", d.layer) in split}

    def constant(source: Source, present: bool) -> tuple[Source, ...]:
        return (source,) if present and rule.has_constants else ()

    def features(whole: Mlp | StreamSite) -> tuple[Step, ...]:
        return Step(Unit(whole, "f", 0, dictionaries[whole.layer].n_features)), Step(Unit(whole, "f", REST))

    def on_stream(layer: int, site: str) -> list[Stage]:
        here = layer in dictionaries and dictionaries[layer].site == site
        return [Stage((), features(StreamSite(layer)))] if here else []

    def mlp_stage(layer: int) -> Stage:
        by_neuron = ("m", layer) in split
        by_feature = layer in dictionaries and not dictionaries[layer].on_stream
        if by_neuron and by_feature:
            raise PathalgError(f"m{layer} can be split into its neurons or its features, but not both: choose one")
        if not rule.mlps_are_steps:
            recorded = Source("m", layer)
            neurons = (Unit(recorded, "m", 0, shape.d_mlp or 0), *[Unit(recorded, "m", REST)] * shape.mlp_bias)
            return Stage(neurons if by_neuron else (recorded,), ())
        whole = Unit(Mlp(layer), "m", 0, shape.d_mlp or 0) if by_neuron else Mlp(layer)
        steps = features(Mlp(layer)) if by_feature else (Step(whole),)
        return Stage(constant(Source("bm", layer), shape.mlp_bias), steps)

    stages = [Stage((TOK, POS) if POS in extras else (TOK, *constant(POS, shape.pos)), ())]
    for layer in range(shape.n_layers):
        heads = tuple(Step(Head(layer, h), port) for h in range(shape.n_heads) for port in rule.ports)
        attention = Stage(constant(Source("b", layer), shape.attention_bias), heads)
        stages += on_stream(layer, "resid_pre")
        if shape.mlp and shape.parallel:
            mlp = mlp_stage(layer)
            stages.append(Stage(attention.sources + mlp.sources, attention.steps + mlp.steps))
        else:
            stages += [attention, *on_stream(layer, "resid_mid")]
            stages += [mlp_stage(layer)] if shape.mlp else []
        stages += on_stream(layer, "resid_post")
    return [*stages, Stage(constant(OUTPUT_BIAS, shape.output_bias) + constant(CHANCE, CHANCE in extras), ())]
