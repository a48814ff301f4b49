import pytest
import tiny

import pathalg as pa
from pathalg.engine.executor import Executor
from pathalg.engine.ranks import Ranks


def test_every_rank_refuses_a_row_that_only_one_of_them_holds(monkeypatch):
    """A rank that went on alone would wait for the other at its next gather."""
    whole = pa.trace(tiny.model("gpt2"), [tiny.IDS[:2], tiny.IDS], 3, 4).executor
    monkeypatch.setattr("pathalg.memory.physical_memory", lambda: whole.largest_row(0) - 1)
    for rank in range(2):
        executor = Executor(whole.weights, whole.graph, whole.rows, whole.measure, 1, Ranks(rank, 2))
        with pytest.raises(pa.PathalgError, match="for one row"):
            executor.shares()
