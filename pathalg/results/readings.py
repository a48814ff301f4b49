"""What flows through each node, what a set of paths says, and the same paths in two runs."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from pathalg.facade import Facade
from pathalg.model.nodes import Node, Position
from pathalg.questions.question import Question
from pathalg.results.table import Figure, Result, Table, decimals
from pathalg.text import counted, listed_tokens, number, quoted, unbroken
from pathalg.types import Record

NODES_SHOWN = 20


@dataclass(frozen=True)
class NodeList:
    """Nodes are named only when they are asked for, since a split model has tens of thousands."""

    question: Question
    size: int
    top: int | None
    entry: Callable[[int], tuple[str, Node, Position | None, float, float | None]]  # name, component, position, figures
    columns: dict[Position | None, str]  # each position, with its token
    split: bool


@dataclass(frozen=True, repr=False)
class Nodes(Result, Facade[NodeList]):
    """The sum of a set's paths through each node. A path counts at every node that it crosses.

    Attributes:
        nodes: A dict for each, largest magnitude first, with its `node` and `value`, and over several rows its
            `standard_error`. `through NODE` selects its paths.
        total: The sum of the whole set.
        pattern: The set.

    Example:
        >>> text = "She saw the {} ship. It was a green"
        >>> run = pa.trace("two-layer", text.format("green"), " ship", baseline=text.format("small"))
        >>> pa.nodes(run, positions=True).nodes[0]["node"]
        '1.5:k@10'
    """

    total: float
    pattern: str
    _inner: NodeList

    @cached_property
    def nodes(self) -> list[Record]:
        return self._first(self._inner.top or self._inner.size)

    def records(self) -> list[Record]:
        """One dict for each node."""
        return self.nodes

    def _first(self, count: int) -> list[Record]:
        entries = map(self._inner.entry, range(min(count, self._inner.size)))
        return [
            {"node": name, "value": value} | ({} if error is None else {"standard_error": error})
            for name, _, _, value, error in entries
        ]

    def _fields(self) -> Record:
        return self._inner.question.fields() | {"pattern": self.pattern, "total": self.total, "nodes": self.nodes}

    def _table(self) -> Table:
        shown = self._first(self._inner.top or NODES_SHOWN)
        rows = [
            {
                "value": value,
                "s.e.": Figure(number(node["standard_error"], "")) if len(node) > 2 else None,
                "through": node["node"],
            }
            for node, value in zip(shown, decimals([node["value"] for node in shown]), strict=True)
        ]
        below = [
            f"the largest {len(shown)} of {counted(self._inner.size, 'node')}; "
            f"the sum of '{self.pattern}' is {number(self.total)}",
            "A path counts at every node that it crosses, so these do not add up to that sum.",
        ]
        return Table(self._inner.question.lines(), rows, below)


@dataclass(frozen=True, repr=False, eq=False)
class Decoded(Result, Facade[Question]):
    """What a set of paths does to every logit, with the mean over the vocabulary taken out.

    Attributes:
        raises: The tokens that it raises most, each as `token`, `id` and `value`.
        lowers: Those that it lowers most.
        answers: The same for the first tokens of the target and the versus. It is empty if rows differ in those.
        logits: Its share of every centred logit, as a tensor [d_vocab]: the mean over rows, if there are several.
        steps: For a single path, each word's `step`, its `position` in the first row, and what the path `raises` and
            `lowers` just after it. This reads a stream as if it were the last, so it is only suggestive.
        pattern: The set.

    Example:
        >>> text = "She saw the {} ship. It was a green"
        >>> run = pa.trace("two-layer", text.format("green"), " ship", baseline=text.format("small"))
        >>> [step["step"] for step in pa.decode(run, "tok 0.7:v 1.5:k").steps]
        ['tok', '0.7:v', '1.5:k']
    """

    raises: list[Record]
    lowers: list[Record]
    answers: list[Record]
    logits: Any
    steps: list[Record]
    pattern: str
    _inner: Question

    def records(self) -> list[Record]:
        """The tokens raised, and then those lowered."""
        return [*self.raises, *self.lowers]

    def _fields(self) -> Record:
        return self._inner.fields() | {
            name: getattr(self, name) for name in ("pattern", "raises", "lowers", "answers", "steps")
        }

    def _table(self) -> Table:
        rows = [
            {
                "raises": unbroken(quoted(up["token"])),
                "by": up["value"],
                "lowers": unbroken(quoted(down["token"])),
                "by ": down["value"],
            }
            for up, down in zip(self.raises, self.lowers, strict=True)
        ]
        answers = ", ".join(unbroken(f"{quoted(a['token'])} {number(a['value'])}") for a in self.answers)
        below = [f"the answers: {answers}"] if answers else []
        if self.steps:
            below.append("After each step the path carries these. Read as logits too early, they are only suggestive:")
        below += [
            f"{step['step']} at {step['position']}: {listed_tokens(token['token'] for token in step['raises'][:5])}"
            for step in self.steps
        ]
        return Table(self._inner.lines(f"decodes: the share of '{self.pattern}' in every centred logit"), rows, below)


@dataclass(frozen=True, repr=False)
class Comparison(Result, Facade[tuple[Question, Question]]):
    """The largest paths of two runs, each valued exactly in both.

    Attributes:
        paths: A dict for each, with its `path`, its value in the `first` run and the `second`, their `difference`
            (second less first), and its `first_rank` and `second_rank`, or None where it is not in the top.
        totals: The sum of the whole set in each run.
        shared: How many paths are in the top of both.
        pattern: The set.

    Example:
        >>> run = pa.trace("induction", "A B C A", target="B", versus="C", baseline="D B C A")
        >>> other = pa.trace("induction", "E D C E", target="D", versus="C", baseline="B D C E")
        >>> pa.compare(run, other, top=1).shared
        1
    """

    paths: list[Record]
    totals: tuple[float, float]
    pattern: str
    _inner: tuple[Question, Question]

    @property
    def shared(self) -> int:
        return sum(bool(row["first_rank"] and row["second_rank"]) for row in self.paths)

    def records(self) -> list[Record]:
        """One dict for each path."""
        return self.paths

    def _fields(self) -> Record:
        questions = {"first": self._inner[0].fields(), "second": self._inner[1].fields()}
        return questions | {
            "pattern": self.pattern,
            "totals": list(self.totals),
            "shared": self.shared,
            "paths": self.paths,
        }

    def _table(self) -> Table:
        names = {"first": "first", "first_rank": "#", "second": "second", "second_rank": "# ", "path": "path"}
        first, second = (question.lines() for question in self._inner)
        above = [f"first: {first[0]}", *first[1:], "", f"second: {second[0]}", *second[1:]]
        below = [
            f"totals {number(self.totals[0])} and {number(self.totals[1])}; "
            f"in the top of both: {counted(self.shared, 'path')}"
        ]
        return Table(above, [{title: row[key] for key, title in names.items()} for row in self.paths], below)
