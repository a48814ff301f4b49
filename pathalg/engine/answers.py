"""How the sum of a set's paths divides among the tokens of an answer."""

import torch
from torch import Tensor

from pathalg.engine.batch import Batch
from pathalg.engine.executor import sweep_vectors
from pathalg.engine.run import Run
from pathalg.engine.sweeps import Vectors, sweep_forward
from pathalg.engine.transitions import Binding, Transitions
from pathalg.model.examples import Row
from pathalg.text import quoted, token_labels


def has_long_answers(run: Run) -> bool:
    return max(map(_length, run.rows)) > 1


def by_answer(run: Run, binding: Binding) -> tuple[dict[str, float], Tensor]:
    """The mean of the paths that end where each token of the answers is predicted, and the set's sum in each row."""
    longest = max(map(_length, run.rows))

    def work(batch: Batch) -> Tensor:
        transitions = Transitions(binding, batch)
        streams = sweep_forward(transitions, Vectors())
        by_slot = torch.linalg.vecdot(streams[0], batch.covector)
        for constant, accepted in transitions.tables[-1].sources:
            by_slot += (constant.read(streams) * accepted).sum((0, 3))
        values = by_slot.new_zeros(len(batch.examples), longest)
        for b, (example, shift) in enumerate(zip(batch.examples, batch.shifts, strict=True)):
            own = by_slot[b, example.prompt_length - 1 + shift : len(example.prompt) + shift]
            values[b, : len(own)] = own
        return batch.by_row(values)

    values = run.executor.by_row(work, sweep_vectors(binding.lattice.graph, binding.lattice.width))
    names = [_names(run, row) for row in run.rows]
    labels = [
        names[0][i] if all(own[i : i + 1] == names[0][i : i + 1] != [] for own in names) else "(varies)"
        for i in range(longest)
    ]
    return {f"{i}: {label}": float(values[:, i].mean()) for i, label in enumerate(labels)}, values.sum(1)


def _length(row: Row) -> int:
    return max(len(example.prompt) - example.prompt_length + 1 for example in row.examples)


def _names(run: Run, row: Row) -> list[str]:
    """What is scored at each place after the prompt: a token of the target, less one of the versus."""
    predictions = [prediction for example in row.examples for prediction in example.predictions]
    names = [""] * _length(row)
    for sign, word in ((1, ""), (-1, "less ")):
        made = [prediction.tokens for prediction in predictions if prediction.sign == sign]
        for i, label in enumerate(token_labels(run.model.tokens(tokens[0] for tokens in made))):
            names[i] = f"{names[i]} {word}{quoted(label)}{' and others' * (len(made[i]) > 1)}".lstrip()
    return names
