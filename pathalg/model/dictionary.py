"""The one form that every sparse autoencoder and transcoder is read into.

With x the vector at the site, as a row, and N the normalisation:

    z = ((N(x) - b_in) W_encᵀ) · gain + b_enc
    f = activation(z)
    y = N⁻¹((f · decoder_gain) W_dec + b_dec) + x W_skipᵀ

A transcoder's output lives in another space than its input, so there N is not undone. The gains
are kept apart from the matrices so that those can stay mapped from their files, uncopied.
"""

from dataclasses import dataclass
from typing import Generic, Literal, TypeVar

W = TypeVar("W")

Site = Literal["resid_pre", "resid_mid", "resid_post", "mlp_out", "transcoder"]

# A transcoder's input: the stream before the MLP's norm, the norm's result before its gain and
# bias, or what the MLP receives.
Reads = Literal["stream", "normalised", "mlp_in"]

# relu       relu(z)
# jump       z where z > threshold, else 0
# gated      relu(z) where (N(x) - b_in) W_encᵀ + gate_bias > 0, else 0
# topk       the k largest of relu(z)
# raw_topk   the k largest of z, negative ones included
# abs_topk   the k of z that are largest in magnitude, with their signs
# group_max  the largest of relu(z) in each of k consecutive blocks of equal length
Activation = Literal["relu", "jump", "gated", "topk", "raw_topk", "abs_topk", "group_max"]

# constant_norm scales x to length √d_model; layer_norm gives it mean 0 and deviation 1.
Normalisation = Literal["none", "constant_norm", "layer_norm"]


def in_memory() -> None:
    """Weights that no file backs cannot go stale."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Dictionary(Generic[W]):
    name: str
    layer: int  # the N of `fN`: the block whose hook the dictionary names
    site: Site
    reads: Reads = "mlp_in"  # for transcoders only
    before_out_norm: bool = False  # rebuilds the MLP's own output, before any norm on its branch
    centred: bool = False  # takes and rebuilds a stream or an MLP's output less its mean
    n_features: int
    W_enc: W  # [feature, d_model], perhaps a transposed view
    b_enc: W
    W_dec: W  # [feature, d_model]
    b_dec: W
    b_in: W | None = None
    W_skip: W | None = None  # [out, in]
    activation: Activation = "relu"
    k: int | None = None
    threshold: W | None = None
    gate_bias: W | None = None
    gain: W | None = None
    decoder_gain: W | None = None
    normalisation: Normalisation = "none"
