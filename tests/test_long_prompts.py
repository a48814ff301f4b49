"""Attention is worked out a band of queries at a time. Bands of three make a short prompt take a long one's course."""

import gc
import weakref

import pytest
import tiny

import pathalg as pa
from pathalg.engine.batch import Batch

PAIRS = {
    "equal": ([5, 9, 3, 7, 1, 4, 8, 2], [5, 9, 6, 7, 1, 3, 8, 2]),
    "unequal": ([5, 9, 3, 7, 1, 4, 8, 2], [5, 6, 7, 1, 4, 8, 2]),
}


@pytest.fixture
def narrow_bands(monkeypatch):
    def narrow():
        for name, size in {"BAND": 3, "FUSED_BAND": 2, "MAX_SCORES": 100}.items():
            monkeypatch.setattr(f"pathalg.layers.patterns.{name}", size)
        monkeypatch.setattr("pathalg.analyses.explanation.survey.LAST_POSITIONS", 0)
        monkeypatch.setattr("pathalg.layers.mlp.VECTORS_AT_ONCE", 1)

    return narrow


def figures(run):
    ranking, nodes = pa.rank(run, top=10, positions=True), pa.nodes(run, positions=True).nodes
    found = {str(row.path): row.value for row in ranking} | {f"through {n['node']}": n["value"] for n in nodes}
    if run.rule == "contrast":
        found |= {route["pattern"]: route["value"] for route in pa.explain(run).to_dict()["routes"]}
    return found | {"output": run.output, "patch": pa.patch(run, "... 0.0 ...").effect}


@pytest.mark.parametrize(("pair", "rule"), [("equal", "frozen"), ("equal", "contrast"), ("unequal", "contrast")])
@pytest.mark.parametrize("name", ["gpt2", "gemma2/narrow"])
def test_no_figure_depends_on_the_bands(name, pair, rule, narrow_bands):
    prompt, baseline = PAIRS[pair]
    whole = figures(pa.trace(tiny.model(name), prompt, 3, 4, baseline, rule=rule))
    narrow_bands()
    assert figures(pa.trace(tiny.model(name), prompt, 3, 4, baseline, rule=rule)) == pytest.approx(whole, abs=1e-10)


@pytest.mark.parametrize(("pair", "rule"), [("equal", "gate"), ("unequal", "contrast")])
def test_no_figure_depends_on_whether_layers_are_run_again(pair, rule, monkeypatch):
    def everything():
        run = pa.trace(tiny.model("gpt2"), PAIRS[pair][0], 3, 4, PAIRS[pair][1], rule=rule)
        neurons = {node["node"]: node["value"] for node in pa.nodes(run, top=5, split="m0").nodes}
        proven = pa.rank(run, top=1, prove=True)[0].value
        return (
            figures(run) | neurons | {"proven": proven, "restored": pa.patch(run, "... 0.0 ...", restore=True).effect}
        )

    kept = everything()
    monkeypatch.setattr("pathalg.engine.executor.Executor._kept_by", lambda *_: (0, 4))
    assert everything() == pytest.approx(kept, abs=1e-10)


def test_a_row_whose_maps_would_pass_the_budget_keeps_only_the_inputs_of_its_layers():
    prompt, baseline = PAIRS["equal"]
    roomy, tight = (pa.trace(tiny.model("gpt2"), prompt, 3, 4, baseline, memory=size) for size in (4, 1e-5))
    assert [next(run.executor.batches()).rebuilds for run in (roomy, tight)] == [0, 4]
    assert pa.evaluate(tight, "through 0.0") == pytest.approx(pa.evaluate(roomy, "through 0.0"))


def test_an_explanation_of_many_batches_holds_only_those_that_the_budget_has_room_for(monkeypatch):
    made, alive, build = [], [], Batch.__init__

    def counted(batch, *arguments):
        gc.collect()
        alive.append(sum(one() is not None for one in made))
        made.append(weakref.ref(batch))
        build(batch, *arguments)

    monkeypatch.setattr(Batch, "__init__", counted)
    prompt, baseline = PAIRS["equal"]
    pa.explain(pa.trace(tiny.model("gpt2"), [prompt] * 5, [3, 5, 6, 7, 8], 4, [baseline] * 5, memory=1e-4), groups=1)
    assert len(made) > 10
    assert max(alive) <= 2  # the first, which is always kept, and the one just worked on
