"""Attention, MLPs, norms and dictionaries: each one's real forward pass, beside the linear map that a rule makes of it.

Shapes use one vocabulary. `run` is the prompt and, if there is one, its baseline. `batch` is sequences, `pos` is token
slots, and `n` is any number of vectors that go through a map together. A `unit` is one head of a layer, one neuron or
feature, or a whole MLP. `z` is what the units have computed, before it is written to the stream.
"""
