"""Measures, masks, chats and several baselines, against transformers."""

import json

import pytest
import tiny
import torch
import transformers
from conftest import hub_model
from tiny import IDS, OTHER, with_letters

import pathalg as pa

pytestmark = pytest.mark.filterwarnings("ignore:.*is several tokens")


def margin(logits, row):
    return torch.sigmoid(logits[row["year"] :].logsumexp(0) - logits[: row["year"]].logsumexp(0))


MEASURES = {
    "prob": lambda logits, _: logits.softmax(-1)[[3, 4]].sum() - logits.softmax(-1)[5],
    "centred": lambda logits, _: logits[[3, 4]].mean() - logits[5],
    margin: margin,
}


@pytest.mark.parametrize("measure", MEASURES)
@pytest.mark.parametrize("name", ["gpt2", "gemma2"])
def test_paths_add_up_to_the_change_in_any_measure(name, measure):
    rows = [{"ids": IDS, "baseline_ids": OTHER, "year": 7}, {"ids": IDS[:4], "baseline_ids": OTHER[:5], "year": 12}]
    clean, other = (
        torch.stack([MEASURES[measure](tiny.logits(name, row[key])[-1], row) for row in rows])
        for key in ("ids", "baseline_ids")
    )
    run = pa.trace(tiny.model(name), data=rows, target={3, 4}, versus=5, measure=measure)
    assert [row["value"] for row in pa.evaluate(run, by="row").by_row] == pytest.approx(
        (clean - other).tolist(), abs=1e-5
    )
    assert [row["patched"] for row in pa.patch(run).by_row] == pytest.approx(other.tolist(), abs=1e-5)
    ranking = pa.rank(run, top=3)
    assert [row.value for row in ranking] == pytest.approx([pa.evaluate(run, row) for row in ranking], abs=1e-9)
    for path in (str(row.path) for row in ranking):
        assert sum(row[path] for row in ranking.by_row) / 2 == pytest.approx(pa.evaluate(run, path), abs=1e-9)
        assert ranking.by_row[1][path] == pytest.approx(pa.evaluate(run, path, by="row").groups["1"], abs=1e-9)


@pytest.mark.parametrize("rule", ["frozen", "gate", "contrast"])
def test_the_centred_logit_works_under_every_rule(rule):
    a, b = (tiny.logits("gptj", ids)[-1] for ids in (IDS, OTHER))
    logits = a - b if rule == "contrast" else a
    run = pa.trace(tiny.model("gptj"), IDS, 3, baseline=OTHER, rule=rule, measure="centred")
    assert pa.evaluate(run) == pytest.approx(float(logits[3] - logits.mean()), abs=1e-4)


def test_the_probability_of_several_tokens_is_the_product_of_theirs():
    def chance(prompt, answer):
        ids = [0] + [ord(c) - 96 for c in prompt + answer]
        p = tiny.logits("llama", ids).softmax(-1)
        return float(p[range(len(prompt), len(ids) - 1), ids[1 + len(prompt) :]].prod())

    clean, other = (chance(prompt, "de") - chance(prompt, "fgh") for prompt in ("abc", "akkc"))
    run = pa.trace(with_letters("llama"), "abc", "de", "fgh", "akkc", measure="prob")
    assert (pa.evaluate(run), pa.patch(run).patched) == pytest.approx((clean - other, other), rel=1e-3)


def test_a_linear_function_gives_the_logits_own_paths():
    own, named = (
        pa.rank(pa.trace(tiny.model("gemma2"), IDS, 3, 4, OTHER, measure=measure), top=5)
        for measure in (lambda logits, row: logits[row["target"]] - logits[row["versus"]], "logit")
    )
    assert {row.path: row.value for row in own} == pytest.approx({row.path: row.value for row in named})


@pytest.mark.parametrize(
    ("function", "says"),
    [
        (lambda logits, row: logits[:2], r"shape \[2\]: a measure must return one number"),
        (lambda logits, row: None, "must return one number"),
        (lambda logits, row: logits[3] / 0, "must be finite"),
        (lambda logits, row: logits[row["year"]], "raised KeyError.*'prompt'"),
        (lambda logits: logits[3], r"called as function\(logits, row\)"),
        (lambda logits, row: logits[3].item(), "has no gradient"),
        (lambda logits, row: logits.numpy()[3], "has no gradient"),
        (lambda logits, row: logits.argmax(), "has no gradient"),
        (lambda logits, row: logits.argmax() == 3, "has no gradient"),
    ],
)
def test_a_function_that_is_no_measure_is_refused(function, says):
    with pytest.raises(pa.PathalgError, match=says):
        pa.evaluate(pa.trace(tiny.model("gpt2"), IDS, baseline=OTHER, measure=function))


def test_a_patch_needs_no_gradient():
    def place(logits, row):
        return int((logits > logits[3]).sum())

    expected = place(tiny.logits("gpt2", OTHER[:7])[-1], None)
    assert pa.patch(pa.trace(tiny.model("gpt2"), IDS, baseline=OTHER[:7], measure=place)).patched == expected
    assert pa.patch(pa.trace(tiny.model("gpt2"), IDS, baseline=OTHER[:7]), measure=place).patched == expected


def test_a_function_that_jumps_is_warned_of_and_still_adds_up():
    a, b = (float(tiny.logits("gpt2", ids)[-1, 3]) for ids in (IDS, OTHER))
    run = pa.trace(tiny.model("gpt2"), IDS, baseline=OTHER, measure=lambda x, _: x[3] + (x[3] > (a + b) / 2))
    with pytest.warns(pa.PathalgWarning, match="function jumps"):
        assert pa.evaluate(run) == pytest.approx(a - b + (1 if a > b else -1), abs=1e-4)


@pytest.mark.parametrize("bos", [True, False])
def test_a_mask_puts_the_mean_embedding_in_place_of_its_text(bos):
    oracle, ids = tiny.oracle("gemma2"), [0, 1, 2, 3, 4, 5][1 - bos :]
    embedded = oracle.get_input_embeddings()(torch.tensor(ids))
    embedded[-4:-2] = oracle.get_input_embeddings()(torch.arange(20)).mean(0)
    expected = tiny.logits("gemma2", ids)[-1, 6] - oracle(inputs_embeds=embedded[None]).logits[0, -1, 6]
    run = pa.trace(with_letters("gemma2"), "abcde", "f", mask="bc", bos=bos, measure="logit")
    assert pa.evaluate(run) == pa.evaluate(run, "tok@changed ...") == pytest.approx(float(expected), abs=1e-5)
    assert torch.allclose(run.logits(baseline=True).float(), oracle(inputs_embeds=embedded[None]).logits[0], atol=1e-4)


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        (["--mask", "E"], "is not in the prompt"),
        (["--mask", "B", "--baseline", "A C C A"], "give one, not both"),
        (["--chat"], "no chat template"),
        (["--measure", "odds"], "choose from"),
    ],
)
def test_a_bad_mask_chat_or_measure_gets_one_error(cli, arguments, says):
    status, text, errors = cli("sum", "induction", "--prompt", "A B C A", *arguments)
    assert (status, text, errors.count("error:")) == (2, "", 1)
    assert says in " ".join(errors.split())


def test_several_baselines_are_a_row_each(cli):
    others = ["E B C D A", "E F B C D A"]
    question = ["--prompt", "A B C D A", "--target", "B", "--baseline", others[0], "--baseline", others[1]]
    found = json.loads(cli("sum", "induction", *question, "--measure", "centred", "--json")[1])
    own, *theirs = (pa.trace("induction", text, "B", measure="centred").output for text in ("A B C D A", *others))
    assert [row["value"] for row in found["by_row"]] == pytest.approx([own - other for other in theirs], abs=1e-3)


@pytest.mark.xdist_group("hub")
def test_a_chat_has_transformers_ids_and_no_advice_about_a_space():
    name, asked = "HuggingFaceTB/SmolLM2-135M-Instruct", "What is the capital of France?"
    messages, tokenizer = [{"role": "user", "content": asked}], transformers.AutoTokenizer.from_pretrained(name)
    ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True)["input_ids"]
    expected = pa.trace(hub_model(name), ids=ids, target="The")
    assert pa.trace(hub_model(name), messages, "The").output == expected.output
    masked = pa.evaluate(pa.trace(hub_model(name), asked, "The", chat=True, mask=" France"), by="source").to_dict()
    assert masked["tokens"] == expected.tokens
    assert [a for a, b in zip(masked["tokens"], masked["baseline_tokens"], strict=True) if a != b] == [" France"]
