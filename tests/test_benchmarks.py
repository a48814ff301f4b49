"""Benchmarks reach into the package, and are seldom run, so a renaming could break one unnoticed."""

import runpy

import pytest
from conftest import ROOT

import pathalg as pa


@pytest.fixture
def script(monkeypatch):
    """The names that a benchmark defines."""
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    monkeypatch.setattr("torch.set_num_threads", lambda _: None)
    return lambda name: runpy.run_path(str(ROOT / "benchmarks" / name))


def test_the_rival_edge_scores_add_up_to_the_effect_given_enough_steps(script):
    """Integrated gradients are complete: the edges out of the input carry the whole change."""
    benchmark = script("faithfulness.py")
    run = pa.trace("two-layer", **script("speed.py")["repeats"](2))
    table, _ = benchmark["score_edges"](run)
    benchmark["integrated_gradients"].__globals__["STEPS"] = 100
    assert float(benchmark["integrated_gradients"](run, table)[0].sum()) == pytest.approx(run.output, rel=0.05)


def test_the_large_model_is_written_whole(script, tmp_path):
    benchmark = script("large.py")
    benchmark["CONFIG"].update(hidden_size=64, intermediate_size=8, num_hidden_layers=1, vocab_size=200)
    benchmark["write"](tmp_path)
    assert pa.rank(pa.trace(tmp_path, [1, 2, 3], 5, 6, [1, 4, 3]), top=1).complete
