"""Two of sympy's matrix classes, taught the algebra that a reader of the paper expects of them.

They keep sympy's names, and equal sympy's own objects with the same arguments, so users can mix the two.
"""

from typing import Any

import sympy
from sympy import Identity, MatMul, MatrixExpr, ZeroMatrix


class MatrixSymbol(sympy.MatrixSymbol):  # type: ignore[misc]
    """Substituting the number 0 for one puts in a zero matrix of its shape."""

    __hash__ = sympy.MatrixSymbol.__hash__

    def __eq__(self, other: object) -> bool:
        return isinstance(other, sympy.MatrixSymbol) and self.args == other.args

    def _subs(self, old: Any, new: Any, **hints: object) -> Any:
        if self == old:
            return ZeroMatrix(*self.shape) if new == 0 else new
        return super()._subs(old, new, **hints)


class KroneckerProduct(sympy.KroneckerProduct):  # type: ignore[misc]
    """It is zero if a factor is, and `expand` applies the mixed-product rule, (A B) ⊗ (V W) = (A ⊗ V) (B ⊗ W)."""

    __hash__ = sympy.KroneckerProduct.__hash__

    def __new__(cls, *args: Any) -> Any:
        product = super().__new__(cls, *args)
        is_zero = any(factor.is_ZeroMatrix for arg in args for factor in _factors(arg))
        return ZeroMatrix(*product.shape) if is_zero else product

    def __eq__(self, other: object) -> bool:
        return isinstance(other, sympy.KroneckerProduct) and self.args == other.args

    def doit(self, **hints: object) -> Any:
        """sympy's result is of its own class, perhaps with numbers in front."""
        *numbers, product = _factors(super().doit(**hints))
        product = KroneckerProduct(*product.args) if isinstance(product, sympy.KroneckerProduct) else product
        return MatMul(*numbers, product) if numbers else product

    def _eval_expand_basic(self, **_: object) -> Any:
        """A path's term becomes one factor for each step, which is how the factored form multiplies out.

        A head's two matrices have the same superscript. W_U and W_E go with the identity.
        """
        if len(self.args) != 2 or not self.args[0].is_square:
            return self
        across = [factor for factor in _factors(self.args[0]) if not factor.is_Identity]
        steps = []
        for within in _factors(self.args[1]):
            paired = across and _superscript(across[0]) == _superscript(within)
            steps.append((across.pop(0) if paired else Identity(self.args[0].rows), within))
        if across or len(steps) == 1 or not all(factor.is_Matrix for step in steps for factor in step):
            return self
        return MatMul(*(KroneckerProduct(*step) for step in steps))


def _factors(expr: MatrixExpr) -> tuple[Any, ...]:
    return tuple(expr.args) if isinstance(expr, MatMul) else (expr,)


def _superscript(factor: MatrixExpr) -> str:
    return str(factor).partition("^")[2]
