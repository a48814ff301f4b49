"""Which words an answer rests on, what they can be swapped for, and what each token of a reply rests on."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from pathalg.analyses.result import RunResult
from pathalg.errors import PathalgError
from pathalg.questions.cues import Cue, ReplyToken
from pathalg.rendering import charts
from pathalg.rendering.table import Formatted, Table
from pathalg.rendering.views import Plot
from pathalg.text import as_typed, quoted, token_labels, unbroken
from pathalg.types import Record

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from pathalg.engine.run import Run

COLUMNS, ROWS_SHOWN = 100, 20
FEW_CUES, FEW_SWAPS, FEW_TOKENS = 3, 2, 10  # beside an explanation
MARK = "*"


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Cues(RunResult):
    """The words that an answer rests on, and the baselines that swapping them makes.

    Attributes:
        cues: Strongest first, and with many rows, row by row. Each has its `text`, `positions`, `drop` and `swaps`, and
            says whether it is `chosen`. Each swap has its `text`, `drop`, `prediction` and `baseline`.
        baselines: Those of the chosen cue, as `baseline=` takes them. With many rows there is one for each that is not
            left out.
        reply: If the model wrote a reply, each `token` with its `logprob`, and the `cue` and `drop` of the word that it
            rests on most. With many rows it is the first's. Otherwise None.
        left_out: The rows for which no baseline was found, from 0.
        nothing: If that is every row, a sentence that says why. Otherwise None.

    Example:
        >>> found = pa.cues(pa.trace("two-layer", "She saw the green ship. It was a green"))
        >>> found.cues[0].text, found.cues[0].positions
        (' ship', [5])
    """

    kind: ClassVar = "cues"

    cues: list[Cue]
    baselines: list[str | list[int]]
    reply: list[ReplyToken] | None
    left_out: list[int]
    nothing: str | None

    def records(self) -> list[Record]:
        """One dict for each swap of each cue."""
        return [
            {"row": cue.row, "cue": cue.text, "positions": cue.positions, "drop": cue.drop, "chosen": cue.chosen}
            | {"swap": swap.text, "swap_drop": swap.drop, "prediction": swap.prediction, "baseline": swap.baseline}
            for cue in self.cues
            for swap in cue.swaps
        ]

    def table(self) -> Table:
        if self.cues:
            return _cue_table(self.cues, self.reply, brief=False)
        return Table([], [], [f"There is no cue: {self.nothing}."], COLUMNS)

    def _tables(self) -> list[Table]:
        heading = Table(self.question.lines(), [], width=COLUMNS)
        return [heading, *found_tables(self.reply, [], brief=False), self.table()]

    def __repr__(self) -> str:
        return "\n\n".join(table.text() for table in self._tables())

    def _repr_html_(self) -> str:
        return "".join(table.html() for table in self._tables())

    def _bars(self) -> Figure:
        if not self.cues:
            raise PathalgError(f"there is no cue to draw: {self.nothing}")
        shown = _shown(self.cues)
        labels = [f"{quoted(cue.text)} at {_places(cue)}" for cue in shown]
        return charts.bars(
            labels, [cue.drop for cue in shown], "fall in the log-probability when it is blanked", "cues"
        )

    views: ClassVar = {"bars": Plot(_bars)}


def cues(run: Run, *, cue: str | None = None) -> Cues:
    """Find the words of the prompt that the answer rests on, and near words that change it, to serve as baselines.

    Each word is blanked in turn. Those that matter most are swapped for near words, and a swap is kept if it changes
    the answer and leaves the prompt likely. For a chat with no target, the model first writes its reply, and the cues
    are those of its most telling token. `explain` does all of this itself, and `trace(..., cue="auto")` gives the run.

    Args:
        run: What `pathalg.trace` gave, for a question with no baseline.
        cue: The word whose swaps are to be the baselines, in place of the best. "John@10" is the one at position 10,
            and "John@all" is every one together.

    Returns:
        `Cues`, with the `cues`, the `baselines`, and any `reply`.

    Example:
        >>> prompt = "She saw the green ship. It was a green"
        >>> found = pa.cues(pa.trace("two-layer", prompt))
        >>> pa.trace("two-layer", prompt, baseline=found.baselines).rule
        'contrast'
    """
    from pathalg.engine.run import checked_run  # which imports torch, as a saved result need not
    from pathalg.engine.tracing import cues_alone, explainable, with_cues

    if cue is None and not checked_run(run).has_baseline:
        question, found = cues_alone(run)
        return Cues(question=question, **vars(found))
    run = explainable(with_cues(checked_run(run), cue))
    if run.findings is None:
        raise PathalgError("cues are for a question with no baseline, and this has one: leave it out")
    return Cues(question=run.question, **vars(run.findings))


def found_tables(reply: Sequence[ReplyToken] | None, listed: Sequence[Cue], brief: bool) -> list[Table]:
    """Of any reply, and any cues. `brief` ones share a screen with an explanation."""
    return [*([_reply_table(reply, brief)] if reply else []), *([_cue_table(listed, reply, brief)] if listed else [])]


def _cue_table(listed: Sequence[Cue], reply: Sequence[ReplyToken] | None, brief: bool) -> Table:
    """Each cue, with what the model says after each swap. With many rows, only each row's chosen cue and swap."""
    many, shown = _has_many_rows(listed), _shown(listed)
    if brief:
        shown = [cue for i, cue in enumerate(shown) if i < FEW_CUES or (cue.chosen and not many)]
    rows = [
        {
            "row": cue.row + 1 if many else None,
            "cue": _token(cue.text) + f"\xa0{MARK}" * (cue.chosen and not many),
            "at": Formatted(_places(cue)),
            "drop": Formatted(f"{cue.drop:.2f}"),
            f"swaps → what the model then says{'' if many else f' (those of {MARK} are the baselines)'}": ", ".join(
                f"{_token(swap.text)}\xa0→\xa0{_token(swap.prediction)}"
                for swap in cue.swaps[: 1 if many else FEW_SWAPS if brief and not cue.chosen else None]
            ),
        }
        for cue in shown
    ]
    notes = ["Drop is the log-probability lost by blanking."]
    if not many and (other := next((cue for cue in listed if not cue.chosen), None)):
        same_token = f" --token {_token(as_typed([t.token for t in reply if t.chosen]))}" if reply else ""
        notes.append(f"For another cue, give --cue {_token(cue_name(other, listed))}{same_token}.")
    if more := (sum(cue.chosen for cue in listed) if many else len(listed)) - len(shown):
        notes.append(f"{'--details' if brief and not many else '--json'} has {more:,} more.")
    if any(cue.chosen and not cue.natural for cue in shown):
        notes.append("The swaps make the prompt much less likely, so its grammar may be what is explained.")
    return Table([], rows, [" ".join(notes)], COLUMNS)


def _reply_table(reply: Sequence[ReplyToken], brief: bool) -> Table:
    """If it is to be brief, a long reply has only the tokens that rest most on some word."""
    labels = token_labels([token.token for token in reply])
    ranked = sorted(range(len(reply)), key=lambda i: (not reply[i].chosen, -reply[i].drop))
    shown = sorted(ranked[:FEW_TOKENS] if brief else ranked)
    rows = [
        {
            "reply": _token(labels[i]) + f"\xa0{MARK}" * token.chosen,
            "log p": Formatted(f"{token.logprob:.2f}"),
            "rests on": "" if token.cue is None else _token(token.cue),
            "drop": None if token.cue is None else Formatted(f"{token.drop:.2f}"),
        }
        for i, token in enumerate(reply)
        if i in shown
    ]
    more = f" --details has {len(reply) - len(shown):,} more." * (len(shown) < len(reply))
    return Table([], rows, [f"{MARK} is the target. For another, give --token TEXT.{more}"], COLUMNS)


def answer_lines(answers: Mapping[str, float] | None) -> list[str]:
    """How an effect divides among the tokens of its target."""
    if not answers:
        return []
    parts = (unbroken(f"{name.partition(': ')[2] or name} {value:+.2f}") for name, value in answers.items())
    return [f"By the target's tokens it is {', '.join(parts)}. To explain one alone, give --token TEXT."]


def _has_many_rows(listed: Sequence[Cue]) -> bool:
    return any(cue.row for cue in listed)


def _shown(listed: Sequence[Cue]) -> list[Cue]:
    return [cue for cue in listed if cue.chosen][:ROWS_SHOWN] if _has_many_rows(listed) else list(listed)


def _token(text: str) -> str:
    return unbroken(quoted(text))


def _places(cue: Cue) -> str:
    """Where each of its occurrences starts."""
    starts = [str(at) for at in cue.positions if at - 1 not in cue.positions]
    return ",".join(starts if len(starts) <= 3 else [*starts[:2], "…"])


def cue_name(cue: Cue, listed: Sequence[Cue]) -> str:
    """As `--cue` takes it."""
    text, places = cue.text.strip(), _places(cue)
    is_shared = sum(other.text.strip().casefold() == text.casefold() for other in listed) > 1
    return text + (f"@{places if places.isdecimal() else 'all'}" if is_shared else "")
