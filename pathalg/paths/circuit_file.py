"""Saved circuits: the graph JSON of EAP-IG and MIB, which names every edge like `a8.h6->a9.h9<q>`.

What that format has no place for goes under the key "pathalg", which their readers ignore:

    format   the version of this field
    sign     -1 if every score was negated, so that a high score still means an edge that makes the effect
    paths    for a circuit of paths, those paths. Without it, a file stands for all the paths over its edges

The circuit's summary is saved under that key too, with the model and the question that it was found with.
"""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeGuard

from pathalg import files
from pathalg.errors import PathalgError, brief
from pathalg.model.changes import possible_changes
from pathalg.model.graph import Graph, lower
from pathalg.model.nodes import POS, TOK, Logits, Node, Path, Step
from pathalg.model.rules import CONTRAST
from pathalg.model.shape import Shape, uniform_shape
from pathalg.paths.automaton import Automaton, EdgeAutomaton, PatternAutomaton, Reader
from pathalg.paths.combination import combine
from pathalg.paths.names import parse_path
from pathalg.paths.notation import parse
from pathalg.text import counted

OWN_KEY = "pathalg"
FORMAT = 1

Edge = tuple[Node, Reader]


@dataclass(frozen=True)
class CircuitEdges:
    """A circuit that no longer has its run. It stands for a set of paths of any model of its size."""

    shape: Shape
    scores: dict[Edge, float]  # of the edges that are in the circuit
    paths: tuple[Path, ...] = ()  # if it is just these, and not all the paths over its edges
    rule: str = CONTRAST.name

    @property
    def text(self) -> str:
        return f"circuit of {counted(len(self.paths), 'path') if self.paths else counted(len(self.scores), 'edge')}"

    def automaton(self, graph: Graph) -> Automaton:
        if graph.rule.name != self.rule:
            repair = "give a baseline, or ask for that rule" if self.rule == CONTRAST.name else "ask for that rule"
            raise PathalgError(f"a saved circuit needs the {self.rule} rule: {repair}")
        _check_size(self.shape.name, self.shape, graph.shape)
        if lacking := [sender for sender, _ in self.scores if sender.is_change and sender not in graph.changes]:
            raise PathalgError(f"this circuit starts at {lacking[0]}: give the baseline's model that it was found with")
        if self.paths:
            return combine("|", *(PatternAutomaton(parse(str(path))) for path in self.paths))
        senders: dict[Reader, set[Node]] = defaultdict(set)
        for sender, reader in self.scores:
            senders[reader].add(sender)
        return EdgeAutomaton({reader: frozenset(some) for reader, some in senders.items()})


def edges_of(path: Path) -> list[Edge]:
    """The edges that a path crosses. Those from `tok` stand for an unequal pair's `pos` too."""
    senders = [TOK if node == POS and path.rule == CONTRAST.name else node.whole for node in path.nodes]
    readers: list[Reader] = [*path.steps, Logits()]
    return list(zip(senders, readers, strict=True))


def own_field(sign: int, paths: Sequence[Path]) -> dict[str, Any]:
    """What a saved graph holds beyond EAP-IG's own fields."""
    listed = {"paths": [str(path) for path in paths]} if paths else {}
    return {OWN_KEY: {"format": FORMAT, "sign": sign, **listed}}


def is_circuit_file(paths: object) -> TypeGuard[files.PathLike]:
    """No pattern ends in .json."""
    return isinstance(paths, os.PathLike) or (isinstance(paths, str) and paths.lower().endswith(".json"))


def saved_name(node: Node | Reader) -> str:
    if isinstance(node, Step):
        return saved_name(node.node.whole) + (f"<{node.port}>" if node.port else "")
    if isinstance(node, Node) and node.is_head:
        return f"a{node.layer}.h{node.index}"
    return "input" if node == TOK else str(node)


def read_circuit(file: files.PathLike, model: Shape | None = None) -> CircuitEdges:
    """With no model, the shape is the one that the file describes."""
    saved = files.read_object(file)
    config, edges, nodes = (saved.get(key) for key in ("cfg", "edges", "nodes"))
    if not isinstance(config, dict) or not isinstance(edges, dict):
        raise PathalgError(f"{file} holds no circuit: save one with circuit --save FILE.json, without --faithfulness")
    if isinstance(nodes, dict) and any(isinstance(node, dict) and "neurons" in node for node in nodes.values()):
        raise PathalgError(f"{file} keeps some dimensions of each node: give a circuit of whole edges")
    has_mlps = any(map(_touches_mlp, edges))
    size: list[Any] = [config.get("n_layers"), config.get("n_heads")]
    shape = uniform_shape(os.path.basename(file), size[0], size[1], has_mlps, bool(config.get("parallel_attn_mlp")))
    _check_size(file, shape, model or shape)
    shape = model or shape
    changes = possible_changes(shape)
    sign, texts = _read_own_field(file, saved.get(OWN_KEY, own_field(1, ())[OWN_KEY]))
    scores = {edge: sign * score for edge, score in _read_edges(file, edges, lower(shape, CONTRAST, changes)).items()}
    paths = tuple(parse_path(text, lower(shape, CONTRAST, [POS, *changes])) for text in texts)
    if paths and {edge for path in paths for edge in edges_of(path)} != set(scores):
        raise PathalgError(
            f"in {file}, the paths under '{OWN_KEY}' are not those of the edges with in_graph true: to use the edges, "
            "delete the list of paths"
        )
    return CircuitEdges(shape, scores, paths)


def _check_size(name: object, shape: Shape, model: Shape) -> None:
    if (shape.n_layers, shape.n_heads) != (model.n_layers, model.n_heads):
        raise PathalgError(
            f"{name} is a circuit of {shape.n_layers} layers of {shape.n_heads} heads, and {model.name} has "
            f"{model.n_layers} of {model.n_heads}: give the model that it was found in"
        )


def _read_own_field(file: files.PathLike, field: object) -> tuple[int, list[str]]:
    """The sign of the scores, and the paths."""
    own = field if isinstance(field, dict) else {}
    version, sign, paths = own.get("format"), own.get("sign"), own.get("paths", [])
    if isinstance(version, int) and version > FORMAT:
        raise PathalgError(f"{file} is a circuit of format {version}, from a later pathalg: upgrade to read it")
    all_text = isinstance(paths, list) and all(isinstance(path, str) for path in paths)
    if version != FORMAT or sign not in (1, -1) or not all_text:
        raise PathalgError(f"in {file}, the field '{OWN_KEY}' is damaged: save the circuit again")
    return sign, paths


def _read_edges(file: files.PathLike, edges: dict[str, Any], graph: Graph) -> dict[Edge, float]:
    """The scores of the edges that are in the circuit."""
    senders = {saved_name(node): node for node in graph.stage_of}
    every_reader: list[Reader] = [*(step for stage in graph.stages for step in stage.steps), Logits()]
    readers = {saved_name(reader): reader for reader in every_reader}

    scores: dict[Edge, float] = {}
    for name, edge in edges.items():
        score = edge.get("score") or 0 if isinstance(edge, dict) else None
        if not isinstance(score, int | float) or not abs(score) < 1e150 or edge.get("in_graph") not in (True, False):
            raise PathalgError(f"in {file}, the edge {brief(name)} needs a score and in_graph: save it again")
        if not graph.shape.mlp and _touches_mlp(name) and not (edge["in_graph"] and score):
            continue  # EAP-IG gives every layer an MLP node. In a model with no MLPs, nothing crosses its edges.
        start, _, end = name.partition("->")
        sender, reader = senders.get(start), readers.get(end)
        if sender is None or reader is None or graph.stage_of[sender] >= _stage(reader, graph):
            raise PathalgError(f"{file} has the edge {brief(name)}, which {graph.shape.name} lacks: check the model")
        if edge["in_graph"]:
            scores[sender, reader] = float(score)
    if not scores:
        raise PathalgError(f"{file} has no edge with in_graph true: choose a circuit from its scores, and save that")
    return scores


def _touches_mlp(edge: str) -> bool:
    return any(re.fullmatch(r"m[0-9]+", node) for node in edge.split("->"))


def _stage(reader: Reader, graph: Graph) -> int:
    return graph.stage_of[reader.node] if isinstance(reader, Step) else 10**9
