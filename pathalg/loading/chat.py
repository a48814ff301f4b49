"""From a conversation to the text that a chat model was trained to read, as transformers writes it."""

from __future__ import annotations

import inspect
import json
import re
from collections.abc import Mapping
from datetime import datetime
from typing import TYPE_CHECKING, Any

from pathalg.errors import PathalgError, brief
from pathalg.files import reason
from pathalg.text import visible

if TYPE_CHECKING:
    from pathalg.loading.tokenizer import Tokenizer

# Some templates write today's date into the prompt. They are told that it is this one, which Llama 3's falls back on.
TODAY = datetime(2024, 7, 26)
_EXAMPLE = '[{"role": "user", "content": "Hello"}]'


def chat_text(
    tokenizer: Tokenizer, messages: object, model_name: str, options: Mapping[str, object] | None = None
) -> str:
    """The text up to where the assistant writes next: a new turn, or the rest of a final assistant message.

    `options` are variables of the template, such as enable_thinking. The text holds every special token that it
    needs, so no start token should be added to it.
    """
    conversation, original = _conversation(messages), tokenizer.chat_writer()
    options = {} if options is None else options
    if not isinstance(options, Mapping):
        raise PathalgError(f"the chat options are {brief(options)}: give a dict, such as {{'enable_thinking': False}}")
    template = _template(tokenizer, options, model_name)
    reserved = inspect.signature(original.apply_chat_template).parameters.keys() - {"tools", "documents"}
    for option in options:
        if option in {*reserved, "messages"} or not re.search(rf"\b{re.escape(str(option))}\b", template):
            raise PathalgError(f"{model_name}'s chat template has no option {brief(option)}: check it, or leave it out")
    continued = conversation[-1]["role"] == "assistant"
    try:
        text: str = original.apply_chat_template(
            conversation,
            chat_template=_fixed_clock() + template,
            add_generation_prompt=not continued,
            continue_final_message=continued,
            tokenize=False,
            **options,
        )
    except Exception as error:  # a template can raise anything
        raise PathalgError(
            f"{model_name}'s chat template fails on these messages ({visible(reason(error))[:300]}): "
            "change the messages, or write the prompt as text"
        ) from None
    return text


def _fixed_clock() -> str:
    """A line of jinja that writes nothing, and hides transformers' `strftime_now` with one that gives `TODAY`.

    transformers lets no Python function into a template, so it is a macro that fills in each of strftime's codes.
    """
    codes = {f"%{letter}": TODAY.strftime(f"%{letter}") for letter in "aAbBcdDeFHIjmMpRSTwxXyYzZ"}
    codes |= {f"%-{letter}": str(int(codes[f"%{letter}"])) for letter in "dHIjmMS"}
    filled = "".join(f" | replace({code!r}, {text!r})" for code, text in codes.items())
    return "{% macro strftime_now(format) %}{{ format" + filled + " }}{% endmacro %}\n"


def _template(tokenizer: Tokenizer, options: Mapping[str, object], model_name: str) -> str:
    original = tokenizer.chat_writer()
    templates = getattr(original, "chat_template", None)
    if isinstance(templates, dict) and templates and "default" not in templates:
        raise PathalgError(
            f"{model_name} has the chat templates {brief(list(templates))}, and none is named 'default': "
            "save the one to use as chat_template.jinja beside the tokenizer"
        )
    if templates:
        return str(original.get_chat_template(tools=options.get("tools")))
    # A model that also sees images may keep its template in a file that only its processor reads.
    if tokenizer.source and (template := tokenizer.source.json("chat_template.json").get("chat_template")):
        return str(template)
    raise PathalgError(f"{model_name} has no chat template: write the prompt as text, or use a chat model")


def _conversation(messages: object) -> list[dict[str, Any]]:
    """A checked copy, made of plain data. A template would write a malformed message as an empty one."""
    if not isinstance(messages, list | tuple) or not messages:
        raise PathalgError(f"the messages are {brief(messages)}: give a list of one or more, such as {_EXAMPLE}")
    conversation = []
    for number, message in enumerate(messages, 1):
        try:
            plain = json.loads(json.dumps(dict(message) if isinstance(message, Mapping) else {}))
        except (TypeError, ValueError, RecursionError):
            plain = {}
        plain = {key: value for key, value in plain.items() if value is not None}
        content = plain.get("content", "" if "tool_calls" in plain else None)
        if not isinstance(plain.get("role"), str) or not _is_content(content):
            raise PathalgError(
                f"message {number} is {brief(message)}: give each a role and a content, both text, as in {_EXAMPLE}"
            )
        conversation.append(plain)
    return conversation


def _is_content(content: object) -> bool:
    """Text, or a list of parts that each hold text."""
    if isinstance(content, list) and content:
        return all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content)
    return isinstance(content, str)
