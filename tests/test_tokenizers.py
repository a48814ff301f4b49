"""Start tokens, tokenizer files and chat templates, against transformers."""

import json
import shutil

import pytest
import tiny
import tokenizers
import transformers
from conftest import hub_model

import pathalg as pa
from pathalg.loading import source
from pathalg.loading.chat import chat_text
from pathalg.loading.tokenizer_file import CLASSES, read_directly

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
    if settings:
        edit(folder / "tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast", **settings)
    return folder


@pytest.mark.parametrize(
    ("family", "settings", "default", "forced"),
    [
        ("gpt2", {}, [END], END),
        ("gpt_neox", {"bos_token": END, "eos_token": END, "add_bos_token": False}, [END], END),
        ("llama", {"bos_token": "<s>", "eos_token": END, "adds": True}, ["<s>"], "<s>"),
        ("llama", {"bos_token": "<s>", "eos_token": END}, [], "<s>"),
        ("llama", {"bos_token": None, "eos_token": END}, [], END),
        ("qwen3", {"bos_token": None, "eos_token": END}, [], END),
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


def assert_same_as_auto_tokenizer(ours, name):
    theirs = transformers.AutoTokenizer.from_pretrained(name)
    assert ours.encode(TEXT) == theirs.encode(TEXT, add_special_tokens=False)
    assert (ours.bos, ours.eos) == (theirs.bos_token_id, theirs.eos_token_id)
    assert ours.adds_bos == (theirs.encode("a") != theirs.encode("a", add_special_tokens=False))
    return theirs


def assert_same_pipeline(ours, theirs):
    """Tokenizers with the same parts give the same ids for every text."""
    one, other = json.loads(ours.backend.to_str()), json.loads(theirs.backend_tokenizer.to_str())
    for parts in (one, other):
        parts["model"] = {key: value for key, value in parts["model"].items() if value}
        del parts["post_processor"]
    assert [key for key in one if one[key] != other[key]] == []


@pytest.mark.parametrize("kind", ["Qwen2Tokenizer", "GPT2Tokenizer", None])
def test_a_tokenizer_with_no_tokenizer_json_is_read_by_transformers(kind, pairs):
    edit(pairs / "tokenizer_config.json", tokenizer_class=kind)
    assert_same_as_auto_tokenizer(pa.load(pairs).need_tokenizer(), pairs)


def with_tokenizer_json(folder, family, declared):
    """Its pipeline is one that no class of transformers has."""
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE.from_file(*(str(folder / f) for f in ("vocab.json", "merges.txt")))
    )
    backend.normalizer = tokenizers.normalizers.Lowercase()
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(use_regex=False)
    backend.add_special_tokens([END, "<|padding|>"])
    backend.save(str(folder / "tokenizer.json"))
    tiny.oracle(family).save_pretrained(folder)
    settings = {"tokenizer_class": f"{declared}TokenizerFast" if declared else None, "model_max_length": 16}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


@pytest.mark.parametrize(("family", "declared"), CLASSES)
def test_a_file_that_is_read_directly_gives_what_auto_tokenizer_does(family, declared, pairs):
    with_tokenizer_json(pairs, family, declared)
    model = pa.load(pairs)
    assert read_directly(model.origin.tokenizer, "toy")
    assert_same_pipeline(model.need_tokenizer(), assert_same_as_auto_tokenizer(model.need_tokenizer(), pairs))


@pytest.mark.xdist_group("hub")
@pytest.mark.parametrize("name", ["gpt2", "EleutherAI/pythia-70m", SMOL])
def test_real_tokenizers_are_read_directly_as_auto_tokenizer_reads_them(name):
    model = hub_model(name)
    assert read_directly(model.origin.tokenizer, name)
    assert_same_pipeline(model.need_tokenizer(), assert_same_as_auto_tokenizer(model.need_tokenizer(), name))


@pytest.mark.parametrize(
    ("file", "settings"),
    [
        ("tokenizer_config.json", {"add_prefix_space": True}),
        ("tokenizer_config.json", {"split_special_tokens": True}),
        ("tokenizer_config.json", {"added_tokens_decoder": {"500": {"content": "<tool>", "special": False}}}),
        ("tokenizer_config.json", {"additional_special_tokens": ["<tool>"]}),
        ("special_tokens_map.json", {"bos_token": "<|im_start|>"}),
        ("added_tokens.json", {"<tool>": 500}),
    ],
)
def test_what_other_files_add_to_tokenizer_json_is_heeded(file, settings, pairs):
    with_tokenizer_json(pairs, "gpt2", "GPT2")
    before = pa.load(pairs).need_tokenizer().encode(TEXT)
    edit(pairs / file, **settings)
    ours = pa.load(pairs).need_tokenizer()
    assert_same_as_auto_tokenizer(ours, pairs)
    assert ours.encode(TEXT) != before
    assert len(ours.spans(TEXT)) == len(ours.encode(TEXT))


def test_settings_with_no_vocabulary_are_no_tokenizer(tmp_path):
    tiny.oracle("gpt2").save_pretrained(tmp_path)
    edit(tmp_path / "tokenizer_config.json", model_max_length=16)
    with pytest.raises(pa.PathalgError, match="has no tokenizer"):
        pa.trace(tmp_path, "a")


def test_a_bundled_models_damaged_tokenizer_is_reported_under_its_name(tmp_path, monkeypatch):
    shutil.copytree(source.BUNDLE / "zero-layer", tmp_path / "zero-layer")
    (tmp_path / "text").mkdir()
    (tmp_path / "text" / "tokenizer.json").write_text("{")
    monkeypatch.setattr(source, "BUNDLE", tmp_path)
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


def test_a_template_takes_options_and_never_sees_the_real_date(tmp_path):
    template = """\n {% if strftime_now is defined %}{{ strftime_now("%A %-d %b %Y") }}{% endif %}
{% if enable_thinking is false %}!{% endif %}"""
    tokenizer = pa.load(letters(tmp_path, chat_template=template)).need_tokenizer()
    assert chat_text(tokenizer, [USER], "toy") == "\nFriday 26 Jul 2024"
    assert chat_text(tokenizer, [USER], "toy", {"enable_thinking": False}) == "\nFriday 26 Jul 2024!"
    for option in ("enable_thought", "tokenize"):
        with pytest.raises(pa.PathalgError, match=f"has no option '{option}'"):
            chat_text(tokenizer, [USER], "toy", {option: False})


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
        ("{{ messages[0].content }}", CHATS[2], "final message does not appear"),
    ],
)
def test_a_chat_that_cannot_be_written_is_refused(template, messages, says, tmp_path):
    with pytest.raises(pa.PathalgError, match=says):
        chat_text(pa.load(letters(tmp_path, chat_template=template)).need_tokenizer(), messages, "toy")
