"""What the commands make of a run whose baseline is another model, and which models they refuse."""

import copy
import gc

import hooks
import peft
import pytest
import tiny
import tokenizers
import torch
import transformers
from conftest import hub_model
from dictionary_files import write_sae
from two_models import edited, head_writer, score, steered, swapped, trace, without_heads

import pathalg as pa
from pathalg.errors import PathalgError, PathalgWarning

TEXT = "She saw the green ship. It was a green"


def near(value):
    return pytest.approx(value, abs=2e-5)


@pytest.fixture(scope="module")
def tuned():
    """Two rows of different lengths, against a model in which everything differs."""
    theirs = edited(hooks.double("gpt2"))
    return trace(tiny.model("gpt2"), theirs, ids=[tiny.IDS, tiny.OTHER[:7]]), theirs


def test_an_explanation_divides_the_effect_among_sources_and_each_among_routes(tuned):
    run, theirs = tuned
    ours, found = hooks.double("gpt2"), pa.explain(run)
    rows = tiny.IDS, tiny.OTHER[:7]
    assert sum(source.value for source in found.sources) == near(
        sum(score(ours, r) - score(theirs, r) for r in rows) / 2
    )
    patterns = {tuple(route.groups): route.pattern for route in found.routes}
    source = next(source for source in found.sources if source.routes)
    for route in source.routes:
        both = run.select(source) & patterns[tuple(route["groups"])]
        assert route["value"] == near(pa.evaluate(run, both))

    source = next(source for source in found.sources if source.node.startswith("dm"))

    def wanted(name):
        return f".{source.node[2:]}.mlp." in name or f".{source.node[2:]}.ln_2." in name

    models = ours, swapped(ours, theirs, wanted), swapped(theirs, ours, wanted), theirs
    full, without, alone, none = (sum(score(model, row) for row in rows) / 2 for model in models)
    assert source.patched == near((full - without + alone - none) / 2)


def test_what_is_lost_directly_is_what_the_heads_wrote_to_the_logits():
    """With no final norm, that is their output times the unembedding."""
    ours = hooks.double("opt/bare")
    run = trace(tiny.model("opt/bare"), baseline_without="0.1,1.0")
    writers = [layer.self_attn.out_proj for layer in ours.model.decoder.layers]
    z = [hooks.entering(ours, tiny.IDS, writer)[-1] for writer in writers]
    written = writers[0].weight[:, 12:] @ z[0][12:] + writers[1].weight[:, :12] @ z[1][:12]
    repair = pa.explain(run).repair
    assert repair.lost == near(float(written @ (ours.lm_head.weight[4] - ours.lm_head.weight[7])))
    assert {r["node"]: r["value"] for r in repair.responders} == {
        node: near(pa.evaluate(run, f"through {node}")) for node in ("m0", "1.1", "m1")
    }


def test_gpt2_makes_up_for_its_name_movers():
    prompt = "When John and Mary went to the shops, John gave the bag to"
    found = pa.explain(pa.trace(hub_model("gpt2"), prompt, " Mary", " John", baseline_without="9.6,9.9,10.0"))
    expected = {"10.7": -1.2112, "10.10": -0.5527, "10.2": -0.3973, "11.2": -0.3167}
    assert {r["node"]: r["value"] for r in found.repair.responders[:4]} == pytest.approx(expected, abs=1e-3)
    assert (found.total, found.verdict) == (pytest.approx(0.2911, abs=1e-3), "repaired")
    assert all(head in found.summary for head in expected)


def test_attention_in_the_baseline_is_that_of_its_own_model(tuned):
    run, theirs = tuned
    patterns = theirs(torch.tensor([tiny.IDS]), output_attentions=True).attentions
    assert torch.allclose(run.pattern(1, baseline=True), patterns[1][0], atol=1e-6)
    looks = [look for group in pa.explain(run).groups for look in group.looks]
    for look in looks:
        at, heads = look["baseline"]["position"], (map(int, head.split(".")) for head in look["heads"])
        weights = [float(patterns[layer][0, index, look["from"], at]) for layer, index in heads]
        assert look["baseline"]["weight"] == near(sum(weights) / len(weights))
    assert looks


@pytest.mark.parametrize("analysis", [pa.explain, pa.rank, pa.nodes, pa.circuit, lambda run: pa.verify(run, "1.0,0.1")])
def test_a_result_opens_again_as_it_was(analysis, tuned, tmp_path):
    result = analysis(tuned[0])
    result.save(tmp_path / "saved.json")
    assert str(pa.read(tmp_path / "saved.json")) == str(result)
    assert "the same prompt, in the other" in str(result)


def test_a_circuit_has_edges_from_what_differs(tmp_path):
    ours = hooks.double("gpt2")
    run = trace(tiny.model("gpt2"), baseline_without="0.1")
    whole = pa.circuit(run, edges=1000)
    whole.save(tmp_path / "circuit.json")
    assert pa.patch(run, tmp_path / "circuit.json").patched == near(score(without_heads(ours, {(0, 1)})))
    assert pa.edges(run)["d0.1"]["1.0"]["k"]["score"] == near(pa.evaluate(run, "d0.1 1.0:k ..."))
    with pytest.raises(PathalgError, match=r"starts at d0.1"):
        pa.patch(trace(tiny.model("gpt2"), baseline_ids=tiny.OTHER), tmp_path / "circuit.json")


def test_a_scaled_patch_scales_a_steering_vector_and_the_model_writes_with_it():
    plain, vector = hooks.double("gpt2"), torch.linspace(-2, 2, 24, dtype=torch.float64).sin()
    run = trace(steered(plain, 0, lambda x: x + vector), plain, ids=tiny.IDS[:5])
    tripled, written = steered(plain, 0, lambda x: x + 3 * vector), tiny.IDS[:5]
    for _ in range(4):
        written = [*written, int(hooks.logits(tripled, written).argmax())]
    patch = pa.patch(run, "dr0 ...", scale=3, generate=4)
    assert patch.patched == near(score(tripled, tiny.IDS[:5]))
    assert patch.generated.after_ids == written[5 : 5 + len(patch.generated.after_ids)] != []


@pytest.mark.parametrize("replacement", ["zero", "mean"])
def test_zero_and_mean_are_of_the_prompts_model(replacement, tuned):
    alone = trace(tiny.model("gpt2"), ids=[tiny.IDS, tiny.OTHER[:7]])
    ours, expected = (pa.patch(run, "through 0.1", replacement=replacement) for run in (tuned[0], alone))
    assert ours.effect == near(expected.effect)


def test_a_split_mlp_is_swapped_whole(tuned):
    run = tuned[0]
    in_parts = run.select("dm0 ...", split="m0")
    assert pa.patch(run, in_parts).effect == near(pa.patch(run, "dm0 ...").effect)


@pytest.mark.filterwarnings("ignore:.*reconstruction error")
@pytest.mark.parametrize("site", ["resid_post", "mlp_out", "transcoder"])
def test_features_divide_the_paths_from_a_change(site, tmp_path):
    ours, theirs = hooks.double("gpt2/untied"), edited(hooks.double("gpt2/untied"))
    model = pa.load(tiny.model("gpt2/untied"), features=write_sae(tmp_path / "f1", 1, site, 24, 4, seed=1))
    run = trace(model, theirs)
    assert pa.nodes(run, split="f1").total == near(score(ours) - score(theirs))
    mixed = swapped(ours, theirs, lambda name: ".1.mlp" in name or ".1.ln_2" in name)
    assert pa.patch(run, run.select("dm1 ...", split="f1")).patched == near(score(mixed))


def test_a_pattern_from_a_change_expands_without_a_run():
    assert [str(path) for path in pa.expand("2x1+mlp", "d1.0 ...")] == ["d1.0", "d1.0 m1"]
    assert "d_M^{0}" in str(pa.expand("2x1+mlp", "dm0,dU ..."))


def test_the_commands_take_components_out(cli, tmp_path):
    question = ["two-layer", "--prompt", TEXT, "--target", " ship", "--baseline-without", "1.4,1.5"]
    assert "lost directly" in cli("explain", *question, "--draw", "a.svg", "--view", "change")[1]
    assert "d1.5" in cli("rank", *question, "changes ...")[1]
    assert cli("report", *question, "-o", "page.html")[0] == 0
    assert "1.4, 1.5 zeroed" in (tmp_path / "page.html").read_text()


def _held(run):
    """The bytes of all the large tensors that a run keeps alive."""
    seen, waiting, storages = set(), [run], {}
    while waiting:
        found = waiting.pop()
        if id(found) not in seen and not isinstance(found, type | type(gc)) and not hasattr(found, "__globals__"):
            seen.add(id(found))
            if isinstance(found, torch.Tensor):
                storages[found.untyped_storage().data_ptr()] = found.untyped_storage().nbytes()
            else:
                waiting += gc.get_referents(found)
    return sum(storages.values())


@pytest.mark.parametrize("hooked", [False, True])
def test_weights_that_an_adapter_leaves_alone_are_held_once(hooked):
    config = transformers.LlamaConfig(
        vocab_size=2000, hidden_size=128, intermediate_size=1024, num_hidden_layers=2, num_attention_heads=2
    )
    base = transformers.LlamaForCausalLM(config).eval()
    size = sum(weight.nbytes for weight in base.parameters())
    lora = peft.LoraConfig(r=2, target_modules=["q_proj"], layers_to_transform=[1], init_lora_weights=False)
    adapted = peft.get_peft_model(copy.deepcopy(base), lora).eval()
    base = steered(base, 0, lambda x: x + 0.01) if hooked else base
    run = pa.trace(adapted, ids=[5, 9, 3], baseline_model=base)
    assert set(map(str, run.graph.changes)) == {"d1.0", "d1.1", *["dr0"] * hooked}
    assert size < _held(run) < 1.3 * size


def test_a_model_is_not_changed_by_being_a_baseline():
    theirs = edited(hooks.double("gpt2"), lambda name: ".1.mlp." in name)
    loaded, before = pa.load(theirs, dtype="float64"), score(theirs)
    trace(tiny.model("gpt2"), loaded)
    assert (score(theirs), trace(loaded).output) == (before, near(before))


def test_two_models_that_agree_give_a_warning_and_nothing():
    with pytest.warns(PathalgWarning, match="compute the same"):
        assert trace(tiny.model("gpt2"), hooks.double("gpt2")).output == 0


def _reading(letters):
    vocabulary = {letter: i for i, letter in enumerate(letters)}
    return pa.load(tiny.oracle("gpt2"), tokenizer=tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [])))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"other": lambda: tiny.oracle("gpt2/deep")}, r"differ in shape \(one has 2 layers and the other 3\)"),
        ({"other": lambda: tiny.oracle("llama")}, "layer 0 has 2 heads in one and 6 in the other"),
        ({"other": lambda: tiny.oracle("gpt_neox")}, "layer 0 is laid out in other ways"),
        ({"other": lambda: _reading("abdc")}, 'different tokenizers .id 2 is "c" in one and "d"'),
        ({"other": lambda: "2x2+mlp"}, "has no weights"),
        ({"baseline_revision": "main"}, "has no revisions"),
        ({"baseline_without": "1.2"}, "no head 1.2"),
        ({"baseline_without": "1.0:q"}, "name heads or whole MLPs"),
        ({"baseline_without": "m0.3"}, "name heads or whole MLPs"),
        ({"baseline_without": 1.0}, "as text"),
        ({"baseline_without": "1.0", "ablation": "noise"}, "zero"),
        ({"ablation": "mean"}, "name them with --baseline-without"),
    ],
)
def test_what_cannot_be_compared_is_refused_by_its_cause(given, message):
    given = {name: value() if callable(value) else value for name, value in given.items()}
    with pytest.raises(PathalgError, match=message):
        trace(_reading("abcd"), **given)


def test_a_source_that_is_not_there_is_an_error():
    with pytest.raises(PathalgError, match=r"differ only in d0.1"):
        pa.evaluate(trace(tiny.model("gpt2"), baseline_without="0.1"), "dm0 ...")
    with pytest.raises(PathalgError, match="give --baseline-model"):
        pa.evaluate(trace(tiny.model("gpt2"), baseline_ids=tiny.OTHER), "d0.1 ...")


def test_an_edit_that_shows_in_one_row_is_found():
    theirs = edited(hooks.double("gpt2/untied"), lambda name: False)
    theirs.transformer.wte.weight.data[1] += 1e-3 * torch.arange(24)
    head_writer(theirs, 0).weight.data[0, 0] += 1e-6
    run = trace(tiny.model("gpt2/untied"), theirs, ids=[tiny.IDS, tiny.OTHER])
    assert set(map(str, run.graph.changes)) == {"dE", "d0.0"}
