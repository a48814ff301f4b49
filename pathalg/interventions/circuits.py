"""Circuits: sets of edges chosen by their scores, tested by real patching."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from pathalg.engine.batch import Batch
from pathalg.engine.edges import EdgeTable, edge_scores
from pathalg.engine.patcher import edge_patched_stream
from pathalg.engine.replacements import Replacement
from pathalg.engine.run import Run
from pathalg.errors import PathalgError
from pathalg.interventions.patch import conduct, experiment, keeping_edges, patchable
from pathalg.model.nodes import Logits, Path
from pathalg.paths.automaton import Reader
from pathalg.paths.circuit_file import edges_of, own_field, saved_name
from pathalg.paths.selection import PathSet, select
from pathalg.progress import track
from pathalg.results.figures import Faithfulness, Point
from pathalg.text import counted
from pathalg.types import Record

SHARES = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1.0)  # of all edges, as in MIB
REFINING_SHARES = (0.005, 0.02, 0.1)
DEFAULT_EDGES = 50
MAX_EDGES = 5_000_000
LEAST_CHANGE = 1e-6


def score_edges(run: Run, pos_apart: bool = False) -> tuple[EdgeTable, Tensor]:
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


def refined(run: Run, table: EdgeTable, scores: Tensor) -> Tensor:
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

    held_for_gradients = 2 * len(table.senders) * len(run.graph.stages) + 4 * len(table.readers)
    return (scores + run.executor.mean(work, held_for_gradients)) / (1 + len(masks))


@dataclass(frozen=True, eq=False)
class ScoredCircuit:
    """A set of paths, with the run that it was found in and the scores of all that run's edges."""

    paths: PathSet
    run: Run
    table: EdgeTable
    scores: Tensor
    mask: Tensor  # the edges that its paths cross
    listed: tuple[Path, ...] = ()  # the paths, if they were chosen one by one and not by their edges
    is_refined: bool = False
    rejected: float | None = None  # where plain and refined scores were both tried, the faithfulness of the loser

    @property
    def sign(self) -> int:
        """That of the effect. A score times this is high for an edge that makes the effect, as MIB expects."""
        return -1 if self.run.output < 0 else 1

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
        """On the rows that it was found with, or None if it cannot be tested there."""
        testable = bool(self.paths) and self.run.graph.rule.uses_baseline and abs(self.run.output) >= LEAST_CHANGE
        return self.faithfulness(self.run) if testable else None

    def faithfulness(self, run: Run) -> float:
        run = self._tested(run)
        restoring = replace(experiment(run, run.select(self.paths), Replacement()), restore=True)
        outcome = conduct(run, [restoring], run.measure, Replacement())
        return float((outcome.patched[0] - outcome.replaced).mean()) / run.output

    def curve(self, run: Run) -> Faithfulness:
        curve = faithfulness_curve(self._tested(run), self.table, self.sign * self.scores)
        return replace(curve, refined=self.is_refined)

    def graph_json(self) -> Record:
        """The graph of EAP-IG and MIB, which has every edge and its score."""
        self._need_contrast("the graph JSON")
        table, shape = self.table, self.run.graph.shape
        senders, readers = list(map(saved_name, table.senders)), list(map(saved_name, table.readers))
        used = [*self.mask.any(1).tolist(), bool(self.mask.any())]
        found = (table.exists.nonzero(), self.sign * self.scores[table.exists], self.mask[table.exists])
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
            **own_field(self.sign, self.listed),
        }

    def _tested(self, run: Run) -> Run:
        """The run, made ready for a test of this circuit's faithfulness on it."""
        self._need_contrast("faithfulness")
        run = patchable(run)
        select(run.graph, self.paths)  # refuses another model
        _need_change(run)
        return run

    def _need_contrast(self, what: str) -> None:
        if not self.run.graph.rule.uses_baseline:
            raise PathalgError(f"{what} needs a circuit found under the contrast rule: give a baseline")


def of_paths(run: Run, paths: Sequence[Path]) -> ScoredCircuit:
    table, scores = score_edges(run)
    mask = torch.zeros_like(table.exists)
    for sender, reader in (edge for path in paths for edge in edges_of(path)):
        mask[table.sender_of[sender], table.reader_of[reader]] = True
    chosen = PathSet(run.graph, select(run.graph, paths).automaton, f"circuit of {counted(len(paths), 'path')}")
    return ScoredCircuit(chosen, run, table, scores, mask, tuple(paths))


def of_edges(run: Run, count: int | None, refine: bool) -> ScoredCircuit:
    """The circuit of the edges with the largest scores. With `refine`, the more faithful of the two circuits that
    plain and refined scores give."""
    candidates = _candidates(run, count, refine)
    if not refine:
        return candidates[0]
    plain, other = candidates
    plain_share, other_share = (each.own_faithfulness or 0.0 for each in candidates)  # an empty circuit keeps nothing
    if other.paths and abs(1 - other_share) < abs(1 - plain_share):
        return replace(other, rejected=plain_share)
    return replace(plain, rejected=other_share)


def best_curve(run: Run, refine: bool) -> Faithfulness:
    """With `refine`, whichever of the curves of plain and refined scores stays closer to 1."""
    curves = [each.curve(run) for each in _candidates(run, None, refine)]
    best, *others = sorted(curves, key=lambda curve: curve.cmd)
    return replace(best, rejected=others[0].cmd) if others else best


def _candidates(run: Run, count: int | None, refine: bool) -> list[ScoredCircuit]:
    """The circuit that plain scores give, and with `refine`, the one that refined scores give."""
    if refine and not run.graph.rule.uses_baseline:
        raise PathalgError("--refine improves edge scores by patching: give a baseline")
    if refine:
        _need_change(run)
    table, plain = score_edges(run)

    def chosen_by(scores: Tensor, is_refined: bool) -> ScoredCircuit:
        mask = _default_edges(table, scores) if count is None else table.highest(scores.abs(), count)
        paths = PathSet(run.graph, table.automaton(mask), f"circuit of {counted(int(mask.sum()), 'edge')}")
        return ScoredCircuit(paths, run, table, scores, mask, is_refined=is_refined)

    circuits = [chosen_by(plain, False)]
    if refine:
        circuits.append(chosen_by(refined(run, table, plain), True))
    return circuits


def _default_edges(table: EdgeTable, scores: Tensor) -> Tensor:
    """The usual number of edges, doubled until they hold a whole path. All of them always do."""
    count = DEFAULT_EDGES
    while not (mask := table.highest(scores.abs(), count)).any():
        count *= 2
    return mask


def _need_change(run: Run) -> None:
    if abs(run.output) < LEAST_CHANGE:
        raise PathalgError("faithfulness is a share of the change from the baseline, and there is none: use another")


def faithfulness_curve(run: Run, table: EdgeTable, scores: Tensor) -> Faithfulness:
    """Edges are taken by the magnitude of their scores, at random, and by the scores themselves, highest first."""
    chance = torch.rand(scores.shape, generator=torch.Generator().manual_seed(0))
    counts = [int(share * int(table.exists.sum())) for share in SHARES]
    orders = (scores.abs(), chance, scores)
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
