"""`load`: a name, a folder or an object in memory becomes a `Model`."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

from pathalg.arguments import flag
from pathalg.errors import NoFamily, PathalgError, brief
from pathalg.files import read_object
from pathalg.loading.model import Model
from pathalg.loading.origin import Origin, times_saved
from pathalg.loading.settings import Settings
from pathalg.loading.source import Source, hub_options, open_source
from pathalg.model.shape import parse_shape
from pathalg.text import visible
from pathalg.types import Array, Config, Device, Dtype, File, InMemory, Tokenizer


class _Default(str):
    """An argument's default, which can be told from the same value given on purpose."""


FLOAT32, CPU = _Default("float32"), _Default("cpu")
ModelLike: TypeAlias = Model | File | InMemory


def load(
    model: ModelLike | Mapping[str, Array],
    *,
    config: Mapping[str, object] | Config | File | None = None,
    tokenizer: Tokenizer | File | None = None,
    features: File | Sequence[File] | None = None,
    dtype: Dtype = FLOAT32,
    device: Device = CPU,
    revision: str | None = None,
    token: str | bool | None = None,
    cache_dir: File | None = None,
    local_files_only: bool = False,
    trust_remote_code: bool = False,
) -> Model:
    """Open a model. Any causal language model that transformers runs will do.

    For the common dense families only the config is read now, and the weights when they are first used. Any other
    model is read at once, and its layers are derived from its own code.

    A model that is already loaded keeps its `dtype`, `device`, `tokenizer` and `features`, unless others are given.

    Args:
        model: A bundled name such as "two-layer", a hub name such as "gpt2", a folder, a weights file, or a shape with
            no weights such as "2x4" or "12x12+mlp". A folder or repository may hold a LoRA adapter. Or something in
            memory, which is copied: a state dict, or a model of transformers, peft or TransformerLens, which is
            checked against its own output.
        config: For a state dict or a weights file, the config of transformers or TransformerLens, as an object, a dict
            or a JSON file.
        tokenizer: A tokenizer, or its folder or hub name, in place of the model's own.
        features: The folder or hub name of a sparse autoencoder or a transcoder, or a list with at most one for each
            layer. Its features can then be named in patterns, as in "f6.47".
        dtype: "float32", "float64", or "bfloat16", which stores the weights so and computes in float32.
        device: The torch device to compute on.
        revision: A hub branch, tag or commit.
        token: A hub access token. The default is the one that huggingface_hub has saved.
        cache_dir: Where downloads are kept. The default is huggingface_hub's cache.
        local_files_only: Whether to use only what has already been downloaded.
        trust_remote_code: Whether to run code that comes with the checkpoint, which can do anything on this machine.

    Returns:
        A `Model`.

    Example:
        >>> model = pa.load("two-layer", dtype="float64")
        >>> model.n_layers, model.n_heads
        (2, 8)
    """
    options = hub_options(revision, token, cache_dir, flag("local_files_only", local_files_only))
    if revision is not None and not is_on_hub(model):
        raise PathalgError("this model is not read from the hub, so it has no revisions: give its hub name, or none")
    shape = parse_shape(model) if isinstance(model, str) else None
    if config is not None and (shape or isinstance(model, Model)):
        raise PathalgError("a shape, or a model that is already loaded, keeps its own config: leave config out")

    changes: dict[str, Any] = {}
    for name, value in (("dtype", dtype), ("device", device)):
        if value is not None and not isinstance(value, _Default):
            changes[name] = value
    if isinstance(tokenizer, str | os.PathLike):
        changes["tokenizer"] = open_source(tokenizer, options | {"revision": None})
    elif tokenizer is not None:
        changes["tokenizer"] = tokenizer

    if shape:
        found = Model(shape)
    elif not isinstance(model, Model):
        trusted = flag("trust_remote_code", trust_remote_code)
        try:
            if trusted and _has_own_code(model, options):
                raise NoFamily("it has code of its own")
            origin = _origin(model, None if config is None else _fields(config), dtype, options)
            origin.network  # noqa: B018 (no family may cover its config)
        except NoFamily:
            if config is not None or not _is_from_transformers(model, options):
                raise
            origin = _derived(model, dtype, options, trusted)
        origin = replace(origin, trust_remote_code=trusted, **changes)
        found = Model(origin.network.shape(origin.config.name), origin)
    elif changes and model.has_weights:
        found = Model(model.shape, replace(model.origin, **changes), model.dictionaries)
    else:
        found = model
    return found if features is None else found.with_dictionaries(features, options)


def is_on_hub(model: object) -> bool:
    """Whether what `load` was given is a repository's name. Nothing is fetched."""
    if not isinstance(model, str) or parse_shape(model) or os.path.isfile(model):
        return False
    return open_source(model, hub_options()).folder is None


def _origin(model: Any, fields: Mapping[str, Any] | None, dtype: object, options: dict[str, Any]) -> Origin:
    """Where the parts of a model are. `fields` are those of a config that the caller gives in place of its own."""
    if isinstance(model, Mapping):
        if fields is None:
            raise PathalgError("a state dict does not say what its model is: pass config= too")
        from pathalg.loading.checkpoint import stored_from

        return _of_weights("model", fields, stored_from(model, "the model", copy=True), options)
    if not isinstance(model, str | os.PathLike):
        return _of_module(model, None, fields, options)
    if fields is not None and os.path.isfile(model):
        return _of_weights(visible(str(model)), fields, Path(model).absolute(), options)
    source = open_source(model, options)
    own_config = source.find("config.json")
    if source.find("adapter_config.json"):
        return _with_adapter(source, fields, dtype)
    if fields is None:
        if own_config is None:
            raise source.missing("config.json", "name a folder or repository that holds a whole model")
        fields = read_object(own_config)
    return replace(_of_weights(source.name, fields, source, options), revision=source.commit)


def _has_own_code(model: object, options: dict[str, Any]) -> bool:
    named = isinstance(model, str | os.PathLike) and not os.path.isfile(model)
    return named and "auto_map" in open_source(model, options).json("config.json")  # type: ignore[arg-type]


def _is_from_transformers(model: object, options: dict[str, Any]) -> bool:
    if not isinstance(model, str | os.PathLike):
        return hasattr(model, "get_input_embeddings") and hasattr(model, "config") and not hasattr(model, "cfg")
    source = open_source(model, options)
    return "model_type" in source.json("config.json") or bool(source.find("adapter_config.json"))


def _derived(model: Any, dtype: object, options: dict[str, Any], trusted: bool) -> Origin:
    from pathalg.loading.checkpoint import parse_dtype
    from pathalg.loading.derived import DerivedOrigin, own_copy
    from pathalg.loading.pretrained import transformers_module
    from pathalg.loading.tokenizer import has_tokenizer

    source = open_source(model, options) if isinstance(model, str | os.PathLike) else None
    module = model if source is None else transformers_module(source, parse_dtype(dtype or FLOAT32), trusted)
    loaded_by = module.config.name_or_path
    name = visible(loaded_by or type(module).__name__) if source is None else source.name
    if source is None or source.find("adapter_config.json"):
        module = own_copy(module, name)
    tokenizer = source if source is not None and (not loaded_by or has_tokenizer(source)) else None
    tokenizer = tokenizer or (_tokenizer_named(loaded_by, None, options) if loaded_by else None)
    config = Settings(module.config.get_text_config().to_dict(), name)
    return DerivedOrigin(config, {}, tokenizer, FLOAT32, CPU, None if source is None else source.commit, module=module)


def _of_weights(name: str, fields: Mapping[str, Any], weights: Any, options: dict[str, Any]) -> Origin:
    config = Settings(fields, name)
    source = weights if isinstance(weights, Source) else None
    tokenizer, named = source, config.get("tokenizer_name")
    if named and not (source and source.find("tokenizer.json")):
        tokenizer = _tokenizer_named(str(named), source, options) or source
    return Origin(config, weights, tokenizer, FLOAT32, CPU, saved_at=times_saved(weights))


def _of_module(module: Any, name: str | None, fields: Mapping[str, Any] | None, options: dict[str, Any]) -> Origin:
    from pathalg.loading.adopt import adopt

    config, stored, rounded, tokenizer = adopt(module, name, fields)
    tokenizer = tokenizer or config.get("tokenizer_name")
    if isinstance(tokenizer, str):
        tokenizer = _tokenizer_named(tokenizer, None, options)
    return Origin(config, stored, tokenizer, FLOAT32, CPU, rounded=rounded)


def _with_adapter(source: Source, fields: Mapping[str, Any] | None, dtype: object) -> Origin:
    """Only peft knows what an adapter computes, so this model is read at once, through transformers."""
    from pathalg.loading.checkpoint import check_tensors, parse_dtype, stored_in
    from pathalg.loading.pretrained import transformers_module
    from pathalg.loading.tokenizer import has_tokenizer

    module = transformers_module(source, parse_dtype(dtype or FLOAT32))
    origin = _of_module(module, source.name, fields, source.options)
    if source.find("config.json"):  # transformers then reports only on the adapter, and makes up a missing weight
        check_tensors(origin.plan, stored_in(source), source.name)
    return replace(origin, tokenizer=source if has_tokenizer(source) else origin.tokenizer, revision=source.commit)


def _tokenizer_named(name: str, beside: Source | None, options: dict[str, Any]) -> Source | None:
    """The tokenizer that a config names. That may be a folder on another machine, and ids need no tokenizer."""
    with suppress(PathalgError):
        return beside.named_in_config(name) if beside else open_source(name, options | {"revision": None})
    return None


def _fields(config: Any) -> Mapping[str, Any]:
    if isinstance(config, str | os.PathLike):
        return read_object(config)
    fields = config.to_dict() if hasattr(config, "to_dict") else config
    if not isinstance(fields, Mapping):
        raise PathalgError(f"the config is {brief(config, 40)}: give a dict, a config object or a JSON file")
    return dict(fields)
