import json
from collections import Counter

import pytest
from conftest import ROOT
from safetensors.torch import load_file

import pathalg as pa
from pathalg.analyses.corpus import Counts
from pathalg.analyses.weights import Folded


@pytest.fixture(scope="module")
def corpus():
    """Bigram counts by spelling, straight from the file."""
    saved = load_file(ROOT / "models" / "weights" / "text" / "counts.safetensors")
    size = len(saved["token_counts"])
    spelt = pa.load("one-layer").tokens(list(range(size)))
    pairs = zip(saved["bigrams"].tolist(), saved["bigram_counts"].tolist(), strict=True)
    return spelt, Counter({(spelt[number // size], spelt[number % size]): count for number, count in pairs})


def test_by_default_every_head_shows_a_readable_row(corpus):
    rows = pa.trigrams("one-layer", top=8).rows
    assert [row["head"] for row in rows] == [f"0.{h}" for h in range(8)]
    for row in rows:
        assert row["source"][0] == " " and row["source"][1:].isalpha()
        assert max(corpus[1][d, o] for d in row["destinations"] for o in row["outputs"]) >= 5


def test_a_piece_of_a_word_is_not_a_word(corpus):
    words = dict(zip(corpus[0], Counts.of(Folded(pa.load("one-layer"))).whole_words(corpus[0]).tolist(), strict=True))
    assert [words[token] for token in (" would", " the", " ign", " att", "ently", " =")] == [True] * 2 + [False] * 4


def test_a_bug_comes_with_the_two_real_trigrams_that_it_crosses(corpus):
    result, seen = pa.trigrams("one-layer", "0.6", source=" would", bugs=True), corpus[1]
    (row,) = result.rows
    assert row["bugs"]
    for (destination, output), (one, other) in zip(row["bugs"], row["crossed"], strict=True):
        assert (one[0], other[1], seen[destination, output]) == (destination, output, 0)
        assert min(seen[tuple(one)], seen[tuple(other)]) >= 5
    assert all(" ".join(map(json.dumps, real)) in str(result) for real in row["crossed"][0])
