"""Rows of ids that were padded to one length."""

from collections.abc import Collection, Sequence
from typing import Any

from pathalg.errors import PathalgError, brief
from pathalg.questions.tables.cells import is_id


def unpadded(cells: dict[str, Any]) -> dict[str, Any]:
    """The cells without the ids that `attention_mask` hides. A position counts in the row as it was given."""
    mask, ids = cells["attention_mask"], cells["prompt"]
    if not isinstance(ids, list) or not all(map(is_id, ids)):
        raise PathalgError("an attention_mask goes with ids, and the prompt is text: give its ids, or drop the mask")
    if len(mask) != len(ids):
        raise PathalgError(f"there are {len(ids)} ids, and the attention_mask has {len(mask)}: give 0 or 1 for each id")
    start = mask.index(1) if 1 in mask else 0
    end = start + mask.count(1)
    if start == end or mask != [0] * start + [1] * (end - start) + [0] * (len(mask) - end):
        raise PathalgError(f"the attention_mask is {brief(mask)}: give one run of 1s, with 0s only at its ends")
    kept = cells | {"prompt": ids[start:end]}
    baseline = cells.get("baseline")
    if isinstance(baseline, list) and len(baseline) == len(ids):
        if baseline[:start] + baseline[end:] != ids[:start] + ids[end:]:
            raise PathalgError("the baseline is not padded as the prompt is: give the baseline's ids without padding")
        kept["baseline"] = baseline[start:end]
    if isinstance(position := cells.get("position"), int):
        index = position + len(ids) if position < 0 else position
        if not start <= index < end:
            raise PathalgError(
                f"the attention_mask hides position {position}: give one from {start} to {end - 1}, "
                "or none for the last token that is not padding"
            )
        kept["position"] = index - start
    return kept


def padding_in(ids: Sequence[int], special: Collection[int], pads: Collection[int], start: int | None) -> int | None:
    """The id that seems to pad a row.

    That is one of `pads` at either end, unless it is the start token at the start; any special token twice at an end;
    or three times 0, which torch pads with.
    """
    if len(ids) > 1 and (ids[-1] in pads or (ids[0] in pads and ids[0] != start)):
        return ids[-1] if ids[-1] in pads else ids[0]
    for edge in (list(ids[:3]), list(ids[:-4:-1])):
        if edge == [0, 0, 0] or (len(edge) > 1 and edge[0] == edge[1] and edge[0] in special):
            return edge[0]
    return None
