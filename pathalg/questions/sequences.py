"""Tokenised rows -> the sequences to run, and what to read from them."""

from collections.abc import Sequence
from dataclasses import dataclass

from pathalg.model.examples import Example, Prediction, Respelling, Row, Tokens
from pathalg.questions.tables import RawRow

Answer = tuple[tuple[int, ...], ...]  # for each position in turn, the tokens that count there


@dataclass(frozen=True)
class Tokenised:
    prompt: Tokens
    baseline: Tokens | None
    target: Answer  # empty until the top prediction is known
    versus: Answer
    asked: RawRow
    respellings: tuple[Respelling, ...]
    reply: tuple[int, ...] = ()  # what the model wrote after the prompt, if the target is that or a part of it
    written: int | None = None  # if it is a part, how many tokens of the reply come before it, and now end the prompt

    def fed(self, scored: bool) -> dict[tuple[int, ...], list[Prediction]]:
        """An answer of several tokens is fed in after the prompt, if it is `scored`. Two answers share a sequence
        if they can."""
        answers = [
            (answer if scored else answer[:1], sign) for answer, sign in ((self.target, 1), (self.versus, -1)) if answer
        ]
        earlier = [tuple(tokens[0] for tokens in answer[:-1]) for answer, _ in answers]
        sequences: dict[tuple[int, ...], list[Prediction]] = {}
        for (answer, sign), own in zip(answers, earlier, strict=True):
            longest = max((other for other in earlier if other[: len(own)] == own), key=len)
            made = (Prediction(len(self.prompt) - 1 + i, tokens, sign) for i, tokens in enumerate(answer))
            sequences.setdefault(longest, []).extend(made)
        return sequences


def rows_of(tokenised: Sequence[Tokenised], scored: bool, models_differ: bool = False) -> list[Row]:
    """All rows end equally far past their prompts: at the last token that every row feeds in with its target."""
    sequences = [row.fed(scored) for row in tokenised]
    shared = min(len(row.target) - 1 for row in tokenised) if scored else 0
    rows = []
    for row, fed in zip(tokenised, sequences, strict=True):
        examples = tuple(
            Example(
                row.prompt.followed_by(ids),
                row.baseline and row.baseline.followed_by(ids),
                tuple(made),
                len(row.prompt) + shared,
                models_differ,
            )
            for ids, made in fed.items()
        )
        rows.append(Row(examples, row.asked.cells | row.asked.record, row.respellings))
    return rows
