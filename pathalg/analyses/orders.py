"""Term importance: the loss with patterns and norm scales frozen, and only the paths up to some order kept."""

from __future__ import annotations

from dataclasses import dataclass
from math import log
from typing import TYPE_CHECKING, Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from pathalg import memory as budgets
from pathalg.analyses.result import ModelResult
from pathalg.engine.batch import Batch
from pathalg.engine.executor import sweep_vectors
from pathalg.engine.sweeps import ByOrder, sweep_forward
from pathalg.engine.tracing import plain_run
from pathalg.engine.transitions import Transitions
from pathalg.errors import PathalgError, warn
from pathalg.files import PathLike
from pathalg.isolation import plain_torch
from pathalg.layers.norm import NormMap
from pathalg.layers.products import affine
from pathalg.layers.secants import soft_cap
from pathalg.layers.transformer import logits
from pathalg.loading.load import ModelLike, load
from pathalg.loading.model import Model
from pathalg.memory import DEFAULT_BUDGET
from pathalg.model.rules import FROZEN
from pathalg.progress import track
from pathalg.questions.reader import single_prompt, text_windows
from pathalg.rendering import charts
from pathalg.rendering.style import FAINT, INK, UNSIGNED
from pathalg.rendering.table import Table
from pathalg.rendering.views import Plot
from pathalg.text import counted, token_line
from pathalg.types import File, Ids, Prompt, Record

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_WINDOW = 1024
LEAST_CONTEXT = 20  # predictions, for an in-context learning score
CHUNK = 2**24  # logits held at once


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Orders(ModelResult):
    """How much of the loss the paths of each order remove. Losses are in nats.

    Attributes:
        losses: Entry k is the loss with the paths of orders 0 to k.
        uniform_loss: The loss of a uniform guess.
        model_loss: The whole model's loss.
        layers: A dict for each `layer`, with how far its paths of order 1 lower the loss `alone`, and `on_top` of the
            other layers'.
        in_context: The loss late in the context less the loss early in it, or None if the text is too short.

    Example:
        >>> [row["order"] for row in pa.orders("induction", "A B C A B").records()]
        [0, 1, 2]
    """

    kind: ClassVar = "orders"

    losses: list[float]
    uniform_loss: float
    model_loss: float
    layers: list[Record]
    in_context: float | None

    def records(self) -> list[Record]:
        """One dict for each order, with its loss and the reduction from the order before."""
        steps = zip([self.uniform_loss, *self.losses], self.losses, strict=False)
        return [{"order": k, "loss": loss, "reduction": before - loss} for k, (before, loss) in enumerate(steps)]

    def table(self) -> Table:
        below = [f"loss of a uniform guess {self.uniform_loss:.4f}; of the whole model {self.model_loss:.4f}"]
        below += [
            f"order 1, layer {x['layer']}: reduction {x['alone']:.4f} alone, {x['on_top']:.4f} on top of the rest"
            for x in self.layers
        ]
        if self.in_context is not None:
            below.append(f"in-context learning score (late loss less early): {self.in_context:+.4f}")
        return Table(self.notes, self.records(), below)

    def _bars(self) -> Figure:
        figure, axes = charts.new_figure(2.8, "Loss with the paths up to each order")
        names = ["none\n(uniform)", *map(str, range(len(self.losses)))]
        drawn = axes.bar(names, [self.uniform_loss, *self.losses], color=[FAINT] + [UNSIGNED] * len(self.losses))
        axes.bar_label(drawn, fmt="%.2f" if len(names) < 9 else "%.1f", fontsize=8)
        axes.axhline(
            self.model_loss, color=INK, linestyle=":", linewidth=1, label=f"whole model: {self.model_loss:.2f}"
        )
        axes.set(xlabel="highest order kept", ylabel="loss (nats)")
        axes.margins(y=0.2)
        axes.legend(frameon=False, loc="upper right")
        return figure

    views: ClassVar = {"bars": Plot(_bars)}


@plain_torch()
def orders(
    model: ModelLike,
    prompt: Prompt | None = None,
    *,
    text: File | None = None,
    ids: Ids | None = None,
    bos: bool | None = None,
    memory: float = DEFAULT_BUDGET,
) -> Orders:
    """Measure the next-token loss when only the paths that cross at most k heads are kept, for each k.

    Attention patterns and norm scales are frozen, and an MLP's output is a source, of order 0.

    Args:
        model: What `pathalg.load` gave, or anything that it takes.
        prompt: Text, token ids or a chat, on which the loss is measured.
        text: A text file to measure on instead. With neither, a bundled model uses its held-out text.
        ids: The prompt as token ids, which are taken as given.
        bos: True puts the start token before text, and False leaves it out. The default is what the model expects.
        memory: The budget for working memory in gigabytes, beside the weights.

    Returns:
        An `Orders`.

    Example:
        >>> [round(loss) for loss in pa.orders("two-layer", "She saw the green ship. It was a green ship").losses]
        [8, 5, 5]
    """
    model = load(model)
    sequences, about = _sequences(model, prompt, text, ids, bos)
    run, n_layers = plain_run(model, sequences, budgets.budget(memory)), model.shape.n_layers
    vectors, longest = ByOrder(n_layers, by_layer=True), max(map(len, sequences))

    def work(batch: Batch) -> Tensor:
        """[row, variant, pos]: the loss of each prediction, and 0 past a row's end."""
        by_order, by_layer = sweep_forward(Transitions(run.everything, batch), vectors).split([n_layers + 1, n_layers])
        kept = by_order.cumsum(0)
        normed = NormMap.at(batch.network.norm, batch.last, FROZEN).affine(
            torch.cat([kept, kept[:1] + by_layer, kept[1:2] - by_layer])
        )
        losses = normed.new_zeros(len(batch.examples), len(normed) + 1, longest - 1)
        size = max(1, CHUNK // batch.network.d_vocab // losses.shape[1])
        pieces = [(b, at) for b, example in enumerate(batch.examples) for at in range(0, len(example.prompt) - 1, size)]
        for b, at in track(pieces, "losses"):
            following = batch.row.new_tensor(batch.examples[b].prompt.ids[at + 1 : at + 1 + size])
            start = batch.shifts[b] + at
            span = slice(start, start + len(following))
            partial = soft_cap(affine(batch.network.unembed, normed[:, b, span]), batch.network.cap)
            scores = torch.cat([partial, logits(batch.network, batch.last[:, b, span])])
            each = F.cross_entropy(scores.flatten(0, 1), following.repeat(len(scores)), reduction="none")
            losses[b, :, at : at + len(following)] = each.view(len(scores), -1)
        return losses

    sums = run.executor.mean(lambda batch: work(batch).sum(0), sweep_vectors(run.graph, 1, vectors.rows)) * len(
        sequences
    )
    seen = (torch.tensor([len(s) - 1 for s in sequences])[:, None] > torch.arange(longest - 1)).sum(0)
    *means, model_loss = (sums.sum(1) / seen.sum()).tolist()
    losses, alone, without = means[: n_layers + 1], means[n_layers + 1 :][:n_layers], means[2 * n_layers + 1 :]
    if abs(losses[-1] - model_loss) > 1e-3:
        warn(f"precision falls short: all orders give the model's loss only within {abs(losses[-1] - model_loss):.1e}")
    layers = [{"layer": i, "alone": losses[0] - alone[i], "on_top": without[i] - losses[1]} for i in range(n_layers)]
    in_context, n = None, longest - 1
    if n >= LEAST_CONTEXT:
        early, late = (
            float(sums[-1, s].sum() / seen[s].sum()) for s in (slice(n // 20, 3 * n // 20), slice(3 * n // 4, n))
        )
        in_context = late - early
    title = f"{model.name}: loss in nats with the paths of orders 0 to k, over {counted(int(seen.sum()), 'prediction')}"
    return Orders(
        model=model.name,
        revision=model.revision,
        notes=[title, about],
        losses=losses,
        uniform_loss=log(model.network.d_vocab),
        model_loss=model_loss,
        layers=layers,
        in_context=in_context,
    )


def _sequences(
    model: Model, prompt: Any, text: PathLike | None, ids: Any, bos: bool | None
) -> tuple[list[tuple[int, ...]], str]:
    if prompt is not None or ids is not None:
        if text is not None:
            raise PathalgError("give a prompt or a text file, not both")
        tokens = single_prompt(model, prompt, ids, bos)
        sequences, about = [tokens], f"prompt: {token_line(model.tokens(tokens))}"
    else:
        file = model.text_file("heldout.txt") if text is None else text
        if file is None:
            raise PathalgError(f"{model.name} has no held-out text: give a prompt (--prompt) or a file (--text)")
        window = min(model.network.n_ctx, MAX_WINDOW)
        sequences = text_windows(model, file, bos, window)
        about = f"{'held-out text' if text is None else text}, in windows of {window} tokens"
    sequences = [sequence for sequence in sequences if len(sequence) > 1]
    if not sequences:
        raise PathalgError("a loss needs a token to predict: give at least two tokens")
    return sequences, about
