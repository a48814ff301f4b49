"""The explanation's figure in the forms that the page chooses among, and the colours of its two themes."""

import re

from pathalg.analyses.explanation.figure import figure
from pathalg.analyses.explanation.result import Explanation
from pathalg.rendering import style
from pathalg.rendering.graphviz_files import laid_out

TALL, WIDE = 600, 420  # points: beyond these, a laptop or a phone may need another form

# Each colour of the pictures, with what takes its place in the dark.
THEME = {
    "paper": (style.HEAD, "#0f1318"),
    "ink": (style.INK, "#e6eaee"),
    "muted": (style.MUTED, "#a4adb7"),
    "line": (style.FAINT, "#434b55"),
    "wash": (style.BAND, "#191f26"),
    "grey": (style.MLP, "#262d36"),
    "input": (style.END, "#3d3512"),
    "raises": (style.POSITIVE, "#6cb6f5"),
    "raises-fill": (style.RAISES, "#14304a"),
    "lowers": (style.NEGATIVE, "#f0962e"),
    "lowers-text": (style.NEGATIVE_TEXT, "#f5ad5c"),
    "lowers-fill": (style.LOWERS, "#43290c"),
    "attention": ("#b796e3", "#6b46a3"),
    **{f"name-{i}": (light, f"color-mix(in srgb, {light} 28%, #0f1318)") for i, light in enumerate(style.GROUPS)},
}


def theme_style() -> str:
    """Pictures keep their light colours as attributes, which is how they are saved. These rules show them themed."""
    variables = "".join(f"--{name}: light-dark({light}, {dark}); " for name, (light, dark) in THEME.items())
    rules = (
        f'#stage [{paint}="{light}"] {{ {paint}: var(--{name}); }}'
        for name, (light, _) in THEME.items()
        for paint in ("fill", "stroke")
    )
    return "\n".join([f":root {{ {variables}}}", *rules])


def figure_forms(explanation: Explanation) -> list[str]:
    """As SVG, the best first: whole, then with no notes, then in one column."""
    whole = _svg(explanation)
    size = re.search(r'viewBox="\S+ \S+ (\S+) (\S+)"', whole)
    assert size is not None
    is_wide, is_tall = float(size[1]) > WIDE, float(size[2]) > TALL
    shorter = [_svg(explanation, notes=False)] if is_tall or is_wide else []
    return [whole, *shorter, *([_svg(explanation, one_column=True)] if is_wide else [])]


def _svg(explanation: Explanation, notes: bool = True, one_column: bool = False) -> str:
    text = laid_out(figure(explanation, False, notes=notes, one_column=one_column), "svg").decode()
    text = re.sub(r"<!--.*?-->|<title>.*?</title>|\n(?=<)", "", text[text.index("<svg") :])
    return text.replace('fill="white" stroke=', f'fill="{style.HEAD}" stroke=')
