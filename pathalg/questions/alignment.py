"""A prompt and a baseline of any lengths, in one row of slots."""

from difflib import SequenceMatcher

from pathalg.model.examples import Tokens

LEAST_IN_COMMON = 0.25  # of the slots after any shared first token


def aligned(prompt: tuple[int, ...], baseline: tuple[int, ...]) -> tuple[Tokens, Tokens]:
    """An equal pair stays token for token. Otherwise common runs of tokens are matched. In a span that differs, the
    shorter side lines up at the end and repeats its first token, or if it is empty, the token before it."""
    if len(prompt) == len(baseline):
        return Tokens.plain(prompt), Tokens.plain(baseline)
    ours: list[int] = []
    theirs: list[int] = []
    for _, a_start, a_stop, b_start, b_stop in SequenceMatcher(None, prompt, baseline, autojunk=False).get_opcodes():
        width = max(a_stop - a_start, b_stop - b_start)
        for positions, start, stop in ((ours, a_start, a_stop), (theirs, b_start, b_stop)):
            repeated = start if stop > start else max(0, start - 1)  # with nothing before it, the token after
            positions += [repeated] * (width - (stop - start)) + list(range(start, stop))
    return _gathered(prompt, ours), _gathered(baseline, theirs)


def _gathered(ids: tuple[int, ...], positions: list[int]) -> Tokens:
    return Tokens(tuple(ids[at] for at in positions), tuple(positions))


def little_in_common(prompt: Tokens, baseline: Tokens) -> bool:
    if prompt.positions == baseline.positions:
        return False
    same = [a == b for a, b in zip(prompt.ids, baseline.ids, strict=True)]
    same = same[1:] if same[0] else same
    return len(same) > 2 and sum(same) < LEAST_IN_COMMON * len(same)
