"""Every result opens again without its model, and says what made it.

`python tests/test_saved_results.py` writes a fixture for each saved form that has none. A fixture is never rewritten.
"""

import json
import subprocess
import sys
from functools import cache

import pytest
import tiny
from conftest import DATA
from matplotlib.figure import Figure

import pathalg as pa
from pathalg.analyses.saved import KINDS, result_class

SAVED = DATA / "saved"
PROMPTS, BASELINES = ["A B C A", "E F E"], ["D B C A", "C A F E"]


@cache
def run():
    return pa.trace("induction", PROMPTS, ["B", "F"], "C", BASELINES)


MAKE = {
    "explanation": lambda: pa.explain(run(), check=True),
    "cues": lambda: pa.cues(pa.trace("induction", "A B C A", generate=2)),
    "nodes": lambda: pa.nodes(run(), top=4, positions=True),
    "ranking": lambda: pa.rank(run(), top=3, positions=True, check=True),
    "sum": lambda: pa.evaluate(run(), by="order"),
    "comparison": lambda: pa.compare(run(), pa.trace("induction", "A B A", "B", "C", "D B A"), top=2),
    "matching": lambda: pa.compare(pa.explain(run()), pa.explain(run(), groups=1)),
    "decoded": lambda: pa.decode(run(), "tok 0.0:v 1.0:k", top=2),
    "patch": lambda: pa.patch(run(), "through 0.0"),
    "sweep": lambda: pa.patch(run(), "through {}", each="head"),
    "verification": lambda: pa.verify(run(), "0.0,1.0", random=2),
    "circuit": lambda: pa.circuit(run(), edges=4),
    "faithfulness": lambda: pa.circuit(run()).curve(),
    "neuron": lambda: pa.neuron(tiny.model("gpt2"), "m0.1", [5, 9, 3], top=2),
    "attention": lambda: pa.attention("induction", "1.0", "A B A"),
    "heads": lambda: pa.heads("induction"),
    "matrix": lambda: pa.matrix("induction", ov="1.0"),
    "bigrams": lambda: pa.bigrams("induction", ["A"], top=2),
    "trigrams": lambda: pa.trigrams("induction", "1.0", top=2),
    "composition": lambda: pa.composition("induction"),
    "scores": lambda: pa.scores("induction", "1.0", "A B A", top=2),
    "orders": lambda: pa.orders("induction", "A B A"),
}


def fixture_of(kind):
    return SAVED / f"{kind}-{result_class(kind).format}.json"


def holds(now, saved):
    """Whether all that was saved is still there. Fields may have been added, and the format may have moved on."""
    if isinstance(saved, dict):
        return all(key == "format" or holds(now[key], value) for key, value in saved.items())
    if isinstance(saved, list):
        return len(now) == len(saved) and all(map(holds, now, saved))
    return now == saved


def picture(result, view):
    """A diagram's source, or a plot's texts and the corners of all that it draws."""
    try:
        drawn = pa.render(result, view=view)
    except pa.PathalgError as error:
        return str(error)
    if not isinstance(drawn, Figure):
        return drawn.source
    return [(axes.get_title(), axes.dataLim.bounds, len(axes.get_children())) for axes in drawn.axes]


@pytest.mark.parametrize("kind", KINDS)
def test_a_result_prints_and_draws_as_it_did_before_it_was_saved(kind, tmp_path):
    result = MAKE[kind]()
    result.save(tmp_path / "a.json")
    opened = pa.read(tmp_path / "a.json")
    assert (opened.kind, opened.version) == (kind, pa.__version__)
    assert str(opened) == str(result)
    assert opened.to_dict() == json.loads(json.dumps(result.to_dict()))
    for view in opened.views:
        assert picture(opened, view) == picture(result, view), view


@pytest.mark.parametrize("kind", KINDS)
def test_each_saved_form_has_a_fixture(kind):
    assert fixture_of(kind).exists()


@pytest.mark.parametrize("file", sorted(SAVED.glob("*.json")), ids=lambda file: file.stem)
def test_a_fixture_opens_with_every_field(file, tmp_path):
    pa.read(file).save(tmp_path / "a.json")
    assert holds(json.loads((tmp_path / "a.json").read_text()), json.loads(file.read_text()))


def test_a_saved_result_says_what_each_row_asked():
    saved = pa.evaluate(run(), by="row").to_dict()
    assert (saved["kind"], saved["format"], saved["model"], saved["revision"]) == ("sum", 1, "induction", None)
    assert saved["questions"] == [
        {"prompt": "A B C A", "baseline": "D B C A", "target": "B", "versus": "C"},
        {"prompt": "E F E", "baseline": "C A F E", "target": "F", "versus": "C"},
    ]


@pytest.mark.parametrize("kind", ["explanation", "ranking", "circuit", "nodes", "heads"])
def test_the_command_draws_a_saved_result(kind, cli, tmp_path):
    assert cli("render", fixture_of(kind), "-o", "a.svg") == (0, "", "")
    assert "<svg" in (tmp_path / "a.svg").read_text()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": 99}, "it has format 99"),
        ({"kind": "poem"}, "its kind is 'poem'"),
        ({"value": "large"}, "its field 'value' is 'large'"),
        ({"value": 1e300}, "its field 'value'"),
        ({"tokens": ["A"]}, "cannot be read"),
    ],
)
def test_a_damaged_file_is_refused_by_its_cause(change, message, tmp_path):
    (tmp_path / "a.json").write_text(json.dumps(json.loads(fixture_of("sum").read_text()) | change))
    with pytest.raises(pa.PathalgError, match=message):
        pa.read(tmp_path / "a.json")


def test_names_label_a_saved_explanation():
    explanation = pa.read(fixture_of("explanation"))
    assert "looks back" in pa.render(explanation, names={"looks back": "0.0"}).source
    with pytest.raises(pa.PathalgError, match="no head 7"):
        pa.render(explanation, names={"looks back": "7.0"})


def test_a_name_for_a_part_of_a_group_is_listed_with_its_members():
    traced = pa.trace(tiny.model("gpt2"), [5, 9, 3], 3, 4, [5, 2, 7])
    explanation = pa.explain(traced, names={"first": "0.0,0.1", "unit": "m1.3"})
    source = pa.render(explanation, names={"odd": "0.1", "lone": "m1.3"}).source
    assert "odd: 0.1" in source
    assert "lone" in source
    with pytest.raises(pa.PathalgError, match="give the names to explain"):
        pa.render(explanation, names={"absent": "1.0"})


def test_expanding_and_drawing_a_model_loads_no_torch():
    program = "import sys, pathalg as pa; s = pa.expand('two-layer'); str(s), pa.render(s)"
    program += "; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


if __name__ == "__main__":
    SAVED.mkdir(exist_ok=True)
    for kind, make in MAKE.items():
        if not fixture_of(kind).exists():
            make().save(fixture_of(kind))
            fixture_of(kind).write_text(json.dumps(json.loads(fixture_of(kind).read_text())) + "\n")
