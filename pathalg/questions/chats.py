"""How a prompt becomes a conversation."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from pathalg.errors import PathalgError, brief
from pathalg.questions.tables.cells import is_chat


@dataclass(frozen=True)
class Chat:
    wraps_text: bool = False  # a prompt that is text is a user's message
    prefill: str | None = None  # the start of the assistant's reply
    options: Mapping[str, object] | None = None  # variables of the template

    def messages(self, given: Any) -> list[Any] | None:
        """The conversation that a prompt or a baseline stands for, or None if it is plain text or ids."""
        if self.wraps_text and isinstance(given, str):
            given = [{"role": "user", "content": given}]
        if not is_chat(given):
            if self.prefill is not None or self.options:
                flag = "--chat-option" if self.prefill is None else "--prefill"
                raise PathalgError(f"{flag} is for a chat: give --chat, or a list of messages")
            return None
        if not isinstance(self.prefill, str | None):
            raise PathalgError(f"the prefill is {brief(self.prefill)}: give the text that the reply starts with")
        if not self.prefill:
            return list(given)
        if given[-1].get("role") == "assistant":
            raise PathalgError("the chat already ends with the start of a reply: add to that, and leave out --prefill")
        return [*given, {"role": "assistant", "content": self.prefill}]
