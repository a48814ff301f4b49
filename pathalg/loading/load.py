"""`load`: a name, a folder or an object in memory becomes a `Model`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, TypeAlias

from pathalg.arguments import flag
from pathalg.loading.model import CPU, FLOAT32, Model, hub_options, load_model
from pathalg.types import Array, Config, Device, Dtype, File, InMemory, Tokenizer

if TYPE_CHECKING:
    from torch import Tensor

    from pathalg.layers.weights import Weights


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
    found = load_model(model, config, tokenizer, dtype, device, options, _own_logits)
    return found if features is None else found.with_dictionaries(features, options)


def _own_logits(weights: Weights, ids: list[int]) -> Tensor:
    from pathalg.layers.transformer import final_stream, logits

    return logits(weights.network, final_stream(weights, [ids]))[0]
