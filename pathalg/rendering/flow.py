"""Circuit diagrams: components in layer order, joined by edges as wide as what they carry."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import graphviz

from pathalg.errors import PathalgError
from pathalg.graph.lower import Graph
from pathalg.graph.nodes import PORTS, Component, Head, Logits, Mlp, Path, Source
from pathalg.rendering import style
from pathalg.rendering.lanes import choose_lanes
from pathalg.rendering.routes import Router
from pathalg.rendering.style import cell, escaped, small, table

MAX_EDGES = 400
Place = tuple[Source | Component | Logits, int | None]  # a node, and the position that it writes
Link = tuple[Place, Place, str]  # sender, reader and port

THINNEST, THICKEST = 0.7, 9.0  # points
ROW_HEIGHT, TALLEST_ROW, HEIGHT = 64, 130, 440  # points: few rows spread out, up to this height in all
NODE_WIDTH, PORT_WIDTH, LETTER = 92, 15, 7.2  # points, where nodes stand over tokens


def links(path: Path) -> list[Link]:
    places: list[Place] = [*zip(path.nodes, path.positions or [None] * len(path.nodes), strict=True), (Logits(), None)]
    return list(zip(places, places[1:], [*(step.port for step in path.steps), ""], strict=False))


def flows(paths: Iterable[tuple[Path, float]]) -> dict[Link, float]:
    """Each edge carries the sum of the paths over it."""
    sums: dict[Link, float] = defaultdict(float)
    for path, value in paths:
        for link in links(path):
            sums[link] += value
    return dict(sums)


@dataclass
class Flow:
    graph: Graph
    edges: dict[Link, float]
    caption: list[str]
    names: Mapping[str, str]  # a component -> its group's name
    tokens: Sequence[str] = ()
    signed: bool = True
    scaled: bool = True  # the legend gives the widest edge's value
    ids: dict[Place, str] = field(init=False)  # generated, so that no user's text is ever an id

    def __post_init__(self) -> None:
        if len(self.edges) > MAX_EDGES:
            raise PathalgError(
                f"this diagram would have {len(self.edges):,} edges, and over {MAX_EDGES} cannot be read: "
                "draw fewer (--top), or narrow the pattern"
            )
        places = dict.fromkeys(place for sender, reader, _ in self.edges for place in (sender, reader))
        ordered = sorted(places, key=lambda p: (self._stage(p), getattr(p[0], "index", -1), str(p[0]), p[1] or 0))
        self.ids = {place: f"n{i}" for i, place in enumerate(ordered)}
        groups = dict.fromkeys(self.names[str(node)] for node, _ in self.ids if str(node) in self.names)
        self.colours = {name: style.GROUPS[i % len(style.GROUPS)] for i, name in enumerate(groups)}
        self.ports = self.graph.rule == "contrast"
        self.rows = self._rows()
        self.row_height = max(ROW_HEIGHT, min(TALLEST_ROW, HEIGHT // max(1, len(self.rows))))
        self.widest = max(map(abs, self.edges.values()), default=0.0)

    def draw(self) -> graphviz.Digraph:
        placed = any(at is not None for _, at in self.ids)
        layout = {"layout": "nop2"} if placed else {}
        dot = style.digraph(
            "circuit",
            rankdir="BT",
            ranksep=f"{(self.row_height - 42) / 72:.2f}",
            nodesep="0.22",
            outputorder="edgesfirst",
            **layout,
        )
        dot.attr(label=style.caption(self.caption, *self._legend()), labelloc="b")
        routes = self._over_tokens(dot) if placed else self._in_layers(dot)
        thickest = THICKEST if self.signed else THICKEST / 2  # unsigned scores are all of a size
        for i, ((sender, reader, port), value) in enumerate(self.edges.items()):
            dot.edge(
                self.ids[sender],
                self.ids[reader],
                id=f"e{i}",
                **routes.get((sender, reader, port), {}),
                color=(style.POSITIVE if value >= 0 else style.NEGATIVE) + "d9",
                style="solid" if value >= 0 else "dashed",
                penwidth=f"{THINNEST + (thickest - THINNEST) * abs(value) / (self.widest or 1):.1f}",
                arrowhead="none",
                tooltip=f"{sender[0]} to {reader[0]}{':' * bool(port)}{port}",
            )
        return dot

    def _stage(self, place: Place) -> int:
        node = place[0]
        return len(self.graph.stages) if isinstance(node, Logits) else self.graph.stage_of[node]

    def _rows(self) -> list[list[Place]]:
        """One row for each stage. A stage shares the row below if none of that row sends to it."""
        stages: dict[int, list[Place]] = defaultdict(list)
        for place in self.ids:
            stages[self._stage(place)].append(place)
        rows: list[list[Place]] = []
        for places in stages.values():
            below = rows[-1] if rows else []
            joined = any(sender in below and reader in places for sender, reader, _ in self.edges)
            layers = {getattr(node, "layer", str(node)) for node, _ in below + places}
            if below and not joined and len(layers) == 1:
                below += places
            else:
                rows.append(places)
        return rows

    def _in_layers(self, dot: graphviz.Digraph) -> dict[Link, dict[str, str]]:
        """Add the nodes, for dot to place. Like `_over_tokens`, it returns how each edge runs."""
        rows = self.rows
        for i, row in enumerate(rows):
            with dot.subgraph() as rank:
                rank.attr(rank="same")
                for place in row:
                    self._node(rank, place)
            if i:
                dot.edge(self.ids[rows[i - 1][0]], self.ids[row[0]], style="invis", weight="0")
        return {link: {"headport": f"{link[2]}:s"} for link in self.edges if self.ports and link[2]}

    def _over_tokens(self, dot: graphviz.Digraph) -> dict[Link, dict[str, str]]:
        """A column for each token, with a few lanes to spare."""
        rows = self.rows
        columns: dict[int, dict[int, list[Place]]] = defaultdict(lambda: defaultdict(list))
        for r, row in enumerate(rows):
            for place in row:
                written = -1 if place[1] is None else place[1]
                columns[written if written < 0 else written - len(self.tokens)][r].append(place)
        left, numbers = 0.0, {place: i for i, place in enumerate(self.ids)}
        lanes: dict[int, list[float]] = {}
        for at, text in self._axis(sorted(columns)):
            column = list(columns[at].values()) if at is not None else []
            count = max(map(len, column), default=0) + (len(column) > 3)
            width = max(count * NODE_WIDTH, LETTER * len(text) + 10)
            own = [left + width / 2 + (lane + 0.5 - count / 2) * NODE_WIDTH for lane in range(count)]
            lanes |= {numbers[place]: own for places in column for place in places}
            word = f"<B>{escaped(text)}</B>" if column else small(text, 12)
            index = " " if at is None else str(at + len(self.tokens) if self._from_start() else at)
            bar = cell("", bgcolor=style.MUTED if column else "white", width=int(width - 8), height=2, cellpadding=0)
            label = table([[bar], [cell(word, cellpadding=3)], [cell(small(index))]])
            dot.node(f"t{left:.0f}", f"<{label}>", pos=f"{left + width / 2:.0f},-46")
            left += width + 4
        row_of = {numbers[place]: r for r, row in enumerate(rows) for place in row}
        widest_first = sorted(self.edges, key=lambda link: -abs(self.edges[link]))
        x = choose_lanes(row_of, lanes, [(numbers[sender], numbers[reader]) for sender, reader, _ in widest_first])
        for place, i in numbers.items():
            self._node(dot, place, pos=f"{x[i]:.0f},{row_of[i] * self.row_height}")
        router = Router(((x[i], row_of[i]) for i in x), self.row_height)

        def end(place: Place, side: int, port: str = "") -> tuple[float, float]:
            """Just inside the node, which is drawn over the edge."""
            tall = self.ports and isinstance(place[0], Head)
            across = PORT_WIDTH * (PORTS.index(port) - 1) if tall and port else 0
            return x[numbers[place]] + across, row_of[numbers[place]] * self.row_height + side * (15 if tall else 9)

        return {link: {"pos": router.spline(end(link[0], 1), end(link[1], -1, link[2]))} for link in widest_first}

    def _from_start(self) -> bool:
        return all(at is None or at >= 0 for _, at in self.ids)

    def _axis(self, used: list[int]) -> list[tuple[int | None, str]]:
        """Positions from the end, with their tokens. A stretch that nothing writes to is one short entry."""
        entries: list[tuple[int | None, str]] = []
        for before, at in zip([-len(self.tokens) - 1, *used], used, strict=False):
            gap = "".join(self.tokens[max(before + 1, -len(self.tokens)) : at] if -at <= len(self.tokens) else ())
            if gap.strip():
                entries.append((None, gap.strip() if len(gap) <= 16 else "… " + re.sub(r"^\S*\s", "", gap[-15:])))
            token = self.tokens[at] if -at <= len(self.tokens) else "?"
            entries.append((at, (token.strip(" ") or "␣")[:20]))
        return entries

    def _node(self, dot: graphviz.Digraph, place: Place, **attributes: str) -> None:
        node, group = place[0], self.names.get(str(place[0]))
        fill = style.HEAD if isinstance(node, Head) else style.MLP if isinstance(node, Mlp) else style.END
        rows = [[cell(f"<B>{node}</B>", colspan=3, width=48, cellpadding=3)]]
        if self.ports and isinstance(node, Head):
            used = {port for _, reader, port in self.edges if reader == place}
            letters = (small(p, 11, style.INK if p in used else style.FAINT) for p in PORTS)
            rows.append(
                [cell(text, port=p, border=1, sides="T", cellpadding=0) for p, text in zip(PORTS, letters, strict=True)]
            )
        label = table(rows, border=1, style="rounded", color=style.MUTED, bgcolor=self.colours.get(group or "", fill))
        dot.node(self.ids[place], f"<{label}>", id=self.ids[place], tooltip=str(node), **attributes)

    def _legend(self) -> list[str]:
        widest = cell(small(f"widest edge {self.widest:.3g}" if self.scaled else "width is magnitude", 11))
        signs = [
            style.swatch(style.POSITIVE),
            cell(small("raises", 11)),
            style.swatch(style.NEGATIVE, dashed=True),
            cell(small("lowers;", 11)),
        ]
        rows = [style.centred([*signs * self.signed, widest])]
        if self.ports:
            rows.append(small("Read upward. An edge enters a head by its query, key or value.", 11))
        groups = [
            cell(small(name[:40], 11, style.INK), bgcolor=colour, cellpadding=3)
            for name, colour in self.colours.items()
        ]
        return rows + [style.centred(groups[i : i + 3]) for i in range(0, len(groups), 3)]
