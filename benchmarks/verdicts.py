"""The verdicts of explanations.md: is anything called explained that patching contradicts?

python benchmarks/verdicts.py MODEL [--found] [--half tuned | "held out"] [--every N]
"""

import argparse
import json
import warnings
from collections import Counter
from pathlib import Path

import pathalg as pa

PROMPTS = [json.loads(line) for line in (Path(__file__).parent / "data" / "prompts.jsonl").read_text().splitlines()]
VERDICTS = ("explained", "not borne out", "spread thin", "cancelling", "near zero")


def contradicted(explanation):
    """The groups with a fifth of the effect or more whose patch and value differ in sign, or threefold."""
    large = [g for g in explanation.groups if max(abs(g.value), abs(g.patched)) >= abs(explanation.total) / 5]
    return [group for group in large if not 1 / 3 < group.patched / group.value < 3]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--found", action="store_true", help="give only the prompt, so that baselines are found")
    parser.add_argument("--half", choices=["tuned", "held out"])
    parser.add_argument("--every", type=int, default=1, help="take every Nth prompt")
    options = parser.parse_args()
    model, counts, longest = pa.load(options.model), Counter(), 0
    for row in [row for row in PROMPTS if options.half in (None, row["half"])][:: options.every]:
        run = pa.trace(model, row["prompt"])
        if run.question.questions[0].target != row["target"]:
            continue
        try:
            explanation = pa.explain(
                run if options.found else pa.trace(model, row["prompt"], row["target"], baseline=row["baseline"])
            )
        except pa.PathalgError as error:
            print(json.dumps(row["prompt"]), error)
            continue
        counts.update(["prompts", explanation.verdict])
        counts["wrongly"] += explanation.verdict == "explained" and bool(contradicted(explanation))
        counts["set aside"] += any(abs(g["value"] / explanation.scale) >= 0.2 for g in explanation.set_aside)
        longest = max(longest, len(str(explanation).splitlines()))
        shares = (
            f"{g.value / explanation.scale:+.2f}/{g.patched / explanation.scale:+.2f}" for g in explanation.groups
        )
        print(json.dumps(row["prompt"]), explanation.verdict, *shares, flush=True)
    cells = [counts[key] for key in ("prompts", *VERDICTS, "set aside", "wrongly")]
    print("|", " | ".join(map(str, [options.model, "found" if options.found else "given", *cells, longest])), "|")


if __name__ == "__main__":
    warnings.simplefilter("ignore", pa.PathalgWarning)
    main()
