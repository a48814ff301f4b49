"""Path patching: the real model, with one input on the paths of a set and another on the rest."""

from __future__ import annotations

from dataclasses import replace
from typing import overload

from torch import Tensor

from pathalg.analyses.patching.continuation import continuations
from pathalg.analyses.patching.each import SLOT, for_each
from pathalg.analyses.patching.experiments import conduct, experiment, patchable
from pathalg.analyses.patching.results import Patch, PatchedSet, Sweep
from pathalg.arguments import choose, flag, real, whole_number
from pathalg.engine.measures import PATCH_MEASURES, MeasureLike, NoGradientError, measure_from
from pathalg.engine.replacements import REPLACEMENTS, Replacement, Scaled
from pathalg.engine.run import Run, checked_run
from pathalg.engine.transitions import Binding
from pathalg.errors import PathalgError
from pathalg.isolation import plain_torch
from pathalg.layers.transformer import logits
from pathalg.paths.selection import Paths, PathSet
from pathalg.types import Record

PREDICTIONS = 5  # listed before and after
LONGEST_TEXT = 10_000  # tokens


@overload
def patch(
    run: Run,
    paths: Paths | None = None,
    *,
    restore: bool = ...,
    measure: MeasureLike | None = ...,
    replacement: str | None = ...,
    scale: float | None = ...,
    generate: int | None = ...,
) -> Patch: ...


@overload
def patch(
    run: Run,
    paths: Paths | None = None,
    *,
    each: str,
    restore: bool = ...,
    measure: MeasureLike | None = ...,
    replacement: str | None = ...,
    scale: float | None = ...,
) -> Sweep: ...


@plain_torch()
def patch(
    run: Run,
    paths: Paths | None = None,
    *,
    each: str | None = None,
    restore: bool = False,
    measure: MeasureLike | None = None,
    replacement: str | None = None,
    scale: float | None = None,
    generate: int | None = None,
) -> Patch | Sweep:
    """Run the real model with the baseline's input on a set of paths, and the prompt's input on all others.

    Args:
        run: What `pathalg.trace` gave.
        paths: The set: a pattern such as "through 9.9", a path, a `PathSet`, a route, or a list of these. The default
            is all paths.
        each: Patch many times. A word such as "head" or "mlp" puts each of those in turn in place of the {} in the
            pattern, and "position" patches each layer at each position.
        restore: Whether to swap the two, so that only the set gets the prompt's input.
        measure: What to read from the output: "logit", "centred", "logprob", "prob", "kl", or a function as for
            `trace`, which needs no gradient here. The default is the run's own.
        replacement: What the set gets: the "baseline" input, or the "mean" or "zero" in place of what its components
            write. The last two need no baseline. The default is the baseline, or for a scale with none, zero.
        scale: Give the set replacement + scale · (prompt − replacement). So 0 is an ordinary patch, 1 changes nothing,
            and 2 amplifies.
        generate: Also continue the first prompt by up to this many top tokens, without the patch and with it.

    Returns:
        A `Patch`, whose `effect` is the change in the measure. With `each`, a `Sweep` of them.

    Example:
        >>> text = "She saw the {} ship. It was a green"
        >>> run = pa.trace("two-layer", text.format("green"), " ship", baseline=text.format("small"))
        >>> round(pa.patch(run, "through 0.7").effect, 2)
        -0.97
        >>> round(pa.patch(run, "... {} 1.5:k", each="head").patches["0.7"].effect, 1)
        -0.7
    """
    run = checked_run(run)
    restore, feed = flag("restore", restore), _replacement(replacement, scale, run.has_baseline)
    count = None if generate is None else whole_number("generate", generate, 1, LONGEST_TEXT)
    if count is not None and each is not None:
        raise PathalgError("--generate writes a text for one patch, and --each makes many: leave one out")
    measured = run.measure if measure is None else measure_from(measure, PATCH_MEASURES)
    if measured.scores_answers and not run.question.target:
        raise PathalgError(f"the {measured.words} needs a target, and this run has none: give one to trace")
    measured.check(run.rows)
    question = run.question.under_contrast() if run.has_baseline else run.question
    run = patchable(run, feed)
    if each is None:
        if isinstance(paths, str) and SLOT in paths:
            raise PathalgError(f"the pattern has {SLOT}: say what to put there, as in --each head")
        sets, layout = {"": run.select(paths)}, None
    else:
        sets, layout = for_each(run, paths, each, everywhere=not feed.needs_baseline)
    crossing = {name: run.select(f"through {chosen.pattern}") for name, chosen in sets.items() if _is_bare_step(chosen)}
    # A bare step often has no path from a token that differs, and its result says what to make of that.
    binding = run.bind(sets[""], by_tokens=feed.needs_baseline and not crossing) if each is None else None
    experiments = [experiment(run, chosen, feed, binding) for chosen in sets.values()]
    experiments += [experiment(run, chosen, feed) for chosen in crossing.values()]
    outcome = conduct(run, [replace(one, restore=restore) for one in experiments], measured, feed)
    unpatched = outcome.replaced if restore else outcome.clean
    through = dict(zip(crossing, (outcome.patched[len(sets) :] - unpatched).mean(1).tolist(), strict=True))
    quantity = measured.quantity(run.question.target, run.question.versus)
    results = {
        name: PatchedSet(chosen.pattern, patched, through.get(name))
        for (name, chosen), patched in zip(sets.items(), outcome.patched[: len(sets)].tolist(), strict=True)
    }
    sweep = Sweep(
        question=replace(question, measure=measured.name, quantity=quantity, notes=question.notes + feed.notes(run)),
        pattern=paths if isinstance(paths, str) and SLOT in paths else run.select(paths).pattern,
        restore=restore,
        replacement=feed.name,
        scale=feed.scale if isinstance(feed, Scaled) else None,
        replacement_words=feed.words,
        clean_by_row=outcome.clean.tolist(),
        baseline_by_row=outcome.replaced.tolist(),
        sets=results,
        map=layout,
    )
    if each is not None:
        return sweep
    comparable = measured is run.measure and feed.needs_baseline
    contrast = _contrast(run, sets[""], binding) if comparable else None
    generated = None if count is None else continuations(run, sets[""], feed, restore, count)
    predictions = _predictions(run, outcome.first_row)
    return replace(sweep.patches[""], contrast=contrast, predictions=predictions, generated=generated)


def _is_bare_step(paths: PathSet) -> bool:
    """Whether a pattern is one word that names steps, such as `9.9` or `m3,m4`. That means only the paths with no other
    step, though someone who patches it may well mean all the paths that cross it."""
    pattern = paths.parsed
    if pattern is None or pattern.has_clauses or len(pattern.words) > 1:
        return False
    (word,) = pattern.words
    return word.is_plain and all(name.kind == "f" or paths.graph.shape.of(name.kind) for name in word.names)


def _replacement(name: object, scale: object, has_baseline: bool) -> Replacement:
    default = "baseline" if has_baseline or scale is None else "zero"
    replacement = REPLACEMENTS[choose("replacement", default if name is None else name, list(REPLACEMENTS))]()
    return replacement if scale is None else Scaled(replacement, real("the scale", scale, -1e6, 1e6))


def _contrast(run: Run, paths: PathSet, binding: Binding | None) -> float | None:
    try:
        return float(run.values(paths, binding).mean())
    except NoGradientError:
        return None


def _predictions(run: Run, streams: Tensor) -> dict[str, list[Record]]:
    weights = run.executor.weights
    best = (
        logits(weights.network, streams.to(weights.device)).softmax(-1).topk(min(PREDICTIONS, weights.network.d_vocab))
    )
    return {
        when: [{"token": t, "id": i, "probability": p} for t, i, p in zip(run.model.tokens(ids), ids, ps, strict=True)]
        for when, ids, ps in zip(("before", "after"), best.indices.tolist(), best.values.tolist(), strict=True)
    }
