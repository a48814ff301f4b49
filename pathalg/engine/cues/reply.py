"""What each token of a reply rests on. One forward pass with a word blanked scores every token of the reply."""

from collections.abc import Collection
from dataclasses import replace

import torch

from pathalg.engine.cues.blanking import sensitivities, shortlist
from pathalg.engine.cues.scoring import Scorer
from pathalg.engine.cues.swaps import LEAST_DROP
from pathalg.engine.cues.words import Spelling, key_of, words_in
from pathalg.engine.generation import log_probabilities
from pathalg.model.examples import Tokens
from pathalg.questions.cues import ReplyToken

TOKENS_BLANKED, FEWEST_BLANKINGS = 2048, 8  # for the prompt's words, and half as many again for the reply's own
COPY_WEIGHT = 0.25  # a token that only repeats the prompt tells less than one that the model had to know


class Reliance:
    """`drops` [word, token of the reply] is how far blanking the word, wherever it is, lowers the token."""

    def __init__(self, scorer: Scorer, spelling: Spelling, fixed: Collection[int]) -> None:
        row, self.spelling = scorer.row, spelling
        self.reply, self.start = row.reply, len(row.prompt) - (row.written or 0)
        ids = row.prompt.ids[: self.start] + row.reply
        everywhere = {word.key: word for word in words_in(ids, fixed, spelling, scorer.probability_at)}.values()
        self.copies = {at for word in everywhere if word.positions[0] < self.start for at in word.positions}
        self.lettered = {at for word in everywhere if any(map(str.isalnum, word.text)) for at in word.positions}
        given = [word for word in everywhere if word.positions[0] < self.start]
        own = [word for word in everywhere if self.start <= word.positions[0] < len(ids) - 1]
        if len(given) + len(own) > 1.5 * (count := max(FEWEST_BLANKINGS, TOKENS_BLANKED // len(ids))):
            whole = replace(row, prompt=Tokens.plain(ids[: self.start]), target=tuple((t,) for t in row.reply))
            sensitivity = sensitivities(spelling.model.shape, Scorer(scorer.weights, whole, scorer.memory))
            sensitivity = torch.cat([sensitivity, sensitivity.new_zeros(1)])  # nothing reads the last token
            given, own = shortlist(given, sensitivity, count), shortlist(own, sensitivity, count // 2)
        self.words, self.n_given = given + own, len(given)
        sequences = [ids[:-1], *(word.blanked(ids)[:-1] for word in self.words)]
        places = [range(self.start - 1, len(ids) - 1)] * len(sequences)
        results = log_probabilities(scorer.weights, sequences, places, scorer.memory)
        scores = torch.stack([log_p[range(len(row.reply)), list(row.reply)] for log_p in results]).cpu()
        self.logprobs, self.drops = scores[0], scores[0] - scores[1:]

    def most_telling(self, cue: str | None) -> list[int]:
        """The reply's tokens, by how much they rest on the prompt without being copies of it, or mere marks.

        A token that rests more on the reply's own words, as the end of a word does on its start, counts for less.
        If a cue is named, they are ordered by how much they rest on that.
        """
        nothing = self.drops.new_zeros(1, len(self.reply))
        named = [i for i, word in enumerate(self.words) if cue and key_of(cue.rpartition("@")[0] or cue) in word.key]
        rested_on = self.drops[named or list(range(self.n_given))]
        on_prompt, on_any = (torch.cat([drops, nothing]).amax(0).tolist() for drops in (rested_on, self.drops))

        def telling(i: int) -> float:
            is_new = self.start + i in self.lettered - self.copies
            return on_prompt[i] ** 2 / max(on_any[i], LEAST_DROP) * (1.0 if is_new else COPY_WEIGHT)

        return sorted(range(len(self.reply)), key=lambda i: -telling(i))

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
