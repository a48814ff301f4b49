"""A transformer as a sum over its paths.

    import pathalg as pa

    run = pa.trace(pa.load("gpt2"), prompt, target=" Mary", versus=" John", baseline=other)
    print(pa.rank(run))

The names below are the whole public interface. Each is imported on first use, so that expanding a
model never waits for torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING

__version__ = "0.1.0"

if TYPE_CHECKING:
    from pathalg.analyses.attention import attention as attention
    from pathalg.analyses.composition import composition as composition
    from pathalg.analyses.heads import heads as heads
    from pathalg.analyses.ngrams import bigrams as bigrams
    from pathalg.analyses.ngrams import trigrams as trigrams
    from pathalg.analyses.orders import orders as orders
    from pathalg.analyses.scores import scores as scores
    from pathalg.analyses.weights import matrix as matrix
    from pathalg.errors import PathalgError as PathalgError
    from pathalg.errors import PathalgWarning as PathalgWarning
    from pathalg.loading.model import Model as Model
    from pathalg.loading.model import expand as expand
    from pathalg.loading.model import load as load
    from pathalg.loading.tracing import trace as trace
    from pathalg.numeric.circuit import circuit as circuit
    from pathalg.numeric.circuit import edges as edges
    from pathalg.numeric.evaluate import evaluate as evaluate
    from pathalg.numeric.patch import patch as patch
    from pathalg.numeric.rank import rank as rank
    from pathalg.numeric.run import Run as Run
    from pathalg.paths.pathset import PathSet as PathSet
    from pathalg.rendering.render import render as render
    from pathalg.rendering.report import report as report
    from pathalg.results.ranking import Ranking as Ranking

_HOMES = {
    "load": "loading.model",
    "expand": "loading.model",
    "trace": "loading.tracing",
    "evaluate": "numeric.evaluate",
    "rank": "numeric.rank",
    "patch": "numeric.patch",
    "edges": "numeric.circuit",
    "circuit": "numeric.circuit",
    "render": "rendering.render",
    "report": "rendering.report",
    "matrix": "analyses.weights",
    "bigrams": "analyses.ngrams",
    "trigrams": "analyses.ngrams",
    "heads": "analyses.heads",
    "composition": "analyses.composition",
    "scores": "analyses.scores",
    "orders": "analyses.orders",
    "attention": "analyses.attention",
    "Model": "loading.model",
    "PathSet": "paths.pathset",
    "Run": "numeric.run",
    "Ranking": "results.ranking",
    "PathalgError": "errors",
    "PathalgWarning": "errors",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'pathalg' has no attribute {name!r}")
    return getattr(import_module(f"pathalg.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
