"""Refined edge scores."""

import pytest
import tiny
import torch

import pathalg as pa
from pathalg.engine.replacements import Replacement
from pathalg.interventions import circuits
from pathalg.interventions.patch import conduct, keeping_edges


@pytest.mark.parametrize(
    ("name", "baseline", "measure"),
    [("gpt2", [5, 2, 7], "logit"), ("gemma2/narrow", [5, 2, 7], "prob"), ("gpt_neox", [5, 7], "logprob")],
)
def test_a_refined_score_is_the_mean_of_the_plain_one_and_of_finite_differences(name, baseline, measure, monkeypatch):
    monkeypatch.setattr(circuits, "REFINING_SHARES", (0.4, 0.8))
    run = pa.trace(tiny.model(name), [[5, 9, 3], [1, 2, 4]], 3, 4, [baseline, [6, 2, 4]], measure=measure)._inner
    table, plain = circuits.score_edges(run)
    edges = [tuple(edge) for edge in table.exists.nonzero().tolist()][::5]
    expected = torch.tensor([plain[edge] for edge in edges])
    for share in circuits.REFINING_SHARES:
        mask, nudged = table.highest(plain.abs(), int(share * table.exists.sum())).double(), []
        for edge in edges:
            for step in (1e-5, -1e-5):
                nudged.append(mask.clone())
                nudged[-1][edge] += step
        experiments = [keeping_edges(run, table, each, restore=True) for each in nudged]
        up, down = conduct(run, experiments, run.measure, Replacement()).patched.mean(1).view(-1, 2).T
        expected += (up - down) / 2e-5
    refined = circuits.refined(run, table, plain)
    assert [float(refined[edge]) for edge in edges] == pytest.approx((expected / 3).tolist(), abs=1e-6)


def test_refining_needs_a_baseline():
    with pytest.raises(pa.PathalgError, match="give a baseline"):
        pa.circuit(pa.trace(tiny.model("gpt2"), tiny.IDS, 3), refine=True)
