"""Results -> circuit diagrams."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import groupby, pairwise
from typing import TYPE_CHECKING, Any

from pathalg.errors import PathalgError, brief
from pathalg.facade import inner
from pathalg.isolation import plain_torch
from pathalg.model.graph import Graph, graph_of, lower
from pathalg.model.nodes import Item, Logits, Node, Path, node_of
from pathalg.model.rules import CONTRAST
from pathalg.paths.automaton import Reader
from pathalg.paths.circuit_file import SavedCircuit
from pathalg.paths.names import check, group_word, parse_one_head
from pathalg.paths.notation import EVERYTHING, parse
from pathalg.questions.question import Question
from pathalg.rendering.flow import Flow, Link, flows
from pathalg.results.ranking import Ranked, Ranking, Rows
from pathalg.results.roles import role_of
from pathalg.text import as_typed, counted, number, quoted, readable, unbroken_quotes, visible

if TYPE_CHECKING:
    from pathalg.analyses.composition import Composition
    from pathalg.interventions.circuits import ScoredCircuit

LONGEST_PROMPT = 100  # characters, in a caption
LEAST_COPYING = 0.9  # the score that earns a head that name


def of_paths(
    graph: Graph, paths: Iterable[tuple[Path, float]], caption: list[str], tokens: Sequence[str], names: object
) -> Flow:
    """Any paths, each with its value. `tokens` is needed only if they have positions."""
    edges = flows(paths)
    units = {node for (node, _), _, _ in edges if isinstance(node, Node) and node.is_part}
    return Flow(graph, edges, caption, group_names(graph, names, units=units), tokens)


def of_ranking(ranking: Ranking, names: object, rows: Sequence[Ranked] | None = None) -> Flow:
    """`rows` is a slice of it."""
    shown = ranking.rows if rows is None else rows
    what = f"{'top ' * (shown[:1] == ranking.rows[:1])}{counted(len(shown), 'path')}"
    question, drawn = inner(ranking).question, math.fsum(row.value for row in shown)
    lines = _caption(question, what, drawn, ranking.total)
    if ranking.pattern != EVERYTHING:
        subset = f"the set {brief(ranking.pattern, 48)}: {_short(ranking.total)}"
        lines = [*question_caption(question, ranking.output), subset, f"its {lines[-1]}"]
    return of_paths(inner(ranking).graph, [(row.path, row.value) for row in shown], lines, ranking.tokens, names)


def of_rows(rows: Rows, names: object) -> Flow:
    return of_ranking(inner(rows), names, rows)


def of_path(given: Path | Ranked, names: object) -> Flow:
    """A path alone knows neither its model nor its tokens, so each of its nodes is a stage, and positions are named
    in the caption."""
    path, value = (given.path, given.value) if isinstance(given, Ranked) else (given, 1.0)
    caption = f"{path}: {number(value)}" if isinstance(given, Ranked) else str(path)
    graph = graph_of(path)
    flow = of_paths(graph, [(replace(path, positions=None), value)], [caption], (), None)
    flow.scaled, members = False, {str(node) for node in path.nodes}
    groups = group_names(graph, names, False, [node for node in path.nodes if node.is_part])
    return replace(flow, names={node: name for node, name in groups.items() if node in members})


def of_circuit(circuit: ScoredCircuit, names: object) -> Flow:
    table, run = circuit.table, circuit.run
    scores = {
        (table.senders[i], table.readers[j]): float(circuit.scores[i, j]) for i, j in circuit.mask.nonzero().tolist()
    }
    flow = _of_edges(run.graph, scores, [], names)  # first, since it refuses a diagram that is too large
    with plain_torch():
        flow.caption = _caption(run.question, circuit.paths.pattern, circuit.value, run.output)
    return flow


def of_saved_circuit(saved: SavedCircuit, names: object) -> Flow:
    caption = [f"{visible(saved.shape.name)}: a {saved.text}"]
    return _of_edges(lower(saved.shape, CONTRAST), saved.scores, caption, names)


def _of_edges(graph: Graph, scores: Mapping[tuple[Node, Reader], float], caption: list[str], names: object) -> Flow:
    edges: dict[Link, float] = {}
    for (sender, reader), score in scores.items():
        node, port = (reader, "") if isinstance(reader, Logits) else (reader.node, reader.port)
        edges[(sender, None), (node, None), port] = score
    return Flow(graph, edges, caption, group_names(graph, names))


def of_composition(composition: Composition, names: object) -> Flow:
    def place(name: str) -> tuple[Node, None]:
        return parse_one_head(name, shape), None

    top, shape = inner(composition)
    graph = lower(shape, CONTRAST)
    pairs = [pair for pair in composition.pairs[:top] if pair["score"] > composition.baseline]
    edges: dict[Link, float] = {
        (place(p["from"]), place(p["to"]), p["port"]): p["score"] - composition.baseline for p in pairs
    }
    lines = [
        f"{graph.shape.name}: the top {len(pairs)} composition scores",
        f"less the random baseline of {composition.baseline:.3f}",
    ]
    return Flow(graph, edges, lines, group_names(graph, names), signed=False)


def group_names(graph: Graph, names: Any, check_names: bool = True, units: Iterable[Node] = ()) -> dict[str, str]:
    """A component -> its group's name, from {"name movers": "9.6,9.9"} or from what `pathalg.heads` gives.
    Neurons and features are many, so only those among `units` are looked at."""
    if hasattr(names, "heads"):
        return {head["head"]: earned for head in names.heads if (earned := _earned(head))}
    if not isinstance(names, Mapping | None):
        raise PathalgError(f"names are {brief(names, 40)}: give {{'name movers': '9.6,9.9'}}, or pathalg.heads(model)")
    groups: dict[str, str] = {}
    items: list[Item] = [item for stage in graph.stages for item in stage.sources + stage.steps] + list(units)
    for group, members in (names or {}).items():
        for name in parse(group_word(group, members)).names():
            if check_names:
                check(name, graph)
            groups |= {str(node_of(item)): str(group) for item in items if name.matches(item, True)}
    return groups


def _earned(head: dict[str, Any]) -> str | None:
    return role_of(head) or ("copying" if head["copying"] >= LEAST_COPYING else None)


def differences(
    tokens: Sequence[str], baseline: Sequence[str], copies: Sequence[Sequence[int]] = ()
) -> list[tuple[str, str]]:
    """The prompt's text and the baseline's in each stretch where they differ, cut only where both have a whole
    character. For an unequal pair, `copies` has the slots at which each run repeats a token."""
    runs = [
        ["" if slot in repeated else token for slot, token in enumerate(run)]
        for run, repeated in zip((tokens, baseline), copies or ((), ()), strict=True)
    ]
    ours, theirs = ({piece.positions.stop for piece in readable(run)} for run in runs)
    spans = [slice(*ends) for ends in pairwise([0, *sorted(ours & theirs)])]
    stretches = []
    for same, group in groupby(spans, lambda span: runs[0][span] == runs[1][span]):
        if not same:
            some = list(group)
            stretch = slice(some[0].start, some[-1].stop)
            stretches.append((as_typed(runs[0][stretch]), as_typed(runs[1][stretch])))
    return stretches


def question_caption(question: Question, total: float) -> list[str]:
    def shortened(run: str) -> str:
        """A long prompt keeps its end, which is what the model continues."""
        text = visible(as_typed(question.own_tokens(run)))
        return quoted(text if len(text) <= LONGEST_PROMPT else "…" + text[-LONGEST_PROMPT:])

    mean = f", mean of {question.rows:,} rows such as" if question.rows > 1 else ""
    lines = [f"{visible(question.model)}{mean}: {shortened('prompt')}"]
    if question.baseline_tokens:
        copies = [question.copies(run) for run in question.alignment or ()]
        changes = dict.fromkeys(differences(question.tokens, question.baseline_tokens, copies))
        few = ", ".join(f"{quoted(b)} for {quoted(a)}" for a, b in changes)
        lines.append(f"baseline: {unbroken_quotes(few) if 0 < len(few) <= LONGEST_PROMPT else shortened('baseline')}")
    return [*lines, f"{unbroken_quotes(question.explained())}: {_short(total)}"]


def _caption(question: Question, what: str, drawn: float, total: float) -> list[str]:
    share = f" ({drawn / total:.0%})" if abs(total) > 1e-6 * abs(drawn) else ""
    return [*question_caption(question, total), f"{what}: {_short(drawn)}{share}"]


def _short(value: float) -> str:
    return f"{value:+.2f}" if 0.1 <= abs(value) < 1e7 else number(value)
