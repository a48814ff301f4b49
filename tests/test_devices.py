"""A GPU gives what the CPU gives. The CPU's values are checked against transformers in the other files.

These tests skip where there is no GPU, in CI too.
"""

import copy
import os
from functools import cache

import pytest
import shrunken
import tiny
import torch

import pathalg as pa

DEVICE = os.environ.get("PATHALG_TEST_DEVICE", "cuda" if torch.cuda.is_available() else None)
pytestmark = [
    pytest.mark.skipif(DEVICE is None, reason="there is no GPU"),
    pytest.mark.filterwarnings("ignore::pathalg.errors.PathalgWarning"),
]

IDS, OTHER, SHORTER = [15, 19, 13, 17, 11, 12, 19], [15, 19, 8, 17, 11, 3, 19], [15, 19, 8, 11, 12]
TUNED = ["gpt2", "gpt_neox", "gemma2", "llama", "olmo2"]
DERIVED = ["mixtral", "gpt_oss", "qwen3_next", "mamba", "openai-gpt", "gemma4_text"]


def module_of(kind):
    return tiny.oracle(kind) if kind in TUNED else shrunken.oracle(kind)


@cache
def loaded(kind, device):
    return pa.load(module_of(kind) if kind in TUNED + DERIVED else kind, dtype="float64", device=device)


def pair(model, **options):
    return pa.trace(model, IDS, 3, 4, OTHER, **options)


def rows(model, **options):
    return pa.trace(model, [IDS, IDS, SHORTER], [3, 5, 6], 4, [OTHER, SHORTER, IDS], **options)


OF_ANY_MODEL = {
    "sums": lambda m: [pa.evaluate(rows(m), by=by) for by in ("row", "order", "last")],
    "one prompt": lambda m: [pa.rank(pa.trace(m, IDS, 3), top=3), pa.nodes(pa.trace(m, IDS, 3), top=5)],
    "rank": lambda m: pa.rank(rows(m), top=3, positions=True, check=True),
    "proof": lambda m: pa.rank(pair(m), top=3, prove=True),
    "neurons": lambda m: pa.nodes(pair(m), top=5, split="mlp") if m.shape.mlp else None,
    "explain": lambda m: pa.explain(rows(m), check=True),
    "patch": lambda m: [pa.patch(rows(m), "through _@-1"), pa.patch(pair(m), "through _@-1", generate=2)],
    "decode": lambda m: pa.decode(pair(m), top=3),
    "circuit": lambda m: pa.circuit(pair(m), edges=6).curve(),
}
OF_TEXT = {
    "cues": lambda m: pa.cues(pa.trace(m, "She saw the green ship. It was a green")),
    "reply": lambda m: pa.explain(pa.trace(m, "She saw the green ship. It was a", generate=3)),
    "verify": lambda m: pa.verify(rows(m), "0.0,1.0", random=2),
    "ablation": lambda m: pa.explain(pa.trace(m, IDS, 3, baseline_without="0.1,1.2")),
    "sweep": lambda m: pa.patch(pair(m), "through {}", each="head"),
    "refine": lambda m: pa.circuit(pair(m), edges=6, refine=True),
    "long": lambda m: pa.rank(pa.trace(m, list(range(10, 100)), 3, 4, list(range(11, 101))), top=3),
    "bigrams": lambda m: pa.bigrams(m, [" the"], top=2),
    "trigrams": lambda m: pa.trigrams(m, "1.0", top=2),
    "heads": pa.heads,
    "composition": pa.composition,
    "matrix": lambda m: pa.matrix(m, ov="1.0"),
    "scores": lambda m: pa.scores(m, "1.0", IDS, top=2),
    "orders": lambda m: pa.orders(m, IDS),
    "attention": lambda m: pa.attention(m, "1.0", IDS),
}


def assert_same(found, expected, where="result"):
    if hasattr(expected, "to_dict"):
        found, expected = found.to_dict(), expected.to_dict()
    if isinstance(expected, dict):
        assert found.keys() == expected.keys(), where
        for key in expected:
            sides = found[key], expected[key]
            if key == "flows":  # of which some are equal, so that rounding decides their order
                sides = ({(f["from"], f["to"], f["port"]): f["value"] for f in side} for side in sides)
            assert_same(*sides, f"{where}.{key}")
    elif isinstance(expected, list | tuple):
        assert len(found) == len(expected), where
        for i, pair in enumerate(zip(found, expected, strict=True)):
            assert_same(*pair, f"{where}[{i}]")
    else:
        assert found == (pytest.approx(expected, abs=1e-5) if isinstance(expected, float) else expected), where


@pytest.mark.parametrize("work", OF_ANY_MODEL)
@pytest.mark.parametrize("kind", TUNED + DERIVED)
def test_every_kind_of_model_gives_the_same(kind, work):
    assert_same(*(OF_ANY_MODEL[work](loaded(kind, device)) for device in (DEVICE, "cpu")))


@pytest.mark.parametrize("work", OF_TEXT)
def test_every_analysis_gives_the_same(work):
    assert_same(*(OF_TEXT[work](loaded("two-layer", device)) for device in (DEVICE, "cpu")))


@pytest.mark.parametrize("kind", ["gpt2", *DERIVED])
def test_a_model_that_is_already_on_the_gpu_adds_up_to_its_own_output_in_float32(kind):
    module = copy.deepcopy(module_of(kind)).to(DEVICE)
    logits = module_of(kind)(torch.tensor([IDS, OTHER]), use_cache=False).logits[:, -1]
    expected = float((logits[0, 3] - logits[0, 4]) - (logits[1, 3] - logits[1, 4]))
    assert pa.evaluate(pair(pa.load(module, device=DEVICE))) == pytest.approx(expected, abs=2e-5)
    assert pa.evaluate(pair(pa.load(module, device="cpu"))) == pytest.approx(expected, abs=2e-5)


def test_the_page_is_written(tmp_path):
    pa.report(pair(loaded("gpt2", DEVICE)), tmp_path / "a.html", top=3)
    assert str(pa.rank(pair(loaded("gpt2", "cpu")), top=1)[0].path) in (tmp_path / "a.html").read_text()
