"""The commands that expand, rank, sum, patch and draw paths."""

import dataclasses
import os
from typing import Annotated, Any

from typer import Argument

import pathalg as pa
from pathalg import files
from pathalg.analyses.result import SCHEMA, dumps
from pathalg.arguments import choose
from pathalg.cli import ranks
from pathalg.cli.options import (
    Check,
    Featured,
    FeaturesOption,
    Json,
    NameOptions,
    NoCaption,
    Output,
    PatternArgument,
    Places,
    Prove,
    QuestionOptions,
    RuleOption,
    Source,
    SplitOption,
    Top,
    WeightOptions,
    option,
    parse_groups,
    switch,
)
from pathalg.errors import PathalgError
from pathalg.paths.circuit_file import is_circuit_file


def expand(
    source: Source,
    pattern: PatternArgument = None,
    rule: RuleOption = None,
    features: FeaturesOption = None,
    split: SplitOption = None,
    count: Annotated[bool, switch("--count", "Print only the number of paths.")] = False,
    limit: Annotated[int | None, option("N", "How many terms to list. Default: all of up to 200, else 10.")] = None,
    format: Annotated[str, option("NAME", "How to print: text, latex or json.")] = "text",
    json: Json = False,
    draw: Annotated[str | None, option("FILE", "Draw the terms side by side.")] = None,
    no_caption: NoCaption = False,
) -> None:
    """Print a model as a sum of symbolic terms, one for each path.

    This needs no weights.
    """
    format = "json" if json else choose("format", format, ("text", "latex", "json"))
    paths = pa.expand(source.load(features=features or None), pattern, rule=rule, split=split)
    if draw is not None:
        pa.render(paths, draw, view="expansion", caption=not no_caption)
    if count:
        print(dumps({"schema": SCHEMA, "count": paths.count()}) if format == "json" else paths.count())
        return
    from pathalg.symbolic.expansion import Expansion

    written = Expansion(paths, limit)
    if format == "json":
        print(dumps({"schema": SCHEMA, **written.fields()}))
    else:
        print(written.latex() if format == "latex" else written.text())


def rank(
    source: Featured,
    pattern: PatternArgument = None,
    *,
    question: QuestionOptions,
    top: Top = 20,
    places: Places,
    split: SplitOption = None,
    prove: Prove = False,
    check: Check = False,
    output: Output,
    names: NameOptions,
) -> None:
    """List the paths with the largest values.

    A path's value is its exact share of the output, not the effect of patching it. Views: circuit, waterfall.
    """
    output.prepare("ranking")
    model = source.load()
    groups, run = names.of(model), question.trace(model, pattern)
    output.show(pa.rank(run, pattern, top, positions=places.how, split=split, prove=prove, check=check), groups)


def total(
    source: Featured,
    pattern: PatternArgument = None,
    *,
    question: QuestionOptions,
    by: Annotated[
        str | None,
        option(
            "WHAT",
            "Group by order (heads crossed), source, last (step), token (where a path starts), answer (the target's "
            "token that it ends at) or row.",
        ),
    ] = None,
    output: Output,
) -> None:
    """Add up a set of paths, exactly, however many there are."""
    from pathalg.analyses.sums import summed

    output.prepare("sum")
    output.show(summed(question.trace(source.load(), pattern), pattern, by))


def patch(
    source: Featured,
    pattern: PatternArgument = None,
    *,
    question: QuestionOptions,
    restore: Annotated[bool, switch("--restore", "Give the set the prompt, and all other paths the baseline.")] = False,
    replacement: Annotated[
        str | None,
        option("NAME", "What the set gets: the baseline's input, or mean or zero for what its components write."),
    ] = None,
    scale: Annotated[
        float | None,
        option("S", "Scale the set about the replacement, or with no baseline about zero: 0 patches, and 2 amplifies."),
    ] = None,
    each: Annotated[
        str | None, option("WORD", "Patch many times: each head, say, in place of the pattern's {}; or each position.")
    ] = None,
    output: Output,
) -> None:
    """Run the real model with the baseline's input on a set of paths.

    All other paths keep the prompt's input. The effect is how far the answer's score moves. Here --generate N
    prints the next N tokens that the model writes, without the patch and with it.
    """
    from pathalg.engine.measures import MEASURES, PATCH_MEASURES  # which need torch

    output.prepare("patch" if each is None else "sweep")
    if not question.may_have_baseline and (replacement == "baseline" or (replacement is None and scale is None)):
        raise PathalgError(
            "patching needs a baseline to take inputs from: give one (--baseline), or use --replacement zero or mean"
        )
    # Any measure can be patched. It is traced too if paths can add up to it, so that their sum is shown.
    measure = None if question.measure is None else choose("measure", question.measure, list(PATCH_MEASURES))
    traced = dataclasses.replace(question, measure=measure if measure in MEASURES else None, generate=None)
    run = traced.trace(source.load())
    settings: dict[str, Any] = {"restore": restore, "measure": measure, "replacement": replacement, "scale": scale}
    settings |= {"each": each, "generate": question.generate}
    output.show(pa.patch(run, pattern, **settings))


def verify(
    source: Featured,
    claim: Annotated[
        str | None,
        Argument(help="Heads, as in 9.6,9.9; a pattern; or a .json file of groups, an explanation or a circuit."),
    ] = None,
    *,
    question: QuestionOptions,
    name: Annotated[
        list[str] | None, option("GROUP=HEADS", "Give the claim as named groups, as in 'name mover=9.6,9.9'.")
    ] = None,
    random: Annotated[int, option("N", "How many random sets to compare it with. Default: 10.")] = 10,
    latex: Annotated[bool, switch("--latex", "Print the table as LaTeX.")] = False,
    output: Output,
) -> None:
    """Test whether some heads or paths are enough for an effect, and are needed.

    A list of heads means the paths that use no other head. Test on rows that the claim was not found on.
    """
    output.prepare("verification")
    if (claim is None) == (not name):
        raise PathalgError("give one claim: heads such as 9.6,9.9, a pattern or a file, or else groups with --name")
    if latex and output.json:
        raise PathalgError("--latex and --json are two ways to print: leave one out")
    groups = parse_groups(name)
    result = pa.verify(question.trace(source.load()), groups if claim is None else claim, random=random)
    output.show(result, text=result.latex() if latex else None)


def circuit(
    source: WeightOptions,
    question: QuestionOptions,
    edges: Annotated[
        int | None, option("N", "Keep the top N edges, but for those on no whole path. Default: 50.")
    ] = None,
    paths: Annotated[int | None, option("N", "Keep the top N paths instead.")] = None,
    faithfulness: Annotated[
        bool, switch("--faithfulness", "Test circuits of ten sizes, and give the share of the effect that each keeps.")
    ] = False,
    refine: Annotated[bool, switch("--refine", "Try refined scores too, and keep the more faithful circuit.")] = False,
    *,
    output: Output,
    names: NameOptions,
) -> None:
    """Choose a circuit of edges, and test it by patching.

    An edge joins one component's output to a later one's input, and its score is the sum of the paths over it.
    --save FILE.json writes the graph format of EAP-IG and MIB, or with --faithfulness, the curve.
    """
    output.prepare("faithfulness" if faithfulness else "circuit")
    if faithfulness and (edges or paths):
        raise PathalgError("--faithfulness tries ten sizes of its own: leave out --edges and --paths")
    model = source.load()
    groups = names.of(model)
    run = question.trace(model)
    if faithfulness:
        from pathalg.analyses.circuits.circuit import best_curve

        output.show(best_curve(run, refine), groups)
    else:
        output.show(pa.circuit(run, edges=edges, paths=paths, refine=refine), groups)


def render(
    source: Source,
    pattern: PatternArgument = None,
    *,
    file: Annotated[str, option("FILE", "Where to draw: .svg, .png, .pdf or .dot.", "--output", "-o")],
    rule: RuleOption = None,
    view: Annotated[
        str | None, option("NAME", "architecture or expansion; for a saved result, a view of its command.")
    ] = None,
    no_caption: NoCaption = False,
    names: NameOptions,
) -> None:
    """Draw a model with a set of paths lit, or a saved result.

    In place of MODEL, give any result that was saved as .json. It needs no model.
    """
    if source.model.lower().endswith(".json") and not os.path.isdir(source.model):
        if pattern or rule:
            raise PathalgError("a saved result is drawn as it is: leave out the pattern and the rule")
        pa.render(source.model, file, view=view, names=names.of(None), caption=not no_caption)
    elif names.name or names.label_heads:
        raise PathalgError("heads are named in circuit diagrams: use rank --draw, or render a saved ranking")
    else:
        rule = "contrast" if rule is None and is_circuit_file(pattern) else rule
        pa.render(pa.expand(source.load(), pattern, rule=rule), file, view=view, caption=not no_caption)


def report(
    source: Featured,
    pattern: PatternArgument = None,
    *,
    question: QuestionOptions,
    file: Annotated[str, option("FILE", "The page to write. Default: report.html.", "--output", "-o")] = "report.html",
    top: Top = 40,
    places: Places,
    split: SplitOption = None,
    prove: Prove = False,
    check: Check = False,
    groups: Annotated[int | None, option("N", "How many groups to find, at most.")] = None,
    names: NameOptions,
) -> None:
    """Write one HTML page in which to explore the result."""
    from pathalg.analyses.report.account import Request
    from pathalg.analyses.report.calls import Shell
    from pathalg.analyses.report.document import write_page

    files.check_output(file, ("html",))
    model = source.load()
    request = Request(pattern, top, places.how, prove, check, names.of(model), split, groups)
    write_page(question.trace(model, pattern), file, request, Shell(source.model, _typed(source) | _typed(question)))
    if ranks.leads():
        print(f"Wrote {file}: open it in a browser.")


def _typed(options: Any) -> dict[str, Any]:
    """Those of a group that were not left to their defaults, so that the page can give whole commands."""
    given = ((field, getattr(options, field.name)) for field in dataclasses.fields(options))
    return {
        f.name: value for f, value in given if f.default is not dataclasses.MISSING and value not in (f.default, [])
    }
