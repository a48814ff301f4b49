"""Fields of a config that a family file did not read, and that might change what transformers computes.

Real configs are full of leftovers from training code, which transformers never looks at. So a field counts only if
transformers' own code for that family names it. That code is searched and not imported, which would take seconds.
"""

import re
from importlib.util import find_spec
from pathlib import Path

from pathalg.loading.settings import Settings

# Fields that transformers does name, but that concern training, other kinds of head, or how it runs and saves a model.
_NO_EFFECT = re.compile(
    r".*(dropout|_pdrop|_token_id|_token_index)|layerdrop|initializer_range|init_std|summary_.*|problem_type|num_labels"
    r"|use_cache|pretraining_tp|reorder_and_upcast_attn|chunk_size_feed_forward|is_decoder|return_dict|output_.*"
    r"|(torch_)?dtype|_?attn_implementation|_sliding_window_pattern|architectures|transformers_version"
)


def unknown_fields(config: Settings, model_type: str) -> list[str]:
    """Call this once the family has read the config."""
    fields = {**config.fields, **config.section("text_config").fields}
    unread = [str(key) for key, value in fields.items() if value is not None and key not in config.heeded]
    suspects = [key for key in unread if not _NO_EFFECT.fullmatch(key)]
    code = _code_of(model_type.removesuffix("_text")) if suspects else ""
    return [key for key in suspects if not code or _names(code, key)]


def _code_of(family: str) -> str:
    package = find_spec("transformers")
    if package is None or package.origin is None:
        return ""
    folder = Path(package.origin).parent / "models" / family
    files = (folder / f"{part}_{family}.py" for part in ("configuration", "modeling"))
    return "".join(file.read_text("utf-8") for file in files if file.is_file())


def _names(code: str, key: str) -> bool:
    """Whether the code declares the field, reads it as an attribute, or looks it up by name."""
    key = re.escape(key)
    return bool(re.search(rf'^    {key}: .* = |config\.{key}\b|(config, |kwargs\.\w+\()"{key}"', code, re.MULTILINE))
