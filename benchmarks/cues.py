"""The tables of cues.md: do found baselines show the heads that a reference baseline shows, and at what cost?

python benchmarks/cues.py agreement MODEL ["tuned" | "held out"] [KIND]
OMP_NUM_THREADS=1 python benchmarks/cues.py speed
"""

import json
import re
import statistics
import sys
import time
import warnings
from collections import Counter
from pathlib import Path

import torch
from common import PAIR, PROSE

import pathalg as pa

PROMPTS = [json.loads(line) for line in (Path(__file__).parent / "data" / "prompts.jsonl").read_text().splitlines()]
ENOUGH, CUES_TRIED = 0.85, 3


def head_values(model, row, baseline):
    """The sum of the paths through each head, over its ports."""
    values = Counter()
    for node in pa.nodes(pa.trace(model, row["prompt"], row["target"], baseline=baseline)).nodes:
        if head := re.match(r"\d+\.\d+", node["node"]):
            values[head[0]] += node["value"]
    return values


def correlation(ours, theirs):
    return statistics.correlation([ours[head] for head in theirs], list(theirs.values()))


def agreement(name, *only):
    """A line for each prompt whose top prediction is its target, and then the counts."""
    model, counts = pa.load(name), Counter()
    for row in PROMPTS:
        if not set(only) <= {row["half"], row["kind"]}:
            continue
        run = pa.trace(model, row["prompt"])
        if run.question.questions[0].target != row["target"]:
            continue
        reference, cues = head_values(model, row, row["baseline"]), pa.cues(run).cues
        scored, found = [], False
        for i, cue in enumerate(cues):
            if cue.chosen or (i < CUES_TRIED and not found):
                r = correlation(head_values(model, row, [swap.baseline for swap in cue.swaps]), reference)
                scored.append((cue, r))
                found |= i < CUES_TRIED and r > ENOUGH
        counts[row["half"], "right"] += 1
        counts[row["half"], "top three"] += found
        counts[row["half"], "default"] += any(r > ENOUGH for cue, r in scored if cue.chosen)
        print(json.dumps(row["prompt"]))
        for cue, r in scored:
            swaps = ", ".join(f"{swap.text!r} → {swap.prediction!r}" for swap in cue.swaps)
            print(f"  {'*' if cue.chosen else ' '} r = {r:+.2f}  {cue.text!r} at {cue.positions}: {swaps}", flush=True)
    for (which, what), count in sorted(counts.items()):
        print(f"{name}, {which}, {what}: {count}")


def processor_seconds(work, *arguments):
    start = time.process_time()
    work(*arguments)
    return time.process_time() - start


def in_forward_passes(work, prompt, repeats):
    """F is one transformers forward pass of the prompt. Each turn has a model that has found no cues yet, so that what
    is computed once for a model is counted."""
    import transformers

    oracle = torch.no_grad()(transformers.AutoModelForCausalLM.from_pretrained("gpt2", dtype=torch.float32))
    turns = []
    for _ in range(repeats):
        model = pa.load("gpt2")
        pa.trace(model, "A")  # which reads the weights
        ids = torch.tensor([[model.bos(), *model.need_tokenizer().encode(prompt)]])
        ours = processor_seconds(lambda model: work(pa.trace(model, prompt)), model)
        turns.append((ours, min(processor_seconds(oracle, ids) for _ in range(2))))
    ours, forward = map(statistics.median, zip(*turns, strict=True))
    return f"{ids.shape[1]} tokens | {ours / forward:.1f} F | {ours:.2f} s, F = {forward:.3f} s"


def long_prompt():
    """A fact, some hundreds of words about other things, and a question about the fact."""
    fact, question = "The secret password is monkey. ", "As we said at the start, the secret password is"
    tokenizer = pa.load("gpt2").need_tokenizer()
    filler = tokenizer.encode(PROSE * 30)[: 1000 - len(tokenizer.encode(fact + question)) - 1]
    return fact + tokenizer.backend.decode(filler) + ". " + question


def speed():
    print("explain |", in_forward_passes(pa.explain, PAIR["prompt"], 3), flush=True)
    print("cues |", in_forward_passes(lambda run: print(pa.cues(run).table().text()), long_prompt(), 1))


if __name__ == "__main__":
    warnings.simplefilter("ignore", pa.PathalgWarning)
    {"agreement": agreement, "speed": speed}[sys.argv[1]](*sys.argv[2:])
