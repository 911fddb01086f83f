"""The 14 covariance structures of Celeux and Govaert (1995).

A code's letters say whether volume, shape and orientation are Equal across components, Variable, or
the Identity. The first two letters select an estimator, and the third the axes in which it is
applied. Every estimator takes scatter matrices (b, k, ...), counts (b, k) and the current volumes
(b, k).
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from emcli.distributions import STRUCTURE_NAMES
from emcli.distributions.normal.covariance import DENSE, DIAGONAL, CovarianceRepresentation
from emcli.distributions.parameters import LocalCoordinates, Params, make_linear_coordinates
from emcli.rows import Array

type Estimator = Callable[[CovarianceRepresentation, Array, Array, Array], Array]

MAX_HALVINGS = 12
NEWTON_VARIANCE_RATIO = 1e4  # of two components along a common axis, to try Newton's step
MAX_NEWTON_COLUMNS = 24  # its Hessian has d (d - 1) / 2 rows
NEWTON_DAMPING = 1e-12  # of the Hessian's diagonal, so that no pivot is exactly 0
ROUNDING_TOLERANCE = 1e-12  # a smaller relative change in Q is rounding error


def _pool_components(values: Array) -> Array:
    """Return the sum over components, repeated for each component."""
    return values.sum(1, keepdims=True).repeat(values.shape[1], 1)


def _estimate_unconstrained(
    form: CovarianceRepresentation, scatter: Array, count: Array, volume: Array
) -> Array:
    return scatter / form.broadcast(count)


def _estimate_tied(
    form: CovarianceRepresentation, scatter: Array, count: Array, volume: Array
) -> Array:
    return _pool_components(scatter) / form.broadcast(_pool_components(count))


def _estimate_spherical(
    form: CovarianceRepresentation, scatter: Array, count: Array, volume: Array
) -> Array:
    return (scatter.mean(-1) / count)[..., None].repeat(scatter.shape[-1], -1)


def _estimate_tied_spherical(
    form: CovarianceRepresentation, scatter: Array, count: Array, volume: Array
) -> Array:
    return _estimate_spherical(form, _pool_components(scatter), _pool_components(count), volume)


def _estimate_equal_volume(
    form: CovarianceRepresentation, scatter: Array, count: Array, volume: Array
) -> Array:
    volumes = form.compute_volume(scatter)
    return scatter * form.broadcast(_pool_components(volumes) / _pool_components(count) / volumes)


def _estimate_equal_shape(
    form: CovarianceRepresentation, scatter: Array, count: Array, volume: Array
) -> Array:
    """Update the shape given the volumes, then the volumes. There is no closed form."""
    shape = (scatter / form.broadcast(volume)).sum(1, keepdims=True)
    fitted = form.compute_product_trace(scatter, form.factorize(shape).precision)
    return shape * form.broadcast(fitted / (count * scatter.shape[-1]))


ESTIMATORS: dict[str, Estimator] = {
    "EI": _estimate_tied_spherical,
    "VI": _estimate_spherical,
    "EE": _estimate_tied,
    "VE": _estimate_equal_shape,
    "EV": _estimate_equal_volume,
    "VV": _estimate_unconstrained,
}


def _compute_eigh(matrix: Array) -> tuple[Array, Array]:
    """Return eigenvalues and eigenvectors, treating non-finite entries as 0."""
    return np.linalg.eigh(np.where(np.isfinite(matrix), matrix, 0))


def _find_common_axes(covariance: Array) -> Array:
    """Return the components' common eigenvectors (b, 1, d, d). Unequal weights break ties."""
    size = DENSE.get_variances(covariance).sum(-1) * np.sqrt(np.arange(2, covariance.shape[1] + 2))
    return _compute_eigh((covariance / DENSE.broadcast(size)).sum(1, keepdims=True))[1]


def _compute_jacobi_angles(scatter: Array, precisions: Array) -> Array:
    """Return the optimal angle of each pair of axes if no other pair rotates."""
    axis_scatter = DENSE.get_variances(scatter)
    contrast = precisions[..., None, :] - precisions[..., None]
    difference = axis_scatter[..., None] - axis_scatter[..., None, :]
    cosine_part, sine_part = (contrast * difference).sum(1), 2 * (contrast * scatter).sum(1)
    angles = np.tril(np.arctan2(-sine_part, cosine_part), -1) / 2
    return angles - angles.mT


def _compute_newton_angles(scatter: Array, precisions: Array) -> Array:
    """Return Newton's step in all the angles, or 0 where it is not a descent direction.

    Let B_i = sum_k precisions_ki scatter_k, and let G have the columns B_i e_i. To second order,
    the rotation exp(X) changes the loss by 2 tr(G' X) + sum_i x_i' (B_i - (G + G') / 2) x_i.
    """
    b, k, d = precisions.shape
    rows, columns = np.nonzero(np.tri(d, k=-1))
    pairs = np.arange(len(rows))
    basis = np.zeros((d, d, len(pairs)))  # basis[i] maps the angles to x_i
    basis[columns, rows, pairs], basis[rows, columns, pairs] = 1, -1
    weighted = (precisions.mT @ scatter.reshape(b, k, -1)).reshape(b, d, d, d)
    slopes = weighted.diagonal(0, 1, 3)
    products = (weighted - DENSE.symmetrize(slopes)[:, None]) @ basis
    hessian = products[:, columns, rows] - products[:, rows, columns]
    hessian[:, pairs, pairs] += NEWTON_DAMPING * (1 + np.abs(hessian[:, pairs, pairs]))
    gradient = slopes[:, rows, columns] - slopes[:, columns, rows]
    step = np.linalg.solve(hessian, -gradient[..., None])[..., 0]
    step[np.vecdot(step, gradient) >= 0] = 0
    angles = np.zeros((b, d, d))
    angles[:, rows, columns] = step / np.abs(step).max(1, keepdims=True, initial=1)
    return angles - angles.mT


def _rotate_axes(axes: Array, scatter: Array, variances: Array) -> Array:
    """Rotate the common `axes` to lower the loss, sum_k tr(scatter_k precision_k).

    Jacobi's step is reliable far from the optimum, but treats the pairs of axes as independent. It
    stalls if a scatter is nearly singular, and Newton's does not. Each is a skew matrix (b, d, d)
    that is halved while it overshoots, and the better one is taken.
    """
    b, _, d = variances.shape
    precisions, along_axes = 1 / variances, axes.mT @ scatter @ axes
    steps = [_compute_jacobi_angles(along_axes, precisions)]
    runs = np.flatnonzero((variances.max(1) > NEWTON_VARIANCE_RATIO * variances.min(1)).any(1))
    if runs.size and 2 < d <= MAX_NEWTON_COLUMNS:
        steps.append(steps[0].copy())  # so that the other runs do not depend on the batch
        steps[1][runs] = _compute_newton_angles(along_axes[runs], precisions[runs])
    skew = np.stack(steps)[:, :, None] / 2
    skew[~np.isfinite(skew)] = 0
    previous_loss = np.vecdot(precisions, DENSE.get_variances(along_axes)).sum(1)
    identity = np.eye(d)
    for _ in range(MAX_HALVINGS):
        rotation = np.linalg.solve(identity - skew, identity + skew)  # Cayley's transform
        axis_scatter = np.vecdot(rotation.mT, (along_axes @ rotation).mT)
        loss = np.vecdot(precisions, axis_scatter).sum(2)  # (steps, b)
        has_overshot = loss > previous_loss * (1 + ROUNDING_TOLERANCE)
        if not has_overshot.any():
            break
        skew[has_overshot] /= 2
    rotation[has_overshot] = identity
    return axes @ rotation[loss.argmin(0), np.arange(b)]


class Structure(NamedTuple):
    code: str

    @classmethod
    def from_name(cls, name: str, d: int) -> Structure:
        code = STRUCTURE_NAMES.get(name, name)
        return cls(code[0] + "II" if d == 1 else code)

    @property
    def representation(self) -> CovarianceRepresentation:
        return DIAGONAL if self.code[2] == "I" else DENSE

    @property
    def is_shared(self) -> bool:
        """Whether all components have the same covariance."""
        return "V" not in self.code

    @property
    def is_convex(self) -> bool:
        """Whether the set of feasible covariances is convex."""
        return self.is_shared or "E" not in self.code

    @property
    def is_affine_invariant(self) -> bool:
        """Whether the model is invariant under linear transformations of the columns."""
        return self.code[1] == self.code[2] != "I"

    @property
    def is_spherical(self) -> bool:
        return self.code[1] == "I"

    @property
    def has_free_matrices(self) -> bool:
        """Whether each component has a shape and an orientation of its own."""
        return self.code[1:] == "VV"

    @property
    def has_closed_form(self) -> bool:
        """Whether one call of `estimate` maximizes Q."""
        return self.code[:2] != "VE" and self.code[1:] != "VE"

    def count_parameters(self, k: int, d: int) -> int:
        copies = {"I": 0, "E": 1, "V": k}
        sizes = (1, d - 1, d * (d - 1) // 2)
        return sum(copies[letter] * size for letter, size in zip(self.code, sizes, strict=True))

    def compute_axes(self, covariance: Array) -> Array:
        """Return the principal axes of a feasible `covariance`, as columns."""
        return (
            _find_common_axes(covariance) if self.code[2] == "E" else _compute_eigh(covariance)[1]
        )

    def estimate(self, scatter: Array, count: Array, current: Array, rotate: bool = True) -> Array:
        """Return covariances that maximize Q or, without a closed form, improve on `current`."""
        estimator = ESTIMATORS[self.code[:2]]
        volume = (
            self.representation.compute_volume(current)
            if estimator is _estimate_equal_shape
            else count
        )
        if self.representation is DIAGONAL or self.is_affine_invariant:
            return estimator(self.representation, scatter, count, volume)
        if self.code[2] == "V":
            along_axes, axes = _compute_eigh(scatter)
        else:
            axes = _find_common_axes(current)
            if rotate:
                axes = _rotate_axes(axes, scatter, DENSE.get_variances(axes.mT @ current @ axes))
            along_axes = DENSE.get_variances(axes.mT @ scatter @ axes)
        return (axes * estimator(DIAGONAL, along_axes, count, volume)[..., None, :]) @ axes.mT

    def project_covariance(self, covariance: Array, weight: Array) -> Array:
        """Project `covariance` onto the structure, weighting the components by `weight`."""
        return self.estimate(
            covariance * self.representation.broadcast(weight), weight, covariance, rotate=False
        )


def make_mean_coordinates(mean: Array, covariance_matrix: Array, count: Array) -> LocalCoordinates:
    """Return coordinates that move each mean along the columns of its Cholesky factor."""
    k, d = mean.shape[1:]
    steps = np.linalg.cholesky(covariance_matrix[0]) / np.sqrt(count)[:, None, None]
    directions = np.einsum("kl,kij->kjli", np.eye(k), steps).reshape(k * d, k * d)
    return make_linear_coordinates("mean", mean, directions)


def make_covariance_coordinates(
    structure: Structure, covariance: Array, count: Array
) -> LocalCoordinates:
    """Return coordinates that keep `covariance` within `structure`.

    They map F F' to F R exp(diag(g)) R' F'. g changes volume and shape, and R = exp(X) changes
    orientation.
    """
    d = covariance.shape[-1]
    volume_letter, shape_letter, orientation_letter = list(structure.code)
    volume_basis, shape_basis = np.ones((1, 1, d)), (np.eye(d)[:-1] - np.eye(d)[1:])[:, None]
    scalings = np.concatenate(
        [
            _scale_directions(volume_letter, volume_basis, count),
            _scale_directions(shape_letter, shape_basis, count),
        ]
    )
    if structure.representation is DIAGONAL:
        return LocalCoordinates(
            len(scalings),
            lambda z: {"covariance": covariance * np.exp(np.tensordot(z, scalings, 1))},
        )

    factor, rotation_basis = _compute_rotation_basis(structure, covariance)
    rotations = _scale_directions(orientation_letter, rotation_basis, count)

    def to_params(z: Array) -> Params:
        g = np.tensordot(z[:, : len(scalings)], scalings, 1)
        x = np.tensordot(z[:, len(scalings) :], rotations, 1)
        root = factor @ (np.eye(d) + x + x @ x / 2) * np.exp(g / 2)[..., None, :]
        return {"covariance": root @ root.mT}

    return LocalCoordinates(len(scalings) + len(rotations), to_params)


def _compute_rotation_basis(structure: Structure, covariance: Array) -> tuple[Array, Array]:
    """Return F, and a basis for X with one element per pair of axes."""
    d = covariance.shape[-1]
    i, j = np.triu_indices(d, 1)
    upper = DENSE.outer(np.eye(d)[i], np.eye(d)[j])[:, None]
    if structure.is_affine_invariant:
        return np.linalg.cholesky(covariance[0]), upper + upper.mT
    axes = structure.compute_axes(covariance)[0]
    sds = np.sqrt(DENSE.get_variances(axes.mT @ covariance[0] @ axes))
    return axes * sds[:, None], (upper - upper.mT) * DENSE.outer(1 / sds, sds)


def _scale_directions(letter: str, basis: Array, count: Array) -> Array:
    """Scale `basis` (q, k or 1, d, ...) to directions (size, k, d, ...) of one standard error.

    Components move together if `letter` is E, separately if it is V, and not at all if it is I.
    """
    k = len(count)
    component_masks = {"I": np.zeros((0, k)), "E": np.ones((1, k)), "V": np.eye(k)}[letter]
    basis = np.broadcast_to(basis, (len(basis), k, *basis.shape[2:]))
    directions = np.einsum("wk,qk...->wqk...", component_masks, basis).reshape(-1, *basis.shape[1:])
    effect = directions if basis.ndim == 3 else directions + directions.mT
    length = np.sqrt((effect**2).sum(tuple(range(2, basis.ndim))) @ count / 2)
    return (directions.T / np.maximum(length, 1)).T
