"""Dictionary features as steps, against an oracle that reads the files itself, and against hooks on transformers."""

import json
import warnings

import hooks
import pytest
import tiny
import torch
from dictionary_files import write_sae
from hooks import assert_top, through
from safetensors.torch import save_file
from split_oracle import Sae, SplitOracle

import pathalg as pa

# Random dictionaries rebuild nothing.
pytestmark = pytest.mark.filterwarnings("ignore:.*reconstruction error")

IDS, OTHER, SHORT = [5, 9, 3, 7], [5, 2, 3, 8], [5, 2, 7]
ROWS = [(IDS, OTHER), ([4, 6, 1, 2], [4, 6, 7, 2]), ([8, 8, 3, 1], [9, 8, 3, 1])]
CENTRED = {"metadata": {"model_from_pretrained_kwargs": {"center_writing_weights": True}}}
EARLY = "blocks.0.mlp.hook_out"
CASES = {
    "input": ("gpt2", 0, "resid_pre", {}),
    "centred": ("gpt2", 1, "resid_pre", CENTRED),
    "middle, gated": ("gpt2", 0, "resid_mid", {"architecture": "gated"}),
    "last, top-k": ("qwen3/narrow", 1, "resid_post", {"architecture": "topk", "k": 2}),
    "parallel stream": ("gpt_neox", 0, "resid_post", {"normalize_activations": "layer_norm"}),
    "rescaled": ("gemma2/narrow", 1, "resid_mid", {"normalize_activations": "constant_norm_rescale"}),
    "centred output": ("gpt2", 0, "mlp_out", CENTRED | {"architecture": "jumprelu"}),
    "normed output": ("gemma2/narrow", 0, "mlp_out", {"architecture": "jumprelu"}),
    "early output": ("gemma2/narrow", 0, "mlp_out", {"metadata": {"hook_name": EARLY}}),
    "parallel transcoder": ("gpt_neox", 0, "transcoder", {"architecture": "skip_transcoder"}),
    "early transcoder": ("gemma2/narrow", 0, "transcoder", {"metadata": {"hook_name_out": EARLY}}),
    "gainless transcoder": ("gemma2/narrow", 1, "transcoder", {"reads": "ln2.hook_normalized"}),
    "stream transcoder": ("gpt2", 0, "transcoder", {"reads": "hook_resid_mid", "architecture": "jumprelu_transcoder"}),
}
every_case = pytest.mark.parametrize("case", CASES)


def made(folder, case, n_features=4):
    name, layer, site, fields = CASES[case]
    return name, Sae(write_sae(folder / f"f{layer}", layer, site, 24, n_features, seed=layer, **fields))


def loaded(name, *saes):
    return pa.load(tiny.model(name), features=[sae.folder for sae in saes])


def traced(model, rows=ROWS[:1], **options):
    return pa.trace(model, [p for p, _ in rows], 3, 4, [b for _, b in rows], **options)


def oracle_of(name, ids=IDS, other=OTHER):
    return SplitOracle(tiny.oracle(name), hooks.slots(traced(tiny.model(name), [(ids, other)]), ids, other), 3, 4)


@pytest.mark.parametrize(
    ("case", "other"),
    [(case, OTHER) for case in CASES] + [(case, SHORT) for case in ("centred", "parallel stream", "early output")],
)
def test_rankings_nodes_and_the_rest_equal_the_oracle(case, other, tmp_path):
    name, sae = made(tmp_path, case)
    run, values = traced(loaded(name, sae), [(IDS, other)]), oracle_of(name, IDS, other).values([sae])
    assert sum(values.values()) == pytest.approx(run.output, abs=1e-6)
    f = f"f{sae.layer}"
    featured = {path: value for path, value in values.items() if f"{f}." in path and "rest" not in path}
    for prove in (False, True):
        assert_top(pa.rank(run, top=15, split=f, prove=prove), values, 15)
        assert_top(pa.rank(run, f"through {f}._", 10, prove=prove), featured, 10)
    found = pa.nodes(run, split="features").to_dict()
    nodes = {node["node"]: node["value"] for node in found["nodes"]}
    assert nodes == pytest.approx({node: through(values, node) for node in nodes}, abs=1e-7)
    assert found["dictionaries"][0]["rest_share"] == pytest.approx(through(values, f"{f}.rest") / run.output, abs=1e-6)
    assert pa.evaluate(run, f"through {f}.2") == pytest.approx(through(values, f"{f}.2"), abs=1e-7)
    last = pa.evaluate(run, f"through {f}", by="last").groups
    crossing = {path: value for path, value in values.items() if f"{f}." in path}
    expected = {k: sum(v for p, v in crossing.items() if p.split()[-1].partition(":")[0] == k) for k in last}
    assert last == pytest.approx(expected, abs=1e-7)
    assert sum(last.values()) == pytest.approx(sum(crossing.values()), abs=1e-7)


@pytest.mark.parametrize("memory", [2, 1e-3])
def test_two_dictionaries_over_rows_that_fire_different_features(memory, tmp_path):
    stream = Sae(write_sae(tmp_path / "a", 1, "resid_post", 24, 8, 0, "topk", k=1))
    across = Sae(write_sae(tmp_path / "b", 0, "transcoder", 24, 3, 1, bias=-0.5))
    oracles = [oracle_of("gpt2", *row) for row in ROWS[:2]]
    assert len({tuple(stream.activations(o.last[:, -1]).any(0).tolist()) for o in oracles}) > 1
    rows = [oracle.values([stream, across]) for oracle in oracles]
    means = {path: sum(row[path] for row in rows) / 2 for path in rows[0]}
    run = traced(loaded("gpt2", stream, across), ROWS[:2], memory=memory)
    both = {path: value for path, value in means.items() if "f0." in path and "rest" not in path}
    for prove in (False, True):
        assert_top(pa.rank(run, top=20, split="features", prove=prove), means, 20)
        assert_top(pa.rank(run, "through f0._ through f1._", 8, prove=prove), both, 8)
    nodes = {node["node"]: node["value"] for node in pa.nodes(run, split="features").nodes}
    assert nodes == pytest.approx({node: through(means, node) for node in nodes}, abs=1e-7)
    for row in pa.rank(run, top=5, split="features", positions=True, prove=True):
        assert pa.evaluate(run, row.path) == pytest.approx(row.value, abs=1e-9)


@pytest.mark.parametrize(
    "case", ["input", "middle, gated", "last, top-k", "parallel stream", "early output", "parallel transcoder"]
)
def test_a_pattern_that_names_no_feature_is_untouched_by_a_dictionary(case, tmp_path):
    (name, sae), rows = made(tmp_path, case), [*ROWS[1:], (IDS, SHORT)]
    model, plain = loaded(name, sae), traced(tiny.model(name), rows)
    run = traced(model, rows)
    for pattern in ("tok m0 1.1:v", "... 0._@-1 ... _ avoiding m1", "through 1.0:q", "tok _ _ order 1"):
        split = pa.expand(model, pattern, rule="contrast", split="features")
        assert [pa.evaluate(run, p) for p in (pattern, split)] == pytest.approx([pa.evaluate(plain, pattern)] * 2)
        for options in ({}, {"replacement": "mean"}, {"replacement": "zero"}, {"scale": 2, "restore": True}):
            expected = pa.patch(plain, pattern, **options).patched
            assert pa.patch(run, split, **options).patched == pytest.approx(expected, abs=1e-9), (pattern, options)


def with_added(model, sae, ids, vector):
    """The logit difference with a vector [pos, d_model] added where the dictionary writes."""
    block = hooks.block(model, sae.layer)
    if sae.writes == "hook_resid_mid":
        module = next(getattr(block, name) for name in ("attn", "post_attention_layernorm") if hasattr(block, name))
    elif sae.writes == "hook_mlp_out":
        module = getattr(block, "post_feedforward_layernorm", block.mlp)
    else:
        module = block if sae.on_stream else block.mlp

    def change(x):
        return (x[0] + vector, *x[1:]) if isinstance(x, tuple) else x + vector

    logits = hooks.logits(model, ids, module, change, after=sae.writes != "hook_resid_pre")
    return pytest.approx(float(logits[3] - logits[4]), abs=1e-5)


@every_case
def test_patching_a_feature_adds_the_change_in_its_activation_times_its_decoder(case, tmp_path):
    name, sae = made(tmp_path, case, 12)
    run, model, (given, _) = traced(loaded(name, sae)), hooks.double(name), oracle_of(name).seen(sae)
    f = sae.coefficients(given)
    i = int((f[0] - f[1])[-1].abs().argmax())
    pattern, (own, other) = f"through f{sae.layer}.{i}", f[..., i, None] * sae.w["W_dec"][i]
    assert pa.patch(run, pattern).patched == with_added(model, sae, IDS, other - own)
    assert pa.patch(run, pattern, restore=True).patched == with_added(model, sae, OTHER, own - other)
    assert pa.patch(run, pattern, replacement="zero").patched == with_added(model, sae, IDS, -own)
    swept = pa.patch(run, "through {}", each=f"f{sae.layer}._")
    assert swept.patches[pattern.split()[1]].patched == with_added(model, sae, IDS, other - own)
    for side, baseline in enumerate((False, True)):
        expected = sae.activations(given[side])
        torch.testing.assert_close(run.activations(f"f{sae.layer}", baseline=baseline), expected, atol=1e-6, rtol=0)
    found = pa.neuron(loaded(name, sae), f"f{sae.layer}.{i}", IDS).activations["prompt"]
    assert [t["activation"] for t in found] == pytest.approx(sae.activations(given[0])[:, i].tolist(), abs=1e-6)


@pytest.mark.parametrize("case", ["centred", "early output", "parallel transcoder"])
def test_patching_a_feature_of_an_unequal_pair_equals_a_hook(case, tmp_path):
    name, sae = made(tmp_path, case, 12)
    own, other = sae.coefficients(oracle_of(name, IDS, SHORT).seen(sae)[0])
    i = int((own - other).abs().sum(0).argmax())
    patch = pa.patch(traced(loaded(name, sae), [(IDS, SHORT)]), f"through f{sae.layer}.{i}")
    assert patch.patched == with_added(hooks.double(name), sae, IDS, (other - own)[:, i, None] * sae.w["W_dec"][i])


def test_a_feature_that_never_fires_carries_nothing(tmp_path):
    run = traced(loaded("gpt2", Sae(write_sae(tmp_path, 1, "transcoder", 24, 9, 0, bias=-99))))
    assert (pa.evaluate(run, "through f1._"), pa.patch(run, "through f1.4").effect) == pytest.approx((0, 0), abs=1e-12)
    assert pa.evaluate(run, "through f1.rest") == pytest.approx(through(oracle_of("gpt2").values(), "m1"), abs=1e-7)


def test_through_a_feature_is_its_change_times_what_the_output_reads_of_its_decoder(tmp_path):
    sae = Sae(write_sae(tmp_path, 1, "resid_post", 24, 12, 0))
    oracle, run = oracle_of("gpt2"), traced(loaded("gpt2", sae))
    own, other = sae.activations(oracle.last)
    expected = [oracle.read((own - other)[:, i, None] * row) for i, row in enumerate(sae.w["W_dec"])]
    assert [pa.evaluate(run, f"through f1.{i}") for i in range(12)] == pytest.approx(expected, abs=1e-9)
    model = hooks.double("gpt2")
    logits = model.lm_head.weight @ ((sae.w["W_dec"][5] - sae.w["W_dec"][5].mean()) * model.transformer.ln_f.weight)
    raised = [token["value"] for token in pa.neuron(loaded("gpt2", sae), "f1.5", top=3).raises]
    assert raised == pytest.approx((logits - logits.mean()).topk(3).values.tolist(), abs=1e-6)


@pytest.mark.parametrize("case", ["centred", "early output", "parallel transcoder"])
def test_the_reported_error_is_that_of_the_reconstruction(case, tmp_path):
    name, sae = made(tmp_path, case, 12)
    given, wanted = (x[:, 1:] for x in oracle_of(name).seen(sae))
    error = (sae.reconstruction(given) - sae.centre(wanted)).square().sum(-1) / sae.centre(wanted).square().sum(-1)
    with pytest.warns(pa.PathalgWarning, match=f"f{sae.layer} .* reconstruction error of {error.mean():.0%}"):
        (fit,) = pa.nodes(traced(loaded(name, sae))).to_dict()["dictionaries"]
    assert fit["error"] == pytest.approx(float(error.mean()))
    assert fit["firing"] == pytest.approx(float((sae.activations(given) != 0).sum(-1).double().mean()))


def test_a_perfect_dictionary_has_no_error_no_rest_and_no_warning(tmp_path):
    """x = relu(x) − relu(−x)"""
    both = torch.cat([torch.eye(24), -torch.eye(24)])
    tensors = {"W_enc": both.T.contiguous(), "W_dec": both, "b_enc": torch.zeros(48), "b_dec": torch.zeros(24)}
    save_file(tensors, write_sae(tmp_path, 1, "resid_pre", 24, 48, 0) / "sae_weights.safetensors")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        run = traced(loaded("gpt2", Sae(tmp_path)))
    (fit,) = pa.nodes(run).to_dict()["dictionaries"]
    assert (fit["error"], fit["rest"]) == pytest.approx((0, 0), abs=1e-9)


def test_the_commands_take_features(cli, tmp_path):
    name, sae = made(tmp_path, "centred")
    tiny.oracle(name).save_pretrained(tmp_path / "m")
    values, run = oracle_of(name).values([sae]), traced(loaded(name, sae))
    question = ["--features", "f1", "--ids", "5,9,3,7", "--baseline-ids", "5,2,3,8", "--target-id", 3, "--versus-id", 4]

    def printed(*arguments):
        status, out, errors = cli(*arguments, "--json")
        assert status == 0, errors
        return json.loads(out)

    for row in printed("rank", "m", *question, "--split", "f1", "--check", "--top", 5)["paths"]:
        assert row["value"] == pytest.approx(values[row["path"]], abs=1e-4)
    assert printed("sum", "m", "through f1.rest", *question)["value"] == pytest.approx(
        through(values, "f1.rest"), abs=1e-4
    )
    assert printed("expand", "m", *question[:2], "--split", "f1", "--rule", "contrast")["count"] == len(values)
    for route in printed("explain", "m", *question, "--split", "f1")["routes"]:
        assert route["value"] == pytest.approx(pa.evaluate(run, route["pattern"]), abs=1e-4)
    path = max((path for path in values if "rest" not in path), key=lambda path: abs(values[path]))
    token = printed("decode", "m", path, *question)["raises"][0]
    centred = pa.trace(loaded(name, sae), IDS, token["id"], baseline=OTHER, measure="centred")
    assert token["value"] == pytest.approx(pa.evaluate(centred, path), abs=1e-4)
    assert printed("neuron", "m", "f1.2", *question[:6])["name"] == "f1.2"
    assert cli("report", "m", "through f1._", *question, "-o", "a.html")[0] == 0
    assert path in (tmp_path / "a.html").read_text()
    ranking = pa.rank(run, top=20, split="f1")
    ranking.save(tmp_path / "a.json")
    assert pa.render(tmp_path / "a.json").source == pa.render(ranking).source
