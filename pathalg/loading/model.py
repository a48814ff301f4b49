"""A loaded model: a shape, and when they are first needed, weights and a tokenizer."""

from __future__ import annotations

import copy
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pathalg.errors import PathalgError, brief, warn
from pathalg.files import Unchanged, read_object
from pathalg.layers.network import Network
from pathalg.loading.blueprint import Blueprint, Param
from pathalg.loading.families import blueprint
from pathalg.loading.settings import Settings
from pathalg.loading.store import AccessToken, Folder, Hub, Store, is_on_hub, open_beside, open_store
from pathalg.model.graph import lower
from pathalg.model.nodes import Node, Vertex
from pathalg.model.rules import FROZEN, rule_named
from pathalg.model.shape import DictionaryShape, Shape, parse_shape
from pathalg.paths.selection import select
from pathalg.text import counted, visible

if TYPE_CHECKING:
    import networkx as nx
    from torch import Tensor

    from pathalg.layers.weights import Weights
    from pathalg.loading.bridge import ForwardPass
    from pathalg.loading.checkpoint import Stored
    from pathalg.loading.tokenizer import Tokenizer
    from pathalg.model.dictionary import Dictionary


class _Default(str):
    """An argument's default, which can be told from the same value given on purpose."""


FLOAT32, CPU = _Default("float32"), _Default("cpu")


@dataclass(frozen=True)
class Origin:
    """Where a model's parts come from."""

    config: Settings
    plan: Blueprint
    weights: Store | Unchanged | dict[str, Stored]  # a folder or repository, one file, or a copy in memory
    tokenizer: Callable[[], object]  # gives a store, a tokenizer, or None
    dtype: object
    device: object

    def tensors(self) -> dict[str, Stored]:
        from pathalg.loading.checkpoint import read_file, stored_in

        if isinstance(self.weights, Unchanged):
            self.weights.verify()
            return read_file(self.weights.path)
        return stored_in(self.weights) if isinstance(self.weights, Store) else self.weights

    def __getstate__(self) -> dict[str, Any]:
        """A blueprint holds functions, which cannot be pickled, so it is made again from the config."""
        return {key: value for key, value in vars(self).items() if key != "plan"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, plan=blueprint(state["config"]))


class Model:
    """A transformer that pathalg can expand. `pathalg.load` makes one, and a notebook draws its architecture.

    Attributes:
        name: The name or folder that it was loaded by.

    Example:
        >>> pa.load("12x12+mlp")
        <Model 12x12+mlp: 12 layers of 12 heads and an MLP, a shape only>
    """

    def __init__(
        self, shape: Shape, origin: Origin | None = None, dictionaries: tuple[Dictionary[Tensor], ...] = ()
    ) -> None:
        self.shape, self.name, self._origin, self.dictionaries = shape, shape.name, origin, dictionaries
        self._weights: dict[object, Weights] = {}
        self.head_roles: dict[Node, str] | None = None  # kept by analyses/heads.py

    @property
    def revision(self) -> str | None:
        """The commit of the hub repository that was read, or None if the model is not from the hub."""
        store = None if self._origin is None else self._origin.weights
        return store.options["revision"] if isinstance(store, Hub) and store.pinned else None

    @property
    def n_layers(self) -> int:
        """The number of layers."""
        return self.shape.n_layers

    @property
    def n_heads(self) -> int:
        """The number of attention heads in each layer."""
        return self.shape.n_heads

    def graph(self, rule: str = "frozen") -> nx.MultiDiGraph[Vertex]:
        """The model as a graph in which each way from a source to the logits is one term of the expansion.

        Args:
            rule: "frozen", "gate" or "contrast".

        Returns:
            A networkx graph, which cannot be changed.

        Example:
            >>> pa.load("2x2").graph("contrast").number_of_edges()
            20
        """
        return lower(self.shape, rule_named(rule)).network

    def __repr__(self) -> str:
        kind = "and an MLP" if self.shape.mlp else "and no MLPs"
        width = f"d_model {self.network.d_model}" if self.has_weights else "a shape only"
        layers = f"{counted(self.n_layers, 'layer')} of {counted(self.n_heads, 'head')} {kind}"
        features = "".join(f", f{d.layer} of {counted(d.n_features, 'feature')}" for d in self.shape.dictionaries)
        return f"<Model {visible(self.name)}: {layers}, {width}{features}>"

    def _repr_svg_(self) -> str | None:
        from pathalg.rendering.render import notebook_svg

        return notebook_svg(select(lower(self.shape, FROZEN), None))

    @property
    def has_weights(self) -> bool:
        return self._origin is not None

    @property
    def origin(self) -> Origin:
        if self._origin is None:
            raise PathalgError(f"{self.name} is a shape, and has no weights: name a model such as two-layer or gpt2")
        return self._origin

    @property
    def network(self) -> Network[Param]:
        return self.origin.plan.network

    def weights(self, dtype: object = None, device: object = None) -> Weights:
        """The weights, read on first use. Only the latest type and device are kept."""
        from pathalg.loading.checkpoint import assemble, parse_device, parse_dtype

        origin = self.origin
        key = parse_dtype(dtype or origin.dtype), parse_device(origin.device if device is None else device)
        if key not in self._weights:
            stored = origin.tensors()  # first, so that a refusal does not cost the weights that are held
            self._weights.clear()
            self._weights[key] = assemble(origin.plan, stored, self.name, *key)
        self._weights[key].verify()
        return replace(self._weights[key], dictionaries=self.dictionaries)

    def with_dictionaries(self, sources: object, hub_options: dict[str, Any]) -> Model:
        """The same model, sharing its weights, with these dictionaries in place of any that it had."""
        from pathalg.loading.dictionaries import read_dictionaries

        listed: list[Any] = (
            list(sources) if isinstance(sources, Iterable) and not isinstance(sources, str) else [sources]
        )
        if not all(isinstance(source, str | os.PathLike) for source in listed):
            raise PathalgError(
                f"features is {brief(sources)}: give a dictionary's folder or hub name, or a list of them"
            )
        dictionaries = read_dictionaries(listed, self.network, self.name, hub_options)
        shapes = tuple(DictionaryShape(d.layer, d.site, d.n_features) for d in dictionaries)
        model = copy.copy(self)
        model.shape, model.dictionaries = replace(self.shape, dictionaries=shapes), dictionaries
        return model

    @cached_property
    def _text(self) -> object:
        """The tokenizer's store, where a bundled model also has its corpus's counts; or the tokenizer."""
        return self.origin.tokenizer()

    @cached_property
    def _tokenizer(self) -> Tokenizer | None:
        from pathalg.loading.tokenizer import adopt_tokenizer, read_tokenizer

        if self._text is None:
            return None
        if isinstance(self._text, Store):
            return read_tokenizer(self._text, self.name, self.origin.config.get("model_type"))
        return adopt_tokenizer(self._text)

    def need_tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            repair = "give token ids (--ids, --target-id), or put a tokenizer.json beside the weights"
            if isinstance(self._text, Store):
                raise self._text.missing("tokenizer", repair)
            raise PathalgError(f"{self.name} has no tokenizer: give token ids, or pass tokenizer= to pathalg.load")
        return self._tokenizer

    @cached_property
    def any_tokenizer(self) -> Tokenizer | None:
        """Ids need no tokenizer, so one that cannot be had only costs them their names."""
        try:
            return self._tokenizer
        except PathalgError:
            return None

    def tokens(self, ids: Iterable[int]) -> list[str]:
        name = "<{}>".format if self.any_tokenizer is None else self.any_tokenizer.token
        return ["<mean>" if i < 0 else name(i) for i in ids]

    def bos(self) -> int | None:
        """The start token that the model names, which `bos=True` adds."""
        tokenizer = self.any_tokenizer
        if tokenizer is not None and tokenizer.bos is not None:
            return tokenizer.bos
        named = self.origin.config.fields.get("bos_token_id", self.origin.plan.bos)
        return named if type(named) is int and 0 <= named < self.network.d_vocab else None

    def default_bos(self) -> int | None:
        """The start token, if text gets it by default.

        It does if the tokenizer adds it, or if it is the end-of-text token, which in training came before every
        document (GPT-2, Pythia). TransformerLens adds one unless its config says not to.
        """
        config, tokenizer, bos = self.origin.config, self.any_tokenizer, self.bos()
        if config.get("model_type") is None or config.get("default_prepend_bos") is not None:
            return bos if config.get("default_prepend_bos", True) else None
        if bos is None or tokenizer is None or tokenizer.adds_bos:
            return bos
        if tokenizer.bos is None and (tokenizer.disowns_bos or self.origin.plan.bos is None):
            return None
        end = config.get("eos_token_id") if tokenizer.eos is None else tokenizer.eos
        return bos if bos == end or tokenizer.token(bos) == "<|endoftext|>" else None

    def text_file(self, name: str) -> Path | None:
        return self._text.find(name) if isinstance(self._text, Folder) else None


def hub_options(revision: object, token: object, cache_dir: object, local_files_only: bool) -> dict[str, Any]:
    token = AccessToken(token) if isinstance(token, str) else token
    return {"revision": revision, "token": token, "cache_dir": cache_dir, "local_files_only": local_files_only}


def load_model(
    model: Any,
    config: Any,
    tokenizer: Any,
    dtype: object,
    device: object,
    options: dict[str, Any],
    forward: ForwardPass,
) -> Model:
    """Only the config is read now. `forward` is for checking a TransformerLens bridge against its own output."""
    if options["revision"] is not None and not is_on_hub(model):
        warn("this model is not read from the hub, so it has no revisions: give its hub name, or leave revision out")
    if config is not None and (isinstance(model, Model) or (isinstance(model, str) and parse_shape(model))):
        warn("a shape, or a model that is already loaded, keeps its own config: leave config out, or load the weights")
    if isinstance(model, Model):
        given = {"dtype": dtype, "device": device}
        changes: dict[str, Any] = {k: v for k, v in given.items() if v is not None and not isinstance(v, _Default)}
        if tokenizer is not None:
            changes["tokenizer"] = TokenizerSource(tokenizer, None, None, options)
        if not changes or not model.has_weights:
            return model
        return Model(model.shape, replace(model.origin, **changes), model.dictionaries)
    weights: Store | Unchanged | dict[str, Stored]
    if isinstance(model, str | os.PathLike):
        name = str(model)
        if isinstance(model, str) and (shape := parse_shape(name)):
            return Model(shape)
        if config is not None and os.path.isfile(name):
            weights = Unchanged(name)
        else:
            weights = open_store(name if isinstance(model, str) else os.path.abspath(name), options)
            config = _read_config(weights) if config is None else config
    else:
        from pathalg.loading.adopt import adopt

        name, config, weights, own_tokenizer = adopt(model, config, forward)
        tokenizer = own_tokenizer if tokenizer is None else tokenizer
    settings = Settings(_fields(config), visible(name))
    plan = blueprint(settings)
    store = weights if isinstance(weights, Store) else None
    source = TokenizerSource(tokenizer, settings.get("tokenizer_name"), store, options)
    shape = plan.network.shape(settings.name)
    return Model(shape, Origin(settings, plan, weights, source, dtype, device))


@dataclass(frozen=True)
class TokenizerSource:
    """Where to look for a tokenizer, once one is needed."""

    given: object  # the caller's tokenizer, or its name
    named: object  # the name in the config
    store: Store | None  # the model's own files
    options: dict[str, Any]  # for the hub

    def __call__(self) -> object:
        if self.given is not None and not isinstance(self.given, str | os.PathLike):
            return self.given
        named, own = self.given or self.named, self.store if self.given is None else None
        if not named or (own is not None and own.find("tokenizer.json")):
            return self.store
        if own is not None:
            return own.beside(str(named))
        return open_beside(Path(), str(named), self.options | {"revision": None})


def _read_config(store: Store) -> dict[str, Any]:
    file = store.find("config.json")
    if file is None:
        raise store.missing("config.json", "name a folder or repository that holds a whole model")
    return read_object(file)


def _fields(config: Any) -> Mapping[str, Any]:
    if isinstance(config, str | os.PathLike):
        return read_object(config)
    fields = config.to_dict() if hasattr(config, "to_dict") else config
    if not isinstance(fields, Mapping):
        raise PathalgError(f"the config is {brief(config, 40)}: give a dict, a config object or a JSON file")
    return dict(fields)
