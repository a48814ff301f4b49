"""The look that all pictures share, and users' text made safe for graphviz's HTML-like labels."""

import html
import textwrap
from collections.abc import Iterable

import graphviz

from pathalg.model.nodes import Node
from pathalg.text import visible

# Okabe and Ito's blue and orange stay apart under colour-blindness. In greyscale the orange is
# lighter, and in diagrams it is dashed too. They are kept for a value's sign, and no other colour is near them.
POSITIVE, NEGATIVE = "#0b62a4", "#e07b00"
RAISES, LOWERS, NEGATIVE_TEXT = "#dcecf9", "#fdebd3", "#9a4d00"  # to fill boxes, and since the orange is hard to read
UNSIGNED, LIT = "#7a4fb3", "#e6dcf5"  # for what has no sign: attention, a norm, or belonging to a set
INK, MUTED, FAINT = "#1f2328", "#656d76", "#c9ced4"
HEAD, MLP, END, BAND = "#ffffff", "#eceff2", "#fff6d9", "#f3f5f7"  # END is for the input and the output
GROUPS = ("#bfe8b4", "#fbd6ea", "#8fdcd8", "#e6ec8a", "#f0a9a4", "#d9cdbd", "#edc9f0", "#b7d3b0")  # the user's names
PORTS = {"q": "query", "k": "key", "v": "value", "g": "gate", "r": "router", "x": "experts' input"}
FONT = "Helvetica"
PNG_DPI = 144


def digraph(name: str, **attributes: str) -> graphviz.Digraph:
    return graphviz.Digraph(
        name,
        graph_attr={"fontname": FONT, "fontsize": "12", "fontcolor": INK, "pad": "0.12", **attributes},
        node_attr={"fontname": FONT, "fontsize": "13", "fontcolor": INK, "shape": "plain", "color": INK},
        edge_attr={"fontname": FONT, "fontsize": "11", "fontcolor": MUTED, "arrowsize": "0.55", "color": MUTED},
    )


def fill(node: Node) -> str:
    """The colour of a node's box."""
    return HEAD if node.is_head else MLP if node.is_component or node.is_part else END


def port_label(port: str) -> str:
    """A main input has no name in the notation, but needs one where it is drawn beside another port."""
    return port or "in"


def port_key(ports: Iterable[str]) -> str:
    """What the letters mean, of the ports that a picture has."""
    drawn = set(ports)
    named = [f"{port}: {noun}" for port, noun in PORTS.items() if port in drawn]
    return f"Entered by {', '.join(named)}." if named else ""


def escaped(text: str) -> str:
    """Graphviz reads entities, and then backslash escapes such as \\N, even inside an HTML-like label.

    Its XML parser also holds back a closing bracket, in case it begins "]]>", and so loses a label that is only that.
    """
    return html.escape(visible(text.replace("\xa0", " "))).replace("\\", "\\\\").replace("]", "&#93;")


def small(text: str, size: int = 10, colour: str = MUTED) -> str:
    return f'<FONT POINT-SIZE="{size}" COLOR="{colour}">{escaped(text) or " "}</FONT>'


def cell(content: str, **attributes: object) -> str:
    return "<TD" + "".join(f' {key.upper()}="{value}"' for key, value in attributes.items()) + f">{content}</TD>"


def table(rows: Iterable[Iterable[str]], **attributes: object) -> str:
    settings = {"border": 0, "cellborder": 0, "cellspacing": 0, "cellpadding": 1, **attributes}
    opening = "".join(f' {key.upper()}="{value}"' for key, value in settings.items())
    return f"<TABLE{opening}>" + "".join(f"<TR>{''.join(row)}</TR>" for row in rows) + "</TABLE>"


def caption(lines: Iterable[str], *legend: str, width: int = 66) -> str:
    """A graph's label: lines of plain text, folded, and then rows of markup."""
    folded = [part for line in lines for part in textwrap.wrap(line, width, max_lines=4, placeholder=" …")]
    rows = [[cell(escaped(line))] for line in folded] + [[cell(row)] for row in legend]
    return f"<{table([[cell(' ', height=6)], *rows])}>"


def centred(cells: list[str]) -> str:
    """One row. Graphviz shares spare width among all cells, so empty ones at the ends take most of it."""
    spare = [cell("")] * 12
    return table([[*spare, *cells, *spare]], cellspacing=2, cellpadding=0)


def swatch(colour: str, dashed: bool = False) -> str:
    bars = [cell("", bgcolor=colour, width=7 if dashed else 25, height=4, fixedsize="TRUE")] * (3 if dashed else 1)
    return cell(table([bars], cellspacing=2, cellpadding=0, fixedsize="TRUE", width=30, height=8))
