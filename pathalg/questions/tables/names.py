"""What our columns may be called in a data set."""

from pathalg.questions.tables.sources import folded

# Our columns, and the part of a question that each fills.
AS_IDS = {"ids": "prompt", "baseline_ids": "baseline", "target_id": "target", "versus_id": "versus"}
CELLS = {name: name for name in (*AS_IDS.values(), "position", "attention_mask", "mask")} | AS_IDS

# These names come before any published layout.
OWN = {name: name for name in CELLS} | {"clean": "prompt", "text": "prompt", "corrupted": "baseline"}
OWN |= {"correct": "target", "incorrect": "versus", "correct_idx": "target_id", "incorrect_idx": "versus_id"}


def _spellings(cell: str, words: str, nouns: str) -> dict[str, str]:
    return {f"{word}_{noun}": cell for word in words.split() for noun in nouns.split()}


# These come after it, and fill what is still missing.
COMMON = (
    _spellings("prompt", "clean", "prompt text input")
    | _spellings("baseline", "baseline corrupt corrupted counterfactual", "prompt text input")
    | _spellings("target", "target clean correct", "answer token word")
    | _spellings("versus", "corrupt corrupted counterfactual incorrect wrong", "answer token word")
    | dict.fromkeys(("corrupt", "counterfactual"), "baseline")
    | dict.fromkeys(("answer", "completion"), "target")
    | dict.fromkeys(("wrong", "foil", "distractor"), "versus")
)


def cell_named(name: str) -> str | None:
    """The part of a question that a column of this name would fill."""
    return CELLS.get(OWN.get(folded(name), "")) or COMMON.get(folded(name))
