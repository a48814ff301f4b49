import json
import os
import resource
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import pathalg as pa

PAIR = ["--prompt", "A B C D A", "--baseline", "E B C D A", "--target", "B", "--versus", "C"]
COMMANDS = {
    "rank": ["rank", "induction", *PAIR, "--check", "--prove"],
    "sum": ["sum", "induction", "order 1-2", *PAIR, "--by", "token"],
    "patch": ["patch", "induction", "through 0.0", *PAIR],
    "patch --each": ["patch", "induction", "... {} 1.0:k", "--each", "head", *PAIR],
    "circuit": ["circuit", "induction", *PAIR, "--edges", "5"],
    "circuit --faithfulness": ["circuit", "induction", *PAIR, "--faithfulness"],
    "bigrams": ["bigrams", "zero-layer"],
    "trigrams": ["trigrams", "one-layer", "0.0"],
    "heads": ["heads", "induction"],
    "composition": ["composition", "induction"],
    "scores": ["scores", "induction", "1.0", *PAIR[:2]],
    "orders": ["orders", "induction", *PAIR[:2]],
    "attention": ["attention", "induction", "1.0", *PAIR[:2]],
    "matrix": ["matrix", "induction", "--ov", "1.0"],
}
PROCESS = [sys.executable, "-m", "pathalg"]


@pytest.mark.parametrize("name", COMMANDS)
def test_a_command_prints_draws_and_saves_the_same_twice(cli, name):
    outputs = []
    for _ in range(2):
        status, text, _ = cli(*COMMANDS[name], "--draw", "a.svg", "--save", "a.csv")
        outputs.append((status, text, Path("a.svg").read_bytes(), Path("a.csv").read_bytes()))
    assert outputs[0] == outputs[1]
    assert status == 0
    assert max(map(len, text.splitlines())) <= 80
    assert "\x1b" not in text
    assert len(outputs[0][3].splitlines()) > 1


def test_ids_text_and_files_ask_the_same(cli):
    Path("a.csv").write_text("prompt,baseline,target,versus\nA B C D A,E B C D A,B,C\n")
    ids = ["--ids", "0,1,2,3,4,1", "--baseline-ids", "0,5,2,3,4,1", "--target-id", "2", "--versus-id", "3"]
    text, by_id, file = (
        json.loads(cli("rank", "induction", *q, "--json")[1]) for q in (PAIR, ids, ["--data", "a.csv"])
    )
    assert by_id.pop("questions")[0]["prompt"] == [0, 1, 2, 3, 4, 1]
    assert by_id.items() <= text.items()
    assert text == file == pa.rank(pa.trace("induction", "A B C D A", "B", "C", "E B C D A")).to_dict()


def test_a_saved_ranking_is_drawn_without_the_model(cli):
    cli("rank", "induction", *PAIR, "--positions", "--save", "a.json", "--draw", "a.dot")
    assert cli("render", "a.json", "-o", "b.dot")[0] == 0
    assert Path("a.dot").read_text() == Path("b.dot").read_text()


def test_the_demo_finds_the_induction_circuit(cli):
    status, text, errors = cli("demo", "--json")
    heads = pa.heads("two-layer").heads
    previous, induction = ({h["head"] for h in heads if h[key] > 0.6} for key in ("previous_token", "induction"))
    found = json.loads(text)
    first, second = ({g["name"]: g["members"] for g in found["groups"]}[name] for name in found["routes"][0]["groups"])
    assert (status, errors) == (0, "")
    assert first[0] in previous
    assert second[0] in induction
    assert "previous token" in Path("demo.svg").read_text()


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        (["expand", "./nowhere"], "no model"),
        (["expand", "2x2", "tok 9.12"], "\n    ^^^^ no head 9.12"),
        (["expand", "2x2", "--rule", "wet"], "choose from"),
        (["rank", "2x2", "--prompt", "A"], "has no weights"),
        (["rank", "induction", "--prompt", ""], "is empty"),
        (["rank", "induction", "--prompt", "A b"], "its only tokens"),
        (["rank", "induction", "--prompt", "A\udcff"], "cannot read"),
        (["rank", "induction", "--ids", "1,x"], "whole numbers"),
        (["rank", "induction", *PAIR, "--top", "0"], "from 1 to"),
        (["rank", "induction", *PAIR[:2], "--check"], "needs a baseline"),
        (["rank", "induction", *PAIR, "--name", "mover=5.5"], "no head 5.5"),
        (["rank", "./nowhere", "--draw", "a.gif"], "unknown file type"),
        (["rank", "./nowhere", "--draw", "no/folder.svg"], "cannot write"),
        (["sum", "induction", *PAIR, "--by", "colour"], "choose from"),
        (["patch", "induction", "0.0", *PAIR[:2]], "needs a baseline"),
        (["render", "12x12", "--view", "expansion", "-o", "a.svg"], "narrow it"),
    ],
)
def test_bad_input_gets_status_2_and_one_message(cli, arguments, says):
    status, text, errors = cli(*arguments)
    assert (status, text, errors.count("error:"), os.listdir()) == (2, "", 1, [])
    assert says in errors


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        (["expand", "1000000000x4"], "0 to 256"),
        (["expand", "billion"], "0 to 256"),
        (["expand", "2x2", "_ " * 10_001], "20,000"),
        (["expand", "40x4", " ".join(f"through {i}.0" for i in range(30)), "--count"], "4,096 states"),
        (["expand", "12x12", "--limit", "100001"], "100,000"),
        (["render", "100x2", "avoiding " + ",".join(f"{i}.0" for i in range(0, 100, 2)), "-o", "a.svg"], "over 60"),
        (["render", "huge.json", "-o", "a.svg"], "256 MiB"),
    ],
    ids=range(7),
)
def test_limits_hold_under_a_cap_on_memory(arguments, says, tmp_path):
    (tmp_path / "billion").mkdir()
    (tmp_path / "billion" / "config.json").write_text('{"model_type": "llama", "num_hidden_layers": 1000000000}')
    with (tmp_path / "huge.json").open("wb") as file:
        file.truncate(2**32)

    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30))

    done = subprocess.run([*PROCESS, *arguments], cwd=tmp_path, preexec_fn=cap, capture_output=True, text=True)
    assert done.returncode == 2, done.stderr
    assert says in done.stderr


def test_limits_on_rows_and_diagrams(cli):
    with pytest.raises(pa.PathalgError, match="1,000,000"):
        pa.trace("induction", ["A"] * 1_000_001)
    status, _, errors = cli("composition", "two-layer", "--top", "10000000")
    assert (status, "5,000,000" in errors) == (2, True)
    question = ["--prompt", "one two three four five six seven eight", "--baseline-embedding", "mean"]
    status, text, errors = cli("rank", "two-layer", *question, "--positions", "--top", "2000", "--draw", "a.svg")
    assert (status, "over 400" in errors, "remainder" in text) == (2, True, True)


def test_expanding_and_drawing_load_no_torch():
    script = (
        "import pathalg as pa, sys; s = pa.expand('two-layer'); str(s); pa.render(s); assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
    done = subprocess.run(
        [sys.executable, "-X", "importtime", *PROCESS[1:], "expand", "2x2", "--count"], capture_output=True, text=True
    )
    assert (done.stdout, " torch" in done.stderr, " sympy" in done.stderr) == ("9\n", False, False)


@pytest.mark.parametrize("end", ["close", "interrupt"])
def test_a_closed_pipe_and_ctrl_c_end_quietly(end):
    def heed_ctrl_c():
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    command = [*PROCESS, "expand", "4x8", "--rule", "contrast", "--limit", "5000"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, preexec_fn=heed_ctrl_c) as process:
        process.stdout.read(1)
        if end == "close":
            process.stdout.close()
        else:
            process.send_signal(signal.SIGINT)
            process.stdout.read()
        assert process.stderr.read().strip() == b""
        assert process.wait() != 0
