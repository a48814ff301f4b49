"""Questions about what a model writes: its greedy reply as the target, or one token of that reply."""

import re
from collections.abc import Sequence
from dataclasses import replace

from pathalg.engine.generation import generate
from pathalg.errors import PathalgError
from pathalg.layers.weights import Weights
from pathalg.loading.model import Model
from pathalg.questions.masks import Span, occurrences
from pathalg.questions.sequences import Tokenised
from pathalg.text import as_typed, quoted, readable

REPLY_TOKENS = 32  # at most, unless the user says how many


def stop_tokens(model: Model) -> set[int]:
    """Those that end a text, or a turn of a chat."""
    named, tokenizer = model.origin.config.get("eos_token_id"), model.any_tokenizer
    stops = set(named if isinstance(named, list) else [named])
    if tokenizer is not None:
        added = tokenizer.backend.get_added_tokens_decoder().items()
        stops |= {tokenizer.eos} | {
            i for i, t in added if re.fullmatch(r"<\|?(im_end|eot_id|end|end_of_turn)\|?>", t.content)
        }
    return stops - {None}


def with_replies(model: Model, weights: Weights, rows: Sequence[Tokenised], count: int, memory: int) -> list[Tokenised]:
    """Each row with the model's reply as its target. A token that ends the reply is left out, unless it is alone."""
    stops = stop_tokens(model)
    replies = generate(weights, [row.prompt.own_ids for row in rows], count, stops, memory)
    written = []
    for row, ids in zip(rows, replies, strict=True):
        room = model.network.n_ctx - max(run.positions[-1] for run in (row.prompt, row.baseline or row.prompt))
        reply = (ids[:-1] if ids[-1] in stops and ids[:-1] else ids)[:room]
        written.append(replace(row, target=tuple((token,) for token in reply), reply=reply))
    return written


def at_tokens(row: Tokenised, chosen: range) -> Tokenised:
    """The row about some tokens of its reply. Those before them join the prompt, and any baseline."""
    earlier = row.reply[: chosen.start]
    return replace(
        row,
        prompt=row.prompt.followed_by(earlier),
        baseline=row.baseline and row.baseline.followed_by(earlier),
        target=tuple((token,) for token in row.reply[chosen.start : chosen.stop]),
        respellings=(),
        written=len(earlier),
    )


def at_text(model: Model, row: Tokenised, text: str) -> Tokenised:
    """The row about the first place where its reply has some text. A target that was given stands for the reply."""
    if row.versus or any(len(choices) > 1 for choices in row.target):
        raise PathalgError(
            "--token picks a part of one reply, so it cannot go with a versus or a set: give --target alone"
        )
    row = replace(row, reply=tuple(token for (token,) in row.target))
    tokens = model.tokens(row.reply)
    spans: list[Span] = []
    for piece in readable(tokens):
        start = spans[-1][1] if spans else 0
        spans += [(start, start + len(piece.text))] * len(piece.positions)
    whole = as_typed(tokens)
    try:
        (low, high), *_ = occurrences(text if text in whole else text.strip() or text, whole, [(0, len(whole))], spans)
    except PathalgError:
        where = f"{row.asked.where}: " if row.asked.where else ""
        raise PathalgError(
            f"{where}{quoted(text)} is not among the tokens of the reply, {quoted(whole)}: copy it from there, or let "
            "the model write more (--generate N)"
        ) from None
    covering = [i for i, (start, stop) in enumerate(spans) if max(start, low) < min(stop, high)]
    return at_tokens(row, range(covering[0], covering[-1] + 1))
