"""What a component opens into: the sums through a head's ports, an MLP's neurons and a dictionary's features."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

from torch import Tensor

from pathalg.engine.nodes import node_sums
from pathalg.engine.run import Run
from pathalg.engine.transitions import Binding
from pathalg.model.nodes import REST, Item, Node, Position, Step, node_of, word
from pathalg.paths.positions import UNRESOLVED, Resolution
from pathalg.types import Record

UNITS_LISTED = 12


@dataclass(frozen=True)
class Through:
    """The sum of all the model's paths through one node."""

    item: Item
    position: Position | None
    value: float


def holder(node: Node) -> str:
    """The name of the MLP or dictionary that a unit is in. Any other node's is its own."""
    return f"{node.kind.letter}{node.layer}" if node.is_part else str(node)


def _item(node: Node, port: str | None) -> Item:
    """A node with no port is a source."""
    return node if port is None else Step(node, port)


class Inside:
    """The sums through every head, MLP and source, and through those units that are large or `wanted`."""

    def __init__(self, run: Run, resolution: Resolution, wanted: Collection[str]) -> None:
        self.run, self.wanted = run, wanted
        self.nodes: dict[str, list[Through]] = defaultdict(list)  # by the name of a head, MLP, source or unit
        self.units: dict[str, list[Through]] = defaultdict(list)  # by the name of an MLP or dictionary
        shape = run.graph.shape
        # Neurons at every numbered position of a long prompt would be too many.
        of_units = resolution if run.graph.rule.uses_baseline else UNRESOLVED
        splits = ["mlp"] * shape.mlp + ["features"] * bool(shape.dictionaries and run.graph.rule.uses_baseline)
        for split in splits:
            self._sweep(split, of_units, wholes=split == "mlp" and of_units is resolution)
        if not shape.mlp or of_units is not resolution:
            self._sweep(None, resolution, wholes=True)

    def size(self, item: Item) -> dict[Position | None, float]:
        """Its magnitude at each position where anything passes."""
        return {found.position: abs(found.value) for found in self.nodes[str(node_of(item))] if found.item == item}

    def strongest(self, head: Node) -> Position | None:
        largest = max(self.nodes[str(head)], key=lambda found: abs(found.value), default=None)
        return None if largest is None else largest.position

    def record(self, name: str) -> Record:
        """The value of `through NAME`, or for a dictionary of all its features, and the largest parts."""
        parts = sorted(self.units.get(name) or self.nodes[name], key=lambda found: -abs(found.value))[:UNITS_LISTED]
        return {
            "value": sum(found.value for found in self.nodes[name]),
            "parts": [
                {
                    "node": word(found.item, self.run.graph.rule.name, found.position),
                    "name": str(node_of(found.item)),
                    "at": found.position,
                    "value": found.value,
                }
                for found in parts
            ],
        }

    def _sweep(self, split: str | None, resolution: Resolution, wholes: bool) -> None:
        """Only one sweep keeps the heads, sources and whole MLPs, which all of them meet."""
        binding = Binding(self.run.select(None, split), self.run.executor.templates)
        sums, _ = node_sums(self.run, binding, resolution, everything=True)
        for (members, port, position), (totals, _, _) in sums.sums.items():
            means = totals / len(self.run.rows)
            if isinstance(members, Node):
                self._keep_units(members, port, position, means, wholes)
                continue
            for i, value in enumerate(means.tolist()):
                node = members[i]
                item = _item(node, port)
                if value and (wholes or node.is_part):
                    self.nodes[str(node)].append(Through(item, position, value))
                if value and node.is_part:  # a dictionary's rest
                    self.units[holder(node)].append(Through(item, position, value))

    def _keep_units(self, like: Node, port: str | None, position: Position | None, means: Tensor, wholes: bool) -> None:
        def through(indices: Collection[int]) -> Iterator[Through]:
            for index in indices:
                if index - REST < len(means) and (value := float(means[index - REST])):
                    yield Through(_item(replace(like, index=index, count=1), port), position, value)

        name, total = holder(like), float(means.sum())
        largest = means.abs().topk(min(UNITS_LISTED, len(means))).indices + REST
        self.units[name] += through(largest.tolist())
        numbers = (unit.removeprefix(f"{name}.") for unit in self.wanted if unit.startswith(f"{name}."))
        for found in through({int(number) if number.isdecimal() else REST for number in numbers}):
            self.nodes[str(node_of(found.item))].append(found)
        if total and (wholes or like.kind.letter == "f"):
            self.nodes[name].append(Through(_item(like.whole, port), position, total))
