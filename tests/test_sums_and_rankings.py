from collections import defaultdict
from functools import cache

import pytest
import slow
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import pathalg as pa
from pathalg.engine.transitions import Transitions
from pathalg.paths.positions import Resolution
from pathalg.search import search
from pathalg.search.proof import Proof
from pathalg.search.sketch import Sketch

# Random patterns are often empty or zero.
pytestmark = pytest.mark.filterwarnings("ignore:.*(is empty|so it is 0)")

RULES = ["frozen", "gate", "contrast"]
IDS, OTHER = [5, 9, 3, 7], [5, 2, 3, 8]
ROWS = {
    "prompt": [IDS, [4, 6, 1, 2], [8, 8, 3, 1]],
    "baseline": [OTHER, [4, 6, 7, 2], [9, 8, 3, 1]],
    "target": [3, 5, 7],
}


@cache
def enumerated(name, rule, resolved=False, rows=False):
    model = tiny.model(name)
    run = pa.trace(model, **ROWS, rule=rule) if rows else pa.trace(model, IDS, 3, 4, OTHER, rule=rule)
    return run, slow.values(model, run, resolved)


def bounded(kind, run, resolved):
    batch, resolution = slow.first_batch(run), Resolution("number" if resolved else None, run.executor.templates)
    return kind(Transitions(run.everything, batch), batch.labels(resolution))


def assert_top(ranking, values, k):
    expected = sorted((v for v in values.values() if abs(v) > 1e-13), key=abs, reverse=True)[:k]
    assert [row.value for row in ranking] == pytest.approx(expected, abs=1e-9)
    assert all(row.value == pytest.approx(values[row.path], abs=1e-9) for row in ranking)
    assert ranking.total == pytest.approx(sum(values.values()), abs=1e-9)
    assert ranking.remainder == pytest.approx(sum(values.values()) - sum(expected), abs=1e-9)
    if ranking.proven:
        listed = {row.path for row in ranking}
        assert all(abs(value) <= ranking.bound + 1e-12 for path, value in values.items() if path not in listed)


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("name", tiny.NARROW)
@settings(max_examples=20)
@given(data=st.data())
def test_sums_groups_and_rankings_equal_enumeration(name, rule, data):
    pattern = data.draw(slow.patterns(rule, positions=data.draw(st.sampled_from([0, len(IDS)]))))
    run, resolved = enumerated(name, rule, resolved=True)
    inside = {path: value for path, value in resolved.items() if slow.matches(pattern, path)}
    assert pa.evaluate(run, pattern) == pytest.approx(sum(inside.values()), abs=1e-9)
    keys = {
        "order": lambda path: str(path.order),
        "source": lambda path: str(path.source),
        "last": lambda path: str(path.nodes[-1]),
        "token": lambda path: f"{path.positions[0]}: <{IDS[path.positions[0]]}>",
    }
    for by, key in keys.items():
        expected, groups = defaultdict(float), pa.evaluate(run, pattern, by=by).groups
        for path, value in inside.items():
            expected[key(path)] += value
        assert all(groups.get(k, 0) == pytest.approx(expected[k], abs=1e-9) for k in {*groups, *expected})
    positions, prove, k = data.draw(st.booleans()), data.draw(st.booleans()), data.draw(st.sampled_from([1, 5, 40]))
    if not positions and "@" not in pattern:
        inside = {path: value for path, value in enumerated(name, rule)[1].items() if slow.matches(pattern, path)}
    ranking = pa.rank(run, pattern, k, positions=positions, prove=prove)
    assert ranking.proven == prove
    assert_top(ranking, inside, k)


@pytest.mark.parametrize("prove", [False, True])
@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("name", [name for name in tiny.CONFIGS if "/" not in name] + ["gpt2/deep"])
def test_every_family_ranks_as_enumeration_does(name, rule, prove):
    run, values = enumerated(name, rule)
    assert_top(pa.rank(run, top=15, prove=prove), values, 15)


@pytest.mark.parametrize("prove", [False, True])
@pytest.mark.parametrize("positions", [False, True])
@pytest.mark.parametrize("rule", RULES)
def test_means_over_rows_do_not_depend_on_the_budget(rule, positions, prove):
    run, values = enumerated("gpt2", rule, positions, rows=True)
    tight = pa.trace(tiny.model("gpt2"), **ROWS, rule=rule, memory=6e-4)
    assert len(tight.executor.shares()) == 3
    for each in (run, tight):
        assert_top(pa.rank(each, top=12, positions=positions, prove=prove), values, 12)


@pytest.mark.parametrize("bounds", [Sketch, Proof])
def test_repeating_a_row_does_not_loosen_the_bounds(bounds):
    def size(rows):
        run = pa.trace(tiny.model("gpt2"), [IDS] * rows, 3, baseline=OTHER)
        return search.Search(bounded(bounds, run, False), slow.first_batch(run).covector[None], 10**9).size

    assert size(5) == pytest.approx(size(1))


def test_the_standard_error_is_that_of_the_rows_alone():
    model = tiny.model("gpt2")
    alone = [pa.trace(model, p, t, baseline=b) for p, b, t in zip(*ROWS.values(), strict=True)]
    for row in pa.rank(pa.trace(model, **ROWS), top=5):
        values = torch.tensor([pa.evaluate(run, row.path) for run in alone], dtype=torch.float64)
        assert (row.value, row.standard_error) == pytest.approx((float(values.mean()), float(values.std()) / 3**0.5))


def adversarial(kind, seed):
    """Heads that cancel in pairs, or that erase what they read."""
    state, config = tiny.lens(seed, n_layers=3, d_model=4, normalization_type=None)
    for layer in range(3):
        Q, K, V, W_O = (state[f"blocks.{layer}.attn.W_{name}"] for name in "QKVO")
        if kind == "cancel":
            Q[1], K[1], V[1], W_O[1] = Q[0], K[0], V[0], -W_O[0] * (1 + 1e-3)
        elif kind == "erase":
            Q[0], K[0], V[0], W_O[0] = 9 * torch.eye(4), 9 * torch.eye(4), torch.eye(4), -torch.eye(4) * (1 - 1e-3)
    return pa.load(state, config=config, dtype="float64")


@pytest.mark.parametrize("resolved", [False, True])
@pytest.mark.parametrize("rule", ["frozen", "contrast"])
@pytest.mark.parametrize("kind", ["random", "cancel", "erase"])
@pytest.mark.parametrize("seed", range(3))
def test_the_proofs_bound_is_never_below_a_path(seed, kind, rule, resolved):
    model = adversarial(kind, seed)
    run = pa.trace(model, IDS, 3, 4, OTHER, rule=rule)
    values, trace = slow.values(model, run, resolved), next(run.executor.batches())
    assert_top(pa.rank(run, top=10, positions=resolved, prove=True), values, 10)
    proof = bounded(Proof, run, resolved)
    maps, g = slow.step_maps(trace), trace.covector[None]
    suffixes, rounding = {(): (3, g)}, search.Search(proof, g, 10**9).floor  # no search lists anything smaller
    for step, apply in maps.items():  # autograd gives each step's transpose independently
        suffixes[step,] = step.node.layer, torch.func.vjp(apply, g)[1](g)[0]
    for suffix, (stage, covector) in suffixes.items():
        ending = [v for p, v in values.items() if p.steps[len(p.steps) - len(suffix) :] == suffix]
        bound = float(proof.of_suffixes(stage, torch.tensor([0]), covector)) / proof.margin
        assert max(bound, rounding) >= max(map(abs, ending), default=0)


@pytest.mark.parametrize("kind", ["cancel", "erase"])
def test_the_sketch_finds_paths_that_cancel(kind):
    model = adversarial(kind, 0)
    run = pa.trace(model, IDS, 3, 4, OTHER)
    assert_top(pa.rank(run, top=10), slow.values(model, run), 10)


def test_a_loose_proof_still_reaches_the_last_listed_path(monkeypatch):
    size = Proof.size
    monkeypatch.setattr(Proof, "size", lambda *arguments: size(*arguments) * 1e18)
    run, values = enumerated("gpt2", "contrast")
    ranking = pa.rank(run, top=5, prove=True)
    assert_top(ranking, values, 5)
    assert ranking.bound <= abs(ranking[-1].value) * (1 + 1e-9)


@pytest.mark.parametrize("positions", [False, True])
def test_a_float32_proof_survives_attention_that_underflows(positions):
    question = {
        "prompt": "She saw the green ship. It was a green",
        "baseline": "She saw the small ship. It was a green",
    }
    single, double = (pa.trace("two-layer", **question, dtype=dtype) for dtype in ("float32", "float64"))
    proven = pa.rank(single, top=50, positions=positions, prove=True)
    assert [row.path for row in proven] == [row.path for row in pa.rank(double, top=50, positions=positions)]


def test_heavy_cancelling_is_noted():
    assert "cancel heavily" in str(pa.rank(pa.trace(adversarial("cancel", 0), IDS, 3, measure="logit"), "order 1-3"))


def test_a_search_that_stops_early_says_so_and_claims_no_proof(monkeypatch):
    monkeypatch.setattr(search, "MAX_SUFFIX_STEPS", 5)
    with pytest.warns(pa.PathalgWarning, match="stopped early"):
        ranking = pa.rank(enumerated("gpt2", "contrast")[0], prove=True)
    assert not ranking.complete
    assert not ranking.proven


def test_a_proof_past_the_budget_is_refused_before_it_starts():
    with pytest.raises(pa.PathalgError, match="a proof needs about"):
        pa.rank(pa.trace(tiny.model("gpt2"), IDS, 3, memory=1e-5), prove=True)


def test_a_set_that_can_only_be_zero_is_warned_of():
    run = pa.trace(tiny.model("gpt2"), IDS, 3, baseline=[5, 2, 3, 7])
    with pytest.warns(pa.PathalgWarning, match=r"'\.\.\. m1'"):
        assert pa.evaluate(run, "m1") == 0
    with pytest.warns(pa.PathalgWarning, match="is empty"):
        assert len(pa.rank(run, "1.0 0.0")) == 0
    with pytest.raises(pa.PathalgError, match="no such position"):
        pa.evaluate(run, "1.0@4")


def test_lost_precision_is_reported(monkeypatch):
    monkeypatch.setattr("pathalg.layers.mlp.secant", lambda _, a, b: torch.ones_like(a))
    with pytest.warns(pa.PathalgWarning, match="precision falls short"):
        pa.evaluate(pa.trace(tiny.model("gpt2"), IDS, 3, baseline=OTHER), "through 0.0")


def test_no_tensor_is_made_off_the_models_device():
    """With the default device set to one that holds no data, a stray tensor would fail."""
    model = tiny.model("gemma2/narrow")
    expected = pa.rank(pa.trace(model, **ROWS), prove=True, check=True).records()
    with torch.device("meta"):
        assert pa.rank(pa.trace(model, **ROWS), prove=True, check=True).records() == expected


@pytest.mark.parametrize("positions", [False, True])
@pytest.mark.parametrize("rule", RULES)
def test_a_wide_models_proof_follows_the_last_suffixes_without_bounds(rule, positions, monkeypatch):
    monkeypatch.setattr("pathalg.search.proof.WIDE", 1)
    monkeypatch.setattr("pathalg.search.proof.FEW_SUFFIXES", 9 if positions else 6)
    monkeypatch.setattr("pathalg.search.proof.GRAM_BLOCK", 7)
    run, values = enumerated("gpt2", rule, positions)
    proof, threshold = bounded(Proof, run, positions), sorted(map(abs, values.values()))[-15] * 0.999999
    assert 1 < proof.bounded < len(run.graph.stages) - 1
    found = search.Search(proof, slow.first_batch(run).covector[None], 10**9).above(threshold).values
    assert found == pytest.approx({path: value for path, value in values.items() if abs(value) >= threshold})


@pytest.mark.parametrize("rule", RULES)
def test_trimmed_suffixes_still_give_exact_values(rule, monkeypatch):
    monkeypatch.setattr("pathalg.search.sketch.LONG_TAIL", 2)
    run = pa.trace(tiny.model("gpt2"), tiny.IDS, 3, 4, tiny.IDS[::-1], rule=rule)
    sketch, g = bounded(Sketch, run, False), torch.ones_like(slow.first_batch(run).covector)[None]
    g[..., :5, :] *= 1e-9
    assert sketch.trimmed(2, torch.tensor([0]), g, 1e-4)[0, 0].any(-1).tolist() == [False] * 5 + [True] * 5
    assert_top(pa.rank(run, top=15), slow.values(tiny.model("gpt2"), run), 15)


def test_the_threshold_falls_when_many_spare_paths_lie_just_under_it(monkeypatch):
    run = pa.trace(tiny.model("gpt2"), IDS, 3, 4)
    searcher = search.Search(bounded(Sketch, run, False), slow.first_batch(run).covector[None], 2**24)
    largest, tried = 0.21 * searcher.size, []

    def above(threshold, k):
        """Six paths tie, and some suffix is always dropped by a hair."""
        tried.append(threshold)
        assert len(tried) < 20
        searcher.missed = torch.tensor(threshold, dtype=torch.float64)
        return search.Found(dict.fromkeys(range(6), largest), threshold, searcher.floor, True, False)

    monkeypatch.setattr(searcher, "above", above)
    assert Sketch.near * searcher.largest(1).threshold <= largest < tried[0]


@pytest.mark.parametrize("kind", ["alike", "unlike the first batch", "one outlier"])
def test_means_over_many_batches_equal_enumeration(kind):
    ids = torch.randint(20, (2, 28, 4), generator=torch.Generator().manual_seed(0))
    if kind != "unlike the first batch":
        ids[:, :, 1:] = ids[:, :1, 1:]
    else:
        ids[:, :12] = ids[:, :1]
    if kind == "one outlier":
        ids[1, :, 1:], ids[:, :, 0] = ids[0, :, 1:], torch.tensor([[1], [2]])
        ids[1, 23] = (ids[0, 23] + 1) % 20
    model, question = tiny.model("gpt2"), {"prompt": ids[0], "baseline": ids[1], "target": 3, "versus": 4}
    alone = [slow.values(model, pa.trace(model, p, 3, 4, b)) for p, b in zip(*ids, strict=True)]
    means = {path: sum(values[path] for values in alone) / len(alone) for path in alone[0]}
    run = pa.trace(model, **question, memory=8e-3)
    assert len(run.executor.shares()) > 3
    for prove in (False, True):
        ranking = pa.rank(run, top=10, prove=prove)
        assert_top(ranking, means, 10)
    assert [row[str(ranking[0].path)] for row in ranking.by_row] == pytest.approx([v[ranking[0].path] for v in alone])
