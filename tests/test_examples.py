"""The example scripts find the published circuits, even from a few pairs."""

import re
import runpy

import pytest
from conftest import ROOT, hub_model

pytestmark = pytest.mark.xdist_group("hub")


@pytest.fixture
def example(tmp_path, monkeypatch, capsys):
    """Run a script on GPT-2 in an empty folder, and give what it prints."""
    monkeypatch.chdir(tmp_path)

    def run(name, *sizes):
        runpy.run_path(str(ROOT / "examples" / name))["main"](hub_model("gpt2"), *sizes)
        return capsys.readouterr().out

    return run


def test_the_indirect_object_circuit_is_that_of_wang_et_al(example):
    printed = example("ioi.py", 4, 2, 1)
    paths = re.findall(r"(\S+) ± \S+  patched (\S+)  (.*)", printed)
    assert paths[0][2] == "tok m0 5.5:q 8.6:v 9.9:q"
    assert [float(value) * float(effect) < 0 for value, effect, _ in paths] == [True] * 5
    for group in ("name mover", "negative mover", "S-inhibition", "induction", "duplicate token"):
        assert f"{group}: missing none" in printed
    assert float(re.search(r"faithfulness (\S+)", printed)[1]) == pytest.approx(1, abs=0.25)
    assert float(re.search(r"faithfulness +the claim +(\S+)%", printed)[1]) == pytest.approx(87, abs=20)


def test_the_greater_than_circuit_is_that_of_hanna_et_al(example):
    printed = example("greater_than.py", 6)
    found = {title: re.findall(r"(\S+) [+-]\d", line) for title, line in re.findall(r"(.*):  (.*)", printed)}
    assert set(found["last steps"]) == {"m8", "m9", "m10", "m11", "9.1"}
    assert set(found["heads"]) >= {"5.1:v", "5.5:v", "6.9:v", "7.10:v", "8.8:v", "8.11:v", "9.1:v"}
    assert set(found["neurons"][:3]) == {"m10.2326", "m10.1138", "m10.2287"}
