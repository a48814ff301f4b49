"""A matrix kept as the product of two thin ones."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor

from pathalg.analyses.result import ModelResult, Summarised
from pathalg.errors import PathalgError
from pathalg.isolation import plain_torch
from pathalg.rendering import charts
from pathalg.rendering.style import UNSIGNED
from pathalg.rendering.table import Table
from pathalg.rendering.views import Plot
from pathalg.text import number
from pathalg.types import Record

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class MatrixSummary(ModelResult):
    """What is printed, drawn and saved of a `FactoredMatrix`.

    Attributes:
        shape: The numbers of rows and columns.
        norm: The Frobenius norm.
        eigenvalue_score: For a square matrix, Σλ / Σ|λ|, which is 1 if it copies. Otherwise None.
        singular_values: Largest first, without those that its low rank forces to zero.

    Example:
        >>> pa.matrix("two-layer", ov="1.0").summary.shape
        (4096, 4096)
    """

    kind: ClassVar = "matrix"

    shape: tuple[int, int]
    norm: float
    eigenvalue_score: float | None
    singular_values: list[float]

    def records(self) -> list[Record]:
        """One dict for each singular value."""
        return [{"index": i, "singular_value": value} for i, value in enumerate(self.singular_values)]

    def table(self) -> Table:
        size = f"{self.shape[0]:,} by {self.shape[1]:,}, of rank at most {len(self.singular_values)}"
        below = [f"Frobenius norm {number(self.norm, '')}"]
        if self.eigenvalue_score is not None:
            below.append(f"eigenvalue score (Σλ / Σ|λ|) {number(self.eigenvalue_score)}")
        rows = [{"index": i, "singular value": value} for i, value in enumerate(self.singular_values[:10])]
        return Table([*self.notes, size], rows, below)

    def _spectrum(self) -> Figure:
        figure, axes = charts.new_figure(2.8, "".join(self.notes[:1]))
        axes.plot(self.singular_values, ".-", color=UNSIGNED)
        axes.set(xlabel="index", ylabel="singular value", ylim=(0, None))
        return figure

    views: ClassVar = {"spectrum": Plot(_spectrum)}


@dataclass(frozen=True, eq=False, repr=False)
class FactoredMatrix(Summarised):
    """A matrix kept as `left @ right`, which is never multiplied out unless you ask for `dense()`.

    It can be indexed, and multiplied with `@` by another such matrix or a tensor.

    Attributes:
        left: A tensor [rows, inner].
        right: A tensor [inner, columns].
        model: The name of the model, for a matrix that `pathalg.matrix` gave.
        revision: Its commit on the hub, or None.
        notes: What the matrix is, and how it was made.

    Example:
        >>> ov = pa.matrix("two-layer", ov="1.0")
        >>> ov.shape, ov[:3, :5].dense().shape, len(ov.eigenvalues())
        ((4096, 4096), torch.Size([3, 5]), 32)
    """

    left: Tensor
    right: Tensor
    model: str = ""
    revision: str | None = None
    notes: tuple[str, ...] = ()

    @property
    def shape(self) -> tuple[int, int]:
        """The numbers of rows and columns."""
        return len(self.left), self.right.shape[1]

    @property
    def T(self) -> FactoredMatrix:
        """The transpose, still factored."""
        return FactoredMatrix(self.right.T, self.left.T)

    @plain_torch()
    def dense(self) -> Tensor:
        """The product as one tensor. A circuit's has the vocabulary's size squared, so index it first."""
        return self.left @ self.right

    @plain_torch()
    def __matmul__(self, other: FactoredMatrix | Tensor) -> Any:
        """Factored again, through the thinner middle. With a vector it is a vector."""
        other = other if isinstance(other, FactoredMatrix) else torch.as_tensor(other).to(self.left)
        if len(other.left if isinstance(other, FactoredMatrix) else other) != self.shape[1]:
            raise PathalgError(f"cannot multiply shapes {self.shape} and {tuple(other.shape)}: transpose one")
        if isinstance(other, Tensor):
            return FactoredMatrix(self.left, self.right @ other) if other.ndim > 1 else self.left @ (self.right @ other)
        core = self.right @ other.left
        if core.shape[0] <= core.shape[1]:
            return FactoredMatrix(self.left, core @ other.right)
        return FactoredMatrix(self.left @ core, other.right)

    def __rmatmul__(self, other: Tensor) -> Any:
        return self.T @ other if other.ndim == 1 else (self.T @ other.T).T

    @plain_torch()
    def __getitem__(self, index: Any) -> Any:
        """Rows, or rows and columns, each picked on its own. A whole number gives a tensor."""
        rows, columns = index if isinstance(index, tuple) else (index, slice(None))
        if isinstance(rows, str) or isinstance(columns, str):
            raise PathalgError("a matrix is indexed by numbers: give token ids, not text")
        left, right = self.left[rows], self.right[:, columns]
        return FactoredMatrix(left, right) if left.ndim == right.ndim == 2 else left @ right

    @plain_torch()
    def svd(self) -> tuple[Tensor, Tensor, Tensor]:
        """The tensors U, S and Vh of the singular value decomposition, as `torch.linalg.svd` gives them."""
        (q_left, r_left), (q_right, r_right) = torch.linalg.qr(self.left), torch.linalg.qr(self.right.T)
        u, s, vh = torch.linalg.svd(r_left @ r_right.T, full_matrices=False)
        return q_left @ u, s, vh @ q_right.T

    @plain_torch()
    def eigenvalues(self) -> Tensor:
        """A square matrix's eigenvalues, without those that its low rank forces to zero, since λ(AB) = λ(BA)."""
        if self.shape[0] != self.shape[1]:
            raise PathalgError(f"a matrix of shape {self.shape} has no eigenvalues: use svd()")
        return eigvals(self.right @ self.left if len(self.right) < len(self.left) else self.dense())

    @plain_torch()
    def norm(self) -> float:
        """The Frobenius norm, by ‖AB‖² = Tr(AᵀA · BBᵀ)."""
        return float(((self.left.T @ self.left) * (self.right @ self.right.T)).sum().clamp(min=0).sqrt())

    @cached_property
    def summary(self) -> MatrixSummary:
        """All that it prints and draws, which is what `pathalg.read` gives once it is saved."""
        square = self.shape[0] == self.shape[1]
        return MatrixSummary(
            model=self.model,
            revision=self.revision,
            notes=list(self.notes),
            shape=self.shape,
            norm=self.norm(),
            eigenvalue_score=float(positivity(self.eigenvalues())) if square else None,
            singular_values=self.svd()[1].tolist(),
        )

    def __repr__(self) -> str:
        return str(self)


def positivity(eigenvalues: Tensor) -> Tensor:
    """Σλ / Σ|λ| over the last dimension: 1 for a matrix that copies, and 0 for the zero matrix."""
    return (eigenvalues.real.sum(-1) / eigenvalues.abs().sum(-1)).nan_to_num(0.0)


def eigvals(matrices: Tensor) -> Tensor:
    """Apple's MPS has no kernel for these, so there they are found on the CPU."""
    return torch.linalg.eigvals(matrices.cpu() if matrices.is_mps else matrices)
