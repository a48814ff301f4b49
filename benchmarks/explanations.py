"""How well `explain` accounts for tasks whose GPT-2 circuits are published. explanations.md has the sources.

python benchmarks/explanations.py [MODEL ...] [--no-check] [--show]
"""

import argparse
import random
from collections.abc import Callable
from typing import NamedTuple

import pathalg as pa

MODELS = ["gpt2", "EleutherAI/pythia-70m", "HuggingFaceTB/SmolLM2-135M-Instruct"]
PAIRS = 8
LEAST_WINS = 0.75  # a model can do a task if the target beats the versus in this share of the pairs

WOMEN = ["Mary", "Anna", "Sarah", "Kate", "Laura", "Alice", "Emma", "Lisa"]
MEN = ["John", "Tom", "James", "Paul", "David", "Mark", "Peter", "Dan"]
NOUNS = ["key", "author", "pilot", "farmer", "book", "teacher", "doctor", "car", "student", "painting"]
WORDS = ["Chief", "Global", "Medical", "Research", "Water", "Justice", "Public", "Design", "Trade", "Health", "Legal"]


def indirect_object(draw):
    receiver, giver = names = draw.sample(WOMEN + MEN, 2)
    first, second = draw.sample(names, 2)
    place, thing = draw.choice(["shops", "park", "school", "office"]), draw.choice(["bag", "ball", "book", "ring"])
    text = draw.choice(
        [
            f"When {first} and {second} went to the {place}, {{}} gave the {thing} to",
            f"Then, {first} and {second} had a long day at the {place}. {{}} handed a {thing} to",
        ]
    )
    return text.format(giver), text.format(receiver), f" {receiver}", f" {giver}"


def greater_than(draw):
    event, century = draw.choice(["war", "siege", "journey", "dynasty"]), draw.choice([12, 13, 14, 15, 17])
    year = draw.randrange(32, 68)
    text = f"The {event} lasted from the year {century}{{}} to the year {century}"
    return text.format(year), text.format("01"), str(year + 12), str(year - 18)


def gendered_pronoun(draw):
    text = draw.choice(["So {} is a really great friend, isn't", "Well, {} is such a fine singer, isn't"])
    sides = [(draw.choice(WOMEN), " she"), (draw.choice(MEN), " he")]
    (name, pronoun), (other_name, other_pronoun) = draw.sample(sides, 2)
    return text.format(name), text.format(other_name), pronoun, other_pronoun


def agreement(draw):
    noun, place = draw.choice(NOUNS), draw.choice(["near the table", "behind the old house", "in the room"])
    (subject, verb), (other_subject, other_verb) = draw.sample([(noun, " is"), (noun + "s", " are")], 2)
    return f"The {subject} {place}", f"The {other_subject} {place}", verb, other_verb


def acronym(draw):
    first, second, third, other = draw.sample(WORDS, 4)
    text = f"The {first} {second} {{}} ({first[0]}{second[0]}"
    return text.format(third), text.format(other), third[0], other[0]


def next_number(draw):
    things, (start, other) = draw.sample(["Van", "Hat", "Ring", "Desk", "Oil"], 5), draw.sample(range(1, 6), 2)

    def counting_from(first):
        return "".join(f"{thing} done in {first + i}. " for i, thing in enumerate(things[:3])) + f"{things[3]} done in"

    return counting_from(start), counting_from(other), f" {start + 3}", f" {other + 3}"


class Task(NamedTuple):
    name: str
    pair: Callable  # a random generator -> prompt, baseline, target, versus
    published: str  # GPT-2's heads


TASKS = [
    Task(
        "indirect objects",
        indirect_object,
        "0.1 0.10 3.0 2.2 4.11 5.5 5.8 5.9 6.9 7.3 7.9 8.6 8.10 9.6 9.9 10.0 10.7 11.10 "
        "9.0 9.7 10.1 10.2 10.6 10.10 11.2 11.9",
    ),
    Task("greater-than", greater_than, "0.1 0.3 0.5 5.5 6.1 6.9 7.10 8.11 9.1"),
    Task("gendered pronouns", gendered_pronoun, "0.4 1.4 2.6 4.3 6.0 9.7 10.9 11.8"),
    Task("subject-verb agreement", agreement, "0.4 0.8 1.0 1.1 2.1 2.6 6.0 9.4 10.0 11.4 11.6 11.7"),
    Task("acronyms", acronym, "1.0 2.2 4.11 5.8 8.11 9.9 10.10 11.4"),
    Task("next number", next_number, ""),
]


def checked_run(model, task):
    draw = random.Random(0)
    prompt, baseline, target, versus = map(list, zip(*(task.pair(draw) for _ in range(PAIRS)), strict=True))
    return pa.trace(model, prompt, target, versus, baseline, bos=True)


def figures(explanation, published):
    """The published heads found, and as shares of the effect: the eight routes, no group, and the largest gap.
    Then the verdict."""
    members = {member for group in explanation.groups for member in group.members}
    gaps = [abs(route.value - route.patched) for route in explanation.routes if route.patched is not None]
    return [
        f"{len(members & set(published))} of {len(published)}" if published else "",
        f"{explanation.total:+.2f}",
        f"{sum(route.share or 0 for route in explanation.routes):.0%}",
        f"{abs(explanation.ungrouped / explanation.total):.0%}",
        f"{max(gaps) / abs(explanation.total):.2f}" if gaps else "",
        explanation.verdict,
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument(
        "--no-check", action="store_true", help="leave out patching the routes, which is most of the work"
    )
    parser.add_argument("--show", action="store_true", help="print each explanation too")
    options = parser.parse_args()
    print("| Model | Task | Published heads found | Effect | Eight routes | In no group | Largest gap | Verdict |")
    print("|---|---|---|---|---|---|---|---|")
    for name in options.models:
        model = pa.load(name)
        for task in TASKS:
            run = checked_run(model, task)
            wins = pa.nodes(run, top=1).to_dict()["behaviour"]["wins"]
            cells = ["", f"right in {wins} of {PAIRS}", "", "", "", ""]
            if wins >= LEAST_WINS * PAIRS:
                explanation = pa.explain(run, check=not options.no_check)
                cells = figures(explanation, task.published.split() if name == "gpt2" else [])
                if options.show:
                    print(explanation)
            print(f"| {' | '.join([name.rpartition('/')[2], task.name, *cells])} |", flush=True)


if __name__ == "__main__":
    main()
