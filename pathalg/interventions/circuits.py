"""Circuits: sets of edges chosen by their scores, tested by real patching."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from pathalg.engine.batch import Batch
from pathalg.engine.edges import EdgeTable, edge_scores
from pathalg.engine.patcher import edge_patched_stream
from pathalg.engine.replacements import Replacement
from pathalg.engine.run import TracedRun
from pathalg.errors import PathalgError
from pathalg.interventions.patch import conduct, experiment, keeping_edges, patchable
from pathalg.model.nodes import Logits
from pathalg.paths.automaton import Reader
from pathalg.paths.circuit_file import saved_name
from pathalg.paths.selection import Selection, select
from pathalg.progress import track
from pathalg.results.figures import Faithfulness, Point
from pathalg.results.table import Record

SHARES = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1.0)  # of all edges, as in MIB
REFINING_SHARES = (0.005, 0.02, 0.1)
MAX_EDGES = 5_000_000
LEAST_CHANGE = 1e-6


def score_edges(run: TracedRun, pos_apart: bool = False) -> tuple[EdgeTable, Tensor]:
    """Each edge's score is the mean, over rows, of the sum of all paths over it."""
    size = len(run.graph.stage_of) * sum(len(stage.steps) for stage in run.graph.stages) // 2
    if size > MAX_EDGES:
        raise PathalgError(f"the model has about {size:,} edges, over the limit of {MAX_EDGES:,}: rank paths instead")
    table, totals = EdgeTable(run.graph, pos_apart), []

    def work(batch: Batch) -> Tensor:
        scores, by_row = edge_scores(batch, table, run.everything)
        totals.append(by_row.cpu().double())
        return scores

    scores = run.executor.mean(work, table.vectors)
    run.audit(torch.cat(run.executor.ranks.gather(totals)))
    return table, scores


def refined(run: TracedRun, table: EdgeTable, scores: Tensor) -> Tensor:
    """The mean of the scores and of each edge's gradient inside circuits of three sizes.

    A score says what an edge carries between the two whole runs. The gradient says what it would add to a circuit
    whose other edges have the baseline's input, which is how a circuit is tested.
    """
    masks = [table.highest(scores.abs(), max(1, int(share * int(table.exists.sum())))) for share in REFINING_SHARES]

    def work(batch: Batch) -> Tensor:
        runs, readout = Replacement().recording(batch, run.graph).swapped(), batch.readout(run.measure)
        total = torch.zeros_like(scores)
        for mask in track(masks, "refining"):
            with torch.enable_grad():
                joined = mask.to(batch.last).requires_grad_()
                logits = readout.logits(edge_patched_stream(batch, table, joined, runs)[None])[0]
            slope = run.measure.gradient(logits.detach(), readout.answers)
            total += torch.autograd.grad(logits, joined, slope)[0].cpu()
        return total * table.exists

    held_for_gradients = len(table.senders) * len(run.graph.stages) + 4 * len(table.readers)
    return (scores + run.executor.mean(work, held_for_gradients)) / (1 + len(masks))


@dataclass(frozen=True, eq=False)
class ScoredCircuit:
    paths: Selection
    run: TracedRun
    table: EdgeTable
    scores: Tensor
    mask: Tensor
    is_refined: bool = False

    @cached_property
    def value(self) -> float:
        return float(self.run.values(self.paths).mean())

    def records(self) -> list[Record]:
        rows = []
        for (i, j), score in zip(self.mask.nonzero().tolist(), self.scores[self.mask].tolist(), strict=True):
            reader, port = ends(self.table.readers[j])
            rows.append({"from": str(self.table.senders[i]), "to": reader, "port": port, "score": score})
        return sorted(rows, key=lambda row: -abs(row["score"]))

    @cached_property
    def own_faithfulness(self) -> float | None:
        testable = bool(self.paths) and self.run.graph.rule.uses_baseline and abs(self.run.output) >= LEAST_CHANGE
        return self.faithfulness(self.run) if testable else None

    def faithfulness(self, run: TracedRun) -> float:
        run = self._tested(run)
        restoring = replace(experiment(run, run.select(self.paths), Replacement()), restore=True)
        outcome = conduct(run, [restoring], run.measure, Replacement())
        return float((outcome.patched[0] - outcome.replaced).mean()) / run.output

    def curve(self, run: TracedRun) -> Faithfulness:
        return faithfulness_curve(self._tested(run), self.table, self.scores)

    def graph_json(self) -> Record:
        """The graph of EAP-IG and MIB, which has every edge and its score."""
        self._need_contrast("the graph JSON")
        table, shape = self.table, self.run.graph.shape
        senders, readers = list(map(saved_name, table.senders)), list(map(saved_name, table.readers))
        used = [*self.mask.any(1).tolist(), bool(self.mask.any())]
        found = (table.exists.nonzero(), self.scores[table.exists], self.mask[table.exists])
        return {
            "cfg": {
                "n_layers": shape.n_layers,
                "n_heads": shape.n_heads,
                "d_model": self.run.executor.weights.network.d_model,
                "parallel_attn_mlp": shape.parallel,
            },
            "nodes": {name: {"in_graph": inside} for name, inside in zip([*senders, "logits"], used, strict=True)},
            "edges": {
                f"{senders[i]}->{readers[j]}": {"score": score, "in_graph": inside}
                for (i, j), score, inside in zip(*(column.tolist() for column in found), strict=True)
            },
        }

    def _tested(self, run: TracedRun) -> TracedRun:
        """The run, made ready for a test of this circuit's faithfulness on it."""
        self._need_contrast("faithfulness")
        run = patchable(run)
        select(run.graph, self.paths)  # refuses another model
        if abs(run.output) < LEAST_CHANGE:
            raise PathalgError(
                "faithfulness is a share of the change from the baseline, and there is none: use another"
            )
        return run

    def _need_contrast(self, what: str) -> None:
        if not self.run.graph.rule.uses_baseline:
            raise PathalgError(f"{what} needs a circuit found under the contrast rule: give a baseline")


def faithfulness_curve(run: TracedRun, table: EdgeTable, scores: Tensor) -> Faithfulness:
    """Edges are taken by magnitude, at random, and by their score in the direction of the effect."""
    chance = torch.rand(scores.shape, generator=torch.Generator().manual_seed(0))
    counts = [int(share * int(table.exists.sum())) for share in SHARES]
    orders = (scores.abs(), chance, scores if run.output > 0 else -scores)
    masks = [table.highest(order, count) for order in orders for count in counts]
    experiments = [keeping_edges(run, table, mask, restore=True) for mask in masks]
    outcome = conduct(run, experiments, run.measure, Replacement())
    restored = (outcome.patched - outcome.replaced).mean(1) / (outcome.clean - outcome.replaced).mean()
    by_share = restored.view(len(orders), len(SHARES)).T
    points = (Point(share, int(masks[i].sum()), *by_share[i].tolist()) for i, share in enumerate(SHARES))
    return Faithfulness(tuple(points), run.question)


def ends(reader: Reader) -> tuple[str, str]:
    """A reader's node and port."""
    return ("logits", "") if isinstance(reader, Logits) else (str(reader.node), reader.port)
