"""The sweep with sympy as its algebra: a set as a product of sums."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from sympy import Identity, MatAdd, MatrixExpr, Tuple

from pathalg.paths.lattice import DEAD, Lattice, State, sweep
from pathalg.symbolic.matrices import KroneckerProduct, MatrixSymbol
from pathalg.symbolic.printers import LATEX, TEXT, Printer
from pathalg.symbolic.terms import D, N, operator, product, source_term, summed, unembedding, zero


class Where(MatrixExpr):  # type: ignore[misc]
    """An expression with abbreviations, as in "T = U x_1, where x_1 = …".

    Its arguments are the expression, and then a (name, value) for each abbreviation, from the input on.
    """

    @property
    def shape(self) -> Any:
        return self.args[0].shape

    @property
    def free_symbols(self) -> set[Any]:
        return set().union(*(arg.free_symbols for arg in self.args)) - {name for name, _ in self.args[1:]}

    def doit(self, **_: object) -> MatrixExpr:
        values: dict[MatrixExpr, MatrixExpr] = {}
        for name, value in self.args[1:]:
            values[name] = value.xreplace(values)
        return self.args[0].xreplace(values)

    def _eval_expand_basic(self, **_: object) -> MatrixExpr:
        return self.doit()

    def _sympystr(self, _printer: object) -> str:
        return "\n".join(" ".join(pieces) for pieces in equations(TEXT, self))

    def _latex(self, _printer: object) -> str:
        lines = (" ".join(pieces) for pieces in equations(LATEX, self))
        return "\\begin{gathered}" + " \\\\ ".join(lines) + "\\end{gathered}"


def equations(printer: Printer, form: MatrixExpr, folded: bool = True) -> list[list[str]]:
    """A factored form as printed equations: T, and then the streams that it abbreviates, from the output back."""
    body, *named = form.args if isinstance(form, Where) else [form]
    return printer.equations([("T", body), *((printer(name), value) for name, value in reversed(named))], folded)


def factored(lattice: Lattice) -> MatrixExpr:
    graph, applied = lattice.graph, lattice.graph.many_sources
    if lattice.empty:
        return zero(graph)
    identity = Identity(N * D)
    named: list[Tuple] = []

    def stage(n: int, states: Sequence[State], below: list[MatrixExpr]) -> list[MatrixExpr]:
        sources, steps = lattice.stages[n].sources, lattice.stages[n].steps
        factors: list[dict[int, list[MatrixExpr]]] = [defaultdict(list) for _ in states]
        for state, factor in zip(states, factors, strict=True):
            factor[state.skip].append(unembedding(graph.rule) if n == len(lattice.stages) - 1 else identity)
            for step, i in zip(steps, state.steps, strict=True):
                factor[i].append(operator(step, graph.rule))
            factor.pop(DEAD, None)
        # A stream is named if it would be written out twice, or would nest a sum inside a sum.
        uses = Counter(i for factor in factors for i in factor)
        for i in sorted(uses):
            multiplied = any(factor.get(i, [identity]) != [identity] for factor in factors)
            long = not isinstance(below[i], MatrixSymbol | KroneckerProduct)
            if (uses[i] > 1 and long) or (multiplied and n > 1 and isinstance(below[i], MatAdd)):
                named.append(Tuple(MatrixSymbol(f"x_{len(named) + 1}", *below[i].shape), below[i]))
                below[i] = named[-1][0]
        return [
            summed(
                [below[i] if ops == [identity] else product([summed(ops), below[i]]) for i, ops in factor.items()]
                + [source_term(s, graph.rule, applied) for s, yes in zip(sources, state.sources, strict=True) if yes]
            )
            for state, factor in zip(states, factors, strict=True)
        ]

    nothing: list[MatrixExpr] = []
    body = sweep(lattice, stage, nothing)[0]
    return Where(body, *named) if named else body
