"""No setting of the caller's alters a result, and an argument is read as it was meant or refused."""

import inspect
from contextlib import contextmanager
from functools import partial

import networkx as nx
import numpy as np
import pytest
import tiny
import torch

import pathalg as pa
from pathalg.analyses.result import dumps

IDS, OTHER = [5, 9, 3, 7, 2], [5, 8, 7, 2]


def calls(folder):
    """Every public function that computes, with the least that it needs. The model is loaded afresh."""
    model, lens = pa.load(tiny.oracle("gpt2")), pa.load("induction")
    run = pa.trace(model, IDS, 3, 4, OTHER)
    return {
        "trace": partial(pa.trace, lens, "A B A", baseline="C B A"),
        **{name: partial(getattr(pa, name), run) for name in ("nodes", "patch", "decode", "edges", "circuit")},
        "evaluate": partial(pa.evaluate, run, by="last"),
        "explain": partial(pa.explain, run, groups=2, top=2),
        "cues": partial(pa.cues, pa.trace(lens, "A B C A", generate=2)),
        "with_cues": partial(pa.with_cues, pa.trace(lens, "A B C A")),
        "verify": partial(pa.verify, run, "1.0", random=1),
        "rank": partial(pa.rank, run, top=3),
        "compare": partial(pa.compare, run, run, top=3),
        "report": partial(pa.report, run, folder / "a.html", top=2),
        "render": partial(pa.render, pa.expand("1x1")),
        "load": partial(pa.load, "induction"),
        "neuron": partial(pa.neuron, model, "m0.1", IDS),
        "matrix": partial(pa.matrix, lens, ov="1.0"),
        **{name: partial(getattr(pa, name), lens) for name in ("bigrams", "trigrams", "heads", "composition")},
        "scores": partial(pa.scores, lens, "1.0", "A B A"),
        "orders": partial(pa.orders, lens, "A B A"),
        "attention": partial(pa.attention, lens, "1.0", "A B A"),
    }


def figures(result):
    if hasattr(result, "to_dict"):
        return dumps(result.to_dict())
    return list(result.edges(data="score")) if isinstance(result, nx.Graph) else str(result)


def everything(folder):
    found = calls(folder)
    del found["report"]
    run, circuit, matrix = found["trace"](), found["circuit"](refine=True), found["matrix"]()
    own = pa.trace("induction", "A B A", baseline="C B A", measure=lambda logits, _: logits.softmax(-1)[2])
    tensors = run.logits(), run.stream(), run.pattern(0), run.head_output(0), matrix.dense(), matrix.svd()[1]
    others = circuit.curve(), pa.rank(own, top=2, prove=True, check=True), circuit.faithfulness()
    return [*(figures(call()) for call in found.values()), *map(figures, others), *(t.tolist() for t in tensors)]


@contextmanager
def doubles():
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


def test_the_list_of_calls_is_whole(tmp_path):
    assert {*calls(tmp_path), "expand", "read"} == {
        name for name in pa.__all__ if inspect.isfunction(getattr(pa, name))
    }


def test_the_callers_torch_settings_change_nothing(tmp_path):
    expected = everything(tmp_path)
    with doubles(), torch.autocast("cpu"), torch.inference_mode():
        assert everything(tmp_path) == expected
        settings = torch.get_default_dtype(), torch.is_autocast_enabled("cpu"), torch.is_inference_mode_enabled()
        assert settings == (torch.float64, True, True)


def parameters(folder, kind):
    for name, call in calls(folder).items():
        for parameter in inspect.signature(call.func).parameters.values():
            if str(parameter.annotation).split(" | ")[0] == kind:
                yield name, call, parameter.name


def test_every_flag_takes_numpys_booleans_and_refuses_text(tmp_path):
    for name, call, flag in parameters(tmp_path, "bool"):
        with pytest.raises(pa.PathalgError, match="give True or False"):
            call(**{flag: "false"})
        if name != "report":
            assert figures(call(**{flag: np.False_})) == figures(call(**{flag: False})), (name, flag)
    assert '"restore": true' in figures(calls(tmp_path)["patch"](restore=np.True_))


def test_every_count_takes_numpys_integers_and_refuses_text(tmp_path):
    for name, call, count in parameters(tmp_path, "int"):
        value = {"offset": 0, "edges": 9}.get(count, 2)
        for wrong in (str(value), True):
            with pytest.raises(pa.PathalgError):
                call(**{count: wrong})
        if name != "report":
            assert figures(call(**{count: np.int64(value)})) == figures(call(**{count: value})), (name, count)


def test_ids_that_are_written_as_text_are_ids():
    expected = pa.trace("induction", [0, 5, 9], 4).output
    assert pa.trace("induction", ids="0,5,9", target_id="4").output == expected
    assert pa.trace("induction", ids=np.array([0, 5, 9]), target_id=np.int64(4)).output == expected
    with pytest.raises(pa.PathalgError, match="without quotes"):
        pa.trace("induction", ids=["0", "5"])
