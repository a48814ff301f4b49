"""Which nodes of the graph a block's units are."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import torch
from torch import Tensor

from pathalg.model.nodes import Node


class Members(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, unit: int) -> Node: ...

    def unit_of(self, node: Node) -> int | None: ...

    def locate(self, nodes: Sequence[Node | None]) -> Tensor:
        """[unit]: for each unit, the place in `nodes` of the node or the range that holds it."""


@dataclass(frozen=True)
class Listed:
    """A few nodes, such as a layer's heads."""

    nodes: tuple[Node, ...]

    def __len__(self) -> int:
        return len(self.nodes)

    def __getitem__(self, unit: int) -> Node:
        return self.nodes[unit]

    def unit_of(self, node: Node) -> int | None:
        return self.nodes.index(node) if node in self.nodes else None

    def locate(self, nodes: Sequence[Node | None]) -> Tensor:
        place = {node: i for i, node in enumerate(nodes)}
        return torch.tensor([place[node] for node in self.nodes])


@dataclass(frozen=True, eq=False)
class Numbered:
    """Neurons or features, with no object for each."""

    like: Node  # any one of them
    indices: Tensor  # [unit], on the CPU

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, unit: int) -> Node:
        return replace(self.like, index=int(self.indices[unit]), count=1)

    def unit_of(self, node: Node) -> int | None:
        if not self._has(node):
            return None
        found = (self.indices == node.index).nonzero()
        return int(found[0]) if len(found) else None

    def locate(self, nodes: Sequence[Node | None]) -> Tensor:
        ranges = sorted((n.index, i) for i, n in enumerate(nodes) if n is not None and self._has(n))
        starts, places = torch.tensor(ranges).T.contiguous()
        return places[torch.searchsorted(starts, self.indices, right=True) - 1]

    def _has(self, node: Node) -> bool:
        return (node.holder, node.kind) == (self.like.holder, self.like.kind)
