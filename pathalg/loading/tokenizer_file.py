"""Reading tokenizer.json without transformers, where that gives the ids that AutoTokenizer would.

AutoTokenizer takes longer to import and run than all the rest of a command on GPT-2. It chooses a class by the config,
which may replace parts of tokenizer.json, and then applies tokenizer_config.json. So the file is read directly only if
the class is one of the few below, and the other files add nothing to it. Anything else is left to AutoTokenizer.
"""

import re
from collections.abc import Mapping
from typing import Any

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from pathalg.errors import PathalgError
from pathalg.files import reason, shown
from pathalg.loading.source import Source

# The class that AutoTokenizer chooses, by the model_type and the tokenizer_class that the files declare.
CLASSES: dict[tuple[str, str], str] = {
    **{(family, declared): "GPT2" for family in ("gpt2", "gpt_neo", "gptj") for declared in ("", "GPT2")},
    ("llama", "GPT2"): "GPT2",
    ("gpt_neox", "GPTNeoX"): "GPTNeoX",
    ("qwen2", "Qwen2"): "Qwen2",
    ("qwen3", "Qwen2"): "Qwen2",
    ("llama", "PreTrained"): "unchanged",
    ("smollm3", "PreTrained"): "unchanged",
}
_END = "<|endoftext|>"
_DEFAULT_TOKENS: dict[str, dict[str, str | None]] = {
    "GPT2": {"bos_token": _END, "eos_token": _END, "unk_token": _END},
    "GPTNeoX": {"bos_token": _END, "eos_token": _END, "unk_token": _END, "pad_token": "<|padding|>"},
    "Qwen2": {"bos_token": None, "eos_token": _END, "unk_token": _END, "pad_token": _END},
    "unchanged": {},
}
_QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_ROLES = ("bos_token", "eos_token", "unk_token", "pad_token")
_LISTS = ("additional_special_tokens", "extra_special_tokens")
_NO_EFFECT = re.compile(
    r"tokenizer_class|chat_template|model_max_length|model_input_names|name_or_path|special_tokens_map_file|vocab_size"
    r"|clean_up_tokenization_spaces|errors|(padding|truncation)_side|backend|is_local|local_files_only"
)


def read_directly(source: Source, model_name: str) -> tuple[Tokenizer, dict[str, str | None]] | None:
    """The tokenizer and its special tokens by role, or None if transformers has to read it.

    A tokenizer.json with no other file about it was not saved by transformers, and is taken as it stands.
    """
    file = source.find("tokenizer.json")
    if file is None:
        return None
    stated, older = source.json("tokenizer_config.json"), source.json("special_tokens_map.json")
    added = source.json("added_tokens.json")
    config = source.json("config.json")
    declared = re.sub(
        "Tokenizer(Fast)?$", "", str(stated.get("tokenizer_class") or config.get("tokenizer_class") or "")
    )
    kind = CLASSES.get((str(config.get("model_type")), declared)) if stated or older or added else "unchanged"
    if kind is None:
        return None
    try:
        backend = Tokenizer.from_file(str(file))
    except Exception as error:  # the library raises a bare Exception
        raise PathalgError(
            f"{model_name}'s tokenizer is damaged ({shown(file)}: {reason(error)}): fetch or save it again"
        ) from None
    roles = {**_DEFAULT_TOKENS[kind], **older, **stated}
    if not all(_adds_nothing(settings, backend) for settings in (roles, older)):
        return None
    if any(role in older and _text(older[role]) != _text(roles[role]) for role in _ROLES):
        return None
    if not added.items() <= {token.content: i for i, token in backend.get_added_tokens_decoder().items()}.items():
        return None
    if kind != "unchanged":
        if not _is_plain_bpe(backend):
            return None
        _set_pipeline(backend, kind)
    return backend, {role: _text(roles[role]) for role in _ROLES if role in roles}


def _adds_nothing(settings: Mapping[str, Any], backend: Tokenizer) -> bool:
    """Whether each setting is off or cannot change an id, and each token that they name is already in the backend."""
    by_id = {str(i): token.__getstate__() for i, token in backend.get_added_tokens_decoder().items()}
    by_text = {token["content"]: token for token in by_id.values()}

    def is_known(token: object) -> bool:
        described = token if isinstance(token, dict) else {"content": token}
        known = by_text.get(str(described.get("content")), {})
        return bool(known) and all(known[key] == value for key, value in described.items() if key in known)

    for key, value in settings.items():
        if not value or _NO_EFFECT.fullmatch(key):
            continue
        if key == "added_tokens_decoder" and value == by_id:
            continue
        if key in _ROLES and is_known(value):
            continue
        if key in _LISTS and isinstance(value, list) and all(map(is_known, value)):
            continue
        return False
    return True


def _text(token: Any) -> str | None:
    return token.get("content") if isinstance(token, dict) else token


def _is_plain_bpe(backend: Tokenizer) -> bool:
    """Whether it has none of the options that GPT-2's class and its kin drop."""
    model = backend.model
    if not isinstance(model, models.BPE) or backend.num_special_tokens_to_add(False):
        return False
    affixes = model.continuing_subword_prefix or model.end_of_word_suffix
    return not (affixes or model.dropout or model.unk_token or model.byte_fallback or model.ignore_merges)


def _set_pipeline(backend: Tokenizer, kind: str) -> None:
    """These classes keep the file's vocabulary and merges, but prepare and split text in their own way."""
    if kind == "Qwen2":
        words = pre_tokenizers.Split(Regex(_QWEN_WORDS), "isolated")
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        backend.pre_tokenizer = pre_tokenizers.Sequence([words, to_bytes])
    else:
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.normalizer = None if kind == "GPT2" else normalizers.NFC()
    backend.decoder = decoders.ByteLevel()
