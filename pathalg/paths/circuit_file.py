"""Saved circuits: the graph JSON of EAP-IG and MIB, which names every edge like `a8.h6->a9.h9<q>`."""

import os
import re
from collections import defaultdict
from dataclasses import dataclass
from typing import Any, TypeGuard

from pathalg import files
from pathalg.errors import PathalgError, brief
from pathalg.model.graph import Graph, lower
from pathalg.model.nodes import TOK, Head, Logits, Mlp, Step, Whole, whole_of
from pathalg.model.rules import CONTRAST
from pathalg.model.shape import Shape
from pathalg.paths.automaton import EdgeAutomaton, Reader


@dataclass(frozen=True)
class SavedCircuit:
    shape: Shape
    scores: dict[tuple[Whole, Reader], float]  # of the edges that are in the circuit

    def automaton(self, graph: Graph) -> EdgeAutomaton:
        if not graph.rule.uses_baseline:
            raise PathalgError("a saved circuit needs the contrast rule: give a baseline, or ask for that rule")
        senders: dict[Reader, set[Whole]] = defaultdict(set)
        for sender, reader in self.scores:
            senders[reader].add(sender)
        return EdgeAutomaton({reader: frozenset(some) for reader, some in senders.items()})


def is_circuit_file(paths: object) -> TypeGuard[files.PathLike]:
    """No pattern ends in .json."""
    return isinstance(paths, os.PathLike) or (isinstance(paths, str) and paths.lower().endswith(".json"))


def saved_name(node: Whole | Reader) -> str:
    if isinstance(node, Step):
        return saved_name(whole_of(node.node)) + (f"<{node.port}>" if node.port else "")
    if isinstance(node, Head):
        return f"a{node.layer}.h{node.index}"
    return "input" if node == TOK else str(node)


def read_circuit(file: files.PathLike, model: Shape | None = None) -> SavedCircuit:
    """With no model, the shape is the one that the file describes."""
    saved = files.read_object(file)
    config, edges, nodes = (saved.get(key) for key in ("cfg", "edges", "nodes"))
    if not isinstance(config, dict) or not isinstance(edges, dict):
        raise PathalgError(f"{file} holds no circuit: save one with circuit --save FILE.json, without --faithfulness")
    if isinstance(nodes, dict) and any(isinstance(node, dict) and "neurons" in node for node in nodes.values()):
        raise PathalgError(f"{file} keeps some dimensions of each node: give a circuit of whole edges")
    has_mlps = any(re.match(r"m[0-9]", name) for name in edges)
    size: list[Any] = [config.get("n_layers"), config.get("n_heads")]
    shape = Shape(os.path.basename(file), size[0], size[1], has_mlps, bool(config.get("parallel_attn_mlp")))
    if model is not None and (shape.n_layers, shape.n_heads) != (model.n_layers, model.n_heads):
        raise PathalgError(
            f"{file} is a circuit of {shape.n_layers} layers of {shape.n_heads} heads, and {model.name} has "
            f"{model.n_layers} of {model.n_heads}: give the model that it was found in"
        )
    graph = lower(model or shape, CONTRAST)
    senders = {saved_name(node): node for node in graph.stage_of}
    every_reader: list[Reader] = [*(step for stage in graph.stages for step in stage.steps), Logits()]
    readers = {saved_name(reader): reader for reader in every_reader}

    scores: dict[tuple[Whole, Reader], float] = {}
    for name, edge in edges.items():
        start, _, end = name.partition("->")
        sender, reader = senders.get(start), readers.get(end)
        if sender is None or reader is None or graph.stage_of[sender] >= _stage(reader, graph):
            raise PathalgError(f"{file} has the edge {brief(name)}, which {graph.shape.name} lacks: check the model")
        score = edge.get("score") or 0 if isinstance(edge, dict) else None
        if not isinstance(score, int | float) or not abs(score) < 1e150 or edge.get("in_graph") not in (True, False):
            raise PathalgError(f"in {file}, the edge {brief(name)} needs a score and in_graph: save it again")
        if edge["in_graph"]:
            scores[sender, reader] = float(score)
    if not scores:
        raise PathalgError(f"{file} has no edge with in_graph true: choose a circuit from its scores, and save that")
    return SavedCircuit(graph.shape, scores)


def _stage(reader: Reader, graph: Graph) -> int:
    return graph.stage_of[reader.node] if isinstance(reader, Step) and isinstance(reader.node, Head | Mlp) else 10**9
