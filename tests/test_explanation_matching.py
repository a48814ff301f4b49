"""`compare` for models of different shapes, whose groups are matched by place, port and sign."""

import json

import pytest
import tiny

import pathalg as pa


def answers(name):
    """The tokens that the change raises and lowers most, so that there is an effect to explain."""
    change = tiny.logits(name, tiny.IDS)[-1] - tiny.logits(name, tiny.OTHER)[-1]
    return int(change.argmax()), int(change.argmin())


def pair(name="gpt2"):
    return pa.trace(tiny.model(name), tiny.IDS, *answers(name), tiny.OTHER)


def job_in_pattern(side):
    """Read from a group's pattern and share, as a user would."""
    places = {"changed": "changed", "after": "between", "between": "between", "-1": "last"}
    (job,) = {
        (places[at], "MLPs" if step[0] == "m" else "heads", step.partition(":")[2], 1 if side["share"] > 0 else -1)
        for step, at in (name.split("@") for name in side["pattern"].split(","))
    }
    return job


def test_every_group_of_two_shapes_stands_in_the_row_of_its_job():
    runs = pair("gpt2"), pair("gpt2/deep")
    compared = pa.compare(*runs)
    assert compared.shared > 0
    assert compared.totals == pytest.approx([run.output for run in runs])
    for side, run in zip(("first", "second"), runs, strict=True):
        rows = [row for row in compared.groups if row[side]]
        assert sorted(row[side]["pattern"] for row in rows) == sorted(group.pattern for group in pa.explain(run).groups)
        for row in rows:
            assert job_in_pattern(row[side]) == (row["place"], row["kind"], row["port"], row["sign"])
            value = pa.evaluate(run, f"through {row[side]['pattern']}")
            assert row[side]["share"] == pytest.approx(value / run.output)


def test_a_swapped_question_has_the_same_jobs_though_its_effect_is_negative():
    swapped = pa.trace(tiny.model("gpt2"), tiny.OTHER, *answers("gpt2"), tiny.IDS)
    compared = pa.compare(pa.explain(pair()), pa.explain(swapped))
    assert compared.totals[0] == pytest.approx(-compared.totals[1])
    for row in compared.records():
        assert row["first_pattern"] == row["second_pattern"]
        assert row["first_patched"] == pytest.approx(row["second_patched"])


@pytest.mark.filterwarnings("ignore::pathalg.PathalgWarning")
def test_an_effect_near_zero_has_no_groups_to_match():
    there_and_back = [tiny.IDS, tiny.OTHER]
    nothing = pa.trace(tiny.model("gpt2/deep"), there_and_back, 3, 4, there_and_back[::-1])
    with pytest.raises(pa.PathalgError, match=r"the second effect.*near zero"):
        pa.compare(pair(), nothing)


def test_the_command_matches_groups_when_shapes_differ(cli):
    question = ["--prompt", "She saw the green", "--baseline", "She saw a green", "--target", " of"]
    command = ["compare", "one-layer", "--with-model", "two-layer", *question]
    status, text, errors = cli(*command, "--json", "--draw", "a.svg", "--save", "a.csv")
    assert (status, json.loads(text)["kind"]) == (0, "matching"), errors
    assert "by their groups and not by paths" in cli(*command, "--positions")[2]
