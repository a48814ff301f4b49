"""The largest paths of a set, as a ranking."""

from dataclasses import replace

from pathalg.arguments import flag, whole_number
from pathalg.engine.run import Run, standard_error
from pathalg.errors import warn
from pathalg.interventions.patch import both_ways, patchable
from pathalg.model.nodes import CHANCE
from pathalg.paths.lattice import count
from pathalg.paths.selection import Paths, changes_between_runs
from pathalg.progress import counter
from pathalg.results.ranking import Context, Ranked, Ranking
from pathalg.search.means import LargestMeans

MAX_TOP = 100_000
CANCELLING = 5  # times the total, in listed magnitudes
OFFER_OF_NAMES = (
    "The rows differ in length, so one offset from the end can be different words. With --named-positions "
    "(positions='named'), paths are placed at @changed, @after and @between instead."
)


def rank(
    run: Run, paths: Paths | None, top: object, positions: object, prove: object, check: object, split: object
) -> Ranking:
    top, prove, check = whole_number("top", top, 1, MAX_TOP), flag("prove", prove), flag("check", check)
    chosen = run.select(paths, split)
    resolution = run.resolution(positions, chosen)
    binding, contrasted = run.bind(chosen), patchable(run) if check else None
    largest = LargestMeans(run, binding, resolution, top)
    with counter("ranking", 1 + check) as advance:
        if not binding.lattice.empty:
            largest.search(prove)
        run.audit(largest.totals if chosen.is_everything else run.totals())
        best = largest.best()
        errors = {path: standard_error(largest.by_row[path]) for path in best[:top] if path in largest.by_row}
        rows = [Ranked(path, largest.means[path], errors.get(path)) for path in best[:top]]
        if contrasted is not None:
            advance()
            live = [row.path for row in rows if changes_between_runs(row.path, contrasted.graph)]
            effects = dict(zip(live, both_ways(contrasted, [contrasted.select(path) for path in live]), strict=True))
            rows = [Ranked(row.path, row.value, row.standard_error, *effects.get(row.path, ())) for row in rows]

    question = run.question
    if resolution.by == "number" and run.has_baseline and len({end for end, _ in run.executor.templates}) > 1:
        question = replace(question, notes=[*question.notes, OFFER_OF_NAMES])
    if note := _cancelling(rows, float(largest.totals.mean())):
        question = replace(question, notes=[*question.notes, note])
    by_row = [largest.by_row[row.path].tolist() for row in rows] if len(run.rows) > 1 else None
    unlisted = max([largest.threshold, *(abs(largest.means[path]) for path in best[top:])])
    ranking = Ranking(
        tuple(rows),
        float(largest.totals.mean()),
        run.output,
        unlisted if prove and largest.complete else None,
        largest.complete,
        chosen.pattern,
        chosen.count() if chosen.positions else count(binding.lattice),
        Context(question, chosen.graph.shape, chosen.graph.extras, chosen.graph.split, by_row),
    )
    if not largest.complete:
        warn("the search stopped early, so larger paths may be missing: narrow the pattern, or ask for fewer")
    return ranking


def _cancelling(rows: list[Ranked], total: float) -> str | None:
    """`chance` is a constant that the other paths climb from, so they are judged without it."""
    gross = sum(abs(row.value) for row in rows if row.path.source != CHANCE)
    net = total - sum(row.value for row in rows if row.path.source == CHANCE)
    if gross <= CANCELLING * abs(net):
        return None
    return (
        f"The listed paths cancel heavily: their magnitudes add up to {gross:.3g}, and the set's total is {net:.3g}. "
        "Read sums over sets rather than single paths."
    )
