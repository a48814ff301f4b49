import io
import json

import openpyxl
import pytest
import tiny
from hypothesis import given, settings
from hypothesis import strategies as st

import pathalg as pa
from pathalg.questions.tables import given_rows, read_rows

ROWS = [
    {"prompt": 'Say "hi", Zoë; now', "baseline": "None", "target": " Mary", "versus": "007"},
    {"prompt": "two\nlines\u2028here ", "baseline": "NaN", "target": " ", "versus": "1.50"},
]
CLEAN = 'prompt,baseline,target,versus\n"Say ""hi"", Zoë; now",None, Mary,007\n"two\nlines\u2028here ",NaN, ,1.50\n'


def separated(by):
    return CLEAN.replace('"",', "\1").replace(",", by).replace("\1", '"",')


def workbook(**sheets):
    book, saved = openpyxl.Workbook(), io.BytesIO()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(saved)
    return saved.getvalue()


FILES = {
    "book.xlsx": workbook(notes=[["Mine"]], rows=[["A title"], [], list(ROWS[0]), *(list(r.values()) for r in ROWS)]),
    "clean.csv": CLEAN.encode(),
    "mark.csv": CLEAN.encode("utf-8-sig"),
    "wide.txt": separated("\t").encode("utf-16"),
    "windows.csv": CLEAN.replace("\n", "\r\n").encode(),
    "mac.csv": CLEAN.replace("\n", "\r").encode(),
    "semicolons.csv": ("sep=;\n" + separated(";")).encode(),
    "tabs.tsv": separated("\t").encode(),
    "titled.csv": ("My prompts, version 2,,\n,,,\n" + CLEAN.replace("007\n", "007\n\n,,,\n") + "\n\n").encode(),
    "upper.CSV": CLEAN.replace("prompt,baseline,target,versus", "CLEAN, Corrupted,Correct,INCORRECT").encode(),
    "list.json": json.dumps(ROWS, indent=1).encode("utf-8-sig"),
    "columns.json": json.dumps({key: [row[key] for row in ROWS] for key in ROWS[0]}).encode(),
    "wrapped.json": json.dumps({"name": "mine", "rows": ROWS}).encode(),
    "lines.jsonl": "\r\n\r\n".join(json.dumps(row, ensure_ascii=False) for row in ROWS).encode(),
}


@pytest.mark.parametrize("name", FILES)
def test_every_form_gives_the_same_rows(name, tmp_path):
    (tmp_path / name).write_bytes(FILES[name])
    assert [row.cells for row in read_rows(tmp_path / name)] == ROWS


def test_rows_in_memory_are_read_as_a_file_is():
    class Frame:
        columns = ROWS[0].keys()

        def to_dict(self, orient):
            return {"records": ROWS}[orient]

    for data in (ROWS, {key: [row[key] for row in ROWS] for key in ROWS[0]}, Frame()):
        assert [row.cells for row in given_rows(data)] == ROWS


def test_plain_lines_are_prompts(tmp_path):
    (tmp_path / "a.txt").write_bytes(b" one, two\r\n\r\ntext\r\n")
    assert [row.cells for row in read_rows(tmp_path / "a.txt")] == [{"prompt": " one, two"}, {"prompt": "text"}]


@pytest.mark.parametrize("lines", [["1,2,3", "4,5,6"], ["Mon,Tue", "Wed,Thu"], ["Hello", "[a] b", '{"a": 1}']])
def test_lines_with_commas_and_brackets_are_still_prompts(lines, tmp_path):
    (tmp_path / "a.txt").write_text("\n".join(lines))
    assert [row.cells["prompt"] for row in read_rows(tmp_path / "a.txt")] == lines


def test_quotes_that_are_doubled_belong_to_the_answer(tmp_path):
    (tmp_path / "a.csv").write_text('prompt,target\nHe said," ""no"""\n')
    assert read_rows(tmp_path / "a.csv")[0].cells["target"] == ' "no"'


def test_a_text_file_may_have_a_header(tmp_path):
    (tmp_path / "a.txt").write_text('prompt\n"one, ""two"""\n')
    assert [row.cells for row in read_rows(tmp_path / "a.txt")] == [{"prompt": 'one, "two"'}]


def test_id_columns_give_what_the_same_ids_do(tmp_path):
    (tmp_path / "a.csv").write_text(
        ',ids,baseline_ids,correct_idx,incorrect_idx\n0,"1,2","1,3",4,5.0\n1,6 7 8,6 9 8,1,2\n'
    )
    expected = pa.trace(tiny.model("gpt2"), [[1, 2], [6, 7, 8]], [4, 1], [5, 2], [[1, 3], [6, 9, 8]])
    assert pa.trace(tiny.model("gpt2"), data=tmp_path / "a.csv").output == expected.output


@pytest.mark.parametrize(
    ("name", "content", "says"),
    [
        ("a.csv", b"prompt,target\nA,B\nA, B,C\n", "row 3 has 3 cells"),
        ("a.csv", b"prompt,target\nA,B\nA\n", "row 3 has 1 cells"),
        ("a.csv", b"prompt,target\nA,\n", "row 2 has nothing under target"),
        ("a.csv", b'prompt,target\n"A,B\nC,D\n', "row 2, cannot be read"),
        ("a.csv", b"prompt,basline\nA,B\n", "looks like baseline"),
        ("a.csv", b"prompt, target\nA, B\n", "row 1 has a space after each"),
        ("a.csv", b"prompt,clean\nA,B\n", "two columns"),
        ("a.csv", b"A,B\nC,D\n", "no header"),
        ("a.csv", b"prompt\nA\nprompt\nB\n", "row 3 repeats the header"),
        ("a.csv", "prompt\nA\nПривет мир\n".encode("cp1251"), "line 3, is in an unknown encoding"),
        ("a.csv", b"prompt,baseline\nA,B\nA B,c\n", "row 3: .*its only tokens"),
        ("a.csv", b"prompt,target\n", "no rows"),
        ("a.jsonl", b'{"prompt": "A"}\n{"prompt": \n', "line 2, is not valid JSON"),
        ("a.jsonl", b'{"prompt": "A", "baseline": "B"}\n{"prompt": "A"}\n', "line 2 and the first row"),
        ("a.json", b'[{"prompt": "A", "target": 1984}]', "not text"),
        ("a.json", b"[" * 100_000, "not valid JSON"),
        ("a.csv", b"prompt,baseline,target\nA, B, C\n", "row 2 has a space after each"),
        ("a.txt", b"sentence\tword\nA\tB\n", "no header"),
        ("a.txt", b'{"prompt": "A"}\n', "end its name with .jsonl"),
        ("a.txt", b'[\n {"prompt": "A"},\n {"prompt": "B"}\n]\n', "looks like JSON"),
        ("a.txt", b'["A B", "B C"]', "looks like JSON"),
        ("a.txt", b"sentence,word\nA B,C\n", "looks like a header"),
        ("a.txt", b"Sentences\nA B\n", "looks like a header"),
        ("a.csv", b'prompt,target\nA, " B"\n', "row 2 has a space before the quotes"),
        ("a.csv", b"```\nprompt,target\nA,B\n```\n", "row 4 has 1 cells.*```"),
        ("a.csv", b"", "no rows"),
        ("a.json", b"", "is empty"),
        ("a.json", b'[\n{"prompt": "A"},\n// more\n]', "line 3, column 1, near .*// more"),
        ("a.csv", b"prompt,expected\nA,B\n", "'expected' seems to hold the answers"),
        ("a.json", b'[{"prompt": "A", "choices": ["B", "C"], "answer": 1}]', "target= .choices.answer.."),
        ("a.json", b'[{"input": "A", "output": "B", "text": "A B"}]', "seems to hold the answers"),
        ("a.xls", b"\xd0\xcf", "save it as"),
        ("a.xlsx", b"PK", "cannot be read as a workbook"),
        ("a.xlsx", workbook(a=[["prompt"], ["A"]], b=[["text"], ["B"]]), "sheets 'a', 'b'"),
        ("a.xlsx", workbook(a=[["prompt", "target"], ["A", 1.5]]), "row 2: target is 1.5, not text"),
        ("a.xlsx", workbook(a=[["prompt", "target"], ["A", "#NAME?"]]), "row 2 has nothing under target"),
        ("a.parquet", b"PAR1", "cannot be read as Parquet"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_faulty_file_names_the_cause_and_the_row(name, content, says, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(pa.PathalgError, match=says):
        pa.trace("induction", data=tmp_path / name)


@pytest.mark.filterwarnings("ignore:.*gives no target:pathalg.PathalgWarning")
@settings(max_examples=300)
@given(
    st.sampled_from(list(FILES)),
    st.lists(st.tuples(st.integers(0, 300), st.integers(0, 9), st.binary(max_size=3)), max_size=4),
)
def test_a_damaged_file_gives_rows_or_our_own_error(tmp_path_factory, name, edits):
    content, file = bytearray(FILES[name]), tmp_path_factory.getbasetemp() / name
    for at, removed, added in edits:
        content[at : at + removed] = added
    file.write_bytes(content)
    try:
        assert all("prompt" in row.cells for row in read_rows(file))
    except pa.PathalgError as error:
        assert name in str(error)
