"""Rankings whose total is spread over very many paths, and rankings of nothing but zeros."""

import pytest
import slow
import tiny
from test_sums_and_rankings import IDS, OTHER, ROWS, assert_top, enumerated

import pathalg as pa
from pathalg.search import beam


@pytest.fixture
def only_by_prefixes(monkeypatch):
    """The beam starts at once and keeps no suffix for its bound. With room for every prefix, it can miss nothing."""
    for name, value in {"TOO_MANY": (0, 0), "BY_BOUND": (0, 0), "BY_PATH": (3, 1), "PREFIXES": 10**4}.items():
        monkeypatch.setattr(beam, name, value)


@pytest.mark.parametrize("rule", ["frozen", "contrast"])
@pytest.mark.parametrize(("pattern", "positions"), [("...", False), ("order 1-2", False), ("through 0._@3", True)])
def test_a_beam_with_every_prefix_ranks_as_enumeration_does(pattern, positions, rule, only_by_prefixes):
    run, values = enumerated("gpt2", rule, positions)
    ranking = pa.rank(run, pattern, 6, positions=positions)
    assert beam_was_used(ranking)
    assert_top(ranking, {path: value for path, value in values.items() if slow.matches(pattern, path)}, 6)


def test_few_prefixes_and_few_suffixes_together_find_the_largest_paths(monkeypatch):
    for name, value in {"TOO_MANY": (0, 0), "BY_BOUND": (4, 0), "BY_PATH": (8, 0), "PREFIXES": 16}.items():
        monkeypatch.setattr(beam, name, value)
    run, values = enumerated("gpt2/deep", "contrast")
    assert_top(pa.rank(run, top=5), values, 5)


def test_a_proof_needs_no_note_of_the_beam(only_by_prefixes):
    run, values = enumerated("gpt2", "contrast")
    ranking = pa.rank(run, top=5, prove=True)
    assert ranking.proven
    assert not beam_was_used(ranking)
    assert_top(ranking, values, 5)


def test_a_beam_ranks_means_over_several_batches(only_by_prefixes, monkeypatch):
    _, values = enumerated("gpt2", "contrast", rows=True)
    monkeypatch.setattr("pathalg.engine.executor.CPU_BATCH", 1)
    ranking = pa.rank(pa.trace(tiny.model("gpt2"), **ROWS), top=5)
    assert beam_was_used(ranking)
    assert_top(ranking, values, 5)


def beam_was_used(ranking):
    return "most promising" in str(ranking)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_rows_that_cancel_exactly_list_no_path(dtype):
    """Swapping a prompt and its baseline changes the sign of every path."""
    run = pa.trace(tiny.model("gpt2"), [IDS, OTHER], 3, 4, [OTHER, IDS], dtype=dtype)
    ranking = pa.rank(run)
    assert len(ranking) == 0
    assert "Every path of the set is 0" in str(ranking)


def test_a_query_that_sees_one_key_lists_no_path():
    """Its pattern is 1 whatever the scores are."""
    run = pa.trace(tiny.model("gpt2"), IDS, 3, 4, [6, *IDS[1:]], dtype="float32")
    ranking = pa.rank(run, "through 0._:q@0,0._:k@0")
    assert len(ranking) == 0
    assert "Every path of the set is 0" in str(ranking)


def test_a_pass_that_runs_a_little_over_the_limit_is_finished_without_a_beam(monkeypatch):
    run, values = enumerated("gpt2/deep", "contrast")
    assert not pa.rank(run, top=5).spread
    monkeypatch.setattr(beam, "TOO_MANY", (1, 0))
    monkeypatch.setattr(beam, "OVERRUN", 10**9)
    monkeypatch.setattr("pathalg.search.search.FIRST_GUESS", 1e-3)  # so that one pass is enough
    ranking = pa.rank(run, top=5)
    assert (ranking.spread, beam_was_used(ranking)) == (True, False)
    assert_top(ranking, values, 5)
