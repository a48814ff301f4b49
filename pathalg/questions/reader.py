"""Rows of text or ids -> the sequences to run, and what to read from them."""

from collections.abc import Iterable, Sequence, Set
from dataclasses import dataclass
from typing import Any

from pathalg.arguments import optional_flag
from pathalg.errors import PathalgError, brief, warn
from pathalg.files import PathLike, protect, read_text
from pathalg.loading.model import Model
from pathalg.model.examples import MEAN_TOKEN, Example, Prediction, Respelling, Row, Tokens
from pathalg.questions.alignment import aligned, little_in_common
from pathalg.questions.tables import RawRow
from pathalg.questions.tables.cells import is_chat, is_id, parse_ids, plain
from pathalg.questions.tables.padding import padding_in, unpadded
from pathalg.text import quoted

Answer = tuple[tuple[int, ...], ...]  # for each position in turn, the tokens that count there


@dataclass(frozen=True)
class Tokenised:
    prompt: Tokens
    baseline: Tokens | None
    target: Answer  # empty until the top prediction is known
    versus: Answer
    asked: RawRow
    respellings: tuple[Respelling, ...]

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


def rows_of(tokenised: Sequence[Tokenised], scored: bool) -> list[Row]:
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
            )
            for ids, made in fed.items()
        )
        rows.append(Row(examples, row.asked.cells | row.asked.record, row.respellings))
    return rows


class Reader:
    """Tokenises rows for one model. Each kind of warning is given once, however many rows earn it."""

    def __init__(self, model: Model, bos: object, mean_baseline: bool = False, chat: bool = False) -> None:
        self.model, self.bos, self.mean_baseline, self.chat = model, optional_flag("bos", bos), mean_baseline, chat
        self.respellings: list[Respelling] = []
        self.warned: set[str] = set()
        self.where = ""

    def read(self, asked: RawRow) -> Tokenised:
        self.where = f"{asked.where}: " if asked.where else ""
        try:
            return self._read(asked)
        except PathalgError as error:
            raise PathalgError(f"{self.where}{error}") from None

    def _read(self, asked: RawRow) -> Tokenised:
        cells, self.respellings = unpadded(asked.cells) if "attention_mask" in asked.cells else asked.cells, []
        ids = self.prompt(cells["prompt"], "prompt")
        prompt, baseline = Tokens.plain(ids), None
        if (other := self._baseline(cells, ids)) is not None:
            prompt, baseline = aligned(ids, other)
            if little_in_common(prompt, baseline):
                self._warn(
                    "unlike",
                    "the prompt and the baseline differ in length and have almost no tokens in common, so their "
                    "alignment is arbitrary: use a baseline that changes only what matters",
                )
        position = cells.get("position", -1)
        if not is_id(position) or not -len(prompt) <= position < len(prompt):
            raise PathalgError(f"no position {brief(position)}: give a whole number from 0 to {len(prompt) - 1}")
        end = position % len(prompt) + 1
        own, token = prompt.positions[end - 1], prompt.ids[end - 1]
        if own != (position + len(ids) if position < 0 else position):
            self._warn(
                "slots",
                f"the position {position} counts the slots of an unequal pair, in which the prompt repeats a token, so "
                f"it reads after the prompt's own token {own}, {self.spell([token], '')}: if another was meant, "
                "cut the prompt and the baseline there",
            )
        prompt, baseline = prompt.cut(end), baseline and baseline.cut(end)
        if "attention_mask" not in cells and not isinstance(cells["prompt"], str) and not is_chat(cells["prompt"]):
            self.check_padding(ids[: prompt.positions[-1] + 1])
        target, versus = (self.answer(cells[name], name) if name in cells else () for name in ("target", "versus"))
        if versus and not target:
            raise PathalgError("a versus needs a target to be compared with: give one (--target)")
        if versus and versus == target:
            self._warn("same", "the target and the versus are the same, so everything is 0")
        if baseline == prompt:
            self._warn("equal", "the prompt and the baseline are the same up to the position that is read")
        longer = max(run.positions[-1] for run in (prompt, baseline or prompt))
        self.check_length(longer + max(len(target), len(versus), 1))
        return Tokenised(prompt, baseline, target, versus, asked, tuple(self.respellings))

    def _baseline(self, cells: dict[str, Any], ids: tuple[int, ...]) -> tuple[int, ...] | None:
        if "baseline" in cells:
            return self.prompt(cells["baseline"], "baseline")
        if "mask" in cells:
            return self._masked(cells["prompt"], cells["mask"], ids)
        if not self.mean_baseline:
            return None
        kept = int(ids[0] == self.model.bos())
        return ids[:kept] + (MEAN_TOKEN,) * (len(ids) - kept)

    def _masked(self, prompt: Any, mask: Any, ids: tuple[int, ...]) -> tuple[int, ...]:
        """The prompt, with the mean embedding in place of every token that holds some of the text."""
        text = self._text(prompt)
        if text is None or not isinstance(mask, str) or not mask:
            raise PathalgError(f"the mask is {brief(mask)}: give some of the text of a prompt that is not ids")
        start = text.find(mask)
        if start < 0:
            raise PathalgError(f"the text to mask, {quoted(mask)}, is not in the prompt: copy it from there")
        if text.find(mask, start + 1) >= 0:
            raise PathalgError(
                f"the text to mask, {quoted(mask)}, is in the prompt more than once: add a word beside it, so that it "
                "occurs just once, or give a baseline"
            )
        spans = self.model.need_tokenizer().spans(text)[-len(ids) :]
        hidden = [False] * (len(ids) - len(spans)) + [low < start + len(mask) and high > start for low, high in spans]
        if not any(hidden):
            raise PathalgError(f"no token holds the text to mask, {quoted(mask)}: name a word")
        return tuple(MEAN_TOKEN if masked else token for token, masked in zip(ids, hidden, strict=True))

    def _text(self, given: Any) -> str | None:
        """What is to be tokenised, or None for ids."""
        if not self._is_chat(given):
            return given if isinstance(given, str) else None
        from pathalg.loading.chat import chat_text

        messages = [{"role": "user", "content": given}] if isinstance(given, str) else given
        return chat_text(self.model.need_tokenizer(), messages, self.model.name)

    def _is_chat(self, given: Any) -> bool:
        return is_chat(given) or (self.chat and isinstance(given, str))

    def check_padding(self, ids: tuple[int, ...]) -> None:
        tokenizer = self.model.any_tokenizer
        if tokenizer is None or (padding := padding_in(ids, tokenizer.backend.get_added_tokens_decoder())) is None:
            return
        self._warn(
            "padding",
            f"the ids have a run of {self.spell([padding], '')} (id {padding}) at one end, which the model reads like "
            "any token. If it is padding, remove it, or give the data an attention_mask column",
        )

    def check_length(self, length: int) -> None:
        if length > self.model.network.n_ctx:
            raise PathalgError(
                f"the prompt comes to {length:,} tokens, and {self.model.name}'s context is "
                f"{self.model.network.n_ctx:,}: shorten it"
            )

    def prompt(self, given: Any, what: str) -> tuple[int, ...]:
        """Text gets at most one start token. A chat has those of its template, and ids are taken as given."""
        text = self._text(given)
        if self.chat and text is None:
            raise PathalgError(f"a chat is made of text, and the {what} is ids: leave out --chat")
        ids = given if text is None else self.model.need_tokenizer().encode(text)
        if not isinstance(ids, list) or not all(map(is_id, ids)):
            raise PathalgError(f"the {what} is {brief(given)}: give text or a list of token ids, or a file as data=")
        if not ids or given == "":
            raise PathalgError(f"the {what} is empty: give at least one token")
        if text is None or (self._is_chat(given) and not self.bos):
            return self._in_vocabulary(ids)
        if text.endswith(" ") and not self.model.tokens(ids[-1:])[0].strip(" "):
            self._warn(
                "space",
                f"the {what} ends in a space, which is a token of its own. It is taken as typed, but the space "
                "usually starts the next token, as in ' Mary'",
            )
        bos = self.model.default_bos() if self.bos is None else self.model.bos() if self.bos else None
        if self.bos and bos is None:
            raise PathalgError(f"{self.model.name} names no BOS token: leave out --bos")
        while bos is not None and ids[:1] == [bos]:
            ids = ids[1:]
        return self._in_vocabulary(ids if bos is None else [bos, *ids])

    def answer(self, given: Any, what: str) -> Answer:
        """Text may be several tokens in a row. A collection is a set of single tokens."""
        members = [given] if isinstance(given, str) or not isinstance(given, Iterable) else plain(list(given))
        sequences = [self.tokens(member, what) for member in members]
        if not sequences:
            raise PathalgError(f"the {what} is an empty set: give at least one token")
        if len(sequences) == 1:
            if len(sequences[0]) > 1:
                self._warn(
                    "several", f"the {what} is several tokens, {self.spell(sequences[0], ' then ')}: all are scored"
                )
            return tuple((token,) for token in sequences[0])
        for ids in sequences:
            if len(ids) > 1:
                raise PathalgError(f"a set holds single tokens, and one {what} is {self.spell(ids, ' then ')}: drop it")
        return (tuple(sorted({ids[0] for ids in sequences})),)

    def spell(self, ids: Iterable[int], between: str) -> str:
        return between.join(quoted(token) for token in self.model.tokens(ids))

    def describe(self, answer: Answer) -> str:
        if len(answer[0]) == 1:
            return " then ".join(self.spell(tokens, "") for tokens in answer)
        more = f" and {len(answer[0]) - 4} more" if len(answer[0]) > 4 else ""
        return f"{{{self.spell(answer[0][:4], ', ')}{more}}}"

    def tokens(self, given: Any, what: str) -> tuple[int, ...]:
        if is_id(given):
            return self._in_vocabulary([int(given)])
        if not isinstance(given, str):
            raise PathalgError(f"the {what} is {brief(given)}: give text, a token id, or a set of them")
        tokenizer = self.model.need_tokenizer()
        ids = tokenizer.continuation(given)
        if not ids:
            raise PathalgError(f"the {what} is empty: give a token, such as ' Mary'")
        if given[0].isalnum() and (spaced := tokenizer.continuation(" " + given))[:1] not in (ids[:1], []):
            self.respellings.append(Respelling(what, given, ids[0], spaced[0]))
        return self._in_vocabulary(ids)

    def _in_vocabulary(self, ids: list[int]) -> tuple[int, ...]:
        size = self.model.network.d_vocab
        for i in ids:
            if not 0 <= i < size:
                raise PathalgError(f"no token id {brief(i)}: {self.model.name} has ids 0 to {size - 1}")
        return tuple(ids)

    def _warn(self, kind: str, message: str) -> None:
        if kind not in self.warned:
            self.warned.add(kind)
            warn(self.where + message)


def one_of(name: str, value: Any, other_name: str, other: Any) -> Any:
    if value is not None and other is not None:
        raise PathalgError(f"give the {name} as text or as {other_name}, not both")
    return plain(value) if other is None else _as_ids(other_name, plain(other))


def _as_ids(name: str, given: Any) -> Any:
    """Ids may be written as they are on the command line. Text among them would otherwise be tokenised."""
    if isinstance(given, str):
        ids = parse_ids(given, name)
        return ids if name.endswith("ids") else dict.fromkeys(ids).keys()  # a set that keeps its order
    if _holds_text(given):
        raise PathalgError(f"{name} is {brief(given)}: give whole numbers, without quotes")
    return given


def _holds_text(value: Any) -> bool:
    return isinstance(value, str) or (isinstance(value, list | Set) and any(map(_holds_text, value)))


def single_prompt(model: Model, prompt: Any, ids: Any, bos: object) -> tuple[int, ...]:
    given = one_of("prompt", prompt, "ids", ids)
    if given is None:
        raise PathalgError("there is no prompt: give one (--prompt), or its ids (--ids)")
    reader = Reader(model, bos)
    tokens = reader.prompt(given, "prompt")
    reader.check_length(len(tokens))
    return tokens


def text_windows(model: Model, file: PathLike, bos: object, window: int) -> list[tuple[int, ...]]:
    """A text file's tokens, cut into sequences that each have any start token."""
    reader = Reader(model, bos)
    reader.warned.add("space")
    tokens = reader.prompt(read_text(file).replace("\r\n", "\n"), "text")
    protect(file)
    start = tokens[: int(reader.bos is not False and tokens[0] == model.bos())]
    step = max(1, window - len(start))
    return [start + tokens[i : i + step] for i in range(len(start), len(tokens), step)]
