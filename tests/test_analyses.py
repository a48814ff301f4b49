import math
from itertools import product

import pytest
import slow
import tiny
import torch
import torch.nn.functional as F

import pathalg as pa
from pathalg.analyses.factored import FactoredMatrix

STATE, _ = tiny.lens()
CENTRE = torch.eye(12).double() - 1 / 12
W_E, W_U = STATE["embed.W_E"] @ CENTRE, CENTRE @ STATE["unembed.W_U"] @ (torch.eye(20).double() - 1 / 20)


def weight(letter, head):
    return STATE[f"blocks.{head[0]}.attn.W_{letter}"][int(head[2])]


def ov(head):
    return CENTRE @ weight("V", head) @ weight("O", head) @ CENTRE


def qk(head):
    return CENTRE @ weight("Q", head) @ weight("K", head).T @ CENTRE


def positivity(matrix):
    values = torch.linalg.eigvals(matrix)
    return float(values.sum().real / values.abs().sum())


def test_a_factored_matrix_equals_its_dense_form():
    torch.manual_seed(0)
    a, b = (FactoredMatrix(torch.randn(7, r).double(), torch.randn(r, 7).double()) for r in (2, 3))
    A, B = a.left @ a.right, b.left @ b.right
    pairs = [
        (a @ b, A @ B),
        (b @ a, B @ A),
        (A @ b, A @ B),
        (a @ B, A @ B),
        (a.T, A.T),
        (a[1:3, [0, 4]], A[1:3, [0, 4]]),
    ]
    assert all(torch.allclose(ours.dense(), dense) for ours, dense in pairs)
    assert all(
        torch.allclose(*pair) for pair in [(a[2], A[2]), (a[2, 3], A[2, 3]), (a @ B[0], A @ B[0]), (B[0] @ a, B[0] @ A)]
    )
    u, s, vh = b.svd()
    assert torch.allclose(s, torch.linalg.svdvals(B)[:3])
    assert torch.allclose(u * s @ vh, B)
    assert b.norm() == pytest.approx(float(B.norm()))
    assert sorted(b.eigenvalues().abs().tolist()) == pytest.approx(sorted(torch.linalg.eigvals(B).abs().tolist())[-3:])


@pytest.mark.parametrize(
    ("which", "dense"),
    [
        ({"ov": "1.0"}, W_E @ ov("1.0") @ W_U),
        ({"ov": "0.1 1.0"}, W_E @ ov("0.1") @ ov("1.0") @ W_U),
        ({"qk": "1.1"}, W_E @ qk("1.1") @ W_E.T),
        ({"term": "tok"}, W_E @ W_U),
        ({"term": "pos 0.0"}, STATE["pos_embed.W_pos"] @ ov("0.0") @ W_U),
        ({"writer": "0.1", "reader": "1.0:k"}, weight("O", "0.1") @ CENTRE @ weight("K", "1.0")),
        ({"writer": "1.1", "reader": "logits"}, weight("O", "1.1") @ W_U),
    ],
)
def test_circuits_equal_dense_products(which, dense):
    assert torch.allclose(pa.matrix(tiny.load_lens(), **which).dense(), dense)


def test_a_rotary_qk_circuit_gives_the_models_scores_at_its_offset():
    state, config = tiny.lens(positional_embedding_type="rotary", normalization_type=None, rotary_base=3)
    del state["pos_embed.W_pos"]
    model = pa.load(state, config=config, dtype="float64")
    pattern = pa.attention(model, "0.1", [4, 5, 6, 7]).pattern[3]
    scores = torch.stack([pa.matrix(model, qk="0.1", offset=3 - at)[7, 4 + at] for at in range(4)])
    assert torch.allclose((scores / 2).softmax(0), pattern)


def test_head_and_composition_scores_equal_dense_ones():
    result = pa.composition(tiny.load_lens())
    assert len(result.pairs) == 12
    for pair in result.pairs:
        first, second = (
            ov(pair["from"]),
            {"q": qk(pair["to"]), "k": qk(pair["to"]).T, "v": ov(pair["to"])}[pair["port"]],
        )
        assert pair["score"] == pytest.approx(float((first @ second).norm() / first.norm() / second.norm()))
    for head in pa.heads(tiny.load_lens()).heads:
        assert head["copying"] == pytest.approx(positivity(W_E @ ov(head["head"]) @ W_U))
        if head["via"]:
            assert head["induction_qk"] == pytest.approx(positivity(W_E @ qk(head["head"]) @ (W_E @ ov(head["via"])).T))
    assert pa.heads(tiny.load_lens(), "0.1 1.0").heads[0]["copying"] == pytest.approx(
        positivity(W_E @ ov("0.1") @ ov("1.0") @ W_U)
    )


def test_the_baseline_is_what_random_weights_score():
    result = pa.composition(tiny.load_lens(n_heads=16, d_model=64))
    assert sum(pair["score"] for pair in result.pairs) / len(result.pairs) == pytest.approx(result.baseline, rel=0.05)


def test_rotating_the_stream_changes_nothing():
    state, config = tiny.lens(normalization_type="RMSPre")
    turn = torch.linalg.qr(torch.randn(12, 12, dtype=torch.float64, generator=torch.Generator().manual_seed(0))).Q
    turned = {key: w @ turn if key.endswith(("_E", "_pos", "_O")) else turn.T @ w for key, w in state.items()}
    results = []
    for model in (pa.load(weights, config=config, dtype="float64") for weights in (state, turned)):
        ranking = pa.rank(pa.trace(model, tiny.IDS, 3, baseline=tiny.OTHER))
        results.append([p["score"] for p in pa.composition(model).pairs] + [row.value for row in ranking])
    assert results[0] == pytest.approx(results[1])


def test_ngram_tables_equal_dense_ones():
    model, x = tiny.load_lens(bos_token_id=0), F.layer_norm(STATE["embed.W_E"], [12])
    best = (x @ STATE["unembed.W_U"])[7].softmax(0).topk(5)
    assert pa.bigrams(model, 7).rows[0]["probabilities"] == pytest.approx(best.values.tolist())
    scores, outputs = x @ qk("0.1") @ x.T / 2, x @ ov("0.1") @ W_U
    scores = scores - scores[:, :1]
    expected = (scores.amax(0) * outputs.amax(1)).topk(4)
    rows = pa.trigrams(model, "0.1", top=4).rows
    assert [row["score"] for row in rows] == pytest.approx(expected.values.tolist())
    assert rows[0]["destinations"] == [f"<{i}>" for i in scores[:, expected.indices[0]].topk(5).indices]
    assert rows[0]["outputs"] == [f"<{i}>" for i in outputs[expected.indices[0]].topk(5).indices]


def test_patterns_are_transformers_own():
    output = tiny.oracle("mistral")(torch.tensor([tiny.IDS]), output_attentions=True, output_hidden_states=True)
    layer, first, second = (
        tiny.oracle("mistral").model.layers[0],
        output.attentions[0][0, 4],
        output.attentions[1][0, 1],
    )
    sizes = layer.self_attn.v_proj(layer.input_layernorm(output.hidden_states[0]))[0, :, 8:].norm(dim=-1)
    model = tiny.model("mistral", "float32")
    assert torch.allclose(pa.attention(model, "0.4 1.1", tiny.IDS).pattern, second @ first, atol=1e-5)
    assert torch.allclose(pa.attention(model, "0.4", tiny.IDS, weighted=True).pattern, first * sizes, atol=1e-4)


@pytest.mark.parametrize("name", ["gpt2/deep", "gptj", "llama", "qwen3", "gemma2"])
def test_all_orders_give_the_models_loss_and_score_pairs_its_pattern(name):
    model = tiny.model(name)
    loss = float(F.cross_entropy(tiny.logits(name, tiny.IDS)[:-1], torch.tensor(tiny.IDS[1:])))
    result = pa.orders(model, tiny.IDS)
    assert (result.losses[-1], result.model_loss, result.uniform_loss) == pytest.approx(
        (loss, loss, math.log(20)), abs=1e-4
    )
    totals = torch.tensor([pa.scores(model, "1.1", tiny.IDS, query=2, key=key).total for key in range(3)])
    totals = totals.tanh() if name == "gemma2" else totals
    expected = tiny.oracle(name)(torch.tensor([tiny.IDS]), output_attentions=True).attentions[1][0, 1, 2, :3]
    assert torch.allclose(totals.softmax(0).float(), expected, atol=1e-4)


def test_each_order_is_the_loss_of_those_paths():
    model, ids = tiny.load_lens(), [3, 5, 7]
    runs = [[pa.trace(model, ids[:end], token) for token in range(20)] for end in (1, 2)]

    def loss(paths):
        logits = torch.tensor([[pa.evaluate(run, paths) for run in row] for row in runs], dtype=torch.float64)
        return float(F.cross_entropy(logits, torch.tensor(ids[1:])))

    result = pa.orders(model, ids)
    assert result.losses == pytest.approx([loss(f"order 0-{k}") for k in range(3)])
    assert result.layers[0]["alone"] == pytest.approx(loss("order 0") - loss("0._?"))
    assert result.layers[0]["on_top"] == pytest.approx(loss("1._?") - loss("order 0-1"))


def test_the_largest_score_pairs_equal_enumeration():
    model, head = tiny.model("gpt2/deep"), slice(12, 24)
    trace = next(pa.trace(model, tiny.IDS, 3).executor.batches())
    maps, block = slow.step_maps(trace), tiny.oracle("gpt2/deep").transformer.h[2]
    W, b, normed = block.attn.c_attn.weight.double(), block.attn.c_attn.bias.double(), {}
    for path in slow.every_path(model, "frozen"):
        if str(path) != "bU" and all((getattr(node, "layer", 0) or 0) < 2 for node in path.nodes):
            x = slow.source_vectors(trace)[path.source][None]
            for step in path.steps:
                x = maps[step](x)
            normed[str(path)] = trace.stages(trace.graph)[5].blocks[0].read(x)[0, 0]
    constant = block.ln_1.bias.double() @ W + b
    queries = {name: (x[9] @ W)[:24][head] for name, x in normed.items()} | {"bQ": constant[:24][head]}
    keys = {name: (x[4] @ W)[24:][head] for name, x in normed.items()} | {"bK": constant[24:][head]}
    values = {(q, k): float(queries[q] @ keys[k]) / 12**0.5 for q, k in product(queries, keys)}
    result = pa.scores(model, "2.1", tiny.IDS, key=4, top=15)
    assert [(p["query"], p["key"]) for p in result.pairs] == sorted(values, key=lambda pair: -abs(values[pair]))[:15]
    assert [p["value"] for p in result.pairs] == pytest.approx([values[p["query"], p["key"]] for p in result.pairs])
    assert (result.total, sum(f["count"] for f in result.families)) == pytest.approx(
        (sum(values.values()), len(values))
    )


def test_two_layers_have_the_papers_four_families():
    assert [family["count"] for family in pa.scores("2x12", "1.0").families] == [1, 12, 12, 144]


def test_every_analysis_recovers_the_constructed_circuit():
    prompt = "A B C D E A"
    heads = {head["head"]: head for head in pa.heads("induction").heads}
    assert heads["0.0"]["previous_token"] > 0.99
    assert min(heads["1.0"][key] for key in ("induction", "copying", "induction_qk")) > 0.99
    assert heads["1.1"]["copying"] < -0.99
    top = pa.composition("induction").pairs[0]
    assert (top["from"], top["to"], top["port"]) == ("0.0", "1.0", "k")
    scores = pa.scores("induction", "1.0", prompt)
    assert (scores.key, scores.pairs[0]["query"], scores.pairs[0]["key"]) == (2, "tok", "tok 0.0")
    assert pa.attention("induction", "0.0 1.0", prompt).pattern[-1].argmax() == 1
    assert pa.trigrams("induction", "1.0", source="C").rows[0]["outputs"][0] == "C"
    assert pa.orders("induction", "A B C D E " * 4).layers[1]["on_top"] > 2
    run = pa.trace("induction", prompt, "B", baseline="F B C D E A")
    assert pa.rank(run, positions=True)[0].path == "tok@1 0.0:v@2 1.0:k@6"
    assert list(pa.circuit(run, edges=3)) == ["tok 0.0:v 1.0:k"]


@pytest.mark.parametrize(
    ("call", "says"),
    [
        (lambda: pa.composition("one-layer"), "needs two layers"),
        (lambda: pa.heads("zero-layer"), "no heads"),
        (lambda: pa.heads("2x2"), "has no weights"),
        (lambda: pa.trigrams("induction", "2.0"), "no head 2.0"),
        (lambda: pa.trigrams("induction", bugs=True), "corpus counts"),
        (lambda: pa.scores("induction", "1.0", "A B", query=1, key=2), "cannot see"),
        (lambda: pa.attention("induction", "1.0 0.0", "A"), "input to output"),
        (lambda: pa.attention("induction", 1.1, "A"), "as strings"),
        (lambda: pa.matrix("induction", writer="1.0", reader="1.1:q"), "later reader"),
        (lambda: pa.matrix(tiny.model("gpt2"), writer="m01", reader="1.1:q"), "later reader"),
        (lambda: pa.orders("induction", ids=[1]), "two tokens"),
    ],
)
def test_what_a_model_cannot_have_is_refused(call, says):
    with pytest.raises(pa.PathalgError, match=says):
        call()


def test_a_virtual_weight_says_what_it_leaves_out():
    def notes(name, reader):
        return " ".join(pa.matrix(tiny.model(name), writer="0.0", reader=reader).to_dict()["notes"])

    block = tiny.oracle("llama").model.layers[0]
    W_up = block.mlp.up_proj.weight * block.post_attention_layernorm.weight
    found = pa.matrix(tiny.model("llama"), writer="0.0", reader="m0").dense().float()
    assert torch.allclose(found, (W_up @ block.self_attn.o_proj.weight[:, :8]).T, atol=1e-5)
    assert "W_up only" in notes("llama", "m0")
    assert "gated" not in notes("gpt2", "m0")
    assert "rotary" in notes("llama", "1.0:k ")
    assert "rotary" not in notes("llama", "1.0:v")
