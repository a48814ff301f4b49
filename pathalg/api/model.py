"""Model, and `load`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, TypeAlias

from pathalg.api.types import Array, Config, Device, Dtype, File, InMemory, Tokenizer
from pathalg.arguments import flag
from pathalg.facade import Facade, inner
from pathalg.loading.model import CPU, FLOAT32, LoadedModel, hub_options, load_model
from pathalg.model.graph import lower
from pathalg.model.rules import FROZEN, rule_named
from pathalg.paths.selection import select
from pathalg.text import counted, visible

if TYPE_CHECKING:
    import networkx as nx
    from torch import Tensor

    from pathalg.layers.weights import Weights
    from pathalg.model.nodes import Node


class Model(Facade[LoadedModel]):
    """A transformer that pathalg can expand. `pathalg.load` makes one, and a notebook draws its architecture.

    Example:
        >>> pa.load("12x12+mlp")
        <Model 12x12+mlp: 12 layers of 12 heads and an MLP, a shape only>
    """

    def __init__(self, loaded: LoadedModel) -> None:
        self._inner = loaded

    @property
    def name(self) -> str:
        """The name or folder that it was loaded by."""
        return self._inner.name

    @property
    def n_layers(self) -> int:
        """The number of layers."""
        return self._inner.shape.n_layers

    @property
    def n_heads(self) -> int:
        """The number of attention heads in each layer."""
        return self._inner.shape.n_heads

    def graph(self, rule: str = "frozen") -> nx.MultiDiGraph[Node]:
        """The model as a graph in which each way from a source to the logits is one term of the expansion.

        Args:
            rule: "frozen", "gate" or "contrast".

        Returns:
            A networkx graph, which cannot be changed.

        Example:
            >>> pa.load("2x2").graph("contrast").number_of_edges()
            20
        """
        return lower(self._inner.shape, rule_named(rule)).network

    def __repr__(self) -> str:
        model = self._inner
        kind = "and an MLP" if model.shape.mlp else "and no MLPs"
        width = f"d_model {model.network.d_model}" if model.has_weights else "a shape only"
        layers = f"{counted(self.n_layers, 'layer')} of {counted(self.n_heads, 'head')} {kind}"
        features = "".join(f", f{d.layer} of {counted(d.n_features, 'feature')}" for d in model.shape.dictionaries)
        return f"<Model {visible(self.name)}: {layers}, {width}{features}>"

    def _repr_svg_(self) -> str | None:
        from pathalg.rendering.render import notebook_svg

        return notebook_svg(select(lower(self._inner.shape, FROZEN), None))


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
) -> Model:
    """Open a model. Only its config is read now, and its weights when they are first used.

    A model that is already loaded keeps its `dtype`, `device`, `tokenizer` and `features`, unless others are given.

    Args:
        model: A bundled name such as "two-layer", a hub name such as "gpt2", a folder, a weights file, or a shape with
            no weights such as "2x4" or "12x12+mlp". Or something in memory, which is copied: a transformers model, a
            TransformerLens bridge, or a state dict.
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

    Returns:
        A `Model`.

    Example:
        >>> model = pa.load("two-layer", dtype="float64")
        >>> model.n_layers, model.n_heads
        (2, 8)
    """
    options = hub_options(revision, token, cache_dir, flag("local_files_only", local_files_only))
    given = inner(model) if isinstance(model, Model) else model
    found = load_model(given, config, tokenizer, dtype, device, options, _own_logits)
    found = found if features is None else found.with_dictionaries(features, options)
    return model if isinstance(model, Model) and found is given else Model(found)


def loaded(model: ModelLike) -> LoadedModel:
    return inner(load(model))


def _own_logits(weights: Weights, ids: list[int]) -> Tensor:
    from pathalg.layers.transformer import final_stream, logits

    return logits(weights.network, final_stream(weights, [ids]))[0]
