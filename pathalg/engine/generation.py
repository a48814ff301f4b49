"""Plain forward passes over many sequences of ids, and the text that a model writes when it takes its top token."""

from collections.abc import Collection, Iterator, Sequence

from torch import Tensor

from pathalg.engine.executor import LOGIT_COPIES
from pathalg.layers.transformer import final_stream, logits
from pathalg.layers.weights import Weights
from pathalg.progress import counter

Ids = tuple[int, ...]

TOKENS_IN_A_BATCH = 512


def log_probabilities(
    weights: Weights, sequences: Sequence[Ids], places: Sequence[Sequence[int]], memory: int
) -> Iterator[Tensor]:
    """For each sequence, [place, d_vocab]: what the model predicts after each of the given positions."""
    network = weights.network
    longest, most_places = max(map(len, sequences), default=1), max(map(len, places), default=1)
    fitting = memory // (LOGIT_COPIES // 4 * most_places * network.d_vocab * weights.dtype.itemsize)
    size = max(1, min(TOKENS_IN_A_BATCH // longest, fitting))
    with counter("running", len(sequences) / size) as advance:
        for start in range(0, len(sequences), size):
            some, theirs = sequences[start : start + size], places[start : start + size]
            # Sequences line up at their ends, so positions are counted from there.
            read = [(b, at - len(some[b])) for b, positions in enumerate(theirs) for at in positions]
            stream = final_stream(weights, some)[[b for b, _ in read], [at for _, at in read]]
            yield from logits(network, stream).log_softmax(-1).split([len(positions) for positions in theirs])
            advance()


def next_tokens(weights: Weights, sequences: Sequence[Ids], memory: int) -> list[int]:
    """The top prediction after each sequence."""
    ends = [[len(ids) - 1] for ids in sequences]
    return [int(log_p.argmax()) for log_p in log_probabilities(weights, sequences, ends, memory)]


def generate(weights: Weights, prompts: Sequence[Ids], count: int, stops: Collection[int], memory: int) -> list[Ids]:
    """Each prompt's greedy continuation, of at most `count` tokens. One that is among `stops` ends it, and is kept."""
    written: list[Ids] = [() for _ in prompts]
    with counter("writing", count) as advance:
        for step in range(count):
            going = [
                i
                for i, ids in enumerate(written)
                if len(ids) == step
                and not (ids and ids[-1] in stops)
                and len(prompts[i]) + step <= weights.network.n_ctx
            ]
            tokens = next_tokens(weights, [prompts[i] + written[i] for i in going], memory)
            for i, token in zip(going, tokens, strict=True):
                written[i] += (token,)
            if not going:
                break
            advance()
    return written
