"""Names checked against a model and a rule, so that a slip is an error and never a zero."""

from dataclasses import replace

from pathalg.errors import PathalgError, brief
from pathalg.graph.lower import Graph, lower
from pathalg.graph.nodes import Head, Mlp, Path, Source, Step
from pathalg.graph.shape import Shape
from pathalg.paths.notation import Name, parse


def check(name: Name, graph: Graph) -> None:
    shape, layers = graph.shape, graph.shape.n_layers
    beyond = name.layers is not None and name.layers[1] >= layers
    bare = str(name.place).partition("@")[0].partition(":")[0]
    if name.kind == "head":
        if not layers:
            raise name.place.error(f"{shape.name} has no heads: its only path from the input is tok")
        if beyond or (name.heads is not None and name.heads[1] >= shape.n_heads):
            last = Head(layers - 1, shape.n_heads - 1)
            raise name.place.error(f"no head {bare}: {shape.name} has heads 0.0 to {last}")
    if name.port in ("q", "k") and graph.rule != "contrast":
        raise name.place.error(
            f"under the {graph.rule} rule heads are entered by v only: give a baseline, or ask for the contrast rule"
        )
    if name.kind in ("m", "bm") and not shape.mlp:
        raise name.place.error(f"{shape.name} has no MLPs: leave this out")
    if name.kind in ("head", "step"):
        return
    if not _present(name, graph):
        rules = [rule for rule in ("frozen", "gate") if _present(name, lower(shape, rule))]
        if rules:
            raise name.place.error(f"{bare} is no source under the {graph.rule} rule: ask for the {rules[0]} rule")
        sources = dict.fromkeys(node.kind for node in graph.stage_of if isinstance(node, Source))
        raise name.place.error(f"{shape.name} has no source {bare}: its kinds of source are {', '.join(sources)}")
    if beyond:
        kind = name.kind
        raise name.place.error(f"no {bare}: {shape.name} has {kind}0 to {kind}{layers - 1}")


def _present(name: Name, graph: Graph) -> bool:
    """Whether the graph has anything of this name's kind."""
    kind = replace(name, layers=None, positions=None)
    items: tuple[Source | Step, ...] = tuple(
        item for stage in (*graph.stages[:3], graph.stages[-1]) for item in stage.sources + stage.steps
    )
    return any(kind.matches(item, frozenset()) for item in items)


def single_names(text: str, graph: Graph) -> list[Name]:
    """The words of a text that may only name one thing after another."""
    if not isinstance(text, str):
        raise PathalgError(f"{brief(text)} is not text: write names as strings, such as '9.9' (9.1 is not 9.10)")
    pattern = parse(text)
    if pattern.through or pattern.avoiding or pattern.order or not text.strip():
        raise PathalgError(f"{brief(text)} should name one step after another, as in '0.1 1.3'")
    for word in pattern.words:
        name = word.names[0]
        ranges = (name.layers, name.heads, name.positions)
        needed = {"head": 2, "m": 1, "b": 1, "bm": 1}.get(name.kind, 0)
        vague = None in ranges[:needed] or any(span and span[0] != span[1] for span in ranges)
        if len(word.names) > 1 or word.optional or word.repeats or vague or name.kind in ("step", "bias"):
            raise name.place.error("name just one here, such as 0.1: no lists, ranges or wildcards")
        check(name, graph)
    return [word.names[0] for word in pattern.words]


def parse_heads(text: str, shape: Shape) -> tuple[Head, ...]:
    """A head, or a virtual head written from input to output: `0.1 1.3`."""
    heads: list[Head] = []
    for name in single_names(text, lower(shape, "frozen")):
        head = name.head()
        if head is None or name.positions:
            raise name.place.error("name a head here, such as 0.1")
        if heads and head.layer <= heads[-1].layer:
            raise name.place.error("a virtual head runs from input to output: each layer must be later")
        heads.append(head)
    return tuple(heads)


def parse_one_head(text: str, shape: Shape) -> Head:
    head, *others = parse_heads(text, shape)
    if others:
        raise PathalgError("a virtual head has no queries and keys of its own: name one head")
    return head


def parse_path(text: str, graph: Graph) -> Path:
    """One whole path, as it prints."""
    names = single_names(text, graph)
    first = names[0]
    layer = first.layers[0] if first.layers else None
    sources = [n for n in graph.stage_of if isinstance(n, Source) and (n.kind, n.layer) == (first.kind, layer)]
    if not sources:
        raise first.place.error("a whole path starts with its source, such as tok")
    steps, stage = [], graph.stage_of[sources[0]]
    for name in names[1:]:
        node = name.head() or (Mlp(name.layers[0]) if name.kind == "m" and name.layers else None)
        if node is None or graph.stage_of.get(node, -1) <= stage:
            raise name.place.error(f"under the {graph.rule} rule this cannot follow what comes before it")
        if isinstance(node, Head) and graph.rule == "contrast" and name.port is None:
            raise name.place.error(f"a whole path names each head's port, as in {node}:v")
        stage = graph.stage_of[node]
        steps.append(Step(node, (name.port or "v") if isinstance(node, Head) else ""))
    positions = tuple(name.positions[0] for name in names if name.positions)
    if positions and len(positions) < len(names):
        raise first.place.error("a whole path has a position on every word, or on none")
    return Path(sources[0], tuple(steps), graph.rule, positions or None)
