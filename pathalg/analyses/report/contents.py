"""Everything that a run's page shows, as plain data: an account of the run, or one for each of its top cues."""

from collections.abc import Iterator
from dataclasses import replace

from pathalg.analyses.cues import cue_name
from pathalg.analyses.report.account import Account, Request
from pathalg.analyses.report.calls import Language
from pathalg.analyses.report.rows import MAX_ROWS
from pathalg.arguments import whole_number
from pathalg.engine.run import Run
from pathalg.engine.tracing import with_cues
from pathalg.questions.cues import Cue, Findings
from pathalg.rendering import style
from pathalg.rendering.names import group_names
from pathalg.text import as_typed, pictured, printable, readable, visible
from pathalg.types import Record

MAX_PATHS = 300
MAX_CUES = 3  # each costs an explanation and a short ranking


def gather(run: Run, request: Request, language: Language) -> Record:
    request = replace(request, top=whole_number("top", request.top, 1, MAX_PATHS))
    if request.paths is None and run.request is not None and run.request.rule is None and not run.has_baseline:
        run = with_cues(run)
        language = language.with_cue(None) if run.has_baseline else language
    labels, findings = group_names(run.graph, request.names), run.findings
    first = Account(run, request, language)
    accounts = [first.record()]
    explained = {}  # the account of each cue that has one
    if findings is not None and run.has_baseline:
        explained = {i: 0 for i, cue in enumerate(findings.cues) if cue.chosen}
        for i, name, token in _other_cues(findings):
            other = with_cues(run, name)
            if _chosen(other.findings) == [findings.cues[i].positions]:
                explained[i] = len(accounts)
                accounts.append(Account(other, request, language.with_cue(name, token), first).record())
    return {
        "model": visible(run.question.model),
        "rule": run.question.rule,
        "accounts": accounts,
        "cues": _cues(findings, explained) if findings else [],
        "reply": _reply(findings) if findings else [],
        "unexplained": None if run.graph.rule.uses_baseline else _why_no_explanation(run),
        "labels": {node: printable(name) for node, name in labels.items()},
        "ports": style.PORTS,
        "colours": {
            "raises": style.POSITIVE,
            "lowers": style.NEGATIVE,
            "paper": style.HEAD,
            "ink": style.INK,
            "muted": style.MUTED,
            "line": style.FAINT,
            "input": style.END,
            "names": style.GROUPS,
        },
    }


def _chosen(findings: Findings | None) -> list[list[int]]:
    return [cue.positions for cue in findings.cues if cue.chosen] if findings else []


def _other_cues(findings: Findings) -> Iterator[tuple[int, str, str | None]]:
    """The strongest of one prompt's cues, each with its name, and the part of any reply that is explained. Text names
    its first place in a reply, so a later one cannot be asked for."""
    token = None
    if findings.reply:
        start = next(i for i, one in enumerate(findings.reply) if one.chosen)
        token = as_typed([one.token for one in findings.reply if one.chosen])
        before = as_typed([one.token for one in findings.reply[:start]])
        if (before + token).find(token) < len(before):
            return
    if not findings.left_out and not any(cue.row for cue in findings.cues):
        others = [(i, cue) for i, cue in enumerate(findings.cues) if not cue.chosen and cue.swaps]
        yield from ((i, cue_name(cue, findings.cues), token) for i, cue in others[: MAX_CUES - 1])


def _cues(findings: Findings, explained: dict[int, int]) -> list[Record]:
    """Each with its prompt's row on the page, which counts no row that was left out."""

    def record(i: int, cue: Cue) -> Record:
        swaps = [{"text": pictured(s.text), "drop": s.drop, "prediction": pictured(s.prediction)} for s in cue.swaps]
        row = cue.row - sum(other < cue.row for other in findings.left_out)
        named = {"text": pictured(cue.text), "name": visible(cue_name(cue, findings.cues))}
        return vars(cue) | named | {"swaps": swaps, "row": row, "account": explained.get(i)}

    records = (record(i, cue) for i, cue in enumerate(findings.cues) if cue.row not in findings.left_out)
    return [one for one in records if one["row"] < MAX_ROWS]


def _reply(findings: Findings) -> list[Record]:
    """In whole characters, each with the figures of its most telling token."""
    tokens, pieces = findings.reply or [], []
    for piece in readable([one.token for one in tokens]):
        own = [tokens[i] for i in piece.positions]
        telling = max(own, key=lambda one: one.drop)
        pieces.append(
            {
                "text": pictured(piece.text),
                "logprob": sum(one.logprob for one in own),
                "cue": telling.cue and pictured(telling.cue),
                "drop": telling.drop,
                "chosen": any(one.chosen for one in own),
            }
        )
    return pieces


def _why_no_explanation(run: Run) -> str:
    opening = "An explanation is of a difference between two runs"
    if run.findings is not None and run.findings.nothing is not None:
        return printable(f"{opening}, and no second one was found: {run.findings.nothing}.")
    if run.has_baseline or (run.request is not None and run.request.rule is not None):
        return f"{opening}, and the {run.graph.rule.name} rule reads only one. To get one, leave out --rule."
    return f"{opening}. Give a prompt that changes the answer (--baseline), or let some be found (--cue auto)."
