"""Unions, intersections and differences of automata.

A loop can nest them thousands deep, so nothing here recurses: a formula is laid out as a list of gates, each after
its operands, and is evaluated from the first to the last.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from pathalg.model.nodes import Item
from pathalg.paths.automaton import Automaton, PatternAutomaton, State, Symbol
from pathalg.paths.notation import Name, PositionClass, excluding


@dataclass(frozen=True, eq=False, repr=False)
class Formula:
    operator: str  # |, & or -. A difference is the first operand less all the others
    operands: tuple[Formula | Automaton, ...]


class Leaf(NamedTuple):
    automaton: Automaton
    subtracted: bool  # an odd number of times


class Gate(NamedTuple):
    operator: str
    operands: tuple[int, ...]  # the numbers of earlier leaves and gates


class Combination:
    """The automaton of a formula. A state lists the leaves that can still matter, each with its own state."""

    def __init__(self, formula: Formula, names: Iterable[Name], goes_by_names: bool) -> None:
        self.formula, self._names, self.goes_by_names = formula, tuple(names), goes_by_names
        self._relevant: dict[frozenset[int], set[int]] = {}
        self._accepted: dict[frozenset[int], bool] = {}

    @property
    def start(self) -> State:
        return tuple((i, leaf.automaton.start) for i, leaf in self._leaves.items())

    def names(self) -> Iterator[Name]:
        return iter(self._names)

    def symbol(self, item: Item, where: PositionClass) -> Hashable:
        return tuple(
            leaf.automaton.symbol(item, excluding(where) if leaf.subtracted else where)
            for leaf in self._leaves.values()
        )

    def move(self, state: State, step: Symbol) -> State | None:
        moved = {i: to for i, s in state if (to := self._leaves[i].automaton.move(s, step[i])) is not None}
        alive = frozenset(moved)
        if alive not in self._relevant:
            self._relevant[alive] = self._still_relevant(alive)
        return tuple((i, to) for i, to in moved.items() if i in self._relevant[alive]) or None

    def accepts(self, state: State, source: Symbol) -> bool:
        accepting = frozenset(i for i, s in state if self._leaves[i].automaton.accepts(s, source[i]))
        if accepting not in self._accepted:
            self._accepted[accepting] = self._root in self._evaluate(accepting, subtract=True)
        return self._accepted[accepting]

    def _evaluate(self, leaves: frozenset[int], subtract: bool) -> set[int]:
        """The leaves and gates that hold if these leaves do. Without `subtract`, those that still may."""
        true = set(leaves)
        for i, (operator, operands) in self._gates.items():
            if operator == "-":
                holds = operands[0] in true and (not subtract or true.isdisjoint(operands[1:]))
            else:
                holds = true.issuperset(operands) if operator == "&" else not true.isdisjoint(operands)
            if holds:
                true.add(i)
        return true

    def _still_relevant(self, alive: frozenset[int]) -> set[int]:
        """The live leaves that are joined to the root by gates that may still hold."""
        possible = self._evaluate(alive, subtract=False)
        relevant = possible & {self._root}
        for i, gate in reversed(self._gates.items()):
            if i in relevant:
                relevant |= possible.intersection(gate.operands)
        return relevant & alive

    @cached_property
    def _numbered(self) -> list[Leaf | Gate]:
        """The leaves, and then the gates, with the root last. A pattern that occurs many times is one leaf."""
        leaves: dict[Hashable, Leaf] = {}
        gates: dict[Hashable, tuple[str, list[Hashable]]] = {}
        pending: list[tuple[Formula | Automaton, bool]] = [(self.formula, False)]
        while pending:
            part, subtracted = pending.pop()
            key = _key(part, subtracted)
            if not isinstance(part, Formula):
                leaves.setdefault(key, Leaf(part, subtracted))
            elif key not in gates:
                operands = [(o, subtracted != (part.operator == "-" and i > 0)) for i, o in enumerate(part.operands)]
                missing = [o for o in operands if _key(*o) not in leaves and _key(*o) not in gates]
                if missing:
                    pending += [(part, subtracted), *reversed(missing)]
                else:
                    gates[key] = part.operator, [_key(*operand) for operand in operands]
        number = {key: i for i, key in enumerate([*leaves, *gates])}
        return [*leaves.values(), *(Gate(op, tuple(number[key] for key in keys)) for op, keys in gates.values())]

    @cached_property
    def _leaves(self) -> dict[int, Leaf]:
        return {i: leaf for i, leaf in enumerate(self._numbered) if isinstance(leaf, Leaf)}

    @cached_property
    def _gates(self) -> dict[int, Gate]:
        return {i: gate for i, gate in enumerate(self._numbered) if isinstance(gate, Gate)}

    @property
    def _root(self) -> int:
        return len(self._numbered) - 1


def combine(operator: str, *automata: Automaton) -> Combination:
    """A chain such as a | b | c is one gate, however long it is."""
    first, *others = (part.formula if isinstance(part, Combination) else part for part in automata)
    chain = first.operands if isinstance(first, Formula) and first.operator == operator else (first,)
    names = {id(name): name for part in automata for name in part.names()}
    by_names = all(part.goes_by_names for part in automata)
    return Combination(Formula(operator, (*chain, *others)), names.values(), by_names)


def _key(part: Formula | Automaton, subtracted: bool) -> Hashable:
    return part.pattern.text if isinstance(part, PatternAutomaton) else id(part), subtracted
