"""What was found of a question that came with no baseline, as plain data."""

from dataclasses import dataclass

from pathalg.text import counted, listed_tokens, quoted, unbroken

AUTO = "auto"  # in place of a cue's text, the best that is found
FOUND = "The baselines were found"


@dataclass(frozen=True)
class Swap:
    """Other text in a cue's place, after which the model gives another answer.

    Attributes:
        text: What stands in the cue's place.
        drop: How far the target's log-probability, less any versus's, falls.
        prediction: The model's top token, in place of the target's token that falls most.
        baseline: The whole input, as `baseline=` takes it: text, or ids where no text would be read as the same tokens.
            Of a chat it is the user's message, or once a part of the reply has joined the prompt, the whole chat.
    """

    text: str
    drop: float
    prediction: str
    baseline: str | list[int]


@dataclass(frozen=True)
class Cue:
    """A word or a name of the prompt that the answer rests on.

    Attributes:
        text: As the prompt first spells it.
        positions: Of its tokens. A word that is repeated may be a cue at one place, and another at all of them.
        drop: How far the target's log-probability, less any versus's, falls when the mean embedding stands there.
        swaps: Up to four. The first is the one whose prediction is most like the target.
        natural: Whether its swaps leave the prompt likely. Those that do not are used only if no word has any that do.
        chosen: Whether its swaps are the baselines.
        row: The row of the question that it is in, from 0.
    """

    text: str
    positions: list[int]
    drop: float
    swaps: list[Swap]
    natural: bool = True
    chosen: bool = False
    row: int = 0


@dataclass(frozen=True)
class ReplyToken:
    """A token that the model wrote, and what it rests on.

    Attributes:
        token: Its text.
        logprob: Its log-probability, after the prompt and the tokens before it.
        cue: The earlier word, of the prompt or the reply, whose blanking lowers that most. None if none halves it.
        drop: How far that word's blanking lowers it.
        chosen: Whether it is the target, or a part of it.
    """

    token: str
    logprob: float
    cue: str | None
    drop: float
    chosen: bool = False


@dataclass(frozen=True)
class Findings:
    """`cues` are in order of row, and then strongest first. `left_out` are the rows that have no baseline, and if
    that is all of them, `nothing` says why."""

    cues: list[Cue]
    baselines: list[str | list[int]]
    reply: list[ReplyToken] | None
    left_out: list[int]
    nothing: str | None

    def notes(self) -> list[str]:
        """For the heading of every result: where its baselines come from."""
        chosen = [cue for cue in self.cues if cue.chosen]
        if not chosen:
            return []
        if len(chosen) == 1 and not self.left_out:
            swaps = listed_tokens(swap.text for swap in chosen[0].swaps)
            return [f"{FOUND}: {unbroken(quoted(chosen[0].text))} is swapped for {swaps}."]
        numbers = ", ".join(str(row + 1) for row in self.left_out[:10]) + ", …" * (len(self.left_out) > 10)
        left_out = f" Left out for want of one: {counted(len(self.left_out), 'row')} ({numbers})."
        return [f"{FOUND}: each row's cue is swapped for a near word." + left_out * bool(numbers)]
