"""Drawing anything, by asking it for its views."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from pathalg.analyses.expand import PathPictures, SetPictures, expand
from pathalg.analyses.result import Result, Summarised
from pathalg.analyses.saved import read
from pathalg.arguments import flag
from pathalg.errors import PathalgError, brief
from pathalg.loading.model import Model
from pathalg.model.nodes import Path
from pathalg.paths.circuit_file import is_circuit_file
from pathalg.paths.selection import Paths, PathSet
from pathalg.rendering.graphviz_files import laid_out
from pathalg.rendering.views import chosen_view
from pathalg.types import File, Names

if TYPE_CHECKING:
    import graphviz
    from matplotlib.figure import Figure


def render(
    result: Model | Result | Summarised | Paths,
    file: File | None = None,
    *,
    view: str | None = None,
    names: Names | None = None,
    caption: bool = True,
) -> graphviz.Digraph | Figure:
    """Draw a model, a set of paths, a path or any result.

    Args:
        result: What to draw. It may also be the JSON file of any saved result.
        file: Where to save the picture, as .svg, .png or .pdf, or a diagram as .dot. With none, nothing is written.
        view: Which picture, where there are several, such as "waterfall" for a ranking.
        names: Names for groups of heads, such as {"name movers": "9.6,9.9"}, or what `pathalg.heads` gave. They
            label the diagram of a ranking, a circuit or an explanation. Other pictures refuse them.
        caption: False leaves out a diagram's caption or a plot's title, for a paper that has its own.

    Returns:
        A `graphviz.Digraph` for a diagram, or a matplotlib `Figure` for a plot.

    Example:
        >>> run = pa.trace("induction", "A B C A", target="B", versus="C", baseline="D B C A")
        >>> type(pa.render(pa.rank(run), "circuit.svg")).__name__
        'Digraph'
    """
    subject = _with_views(result)
    return chosen_view(subject.views, view, file).draw(subject, file, names, flag("caption", caption))


def _with_views(subject: object) -> Any:
    """A result has views of its own. A model, a set and a path lie below the drawing tools, and are given theirs."""
    if hasattr(subject, "views"):
        return subject
    if isinstance(subject, Summarised):
        return subject.summary
    if is_circuit_file(subject):
        return read(subject)
    if isinstance(subject, Model | PathSet):
        return SetPictures(expand(subject) if isinstance(subject, Model) else subject)
    if isinstance(subject, Path):
        return PathPictures(subject)
    raise PathalgError(f"cannot draw {brief(subject, 40)}: give a model, a set of paths, or a result such as a ranking")


def notebook_svg(paths: PathSet) -> str | None:
    try:
        return laid_out(SetPictures(paths).architecture(caption=True), "svg").decode()
    except PathalgError:
        return None  # the notebook shows the text
