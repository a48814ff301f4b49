"""The functions that value, rank, explain, read and test a run's paths."""

from __future__ import annotations

from typing import overload

from pathalg.analyses import comparison, decoding
from pathalg.analyses.explanation import account
from pathalg.analyses.nodes import nodes as through_nodes
from pathalg.engine.measures import MeasureLike
from pathalg.engine.run import Run, checked_run
from pathalg.engine.sums import summed
from pathalg.interventions.patch import patch as run_patch
from pathalg.isolation import plain_torch
from pathalg.paths.selection import Paths
from pathalg.results.explanation import GROUPS, ROUTES, Explanation
from pathalg.results.figures import Patch, Sum, Sweep
from pathalg.results.ranking import Ranking
from pathalg.results.readings import Comparison, Decoded, Nodes
from pathalg.search import ranking
from pathalg.types import Groups, Splits


@plain_torch()
def explain(
    run: Run,
    *,
    groups: int = GROUPS,
    top: int = ROUTES,
    names: Groups | None = None,
    check: bool = False,
    split: Splits | None = None,
) -> Explanation:
    """Account for the whole effect with a few groups of heads and MLPs, and the routes through them.

    The effect is the change in the measure from the baseline to the prompt, so the run needs a baseline. A route is all
    the paths that cross each of some groups and no other group. Every path is in one route, so routes add up to the
    effect exactly.

    Args:
        run: What `pathalg.trace` gave.
        groups: The most groups to find, from 1 to 10.
        top: How many routes to list.
        names: Your own groups in place of found ones, such as {"name movers": "9.6,9.9"}, to audit a circuit.
        check: Whether to test each listed route by patching it in both directions.
        split: The layers whose neurons or features are told apart: "m10", "mlp", "f6", "features", or a list of these.

    Returns:
        An `Explanation`, with its `groups`, `routes`, `total` and `remainder`.

    Example:
        >>> text = "She saw the {} ship. It was a green"
        >>> run = pa.trace("two-layer", text.format("green"), " ship", baseline=text.format("small"))
        >>> largest = pa.explain(run).routes[0]
        >>> round(largest.value, 2), round(pa.evaluate(run, largest), 2)
        (5.48, 5.48)
    """
    return account.explain(checked_run(run), groups, top, names, check, split)


@plain_torch()
def nodes(
    run: Run,
    paths: Paths | None = None,
    top: int | None = None,
    *,
    positions: bool | str = False,
    split: Splits | None = None,
) -> Nodes:
    """Add up a set's paths through each node. A node is an MLP, or a head with the port that it is entered by.

    A path counts at every node that it crosses, so the values do not add up to the total.

    Args:
        run: What `pathalg.trace` gave.
        paths: The set: a pattern such as "through 9.9", a path, a `PathSet`, a route, or a list of these. The default
            is all paths.
        top: How many nodes to keep. By default all are kept, and 20 are printed.
        positions: True tells apart the token positions that each step writes to. "named" does so by where the baseline
            differs (@changed, @after and so on), which suits rows of mixed templates.
        split: The layers whose neurons or features are told apart: "m10", "mlp", "f6", "features", or a list of these.

    Returns:
        A `Nodes`, whose `nodes` are listed with the largest magnitude first.

    Example:
        >>> text = "She saw the {} ship. It was a green"
        >>> run = pa.trace("two-layer", text.format("green"), " ship", baseline=text.format("small"))
        >>> [(row["node"], round(row["value"], 1)) for row in pa.nodes(run, top=2).nodes]
        [('1.5:k', 2.5), ('0.7:v', 2.4)]
    """
    return through_nodes(checked_run(run), paths, top, positions, split)


@plain_torch()
def rank(
    run: Run,
    paths: Paths | None = None,
    top: int = 20,
    *,
    positions: bool | str = False,
    prove: bool = False,
    check: bool = False,
    split: Splits | None = None,
) -> Ranking:
    """Find the paths of a set whose values are largest in magnitude.

    A path's value is its exact share of the output. It is not the effect of an intervention, which `patch` measures.

    Args:
        run: What `pathalg.trace` gave.
        paths: The set: a pattern such as "through 9.9", a path, a `PathSet`, a route, or a list of these. The default
            is all paths.
        top: How many to list. There are fewer if the rest are no larger than rounding error.
        positions: True tells apart the token positions that each step writes to. "named" does so by where the baseline
            differs (@changed, @after and so on), which suits rows of mixed templates.
        prove: Whether to guarantee that no larger path was missed, which takes about ten times as long.
        check: Whether to patch each listed path in both directions.
        split: The layers whose neurons or features are told apart: "m10", "mlp", "f6", "features", or a list of these.

    Returns:
        A `Ranking`, whose rows each have a `path` and a `value`.

    Example:
        >>> text = "She saw the {} ship. It was a green"
        >>> run = pa.trace("two-layer", text.format("green"), " ship", baseline=text.format("small"))
        >>> [(str(row.path), round(row.value, 2)) for row in pa.rank(run, top=2)]
        [('tok 0.7:v 1.5:k', 1.11), ('tok 0.5:v 1.5:k', 0.89)]
    """
    return ranking.rank(checked_run(run), paths, top, positions, prove, check, split)


@overload
def evaluate(run: Run, paths: Paths | None = None) -> float: ...


@overload
def evaluate(run: Run, paths: Paths | None = None, *, by: str) -> Sum: ...


@plain_torch()
def evaluate(run: Run, paths: Paths | None = None, *, by: str | None = None) -> float | Sum:
    """Add up a set's paths exactly, however many there are. The command is `pathalg sum`.

    Args:
        run: What `pathalg.trace` gave.
        paths: The set: a pattern such as "through 9.9", a path, a `PathSet`, a route, or a list of these. The default
            is all paths.
        by: How to group the sum: by "order" (the number of heads crossed), "source", "last" (the last step), "token"
            (the position that a path starts at) or "row".

    Returns:
        A float, which is the mean over rows if there are several. With `by`, a `Sum` with its `value` and `groups`.

    Example:
        >>> text = "She saw the {} ship. It was a green"
        >>> run = pa.trace("two-layer", text.format("green"), " ship", baseline=text.format("small"))
        >>> round(pa.evaluate(run), 2), round(pa.evaluate(run, "through 0.7"), 2)
        (5.52, 2.4)
        >>> round(pa.evaluate(run, by="order").groups["2"], 1)
        5.4
    """
    result = summed(checked_run(run), paths, by)
    return result.value if by is None else result


@overload
def patch(
    run: Run,
    paths: Paths | None = None,
    *,
    restore: bool = ...,
    measure: MeasureLike | None = ...,
    replacement: str = ...,
    scale: float | None = ...,
) -> Patch: ...


@overload
def patch(
    run: Run,
    paths: Paths | None = None,
    *,
    each: str,
    restore: bool = ...,
    measure: MeasureLike | None = ...,
    replacement: str = ...,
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
    replacement: str = "baseline",
    scale: float | None = None,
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
            write. The last two need no baseline.
        scale: Give the set baseline + scale · (prompt − baseline). So 0 is an ordinary patch, 1 changes nothing, and 2
            amplifies.

    Returns:
        A `Patch`, whose `effect` is the change in the measure. With `each`, a `Sweep` of them.

    Example:
        >>> text = "She saw the {} ship. It was a green"
        >>> run = pa.trace("two-layer", text.format("green"), " ship", baseline=text.format("small"))
        >>> round(pa.patch(run, "through 0.7").effect, 2)
        -1.23
        >>> round(pa.patch(run, "... {} 1.5:k", each="head").patches["0.7"].effect, 1)
        -0.9
    """
    return run_patch(checked_run(run), paths, each, restore, measure, replacement, scale)


@plain_torch()
def decode(run: Run, paths: Paths | None = None, top: int = 10) -> Decoded:
    """Read what a set of paths says: the tokens whose logits it raises and lowers most.

    The values are the set's exact share of each logit, less the mean over the vocabulary. For a single path, what it
    carries after each step is read in the same way, which is only suggestive.

    Args:
        run: What `pathalg.trace` gave.
        paths: The set: a pattern such as "through 9.9", a path, a `PathSet`, a route, or a list of these. The default
            is all paths.
        top: How many tokens to list in each direction.

    Returns:
        A `Decoded`, with its `raises`, `lowers` and `steps`.

    Example:
        >>> text = "She saw the {} ship. It was a green"
        >>> run = pa.trace("two-layer", text.format("green"), " ship", baseline=text.format("small"))
        >>> pa.decode(run, "order 2").raises[0]["token"]
        ' ship'
    """
    return decoding.decode(checked_run(run), paths, top)


@plain_torch()
def compare(
    first: Run,
    second: Run,
    paths: Paths | None = None,
    top: int = 20,
    *,
    positions: bool | str = False,
    prove: bool = False,
    split: Splits | None = None,
) -> Comparison:
    """Rank the paths of two runs, and value each listed path in both.

    Args:
        first: A run.
        second: Another run, under the same rule, of the same model or one of the same shape.
        paths: The set: a pattern such as "through 9.9", a path, a `PathSet`, a route, or a list of these. The default
            is all paths.
        top: How many paths to take from each run.
        positions: True tells apart the token positions that each step writes to. "named" does so by where the baseline
            differs (@changed, @after and so on), which suits rows of mixed templates.
        prove: Whether to guarantee that no larger path was missed, which takes about ten times as long.
        split: The layers whose neurons or features are told apart: "m10", "mlp", "f6", "features", or a list of these.

    Returns:
        A `Comparison`, whose `paths` each have a `first` and a `second` value.

    Example:
        >>> ship = pa.trace("two-layer", "a green ship, a green", " ship", baseline="a small ship, a green")
        >>> house = pa.trace("two-layer", "a green house, a green", " house", baseline="a small house, a green")
        >>> [round(total, 1) for total in pa.compare(ship, house, top=3).totals]
        [2.3, 0.5]
    """
    return comparison.compare(checked_run(first), checked_run(second), paths, top, positions, prove, split)
