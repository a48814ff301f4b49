"""The score of every edge from one component's output to a later one's input."""

from __future__ import annotations

import networkx as nx
import torch
from torch import Tensor

from pathalg.analyses.circuits.summary import ends
from pathalg.engine.batch import Batch
from pathalg.engine.edges import EdgeTable, edge_scores
from pathalg.engine.patcher import edge_patched_stream
from pathalg.engine.replacements import Replacement
from pathalg.engine.run import Run, checked_run
from pathalg.errors import PathalgError
from pathalg.isolation import plain_torch
from pathalg.progress import track

REFINING_SHARES = (0.005, 0.02, 0.1)
MAX_EDGES = 5_000_000


@plain_torch()
def edges(run: Run) -> nx.MultiDiGraph[str]:
    """Score every edge from a component's output to a later component's input, by the sum of all paths over it.

    Args:
        run: What `pathalg.trace` gave.

    Returns:
        A networkx graph in which every edge and node has a `score`. An edge's key is the port that it enters: "q", "k"
        or "v" for a head, and "" for an MLP or the logits.

    Example:
        >>> text = "She saw the {} ship. It was a green"
        >>> run = pa.trace("two-layer", text.format("green"), " ship", baseline=text.format("small"))
        >>> round(pa.edges(run)["0.7"]["1.5"]["k"]["score"], 2)
        1.02
    """
    table, scores = score_edges(checked_run(run), pos_apart=True)
    graph: nx.MultiDiGraph[str] = nx.MultiDiGraph(rule=run.rule, total=float(run.totals().mean()))
    senders = list(map(str, table.senders))
    graph.add_nodes_from((name, {"score": s}) for name, s in zip(senders, scores.sum(1).tolist(), strict=True))
    graph.add_node("logits", score=float(scores[:, -1].sum()))
    for reader, column, count in zip(table.readers, scores.T.tolist(), table.exists.sum(0).tolist(), strict=True):
        name, port = ends(reader)
        for sender, score in zip(senders[:count], column, strict=False):
            graph.add_edge(sender, name, port, score=score)
    return graph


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
    if run.graph.changes:
        raise PathalgError("--refine needs one model for both runs: leave it out, or the baseline's model")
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
