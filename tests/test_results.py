"""What a result holds, and that it survives being saved, pickled and sliced."""

import json
import pickle
from functools import cache

import pandas as pd
import pytest
import tiny
from conftest import DATA, reference

import pathalg as pa


@cache
def traced():
    return pa.trace(tiny.model("gpt2"), [[5, 9, 3, 7], [1, 2, 4]], 3, 4, [[5, 8, 7], [6, 2, 4]])


RESULTS = {
    "paths total remainder output proven bound complete pattern set_size shape by_row": lambda: pa.rank(
        traced(), top=3
    ),
    "value output groups by_row": lambda: pa.evaluate(traced(), by="order"),
    "clean baseline patched effect standard_error contrast by_row predictions": lambda: pa.patch(traced(), "0.0 ..."),
    "senders clean baseline by_row": lambda: pa.patch(traced(), "through {}", each="head"),
    "edges value": lambda: pa.circuit(traced(), edges=9),
    "cpr cmd": lambda: pa.circuit(traced()).curve(),
    "nodes total": lambda: pa.nodes(traced()),
    "raises lowers steps": lambda: pa.decode(traced(), "tok 0.0:v"),
    "paths shared": lambda: pa.compare(traced(), traced(), top=2),
    "total remainder": lambda: pa.explain(traced(), groups=2),
    "heads first_loss repeat_loss": lambda: pa.heads("induction"),
    "baseline pairs": lambda: pa.composition("induction"),
    "score total remainder families pairs": lambda: pa.scores("induction", "1.0", "A B A"),
    "losses uniform_loss model_loss layers in_context": lambda: pa.orders("induction", "A B A"),
}


@pytest.mark.parametrize("names", RESULTS)
def test_the_main_json_fields_are_attributes_and_survive_pickling(names):
    result = RESULTS[names]()
    copy, fields = pickle.loads(pickle.dumps(result)), json.loads(json.dumps(result.to_dict()))
    for name in names.split():
        assert json.loads(json.dumps(getattr(result, name))) == fields[name], name
    assert (copy.to_dict(), str(copy)) == (result.to_dict(), str(result))
    if "by_row" in names:
        assert pd.DataFrame(result.by_row)["row"].tolist() == [0, 1]


@pytest.mark.parametrize("make", [traced, lambda: pa.trace("induction", "A B A", "B", baseline="C D B A")])
def test_a_run_survives_pickling_before_and_after_use(make):
    run = make()
    fresh, expected = pickle.dumps(run), pa.rank(run, top=3, positions=True, check=True).to_dict()
    for copy in map(pickle.loads, (fresh, pickle.dumps(run))):
        assert pa.rank(copy, top=3, positions=True, check=True).to_dict() == expected


def test_neurons_are_patched_in_an_unequal_pair():
    whole, each = (pa.patch(traced(), pattern).effect for pattern in ("through m0", "through m0.0-19"))
    assert each == pytest.approx(whole, abs=1e-9)


def test_a_slice_is_a_ranking_with_records_and_a_picture():
    ranking = pa.rank(pa.trace("induction", "A B C D A", "B", "C", "E B C D A"), top=6)
    first = ranking[:1]
    assert list(first) == list(pickle.loads(pickle.dumps(first))) == [ranking[0]]
    assert first.remainder == pytest.approx(ranking.total - ranking[0].value)
    assert ranking[2:5].records() == ranking.records()[2:5]
    assert ranking[0].path == "tok 0.0:v 1.0:k"
    for subject in (first, ranking[0], ranking[0].path):
        assert all(head in pa.render(subject).source for head in ("0.0", "1.0"))


def test_a_saved_circuit_is_drawn_and_patched_by_the_command(cli, tmp_path):
    question = ["--prompt", "A B C D A", "--baseline", "E B C D A", "--target", "B", "--versus", "C", "--json"]
    found = json.loads(cli("circuit", "induction", *question, "--edges", "4", "--save", "a.json")[1])
    patched = json.loads(cli("patch", "induction", "a.json", *question, "--restore")[1])
    assert patched["effect"] / found["output"] == pytest.approx(found["faithfulness"])
    assert patched["contrast"] == pytest.approx(found["value"])
    assert cli("render", "a.json", "-o", "a.dot")[0] == cli("render", "induction", "a.json", "-o", "b.dot")[0] == 0
    assert all(edge["from"] in (tmp_path / "a.dot").read_text() for edge in found["edges"])


@pytest.mark.parametrize("file", ["ranking-format-1.json", "ranking-format-2.json"])
def test_an_earlier_ranking_keeps_every_field(file):
    saved, now = reference(file), pa.read(DATA / file).to_dict()
    saved["shape"] = {"d_mlp": None, "dictionaries": []} | saved["shape"]
    assert {key: now[key] for key in saved if key != "format"} == {k: v for k, v in saved.items() if k != "format"}


def test_a_ranking_of_format_2_prints_draws_and_names_its_paths():
    ranking = pa.Ranking.load(DATA / "ranking-format-2.json")
    assert "alignment: the baseline repeats" in str(ranking)
    assert "m1" in pa.render(ranking).source
    assert [pa.evaluate(traced(), row) for row in ranking] == pytest.approx([row.value for row in ranking], abs=1e-6)


def test_a_ranking_of_format_1_says_what_it_explains(tmp_path):
    fields = reference("ranking-format-1.json") | {"measure": "logprob", "target": '"B"', "versus": '"C"'}
    (tmp_path / "a.json").write_text(json.dumps(fields))
    ranking = pa.Ranking.load(tmp_path / "a.json")
    assert 'explains: the change in the log-probability of "B" less that of "C"' in str(ranking)
