"""DOT -> SVG, PNG or PDF: by `dot` where it is installed, and otherwise by the `draw` extra."""

import subprocess
import warnings
from pathlib import Path

import graphviz

from pathalg import files
from pathalg.errors import PathalgError, warn
from pathalg.files import reason
from pathalg.rendering.style import PNG_DPI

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


def save_diagram(diagram: graphviz.Digraph, file: files.PathLike) -> None:
    """With no Graphviz to lay it out, the DOT source is written instead."""
    ending = Path(file).suffix.lower().lstrip(".")
    try:
        files.write(file, diagram.source if ending in ("dot", "gv") else laid_out(diagram, ending))
    except NoGraphvizError as error:
        instead = Path(file).with_suffix(".dot")
        if instead.exists() and not instead.read_bytes().startswith(f"digraph {diagram.name} {{".encode()):
            raise
        files.write(instead, diagram.source)
        warn(f"wrote {instead} instead: {error}")
