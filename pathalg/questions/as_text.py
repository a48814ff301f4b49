"""Token ids -> the text that a user would give to get them."""

import re

from pathalg.questions.chats import Chat
from pathalg.questions.reader import Reader
from pathalg.questions.sequences import Tokenised
from pathalg.questions.spelling import Spelling


def as_given(reader: Reader, row: Tokenised, ids: tuple[int, ...]) -> str | list[int]:
    """What to give as the row's baseline to get these ids, which are its prompt's with some words changed.

    That is the prompt as it was given, with the same words changed. But once a part of a reply has joined the prompt,
    or if the prompt was several messages, it is the whole text, and where no text is read as these ids, it is the ids.
    """
    given, old, spell = row.asked.cells["prompt"], row.prompt.own_ids, Spelling(reader.model).text
    if reader.model.any_tokenizer is None:
        return list(ids)
    if isinstance(given, str) and not row.written:
        unread = _read(reader, given, reader.bos, reader.chat)[len(old) :]  # past the position that is explained
        before, after = spell(old + unread), spell(ids + unread)
        for found in re.finditer(re.escape(given.strip()), before):  # between whatever a template wrote
            text = given.replace(given.strip(), after[found.start() : len(after) - len(before) + found.end()])
            if _read(reader, text, reader.bos, reader.chat) == ids + unread:
                return text
    bos = False if reader.chat.messages(given) else reader.bos  # a template writes any start token itself
    whole, unstarted = spell(ids), spell(ids[1:])
    texts = (unstarted.removeprefix(" "), unstarted, whole.removeprefix(" "), whole)
    return next((text for text in texts if _read(reader, text, bos, Chat()) == ids), list(ids))


def _read(reader: Reader, text: str, bos: bool | None, chat: Chat) -> tuple[int, ...]:
    """The ids of text that the user did not write, and so is not warned about."""
    quiet = Reader(reader.model, bos, chat=chat)
    quiet.warned |= {"space", "no-break"}
    return quiet.prompt(text, "baseline") if text else ()
