"""Q-, K- and V-composition: ‖W_OV^{h1} W‖ / (‖W_OV^{h1}‖ ‖W‖), for W the later head's W_QK, W_QKᵀ or W_OV."""

from dataclasses import dataclass
from itertools import product

import torch
from torch import Tensor

from pathalg.analyses.weights import Folded
from pathalg.arguments import whole_number
from pathalg.errors import PathalgError
from pathalg.facade import Facade
from pathalg.layers.products import times
from pathalg.loading.model import Model
from pathalg.model.rules import PORTS
from pathalg.model.shape import Shape
from pathalg.progress import track
from pathalg.results.table import Result, Table
from pathalg.text import counted, number
from pathalg.types import Record

MAX_PAIRS = 5_000_000


@dataclass(frozen=True, repr=False)
class Composition(Result, Facade[tuple[int, Shape]]):
    """How strongly each head's output is read by the ports of later heads.

    Attributes:
        baseline: What random matrices would score.
        pairs: A dict for each pair of heads and port, with its `from`, `to`, `port` and `score`, highest first. The
            baseline is not subtracted.

    Example:
        >>> len(pa.composition("two-layer").pairs)
        192
    """

    baseline: float
    pairs: list[Record]
    _inner: tuple[int, Shape]  # how many pairs are shown, and of what
    _about: list[str]

    def records(self) -> list[Record]:
        """One dict for each pair of heads and port."""
        return self.pairs

    def _fields(self) -> Record:
        return {"notes": self._about, "baseline": self.baseline, "pairs": self.pairs}

    def _table(self) -> Table:
        rows = [pair | {"above baseline": pair["score"] - self.baseline} for pair in self.pairs[: self._inner[0]]]
        below = [
            f"the top {len(rows)} of {len(self.pairs):,} pairs; the random baseline is {number(self.baseline, '')}"
        ]
        return Table(self._about, rows, below)


def composition(model: Model, *, top: int = 20, offset: int = 0) -> Composition:
    """The scores of every pair of heads and port. `top` is how many are printed and drawn."""
    shape = model.shape
    top = whole_number("top", top, 1, MAX_PAIRS)
    if shape.n_layers < 2:
        raise PathalgError(f"composition needs two layers, and {shape.name} has {shape.n_layers}: try two-layer")
    if (count := 3 * shape.n_heads**2 * shape.n_layers * (shape.n_layers - 1) // 2) > MAX_PAIRS:
        raise PathalgError(f"{counted(count, 'pair')} are over the limit of {MAX_PAIRS:,}: use the matrix command")
    weights, heads = Folded(model, offset), range(shape.n_heads)
    earlier: list[Tensor] = []
    pairs: list[Record] = []
    for layer in track(range(shape.n_layers), "composition"):
        (q, k, v), o = (weights.readers(layer, port) for port in PORTS), weights.writers(layer)
        later = torch.cat([_thin(k, q.mT), _thin(q, k.mT), _thin(o.mT, v.mT)])  # [port · head, d_head, d_model]
        for first, written in enumerate(earlier):
            inner = times(written.flatten(0, 1), later.flatten(0, 1)).view(*written.shape[:2], *later.shape[:2])
            scores = inner.square_().sum(3).sum(1).sqrt().flatten().tolist()
            pairs += [
                {"from": f"{first}.{a}", "to": f"{layer}.{b}", "port": port, "score": score}
                for (a, port, b), score in zip(product(heads, PORTS, heads), scores, strict=True)
            ]
        earlier.append(_thin(v, o))
    pairs.sort(key=lambda pair: -pair["score"])
    # For independent isotropic matrices the mean square of the score is 1 / d_model.
    return Composition(
        weights.network.d_model**-0.5, pairs, (top, shape), [f"{shape.name}: composition", *weights.notes()]
    )


def _thin(outer: Tensor, inner: Tensor) -> Tensor:
    """R @ inner at unit norm, where outer = QR. Dropping Q changes the norm of no product on the other side."""
    thin: Tensor = torch.linalg.qr(outer, mode="r").R @ inner
    return (thin / thin.norm(dim=(1, 2), keepdim=True)).nan_to_num(0.0)
