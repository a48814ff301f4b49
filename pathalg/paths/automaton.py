"""Deterministic automata that read a path from the logits backward.

Each is lazy: a state exists once a sweep has reached it. None is the dead state.
"""

from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from pathalg.model.nodes import POS, TOK, Item, Logits, Node, Step, node_of
from pathalg.paths.notation import Name, Pattern, PositionClass, Word

State = Any  # hashable, and private to the automaton that made it
Symbol = Any  # likewise: all that the automaton needs to know about a step or a source

Reader = Step | Logits


class Automaton(Protocol):
    @property
    def start(self) -> State: ...

    def symbol(self, item: Item, held: PositionClass) -> Hashable: ...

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
    """A state is (the words that may come next, the `through` clauses met, the heads seen).

    Bit i of the first is word i counted from the end; one more bit says that all words are used.
    """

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

    def symbol(self, item: Item, held: PositionClass) -> Hashable:
        def matching(words: tuple[Word, ...]) -> int:
            return _bits(word.matches(item, held) for word in words)

        if any(word.matches(item, _excluding(held)) for word in self.pattern.avoiding):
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
class Combination:
    """A union, intersection or difference. A state lists the parts still alive, with their states."""

    operator: str
    parts: tuple[Automaton, ...]

    @property
    def start(self) -> State:
        return tuple((i, part.start) for i, part in enumerate(self.parts))

    def names(self) -> Iterator[Name]:
        for part in self.parts:
            yield from part.names()

    def symbol(self, item: Item, held: PositionClass) -> Hashable:
        others = _excluding(held) if self.operator == "-" else held
        return tuple(part.symbol(item, others if i else held) for i, part in enumerate(self.parts))

    def move(self, state: State, step: Symbol) -> State | None:
        alive = tuple((i, moved) for i, s in state if (moved := self.parts[i].move(s, step[i])) is not None)
        if not alive or (self.operator == "&" and len(alive) < len(self.parts)):
            return None
        return None if self.operator == "-" and alive[0][0] != 0 else alive

    def accepts(self, state: State, source: Symbol) -> bool:
        accepting = [i for i, s in state if self.parts[i].accepts(s, source[i])]
        if self.operator == "-":
            return accepting == [0]
        return len(accepting) == len(self.parts) if self.operator == "&" else bool(accepting)


def combine(operator: str, first: Automaton, *others: Automaton) -> Combination:
    """Chains such as a | b | c stay flat, however long."""
    if isinstance(first, Combination) and first.operator == operator:
        return Combination(operator, (*first.parts, *others))
    return Combination(operator, (first, *others))


@dataclass(frozen=True)
class EdgeAutomaton:
    """The paths that use only the given edges. A state is the reader that was entered last.

    Edges join whole components, and those from `tok` stand for all of the input, an unequal pair's `pos` included.
    """

    senders: Mapping[Reader, frozenset[Node]]
    pos_is_input: bool = True

    @property
    def start(self) -> State:
        return Logits()

    def names(self) -> Iterator[Name]:
        return iter(())

    def symbol(self, item: Item, held: PositionClass) -> Hashable:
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


def _excluding(held: PositionClass) -> PositionClass:
    """With no prompt, a position on a name never keeps a path out, since the path has other positions."""
    return not held if isinstance(held, bool) else held


def _bits(flags: Iterator[bool]) -> int:
    return sum(flag << i for i, flag in enumerate(flags))
