"""Build the Python and command references from the docstrings and from --help, into docs/generated/."""

import dataclasses
import inspect
import re
import textwrap
from collections import Counter
from functools import cached_property
from pathlib import Path

import typer

import pathalg as pa
from pathalg.analyses.attention import Attention
from pathalg.analyses.bigrams import Bigrams
from pathalg.analyses.circuits.circuit import Circuit
from pathalg.analyses.circuits.faithfulness import Faithfulness
from pathalg.analyses.circuits.summary import CircuitSummary
from pathalg.analyses.comparison import Comparison
from pathalg.analyses.composition import Composition
from pathalg.analyses.decoding import Decoded
from pathalg.analyses.explanation.matching import GroupComparison
from pathalg.analyses.explanation.result import Explanation, Group, Route
from pathalg.analyses.factored import FactoredMatrix
from pathalg.analyses.heads import Heads
from pathalg.analyses.neuron import Neuron
from pathalg.analyses.nodes import Nodes
from pathalg.analyses.orders import Orders
from pathalg.analyses.patching.results import Patch, Sweep
from pathalg.analyses.ranking import Ranked, Ranking
from pathalg.analyses.report.document import Page
from pathalg.analyses.result import Result
from pathalg.analyses.scores import Scores
from pathalg.analyses.sums import Sum
from pathalg.analyses.trigrams import Trigrams
from pathalg.analyses.verification.result import Verification
from pathalg.cli.main import app
from pathalg.model.nodes import Path as ModelPath

CLASSES = [
    *(pa.Model, pa.PathSet, ModelPath, pa.Run, Explanation, Group, Route, Nodes, Ranking, Ranked, Sum, Patch, Sweep),
    *(
        Decoded,
        Comparison,
        GroupComparison,
        Circuit,
        CircuitSummary,
        Faithfulness,
        Neuron,
        FactoredMatrix,
        Bigrams,
        Trigrams,
        Heads,
    ),
    *(Composition, Scores, Orders, Attention, Page, Verification),
]
WRITTEN_BY = "<!-- Written by docs/rebuild.py. Change the {}, and run that. -->"


def sections(documented):
    """A docstring's summary, result and example as text, and its parameters and attributes as dicts."""
    summary, *rest = re.split(
        r"^(Args|Attributes|Returns|Example):\n", inspect.cleandoc(documented.__doc__ or ""), flags=re.M
    )
    found = {"Args": "", "Attributes": "", "Returns": "", "Example": ""}
    found |= {title: textwrap.dedent(body).strip() for title, body in zip(rest[::2], rest[1::2], strict=True)}
    for title in ("Args", "Attributes"):
        entries = re.findall(r"^(\w+): (.*(?:\n +.*)*)", found[title], re.M)
        found[title] = {name: " ".join(text.split()) for name, text in entries}
    return found | {"Summary": summary.strip()}


def members(kind):
    """Each public attribute and method of a class, with its description, which for a field may be missing."""
    fields = [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    described = {name: text for base in kind.__mro__[::-1] for name, text in sections(base)["Attributes"].items()}
    found = {name: described.get(name, "") for name in [*sections(kind)["Attributes"], *fields]}
    for name in dict.fromkeys([*vars(kind), *dir(kind)]):
        if name not in found and is_documented(getattr(kind, name)):
            found[name] = sections(getattr(kind, name))["Summary"]
    return {name: text for name, text in found.items() if not name.startswith("_")}


def is_documented(member):
    """A method is public if its docstring describes its parameters. The others are for the package's own use."""
    if isinstance(member, property | cached_property):
        return bool(member.__doc__)
    if not (inspect.isfunction(member) or inspect.ismethod(member)) or not member.__doc__:
        return False
    return bool(sections(member)["Args"]) or set(inspect.signature(member).parameters) <= {"self"}


def table(titles, rows):
    lines = [titles, ["---"] * len(titles), *rows]
    return "\n".join("| " + " | ".join(" ".join(c.split()).replace("|", r"\|") for c in line) + " |" for line in lines)


def function_entry(name, function, level):
    described, parameters = sections(function), inspect.signature(function).parameters
    defaults = {key: "" if p.default is p.empty else f"`{p.default!r}`" for key, p in parameters.items()}
    rows = [[f"`{key}`", defaults[key], text] for key, text in described["Args"].items()]
    return [
        f"{'#' * level} `{name}`",
        described["Summary"],
        table(["Parameter", "Default", "Meaning"], rows),
        described["Returns"] and f"**Result.** {described['Returns']}",
        described["Example"] and f"```pycon\n{described['Example']}\n```",
    ]


def class_entry(kind):
    shared = {*dir(Result), *(dir(pa.PathSet) if kind is Circuit else ())} - set(vars(kind))
    rows, methods = [], []
    for name, text in members(kind).items():
        member = getattr(kind, name, None)
        if name not in shared:
            rows.append([f"`{name}{'()' * inspect.isfunction(member)}`", text])
            if inspect.isfunction(member) and sections(member)["Args"]:
                methods += function_entry(f"{kind.__name__}.{name}", member, 4)
    return [f"### `{kind.__name__}`", sections(kind)["Summary"], table(["Attribute", "Meaning"], rows), *methods]


def python_page():
    functions = [name for name in pa.__all__ if inspect.isfunction(getattr(pa, name))]
    return [
        "# Python reference",
        WRITTEN_BY.format("docstrings"),
        "The examples follow `import pathalg as pa`. All results share [a few methods](../reference.md#results).",
        " · ".join(f"[{name}](#{name})" for name in functions),
        "## Functions",
        *(part for name in functions for part in function_entry(name, getattr(pa, name), 3)),
        "## Objects and results",
        *(part for kind in CLASSES for part in class_entry(kind)),
    ]


def flag_row(parameter):
    if parameter.param_type_name == "argument":
        return f"`{parameter.name.upper()}`", "", parameter.help
    names = ", ".join(f"`{name}`" for name in parameter.opts + parameter.secondary_opts)
    default = "" if parameter.default is None or parameter.is_flag else f"`{parameter.default}`"
    return names + ("" if parameter.is_flag else f" {parameter.metavar}"), default, parameter.help


def commands_page():
    """A flag that many commands share is described once."""
    commands = typer.main.get_command(app).commands
    rows = {name: [flag_row(parameter) for parameter in command.params] for name, command in commands.items()}
    shared = [row for row, count in Counter(row for own in rows.values() for row in own).items() if count > 4]
    titles = ["Flag", "Default", "Meaning"]
    parts = [
        "# Command reference",
        WRITTEN_BY.format("help texts"),
        "`pathalg COMMAND --help` prints the same, and `pathalg --version` prints the version.",
        " · ".join(f"[{name}](#{name})" for name in commands),
        "## Shared flags",
        table(titles, shared),
    ]
    for name, command in commands.items():
        own, common = [row for row in rows[name] if row not in shared], [row for row in rows[name] if row in shared]
        names = ", ".join(flag for row in common for flag in re.findall("`[^`]+`", row[0]))
        parts += [f"## `{name}`", inspect.cleandoc(command.help), own and table(titles, own)]
        parts.append(names and f"It takes these [shared flags](#shared-flags): {names}.")
    return parts


def build(folder):
    folder.mkdir(exist_ok=True)
    for name, parts in {"python.md": python_page(), "commands.md": commands_page()}.items():
        (folder / name).write_text("\n\n".join(filter(None, parts)) + "\n", encoding="utf-8")


if __name__ == "__main__":
    build(Path(__file__).parent / "generated")
