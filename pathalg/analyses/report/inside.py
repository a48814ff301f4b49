"""What a component opens into: the sums through its ports, and through its neurons, experts or features."""

from collections import defaultdict
from functools import cache

from pathalg.analyses.report.calls import Call, Language
from pathalg.analyses.report.places import Places
from pathalg.engine.nodes import NodeSums, NodeValue, NodeValues, node_sums
from pathalg.engine.run import Run
from pathalg.engine.transitions import Binding
from pathalg.model.changes import what_changed
from pathalg.model.nodes import POS, REST, TOK, Node, Position, node_of, word
from pathalg.paths.notation import parse_word
from pathalg.rendering import style
from pathalg.types import Record

LISTED = 12


class Inside:
    """Answers calls of `nodes`, with one sweep for all the calls that split one kind of layer."""

    def __init__(self, run: Run, places: Places, language: Language) -> None:
        self.run, self.places, self.language = run, places, language
        self._sweep, self.through = cache(self._sweep_anew), cache(self._through_anew)

    def strongest(self, node: Node) -> Position | None:
        """The position at which most passes it."""
        return next((found.position for found in self.through(str(node), 1)), None)

    def record(self, node: Node) -> Record:
        """A dictionary stands for its features, without what they miss."""
        rule, layer = self.run.graph.rule, self.run.graph.shape.layer_of(node)
        is_dictionary = node.kind.role == "site"
        pattern = f"{node}._" if is_dictionary else str(node)
        tables = []
        if node.is_component and not node.is_part:
            tables.append(self._table("Where paths enter it", "through", str(node)))
        if is_dictionary:
            tables.append(self._table("Its largest features", "feature", str(node)))
        elif not node.is_part and layer is not None and layer.part is not None and layer.n_parts:
            only = f"{node}.{layer.part.mark}_"
            tables.append(self._table(f"Its largest {layer.part.plural}", layer.part.noun, only))
        return {
            "about": described(node, rule.uses_baseline),
            "is_head": node.is_head,
            "is_dictionary": is_dictionary,
            "whole": str(node.whole),
            "fill": style.fill(node),
            "ports": list(layer.ports) if rule.uses_baseline and layer and node.is_component else [],
            "value": sum(found.value for found in self.through(pattern)),
            "pattern": f"through {pattern}",
            "command": self.language.write(Call("sum", f"through {pattern}")),
            "tables": [table for table in tables if table["rows"]],
        }

    def _table(self, title: str, column: str, only: str) -> Record:
        listed, rule = self.through(only, LISTED), self.run.graph.rule.name
        rows = []
        for found in listed:
            name = word(found.item, rule, found.position)
            row = {"node": name, "at": found.position, "value": found.value, "standard_error": found.standard_error}
            decoding = Call("decode", f"through {name}")
            rows.append(row | ({"command": self.language.write(decoding)} if node_of(found.item).is_part else {}))
        call = Call("nodes", None, {"only": only, "top": len(rows), "positions": self._positions(_split_for(only))})
        return {"title": title, "column": column, "rows": rows, "command": self.language.write(call)}

    def _through_anew(self, only: str, top: int | None = None) -> list[NodeValue]:
        """The nodes that one name stands for, largest first, if anything passes them."""
        named = parse_word(only, "")
        (layer, _) = named.names[0].layers or (0, 0)
        values = NodeValues(self._sweep(_split_for(only))[layer].only(named), len(self.run.rows))
        return [values[i] for i, value in enumerate(values.values[:top]) if value]

    def _positions(self, split: str | None) -> str | bool:
        """Neurons at every numbered position of a long prompt would be too many."""
        return self.places.positions if split is None or self.run.graph.rule.uses_baseline else False

    def _sweep_anew(self, split: str | None) -> dict[int, NodeSums]:
        """By layer."""
        chosen = self.run.select(None, split)
        resolution = self.run.resolution(self._positions(split), chosen)
        sums, _ = node_sums(self.run, Binding(chosen, self.run.executor.templates), resolution, everything=True)
        by_layer: dict[int, NodeSums] = defaultdict(NodeSums)
        for key, values in sums.sums.items():
            units = key[0]
            by_layer[(units if isinstance(units, Node) else units[0]).layer].sums[key] = values
        return by_layer


def _split_for(only: str) -> str | None:
    """All the layers of the kind that a name goes inside."""
    (name,) = parse_word(only, "").names
    return "features" if name.kind == "f" else f"{name.kind}_" if name.units and name.kind != "d" else None


def described(node: Node, is_difference: bool) -> str:
    kind = node.kind
    if node.holder is not None:
        whole = described(node.holder, is_difference)
        if node.index != REST:
            return f"{kind.noun} {node.index} of {whole}"
        return f"the {kind.rest} part of {whole}, which is in none of its {kind.plural}"
    if node.is_change:
        return f"what the two models do differently in {what_changed(node)}"
    if kind.numbers == 2:
        return f"{kind.noun} {node.index} of layer {node.layer}"
    change = "change in the " * (is_difference and node in (TOK, POS))
    return f"the {change}{kind.noun}" + f" of layer {node.layer}" * kind.numbers
