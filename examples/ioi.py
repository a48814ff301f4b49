"""Find GPT-2's indirect-object circuit, and compare it with the heads of Wang et al. 2022.

After "When John and Mary went to the shops, John gave the bag to", GPT-2 says " Mary". In each baseline the other name
is repeated. Paths and edges are chosen on some pairs, and tested by patching on others.
"""

import argparse
import random

import pathalg as pa

NAMES = ["John", "Mary", "Tom", "James", "Dan", "Paul", "Martin", "Amy", "Anna", "David", "Sarah", "Kate"]
PUBLISHED = {
    "name mover": "9.6,9.9,10.0",
    "negative mover": "10.7,11.10",
    "backup mover": "9.0,9.7,10.1,10.2,10.6,10.10,11.2,11.9",
    "S-inhibition": "7.3,7.9,8.6,8.10",
    "induction": "5.5,5.8,5.9,6.9",
    "duplicate token": "0.1,0.10,3.0",
    "previous token": "2.2,4.11",
}


def pairs(count, seed):
    draw, rows = random.Random(seed), []
    for _ in range(count):
        receiver, giver = names = draw.sample(NAMES, 2)
        place, thing = draw.choice(["shops", "park", "school"]), draw.choice(["bag", "ball", "book"])
        text = f"When {' and '.join(draw.sample(names, 2))} went to the {place}, {{}} gave the {thing} to"
        pair = {"prompt": text.format(giver), "baseline": text.format(receiver)}
        rows.append(pair | {"target": f" {receiver}", "versus": f" {giver}"})
    return rows


def main(model, searched, tested, random_sets=10):
    run = pa.trace(model, data=pairs(searched, seed=0))
    held_out = pa.trace(model, data=pairs(tested, seed=1))

    # A patch takes a path away, so its effect should have the opposite sign to the path's value.
    ranking = pa.rank(run, top=10)
    pa.render(ranking, "ioi-paths.svg", names=PUBLISHED)
    for row in ranking[:5]:
        effect = pa.patch(held_out, row.path).effect
        print(f"{row.value:+.3f} ± {row.standard_error:.3f}  patched {effect:+.3f}  {row.path}")

    circuit = pa.circuit(run, edges=300)
    found = {edge["to"] for edge in circuit.records() if edge["port"]}
    print(f"{circuit.pattern} and {len(found)} heads, faithfulness {circuit.faithfulness(held_out):.3f}")
    for group, heads in PUBLISHED.items():
        missing = [head for head in heads.split(",") if head not in found]
        print(f"{group}: missing {' '.join(missing) or 'none'}")

    # The published heads themselves, on the held-out pairs.
    verification = pa.verify(held_out, PUBLISHED, random=random_sets)
    pa.render(verification, "ioi-verified.png")
    print(verification)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=100, help="to search on")
    parser.add_argument("--held-out", type=int, default=30, help="pairs to test on")
    options = parser.parse_args()
    main(pa.load("gpt2"), options.pairs, options.held_out)
