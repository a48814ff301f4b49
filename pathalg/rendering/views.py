"""A view is one way to draw a result. Matplotlib and graphviz are imported only when something is drawn."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from pathalg import files
from pathalg.arguments import choose
from pathalg.errors import PathalgError
from pathalg.types import File

if TYPE_CHECKING:
    import graphviz
    from matplotlib.figure import Figure

    from pathalg.rendering.flow import Flow

NO_NAMES = "this picture has no heads to name: leave the names out, or draw an explanation, a ranking or a circuit"


@dataclass(frozen=True)
class Plot:
    """A matplotlib figure, which `build(result)` gives."""

    build: Callable[[Any], Figure]
    endings: ClassVar = ("svg", "png", "pdf")

    def draw(self, result: object, file: File | None, names: object, caption: bool) -> Figure:
        from pathalg.rendering import charts
        from pathalg.rendering.captions import plot_caption

        if names:
            raise PathalgError(NO_NAMES)
        with charts.plot_style():
            figure = self.build(result)
            if caption:
                charts.add_caption(figure, plot_caption(result, figure.get_supxlabel()))
            else:
                charts.remove_title(figure)
            if file is not None:
                charts.save_figure(figure, file)
        return figure


@dataclass(frozen=True)
class Diagram:
    """A graphviz diagram, which `build(result, caption)` gives."""

    build: Callable[[Any, bool], graphviz.Digraph]
    endings: ClassVar = (*Plot.endings, "dot", "gv")

    def draw(self, result: object, file: File | None, names: object, caption: bool) -> graphviz.Digraph:
        if names:
            raise PathalgError(NO_NAMES)
        return _saved(self.build(result, caption), file)


@dataclass(frozen=True)
class CircuitDiagram:
    """Components joined by edges, as `build(result, names)` gives them. The user may name groups of them."""

    build: Callable[[Any, Any], Flow]
    endings: ClassVar = Diagram.endings

    def draw(self, result: object, file: File | None, names: object, caption: bool) -> graphviz.Digraph:
        return _saved(self.build(result, names).draw(caption), file)


@dataclass(frozen=True)
class GroupDiagram:
    """Groups of components joined by arrows, as `build(result, caption, names)` draws them."""

    build: Callable[[Any, bool, Any], graphviz.Digraph]
    endings: ClassVar = Diagram.endings

    def draw(self, result: object, file: File | None, names: object, caption: bool) -> graphviz.Digraph:
        return _saved(self.build(result, caption, names), file)


View = Plot | Diagram | CircuitDiagram | GroupDiagram


def chosen_view(views: Mapping[str, View], name: str | None, file: File | None) -> View:
    """The view, once it and the file are known to be possible. Commands call this before the work."""
    view = views[choose("view", next(iter(views)) if name is None else name, list(views))]
    if file is not None:
        files.check_output(file, view.endings)
    return view


def _saved(diagram: graphviz.Digraph, file: File | None) -> graphviz.Digraph:
    from pathalg.rendering.graphviz_files import save_diagram

    if file is not None:
        save_diagram(diagram, file)
    return diagram
