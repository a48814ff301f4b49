"""Whether a claim's paths are enough for the effect, and are needed for it, by patching the real model."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from random import Random

import torch
from torch import Tensor

from pathalg import files
from pathalg.analyses.circuits.circuit import LEAST_CHANGE, Circuit
from pathalg.analyses.explanation.result import Explanation
from pathalg.analyses.patching.experiments import conduct, experiment, patchable
from pathalg.analyses.result import RunResult
from pathalg.analyses.saved import read
from pathalg.analyses.verification.claim import Claim
from pathalg.analyses.verification.components import Components, names_components
from pathalg.analyses.verification.result import CONFIDENCE, Missed, RandomSet, Share, Tested, Verification
from pathalg.analyses.verification.sets import Edges, GivenPaths
from pathalg.arguments import whole_number
from pathalg.engine.replacements import Replacement
from pathalg.engine.run import Run, checked_run
from pathalg.engine.tracing import explainable, with_cues
from pathalg.errors import PathalgError, brief
from pathalg.isolation import plain_torch
from pathalg.paths.circuit_file import is_circuit_file
from pathalg.paths.names import group_word
from pathalg.paths.selection import Paths, PathSet

RANDOM_SETS, MISSED, RESAMPLES = 10, 5, 2000
MAX_MEMBERS = 500


@plain_torch()
def verify(
    run: Run, claim: Paths | Mapping[str, str | Sequence[str]] | Explanation, *, random: int = RANDOM_SETS
) -> Verification:
    """Test a claim about how the model does something, by patching. Use rows that the claim was not found on.

    Args:
        run: What `pathalg.trace` gave. If it has no baseline, some are made from the prompt's strongest cue.
        claim: A list of heads, such as "9.6,9.9" or ["9.6", "9.9"], which means the paths that use no other head;
            named groups of them, such as {"name movers": "9.6,9.9"}; an explanation, for its groups; a circuit; a
            pattern or any other set of paths; or a .json file of groups, an explanation, a circuit or a ranking.
        random: How many random sets of the same size to compare it with.

    Returns:
        A `Verification`, with the claim's `faithfulness` and `necessity`, and what each of its `members` adds.

    Example:
        >>> run = pa.trace("induction", "A B C A", target="B", versus="C", baseline="D B C A")
        >>> round(pa.verify(run, "0.0,1.0").faithfulness.value, 1)
        1.0
    """
    run, draws = checked_run(run), whole_number("the number of random sets", random, 0, 1000)
    given = _opened(claim)
    run = patchable(explainable(with_cues(run)))
    meant = _interpreted(run, given)
    if abs(run.output) < LEAST_CHANGE:
        raise PathalgError("a claim is tested on the change from the baseline, and there is none: use another baseline")
    members = meant.without_each()
    if len(members) > MAX_MEMBERS:
        raise PathalgError(f"the claim has {len(members):,} members, over the limit of {MAX_MEMBERS}: group them")
    randoms = [paths for seed in range(draws) if (paths := meant.random(Random(seed))) is not None]
    candidates = meant.largest_missed(MISSED)
    restored = [meant.paths, *randoms, *members.values(), *(candidate.enlarged for candidate in candidates)]
    patched = [meant.paths, *randoms, *([] if meant.through is None else [meant.through])]
    effect, kept, lost = _measured(run, restored, patched)

    share = _Bootstrap(effect)
    own, by_chance, without, enlarged = kept.split([1, len(randoms), len(members), len(candidates)])
    lost_by_chance = lost[1 : 1 + len(randoms)]
    missed = [
        Missed(candidate.name, **asdict(share(rows - own)), path_sum=candidate.value / run.output)
        for candidate, rows in zip(candidates, enlarged, strict=True)
    ]
    return Verification(
        question=run.question,
        pattern=meant.paths.pattern,
        meaning=meant.meaning,
        effect=float(effect.mean()),
        faithfulness=share(own),
        necessity=share(lost[:1]),
        knockout=None if meant.through is None else share(lost[-1:]),
        random=share(by_chance) if randoms else None,
        random_necessity=share(lost_by_chance) if randoms else None,
        random_words=meant.random_words if randoms or not draws else None,
        random_sets=[
            RandomSet(paths.pattern, share(a[None]).value, share(b[None]).value)
            for paths, a, b in zip(randoms, by_chance, lost_by_chance, strict=True)
        ],
        members=[Tested(name, **asdict(share(own - rows))) for name, rows in zip(members, without, strict=True)],
        missed=sorted(missed, key=lambda one: -abs(one.value)),
        missed_noun=meant.missed_noun,
        rows_seen=_rows_seen(run, given),
        by_row=[
            {"row": i, "effect": a, "kept": b, "lost": c}
            for i, (a, b, c) in enumerate(torch.stack([effect, own[0], lost[0]], 1).tolist())
        ],
    )


def _measured(run: Run, restored: list[PathSet], patched: list[PathSet]) -> tuple[Tensor, Tensor, Tensor]:
    """The effect [row], and [set, row] how much of it each restored set brings back, and each patched set takes."""
    experiments = [replace(experiment(run, paths, Replacement()), restore=True) for paths in restored]
    experiments += [experiment(run, paths, Replacement()) for paths in patched]
    outcome = conduct(run, experiments, run.measure, Replacement())
    with_only, with_all_but = outcome.patched.split([len(restored), len(patched)])
    return outcome.clean - outcome.replaced, with_only - outcome.replaced, outcome.clean - with_all_but


class _Bootstrap:
    """Turns values into a share of the effect: the ratio of the two means, with a percentile interval.

    Every share uses the same resamples of the rows. If the effect's own interval includes zero, a ratio has no bounds.
    """

    def __init__(self, effect: Tensor) -> None:
        self.effect, self.weights = effect, _resamples(len(effect))
        self.tails = effect.new_tensor([1 - CONFIDENCE, 1 + CONFIDENCE]) / 2
        self.bounded = len(effect) > 1 and float((self.weights @ effect).quantile(self.tails).prod()) > 0

    def __call__(self, values: Tensor) -> Share:
        """For values [set, row]. Several sets are a random sample too, and are resampled as the rows are."""
        value = float(values.mean() / self.effect.mean())
        if not self.bounded:
            return Share(value, None, None)
        means = ((self.weights @ values.T) * _resamples(len(values), seed=1)).sum(1)
        low, high = (means / (self.weights @ self.effect)).nanquantile(self.tails).tolist()
        return Share(value, low, high)


def _resamples(size: int, seed: int = 0) -> Tensor:
    """[resample, item]: the weights that give the mean of `size` items drawn with replacement."""
    drawn = torch.randint(size, (RESAMPLES, size), generator=torch.Generator().manual_seed(seed))
    weights = torch.zeros(RESAMPLES, size, dtype=torch.float64)
    return weights.scatter_add_(1, drawn, torch.ones_like(weights)) / size


def _rows_seen(run: Run, claim: object) -> int | None:
    """How many of the run's prompts the claim was found on, if it records that."""
    origin = (
        claim.run.question if isinstance(claim, Circuit) else claim.question if isinstance(claim, RunResult) else None
    )
    if origin is None or not origin.questions:
        return None
    seen = {str(row.prompt) for row in origin.questions}
    return sum(str(row.prompt) in seen for row in run.question.questions)


def _opened(claim: object) -> object:
    """What a .json file holds: a saved result, or named groups. Anything else is returned as it is."""
    if not is_circuit_file(claim):
        return claim
    content = files.read_object(claim)
    return content if all(isinstance(value, str | list) for value in content.values()) else read(claim)


def _interpreted(run: Run, claim: object) -> Claim:
    if isinstance(claim, Explanation):
        claim = {group.name: group.pattern for group in claim.groups}
    if isinstance(claim, str):
        claim = claim.strip()
    if isinstance(claim, Iterator | set | frozenset):
        claim = sorted(claim, key=str)
    if claim is None or (isinstance(claim, str | Mapping | list | tuple) and not claim):
        raise PathalgError("the claim is empty: give heads such as '9.6,9.9', named groups, a circuit or a pattern")
    if isinstance(claim, Mapping):
        return Components(run, {str(name): group_word(name, some) for name, some in claim.items()}, grouped=True)
    texts = [claim] if isinstance(claim, str) else claim if isinstance(claim, list | tuple) else []
    if texts and all(isinstance(text, str) and not is_circuit_file(text) for text in texts):
        word = ",".join(piece.strip() for text in texts for piece in text.split(","))
        if names_components(word, run.graph):
            return Components(run, {"": word}, grouped=False)
    if any(isinstance(text, float) for text in [claim, *texts]):
        raise PathalgError("a head is given as a number: write it as text, such as '9.10', which is not '9.1'")
    paths = run.select(claim)  # type: ignore[arg-type]
    if not paths:
        raise PathalgError(
            f"the claim {brief(paths.pattern)} has no paths: in a pattern, steps run from input to output, and a list "
            "of heads is joined by commas, as in '9.6,9.9'"
        )
    return GivenPaths(run, paths) if paths.edge_automaton is None else Edges(run, paths, paths.edge_automaton)
