"""A transformer as a sum over its paths.

    import pathalg as pa

    run = pa.trace(pa.load("gpt2"), prompt, target=" Mary", versus=" John", baseline=other)
    print(pa.explain(run))

The names below are the whole public interface. Each is imported on first use, so that expanding a
model never waits for torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING

__version__ = "0.2.0"

if TYPE_CHECKING:
    from pathalg.analyses.expand import expand as expand
    from pathalg.api.circuit import circuit as circuit
    from pathalg.api.circuit import edges as edges
    from pathalg.api.paths import compare as compare
    from pathalg.api.paths import decode as decode
    from pathalg.api.paths import evaluate as evaluate
    from pathalg.api.paths import explain as explain
    from pathalg.api.paths import nodes as nodes
    from pathalg.api.paths import patch as patch
    from pathalg.api.paths import rank as rank
    from pathalg.api.pictures import render as render
    from pathalg.api.pictures import report as report
    from pathalg.api.weights import attention as attention
    from pathalg.api.weights import bigrams as bigrams
    from pathalg.api.weights import composition as composition
    from pathalg.api.weights import heads as heads
    from pathalg.api.weights import matrix as matrix
    from pathalg.api.weights import neuron as neuron
    from pathalg.api.weights import orders as orders
    from pathalg.api.weights import scores as scores
    from pathalg.api.weights import trigrams as trigrams
    from pathalg.engine.run import Run as Run
    from pathalg.engine.tracing import trace as trace
    from pathalg.errors import PathalgError as PathalgError
    from pathalg.errors import PathalgWarning as PathalgWarning
    from pathalg.loading.load import load as load
    from pathalg.loading.model import Model as Model
    from pathalg.paths.selection import PathSet as PathSet
    from pathalg.results.ranking import Ranking as Ranking

_NAMES = {
    "loading.load": "load",
    "loading.model": "Model",
    "analyses.expand": "expand",
    "paths.selection": "PathSet",
    "engine.tracing": "trace",
    "engine.run": "Run",
    "api.paths": "explain nodes rank evaluate patch decode compare",
    "api.circuit": "edges circuit",
    "api.pictures": "render report",
    "api.weights": "neuron matrix bigrams trigrams heads composition scores orders attention",
    "results.ranking": "Ranking",
    "errors": "PathalgError PathalgWarning",
}
_HOMES = {name: module for module, names in _NAMES.items() for name in names.split()}
__all__ = list(_HOMES)


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'pathalg' has no attribute {name!r}")
    return getattr(import_module(f"pathalg.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
