"""Everything that a run's page shows, as plain data."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass

from pathalg.analyses.explanation.account import explain
from pathalg.analyses.explanation.figure import drawn_flows, figure
from pathalg.analyses.explanation.groups import given_words
from pathalg.analyses.explanation.printing import what_it_does
from pathalg.analyses.explanation.result import Explanation, Group
from pathalg.analyses.explanation.summary import verdict_lines
from pathalg.analyses.ranking import Ranking, rank, status_line
from pathalg.analyses.report.attention import MAX_QUERIES, MAX_ROWS, row_record
from pathalg.analyses.report.inside import Inside, holder
from pathalg.analyses.report.places import Membership
from pathalg.analyses.report.routes import Valued, groups_crossed, placed, stretches
from pathalg.arguments import whole_number
from pathalg.engine.run import Run
from pathalg.engine.transitions import Binding
from pathalg.errors import PathalgError
from pathalg.model.nodes import Node, Path, Position, Step, node_of, placed_items
from pathalg.paths.names import graph_for
from pathalg.paths.notation import parse_word
from pathalg.paths.positions import Resolution, template
from pathalg.paths.selection import Paths, PathSet
from pathalg.rendering import style
from pathalg.rendering.graphviz_files import NoGraphvizError, laid_out
from pathalg.rendering.names import group_names
from pathalg.symbolic.printers import TEXT
from pathalg.symbolic.terms import term
from pathalg.text import as_typed, counted, printable, unbroken_quotes, visible
from pathalg.types import Record, Splits

MAX_PATHS = 300


@dataclass(frozen=True)
class Request:
    """What `report` was given. From the shell, `command` is the model and the question as they would be typed."""

    paths: Paths | None
    top: int
    positions: bool | str
    prove: bool
    check: bool
    names: object
    split: Splits | None
    command: Mapping[str, str] | None = None


def gather(run: Run, request: Request) -> Record:
    labels = group_names(run.graph, request.names)
    top = whole_number("top", request.top, 1, MAX_PATHS)
    ranking = rank(
        run,
        request.paths,
        top,
        positions=request.positions,
        prove=request.prove,
        check=request.check,
        split=request.split,
    )
    chosen = run.select(request.paths, request.split)
    explanation = None
    notes: list[str] = []
    if run.graph.rule.uses_baseline:
        groups, notes = _own_groups(run, request.names)
        explanation = explain(run, names=groups, check=request.check, split=request.split)
    contents = _Contents(run, ranking, run.resolution(request.positions, chosen), explanation)
    # The components and rows come last, since they hold whatever the lists have named.
    return {
        "question": _question(run, ranking),
        "ranking": contents.of_ranking(chosen),
        "explanation": explanation and contents.of_explanation(explanation, notes),
        "unexplained": None if explanation else _why_no_explanation(run),
        "components": contents.components(),
        "rows": contents.rows(),
        "labels": {node: printable(name) for node, name in labels.items()},
        "command": request.command,
        "most_queries": MAX_QUERIES,
        "colours": {"positive": style.POSITIVE, "negative": style.NEGATIVE, "groups": style.GROUPS},
    }


class _Contents:
    """Writes the lists, and notes each component that they name and each position that a head is shown at."""

    def __init__(self, run: Run, ranking: Ranking, resolution: Resolution, explained: Explanation | None) -> None:
        self.run, self.ranking, templates = run, ranking, run.executor.templates
        groups = explained.groups if explained else []
        self.words = [parse_word(group.pattern, "") for group in groups]
        self.membership = (
            Membership.coarsest(self.words, templates) if explained else Membership([], Resolution("number", templates))
        )
        self.ranked = Membership(self.words, resolution)
        members = [member for group in groups for member in group.members]
        nodes = [str(node) for row in ranking for node in row.path.nodes]
        self.inside = Inside(run, self.membership.resolution, {*members, *nodes})
        self.kinds: dict[str, str] = {}  # of each component that is named
        self.queries: dict[Node, dict[Position, None]] = defaultdict(dict)
        paths = [row.path for row in ranking]
        self.listed = [
            Valued(
                row.path,
                row.value,
                row.standard_error,
                [values[str(row.path)] for values in ranking.by_row] if len(run.rows) > 1 else None,
            )
            for row in ranking
        ]
        self.placed, self.routing = self.listed, self.ranked
        if explained and not (resolution.by and self.ranked.is_exact):
            self.placed = placed(run, ranking.graph, paths, self.membership.resolution, self.inside)
            self.routing = self.membership

    def of_ranking(self, chosen: PathSet) -> Record:
        ranking = self.ranking
        paths = [
            record | self._path(valued, self._written(valued.path))
            for record, valued in zip(ranking.records(), self.listed, strict=True)
        ]
        return {
            "paths": paths,
            "total": ranking.total,
            "pattern": None if chosen.is_everything else printable(ranking.pattern),
            "size": counted(ranking.set_size, "path"),
            "notes": _ranking_notes(ranking, self.run) if paths else [_why_no_paths(self.run, chosen)],
        }

    def of_explanation(self, explanation: Explanation, notes: list[str]) -> Record:
        numbers = {group.name: j for j, group in enumerate(explanation.groups)}
        by_route = defaultdict(list)
        graph = self.ranking.graph
        # A group of single neurons holds only a part of a path that crosses their whole MLP.
        if graph_for([name for word in self.words for name in word.names], graph).split == graph.split:
            for valued in self.placed:
                by_route[groups_crossed(valued.path, self.routing)].append(valued)
        routes = []
        for route in explanation.routes:
            crossed = [numbers[name] for name in route.groups]
            paths = [self._path(valued, valued.path.positions or ()) for valued in by_route[frozenset(crossed)]]
            routes.append(asdict(route) | {"groups": crossed, "paths": paths})
        return {
            "total": explanation.total,
            "standard_error": explanation.standard_error,
            "remainder": explanation.remainder,
            "relative": explanation.verdict != "near zero",
            "notes": notes + verdict_lines(explanation),
            "groups": [self._group(j, group) for j, group in enumerate(explanation.groups)],
            "routes": routes,
            "arrows": [
                flow | {end: numbers.get(flow[end]) for end in ("from", "to")} for flow in drawn_flows(explanation)
            ],
            **_figure(explanation),
        }

    def components(self) -> Record:
        """Every dictionary is here, though no listed path may name it."""
        loaded = (f"f{dictionary.layer}" for dictionary in self.run.graph.shape.dictionaries)
        kinds = {name: "dictionary" for name in loaded if name in self.inside.units} | self.kinds
        records = {name: self.inside.record(name) | {"kind": kind} for name, kind in kinds.items()}
        for head, positions in self.queries.items():
            shown = [self.inside.strongest(head), *positions]
            self.queries[head] = dict.fromkeys(at for at in shown if at is not None)
            records[str(head)]["positions"] = list(self.queries[head])
        return records

    def rows(self) -> list[Record]:
        resolutions = [self.membership.resolution, self.ranked.resolution]
        return [row_record(self.run, row, self.queries, resolutions) for row in range(len(self.run.rows))[:MAX_ROWS]]

    def _path(self, valued: Valued, written: Sequence[Position | None]) -> Record:
        """`written` is the position that each node is shown at, or None for a head's strongest."""
        steps = []
        for (item, at), shown_at in zip(placed_items(valued.path), written, strict=True):
            node = node_of(item)
            port = item.port if isinstance(item, Step) else ""
            steps.append({"name": str(node), "port": port, "at": at, "shown_at": self._note(node, shown_at)})
        return {
            "path": str(valued.path),
            "value": valued.value,
            "standard_error": valued.standard_error,
            "by_row": valued.by_row and valued.by_row[:MAX_ROWS],
            "order": valued.path.order,
            "formula": TEXT(term(valued.path)),
            "steps": steps,
        }

    def _written(self, path: Path) -> Sequence[Position | None]:
        """A path's own positions, or those of its largest placed path. With neither, only its last stretch is known."""
        alike = (v.path for v in self.placed if (v.path.source, v.path.steps) == (path.source, path.steps))
        if positions := path.positions or next(alike, path).positions:
            return positions
        example, last = self.run.rows[0].examples[0], len(stretches(path)[-1])
        read = self.membership.resolution.labels(template(example))[example.prompt_length - 1]
        return [None] * (len(path.nodes) - last) + [read] * last

    def _note(self, node: Node, at: Position | None) -> Position | None:
        self.kinds[str(node)] = _kind(node)
        if node.is_part:
            self.kinds[holder(node)] = "dictionary" if node.kind.letter == "f" else "mlp"
        if node.is_head:
            at = self.inside.strongest(node) if at is None else at
            self.queries[node] |= {} if at is None else {at: None}
        return at

    def _group(self, j: int, group: Group) -> Record:
        members = []
        for name in group.members:
            nodes = self.inside.nodes[name]
            held = [found for found in nodes if j in (self.membership.groups(found.item, found.position) or ())]
            if held:
                largest = max(held, key=lambda found: abs(found.value))
                value = sum(found.value for found in held) if self.membership.is_exact else None
                members.append(
                    {"name": name, "value": value, "at": self._note(node_of(largest.item), largest.position)}
                )
        return {
            "name": printable(group.name),
            "description": printable(group.description),
            "lines": list(map(printable, what_it_does(group))),
            "pattern": f"through {group.pattern}",
            "value": group.value,
            "members": members,
        }


def _own_groups(run: Run, names: object) -> tuple[dict[str, str] | None, list[str]]:
    """With notes for the reader. Names that cannot be an explanation's groups, such as too many, still label the
    paths' diagram."""
    if not isinstance(names, Mapping):
        return None, []
    try:
        return given_words(run, names) or None, []
    except PathalgError as error:
        reason = str(error).splitlines()[-1].lstrip(" ^")  # without the excerpt, whose marks need a terminal
        note = "These groups were found, and the given names only label the diagram of paths."
        return None, [printable(f"{note} To explain by your own groups, mend this: {reason}.")]


def _kind(node: Node) -> str:
    if node.is_part:
        return "feature" if node.kind.letter == "f" else "neuron"
    return "head" if node.is_head else "mlp" if node.is_component else "source"


def _question(run: Run, ranking: Ranking) -> Record:
    question = ranking.question
    return {
        "model": visible(question.model),
        "rule": question.rule,
        "rows": question.rows,
        "explains": printable(unbroken_quotes(as_typed([question.explained()]))),
        "output": run.output,
        "lines": list(map(printable, question.lines(total=run.output))),
        "notes": list(map(printable, run.question.notes)),
    }


def _figure(explanation: Explanation) -> Record:
    try:
        svg = laid_out(figure(explanation, caption=False), "svg").decode()
    except NoGraphvizError as error:
        return {"figure": None, "undrawn": f"This figure is missing: {error}."}
    return {"figure": svg[svg.index("<svg") :]}


def _ranking_notes(ranking: Ranking, run: Run) -> list[str]:
    return [status_line(ranking), *ranking.question.notes[len(run.question.notes) :]]


def _why_no_paths(run: Run, chosen: PathSet) -> str:
    binding = Binding(chosen, run.executor.templates)
    if binding.lattice.empty:
        return "No path fits the pattern. Steps run from input to output, and '...' stands for any steps between."
    if any(binding.reaches(example) for row in run.rows for example in row.examples):
        return "Every path of this set is zero, or as small as rounding. Try a wider pattern, or another target."
    start = "a token that differs from the baseline" if run.graph.rule.uses_baseline else "its source"
    return f"No path of this set leads from {start} to the position that is read. Check the positions and the baseline."


def _why_no_explanation(run: Run) -> str:
    if run.findings is not None and run.findings.nothing is not None:
        return f"Nothing is explained: {printable(run.findings.nothing)}."
    if run.has_baseline:
        return (
            f"An explanation is of a difference between two runs, and the {run.graph.rule.name} rule reads only one. "
            "To get one, leave out --rule."
        )
    return (
        "An explanation is of a difference between two runs, and this question has no baseline. To get one, give a "
        "prompt that changes the answer (--baseline), or let some be found (--cue auto)."
    )
