"""A path as a product, and a set as a sum.

Inputs and streams are stacked by position, so (A ⊗ W) x is the paper's A x Wᵀ. Under `frozen` a head is
A ⊗ W_OV, with norm scales folded into A and gains into W. Under the other rules a step is one operator.
If `tok` is a model's only source, a term is an operator on the one-hot tokens t, as in the paper.
Otherwise it is a vector: its operator applied to its source.
"""

from collections.abc import Iterable, Sequence

from sympy import Identity, MatAdd, MatMul, MatrixExpr, Symbol, ZeroMatrix

from pathalg.model.graph import Graph
from pathalg.model.kinds import Kind
from pathalg.model.nodes import PAST_THE_STREAM, TOK, Node, Path, Step
from pathalg.model.rules import RULES, Rule
from pathalg.symbolic.matrices import KroneckerProduct, MatrixSymbol

N, D, V = (Symbol(name, integer=True, positive=True) for name in ("n_pos", "d_model", "d_vocab"))
W_E, W_U = MatrixSymbol("W_E", D, V), MatrixSymbol("W_U", V, D)
TOKENS = MatrixSymbol("t", N * V, 1)


def product(factors: Sequence[MatrixExpr]) -> MatrixExpr:
    flat = [part for factor in factors for part in (factor.args if isinstance(factor, MatMul) else [factor])]
    return flat[0] if len(flat) == 1 else MatMul(*flat)


def summed(addends: Sequence[MatrixExpr]) -> MatrixExpr:
    """A sum in the order given. Left to itself, sympy would sort layer 10 before layer 2."""
    flat = [part for addend in addends for part in (addend.args if isinstance(addend, MatAdd) else [addend])]
    return addends[0] if len(addends) == 1 else MatAdd(*flat)


def pattern(head: object) -> MatrixSymbol:
    return MatrixSymbol(f"A^{head}", N, N)


def ov(head: object) -> MatrixSymbol:
    return MatrixSymbol(f"W_OV^{head}", D, D)


def in_kronecker_form(rule: Rule) -> bool:
    """Where heads are the only steps, each factors into its action across positions and within one."""
    return not rule.mlps_are_steps


def _named(symbol: str, node: Node) -> str:
    """The symbol with the node's numbers as its superscript, as in M^3."""
    return f"{symbol}^{str(node).removeprefix(node.kind.letter)}" if node.kind.numbers else symbol


def operator(step: Step, rule: Rule) -> MatrixExpr:
    """A range of heads is wrapped as a sum, so that it is bracketed as one."""
    if in_kronecker_form(rule):
        matrix = KroneckerProduct(pattern(step.node), ov(step.node))
    else:
        matrix = MatrixSymbol(_named(symbol_of(step.node.kind, step.port), step.node), N * D, N * D)
    return MatAdd(matrix) if step.is_head and step.node.count > 1 else matrix


def symbol_of(kind: Kind, port: str) -> str:
    """Q for a head's query, M for an MLP, and M_r for a mixture's router."""
    return port.upper() if kind.role == "head" else f"{kind.symbol}_{port}" if port else kind.symbol


def unembedding(rule: Rule) -> MatrixExpr:
    return KroneckerProduct(Identity(N), W_U) if in_kronecker_form(rule) else MatrixSymbol("U", N * V, N * D)


def source_term(source: Node, rule: Rule, applied: bool) -> MatrixExpr:
    """What a source writes to the stream, or for `bU` to the logits."""
    if source == TOK:
        embedding = KroneckerProduct(Identity(N), W_E) if in_kronecker_form(rule) else MatrixSymbol("E", N * D, N * V)
        return product([embedding, TOKENS]) if applied else embedding
    symbol = source.kind.symbol.lower() if source.is_component else source.kind.symbol  # a vector, and no operator
    return MatrixSymbol(_named(symbol, source), N * (V if source in PAST_THE_STREAM else D), 1)


def term(path: Path, applied: bool = False) -> MatrixExpr:
    rule = RULES[path.rule]
    source = source_term(path.source, rule, applied)
    if path.source in PAST_THE_STREAM:
        return source
    if not in_kronecker_form(rule):
        return product([unembedding(rule), *(operator(step, rule) for step in path.steps[::-1]), source])
    heads = [step.node for step in reversed(path.steps)]
    across = product([pattern(head) for head in heads] or [Identity(N)])
    if path.source != TOK:
        return product([KroneckerProduct(across, product([W_U, *map(ov, heads)])), source])
    whole = KroneckerProduct(across, product([W_U, *map(ov, heads), W_E]))
    return product([whole, TOKENS]) if applied else whole


def total(paths: Iterable[Path], graph: Graph) -> MatrixExpr:
    applied = graph.many_sources
    return summed([term(path, applied) for path in paths] or [zero(graph)])


def zero(graph: Graph) -> MatrixExpr:
    return ZeroMatrix(N * V, 1 if graph.many_sources else N * V)
