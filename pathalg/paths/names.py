"""Names checked against a model and a rule, so that a slip is an error and never a zero."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace

from pathalg.errors import PathalgError, brief
from pathalg.model.changes import possible_changes
from pathalg.model.graph import Graph, Split, lower
from pathalg.model.nodes import REST, Item, Node, Path, Position, Step, node_of
from pathalg.model.rules import CONTRAST, FROZEN, GATE
from pathalg.model.shape import LayerShape, NoMeaningError, Shape
from pathalg.paths.notation import LAST_UNIT, Name, parse, parse_word


def check(name: Name, graph: Graph) -> None:
    if name.kind == "f":
        _check_features(name, graph)
    elif layers := graph.shape.of(name.kind):
        _check_component(name, graph, layers)
    elif name.kind != "step":
        _check_source(name, graph)
    if name.port is not None:
        _check_port(name, graph)


def _check_component(name: Name, graph: Graph, layers: list[LayerShape]) -> None:
    """A range of layers may include some that lack this kind of component, but none past the model's last."""
    named = [layer for layer in layers if name.reaches(layer.layer)]
    index = name.heads or (name.units if name.numbers(layers[0].kind) else None)
    too_high = index is not None and all(layer.n_units <= index[1] < LAST_UNIT for layer in named)
    if not named or too_high or (name.layers is not None and name.layers[1] >= graph.shape.n_layers):
        kind, numbers = layers[0].kind, [layer.layer for layer in layers]
        every = f"{kind.plural} {layers[0].nodes[0]} to {layers[-1].nodes[-1]}"
        gaps = f", in layers {', '.join(map(str, numbers))}" if len(numbers) < graph.shape.n_layers else ""
        raise name.excerpt.error(f"no {kind.noun} {name.bare}: {graph.shape.name} has {every}{gaps}")
    if name.units is not None and index is None:
        _check_parts(name, graph, named)


def _check_parts(name: Name, graph: Graph, layers: list[LayerShape]) -> None:
    model, error, first = graph.shape.name, name.excerpt.error, layers[0]
    fitting = [layer for layer in layers if layer.part is not None and name.numbers(layer.part)]
    if not fitting and first.part is None:
        raise error(f"{model}'s {first.nodes[0]} cannot be split: name it whole")
    if not fitting and first.part is not None:
        raise error(f"{first.nodes[0]} is split into {first.part.plural}, such as {first.nodes[0].part(first.part, 0)}")
    part, size = fitting[0].part, max(layer.n_parts for layer in fitting)
    assert part is not None and name.units is not None
    if not size:
        raise error(f"{model} does not say how many {part.plural} it has: name a model such as gpt2")
    has_rest = any(layer.has_rest or (layer.biased and not layer.ports_under(graph.rule)) for layer in fitting)
    if name.units == (REST, REST) and not has_rest:
        if part.mark:
            raise error(f"{first.nodes[0]} has no {part.rest} {part.noun}: name one by its number")
        raise error(f"under the {graph.rule} rule the {part.plural} leave nothing over here: name one by its number")
    if size <= name.units[1] < LAST_UNIT:
        raise error(f"no {part.noun} {name.bare}: {model}'s {first.kind.plural} have {part.plural} 0 to {size - 1}")


def _check_source(name: Name, graph: Graph) -> None:
    shape, error = graph.shape, name.excerpt.error
    if any(Name(name.excerpt, name.kind).matches(change, True) for change in possible_changes(shape)):
        return _check_change(name, graph)
    if found := _sources(name, graph):
        beyond = name.layers is not None and name.layers[1] >= shape.n_layers
        if beyond or not any(replace(name, port=None).matches(source, True) for source in found):
            raise error(f"no {name.bare}: {shape.name} has {found[0]} to {found[-1]}")
        return
    if name.kind == "head":
        raise error(f"{shape.name} has no heads: leave this out")
    if name.kind in ("m", "bm") and not shape.mlp:
        raise error(f"{shape.name} has no MLPs: leave this out")
    if name.kind == "chance":
        raise error("only a run with no baseline has this source, and only if its measure is not a logit: leave it out")
    unequal = ", or use it on a run whose prompt and baseline differ in length" if name.kind == "pos" else ""
    for other in (FROZEN, GATE):
        with suppress(NoMeaningError):
            if _sources(name, lower(shape, other)):
                raise error(f"{name.bare} is no source under the {graph.rule} rule: ask for the {other} rule{unequal}")
    kinds = ", ".join(dict.fromkeys(source.kind.letter for stage in graph.stages for source in stage.sources))
    raise error(f"{shape.name} has no source {name.bare}: its kinds of source are {kinds}. Name another{unequal}")


def _check_change(name: Name, graph: Graph) -> None:
    changes = [source for stage in graph.stages for source in stage.sources if source.is_change]
    if not changes:
        raise name.excerpt.error(
            "paths start here only if the baseline is a model that differs: give --baseline-model or --baseline-without"
        )
    beyond = name.layers is not None and name.layers[1] >= graph.shape.n_layers
    if beyond or not any(replace(name, port=None).matches(source, True) for source in changes):
        listed = ", ".join(map(str, changes)) if len(changes) <= 8 else f"{changes[0]}, {changes[1]}, … {changes[-1]}"
        raise name.excerpt.error(f"no {name.bare}: the two models differ only in {listed}")


def _sources(name: Name, graph: Graph) -> list[Node]:
    """The graph's sources of this name's kind, in any layer."""
    kind = Name(name.excerpt, name.kind)
    return [source for stage in graph.stages for source in stage.sources if kind.matches(source, True)]


def _check_port(name: Name, graph: Graph) -> None:
    layers = [
        layer for layer in graph.shape.layers if name.kind in ("step", layer.kind.key) and name.reaches(layer.layer)
    ]
    if any(name.port in layer.ports_under(graph.rule) for layer in layers):
        return
    ports = list(dict.fromkeys(f":{port}" for layer in layers for port in layer.ports if port))
    excerpt = name.excerpt.part(len(name.bare), len(name.bare) + 2)
    if f":{name.port}" in ports:
        raise name.excerpt.error(
            f"under the {graph.rule} rule heads are entered by v only, and nothing else has ports: give a baseline, "
            "or ask for --rule contrast"
        )
    if not ports:
        raise excerpt.error(f"{name.bare} has no ports: write it alone")
    raise excerpt.error(f"a port is {', '.join(ports[:-1])} or {ports[-1]}")


def _check_features(name: Name, graph: Graph) -> None:
    shape, layers = graph.shape, _to_split(name, graph.shape)
    if not layers:
        loaded = ", ".join(f"f{d.layer}" for d in shape.dictionaries)
        repair = f"those loaded are {loaded}" if loaded else "load one with --features"
        raise name.excerpt.error(f"{shape.name} has no dictionary for {name.bare}: {repair}")
    if not graph.rule.uses_baseline:
        raise name.excerpt.error("dictionaries need the contrast rule: give a baseline, or ask for that rule")
    if name.mark not in ("", "rest"):
        raise name.excerpt.error("a feature is like f6.47, and what the features miss is f6.rest")
    size = max(d.n_features for d in shape.dictionaries if d.layer in layers)
    if name.units and size <= name.units[1] < LAST_UNIT:
        raise name.excerpt.error(f"no feature {name.bare}: the dictionary has features 0 to {size - 1}")


def _to_split(name: Name, shape: Shape) -> list[int]:
    """The layers that must be split for a name to mean anything."""
    if name.kind == "f":
        return [d.layer for d in shape.dictionaries if name.reaches(d.layer)]
    fitting = (layer for layer in shape.of(name.kind) if layer.part is not None and name.numbers(layer.part))
    return [layer.layer for layer in fitting if name.units is not None and name.reaches(layer.layer)]


def graph_for(names: Iterable[Name], graph: Graph) -> Graph:
    """Check the names, and split the layers that they go inside."""
    split: set[tuple[str, int]] = set()
    for name in names:
        check(name, graph)
        split.update((name.kind, layer) for layer in _to_split(name, graph.shape))
    return graph.splitting(split)


def parse_split(split: object, graph: Graph) -> Split:
    """The layers that `split=` names: a word such as `m10`, `m9-10`, `mlp`, `f6` or `features`, or a list of them."""
    repair = "name MLPs or dictionaries to split, such as m10, m9-10, mlp, f6 or features"
    texts = [] if split is None else split if isinstance(split, Iterable) and not isinstance(split, str) else [split]
    layers: set[tuple[str, int]] = set()
    for name in (name for text in texts for name in parse_word(text, repair).names):
        if name.kind in ("head", "step") or name.port or name.positions or (name.units and name.units[1] < LAST_UNIT):
            raise name.excerpt.error(repair)
        # Each layer is split into its own kind of part.
        parts = (layer.part for layer in graph.shape.of(name.kind) if layer.part and name.reaches(layer.layer))
        for mark in {part.mark for part in parts} or {""}:
            inside = replace(name, units=(0, LAST_UNIT), mark=mark)
            check(name, graph)
            if name.kind != "f" and not graph.shape.of(name.kind):
                raise name.excerpt.error(repair)
            check(inside, graph)
            layers.update((name.kind, layer) for layer in _to_split(inside, graph.shape))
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
    """The names in a text such as `tok 0.1 1.3`. Lists, ranges, wildcards and clauses are refused."""
    if not isinstance(text, str):
        raise PathalgError(f"{brief(text)} is not text: write names as strings, such as '9.9' (9.1 is not 9.10)")
    pattern = parse(text)
    if pattern.has_clauses or not text.strip():
        raise PathalgError(f"{brief(text)} should name one step after another, as in '0.1 1.3'")
    for word in pattern.words:
        name = word.names[0]
        ranges = (name.layers, name.heads or name.units, None if isinstance(name.positions, str) else name.positions)
        kinds = (node.kind for node in graph.stage_of if node.kind.key == name.kind)
        needed = 2 if name.kind in ("head", "f") else next((kind.numbers for kind in kinds), 0)
        vague = None in ranges[:needed] or any(span and span[0] != span[1] for span in ranges)
        if len(word.names) > 1 or not word.is_plain or vague or name.kind in ("step", "bias", "change"):
            raise name.excerpt.error("name just one here, such as 0.1: no lists, ranges or wildcards")
        check(name, graph)
    return [word.names[0] for word in pattern.words]


def parse_heads(text: str, shape: Shape) -> tuple[Node, ...]:
    """A head, or a virtual head written from input to output: `0.1 1.3`."""
    heads: list[Node] = []
    for name in single_names(text, lower(shape, FROZEN)):
        head = name.head()
        if head is None or name.positions:
            raise name.excerpt.error("name a head here, such as 0.1")
        if heads and head.layer <= heads[-1].layer:
            raise name.excerpt.error("a virtual head runs from input to output: each layer must be later")
        heads.append(head)
    return tuple(heads)


def parse_one_head(text: str, shape: Shape) -> Node:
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
        found = [(n, step) for n, step in found if not step.port] or found  # a main input has no name
        if len(found) > 1:
            raise name.excerpt.error(f"a whole path names the port of each step that has several, as in {found[-1][1]}")
        reached, step = found[0]
        steps.append(Step(_single(name, step.node), step.port))
    written = [name.positions for name in names if name.positions is not None]
    if written and len(written) < len(names):
        raise first.excerpt.error("a whole path has a position on every word, or on none")
    positions: tuple[Position, ...] = tuple(where if isinstance(where, str) else where[0] for where in written)
    return Path(_single(first, source), tuple(steps), graph.rule.name, positions or None, graph.many_sources)


def _is(name: Name, item: Item) -> bool:
    """Whether a name such as m3.17 is this item or, if the item is a range of parts, lies in it."""
    node = node_of(item)
    if not node.is_part:
        return name.matches(item, True)
    inside = name.units is not None and node.index <= name.units[0] < node.index + node.count
    return inside and replace(name, units=None).matches(item, True) and name.numbers(node.kind)


def _single(name: Name, node: Node) -> Node:
    """The one part of a range that a name picks. Any other node is itself."""
    return replace(node, index=name.units[0], count=1) if node.is_part and name.units else node
