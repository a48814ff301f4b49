"""What becomes of a row's answer when its prompt is changed."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from pathalg.engine.generation import Ids, log_probabilities
from pathalg.layers.weights import Weights
from pathalg.model.examples import Tokens
from pathalg.questions.sequences import Tokenised

CONTEXT = 24  # tokens, where a few tell enough about the next


@dataclass(frozen=True)
class Outcome:
    """Log-probabilities, after one prompt."""

    answer: Tensor  # [token of the target, d_vocab]: of everything that could stand in each one's place
    target: list[float]  # of each of the target's tokens
    versus: float  # of the whole versus, or 0
    prompt: Tensor  # [place, d_vocab]: of everything that could stand at each of the positions asked for

    @property
    def score(self) -> float:
        return sum(self.target) - self.versus


class Scorer:
    def __init__(self, weights: Weights, row: Tokenised, memory: int) -> None:
        self.weights, self.row, self.memory, self.ids = weights, row, memory, row.prompt.ids

    def outcomes(self, prompts: Sequence[Ids], positions: Sequence[Sequence[int]] | None = None) -> Iterator[Outcome]:
        """For each prompt in place of the row's own. Nothing predicts position 0, so `positions` must not have it."""
        positions = positions or [()] * len(prompts)
        fed = [replace(self.row, prompt=Tokens.plain(ids)).fed(scored=True) for ids in prompts]
        sequences = [ids + more for ids, own in zip(prompts, fed, strict=True) for more in own]
        places = [
            [prediction.slot for prediction in made] + [at - 1 for at in asked if i == 0]
            for own, asked in zip(fed, positions, strict=True)
            for i, made in enumerate(own.values())
        ]
        results = log_probabilities(self.weights, sequences, places, self.memory)
        for own in fed:
            read = [(made, next(results)) for made in own.values()]
            scores = [
                (prediction.sign, float(row[list(prediction.tokens)].logsumexp(0)))
                for made, log_p in read
                for prediction, row in zip(made, log_p, strict=False)
            ]
            made, log_p = read[0]  # the first sequence has the target, whose predictions come first
            yield Outcome(
                answer=log_p[: len(self.row.target)],
                target=[score for sign, score in scores if sign > 0],
                versus=sum(score for sign, score in scores if sign < 0),
                prompt=log_p[len(made) :],
            )

    def next_after(self, texts: Sequence[Ids]) -> list[Tensor]:
        """[d_vocab] for each text: log-probabilities of the next token, given the first token and the last few."""
        last = min(CONTEXT, self.weights.network.n_ctx - 1)
        contexts = [ids[:1] + ids[1:][-last:] for ids in texts]
        ends = [[len(context) - 1] for context in contexts]
        return [log_p[0] for log_p in log_probabilities(self.weights, contexts, ends, self.memory)]

    def probability_at(self, ids: Ids, position: int) -> float:
        return float(self.next_after([ids[:position]])[0][ids[position]].exp())
