"""The space between a prompt and its answer, which in most vocabularies belongs to the answer's first token."""

from collections.abc import Callable, Iterable
from typing import Any

from pathalg.errors import PathalgError, brief
from pathalg.questions.tables import RawRow
from pathalg.questions.tables.columns import column_flag


def answers_after(text: str | None, starts_reply: bool, asked: RawRow) -> dict[str, Any]:
    """The row's target and versus. Where the user did not say how they follow the text, that is settled or refused."""
    answers: dict[str, Any] = {name: asked.cells[name] for name in ("target", "versus") if name in asked.cells}
    if text is None:
        return answers
    if starts_reply or text[-1:].isspace():
        return answers | {name: _each(answers[name], lambda word: word.removeprefix(" ")) for name in asked.spaced}
    for name in asked.guessed:
        # If the user's own target has no space, neither need its rival.
        as_typed = name == "versus" and "target" in answers and _lacks_space(answers["target"])
        if _lacks_space(answers[name]) and not as_typed and not text.endswith(tuple("=([{\"'")):
            source = asked.columns[name]
            spaced, bare = column_flag(name, f" {{{source}}}"), column_flag(name, source)
            raise PathalgError(
                f"the column {source.strip()} holds {brief(answers[name])}, with no space before it: give "
                f"{spaced} to put one there, or {bare} if it needs none"
            )
    return answers


def joins_space(text: str, answers: Iterable[Any], encode: Callable[[str], list[int]]) -> bool:
    """Whether a space that ends the text would be part of an answer's token, if the two were written together.

    With no answer, it must be part of a word's token and of a number's, since many vocabularies keep it from digits.
    """
    if not text.endswith(" ") or text == " ":
        return False
    words, alone = [word for answer in answers for word in _members(answer)], encode(text)
    if not all(isinstance(word, str) for word in words):
        return False
    if not text[-2].isspace():  # then it is no indentation, and an answer's own space is the same one typed twice
        words = [word.removeprefix(" ") for word in words]
        if not words:
            return all(encode(text + word)[: len(alone)] != alone for word in ("the", "1"))
    if not all(word[:1].strip() for word in words):
        return False
    return any(encode(text + word)[: len(alone)] != alone for word in words)


def with_space(answer: Any) -> Any:
    return _each(answer, lambda word: " " + word.removeprefix(" "))


def _members(answer: Any) -> list[Any]:
    return list(answer) if isinstance(answer, Iterable) and not isinstance(answer, str) else [answer]


def _each(answer: Any, change: Callable[[str], str]) -> Any:
    return change(answer) if isinstance(answer, str) else list(map(change, answer))


def _lacks_space(answer: Any) -> bool:
    return all(isinstance(word, str) and word[:1].isalnum() for word in _members(answer))
