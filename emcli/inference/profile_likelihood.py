"""Confidence limits from the modified signed root of the profile likelihood ratio.

The signed root r is standard normal only to order 1 / sqrt(n), which unbalances the tails in small
censored samples. r* = r + log(u / r) / r corrects that (Barndorff-Nielsen, 1986). Severini's (1999)
approximation of u needs only each row's score, so it serves every family and kind of censoring.

A limit is the most extreme value of an estimand on a contour of the likelihood. Newton's method
finds all the limits as one batch of t targets, with derivatives by finite differences.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from emcli.distributions.parameters import LocalCoordinates
from emcli.em.estep import EStep
from emcli.em.model import Mixture
from emcli.inference.estimands import Estimands
from emcli.rows import Array, Rows

STEP = 0.02  # of the finite differences, in standard errors
TOLERANCE, MAX_STEPS = 2e-3, 30
MAX_SHORTFALL = 0.05  # of r* at a limit
MAX_ADJUSTMENT = 0.75  # of |r* - r| / r*; a larger one shows that the expansion has failed
MAX_DISTANCE = 100.0  # in standard errors; a contour that is further away is unbounded


class Derivatives(NamedTuple):
    value: Array  # (...)
    gradient: Array  # (..., p)
    hessian: Array  # (..., p, p)


def make_stencil(p: int) -> Array:
    """Return the s offsets (s, p) at which `differentiate` needs a function's values."""
    axes, (i, j) = np.eye(p), np.triu_indices(p, 1)
    directions = STEP * np.vstack([axes, axes[i] + axes[j]])
    return np.vstack([np.zeros(p), directions, -directions])


def compute_gradient(values: Array, p: int) -> Array:
    """Return the gradient (..., p), given `values` (..., s) on the stencil."""
    up, down = np.split(values[..., 1:], 2, -1)
    return (up[..., :p] - down[..., :p]) / (2 * STEP)


def differentiate(values: Array, p: int) -> Derivatives:
    up, down = np.split(values[..., 1:] - values[..., :1], 2, -1)
    second, (i, j) = (up + down) / STEP**2, np.triu_indices(p, 1)
    hessian = second[..., :p, None] * np.eye(p)
    mixed = second[..., p:] - second[..., i] - second[..., j]
    hessian[..., i, j] = hessian[..., j, i] = mixed / 2
    return Derivatives(values[..., 0], compute_gradient(values, p), hessian)


class ProfileLikelihood:
    def __init__(self, model: Mixture, coordinates: LocalCoordinates, rows: Rows) -> None:
        """In `coordinates`, the fit is at 0 and the observed information is the identity."""
        self.model, self.coordinates, self.rows = model, coordinates, rows
        self.p, self.stencil = coordinates.size, make_stencil(coordinates.size)
        at_fit = self._evaluate_rows(np.zeros((1, self.p)))[0]
        self.log_density, self.scores = at_fit[:, 0], compute_gradient(at_fit, self.p)
        self.weighted_scores = self.scores * rows.counts[:, None]

    def _evaluate_rows(self, z: Array) -> Array:
        """Return the rows' log-densities (t, m, s) on the stencil around each of `z` (t, p)."""
        params = self.coordinates.to_params((z[:, None] + self.stencil).reshape(-1, self.p))
        log_density = EStep(self.model, params).compute_posterior(self.rows).log_density
        return log_density.reshape(len(z), -1, self.rows.size).mT

    def find_limits(self, estimands: Estimands, critical_value: float) -> Array:
        """Return the lower and upper limits (2, q). One that is not found is NaN."""
        q, to_params = len(estimands.values), self.coordinates.to_params
        signs, columns = np.repeat([-1, 1], q), np.tile(np.arange(q), 2)

        def solve(z: Array, targets: Array) -> Array:
            return estimands.solve(to_params(z))[np.arange(len(z)), columns[targets]]

        def differentiate_excess(z: Array, targets: Array) -> Derivatives:
            params = to_params((z[:, None] + self.stencil).reshape(-1, self.p))
            x = estimands.solve(to_params(z)).repeat(len(self.stencil), 0)
            excess = estimands.make_excess(params)(x).reshape(len(z), -1, q)
            own = excess[np.arange(len(z)), :, columns[targets]]
            return differentiate(signs[targets, None] * own, self.p)

        z, is_converged, is_unbounded = self._run_newton(
            differentiate_excess, 2 * q, critical_value
        )
        limits = solve(z, np.arange(2 * q))
        # Newton's method can also end at the opposite extreme of a contour that is not convex.
        is_on_own_side = ~(signs * (limits - estimands.values[columns]) < 0)
        limits = np.where(is_converged & is_on_own_side, limits, np.nan)
        return np.where(is_unbounded, estimands.bracket.ravel(), limits).reshape(2, q)

    def _run_newton(
        self,
        differentiate_excess: Callable[[Array, Array], Derivatives],
        target_count: int,
        critical_value: float,
    ) -> tuple[Array, Array, Array]:
        """Return each target's point (t, p), and masks of the converged and the unbounded."""
        active, previous = np.arange(target_count), np.zeros((target_count, self.p))
        directions = differentiate_excess(previous, active).gradient
        z = critical_value / 2 * directions / np.linalg.norm(directions, axis=1, keepdims=True)
        is_converged, is_unbounded = np.zeros((2, target_count), bool)
        active = active[np.isfinite(z).all(1)]
        z = np.nan_to_num(z)
        for _ in range(MAX_STEPS):
            if not active.size:
                break
            point = z[active]
            step, shortfall = self._compute_step(
                point, differentiate_excess(point, active), critical_value
            )
            length, distance = np.linalg.norm(step, axis=1), np.linalg.norm(point, axis=1)
            is_valid = np.isfinite(length) & (shortfall > -critical_value)
            step *= np.minimum(np.maximum(distance / 2, 1) / length, 1)[:, None]
            z[active] = np.where(is_valid[:, None], point + step, (point + previous[active]) / 2)
            previous[active[is_valid]] = point[is_valid]
            is_on_contour = np.abs(shortfall) < MAX_SHORTFALL
            is_converged[active] = is_on_contour & (length < TOLERANCE * np.maximum(distance, 1))
            is_unbounded[active] = is_valid & (shortfall > 0) & (distance > MAX_DISTANCE)
            active = active[~(is_converged | is_unbounded)[active]]
        return z, is_converged, is_unbounded

    def _compute_step(
        self, z: Array, excess: Derivatives, critical_value: float
    ) -> tuple[Array, Array]:
        """Return Newton's step (t, p) to the maximum of the excess on the contour, and r's gap."""
        by_row = self._evaluate_rows(z) - self.log_density[:, None]
        loss, slope, curvature = differentiate(-self.rows.counts @ by_row, self.p)
        root = np.sqrt(2 * loss)

        # The Lagrangian's curvature within the excess's level set, whose normal is `normal`.
        norm = np.linalg.norm(excess.gradient, axis=1)
        normal = excess.gradient / norm[:, None]
        along_normal = np.vecdot(slope, normal)
        curvature -= (along_normal / norm)[:, None, None] * excess.hessian
        outer = normal[:, :, None] * normal[:, None]
        projector = np.eye(self.p) - outer
        tangent = np.nan_to_num(projector @ curvature @ projector + outer, posinf=0, neginf=0)
        eigenvalues, axes = np.linalg.eigh(tangent)
        eigenvalues = np.abs(eigenvalues).clip(1e-3)

        # u = det(Q; S) / (det(I) sqrt(det(J))). Q takes the place of the normal's row in S.
        s = compute_gradient(by_row, self.p).mT @ self.weighted_scores
        q = by_row[..., 0] @ self.weighted_scores
        u = np.abs(np.linalg.det(projector @ s + normal[:, :, None] * q[:, None]))
        u /= np.linalg.det(self.scores.T @ self.weighted_scores) * np.sqrt(eigenvalues.prod(1))
        adjustment = np.log(u / root) / root
        is_usable = np.abs(adjustment) < MAX_ADJUSTMENT * critical_value
        shortfall = critical_value - np.where(is_usable, adjustment, 0) - root

        # Move to the ridge of the profile, and then along it until r has its target.
        inverse = projector @ (axes / eigenvalues[:, None]) @ axes.mT @ projector
        to_ridge = -np.matvec(inverse, slope)
        along_ridge = normal - np.matvec(inverse, np.matvec(curvature, normal))
        ridge_root = np.sqrt(np.maximum(2 * loss + np.vecdot(slope, to_ridge), loss / 2))
        distance = (shortfall + root - ridge_root) * ridge_root / np.vecdot(slope, along_ridge)
        return to_ridge + distance[:, None] * along_ridge, shortfall
