"""Real models against figures that other code computed."""

import pytest
import torch
import transformers
from conftest import hub_model, reference

import pathalg as pa
from pathalg.layers.products import _mkl_is_slow

GPT2, OTHERS = reference("gpt2.json"), reference("other-models.json")
pytestmark = pytest.mark.xdist_group("hub")


def traced(model, question, **options):
    fields = {key: question[key] for key in ("prompt", "baseline", "target", "versus", "bos") if key in question}
    return pa.trace(hub_model(model), **fields | options)


@pytest.mark.parametrize("rule", ["contrast", "frozen"])
@pytest.mark.parametrize("prove", [False, True])
def test_gpt2s_largest_paths(rule, prove):
    ranking = pa.rank(traced("gpt2", GPT2[rule]), prove=prove)
    assert [row.path for row in ranking] == [row["path"] for row in GPT2[rule]["paths"]]
    assert [row.value for row in ranking] == pytest.approx([row["value"] for row in GPT2[rule]["paths"]], abs=1e-3)
    assert ranking.total == pytest.approx(GPT2[rule]["total"], abs=1e-3)


@pytest.mark.parametrize("rule", ["contrast", "frozen"])
def test_gpt2s_sums(rule):
    run = traced("gpt2", GPT2[rule])
    assert {p: pa.evaluate(run, p) for p in GPT2[rule]["sums"]} == pytest.approx(GPT2[rule]["sums"], abs=1e-3)


def test_gpt2s_paths_add_up_to_transformers_own_logit():
    oracle = transformers.GPT2LMHeadModel.from_pretrained("gpt2")
    tokenizer = transformers.AutoTokenizer.from_pretrained("gpt2")
    ids = [[50256, *tokenizer.encode(GPT2["contrast"][key])] for key in ("prompt", "baseline")]
    prompt, baseline = oracle(torch.tensor(ids)).logits[:, -1, tokenizer.encode(" Mary")[0]].tolist()
    assert prompt == pytest.approx(-67.0016, abs=1e-3)
    expected = {"frozen": prompt, "gate": prompt, "contrast": prompt - baseline}
    runs = {rule: traced("gpt2", GPT2["contrast"], versus=None, rule=rule, measure="logit") for rule in expected}
    assert {rule: pa.evaluate(run) for rule, run in runs.items()} == pytest.approx(expected, abs=1e-3)


def test_gpt2s_patches():
    run = traced("gpt2", GPT2["contrast"])
    effects = [row.patch_effect for row in pa.rank(run, check=True)]
    assert effects == pytest.approx([row["patch_effect"] for row in GPT2["contrast"]["paths"]], abs=1e-3)
    rows, expected = GPT2["patching"]["rows"], GPT2["patching"]["patch_effects"]
    run = traced("gpt2", {key: [row[key] for row in rows] for key in rows[0]})
    assert {pattern: pa.patch(run, pattern).effect for pattern in expected} == pytest.approx(expected, abs=1e-3)
    graph = pa.edges(run)
    assert graph.number_of_edges() == 32_491
    assert graph.nodes["tok"]["score"] == pytest.approx(-expected["..."], abs=1e-3)


def test_gpt2s_heads_and_composition():
    heads = {head["head"]: head for head in pa.heads(hub_model("gpt2")).heads}
    assert {name: heads[name]["copying"] for name in GPT2["copying"]} == pytest.approx(GPT2["copying"], abs=1e-3)
    assert set(sorted(heads, key=lambda h: -heads[h]["induction"])[:5]) == set(GPT2["induction_heads"])
    assert max(heads, key=lambda h: heads[h]["previous_token"]) == GPT2["previous_token_head"]
    scores = {(p["from"], p["to"], p["port"]): p["score"] for p in pa.composition(hub_model("gpt2")).pairs}
    for pair in GPT2["composition"]:
        assert scores[pair["from"], pair["to"], pair["port"]] == pytest.approx(pair["score"], abs=1e-3)


def test_a_late_gpt2_heads_score_adds_up_to_its_attention():
    model, prompt = hub_model("gpt2"), GPT2["frozen"]["prompt"]
    mary, john = (pa.scores(model, "9.9", prompt, key=key, top=5) for key in (4, 2))
    pattern = pa.attention(model, "9.9", prompt).pattern[-1]
    assert mary.total - john.total == pytest.approx(float((pattern[4] / pattern[2]).log()), abs=1e-3)
    assert len(mary.pairs) == 5


@pytest.mark.filterwarnings("ignore:the target is implausible")
def test_gpt2s_tokens():
    model = hub_model("gpt2")
    with pytest.warns(pa.PathalgWarning, match='" Mary" is likelier'):
        bare = pa.trace(model, "He gave it to", "Mary")
    assert bare.output == pa.trace(model, "He gave it to", 24119).output
    assert pa.trace(model, "to ").tokens == ["<|endoftext|>", "to"]
    with pytest.warns(pa.PathalgWarning, match="ends in a space"):
        assert pa.trace(model, "to  ", " be").tokens == ["<|endoftext|>", "to", " ", " "]
    assert pa.trace(model, "<|endoftext|>a 😀").tokens == ["<|endoftext|>", "a", " \\xf0\\x9f\\x98", "\\x80"]
    assert 'log-probability of " Mary"' in str(pa.trace(model, GPT2["frozen"]["prompt"]))


@pytest.mark.parametrize("name", OTHERS)
def test_other_families(name):
    expected = OTHERS[name]
    assert pa.evaluate(traced(name, expected, rule="frozen")) == pytest.approx(expected["logit_difference"], abs=1e-3)
    if "largest_paths" in expected:
        ranking = pa.rank(traced(name, expected), top=5)
        assert ranking.total == pytest.approx(expected["contrast_total"], abs=1e-3)
        assert {str(row.path): row.value for row in ranking} == pytest.approx(expected["largest_paths"], abs=1e-3)


@pytest.mark.parametrize("template", [OTHERS["EleutherAI/pythia-70m"]["prompt"], GPT2["contrast"]["prompt"]])
def test_float32_survives_pythias_huge_attention_scores(template):
    """The oracle is in float64, since transformers' own float32 figure is off by up to 0.005."""
    name = "EleutherAI/pythia-70m"
    texts = [template, template.replace("John gave", "Mary gave")]
    run = pa.trace(hub_model(name), texts[0], " Mary", " John", baseline=texts[1], bos=False)
    oracle = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float64, attn_implementation="sdpa")
    encode = transformers.AutoTokenizer.from_pretrained(name).encode
    logits = oracle(torch.tensor(list(map(encode, texts)))).logits[:, -1, encode(" Mary John")].tolist()
    expected = (logits[0][0] - logits[0][1]) - (logits[1][0] - logits[1][1])
    assert [pa.evaluate(run), run.output] == pytest.approx([expected] * 2, abs=1e-3)


@pytest.mark.parametrize(
    ("name", "vectors", "slow"),
    [("AMD EPYC", "AVX512", True), ("AMD EPYC", "AVX2", False), ("Intel Xeon", "AVX512", False)],
)
def test_mkl_is_left_only_on_amd_processors_with_avx512(name, vectors, slow, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"cpu_name": name}, raising=False)
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: vectors)
    monkeypatch.setattr(torch.backends.mkl, "is_available", lambda: True)
    assert _mkl_is_slow.__wrapped__() == slow


@pytest.mark.parametrize("slow", [False, True])
def test_either_processors_kernels_give_gpt2s_paths(slow, monkeypatch):
    monkeypatch.setattr("pathalg.layers.products._mkl_is_slow", lambda: slow)
    values = [row.value for row in pa.rank(traced("gpt2", GPT2["contrast"]))]
    assert values == pytest.approx([row["value"] for row in GPT2["contrast"]["paths"]], abs=1e-3)
