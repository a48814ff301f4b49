"""`explain`, which puts an explanation together from its groups and routes."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from pathalg.analyses.explanation.changes import is_repaired, repair_of, sources_of
from pathalg.analyses.explanation.choice import Choice, Patcher, in_embedding, tested_groups
from pathalg.analyses.explanation.groups import (
    LEAST_SHARE,
    MAX_GROUPS,
    NodeGroup,
    by_what_they_write,
    given_groups,
    given_words,
    large_nodes,
)
from pathalg.analyses.explanation.mixtures import largest_experts, routing_of
from pathalg.analyses.explanation.result import GROUPS, ROUTES, Explanation, Group, Route
from pathalg.analyses.explanation.routes import Routes, route_values
from pathalg.analyses.explanation.survey import Survey
from pathalg.analyses.explanation.verdict import NEAR_ZERO, REPAIRED, opposing, verdict
from pathalg.analyses.explanation.words import Describer, kind_of, members_of
from pathalg.analyses.patching.experiments import both_ways
from pathalg.arguments import flag, whole_number
from pathalg.engine.answers import by_answer, has_long_answers
from pathalg.engine.nodes import NodeValue, NodeValues
from pathalg.engine.run import Run, checked_run, standard_error
from pathalg.engine.tracing import explainable, with_cues
from pathalg.isolation import plain_torch
from pathalg.model.nodes import node_of, word
from pathalg.paths.positions import Resolution
from pathalg.paths.selection import select
from pathalg.progress import counter
from pathalg.types import Groups, Record, Splits

CANCELLED = 0.15  # an effect under this share of the largest node's is near zero,
PLAIN = 10  # unless it is so many times what is negligible for its measure
DIRECT = 0.1  # the share that a group must write straight to the logits, for its tokens to be worth listing
MISSED = 5  # nodes listed, and also heads, since MLPs may take all the first places


@dataclass(frozen=True)
class Effect:
    total: float
    standard_error: float | None
    near_zero: bool
    scale: float  # what sizes are judged by: the total, or if that is near zero, the largest node

    @staticmethod
    def of(run: Run, totals: Tensor, nodes: NodeValues) -> Effect:
        total, error = float(totals.mean()), standard_error(totals)
        largest = max(map(abs, nodes.values), default=0.0)
        # A few baselines of one prompt may differ much in how far they move it, and still leave no doubt that they do.
        one_prompt = len({row.examples[0].prompt.own_ids for row in run.rows}) == 1
        doubt = 0.0 if one_prompt and bool((totals * total > 0).all()) else 2 * (error or 0.0)
        cancelled = min(CANCELLED * largest, PLAIN * run.measure.negligible or math.inf)
        near_zero = abs(total) <= max(cancelled, run.measure.negligible, doubt, 1e-9)
        scale = max(abs(total), largest) if near_zero else total
        return Effect(total, error, near_zero, scale or 1.0)


@plain_torch()
def explain(
    run: Run,
    *,
    cue: str | None = None,
    groups: int = GROUPS,
    top: int = ROUTES,
    names: Groups | None = None,
    check: bool = False,
    split: Splits | None = None,
) -> Explanation:
    """Account for the whole effect with a few groups of heads and MLPs, and the routes through them.

    The effect is the change in the measure from the baseline to the prompt. If the run has no baseline, some are found
    as `pathalg.cues` finds them. If no swap of a word changes the answer, an error says so and nothing is explained.
    A route is all the paths that cross each of some groups and no other group. Every path is in one route, so routes
    add up to the effect exactly. Each group is also patched in the real model, and the verdict depends on what that
    shows.

    Args:
        run: What `pathalg.trace` gave.
        cue: With no baseline, the word to swap in place of the best that is found.
        groups: The most groups to find, from 1 to 10.
        top: How many routes to list.
        names: Your own groups in place of found ones, such as {"name movers": "9.6,9.9"}, to audit a circuit.
        check: Whether to patch each listed route in both directions, as the groups always are.
        split: The layers whose neurons or features are told apart: "m10", "mlp", "f6", "features", or a list of these.

    Returns:
        An `Explanation`, with its `summary`, `groups`, `routes`, `total` and `remainder`.

    Example:
        >>> text = "She saw the {} ship. It was a green"
        >>> run = pa.trace("two-layer", text.format("green"), " ship", baseline=text.format("small"))
        >>> largest = pa.explain(run).routes[0]
        >>> round(largest.value, 2), round(pa.evaluate(run, largest), 2)
        (4.99, 4.99)
    """
    run = checked_run(run)
    count = whole_number("groups", groups, 1, MAX_GROUPS)
    top, check = whole_number("top", top, 1, 2**MAX_GROUPS), flag("check", check)
    run = explainable(with_cues(run, cue))
    findings, run = run.findings, run.contrasted()
    words = {} if names is None else given_words(run, names)
    graph = run.select([f"through {text}" for text in words.values()], split).graph
    everything, resolution = select(graph, None), Resolution("name", run.executor.templates)

    with counter("explaining", 3 + check) as advance:
        survey = Survey(run, everything, resolution)
        run.audit(survey.totals)
        effect, repair = Effect.of(run, survey.totals, survey.nodes), repair_of(run)
        repaired = repair is not None and is_repaired(repair, effect.total, run.measure.negligible)
        if repair is not None and repaired:
            effect = replace(effect, near_zero=True, scale=repair.lost)
        large, writes = (large_nodes(sums, LEAST_SHARE * abs(effect.scale)) for sums in (survey.nodes, survey.writes))
        if words:
            choice = Choice(Patcher(run)(given_groups(words, survey.nodes, resolution)))
        else:
            nodes = by_what_they_write(large, writes)
            choice = tested_groups(run, nodes, count, None if effect.near_zero else effect.total)
        chosen = choice.groups
        advance()
        found = route_values(run, survey, [group.word for group in chosen])
        routes = _largest_routes(found, chosen, effect, top)
        advance()
        describer = Describer(run, chosen, found.first_row)
        described = _described(chosen, describer, found, effect)
        routing, experts = routing_of(run), largest_experts(run, survey, effect.scale, choice.embedding_layers)
        advance()
        if check:
            routes = _patched(run, routes)
        sources, circuit = sources_of(run, routes), _circuit(run, words)
        within = None if circuit is None else float(run.values(run.select(circuit)).mean())
        tested = check and circuit is not None and not effect.near_zero
        faithfulness = both_ways(run, [run.select(circuit)])[0][1] / effect.total if tested else None

    means, direct = found.values.mean(0).tolist(), float(found.direct[-1])
    if sources is not None:
        direct = sum(source.direct for source in sources)  # with dU, which is in no stream
    judged = NEAR_ZERO if effect.near_zero else verdict(described, means, direct, effect.total, top)
    return Explanation(
        predictions=describer.predictions(),
        groups=described,
        routes=routes,
        total=effect.total,
        standard_error=effect.standard_error,
        opposing=opposing(means, effect.total),
        ungrouped=means[0],
        direct=direct,
        flows=_flows(found, chosen),
        missed=_missed(large, choice, graph.rule.name),
        set_aside=[_set_aside(group) for group in choice.set_aside],
        embedding_layers=choice.embedding_layers,
        routing=routing,
        experts=experts,
        within=within,
        faithfulness=faithfulness,
        verdict=REPAIRED if repaired else judged,
        scale=effect.scale,
        circuit=circuit,
        model_shape=run.graph.shape,
        cues=findings.cues if findings else None,
        baselines=findings.baselines if findings else None,
        reply=findings.reply if findings else None,
        answers=by_answer(run, run.everything)[0] if has_long_answers(run) else None,
        sources=sources,
        repair=repair,
        question=run.question,
    )


def _largest_routes(found: Routes, groups: Sequence[NodeGroup], effect: Effect, top: int) -> list[Route]:
    """A set of groups that no path crosses has the value 0 exactly, and is left out."""
    means = found.values.mean(0)
    routes = []
    for bits in means.abs().argsort(descending=True, stable=True)[:top].tolist():
        if not found.values[:, bits].any():
            continue
        crossed = [group for j, group in enumerate(groups) if bits >> j & 1]
        avoided = [group.pattern for j, group in enumerate(groups) if not bits >> j & 1]
        clauses = [f"through {group.pattern}" for group in crossed]
        if avoided:
            clauses.append(f"avoiding {','.join(avoided)}")
        value = float(means[bits])
        route = Route(
            groups=[group.name for group in crossed],
            pattern=" ".join(clauses) or "...",
            value=value,
            share=None if effect.near_zero else value / effect.total,
            standard_error=standard_error(found.values[:, bits]),
        )
        routes.append(route)
    return routes


def _patched(run: Run, routes: Sequence[Route]) -> list[Route]:
    effects = both_ways(run, [run.select(route) for route in routes])
    return [
        replace(route, patch_effect=patch, restore_effect=restore, patched=(restore - patch) / 2)
        for route, (patch, restore) in zip(routes, effects, strict=True)
    ]


def _described(groups: Sequence[NodeGroup], describer: Describer, found: Routes, effect: Effect) -> list[Group]:
    means, described = found.values.mean(0).tolist(), []
    for j in range(len(groups)):
        value = sum(mean for bits, mean in enumerate(means) if bits >> j & 1)
        helps = None if effect.near_zero else value * effect.total >= 0
        speaks = j == len(groups) - 1 or abs(float(found.direct[j])) >= DIRECT * abs(effect.scale)
        described.append(describer.group(j, value, helps, speaks and bool(found.first_row.written[j].any())))
    return described


def _set_aside(group: NodeGroup) -> Record:
    members = members_of(group, group.claim)
    named = {"label": kind_of(members), "members": list(map(str, members)), "pattern": group.pattern}
    return named | {"value": group.claim, "patched": group.patched}


def _flows(found: Routes, groups: Sequence[NodeGroup]) -> list[Record]:
    senders = [*(group.name for group in groups), None]
    readers = [(None, ""), *((groups[j].name, port) for j, port in found.entries)]
    flows: list[Record] = [
        {"from": sender, "to": reader, "port": port, "value": value}
        for sender, row in zip(senders, found.flows.tolist(), strict=True)
        for (reader, port), value in zip(readers, row, strict=True)
        if value
    ]
    return sorted(flows, key=lambda flow: -abs(flow["value"]))


def _missed(large: Sequence[NodeValue], choice: Choice, rule: str) -> list[Record]:
    grouped = {(node.item, node.position) for group in choice.groups for node in group.nodes}
    later = (node for node in large if not in_embedding(node, choice.embedding_layers))
    outside = [node for node in later if (node.item, node.position) not in grouped]
    heads = [node for node in outside if node_of(node.item).is_head][:MISSED]
    listed = [node for i, node in enumerate(outside) if i < MISSED or node in heads]
    return [
        {"node": word(node.item, rule, node.position), "value": node.value, "head": node in heads} for node in listed
    ]


def _circuit(run: Run, words: Mapping[str, str]) -> str | None:
    """The paths that keep to given groups. Published circuits name heads, and let every MLP take part."""
    allowed = [*words.values(), "mlp"] if run.graph.shape.mlp else words.values()
    return ",".join(allowed) + "*" if words else None
