"""A path as users hold it: one that a notebook shows as its term."""

from pathalg.model import nodes


class Path(nodes.Path):
    """One term of the expansion: a source, and the steps after it.

    It prints in the pattern notation, equals that text, and is accepted wherever a set of paths is.

    Attributes:
        source: Where it starts, such as `tok`.
        steps: What it crosses, from input to output, each with the port that it enters by.
        nodes: The source, and then the head, MLP, neuron or feature of each step.
        order: The number of heads.
        positions: The position that each node writes, or None if the path is summed over positions.
        rule: The name of the rule that it is a term of.

    Example:
        >>> path = next(iter(pa.expand("2x2", "0.1 1.0")))
        >>> str(path), path.order
        ('tok 0.1 1.0', 2)
    """

    def _repr_latex_(self) -> str:
        from pathalg.symbolic.printers import LATEX  # sympy is slow to import
        from pathalg.symbolic.terms import term

        return f"${LATEX(term(self))}$"


def displayed(path: nodes.Path) -> Path:
    return Path(path.source, path.steps, path.rule, path.positions)
