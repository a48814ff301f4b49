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
    """As SVG, the best first: whole, then with no notes, and until one suits a phone, each of those in one column."""
    forms = [_svg(explanation)]
    width, height = _size(forms[0])
    if width > WIDE or height > TALL:
        forms.append(_svg(explanation, notes=False))
    for notes in (True, False):
        if all(_size(form)[0] > WIDE for form in forms):
            forms.append(_svg(explanation, notes, one_column=True))
    return forms


def _size(svg: str) -> tuple[float, float]:
    ((width, height),) = re.findall(r'viewBox="\S+ \S+ (\S+) (\S+)"', svg.partition(">")[0])
    return float(width), float(height)


def _svg(explanation: Explanation, notes: bool = True, one_column: bool = False) -> str:
    text = laid_out(figure(explanation, False, notes=notes, one_column=one_column), "svg").decode()
    text = re.sub(r"<!--.*?-->|<title>.*?</title>|\n(?=<)", "", text[text.index("<svg") :])
    return text.replace('fill="white" stroke=', f'fill="{style.HEAD}" stroke=')
