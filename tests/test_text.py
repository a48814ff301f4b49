"""Users' text is shown as it was typed, and two texts never look the same."""

import ast

import pytest

from pathalg.text import pictured, quoted, readable, unbroken_quotes, visible

CODER = "👩\u200d💻"


@pytest.mark.parametrize("text", [CODER, "猫\u3000犬", "می\u200cخواهم"])
def test_characters_that_show_are_not_spelt_out(text):
    assert visible(text) == text


@pytest.mark.parametrize("text", ["a\u200db", "\u200d", "猫\u200d", "猫\u202e犬", "猫\u200d\u200d犬", "\x1b[2J"])
def test_characters_that_hide_are(text):
    assert visible(text).isprintable()


@pytest.mark.parametrize("text", ["\n", "\\n", "\\", '\\"', "a\\\\", "\\u200d"])
def test_a_quoted_token_reads_back_as_itself(text):
    assert ast.literal_eval(quoted(text)) == text
    assert unbroken_quotes(f'{quoted(text)} or " a"') == f'{quoted(text)} or "\xa0a"'


def test_a_newline_in_a_picture_is_no_backslash():
    assert pictured("a\nb\\n") == "a↵b\\n"


def test_the_bytes_of_a_joined_emoji_are_one_piece():
    tokens = ["a", *(f"\\x{byte:02x}" for byte in CODER.encode()), "b"]
    assert [(piece.text, len(piece.positions)) for piece in readable(tokens)] == [("a", 1), (CODER, 11), ("b", 1)]
