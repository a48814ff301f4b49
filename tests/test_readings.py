"""A run's tensors, decoding, and the comparison of two runs."""

import json

import pytest
import tiny
import torch
from conftest import hub_model
from dictionary_files import write_sae

import pathalg as pa

pytestmark = pytest.mark.filterwarnings("ignore:.*is several tokens")
IDS, OTHER = [5, 9, 3, 7, 2], [5, 8, 1, 6, 7, 11, 2]


def close(ours, theirs):
    return ours.shape == theirs.shape and torch.allclose(ours.float(), theirs, atol=1e-4)


@pytest.mark.parametrize("baseline", [False, True])
@pytest.mark.parametrize("name", ["llama", "gemma2", "olmo2"])
def test_a_runs_tensors_are_transformers(name, baseline):
    oracle, kept = tiny.oracle(name), {}
    block, ids = oracle.model.layers[1], torch.tensor([OTHER if baseline else IDS])
    with (
        block.self_attn.o_proj.register_forward_pre_hook(lambda _, x: kept.update(z=x[0][0])),
        block.mlp.down_proj.register_forward_pre_hook(lambda _, x: kept.update(neurons=x[0][0])),
        oracle.model.norm.register_forward_pre_hook(lambda _, x: kept.update(last=x[0][0])),
    ):
        done = oracle(ids, output_attentions=True, output_hidden_states=True)
    run = pa.trace(tiny.model(name), [[1, 2], IDS], 3, baseline=[[4, 2], OTHER])
    which = {"baseline": baseline, "row": 1}
    head = kept["z"][:, 16:24] @ block.self_attn.o_proj.weight[:, 16:24].T
    slots = pa.trace(tiny.model(name), IDS, 3, baseline=OTHER).tokens
    at = list(range(7)) if baseline else [IDS.index(int(token.strip("<>"))) for token in slots]
    firsts = torch.tensor([at.index(token) == slot for slot, token in enumerate(at)])
    assert close(run.pattern(1, **which), done.attentions[1][0][:, at][..., at] * firsts)
    assert close(run.pattern("0.4", **which), done.attentions[0][0, 4][at][:, at] * firsts)
    assert close(run.head_output("1.2", **which), head[at])
    assert close(run.head_output(1, **which)[2], head[at])
    assert close(run.activations("m1", **which), kept["neurons"][at])
    assert close(run.stream(1, **which), done.hidden_states[1][0, at])
    assert close(run.stream(**which), kept["last"][at])
    assert close(run.logits(**which), done.logits[0, at])


def test_an_explanations_attention_is_at_the_same_position_in_the_runs_pattern():
    run = pa.trace(tiny.model("llama"), IDS, 3, 4, OTHER)
    looks = [look for group in pa.explain(run).groups for look in group.looks]
    assert looks
    for look in looks:
        at = look["prompt"]
        weights = [run.pattern(head)[look["from"], at["position"]] for head in look["heads"]]
        assert at["weight"] == pytest.approx(float(sum(weights)) / len(weights))
        assert at["itself"] == (run.tokens[at["position"]] == run.tokens[look["from"]])


def test_decoding_gives_the_answers_own_logits_where_all_rows_share_them():
    logits = tiny.oracle("gpt2")(torch.tensor([IDS])).logits[0, -1]
    answers = pa.decode(pa.trace(tiny.model("gpt2"), IDS, 3, 4)).answers
    assert {a["id"]: a["value"] for a in answers} == pytest.approx(
        {i: (logits[i] - logits.mean()).item() for i in (3, 4)}, abs=1e-4
    )
    assert pa.decode(pa.trace(tiny.model("gpt2"), [IDS, IDS], [3, 4])).answers == []


def test_a_longer_versus_does_not_move_the_last_position_off_the_prompt():
    run = pa.trace("two-layer", "She saw the", " same", " zxq", dtype="float64")
    assert "The prompt ends at 3." in str(run)
    assert pa.evaluate(run, "1.0@-1") == pytest.approx(pa.evaluate(run, "1.0@3"))
    assert pa.evaluate(run, "1.0@+1") == pytest.approx(pa.evaluate(run, "1.0@4"))


def test_a_tensor_that_is_changed_does_not_change_the_run():
    run = pa.trace(tiny.model("gpt2"), IDS, 3)
    for get in (lambda: run.pattern(0), lambda: run.head_output(0), lambda: run.activations(0), run.stream, run.logits):
        before = get().clone()
        get().zero_()
        assert torch.equal(get(), before)
    for get, says in ((lambda: run.pattern(1.1), "as text"), (lambda: run.stream(baseline=True), "no baseline")):
        with pytest.raises(pa.PathalgError, match=says):
            get()


def test_a_runs_heads_are_named_as_in_a_pattern():
    run = pa.trace(tiny.model("gpt2"), IDS, 3)
    expected = tiny.oracle("gpt2")(torch.tensor([IDS]), output_attentions=True).attentions[1][0]
    assert all(close(run.pattern(layer), expected) for layer in ("1", "1._", "L1H_", "a1.h_"))
    assert close(run.pattern("L1H0"), expected[0])
    for head, says in (("2._", "no head 2._"), *((text, "one head") for text in ("_.0", "1.0-1", "m1", "0.0 1.0"))):
        with pytest.raises(pa.PathalgError, match=says):
            run.pattern(head)


def centred(logits):
    return logits - logits.mean()


@pytest.mark.parametrize("name", [name for name in tiny.CONFIGS if "/" not in name])
def test_all_paths_decode_to_the_change_in_every_centred_logit(name):
    prompts, baselines = [IDS, [1, 2, 3]], [OTHER, [4, 2, 3]]
    expected = sum(tiny.logits(name, a)[-1] - tiny.logits(name, b)[-1] for a, b in zip(prompts, baselines, strict=True))
    decoded = pa.decode(pa.trace(tiny.model(name), prompts, baseline=baselines), top=3)
    assert close(decoded.logits, centred(expected) / 2)
    assert [token["id"] for token in decoded.raises] == expected.topk(3).indices.tolist()
    assert [token["id"] for token in decoded.lowers] == (-expected).topk(3).indices.tolist()


@pytest.mark.parametrize("rule", ["frozen", "gate"])
@pytest.mark.parametrize("name", ["gpt2", "gptj", "phi"])
def test_with_no_baseline_all_paths_decode_to_the_centred_logits(name, rule):
    assert close(pa.decode(pa.trace(tiny.model(name), IDS, rule=rule)).logits, centred(tiny.logits(name, IDS)[-1]))


@pytest.mark.parametrize(
    ("rule", "pattern"),
    [
        ("contrast", "through 1.0:k"),
        ("contrast", "tok m0 1.1:v"),
        ("contrast", "pos 0.1:k m1"),
        ("contrast", "tok@2 0.0:v@4 1.1:k@6"),
        ("contrast", "tok@changed 0.0:v@-1"),
        ("contrast", "tok@2 0.0:v 1.0:v@-1"),
        ("frozen", "bU"),
        ("frozen", "m0 1.1"),
    ],
)
def test_a_decoded_token_has_the_sets_share_of_its_centred_logit(rule, pattern):
    run = pa.trace(tiny.model("gpt2"), IDS, 3, baseline=OTHER, rule=rule, measure="centred")
    decoded = pa.decode(run, pattern)
    assert float(decoded.logits[3]) == pytest.approx(pa.evaluate(run, pattern), abs=1e-9)
    if pattern not in ("bU", "through 1.0:k"):
        assert len(decoded.steps) == len(pattern.split())
        assert [t["value"] for t in decoded.steps[-1]["raises"]] == pytest.approx([t["value"] for t in decoded.raises])


def test_decoding_reads_the_end_of_the_prompt_whatever_the_answers():
    run = pa.trace(tiny.with_letters("gpt2"), ["abc", "de"], ["fgh", "ij"], "kl", ["akc", "ke"], measure="logprob")
    plain = pa.trace(tiny.with_letters("gpt2"), ["abc", "de"], baseline=["akc", "ke"])
    assert torch.allclose(pa.decode(run, "through 0.1").logits, pa.decode(plain, "through 0.1").logits)


@pytest.mark.xdist_group("hub")
def test_a_path_carries_a_name_and_then_its_gender():
    prompt = "So {} is a really great friend, isn't"
    run = pa.trace(hub_model("gpt2"), prompt.format("Sarah"), baseline=prompt.format("David"))
    carried = [{token["token"] for token in step["raises"]} for step in pa.decode(run, "tok m0 4.3:v 10.9:v").steps]
    assert {" Palin", "Sarah"} <= carried[1]
    assert {" herself", " husband"} <= carried[2]
    assert {" her", " she"} <= carried[3]


@pytest.mark.parametrize("positions", [False, "named"])
@pytest.mark.filterwarnings("ignore:.*so it is 0")
def test_a_comparison_values_each_path_in_both_runs(positions):
    first = pa.trace(tiny.model("gpt2"), IDS, 3, 4, OTHER)
    second = pa.trace(tiny.model("gpt2/untied"), [1, 2, 3, 4], 3, 4, [1, 6, 3, 4])
    compared, tops = pa.compare(first, second, top=8, positions=positions), []
    for run, name in ((first, "first"), (second, "second")):
        tops.append([str(row.path) for row in pa.rank(run, top=8, positions=positions)])
        for row in compared.paths:
            absent = run is second and row["path"].startswith("pos")
            assert row[name] == pytest.approx(0 if absent else pa.evaluate(run, row["path"]), abs=1e-9)
            assert row[f"{name}_rank"] == (tops[-1].index(row["path"]) + 1 if row["path"] in tops[-1] else None)
    assert {row["path"] for row in compared.paths} == {*tops[0], *tops[1]}
    assert compared.totals == pytest.approx((first.output, second.output))


def test_runs_that_do_not_compare_are_refused():
    run = pa.trace(tiny.model("gpt2"), IDS, 3)
    for other, options, says in (
        (pa.trace(tiny.model("gpt2/deep"), IDS, 3), {"prove": True}, "differ in shape"),
        (pa.trace(tiny.model("gpt2"), IDS, 3, rule="gate"), {}, "trace both under one"),
        (pa.trace(tiny.model("gpt2"), OTHER, 3), {"positions": True}, "differ in length"),
    ):
        with pytest.raises(pa.PathalgError, match=says):
            pa.compare(run, other, **options)


@pytest.mark.filterwarnings("ignore:.*reconstruction error")
def test_neurons_and_features_compare_only_where_their_numbers_match(tmp_path):
    def run(model):
        return pa.trace(model, [5, 9, 3], 3, 4, [5, 2, 8])

    def with_dictionary(name, seed):
        return run(pa.load(tiny.model("gpt2"), features=write_sae(tmp_path / name, 0, "resid_post", 24, 3, seed)))

    config = tiny.oracle("gpt2").config.to_dict() | {"n_inner": 30}
    wider = type(tiny.oracle("gpt2"))(type(tiny.oracle("gpt2").config)(**config))
    one = with_dictionary("one", 0)
    for other, split, says in (
        (run(wider), "m0", "20 neurons in one model and 30"),
        (with_dictionary("other", 1), "f0", "different dictionaries"),
    ):
        assert pa.compare(one, other, top=1).totals[0] == pytest.approx(one.output)
        with pytest.raises(pa.PathalgError, match=says):
            pa.compare(one, other, top=1, split=split)
    assert pa.compare(one, with_dictionary("copy", 0), top=2, split="f0").shared == 2


@pytest.mark.parametrize(
    "first",
    [["--prompt", "A B C D A", "--baseline", "E B C D A"], ["--ids", "0,1,2,3,4,1", "--baseline-ids", "0,5,2,3,4,1"]],
)
def test_the_command_compares_with_a_second_question_in_any_form(cli, tmp_path, first):
    (tmp_path / "a.csv").write_text("prompt,baseline,target\nF G H F,E G H F,G\n")
    expected = pa.trace("induction", "A B C D A", "B", None, "E B C D A"), pa.trace("induction", data="a.csv")
    for second in (
        ["--with-data", "a.csv"],
        ["--with-prompt", "F G H F", "--with-baseline", "E G H F", "--with-target", "G"],
    ):
        status, text, errors = cli("compare", "induction", *first, "--target", "B", *second, "--json")
        assert status == 0, errors
        assert json.loads(text)["totals"] == pytest.approx([run.output for run in expected], abs=1e-3)
