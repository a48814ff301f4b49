"""Shape -> networkx graph -> the stages that every sweep runs over.

The graph's edge paths from a source to the logits are exactly the terms of the expansion.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import groupby

import networkx as nx

from pathalg.errors import PathalgError
from pathalg.model.changes import change_in, stream_changes
from pathalg.model.kinds import DICTIONARY, FEATURE
from pathalg.model.nodes import (
    CHANCE,
    EMBEDDING_CHANGE,
    OUTPUT_BIAS,
    OUTPUT_CHANGE,
    POS,
    REST,
    TOK,
    Junction,
    Logits,
    Node,
    Path,
    Step,
    Vertex,
)
from pathalg.model.rules import PORTS, RULES, Rule
from pathalg.model.shape import DictionaryShape, LayerShape, Shape

Split = frozenset[tuple[str, int]]  # ("m", 10) tells apart layer 10's neurons, and ("f", 6) layer 6's features
Extras = frozenset[Node]  # the sources that a question brings, beside the model's own
ANY_QUESTION: Extras = frozenset({POS, CHANCE})


@dataclass(frozen=True)
class Stage:
    """What is added to the stream between two junctions. The first stage holds the embeddings, and
    the last is the unembedding with its constants."""

    sources: tuple[Node, ...]
    steps: tuple[Step, ...]

    @property
    def site(self) -> Node | None:
        """A dictionary on the stream is a stage that cannot be skipped: its parts add up to the identity."""
        return self.steps[0].node.whole if self.steps and self.steps[0].node.on_stream else None


@dataclass(frozen=True, eq=False)
class Graph:
    shape: Shape
    rule: Rule
    extras: Extras
    split: Split
    network: nx.MultiDiGraph[Vertex]

    @property
    def unequal(self) -> bool:
        """Whether a prompt and its baseline differ in length, so that their positions are a source."""
        return POS in self.extras

    @cached_property
    def changes(self) -> Extras:
        """The sources that are there because the baseline is another model."""
        return frozenset(source for source in self.extras if source.is_change)

    @cached_property
    def stages(self) -> tuple[Stage, ...]:
        """Read off the network: what writes to each junction, and by which ports it reads the one before."""
        junctions = sorted((n for n in self.network if isinstance(n, Junction)), key=lambda n: n.stage)
        stages = []
        written: list[Vertex] = [*junctions, Logits()]
        for above in written:
            sources, steps = [], []
            for node in (node for node in self.network.predecessors(above) if isinstance(node, Node)):
                ports = [str(port) for edges in self.network.pred[node].values() for port in edges]
                steps += [Step(node, port) for port in ports]
                sources += [] if ports else [node]
            stages.append(Stage(tuple(sources), tuple(steps)))
        return tuple(stages)

    @cached_property
    def stage_of(self) -> dict[Node, int]:
        """The stage that holds each source and component, from input to output."""
        stages: dict[Node, int] = {}
        for n, stage in enumerate(self.stages):
            stages.update({step.node.whole: n for step in stage.steps})
            stages.update({source.whole: n for source in stage.sources})
        return stages

    @cached_property
    def many_sources(self) -> bool:
        """If `tok` is not the only source, a path's term is a vector, and not an operator on the tokens."""
        return sum(len(stage.sources) for stage in self.stages) > 1

    def ports(self, node: Node) -> tuple[str, ...]:
        """Those that a node can be entered by. A source has none."""
        steps = self.stages[self.stage_of[node.whole]].steps
        return tuple(dict.fromkeys(step.port for step in steps if step.node.whole == node.whole))

    def splitting(self, more: Collection[tuple[str, int]]) -> Graph:
        return (
            self if self.split.issuperset(more) else lower(self.shape, self.rule, self.extras, self.split.union(more))
        )


def lower(shape: Shape, rule: Rule, extras: Collection[Node] = (), split: Split = frozenset()) -> Graph:
    """Extra sources that have no meaning under the rule are left out."""
    meant = frozenset(source for source in extras if (source == CHANCE) != rule.uses_baseline)
    parts = tuple((layer.part, layer.n_parts, layer.has_rest) for layer in shape.layers)
    return _lower(shape, (shape.name, shape.dictionaries, parts), rule, meant, split)


@lru_cache(maxsize=16)
def _lower(shape: Shape, _other_fields: object, rule: Rule, extras: Extras, split: Split) -> Graph:
    """Shapes compare without their names and parts, so those are in the cache's key too."""
    return Graph(shape, rule, extras, split, _network(list(_stages(shape, rule, extras, split)), shape.name, rule))


def graph_of(path: Path) -> Graph:
    """A path that is drawn alone does not know its model, so each of its nodes is a stage."""
    stages = [Stage((path.source,), ())]
    for step in path.steps:
        ports = dict.fromkeys((*PORTS, step.port) if step.is_head else (step.port,))
        stages.append(Stage((), tuple(Step(step.node, port) for port in ports)))
    rule = RULES[path.rule]
    return Graph(Shape("", ()), rule, frozenset(), frozenset(), _network([*stages, Stage((), ())], "", rule))


def _network(stages: Sequence[Stage], name: str, rule: Rule) -> nx.MultiDiGraph[Vertex]:
    network: nx.MultiDiGraph[Vertex] = nx.MultiDiGraph(name=name, rule=rule.name)
    for n, stage in enumerate(stages):
        below, above = Junction(n - 1), Logits() if n == len(stages) - 1 else Junction(n)
        if n and stage.site is None:
            network.add_edge(below, above, "skip")
        for step in stage.steps:
            network.add_edge(below, step.node, step.port)
        for writer in (*dict.fromkeys(step.node for step in stage.steps), *stage.sources):
            network.add_edge(writer, above, "write")
    return nx.freeze(network)


def _stages(shape: Shape, rule: Rule, extras: Extras, split: Split) -> Iterator[Stage]:
    dictionaries = {d.layer: d for d in shape.dictionaries if ("f", d.layer) in split}

    def on_stream(layer: int, site: str) -> list[Stage]:
        here = layer in dictionaries and dictionaries[layer].site == site
        return [Stage((), tuple(map(Step, _features(Node(DICTIONARY, layer), dictionaries[layer]))))] if here else []

    def asked(*sources: Node | None) -> tuple[Node, ...]:
        return tuple(source for source in sources if source is not None and source in extras)

    has_pos, in_stream = POS in extras or (shape.pos and rule.has_constants), iter(stream_changes(shape))
    yield Stage((TOK, *[POS] * has_pos, *asked(EMBEDDING_CHANGE)), ())
    for number, stages in groupby(shape.stages, lambda stage: stage[0].layer):
        yield from on_stream(number, "resid_pre")
        for i, layers in enumerate(stages):
            yield from on_stream(number, "resid_mid") if i == 1 else ()
            each = [_stage(layer, rule, split, dictionaries.get(number)) for layer in layers]
            changes = asked(*(change_in(node) for layer in layers for node in layer.nodes), next(in_stream))
            yield Stage(sum((one.sources for one in each), ()) + changes, sum((one.steps for one in each), ()))
        yield from on_stream(number, "resid_post")
    yield Stage((OUTPUT_BIAS,) * (shape.output_bias and rule.has_constants) + asked(CHANCE, OUTPUT_CHANGE), ())


def _stage(layer: LayerShape, rule: Rule, split: Split, dictionary: DictionaryShape | None) -> Stage:
    """One layer's share of its stage."""
    nodes, ports = layer.nodes, layer.ports_under(rule)
    by_feature = dictionary is not None and not dictionary.on_stream and layer.kind.key == "m"
    if layer.part is not None and (layer.part.letter, layer.layer) in split:
        (whole,) = nodes
        if by_feature:
            raise PathalgError(
                f"{whole} can be split into its {layer.part.plural} or its features, but not both: choose one"
            )
        rest = layer.has_rest or (layer.biased and not ports)
        nodes = (whole.part(layer.part, 0, layer.n_parts), *[whole.part(layer.part, REST)] * rest)
    elif by_feature and dictionary is not None and ports:
        nodes = _features(nodes[0], dictionary)
    if not ports:
        return Stage(nodes, ())
    steps = tuple(Step(node, port) for node in nodes for port in ports)
    return Stage((layer.bias,) if layer.biased and rule.has_constants else (), steps)


def _features(whole: Node, dictionary: DictionaryShape) -> tuple[Node, ...]:
    return whole.part(FEATURE, 0, dictionary.n_features), whole.part(FEATURE, REST)
