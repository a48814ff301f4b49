"""Published layouts give the number that they were made for. The figures are from transformers, in float64."""

import json

import pandas as pd
import pytest
from conftest import DATA, hub_model

import pathalg as pa
from pathalg.questions.tables import given_rows

FILES = DATA / "prompts"
COUNTRIES = {"target_id": "country_idx", "versus_id": "corrupted_country_idx"}


@pytest.mark.xdist_group("hub")
@pytest.mark.parametrize(
    ("model", "file", "options", "right"),
    [
        ("gpt2", "corrupt-answers.json", {}, 1.6777),
        ("gpt2", "nested-prompts.json", {}, 1.6777),
        ("gpt2", "one-prefix.jsonl", {}, 3.3624),
        ("gpt2", "nested-counterfactual.jsonl", {}, 5.2161),
        ("gpt2", "attribute-column.json", {}, -82.4318),
        ("gpt2", "answer-idx-columns.csv", {}, 5.2865),
        ("gpt2", "country-idx-columns.csv", {"columns": COUNTRIES}, 20.3732),
        ("gpt2", "answer-sets.csv", {}, 13.4538),
        ("gpt2", "answer-sets.csv", {"columns": {"target": " {answers}", "versus": " {corrupted_answers}"}}, 13.4538),
        ("gpt2", "padded-ids.jsonl", {"target": " blue", "versus": " green"}, 2.1034),
        ("EleutherAI/pythia-70m", "prefix-answer.json", {"dtype": "float64"}, 7.8224),
    ],
)
def test_a_published_layout_gives_its_number(model, file, options, right):
    assert pa.evaluate(pa.trace(hub_model(model), data=FILES / file, **options)) == pytest.approx(right, abs=1e-3)


@pytest.mark.parametrize(
    ("file", "says"),
    [
        (
            "country-idx-columns.csv",
            "'capital'.* --column target_id=country_idx --column versus_id=corrupted_country_idx",
        ),
        ("label-column.csv", "unused: 'label'.*--column target=label"),
        ("plural-flag.csv", "unused: 'group', 'plural'.*--column target="),
    ],
)
def test_with_no_target_the_unused_columns_are_named(file, says):
    with pytest.warns(pa.PathalgWarning, match=says):
        given_rows(FILES / file)


def choices(prompt, labels, key):
    return {"prompt": prompt, "choices": {"text": ["red", "blue"], "label": list(labels)}, "answerKey": key}


REWRITE = {"prompt": "{} lies in", "subject": "Oslo", "target_true": {"str": "Norway"}, "target_new": {"str": "Peru"}}
RECORDS = [
    (
        {"two_prefix_prefix_good": "No cat has", "two_prefix_prefix_bad": "The cat has", "two_prefix_word": "ever"},
        {"prompt": "No cat has", "baseline": "The cat has", "target": " ever"},
    ),
    (
        choices("A or B?", "AB", 1) | {"symbol_counterfactual": choices("1 or 2?", "12", 1)},
        {"prompt": "A or B?", "baseline": "1 or 2?", "target": "B", "versus": "2"},
    ),
    (
        {"prompt": "2+3=", "label": 5, "operator": "+", "random_counterfactual": {"prompt": "4+4=", "label": 8}},
        {"prompt": "2+3=", "baseline": "4+4=", "target": "5", "versus": "8"},
    ),
    (
        {"case_id": 0, "requested_rewrite": REWRITE, "paraphrase_prompts": ["Oslo is in"]},
        {"prompt": "Oslo lies in", "target": " Norway", "versus": " Peru"},
    ),
]


@pytest.mark.parametrize(("record", "cells"), RECORDS)
def test_a_layout_is_found_in_any_form(record, cells, tmp_path):
    pd.DataFrame([record]).to_csv(tmp_path / "a.csv")
    pd.DataFrame([record]).to_json(tmp_path / "a.json")
    (tmp_path / "a.jsonl").write_text(json.dumps(record))
    columns = {key: [value] for key, value in record.items()}
    for data in (record, [record], columns, {"rows": [record]}, pd.DataFrame([record]), *tmp_path.iterdir()):
        assert [row.cells for row in given_rows(data)] == [cells]


def test_our_names_and_flags_win_over_a_layout():
    record = {"clean": "A B", "corrupt": "A C", "answers": ["D"], "wrong_answers": ["E"]}
    assert given_rows([record | {"correct": "F"}])[0].cells == {"prompt": "A B", "baseline": "A C", "target": "F"}
    assert given_rows([record], {"baseline": "{clean} C"})[0].cells["baseline"] == "A B C"
    for flags, expected in [({"target": "F"}, ("F", None)), ({"versus": "F"}, ("D", "F"))]:
        run = pa.trace("induction", data=[record], **flags)
        assert run.output == pa.trace("induction", "A B", *expected, "A C").output
        assert f"{next(iter(flags))}=(given apart)" in str(run)
    mean = {"baseline_embedding": "mean"}
    assert pa.trace("induction", data=[record], **mean).output == pa.trace("induction", "A B", "D", "E", **mean).output


def test_an_empty_first_cell_does_not_hide_the_layout():
    with pytest.raises(pa.PathalgError, match="row 1 has nothing under answers_idx"):
        given_rows([{"clean": "A", "answers_idx": "", "corrupted_answers_idx": "[1]"}])
