"""The routes and flows of `explain` on tiny random models, against paths listed one by one."""

import subprocess
from collections import defaultdict
from statistics import mean, stdev

import pytest
import sympy
import tiny
import torch
from conftest import program
from dictionary_files import write_sae
from explained import MIXED, enumerated, pair, single_rows

import pathalg as pa

pytestmark = pytest.mark.filterwarnings("ignore:.*no path of .* leads from")

# With tiny.IDS and tiny.OTHER, slots 3 and 6 differ.
CLASSES = dict.fromkeys((3, 6), "changed") | dict.fromkeys((4, 7), "after") | dict.fromkeys((5, 8), "between")


def is_in(word, members):
    return any(word == member or word.startswith((member + ":", member + ".")) for member in members.split(","))


def assert_adds_up(run, explanation):
    """Of an explanation that lists every route."""
    assert sum(route.value for route in explanation.routes) == pytest.approx(run.output, abs=1e-7)
    assert explanation.total == pytest.approx(run.output, abs=1e-7)
    for route in [*explanation.routes[:4], *explanation.routes[-1:]]:
        assert pa.evaluate(run, route.pattern) == pytest.approx(route.value, abs=1e-8)


# Routes and flows

NAMES = {"early": "0.0,0.1:v", "keys": "0.1:k,1.0:k", "memory": "m0", "late": "1.0,1.1:q,m1.1"}  # 1.0:k is in two


@pytest.mark.parametrize("name", ["gpt2", "gpt_neox"])
def test_routes_of_named_groups_equal_enumeration(name):
    paths, expected = enumerated(name, 2), defaultdict(float)
    for words, value in paths.items():
        expected[frozenset(n for n, members in NAMES.items() if any(is_in(w, members) for w in words))] += value
    explanation = pa.explain(pair(name), names=NAMES, top=16)
    found = {frozenset(route.groups): route.value for route in explanation.routes}
    assert dict.fromkeys(expected, 0.0) | found == pytest.approx(expected, abs=1e-8)
    assert explanation.ungrouped == pytest.approx(expected[frozenset()], abs=1e-8)
    for group in explanation.groups:
        assert group.value == pytest.approx(sum(v for key, v in expected.items() if group.name in key), abs=1e-8)
    allowed = ",".join([*NAMES.values(), "m1"])
    within = sum(value for words, value in paths.items() if all(is_in(word, allowed) for word in words))
    assert explanation.within == pytest.approx(within, abs=1e-8)


@pytest.mark.parametrize("name", ["gpt2", "gpt_neox"])
def test_flows_equal_enumeration(name):
    names, expected = {"a": "0.0,m0", "b": "0.1:v,1.1", "c": "m1"}, defaultdict(float)
    for words, value in enumerated(name).items():
        entries = [(n, w.partition(":")[2]) for w in words for n, members in names.items() if is_in(w, members)]
        for (sender, _), (reader, port) in zip([(None, ""), *entries], [*entries, (None, "")], strict=True):
            expected[sender, reader, port] += value
    found = {(f["from"], f["to"], f["port"]): f["value"] for f in pa.explain(pair(name), names=names).flows}
    assert dict.fromkeys(expected, 0.0) | found == pytest.approx(expected, abs=1e-8)


@pytest.mark.parametrize("name", ["gpt2", "gpt_neox", "olmo2/narrow"])
@pytest.mark.parametrize("baseline", [tiny.OTHER, [5, 9, 8, 2, 9, 4, 13, 6]], ids=["equal", "unequal"])
def test_routes_and_flows_are_the_same_wherever_the_sweeps_meet(name, baseline, monkeypatch):
    """The tests above check them against enumeration, with the backward sweep alone."""
    run, found = pa.trace(tiny.model(name), tiny.IDS, 3, 4, baseline), []
    for cut in (0, 1, 4, 5):
        monkeypatch.setattr("pathalg.analyses.explanation.routes.cheapest_cut", lambda _, cut=cut: cut)
        explanation = pa.explain(run, names=NAMES, top=16)
        routes = {route.pattern: route.value for route in explanation.routes}
        found.append(routes | {(f["from"], f["to"], f["port"]): f["value"] for f in explanation.flows})
        assert found[-1] == pytest.approx(found[0], abs=1e-9)


@pytest.mark.parametrize("name", [*tiny.NARROW, "gpt2/deep", "olmo2/narrow"])
def test_found_routes_add_up_and_equal_their_patterns(name):
    run = pair(name)
    assert_adds_up(run, pa.explain(run, top=64))


def test_found_routes_equal_a_listing_of_paths_with_positions():
    run = pair()
    explanation, expected = pa.explain(run, top=64), defaultdict(float)

    def members(group):
        for name in group.pattern.split(","):
            step, _, place = name.partition("@")
            yield from [f"m0@{place}", f"m1@{place}"] if step == "m0-1" else [name]

    group_of = {member: group.name for group in explanation.groups for member in members(group)}
    for row in pa.rank(run, top=10_000, positions=True, prove=True):
        steps = (word.split("@") for word in str(row.path).split()[1:])
        expected[frozenset(group_of.get(f"{s}@{CLASSES.get(int(at), -1)}") for s, at in steps) - {None}] += row.value
    found = {frozenset(route.groups): route.value for route in explanation.routes}
    assert dict.fromkeys(expected, 0.0) | found == pytest.approx(dict.fromkeys(found, 0.0) | expected, abs=1e-7)


def test_named_groups_may_have_positions():
    run = pair()
    explanation = pa.explain(run, names={"at 4": "0._@4", "last": ["1.0:v@-1", "m1@end"], "changed": "mlp@changed"})
    assert_adds_up(run, explanation)
    assert next(group for group in explanation.groups if group.name == "at 4").tokens == [run.tokens[4]]


def test_split_neurons_form_groups_of_their_own():
    run = pair()
    explanation = pa.explain(run, split="mlp", groups=8, top=256)
    assert_adds_up(run, explanation)
    assert any(group.description.startswith("neuron") for group in explanation.groups)


def test_the_largest_nodes_left_out_are_listed():
    nodes = pa.nodes(pair(), positions="named").nodes
    expected = [node["node"] for node in nodes if not node["node"].startswith("m0")][:5]
    assert [node["node"] for node in pa.explain(pair(), names={"m": "m0"}).missed][:5] == expected


def test_an_audit_names_the_heads_that_it_lacks_though_mlps_are_larger(monkeypatch):
    monkeypatch.setattr("pathalg.analyses.explanation.account.MISSED", 1)
    outside = [n["node"] for n in pa.nodes(pair(), positions="named").nodes if not n["node"].startswith("0.")]
    head = next(name for name in outside if ":" in name)
    explanation = pa.explain(pair(), names={"early": "0._"})
    assert [(node["node"], node["head"]) for node in explanation.missed] == [(outside[0], False), (head, True)]
    assert f"The largest heads in no group are {head}" in str(explanation)


def test_an_audits_faithfulness_is_the_model_with_the_other_heads_held_at_the_baseline():
    oracle, (prompt, baseline), held = tiny.oracle("gpt2"), [[3, 7, 2, 9], [3, 5, 2, 9]], []

    def difference(ids):
        logits = oracle(torch.tensor([ids])).logits[0, -1]
        return (logits[5] - logits[1]).item()

    first_heads = oracle.transformer.h[0].attn.c_proj
    with first_heads.register_forward_pre_hook(lambda _, z: held.append(z)):
        before = difference(baseline)
    with first_heads.register_forward_pre_hook(lambda *_: held[0]):
        restored = difference(prompt)
    explanation = pa.explain(pa.trace(tiny.model("gpt2"), prompt, 5, 1, baseline), names={"late": "1._"}, check=True)
    assert explanation.faithfulness == pytest.approx((restored - before) / (difference(prompt) - before), abs=1e-3)


def test_the_account_compiles_as_latex_with_names_as_text(tmp_path):
    explanation = pa.explain(pair(), names={r"50% \input{x} & $_#^~": "0._", "B": "1._", "name movers": "mlp"})
    written = explanation.latex()
    assert all(f"{abs(route.value):.3g}" in written for route in explanation.routes if abs(route.value) > 1e-3)
    preamble = r"\documentclass{article}\usepackage{amsmath}\begin{document}"
    (tmp_path / "a.tex").write_text(preamble + written + r"\end{document}")
    done = subprocess.run([program("pdflatex"), "-halt-on-error", "a.tex"], cwd=tmp_path, capture_output=True)
    assert (done.returncode, b"Overfull" in done.stdout) == (0, False), done.stdout[-2000:]


def test_a_route_or_a_group_is_accepted_wherever_a_set_is():
    run = pair()
    explanation = pa.explain(run)
    route, group = explanation.routes[0], explanation.groups[0]
    assert pa.evaluate(run, route) == pytest.approx(route.value)
    assert pa.evaluate(run, group) == pytest.approx(group.value)
    assert pa.evaluate(run, explanation.routes[:3]) == pytest.approx(sum(r.value for r in explanation.routes[:3]))
    assert (pa.rank(run, route, top=1).total, pa.nodes(run, route).total) == pytest.approx((route.value, route.value))
    logits = pa.decode(run, route).logits
    assert float(logits[3] - logits[4]) == pytest.approx(route.value)
    assert pa.patch(run, route).effect == pa.patch(run, route.pattern).effect
    assert pa.expand(tiny.model("gpt2"), route, rule="contrast").count() > 0


def test_the_expression_is_the_account():
    explanation = pa.explain(pair(), names={"first one": "0._", "x": "m1"}, top=3)
    first, x = (sympy.Symbol(name, commutative=False) for name in ("first one", "x"))
    assert float(explanation.expr.subs({first: 1, x: 1})) == pytest.approx(explanation.total)
    both = sum(v for words, v in enumerated("gpt2").items() if "m1" in words and words[0].startswith("0."))
    assert float(sympy.Add(*explanation.expr.args).coeff(x * first)) == pytest.approx(both)


def test_check_patches_each_route_both_ways():
    run = pair()
    for route in pa.explain(run, top=3, check=True).routes:
        patch, restore = (pa.patch(run, route.pattern, restore=restore).effect for restore in (False, True))
        assert (route.patch_effect, route.restore_effect) == pytest.approx((patch, restore), abs=1e-8)
        assert route.patched == pytest.approx((restore - patch) / 2)


# Any question


def test_mixed_templates_give_means_and_standard_errors():
    run, rows = pa.trace(tiny.model("gpt2"), **MIXED), single_rows()
    explanation = pa.explain(run, top=64)
    assert_adds_up(run, explanation)
    for route in explanation.routes[:2]:
        values = [pa.evaluate(row, route.pattern) for row in rows]
        assert (route.value, route.standard_error) == pytest.approx((mean(values), stdev(values) / 2), abs=1e-8)
    assert explanation.standard_error == pytest.approx(stdev(row.output for row in rows) / 2)


@pytest.mark.parametrize("name", ["gpt2", "qwen3/narrow"])
@pytest.mark.parametrize("baseline", [[5, 9, 8, 2, 9, 4, 13, 6], [5, 9, 3, 7, 11, 1, 1, 2, 9, 4, 13, 6]])
def test_unequal_pairs(name, baseline):
    run = pa.trace(tiny.model(name), tiny.IDS, 3, 4, baseline)
    explanation = pa.explain(run, top=64)
    assert_adds_up(run, explanation)
    change = tiny.logits(name, tiny.IDS)[-1] - tiny.logits(name, baseline)[-1]
    assert explanation.total == pytest.approx(float(change[3] - change[4]), abs=1e-4)
    assert explanation.direct == pytest.approx(pa.evaluate(run, "tok,pos order 0 avoiding mlp"), abs=1e-9)
    assert pa.render(explanation).source


@pytest.mark.parametrize("measure", ["logit", "centred", "logprob", "prob", lambda logits, _: logits[3].tanh()])
def test_every_measure(measure):
    run = pair(measure=measure)
    assert_adds_up(run, pa.explain(run, top=64))


def test_a_mask_is_a_baseline():
    run = pa.trace("two-layer", "She saw the green ship. It was a green", " ship", mask=" ship", dtype="float64")
    explanation = pa.explain(run, top=64)
    assert_adds_up(run, explanation)
    assert explanation.verdict == "explained"
    assert pa.render(explanation).source


def test_a_run_under_another_rule_is_explained_by_contrast():
    assert pa.explain(pair(rule="frozen")).total == pytest.approx(sum(enumerated("gpt2").values()))


def figures(explanation):
    return [explanation.total, *(r.value for r in explanation.routes), *(f["value"] for f in explanation.flows[:9])]


def test_tight_memory_changes_nothing():
    whole, tight = (pa.explain(pa.trace(tiny.model("gpt2"), **MIXED, memory=memory)) for memory in (2, 1e-4))
    assert figures(tight) == pytest.approx(figures(whole))
    assert str(tight) == str(whole)


def test_a_model_with_no_mlps():
    run = pa.trace(tiny.load_lens(), tiny.IDS, 3, 4, tiny.OTHER)
    assert_adds_up(run, pa.explain(run, top=64))
    assert pa.explain(run, names={"all": "head"}).within == pytest.approx(run.output)


def test_a_model_with_no_layers_has_only_its_direct_path():
    run = pa.trace("zero-layer", "She saw the", " ship", baseline="She saw of")
    explanation = pa.explain(run, check=True)
    assert (explanation.groups, explanation.verdict, pa.nodes(run).nodes) == ([], "explained", [])
    assert [route.value for route in explanation.routes] == pytest.approx([run.output], abs=1e-4)
    assert "direct path from the input to the logits carries 100%" in " ".join(str(explanation).split())
    assert pa.render(explanation).source


@pytest.mark.filterwarnings("ignore::pathalg.PathalgWarning")  # a random dictionary fits badly
@pytest.mark.parametrize("site", ["resid_pre", "transcoder"])
def test_features_join_groups(site, tmp_path):
    model = pa.load(tiny.oracle("gpt2"), features=write_sae(tmp_path / "sae", 1, site, 24, 12, 0), dtype="float64")
    run = pa.trace(model, tiny.IDS, 3, 4, tiny.OTHER)
    assert_adds_up(run, pa.explain(run, split="f1", top=64))
    named = pa.explain(run, names={"features": "f1._", "heads": "head"})
    assert_adds_up(run, named)
    assert named.within == pytest.approx(run.output)
