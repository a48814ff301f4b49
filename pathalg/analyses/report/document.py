"""`report`, which puts the page's contents, styles and scripts in one file."""

import html
import json
import re
from dataclasses import dataclass
from importlib.resources import files as resources

from pathalg import files
from pathalg.analyses.report.account import Request
from pathalg.analyses.report.calls import Language, Python
from pathalg.analyses.report.contents import gather
from pathalg.analyses.report.pictures import theme_style
from pathalg.engine.run import Run, checked_run
from pathalg.isolation import plain_torch
from pathalg.paths.selection import Paths
from pathalg.types import File, Names, Record, Splits

SCRIPTS = (
    "elements",
    "state",
    "glossary",
    "question",
    "viewport",
    "figure",
    "diagram",
    "search",
    "lists",
    "attention",
    "details",
    "main",
)
FRAME_HEIGHT = 820  # pixels, in a notebook


@dataclass(frozen=True, repr=False)
class Page:
    """A page to explore a result in. A notebook shows it inline.

    Attributes:
        html: The whole file, as text.

    Example:
        >>> run = pa.trace("induction", "A B C A", target="B", versus="C", baseline="D B C A")
        >>> "<html" in pa.report(run).html
        True
    """

    html: str

    def __repr__(self) -> str:
        return f"<Page of {len(self.html.encode()) / 1000:,.0f} kB: a notebook shows it, and .html is its text>"

    def _repr_html_(self) -> str:
        """A frame keeps the page's styles and scripts apart from the notebook's."""
        return (
            f'<iframe title="pathalg report" style="width:100%;height:{FRAME_HEIGHT}px;border:1px solid #d0d7de" '
            f'sandbox="allow-scripts allow-downloads" allow="clipboard-write" srcdoc="{html.escape(self.html)}">'
            "</iframe>"
        )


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
    groups: int | None = None,
) -> Page:
    """One HTML page in which to explore a run, from its explanation down to paths, attention and neurons. It works
    offline, with no server.

    Args:
        run: What `pathalg.trace` gave. With no baseline, some are found as `pathalg.cues` finds them, unless the run
            names a rule or `paths` is given. With none there is no explanation, and the page opens on the paths.
        file: The page to write, whose name ends in .html. A notebook shows the page inline, with or without a file.
        paths: The set whose largest paths are listed: a pattern such as "through 9.9", a path, a `PathSet`, a route,
            or a list of these. The page then opens on them. The default is all paths.
        top: How many of the largest paths to list, up to 300.
        positions: True tells apart the token positions that each step writes to. They are "numbered", or in rows of
            mixed lengths "named" by where the baseline differs (@changed, @after and so on). Either word chooses.
        prove: Whether to guarantee that no larger path was missed, which takes several times as long.
        check: Whether to test the listed routes and paths by patching them in both directions.
        names: Your own groups in place of found ones, such as {"name movers": "9.6,9.9"}, or what `pathalg.heads` gave,
            which labels the heads in the diagram of paths.
        split: The layers whose neurons or features are told apart: "m10", "mlp", "f6", "features", or a list of these.
        groups: The most groups to find, from 1 to 10. The default is that of `pathalg.explain`.

    Returns:
        The page, which a notebook shows. Its `html` is the file's text.

    Example:
        >>> run = pa.trace("induction", "A B C A", target="B", versus="C", baseline="D B C A")
        >>> page = pa.report(run, "report.html", top=5)
    """
    return write_page(
        checked_run(run), file, Request(paths, top, positions, prove, check, names, split, groups), Python()
    )


@plain_torch()
def write_page(run: Run, file: files.PathLike | None, request: Request, language: Language) -> Page:
    """Every rank takes part in the work, and the first writes the file."""
    if file is not None:
        files.check_output(file, ("html",))
    page = Page(assembled(gather(run, request, language)))
    if file is not None and not run.executor.ranks.rank:
        files.write(file, page.html)
    return page


def assembled(contents: Record) -> str:
    """Slots are filled in one pass, so that a token which looks like one stays as it is."""
    parts = {
        "title": html.escape(contents["model"]),
        "style": theme_style() + "\n" + _read("assets/page.css"),
        "data": json.dumps(contents, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c"),
        "library": f"/*\n{_read('vendor/dagre.LICENSE')}*/\n{_read('vendor/dagre.min.js')}",
        "scripts": "\n".join(_read(f"assets/{name}.js") for name in SCRIPTS),
    }
    return re.sub(r"\{\{(\w+)\}\}", lambda slot: parts[slot[1]], _read("assets/page.html"))


def _read(name: str) -> str:
    return resources("pathalg.analyses.report").joinpath(name).read_text("utf-8")
