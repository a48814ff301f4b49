"""What a model writes: generating it, what each token rests on, and how an effect divides among its tokens."""

import json
import re
from functools import cache

import pytest
import tiny
import torch
import transformers
from conftest import ROOT
from test_cues import chosen, log_probabilities

import pathalg as pa
from pathalg.engine import generation

TEMPLATE = (
    "{{ bos_token }}{% if polite %}Please read. {% endif %}The old ship is here."
    "{% for message in messages %}\n{{ message.role }}: {{ message.content }}{% endfor %}"
    "{% if add_generation_prompt %}\nassistant: It was a green{% endif %}"
)
SEEN = "She saw the green ship."


@cache
def chat_tokenizer():
    file = str(ROOT / "models" / "weights" / "text" / "tokenizer.json")
    return transformers.PreTrainedTokenizerFast(tokenizer_file=file, bos_token="<|bos|>", chat_template=TEMPLATE)


@cache
def chat_model():
    return pa.load("two-layer", tokenizer=chat_tokenizer())


def greedy(name, ids, count):
    written = tiny.oracle(name).generate(torch.tensor([ids]), max_new_tokens=count, do_sample=False, pad_token_id=0)
    return [token for token in written[0, len(ids) :].tolist() if token]


def target_ids(row):
    return [prediction.tokens[0] for prediction in row.examples[0].predictions]


@pytest.mark.parametrize("name", ["qwen3/narrow", "llama"])
def test_the_generated_target_is_what_transformers_generates(name):
    prompts = [tiny.IDS, tiny.OTHER[3:]]
    run = pa.trace(tiny.model(name), prompts, generate=5)
    assert [target_ids(row) for row in run.rows] == [greedy(name, ids, 5) for ids in prompts]


@pytest.mark.parametrize("name", ["gpt2", "gemma2/narrow"])
def test_a_batch_of_unequal_sequences_gives_transformers_log_probabilities(name):
    sequences = [tuple(tiny.IDS), tuple(tiny.OTHER[3:])]
    results = generation.log_probabilities(tiny.model(name).weights(), sequences, [[0, 9], [2, 6]], 10**9)
    for ids, places, ours in zip(sequences, ([0, 9], [2, 6]), results, strict=True):
        assert torch.allclose(ours.float(), tiny.logits(name, ids).log_softmax(-1)[places], atol=1e-4)


def test_a_reply_stops_at_the_end_of_the_context():
    assert len(target_ids(pa.trace(tiny.model("llama"), tiny.IDS, generate=50).rows[0])) == 17 - len(tiny.IDS)


def test_the_table_of_a_reply_has_transformers_own_figures():
    reply, oracle = greedy("llama", tiny.IDS, 4), tiny.oracle("llama")
    ids, start = tiny.IDS + reply, len(tiny.IDS) - 1

    def scores(blanked):
        return log_probabilities(oracle, ids, blanked)[range(start, len(ids) - 1), reply]

    drops = {token: scores([]) - scores([at for at, own in enumerate(ids) if own == token]) for token in set(ids)}
    table = pa.cues(pa.trace(tiny.model("llama"), tiny.IDS, generate=4)).reply
    assert [row.logprob for row in table] == pytest.approx(scores([]).tolist(), abs=1e-4)
    for i, row in enumerate(table):
        token = max(drops, key=lambda token: drops[token][i])
        assert row.drop == pytest.approx(float(drops[token][i]), abs=1e-4)
        assert row.cue == (f" <{token}>" if row.drop > 0.7 else None)


@pytest.mark.parametrize("versus", [None, "gc", "g", "gcd"])
@pytest.mark.parametrize("baseline", [None, tiny.OTHER])
def test_an_effect_divides_among_an_answers_tokens_as_their_log_probabilities_do(versus, baseline):
    model, expected = tiny.with_letters("gpt2"), torch.zeros(max(2, len(versus or "")))
    for ids, run_sign in ((tiny.IDS, 1), (baseline, -1))[: 1 + bool(baseline)]:
        for text, sign in (("ab", 1), (versus, -1))[: 1 + bool(versus)]:
            answer = model.need_tokenizer().encode(text)
            log_p = tiny.logits("gpt2", ids + answer).log_softmax(-1)[len(ids) - 1 :]
            expected[: len(answer)] += run_sign * sign * log_p[range(len(answer)), answer]
    run = pa.trace(model, tiny.IDS, "ab", versus, baseline)
    groups = pa.evaluate(run, by="answer").groups
    assert list(groups.values()) == pytest.approx(expected.tolist(), abs=1e-4)
    assert next(iter(groups)) == ('0: "a" less "g"' if versus else '0: "a"')
    assert pa.evaluate(run, "through 1.0", by="answer").value == pytest.approx(pa.evaluate(run, "through 1.0"))
    if baseline:
        assert pa.explain(run, groups=1).answers == pytest.approx(groups)


def test_a_token_of_a_target_is_the_question_that_ends_before_it():
    ours = pa.trace(
        "two-layer", "She saw the green ship.", " It was a green ship", token="ship", baseline="She saw it."
    )
    same = pa.trace(
        "two-layer", "She saw the green ship. It was a green", " ship", baseline="She saw it. It was a green"
    )
    assert (ours.tokens, ours.output) == (same.tokens, pytest.approx(same.output))


def test_a_chats_template_is_never_blanked_or_swapped():
    found = pa.cues(pa.trace(chat_model(), SEEN, " ship", chat=True))
    tokens = found.question.tokens
    assert tokens.count(" ship") == 2
    message = range(tokens.index(" She"), tokens.index(" She") + 6)
    assert found.cues
    assert all(at in message for cue in found.cues for at in cue.positions)
    paired = pa.trace(chat_model(), SEEN, " ship", baseline=found.baselines, chat=True)
    assert paired.output == pytest.approx(sum(swap.drop for swap in chosen(found).swaps) / len(paired.rows), abs=1e-3)


def test_a_chat_with_no_target_is_about_a_token_of_its_reply():
    explanation = pa.explain(pa.trace(chat_model(), SEEN, chat=True), groups=1)
    (at,) = (i for i, token in enumerate(explanation.reply) if token.chosen)
    written = [token.token for token in explanation.reply]
    assert len(written) > 1
    assert explanation.question.tokens == pa.trace(chat_model(), SEEN, chat=True).tokens + written[:at]
    assert explanation.question.questions[0].target == written[at]


def test_a_word_changes_in_the_prompt_and_in_the_reply_together_however_it_is_spelt():
    prompt, reply = "Ship was a word. Ship was", " ship was"
    found = pa.cues(pa.trace("two-layer", prompt, reply, token="was"), cue="ship@all")
    for swap in chosen(found).swaps:
        assert swap.baseline == f"{swap.text} was a word. {swap.text} was {swap.text.lower()}"


def test_a_prefill_and_the_templates_options_give_transformers_own_ids():
    options = {"prefill": "It was", "chat_options": {"polite": True}}
    run = pa.trace(chat_model(), SEEN, baseline="She saw it.", chat=True, **options)
    example = run.rows[0].examples[0]
    for text, ours in ((SEEN, example.prompt), ("She saw it.", example.baseline)):
        messages = [{"role": "user", "content": text}, {"role": "assistant", "content": "It was"}]
        expected = chat_tokenizer().apply_chat_template(messages, continue_final_message=True, polite=True)
        assert list(ours.own_ids) == expected["input_ids"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--prefill", "It"], "--prefill is for a chat"),
        (["--chat-option", "polite=false"], "--chat-option is for a chat"),
        (["--chat", "--chat-option", "polite"], "write NAME=VALUE"),
        (["--generate", "0"], "generate"),
        (["--generate", "2", "--target", "B"], "leave one out"),
        (["--generate", "2", "--token", "Z"], '"Z" is not among the tokens of the reply'),
        (["--target", "B", "--versus", "C", "--token", "B"], "cannot go with a versus"),
    ],
)
def test_a_question_about_a_reply_that_makes_no_sense_is_refused(flags, message, cli):
    status, _, errors = cli("sum", "induction", "--prompt", "A B C A", *flags)
    assert (status, message in errors) == (2, True)


def test_the_command_generates_and_explains_the_token_that_is_named(cli):
    explained = json.loads(
        cli("explain", "induction", "--prompt", "A B C D A", "--generate", "3", "--token", "C", "--json")[1]
    )
    assert [(row["token"], row["chosen"]) for row in explained["reply"]] == [("B", False), ("C", True), ("D", False)]
    assert explained["tokens"] == ["<bos>", *"ABCDAB"]
    assert next(cue["positions"] for cue in explained["cues"] if cue["chosen"]) == [3]


def test_the_hint_for_another_cue_keeps_to_the_same_token():
    run = pa.trace("two-layer", "She saw the green ship. It was a green", generate=4)
    found = pa.cues(run)
    text = " ".join(str(found).split())
    ((cue, token),) = re.findall(r'give --cue "(.*?)" --token "(.*?)"', text)
    again = pa.cues(pa.trace("two-layer", "She saw the green ship. It was a green", generate=4, token=token), cue=cue)
    assert again.question.tokens == found.question.tokens
    assert again.question.target == found.question.target
    assert chosen(again).positions != chosen(found).positions
