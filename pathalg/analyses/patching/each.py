"""The sets that `--each` patches in turn: one for each sender, or for each layer and position."""

from collections.abc import Sequence

from pathalg.analyses.patching.results import HeadMap, PositionMap
from pathalg.engine.batch import first_slot
from pathalg.engine.run import Run
from pathalg.errors import PathalgError
from pathalg.model.nodes import Item, Position, node_of, singles
from pathalg.model.shape import LayerShape
from pathalg.paths.automaton import PatternAutomaton
from pathalg.paths.notation import Pattern, parse_word
from pathalg.paths.positions import template
from pathalg.paths.selection import Paths, PathSet
from pathalg.rendering.charts import cell_of

SLOT = "{}"
MAX_SETS = 20_000


def for_each(
    run: Run, paths: Paths | None, each: str, everywhere: bool
) -> tuple[dict[str, PathSet], PositionMap | HeadMap | None]:
    """The sets by name, and their places in a map, which neurons and features do not have.

    `everywhere` says that a patch can matter before the first token that differs.
    """
    if each == "position":
        return _by_position(run, paths, everywhere)
    if not isinstance(paths, str) or SLOT not in paths:
        raise PathalgError(f"mark where each sender goes with {SLOT}, as in '... {SLOT} 9.9:q ...'")
    word = parse_word(str(each), "the senders are one word, such as head, mlp, _ or 7-8._, or position")
    for name in word.names:
        if name.port or name.positions:
            raise name.excerpt.error(f"put a port or position after the {SLOT} in the pattern, not here")
    named = PathSet(run.graph, PatternAutomaton(Pattern(each, (word,), (), (), None)), each)
    items: list[Item] = [step for stage in named.lattice().stages for step in stage.steps]
    items += [source for stage in run.graph.stages for source in stage.sources if source.is_change]
    nodes = (node for item in items if word.matches(item, frozenset()) for node in singles(node_of(item)))
    senders = {str(node): node for node in nodes}
    sets = _with_paths(run, {sender: paths.replace(SLOT, sender) for sender in senders})
    if any(senders[name].is_part or senders[name].is_change for name in sets):
        return sets, None
    return sets, HeadMap({name: cell_of(senders[name]) for name in sets})


def _by_position(run: Run, paths: Paths | None, everywhere: bool) -> tuple[dict[str, PathSet], PositionMap]:
    """With `@{}` the pattern gets each position. With `{}` it gets each layer's heads, and its MLP, at each position.
    With neither, the set's paths are patched as they stand in the stream at each position before each layer."""
    shape, first = run.graph.shape, run.rows[0].examples[0]
    resolution = run.resolution(True, run.select(None))
    labels: set[Position | None] = set()
    for example in (example for row in run.rows for example in row.examples):
        labels.update(resolution.labels(template(example))[0 if everywhere else first_slot(example, run.graph) :])
    columns = resolution.columns(labels, template(first), run.question.tokens)

    text = paths if isinstance(paths, str) and SLOT in paths else None
    cells: dict[str, tuple[str, str]] = {}
    patterns: dict[str, Paths] = {}
    for at, column in columns.items():
        rows: dict[str, Paths]
        if text is not None and f"@{SLOT}" in text:
            rows = {"": text.replace(SLOT, str(at))}
        elif text is not None:
            words = [word for layer in shape.layers for word in _words([layer])]
            rows = {word: text.replace(SLOT, f"{word}@{at}") for word in words}
        else:
            rows = {f"resid_pre {layer}": _in_stream(run, layer, at) for layer in range(shape.n_layers)}
            if paths is not None:
                rows = {row: run.select(paths).combined("&", some) for row, some in rows.items()}
        for row, chosen in rows.items():
            patterns[f"{row}@{at}"], cells[f"{row}@{at}"] = chosen, (row, column)
    sets = _with_paths(run, patterns)
    cells = {name: cells[name] for name in sets}
    filled = {row for row, _ in cells.values()}
    return sets, PositionMap(
        cells, [row for row in rows if row in filled], list(columns.values()), in_stream=text is None
    )


def _in_stream(run: Run, layer: int, at: Position | None) -> str:
    """The paths that are at this position as the stream enters this layer."""
    layers = list(run.graph.shape.layers)
    earlier = ["tok", *["pos"] * run.graph.unequal, *_words([one for one in layers if one.layer < layer])]
    made = (source for stage in run.graph.stages[:-1] for source in stage.sources if source.is_change)
    earlier += [str(change) for change in made if change.layer < layer or not change.kind.numbers]
    later = _words([one for one in layers if one.layer >= layer])
    return f"... {','.join(f'{word}@{at}' for word in earlier)} {','.join(later)}*"


def _words(layers: Sequence[LayerShape]) -> list[str]:
    """A name for each kind among some consecutive layers, such as 0-3._ and m0-3."""
    words = []
    for kind in {layer.kind.key: layer.kind for layer in layers}.values():
        first, *others = (layer.layer for layer in layers if layer.kind.key == kind.key)
        words.append(f"{kind.letter}{first}" + (f"-{others[-1]}" if others else "") + "._" * (kind.numbers == 2))
    return words


def _with_paths(run: Run, patterns: dict[str, Paths] | dict[str, str]) -> dict[str, PathSet]:
    """Those that give the pattern no path are left out."""
    if len(patterns) > MAX_SETS:
        raise PathalgError(f"{len(patterns):,} patches are over the limit of {MAX_SETS:,}: find candidates with nodes")
    sets = {name: chosen for name, pattern in patterns.items() if (chosen := run.select(pattern))}
    if not sets:
        raise PathalgError("no sender gives this pattern a path: senders must come before the steps after them")
    return sets
