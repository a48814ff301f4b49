"""Edge scores as a graph, and circuits chosen by them or by a ranking."""

from __future__ import annotations

import networkx as nx

from pathalg import files
from pathalg.arguments import flag, whole_number
from pathalg.engine.run import Run, checked_run
from pathalg.errors import PathalgError, warn
from pathalg.interventions.circuits import MAX_EDGES, ScoredCircuit, ends, of_edges, of_paths, score_edges
from pathalg.isolation import plain_torch
from pathalg.paths.selection import PathSet
from pathalg.results.figures import Faithfulness
from pathalg.results.table import SCHEMA, Table, as_csv, dumps
from pathalg.search.ranking import MAX_TOP, rank
from pathalg.text import counted, number
from pathalg.types import File, Record

MAX_EDGES_SHOWN = 50


class Circuit(PathSet):
    """A set of paths that remembers the edges and scores that it came from. `pathalg.circuit` makes one.

    It is a `PathSet`, so it can be counted, combined, summed, patched and drawn.

    Example:
        >>> text = "She saw the {} ship. It was a green"
        >>> run = pa.trace("two-layer", text.format("green"), " ship", baseline=text.format("small"))
        >>> circuit = pa.circuit(run, edges=10)
        >>> len(circuit.edges), circuit.count(), round(circuit.value, 2)
        (8, 4, 2.85)
    """

    def __init__(self, scored: ScoredCircuit) -> None:
        super().__init__(scored.paths.graph, scored.paths.automaton, scored.paths.pattern)
        self._scored = scored

    @property
    def edges(self) -> list[Record]:
        """A dict for each edge, with its `from`, `to`, `port` and `score`, largest magnitude first."""
        return self._scored.records()

    @property
    @plain_torch()
    def value(self) -> float:
        """The sum of the circuit's paths."""
        return self._scored.value

    @property
    def output(self) -> float:
        """The sum of all the model's paths, from the forward pass."""
        return self._scored.run.output

    @property
    def refined(self) -> bool:
        """Whether its scores are refined ones, which `refine=True` keeps only if they give a more faithful circuit."""
        return self._scored.is_refined

    def records(self) -> list[Record]:
        """The same as `edges`, as `pandas.DataFrame` takes them."""
        return self.edges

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
        return self._scored.faithfulness(self._scored.run if run is None else checked_run(run))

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
        return self._scored.curve(self._scored.run if run is None else checked_run(run))

    @plain_torch()
    def to_dict(self) -> Record:
        """What `pathalg circuit --json` prints."""
        figures = {"value": self.value, "output": self.output, "faithfulness": self._scored.own_faithfulness}
        return {
            "schema": SCHEMA,
            **self._scored.run.question.fields(),
            **figures,
            "refined": self.refined,
            "edges": self.edges,
        }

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
        files.write(file, as_csv(self.edges) if as_table else dumps(self._scored.graph_json()) + "\n")

    def __str__(self) -> str:
        return self._table().text()

    def _repr_html_(self) -> str:
        return self._table().html()

    def _table(self) -> Table:
        fields, question = self.to_dict(), self._scored.run.question
        rows = fields["edges"]
        shown = f" (the largest {MAX_EDGES_SHOWN} are shown)" if len(rows) > MAX_EDGES_SHOWN else ""
        below = [
            f"{counted(len(rows), 'edge')}{shown}, {counted(self.count(), 'path')}",
            f"their sum is {number(fields['value'])}; {question.output(self.output)}",
            *["The edges from tok carry pos too."] * (question.pos is not None),
        ]
        if fields["faithfulness"] is not None:
            below.append(f"faithfulness, with all other paths on the baseline: {fields['faithfulness']:.3f}")
        if self._scored.rejected is not None:
            kept, other = ("refined", "plain") if fields["refined"] else ("plain", "refined")
            below.append(f"The {kept} scores were kept: the {other} ones gave {self._scored.rejected:.3f}.")
        if fields["refined"]:
            below.append("A refined score is not the sum of the paths over its edge.")
        return Table(question.lines(total=self.output), rows[:MAX_EDGES_SHOWN], below)


def scored(circuit: Circuit) -> ScoredCircuit:
    return circuit._scored  # noqa: SLF001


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
    graph: nx.MultiDiGraph[str] = nx.MultiDiGraph(rule=run.rule, total=float(checked_run(run).totals().mean()))
    senders = list(map(str, table.senders))
    graph.add_nodes_from((name, {"score": s}) for name, s in zip(senders, scores.sum(1).tolist(), strict=True))
    graph.add_node("logits", score=float(scores[:, -1].sum()))
    for reader, column, count in zip(table.readers, scores.T.tolist(), table.exists.sum(0).tolist(), strict=True):
        name, port = ends(reader)
        for sender, score in zip(senders[:count], column, strict=False):
            graph.add_edge(sender, name, port, score=score)
    return graph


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
    found, refine = checked_run(run), flag("refine", refine)
    if edges is not None and paths is not None:
        raise PathalgError("a circuit is made of the top edges or the top paths: give one number, not both")
    if paths is not None:
        if refine:
            raise PathalgError("--refine improves the scores of edges: leave it out, or --paths")
        ranking = rank(found, None, whole_number("the number of paths", paths, 1, MAX_TOP), False, False, False, None)
        return Circuit(of_paths(found, [row.path for row in ranking]))
    count = None if edges is None else whole_number("the number of edges", edges, 1, MAX_EDGES)
    chosen = of_edges(found, count, refine)
    if count is not None and not chosen.paths:
        warn(f"no whole path keeps to the top {counted(count, 'edge')}, so the circuit is empty: ask for more")
    return Circuit(chosen)
