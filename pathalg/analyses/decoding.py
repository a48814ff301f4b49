"""What a set of paths writes, read as logits."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

import torch
from torch import Tensor

from pathalg.analyses.result import RunResult
from pathalg.arguments import whole_number
from pathalg.engine.batch import Batch
from pathalg.engine.executor import sweep_vectors
from pathalg.engine.readout import as_logits, cap_slope
from pathalg.engine.run import Run, checked_run
from pathalg.engine.sweeps import Vectors, sweep_forward
from pathalg.engine.transitions import Transitions
from pathalg.isolation import plain_torch
from pathalg.layers.norm import centred, normalise
from pathalg.layers.products import affine
from pathalg.layers.transformer import logits as logits_of
from pathalg.loading.model import Model
from pathalg.model.examples import Row
from pathalg.model.graph import Graph
from pathalg.model.nodes import OUTPUT_BIAS, OUTPUT_CHANGE, PAST_THE_STREAM, Path, Step, placed_items, word
from pathalg.paths.notation import Where
from pathalg.paths.positions import Template, held
from pathalg.paths.selection import Paths, PathSet
from pathalg.records import Holds
from pathalg.rendering import charts
from pathalg.rendering.table import Table
from pathalg.rendering.views import Plot
from pathalg.text import listed_tokens, number, quoted, unbroken
from pathalg.types import Record

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_TOP = 10_000
TokenRecord = Annotated[Record, Holds({"token": str, "value": float})]
StepRecord = Annotated[Record, Holds({"step": str, "position": int, "raises": list[TokenRecord]})]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Decoded(RunResult):
    """What a set of paths does to every logit, with the mean over the vocabulary taken out.

    Attributes:
        raises: The tokens that it raises most, each as `token`, `id` and `value`.
        lowers: Those that it lowers most.
        answers: The same for the first tokens of the target and the versus. It is empty if rows differ in those.
        logits: Its share of every centred logit, as a tensor [d_vocab]: the mean over rows, if there are several.
            It is not saved, so it is None in a result that was read from a file.
        steps: For a single path, each word's `step`, its `position` in the first row, and what the path `raises` and
            `lowers` just after it. This reads a stream as if it were the last, so it is only suggestive.
        pattern: The set.

    Example:
        >>> text = "She saw the {} ship. It was a green"
        >>> run = pa.trace("two-layer", text.format("green"), " ship", baseline=text.format("small"))
        >>> [step["step"] for step in pa.decode(run, "tok 0.7:v 1.5:k").steps]
        ['tok', '0.7:v', '1.5:k']
    """

    kind: ClassVar = "decoded"

    raises: list[TokenRecord]
    lowers: list[TokenRecord]
    answers: list[TokenRecord]
    logits: Any = field(default=None, metadata={"key": None})
    steps: list[StepRecord]
    pattern: str

    def records(self) -> list[Record]:
        """The tokens raised, and then those lowered."""
        return [*self.raises, *self.lowers]

    def table(self) -> Table:
        rows = [
            {
                "raises": unbroken(quoted(up["token"])),
                "by": up["value"],
                "lowers": unbroken(quoted(down["token"])),
                "by ": down["value"],
            }
            for up, down in zip(self.raises, self.lowers, strict=True)
        ]
        answers = ", ".join(unbroken(f"{quoted(a['token'])} {number(a['value'])}") for a in self.answers)
        below = [f"the answers: {answers}"] if answers else []
        if self.steps:
            below.append("After each step the path carries these. Read as logits too early, they are only suggestive:")
        below += [
            f"{step['step']} at {step['position']}: {listed_tokens(token['token'] for token in step['raises'][:5])}"
            for step in self.steps
        ]
        return Table(self.question.lines(f"decodes: the share of '{self.pattern}' in every centred logit"), rows, below)

    def _bars(self) -> Figure:
        tokens = [*self.raises, *reversed(self.lowers)]
        return charts.bars(
            [quoted(t["token"]) for t in tokens],
            [t["value"] for t in tokens],
            "share of the centred logit",
            self.pattern,
        )

    views: ClassVar = {"bars": Plot(_bars)}


@plain_torch()
def decode(run: Run, paths: Paths | None = None, top: int = 10) -> Decoded:
    """Read what a set of paths says: the tokens whose logits it raises and lowers most.

    The values are the set's exact share of each logit, less the mean over the vocabulary. For a single path, what it
    carries after each step is read in the same way, which is only suggestive.

    Args:
        run: What `pathalg.trace` gave.
        paths: The set: a pattern such as "through 9.9", a path, a `PathSet`, a route, or a list of these. The default
            is all paths.
        top: How many tokens to list in each direction.

    Returns:
        A `Decoded`, with its `raises`, `lowers` and `steps`.

    Example:
        >>> text = "She saw the {} ship. It was a green"
        >>> run = pa.trace("two-layer", text.format("green"), " ship", baseline=text.format("small"))
        >>> pa.decode(run, "order 2").raises[0]["token"]
        ' ship'
    """
    run = checked_run(run)
    top, chosen = whole_number("top", top, 1, MAX_TOP), run.select(paths)
    binding, (path, places) = run.bind(chosen), _single_path(chosen) or (None, [])
    slots: list[int] = []

    def work(batch: Batch) -> Tensor:
        transitions = Transitions(binding, batch)
        at = batch.first_predictions()
        read = partial(as_logits, batch.network, batch.graph.rule, batch.last[:, at[0], at[1]])
        logits = read(sweep_forward(transitions, Vectors())[:, at[0], at[1]])[0]
        for sources, accepted in transitions.tables[-1].sources:
            chosen_here = accepted.any(0).expand(*batch.stream_shape[:2], 1)[at]
            if sources.members[0] == OUTPUT_BIAS:  # `chance` belongs to the measure, and is in no logit
                logits += _output_bias(batch) * cap_slope(batch.network, batch.last[:, at[0], at[1]]) * chosen_here
            elif sources.members[0] == OUTPUT_CHANGE:
                ours, theirs = (logits_of(batch.network, x[1][at]) for x in (batch.end, batch.last))
                logits += (ours - theirs) * chosen_here
        if path is None:
            return logits.sum(0)[None]
        carried, where = _along(batch, chosen.graph, path, places)
        slots.extend([] if slots else where)
        return torch.cat([logits[None], read(carried)]).sum(1)

    logits, *after_steps = centred(run.executor.mean(work, sweep_vectors(chosen.graph, binding.lattice.width)))
    first_row = run.executor.ranks.gather([slots])[0]
    words = [word(item, path.rule) for item, _ in placed_items(path)] if path else []
    steps = [
        {"step": name, "position": slot, **extremes(run.model, values, top)}
        for name, slot, values in zip(words, first_row, after_steps, strict=True)
    ]
    answers = _records(run.model, logits, _shared_answers(run)[:top])
    largest = extremes(run.model, logits, top)
    return Decoded(
        raises=largest["raises"],
        lowers=largest["lowers"],
        answers=answers,
        logits=logits,
        steps=steps,
        pattern=chosen.pattern,
        question=run.question,
    )


def extremes(model: Model, logits: Tensor, top: int) -> dict[str, list[Record]]:
    def listed(largest: bool) -> list[Record]:
        return _records(model, logits, logits.topk(min(top, len(logits)), largest=largest).indices.tolist())

    return {"raises": listed(True), "lowers": listed(False)}


def _records(model: Model, logits: Tensor, ids: list[int]) -> list[Record]:
    return [
        {"token": token, "id": i, "value": float(logits[i])} for token, i in zip(model.tokens(ids), ids, strict=True)
    ]


def _shared_answers(run: Run) -> list[int]:
    """The first tokens of the target and then of the versus, if all rows have the same ones."""

    def first_tokens(row: Row) -> tuple[int, ...]:
        slot = row.examples[0].prompt_length - 1
        return tuple(t for example in row.examples for p in example.predictions if p.slot == slot for t in p.tokens)

    answers, *others = {first_tokens(row) for row in run.rows}
    return [] if others else list(dict.fromkeys(answers))


def _output_bias(batch: Batch) -> Tensor:
    """[d_vocab]"""
    network = batch.network
    return affine(network.unembed, normalise(network.norm, torch.zeros_like(batch.last[0, 0, :1, : network.d_model])))[
        0
    ]


def _single_path(paths: PathSet) -> tuple[Path, list[Where | None]] | None:
    """The set's one path, if it has just one that crosses the stream, and where the pattern puts each of its words."""
    if paths.count() != 1:
        return None
    (path,) = paths
    places: list[Where | None] = [None] * len(path.nodes)
    if paths.positions:
        words = paths.parsed.words if paths.parsed is not None and not paths.parsed.has_clauses else ()
        places = [w.names[0].positions for w in words if len(w.names) == 1 and w.is_plain]
        if len(places) != len(words) or any(isinstance(at, tuple) and at[0] != at[1] for at in places):
            return None
    return None if path.source in PAST_THE_STREAM or len(places) != len(path.nodes) else (path, places)


def _along(batch: Batch, graph: Graph, path: Path, places: list[Where | None]) -> tuple[Tensor, list[int]]:
    """What the path carries after each word, [word, row, d_model], at the position from which most of its value
    goes on. With it come those positions in the batch's first row."""
    masks, (examples, _) = [_mask(batch, where) for where in places], batch.first_predictions()
    stages, steps = [graph.stage_of[node.whole] for node in path.nodes], [_maps(batch, graph, s) for s in path.steps]
    for sources in batch.stages(graph)[stages[0]].sources:
        if (unit := sources.members.unit_of(path.source)) is not None:
            written = [sources.each(batch.row.new_tensor([unit])) * masks[0]]
    for i, (forward, _) in enumerate(steps):
        written.append(forward(batch.carried(graph, written[-1], stages[i], stages[i + 1])) * masks[i + 1])
    covectors = [batch.carried_back(graph, batch.covector[None], stages[-1]) * masks[-1]]
    for i, (_, back) in reversed(list(enumerate(steps))):
        covectors.insert(0, batch.carried_back(graph, back(covectors[0]), stages[i], stages[i + 1]) * masks[i])
    carried = torch.cat(written)
    shares = torch.linalg.vecdot(torch.cat(covectors), carried).abs()
    shares = torch.where(shares.any(-1, keepdim=True), shares, carried.norm(dim=-1))  # if it has no value at all
    strongest = shares[:, examples].argmax(-1)  # [word, row]
    words = torch.arange(len(carried), device=examples.device)[:, None]
    carried = torch.cat([batch.carried(graph, x, n) for x, n in zip(written, stages, strict=True)])
    return carried[words, examples, strongest], (strongest[:, 0] - batch.shifts[0]).clamp(min=0).tolist()


def _mask(batch: Batch, where: Where | None) -> Tensor:
    """[batch, pos, 1]"""

    def inside(layout: Template) -> list[bool]:
        return [where is None or bool(held([where], layout, slot)) for slot in range(len(layout[1]))]

    return batch.active * batch.active.new_tensor(batch.by_slot(inside, False))[..., None]


def _maps(batch: Batch, graph: Graph, step: Step) -> tuple[Callable[[Tensor], Tensor], Callable[[Tensor], Tensor]]:
    """A step's map and its transpose. Those of a feature that never fires are zero."""
    blocks = batch.stages(graph)[graph.stage_of[step.node.whole]].blocks
    found = [(b, unit) for b in blocks if step.port in b.ports and (unit := b.members.unit_of(step.node)) is not None]
    if not found:
        return torch.zeros_like, torch.zeros_like
    block, unit = found[0]
    units = batch.row.new_tensor([unit])
    return (
        lambda x: block.write_each(block.step_each(block.read(x), step.port, units), units),
        lambda g: block.read.back(block.step_back_each(block.write_back(g)[..., unit, :], step.port, units)),
    )
