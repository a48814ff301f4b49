"""Any result -> its picture, and a picture -> a file."""

from __future__ import annotations

import io
from pathlib import Path
from typing import TYPE_CHECKING, Any

import graphviz

from pathalg import files
from pathalg.arguments import choose
from pathalg.errors import PathalgError, brief, warn
from pathalg.paths.circuit_file import is_circuit_file, read_circuit
from pathalg.paths.selection import PathSet
from pathalg.rendering import circuits
from pathalg.rendering.accounts import of_explanation
from pathalg.rendering.architecture import architecture
from pathalg.rendering.layout import PNG_DPI, NoGraphvizError, laid_out
from pathalg.results.ranking import Ranking

if TYPE_CHECKING:
    from matplotlib.figure import Figure

DIAGRAMS = ("architecture", "expansion", "circuit", "composition", "groups")
# By the name of each class, so that drawing one imports no other. The first view is the default, and
# names its function: a circuit's is in circuits.py, and a plot's in plots.py.
VIEWS: dict[str, dict[str, str]] = {
    "PathSet": {"architecture": "", "expansion": ""},
    "ScoredCircuit": {"circuit": "of_circuit", "architecture": "", "expansion": ""},
    "SavedCircuit": {"circuit": "of_saved_circuit"},
    "Ranking": {"circuit": "of_ranking", "waterfall": "waterfall"},
    "Rows": {"circuit": "of_rows"},
    "Ranked": {"circuit": "of_path"},
    "Path": {"circuit": "of_path"},
    "Composition": {"composition": "of_composition"},
    "Explanation": {"groups": "", "waterfall": "routes"},
    "Nodes": {"map": "node_map", "heads": "nodes_by_head", "positions": "nodes_by_position", "bars": "node_bars"},
    "Decoded": {"bars": "decoded"},
    "Comparison": {"bars": "comparison"},
    "Neuron": {"bars": "neuron"},
    "Heads": {"maps": "head_maps", "scatter": "head_scatter", "eigenvalues": "eigenvalues"},
    "Sum": {"bars": "sums"},
    "Patch": {"bars": "patch"},
    "Sweep": {"map": "sweep_map"},
    "Faithfulness": {"curve": "faithfulness"},
    "Attention": {"pattern": "attention"},
    "Orders": {"bars": "loss_by_order"},
    "Scores": {"waterfall": "scores"},
    "Bigrams": {"bars": "bigrams"},
    "Trigrams": {"bars": "trigrams"},
    "FactoredMatrix": {"spectrum": "spectrum"},
}


def read_saved(subject: object) -> object:
    """A JSON file's ranking or circuit. Anything else is left as it is."""
    if not is_circuit_file(subject):
        return subject
    return read_circuit(subject) if "cfg" in files.read_object(subject) else Ranking.load(subject)


def drawn(result: Any, file: files.PathLike | None, view: str | None, names: object, caption: bool) -> Any:
    kind = type(result).__name__
    if kind not in VIEWS:
        raise PathalgError(
            f"cannot draw {brief(result, 40)}: give a model, a set of paths, or a result such as a ranking"
        )
    view = check(kind, file, view)
    if view in DIAGRAMS:
        diagram = _diagram(result, view, names, caption)
        if file is not None:
            save(diagram, file)
        return diagram
    import matplotlib

    from pathalg.rendering import charts, plots

    with matplotlib.rc_context(charts.SETTINGS):
        figure: Figure = getattr(plots, VIEWS[kind][view])(result)
        if not caption:
            charts.remove_title(figure)
        if file is not None:
            page, ending = io.BytesIO(), _ending(file)
            undated = {"svg": {"Date": None}, "pdf": {"CreationDate": None}}.get(ending)
            figure.savefig(page, format=ending, dpi=PNG_DPI, metadata=undated)
            files.write(file, page.getvalue())
    return figure


def check(kind: str, file: files.PathLike | None, view: str | None) -> str:
    """The view, once it and the file are known to be possible. Commands call this before the work."""
    view = choose("view", next(iter(VIEWS[kind])) if view is None else view, list(VIEWS[kind]))
    if file is not None:
        files.check_output(file, ("svg", "png", "pdf", *["dot", "gv"] * (view in DIAGRAMS)))
    return view


def save(diagram: graphviz.Digraph, file: files.PathLike) -> None:
    try:
        files.write(file, diagram.source if _ending(file) in ("dot", "gv") else laid_out(diagram, _ending(file)))
    except NoGraphvizError as error:
        instead = Path(file).with_suffix(".dot")
        if instead.exists() and not instead.read_bytes().startswith(f"digraph {diagram.name} {{".encode()):
            raise
        files.write(instead, diagram.source)
        warn(f"wrote {instead} instead: {error}")


def notebook_svg(paths: PathSet) -> str | None:
    try:
        return laid_out(drawn(paths, None, None, None, True), "svg").decode()
    except PathalgError:
        return None  # the notebook shows the text


def _diagram(result: Any, view: str, names: object, caption: bool) -> graphviz.Digraph:
    if view == "groups":
        return of_explanation(result, caption)
    if flow := VIEWS[type(result).__name__][view]:
        return getattr(circuits, flow)(result, names).draw(caption)
    paths = result if isinstance(result, PathSet) else result.paths
    if view == "architecture":
        diagram = architecture(paths, highlight=not paths.is_everything)
    else:
        from pathalg.rendering.terms import expansion

        diagram = expansion(paths)
    if not caption:
        del diagram.graph_attr["label"]
    return diagram


def _ending(file: files.PathLike) -> str:
    return Path(file).suffix.lower().lstrip(".")
