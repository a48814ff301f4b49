"""Find GPT-2's greater-than circuit, down to its neurons, and compare it with that of Hanna et al. 2023.

After "The war lasted from the year 1532 to the year 15", GPT-2 prefers the years from 33 on. The baseline and the
measure are the paper's. In the baseline the first year is 01, so that any year may follow. The measure is the
probability of the later years less that of the others.
"""

import argparse
import random

import pathalg as pa

NOUNS = ["war", "siege", "reign", "voyage", "dynasty", "feud", "journey", "rivalry"]
YEARS = [f"{year:02d}" for year in range(100)]
PUBLISHED_HEADS = ["5.1", "5.5", "6.9", "7.10", "8.8", "8.11", "9.1"]
PUBLISHED_NEURONS = [f"m10.{n}" for n in (2326, 1138, 2287, 606, 2848, 2305, 46, 2659, 946, 1616)]  # second-hand


def pairs(count):
    """Each row's target and versus are sets of tokens, whose probabilities the measure adds up."""
    draw, rows = random.Random(0), []
    for start in draw.sample(range(2, 99), count):
        text = f"The {draw.choice(NOUNS)} lasted from the year 15{{}} to the year 15"
        pair = {"prompt": text.format(YEARS[start]), "baseline": text.format("01")}
        rows.append(pair | {"target": set(YEARS[start + 1 :]), "versus": set(YEARS[: start + 1])})
    return rows


def largest(title, values, count):
    names = sorted(values, key=values.get, reverse=True)[:count]
    print(f"{title}:", *(f"{name} {values[name]:+.3f}" for name in names), sep="  ")
    return names


def main(model, count):
    run = pa.trace(model, data=pairs(count), measure="prob")
    print(f"the probability difference changes by {run.output:+.3f}")

    # What writes to the logits? Group every path by its last step.
    largest("last steps", pa.evaluate(run, by="last").groups, 5)

    # Which heads feed the late MLPs? Take the paths that end with a head and then any of those MLPs.
    feeding = pa.nodes(run, "... head m8-11+").nodes
    ports = largest("heads", {node["node"]: node["value"] for node in feeding if ":" in node["node"]}, 9)
    heads = {port.partition(":")[0] for port in ports}
    print(f"published heads among them: {len(heads.intersection(PUBLISHED_HEADS))} of {len(PUBLISHED_HEADS)}")

    # Which neurons of MLP 10 do its writing? Test them by patching the real model.
    neurons = largest("neurons", pa.evaluate(run, "... m10._", by="last").groups, 10)
    print(f"published neurons among them: {len(set(neurons) & set(PUBLISHED_NEURONS))} of {len(PUBLISHED_NEURONS)}")
    paths = "... " + ",".join(neurons)
    print(f"they carry {pa.evaluate(run, paths):+.3f}, and patching them gives {pa.patch(run, paths).effect:+.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=16, help="at most 97, since each has a year of its own")
    main(pa.load("gpt2"), parser.parse_args().pairs)
