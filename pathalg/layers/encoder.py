"""A dictionary's own forward pass, as its maker computes it. `model/dictionary.py` has the formula.

x is the tensor at the dictionary's site, [..., d_model]. Weights take its type and device as they are used.
"""

import torch
from torch import Tensor

from pathalg.errors import PathalgError
from pathalg.layers.products import times
from pathalg.model.dictionary import Dictionary

LAYER_NORM_EPS = 1e-5  # added to the deviation on the way in, and not on the way out


def encode(dictionary: Dictionary[Tensor], x: Tensor) -> Tensor:
    """Every feature's activation, [..., feature]."""
    inputs = _normalised(dictionary, _centred(dictionary, x))
    if dictionary.b_in is not None:
        inputs = inputs - dictionary.b_in.to(x)
    overlaps = times(inputs, dictionary.W_enc)
    if not overlaps.sum().isfinite() and inputs.isfinite().all():
        raise _not_finite(dictionary, "encoder")
    z = (overlaps if dictionary.gain is None else overlaps * dictionary.gain.to(x)) + dictionary.b_enc.to(x)
    if dictionary.activation == "relu":
        return z.relu_()
    if dictionary.activation == "jump":
        assert dictionary.threshold is not None
        return z.masked_fill_(z <= dictionary.threshold.to(x), 0)
    if dictionary.activation == "gated":
        assert dictionary.gate_bias is not None
        return z.relu_().masked_fill_(overlaps + dictionary.gate_bias.to(x) <= 0, 0)
    assert dictionary.k is not None
    if dictionary.activation == "group_max":
        return _keep_largest(z.relu_().unflatten(-1, (dictionary.k, -1)), 1).flatten(-2)
    if dictionary.activation == "abs_topk":
        return _keep_largest(z, dictionary.k, by=z.abs())
    return _keep_largest(z.relu_() if dictionary.activation == "topk" else z, dictionary.k)


def output_scale(dictionary: Dictionary[Tensor], x: Tensor) -> Tensor | float:
    """What undoing the normalisation multiplies the decoded features by, [..., 1]."""
    if dictionary.normalisation == "none" or dictionary.site == "transcoder":
        return 1.0
    return _scale(dictionary, _centred(dictionary, x))


def encoder_rows(dictionary: Dictionary[Tensor], features: Tensor, like: Tensor) -> Tensor:
    """The directions that these features read, gains included: [feature, d_model]."""
    return _rows(dictionary.W_enc, dictionary.gain, features, like)


def decoder_rows(dictionary: Dictionary[Tensor], features: Tensor, like: Tensor) -> Tensor:
    """The directions that these features write, gains included: [feature, d_model]."""
    rows = _rows(dictionary.W_dec, dictionary.decoder_gain, features, like)
    if not rows.isfinite().all():
        raise _not_finite(dictionary, "decoder")
    return rows


def reconstruct(dictionary: Dictionary[Tensor], x: Tensor, activations: Tensor) -> Tensor:
    """The dictionary's output. If it is `centred`, this stands for its target less that target's mean."""
    firing = activations.reshape(-1, dictionary.n_features).ne(0).any(0).nonzero()[:, 0]
    decoded = activations[..., firing] @ decoder_rows(dictionary, firing, x) + dictionary.b_dec.to(x)
    output, x = decoded * output_scale(dictionary, x), _centred(dictionary, x)
    if dictionary.normalisation == "layer_norm" and dictionary.site != "transcoder":
        output = output + x.mean(-1, keepdim=True)
    return output if dictionary.W_skip is None else output + times(x, dictionary.W_skip)


def _centred(dictionary: Dictionary[Tensor], x: Tensor) -> Tensor:
    """Centring the weights that write to the stream changes nothing that comes out of a LayerNorm."""
    after_norm = dictionary.site == "transcoder" and dictionary.reads != "stream"
    return x - x.mean(-1, keepdim=True) if dictionary.centred and not after_norm else x


def _scale(dictionary: Dictionary[Tensor], x: Tensor) -> Tensor:
    if dictionary.normalisation == "layer_norm":
        return x.std(-1, keepdim=True)
    root_mean_square = x.norm(dim=-1, keepdim=True) / x.shape[-1] ** 0.5
    return root_mean_square.masked_fill(root_mean_square == 0, 1)


def _normalised(dictionary: Dictionary[Tensor], x: Tensor) -> Tensor:
    if dictionary.normalisation == "layer_norm":
        return (x - x.mean(-1, keepdim=True)) / (_scale(dictionary, x) + LAYER_NORM_EPS)
    return x / _scale(dictionary, x) if dictionary.normalisation == "constant_norm" else x


def _keep_largest(z: Tensor, k: int, by: Tensor | None = None) -> Tensor:
    kept = (z if by is None else by).topk(k, sorted=False).indices
    return torch.zeros_like(z).scatter_(-1, kept, z.gather(-1, kept))


def _rows(matrix: Tensor, gain: Tensor | None, features: Tensor, like: Tensor) -> Tensor:
    features = features.to(matrix.device)
    rows = matrix[features].to(like)
    return rows if gain is None else rows * gain[features, None].to(like)


def _not_finite(dictionary: Dictionary[Tensor], part: str) -> PathalgError:
    return PathalgError(f"the {part} of {dictionary.name} has NaN or infinite values: fetch or save it again")
