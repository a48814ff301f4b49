"""Term importance: the loss with patterns and norm scales frozen, and only the paths up to some order kept."""

from dataclasses import dataclass
from math import log
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pathalg import memory as budgets
from pathalg.errors import PathalgError, warn
from pathalg.files import PathLike, read_text
from pathalg.graph.lower import lower
from pathalg.loading.model import Model, load
from pathalg.loading.questions import Reader, single_prompt
from pathalg.numeric.evaluate import STATE_VECTORS
from pathalg.numeric.forward import logits
from pathalg.numeric.products import affine
from pathalg.numeric.readout import Feed, Read
from pathalg.numeric.run import Run
from pathalg.numeric.secants import soft_cap
from pathalg.numeric.sweeps import ByOrder, carry
from pathalg.numeric.team import Team
from pathalg.numeric.trace import Trace
from pathalg.numeric.wiring import Binding, Wiring
from pathalg.paths.pathset import expand
from pathalg.progress import track
from pathalg.results.question import Question
from pathalg.results.table import Record, Result, Table
from pathalg.text import counted, token_line

MAX_WINDOW = 1024
LEAST_CONTEXT = 20  # predictions, for an in-context learning score
CHUNK = 2**24  # logits held at once


@dataclass(frozen=True, repr=False)
class Orders(Result):
    losses: list[float]  # entry k keeps orders 0 to k
    uniform_loss: float
    model_loss: float
    layers: list[Record]  # how far each layer's order-1 paths lower the loss: {layer, alone, on_top}
    in_context: float | None  # the loss late in the context, less the loss early
    _about: list[str]

    def records(self) -> list[Record]:
        steps = zip([self.uniform_loss, *self.losses], self.losses, strict=False)
        return [{"order": k, "loss": loss, "reduction": before - loss} for k, (before, loss) in enumerate(steps)]

    def _fields(self) -> Record:
        names = ("losses", "uniform_loss", "model_loss", "layers", "in_context")
        return {"notes": self._about} | {name: getattr(self, name) for name in names}

    def _table(self) -> Table:
        below = [f"uniform loss {self.uniform_loss:.4f}; the model's own {self.model_loss:.4f}"]
        below += [
            f"order 1, layer {x['layer']}: reduction {x['alone']:.4f} alone, {x['on_top']:.4f} on top of the rest"
            for x in self.layers
        ]
        if self.in_context is not None:
            below.append(f"in-context learning score (late loss less early): {self.in_context:+.4f}")
        return Table(self._about, self.records(), below)


def orders(
    model: Any,
    prompt: Any = None,
    *,
    text: PathLike | None = None,
    ids: Any = None,
    bos: bool | None = None,
    memory: float = budgets.DEFAULT_BUDGET,
) -> Orders:
    """The mean next-token loss on a prompt, or on the file `text` cut into windows. A model trained by
    models/train.py has held-out text, which is the default. MLP outputs are sources, of order 0."""
    model = load(model)
    sequences, about = _sequences(model, prompt, text, ids, bos)
    graph, n_layers = lower(model._shape, "frozen"), model.n_layers
    rows = [(Feed(sequence, None, (Read(-1, sequence[-1:], 1),)),) for sequence in sequences]
    question = Question(model.name, "frozen", "logit", len(rows), [], None, "", None, [])
    run = Run(model._machine(), graph, rows, question, budgets.budget(memory), Team())
    everything, carrier = Binding(expand(graph, None), run._lengths), ByOrder(n_layers, by_layer=True)
    longest = max(run._lengths)

    def work(trace: Trace) -> Tensor:
        """[row, variant, pos]: the loss of each prediction, and 0 past a row's end."""
        by_order, by_layer = carry(Wiring(everything, trace), carrier).split([n_layers + 1, n_layers])
        kept = by_order.cumsum(0)
        normed = trace.final_norm.affine(torch.cat([kept, kept[:1] + by_layer, kept[1:2] - by_layer]))
        losses = normed.new_zeros(len(trace.feeds), len(normed) + 1, longest - 1)
        size = max(1, CHUNK // trace.network.d_vocab // losses.shape[1])
        pieces = [(b, at) for b, feed in enumerate(trace.feeds) for at in range(0, len(feed.ids) - 1, size)]
        for b, at in track(pieces, "losses"):
            following = trace.row.new_tensor(trace.feeds[b].ids[at + 1 : at + 1 + size])
            start = trace.width - len(trace.feeds[b].ids) + at
            span = slice(start, start + len(following))
            partial = soft_cap(affine(trace.network.unembed, normed[:, b, span]), trace.network.cap)
            scores = torch.cat([partial, logits(trace.network, trace.last[:, b, span])])
            each = F.cross_entropy(scores.flatten(0, 1), following.repeat(len(scores)), reduction="none")
            losses[b, :, at : at + len(following)] = each.view(len(scores), -1)
        return losses

    sums = run._mean(lambda trace: work(trace).sum(0), STATE_VECTORS * carrier.rows) * len(rows)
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
    return Orders(losses, log(model._network.d_vocab), model_loss, layers, in_context, [title, about])


def _sequences(
    model: Model, prompt: Any, text: PathLike | None, ids: Any, bos: bool | None
) -> tuple[list[tuple[int, ...]], str]:
    if prompt is not None or ids is not None:
        if text is not None:
            raise PathalgError("give a prompt or a text file, not both")
        tokens = single_prompt(model, prompt, ids, bos)
        sequences, about = [tokens], f"prompt: {token_line(model._tokens(tokens))}"
    else:
        file = model._text_file("heldout.txt") if text is None else text
        if file is None:
            raise PathalgError(f"{model.name} has no held-out text: give a prompt (--prompt) or a file (--text)")
        reader = Reader(model, bos)
        reader.warned.add("space")
        tokens = reader.prompt(read_text(file).replace("\r\n", "\n"), "text")
        start = tokens[: int(bos is not False and tokens[0] == model._bos())]
        window = min(model._network.n_ctx, MAX_WINDOW)
        step = max(1, window - len(start))
        sequences = [start + tokens[i : i + step] for i in range(len(start), len(tokens), step)]
        about = f"{'held-out text' if text is None else text}, in windows of {window} tokens"
    sequences = [sequence for sequence in sequences if len(sequence) > 1]
    if not sequences:
        raise PathalgError("a loss needs a token to predict: give at least two tokens")
    return sequences, about
