"""Batched covariance algebra for dense matrices (..., d, d) and diagonals (..., d)."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from typing import NamedTuple

import numpy as np

from emcli.rows import Array

# A matrix is singular if a column's conditional variance is below this fraction of its variance.
SINGULARITY_TOLERANCE = 1e-13
BAND_SIZE = 32


class Factors(NamedTuple):
    """The factors of a covariance S. They are all NaN where S is not positive definite."""

    inverse_cholesky: Array  # W with W S W' = I
    precision: Array
    log_det: Array


class _Triangle(NamedTuple):
    """The entries of a symmetric matrix's upper triangle, by diagonals."""

    in_matrix: Array  # the index of each entry in the flattened matrix
    copies: Array  # its multiplicity: 1 on the diagonal, else 2
    position: Array  # (d, d) the index in the triangle of each matrix entry


@cache
def _get_triangle(d: int) -> _Triangle:
    offset, i = np.nonzero(np.tri(d)[::-1])
    j = i + offset
    position = np.zeros((d, d), np.intp)
    position[i, j] = position[j, i] = np.arange(len(i))
    return _Triangle(i * d + j, 1.0 + (i != j), position)


class CovarianceRepresentation(ABC):
    """Operations on covariances in one storage format. Leading axes are batch axes."""

    def __reduce__(self) -> str:
        """Pickle by name, because the two instances are compared by identity."""
        return "DENSE" if self is DENSE else "DIAGONAL"

    def compute_volume(self, matrix: Array) -> Array:
        """Return the d-th root of the determinant."""
        return np.exp(self.compute_log_det(matrix) / matrix.shape[-1])

    @abstractmethod
    def broadcast(self, scalar: Array) -> Array:
        """Reshape one `scalar` per component so that it can multiply a covariance."""

    @abstractmethod
    def outer(self, u: Array, v: Array) -> Array:
        """Return u v'."""

    @abstractmethod
    def apply_matrix(self, matrix: Array, vector: Array) -> Array: ...

    @abstractmethod
    def multiply_matrices(self, left: Array, right: Array) -> Array: ...

    @abstractmethod
    def compute_product_trace(self, left: Array, right: Array) -> Array: ...

    @abstractmethod
    def get_variances(self, matrix: Array) -> Array: ...

    @abstractmethod
    def from_variances(self, variances: Array) -> Array: ...

    @abstractmethod
    def to_matrix(self, matrix: Array) -> Array: ...

    @abstractmethod
    def from_matrix(self, matrix: Array) -> Array: ...

    @abstractmethod
    def symmetrize(self, matrix: Array) -> Array: ...

    @abstractmethod
    def correlate_draws(self, matrix: Array, standard: Array) -> Array:
        """Transform `standard` normal draws (d, m) to have covariance `matrix`."""

    @abstractmethod
    def factorize(self, matrix: Array) -> Factors: ...

    @abstractmethod
    def compute_log_det(self, matrix: Array) -> Array: ...

    @abstractmethod
    def compute_min_sd_ratio(self, matrix: Array, other: Array) -> Array:
        """Return the minimum over directions of sd under `matrix` / sd under `other`."""

    @abstractmethod
    def compute_distances(self, factors: Factors, delta: Array) -> Array:
        """Return squared Mahalanobis distances (b, k, m) of deviations `delta` (b, k, d, m)."""

    @abstractmethod
    def compute_scatter(self, weighted: Array, delta: Array) -> Array:
        """Return the sum over rows of the outer products of `weighted` and `delta`."""

    @abstractmethod
    def count_products(self, d: int) -> int:
        """Return the number of distinct products x_i x_j in a quadratic form x'Ax."""

    @abstractmethod
    def fill_products(self, x: Array, out: Array) -> None:
        """Write those products for the rows `x` (d, m) into `out`."""

    @abstractmethod
    def get_product_coefficients(self, matrix: Array) -> Array:
        """Return the coefficients of the products in x'Ax, where A is `matrix`."""

    @abstractmethod
    def from_products(self, sums: Array, d: int) -> Array:
        """Arrange the `sums` of the products as a covariance."""


class Diagonal(CovarianceRepresentation):
    """Covariances stored as their diagonals."""

    def broadcast(self, scalar: Array) -> Array:
        return scalar[..., None]

    def outer(self, u: Array, v: Array) -> Array:
        return u * v

    def apply_matrix(self, matrix: Array, vector: Array) -> Array:
        return matrix * vector

    def multiply_matrices(self, left: Array, right: Array) -> Array:
        return left * right

    def compute_product_trace(self, left: Array, right: Array) -> Array:
        return (left * right).sum(-1)

    def get_variances(self, matrix: Array) -> Array:
        return matrix

    def from_variances(self, variances: Array) -> Array:
        return variances

    def to_matrix(self, matrix: Array) -> Array:
        return DENSE.from_variances(matrix)

    def from_matrix(self, matrix: Array) -> Array:
        return DENSE.get_variances(matrix)

    def symmetrize(self, matrix: Array) -> Array:
        return matrix

    def correlate_draws(self, matrix: Array, standard: Array) -> Array:
        return np.sqrt(matrix)[:, None] * standard

    def factorize(self, matrix: Array) -> Factors:
        return Factors(1 / np.sqrt(matrix), 1 / matrix, self.compute_log_det(matrix))

    def compute_log_det(self, matrix: Array) -> Array:
        return np.log(matrix).sum(-1)

    def compute_min_sd_ratio(self, matrix: Array, other: Array) -> Array:
        return np.sqrt((matrix / other).min(-1))

    def compute_distances(self, factors: Factors, delta: Array) -> Array:
        return (factors.precision[..., None, :] @ (delta * delta))[..., 0, :]

    def compute_scatter(self, weighted: Array, delta: Array) -> Array:
        return np.vecdot(weighted, delta)

    def count_products(self, d: int) -> int:
        return d

    def fill_products(self, x: Array, out: Array) -> None:
        np.multiply(x, x, out=out)

    def get_product_coefficients(self, matrix: Array) -> Array:
        return matrix

    def from_products(self, sums: Array, d: int) -> Array:
        return sums


class Dense(CovarianceRepresentation):
    """Covariances stored as full matrices."""

    def broadcast(self, scalar: Array) -> Array:
        return scalar[..., None, None]

    def outer(self, u: Array, v: Array) -> Array:
        return u[..., :, None] * v[..., None, :]

    def apply_matrix(self, matrix: Array, vector: Array) -> Array:
        return (matrix @ vector[..., None])[..., 0]

    def multiply_matrices(self, left: Array, right: Array) -> Array:
        return left @ right

    def compute_product_trace(self, left: Array, right: Array) -> Array:
        return (left * right).sum((-2, -1))

    def get_variances(self, matrix: Array) -> Array:
        return matrix.diagonal(0, -2, -1)

    def from_variances(self, variances: Array) -> Array:
        return variances[..., None] * np.eye(variances.shape[-1])

    def to_matrix(self, matrix: Array) -> Array:
        return matrix

    def from_matrix(self, matrix: Array) -> Array:
        return self.symmetrize(matrix)

    def symmetrize(self, matrix: Array) -> Array:
        return (matrix + matrix.mT) / 2

    def correlate_draws(self, matrix: Array, standard: Array) -> Array:
        return np.linalg.cholesky(matrix) @ standard

    def factorize(self, matrix: Array) -> Factors:
        root = compute_inverse_cholesky(matrix)
        inverse_pivots = np.square(self.get_variances(root))
        inverse_pivots[inverse_pivots * self.get_variances(matrix) >= 1 / SINGULARITY_TOLERANCE] = (
            np.nan
        )
        return Factors(root, root.mT @ root, -np.log(inverse_pivots).sum(-1))

    def compute_log_det(self, matrix: Array) -> Array:
        sign, log_det = np.linalg.slogdet(matrix)
        return np.where(sign > 0, log_det, np.nan)

    def compute_min_sd_ratio(self, matrix: Array, other: Array) -> Array:
        root = compute_inverse_cholesky(other)
        relative = np.nan_to_num(root @ matrix @ root.mT, posinf=0, neginf=0)
        return np.sqrt(np.linalg.eigvalsh(relative)[..., 0].clip(1e-30))

    def compute_distances(self, factors: Factors, delta: Array) -> Array:
        d, root, whitened = delta.shape[2], factors.inverse_cholesky, np.empty(delta.shape)
        for start in range(0, d, BAND_SIZE):  # in bands, to skip most of the triangle's zeros
            band, end = slice(start, start + BAND_SIZE), start + BAND_SIZE
            root_band, whitened_band = root[..., band, :end], whitened[..., band, :]
            np.matmul(root_band, delta[..., :end, :], out=whitened_band)
        return np.ones(d) @ np.square(whitened, out=whitened)

    def compute_scatter(self, weighted: Array, delta: Array) -> Array:
        return weighted @ delta.mT

    def count_products(self, d: int) -> int:
        return d * (d + 1) // 2

    def fill_products(self, x: Array, out: Array) -> None:
        start = 0
        for length in range(len(x), 0, -1):  # by diagonals, each of which is one flat loop
            np.multiply(x[:length], x[-length:], out=out[start : start + length])
            start += length

    def get_product_coefficients(self, matrix: Array) -> Array:
        triangle = _get_triangle(matrix.shape[-1])
        return matrix.reshape(*matrix.shape[:-2], -1).take(triangle.in_matrix, -1) * triangle.copies

    def from_products(self, sums: Array, d: int) -> Array:
        return sums.take(_get_triangle(d).position, -1)


DIAGONAL = Diagonal()
DENSE = Dense()


MIN_ELIMINATION_BATCH, MAX_ELIMINATION_COLUMNS = 40, 24
_min_elimination_batch = ContextVar("min_elimination_batch", default=MIN_ELIMINATION_BATCH)


@contextmanager
def use_batch_invariant_factors() -> Iterator[None]:
    """Factorize by one algorithm at any batch size, so that rounding does not depend on it."""
    with _min_elimination_batch.set(0):
        yield


def compute_inverse_cholesky(matrix: Array) -> Array:
    """Return inverse lower Cholesky factors, which are NaN unless `matrix` is positive definite."""
    d = matrix.shape[-1]
    if d == 1:
        return 1 / np.sqrt(matrix)
    if matrix.size < _min_elimination_batch.get() * d * d or d > MAX_ELIMINATION_COLUMNS:
        with suppress(np.linalg.LinAlgError):
            return _invert_triangular(np.linalg.cholesky(matrix))
    return _invert_by_elimination(matrix)


def _invert_triangular(lower: Array) -> Array:
    """Invert `lower` blockwise. NumPy's general inverse needs six times the operations."""
    if lower.shape[-1] <= MAX_ELIMINATION_COLUMNS:
        return np.linalg.inv(lower.mT).mT
    top, bottom = slice(lower.shape[-1] // 2), slice(lower.shape[-1] // 2, None)
    inverse = np.zeros_like(lower)
    first = inverse[..., top, top] = _invert_triangular(lower[..., top, top])
    second = inverse[..., bottom, bottom] = _invert_triangular(lower[..., bottom, bottom])
    inverse[..., bottom, top] = -second @ lower[..., bottom, top] @ first
    return inverse


def _invert_by_elimination(matrix: Array) -> Array:
    """Reduce [S | I] to [L' | inv(L)] by row operations, vectorized over the batch.

    For many small matrices this is faster than LAPACK, and a failure affects only its matrix.
    """
    d = matrix.shape[-1]
    rows = np.empty((d, 2 * d, matrix.size // d**2))  # with the batch last, for long inner loops
    rows[:, :d], rows[:, d:] = matrix.reshape(-1, d, d).T, np.eye(d)[..., None]
    for j in range(d):
        unfinished = slice(j + 1, d + j + 1)  # further on, row j of the right half is still 0
        pivot_row = rows[j, unfinished]
        pivot_row /= np.sqrt(rows[j, j])
        rows[j + 1 :, unfinished] -= pivot_row[: d - j - 1, None] * pivot_row
    return np.ascontiguousarray(rows[:, d:].transpose(2, 0, 1)).reshape(matrix.shape)
