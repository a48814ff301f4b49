"""What the model really does, and the notes and warnings that a mistaken question earns."""

import json

import pytest
import tiny
import torch
from conftest import DATA, hub_model
from tiny import IDS, OTHER

import pathalg as pa

PROMPTS = [IDS, [1, 2, 3], [4, 5, 6, 7], [9, 8]]


def test_one_row_shows_the_top_prediction_and_the_targets_probability():
    p = tiny.logits("gemma2", IDS)[-1].softmax(-1)
    run = pa.trace(tiny.model("gemma2"), IDS, {3, 4}, 5, OTHER[:8])
    line = f'predicts "<{p.argmax()}>" (p = {p.max():.3g}); '
    line += f"the target has p = {p[3] + p[4]:.3g}, and the versus {p[5]:.3g}"
    for result in (run, pa.evaluate(run, by="order"), pa.patch(run), pa.nodes(run), pa.decode(run), pa.circuit(run)):
        assert line in " ".join(str(result).split())


@pytest.mark.parametrize("memory", [4, 1e-5])
@pytest.mark.parametrize("versus", [None, 4])
def test_several_rows_show_how_often_the_target_wins(versus, memory):
    p = torch.stack([tiny.logits("llama", ids)[-1].softmax(-1) for ids in PROMPTS])
    targets = [int(p[0].argmax()), 3, int(p[2].argmin()), 6]
    own = p[range(4), targets]
    wins = int((own >= p.amax(-1) if versus is None else own > p[:, versus]).sum())
    run = pa.trace(tiny.model("llama"), PROMPTS, targets, versus, memory=memory)
    found = pa.evaluate(run, by="order").to_dict()["behaviour"]
    assert (found["wins"], found["target_probability"]) == pytest.approx((wins, float(own.mean())), abs=1e-5)
    assert found["median_rank"] == sorted((1 + (p > own[:, None]).sum(-1)).tolist())[2]
    assert f"in {wins} of 4 rows" in str(run)


@pytest.mark.xdist_group("hub")
def test_a_year_that_is_read_as_a_token_id_is_shown():
    with pytest.warns(pa.PathalgWarning, match=r'implausible: "L" \(id 43\), from .*correct_idx'):
        run = pa.trace(hub_model("gpt2"), data=DATA / "prompts" / "year-as-id.csv", measure="logit")
    assert run.output == pytest.approx(13.2691, abs=1e-3)


@pytest.mark.xdist_group("hub")
def test_a_word_with_no_space_is_warned_of_only_if_the_model_agrees():
    run = pa.trace(hub_model("gpt2"), "The war lasted from the year 1732 to the year 17", "95")
    assert 'log-probability of "95"' in str(run)
    with pytest.warns(pa.PathalgWarning) as warned:
        pa.trace(hub_model("gpt2"), "The Eiffel Tower is in the city of", "Paris")
    assert '" Paris" is likelier' in str(warned[0].message)


@pytest.mark.xdist_group("hub")
def test_the_offset_that_all_logits_share_is_named():
    run = pa.trace(hub_model("gpt2"), "The Eiffel Tower is in the city of", " Paris", measure="logit")
    text = " ".join(str(run).split())
    assert run.output == pytest.approx(-90.9, abs=0.05)
    assert 'predicts " London"' in text
    assert f"share an offset, which is {float(run.logits()[-1].mean()):+.4f}"[:32] in text
    assert "give --versus, or use the default measure" in text


def test_the_offset_is_not_named_when_it_is_left_out():
    state, config = tiny.lens(biases=True)
    state |= {f"blocks.{i}.attn.b_{port}": torch.zeros(2, 4) for i in range(2) for port in "QKV"}
    state |= {f"blocks.{i}.attn.b_O": torch.zeros(12) for i in range(2)} | {"unembed.b_U": torch.full((20,), 50.0)}
    model = pa.load(state, config=config)
    questions = {"measure": "logit"}, {"versus": 4}, {"measure": "centred"}, {}
    assert ["offset" in str(pa.trace(model, IDS, 3, **more)) for more in questions] == [True, False, False, False]


@pytest.mark.filterwarnings("ignore:.*is several tokens")
@pytest.mark.parametrize("answers", [("de", "fgh"), ("def", "g"), (["d", "efg"], ["hi", "jk"])], ids=str)
def test_a_token_has_one_position_whatever_the_answers_lengths(answers):
    run = pa.trace(tiny.with_letters("gpt2"), ["abcd", "efgh"], *answers, ["akcd", "ekgh"], measure="logprob")
    assert {row.path.positions[0] for row in pa.rank(run, top=30, positions=True)} == {2}
    assert [name for name, value in pa.evaluate(run, by="token").groups.items() if value] == ["2: (varies)"]
    assert pa.rank(run, "tok@2 ...").total == pytest.approx(run.output)
    assert pa.patch(run, "tok@2 ...").effect == pytest.approx(-run.output)


@pytest.mark.parametrize("rule", ["frozen", "contrast"])
@pytest.mark.parametrize("rows", [1, 2])
@pytest.mark.parametrize(
    ("stream", "out"),
    [(1e-23, 1), (1e-23, 1e19), (1e-12, 1), (1e-8, 1e-8), (1, 1e-23), (1, 1e-12), (1, 1e19), (1e8, 1)],
)
def test_extreme_scales_give_a_true_proof_or_a_refusal(stream, out, rows, rule):
    """With no norm, scaling the stream and undoing that in W_Q and W_K multiplies every path alike."""
    state, config = tiny.lens(normalization_type=None)
    factors = {"_E": stream, "os": stream, "_Q": 1 / stream, "_K": 1 / stream, "_U": out}
    scaled = pa.load({key: (w * factors.get(key[-2:], 1)).float() for key, w in state.items()}, config=config)
    question = [IDS[:5], IDS[3:8]][:rows], 3, 4, [OTHER[:5], OTHER[3:8]][:rows]
    expected = pa.rank(pa.trace(pa.load(state, config=config, dtype="float64"), *question, rule=rule), top=5)
    try:
        found = pa.rank(pa.trace(scaled, *question, rule=rule, memory=6e-4), top=5, prove=True)
    except pa.PathalgError as error:
        assert "float64" in str(error)
    else:
        assert [row.path for row in found] == [row.path for row in expected]
        assert found.bound <= abs(found[-1].value) * 1.001


def test_a_capped_logit_is_the_models_own_under_the_frozen_rule():
    frozen = pa.trace(tiny.model("gemma2"), IDS, 3, baseline=OTHER, rule="frozen", measure="logit")
    logit = float(tiny.logits("gemma2", IDS)[-1, 3])
    assert (frozen.output, pa.evaluate(frozen)) == pytest.approx((logit, logit), abs=1e-5)


@pytest.mark.filterwarnings("ignore:.*is several tokens")
def test_a_batch_counts_the_vocabulary_for_each_token_that_is_read():
    def batches(target):
        prompts, others = (["Once upon a " + word] * 20 for word in ("time", "day"))
        run = pa.trace("zero-layer", prompts, target, baseline=others, measure="logprob", memory=0.05)
        return max(map(len, run.executor.shares()))

    assert batches(" there") >= 5 * batches(" there" * 10)


def test_json_has_tokens_as_they_are(cli):
    question = ["two-layer", "--prompt", 'He said "no, he said', "--target", " to", "--versus", ' "']
    found = json.loads(cli("sum", *question, "--json")[1])
    assert "\xa0" not in json.dumps(found, ensure_ascii=False)
    assert (json.loads(found["target"]), json.loads(found["versus"])) == (" to", ' "')


@pytest.mark.filterwarnings("ignore:.*is several tokens")
def test_a_position_past_the_answer_is_refused():
    model = tiny.with_letters("gpt2")
    with pytest.raises(pa.PathalgError, match="no such position: the last is @-1"):
        pa.evaluate(pa.trace(model, "abc", "d"), "0.0@+1")
    run = pa.trace(model, ["abc", "abc"], ["d", "efg"], baseline="akc")  # e and f are fed in
    assert pa.evaluate(run, "... 0.0@+2") != 0
    with pytest.raises(pa.PathalgError, match=r"no such position: the last is @\+2"):
        pa.evaluate(run, "0.0@+3")
