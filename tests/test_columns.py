"""Columns under other names, tables in memory, padding, and the arguments of a question."""

import json
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pytest
import tiny
import torch
from conftest import DATA

import pathalg as pa
from pathalg.questions.tables import given_rows

CHAT = [{"role": "user", "content": "Hello"}]


def cells(data, **columns):
    return [row.cells for row in given_rows(data, columns)]


def test_the_command_maps_columns_and_says_how(cli):
    Path("a.csv").write_text("My table\nfirst;last;Next Token\nA B;A;B\n")
    flags = ["--data", "a.csv", "--column", "prompt={first} {last}", "--column", "target=next_token"]
    mapped = json.loads(cli("sum", "induction", *flags, "--json")[1])
    typed = json.loads(cli("sum", "induction", "--prompt", "A B A", "--target", "B", "--json")[1])
    assert mapped.pop("columns") == {"prompt": "{first} {last}", "target": "next_token"}
    assert mapped == typed
    assert 'columns: prompt="{first} {last}", target=next_token' in cli("sum", "induction", *flags)[1]
    assert "write NAME=SOURCE" in cli("sum", "induction", "--data", "a.csv", "--column", "target")[2]


@pytest.mark.parametrize(
    ("source", "target"),
    [
        ("meta.words.1", "y"),
        ("meta.words[pick]", "x"),
        ("a.b", "dotted"),
        (" {meta.words}", [" x", " y"]),
        (" {spaced}", " z"),
        ("{pick}", "0"),
        ("{frame % a.b}!", "(dotted)!"),
    ],
)
def test_a_source_is_a_column_a_path_or_a_template(source, target):
    record = {"prompt": "p", "meta": {"words": ["x", "y"]}, "pick": 0, "a.b": "dotted", "spaced": " z", "frame": "({})"}
    assert cells([record], target=source) == [{"prompt": "p", "target": target}]


@pytest.mark.parametrize("written", ["[' a', \" b\"]", "{' a', ' b'}", "(' a', ' b')", "[' a' ' b']"])
def test_a_list_written_in_an_answers_cell_is_a_set(written):
    assert cells([{"prompt": written, "target": written}]) == [{"prompt": written, "target": [" a", " b"]}]


@pytest.mark.parametrize("text", ["[", "[]", "[1]", "('a')", "[a, b]", "['a'] "])
def test_other_brackets_are_text(text):
    assert cells([{"prompt": "p", "target": text}])[0]["target"] == text


def test_a_row_keeps_its_record_and_its_sources():
    record = {"clean": "p", "correct_idx": "4", "Group": (1, 2)}
    (row,) = given_rows([record])
    assert (row.record, row.sources) == (record, {"prompt": "the column clean", "target": "the column correct_idx"})


def test_chats_and_masks_are_passed_on():
    assert cells([{"messages": CHAT}], prompt="messages") == cells([CHAT]) == [{"prompt": CHAT}]
    assert cells({"prompt": CHAT}) == cells({"prompt": [CHAT]}) == [{"prompt": CHAT}]
    masked = [{"prompt": "in Peru", "mask": " Peru"}]
    assert cells(masked) == cells([{"prompt": "in Peru", "place": "Peru"}], mask=" {place}") == masked
    assert cells([{"prompt": "p", "mask": [0, 1], "attention_mask": [1]}]) == [{"prompt": "p"}]


def test_a_flag_replaces_a_column_of_ours():
    run = pa.trace("induction", data=[{"prompt": "A B", "correct": "C"}], target="D")
    assert "columns not read: correct" in str(run)
    assert run.output == pa.trace("induction", "A B", "D").output


TABLE = {"ids": [[1, 2, 3], [4, 5, 6]], "target_id": [[7, 8], [9, 10]], "versus_id": [1, 2]}
FORMS = {
    "frame": lambda: pd.DataFrame(TABLE),
    "frame of arrays and sets": lambda: pd.DataFrame(
        TABLE | {"ids": list(np.array(TABLE["ids"])), "target_id": [{7, 8}, {9, 10}]}
    ),
    "dict of tensors": lambda: {name: torch.tensor(column) for name, column in TABLE.items()},
    "dict of series": lambda: dict(pd.DataFrame(TABLE, index=[5, 3]).items()),
    "dict of dicts": lambda: pd.DataFrame(TABLE).to_dict(),
    "our text names": lambda: (
        {"prompt": torch.tensor([1, 2, 3]), "target": (7, 8), "versus_id": np.int64(1)},
        {"prompt": (4, 5, 6), "target": {9, 10}, "versus_id": torch.tensor(2)},
    ),
    "dataset": lambda: datasets.Dataset.from_dict(TABLE),
    "dataset of tensors": lambda: datasets.Dataset.from_dict(TABLE).with_format("torch"),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_table_in_memory_gives_the_models_own_logits(form):
    first, second = (tiny.logits("gpt2", ids)[-1] for ids in TABLE["ids"])
    right = (first[[7, 8]].mean() - first[1] + second[[9, 10]].mean() - second[2]) / 2
    assert pa.trace(tiny.model("gpt2"), data=FORMS[form]()).output == pytest.approx(float(right), abs=1e-4)


def test_a_series_is_a_column_of_prompts_or_one_row():
    frame = pd.DataFrame({"prompt": ["a", "b"], "target": ["c", "d"]}, index=["x", "y"])
    assert cells(frame["prompt"]) == [{"prompt": "a"}, {"prompt": "b"}]
    assert cells(frame.iloc[0]) == [{"prompt": "a", "target": "c"}]


@pytest.mark.parametrize(("left", "right"), [(0, 2), (2, 0), (1, 1)])
@pytest.mark.parametrize("position", [None, 1])
def test_an_attention_mask_removes_the_padding(left, right, position):
    padded = {"input_ids": [1, 2, 3], "baseline_ids": [1, 4, 3], "attention_mask": [1, 1, 1]}
    padded = {name: [[0] * left + row + [0] * right] for name, row in padded.items()}
    run = pa.trace(tiny.model("gpt2"), data=padded, target=5, position=position and position + left)
    change = tiny.logits("gpt2", [1, 2, 3]).log_softmax(-1) - tiny.logits("gpt2", [1, 4, 3]).log_softmax(-1)
    change = change[position or -1, 5]
    assert run.output == pytest.approx(float(change), abs=1e-4)


@pytest.mark.parametrize("ids", [[0, 40, 41, 0], [0, 40, 41, 0, 0], [0, 0, 40, 41]])
def test_padding_with_no_mask_is_refused_among_rows(ids):
    for row in ({"ids": ids}, {"ids": [0, *range(40, 39 + len(ids))], "baseline_ids": ids}):
        with pytest.raises(pa.PathalgError, match=r"row 1: .*attention_mask"):
            pa.trace("two-layer", data=[row])
    with pytest.warns(pa.PathalgWarning, match="attention_mask"):
        typed = pa.trace("two-layer", ids=ids)
    assert pa.trace("two-layer", data=[{"ids": ids, "attention_mask": [1] * len(ids)}]).output == typed.output


def test_ids_written_as_text_are_read_as_ids():
    logits = tiny.logits("gpt2", [0, 5, 9])[-1]
    run = pa.trace(tiny.model("gpt2"), ids="0,5,9", target_id="4", versus_id="6,7", memory=np.float32(1))
    assert run.output == pytest.approx(float(logits[4] - logits[[6, 7]].mean()), abs=1e-4)
    assert pa.trace("induction", "A B", bos=0).tokens == pa.trace("induction", "A B", bos=np.False_).tokens
    assert len(pa.trace("induction", "A B", bos=0).tokens) == 2


@pytest.mark.parametrize(
    ("question", "says"),
    [
        ({"prompt": "A", "bos": "false"}, "bos is 'false': give True or False"),
        ({"ids": ["1", "2"]}, "without quotes"),
        ({"prompt": "A", "target_id": "B"}, "give whole numbers"),
        ({"prompt": "A", "columns": {"target": "b"}}, "--data"),
        ({"data": [{"prompt": "A"}], "columns": {"answer": "b"}}, "unknown column 'answer'"),
        (
            {"data": [{"prompt": "A"}], "columns": {"target": "b"}},
            "row 1: there is no column 'b': choose from 'prompt'",
        ),
        ({"data": [{"prompt": "A", "b": {}}], "columns": {"target": "b.c"}}, "b has no 'c'"),
        ({"data": [{"prompt": "A", "b": None}], "columns": {"target": " {b}"}}, "nothing under b"),
        ({"data": [{"prompt": "A", "b": "B"}], "columns": {"target": "b"}, "target": "C"}, "given twice"),
        ({"data": [{"prompt": "A", "b": 4}], "columns": {"target": "b"}}, "--column target_id=b"),
        ({"data": [{"sentence": "A"}]}, "no prompt among 'sentence'"),
        ({"data": [{"ids": {1, 2}}]}, "give whole numbers"),
        ({"data": pd.DataFrame({"prompt": ["A", "B"], "target": ["C", None]})}, "row 2 has nothing under target"),
        ({"data": datasets.DatasetDict(train=datasets.Dataset.from_dict(TABLE))}, r"data\['train'\]"),
        ({"data": [{"ids": [1, 2, 3], "attention_mask": [1, 0, 1]}]}, "one run of 1s"),
        ({"data": [{"ids": [1, 2, 3], "attention_mask": [1, 1]}]}, "for each id"),
        ({"data": [{"ids": [1, 2, 0], "attention_mask": [1, 1, 0]}], "position": 2}, "hides position 2"),
        ({"data": [{"ids": [1, 0], "baseline_ids": [1, 2], "attention_mask": [1, 0]}]}, "not padded as the prompt"),
    ],
)
def test_what_could_be_misread_is_refused(question, says):
    with pytest.raises(pa.PathalgError, match=says):
        pa.trace("induction", **question)


def test_a_flat_list_of_ids_is_one_row():
    assert cells({"ids": [1, 2]}) == cells({"ids": ["1", "2"]}) == [{"prompt": [1, 2]}]


def test_the_heading_names_the_columns_that_were_not_read(cli):
    Path("a.jsonl").write_text('{"prompt": "A", "target": "B", "id": 1}\n{"prompt": "B", "target": "C", "note": "x"}')
    assert "columns not read: id, note" in cli("sum", "induction", "--data", "a.jsonl")[1]
    assert json.loads(cli("sum", "induction", "--data", "a.jsonl", "--json")[1])["unread_columns"] == ["id", "note"]


@pytest.mark.parametrize(
    "names", [("counterfactual", "answer", "wrong"), ("Corrupted Prompt", "correct_answer", "incorrect_answer")]
)
def test_common_names_are_read(names):
    record = dict(zip(("prompt", *names), ("p", "b", " t", " v"), strict=True))
    assert cells([record]) == [{"prompt": "p", "baseline": "b", "target": " t", "versus": " v"}]


def test_a_common_name_over_something_else_is_not_read():
    (row,) = given_rows([{"prompt": "p", "target": "t", "wrong": True, "counterfactual": {"a": 1}, "answer": "u"}])
    assert (row.cells, row.unread) == ({"prompt": "p", "target": "t"}, ("wrong", "counterfactual", "answer"))


def test_a_word_under_a_common_name_must_show_its_space():
    with pytest.raises(pa.PathalgError, match=r"no space before it: give --column 'target= \{answer}'"):
        pa.trace("two-layer", data=[{"prompt": "It was a green", "answer": "ship"}])


@pytest.mark.parametrize("first", ["Green", ""])
def test_a_fault_in_the_first_rows_mask_is_refused(first):
    with pytest.raises(pa.PathalgError, match="row 1"):
        pa.trace("two-layer", data={"prompt": ["a green", "an old"], "mask": [first, "old"]})


def test_a_template_in_the_shell_may_hold_a_newline(cli):
    flags = ["--data", DATA / "prompts" / "input-output.json", "--column", r"prompt=Word: {input}\nOpposite\\n:"]
    found = json.loads(cli("sum", "two-layer", *flags, "--json")[1])
    assert "".join(found["tokens"]).startswith("<|bos|>Word: wet\nOpposite\\n:")
    assert found["columns"]["target"] == " {output}"
