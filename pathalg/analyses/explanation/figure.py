"""The boxes and arrows of an explanation's figure."""

from dataclasses import replace

import graphviz

from pathalg.analyses.explanation.result import Explanation, Group
from pathalg.analyses.explanation.starts import PROMPT
from pathalg.analyses.explanation.wording import first_layers
from pathalg.questions.question import Question
from pathalg.rendering.captions import question_caption
from pathalg.rendering.groups import NARROW_LETTERS, Arrow, Box, bare, draw
from pathalg.rendering.names import member_names
from pathalg.text import as_typed
from pathalg.types import Record

LEAST_FLOW, MAX_ARROWS = 0.1, 14  # a share of the effect
ORDINALS = {1: "1st ", 2: "2nd ", 3: "3rd "}
WARNINGS = {
    "near zero": ["This effect is near zero: these flows cancel, and shares are of the largest node."],
    "repaired": ["Shares are of what is lost directly, most of which later components make up for."],
    "cancelling": ["These large values only cancel, and are not a circuit."],
    "not borne out": ["Patching these groups does not bear their shares out."],
    "spread thin": ["This effect is spread too thin for these groups, which show only a part of it."],
}


def drawn_flows(explanation: Explanation) -> list[Record]:
    """The large flows, and each group's largest in and out, so that none is left hanging."""
    between = [flow for flow in explanation.flows if flow["from"] is None or flow["from"] != flow["to"]]
    least = LEAST_FLOW * abs(explanation.scale)
    kept = [flow for flow in between if abs(flow["value"]) >= least][:MAX_ARROWS]
    for group in explanation.groups:
        for end in ("from", "to"):
            if not any(flow[end] == group.name for flow in kept):
                kept += [flow for flow in between if flow[end] == group.name][:1]
    return kept


def figure(
    explanation: Explanation, caption: bool, names: object = None, notes: bool = True, one_column: bool = False
) -> graphviz.Digraph:
    """`names` label the groups' members. The groups stay those that the explanation was computed with. It is shorter
    without the `notes` on what each group does."""
    question = explanation.question
    boxes = [
        Box(
            name=group.name,
            role=_role(group),
            members=group.members,
            position=group.slot,
            depth=group.depth,
            mlp=not group.has_heads,
            sign=1 if group.value * explanation.scale >= 0 else -1,
            notes=_notes(group, question) if notes else [],
        )
        for group in explanation.groups
    ]
    if names:
        members = [member for group in explanation.groups for member in group.members]
        named = member_names(explanation.model_shape, members, names)
        boxes = [_labelled(box, named) for box in boxes]
    arrows = [Arrow(f["from"], f["to"], f["port"], f["value"] / explanation.scale) for f in drawn_flows(explanation)]
    pairs = zip(question.tokens, question.baseline_tokens or [], strict=False)
    changed = [slot for slot, (ours, theirs) in enumerate(pairs) if ours != theirs]
    output = as_typed([question.target + (f" vs {question.versus}" if question.versus else "")]) or question.measure
    lines = [*question_caption(question, explanation.total), *WARNINGS.get(explanation.verdict, [])]
    if explanation.embedding_layers:
        lines.append(f"Where the prompts differ, {first_layers(explanation.embedding_layers)}.")
    if explanation.within is not None and explanation.has_shares:
        restored = "" if explanation.faithfulness is None else f", and {explanation.faithfulness:.0%} when patched"
        lines.append(f"with no other heads: {explanation.within / explanation.total:.0%} of that{restored}")
    copies = [question.copies(run) for run in question.alignment or ()]
    texts = question.tokens, changed, question.baseline_tokens, output, lines if caption else []
    direction = 1 if explanation.scale >= 0 else -1
    return draw(boxes, arrows, *texts, copies, direction, one_column, _changes(explanation))


def _changes(explanation: Explanation) -> str:
    """Where the baseline's model differs, for the box in which paths start."""
    names = [source.node for source in explanation.sources or () if source.kind != PROMPT]
    return " ".join(names) if len(names) <= 4 else f"{' '.join(names[:3])} and {len(names) - 3} more"


def _role(group: Group) -> str:
    """A name that the user gave says more than "heads" does."""
    if group.port == "r":
        return "routers" if len(group.members) > 1 else "router"
    return "" if len(group.name) > 2 and " " not in group.label else group.label


def _labelled(box: Box, named: dict[str, str]) -> Box:
    """A name that all its members have says what the group is. Any other is listed with the members that have it."""
    by_name: dict[str, list[str]] = {}
    for member in filter(named.__contains__, box.members):
        by_name.setdefault(named[member], []).append(member)
    if list(by_name.values()) == [box.members]:
        return replace(box, role=named[box.members[0]])
    return replace(box, notes=[*(f"{name}: {' '.join(members)}" for name, members in by_name.items()), *box.notes])


def _notes(group: Group, question: Question) -> list[str]:
    """What the group does, in a few words."""
    notes = [f"(at {len(group.tokens)} tokens)"] if len(group.tokens) > 1 else []
    size = len(group.members)
    roles = {role: heads for role, heads in group.roles.items() if size / 4 <= len(heads) < size}
    for role, heads in roles.items():
        named = [f"{role}:", " ".join(heads)]
        notes += [" ".join(named)] if len(roles) > 1 or sum(map(len, named)) <= NARROW_LETTERS else named
    if group.looks and len(roles) < 2:
        notes.append(_attention_note(group, question))
    ways = {"↑": group.raises, "↓": group.lowers}
    said = [f"{way} {bare(listed[0])}" for way, listed in ways.items() if listed]
    return notes + (["  ".join(said)] if 0 < sum(map(len, said)) <= NARROW_LETTERS else said)


def _attention_note(group: Group, question: Question) -> str:
    """Where its heaviest heads look in the prompt."""
    first = group.looks[0]
    slot = first["prompt"]["position"]
    heads = [head for look in group.looks if look["prompt"]["position"] == slot for head in look["heads"]]
    if len(heads) == len(group.members):
        who = ""
    elif len(heads) > len(group.members) / 2:
        who = "most "
    else:
        who = f"{' '.join(heads)} " if len(heads) <= 2 else "some "
    if first["prompt"]["itself"]:
        where = "this token"
    else:
        repeated, token = question.copies("prompt"), question.tokens[slot]
        mentions = [at for at, other in enumerate(question.tokens) if other == token and at not in repeated]
        which = ORDINALS.get(mentions.index(slot) + 1, "a later ") if len(mentions) > 1 else ""
        where = which + bare(first["prompt"]["token"])
    return f"{who}{'attends' if len(heads) == 1 else 'attend'} to {where}"
