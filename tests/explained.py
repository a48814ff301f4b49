"""The questions that the tests of `nodes` and `explain` ask, and their paths listed one by one."""

from functools import cache

import oracle
import tiny

import pathalg as pa

MIXED = {
    "prompt": [tiny.IDS, [5, 2, 8, 1, 7, 6], [4, 9, 9, 3, 12, 2, 7], [3, 1, 4, 1, 5]],
    "baseline": [tiny.OTHER, [5, 3, 8, 1, 7, 6], [4, 9, 9, 11, 12, 2, 7], [3, 1, 9, 1, 5]],
    "target": [3, 6, 2, 8],
    "versus": [4, 1, 9, 7],
}


def pair(name="gpt2", **settings):
    return pa.trace(tiny.model(name), tiny.IDS, 3, 4, tiny.OTHER, **settings)


@cache
def enumerated(name, neurons=0):
    """{words after the source: value}, from the oracle. The first `neurons` of m1 are told apart from the rest."""
    listing = oracle.Oracle(tiny.oracle(name), oracle.equal_pair(tiny.IDS, tiny.OTHER), 3, 4)
    values = listing.values({1: neurons} if neurons else ())
    paths = {tuple(path.split()[1:]): value for path, value in values.items()}
    for words, value in enumerated(name).items() if neurons else ():
        if words[-1:] == ("m1",):
            paths[(*words[:-1], "m1.others")] = value - sum(paths[(*words[:-1], f"m1.{i}")] for i in range(neurons))
    return paths


def single_rows():
    return [pa.trace(tiny.model("gpt2"), **{key: column[i] for key, column in MIXED.items()}) for i in range(4)]
