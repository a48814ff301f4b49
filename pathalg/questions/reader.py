"""A row of text or ids -> its token ids, for one model."""

from collections.abc import Iterable
from typing import Any

from pathalg.arguments import optional_flag
from pathalg.errors import PathalgError, brief, warn
from pathalg.files import PathLike, protect, read_text
from pathalg.loading.model import Model
from pathalg.model.examples import MEAN_TOKEN, Respelling, Tokens
from pathalg.questions.alignment import aligned, little_in_common
from pathalg.questions.arguments import one_of
from pathalg.questions.chats import Chat
from pathalg.questions.masks import blanked, holding, message_spans, occurrences
from pathalg.questions.sequences import Answer, Tokenised
from pathalg.questions.spacing import answers_after, joins_space, with_space
from pathalg.questions.tables import RawRow
from pathalg.questions.tables.cells import is_id, plain
from pathalg.questions.tables.padding import padding_in, unpadded
from pathalg.text import quoted, readable


class Reader:
    """Tokenises rows for one model. Each kind of warning is given once, however many rows earn it."""

    def __init__(self, model: Model, bos: object, mean_baseline: bool = False, chat: Chat = Chat()) -> None:  # noqa: B008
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
        self.respellings = []
        cells = unpadded(asked.cells) if "attention_mask" in asked.cells else asked.cells
        texts, answers = self._texts_and_answers(asked)
        ids = self._ids(cells["prompt"], texts["prompt"], "prompt")
        prompt, baseline = self._in_slots(ids, self._baseline(cells, texts, ids))
        end = self._end(cells.get("position", -1), prompt)
        prompt, baseline = prompt.cut(end), baseline and baseline.cut(end)
        for name, run in (("prompt", prompt), ("baseline", baseline)):
            if run and name in texts and texts[name] is None and "attention_mask" not in cells:
                self._check_padding(run.own_ids)
        target, versus = (self.answer(answers[name], name) if name in answers else () for name in ("target", "versus"))
        if versus and not target:
            raise PathalgError("a versus needs a target to be compared with: give one (--target)")
        if versus and versus == target:
            self._warn("same", "the target and the versus are the same, so this row's values are all 0")
        if baseline == prompt:
            self._warn("equal", "the prompt and the baseline are the same up to the position that is read")
        longer = max(run.positions[-1] for run in (prompt, baseline or prompt))
        self.check_length(longer + max(len(target), len(versus), 1))
        return Tokenised(prompt, baseline, target, versus, asked, tuple(self.respellings))

    def _texts_and_answers(self, asked: RawRow) -> tuple[dict[str, str | None], dict[str, Any]]:
        """A space at the end of the prompt moves to the answers, if that is where the tokenizer would put it."""
        texts: dict[str, str | None] = {
            name: self._text(asked.cells[name]) for name in ("prompt", "baseline") if name in asked.cells
        }
        text, messages = texts["prompt"], self._messages(asked.cells["prompt"])
        answers = answers_after(text, messages is not None and messages[-1]["role"] != "assistant", asked)
        reads_the_end = asked.cells.get("position", -1) == -1
        if text and reads_the_end and joins_space(text, answers.values(), self.model.need_tokenizer().encode):
            texts = {name: text and text.removesuffix(" ") for name, text in texts.items()}
            answers = {name: with_space(answer) for name, answer in answers.items()}
        return texts, answers

    def _baseline(
        self, cells: dict[str, Any], texts: dict[str, str | None], ids: tuple[int, ...]
    ) -> tuple[int, ...] | None:
        if "baseline" in cells:
            return self._ids(cells["baseline"], texts["baseline"], "baseline")
        if "mask" not in cells and not self.mean_baseline:
            return None
        text, messages, mask = texts["prompt"], self._messages(cells["prompt"]), cells.get("mask")
        if mask is None and messages is None:
            kept = int(ids[0] == self.model.bos())
            return ids[:kept] + (MEAN_TOKEN,) * (len(ids) - kept)
        if text is None or not (mask is None or (isinstance(mask, str) and mask)):
            raise PathalgError(f"the mask is {brief(mask)}: give some of the text of a prompt that is not ids")
        tokens = self.model.need_tokenizer().spans(text)
        own_text = [(0, len(text))] if messages is None else message_spans(messages, self._rendered)
        return blanked(ids, tokens, own_text if mask is None else occurrences(mask, text, own_text, tokens))

    def template_positions(self, asked: RawRow) -> set[int]:
        """Of a chat, the positions whose tokens its template wrote."""
        given = asked.cells["prompt"]
        if self._messages(given) is None:
            return set()
        text = self._texts_and_answers(asked)[0]["prompt"]
        assert text is not None
        ids, own_text = self._ids(given, text, "prompt"), message_spans(self._messages(given) or [], self._rendered)
        return set(range(len(ids))) - holding(len(ids), self.model.need_tokenizer().spans(text), own_text)

    def _in_slots(self, ids: tuple[int, ...], other: tuple[int, ...] | None) -> tuple[Tokens, Tokens | None]:
        if other is None:
            return Tokens.plain(ids), None
        if len(ids) != len(other):  # first, since aligning them takes quadratic time
            self.check_length(len(ids))
            self.check_length(len(other), "baseline")
        prompt, baseline = aligned(ids, other)
        if little_in_common(prompt, baseline):
            self._warn(
                "unlike",
                "the prompt and the baseline differ in length and have almost no tokens in common, so their "
                "alignment is arbitrary: use a baseline that changes only what matters",
            )
        return prompt, baseline

    def _end(self, position: Any, prompt: Tokens) -> int:
        """How many slots are kept. A position must mean the same token whether it counts slots or the prompt's own."""
        if not is_id(position) or not -len(prompt) <= position < len(prompt):
            raise PathalgError(f"no position {brief(position)}: give a whole number from 0 to {len(prompt) - 1}")
        own = prompt.positions[position]
        if own != (position + prompt.positions[-1] + 1 if position < 0 else position):
            raise PathalgError(
                f"the position {position} is ambiguous, since the prompt is shorter than its baseline and repeats a "
                f"token to match it: that slot holds its own token {own}, {self.spell([prompt.ids[position]], '')}. "
                "Count from the other end, or cut the prompt and the baseline where you mean"
            )
        return int(position) % len(prompt) + 1

    def _messages(self, given: Any) -> list[Any] | None:
        return self.chat.messages(given)

    def _rendered(self, messages: list[Any]) -> str:
        from pathalg.loading.chat import chat_text

        return chat_text(self.model.need_tokenizer(), messages, self.model.name, self.chat.options)

    def _text(self, given: Any) -> str | None:
        """What is to be tokenised, or None for ids."""
        if (messages := self._messages(given)) is not None:
            return self._rendered(messages)
        return given if isinstance(given, str) else None

    def _check_padding(self, ids: tuple[int, ...]) -> None:
        """Rows are padded to make a batch, so among rows this is refused. A single prompt may be meant as typed."""
        tokenizer = self.model.any_tokenizer
        if tokenizer is None:
            return
        added = tokenizer.backend.get_added_tokens_decoder()
        fillers = [tokenizer.special_tokens.get(role) for role in ("pad_token", "eos_token")]
        start = self.model.bos()
        pads = [i for i, token in added.items() if token.content in fillers or i == start]
        if (padding := padding_in(ids, added, pads, start)) is None:
            return
        message = (
            f"the ids seem to be padded with {self.spell([padding], '')} (id {padding}), which the model reads like "
            "any token: remove it, or give the data an attention_mask column, with 1 for each id that is to be read"
        )
        if self.where:
            raise PathalgError(message)
        self._warn("padding", message)

    def check_length(self, length: int, what: str = "prompt") -> None:
        if length > self.model.network.n_ctx:
            raise PathalgError(
                f"the {what} comes to {length:,} tokens, and {self.model.name}'s context is "
                f"{self.model.network.n_ctx:,}: shorten it"
            )

    def prompt(self, given: Any, what: str) -> tuple[int, ...]:
        """Text gets at most one start token. A chat has those of its template, and ids are taken as given."""
        return self._ids(given, self._text(given), what)

    def _ids(self, given: Any, text: str | None, what: str) -> tuple[int, ...]:
        if self.chat.wraps_text and text is None:
            raise PathalgError(f"a chat is made of text, and the {what} is ids: leave out --chat")
        ids = given if text is None else self.model.need_tokenizer().encode(text)
        if not isinstance(ids, list) or not all(map(is_id, ids)):
            raise PathalgError(f"the {what} is {brief(given)}: give text or a list of token ids, or a file as data=")
        if not ids or given == "":
            raise PathalgError(f"the {what} is empty: give at least one token")
        if text is None or (self._messages(given) is not None and not self.bos):
            return self._in_vocabulary(ids)
        if text.endswith(" ") and not self.model.tokens(ids[-1:])[0].strip(" "):
            self._warn(
                "space",
                f"the {what} ends in a space, which is a token of its own. It is taken as typed, but the space "
                "usually starts the next token, as in ' Mary'",
            )
        if "\xa0" in text and " " not in text:
            self._warn(
                "no-break",
                f"the {what} has only no-break spaces, as text that is copied from a web page may. They are taken as "
                "typed, but make other tokens than ordinary spaces do",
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
            return tuple((token,) for token in sequences[0])
        for ids in sequences:
            if len(ids) > 1:
                raise PathalgError(f"a set holds single tokens, and one {what} is {self.spell(ids, ' then ')}: drop it")
        return (tuple(sorted({ids[0] for ids in sequences})),)

    def spell(self, ids: Iterable[int], between: str) -> str:
        return between.join(quoted(token) for token in self.model.tokens(ids))

    def describe(self, answer: Answer) -> str:
        if len(answer[0]) == 1:
            pieces = readable(self.model.tokens(token for (token,) in answer))  # a character's bytes are one piece
            return " then ".join(quoted(piece.text) for piece in pieces)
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
