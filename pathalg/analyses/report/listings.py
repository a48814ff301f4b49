"""The largest paths of each route, group and arrow of an explanation.

Those paths of one long ranking that lie in a set are the start of that set's own ranking. So one search serves most of
the sets, and only those that it misses get a search of their own.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import islice

from pathalg.analyses.explanation.result import Explanation, Group
from pathalg.analyses.ranking import Ranked, Ranking
from pathalg.analyses.report.calls import Call
from pathalg.analyses.report.places import Places
from pathalg.engine.run import Run
from pathalg.model.nodes import placed_items
from pathalg.paths.automaton import Automaton
from pathalg.paths.notation import Name, parse_word
from pathalg.types import Record

MOST, FEW = 12, 4  # paths that a set lists, from the long ranking and from a search of its own


@dataclass(frozen=True)
class Listing:
    """`call` gives just these rows, each of which is from the ranking beside it."""

    call: Call
    rows: list[tuple[Ranked, Ranking]]


def is_thorough(ranking: Ranking | None) -> bool:
    """A search that stopped early may lack what a set's own search finds. Where a total is spread, so may any, and
    searches are slow, and single paths say little."""
    return ranking is not None and ranking.complete and not ranking.spread


class Listings:
    def __init__(self, run: Run, places: Places, split: list[str] | None, top: int) -> None:
        """`split` must hold every layer that a group goes inside. With a `top` of 0 there is no long ranking."""
        self.run, self.places = run, places
        self.call = Call("rank", None, {"top": top, "positions": places.positions, "split": split})
        self.pool: Ranking | None = self.call.on(run) if top else None

    def of(self, pattern: str, search: bool) -> Listing:
        """With no `search`, a small set may list nothing."""
        chosen = self.run.select(pattern, self.call.options["split"])
        rows = []
        if self.pool is not None and is_thorough(self.pool):
            rows = [(row, self.pool) for row in islice(self._rows_in(self.pool, chosen.automaton), MOST)]
        call = replace(self.call, paths=pattern, options={**self.call.options, "top": len(rows) or FEW})
        if search and not rows:
            own = call.on(self.run)
            rows = [(row, own) for row in own]
        return Listing(call, rows)

    def _rows_in(self, pool: Ranking, automaton: Automaton) -> Iterator[Ranked]:
        classes, symbol = self.places.classes, cache(automaton.symbol)
        assert classes is not None
        for row in pool:
            source, *steps = (symbol(item, classes[at]) for item, at in placed_items(row.path))
            state = automaton.start
            while steps and state is not None:
                state = automaton.move(state, steps.pop())
            if state is not None and automaton.accepts(state, source):
                yield row


def arrow_pattern(run: Run, explanation: Explanation, flow: Record) -> str | None:
    """The paths that go from one group to the next with no group between. No pattern says that of features on the
    stream, which any path may pass unnamed."""
    groups = {group.name: group for group in explanation.groups}
    every = ",".join(group.pattern for group in explanation.groups)
    if not groups or any(name.kind == "f" for name in parse_word(every, "").names):
        return None
    before = [] if flow["from"] is None else ["...", groups[flow["from"]].pattern]
    after = [] if flow["to"] is None else [_entered(run, groups[flow["to"]], flow["port"]), "..."]
    return " ".join([*before, f"^{every}*", *after])


def _entered(run: Run, group: Group, port: str) -> str:
    """Those of a group's names that have this port, each with it written."""

    def has_port(name: Name) -> bool:
        layers = (layer for layer in run.graph.shape.layers if name.kind in ("step", layer.kind.key))
        return name.port == port if name.port else any(port in layer.ports for layer in layers)

    def written(name: Name) -> str:
        _, at, position = str(name.excerpt).partition("@")
        return f"{name.bare}{':' * bool(port)}{port}{at}{position}"

    return ",".join(written(name) for name in parse_word(group.pattern, "").names if has_port(name))


def may_repeat(groups: Sequence[Group], flow: Record, layer_of: dict[str, int]) -> bool:
    """Whether a path can come back to an arrow's first group after its second, and so take the arrow twice."""
    layers = {group.name: [layer_of[name] for name in group.members if name in layer_of] for group in groups}
    first, second = layers.get(flow["from"]), layers.get(flow["to"])
    return bool(first and second and min(second) <= max(first))
