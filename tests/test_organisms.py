"""The bundled models show the paper's findings, and their recipes run."""

import importlib
import runpy
import sys

import pytest
from conftest import ROOT

import pathalg as pa

WEIGHTS = ROOT / "models" / "weights"
HELD_OUT = WEIGHTS / "text" / "heldout.txt"


def test_loss_falls_with_depth(tmp_path):
    (tmp_path / "sample.txt").write_text("".join(HELD_OUT.read_text().splitlines(keepends=True)[::5]))
    zero, one, two = (pa.orders(f"{n}-layer", text=tmp_path / "sample.txt").model_loss for n in ("zero", "one", "two"))
    assert zero > one > two


def test_zero_layers_track_bigrams():
    result = pa.bigrams("zero-layer", " United")
    assert result.correlation > 0.9
    assert result.rows[0]["outputs"][0] == result.rows[0]["corpus"][0] == " States"


def test_one_layer_copies_but_cannot_do_induction():
    result = pa.heads("one-layer")
    assert sum(head["copying"] > 0.5 for head in result.heads) > len(result.heads) / 2
    assert result.repeat_loss > result.first_loss / 3
    assert [bool(row["bugs"]) for row in pa.trigrams("one-layer", bugs=True, top=3).rows] == [True] * 3


def test_two_layers_have_an_induction_circuit():
    result = pa.heads("two-layer")
    previous, induction = (
        max(result.heads, key=lambda head, key=key: head[key]) for key in ("previous_token", "induction")
    )
    assert min(previous["previous_token"], induction["induction"]) >= 0.6
    assert result.repeat_loss < result.first_loss / 3
    into = next(pair for pair in pa.composition("two-layer").pairs if pair["to"] == induction["head"])
    assert (into["from"], into["port"]) == (previous["head"], "k")


def test_the_weights_fit_their_allowance():
    assert sum(file.stat().st_size for file in WEIGHTS.rglob("*")) < 15e6


def test_the_induction_script_writes_the_bundled_weights(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["induction.py", str(tmp_path)])
    runpy.run_path(str(ROOT / "models" / "induction.py"), run_name="__main__")
    for name in ("model.safetensors", "config.json"):
        assert (tmp_path / name).read_bytes() == (WEIGHTS / "induction" / name).read_bytes()


def test_a_few_steps_of_training_give_a_model_that_loads(tmp_path, monkeypatch, capsys):
    monkeypatch.syspath_prepend(ROOT / "models")
    train = importlib.import_module("train")
    monkeypatch.setattr(train, "BATCH", 4)
    monkeypatch.setattr(sys, "argv", ["train.py", str(HELD_OUT), str(tmp_path), "--steps", "25", "--warm-up", "5"])
    train.main()
    printed_loss = float(capsys.readouterr().out.split("loss: ")[1].split()[0])
    result = pa.orders(tmp_path)
    assert result.model_loss < result.uniform_loss
    assert result.model_loss == pytest.approx(printed_loss, abs=0.05)
