"""The commands that need nothing but the package: the bundled models, and a demonstration on one."""

from typing import Annotated

from typer import Option

import pathalg as pa
from pathalg.analyses.explanation.result import Explanation
from pathalg.analyses.result import SCHEMA, dumps
from pathalg.cli.options import Json
from pathalg.loading.source import BUNDLED
from pathalg.rendering.table import Table
from pathalg.rendering.views import chosen_view
from pathalg.text import unbroken_quotes, wrapped

PROMPT = "She saw the green ship. It was a green"


def models(json: Json = False) -> None:
    """List the models that ship with the package."""
    loaded = {name: pa.load(name) for name in BUNDLED}
    rows = [{"name": n, "layers": m.n_layers, "heads": m.n_heads, "about": BUNDLED[n]} for n, m in loaded.items()]
    below = ["MODEL may also be a hub name such as gpt2, a folder, or a shape such as 2x4."]
    print(dumps({"schema": SCHEMA, "models": rows}) if json else Table([], rows, below).text())


def demo(
    draw: Annotated[str, Option(metavar="FILE", help="Where to draw the circuit.")] = "demo.svg", json: Json = False
) -> None:
    """Explain a bundled model's answer to one prompt, with no download."""
    from pathalg.symbolic.expansion import Expansion

    def say(text: str, result: str) -> None:
        if not json:
            print(wrapped([text]), result, sep="\n\n", end="\n\n", flush=True)

    chosen_view(Explanation.views, None, draw)
    model = pa.load("two-layer")
    run, command = pa.trace(model, PROMPT), f'$ pathalg explain two-layer --prompt "{PROMPT}"'
    say("1. Why does the model say ship? One prompt is enough.", f"{command}\n{pa.explain(run)}")
    explanation = pa.explain(run, cue="green")
    pa.render(explanation, draw)
    say(
        f"2. That is how it copies the word. The other cue shows how it finds it, and that is drawn in {draw}.",
        f"{command} --cue green\n{wrapped([unbroken_quotes(explanation.summary)])}",
    )
    say(
        "3. The shares are exact, since a transformer is a sum over its paths.",
        f"$ pathalg expand two-layer\n{Expansion(pa.expand(model), 3).text()}",
    )
    if json:
        print(dumps(explanation.to_dict()))
