import re

import pytest
import tiny
import torch
from conftest import hub_model
from tiny import with_letters

import pathalg as pa
from pathalg.questions.spacing import joins_space

PROMPTS, BASELINES = [[1, 2, 3, 4, 5, 6, 7], [8, 9], [3, 1, 4, 1]], [[1, 2, 9, 4, 5, 6, 7], [7, 9], [3, 1, 4, 2]]


@pytest.mark.filterwarnings("ignore:.*(so it is 0|some rows lack)")
@pytest.mark.parametrize("rule", ["frozen", "gate", "contrast"])
@pytest.mark.parametrize("name", ["gpt2", "gpt_neo", "opt", "gptj", "gemma3_text"])
def test_rows_of_different_lengths_each_equal_their_result_alone(name, rule):
    model = tiny.model(name)
    together = pa.trace(model, PROMPTS, [3, 4, 5], baseline=BASELINES, rule=rule)
    alone = [
        pa.trace(model, p, t, baseline=b, rule=rule) for p, t, b in zip(PROMPTS, [3, 4, 5], BASELINES, strict=True)
    ]
    for pattern in ("...", "through 1.0", "... head@1 ...", "tok@-2 ..."):
        assert pa.evaluate(together, pattern) == pytest.approx(
            sum(pa.evaluate(r, pattern) for r in alone) / 3, abs=1e-9
        )
        assert pa.patch(together, pattern).effect == pytest.approx(
            sum(pa.patch(r, pattern).effect for r in alone) / 3, abs=1e-9
        )
    for row in pa.rank(together, top=5, positions="numbered", prove=True):
        assert max(row.path.positions) < 0
        assert pa.evaluate(together, row.path) == pytest.approx(row.value, abs=1e-9)


def scored(name, prompt, answer, measure):
    ids = [0] + [ord(c) - 96 for c in prompt + answer]
    logits = tiny.logits(name, ids)
    logits = logits.log_softmax(-1) if measure == "logprob" else logits
    return sum(float(logits[i - 1, ids[i]]) for i in range(1 + len(prompt), len(ids)))


@pytest.mark.parametrize(
    ("target", "versus", "measure"),
    [
        ("de", "df", "logit"),
        *((*pair, "logprob") for pair in [("de", "df"), ("de", "fgh"), ("d", "efg"), ("def", "d")]),
    ],
)
def test_every_token_of_an_answer_is_scored(target, versus, measure):
    run = pa.trace(with_letters("gemma2"), "abc", target, versus, "akc", measure=measure)
    sides = [scored("gemma2", p, target, measure) - scored("gemma2", p, versus, measure) for p in ("abc", "akc")]
    assert pa.evaluate(run) == pytest.approx(sides[0] - sides[1], abs=1e-4)
    assert pa.patch(run, "...").patched == pytest.approx(sides[1], abs=1e-4)
    for row in pa.rank(run, top=3, positions=True, prove=True):
        assert pa.evaluate(run, row.path) == pytest.approx(row.value, abs=1e-9)


@pytest.mark.parametrize("measure", ["logit", "logprob"])
def test_a_set_is_its_mean_logit_or_its_summed_probability(measure):
    def value(ids):
        logits = tiny.logits("gemma2", ids)[4]
        if measure == "logit":
            return logits[[3, 4, 5]].mean() - logits[[5, 6]].mean()
        return (logits.softmax(-1)[[3, 4, 5]].sum() / logits.softmax(-1)[[5, 6]].sum()).log()

    run = pa.trace(tiny.model("gemma2"), tiny.IDS, {3, 4, 5}, {5, 6}, tiny.OTHER, position=4, measure=measure)
    assert pa.evaluate(run) == pytest.approx(float(value(tiny.IDS) - value(tiny.OTHER)), abs=1e-5)


@pytest.mark.parametrize("add_bos", [False, True])
def test_text_gets_exactly_one_bos(add_bos):
    model = with_letters("llama", add_bos)
    assert pa.trace(model, "abc").tokens == pa.trace(model, "<s>abc").tokens == ["<s>", "a", "b", "c"]
    assert pa.trace(model, "abc", bos=False).tokens == pa.trace(model, ids=torch.tensor([1, 2, 3])).tokens == [*"abc"]


def test_a_baseline_may_be_shorter_than_its_prompt():
    run = pa.trace(with_letters("gpt2"), ["ab", "abc"], "d", baseline=["ac", "ab"])
    changes = [
        scored("gpt2", a, "d", "logprob") - scored("gpt2", b, "d", "logprob") for a, b in (("ab", "ac"), ("abc", "ab"))
    ]
    assert pa.evaluate(run) == pytest.approx(sum(changes) / 2, abs=1e-4)


def test_with_no_target_the_top_prediction_is_explained():
    best = tiny.logits("llama", tiny.IDS)[-1].log_softmax(-1).max(0)
    run = pa.trace(tiny.model("llama"), tiny.IDS)
    assert run.output == pytest.approx(float(best.values), abs=1e-4)
    assert f'"<{best.indices}>"' in str(run)


def test_the_mean_embedding_replaces_all_but_the_bos():
    table = tiny.oracle("llama").get_input_embeddings().weight
    baseline = tiny.oracle("llama")(inputs_embeds=torch.stack([table[0], table.mean(0), table.mean(0)])[None]).logits
    run = pa.trace(with_letters("llama"), "ab", "c", baseline_embedding="mean", measure="logit")
    assert pa.evaluate(run) == pytest.approx(
        float(tiny.logits("llama", [0, 1, 2])[-1, 3] - baseline[0, -1, 3]), abs=1e-4
    )


@pytest.mark.parametrize(
    ("question", "says"),
    [
        ({"prompt": ""}, "is empty"),
        ({"prompt": "a" * 16}, "context is 16"),
        ({"prompt": "a" * 15, "target": "bc"}, "context is 16"),
        ({"prompt": ["ab", "ac"], "target": ["a", "b", "c"]}, "2 prompts and 3 entries"),
        ({"ids": [1, 20]}, "no token id 20"),
        ({"ids": [1, -1]}, "no token id -1"),
        ({"prompt": "ab", "target": {"a", "bc"}}, "single tokens"),
        ({"prompt": "ab", "versus": "a"}, "needs a target"),
        ({"prompt": "ab", "rule": "contrast"}, "needs a baseline"),
        ({"prompt": "ab", "baseline": "ba" * 50_000}, "the baseline comes to 100,001 tokens"),
        ({"prompt": "ab", "position": 3}, "no position 3"),
        ({"prompt": "ab", "dtype": "float8"}, "unknown dtype"),
        ({"prompt": "ab", "device": "abacus"}, "cannot use the device"),
        ({"prompt": "ab", "memory": 0}, "budget"),
        ({"prompt": 5}, "give text"),
        ({}, "no prompt"),
    ],
)
def test_a_bad_question_is_refused(question, says):
    with pytest.raises(pa.PathalgError, match=says):
        pa.trace(with_letters("gpt2"), **question)


def blanks(run):
    """The baseline as text, with _ for each token that is the mean embedding."""
    return "".join("_" if token == "<mean>" else token for token in run.question.baseline_tokens)


@pytest.mark.parametrize(
    ("mask", "left"),
    [
        ("he", "<|bos|>Then_ saw the ship, and_ saw the"),
        (" saw the", "<|bos|>Then he__ ship, and he__"),
        ("ship,", "<|bos|>Then he saw the__ and he saw the"),
    ],
)
def test_a_mask_blanks_every_occurrence_of_its_words(mask, left):
    assert blanks(pa.trace("two-layer", "Then he saw the ship, and he saw the", " ship", mask=mask)) == left


def test_a_mask_does_not_blank_a_longer_word():
    with pytest.raises(pa.PathalgError, match="only a part of a longer word"):
        pa.trace("two-layer", "She saw the", mask="he")


@pytest.mark.xdist_group("hub")
def test_a_chats_template_is_never_blanked():
    model = hub_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    chat = [{"role": "user", "content": "Are you an assistant"}, {"role": "assistant", "content": "I am an"}]
    whole = "".join(pa.trace(model, chat).tokens)
    assert blanks(pa.trace(model, chat, mask="assistant")) == whole.replace("an assistant", "an_")
    blanked = whole.replace("Are you an assistant", "____")
    assert blanks(pa.trace(model, chat, baseline_embedding="mean")) == blanked.replace("I am an", "___")
    assert blanks(pa.trace(model, chat[0]["content"], chat=True, baseline_embedding="mean")) == blanked[:-7]
    with pytest.raises(pa.PathalgError, match="not in the prompt"):
        pa.trace(model, chat, mask="helpful")


def test_a_space_at_the_end_of_a_prompt_moves_to_its_answers():
    prompt, baseline = "She saw the green ship. It was a green", "She saw the small ship. It was a green"
    right = pa.trace("two-layer", prompt, " ship", {" house", " room"}, baseline)
    assert str(pa.trace("two-layer", prompt + " ", "ship", {"house", "room"}, baseline + " ")) == str(right)
    assert pa.trace("two-layer", prompt + " ", " ship").output == pa.trace("two-layer", prompt, " ship").output
    harness = pa.trace("two-layer", data=[{"context": prompt + " ", "continuation": "ship"}])
    assert harness.output == pa.trace("two-layer", prompt, " ship").output


def test_with_no_answer_a_last_space_stays_only_where_digits_need_it():
    def splitting(pattern):
        return lambda text: re.findall(pattern, text)

    assert joins_space("2 + 2 = ", [], splitting(r" ?\S+| "))
    assert not joins_space("2 + 2 = ", [], splitting(r" ?[^\s\d]+|\d| "))
    assert not joins_space("if x:\n   ", [" return"], splitting(r" ?\S+|\s"))


def test_no_break_spaces_are_kept_and_pointed_out():
    with pytest.warns(pa.PathalgWarning, match="row 2: the prompt has only no-break spaces"):
        pa.trace("two-layer", ["It was\xa0a green", "It\xa0was\xa0a\xa0green"])
