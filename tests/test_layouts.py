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
        ("gpt2", "attribute-column.json", {"measure": "logit"}, -82.4318),
        ("gpt2", "answer-idx-columns.csv", {}, 5.2865),
        ("gpt2", "country-idx-columns.csv", {"columns": COUNTRIES}, 20.3732),
        ("gpt2", "answer-sets.csv", {}, 13.4538),
        ("gpt2", "answer-sets.csv", {"columns": {"target": " {answers}", "versus": " {corrupted_answers}"}}, 13.4538),
        ("gpt2", "padded-ids.jsonl", {"target": " blue", "versus": " green"}, 2.1034),
        ("gpt2", "rows.parquet", {}, 4.6623),
        ("gpt2", "context-continuation.jsonl", {}, -3.3389),
        ("gpt2", "gold-choices.jsonl", {}, -0.5478),
        ("gpt2", "true-new.json", {}, -1.1731),
        ("gpt2", "trailing-space.tsv", {"columns": {"prompt": "context"}}, -2.2078),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "messages.jsonl", {}, -3.6148),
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
        ("label-column.csv", "'label' seems to hold the answers.*--column 'target={label}'"),
        ("mask-row1.csv", 'row 2: the text to mask, "The green", is not in the prompt'),
        ("excel-onecol.txt", "line 2, is wrapped in quotes"),
        ("wholeline.csv", "whole header inside one pair of quotes"),
        ("two-lists.json", "several lists of rows, 'items', 'notes'"),
    ],
)
def test_a_file_that_could_be_misread_is_refused(file, says):
    with pytest.raises(pa.PathalgError, match=says):
        pa.trace("two-layer", data=FILES / file)


@pytest.mark.parametrize(
    ("file", "right"),
    [("ref.csv", 4.4636), ("counterfactual.csv", 4.4636), ("foil.csv", 4.4636), ("cp1252.csv", 4.2503)],
)
def test_other_spellings_of_a_table_give_its_number(file, right):
    assert pa.evaluate(pa.trace("two-layer", data=FILES / file)) == pytest.approx(right, abs=1e-3)


def test_a_table_saved_as_text_is_a_table():
    assert given_rows(FILES / "table.txt")[2].cells["target"] == " room"


def test_with_no_target_only_columns_that_may_be_answers_are_asked_about():
    with pytest.warns(pa.PathalgWarning, match="'group', 'plural' holds the answers"):
        given_rows(FILES / "plural-flag.csv")
    assert given_rows(FILES / "id-column.tsv", {"prompt": "sentence"})[0].unread == ("rowid",)


@pytest.mark.xdist_group("hub")
def test_one_pad_token_is_refused():
    with pytest.raises(pa.PathalgError, match=r"line 1: .*attention_mask"):
        pa.trace(hub_model("gpt2"), data=FILES / "padded.jsonl")


def choices(prompt, labels, key):
    return {"prompt": prompt, "choices": {"text": ["red", "blue"], "label": list(labels)}, "answerKey": key}


REWRITE = {"prompt": "{} lies in", "subject": "Oslo", "target_true": {"str": "Norway"}, "target_new": {"str": "Peru"}}
ASKED, REPLY = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}
RECORDS = [
    ({"messages": [ASKED, REPLY]}, {"prompt": [ASKED], "target": "Hello"}),
    ({"prompt": [ASKED], "completion": [REPLY]}, {"prompt": [ASKED], "target": "Hello"}),
    ({"input_ids": [1, 2], "labels": [-100, 2]}, {"prompt": [1, 2]}),
    ({"messages": [ASKED]}, {"prompt": [ASKED]}),
    ({"messages": [ASKED, REPLY], "target": " there"}, {"prompt": [ASKED, REPLY], "target": " there"}),
    ({"query": "So", "choices": ["a b", "c"], "gold": 1}, {"prompt": "So", "target": " c", "versus": " a b"}),
    ({"query": "So", "choices": ["a", "b", "c"], "gold": 2}, {"prompt": "So", "target": " c"}),
    (
        {"prompt": "{} lies in", "subject": "Oslo", "target_true": "Norway", "target_false": "Peru"},
        {"prompt": "Oslo lies in", "target": " Norway", "versus": " Peru"},
    ),
    (REWRITE, {"prompt": "Oslo lies in", "target": " Norway", "versus": " Peru"}),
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
    pd.DataFrame([record]).to_parquet(tmp_path / "a.parquet")
    pd.DataFrame([record]).to_excel(tmp_path / "a.xlsx")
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


def test_a_chats_reply_is_the_target_unless_the_user_continues_it():
    record, columns = {"messages": [ASKED, REPLY]}, {"prompt": "messages"}
    assert given_rows([record], columns)[0].cells == {"prompt": [ASKED], "target": "Hello"}
    assert given_rows([record], given={"target"})[0].cells == {"prompt": [ASKED]}
    assert given_rows([record], columns, given={"target"})[0].cells == {"prompt": [ASKED, REPLY]}
