"""Names checked against a model and a rule, so that a slip is an error and never a zero."""

from collections.abc import Iterable
from dataclasses import replace

from pathalg.errors import PathalgError, brief
from pathalg.model.graph import Graph, Split, lower
from pathalg.model.nodes import REST, Head, Item, Origin, Path, Position, Source, Step, Unit, node_of
from pathalg.model.rules import CONTRAST, FROZEN, GATE
from pathalg.model.shape import Shape
from pathalg.paths.notation import LAST_UNIT, Name, parse, parse_word


def check(name: Name, graph: Graph) -> None:
    shape, layers, rule = graph.shape, graph.shape.n_layers, graph.rule
    beyond = name.layers is not None and name.layers[1] >= layers
    error = name.excerpt.error
    if name.kind == "head":
        if not layers:
            raise error(f"{shape.name} has no heads: its only path from the input is tok")
        if beyond or (name.heads is not None and name.heads[1] >= shape.n_heads):
            last = Head(layers - 1, shape.n_heads - 1)
            raise error(f"no head {name.bare}: {shape.name} has heads 0.0 to {last}")
    if name.port is not None and name.port not in rule.ports:
        raise error(f"under the {rule} rule heads are entered by v only: give a baseline, or ask for the contrast rule")
    if name.kind in ("m", "bm") and not shape.mlp:
        raise error(f"{shape.name} has no MLPs: leave this out")
    if name.kind == "f":
        _check_features(name, graph)
    if name.kind in ("head", "step", "f"):
        return
    if name.kind == "chance" and not _present(name, graph):
        raise error("only a run with no baseline has this source, and only if its measure is not a logit: leave it out")
    if not _present(name, graph):
        rules = [other for other in (FROZEN, GATE) if _present(name, lower(shape, other))]
        unequal = ", or use it on a run whose prompt and baseline differ in length" if name.kind == "pos" else ""
        if rules:
            raise error(f"{name.bare} is no source under the {rule} rule: ask for the {rules[0]} rule{unequal}")
        kinds = ", ".join(dict.fromkeys(node.kind for node in graph.stage_of if isinstance(node, Source)))
        raise error(f"{shape.name} has no source {name.bare}: its kinds of source are {kinds}. Name another{unequal}")
    if beyond:
        raise error(f"no {name.bare}: {shape.name} has {name.kind}0 to {name.kind}{layers - 1}")
    if name.units is not None:
        _check_neurons(name, graph)


def _check_neurons(name: Name, graph: Graph) -> None:
    shape = graph.shape
    if shape.d_mlp is None:
        raise name.excerpt.error(f"{shape.name} does not say how many neurons it has: name a model such as gpt2")
    if name.units == (REST, REST) and (graph.rule.mlps_are_steps or not shape.mlp_bias):
        raise name.excerpt.error("only an MLP with biases has this, under the frozen rule: name a neuron")
    if name.units and shape.d_mlp <= name.units[1] < LAST_UNIT:
        raise name.excerpt.error(f"no neuron {name.bare}: {shape.name}'s MLPs have neurons 0 to {shape.d_mlp - 1}")


def _check_features(name: Name, graph: Graph) -> None:
    shape, layers = graph.shape, _layers(name, graph.shape)
    if not layers:
        loaded = ", ".join(f"f{d.layer}" for d in shape.dictionaries)
        repair = f"those loaded are {loaded}" if loaded else "load one with --features"
        raise name.excerpt.error(f"{shape.name} has no dictionary for {name.bare}: {repair}")
    if not graph.rule.uses_baseline:
        raise name.excerpt.error("dictionaries need the contrast rule: give a baseline, or ask for that rule")
    size = max(d.n_features for d in shape.dictionaries if d.layer in layers)
    if name.units and size <= name.units[1] < LAST_UNIT:
        raise name.excerpt.error(f"no feature {name.bare}: the dictionary has features 0 to {size - 1}")


def _present(name: Name, graph: Graph) -> bool:
    """Whether the graph has anything of this name's kind. Layers are all alike, so the first three stages (the
    embeddings, and layer 0's heads and MLP) and the unembedding have every kind between them."""
    kind, whole = replace(name, layers=None, units=None, positions=None), lower(graph.shape, graph.rule, graph.extras)
    items: list[Item] = [
        item for stage in (*whole.stages[:3], whole.stages[-1]) for item in stage.sources + stage.steps
    ]
    return any(kind.matches(item, frozenset()) for item in items)


def _layers(name: Name, shape: Shape) -> list[int]:
    layers = [d.layer for d in shape.dictionaries] if name.kind == "f" else range(shape.n_layers)
    return [layer for layer in layers if name.layers is None or name.layers[0] <= layer <= name.layers[1]]


def graph_for(names: Iterable[Name], graph: Graph) -> Graph:
    """Check the names, and split the layers that they go inside."""
    split: set[tuple[str, int]] = set()
    for name in names:
        check(name, graph)
        if name.goes_inside:
            split.update((name.kind, layer) for layer in _layers(name, graph.shape))
    return graph.splitting(split)


def parse_split(split: object, graph: Graph) -> Split:
    """The layers that `split=` names: a word such as `m10`, `m9-10`, `mlp`, `f6` or `features`, or a list of them."""
    repair = "name MLPs or dictionaries to split, such as m10, m9-10, mlp, f6 or features"
    texts = [] if split is None else split if isinstance(split, Iterable) and not isinstance(split, str) else [split]
    layers: set[tuple[str, int]] = set()
    for name in (name for text in texts for name in parse_word(text, repair).names):
        if name.kind not in ("m", "f") or name.positions or (name.units and name.units[1] < LAST_UNIT):
            raise name.excerpt.error(repair)
        check(replace(name, units=(0, LAST_UNIT)), graph)
        layers.update((name.kind, layer) for layer in _layers(name, graph.shape))
    return frozenset(layers)


def parse_layer(text: str, shape: Shape) -> tuple[str, int]:
    """One MLP or dictionary, such as `m10` or `f6`."""
    first, *others = parse_split(text, lower(shape, CONTRAST))
    if others:
        raise PathalgError(f"{brief(text)} names several layers: name one, such as m10 or f6")
    return first


def group_word(name: object, members: object) -> str:
    """A named group's members as one word. They may be a list, or text with commas or spaces between them."""
    listed = list(members) if isinstance(members, Iterable) and not isinstance(members, str) else [members]
    repair = f"give the group {brief(name)} its members as text, such as '9.6,9.9'"
    if not listed or not all(isinstance(member, str) for member in listed):
        raise PathalgError(f"{brief(members)} names no group: {repair}")
    text = ",".join(piece for member in listed for piece in str(member).replace(",", " ").split())
    parse_word(text, repair)
    return text


def single_names(text: str, graph: Graph) -> list[Name]:
    """The words of a text that may only name one thing after another."""
    if not isinstance(text, str):
        raise PathalgError(f"{brief(text)} is not text: write names as strings, such as '9.9' (9.1 is not 9.10)")
    pattern = parse(text)
    if pattern.has_clauses or not text.strip():
        raise PathalgError(f"{brief(text)} should name one step after another, as in '0.1 1.3'")
    for word in pattern.words:
        name = word.names[0]
        ranges = (name.layers, name.heads or name.units, None if isinstance(name.positions, str) else name.positions)
        needed = {"head": 2, "f": 2, "m": 1, "b": 1, "bm": 1}.get(name.kind, 0)
        vague = None in ranges[:needed] or any(span and span[0] != span[1] for span in ranges)
        if len(word.names) > 1 or word.optional or word.repeats or vague or name.kind in ("step", "bias"):
            raise name.excerpt.error("name just one here, such as 0.1: no lists, ranges or wildcards")
        check(name, graph)
    return [word.names[0] for word in pattern.words]


def parse_heads(text: str, shape: Shape) -> tuple[Head, ...]:
    """A head, or a virtual head written from input to output: `0.1 1.3`."""
    heads: list[Head] = []
    for name in single_names(text, lower(shape, FROZEN)):
        head = name.head()
        if head is None or name.positions:
            raise name.excerpt.error("name a head here, such as 0.1")
        if heads and head.layer <= heads[-1].layer:
            raise name.excerpt.error("a virtual head runs from input to output: each layer must be later")
        heads.append(head)
    return tuple(heads)


def parse_one_head(text: str, shape: Shape) -> Head:
    head, *others = parse_heads(text, shape)
    if others:
        raise PathalgError("a virtual head has no queries and keys of its own: name one head")
    return head


def parse_head_or_layer(text: str, shape: Shape) -> tuple[int, int | None]:
    """The layer and index of a head such as `9.9`. All of a layer's heads, `9._`, have the index None."""
    repair = "name one head, such as 9.9, or all of a layer's, such as 9._"
    name, *others = parse_word(text, repair).names
    spans = (name.layers, name.heads or (0, 0))
    if others or name.kind != "head" or name.port or name.positions or any(not s or s[0] != s[1] for s in spans):
        raise name.excerpt.error(repair)
    check(name, lower(shape, FROZEN))
    assert name.layers is not None
    return name.layers[0], None if name.heads is None else name.heads[0]


def parse_path(text: str, graph: Graph) -> Path:
    """One whole path, as it prints."""
    first, *later = names = single_names(text, graph)
    graph = graph_for(names, graph)
    sources = [(n, source) for n, stage in enumerate(graph.stages) for source in stage.sources if _is(first, source)]
    if not sources:
        raise first.excerpt.error("a whole path starts with its source, such as tok")
    (reached, source), steps = sources[0], []
    for name in later:
        ahead = enumerate(graph.stages[reached + 1 :], reached + 1)
        found = [(n, step) for n, stage in ahead for step in stage.steps if _is(name, step)]
        if not found:
            raise name.excerpt.error(f"under the {graph.rule} rule this cannot follow what comes before it")
        if len(found) > 1:
            raise name.excerpt.error(f"a whole path names each head's port, as in {name.bare}:v")
        reached, step = found[0]
        steps.append(Step(_single(name, step.node), step.port) if isinstance(step.node, Unit) else step)
    written = [name.positions for name in names if name.positions is not None]
    if written and len(written) < len(names):
        raise first.excerpt.error("a whole path has a position on every word, or on none")
    positions: tuple[Position, ...] = tuple(where if isinstance(where, str) else where[0] for where in written)
    origin: Origin = _single(first, source) if isinstance(source, Unit) else source
    return Path(origin, tuple(steps), graph.rule.name, positions or None)


def _is(name: Name, item: Item) -> bool:
    """Whether a single name is this item, or one of this range."""
    node = node_of(item)
    if not isinstance(node, Unit):
        return name.matches(item, True)
    inside = name.units is not None and node.index <= name.units[0] < node.index + node.count
    return inside and replace(name, units=None).matches(item, True) and name.kind == node.kind


def _single(name: Name, units: Unit) -> Unit:
    return replace(units, index=name.units[0] if name.units else units.index, count=1)
