"""Circuits chosen by our edge scores, plain and refined, and by five-step integrated gradients (EAP-IG).

python benchmarks/faithfulness.py

Each method scores GPT-2's edges on some pairs, and its circuits are patched on as many others, for three tasks and
three seeds. EAP-IG is written here as Hanna et al. 2024 describe it: each port gets an input of its own, and autograd
does the rest. Times are the processor's, and include the forward passes.
"""

import random
import statistics
import time
import warnings

import torch
from common import NAMES, ioi

import pathalg as pa
from pathalg.analyses.circuits.edges import refined, score_edges
from pathalg.analyses.circuits.faithfulness import faithfulness_curve
from pathalg.engine.readout import Readout
from pathalg.layers.transformer import embed

PAIRS, SEEDS, STEPS = 12, 3, 5


def greater_than(count, seed):
    """Hanna et al. 2023's measure: the probability of the later years, less that of the others."""
    draw, rows = random.Random(seed), []
    for _ in range(count):
        noun = draw.choice(["war", "siege", "reign", "dispute", "voyage", "feud"])
        century, year = draw.choice([13, 14, 15, 17]), draw.choice([21, 32, 37, 43, 48, 53, 62, 71])
        text = f"The {noun} lasted from the year {century}{{}} to the year {century}"
        later, others = ({f"{y:02}" for y in years} for years in (range(year + 1, 100), range(year + 1)))
        rows.append({"prompt": text.format(year), "baseline": text.format("01"), "target": later, "versus": others})
    return {"data": rows, "measure": "prob"}


def pronouns(count, seed):
    draw, rows = random.Random(seed), []
    women = [name for name in NAMES if name in ("Mary", "Amy", "Anna", "Sarah", "Kate", "Laura", "Alice")]
    for _ in range(count):
        sides = [(draw.choice(women), " she"), (draw.choice([name for name in NAMES if name not in women]), " he")]
        (name, target), (other, versus) = draw.sample(sides, 2)
        text = (
            f"So {{}} is a really {draw.choice(['great', 'good'])} {draw.choice(['friend', 'cook', 'person'])}, isn't"
        )
        rows.append({"prompt": text.format(name), "baseline": text.format(other), "target": target, "versus": versus})
    return {"data": rows}


TASKS = {"indirect objects": ioi, "greater-than": greater_than, "gendered pronouns": pronouns}


def split_forward(network, x, slots):
    """The last stream, each sender's output, and each reader's own copy of its input."""
    outputs, inputs = [x[None]], []
    for ((shape, sublayer),) in network.stages():
        component = sublayer.build(shape, slots)
        inputs.append(x.expand(len(component.members), len(component.ports), *x.shape))
        read = {
            p: component.read_each(own, p, slots) for p, own in zip(component.ports, inputs[-1].unbind(1), strict=True)
        }
        z = component.combine(read, slots, {port: each[0, :, :0].detach() for port, each in read.items()})
        outputs.append(component.branch_each(z)[:, 0])
        x = x + outputs[-1].sum(0)
    inputs.append(x[None, None])
    return inputs[-1][0], outputs, inputs


def integrated_gradients(run, table):
    weights, examples = run.executor.weights, [row.examples[0] for row in run.rows]
    before = [max(e.end for e in examples) - e.end for e in examples]
    tok, pos, slots = embed(weights, [[e.prompt for e in examples], [e.baseline for e in examples]], before)
    readout, (clean, corrupt) = Readout(weights.network, run.rows, before, run.measure, tok), tok + pos
    change, total = -torch.cat(split_forward(weights.network, corrupt, slots)[1]), 0
    for step in range(1, STEPS + 1):
        last, outputs, inputs = split_forward(
            weights.network, corrupt.lerp(clean, step / STEPS).requires_grad_(), slots
        )
        logits = readout.logits(last)[0]
        gradients = torch.autograd.grad(logits, inputs, run.measure.gradient(logits.detach(), readout.answers))
        total = total + torch.cat([g.flatten(0, 1) for g in gradients]) / STEPS / len(examples)
    change += torch.cat(outputs).detach()
    return change.flatten(1) @ total.flatten(1).T * table.exists


def compare(model, task, seed):
    """For each method: its time, CMD and CPR."""
    question, held_out = task(PAIRS, 2 * seed), (pa.trace(model, **task(PAIRS, 2 * seed + 1)))
    times = [time.process_time()]
    run = pa.trace(model, **question)
    table, plain = score_edges(run)
    times.append(time.process_time())
    better = refined(run, table, plain)
    times.append(time.process_time())
    theirs = integrated_gradients(run, table)
    took = times[1] - times[0], times[2] - times[0], time.process_time() - times[2]
    curves = (faithfulness_curve(held_out, table, scores) for scores in (plain, better, theirs))
    return [(seconds, curve.cmd, curve.cpr) for seconds, curve in zip(took, curves, strict=True)]


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.backends.mkldnn.enabled = False  # autograd cannot use it, so no method does
    model = pa.load("gpt2")
    for name, task in TASKS.items():
        by_method = list(zip(*(compare(model, task, seed) for seed in range(SEEDS)), strict=True))
        reference = statistics.mean(seconds for seconds, _, _ in by_method[-1])
        for method, results in zip(("plain", "refined", "EAP-IG"), by_method, strict=True):
            seconds, cmd, cpr = zip(*results, strict=True)
            figures = (
                f"{statistics.mean(x):.{n}f} ({', '.join(f'{v:.{n}f}' for v in x)})" for x, n in ((cmd, 3), (cpr, 2))
            )
            print(
                f"| {name} | {method} | {statistics.mean(seconds) / reference:.2f} | {' | '.join(figures)} |",
                flush=True,
            )
