"""Reading and changing a transformers model's activations, as one would without pathalg."""

import copy
from functools import cache

import pytest
import tiny
import torch


@cache
def double(name):
    return copy.deepcopy(tiny.oracle(name)).double()


def block(model, layer):
    return next(m for m in model.modules() if isinstance(m, torch.nn.ModuleList))[layer]


def writer(model, layer):
    """The matrix that reads an MLP's neurons."""
    mlp = getattr(block(model, layer), "mlp", block(model, layer))
    names = ("c_proj", "dense_4h_to_h", "down_proj", "fc_out", "fc2")
    return next(getattr(mlp, name) for name in names if hasattr(mlp, name))


def logits(model, ids, module=None, change=None, after=False):
    """At the last position, with `change` applied to a module's input, or its output. `ids` may be embeddings."""
    handle = None
    if module is not None and after:
        handle = module.register_forward_hook(lambda _, __, out: change(out))
    elif module is not None:
        handle = module.register_forward_pre_hook(lambda _, given: (change(given[0]), *given[1:]))
    try:
        given = {"inputs_embeds": ids} if torch.is_tensor(ids) else {"input_ids": torch.tensor([ids])}
        return model(**given).logits[0, -1]
    finally:
        if handle:
            handle.remove()


def entering(model, ids, module):
    """[pos, width]"""
    kept = []
    logits(model, ids, module, lambda x: kept.append(x) or x)
    return kept[0].flatten(0, -2)


def slots(run, ids, other):
    """A pair as the oracle takes it, lined up as the run has it."""
    places = run.rows[0].examples[0]
    return [[(own[at], at) for at in side.positions] for own, side in ((ids, places.prompt), (other, places.baseline))]


def assert_top(ranking, values, k, tolerance=1e-7):
    expected = sorted((value for value in values.values() if abs(value) > 1e-12), key=abs, reverse=True)[:k]
    assert [row.value for row in ranking] == pytest.approx(expected, abs=tolerance)
    assert [row.value for row in ranking] == pytest.approx([values[row.path] for row in ranking], abs=tolerance)
    assert ranking.total == pytest.approx(sum(values.values()), abs=tolerance)


def through(values, word):
    return sum(value for path, value in values.items() if word in path.split())
