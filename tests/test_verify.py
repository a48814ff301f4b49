"""A claim's figures, against hooks on transformers, enumeration and a bootstrap written out."""

import json
import subprocess
from functools import cache

import numpy as np
import pytest
import tiny
from conftest import program
from dictionary_files import write_sae
from test_ablations import hooked, on

import pathalg as pa

PROMPTS = [[5, 9, 3, 7], [5, 9, 3, 2], [5, 9, 4, 7], [6, 9, 3, 7], [5, 9, 1, 7]]
BASELINES = [[a, 2, c, d] for a, _, c, d in PROMPTS]


@cache
def traced(name="gpt2"):
    return pa.trace(tiny.model(name), PROMPTS, 3, 4, BASELINES)


def with_baseline_in(name, words):
    """Each row's logit difference less the baseline's, when these components write what they do in the baseline."""
    logits = hooked(name, PROMPTS, {word: on(name, word, BASELINES) for word in words}) - hooked(name, BASELINES, {})
    return (logits[:, 3] - logits[:, 4]).double()


def kept_by(name, members):
    config = tiny.oracle(name).config
    heads = [f"{layer}.{i}" for layer in range(2) for i in range(config.num_attention_heads)]
    every = heads + ["m0", "m1"] * any(member[0] == "m" for member in members)
    kept = with_baseline_in(name, [word for word in every if word not in members])
    return float(kept.mean() / with_baseline_in(name, []).mean())


@pytest.mark.parametrize("members", [["0.1", "1.0"], ["0.1", "1.0", "1.1", "m0"]], ids=",".join)
def test_a_list_is_tested_with_every_other_of_its_kinds_on_the_baseline(members):
    found, own = pa.verify(traced(), ",".join(members), random=3), kept_by("gpt2", members)
    assert f"use no other {'head or MLP' if 'm0' in members else 'head'}." in found.meaning
    assert found.faithfulness.value == pytest.approx(own, abs=1e-4)
    effect = with_baseline_in("gpt2", []).mean()
    assert found.knockout.value == pytest.approx(float(1 - with_baseline_in("gpt2", members).mean() / effect), abs=1e-4)
    assert found.necessity.value == pytest.approx(-pa.patch(traced(), found.pattern).effect / float(effect), abs=1e-4)
    for member in found.members[:2]:
        without = kept_by("gpt2", [other for other in members if other != member.name])
        assert member.value == pytest.approx(own - without, abs=1e-4)
    assert {one.name for one in found.missed} == ({"0.0", "m1"} if "m0" in members else {"0.0", "1.1"})
    for one in found.missed:
        assert one.value == pytest.approx(kept_by("gpt2", [*members, one.name]) - own, abs=1e-4)
    for drawn in found.random_sets:
        names = drawn.pattern.removesuffix("*").removesuffix(",mlp").split(",")
        assert sorted(name[0] for name in set(names)) == sorted(name[0] for name in members)
        assert drawn.faithfulness == pytest.approx(kept_by("gpt2", names), abs=1e-4)
    assert found.random.value == pytest.approx(np.mean([drawn.faithfulness for drawn in found.random_sets]))


def test_every_spelling_of_a_list_means_the_same_paths(tmp_path):
    groups = {"early": "0.1", "late": ["1.0", "1.1"]}
    (tmp_path / "groups.json").write_text(json.dumps(groups))
    (explanation := pa.explain(traced(), names=groups)).save(tmp_path / "explanation.json")
    spellings = ["0.1, 1.0,1.1", ["0.1", "1._"], {"0.1", "L1H0", "1.1"}, groups, explanation]
    for claim in [*spellings, *tmp_path.iterdir()]:
        found = pa.verify(traced(), claim, random=0)
        assert found.faithfulness.value == pytest.approx(kept_by("gpt2", ["0.1", "1.0", "1.1"]), abs=1e-4)
    late = next(member for member in found.members if member.name == "late")
    assert late.value == pytest.approx(found.faithfulness.value - kept_by("gpt2", ["0.1"]), abs=1e-4)
    assert "found on 5 of these 5 rows" in str(pa.verify(traced(), explanation, random=0))


def test_a_member_with_a_port_is_crossed_only_by_it():
    run = traced()
    found = pa.verify(run, "0.1,1.0:v", random=0)
    assert found.faithfulness.value == pytest.approx(restored(run, "avoiding 0.0,1.1,1.0:q,1.0:k"))
    assert "1.0:v may be crossed only by that port" in found.meaning
    (whole,) = (one for one in found.missed if one.name == "all of 1.0")
    assert found.faithfulness.value + whole.value == pytest.approx(kept_by("gpt2", ["0.1", "1.0"]), abs=1e-4)


def test_intervals_are_those_of_a_bootstrap_over_rows():
    words = [("green", "ship"), ("old", "house"), ("great", "king"), ("little", "book"), ("good", "horse")]
    rows = [(f"She saw the {{}} {noun}. It was a {first}", first, f" {noun}") for first, noun in words] * 2
    baselines = [text.format(other) for (text, _, _), other in zip(rows, ["small"] * 5 + ["new"] * 5, strict=True)]
    run = pa.trace("two-layer", [text.format(a) for text, a, _ in rows], [b for *_, b in rows], baseline=baselines)
    found = pa.verify(run, "0.7,1.5", random=0)
    effect, kept = (np.array([row[key] for row in found.by_row]) for key in ("effect", "kept"))
    restored = pa.patch(run, "0.7,1.5*", restore=True)
    assert kept == pytest.approx([row["effect"] for row in restored.by_row], abs=1e-4)
    drawn = np.random.default_rng(1).integers(10, size=(20_000, 10))
    low, high = np.percentile(kept[drawn].mean(1) / effect[drawn].mean(1), [2.5, 97.5])
    assert (found.faithfulness.low, found.faithfulness.high) == pytest.approx((low, high), abs=0.06 * (high - low))


@pytest.mark.parametrize(
    ("prompts", "baselines", "says"),
    [
        (PROMPTS[:1], BASELINES[:1], "With one row there is no interval"),
        (PROMPTS[:2] + BASELINES[:1], BASELINES[:2] + PROMPTS[:1], "do not tell the effect from zero"),
    ],
)
def test_it_says_when_there_is_no_interval(prompts, baselines, says):
    found = pa.verify(pa.trace(tiny.model("gpt2"), prompts, 3, 4, baselines), "0.1,1.0", random=2)
    assert {(row["low"], row["high"]) for row in found.records()} == {(None, None)}
    assert says in " ".join(str(found).split())


def restored(run, paths):
    return pa.patch(run, paths, restore=True).effect / run.output


def test_a_pattern_is_taken_as_it_is():
    run = traced()
    found = pa.verify(run, "... 0.0,0.1 1.0:v ...", random=4)
    assert found.faithfulness.value == pytest.approx(restored(run, "... 0.0,0.1 1.0:v ..."))
    assert [member.name for member in found.members] == ["0.0", "0.1", "1.0"]
    assert found.members[0].value == pytest.approx(found.faithfulness.value - restored(run, "... 0.1 1.0:v ..."))
    either = {round(restored(run, f"... 0._ 1.{i}:v ..."), 8) for i in range(2)}
    assert {round(drawn.faithfulness, 8) for drawn in found.random_sets} == either
    outside = pa.rank(run, pa.expand(run.model, rule="contrast") - found.pattern, 5)
    assert {one.name for one in found.missed} == {str(row.path) for row in outside}
    with_one = restored(run, [found.pattern, found.missed[0].name])
    assert found.missed[0].value == pytest.approx(with_one - found.faithfulness.value)
    assert pa.verify(run, "...").faithfulness.value == pytest.approx(1)


@pytest.mark.parametrize("size", [{"edges": 14}, {"paths": 4}], ids=str)
def test_a_circuit_is_tested_as_its_own_paths_are(size, tmp_path):
    run = traced()
    circuit = pa.circuit(run, **size)
    circuit.save(tmp_path / "a.json")
    found, paths = pa.verify(run, tmp_path / "a.json", random=2), list(circuit)
    assert found.faithfulness.value == pytest.approx(restored(run, paths))
    assert {member.name for member in found.members} == {str(step.node) for path in paths for step in path.steps}
    for member in found.members:
        others = [path for path in paths if member.name not in map(str, path.nodes)]
        assert found.faithfulness.value - member.value == pytest.approx(restored(run, others) if others else 0)
    assert (len(found.missed), len(found.random_sets), found.rows_seen) == (5, 2, 5)


@pytest.mark.filterwarnings("ignore:the dictionary f0")
def test_neurons_and_features_limit_only_their_own_layer(tmp_path):
    folder = write_sae(tmp_path, 0, "resid_post", 24, 6, 0, bias=1.0)
    run = pa.trace(pa.load(tiny.model("gpt2"), features=folder), PROMPTS, 3, 4, BASELINES)
    for claim, others in [("m1.0-4,m1.9", "m1.5-8,m1.10-19"), ("f0.1,f0.3-4", "f0.0,f0.2,f0.5,f0.rest")]:
        found = pa.verify(run, claim, random=2)
        assert found.faithfulness.value == pytest.approx(restored(run, f"avoiding {others}"))
        assert {one.name[:2] for one in found.missed} == {claim[:2]}
        assert len({drawn.pattern for drawn in found.random_sets}) == 2


@pytest.mark.parametrize(
    ("claim", "says"),
    [
        ([], "is empty"),
        (" ", "is empty"),
        ("1.0 0.1", "joined by commas"),
        ([0.1], "as text"),
        ("7.0", "no head"),
        ({"a": "tok"}, "heads"),
    ],
)
def test_a_bad_claim_is_refused(claim, says):
    with pytest.raises(pa.PathalgError, match=says):
        pa.verify(traced(), claim)


def test_the_command_takes_named_groups_and_writes_latex_that_compiles(cli, tmp_path):
    question = ["--prompt", "A B C A", "--baseline", "D B C A", "--target", "B", "--versus", "C"]
    groups = ["--name", "50% & $x_1=0.0", "--name", "[induction]=1.0"]
    status, text, _ = cli("verify", "induction", *groups, *question, "--latex", "--save", "a.json", "--draw", "a.svg")
    assert status == 0
    assert [member.name for member in pa.read(tmp_path / "a.json").members] == ["50% & $x_1", "[induction]"]
    assert cli("verify", "induction", "0.0", *groups, *question)[0] == 2
    (tmp_path / "a.tex").write_text("\\documentclass{article}\\begin{document}\n" + text + "\\end{document}")
    done = subprocess.run(
        [program("pdflatex"), "-halt-on-error", "a.tex"], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[-2000:]
