"""Layers that are derived from a model's own code, for every model that no family file describes.

    recorder  runs the model once, and writes the operators that depend on its input onto a `tape`
    stages    cuts the tape wherever the residual stream is added to
    branches  finds the heads, the mixtures of experts and the neurons in what is added
    secants   turns any piece of the tape into its exact linear map between two runs
    layer     offers those to the engine as a `SequenceLayer`, and `network` offers the whole model

docs/derived-layers.md gives the method and its limits.
"""
