"""What each token of a reply rests on. One forward pass with a word blanked scores every token of the reply."""

import math
from collections.abc import Collection
from dataclasses import replace
from itertools import pairwise

import torch

from pathalg.engine.cues.scoring import Scorer
from pathalg.engine.cues.shortlist import shares, shortlist
from pathalg.engine.cues.swaps import LEAST_DROP
from pathalg.engine.cues.words import Word, blanked, key_of, words_in
from pathalg.engine.generation import log_probabilities
from pathalg.model.examples import Tokens
from pathalg.questions.cues import ReplyToken
from pathalg.questions.spelling import Spelling

TOKENS_BLANKED, FEWEST_BLANKINGS = 2048, 8  # for the prompt's words, and half as many again for the reply's own
SHORT_WORD = 3  # letters. Most words so short, such as "is" and "the", follow from the grammar
COPY_WEIGHT, LEAST_WEIGHT = 0.2, 0.02  # a copy of the prompt or a short word tells less than what the model knew


class Reliance:
    """`drops` [word, token of the reply] is how far blanking the word, wherever it is, lowers the token."""

    def __init__(self, scorer: Scorer, spelling: Spelling, fixed: Collection[int]) -> None:
        row, self.spelling = scorer.row, spelling
        self.reply, self.start = row.reply, len(row.prompt) - (row.written or 0)
        ids = row.prompt.ids[: self.start] + row.reply
        words = words_in(ids, fixed, spelling, scorer.probability_at)
        self.in_order = [word for word in words if len(word.spans) == 1]
        everywhere = {word.key: word for word in words}.values()  # a word's last entry has all of its places
        given = [word for word in everywhere if word.positions[0] < self.start]
        own = [word for word in everywhere if self.start <= word.positions[0] < len(ids) - 1]
        if len(given) + len(own) > 1.5 * (count := max(FEWEST_BLANKINGS, TOKENS_BLANKED // len(ids))):
            whole = replace(row, prompt=Tokens.plain(ids[: self.start]), target=tuple((t,) for t in row.reply))
            share = shares(spelling.model.shape, Scorer(scorer.weights, whole, scorer.memory), given + own)
            given, own = shortlist(given, share, count), shortlist(own, share, count // 2)
        self.words, self.n_given = given + own, len(given)
        sequences = [ids[:-1], *(blanked(ids, [word])[:-1] for word in self.words)]
        places = [range(self.start - 1, len(ids) - 1)] * len(sequences)
        results = log_probabilities(scorer.weights, sequences, places, scorer.memory)
        scores = torch.stack([log_p[range(len(row.reply)), list(row.reply)] for log_p in results]).cpu()
        self.logprobs, self.drops = scores[0], scores[0] - scores[1:]

    def most_telling(self, cue: str | None) -> list[int]:
        """The reply's tokens, by how much they rest on a word of the prompt, or on the cue that is named.

        Any token rests on the word just before it, so that one is passed over.
        """
        name = None if cue is None else key_of(cue.rpartition("@")[0] or cue)
        named = [j for j, word in enumerate(self.words) if name and name in word.key]
        rested_on = named or [j for j, word in enumerate(self.words[: self.n_given]) if _has_letters(word)]
        drops, weights = self.drops.T.tolist(), self._weights()

        def telling(i: int) -> float:
            at = self.start + i
            earlier = (drops[i][j] for j in rested_on if not i or at - 1 not in self.words[j].positions)
            return max(earlier, default=0.0) * weights.get(at, LEAST_WEIGHT) * math.exp(self.logprobs[i] / 2)

        return sorted(range(len(self.reply)), key=lambda i: -telling(i))

    def _weights(self) -> dict[int, float]:
        """For the start of each word, how much it can tell. Least is told by a copy that goes on from the last word as
        the prompt does, and by a word that the reply has had already."""
        given = [word.key for word in self.in_order if word.positions[0] < self.start]
        pairs, weights = set(pairwise(given)), {}
        said: list[str] = []
        for word in self.in_order[len(given) :]:
            if _has_letters(word) and word.key not in said and not (said and (said[-1], word.key) in pairs):
                weights[word.positions[0]] = COPY_WEIGHT if word.key in given or _is_short(word) else 1.0
            said.append(word.key)
        return weights

    def known_drops(self, i: int) -> dict[tuple[int, ...], float]:
        """For one token of the reply, by the positions before it that were blanked."""
        earlier = (tuple(at for at in word.positions if at < self.start + i) for word in self.words)
        return dict(zip(earlier, self.drops[:, i].tolist(), strict=True))

    def table(self, chosen: range) -> list[ReplyToken]:
        tokens = []
        for i, token in enumerate(self.spelling.model.tokens(self.reply)):
            drop, cue = max(
                zip(self.drops[:, i].tolist(), (w.text for w in self.words), strict=True), default=(0.0, "")
            )
            tokens.append(
                ReplyToken(token, float(self.logprobs[i]), cue if drop >= LEAST_DROP else None, drop, i in chosen)
            )
        return tokens


def _has_letters(word: Word) -> bool:
    return any(map(str.isalnum, word.text))


def _is_short(word: Word) -> bool:
    text = word.text.strip()
    return len(text) <= SHORT_WORD and text.isascii() and text.islower()
