"""A prompt and a baseline of different lengths, against transformers and against an oracle for every path."""

import random
from collections import defaultdict
from functools import cache

import pandas as pd
import pytest
import slow
import tiny
import torch
import transformers
from conftest import DATA, hub_model
from oracle import Oracle

import pathalg as pa

pytestmark = pytest.mark.filterwarnings("ignore:.*(so it is 0|some rows lack|almost no tokens)")

# Each pair is given slot by slot, as (token, position id).
ALIGNED = {
    "insertion": ("5:0 9:1 3:2 7:3 2:4", "5:0 9:1 9:1 7:2 2:3"),
    "deletion": ("5:0 5:0 5:0 7:1 2:2", "5:0 9:1 3:2 7:3 2:4"),
    "longer span": ("5:0 9:1 3:2 4:3 7:4 2:5", "5:0 8:1 8:1 6:2 7:3 2:4"),
    "two spans": ("5:0 9:1 3:2 7:3 4:4 4:4 4:4 2:5", "5:0 8:1 8:1 7:2 1:3 6:4 11:5 2:6"),
    "start": ("9:0 3:1 7:2 2:3", "7:0 7:0 7:0 2:1"),
    "end": ("5:0 9:1 3:2 7:3", "5:0 9:1 9:1 9:1"),
    "equal": ("5:0 9:1 3:2 7:3 2:4", "5:0 8:1 3:2 7:3 2:4"),
}
ENUMERATED = {
    "gpt2": ("start", "equal"),
    "gpt_neox": ("end",),
    "gemma2/narrow": ("two spans",),
    "qwen3/narrow": ("insertion",),
    "olmo2/narrow": ("longer span",),
    "mistral/narrow": ("deletion", "equal"),
}


def slots(case):
    return [[tuple(map(int, slot.split(":"))) for slot in run.split()] for run in ALIGNED[case]]


def pair(case):
    return [list({at: token for token, at in run}.values()) for run in slots(case)]


def random_pairs(seed, count=5):
    """Up to three spans are inserted, deleted or replaced anywhere."""
    rng, pairs = random.Random(seed), []
    while len(pairs) < count:
        prompt = rng.sample(range(1, 20), rng.randint(3, 9))
        other = list(prompt)
        for _ in range(rng.randint(1, 3)):
            at = rng.randint(0, len(other))
            other[at : at + rng.randint(0, 2)] = rng.choices(range(1, 20), k=rng.randint(0, 2))
        if other and len(other) != len(prompt):
            pairs.append([prompt, other])
    return pairs


def traced(model, pairs, **options):
    return pa.trace(model, [a for a, _ in pairs], 3, 4, [b for _, b in pairs], **options)


def differences(name, sequences):
    return torch.stack([tiny.logits(name, ids)[-1, 3:5] for ids in sequences]) @ torch.tensor([1.0, -1.0])


def column(rows, name):
    return [row[name] for row in rows]


@pytest.mark.parametrize("case", [case for case in ALIGNED if case != "equal"])
def test_the_alignment_is_shown(case):
    run = traced(tiny.model("gpt2"), [pair(case)])
    shown = pa.evaluate(run, by="source").to_dict()
    assert list(shown["alignment"].values()) == [[at for _, at in each] for each in slots(case)]
    assert shown["pos"] == pytest.approx(shown["groups"]["pos"])
    assert "repeats a token at" in str(run)
    assert f"({shown['pos'] / run.output:.0%} of the effect)" in str(run)


@pytest.mark.parametrize("name", tiny.CONFIGS)
def test_paths_add_up_and_patching_all_gives_the_baseline(name):
    pairs = [*map(pair, ALIGNED), *random_pairs(name)]
    clean, other = (differences(name, side) for side in zip(*pairs, strict=True))
    run = traced(tiny.model(name), pairs)
    assert column(pa.evaluate(run, by="row").by_row, "value") == pytest.approx((clean - other).tolist(), abs=1e-4)
    for everything in ("...", pa.circuit(run, edges=10**6)):
        assert column(pa.patch(run, everything).by_row, "patched") == pytest.approx(other.tolist(), abs=1e-4)
    halves = pa.patch(run, "through 0.1"), pa.patch(run, "avoiding 0.1", restore=True)
    assert halves[0].patched == pytest.approx(halves[1].patched, abs=1e-9)
    assert column(pa.patch(run, "...", restore=True).by_row, "patched") == pytest.approx(clean.tolist(), abs=1e-4)


@pytest.mark.parametrize(("name", "memory"), [("gpt_neo", 1e-4), ("mistral/narrow", 4), ("shortformer", 4)])
def test_rows_together_equal_each_alone(name, memory):
    model = tiny.load_lens(positional_embedding_type=name) if name == "shortformer" else tiny.model(name)
    pairs = [pair("equal"), pair("start"), *random_pairs(name, 1)]
    together, alone = traced(model, pairs, memory=memory), [traced(model, [each]) for each in pairs]
    plain = [[pa.trace(model, ids, 3, 4).output for ids in each] for each in pairs]
    assert [pa.evaluate(run) for run in alone] == pytest.approx([a - b for a, b in plain], abs=1e-9)
    assert column(pa.patch(together).by_row, "patched") == pytest.approx([b for _, b in plain], abs=1e-9)
    for pattern in ("through 0.1:k", "tok ... 1.0@-1 ...", "... head@changed ..."):
        found = column(pa.evaluate(together, pattern, by="row").by_row, "value")
        assert found == pytest.approx([pa.evaluate(run, pattern) for run in alone], abs=1e-9)
        found = column(pa.patch(together, pattern).by_row, "effect")
        assert found == pytest.approx([pa.patch(run, pattern).effect for run in alone], abs=1e-9)


@cache
def enumerated(name):
    """A run, and the oracle's mean value for every path."""
    means, cases = defaultdict(float), ENUMERATED[name]
    for case in cases:
        for path, value in Oracle(tiny.oracle(name), slots(case), 3, 4).values().items():
            means[path] += value / len(cases)
    return traced(tiny.model(name), list(map(pair, cases))), dict(means)


def largest(values, k):
    return sorted((value for value in values.values() if abs(value) > 1e-9), key=abs, reverse=True)[:k]


@pytest.mark.parametrize("name", ENUMERATED)
def test_a_ranking_equals_the_oracles(name):
    run, values = enumerated(name)
    for pattern, start, prove in (("...", "", False), ("...", "", True), ("pos ...", "pos", True)):
        ranking = pa.rank(run, pattern, 12, prove=prove)
        inside = {path: value for path, value in values.items() if path.startswith(start)}
        assert [row.value for row in ranking] == pytest.approx(largest(inside, 12), abs=1e-6)
        assert [row.value for row in ranking] == pytest.approx([values[str(r.path)] for r in ranking], abs=1e-6)
        assert ranking.proven == prove


@pytest.mark.parametrize(("name", "positions"), [("gpt2", "numbered"), ("mistral/narrow", "named")])
def test_a_paths_positions_add_up_to_the_oracles_value(name, positions):
    run, values = enumerated(name)
    pattern, values = "avoiding m0,1.0", {p: v for p, v in values.items() if "m0" not in p and "1.0" not in p}
    whole, sums = pa.rank(run, pattern, 100_000, positions=positions), defaultdict(float)
    for row in whole:
        sums[" ".join(word.partition("@")[0] for word in str(row.path).split())] += row.value
    assert {path: sums[path] for path in values} == pytest.approx(values, abs=1e-6)
    for prove in (False, True):
        top = pa.rank(run, pattern, 6, positions=positions, prove=prove)
        assert [row.value for row in top] == pytest.approx([row.value for row in whole[:6]], abs=1e-9)
    assert [pa.evaluate(run, str(row.path)) for row in top] == pytest.approx([row.value for row in top], abs=1e-9)


@pytest.mark.parametrize("name", [*(name for name in tiny.CONFIGS if name not in ENUMERATED), "shortformer"])
def test_other_families_rank_an_unequal_pair_as_enumeration_does(name):
    model = tiny.load_lens(positional_embedding_type=name) if name == "shortformer" else tiny.model(name)
    run = traced(model, [pair("two spans")])
    values, ranking = slow.values(model, run), pa.rank(run, top=10, prove=True)
    assert [row.value for row in ranking] == pytest.approx(largest(values, 10), abs=1e-9)
    assert [row.value for row in ranking] == pytest.approx([values[row.path] for row in ranking], abs=1e-9)


def hops(path):
    words = path.split()
    readers = [tuple(word.partition(":")[::2]) for word in (*words[1:], "logits")]
    return list(zip((word.partition(":")[0] for word in words), readers, strict=True))


@pytest.mark.parametrize("name", ["gpt2", "gpt_neox", "mistral/narrow"])
def test_edges_nodes_and_groups_equal_sums_of_the_oracles_paths(name):
    run, values = enumerated(name)

    def total(condition):
        return pytest.approx(sum(value for path, value in values.items() if condition(path)), abs=1e-6)

    for a, b, port, score in pa.edges(run).edges(keys=True, data="score"):
        assert score == total(lambda path, hop=(a, (b, port)): hop in hops(path))
    for node in pa.nodes(run).nodes:
        assert node["value"] == total(lambda path, word=node["node"]: word in path.split())
    keys = {
        "order": lambda path: str(path.count(":")),
        "source": lambda path: path.split()[0],
        "last": lambda path: hops(path)[-1][0],
    }
    for by, key in keys.items():
        for group, value in pa.evaluate(run, by=by).groups.items():
            assert value == total(lambda path, key=key, group=group: key(path) == group)
    assert sum(pa.evaluate(run, by="token").groups.values()) == total(bool)


@pytest.mark.parametrize("name", ["gpt2", "mistral/narrow"])
def test_a_circuit_and_its_file_hold_the_same_paths(name, tmp_path):
    run, values = enumerated(name)
    circuit = pa.circuit(run, edges=20)
    circuit.save(tmp_path / "a.json")
    kept = {(edge["from"], (edge["to"], edge["port"])) for edge in circuit.edges}
    inside = [path for path in values if kept.issuperset(hops(path.replace("pos", "tok")))]
    assert sorted(map(str, circuit)) == sorted(inside)
    for paths in (circuit, tmp_path / "a.json"):
        assert pa.evaluate(run, paths) == pytest.approx(sum(map(values.get, inside)), abs=1e-6)
        assert pa.patch(run, paths).patched == pytest.approx(pa.patch(run, inside).patched, abs=1e-9)
    top = pa.circuit(run, paths=5)
    assert top.value == pytest.approx(sum(largest(values, 5)), abs=1e-6)
    assert pa.circuit(run, refine=True).curve().points[-1].faithfulness == pytest.approx(1)


@pytest.mark.parametrize(
    ("name", "case", "rule"), [("gpt2", "deletion", "frozen"), ("mistral/narrow", "two spans", "gate")]
)
def test_a_baseline_does_not_change_a_rule_that_has_no_use_for_it(name, case, rule):
    run, plain = (
        traced(tiny.model(name), [pair(case)], rule=rule),
        pa.trace(tiny.model(name), pair(case)[0], 3, 4, rule=rule),
    )
    ranking = pa.rank(run, top=8, check=True)
    assert {row.path: row.value for row in ranking} == pytest.approx({r.path: r.value for r in pa.rank(plain, top=8)})
    assert pa.patch(run).patched == pytest.approx(float(differences(name, pair(case))[1]), abs=1e-4)


# The slots of each name, in the pairs above.
NAMED = {
    "insertion": {"changed": [2], "after": [3], "between": []},
    "two spans": {"changed": [1, 2, 4, 5, 6], "after": [3], "between": []},
    "end": {"changed": [2, 3], "after": [], "between": []},
    "equal": {"changed": [1], "after": [2], "between": [3]},
}


@pytest.mark.parametrize("name", ["changed", "after", "between"])
@pytest.mark.parametrize(
    ("pattern", "word"),
    [("{} ...", "tok"), ("through {}", "m0"), ("avoiding {}", "0._"), ("... {} 1._:v ...", "0.1:q")],
)
def test_a_named_position_is_each_rows_own_numbers(pattern, word, name):
    model = tiny.model("gpt2")
    run, named = traced(model, list(map(pair, NAMED))), pattern.format(f"{word}@{name}")
    sums, patches = pa.evaluate(run, named, by="row").by_row, pa.patch(run, named).by_row
    for case, summed, patched in zip(NAMED, sums, patches, strict=True):
        alone, words = traced(model, [pair(case)]), ",".join(f"{word}@{at}" for at in NAMED[case][name])
        if words or "avoiding" in pattern:
            numbered = pattern.format(words) if words else "..."
            expected = pa.evaluate(alone, numbered), pa.patch(alone, numbered).effect
        else:
            expected = 0, 0
        assert (summed["value"], patched["effect"]) == pytest.approx(expected, abs=1e-9)


def test_the_command_names_positions_in_rows_of_mixed_lengths(cli, tmp_path):
    (tmp_path / "a.csv").write_text("prompt,baseline,target\nA B C D A,E B C D A,B\nF G H A B C G,F D E H A B C G,H\n")
    status, text, _ = cli("rank", "induction", "--data", "a.csv", "--positions", "--top", "1")
    assert (status, "tok@changed 0.0:v@after 1.0:k@-1" in text) == (0, True)
    status, text, _ = cli("rank", "induction", "--data", "a.csv", "--numbered-positions", "--top", "1")
    assert (status, "tok@-" in text) == (0, True)


def test_a_position_that_could_be_a_slot_or_a_token_is_refused():
    prompt, other = pair("deletion")
    with pytest.raises(pa.PathalgError, match=r'ambiguous.*own token 1, "<7>"'):
        pa.trace(tiny.model("gpt2"), prompt, 3, 4, other, position=3)
    run = pa.trace(tiny.model("gpt2"), prompt, 3, 4, other, position=-2)
    clean, baseline = differences("gpt2", [prompt[:2], other[:4]])
    assert pa.evaluate(run) == pytest.approx(float(clean - baseline), abs=1e-4)


def test_a_pair_with_almost_nothing_in_common_is_warned_of():
    with pytest.warns(pa.PathalgWarning, match="almost no tokens in common"):
        pa.trace(tiny.model("gpt2"), [1, 2, 3, 4, 5], 3, 4, [6, 7, 8, 9])


CAPITAL = "The capital of New Zealand is the city of", " Wellington", " Paris", "The capital of France is the city of"
REVIEW = "The movie was not good. Overall it was", " bad", " great", "The movie was good. Overall it was"


@pytest.mark.xdist_group("hub")
@pytest.mark.parametrize(
    ("model", "question", "figures"),
    [
        ("gpt2", CAPITAL, (15.5209, 15.0681, 0.4528)),
        ("gpt2", REVIEW, (4.1458, 3.3861, 0.7597)),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", CAPITAL, (26.4974, 26.1210, 0.3764)),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", REVIEW, (2.0648, 1.5901, 0.4747)),
    ],
)
def test_real_models_give_a_separate_prototypes_figures(model, question, figures):
    run = pa.trace(hub_model(model), *question, bos=True)
    assert [pa.evaluate(run, paths) for paths in ("...", "tok ...", "pos ...")] == pytest.approx(figures, abs=1e-3)


@pytest.mark.xdist_group("hub")
def test_a_file_with_some_unequal_rows_keeps_them_all():
    name, file = "EleutherAI/pythia-70m", DATA / "prompts" / "some-unequal.csv"
    run = pa.trace(hub_model(name), data=file, dtype="float64")
    oracle = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float64, attn_implementation="sdpa")
    encode, expected = transformers.AutoTokenizer.from_pretrained(name).encode, []
    for prompt, baseline, target, versus in pd.read_csv(file).itertuples(index=False):
        a, b = (oracle(torch.tensor([[0, *encode(text)]])).logits[0, -1].detach() for text in (prompt, baseline))
        expected.append(float((a - b)[encode(target)] - (a - b)[encode(versus)]))
    assert column(pa.evaluate(run, by="row").by_row, "value") == pytest.approx(expected, abs=1e-3)
    assert len(expected) == 6
