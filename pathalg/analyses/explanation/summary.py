"""The plain sentences that open an explanation. Each states figures that the explanation holds, and nothing else."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import groupby
from typing import TYPE_CHECKING

from pathalg.analyses.explanation import starts, verdict
from pathalg.analyses.explanation.wording import first_layers, joined, percent
from pathalg.model.kinds import MLP
from pathalg.questions.question import Question
from pathalg.text import as_typed, quoted, unbroken, unbroken_quotes, visible
from pathalg.types import Record

if TYPE_CHECKING:
    from pathalg.analyses.explanation.result import Explanation, Group

BLANK = "<mean>"  # how a blanked token is spelt
MOST_CHANGES, LONGEST_CHANGE = 2, 40  # stretches of changed text that are quoted, and the characters in each
MUCH_ROUTING = 0.1  # of the effect
MOST_NAMED = 2  # groups whose patches are quoted in one sentence, and heads named in a group


def sentences(explanation: Explanation) -> list[str]:
    """With no-break spaces inside quoted tokens."""
    opening = [
        _prediction(explanation),
        _dependence(explanation),
        *starts.sentences(explanation),
        *_main_route(explanation),
    ]
    return [*opening, *_mixtures(explanation), *verdict_lines(explanation)]


def _said(prediction: Record) -> str:
    return unbroken(f"{quoted(prediction['token'])} (p = {prediction['probability']:.2g})")


def _prediction(explanation: Explanation) -> str:
    question = explanation.question
    same_prompt = all(row.prompt == question.questions[0].prompt for row in question.questions)
    where = "" if same_prompt else f" in the first of {question.rows:,} rows"
    return f"{visible(question.model)} predicts {_said(explanation.predictions['prompt'])}{where}."


def _dependence(explanation: Explanation) -> str:
    question, total = explanation.question, explanation.total
    ours, theirs = (explanation.predictions[run] for run in ("prompt", "baseline"))
    says = f"it {'still ' * (ours['token'] == theirs['token'])}predicts {_said(theirs)}"
    change = f"the {unbroken_quotes(question.averaged())} is {abs(total):.3g} {'lower' if total >= 0 else 'higher'}"
    swap, rows = _swap(question), "baselines"
    if question.baseline_model is not None:
        model, rows = question.baseline_model.words(question.model), "rows"
        same = question.tokens == question.baseline_tokens
        swap = f"In {model}," if same else f"{swap.rstrip(',')}, and in {model},"
    if question.rows == 1:
        return f"{swap} {says}, and {change}."
    return f"{swap} {says}. Over the {question.rows:,} {rows}, {change} on average."


def _swap(question: Question) -> str:
    """How the first row's baseline differs from its prompt."""
    sides = {"prompt": question.tokens, "baseline": question.baseline_tokens or question.tokens}
    differs = [ours != theirs for ours, theirs in zip(*sides.values(), strict=True)]
    stretches = [list(slots) for changed, slots in groupby(range(len(differs)), differs.__getitem__) if changed]

    def text(run: str, slots: list[int]) -> str:
        return as_typed([sides[run][slot] for slot in slots if slot not in question.copies(run)])

    swaps = dict.fromkeys((text("prompt", slots), text("baseline", slots)) for slots in stretches)
    if not swaps:
        return "In the baseline's run"
    if len(swaps) > MOST_CHANGES or any(not 0 < len(side) <= LONGEST_CHANGE for swap in swaps for side in swap):
        return f"In the baseline, which differs at {sum(differs):,} of {len(differs):,} tokens,"
    return "With " + joined([_replaced(*swap) for swap in swaps])


def _replaced(ours: str, theirs: str) -> str:
    if not theirs.replace(BLANK, ""):
        return f"{unbroken(quoted(ours))} blanked"
    return f"{unbroken(quoted(theirs))} in place of {unbroken(quoted(ours))}"


def _main_route(explanation: Explanation) -> list[str]:
    """The largest route that adds to the effect. Where large values only cancel, there is none to speak of."""
    route = next((route for route in explanation.routes if (route.share or 0) > 0), None)
    if route is None or explanation.verdict == verdict.CANCELLING:
        return []
    start = f"The main route carries {route.share:.0%} of {'the effect' if explanation.sources else 'that'}"
    stops = [_stop(group) for group in explanation.groups if group.name in route.groups]
    if len(stops) < 2:
        return [f"{start}, and crosses {stops[0] + ' alone' if stops else 'none of the groups'}."]
    return [f"{start}, through groups in series: {', then '.join(stops)}."]


def _stop(group: Group) -> str:
    """Heads are named. An MLP's own value says little, since each of a chain may undo the one before."""
    members = f" {_some(group.members)}" if group.kind != MLP.plural or len(group.members) == 1 else ""
    tokens = [unbroken(quoted(token)) for token in group.tokens]
    place = f" at {tokens[0]}" if len(tokens) == 1 else f" at {len(tokens)} tokens" * bool(tokens)
    return f"{group.label}{members}{place} ({visible(group.name)})"


def _mixtures(explanation: Explanation) -> list[str]:
    if explanation.routing is None or not explanation.has_shares or explanation.verdict == verdict.CANCELLING:
        return []
    routing = explanation.routing / explanation.total
    amount = percent(routing, "") if abs(routing) >= MUCH_ROUTING else f"Only {percent(routing, '')}"
    experts = [
        unbroken(f"{e['node']} ({e['value'] / explanation.total:.0%})") for e in explanation.experts[:MOST_NAMED]
    ]
    named = f"The {'experts that carry most are' if experts[1:] else 'expert that carries most is'} {joined(experts)}."
    return [f"{amount} of the effect goes through routing, which picks and weighs experts.", *[named] * bool(experts)]


def _set_aside(explanation: Explanation) -> list[str]:
    """The largest, if it is large enough for a list of nodes to mislead. The first layers' come before any other."""
    total, layers = explanation.total, explanation.embedding_layers
    group = max(explanation.set_aside[: 1 if layers else None], key=lambda group: abs(group["value"]), default=None)
    if group is None or abs(group["value"]) < verdict.DOUBTED * abs(total):
        return []
    values = f"The large values of {_some(group['members'])} ({percent(group['value'] / total)} in all)"
    cancel = f"{values} only cancel: they are patched at {percent(group['patched'] / total)}"
    if not layers:
        return [f"{cancel}, and left out of the groups."]
    return [f"{cancel}. So where the prompts differ, {first_layers(layers)}, untested."]


def _some(members: Sequence[str]) -> str:
    more = len(members) - MOST_NAMED
    return joined([*members[:MOST_NAMED], f"{more} more"] if more > 1 else members)


def verdict_lines(explanation: Explanation) -> list[str]:
    """The verdict and its grounds, and how groups depend on one another."""
    if explanation.verdict == verdict.NEAR_ZERO:
        return [
            "The effect is near zero, so there is no circuit to report: what follows is only the flows that cancel. "
            "Check the target, or choose a baseline that changes the answer."
        ]
    groups, total = explanation.groups, explanation.total
    if explanation.verdict == verdict.REPAIRED:
        doubted = [g for g in verdict.doubted(groups) if verdict.size(g) >= verdict.DOUBTED * abs(explanation.scale)]
        names = joined([visible(group.name) for group in doubted])
        return [f"Patching does not bear out the value of {names}."] if doubted else []
    lines = [*_grounds(explanation), *_set_aside(explanation)]
    for found, what in (
        (verdict.in_series(groups, total), "works only in series with other parts"),
        (verdict.backed_up(groups, total), "is backed up by other parts"),
    ):
        if found and explanation.verdict != verdict.CANCELLING:
            first, *others = sorted(found, key=lambda group: -verdict.size(group))
            lost, restored = (percent(x / total, "") for x in (-first.patch_effect, first.restore_effect))
            also = f" The same holds for {joined([visible(group.name) for group in others])}." if others else ""
            lines.append(
                f"{visible(first.name)} {what}: taking it out loses {lost} of the effect, and putting it back alone "
                f"restores {restored}.{also}"
            )
    return lines


def _grounds(explanation: Explanation) -> list[str]:
    total = explanation.total
    if explanation.verdict == verdict.EXPLAINED:
        return ["Patching the groups bears their shares out."] * bool(explanation.groups)
    if explanation.verdict == verdict.CANCELLING:
        return [
            f"Large values only cancel here, so this is not a circuit: the routes against the effect add up to "
            f"{percent(explanation.opposing / total)} of it."
            + " Choose a baseline that is closer to the prompt."
            * (explanation.sources is None)
        ]
    if explanation.verdict == verdict.NOT_BORNE_OUT:
        figures = [
            f"{visible(group.name)} has a share of {percent(group.value / total)} but is patched at "
            f"{percent(group.patched / total)}"
            for group in verdict.doubted(explanation.groups)[:MOST_NAMED]
        ]
        return [f"Patching does not bear the shares out, so this is not a tested circuit: {', and '.join(figures)}."]
    if explanation.within is not None:
        return ["These groups leave much of it out, so they are not its whole circuit."]
    return [
        "The effect is spread too thin for these groups, and what follows is a part of it, not a circuit. "
        "Try more groups (--groups), or list single nodes (nodes)."
    ]
