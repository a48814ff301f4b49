"""Start tokens, tokenizer files and chat templates, against transformers."""

import json
import shutil

import pytest
import tiny
import tokenizers
import transformers
from conftest import hub_model

import pathalg as pa
from pathalg.loading import store
from pathalg.loading.chat import chat_text

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
END = "<|endoftext|>"


def edit(file, **fields):
    file.write_text(json.dumps((json.loads(file.read_text()) if file.exists() else {}) | fields))


def letters(folder, family="llama", adds=False, **settings):
    """A tiny model whose config names token 0, END, as its start token."""
    tiny.oracle(family).save_pretrained(folder)
    ids = {END: 0, "<s>": 1} | {chr(95 + i): i for i in range(2, 20)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(ids, []))
    backend.add_special_tokens([END, "<s>"])
    if adds:
        backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    backend.save(str(folder / "tokenizer.json"))
    edit(folder / "tokenizer_config.json", **settings)
    return folder


@pytest.mark.parametrize(
    ("family", "settings", "default", "forced"),
    [
        ("gpt2", {}, [END], END),
        ("gpt_neox", {"bos_token": END, "eos_token": END, "add_bos_token": False}, [END], END),
        ("llama", {"bos_token": "<s>", "eos_token": END, "adds": True}, ["<s>"], "<s>"),
        ("llama", {"bos_token": "<s>", "eos_token": END}, [], "<s>"),
        ("llama", {"bos_token": None, "eos_token": END}, [], END),
        ("qwen2", {"bos_token": None, "eos_token": END}, [], END),
        ("qwen2", {}, [], END),
    ],
)
def test_text_gets_a_start_token_only_if_the_model_expects_one(family, settings, default, forced, tmp_path):
    letters(tmp_path, family, **settings)
    adopted = transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path)
    for model in (pa.load(tmp_path), pa.load(tiny.oracle(family), tokenizer=adopted)):
        assert pa.trace(model, "ab", 3, 4).tokens == [*default, "a", "b"]
        assert pa.trace(model, "ab", 3, 4, bos=True).tokens == [forced, "a", "b"]


@pytest.mark.parametrize(("settings", "start"), [({}, ["<s>"]), ({"default_prepend_bos": False}, [])])
def test_transformer_lens_models_keep_their_start_token(settings, start, tmp_path):
    state, config = tiny.lens(**settings)
    model = pa.load(state, config=config, tokenizer=letters(tmp_path, bos_token="<s>", eos_token=END))
    assert pa.trace(model, "ab", 3, 4).tokens == [*start, "a", "b"]


def test_an_instruct_model_gets_no_start_token():
    question = hub_model(SMOL), "The capital of France is", " Paris", " Rome"
    assert pa.trace(*question).output == pytest.approx(8.5316, abs=1e-3)
    assert pa.trace(*question, bos=True).output == pytest.approx(6.0635, abs=1e-3)


TEXT = "In 2024 we'LL pay $1234.\n\n (cafe\u0301)<|im_start|>x<tool>y<|endoftext|>"


@pytest.fixture
def pairs(tmp_path):
    """A Qwen whose tokenizer is a vocab.json and a merges.txt."""
    tiny.oracle("qwen2").save_pretrained(tmp_path)
    trained = tokenizers.Tokenizer(tokenizers.models.BPE())
    trained.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=400, initial_alphabet=alphabet, show_progress=False)
    trained.train_from_iterator(["2024", "1234", "'LL", ".\n\n", "café", " pay"], trainer)
    trained.model.save(str(tmp_path))
    added = [{"content": token, "special": token != "<tool>"} for token in (END, "<|im_start|>", "<tool>")]
    edit(tmp_path / "tokenizer_config.json", added_tokens_decoder=dict(enumerate(added, trained.get_vocab_size())))
    return tmp_path


@pytest.mark.parametrize("kind", ["Qwen2Tokenizer", "GPT2Tokenizer", None])
def test_vocab_and_merges_are_split_as_their_class_says(kind, pairs):
    expected = getattr(transformers, kind or "Qwen2Tokenizer").from_pretrained(pairs)
    edit(pairs / "tokenizer_config.json", tokenizer_class=kind)
    assert pa.load(pairs).need_tokenizer().encode(TEXT) == expected.encode(TEXT, add_special_tokens=False)


def test_vocab_and_merges_of_an_unknown_class_are_refused(pairs):
    edit(pairs / "tokenizer_config.json", tokenizer_class="CLIPTokenizer")
    with pytest.raises(pa.PathalgError, match="'CLIPTokenizer' splits text"):
        pa.trace(pa.load(pairs), "a")


def test_a_bundled_models_damaged_tokenizer_is_reported_under_its_name(tmp_path, monkeypatch):
    shutil.copytree(store.BUNDLE / "zero-layer", tmp_path / "zero-layer")
    (tmp_path / "text").mkdir()
    (tmp_path / "text" / "tokenizer.json").write_text("{")
    monkeypatch.setattr(store, "BUNDLE", tmp_path)
    with pytest.raises(pa.PathalgError, match="zero-layer's tokenizer is damaged"):
        pa.trace("zero-layer", "a")


def test_spans_cover_each_tokens_own_text():
    tokenizer, text = hub_model("EleutherAI/pythia-70m").need_tokenizer(), "When  Mary met<|endoftext|> John, 🦔"
    spans, ids = tokenizer.spans(text), tokenizer.encode(text)
    assert len(spans) == len(ids)
    assert [text[start:end] for start, end in spans[:7]] == [tokenizer.token(i) for i in ids[:7]]
    assert spans[-1] == spans[-2] == (len(text) - 1, len(text))


USER = {"role": "user", "content": "Name <a> café."}
CHATS = [
    [USER],
    [{"role": "system", "content": "Be brief."}, USER, {"role": "assistant", "content": "No."}, USER],
    [USER, {"role": "assistant", "content": "It is "}],
    [USER, {"role": "assistant", "content": ""}],
]
TEMPLATE = """{{ eos_token }}{{ strftime_now("%Y") | length }}
{% for message in messages %}
    {% if message.role == "system" %}{% continue %}{% endif %}
    {% if tools is not none %}tools{% endif %}
<|im_start|>{{ {"z": message.role, "a": "<é>"} | tojson }}
    {% generation %}{{ message.content | trim }}{% endgeneration %}.
{% endfor %}
{% if add_generation_prompt %}<|im_start|>assistant{% endif %}
"""


def assert_chats_match(model, oracle):
    for chat in CHATS:
        continued = chat[-1]["role"] == "assistant"
        expected = oracle.apply_chat_template(
            chat, add_generation_prompt=not continued, continue_final_message=continued, return_dict=False
        )
        assert model.need_tokenizer().encode(chat_text(model.need_tokenizer(), chat, model.name)) == expected


def test_a_real_chat_template():
    assert_chats_match(hub_model(SMOL), transformers.AutoTokenizer.from_pretrained(SMOL))


@pytest.mark.parametrize("place", ["config", "named", "jinja", "json", "memory"])
def test_a_chat_template_is_found_wherever_it_is_kept(place, pairs):
    edit(pairs / "tokenizer_config.json", eos_token=END)
    oracle = transformers.Qwen2Tokenizer.from_pretrained(pairs, chat_template=TEMPLATE)
    named = [{"name": "tool_use", "template": "no"}, {"name": "default", "template": TEMPLATE}]
    edit(pairs / "tokenizer_config.json", chat_template={"config": TEMPLATE, "named": named, "jinja": "no"}.get(place))
    if place == "jinja":
        (pairs / "chat_template.jinja").write_text(TEMPLATE, "utf-8")
    if place == "json":
        edit(pairs / "chat_template.json", chat_template=TEMPLATE)
    assert_chats_match(pa.load(pairs, tokenizer=oracle if place == "memory" else None), oracle)


@pytest.mark.parametrize(
    ("template", "messages", "says"),
    [
        (None, [USER], "toy has no chat template"),
        ([{"name": "rag", "template": "x"}], [USER], "none is named 'default'"),
        (TEMPLATE, [], "give a list of one or more"),
        (TEMPLATE, USER, "give a list of one or more"),
        (TEMPLATE, [USER, "Hello"], "message 2 is 'Hello'"),
        (TEMPLATE, [{"role": "user", "text": "Hello"}], "a role and a content"),
        (TEMPLATE, [{"role": "user", "content": 3}], "a role and a content"),
        ("{{ raise_exception('roles must alternate') }}", [USER], "roles must alternate"),
        ("{% if %}", [USER], "chat template fails"),
        ("{{ messages.pop() }}", [USER], "unsafe"),
        ("{{ messages[0].content }}", CHATS[2], "cannot be continued"),
    ],
)
def test_a_chat_that_cannot_be_written_is_refused(template, messages, says, tmp_path):
    with pytest.raises(pa.PathalgError, match=says):
        chat_text(pa.load(letters(tmp_path, chat_template=template)).need_tokenizer(), messages, "toy")
