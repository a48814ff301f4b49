import json
from dataclasses import replace
from functools import cache

import pytest
import slow
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import pathalg as pa
from pathalg.analyses.circuits.faithfulness import Point
from pathalg.layers import transformer
from pathalg.model.examples import Tokens
from pathalg.model.kinds import HEAD
from pathalg.model.nodes import TOK, Logits, Node, Path, Step

# Random patterns are often empty or zero.
pytestmark = pytest.mark.filterwarnings("ignore:.*(is empty|so it is 0)")

IDS, OTHER = [5, 9, 3], [5, 2, 7]


def unrolled(model, inside):
    """The logits of the literal tree: each port gets its own copy of all that is below it, at each position."""
    weights = model.weights()
    embedded = transformer.embed(weights, [[Tokens.plain(tuple(IDS))], [Tokens.plain(tuple(OTHER))]], [0])
    inputs, slots = (embedded.tok + embedded.pos)[:, 0], embedded.slots
    components = [None, *([part.build(shape, slots) for shape, part in stage] for stage in weights.network.stages())]

    @cache
    def leaves(sides):
        return torch.stack([inputs[side, at] for at, side in enumerate(sides)])

    @cache
    def head_or_mlp(n, index, unit, *belows):
        component = components[n][index]
        read = {
            port: component.read(x[None, None], port, slots) for port, x in zip(component.ports, belows, strict=True)
        }
        return component.combine(read, slots, {port: x[0, :, :0] for port, x in read.items()})[0, 0, :, unit]

    @cache
    def added(n, below, zs):
        """`zs` is by component, position and unit."""
        return below + sum(
            torch.stack([component.write(torch.stack([z[at] for z in units])) for at, units in enumerate(own)])
            for component, own in zip(components[n], zs, strict=True)
        )

    def stream(n, steps, written):
        """Every branch is walked. Equal branches give the very same tensor, which is what the caches go by."""
        if n == 0:
            paths = (Path(TOK, steps, "contrast", (at, *written)) for at in range(len(IDS)))
            return leaves(tuple(int(inside(path)) for path in paths))

        def z(index, at, unit):
            component = components[n][index]
            into = (Step(component.members[unit], port) for port in component.ports)
            return head_or_mlp(n, index, unit, *(stream(n - 1, (step, *steps), (at, *written)) for step in into))

        zs = tuple(
            tuple(tuple(z(index, at, unit) for unit in range(len(component.members))) for at in range(len(IDS)))
            for index, component in enumerate(components[n])
        )
        return added(n, stream(n - 1, steps, written), zs)

    return transformer.logits(weights.network, stream(len(components) - 1, (), ()))[-1]


@cache
def traced(name):
    return pa.trace(tiny.model(name), IDS, 3, 4, OTHER)


@pytest.mark.parametrize("name", ["gpt_neox", "gemma2/narrow"])
@settings(max_examples=8)
@given(slow.patterns("contrast", positions=len(IDS)), st.booleans())
def test_a_patch_equals_the_unrolled_tree(name, pattern, restore):
    logits = unrolled(tiny.model(name), lambda path: slow.matches(pattern, path) != restore)
    assert pa.patch(traced(name), pattern, restore=restore).patched == pytest.approx(
        float(logits[3] - logits[4]), abs=1e-9
    )


@pytest.mark.parametrize("pattern", ["... 0.1:v@1 ... 1._:k ...", "through 1.0:q avoiding m0@1", "tok@1 ... order 1"])
def test_ports_and_positions_in_a_model_with_shared_keys(pattern):
    logits = unrolled(tiny.model("qwen3/narrow"), lambda path: slow.matches(pattern, path))
    result = pa.patch(traced("qwen3/narrow"), pattern)
    assert abs(result.effect) > 1e-4
    assert result.patched == pytest.approx(float(logits[3] - logits[4]), abs=1e-9)


@pytest.mark.parametrize("name", tiny.CONFIGS)
def test_no_paths_give_the_clean_run_and_all_the_baseline(name):
    run = pa.trace(tiny.model(name), tiny.IDS, 3, baseline=tiny.OTHER)
    clean, baseline = (float(tiny.logits(name, ids)[-1].log_softmax(-1)[3]) for ids in (tiny.IDS, tiny.OTHER))
    assert pa.patch(run, []).patched == pytest.approx(clean, abs=1e-4)
    assert pa.patch(run, "...").patched == pytest.approx(baseline, abs=1e-4)
    assert pa.patch(run, "...", restore=True).effect == pytest.approx(clean - baseline, abs=1e-4)
    whole = pa.circuit(run, edges=10**6)
    assert pa.patch(run, whole).patched == pytest.approx(baseline, abs=1e-4)
    assert pa.evaluate(run, whole) == pytest.approx(clean - baseline, abs=1e-4)


def hooked(ids, sources):
    """transformers' logits, with head 0.4's output replaced by its mean on `sources`."""
    module, kept = tiny.oracle("llama").model.layers[0].self_attn.o_proj, []
    with module.register_forward_pre_hook(lambda _, x: kept.append(x[0])):
        for source in sources:
            tiny.logits("llama", source)
    replaced = torch.cat(kept).mean(0, keepdim=True)[..., 32:40]
    with module.register_forward_pre_hook(lambda _, x: torch.cat([x[0][..., :32], replaced, x[0][..., 40:]], -1)):
        return tiny.logits("llama", ids)[-1]


@pytest.mark.parametrize("measure", ["logit", "logprob", "kl"])
def test_through_a_head_replaces_its_output(measure):
    run = pa.trace(tiny.model("llama"), tiny.IDS, 3, baseline=tiny.OTHER)
    patched, clean = hooked(tiny.IDS, [tiny.OTHER]), tiny.logits("llama", tiny.IDS)[-1].log_softmax(-1)
    expected = {"logit": patched[3], "logprob": patched.log_softmax(-1)[3]}
    expected["kl"] = (clean.exp() * (clean - patched.log_softmax(-1))).sum()
    assert pa.patch(run, "through 0.4", measure=measure).patched == pytest.approx(float(expected[measure]), abs=1e-5)


@pytest.mark.parametrize("memory", [4, 1e-5])
def test_the_mean_is_over_baselines_of_the_same_length(memory):
    prompts = [[1, 2, 3], [4, 5, 6, 7], [8, 9, 10], [2, 2, 6, 1]]
    baselines = [[1, 12, 3], [4, 5, 16, 7], [8, 9, 11], [2, 7, 6, 1]]
    same = [[b for b in baselines if len(b) == len(prompt)] for prompt in prompts]
    patched = torch.stack([hooked(prompt, sources)[3] for prompt, sources in zip(prompts, same, strict=True)])
    effects = patched - torch.stack([tiny.logits("llama", prompt)[-1, 3] for prompt in prompts])
    run = pa.trace(tiny.model("llama"), prompts, 3, baseline=baselines, measure="logit", memory=memory)
    result = pa.patch(run, "through 0.4", replacement="mean")
    assert (result.effect, result.standard_error) == pytest.approx(
        (effects.mean().item(), effects.std().item() / 4**0.5), abs=1e-5
    )


def test_the_divergence_takes_no_account_of_a_versus():
    run = pa.trace(tiny.model("llama"), tiny.IDS, 3, 4, tiny.OTHER)
    clean, patched = tiny.logits("llama", tiny.IDS)[-1].softmax(-1), hooked(tiny.IDS, [tiny.OTHER]).softmax(-1)
    expected = float((clean * (clean / patched).log()).sum())
    assert expected > 1e-4
    assert pa.patch(run, "through 0.4", measure="kl").patched == pytest.approx(expected, rel=1e-2)


def test_a_frozen_path_is_patched_from_all_that_leads_into_it():
    ranking = pa.rank(pa.trace(tiny.model("gpt2"), IDS, 3, 4, OTHER, rule="frozen"), top=100, check=True)
    rows = {str(row.path): row for row in ranking}
    assert rows["m0 1.1"].patch_effect == pytest.approx(pa.patch(traced("gpt2"), "... m0 1.1:v").effect)
    assert rows["tok 0.0"].restore_effect == pytest.approx(pa.patch(traced("gpt2"), "tok 0.0:v", restore=True).effect)
    assert rows["bU"].patch_effect is None


def test_a_frozen_path_means_the_same_to_a_sum_and_a_patch():
    pa.evaluate(traced("gpt2"))  # a run's first sum also checks its total, in a wider sweep that rounds differently
    for row in pa.rank(pa.trace(tiny.model("gpt2"), IDS, 3), "tok,m0 0._? 1._"):
        assert pa.evaluate(traced("gpt2"), row) == pa.patch(traced("gpt2"), row.path).contrast


def test_a_sweep_is_one_patch_for_each_sender():
    sweep = pa.patch(traced("gpt2"), "... {} 1._:q ...", each="_")
    assert list(sweep.patches) == ["0.0", "0.1", "m0"]
    for sender, result in sweep.patches.items():
        assert result.effect == pytest.approx(pa.patch(traced("gpt2"), f"... {sender} 1._:q ...").effect)


def test_patching_needs_a_baseline():
    with pytest.raises(pa.PathalgError, match="needs a baseline"):
        pa.patch(pa.trace(tiny.model("gpt2"), IDS, 3), "0.0")


def hops(path):
    return list(
        zip(map(str, path.nodes), [*((str(s.node), s.port) for s in path.steps), (str(Logits()), "")], strict=True)
    )


@pytest.mark.parametrize("rule", ["frozen", "gate", "contrast"])
@pytest.mark.parametrize("name", tiny.NARROW)
def test_an_edges_score_is_the_sum_of_the_paths_over_it(name, rule):
    run = pa.trace(tiny.model(name), [IDS, [1, 2, 4]], 3, 4, [OTHER, [6, 2, 4]], rule=rule)
    values, graph = slow.values(tiny.model(name), run), pa.edges(run)
    assert {(a, (b, port)) for a, b, port in graph.edges} == {hop for path in values for hop in hops(path)}
    for a, b, port, score in graph.edges(keys=True, data="score"):
        assert score == pytest.approx(sum(v for path, v in values.items() if (a, (b, port)) in hops(path)), abs=1e-9)
    assert graph.nodes["1.0"]["score"] == pytest.approx(
        sum(v for p, v in values.items() if Node(HEAD, 1, 0) in p.nodes)
    )


@pytest.mark.parametrize("count", [8, 15, 30])
@pytest.mark.parametrize("name", ["gpt2", "gpt_neox", "qwen3/narrow", "gemma2/narrow", "olmo2/narrow"])
def test_a_circuit_is_its_largest_edges_without_dead_ends(name, count):
    run, values = traced(name), slow.values(tiny.model(name), traced(name))
    ordered = sorted(pa.edges(run).edges(keys=True, data="score"), key=lambda edge: -abs(edge[3]))
    top = {(a, (b, port)) for a, b, port, _ in ordered[:count]}
    inside = [path for path in values if top.issuperset(hops(path))]
    circuit = pa.circuit(run, edges=count)
    assert set(circuit) == set(inside)
    assert {(r["from"], (r["to"], r["port"])) for r in circuit.records()} == {hop for p in inside for hop in hops(p)}
    assert pa.evaluate(run, circuit) == pytest.approx(sum(values[path] for path in inside), abs=1e-9)
    assert {row.path for row in pa.rank(run, circuit, 500)} == set(inside)
    for restore in (False, True):  # one pass, against the tree
        assert pa.patch(run, circuit, restore=restore).patched == pytest.approx(
            pa.patch(run, inside, restore=restore).patched
        )


def test_a_circuit_of_paths_and_its_export(tmp_path):
    run = traced("gpt2")
    circuit, top = pa.circuit(run, paths=4), [row.path for row in pa.rank(run, top=4)]
    assert set(circuit) == set(top)
    circuit.save(tmp_path / "graph.json")
    saved = json.loads((tmp_path / "graph.json").read_text())
    assert saved["cfg"] == {"n_layers": 2, "n_heads": 2, "d_model": 24, "parallel_attn_mlp": False}
    assert list(saved["nodes"]) == ["input", "a0.h0", "a0.h1", "m0", "a1.h0", "a1.h1", "m1", "logits"]
    assert len(saved["edges"]) == 6 + 3 + 24 + 6 + 7
    score = saved["pathalg"]["sign"] * saved["edges"]["a0.h1->a1.h0<q>"]["score"]
    assert score == pytest.approx(pa.evaluate(run, "... 0.1 1.0:q ..."))
    assert sum(edge["in_graph"] for edge in saved["edges"].values()) == len({hop for p in top for hop in hops(p)})


def test_faithfulness_is_by_real_patching_on_the_run_given():
    other = pa.trace(tiny.model("gpt2"), [1, 2, 4], 3, 4, [6, 2, 5])
    curve = pa.circuit(traced("gpt2")).curve(other)
    half = pa.patch(other, pa.circuit(traced("gpt2"), edges=23), restore=True)
    assert pa.circuit(traced("gpt2"), edges=23).faithfulness(other) == pytest.approx(half.effect / other.output)
    heights = [point.faithfulness for point in curve.points]
    assert (heights[0], heights[-2], heights[-1]) == pytest.approx((0, half.effect / other.output, 1))


def test_cpr_takes_edges_by_signed_score_and_cmd_by_magnitude():
    run, values = traced("gpt2"), slow.values(tiny.model("gpt2"), traced("gpt2"))
    sign, curve = 1 if run.output > 0 else -1, pa.circuit(run).curve()
    edges = [((a, (b, port)), score) for a, b, port, score in pa.edges(run).edges(keys=True, data="score")]
    shares = torch.tensor([0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1], dtype=torch.float64)

    def heights(key):
        ordered = [edge for edge, score in sorted(edges, key=lambda pair: -key(pair[1]))]
        tops = [set(ordered[: int(share * len(edges))]) for share in shares]
        circuits = [[path for path in values if top.issuperset(hops(path))] for top in tops]
        return shares.new_tensor([pa.patch(run, paths, restore=True).effect / run.output for paths in circuits])

    by_magnitude = heights(abs)
    assert curve.cpr == pytest.approx(float(torch.trapezoid(heights(lambda score: sign * score), shares)))
    assert curve.cmd == pytest.approx(float(torch.trapezoid((1 - by_magnitude).abs(), shares)))


def test_the_distance_counts_a_circuit_that_overshoots():
    heights = {0.0: 0.0, 0.5: 2.0, 1.0: 1.0}
    curve = replace(pa.circuit(traced("gpt2")).curve(), points=[Point(x, 0, f, f, f) for x, f in heights.items()])
    assert (curve.cpr, curve.cmd, curve.to_dict()["random_cmd"]) == (1.25, 0.75, 0.75)


def test_a_sweep_names_its_set_by_a_pattern():
    run = traced("gpt2")
    route = pa.explain(run, names={"a": "0.0"}).routes[0]
    given = {
        "through 1.0": pa.expand(tiny.model("gpt2"), "through 1.0"),
        route.pattern: route,
        "(0.0) | (m0)": ["0.0", "m0"],
    }
    assert [pa.patch(run, paths, each="position").pattern for paths in given.values()] == list(given)
