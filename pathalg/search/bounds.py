"""Bounds on the paths that end with a suffix: no |⟨g, v⟩| exceeds sqrt(Σ_prefixes ⟨g, v⟩²).

Both kinds keep, for each live state, rows whose products with g give that sum of squares. The sketch
estimates it from a few random rows. The proof bounds it from above with d_model rows for each position.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from functools import cached_property

import torch
from torch import Tensor

from pathalg.engine.batch import Labels
from pathalg.engine.transitions import Transitions, needed
from pathalg.layers.contract import LinearLayer
from pathalg.layers.products import dot_products
from pathalg.paths.lattice import DEAD

MAX_PRODUCTS = 2**23  # held at once


class Bounds(ABC):
    """For each stage and state, some rows that stand for all the prefixes there. A subclass makes the rows, and says
    in `size` how their products with a covector give a bound."""

    margin: float  # a suffix is kept while its bound is at least this share of the threshold
    near = 1.0  # a search need not be repeated if its k-th path is at least this share of the threshold
    trims = False  # `trimmed` may change a suffix, so that the search's values are only close

    def __init__(self, transitions: Transitions, labels: Labels) -> None:
        self.transitions, self.batch, self.labels = transitions, transitions.batch, labels
        self.streams: list[dict[int, Tensor]] = []  # arranged rows, by stage and state
        self.outputs: dict[tuple[LinearLayer, str], dict[int, Tensor]] = {}  # the same for z, by the state below
        self.by_block: dict[LinearLayer, dict[int, Tensor]] = {}  # and for all that a block writes, by the state above

    @property
    @abstractmethod
    def by_slot(self) -> bool:
        """Whether products are taken at each slot of each example apart, or summed over them all."""

    @abstractmethod
    def size(self, products: Tensor) -> Tensor:
        """The bounds [unit, label, n], from the products [unit, slot, n, row] of covectors with the rows."""

    @cached_property
    def class_of_label(self) -> Tensor:
        """[label]: all slots with one label are in one of the set's classes."""
        present = self.batch.slots.present[:, self.batch.slots.start :]
        classes = self.transitions.classes.expand_as(present)[present]
        return classes.new_zeros(len(self.labels.names)).scatter_(0, self.labels.index[present], classes)

    def of_suffixes(self, n: int, states: Tensor, g: Tensor) -> Tensor:
        """[n]: a bound on all paths that end with each suffix, given as a covector on the stream after stage n."""
        return self._of_stream(self.streams[n], states, g)

    def of_block(self, block: LinearLayer, states: Tensor, g: Tensor) -> Tensor:
        """[n]: a bound on the paths that come to each suffix straight from any step of this block. It costs far less
        than `of_children`."""
        return self._of_stream(self.by_block[block], states, g) if block in self.by_block else unbounded(states, g)

    def of_children(self, n: int, block: LinearLayer, below: Tensor, gz: Tensor) -> Tensor:
        """[port, n, label, unit]: a bound for each suffix extended by each step, without building the extension."""
        arranged = self._arrange(gz)
        rows = (self.outputs.get((block, port), {}) for port in block.ports)
        return torch.stack([self._measure(r, arranged, states) for r, states in zip(rows, below, strict=True)])

    def trimmed(self, n: int, states: Tensor, g: Tensor, threshold: float) -> Tensor:
        """Covectors on the stream after stage n, less any positions that are not worth carrying on."""
        return g

    def keep(self, states: Sequence[int], rows: Iterable[Tensor]) -> dict[int, Tensor]:
        """Arrange rows [state, row, batch, pos, unit, d] for fast products, and file them by state."""
        return {state: self._arrange(x).contiguous() for state, x in zip(states, rows, strict=True)}

    def by_label(self, x: Tensor) -> Tensor:
        """Add up the slots that share a label: [unit, slot, ...] -> [unit, label, ...]."""
        summed = x.new_zeros(len(x), len(self.labels.names), *x.shape[2:])
        return summed.index_add_(1, self.labels.index.flatten(), x)

    def _of_stream(self, rows: dict[int, Tensor], states: Tensor, g: Tensor) -> Tensor:
        return self._measure(rows, self._arrange(g[..., None, :]), states[:, None, None]).amax((1, 2))

    def _arrange(self, x: Tensor) -> Tensor:
        """[n, batch, pos, unit, d] -> [slot, unit, n, d], or with one slot and all of them in d."""
        if self.by_slot:
            return x.flatten(1, 2).movedim(0, 2)  # a batched product takes this view as it is
        return x.movedim(3, 0).flatten(2).contiguous()[None]

    def _measure(self, rows: dict[int, Tensor], g: Tensor, states: Tensor) -> Tensor:
        """[n, label, unit]: the bound for each arranged covector, from the rows of its own state in `states`."""
        sizes = g.new_zeros(g.shape[2], len(self.labels.names), g.shape[1])
        several = len(rows) > 1  # with one state, it is quicker to multiply all suffixes than to choose some
        for state in rows.keys() & needed(states)[0].tolist() if several else rows:
            here, own = states == state, rows[state]
            some = here.flatten(1).any(1).nonzero()[:, 0] if several else slice(None)
            parts = g[:, :, some].split(max(1, MAX_PRODUCTS // own[..., 0].numel()), 2)
            bounds = torch.cat([self.size(dot_products(part, own).transpose(0, 1)) for part in parts], 2)
            sizes[some] += bounds.transpose(0, 2) * here[some]
        return sizes / self.batch.n_rows  # values are means over rows


def unbounded(states: Tensor, like: Tensor) -> Tensor:
    """A bound that passes any threshold, for every state but DEAD."""
    return (states != DEAD).to(like) * (torch.finfo(like.dtype).max / 4)


def count_cut(sizes: Sequence[Tensor], count: int) -> float:
    """The lowest level that at most `count` of the sizes exceed."""
    if sum(part.numel() for part in sizes) <= count:
        return 0.0
    return float(torch.cat([part.flatten() for part in sizes]).topk(count + 1).values[-1])
