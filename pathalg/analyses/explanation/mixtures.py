"""In a model with mixtures of experts: how much of an effect goes through routing, and which experts carry it."""

from collections import Counter

import torch
from torch import Tensor

from pathalg.analyses.explanation.groups import LEAST_SHARE, ROUTER, large_nodes
from pathalg.analyses.explanation.survey import Survey
from pathalg.engine.batch import Batch
from pathalg.engine.run import Run
from pathalg.engine.transitions import Binding, Transitions
from pathalg.model.kinds import EXPERT, MIXTURE
from pathalg.model.nodes import Node, node_of
from pathalg.types import Record

MOST_MIXTURES, MOST_EXPERTS = 5, 5  # that are split, and that are listed


def routing_of(run: Run) -> float | None:
    """The sum of the paths that enter any router, or None if there is none."""
    routers = [f"{layer.nodes[0]}:{ROUTER}" for layer in run.graph.shape.layers if ROUTER in layer.ports]
    if not routers:
        return None
    others = run.select(f"avoiding {','.join(routers)}")  # whose sum takes half the work
    return float((run.totals() - run.values(others)).mean())


def largest_experts(run: Run, survey: Survey, scale: float, first_layer: int) -> list[Record]:
    """Of the mixtures that add most to an effect, the experts that do, with the sum of the paths through each.

    Layers before `first_layer` are passed over. Only those mixtures are split. What reads their outputs, and what
    they read, is known from the survey.
    """
    shares: Counter[Node] = Counter()
    for node in large_nodes(survey.nodes, LEAST_SHARE * abs(scale) / 4):
        if node_of(node.item).kind == MIXTURE and node_of(node.item).layer >= first_layer:
            shares[node_of(node.item)] += node.value / scale  # type: ignore[assignment]
    mixtures = [node for node, share in shares.most_common(MOST_MIXTURES) if share >= LEAST_SHARE]
    if not mixtures:
        return []
    whole = Binding(survey.everything, run.executor.templates)
    stages = [survey.everything.graph.stage_of[node] for node in mixtures]
    graph = survey.everything.graph.splitting([(node.kind.key, node.layer) for node in mixtures])
    sizes = [layer.n_parts for node in mixtures if (layer := graph.shape.layer_of(node))]
    experts = [node.part(EXPERT, i) for node, size in zip(mixtures, sizes, strict=True) for i in range(size)]

    def work(batch: Batch) -> Tensor:
        covectors, values = survey.all_paths(Transitions(whole, batch)).covectors, []
        for node, n, size in zip(mixtures, stages, sizes, strict=True):
            (part,) = (part for part in batch.stages(graph)[n].parts if part.component.members[0].whole == node)
            dz = (part.z[0] - part.z[1]) * batch.active[..., None]  # all the paths into an expert add up to this
            values.append(torch.linalg.vecdot(part.blocks[0].write_back(covectors[n])[0], dz).sum((0, 1))[:size])
        return torch.cat(values)

    vectors = survey.vectors + 8 * sum(sizes)
    found = sorted(zip(experts, run.executor.mean(work, vectors).tolist(), strict=True), key=lambda e: -e[1] / scale)
    return [{"node": str(node), "value": value} for node, value in found[:MOST_EXPERTS] if value / scale >= LEAST_SHARE]
