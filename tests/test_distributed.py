"""Rows shared between two processes. Each launch imports torch three times, so one serves several analyses."""

import json
import os
import runpy
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
from conftest import ROOT

import pathalg as pa
from pathalg.engine.executor import Executor
from pathalg.engine.ranks import Ranks

ROWS = "prompt,baseline,target\nA B C A,D B C A,B\nE F G H E,A F G H E,F\nA C A,A C D B,C\n"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


def loopback(**more):
    return os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", **more}


def torchrun(*arguments):
    """What two ranks print."""
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command = [*launch, f"--master-port={free_port()}", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, env=loopback(PYTHONPATH=str(ROOT)))
    assert done.returncode == 0, done.stderr
    return done.stdout


def rounded(text):
    return json.loads(text, parse_float=lambda digits: round(float(digits), 9))


def test_a_command_on_two_ranks_prints_one_processs_result(cli):
    Path("a.csv").write_text(ROWS)
    options = ["--prove", "--check", "--top", "3", "--data", "a.csv", "--json", "--dtype", "float64"]
    assert rounded(torchrun("-m", "pathalg", "rank", "induction", *options)) == rounded(
        cli("rank", "induction", *options)[1]
    )


ANALYSES = """
import json, torch, pathalg as pa

def analyses(**options):
    texts = ["She saw the {} ship. It was a green", "The {} ship sank. We miss the green", "A {} ship, a green"]
    prompts, baselines = ([text.format(word) for text in texts] for word in ("green", "small"))
    ships = pa.trace("two-layer", prompts, " ship", baseline=baselines, dtype="float64", **options)
    letters = pa.trace("induction", data="a.csv", dtype="float64", **options)
    results = [pa.patch(letters, "through 0.0", replacement="mean"), pa.decode(letters, "tok 0.0:v 1.0:k", top=2)]
    printed = [str(pa.explain(ships, check=True, top=3)), str(pa.nodes(ships))]
    return json.dumps([result.to_dict() for result in results] + printed)

if __name__ == "__main__":
    torch.distributed.init_process_group("gloo")
    with open(f"{torch.distributed.get_rank()}.json", "w") as file:
        file.write(analyses(distributed=True))
    torch.distributed.destroy_process_group()
"""


def test_each_of_two_ranks_gets_one_processs_results(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("a.csv").write_text(ROWS)
    Path("analyses.py").write_text(ANALYSES)
    torchrun("analyses.py")
    expected = rounded(runpy.run_path("analyses.py")["analyses"]())
    assert [rounded(Path(f"{rank}.json").read_text()) for rank in (0, 1)] == [expected] * 2


def test_when_a_rank_dies_there_is_a_message_and_no_result(tmp_path):
    (tmp_path / "a.csv").write_text(ROWS)
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": "2", "TORCHELASTIC_RUN_ID": "1"}
    dying = (
        "import os, torch.distributed as d; d.init_process_group('gloo'); d.all_gather_object([0, 0], []); os._exit(1)"
    )
    with subprocess.Popen([sys.executable, "-c", dying], env=loopback(RANK="1", **shared)):
        command = [sys.executable, "-m", "pathalg", "rank", "induction", "--data", "a.csv", "--save", "a.json"]
        done = subprocess.run(command, cwd=tmp_path, env=loopback(RANK="0", **shared), capture_output=True, text=True)
    assert (done.returncode, done.stdout, os.listdir(tmp_path)) == (2, "", ["a.csv"])
    assert "another rank died" in done.stderr


def test_every_rank_refuses_a_row_that_only_one_of_them_holds(monkeypatch):
    """A rank that went on alone would wait for the other at its next gather."""
    whole = pa.trace(tiny.model("gpt2"), [tiny.IDS[:2], tiny.IDS], 3, 4).executor
    executors = [Executor(whole.weights, whole.graph, whole.rows, whole.measure, 1, Ranks(r, 2)) for r in range(2)]
    monkeypatch.setattr("pathalg.memory.physical_memory", lambda: executors[1].largest_row(0) - 1)
    for executor in executors:
        with pytest.raises(pa.PathalgError, match="for one row"):
            executor.shares()
