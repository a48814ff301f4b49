"""Neurons as steps and as sources, against the oracle, enumeration and hooks on transformers."""

import json
from functools import cache

import hooks
import pytest
import tiny
import torch
from conftest import hub_model
from hooks import assert_top, through
from split_oracle import SplitOracle

import pathalg as pa

IDS, OTHER, SHORT = [5, 9, 3, 7], [5, 2, 3, 8], [5, 2, 7]
ROWS = [(IDS, OTHER), ([4, 6, 1, 2], [4, 6, 7, 2]), ([8, 8, 3, 1], [9, 8, 3, 1])]
FAMILIES = [name for name in tiny.CONFIGS if "/" not in name]
RULES = ["frozen", "gate", "contrast"]


def traced(name, rows=ROWS[:1], **options):
    return pa.trace(tiny.model(name), [p for p, _ in rows], 3, 4, [b for _, b in rows], **options)


@cache
def enumerated(name, layers, ids=tuple(IDS), other=tuple(OTHER)):
    slots = hooks.slots(traced(name, [(list(ids), list(other))]), ids, other)
    return SplitOracle(tiny.oracle(name), slots, 3, 4).values(neurons=dict.fromkeys(layers, 20))


@pytest.mark.parametrize(
    ("name", "layer", "other"),
    [("gpt2", 0, SHORT), ("gpt_neox", 1, OTHER), ("gemma2/narrow", 0, SHORT), ("olmo2/narrow", 1, OTHER)],
)
def test_a_split_ranking_and_its_nodes_equal_the_oracle(name, layer, other):
    run, values = traced(name, [(IDS, other)]), enumerated(name, (layer,), other=tuple(other))
    inside = {path: value for path, value in values.items() if f"m{layer}." in path}
    for prove in (False, True):
        assert_top(pa.rank(run, top=15, split=f"m{layer}", prove=prove), values, 15)
        assert_top(pa.rank(run, f"through m{layer}._", 15, prove=prove), inside, 15)
    found = {node["node"]: node["value"] for node in pa.nodes(run, split=f"m{layer}").nodes}
    assert {f"m{layer}.{i}" for i in range(20)} <= set(found)
    assert found == pytest.approx({node: through(values, node) for node in found}, abs=1e-7)
    last = pa.evaluate(run, f"... m{layer}._", by="last").groups
    assert len(last) == 20
    expected = {unit: sum(v for path, v in values.items() if path.split()[-1] == unit) for unit in last}
    assert last == pytest.approx(expected, abs=1e-7)


@pytest.mark.parametrize("memory", [2, 1e-3])
@pytest.mark.parametrize("prove", [False, True])
def test_a_split_ranking_over_rows_is_that_of_the_oracles_means(prove, memory):
    rows = [enumerated("gpt2", (1,), tuple(p), tuple(b)) for p, b in ROWS]
    means = {path: sum(row[path] for row in rows) / 3 for path in rows[0] if "m1." in path}
    run = traced("gpt2", ROWS, memory=memory)
    assert (len(run.executor.shares()) > 1) == (memory < 1)
    assert_top(pa.rank(run, "through m1._", 12, prove=prove), means, 12)


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("name", ["gpt2", "gemma2/narrow"])
def test_a_ranking_with_positions_is_the_top_of_each_placed_paths_own_sum(name, rule):
    run = traced(name, [([5, 9], [2, 3])], rule=rule)
    start, port = ("" if rule == "frozen" else "tok@{0} "), ":v" * (rule == "contrast")
    paths = [f"{start}m0.{i}@{{0}} 1.{h}{port}@1".format(at) for i in range(3, 9) for h in (0, 1) for at in (0, 1)]
    values = {path: pa.evaluate(run, path) for path in paths}
    for prove in (False, True):
        pattern = f"{'tok ' * bool(start)}m0.3-8 1._{port}"
        assert_top(pa.rank(run, pattern, 8, positions=True, prove=prove), values, 8)


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("name", FAMILIES)
def test_an_mlp_is_the_union_of_its_neurons_in_every_family(name, rule):
    run, model = traced(name, rule=rule), tiny.model(name)
    whole = pa.evaluate(run, "through m0")
    found = {node["node"]: node["value"] for node in pa.nodes(run, split="mlp").nodes}
    assert sum(v for node, v in found.items() if node.startswith("m0.")) == pytest.approx(whole, abs=1e-9)
    assert pa.evaluate(run, "through m0._") == pytest.approx(whole, abs=1e-9)
    assert pa.evaluate(run, "through m0.7") == pytest.approx(found["m0.7"], abs=1e-9)
    pattern = "m0.6-8 1.0" if rule == "frozen" else "tok m0.6-7 m1.2-4"
    values = {path: pa.evaluate(run, path) for path in pa.expand(model, pattern, rule=rule)}
    assert_top(pa.rank(run, pattern, 3), values, 3)
    proven = pa.rank(run, top=5, split="mlp", prove=True)
    assert [row.path for row in pa.rank(run, top=5, split="mlp")] == [row.path for row in proven]
    assert [row.value for row in proven] == pytest.approx([pa.evaluate(run, row.path) for row in proven], abs=1e-9)
    assert proven.total == pytest.approx(run.output, abs=1e-9)


def test_under_frozen_a_neuron_is_its_activation_times_its_output_weights():
    model = hooks.double("gpt2")
    down, norm = hooks.writer(model, 1), model.transformer.ln_f
    direction = (model.lm_head.weight[3] - model.lm_head.weight[4]) * norm.weight
    scale = (hooks.entering(model, IDS, norm)[-1].var(correction=0) + norm.eps).rsqrt()
    direction = (direction - direction.mean()) * scale
    values = hooks.entering(model, IDS, down)[-1] * (down.weight @ direction)
    expected = {f"m1.{i}": float(v) for i, v in enumerate(values)} | {"m1.bias": float(down.bias @ direction)}
    run = traced("gpt2", rule="frozen")
    assert pa.evaluate(run, "m1._", by="source").groups == pytest.approx(expected, abs=1e-9)
    assert pa.evaluate(run, "m1.bias") == pytest.approx(expected["m1.bias"], abs=1e-9)
    assert_top(pa.rank(run, "m1", 21, split="m1", prove=True), expected, 21)


def with_neuron(model, ids, layer, neuron, values):
    def change(x):
        x = x.clone()
        x[..., neuron] = values
        return x

    logits = hooks.logits(model, ids, hooks.writer(model, layer), change)
    return float(logits[3] - logits[4])


@pytest.mark.parametrize("name", FAMILIES)
def test_patching_a_neuron_equals_a_hook(name):
    model, run = hooks.double(name), traced(name, ROWS)
    down, embed = hooks.writer(model, 0), model.get_input_embeddings()
    own, others = (torch.stack([hooks.entering(model, row[side], down)[:, 7] for row in ROWS]) for side in (0, 1))

    def hooked(values, side=0):
        return pytest.approx(
            sum(with_neuron(model, row[side], 0, 7, v) for row, v in zip(ROWS, values, strict=True)) / 3, abs=2e-5
        )

    assert pa.patch(run, "through m0.7").patched == hooked(others)
    assert pa.patch(run, "through m0.7", restore=True).patched == hooked(own, 1)
    assert pa.patch(run, "through m0.7", replacement="zero").patched == hooked(own * 0)
    assert pa.patch(run, "through m0.7", replacement="mean").patched == hooked([others.mean(0)] * 3)
    scaled = [torch.lerp(embed(torch.tensor([b])), embed(torch.tensor([p])), 2.0) for p, b in ROWS]
    assert pa.patch(run, "through m0.7", scale=2).patched == hooked(
        [hooks.entering(model, x, down)[:, 7] for x in scaled]
    )


@pytest.mark.parametrize("name", ["gpt2", "gemma2"])
def test_patching_a_neuron_of_an_unequal_pair_takes_the_baselines_activations_slot_by_slot(name):
    model, run = hooks.double(name), traced(name, [(IDS, SHORT)])
    others = hooks.entering(model, SHORT, hooks.writer(model, 0))[[0, 1, 1, 2], 7]
    assert pa.patch(run, "through m0.7").patched == pytest.approx(with_neuron(model, IDS, 0, 7, others), abs=1e-5)
    zeroed = pa.patch(run, "through m0.7", replacement="zero").patched
    assert zeroed == pytest.approx(with_neuron(model, IDS, 0, 7, 0), abs=1e-5)
    for options in ({}, {"scale": 2}):
        whole = pa.patch(run, "tok 0.0:v m0 1._:k", **options).patched
        assert pa.patch(run, "tok 0.0:v m0._ 1._:k", **options).patched == pytest.approx(whole, abs=1e-9)


@pytest.mark.parametrize(
    "unit", ["m0", "m0._", "m_.1", "m0.1-2", "m0.bias", "0.1", "m0.1@2", "m0.1,m0.2", "m0.1 m1", 3]
)
def test_only_one_neuron_can_be_looked_at(unit):
    with pytest.raises(pa.PathalgError, match="name one neuron or feature"):
        pa.neuron(tiny.model("gpt2"), unit)


def test_each_neuron_and_a_checked_ranking_equal_hooks():
    model, run = hooks.double("gemma2/narrow"), traced("gemma2/narrow")
    own, others = (hooks.entering(model, ids, hooks.writer(model, 1)) for ids in (IDS, OTHER))
    expected = {f"m1.{i}": with_neuron(model, IDS, 1, i, others[:, i]) for i in range(20)}
    swept = pa.patch(run, "through {}", each="m1._")
    assert {name: patch.patched for name, patch in swept.patches.items()} == pytest.approx(expected, abs=1e-5)
    for row in pa.rank(run, "through m1._", 3, check=True):
        assert row.patch_effect == pytest.approx(pa.patch(run, row.path).effect, abs=1e-9)
    placed = torch.cat([own[:-1, 5], others[-1:, 5]])
    assert pa.patch(run, "through m1.5@-1").patched == pytest.approx(with_neuron(model, IDS, 1, 5, placed), abs=1e-5)


@pytest.mark.parametrize("rule", RULES)
def test_decoding_a_neuron_gives_its_share_of_each_centred_logit(rule):
    for token in pa.decode(traced("gpt2", rule=rule), "through m0.7", 2).raises:
        run = pa.trace(tiny.model("gpt2"), IDS, token["id"], baseline=OTHER, rule=rule, measure="centred")
        assert token["value"] == pytest.approx(pa.evaluate(run, "through m0.7"), abs=1e-9)


@pytest.mark.parametrize("rule", RULES)
def test_a_saved_split_ranking_is_drawn_as_it_was(rule, tmp_path):
    ranking = pa.rank(traced("gpt2", rule=rule), "through mlp", 30, split="mlp", positions=True)
    ranking.save(tmp_path / "a.json")
    assert pa.render(tmp_path / "a.json").source == pa.render(ranking).source


@pytest.mark.parametrize("name", ["gpt2", "gemma2"])
def test_what_a_neuron_is_equals_dense_matrices_and_hooks(name):
    model, found = hooks.double(name), pa.neuron(tiny.model(name), "m1.7", IDS, SHORT, top=3)
    down = hooks.writer(model, 1)
    if name == "gpt2":
        written = (down.weight[7] - down.weight[7].mean()) * model.transformer.ln_f.weight
    else:
        gains = (1 + hooks.block(model, 1).post_feedforward_layernorm.weight) * (1 + model.model.norm.weight)
        written = down.weight[:, 7] * gains
    logits = model.lm_head.weight @ written
    for tokens, largest in ((found.raises, True), (found.lowers, False)):
        best = (logits - logits.mean()).topk(3, largest=largest)
        assert [token["id"] for token in tokens] == best.indices.tolist()
        assert [token["value"] for token in tokens] == pytest.approx(best.values.tolist(), abs=1e-6)
    for side, ids in (("prompt", IDS), ("baseline", SHORT)):
        expected = hooks.entering(model, ids, down)[:, 7].tolist()
        assert [token["activation"] for token in found.activations[side]] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("name", ["gpt2", "gemma2"])
def test_top_contexts_are_where_a_hook_finds_the_neuron_strongest(name, tmp_path):
    from test_questions import with_letters

    text, model = "abcdefghijklmnopqrsdcbahgfesrqpk", hooks.double(name)
    (tmp_path / "a.txt").write_text(text)
    peaks = []
    for window in (text[i : i + 15] for i in range(0, len(text), 15)):
        fired = hooks.entering(model, [0] + [ord(c) - 96 for c in window], hooks.writer(model, 1))[1:, 7]
        peaks += [(float(value), window[:at][-10:], window[at]) for at, value in enumerate(fired)]
    expected = sorted(peaks, key=lambda peak: -abs(peak[0]) if name == "gemma2" else -peak[0])[:6]
    contexts = pa.neuron(with_letters(name, add_bos=True), "m1.7", text=tmp_path / "a.txt", top=6).contexts
    assert [(c["before"], c["token"]) for c in contexts] == [peak[1:] for peak in expected]
    assert [c["activation"] for c in contexts] == pytest.approx([peak[0] for peak in expected], abs=1e-5)


def test_the_commands_take_neurons(cli, tmp_path):
    tiny.oracle("gpt2").save_pretrained(tmp_path / "m")
    question = ["--ids", "5,9,3,7", "--baseline-ids", "5,2,3,8", "--target-id", 3, "--versus-id", 4]
    values = enumerated("gpt2", (1,))

    def printed(*arguments):
        status, out, errors = cli(*arguments, "--json")
        assert status == 0, errors
        return json.loads(out)

    for row in printed("rank", "m", *question, "--split", "m1", "--prove")["paths"]:
        assert row["value"] == pytest.approx(values[row["path"]], abs=1e-4)
    for node in printed("nodes", "m", *question, "--split", "m1")["nodes"]:
        assert node["value"] == pytest.approx(through(values, node["node"]), abs=1e-4)
    assert printed("expand", "m", "--split", "m1", "--rule", "contrast")["count"] == len(values)
    explained = printed("explain", "m", *question, "--split", "mlp")
    for route in explained["routes"]:
        assert route["value"] == pytest.approx(pa.evaluate(traced("gpt2"), route["pattern"]), abs=1e-4)
    assert printed("neuron", "m", "m1.7", "--ids", "5,9")["name"] == "m1.7"
    assert cli("report", "m", "through m1", *question, "--split", "m1", "-o", "a.html")[0] == 0
    assert (
        str(max((p for p in values if "m1." in p), key=lambda p: abs(values[p]))) in (tmp_path / "a.html").read_text()
    )


@pytest.mark.xdist_group("hub")
def test_gpt2s_greater_than_neurons_have_the_prototypes_values():
    prompt = "The siege lasted from the year 15{} to the year 15"
    run = pa.trace(hub_model("gpt2"), prompt.format(48), "60", "30", prompt.format("01"))
    assert run.output == pytest.approx(6.3200, abs=1e-3)
    found = {node["node"]: node["value"] for node in pa.nodes(run, top=100, split="mlp").nodes}
    expected = {"m9.2967": 1.2588, "m0.2689": 0.9572, "m10.2937": 0.7695}
    assert {name: found[name] for name in expected} == pytest.approx(expected, abs=1e-3)
    found = {str(row.path): row.value for row in pa.rank(run, "through m10._", 10)}
    expected = {f"tok m0 9.1:v m10.{i}": value for i, value in {2937: 0.0992, 423: -0.0942, 2326: 0.0556}.items()}
    assert {path: found[path] for path in expected} == pytest.approx(expected, abs=1e-3)
