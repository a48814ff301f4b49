"""A circuit as plain data, and reading one from the graph JSON of EAP-IG and MIB."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Annotated, ClassVar

import graphviz

from pathalg import files
from pathalg.analyses.expand import SetPictures
from pathalg.analyses.result import Result, RunResult, dumps
from pathalg.analyses.saved import opened
from pathalg.errors import PathalgError
from pathalg.model.graph import Graph, lower
from pathalg.model.nodes import POS, Logits, Node, Step
from pathalg.model.rules import CONTRAST, RULES
from pathalg.model.shape import Shape
from pathalg.paths.automaton import Reader
from pathalg.paths.circuit_file import OWN_KEY, CircuitEdges, Edge, read_circuit
from pathalg.paths.names import parse_path
from pathalg.paths.selection import PathSet, select
from pathalg.questions.question import Question
from pathalg.records import Holds
from pathalg.rendering.captions import share_caption
from pathalg.rendering.flow import Flow, of_edges
from pathalg.rendering.table import Table
from pathalg.rendering.views import CircuitDiagram, Diagram
from pathalg.text import counted, number, visible
from pathalg.types import File, Record

MAX_EDGES_SHOWN = 50
EdgeRecord = Annotated[Record, Holds({"from": str, "to": str, "port": str, "score": float})]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class CircuitSummary(RunResult):
    """What is printed, drawn and saved of a `Circuit`. It is accepted wherever a set of paths is.

    A graph from EAP-IG, or from a release before 0.3, says nothing of its question, so its figures are None.

    Attributes:
        edges: A dict for each edge, with its `from`, `to`, `port` and `score`, largest magnitude first.
        paths: Its paths, if they were chosen one by one. If there are none, it is all the paths over its edges.
        value: The sum of its paths.
        output: The sum of all the model's paths, from the forward pass.
        faithfulness: On the rows that it was found with, or None if it cannot be tested there.
        refined: Whether its scores are refined ones.
        rejected: If plain and refined scores were both tried, the faithfulness of those that were not kept.
        extras: The sources that the question adds to the model's own.
        model_shape: The model's layers, which its edges are read and drawn by.
        graph_json: The whole graph that it was read from, with every edge's score, or None.

    Example:
        >>> run = pa.trace("induction", "A B C A", target="B", versus="C", baseline="D B C A")
        >>> pa.circuit(run, paths=1).save("circuit.json")
        >>> pa.read("circuit.json").paths
        ['tok 0.0:v 1.0:k']
    """

    kind: ClassVar = "circuit"

    value: float | None = None
    output: float | None = None
    faithfulness: float | None = None
    refined: bool = False
    rejected: float | None = None
    edges: list[EdgeRecord]
    paths: list[str]
    extras: list[Node]
    model_shape: Shape
    graph_json: Record | None = field(default=None, metadata={"key": None})

    @cached_property
    def _graph(self) -> Graph:
        return lower(self.model_shape, RULES[self.question.rule], self.extras)

    @cached_property
    def _chosen(self) -> CircuitEdges:
        """Its edges, from input to output."""
        graph = self._graph
        steps: list[Reader] = [*(step for stage in graph.stages for step in stage.steps), Logits()]
        senders, readers = {str(node): node for node in graph.stage_of}, {ends(step): step for step in steps}
        scores = {(senders[edge["from"]], readers[edge["to"], edge["port"]]): edge["score"] for edge in self.edges}
        order = {item: i for i, item in enumerate([*graph.stage_of, *steps])}
        edges: list[Edge] = sorted(scores, key=lambda edge: (order[edge[0]], order[edge[1]]))
        paths = tuple(parse_path(text, graph) for text in self.paths)
        return CircuitEdges(self.model_shape, {edge: scores[edge] for edge in edges}, paths, graph.rule.name)

    def __paths__(self) -> CircuitEdges:
        return self._chosen

    def _path_set(self) -> PathSet:
        return select(self._graph, self)

    def records(self) -> list[Record]:
        """One dict for each edge."""
        return self.edges

    def save(self, file: File) -> None:
        """Write the circuit to a file.

        Args:
            file: A .csv gets its edges. A .json gets the graph that it was read from, or with none, its fields.
        """
        if self.graph_json is None or files.check_output(file, ("json", "csv")) == "csv":
            super().save(file)
        else:
            files.write(file, dumps(self.graph_json) + "\n")

    def table(self) -> Table:
        question, rows = self.question, self.edges[:MAX_EDGES_SHOWN]
        shown = f" (the largest {MAX_EDGES_SHOWN} are shown)" if len(self.edges) > MAX_EDGES_SHOWN else ""
        below = [f"{counted(len(self.edges), 'edge')}{shown}, {counted(self._path_set().count(), 'path')}"]
        if self.value is None or self.output is None:
            return Table([self._title()], rows, below)
        below.append(f"their sum is {number(self.value)}; {question.output(self.output)}")
        if question.pos is not None:
            below.append("The edges from tok carry pos too.")
        if self.faithfulness is not None:
            below.append(f"faithfulness, with all other paths on the baseline: {self.faithfulness:.3f}")
        if self.rejected is not None:
            kept, other = ("refined", "plain") if self.refined else ("plain", "refined")
            below.append(f"The {kept} scores were kept: the {other} ones gave {self.rejected:.3f}.")
        if self.refined:
            below.append("A refined score is not the sum of the paths over its edge.")
        return Table(question.lines(total=self.output), rows, below)

    def _title(self) -> str:
        return f"{visible(self.question.model)}: a {self._chosen.text}"

    def _circuit(self, names: object) -> Flow:
        if self.value is None or self.output is None:
            caption = [self._title()]
        else:
            caption = share_caption(self.question, self._chosen.text, self.value, self.output)
        return of_edges(self._graph, self._chosen.scores, caption, names)

    def _architecture(self, caption: bool) -> graphviz.Digraph:
        return SetPictures(self._path_set()).architecture(caption)

    def _expansion(self, caption: bool) -> graphviz.Digraph:
        return SetPictures(self._path_set()).expansion(caption)

    views: ClassVar = {
        "circuit": CircuitDiagram(_circuit),
        "architecture": Diagram(_architecture),
        "expansion": Diagram(_expansion),
    }


def ends(reader: Reader) -> tuple[str, str]:
    """A reader's node and port."""
    return (str(reader.node), reader.port) if isinstance(reader, Step) else ("logits", "")


def read_graph(file: File, content: Record) -> Result:
    """The graph's own edges decide what the circuit is. If another tool has changed which are in it, the figures that
    were saved with it no longer hold, and are left out."""
    own, saved = content.get(OWN_KEY), None
    if isinstance(own, dict) and "kind" in own:
        result = opened(file, own)
        if not isinstance(result, CircuitSummary):
            raise PathalgError(f"in {file}, the field '{OWN_KEY}' is damaged: save the circuit again")
        saved = result
    found = read_circuit(file, saved.model_shape if saved else None)
    edges: list[Record] = [
        dict(zip(("from", "to", "port", "score"), (str(sender), *ends(reader), score), strict=True))
        for (sender, reader), score in found.scores.items()
    ]
    edges.sort(key=lambda edge: -abs(edge["score"]))
    if saved and {tuple(edge.values()) for edge in edges} == {tuple(edge.values()) for edge in saved.edges}:
        return replace(saved, graph_json=content)
    return CircuitSummary(
        version="",
        question=Question(found.shape.name, CONTRAST.name, "", 0, [], None, "", None, []),
        edges=edges,
        paths=[str(path) for path in found.paths],
        extras=[POS] if any(path.source == POS for path in found.paths) else [],
        model_shape=found.shape,
        graph_json=content,
    )
