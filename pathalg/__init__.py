"""A transformer as a sum over its paths.

    import pathalg as pa

    run = pa.trace(pa.load("gpt2"), prompt, target=" Mary", versus=" John", baseline=other)
    print(pa.explain(run))

The names below are the whole public interface. Each is imported on first use, so that expanding a
model never waits for torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING

__version__ = "0.3.0"

if TYPE_CHECKING:
    from pathalg.analyses.attention import attention as attention
    from pathalg.analyses.bigrams import bigrams as bigrams
    from pathalg.analyses.circuits.circuit import circuit as circuit
    from pathalg.analyses.circuits.edges import edges as edges
    from pathalg.analyses.comparison import compare as compare
    from pathalg.analyses.composition import composition as composition
    from pathalg.analyses.cues import cues as cues
    from pathalg.analyses.decoding import decode as decode
    from pathalg.analyses.expand import expand as expand
    from pathalg.analyses.explanation.account import explain as explain
    from pathalg.analyses.heads import heads as heads
    from pathalg.analyses.neuron import neuron as neuron
    from pathalg.analyses.nodes import nodes as nodes
    from pathalg.analyses.orders import orders as orders
    from pathalg.analyses.patching.patch import patch as patch
    from pathalg.analyses.ranking import Ranking as Ranking
    from pathalg.analyses.ranking import rank as rank
    from pathalg.analyses.render import render as render
    from pathalg.analyses.report.document import report as report
    from pathalg.analyses.saved import read as read
    from pathalg.analyses.scores import scores as scores
    from pathalg.analyses.sums import evaluate as evaluate
    from pathalg.analyses.trigrams import trigrams as trigrams
    from pathalg.analyses.verification.verify import verify as verify
    from pathalg.analyses.weights import matrix as matrix
    from pathalg.engine.run import Run as Run
    from pathalg.engine.tracing import trace as trace
    from pathalg.engine.tracing import with_cues as with_cues
    from pathalg.errors import PathalgError as PathalgError
    from pathalg.errors import PathalgWarning as PathalgWarning
    from pathalg.loading.load import load as load
    from pathalg.loading.model import Model as Model
    from pathalg.paths.selection import PathSet as PathSet

_HOMES = {
    "load": "loading.load",
    "Model": "loading.model",
    "expand": "analyses.expand",
    "PathSet": "paths.selection",
    "trace": "engine.tracing",
    "with_cues": "engine.tracing",
    "Run": "engine.run",
    "explain": "analyses.explanation.account",
    "cues": "analyses.cues",
    "nodes": "analyses.nodes",
    "rank": "analyses.ranking",
    "Ranking": "analyses.ranking",
    "evaluate": "analyses.sums",
    "patch": "analyses.patching.patch",
    "verify": "analyses.verification.verify",
    "decode": "analyses.decoding",
    "compare": "analyses.comparison",
    "edges": "analyses.circuits.edges",
    "circuit": "analyses.circuits.circuit",
    "read": "analyses.saved",
    "render": "analyses.render",
    "report": "analyses.report.document",
    "neuron": "analyses.neuron",
    "matrix": "analyses.weights",
    "bigrams": "analyses.bigrams",
    "trigrams": "analyses.trigrams",
    "heads": "analyses.heads",
    "composition": "analyses.composition",
    "scores": "analyses.scores",
    "orders": "analyses.orders",
    "attention": "analyses.attention",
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
