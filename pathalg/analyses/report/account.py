"""All that the page shows of one run: its ranking, its explanation, and the components and rows that they name."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass

from pathalg.analyses.explanation.figure import drawn_flows
from pathalg.analyses.explanation.groups import given_words
from pathalg.analyses.explanation.printing import route_table, what_it_does
from pathalg.analyses.explanation.result import Explanation, Group
from pathalg.analyses.explanation.summary import sentences
from pathalg.analyses.ranking import Ranked, Ranking, status_line
from pathalg.analyses.report.calls import Call, Language
from pathalg.analyses.report.inside import Inside
from pathalg.analyses.report.listings import Listing, Listings, arrow_pattern, is_thorough, may_repeat
from pathalg.analyses.report.pictures import figure_forms
from pathalg.analyses.report.places import Places
from pathalg.analyses.report.rows import MAX_ROWS, in_row, row_record
from pathalg.engine.run import Run
from pathalg.engine.transitions import Binding
from pathalg.errors import PathalgError
from pathalg.model.kinds import DICTIONARY
from pathalg.model.nodes import Node, Path, Position, Step, node_of, placed_items
from pathalg.paths.notation import parse_word
from pathalg.paths.positions import template
from pathalg.paths.selection import Paths, PathSet
from pathalg.rendering.graphviz_files import NoGraphvizError
from pathalg.symbolic.printers import TEXT
from pathalg.symbolic.terms import term
from pathalg.text import counted, printable, unbroken_quotes
from pathalg.types import Record, Splits

POOL = 3  # the length of the ranking that routes take their paths from, in lengths of the page's own
SHORT = 15  # paths that are ranked for a further cue
STARTS = 12  # sources listed, where the baseline is another model


@dataclass(frozen=True)
class Request:
    """What `report` was given."""

    paths: Paths | None
    top: int
    positions: bool | str
    prove: bool
    check: bool
    names: object
    split: Splits | None
    groups: int | None = None


class Account:
    """Writes the lists, and notes each path and component that they name, and where each head is shown."""

    def __init__(self, run: Run, request: Request, language: Language, first: "Account | None" = None) -> None:
        """A further cue's account follows the page's `first`, and has at most one short ranking for all its lists."""
        self.run, self.request, self.language, self.is_first = run, request, language, first is None
        self.chosen = run.select(request.paths, request.split)
        split = _split(run.select(None, request.split))
        self.resolution = run.resolution(request.positions, self.chosen)
        self.explanation: Explanation | None = None
        self.notes: list[str] = []
        if run.graph.rule.uses_baseline:
            names, self.notes = _own_groups(run, request.names)
            asked = {"groups": request.groups, "names": names, "check": request.check, "split": split}
            self.explanation_call = Call("explain", None, asked)
            self.explanation = self.explanation_call.on(run)
        groups = self.explanation.groups if self.explanation else []
        self.places = Places.of(run, [parse_word(group.pattern, "") for group in groups])
        self.inside = Inside(run, self.places, language)
        options = {name: getattr(request, name) for name in ("top", "positions", "prove", "check")}
        self.ranking_call = Call("rank", request.paths, options | {"split": split})
        self.ranking: Ranking | None = self.ranking_call.on(run) if first is None or request.paths is not None else None
        self.listings = None
        if self.explanation and self.places.classes is not None:
            top = POOL * request.top if first is None else min(request.top, SHORT)
            top = top if is_thorough((first or self).ranking) else 0
            self.listings = Listings(run, self.places, _split(run.select(groups, request.split)) or split, top)
        self.pool = self.listings.pool if self.listings else None
        if self.ranking is None and self.listings and self.pool is not None:
            self.ranking_call, self.ranking = self.listings.call, self.pool
        self.searches_all = first is None and is_thorough(self.pool)
        self.paths: dict[str, Record] = {}
        self.nodes: dict[str, Node] = {}
        self.queries: dict[Node, dict[Position, None]] = defaultdict(dict)

    def record(self) -> Record:
        """The components and rows come last, since they hold whatever the lists have named."""
        question, explanation = self.run.question, self.explanation
        effect = explanation.total if explanation else self.run.output
        if self.chosen.is_everything and self.ranking is not None and not explanation:
            effect = self.ranking.total
        ranking = self._ranking(effect)
        if self.listings and self.pool is not None:  # the page's search finds these too
            self._listing(_whole(self.listings.call, self.pool))
        return {
            "explains": printable(unbroken_quotes(question.explained())),
            "effect": effect,
            "n_rows": question.rows,
            "lines": list(map(printable, question.lines(total=effect))),
            "notes": list(map(printable, question.notes)),
            "baseline_model": question.baseline_model and printable(question.baseline_model.words(question.model)),
            "ranking": ranking,
            "explanation": explanation and self._explanation(explanation),
            "paths": self.paths,
            "components": self._components(),
            "rows": [self._row(row) for row in range(len(self.run.rows))[:MAX_ROWS]],
        }

    def _ranking(self, effect: float) -> Record:
        """The sum of all paths is the effect. It is given once, so that no two roundings of it can differ."""
        ranking, is_everything = self.ranking, self.chosen.is_everything
        if ranking is None:
            return self._listing(Listing(self.ranking_call, [])) | {"value": effect, "pattern": None}
        notes = [status_line(ranking), *ranking.question.notes[len(self.run.question.notes) :]]
        return self._listing(_whole(self.ranking_call, ranking)) | {
            "value": effect if is_everything else ranking.total,
            "pattern": None if is_everything else printable(ranking.pattern),
            "size": counted(ranking.set_size, "path"),
            "notes": notes if len(ranking) else [_why_no_paths(self.run, self.chosen)],
        }

    def _explanation(self, explanation: Explanation) -> Record:
        numbers, repair = {group.name: j for j, group in enumerate(explanation.groups)}, explanation.repair
        groups = [self._group(group) for group in explanation.groups]
        routes = [
            asdict(route)
            | {"groups": [numbers[name] for name in route.groups]}
            | self._set(route.pattern, self.searches_all or (self.is_first and i == 0))
            for i, route in enumerate(explanation.routes)
        ]
        arrows = [
            self._arrow(explanation, flow) | {end: numbers.get(flow[end]) for end in ("from", "to")}
            for flow in drawn_flows(explanation)
        ]
        return {
            "summary": printable(" ".join(sentences(explanation))),
            "verdict": explanation.verdict,
            "standard_error": explanation.standard_error,
            "remainder": explanation.remainder,
            "scale": explanation.scale,
            "has_shares": explanation.has_shares,
            "notes": self.notes,
            "outside": list(map(printable, route_table(explanation).below)),
            "answers": explanation.answers and [[printable(k), value] for k, value in explanation.answers.items()],
            "command": self.language.write(self.explanation_call),
            "sources": self._named([vars(source) for source in explanation.sources or ()][:STARTS]),
            "repair": repair and vars(repair) | {"responders": self._named(repair.responders)},
            "groups": groups,
            "routes": routes,
            "arrows": arrows,
        }

    def _named(self, records: Sequence[Record]) -> list[Record]:
        """Those whose `node` anything passes, each of which can then be opened."""
        passed = [(record, found[0]) for record in records if (found := self.inside.through(record["node"], 1))]
        for _, largest in passed:
            self._note(node_of(largest.item), None)
        return [{key: record.get(key) for key in ("node", "value", "direct", "patched")} for record, _ in passed]

    def _group(self, group: Group) -> Record:
        word, classes, members = parse_word(group.pattern, ""), self.places.classes, []
        for name in group.members:
            found = self.inside.through(name)
            own = [one for one in found if classes is None or word.matches(one.item, classes[one.position])]
            if own:
                at = self._note(node_of(own[0].item), own[0].position)
                members.append({"name": name, "value": classes and sum(one.value for one in own), "at": at})
        figures = {key: getattr(group, key) for key in ("value", "patched", "patch_effect", "restore_effect")}
        named = {"name": printable(group.name), "members": members}
        return named | figures | self._set(f"through {group.pattern}", False)

    def _arrow(self, explanation: Explanation, flow: Record) -> Record:
        """An arrow counts a path each time that the path takes it, and a pattern counts each path once."""
        pattern = arrow_pattern(self.run, explanation, flow)
        if pattern is None:
            return flow | {"paths": []}
        layer_of = {name: node.layer for name, node in self.nodes.items()}
        may_differ = explanation.within is not None or may_repeat(explanation.groups, flow, layer_of)
        once = Call("sum", pattern).on(self.run) if may_differ else flow["value"]
        differs = abs(once - flow["value"]) > 1e-5 * abs(explanation.scale)
        return flow | self._set(pattern, self.searches_all) | {"once": once if differs else None}

    def _set(self, pattern: str, search: bool) -> Record:
        """`search` says whether it is worth a search of its own, if the long ranking has none of its paths."""
        listed = self.listings and self._listing(self.listings.of(pattern, search))
        return {"pattern": pattern, "paths": []} | (listed or {})

    def _listing(self, listing: Listing) -> Record:
        for row, ranking in listing.rows:
            if str(row.path) not in self.paths:
                self.paths[str(row.path)] = self._path(row, ranking)
        return {"paths": [str(row.path) for row, _ in listing.rows], "command": self.language.write(listing.call)}

    def _path(self, row: Ranked, ranking: Ranking) -> Record:
        path, steps = row.path, []
        for (item, at), shown_at in zip(placed_items(path), self._written(path), strict=True):
            node, port = node_of(item), item.port if isinstance(item, Step) else ""
            steps.append({"name": str(node), "port": port, "at": at, "shown_at": self._note(node, shown_at)})
        by_row = [values[str(path)] for values in ranking.by_row[:MAX_ROWS]]
        return vars(row) | {
            "path": str(path),
            "by_row": by_row if len(self.run.rows) > 1 else None,
            "order": path.order,
            "formula": TEXT(term(path)),
            "steps": steps,
        }

    def _written(self, path: Path) -> Sequence[Position | None]:
        """A path's own positions, or those where it is largest. If neither is known, it is at least known that all
        after its last move is at the position that is read."""
        placed = (row.path for row in self.pool or ())
        alike = next((one for one in placed if (one.source, one.steps) == (path.source, path.steps)), path)
        if positions := path.positions or alike.positions:
            return positions
        example, shape = self.run.rows[0].examples[0], self.run.graph.shape
        read = self.places.resolution.labels(template(example))[example.prompt_length - 1]
        layers = enumerate(((step, shape.layer_of(step.node)) for step in path.steps), 1)
        moved = max((i for i, (step, layer) in layers if layer and step.port in layer.moving_ports), default=0)
        return [None] * moved + [read] * (len(path.nodes) - moved)

    def _note(self, node: Node, at: Position | None) -> Position | None:
        """Where to show it. A head with no position is shown at its strongest."""
        self.nodes |= {str(node): node, str(node.whole): node.whole}
        if node.is_head:
            strongest = self.inside.strongest(node)
            at = strongest if at is None else at
            self.queries[node] |= dict.fromkeys(one for one in (strongest, at) if one is not None)
        return at

    def _components(self) -> Record:
        """Every dictionary is here, though no listed path may name it."""
        loaded = self.run.graph.shape.dictionaries if self.run.graph.rule.uses_baseline else ()
        nodes = {str(node): node for node in (Node(DICTIONARY, one.layer) for one in loaded)} | self.nodes
        return {
            name: self.inside.record(node) | {"positions": list(self.queries.get(node, ()))}
            for name, node in nodes.items()
        }

    def _row(self, row: int) -> Record:
        resolutions = [self.places.resolution, self.resolution]
        record = row_record(self.run, row, self.queries, resolutions)
        if self.explanation is None:
            return record
        own = in_row(self.explanation, self.run, row, self.places)
        record["groups"] = [
            {"description": printable(group.description), "lines": list(map(printable, what_it_does(group)))}
            for group in own.groups
        ]
        try:
            return record | {"figures": figure_forms(own)}
        except NoGraphvizError as error:
            return record | {"undrawn": f"This figure is missing: {error}."}


def _whole(call: Call, ranking: Ranking) -> Listing:
    return Listing(call, [(row, ranking) for row in ranking])


def _split(paths: PathSet) -> list[str] | None:
    return [f"{letter}{layer}" for letter, layer in sorted(paths.graph.split)] or None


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


def _why_no_paths(run: Run, chosen: PathSet) -> str:
    binding = Binding(chosen, run.executor.templates)
    if binding.lattice.empty:
        return "No path fits the pattern. Steps run from input to output, and '...' stands for any steps between."
    if any(binding.reaches(example) for row in run.rows for example in row.examples):
        return "Every path of this set is zero, or as small as rounding. Try a wider pattern, or another target."
    start = "a token that differs from the baseline" if run.graph.rule.uses_baseline else "its source"
    return f"No path of this set leads from {start} to the position that is read. Check the positions and the baseline."
