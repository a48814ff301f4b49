"""What each head does: copying from its weights, and where it looks on repeated random tokens."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from pathalg.analyses.attention import head_patterns, virtual_pattern
from pathalg.analyses.factored import eigvals, positivity
from pathalg.analyses.weights import Folded
from pathalg.errors import PathalgError
from pathalg.facade import Facade
from pathalg.layers.contract import Cache
from pathalg.layers.transformer import final_stream, logits
from pathalg.layers.weights import Weights
from pathalg.loading.model import Model
from pathalg.model.kinds import HEAD
from pathalg.model.nodes import Node
from pathalg.paths.names import parse_heads
from pathalg.progress import track
from pathalg.results.roles import LOOKS, role_of
from pathalg.results.table import Result, Table
from pathalg.types import Record

SEQUENCES, PERIOD = 8, 50
QUICK_PERIOD, LEAST_PERIOD = 16, 6


@dataclass(frozen=True, eq=False, repr=False)
class Heads(Result, Facade[dict[tuple[Node, ...], Tensor]]):
    """Scores that say what kind of head each is.

    Attributes:
        heads: A dict for each `head`. `copying` is Σλ / Σ|λ| over the eigenvalues of its OV circuit, which is 1 for a
            head that copies. `previous_token`, `duplicate_token` and `induction` are its mean attention to the token
            before, to an earlier copy, and to the token after that copy. `induction_qk` is Σλ / Σ|λ| of the QK term
            whose key comes `via` the best earlier previous-token head.
        first_loss: The model's loss on the random tokens.
        repeat_loss: Its loss on their repeat.

    Example:
        >>> [row["head"] for row in pa.heads("induction").records() if row["induction"] > 0.6]
        ['1.0']
    """

    heads: list[Record]
    first_loss: float
    repeat_loss: float
    _inner: dict[tuple[Node, ...], Tensor]  # the eigenvalues of each one's OV circuit, in the order of `heads`
    _about: list[str]

    def records(self) -> list[Record]:
        """One dict for each head."""
        return self.heads

    def _fields(self) -> Record:
        losses = {"first_loss": self.first_loss, "repeat_loss": self.repeat_loss}
        return {"notes": self._about, **losses, "heads": self.heads}

    def _table(self) -> Table:
        names = {"previous_token": "previous", "duplicate_token": "duplicate", "induction_qk": "QK term"}
        rows = [{names.get(key, key): value for key, value in head.items()} for head in self.heads]
        below = [
            "copying: Σλ / Σ|λ| of the OV circuit. previous, duplicate, induction: mean attention to that token.",
            *["QK term: Σλ / Σ|λ| of the term whose key comes via the best earlier previous-token head."]
            * any(head["via"] for head in self.heads),
            "An induction head has an induction score of about 0.6 or more.",
            f"loss on random tokens {self.first_loss:.2f}, and on their repeat {self.repeat_loss:.2f}",
        ]
        return Table(self._about, rows, below)


def heads(model: Model, head: str | None = None, *, offset: int = 0) -> Heads:
    """Scores for every head, or for one head or virtual head such as "0.1 1.3"."""
    weights = Folded(model, offset)
    shape = weights.model.shape
    if not shape.n_layers:
        raise PathalgError(f"{shape.name} has no heads: try the bigrams command, or one-layer")
    chosen = None if head is None else parse_heads(head, shape)
    ids, period = _repeats(model, SEQUENCES, PERIOD)
    if period < 2:
        raise PathalgError(f"{model.name}'s context or vocabulary is too small to repeat two tokens")
    looks, streams = _looks_by_layer(weights.raw, ids, period)
    pairs = zip(streams, ids.to(streams.device), strict=True)
    losses = torch.stack([F.cross_entropy(logits(weights.network, x[:-1]), i[1:], reduction="none") for x, i in pairs])
    round_trip, overlap = weights.W_U @ weights.W_E, weights.W_E.T @ weights.W_E
    records, eigenvalues = [], {}

    def add(virtual: tuple[Node, ...], values: Tensor, look: Tensor, match: float | None, via: Node | None) -> None:
        name, eigenvalues[virtual] = " ".join(map(str, virtual)), values.cpu()
        scores = {"copying": float(positivity(values)), **dict(zip(LOOKS, look.tolist(), strict=True))}
        records.append({"head": name, **scores, "induction_qk": match, "via": via and str(via)})

    if chosen is not None and len(chosen) > 1:
        ov, pattern = (
            weights.ov(chosen),
            virtual_pattern(head_patterns(weights.raw, ids.tolist(), chosen)[0], chosen),
        )
        values = eigvals(ov.right @ round_trip @ ov.left)
        add(chosen, values, _looks(pattern[:, None], period)[0], None, None)
    for layer in track(range(shape.n_layers), "heads") if not records else ():
        copies = eigvals(weights.writers(layer) @ round_trip @ weights.readers(layer, "v"))
        via, matches = None, [None] * shape.n_heads
        if layer:
            # The induction term is W_E W_QK (W_E W_OV^via)ᵀ: does a query match the token before its key?
            via = Node(HEAD, *divmod(int(torch.cat(looks[:layer])[:, 0].argmax()), shape.n_heads))
            keys = weights.ov((via,)).dense() @ weights.readers(layer, "k")
            matches = positivity(eigvals(keys.mT @ overlap @ weights.readers(layer, "q"))).tolist()
        for h in range(shape.n_heads):
            if chosen in (None, (Node(HEAD, layer, h),)):
                add((Node(HEAD, layer, h),), copies[h], looks[layer][h], matches[h], via)
    about = [f"{shape.name}: heads, on {SEQUENCES} sequences of {period} random tokens, repeated", *weights.notes()]
    first, again = losses[:, :-period], losses[:, -period + 1 :]
    return Heads(records, float(first.mean()), float(again.mean()), eigenvalues, about)


def quick_roles(model: Model, weights: Weights) -> dict[Node, str]:
    """The heads whose attention earns them a name, on one short sequence. The model remembers them."""
    if model.head_roles is None:
        ids, period = _repeats(model, 1, QUICK_PERIOD)
        looks = _looks_by_layer(weights, ids, period)[0] if period >= LEAST_PERIOD else []
        model.head_roles = {
            Node(HEAD, layer, h): role
            for layer, by_head in enumerate(looks)
            for h, scores in enumerate(by_head.tolist())
            if (role := role_of(dict(zip(LOOKS, scores, strict=True))))
        }
    return model.head_roles


def _looks_by_layer(weights: Weights, ids: Tensor, period: int) -> tuple[list[Tensor], Tensor]:
    """With the last stream."""
    looks: list[Tensor] = []

    def keep(caches: list[Cache]) -> None:
        looks.extend(_looks(cache.tensors["pattern"][0], period) for cache in caches if "pattern" in cache.tensors)

    return looks, final_stream(weights, ids.tolist(), keep)


def _repeats(model: Model, sequences: int, period: int) -> tuple[Tensor, int]:
    """Any start token, then distinct random tokens twice over."""
    bos, network = model.bos(), model.network
    pool = torch.arange(network.d_vocab)
    pool = pool if bos is None else pool[pool != bos]
    period = min(period, (network.n_ctx - 1) // 2, len(pool))
    random = torch.Generator().manual_seed(0)
    ids = torch.stack([pool[torch.randperm(len(pool), generator=random)[:period]] for _ in range(sequences)]).repeat(
        1, 2
    )
    return ids if bos is None else F.pad(ids, (1, 0), value=bos), period


def _looks(pattern: Tensor, period: int) -> Tensor:
    """[head, 3], from [batch, head, query, key]. The last two are taken over the repeat."""
    back = [pattern.diagonal(-distance, 2, 3) for distance in (1, period, period - 1)]
    return torch.stack([back[0].mean((0, 2)), *(x[..., -period:].mean((0, 2)) for x in back[1:])], 1)
