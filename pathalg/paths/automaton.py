"""Deterministic automata that read a path from the logits backward.

Their states are made only as a lattice reaches them. None is the dead state, from which no path is accepted.
"""

from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from pathalg.model.nodes import POS, TOK, Item, Logits, Node, Step, node_of
from pathalg.paths.notation import Name, Pattern, PositionClass, Word, excluding

State = Any  # hashable, and private to the automaton that made it
Symbol = Any  # private too: all that the automaton needs to know about a step or a source

Reader = Step | Logits


class Automaton(Protocol):
    @property
    def start(self) -> State: ...

    @property
    def goes_by_names(self) -> bool:
        """Whether it treats two heads of a layer alike unless one of its names tells them apart."""

    def symbol(self, item: Item, where: PositionClass) -> Hashable: ...

    def move(self, state: State, step: Symbol) -> State | None: ...

    def accepts(self, state: State, source: Symbol) -> bool: ...

    def names(self) -> Iterator[Name]: ...


class Letter(NamedTuple):
    """What a pattern sees of one step or source."""

    words: int  # a bit for each word that it matches
    clauses: int  # and for each `through` clause
    counts: bool  # towards the order
    passable: bool  # without using up a word


class PatternAutomaton:
    """The paths that match one pattern.

    A state is three integers: a bit for each word that may come next, a bit for each `through` clause that has been
    met, and the number of heads so far. Words count from the pattern's end, and one more bit says that all are used.
    """

    goes_by_names = True

    def __init__(self, pattern: Pattern) -> None:
        self.pattern = pattern
        self.words = pattern.words[::-1]
        self.optional = _bits(word.optional for word in self.words)
        self.repeats = _bits(word.repeats for word in self.words)
        self.done = 1 << len(self.words)
        self.all_met = (1 << len(pattern.through)) - 1
        self.start = (self._past_optional(1), 0, 0)

    def names(self) -> Iterator[Name]:
        return self.pattern.names()

    def symbol(self, item: Item, where: PositionClass) -> Hashable:
        def matching(words: tuple[Word, ...]) -> int:
            return _bits(word.matches(item, where) for word in words)

        if any(word.matches(item, excluding(where)) for word in self.pattern.avoiding):
            return None
        counts = self.pattern.order is not None and isinstance(item, Step) and item.is_head
        # A dictionary on the stream lies across every path, so a pattern need not mention it.
        passable = node_of(item).on_stream
        return Letter(matching(self.words), matching(self.pattern.through), counts, passable)

    def move(self, state: State, step: Symbol) -> State | None:
        if step is None:
            return None
        words, met, order = state
        words = self._advance(words, step.words) | (words if step.passable else 0)
        order += step.counts
        if not words or (self.pattern.order and order > self.pattern.order[1]):
            return None
        return words, met | step.clauses, order

    def accepts(self, state: State, source: Symbol) -> bool:
        words, met, order = state
        if source is None or met | source.clauses != self.all_met:
            return False
        low, high = self.pattern.order or (0, 0)
        # The words match all of the path, or all but its source.
        return bool((words | self._advance(words, source.words)) & self.done and low <= order <= high)

    def _advance(self, words: int, matching: int) -> int:
        taken = words & matching
        return self._past_optional(taken << 1 | taken & self.repeats)

    def _past_optional(self, words: int) -> int:
        # Adding a set bit to a run of optional words carries through the run, and one past it.
        return words | (self.optional + (words & self.optional)) ^ self.optional


@dataclass(frozen=True)
class EdgeAutomaton:
    """The paths that use only the given edges. A state is the reader that was entered last.

    Edges join whole components, and those from `tok` stand for all of the input, an unequal pair's `pos` included.
    """

    senders: Mapping[Reader, frozenset[Node]]
    pos_is_input: bool = True
    goes_by_names = False

    @property
    def start(self) -> State:
        return Logits()

    def names(self) -> Iterator[Name]:
        return iter(())

    def symbol(self, item: Item, where: PositionClass) -> Hashable:
        whole = node_of(item).whole
        if not isinstance(item, Step):
            return TOK if whole == POS and self.pos_is_input else whole
        return Step(whole, item.port)

    def move(self, state: State, step: Symbol) -> State | None:
        if step.node.on_stream:
            return state
        return step if step.node in self.senders.get(state, ()) and step in self.senders else None

    def accepts(self, state: State, source: Symbol) -> bool:
        return source in self.senders.get(state, ())


def _bits(flags: Iterator[bool]) -> int:
    return sum(flag << i for i, flag in enumerate(flags))
