"""Rebuild the gallery, and its page, by running each entry's command.

python renderings/rebuild.py [NAME ...]
"""

import contextlib
import io
import os
import shlex
import sys
from pathlib import Path
from typing import NamedTuple

from pathalg.cli.main import main as command_line

HERE = Path(__file__).resolve().parent
SHIP = '--prompt "She saw the green ship. It was a green"'
REPEAT = f'{SHIP} --baseline "She saw the small ship. It was a green" --target " ship"'
SHOPS = "When John and Mary went to the shops, {} gave the bag to"
IOI = f'--prompt "{SHOPS.format("John")}" --baseline "{SHOPS.format("Mary")}" --target " Mary" --versus " John"'
ANOTHER_WORD = (
    '--with-prompt "She saw the green house. It was a green" --with-baseline "She saw the small house. It was a green" '
    '--with-target " house"'
)
SIEGE = "The siege lasted from the year 15{} to the year 15"
YEARS = f'--prompt "{SIEGE.format("48")}" --baseline "{SIEGE.format("01")}" --target 60 --versus 30'
GROUPS = (
    '--name "name mover=9.6,9.9,10.0" --name "backup mover=9.7,10.2" --name "negative mover=10.7,11.10" '
    '--name "S-inhibition=7.3,7.9,8.6,8.10" --name "induction=5.5,6.9" --name "duplicate token=3.0"'
)


class Entry(NamedTuple):
    name: str
    about: str
    command: str
    diagram: bool = True

    def arguments(self, file):
        return [*shlex.split(self.command), "-o" if self.command.startswith("render") else "--draw", file]


GALLERY = [
    Entry("explanation", "GPT-2's indirect-object circuit, explained from one pair", f"explain gpt2 {IOI}"),
    Entry("explanation-waterfall", "Its routes, up to the total", f"explain gpt2 {IOI} --view waterfall", False),
    Entry("nodes-heads", "The paths through each head and MLP", f"nodes gpt2 {IOI}", False),
    Entry("nodes-positions", "The same by layer and token", f"nodes gpt2 {IOI} --positions", False),
    Entry("zero-layer", "No layers: the direct path alone", "render zero-layer"),
    Entry("bigrams", "What the direct path predicts", "bigrams zero-layer --top 8", False),
    Entry("one-layer", "One layer of heads", "render one-layer"),
    Entry("trigrams", "One of its heads' skip-trigrams", "trigrams one-layer 0.6", False),
    Entry("eigenvalues", "Which of its heads copy", "heads one-layer --view eigenvalues", False),
    Entry("expansion", "Two layers, term by term", "expand 2x2"),
    Entry("virtual-heads", "The virtual heads through 0.7", "render two-layer '0.7 head'"),
    Entry("composition", "Heads joined by their composition", "composition two-layer --top 12 --label-heads"),
    Entry("scatter", "Finding induction heads from the weights", "heads two-layer --view scatter", False),
    Entry("attention", "An induction head's attention", f"attention two-layer 1.5 {SHIP}", False),
    Entry("scores", "That head's score, as pairs of paths", f"scores two-layer 1.5 {SHIP} --top 8", False),
    Entry("orders", "Loss by path order", "orders two-layer", False),
    Entry("induction", "The induction circuit", f"rank two-layer {REPEAT} --top 6 --positions --label-heads"),
    Entry("induction-explained", "The same in groups, as the demo draws it", f"explain two-layer {REPEAT}"),
    Entry(
        "comparison",
        "Its paths beside those for another word",
        f"compare two-layer {REPEAT} {ANOTHER_WORD} --top 6",
        False,
    ),
    Entry(
        "gpt2-edge", "One edge of GPT-2, with the other layers folded", "render gpt2 '... 8.6 9.9:q' --rule contrast"
    ),
    Entry("gpt2-heads", "GPT-2's heads", "heads gpt2", False),
    Entry("ioi", "GPT-2's indirect-object circuit", f"rank gpt2 {IOI} {GROUPS}"),
    Entry("ioi-positions", "The same over the tokens", f"rank gpt2 {IOI} --top 14 --positions {GROUPS}"),
    Entry("ioi-waterfall", "Its paths, up to the total", f"rank gpt2 {IOI} --top 12 --view waterfall", False),
    Entry(
        "ioi-sweep",
        "Each head patched into the name movers' queries",
        f"patch gpt2 '... {{}} 9.6:q,9.9:q,10.0:q ...' --each head {IOI}",
        False,
    ),
    Entry("ioi-stream", "The residual stream patched by layer and token", f"patch gpt2 {IOI} --each position", False),
    Entry("ioi-faithfulness", "Faithfulness by circuit size", f"circuit gpt2 {IOI} --faithfulness", False),
    Entry(
        "self-repair",
        "How GPT-2 makes up for its name movers",
        "explain gpt2 --prompt 'When John and Mary went to the shops, John gave the bag to' --target ' Mary' "
        "--versus ' John' --baseline-without 9.6,9.9,10.0 --view change",
        False,
    ),
    Entry("neurons", "Greater-than, through single neurons", f"rank gpt2 '... m10._' {YEARS} --split m10 --top 8"),
]


def draw(entry, ending):
    """What the command prints. It runs in this process, so that torch is imported once."""
    sys.argv = ["pathalg", *entry.arguments(f"{entry.name}.{ending}")]
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        try:
            command_line()
        except SystemExit as stop:
            if stop.code:
                raise
    return printed.getvalue()


def main():
    wanted = sys.argv[1:]
    os.chdir(HERE)
    page = ["# Gallery\n\nEach picture is beside the command that made it. `make gallery` rebuilds them all.\n"]
    for entry in GALLERY:
        if entry.name in wanted or not wanted:
            if text := draw(entry, "png"):
                (HERE / f"{entry.name}.txt").write_text(text)
            if entry.diagram:
                draw(entry, "dot")
        command = shlex.join(["pathalg", *entry.arguments(f"{entry.name}.png")])
        printed = f"[What it prints]({entry.name}.txt).\n\n" if (HERE / f"{entry.name}.txt").exists() else ""
        picture = f'<img src="{entry.name}.png" alt="{entry.about}" style="max-width: 560px">'
        page.append(f"## {entry.about}\n\n```sh\n{command}\n```\n\n{printed}{picture}\n")
    (HERE / "README.md").write_text("\n".join(page))


if __name__ == "__main__":
    main()
