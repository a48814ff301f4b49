"""What was asked of a model, in words: the heading of every result."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Annotated

from pathalg.errors import PathalgError
from pathalg.model.examples import copies
from pathalg.model.rules import CONTRAST, RULES, rule_named
from pathalg.questions.model_change import ModelChange
from pathalg.records import Holds
from pathalg.text import number, quoted, token_line, unbroken, unbroken_quotes, visible
from pathalg.types import Record

OPTIONAL = {"optional": True}  # such a field is left out of JSON where it does not apply
BEHAVIOUR = Holds(
    {
        "top": str,
        "top_probability": float,
        "target_probability": float | None,
        "versus_probability": float | None,
        "wins": int | None,
    }
)
FIT = Holds({"name": str, "site": str, "error": float, "firing": float, "rest": float, "rest_share": float | None})


@dataclass(frozen=True)
class RowQuestion:
    """What one row asks. An input is the text that was given, or else its token ids, in which -1 is the mean
    embedding. An answer is text, or the tokens of a set."""

    prompt: str | list[int]
    baseline: str | list[int] | None
    target: str | list[str] | None
    versus: str | list[str] | None
    position: int | None = field(default=None, metadata=OPTIONAL)


@dataclass(frozen=True)
class Question:
    """With several rows, the tokens and targets are the first row's. Tokens are listed slot by slot."""

    model: str
    rule: str
    measure: str
    rows: int
    tokens: list[str]
    baseline_tokens: list[str] | None
    target: str
    versus: str | None
    notes: list[str]
    # For rows from a data set, the source of each of our columns.
    columns: dict[str, str] | None = field(default=None, metadata=OPTIONAL)
    quantity: str = ""  # the measure in words
    # What the model predicts.
    behaviour: Annotated[Record, BEHAVIOUR] | None = field(default=None, metadata=OPTIONAL)
    # For an unequal pair, each run's position id in each slot.
    alignment: dict[str, list[int]] | None = field(default=None, metadata=OPTIONAL)
    # If any pair is unequal, the sum of the paths from `pos`.
    pos: float | None = field(default=None, metadata=OPTIONAL)
    # How well each dictionary fits the run.
    dictionaries: list[Annotated[Record, FIT]] | None = field(default=None, metadata=OPTIONAL)
    # The columns of a data set that give no part of the question.
    unread_columns: list[str] | None = field(default=None, metadata=OPTIONAL)
    # If the baseline is run by another model, or by this one with components taken out.
    baseline_model: ModelChange | None = field(default=None, metadata=OPTIONAL)
    revision: str | None = None  # the model's commit, if it is from the hub
    questions: list[RowQuestion] = field(default_factory=list)  # of every row; releases before 0.3 saved none

    def __post_init__(self) -> None:
        """A question that is read from a file may have been edited."""
        rule_named(self.rule)
        by_slot = [self.baseline_tokens, *(self.alignment or {}).values()]
        if any(each is not None and len(each) != len(self.tokens) for each in by_slot):
            raise PathalgError("its prompt and baseline differ in length")

    @property
    def has_one_prompt(self) -> bool:
        """Whether its rows differ only in their baselines."""
        rows = [replace(row, baseline=None) for row in self.questions]
        return bool(rows and self.baseline_tokens) and all(row == rows[0] for row in rows)

    def under_contrast(self) -> Question:
        return replace(self, rule=CONTRAST.name)

    def explained(self) -> str:
        return ("change in the " if RULES[self.rule].uses_baseline else "") + self.averaged()

    def averaged(self) -> str:
        """The measure in words that are true of every row."""
        if not self._answers_differ():
            return self.quantity
        return self.quantity.removesuffix(self._of(self.target, self.versus)) + self._of(
            "each row's target", "its versus"
        )

    def _of(self, target: str, versus: str | None) -> str:
        return f" of {target}" + f" less that of {versus}" * bool(self.versus)

    def _answers_differ(self) -> bool:
        answers = [(row.target, row.versus) for row in self.questions]
        return any(pair != answers[0] for pair in answers) and self.quantity.endswith(
            self._of(self.target, self.versus)
        )

    def output(self, value: float) -> str:
        """What the paths should add up to, as the forward pass gave it."""
        return (
            f"the two forward passes differ by {number(value)}"
            if RULES[self.rule].uses_baseline
            else f"the forward pass gives {number(value)}"
        )

    def own_tokens(self, run: str) -> list[str]:
        """Of the "prompt" or the "baseline", without the copies that align them."""
        tokens = self.tokens if run == "prompt" else self.baseline_tokens or []
        repeated = set(self.copies(run))
        return [token for slot, token in enumerate(tokens) if slot not in repeated]

    def copies(self, run: str) -> list[int]:
        """The slots at which the "prompt" or the "baseline" repeats a token."""
        return copies(self.alignment[run]) if self.alignment else []

    def lines(self, quantity: str | None = None, total: float | None = None) -> list[str]:
        what = "baselines" if self.has_one_prompt else "rows"
        mean = f", mean over {self.rows:,} {what}, of which the first is shown" if self.rows > 1 else ""
        lines = [f"{visible(self.model)}, {self.rule} rule{mean}", f"prompt: {token_line(self.tokens)}"]
        if self.baseline_tokens:
            changed = [(i, t) for i, t in enumerate(self.baseline_tokens) if t != self.tokens[i]]
            few = " ".join(f"{i}:{unbroken(quoted(token))}" for i, token in changed)
            shown = f"the same but for {few}" if 0 < len(changed) <= 6 else token_line(self.baseline_tokens)
            if self.baseline_model is not None:
                shown = f"{shown if changed else 'the same prompt'}, in {self.baseline_model.words(self.model)}"
            lines.append(f"baseline: {shown}")
        lines += self._alignment_lines(total)
        if self.columns:
            sources = (f"{name}={unbroken(quoted(s)) if '{' in s else visible(s)}" for name, s in self.columns.items())
            lines.append(f"columns: {', '.join(sources)}")
        if self.unread_columns:
            lines.append(f"columns not read: {', '.join(map(visible, self.unread_columns))}")
        lines.append(unbroken_quotes(quantity or f"explains: the {self.explained()}"))
        if self._answers_differ():
            lines.append(
                unbroken_quotes(f"first target: {self.target}" + f", versus {self.versus}" * bool(self.versus))
            )
        lines += self._behaviour_lines()
        return [*lines, *map(_dictionary_line, self.dictionaries or ()), *self.notes]

    def _alignment_lines(self, total: float | None) -> list[str]:
        lines = []
        if self.alignment is not None:
            listed = {
                run: " ".join(f"{i}:{unbroken(quoted(tokens[i]))}" for i in self.copies(run))
                for run, tokens in (("prompt", self.tokens), ("baseline", self.baseline_tokens or []))
            }
            repeats = " and ".join(f"the {run} repeats a token at {where}" for run, where in listed.items() if where)
            lines.append(f"alignment: {repeats}, which leaves its output unchanged")
        if self.pos is not None:
            share = f" ({self.pos / total:.0%} of the effect)" if total else ""
            lines.append(f"pos: the difference in length carries {number(self.pos)}{share}")
        return lines

    def _behaviour_lines(self) -> list[str]:
        if self.behaviour is None:
            return []
        seen = self.behaviour
        top = f"predicts {unbroken(quoted(seen['top']))} (p\xa0=\xa0{seen['top_probability']:.3g})"
        if seen["target_probability"] is None:
            return [f"model: {top}{' in the first row' * (self.rows > 1)}"]
        chances = f"p\xa0=\xa0{seen['target_probability']:.3g}"
        chances += f", and the versus {seen['versus_probability']:.3g}" if self.versus else ""
        if self.rows == 1 or self.has_one_prompt:
            return [f"model: {top}; the target has {chances}"]
        wins = "beats the versus" if self.versus else "is the top prediction"
        return [f"model: the target {wins} in {seen['wins']:,} of {self.rows:,} rows; on average it has {chances}"]


def _dictionary_line(fit: Record) -> str:
    share = number(fit["rest"]) if fit["rest_share"] is None else f"{fit['rest_share']:.0%} of the effect"
    return (
        f"{fit['name']} ({fit['site']}): reconstruction error {fit['error']:.1%}, {fit['firing']:.0f} features fire "
        f"at a token, and {fit['name']}.rest carries {share}"
    )
