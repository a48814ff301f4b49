"""A baseline that is another model: what the user asked for, whether it can be compared, and where it differs."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from pathalg.arguments import choose
from pathalg.engine.ranks import Ranks
from pathalg.errors import PathalgError, brief, warn
from pathalg.layers.ablation import Means, baseline_weights, by_unit
from pathalg.layers.changes import Change, Divergence, their_output
from pathalg.layers.contract import Cache
from pathalg.layers.counterparts import counterparts
from pathalg.layers.network import Network
from pathalg.layers.norm import normalise
from pathalg.layers.slots import Slots
from pathalg.layers.transformer import embed, forward
from pathalg.layers.weights import BaselineModel, Weights
from pathalg.loading.load import ModelLike, load
from pathalg.loading.model import Model
from pathalg.loading.source import Source
from pathalg.model.changes import change_in, possible_changes
from pathalg.model.examples import Row, Tokens
from pathalg.model.graph import lower
from pathalg.model.nodes import OUTPUT_CHANGE, Node
from pathalg.model.rules import CONTRAST
from pathalg.paths.names import check
from pathalg.paths.notation import parse_word
from pathalg.progress import track
from pathalg.questions.model_change import ModelChange
from pathalg.text import quoted, visible

TOKENS_AT_ONCE = 256
# What the two models write may differ by this share and still be the same. Where one's layers are derived and the
# other's are not, the two do their arithmetic in different orders.
ROUNDING, ROUNDING_ACROSS_CODE = 4, 1e-4  # the first is in units of the arithmetic's epsilon


@dataclass(frozen=True)
class OtherModel:
    record: ModelChange
    network: Network[Tensor] | None  # None for the prompt's own
    removed: frozenset[Node]

    def beside(self, weights: Weights, rows: Sequence[Row], ranks: Ranks) -> Weights:
        """The prompt's weights, with this as their baseline's model on these rows."""
        theirs = BaselineModel(self.network or weights.network, removed=self.removed)
        if self.record.ablation == "mean":
            theirs = replace(theirs, means=_means(replace(weights, network=theirs.network), self.removed, rows, ranks))
        changes = frozenset(map(change_in, self.removed))
        if self.network is not None:
            changes |= _differences(replace(weights, baseline=theirs), rows, ranks)
        if not changes:
            warn(
                "the two models compute the same on these prompts. If one is the other with an adapter or a hook, both "
                "may be one object: give the baseline's model by name, or load it before the change"
            )
        network = weights.network
        if OUTPUT_CHANGE in changes:
            network = replace(network, other_output=their_output(network, theirs.network))
        return replace(weights, network=network, baseline=replace(theirs, changes=changes))


def other_model(
    model: Model,
    weights: Weights,
    dtype: object,
    other: ModelLike | None,
    revision: str | None,
    without: object,
    ablation: object,
) -> OtherModel | None:
    """From the arguments of `trace`."""
    if ablation is not None and without is None:
        raise PathalgError("--ablation says how components are taken out: name them with --baseline-without")
    if other is None and revision is None and without is None:
        return None
    removed = [] if without is None else _components(without, model)
    how = choose("ablation", "zero" if ablation is None else ablation, ["zero", "mean"]) if removed else None
    record, network = ModelChange(None, None, [str(node) for node in removed], how), None
    if other is not None or revision is not None:
        from pathalg.loading.sharing import weights_beside

        theirs = _loaded(model, other, revision)
        _check_comparable(model, theirs)
        record = replace(record, model=theirs.name, revision=theirs.revision)
        network = weights_beside(theirs, model, weights, dtype or model.origin.dtype).network
        try:
            counterparts(weights.network, network)
        except PathalgError as error:
            raise _other_shape(model, theirs, str(error)) from None
    return OtherModel(record, network, frozenset(removed))


def _loaded(model: Model, other: ModelLike | None, revision: str | None) -> Model:
    """A revision alone is one of the prompt's model. The hub is asked as it was for that model."""
    if other is None and model.revision is None:
        raise PathalgError(f"{model.name} was not read from the hub, so it has no revisions: give --baseline-model")
    if isinstance(other, Model) and revision is None:
        return other
    same_repository = other is None or other == model.name
    sources = (each for each in (model.origin.weights, model.origin.tokenizer) if isinstance(each, Source))
    options: dict[str, Any] = {**next((source.options for source in sources), {}), "revision": revision}
    return load(
        model.name if other is None else other,
        **options,
        dtype=str(model.origin.dtype),
        trust_remote_code=same_repository and model.origin.trust_remote_code,
    )


def _components(without: object, model: Model) -> list[Node]:
    repair = "name heads or whole MLPs to take out, such as 9.6,9.9 or m3"
    listed = list(without) if isinstance(without, Iterable) and not isinstance(without, str) else [without]
    if not all(isinstance(each, str) for each in listed):
        raise PathalgError(f"baseline_without is {brief(without)}: {repair}, as text")
    word = parse_word(",".join(" ".join(map(str, listed)).replace(",", " ").split()), repair)
    for name in word.names:
        if name.port or name.positions or name.units or not model.shape.of(name.kind):
            raise name.excerpt.error(repair)
        check(name, lower(model.shape, CONTRAST))
    if not (nodes := [node for layer in model.shape.layers for node in layer.nodes if word.matches(node, True)]):
        raise PathalgError(f"{brief(without)} names nothing: {repair}")
    return nodes


def _check_comparable(ours: Model, theirs: Model) -> None:
    """This needs no weights."""
    networks = ours.network, theirs.network
    if ours.any_tokenizer is not None and theirs.any_tokenizer is not None:
        own, other = ({i: t for t, i in m.need_tokenizer().backend.get_vocab().items()} for m in (ours, theirs))
        # A fine-tune may give names to spare ids, or new ones to special tokens, and still read all text alike.
        added = {i for m in (ours, theirs) for i in m.need_tokenizer().backend.get_added_tokens_decoder()}
        if (
            i := min((i for i in (own.keys() | other.keys()) - added if own.get(i) != other.get(i)), default=None)
        ) is not None:
            spelt = [
                quoted(m.tokens([i])[0]) if i in known else "unused" for m, known in ((ours, own), (theirs, other))
            ]
            raise PathalgError(
                f"{_both(ours, theirs)} have different tokenizers (id {i} is {spelt[0]} in one and {spelt[1]} in the "
                "other), so their runs cannot be subtracted: explain each alone, and use compare"
            )
    sizes = {
        "layers": [model.n_layers for model in (ours, theirs)],
        "dimensions in the stream": [network.width for network in networks],
        "dimensions at the output": [network.d_model for network in networks],
        "tokens in the vocabulary": [network.d_vocab for network in networks],
    }
    if not any(network.is_derived for network in networks):
        sizes["MLPs"] = [len(model.shape.of("m")) for model in (ours, theirs)]
    for what, (own_size, other_size) in sizes.items():
        if own_size != other_size:
            raise _other_shape(ours, theirs, f"one has {own_size:,} {what} and the other {other_size:,}")


def _both(ours: Model, theirs: Model) -> str:
    return f"{visible(ours.name)} and the baseline's model {visible(theirs.name)}"


def _other_shape(ours: Model, theirs: Model, cause: str) -> PathalgError:
    return PathalgError(
        f"{_both(ours, theirs)} differ in shape ({cause}), so their runs cannot be subtracted: explain each alone, and "
        "use compare"
    )


def _in_batches(sequences: Iterable[tuple[Tokens, int]], ranks: Ranks) -> Iterator[tuple[list[Tokens], list[int]]]:
    """This rank's share of some sequences, each with the length of its prompt, in batches of one length."""
    listed = list(sequences)
    by_length = defaultdict(list)
    for i in ranks.share(len(listed)):
        by_length[len(listed[i][0])].append(listed[i])
    for length, same in by_length.items():
        size = max(1, TOKENS_AT_ONCE // length)
        for some in (same[start : start + size] for start in range(0, len(same), size)):
            yield [tokens for tokens, _ in some], [prompt_length for _, prompt_length in some]


def _differences(weights: Weights, rows: Sequence[Row], ranks: Ranks) -> set[Node]:
    """Both models' layers are run on every baseline, since an edit may show on few inputs."""
    assert weights.baseline is not None
    ours, limit = weights.network, weights.baseline.network.n_ctx
    same_code = ours.is_derived == weights.baseline.network.is_derived
    tolerance = ROUNDING * torch.finfo(weights.dtype).eps if same_code else ROUNDING_ACROSS_CODE
    examples = (example for row in rows for example in row.examples)
    baselines = dict.fromkeys((Tokens.plain((e.baseline or e.prompt).own_ids), e.baseline_length) for e in examples)
    if max(len(example.prompt) for row in rows for example in row.examples) > limit:
        raise PathalgError(f"the baseline's model reads at most {limit:,} tokens: give a shorter prompt")
    found: set[Node] = set()

    def note(changes: list[Change]) -> None:
        for change in changes:
            found.update(change.members[i] for i, gaps in enumerate(change.gaps) if not gaps.max() <= tolerance)

    for sequences, lengths in track(list(_in_batches(baselines, ranks)), "comparing"):
        theirs, before = baseline_weights(weights, lengths), [0] * len(sequences)
        course = Divergence(
            ours, theirs.network, possible_changes(ours.shape("")), embed(theirs, [sequences], before), note
        )
        last = course.forward(embed(weights, [sequences], before))
        output = their_output(ours, theirs.network)
        own = normalise(ours.norm, last[..., : ours.d_model])
        other = normalise(output.norm, course.output(last).onward.out[..., : ours.d_model])
        if not bool(((own - other).norm(dim=-1) <= tolerance * own.norm(dim=-1)).all()):
            found.add(OUTPUT_CHANGE)
    return set(ranks.gather(list(found))) | (
        set() if _same_unembedding(ours, weights.baseline.network) else {OUTPUT_CHANGE}
    )


def _same_unembedding(ours: Network[Tensor], theirs: Network[Tensor]) -> bool:
    own, other = ours.unembed, theirs.unembed
    biases = [own.weight.new_zeros(()) if each.bias is None else each.bias for each in (own, other)]
    same_matrix = own.weight.is_set_to(other.weight) or torch.equal(own.weight, other.weight.to(own.weight.device))
    return ours.cap == theirs.cap and same_matrix and bool((biases[0] == biases[1].to(biases[0].device)).all())


def _means(weights: Weights, removed: frozenset[Node], rows: Sequence[Row], ranks: Ranks) -> dict[int, Means]:
    """What each component writes in the whole model, at each position, averaged over the baselines of one length.

    A baseline with no other of its length would be its own mean, so it gets the mean over all rows and positions. The
    first position is averaged apart from the rest, because many models write something far larger there.
    """
    firsts = (row.examples[0] for row in rows)
    baselines = [Tokens.plain((e.baseline or e.prompt).cut(e.prompt_length).own_ids) for e in firsts]
    mine: dict[tuple[int, Node], Tensor] = {}
    for sequences, (length, *_) in _in_batches(((tokens, len(tokens)) for tokens in baselines), ranks):
        embedded = embed(weights, [sequences], [0] * len(sequences))

        def add(caches: list[Cache], length: int = length, slots: Slots = embedded.slots) -> None:
            for cache in caches:
                for unit, node in enumerate(cache.layer.shape.nodes):
                    if node in removed:
                        mine[length, node] = by_unit(cache, slots)[0, :, :, unit].sum(0).cpu() + mine.get(
                            (length, node), 0
                        )

        forward(weights.network, embedded, add, 1 + max(node.layer for node in removed))
    sums: dict[int, dict[Node, Tensor]] = defaultdict(dict)
    for (length, node), total in ranks.gather(list(mine.items())):
        sums[length][node] = total + sums[length].get(node, 0)
    counts = Counter(map(len, baselines))
    later_positions = sum(max(1, length - 1) * count for length, count in counts.items())

    def pooled(node: Node) -> Tensor:
        first = torch.stack([each[node][0] for each in sums.values()]).sum(0)
        later = torch.cat([each[node][min(1, length - 1) :] for length, each in sums.items()]).sum(0)
        return torch.stack([first / len(baselines), later / later_positions])

    return {
        length: {node: total / count if count > 1 else pooled(node) for node, total in sums[length].items()}
        for length, count in counts.items()
    }
