"""How many of the proven top paths the default search finds, for single pairs, long prompts and data sets.

python benchmarks/recall.py [MODEL:KIND ...]
"""

import sys
import warnings

from common import PROSE, ioi

import pathalg as pa

# A proof over many rows or tokens is slow, so GPT-2 has only the single pairs.
CASES = [
    "gpt2:pairs",
    *(f"{m}:{kind}" for m in ("EleutherAI/pythia-70m", "two-layer") for kind in ("pairs", "long", "rows")),
]
# A text, the two words that fill it, and the word that follows with the first.
PAIRS = [
    ("When John and Mary went to the shops, {} gave it to", "John", "Mary", "Mary"),
    ("After Tom and James had lunch, {} waved to", "James", "Tom", "Tom"),
    ("The capital of {} is", "France", "Italy", "Paris"),
    ("People in {} speak", "Spain", "Germany", "Spanish"),
    ("The {} near the cars", "man", "men", "is"),
    ("The {} on the table", "books", "book", "are"),
    ("My {} said that", "mother", "father", "she"),
    ("The {} hurt", "boy", "girl", "himself"),
    ("The opposite of {} is", "hot", "big", "cold"),
    ("The opposite of {} is", "good", "long", "bad"),
    ("one, two, {},", "three", "four", "four"),
    ("Today is {}, so tomorrow is", "Monday", "Friday", "Tuesday"),
    ("The month after {} is", "March", "June", "April"),
    ("red dog blue cat {}", "red", "blue", "dog"),
    ("a b c d e f {} c", "b", "e", "d"),
    ("The film was {}. I", "great", "bad", "loved"),
    ("I did {} like it at", "not", "so", "all"),
    ("It was {} good nor", "neither", "very", "bad"),
    ("Not {} fast, but", "only", "very", "also"),
    ("{} I went and", "Then", "Now", "saw"),
    ("for {} in x: print(", "i", "n", "i"),
    ("import {} as", "numpy", "os", "np"),
    ("if x {} None", "is", "in", ":"),
    ("two plus {} equals", "two", "three", "four"),
    ("The war lasted from 17 to {} and", "18", "19", "19"),
    ("The {} of the United", "President", "people", "States"),
    ("She {} the door and", "opened", "closed", "went"),
    ("The {} is as white as", "house", "night", "snow"),
    ("He drank a {} of", "glass", "cup", "wine"),
    ("A {} can", "bird", "fish", "fly"),
]


def question(model, text, word, other, answer):
    """Where the two words differ in length, the longer keeps its first tokens."""
    encode = model.need_tokenizer().encode
    before, after = text.split("{}")
    start, space = [model.bos(), *encode(before.rstrip())], " " * before.endswith(" ")
    sides = zip(*zip(encode(space + word), encode(space + other), strict=False), strict=True)
    prompt, baseline = ([*start, *side, *encode(after)] for side in sides)
    return {"prompt": prompt, "baseline": baseline, "target": encode(" " + answer)[0]}


def pairs(model):
    return [question(model, *pair) for pair in PAIRS]


def long(model):
    """Stretches of 30 tokens that differ everywhere, or only in one early token."""
    ids = model.need_tokenizer().encode(PROSE * 2)
    starts = range(0, 40, 10)
    others = [ids[i + 7 : i + 37] for i in starts] + [[ids[i], ids[i + 9], *ids[i + 2 : i + 30]] for i in starts]
    return [
        {"prompt": ids[i : i + 30], "baseline": other, "target": ids[i + 30]}
        for i, other in zip([*starts] * 2, others, strict=True)
    ]


def rows(model):
    """Data sets whose first batch is typical, unlike the rest, and one unrelated pair after another."""
    alike, varied = ioi(28), pairs(model)
    alike = [dict(zip(alike, row, strict=True)) for row in zip(*alike.values(), strict=True)]
    alike = [{key: row[key] for key in varied[0]} for row in alike]
    return [{key: [row[key] for row in data] for key in data[0]} for data in (alike, alike[:12] + varied[:16], varied)]


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for case in sys.argv[1:] or CASES:
        name, _, kind = case.partition(":")
        model, found, wanted = pa.load(name), {20: 0, 200: 0}, {20: 0, 200: 0}
        for asked in {"pairs": pairs, "long": long, "rows": rows}[kind](model):
            run = pa.trace(model, **asked, measure="logit", memory=6)
            proven = pa.rank(run, top=200, prove=True)
            assert proven.proven
            for k in found:
                found[k] += len({row.path for row in proven[:k]} & {row.path for row in pa.rank(run, top=k)})
                wanted[k] += len(proven[:k])
            print(f"{found} of {wanted}", file=sys.stderr, flush=True)
        print(f"| {name} | {kind} | " + " | ".join(f"{found[k]:,} of {wanted[k]:,}" for k in found) + " |", flush=True)
