"""The commands that explain an effect, and read what its parts say."""

import dataclasses
from dataclasses import dataclass
from typing import Annotated

from typer import Argument, Option

import pathalg as pa
from pathalg.analyses.explanation.result import GROUPS, ROUTES
from pathalg.cli.options import (
    Featured,
    Output,
    PatternArgument,
    Places,
    PromptOptions,
    Prove,
    QuestionOptions,
    SplitOption,
    Top,
    option,
    parse_groups,
    switch,
)
from pathalg.errors import PathalgError
from pathalg.loading.load import is_on_hub
from pathalg.questions.tables.cells import parse_ids


def explain(
    source: Featured,
    question: QuestionOptions,
    groups: Annotated[int, Option(metavar="N", help="How many groups to find, at most.")] = GROUPS,
    top: Annotated[int, Option(metavar="K", help="How many routes to list.")] = ROUTES,
    name: Annotated[
        list[str] | None, option("GROUP=HEADS", "Your own groups in place of found ones, as in 'movers=9.6,9.9'.")
    ] = None,
    check: Annotated[
        bool, switch("--check", "Patch each listed route in the real model, as the groups always are.")
    ] = False,
    split: SplitOption = None,
    details: Annotated[
        bool, switch("--details", "Also print the key, both patches of each group, the formula and the patterns.")
    ] = False,
    latex: Annotated[bool, switch("--latex", "Print only the sum of the routes, as LaTeX.")] = False,
    *,
    output: Output,
) -> None:
    """Explain an effect by a few groups of heads and MLPs.

    The effect is the change in the answer's score from a baseline to the prompt. With no --baseline, some are found.
    A route is all the paths that cross each of some groups and no other, and routes add up to the effect exactly.
    Views: groups, waterfall.
    """
    output.prepare("explanation")
    if latex and output.json:
        raise PathalgError("--latex and --json both say what to print: give one, and --save FILE.json for the figures")
    names = parse_groups(name) or None
    found = pa.explain(question.trace(source.load()), groups=groups, top=top, names=names, check=check, split=split)
    output.show(found, text=found.latex() if latex else found.details() if details and not output.json else None)


def cues(source: Featured, *, question: QuestionOptions, output: Output) -> None:
    """List the words that an answer rests on, and swaps that change it.

    The swaps are baselines. Any other command finds the same ones with --cue auto, or with --cue and a word.
    """
    output.prepare("cues")
    output.show(pa.cues(question.trace(source.load())))


def nodes(
    source: Featured,
    pattern: PatternArgument = None,
    *,
    question: QuestionOptions,
    top: Annotated[int | None, option("K", "How many to list. Default: 20, and in JSON and CSV all.")] = None,
    places: Places,
    split: SplitOption = None,
    only: Annotated[str | None, option("WORD", "List only these nodes: 9.9, mlp, or m8._ for its neurons.")] = None,
    output: Output,
) -> None:
    """Add up the paths through each head, port and MLP.

    A port is the input that a head is entered by: q, k or v. Views: map, heads, positions, bars.
    """
    output.prepare("nodes")
    if output.view == "positions" and not places.how:
        raise PathalgError("this map needs nodes with positions: give --positions")
    output.show(
        pa.nodes(question.trace(source.load(), pattern), pattern, top, positions=places.how, split=split, only=only)
    )


def decode(
    source: Featured, pattern: PatternArgument = None, *, question: QuestionOptions, top: Top = 10, output: Output
) -> None:
    """List the tokens that a set of paths raises and lowers."""
    output.prepare("decoded")
    output.show(pa.decode(question.trace(source.load(), pattern), pattern, top))


def neuron(
    source: Featured,
    unit: Annotated[str, Argument(help="A neuron such as m10.2326, or a feature such as f6.47.")],
    prompt: PromptOptions,
    baseline: Annotated[str | None, option("TEXT", "A second input, to show its activations too.")] = None,
    baseline_ids: Annotated[str | None, option("IDS", "The same, as token ids.")] = None,
    text: Annotated[str | None, option("FILE", "A text file in which to find its top contexts.")] = None,
    top: Top = 10,
    *,
    output: Output,
) -> None:
    """Show where a neuron or feature fires, and which tokens it raises."""
    output.prepare("neuron")
    other = None if baseline_ids is None else parse_ids(baseline_ids, "--baseline-ids")
    given = prompt.keywords()
    output.show(pa.neuron(source.load(), unit, **given, baseline=baseline, baseline_ids=other, text=text, top=top))


ALTERNATIVES = (
    {"prompt", "ids", "data"},
    {"baseline", "baseline_ids", "mask", "cue", "baseline_embedding"},
    {"target", "target_id", "generate"},
    {"versus", "versus_id"},
)


@dataclass
class Second:
    with_model: Annotated[str | None, option("MODEL", "The second run's model.")] = None
    with_revision: Annotated[str | None, option("REV", "The second run's hub branch, tag or commit.")] = None
    with_prompt: Annotated[str | None, option("TEXT", "The second run's prompt.")] = None
    with_baseline: Annotated[list[str] | None, option("TEXT", "The second run's baseline.")] = None
    with_mask: Annotated[str | None, option("TEXT", "The second run's text to mask.")] = None
    with_target: Annotated[list[str] | None, option("TOKEN", "The second run's target.")] = None
    with_versus: Annotated[list[str] | None, option("TOKEN", "The second run's versus.")] = None
    with_data: Annotated[str | None, option("FILE", "The second run's rows.")] = None


def compare(
    source: Featured,
    pattern: PatternArgument = None,
    *,
    question: QuestionOptions,
    second: Second,
    top: Top = 20,
    places: Places,
    prove: Prove = False,
    split: SplitOption = None,
    output: Output,
) -> None:
    """Rank the paths of two prompts or models, and value each in both.

    The second run is the same as the first, except for what the --with options change.
    Models of different shapes are each explained, and their groups are matched by place, port and sign.
    """
    output.prepare("comparison")
    changes = {name.removeprefix("with_"): value for name, value in vars(second).items() if value}
    if not changes:
        raise PathalgError("the second run is the same as the first: say how it differs, as in --with-prompt")
    if second.with_revision and not is_on_hub(second.with_model or source.model):
        raise PathalgError(
            "--with-revision is for a model on the hub: give its hub name, or the other checkpoint as --with-model"
        )
    model = other = source.load()
    if second.with_model or second.with_revision:
        name, revision = changes.pop("model", source.model), changes.pop("revision", None)
        other = dataclasses.replace(source, model=name, revision=revision).load()
    # An option of the second run displaces every other way in which the first gives the same thing.
    displaced = [name for names in ALTERNATIVES if changes.keys() & names for name in names]
    if second.with_data and not question.data:
        displaced = [name for names in ALTERNATIVES for name in names]
    changes = dict.fromkeys(displaced) | {"column": question.column if not second.with_prompt else None} | changes
    first = dataclasses.replace(question, column=None) if second.with_data and not question.data else question
    runs = first.trace(model, pattern), dataclasses.replace(question, **changes).trace(other, pattern)
    output.show(pa.compare(*runs, pattern, top, positions=places.how, prove=prove, split=split))
