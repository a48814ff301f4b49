"""Plainly right and slow: paths listed from the networkx graph, matched by backtracking, valued one by one."""

import re
from functools import cache

import networkx as nx
import torch
from hypothesis import strategies as st

from pathalg.model.nodes import CHANCE, PAST_THE_STREAM, POS, Logits, Node, Path, Step


@cache
def every_path(model, rule):
    graph = model.graph(rule)
    return [
        Path(source, tuple(Step(to, port) for _, to, port in edges if isinstance(to, Node)), rule)
        for source in graph
        if isinstance(source, Node) and not graph.in_degree(source)
        for edges in nx.all_simple_edge_paths(graph, source, Logits())
    ]


@cache
def _names(word, item, at):
    if word.startswith("^"):
        return isinstance(item, Step) and not _names(word[1:], item, at)
    for name in word.split(","):
        name, _, positions = name.partition("@")
        name, _, port = name.partition(":")
        text, step = str(getattr(item, "node", item)), isinstance(item, Step)
        wild = {"_": ".*" if step else "$^", "head": r"\d\.\d", "mlp": r"m\d", "bias": "b.*"}
        low, _, high = positions.partition("-")
        if (
            re.fullmatch(wild.get(name, name.replace(".", r"\.").replace("_", r"\d").replace("0-1", "[01]")), text)
            and port in ("", getattr(item, "port", None))
            and (not positions or at is None or int(low) <= at <= int(high or low))
        ):
            return True
    return False


def _fits(words, items):
    if not words:
        return not items
    word = "_*" if words[0] == "..." else words[0]
    mark, bare = word[-1], word.rstrip("*+?")
    if mark in "*?" and _fits(words[1:], items):
        return True
    rest = [bare + "*", *words[1:]] if mark in "*+" else words[1:]
    return bool(items) and _names(bare, *items[0]) and _fits(rest, items[1:])


def matches(pattern, path):
    items = list(zip([path.source, *path.steps], path.positions or [None] * len(path.nodes), strict=True))
    words, *clauses = re.split(r"(through|avoiding|order)", pattern)
    for clause, word in zip(clauses[::2], map(str.strip, clauses[1::2]), strict=True):
        if clause == "order" and not int(word[0]) <= path.order <= int(word[-1]):
            return False
        if clause != "order" and any(_names(word, *item) for item in items) != (clause == "through"):
            return False
    return any(_fits(words.split() or ["..."], tail) for tail in (items, items[1:]))


@st.composite
def patterns(draw, rule, positions=0):
    """For a model of two or more layers, with MLPs."""
    names = ["0.0", "0.1", "1.0", "1.1", "0._", "0-1.1", "head", "_", "mlp", "m0", "m1", "tok"]
    names += ["head:q", "1._:k", "0.1:v", "1.0:q"] if rule == "contrast" else []
    name = st.sampled_from(names)
    if positions:
        places = [f"@{positions - 1}", f"@{positions - 2}", f"@0-{positions - 2}", f"@{positions - 2}-{positions - 1}"]
        name = st.tuples(name, st.sampled_from(["", "", *places])).map("".join)
    word = st.lists(name, min_size=1, max_size=2).map(",".join)
    marked = st.tuples(st.sampled_from(["", "", "", "^"]), word, st.sampled_from(["", "", "*", "+", "?"])).map("".join)
    clause = st.one_of(
        word.map("through {}".format),
        word.map("avoiding {}".format),
        st.sampled_from(["order 0", "order 1", "order 2", "order 1-2"]),
    )
    words = draw(st.lists(st.one_of(st.just("..."), marked), max_size=3))
    return " ".join(words + draw(st.lists(clause, max_size=2)))


def first_batch(run):
    return next(run.executor.batches())


def step_maps(batch):
    """Each step's linear map, on [n, batch, pos, d_model]. It runs all heads, and zeroes the others."""

    def one(block, unit, port):
        keep = torch.eye(len(block.members))[unit, :, None]
        return lambda x: block.write(block.step(block.read(x), port) * keep.to(x))

    return {
        Step(block.members[unit], port): one(block, unit, port)
        for stage in batch.stages(batch.graph)
        for block in stage.blocks
        for unit in range(len(block.members))
        for port in block.ports
    }


def source_vectors(batch):
    return {each.members[0]: each.vector for stage in batch.stages(batch.graph) for each in stage.sources}


def values(model, run, resolved=False):
    """Every path's value in a run of one batch."""
    trace = first_batch(run)
    maps, sources, start = step_maps(trace), source_vectors(trace), len(run.tokens) - trace.width
    masks = torch.eye(trace.width, dtype=torch.float64)[:, None, :, None]

    def split(places, x):
        if not resolved:
            return [(None, x)]
        return [((*places, start + at), x * mask) for at, mask in enumerate(masks) if (x * mask).any()]

    @cache
    def vectors(source, steps):
        if not steps:
            return split((), sources[source][None])
        before = Path(source, steps[:-1], run.rule)
        arriving = [(places, carried(x, before, steps[-1].node)) for places, x in vectors(source, steps[:-1])]
        return [part for places, x in arriving for part in split(places, maps[steps[-1]](x))]

    def carried(x, path, to=None):
        stages, stage_of = trace.stages(trace.graph), trace.graph.stage_of
        for stage in stages[stage_of[path.nodes[-1]] + 1 : stage_of.get(to)]:
            x = stage.carry(x) if stage.carry else x
        return x

    paths = list(every_path(model, run.rule))
    paths += [Path(CHANCE, (), run.rule)] * (run.rule != "contrast" and not run.measure.linear)
    paths += [Path(POS, path.steps, run.rule) for path in paths if trace.graph.unequal]
    return {
        Path(path.source, path.steps, run.rule, places): float(
            (x if path.source in PAST_THE_STREAM else carried(x, path) * trace.covector).sum() / trace.n_rows
        )
        for path in paths
        for places, x in vectors(path.source, path.steps)
    }
