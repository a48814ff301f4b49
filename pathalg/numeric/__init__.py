"""The forward pass, its linear maps, and the sums, rankings and patches made of them, in torch.

Shapes use one vocabulary. `run` is the prompt and, if there is one, its baseline. `batch` is sequences,
`pos` is token positions, and `n` is any number of vectors that go through a map together. A `unit` is
one head of a layer, or its one MLP.
"""
