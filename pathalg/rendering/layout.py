"""DOT -> SVG, PNG or PDF: by `dot` where it is installed, and otherwise by the `draw` extra."""

import subprocess
import warnings

import graphviz

from pathalg.errors import PathalgError
from pathalg.files import reason

PNG_DPI = 144
INSTALL = "install Graphviz (its `dot` program), or the draw extra: pip install 'pathalg[draw]'"


class NoGraphvizError(PathalgError):
    """There is nothing to lay a diagram out with."""


def laid_out(diagram: graphviz.Digraph, kind: str) -> bytes:
    if kind == "png":
        diagram = diagram.copy()
        diagram.graph_attr["dpi"] = str(PNG_DPI)
    try:
        picture: bytes = diagram.pipe(format=kind, quiet=True)
    except graphviz.ExecutableNotFound:
        return _by_library(diagram, kind)
    except subprocess.CalledProcessError as error:
        said = (error.stderr or b"").decode(errors="replace").strip().partition("\n")[0]
        raise PathalgError(f"dot could not draw this ({said}): save it as .dot, or update Graphviz") from None
    return picture


def _by_library(diagram: graphviz.Digraph, kind: str) -> bytes:
    try:
        import pygraphviz
    except ImportError:
        raise NoGraphvizError(f"to draw {kind.upper()}, {INSTALL}") from None
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            picture: bytes = pygraphviz.AGraph(string=diagram.source).draw(
                format=kind, prog="dot"
            )  # or the graph's own `layout`
    except (OSError, ValueError) as error:
        raise PathalgError(f"pygraphviz could not draw this ({reason(error)}): install Graphviz's dot") from None
    return picture
