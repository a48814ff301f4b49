"""Circuits: refined scores, saved files and their faithfulness; and patches of a bare step."""

import json

import pytest
import tiny
import torch
from conftest import DATA

import pathalg as pa
from pathalg.analyses.circuits import circuit as circuits
from pathalg.analyses.circuits import edges as scoring
from pathalg.analyses.patching.experiments import conduct, keeping_edges
from pathalg.engine.replacements import Replacement
from pathalg.paths.circuit_file import read_circuit
from pathalg.paths.selection import PathSet


@pytest.mark.parametrize(
    ("name", "baseline", "measure"),
    [("gpt2", [5, 2, 7], "logit"), ("gemma2/narrow", [5, 2, 7], "prob"), ("gpt_neox", [5, 7], "logprob")],
)
def test_a_refined_score_is_the_mean_of_the_plain_one_and_of_finite_differences(name, baseline, measure, monkeypatch):
    monkeypatch.setattr(scoring, "REFINING_SHARES", (0.4, 0.8))
    run = pa.trace(tiny.model(name), [[5, 9, 3], [1, 2, 4]], 3, 4, [baseline, [6, 2, 4]], measure=measure)
    table, plain = scoring.score_edges(run)
    edges = [tuple(edge) for edge in table.exists.nonzero().tolist()][::5]
    expected = torch.tensor([plain[edge] for edge in edges])
    for share in scoring.REFINING_SHARES:
        mask, nudged = table.highest(plain.abs(), int(share * table.exists.sum())).double(), []
        for edge in edges:
            for step in (1e-5, -1e-5):
                nudged.append(mask.clone())
                nudged[-1][edge] += step
        experiments = [keeping_edges(run, table, each, restore=True) for each in nudged]
        up, down = conduct(run, experiments, run.measure, Replacement()).patched.mean(1).view(-1, 2).T
        expected += (up - down) / 2e-5
    refined = scoring.refined(run, table, plain)
    assert [float(refined[edge]) for edge in edges] == pytest.approx((expected / 3).tolist(), abs=1e-6)


def test_refining_needs_a_baseline():
    with pytest.raises(pa.PathalgError, match="give a baseline"):
        pa.circuit(pa.trace(tiny.model("gpt2"), tiny.IDS, 3), refine=True)


def traced(name="gpt2", target=3, versus=4, baseline=(5, 2, 7)):
    return pa.trace(tiny.model(name), [5, 9, 3], target, versus, list(baseline), measure="logit")


def kept_share(run, paths):
    """Faithfulness by the patcher of patterns, which shares no pass with that of edges."""
    return pa.patch(run, list(paths), restore=True).effect / run.output


@pytest.mark.filterwarnings("ignore:.*is empty")
def test_refining_keeps_the_more_faithful_circuit_and_says_which():
    run, winners = traced("gemma2/narrow"), set()
    table, plain = scoring.score_edges(run)
    both = plain, scoring.refined(run, table, plain)
    for count in range(4, 30, 3):
        sets = [PathSet(table.graph, table.automaton(table.highest(s.abs(), count)), "") for s in both]
        shares = [kept_share(run, paths) for paths in sets]
        winner = int(bool(sets[1]) and abs(1 - shares[1]) < abs(1 - shares[0]) - 1e-12)
        circuit = pa.circuit(run, edges=count, refine=True)
        assert (set(circuit), circuit.refined) == (set(sets[winner]), bool(winner))
        assert circuit.faithfulness() == pytest.approx(shares[winner])
        assert f"The {('plain', 'refined')[winner]} scores were kept" in str(circuit)
        winners.add(winner)
    assert winners == {0, 1}


def test_a_refined_curve_is_no_further_from_one(cli):
    question = ["--prompt", "It was a green", "--baseline", "It was a small", "--target", " ship", "--versus", " man"]
    command = ["circuit", "two-layer", *question, "--measure", "logit", "--faithfulness", "--json"]
    plain, best = (json.loads(cli(*command, *more)[1]) for more in ([], ["--refine"]))
    assert best["cmd"] <= plain["cmd"]
    assert best["refined"] == (best["cmd"] < plain["cmd"])


def test_the_default_circuit_is_never_empty(monkeypatch):
    monkeypatch.setattr(circuits, "DEFAULT_EDGES", 1)
    with pytest.warns(pa.PathalgWarning, match="the circuit is empty"):
        pa.circuit(traced(), edges=1)
    assert pa.circuit(traced()).count() > 0


@pytest.mark.parametrize("baseline", [(5, 2, 7), (5, 7)])
@pytest.mark.parametrize("name", ["gemma2/narrow", "olmo2/narrow"])
def test_faithfulness_is_that_of_the_same_paths_with_a_norm_after_the_branch(name, baseline):
    run = traced(name, baseline=baseline)
    circuit = pa.circuit(run, edges=25)
    assert circuit.faithfulness() == pytest.approx(kept_share(run, circuit), abs=1e-9)


@pytest.mark.parametrize("baseline", [(5, 2, 7), (5, 7)])
def test_a_saved_circuit_of_paths_comes_back_as_it_was(baseline, tmp_path):
    run, file = traced(baseline=baseline), tmp_path / "circuit.json"
    circuit = pa.circuit(run, paths=20)
    circuit.save(file)
    assert set(run.select(file)) == {row.path for row in pa.rank(run, top=20)}
    assert pa.patch(run, file, restore=True).effect / run.output == pytest.approx(circuit.faithfulness())
    saved = json.loads(file.read_text())
    del saved["pathalg"]
    file.write_text(json.dumps(saved))
    assert run.select(file).count() > 20


@pytest.mark.parametrize(
    ("file", "paths"),
    [("circuit-0.2.0.json", {"tok 0.0:q 1.0:k", "tok 0.0:v 1.0:k"}), ("circuit-format-1.json", {"tok 0.0:v 1.0:k"})],
)
def test_saved_circuits_of_every_format_load(file, paths):
    assert set(pa.expand("induction", DATA / file, rule="contrast")) == paths
    assert min(read_circuit(DATA / file).scores.values()) == pytest.approx(-9.9308, abs=1e-3)


@pytest.mark.parametrize(
    ("change", "message"),
    [({"format": 2}, "a later pathalg"), ({"sign": 0}, "damaged"), ({"paths": ["tok"]}, "not those of the edges")],
)
def test_what_is_refused_of_our_own_field(change, message, tmp_path):
    saved = json.loads((DATA / "circuit-format-1.json").read_text())
    saved["pathalg"] |= change
    (tmp_path / "a.json").write_text(json.dumps(saved))
    with pytest.raises(pa.PathalgError, match=message):
        pa.expand("induction", tmp_path / "a.json", rule="contrast")


@pytest.mark.parametrize(("target", "versus"), [(3, 4), (4, 3)])
def test_cpr_is_what_mib_finds_in_the_saved_file_whatever_the_sign(target, versus, tmp_path):
    """MIB takes the edges with the highest saved scores, and divides by the change from the baseline."""
    run, file = traced(target=target, versus=versus), tmp_path / "circuit.json"
    circuit = pa.circuit(run)
    circuit.save(file)
    saved, heights = json.loads(file.read_text()), []
    ordered = sorted(saved["edges"].values(), key=lambda edge: -edge["score"])
    shares = [0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1]
    for count in (int(share * len(ordered)) for share in shares):
        for i, edge in enumerate(ordered):
            edge["in_graph"] = i < count
        file.write_text(json.dumps(saved))
        paths = list(run.select(file)) if count else []
        heights.append(kept_share(run, paths) if paths else 0.0)
    assert circuit.curve().cpr == pytest.approx(float(torch.trapezoid(torch.tensor(heights), torch.tensor(shares))))


def test_eap_igs_mlp_nodes_are_ignored_in_a_model_with_no_mlps(tmp_path):
    saved, file = json.loads((DATA / "circuit-0.2.0.json").read_text()), tmp_path / "a.json"
    for name, inside in {"input->m0": True, "m0->a1.h0<q>": False, "a1.h1->m1": False, "m0->logits": True}.items():
        saved["edges"][name] = {"score": 0.0, "in_graph": inside}
    file.write_text(json.dumps(saved))
    assert set(pa.expand("induction", file, rule="contrast")) == {"tok 0.0:q 1.0:k", "tok 0.0:v 1.0:k"}
    saved["edges"]["input->m0"]["score"] = 0.5
    file.write_text(json.dumps(saved))
    with pytest.raises(pa.PathalgError, match="which induction lacks"):
        pa.expand("induction", file, rule="contrast")


@pytest.mark.parametrize("restore", [False, True])
def test_a_patch_of_a_bare_mlp_gives_the_effect_of_swapping_its_output_too(restore):
    ids = [[5, 9, 3], [5, 2, 3]]
    own, other = ids[::-1] if restore else ids
    module, kept = tiny.oracle("gpt2").transformer.h[0].mlp, []
    with module.register_forward_hook(lambda _, x, out: kept.append(out)):
        tiny.logits("gpt2", other)
    with module.register_forward_hook(lambda *_: kept[0]):
        swapped = tiny.logits("gpt2", own)
    change = (swapped - tiny.logits("gpt2", own))[-1]
    patch = pa.patch(traced(baseline=ids[1]), "m0", restore=restore)
    assert (patch.effect, patch.through) == pytest.approx((0, float(change[3] - change[4])), abs=1e-4)
    assert "Patching its whole output is 'through m0'" in " ".join(str(patch).split())


def test_only_a_bare_step_has_the_figure_through_it():
    run = traced()
    for word in ("0.1", "0.0,1.1:k", "1._@-1"):
        assert pa.patch(run, word).through == pytest.approx(pa.patch(run, f"through {word}").effect)
    assert [pa.patch(run, text).through for text in ("tok", "... 0.1", "through 0.1", "head*")] == [None] * 4
    bare, whole = (pa.patch(run, text, each="head").senders for text in ("{}", "through {}"))
    assert [row["through"] for row in bare] == pytest.approx([row["effect"] for row in whole])
