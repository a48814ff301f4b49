"""What the model writes with a patch in force.

Each step is an ordinary patch of the text so far, with the tokens that have been written added to the prompt and to its
baseline alike. They stand where an answer's tokens would, so `@-1` stays the prompt's last token.

A pass costs little more for a few more tokens, so each is given a guess at what comes next, and keeps as much of the
guess as the model agrees with. That changes only the number of passes, and never the text.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial

from torch import Tensor

from pathalg.analyses.patching.experiments import experiment
from pathalg.analyses.patching.results import Generated
from pathalg.engine.batch import Batch
from pathalg.engine.generation import Ids
from pathalg.engine.replacements import Replacement
from pathalg.engine.replies import stop_tokens
from pathalg.engine.run import Run
from pathalg.engine.transitions import Binding
from pathalg.layers.transformer import final_stream, logits
from pathalg.model.examples import Example, Prediction, Row
from pathalg.paths.positions import template
from pathalg.paths.selection import PathSet
from pathalg.progress import counter

LONGEST_GUESS, LONGEST_MATCH = 16, 8  # in tokens


def continuations(run: Run, paths: PathSet, replacement: Replacement, restore: bool, count: int) -> Generated:
    """The first row's greedy text without the patch and with it. `run` is under `contrast`."""
    feed, start = replacement.prepared(run, paths.graph), _continued(run, ())
    weights, prompt = run.executor.weights, start.prompt.own_ids
    longest = max(len(side.own_ids) for side in (start.prompt, start.baseline or start.prompt))
    count, stops = min(count, weights.network.n_ctx - longest), stop_tokens(run.model)

    def plain(written: Ids) -> Tensor:
        return final_stream(weights, [prompt + written])[0]

    def patched(chosen: PathSet, written: Ids) -> Tensor:
        example = _continued(run, written)
        batch = Batch(weights, run.graph, [Row((example,))], run.measure, not feed.needs_baseline)
        runs = feed.recording(batch, paths.graph)
        patching = experiment(run, chosen, feed, Binding(chosen, [template(example)]))
        return patching.last_stream(batch, runs.swapped() if restore else runs)[0]

    def top_tokens(last_stream: Callable[[Ids], Tensor], written: Ids, positions: int) -> list[int]:
        return logits(weights.network, last_stream(written)[-positions:]).argmax(-1).tolist()

    unpatched = partial(patched, paths - "...") if restore else plain
    before = _greedy(partial(top_tokens, unpatched), prompt, (), count, stops)
    after = _greedy(partial(top_tokens, partial(patched, paths)), prompt, before, count, stops)
    return Generated(_text(run, before), _text(run, after), list(before), list(after))


def _greedy(
    top_tokens: Callable[[Ids, int], list[int]], prompt: Ids, similar: Ids, count: int, stops: Collection[int]
) -> Ids:
    """`top_tokens(written, n)` gives the predictions at the last n positions. `similar` is another continuation."""
    written: Ids = ()
    with counter("writing", count) as advance:
        while len(written) < count:
            guess = _guess(prompt + written, [prompt + similar, prompt + written])[: count - len(written) - 1]
            predicted = top_tokens(written + guess, len(guess) + 1)
            for token, guessed in zip(predicted, (*guess, None), strict=True):
                written += (token,)
                advance()
                if token in stops:
                    return written
                if token != guessed:
                    break
    return written


def _guess(text: Ids, sources: Sequence[Ids]) -> Ids:
    """What follows the longest match for the end of the text in some other texts. A longer match is trusted further."""
    matches = (
        (_shared_ending(text, source[max(0, at - LONGEST_MATCH) : at]), source[at : at + LONGEST_GUESS])
        for source in sources
        for at in range(1, len(source))
        if source[at - 1] == text[-1]
    )
    length, following = max(matches, key=lambda match: match[0], default=(0, ()))
    return following[: 2 * length]


def _shared_ending(a: Ids, b: Ids) -> int:
    same = [x == y for x, y in zip(reversed(a), reversed(b), strict=False)]
    return [*same, False].index(False)


def _continued(run: Run, written: Ids) -> Example:
    """The first row's prompt and baseline, without any answer, and followed by these tokens."""
    example = run.rows[0].examples[0]
    length = example.prompt_length
    return replace(
        example,
        prompt=example.prompt.cut(length).followed_by(written),
        baseline=None if example.baseline is None else example.baseline.cut(length).followed_by(written),
        predictions=(Prediction(length - 1, (0,), 1),),  # which only marks where the prompt ends
    )


def _text(run: Run, ids: Ids) -> str:
    tokenizer = run.model.any_tokenizer
    return "".join(run.model.tokens(ids)) if tokenizer is None else tokenizer.decode(list(ids))
