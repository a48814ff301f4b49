"""Circuit diagrams: components in layer order, joined by edges as wide as what they carry."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import graphviz

from pathalg.errors import PathalgError
from pathalg.model.graph import Graph, graph_of
from pathalg.model.kinds import HEAD, MLP
from pathalg.model.nodes import REST, Logits, Node, Path, Position
from pathalg.paths.automaton import Reader
from pathalg.rendering import style
from pathalg.rendering.axis import TokenAxis
from pathalg.rendering.lanes import choose_lanes
from pathalg.rendering.names import group_names
from pathalg.rendering.routes import Router
from pathalg.rendering.style import cell, escaped, port_label, small, table
from pathalg.text import number

MAX_EDGES, WIDE_FAN = 400, 6
Place = tuple[Node | Logits, Position | None]  # a node, and the position that it writes
Link = tuple[Place, Place, str]  # sender, reader and port

THINNEST, THICKEST = 0.7, 9.0  # points
ROW_HEIGHT, TALLEST_ROW, HEIGHT = 72, 130, 440  # points: few rows spread out, up to this height in all
NODE_WIDTH, PORT_WIDTH, LETTER = 92, 15, 7.2  # points, where nodes stand over tokens
OTHER_PORTS = {"": "the main input", "g": "a gate", "x": "the experts' input", "r": "a router"}
FAMILIAR = (HEAD, MLP)  # kinds of node that need no line in the legend
ENCLOSURE = {"style": "rounded", "color": style.MUTED, "penwidth": "0.8"}
NAME_WIDTH, NAME_HEIGHT = 44, 26  # points, for an MLP's name beside or under its units


def links(path: Path) -> list[Link]:
    places: list[Place] = [*zip(path.nodes, path.positions or [None] * len(path.nodes), strict=True), (Logits(), None)]
    return list(zip(places, places[1:], [*(step.port for step in path.steps), ""], strict=False))


def is_unit(place: Place) -> bool:
    return isinstance(place[0], Node) and place[0].is_part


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
        ordered = sorted(places, key=self._reading_order)
        self.ids = {place: f"n{i}" for i, place in enumerate(ordered)}
        groups = dict.fromkeys(self.names[str(node)] for node, _ in self.ids if str(node) in self.names)
        self.colours = {name: style.GROUPS[i % len(style.GROUPS)] for i, name in enumerate(groups)}
        self.ports = self.graph.rule.uses_baseline
        self.rows = self._rows()
        self.row_height = max(ROW_HEIGHT, min(TALLEST_ROW, HEIGHT // max(1, len(self.rows))))
        self.widest = max(map(abs, self.edges.values()), default=0.0)
        # Unsigned scores are all of a size, so their widths span only the range that is drawn.
        self.thinnest = 0.0 if self.signed else min(self.edges.values(), default=0.0)

    def draw(self, caption: bool = True) -> graphviz.Digraph:
        """With no caption, only the key to the groups' colours stays."""
        placed = any(at is not None for _, at in self.ids)
        enclosures = not placed and any(map(is_unit, self.ids))  # dot takes their room from between the rows
        layout = {"layout": "nop2"} if placed else {"newrank": "true"} if enclosures else {}
        dot = style.digraph(
            "circuit",
            rankdir="BT",
            ranksep=f"{(self.row_height - 42 + NAME_HEIGHT * enclosures) / 72:.2f}",
            nodesep="0.22",
            outputorder="edgesfirst",
            **layout,
        )
        if caption:
            dot.attr(label=style.caption(self.caption, *self._legend(), *self._key()), labelloc="b")
        elif self.colours:
            dot.attr(label=style.caption([], *self._key()), labelloc="b")
        routes = self._over_tokens(dot) if placed else self._in_layers(dot)
        for i, ((sender, reader, port), value) in enumerate(self.edges.items()):
            dot.edge(
                self.ids[sender],
                self.ids[reader],
                id=f"e{i}",
                **routes.get((sender, reader, port), {}),
                color=(style.NEGATIVE if value < 0 else style.POSITIVE if self.signed else style.UNSIGNED) + "d9",
                style="solid" if value >= 0 else "dashed",
                penwidth=f"{self._width(value):.1f}",
                arrowhead="none",
                tooltip=f"{sender[0]} to {reader[0]}{':' * bool(port)}{port}",
            )
        return dot

    def _width(self, value: float) -> float:
        span, thickest = self.widest - self.thinnest, THICKEST if self.signed else THICKEST * 2 / 3
        return THINNEST + (thickest - THINNEST) * ((abs(value) - self.thinnest) / span if span else bool(value))

    def _reading_order(self, place: Place) -> tuple[object, ...]:
        node, at = place
        index = node.index if isinstance(node, Node) and node.kind.numbers == 2 else -1
        return self._stage(place), index, str(node), isinstance(at, str), at or 0

    def _stage(self, place: Place) -> int:
        node = place[0]
        return len(self.graph.stages) if isinstance(node, Logits) else self.graph.stage_of[node.whole]

    def _ports(self, place: Place) -> tuple[str, ...]:
        """Those that are drawn, where a node has a choice of them."""
        ports = self.graph.ports(place[0]) if self.ports and isinstance(place[0], Node) else ()
        return ports if len(ports) > 1 else ()

    def _rows(self) -> list[list[Place]]:
        """One row for each stage. A stage shares the row below if none of that row sends to it, and neither
        is split into units."""
        stages: dict[int, list[Place]] = defaultdict(list)
        for place in self.ids:
            stages[self._stage(place)].append(place)
        rows: list[list[Place]] = []
        for places in stages.values():
            below = rows[-1] if rows else []
            joined = any(sender in below and reader in places for sender, reader, _ in self.edges)
            layers = {
                node.layer if isinstance(node, Node) and node.kind.numbers else str(node) for node, _ in below + places
            }
            if below and not joined and len(layers) == 1 and not any(map(is_unit, below + places)):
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
            for holder, units in _enclosed(row).items():
                with dot.subgraph(name=f"cluster_{self.ids[units[0]]}") as enclosure:
                    enclosure.attr(label=f"<<B>{holder}</B>>", labeljust="l", labelloc="t", margin="6", **ENCLOSURE)
                    for place in units:
                        enclosure.node(self.ids[place])
            if i:
                dot.edge(self.ids[rows[i - 1][0]], self.ids[row[0]], style="invis", weight="0")
        # An edge that left by a node's side would run level with that node's row, behind its neighbours.
        # A wide fan needs the sides, though, and the logits have no neighbours.
        fan = Counter(sender for sender, _, _ in self.edges)
        routes = {link: {"tailport": "n"} if fan[link[0]] <= WIDE_FAN else {} for link in self.edges}
        for (_, (reader, _), port), route in routes.items():
            if not isinstance(reader, Logits):
                route["headport"] = f"{port_label(port)}:s" if port in self._ports((reader, None)) else "s"
        return routes

    def _over_tokens(self, dot: graphviz.Digraph) -> dict[Link, dict[str, str]]:
        """A column for each token, with a few lanes to spare."""
        rows = self.rows
        axis = TokenAxis(self.tokens, [at for _, at in self.ids if at is not None])
        columns: dict[Position, dict[int, list[Place]]] = defaultdict(lambda: defaultdict(list))
        for r, row in enumerate(rows):
            for place in row:
                columns[axis.column(place[1])][r].append(place)
        left, numbers = 0.0, {place: i for i, place in enumerate(self.ids)}
        lanes: dict[int, list[float]] = {}
        for at, text, index in axis.entries(columns):
            column = list(columns[at].values()) if at is not None else []
            count = max(map(len, column), default=0) + (len(column) > 3)
            margin = NAME_WIDTH * any(is_unit(place) for places in column for place in places)
            width = max(count * NODE_WIDTH + margin, LETTER * len(text) + 10)
            own = [left + (width + margin) / 2 + (lane + 0.5 - count / 2) * NODE_WIDTH for lane in range(count)]
            lanes |= {numbers[place]: own for places in column for place in places}
            word = f"<B>{escaped(text)}</B>" if column else small(text, 12)
            bar = cell("", bgcolor=style.MUTED if column else "white", width=int(width - 8), height=2, cellpadding=0)
            label = table([[bar], [cell(word, cellpadding=3)], [cell(small(index))]])
            dot.node(f"t{left:.0f}", f"<{label}>", pos=f"{left + width / 2:.0f},-46")
            left += width + 4
        row_of = {numbers[place]: r for r, row in enumerate(rows) for place in row}
        widest_first = sorted(self.edges, key=lambda link: -abs(self.edges[link]))
        x = choose_lanes(row_of, lanes, [(numbers[sender], numbers[reader]) for sender, reader, _ in widest_first])
        for place, i in numbers.items():
            self._node(dot, place, pos=f"{x[i]:.0f},{row_of[i] * self.row_height}")
        obstacles = [(x[i], row_of[i]) for i in x]
        for by_row in columns.values():
            for r, places in by_row.items():
                for holder, units in _enclosed(places).items():
                    centres = [x[numbers[place]] for place in units]
                    low, high = min(centres) - NODE_WIDTH / 2 - NAME_WIDTH, max(centres) + NODE_WIDTH / 2
                    self._enclosure(dot, f"w{numbers[units[0]]}", str(holder), low, high, r * self.row_height)
                    obstacles += [(across, r) for across in [*range(int(low) + 30, int(high) - 30, 30), high - 30]]
        router = Router(obstacles, self.row_height)

        def end(place: Place, side: int, port: str = "") -> tuple[float, float]:
            """Just inside the node, which is drawn over the edge."""
            ports = self._ports(place)
            across = PORT_WIDTH * (ports.index(port) - (len(ports) - 1) / 2) if port in ports else 0
            return x[numbers[place]] + across, row_of[numbers[place]] * self.row_height + side * (15 if ports else 9)

        return {link: {"pos": router.spline(end(link[0], 1), end(link[1], -1, link[2]))} for link in widest_first}

    @staticmethod
    def _enclosure(dot: graphviz.Digraph, name: str, text: str, low: float, high: float, y: float) -> None:
        size = {"width": f"{(high - low) / 72:.2f}", "height": "0.52", "fixedsize": "true"}
        dot.node(name, "", shape="box", pos=f"{(low + high) / 2:.0f},{y}", **size, **ENCLOSURE)
        dot.node(f"{name}name", f"<<B>{text}</B>>", pos=f"{low + NAME_WIDTH / 2 + 3:.0f},{y}")

    def _node(self, dot: graphviz.Digraph, place: Place, **attributes: str) -> None:
        node, group = place[0], self.names.get(str(place[0]))
        fill, ports = style.fill(node) if isinstance(node, Node) else style.END, self._ports(place)
        name = small(str(node), 12, style.INK) if is_unit(place) else f"<B>{node}</B>"
        rows = [[cell(name, colspan=len(ports) or 3, width=48, cellpadding=3)]]
        if ports:
            used = {port for _, reader, port in self.edges if reader == place}
            letters = (small(port_label(p), 11, style.INK if p in used else style.FAINT) for p in ports)
            rows.append(
                [
                    cell(text, port=port_label(p), border=1, sides="T", cellpadding=0)
                    for p, text in zip(ports, letters, strict=True)
                ]
            )
        label = table(rows, border=1, style="rounded", color=style.MUTED, bgcolor=self.colours.get(group or "", fill))
        dot.node(self.ids[place], f"<{label}>", id=self.ids[place], tooltip=str(node), **attributes)

    def _legend(self) -> list[str]:
        scale = f"thinnest edge {self.thinnest:.3g}, " * (not self.signed) + f"widest edge {self.widest:.3g}"
        widest = cell(small(scale if self.scaled else "width is magnitude", 11))
        signs = [
            style.swatch(style.POSITIVE),
            cell(small("raises", 11)),
            style.swatch(style.NEGATIVE, dashed=True),
            cell(small("lowers;", 11)),
        ]
        rows = [style.centred([*signs * self.signed, widest])]
        drawn = {port for place in self.ids for port in self._ports(place)}
        heads = " An edge enters a head by its query, key or value." * ("q" in drawn)
        rows.append(small(f"Read upward.{heads}", 11))
        if others := [f"{port_label(port)}: {meaning}" for port, meaning in OTHER_PORTS.items() if port in drawn]:
            rows.append(small(f"{'; '.join(others)}.", 11))
        nodes = (node for node, _ in reversed(self.ids) if isinstance(node, Node) and node.index != REST)
        examples = {node.kind: node for node in nodes if node.kind not in FAMILIAR and node.kind.role != "input"}
        if named := [f"{node}: {kind.noun}" for kind, node in examples.items()]:
            rows.append(small(f"{'; '.join(named)}.", 11))
        return rows

    def _key(self) -> list[str]:
        groups = [
            cell(small(name[:40], 11, style.INK), bgcolor=colour, cellpadding=3)
            for name, colour in self.colours.items()
        ]
        return [style.centred(groups[i : i + 3]) for i in range(0, len(groups), 3)]


def of_paths(
    graph: Graph, paths: Iterable[tuple[Path, float]], caption: list[str], tokens: Sequence[str], names: object
) -> Flow:
    """Any paths, each with its value. `tokens` is needed only if they have positions."""
    edges = flows(paths)
    units = {node for (node, _), _, _ in edges if isinstance(node, Node) and node.is_part}
    return Flow(graph, edges, caption, group_names(graph, names, units=units), tokens)


def of_edges(graph: Graph, scores: Mapping[tuple[Node, Reader], float], caption: list[str], names: object) -> Flow:
    edges: dict[Link, float] = {}
    for (sender, reader), score in scores.items():
        node, port = (reader, "") if isinstance(reader, Logits) else (reader.node, reader.port)
        edges[(sender, None), (node, None), port] = score
    return Flow(graph, edges, caption, group_names(graph, names))


def of_one_path(path: Path, value: float | None, names: object) -> Flow:
    """A path alone knows neither its model nor its tokens, so each of its nodes is a stage, and its positions are
    named in the caption."""
    graph, members = graph_of(path), {str(node) for node in path.nodes}
    groups = group_names(graph, names, False, [node for node in path.nodes if node.is_part])
    edges = flows([(replace(path, positions=None), 1.0 if value is None else value)])
    caption = str(path) if value is None else f"{path}: {number(value)}"
    return Flow(graph, edges, [caption], {node: groups[node] for node in groups if node in members}, scaled=False)


def _enclosed(places: Iterable[Place]) -> dict[object, list[Place]]:
    """The units among the places, by the MLP or dictionary that holds them."""
    holders: dict[object, list[Place]] = defaultdict(list)
    for node, at in places:
        if isinstance(node, Node) and node.is_part:
            holders[node.whole].append((node, at))
    return holders
