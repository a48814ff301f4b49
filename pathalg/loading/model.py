"""A loaded model: a shape, and when they are first needed, weights and a tokenizer."""

from __future__ import annotations

import copy
import os
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pathalg.errors import PathalgError, brief
from pathalg.layers.network import Network
from pathalg.loading.origin import Origin
from pathalg.loading.source import Source
from pathalg.model.graph import lower
from pathalg.model.kinds import HEAD, MLP
from pathalg.model.nodes import Node, Vertex
from pathalg.model.rules import FROZEN, rule_named
from pathalg.model.shape import DictionaryShape, Shape
from pathalg.paths.selection import select
from pathalg.text import counted, visible

if TYPE_CHECKING:
    import networkx as nx
    from torch import Tensor

    from pathalg.layers.weights import Weights
    from pathalg.loading.tokenizer import Tokenizer
    from pathalg.model.dictionary import Dictionary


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
        return None if self._origin is None else self._origin.revision

    @property
    def n_layers(self) -> int:
        """The number of layers."""
        return self.shape.n_layers

    @property
    def n_heads(self) -> int:
        """The number of attention heads in a layer, or in the one that has most."""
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
        width = f"d_model {self.network.d_model}" if self.has_weights else "a shape only"
        layers = f"{counted(self.n_layers, 'layer')} {_made_of(self.shape)}"
        features = "".join(f", f{d.layer} of {counted(d.n_features, 'feature')}" for d in self.shape.dictionaries)
        return f"<Model {visible(self.name)}: {layers}, {width}{features}>"

    def _repr_svg_(self) -> str | None:
        from pathalg.analyses.render import notebook_svg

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
    def network(self) -> Network[Any]:
        return self.origin.network

    def weights(self, dtype: object = None, device: object = None) -> Weights:
        """The weights, read on first use. Only the latest type and device are kept."""
        from pathalg.loading.checkpoint import parse_device, parse_dtype

        origin = self.origin
        key = parse_dtype(dtype or origin.dtype), parse_device(origin.device if device is None else device)
        if key not in self._weights:
            if self._weights and not self.network.is_derived:
                origin.tensors()  # a refusal must not cost the weights that are held
            self._weights.clear()
            self._weights[key] = origin.assembled(*key)
        return replace(self._weights[key], dictionaries=self.dictionaries)

    def __getstate__(self) -> dict[str, Any]:
        """Derived weights hold functions, which cannot be pickled, so a copy derives its own."""
        return vars(self) | {"_weights": {}} if self.has_weights and self.network.is_derived else vars(self)

    def need_named_weights(self, what: str) -> None:
        if self.network.is_derived:
            raise PathalgError(
                f"{what} needs named weights such as W_Q and W_O, and {self.name}'s layers are derived from its code, "
                "which names none: use sum, nodes, rank, explain or patch, or a model from one of the tuned families"
            )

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
        self.need_named_weights("a dictionary of features")
        dictionaries = read_dictionaries(listed, self.network, self.name, hub_options)
        shapes = tuple(DictionaryShape(d.layer, d.site, d.n_features) for d in dictionaries)
        model = copy.copy(self)
        model.shape, model.dictionaries = replace(self.shape, dictionaries=shapes), dictionaries
        return model

    @cached_property
    def _tokenizer(self) -> Tokenizer | None:
        from pathalg.loading.tokenizer import adopt_tokenizer, read_tokenizer

        given = self.origin.tokenizer
        if given is None:
            return None
        return (
            read_tokenizer(given, self.name, self.origin.trust_remote_code)
            if isinstance(given, Source)
            else adopt_tokenizer(given)
        )

    def need_tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            if isinstance(source := self.origin.tokenizer, Source):
                repair = "give token ids (--ids, --target-id), or put a tokenizer.json beside the weights"
                raise source.missing("tokenizer", repair)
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
        named = self.origin.config.fields.get("bos_token_id", self.origin.default_start_token)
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
        if tokenizer.bos is None and (tokenizer.disowns_bos or self.origin.default_start_token is None):
            return None
        end = config.get("eos_token_id") if tokenizer.eos is None else tokenizer.eos
        return bos if bos == end or tokenizer.token(bos) == "<|endoftext|>" else None

    def text_file(self, name: str) -> Path | None:
        """A file beside a local tokenizer, where bundled models keep their corpus's counts and held-out text."""
        source = self.origin.tokenizer
        return source.find(name) if isinstance(source, Source) and source.folder else None


def _made_of(shape: Shape) -> str:
    kinds = Counter(layer.kind for layer in shape.layers if not layer.carries)
    alike = len({layer.n_units for layer in shape.of("head")}) <= 1
    if alike and kinds.keys() <= {HEAD, MLP} and set(kinds.values()) <= {shape.n_layers}:
        return f"of {counted(shape.n_heads, 'head')} and {'an MLP' if shape.mlp else 'no MLPs'}"
    counts = kinds | Counter({HEAD: len(shape.heads)})
    return "with " + ", ".join(f"{n} {kind.noun if n == 1 else kind.plural}" for kind, n in counts.items())
