"""`render` and `report`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from pathalg.analyses.expand import expand
from pathalg.arguments import flag
from pathalg.isolation import plain_torch
from pathalg.loading.model import Model
from pathalg.paths.selection import Paths, PathSet
from pathalg.rendering.render import drawn, read_saved
from pathalg.results.table import Result
from pathalg.types import File, Names, Splits

if TYPE_CHECKING:
    import graphviz
    from matplotlib.figure import Figure

    from pathalg.engine.run import Run
    from pathalg.rendering.page.document import Page


def render(
    result: Model | Result | Paths,
    file: File | None = None,
    *,
    view: str | None = None,
    names: Names | None = None,
    caption: bool = True,
) -> graphviz.Digraph | Figure:
    """Draw a model, a set of paths, a path or any result.

    Args:
        result: What to draw. It may also be the JSON file of a saved ranking or circuit.
        file: Where to save the picture, as .svg, .png or .pdf, or a diagram as .dot. With none, nothing is written.
        view: Which picture, where there are several, such as "waterfall" for a ranking.
        names: Names for groups of heads in the diagram, such as {"name movers": "9.6,9.9"}, or what `pathalg.heads`
            gave.
        caption: False leaves out a diagram's caption or a plot's title, for a paper that has its own.

    Returns:
        A `graphviz.Digraph` for a diagram, or a matplotlib `Figure` for a plot.

    Example:
        >>> run = pa.trace("induction", "A B C A", target="B", versus="C", baseline="D B C A")
        >>> type(pa.render(pa.rank(run), "circuit.svg")).__name__
        'Digraph'
    """
    subject: object = read_saved(expand(result) if isinstance(result, Model) else result)
    if isinstance(subject, PathSet) and type(subject) is not PathSet:
        from pathalg.api.circuit import Circuit, scored  # which needs torch

        assert isinstance(subject, Circuit)
        subject = scored(subject)
    return drawn(subject, file, view, names, flag("caption", caption))


@plain_torch()
def report(
    run: Run,
    file: File | None = None,
    paths: Paths | None = None,
    top: int = 40,
    *,
    positions: bool | str = False,
    prove: bool = False,
    check: bool = False,
    names: Names | None = None,
    split: Splits | None = None,
) -> Page:
    """One HTML page in which to explore a run, from its explanation down to paths, attention and neurons. It works
    offline, with no server.

    Args:
        run: What `pathalg.trace` gave. With no baseline there is no explanation, and the page opens on the paths.
        file: The page to write, whose name ends in .html. A notebook shows the page inline, with or without a file.
        paths: The set whose largest paths are listed: a pattern such as "through 9.9", a path, a `PathSet`, a route,
            or a list of these. The page then opens on them. The default is all paths.
        top: How many of the largest paths to list, up to 300.
        positions: True tells apart the token positions that each step writes to. "named" does so by where the baseline
            differs (@changed, @after and so on), which suits rows of mixed templates.
        prove: Whether to guarantee that no larger path was missed, which takes several times as long.
        check: Whether to test the listed routes and paths by patching them in both directions.
        names: Your own groups in place of found ones, such as {"name movers": "9.6,9.9"}, or what `pathalg.heads` gave,
            which labels the heads in the diagram of paths.
        split: The layers whose neurons or features are told apart: "m10", "mlp", "f6", "features", or a list of these.

    Returns:
        The page, which a notebook shows. Its `html` is the file's text.

    Example:
        >>> run = pa.trace("induction", "A B C A", target="B", versus="C", baseline="D B C A")
        >>> page = pa.report(run, "report.html", top=5)
    """
    from pathalg.engine.run import checked_run
    from pathalg.rendering.page.contents import Request
    from pathalg.rendering.page.document import write_page

    return write_page(checked_run(run), file, Request(paths, top, positions, prove, check, names, split))
