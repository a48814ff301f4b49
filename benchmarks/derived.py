"""Derived layers: their time against tuned layers', and the sums through some nodes of a real mixture of experts.

python benchmarks/derived.py [speed | granite]
"""

import statistics
import sys

import torch
import transformers
from common import PAIR, seconds

import pathalg as pa

WORK = {"nodes": pa.nodes, "explain": pa.explain, "top 20": pa.rank}
PAIRS = [
    ("So the {} is a great friend, isn't", "woman", "man", " she", " he", "22.6 17.0 m17 m17.e11 m1"),
    ("The {} to the old box", "keys", "key", " are", " is", "22.7 m19 m18.e17"),
]


def speed():
    """A hook that does nothing gives a tuned family derived layers. Each time includes the trace."""
    for name in ("gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"):
        module = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        module.get_input_embeddings().register_forward_hook(lambda *_: None)
        models = pa.load(name), pa.load(module)
        for what, work in WORK.items():
            turns = [[seconds(lambda m=m, work=work: work(pa.trace(m, **PAIR)), 1) for m in models] for _ in range(4)]
            tuned, derived = map(statistics.median, zip(*turns[1:], strict=True))
            print(f"| {name} | {what} | {tuned:.2f} s | {derived:.2f} s | {derived / tuned:.1f} |", flush=True)


def granite():
    model = pa.load("ibm-granite/granite-3.1-1b-a400m-instruct")
    for text, word, other, target, versus, nodes in PAIRS:
        run = pa.trace(model, text.format(word), target, versus, text.format(other), bos=False)
        through = ", ".join(
            f"`{node}` {pa.evaluate(run, f'through {node}'):+.2f} ({-pa.patch(run, f'through {node}').effect:+.2f})"
            for node in nodes.split()
        )
        routers = sum(row["value"] for row in pa.nodes(run, top=10**4).records() if row["node"].endswith(":r"))
        print(f"| {text.format(f'{word} / {other}')} | {run.output:.4f} | {through} | {routers:.2f} |", flush=True)


if __name__ == "__main__":
    for part in sys.argv[1:] or ["speed", "granite"]:
        {"speed": speed, "granite": granite}[part]()
