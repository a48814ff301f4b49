"""The page's contents, styles and scripts -> one file."""

import html
import json
import re
from dataclasses import dataclass
from importlib.resources import files as resources

from pathalg import files
from pathalg.engine.run import Run
from pathalg.rendering.page.contents import Request, gather
from pathalg.types import Record

LIBRARIES = ("dagre", "panzoom")
SCRIPTS = ("elements", "state", "glossary", "viewport", "figure", "diagram", "lists", "attention", "details", "main")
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


def write_page(run: Run, file: files.PathLike | None, request: Request) -> Page:
    """Every rank takes part in the work, and the first writes the file."""
    if file is not None:
        files.check_output(file, ("html",))
    page = Page(assembled(gather(run, request)))
    if file is not None and not run.executor.ranks.rank:
        files.write(file, page.html)
    return page


def assembled(contents: Record) -> str:
    """Slots are filled in one pass, so that a token which looks like one stays as it is."""
    libraries = (f"/*\n{_read(f'vendor/{n}.LICENSE')}*/\n{_read(f'vendor/{n}.min.js')}" for n in LIBRARIES)
    parts = {
        "title": html.escape(contents["question"]["model"]),
        "page_style": _read("assets/page.css"),
        "diagram_style": _read("assets/diagram.css"),
        "data": json.dumps(contents, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c"),
        "libraries": "\n".join(libraries),
        "scripts": "\n".join(_read(f"assets/{name}.js") for name in SCRIPTS),
    }
    return re.sub(r"\{\{(\w+)\}\}", lambda slot: parts[slot[1]], _read("assets/page.html"))


def _read(name: str) -> str:
    return resources("pathalg.rendering.page").joinpath(name).read_text("utf-8")
