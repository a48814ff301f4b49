"""Finding a prompt's baselines. Drops and predictions are checked against transformers."""

import json
from functools import cache

import pytest
import shrunken
import tiny
import tokenizers
import torch
import transformers
from conftest import hub_model

import pathalg as pa
from pathalg.engine.cues.scoring import Scorer
from pathalg.engine.cues.shortlist import shares
from pathalg.engine.cues.words import Word

SHIP = "She saw the green ship. It was a green"
IOI = "When John and Mary went to the shops, John gave the bag to"
hub = pytest.mark.xdist_group("hub")


def log_probabilities(oracle, ids, blanked=()):
    W_E = oracle.get_input_embeddings()(torch.arange(oracle.config.vocab_size))  # with any scale
    embedded = W_E[ids].clone()
    embedded[list(blanked)] = W_E.mean(0)
    return oracle(inputs_embeds=embedded[None]).logits[0].log_softmax(-1)


@cache
def found_in(prompt, **options):
    return pa.cues(pa.trace(hub_model("gpt2"), prompt), **options)


def chosen(found):
    (cue,) = (cue for cue in found.cues if cue.chosen)
    return cue


@pytest.mark.parametrize("name", ["gpt2", "gemma2/narrow"])
@pytest.mark.parametrize("versus", [None, [7, 3]])
def test_drops_and_predictions_are_those_of_transformers(name, versus):
    oracle, first = tiny.oracle(name), int(tiny.logits(name, tiny.IDS)[-1].argmax())
    target = [first, int(tiny.logits(name, [*tiny.IDS, first])[-1].argmax())]

    def score(ids, blanked=()):
        def of(answer):
            log_p = log_probabilities(oracle, [*ids, answer[0]], blanked)
            return float(log_p[-2, answer[0]] + log_p[-1, answer[1]])

        return of(target) - (of(versus) if versus else 0)

    model = tiny.with_letters(name)
    spelt = ["".join(model.tokens(answer)) if answer else None for answer in (target, versus)]
    found = pa.cues(pa.trace(model, tiny.IDS, *spelt, bos=False), cue="".join(model.tokens(tiny.IDS[-2:])))
    assert found.cues
    for cue in found.cues:
        assert cue.drop == pytest.approx(score(tiny.IDS) - score(tiny.IDS, cue.positions), abs=1e-4)
        for swap in cue.swaps:
            ids = model.need_tokenizer().encode(swap.baseline)
            assert swap.drop == pytest.approx(score(tiny.IDS) - score(ids), abs=1e-4)
            before, after = tiny.IDS[: cue.positions[0]], tiny.IDS[cue.positions[-1] + 1 :]
            assert list(ids) == [*before, *model.need_tokenizer().encode(swap.text), *after]


@pytest.mark.parametrize("name", ["gpt2", "gemma2/narrow"])
def test_the_shortlists_shares_add_up_to_what_blanking_all_the_words_costs(name):
    run, words = pa.trace(tiny.model(name), tiny.IDS, 3), [Word("", (range(at, at + 2),)) for at in (1, 5, 8)]
    own, without = (log_probabilities(tiny.oracle(name), tiny.IDS, at)[-1, 3] for at in ((), (1, 2, 5, 6, 8, 9)))
    found = shares(run.model.shape, Scorer(run.executor.weights, run.request.rows[0], 10**9), words)
    assert sum(found.values()) == pytest.approx(float(own - without), abs=1e-4)
    assert all(found.values())


@pytest.mark.parametrize("kind", ["mamba", "mixtral"])
def test_a_derived_model_has_cues_with_its_own_drops(kind):
    oracle, ids = shrunken.oracle(kind), [15, 19, 13, 17, 21, 12, 19]
    own = log_probabilities(oracle, ids)[-1]
    target, found = int(own.argmax()), pa.cues(pa.trace(oracle, ids))
    assert found.cues
    for cue in found.cues:
        inputs = [(ids, cue.positions), *((swap.baseline, ()) for swap in cue.swaps)]
        drops = [float(own[target] - log_probabilities(oracle, *given)[-1, target]) for given in inputs]
        assert [cue.drop, *(swap.drop for swap in cue.swaps)] == pytest.approx(drops, abs=1e-4)


def test_ids_with_no_tokenizer_have_cues_and_baselines_of_ids():
    found = pa.cues(pa.trace(tiny.model("gpt2"), tiny.IDS))
    top = int(tiny.logits("gpt2", tiny.IDS)[-1].argmax())
    assert found.baselines
    assert all(int(tiny.logits("gpt2", ids)[-1].argmax()) != top for ids in found.baselines)


def test_a_vocabulary_of_a_few_names_need_not_spell_anything_else():
    names = [f"N{letter}" for letter in "abcdefghijklmnopqrst"]
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({name: i for i, name in enumerate(names)}))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    model, prompt = pa.load(tiny.oracle("llama"), tokenizer=backend), " ".join(names[i] for i in tiny.IDS)
    found = pa.cues(pa.trace(model, prompt))
    assert all(len(cue.text.split()) == 1 for cue in found.cues)
    drops = [swap.drop for swap in chosen(found).swaps]
    assert pa.trace(model, prompt, baseline=found.baselines).outputs.tolist() == pytest.approx(drops, abs=1e-4)


def test_the_cue_of_an_induction_model_is_the_token_that_it_copies():
    cue = chosen(pa.cues(pa.trace("induction", "A B C D A")))
    assert cue.positions == [2]
    assert [swap.prediction for swap in cue.swaps] == [swap.text.strip() for swap in cue.swaps]


def test_a_cue_is_found_in_a_prompt_too_long_to_blank_whole():
    filler = " and then they all went down to the shore to look at it, as they did on every other day of that year"
    found = pa.cues(pa.trace("two-layer", f"She saw the green ship{filler * 4}. It was a green", " ship"))
    assert len(found.question.tokens) > 100
    assert (chosen(found).text, chosen(found).positions) == (" ship", [5])


def test_found_baselines_give_every_command_the_same_effect(cli):
    explained = json.loads(cli("explain", "two-layer", "--prompt", SHIP, "--json")[1])
    assert explained["verdict"] == "explained"
    assert explained["cues"] == json.loads(cli("cues", "two-layer", "--prompt", SHIP, "--json")[1])["cues"]
    as_texts = [word for text in explained["baselines"] for word in ("--baseline", text)]
    for flags in (as_texts, ["--cue", "auto"], ["--cue", "ship"]):
        summed = json.loads(cli("sum", "two-layer", "--prompt", SHIP, *flags, "--json")[1])
        assert summed["value"] == pytest.approx(explained["total"], abs=1e-4)


def test_baselines_keep_the_text_after_the_position_that_is_read():
    found = pa.cues(pa.trace("two-layer", SHIP + " ship, she said", position=10))
    assert all(text.endswith("a green ship, she said") and "the green ship" not in text for text in found.baselines)


@pytest.mark.parametrize(
    ("cue", "positions"), [("green@4", [4]), ("GREEN@all", [4, 10]), ("green ship", [4, 5]), (" ship", [5])]
)
def test_another_cue_can_be_named(cue, positions):
    explanation = pa.explain(pa.trace("two-layer", SHIP), cue=cue)
    assert chosen(explanation).positions == positions
    question = explanation.question
    changed = [at for at, token in enumerate(question.baseline_tokens) if token != question.tokens[at]]
    assert changed
    assert set(changed) <= set(positions)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cue": "whale"}, "is not a word of the prompt"),
        ({"cue": "She"}, 'no swap of "She" changes the answer'),
        ({"cue": ""}, "give a word of the prompt"),
        ({"cue": "ship", "baseline": "She saw"}, "give one, not both"),
        ({"cue": "auto", "measure": lambda logits, row: logits[0]}, "a measure of your own names none"),
    ],
)
def test_a_cue_that_cannot_be_used_is_refused(options, message):
    with pytest.raises(pa.PathalgError, match=message):
        pa.trace("two-layer", SHIP, **options)


@pytest.mark.parametrize("scale", [1e-3, 0.0])
def test_where_no_word_matters_that_is_said_and_nothing_is_explained(scale):
    state, config = tiny.lens()
    state["embed.W_E"] = scale * state["embed.W_E"]
    run = pa.trace(pa.load(state, config=config), tiny.IDS)
    found = pa.cues(run)
    assert (found.cues, found.baselines) == ([], [])
    assert "no word matters" in found.nothing
    with pytest.raises(pa.PathalgError, match="nothing is explained: no word matters"):
        pa.explain(run)
    assert "no word matters" in pa.report(run, top=2).html


def test_many_rows_each_get_one_baseline_and_those_with_none_are_left_out():
    prompts = ["A B C D A", "<bos>", "E F G F"]
    explanation = pa.explain(pa.trace("induction", prompts))
    assert [(cue.row, cue.positions) for cue in explanation.cues if cue.chosen] == [(0, [2]), (2, [3])]
    assert "1 row (2)" in " ".join(explanation.question.notes)
    paired = pa.trace("induction", prompts[::2], baseline=explanation.baselines)
    assert explanation.total == pytest.approx(paired.output, abs=1e-4)


def test_the_page_is_of_the_found_baselines_and_its_commands_find_them_again(cli, tmp_path):
    assert cli("report", "two-layer", "--prompt", SHIP, "--top", "2")[0] == 0
    page = (tmp_path / "report.html").read_text()
    assert "The baselines were found" in page
    assert "--cue auto" in page


@hub
def test_gpt2s_cues_of_an_indirect_object_are_the_name_copied_and_the_name_repeated():
    found, oracle = found_in(IOI), transformers.GPT2LMHeadModel.from_pretrained("gpt2").requires_grad_(False)
    encode = transformers.AutoTokenizer.from_pretrained("gpt2").encode
    by_place = {tuple(cue.positions): cue for cue in found.cues}
    assert chosen(found) is by_place[4,] is found.cues[0]
    assert (by_place[10,].swaps[0].text, by_place[10,].swaps[0].prediction) == (" Mary", " John")
    assert not any(14 in cue.positions for cue in found.cues)  # blanking " to" hurts most, but only by the grammar
    for swap in found.cues[0].swaps:
        top = int(log_probabilities(oracle, [50256, *encode(swap.baseline)])[-1].argmax())
        assert [top] == encode(swap.prediction) != encode(" Mary")


@hub
def test_gpt2_swaps_a_name_whole_and_only_for_those_that_change_the_answer():
    cue = chosen(found_in("Michael Jordan plays the sport of"))
    assert (cue.text, cue.positions) == ("Michael Jordan", [1, 2])
    assert all("Jordan" not in swap.text and swap.prediction != " basketball" for swap in cue.swaps)
    cue = chosen(found_in("So Sarah is a really great friend, isn't"))
    assert (cue.text, {swap.prediction for swap in cue.swaps}) == (" Sarah", {" he"})


@pytest.mark.xdist_group("hub")
def test_a_first_word_that_is_in_pieces_for_want_of_a_space_is_swapped_for_whole_words():
    model = hub_model("gpt2")
    encode = model.need_tokenizer().encode
    assert (len(encode("Portugal")), len(encode(" Portugal"))) == (2, 1)
    cue = chosen(pa.cues(pa.trace(model, "Portugal is a country whose capital is the city of", " Lisbon")))
    assert cue.text == "Portugal"
    assert all(len(encode(" " + swap.text)) == 1 for swap in cue.swaps)


@pytest.mark.xdist_group("hub")
def test_of_a_name_that_the_model_is_to_finish_only_the_rest_is_swapped():
    prompt = "Our team is called the Red Foxes. Last night the Red"
    cue = chosen(pa.cues(pa.trace(hub_model("gpt2"), prompt)))
    assert cue.text == " Foxes"
    assert all(swap.prediction == swap.text for swap in cue.swaps)
