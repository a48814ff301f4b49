"""Circuits: sets of edges chosen by their scores, tested by real patching."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from pathalg import files
from pathalg.analyses.circuits.edges import MAX_EDGES, refined, score_edges
from pathalg.analyses.circuits.faithfulness import Faithfulness, faithfulness_curve
from pathalg.analyses.circuits.summary import CircuitSummary, ends
from pathalg.analyses.patching.experiments import conduct, experiment, patchable
from pathalg.analyses.ranking import MAX_TOP, rank
from pathalg.analyses.result import Summarised, as_csv, dumps
from pathalg.arguments import flag, whole_number
from pathalg.engine.edges import EdgeTable
from pathalg.engine.replacements import Replacement
from pathalg.engine.run import Run, checked_run
from pathalg.errors import PathalgError, warn
from pathalg.isolation import plain_torch
from pathalg.model.nodes import Path
from pathalg.paths.circuit_file import OWN_KEY, edges_of, own_field, saved_name
from pathalg.paths.selection import PathSet, select
from pathalg.text import counted
from pathalg.types import File, Record

DEFAULT_EDGES = 50
LEAST_CHANGE = 1e-6


class Circuit(Summarised, PathSet):
    """A set of paths that remembers the edges and scores that it came from. `pathalg.circuit` makes one.

    It is a `PathSet`, so it can be counted, combined, summed, patched and drawn.

    Example:
        >>> text = "She saw the {} ship. It was a green"
        >>> run = pa.trace("two-layer", text.format("green"), " ship", baseline=text.format("small"))
        >>> circuit = pa.circuit(run, edges=10)
        >>> len(circuit.edges), circuit.count(), round(circuit.value, 2)
        (8, 4, 2.85)
    """

    def __init__(
        self,
        paths: PathSet,
        run: Run,
        edge_table: EdgeTable,
        scores: Tensor,
        mask: Tensor,
        chosen_paths: Sequence[Path] = (),
        refined: bool = False,
    ) -> None:
        super().__init__(paths.graph, paths.automaton, paths.pattern)
        self.run, self.edge_table, self.scores = run, edge_table, scores  # the scores are of all the run's edges
        self.mask = mask  # the edges that its paths cross
        self.chosen_paths = tuple(chosen_paths)  # if they were chosen one by one, and not by their edges
        self.rejected: float | None = None  # where plain and refined scores were both tried, the loser's faithfulness
        self._refined = refined

    @property
    def edges(self) -> list[Record]:
        """A dict for each edge, with its `from`, `to`, `port` and `score`, largest magnitude first."""
        rows: list[Record] = []
        for (i, j), score in zip(self.mask.nonzero().tolist(), self.scores[self.mask].tolist(), strict=True):
            reader, port = ends(self.edge_table.readers[j])
            rows.append({"from": str(self.edge_table.senders[i]), "to": reader, "port": port, "score": score})
        return sorted(rows, key=lambda row: -abs(row["score"]))

    @cached_property
    @plain_torch()
    def value(self) -> float:
        """The sum of the circuit's paths."""
        return float(self.run.values(self).mean())

    @property
    def output(self) -> float:
        """The sum of all the model's paths, from the forward pass."""
        return self.run.output

    @property
    def refined(self) -> bool:
        """Whether its scores are refined ones, which `refine=True` keeps only if they give a more faithful circuit."""
        return self._refined

    @cached_property
    def own_faithfulness(self) -> float | None:
        """Its faithfulness on the rows that it was found with, or None if it cannot be tested there."""
        testable = bool(self) and self.run.graph.rule.uses_baseline and abs(self.output) >= LEAST_CHANGE
        return self.faithfulness() if testable else None

    @property
    def summary(self) -> CircuitSummary:
        """All that it prints and draws, which is what `pathalg.read` gives once it is saved."""
        return CircuitSummary(
            question=self.run.question,
            value=self.value,
            output=self.output,
            faithfulness=self.own_faithfulness,
            refined=self.refined,
            rejected=self.rejected,
            edges=self.edges,
            paths=[str(path) for path in self.chosen_paths],
            extras=sorted(self.graph.extras, key=str),
            model_shape=self.graph.shape,
        )

    @plain_torch()
    def faithfulness(self, run: Run | None = None) -> float:
        """Test the circuit by real patching: it gets the prompt's input, and all other paths get the baseline's.

        Args:
            run: The run to test on, such as one of held-out rows. The default is the one that the circuit came from.

        Returns:
            The share of the change from the baseline to the prompt that the circuit keeps, where 1 is all of it.

        Example:
            >>> text = "She saw the {} ship. It was a green"
            >>> run = pa.trace("two-layer", text.format("green"), " ship", baseline=text.format("small"))
            >>> round(pa.circuit(run, edges=10).faithfulness(), 2)
            0.73
        """
        run = self._tested(run)
        restoring = replace(experiment(run, run.select(self), Replacement()), restore=True)
        outcome = conduct(run, [restoring], run.measure, Replacement())
        return float((outcome.patched[0] - outcome.replaced).mean()) / run.output

    @plain_torch()
    def curve(self, run: Run | None = None) -> Faithfulness:
        """Test circuits of ten sizes, from 0.1% of the edges to all, chosen by the scores that this one came from.

        Args:
            run: The run to test on. The default is the one that the circuit came from.

        Returns:
            A `Faithfulness`, with its `points` and MIB's two areas, `cpr` and `cmd`.

        Example:
            >>> text = "She saw the {} ship. It was a green"
            >>> run = pa.trace("two-layer", text.format("green"), " ship", baseline=text.format("small"))
            >>> round(pa.circuit(run).curve().points[-1].faithfulness, 2)
            1.0
        """
        curve = faithfulness_curve(self._tested(run), self.edge_table, self._sign * self.scores)
        return replace(curve, refined=self.refined)

    def records(self) -> list[Record]:
        """The same as `edges`, as `pandas.DataFrame` takes them."""
        return self.edges

    def save(self, file: File) -> None:
        """Write the circuit to a file.

        Args:
            file: A .csv gets its edges. A .json gets the graph format of EAP-IG and MIB, with every edge and its score.
                Given in place of a pattern, that file stands for this circuit again.

        Example:
            >>> run = pa.trace("induction", "A B C A", target="B", versus="C", baseline="D B C A")
            >>> pa.circuit(run).save("circuit.json")
        """
        as_table = files.check_output(file, ("json", "csv")) == "csv"
        files.write(file, as_csv(self.edges) if as_table else dumps(self._graph_json()) + "\n")

    @property
    def _sign(self) -> int:
        """That of the effect. A score times this is high for an edge that makes the effect, as MIB expects."""
        return -1 if self.output < 0 else 1

    def _graph_json(self) -> Record:
        """The graph of EAP-IG and MIB, which has every edge and its score."""
        self._need_contrast("the graph JSON")
        table, shape = self.edge_table, self.run.graph.shape
        senders, readers = list(map(saved_name, table.senders)), list(map(saved_name, table.readers))
        used = [*self.mask.any(1).tolist(), bool(self.mask.any())]
        found = (table.exists.nonzero(), self._sign * self.scores[table.exists], self.mask[table.exists])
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
            OWN_KEY: self.to_dict() | own_field(self._sign, self.chosen_paths)[OWN_KEY],
        }

    def _tested(self, run: Run | None) -> Run:
        """The run, made ready for a test of this circuit's faithfulness on it."""
        self._need_contrast("faithfulness")
        run = patchable(self.run if run is None else checked_run(run))
        select(run.graph, self)  # refuses another model
        _need_change(run)
        return run

    def _need_contrast(self, what: str) -> None:
        if not self.run.graph.rule.uses_baseline:
            raise PathalgError(f"{what} needs a circuit found under the contrast rule: give a baseline")


@plain_torch()
def circuit(run: Run, *, edges: int | None = None, paths: int | None = None, refine: bool = False) -> Circuit:
    """Choose a circuit: all the paths that keep to the highest-scoring edges, or the largest paths themselves.

    Args:
        run: What `pathalg.trace` gave.
        edges: How many edges to take, by the magnitude of their scores. Those that then lie on no whole path are
            dropped. The default is 50, doubled until they hold a path.
        paths: How many of the largest paths to take, in place of edges.
        refine: Whether to try scores that are refined by gradients taken inside circuits as well, and keep whichever
            circuit has a faithfulness closer to 1 on this run. It needs a baseline.

    Returns:
        A `Circuit`.

    Example:
        >>> text = "She saw the {} ship. It was a green"
        >>> run = pa.trace("two-layer", text.format("green"), " ship", baseline=text.format("small"))
        >>> [str(path) for path in pa.circuit(run, paths=2)]
        ['tok 0.5:v 1.5:k', 'tok 0.7:v 1.5:k']
    """
    run, refine = checked_run(run), flag("refine", refine)
    if edges is not None and paths is not None:
        raise PathalgError("a circuit is made of the top edges or the top paths: give one number, not both")
    if paths is not None:
        if refine:
            raise PathalgError("--refine improves the scores of edges: leave it out, or --paths")
        ranking = rank(run, None, whole_number("the number of paths", paths, 1, MAX_TOP))
        return of_paths(run, [row.path for row in ranking])
    count = None if edges is None else whole_number("the number of edges", edges, 1, MAX_EDGES)
    chosen = of_edges(run, count, refine)
    if count is not None and not chosen:
        warn(f"no whole path keeps to the top {counted(count, 'edge')}, so the circuit is empty: ask for more")
    return chosen


def of_paths(run: Run, paths: Sequence[Path]) -> Circuit:
    table, scores = score_edges(run)
    mask = torch.zeros_like(table.exists)
    for sender, reader in (edge for path in paths for edge in edges_of(path)):
        mask[table.sender_of[sender], table.reader_of[reader]] = True
    chosen = PathSet(run.graph, select(run.graph, paths).automaton, f"circuit of {counted(len(paths), 'path')}")
    return Circuit(chosen, run, table, scores, mask, tuple(paths))


def of_edges(run: Run, count: int | None, refine: bool) -> Circuit:
    """The circuit of the edges with the largest scores. With `refine`, the more faithful of the two circuits that
    plain and refined scores give."""
    candidates = _candidates(run, count, refine)
    if not refine:
        return candidates[0]
    plain, other = candidates
    plain_share, other_share = (each.own_faithfulness or 0.0 for each in candidates)  # an empty circuit keeps nothing
    if other and abs(1 - other_share) < abs(1 - plain_share):
        other.rejected = plain_share
        return other
    plain.rejected = other_share
    return plain


@plain_torch()
def best_curve(run: Run, refine: bool) -> Faithfulness:
    """With `refine`, whichever of the curves of plain and refined scores stays closer to 1."""
    curves = [each.curve(run) for each in _candidates(run, None, refine)]
    best, *others = sorted(curves, key=lambda curve: curve.cmd)
    return replace(best, rejected=others[0].cmd) if others else best


def _candidates(run: Run, count: int | None, refine: bool) -> list[Circuit]:
    """The circuit that plain scores give, and with `refine`, the one that refined scores give."""
    if refine and not run.graph.rule.uses_baseline:
        raise PathalgError("--refine improves edge scores by patching: give a baseline")
    if refine:
        _need_change(run)
    table, plain = score_edges(run)

    def chosen_by(scores: Tensor, is_refined: bool) -> Circuit:
        mask = _default_edges(table, scores) if count is None else table.highest(scores.abs(), count)
        paths = PathSet(run.graph, table.automaton(mask), f"circuit of {counted(int(mask.sum()), 'edge')}")
        return Circuit(paths, run, table, scores, mask, refined=is_refined)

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
