"""Walk transformers' whole list of causal model types, and write model_types.md: which of them add up.

    python benchmarks/model_types.py [TYPE ...]

With types named, it only prints their rows.
"""

import sys
import warnings
from pathlib import Path

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import pathalg as pa

sys.path.append(str(Path(__file__).parent.parent / "tests"))
import shrunken

PROMPT, TARGET = [15, 19, 13, 17, 21, 12, 19, 14, 23, 16], 20
BASELINES = ([15, 19, 13, 28, 21, 12, 31, 14, 23, 16], [15, 19, 13, 28, 12, 31, 14, 23, 16], None)
TOLERANCE = 1e-4
INTRODUCTION = """# Model types

`python benchmarks/model_types.py` writes this table, here with transformers {version}. Each type is shrunk to a few
layers and given random weights. It adds up if the sum of all paths is within {tolerance:g} of transformers' own
log-probability in float32: against a baseline of equal length, against a shorter one, and with none.

Of {all} causal types, **{exact} add up**, {refused} are refused, {wrong} give another number,
and {unbuilt} could not be shrunk and run.

| Type | Layers | Blocks | Largest gap, or why there is none |
|---|---|---|---|
"""


def own(module, ids):
    ids = torch.tensor([ids])
    logits = module(ids, attention_mask=torch.ones_like(ids), use_cache=False).logits
    return float(logits[0, -1].log_softmax(-1)[TARGET])


def tried(kind):
    """The outcome, and the cells of the table's row."""
    try:
        config = shrunken.config(kind)
        try:
            module = shrunken.build(config)
        except (ImportError, shrunken.TooLarge):  # as the other parts of a multimodal model may be
            module = shrunken.build(config.get_text_config())
        expected = [own(module, PROMPT) - (own(module, baseline) if baseline else 0) for baseline in BASELINES]
    except Exception as error:
        return "unbuilt", "", "", f"not shrunk: {type(error).__name__}: {error}"
    try:
        model = pa.load(module)
        sums = [pa.evaluate(pa.trace(model, ids=PROMPT, baseline_ids=b, target_id=TARGET)) for b in BASELINES]
    except pa.PathalgError as error:
        return "refused", "", "", f"refused: {str(error).split('. ')[0]}"
    gap = max(abs(ours - theirs) for ours, theirs in zip(sums, expected, strict=True))
    blocks = ", ".join(dict.fromkeys(layer.kind.noun for layer in model.shape.layers))
    return (
        "exact" if gap < TOLERANCE else "wrong",
        "derived" if model.network.is_derived else "tuned",
        blocks,
        f"{gap:.0e}",
    )


def main():
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    outcomes, rows = [], []
    for kind in sys.argv[1:] or sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES):
        outcome, *cells = tried(kind)
        outcomes.append(outcome)
        rows.append("| " + " | ".join(" ".join(cell.replace("|", "/").split())[:220] for cell in (kind, *cells)) + " |")
        print(rows[-1], flush=True)
    if not sys.argv[1:]:
        counts = {name: outcomes.count(name) for name in ("exact", "refused", "wrong", "unbuilt")}
        heading = INTRODUCTION.format(version=transformers.__version__, tolerance=TOLERANCE, all=len(rows), **counts)
        Path(__file__).with_suffix(".md").write_text(heading + "\n".join(rows) + "\n")


if __name__ == "__main__":
    main()
