import os
import shutil
import stat
from pathlib import Path

import pytest
from conftest import ROOT
from hypothesis import example, given
from hypothesis import strategies as st

import pathalg as pa
from pathalg import files


@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_saving_over_a_file_keeps_its_mode(mode, tmp_path):
    file = tmp_path / "private.json"
    file.write_text("old")
    file.chmod(mode)
    files.write(file, "new")
    assert (file.read_text(), stat.S_IMODE(file.stat().st_mode)) == ("new", mode)


def test_a_pipe_is_written_to_and_not_replaced(tmp_path):
    pipe = tmp_path / "pipe.json"
    os.mkfifo(pipe)
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)) as reader:
        assert files.check_output(pipe, ["json"]) == "json"
        files.write(pipe, "content")
        assert reader.read() == "content"
    assert pipe.is_fifo()


@given(st.text(st.characters(codec="utf-8", exclude_characters="\0\ufeff")))
@example("prompt\nthe →bbb")
def test_utf8_is_never_taken_for_another_encoding(tmp_path_factory, text):
    file = tmp_path_factory.getbasetemp() / "text.txt"
    file.write_bytes(text.encode())
    assert files.read_text(file) == text


def test_a_read_only_file_is_not_replaced(tmp_path):
    file = tmp_path / "kept.json"
    file.write_text("old")
    file.chmod(0o444)
    with pytest.raises(pa.PathalgError, match="read-only"):
        files.write(file, "new")
    assert file.read_text() == "old"


@pytest.mark.parametrize("link", [os.symlink, os.link])
@pytest.mark.parametrize(
    ("read", "command"),
    [
        ("mine.csv", "nodes induction --data mine.csv --save link.csv"),
        ("mine.csv", "nodes induction --data mine.csv --draw link.svg"),
        ("mine.csv", "report induction --data mine.csv -o link.html"),
        ("mine.csv", "orders two-layer --text mine.csv --save link.csv"),
        ("saved.json", "patch induction saved.json --data mine.csv --save link.json"),
        ("saved.json", "render saved.json -o link.dot"),
        ("model/config.json", "heads ./model --save link.json"),
    ],
)
def test_no_command_overwrites_its_input(cli, link, read, command):
    Path("mine.csv").write_text("prompt,baseline,target\nA B C A,D B C A,B\n")
    shutil.copytree(ROOT / "models" / "weights" / "induction", "model")
    if read == "saved.json":
        assert cli("circuit", "induction", "--data", "mine.csv", "--edges", 3, "--save", read)[0] == 0
    link(read, command.split()[-1])
    before = Path(read).read_bytes()
    status, text, errors = cli(*command.split())
    assert (status, text, Path(read).read_bytes()) == (2, "", before)
    assert "also read as an input" in errors


def test_a_program_does_not_overwrite_its_prompts_while_they_exist(tmp_path):
    file = tmp_path / "mine.csv"
    file.write_text("prompt,target\nA B C A,B\n")
    nodes = pa.nodes(pa.trace("induction", data=file))
    with pytest.raises(pa.PathalgError, match="also read as an input"):
        nodes.save(file)
    assert file.read_text().startswith("prompt,")
    file.unlink()
    nodes.save(file)
    nodes.save(file)
