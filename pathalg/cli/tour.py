"""The commands that need nothing but the package: the bundled models, and a demonstration on one."""

from typing import Annotated, Any

from typer import Option

import pathalg as pa
from pathalg.analyses.explanation.result import Explanation
from pathalg.analyses.result import SCHEMA, dumps
from pathalg.cli.options import Json
from pathalg.loading.source import BUNDLED
from pathalg.rendering.table import Table
from pathalg.rendering.views import chosen_view
from pathalg.text import wrapped

QUESTION: dict[str, Any] = {
    "prompt": "She saw the green ship. It was a green",
    "baseline": "She saw the small ship. It was a green",
    "target": " ship",
}


def models(json: Json = False) -> None:
    """List the models that ship with the package."""
    loaded = {name: pa.load(name) for name in BUNDLED}
    rows = [{"name": n, "layers": m.n_layers, "heads": m.n_heads, "about": BUNDLED[n]} for n, m in loaded.items()]
    below = ["MODEL may also be a hub name such as gpt2, a folder, or a shape such as 2x4."]
    print(dumps({"schema": SCHEMA, "models": rows}) if json else Table([], rows, below).text())


def demo(
    draw: Annotated[str, Option(metavar="FILE", help="Where to draw the circuit.")] = "demo.svg", json: Json = False
) -> None:
    """Find the induction circuit of a bundled model, with no download."""
    from pathalg.symbolic.expansion import Expansion

    def say(text: str, result: object = None) -> None:
        if not json:
            print(wrapped([text]), *([] if result is None else [result]), sep="\n\n", end="\n\n", flush=True)

    chosen_view(Explanation.views, None, draw)
    model = pa.load("two-layer")
    say(
        "1. A transformer is a sum over its paths (pathalg expand two-layer).",
        Expansion(pa.expand(model), 3).text(),
    )
    run = pa.trace(model, **QUESTION)
    ranking = pa.rank(run, top=6, positions=True, prove=True)
    say("2. Why does it predict ship again? Rank the paths against a baseline (pathalg rank).", ranking)
    explanation = pa.explain(run)
    pa.render(explanation, draw)
    say(f"3. Gather all the paths into a few groups of heads (pathalg explain). They are drawn in {draw}.", explanation)
    if json:
        print(dumps(explanation.to_dict()))
