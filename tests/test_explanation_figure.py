import itertools
import random
import xml.etree.ElementTree as ET

import drawings
import pytest

from pathalg.rendering.graphviz_files import laid_out
from pathalg.rendering.groups import Arrow, Box, draw

WORDS = "When John and Mary went to the shops , John gave the bag to"
TOKENS = ["<|endoftext|>", *(word if word == "," else f" {word}" for word in WORDS.split())]
BASELINE = [*TOKENS[:10], " Mary", *TOKENS[11:]]
OUTPUT = 'logit of " Mary" less that of " John"'


def indirect_objects():
    boxes = [
        Box("A", "MLPs", ["m0", "m1", "m2", "m3", "m5", "m7"], 10, 2.0, True, 1),
        Box("B", "induction", ["5.5", "3.0", "6.9", "0.1", "1.5"], 10, 3.0, False, 1),
        Box("C", "values", ["8.10", "8.6", "7.9", "7.3", "9.7", "11.10"], 14, 8.3, False, 1),
        Box("D", "queries, for", ["9.9", "10.6", "10.0", "10.10"], 14, 9.7, False, 1),
        Box("E", "MLPs", ["m9", "m10", "m11"], 14, 10.0, True, 1),
        Box("F", "queries, against", ["10.7", "11.10", "9.6"], 14, 10.1, False, -1),
    ]
    arrows = [(None, "A", "", 0.98), ("A", "B", "q", 0.45), ("A", "C", "v", 0.53), ("B", "C", "v", 0.45)]
    arrows += [("C", "D", "q", 0.62), ("C", None, "", 0.56), ("D", None, "", 0.82), ("D", "F", "q", -0.3)]
    arrows += [("C", "F", "q", -0.2), ("F", None, "", -0.5), ("D", "E", "", 0.1), ("E", None, "", 0.1)]
    return boxes, [Arrow(*arrow) for arrow in arrows]


def made_up(count, positions, n_arrows):
    """A chain, arrows that skip along it, and one that runs against depth."""
    chance, names = random.Random(count), [None, *"ABCDEFGHIJ"[:count], None]
    boxes = [
        Box(name, "values", [f"{i}.{h}" for h in range(1 + i)], positions[i * len(positions) // count], i, i == 0, 1)
        for i, name in enumerate(names[1:-1])
    ]
    pairs = [*itertools.pairwise(names), ("C", "B")]
    skips = [(names[a], names[b]) for a in range(count) for b in range(a + 2, min(a + 5, count + 2))]
    pairs += chance.sample(skips, n_arrows - len(pairs))
    return boxes, [Arrow(*pair, chance.choice("qkv") if pair[1] else "", chance.uniform(-0.3, 0.9)) for pair in pairs]


SHAPES = {
    "indirect objects": indirect_objects(),
    "one token": made_up(4, [14], 9),
    "three columns": made_up(6, [10, 11, 14], 12),
    "ten boxes": made_up(10, [10, 14, 14, None], 20),
}


def figure(boxes, arrows):
    changed = [min(box.position for box in boxes if box.position)]
    baseline = [" Mary" if i in changed else token for i, token in enumerate(TOKENS)]
    return draw(boxes, arrows, TOKENS, changed, baseline, OUTPUT, ["gpt2: an effect of +6.54"])


@pytest.mark.parametrize("shape", SHAPES)
def test_no_edge_or_label_is_behind_a_box_or_another_label(shape):
    boxes, arrows = SHAPES[shape]
    drawn = drawings.Drawn(figure(boxes, arrows))
    nodes = [box for name, box in drawn.boxes.items() if not name.startswith("band")]
    assert (len(drawn.curves), len(drawn.labels)) == (len(arrows), len(arrows))
    assert drawn.hidden(nodes) == []
    assert not any(drawings.overlap(*pair) for pair in itertools.combinations([*nodes, *drawn.labels.values()], 2))


def test_the_indirect_object_circuit_has_no_crossing_and_fits_a_column():
    drawn = drawings.Drawn(figure(*indirect_objects()))
    assert drawn.crossings() == 0
    assert 13 * (8.5 / 2.54 * 72) / drawn.width >= 6.5  # the letters' size in points, at 8.5 cm
    for name, token in [("g0", "John"), ("g1", "John"), ("g2", "to"), ("g5", "to")]:
        left, _, right, _ = drawn.boxes[name]
        assert (left + right) / 2 == pytest.approx(drawn.text_x[token], abs=25)


def test_ids_lead_to_the_boxes_and_arrows_given():
    boxes = [Box("<b>]", "\\N", ["m10.2326"], 1, 9, True, -1), Box("A", "", ["0.1"], None, 0, False, 1)]
    arrows = [Arrow("A", "A", "k", 0.05), Arrow("A", "<b>]", "", -0.254), Arrow(None, "A", "v", 0.004)]
    svg = ET.fromstring(laid_out(draw(boxes, arrows, ["]", "caf", "\\xc3", "\\xa9"], [0], None, "]", []), "svg"))
    texts = {g.get("id"): [text.text for text in g.findall(".//{*}text")] for g in svg.findall(".//{*}g")}
    assert texts["g0"] == ["<b>]", "\\N", "m10.2326"]
    assert texts["g1"][:2] == ["A", "0.1"]
    assert "k +5%" in texts["g1"][2]
    assert [texts[name][0].replace("&#45;", "-") for name in ("a1", "a2")] == ["−25%", "v +0.4%"]


def test_an_unequal_pair_is_drawn_over_the_prompt_as_it_was_typed():
    tokens = ["Of", " France", " France", "?", " France", " France", " is"]
    baseline = ["Of", " New", " Zealand", "?", " New", " Zealand", " is"]
    boxes, arrows = [Box("A", "", ["m0"], 2, 0, True, 1)], [Arrow(None, "A", "", 1), Arrow("A", None, "", 1)]
    svg = ET.fromstring(laid_out(draw(boxes, arrows, tokens, [1, 2, 4, 5], baseline, "x", [], [[2, 5], []]), "svg"))
    texts = {g.findtext("{*}title"): [text.text for text in g.findall("{*}text")] for g in svg.findall(".//{*}g")}
    assert texts["input"] == ['"France",', 'not "New Zealand"', "(at 2 places)"]
    assert [texts[f"t{i}"] for i in range(4)] == [["Of"], ["France"], ["? France"], ["is"]]
