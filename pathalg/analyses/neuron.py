"""What one neuron or feature is: the tokens that it raises and lowers, and where it fires."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import groupby
from typing import TYPE_CHECKING, Annotated, ClassVar

import torch
from torch import Tensor

from pathalg.analyses.decoding import MAX_TOP, TokenRecord, extremes
from pathalg.analyses.result import ModelResult
from pathalg.analyses.weights import Folded
from pathalg.arguments import whole_number
from pathalg.engine.activations import Activations
from pathalg.isolation import plain_torch
from pathalg.layers.encoder import decoder_rows
from pathalg.layers.network import FeedForward, Norm
from pathalg.layers.norm import centred
from pathalg.layers.products import rows_of, times
from pathalg.layers.weights import Weights
from pathalg.loading.load import ModelLike, load
from pathalg.loading.model import Model
from pathalg.model.examples import Tokens
from pathalg.model.graph import lower
from pathalg.model.nodes import REST
from pathalg.model.rules import CONTRAST
from pathalg.paths.names import check
from pathalg.paths.notation import parse_word
from pathalg.progress import track
from pathalg.questions.reader import single_prompt, text_windows
from pathalg.records import Holds
from pathalg.rendering import charts
from pathalg.rendering.table import Table
from pathalg.rendering.views import Plot
from pathalg.text import as_typed, listed_tokens, quoted, unbroken
from pathalg.types import File, Ids, Prompt, Record

if TYPE_CHECKING:
    from matplotlib.figure import Figure

WINDOW, WINDOWS_AT_ONCE = 128, 4  # tokens of a text file that are run as one sequence
BEFORE, AFTER = 10, 3  # tokens of context
Activation = Annotated[Record, Holds({"token": str, "activation": float})]
Context = Annotated[Record, Holds({"activation": float, "before": str, "token": str, "after": str})]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Neuron(ModelResult):
    """One neuron or dictionary feature.

    Attributes:
        name: Such as "m10.2326" or "f6.47".
        raises: The tokens whose centred logits its output weights raise most, each as `token`, `id` and `value`.
            A value is for an activation of 1, with the norms' gains but not their scales.
        lowers: Those that they lower most.
        activations: For the `prompt` and any `baseline`, a dict for each token, with its `token` and `activation`.
        contexts: The places in the text where it is most active, each with its `activation` and `token`, and the
            text `before` and `after`. In a gated MLP that is by magnitude, since a neuron fires with either sign.

    Example:
        >>> len(pa.neuron("gpt2", "m10.2326", top=3).raises)
        3
    """

    kind: ClassVar = "neuron"

    name: str
    raises: list[TokenRecord]
    lowers: list[TokenRecord]
    activations: dict[str, list[Activation]]
    contexts: list[Context]

    def records(self) -> list[Record]:
        """The contexts if there are any, and otherwise the tokens raised and lowered."""
        return self.contexts or [*self.raises, *self.lowers]

    def table(self) -> Table:
        above = list(self.notes)
        above += [f"{way}: {listed_tokens(t['token'] for t in getattr(self, way))}" for way in ("raises", "lowers")]
        for run, tokens in self.activations.items():
            fired = (unbroken(f"{quoted(t['token'])} {t['activation']:.2f}") for t in tokens)
            above.append(f"activation on the {run}: {', '.join(fired)}")
        rows = [
            {"activation": c["activation"], "top contexts": f"{c['before']}[[{c['token']}]]{c['after']}"}
            for c in self.contexts
        ]
        return Table(above, rows)

    def _bars(self) -> Figure:
        tokens = [*self.raises, *reversed(self.lowers)]
        return charts.bars(
            [quoted(t["token"]) for t in tokens],
            [t["value"] for t in tokens],
            "centred logit, for an activation of 1",
            self.name,
        )

    views: ClassVar = {"bars": Plot(_bars)}


@plain_torch()
def neuron(
    model: ModelLike,
    unit: str,
    prompt: Prompt | None = None,
    baseline: Prompt | None = None,
    *,
    ids: Ids | None = None,
    baseline_ids: Ids | None = None,
    text: File | None = None,
    top: int = 10,
    bos: bool | None = None,
) -> Neuron:
    """Show what a neuron or a dictionary's feature is: the tokens that it raises and lowers, and where it fires.

    Args:
        model: What `pathalg.load` gave, or anything that it takes.
        unit: A neuron such as "m10.2326", or a feature such as "f6.47" of a model loaded with `features`.
        prompt: Text, token ids or a chat, along which its activation is shown.
        baseline: A second input, along which it is shown too.
        ids: The prompt as token ids, which are taken as given.
        baseline_ids: The baseline as token ids.
        text: A text file in which to find the contexts where it is most active.
        top: How many tokens and contexts to list.
        bos: True puts the start token before text, and False leaves it out. The default is what the model expects.

    Returns:
        A `Neuron`.

    Example:
        >>> found = pa.neuron("gpt2", "m10.2326", "The siege lasted from the year 1548 to the year 15")
        >>> max(found.activations["prompt"], key=lambda at: at["activation"])["token"]
        ' 15'
    """
    model = load(model)
    top = whole_number("top", top, 1, MAX_TOP)
    repair = "name one neuron or feature, such as m10.2326 or f6.47"
    name, *others = parse_word(unit, repair).names
    (layer, last_layer), (index, last_index) = name.layers or (0, -1), name.units or (0, -1)
    if others or (layer, index) != (last_layer, last_index) or index == REST or name.positions:
        raise name.excerpt.error(repair)
    check(name, lower(model.shape, CONTRAST))
    weights = model.weights()
    mlp = _mlp_written_through(model, name.kind, layer)

    def fired(sequences: list[tuple[int, ...]]) -> Tensor:
        found = Activations.of(weights, [Tokens.plain(ids) for ids in sequences], layer + 1)
        return found.units(name.kind, layer)[..., index].cpu()

    activations = {}
    for run, given, given_ids in (("prompt", prompt, ids), ("baseline", baseline, baseline_ids)):
        if given is not None or given_ids is not None:
            tokens = single_prompt(model, given, given_ids, bos)
            pairs = zip(model.tokens(tokens), fired([tokens])[0].tolist(), strict=True)
            activations[run] = [{"token": token, "activation": value} for token, value in pairs]

    peaks: list[tuple[float, int, tuple[int, ...]]] = []
    either_sign = name.kind == "f" or (mlp is not None and mlp.gate is not None)  # a gated neuron's sign is arbitrary
    windows = [] if text is None else text_windows(model, text, bos, min(WINDOW, model.network.n_ctx))
    chunks = (windows[i : i + WINDOWS_AT_ONCE] for i in range(0, len(windows), WINDOWS_AT_ONCE))
    for same_length in track([list(same) for chunk in chunks for _, same in groupby(chunk, len)], "reading"):
        for window, row in zip(same_length, fired(same_length).tolist(), strict=True):
            active = ((at, value) for at, value in enumerate(row) if value > 0 or (value and either_sign))
            peaks += [(value, at, window) for at, value in active if at or window[0] != model.bos()]
        peaks = sorted(peaks, key=lambda peak: -abs(peak[0]))[:top]
    contexts = [_context(model, *peak) for peak in peaks]
    said = extremes(model, _effect_on_logits(weights, mlp, name.kind, layer, index), top)
    return Neuron(
        model=model.name,
        revision=model.revision,
        notes=[f"{model.name}: {name.bare}"],
        name=name.bare,
        raises=said["raises"],
        lowers=said["lowers"],
        activations=activations,
        contexts=contexts,
    )


def _context(model: Model, activation: float, at: int, ids: tuple[int, ...]) -> Record:
    first = max(at - BEFORE, int(ids[0] == model.bos()))
    before, token, after = (
        as_typed(model.tokens(part)) for part in (ids[first:at], ids[at : at + 1], ids[at + 1 :][:AFTER])
    )
    return {"activation": activation, "before": before, "token": token, "after": after}


def _mlp_written_through(model: Model, kind: str, layer: int) -> FeedForward[Tensor] | None:
    """A neuron's own, or that of a dictionary which stands before the norm on an MLP's output."""
    before_norm = any(d.layer == layer and d.before_out_norm for d in model.dictionaries)
    return Folded(model).mlp(layer) if kind == "m" or before_norm else None


def _effect_on_logits(weights: Weights, mlp: FeedForward[Tensor] | None, kind: str, layer: int, index: int) -> Tensor:
    network, chosen = weights.network, torch.tensor([index])
    like = torch.empty(0, dtype=weights.dtype, device=weights.device)

    def through(norm: Norm[Tensor] | None, x: Tensor) -> Tensor:
        x = centred(x) if norm is not None and norm.centre else x
        return x if norm is None or norm.gain is None else x * norm.gain.to(x)

    if kind == "m" and mlp is not None:
        direction = through(mlp.out_norm, rows_of(mlp.down.weight.T, chosen, like))
    else:
        (dictionary,) = (d for d in weights.dictionaries if d.layer == layer)
        direction = through(mlp.out_norm if mlp else None, decoder_rows(dictionary, chosen, like))
    return centred(times(through(network.norm, direction), network.unembed.weight)[0])
