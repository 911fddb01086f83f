"""A normal regression with random effects: y = X beta + Z L v + e, where v ~ N(0, I) by subject.

"root" (b, k, q, q) is the lower triangular L, which is the same in all components. Z is an
intercept and some of the terms, standardized. The rows of a subject are evaluated together, and
each gets an equal part of their joint log-density.

The coefficients take a step of generalized least squares, and L one of parameter-expanded EM (Liu,
Rubin and Wu, 1998), which stays fast where a variance approaches 0.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from emcli.distributions.base import RANDOM_COVARIANCE, RANDOM_SD, Distribution, Kernel, Summarize
from emcli.distributions.combinators.regression import INFORMATION, SCORE, Regression
from emcli.distributions.design import Design, solve_scoring_step
from emcli.distributions.normal.covariance import DENSE, compute_inverse_cholesky
from emcli.distributions.normal.kernel import LOG_2_PI
from emcli.distributions.parameters import (
    TINY,
    Domain,
    LocalCoordinates,
    Params,
    Stats,
    concatenate_coordinates,
    make_linear_coordinates,
)
from emcli.rows import Array, Rng, Rows

ROOT = "root"
ROOT_SCORE, ROOT_INFORMATION = "root score", "root information"
EFFECT_SCATTER, SUBJECT_COUNT = "effect scatter", "subject count"
JITTER = 1e-12  # relative to each variance, so that a singular covariance has a Cholesky factor


class _Products(NamedTuple):
    """Sums over each of s subjects' observed rows."""

    sizes: Array  # (s,)
    zz: Array  # (s, q, q)
    xz: Array  # (s, p, q)


class _Posterior(NamedTuple):
    log_density: Array  # (b, k, s)
    mean: Array  # (b, k, s, q) of v
    covariance: Array  # (b, k, s, q, q)


class RandomEffects(Regression):
    def __init__(self, inner: Distribution, design: Design, term_indices: tuple[int, ...]) -> None:
        """`term_indices` are the terms of `design` that have random slopes."""
        super().__init__(inner, design)
        self.indices, self.q = list(term_indices), 1 + len(term_indices)
        self.domains = {**self.domains, ROOT: Domain.REAL}
        # Maps the effects of the standardized terms to those in the data's units.
        self.to_data_units = np.diag(np.r_[1, 1 / design.sd[self.indices]])
        self.to_data_units[0, 1:] = -(design.mean / design.sd)[self.indices]
        self.lower = np.tril_indices(self.q)

    def _build_z(self, rows: Rows) -> Array:
        """Return Z (q, m), with 0 where the response is missing."""
        terms = (self.design.get_terms(rows).T - self.design.mean) / self.design.sd
        return np.vstack([np.ones(rows.size), terms.T[self.indices]]) * ~np.isnan(rows.x)

    def _sum_products(self, rows: Rows) -> _Products:
        z, total = rows.get_cached(self._build_z), rows.subjects.sum
        zz, xz = (
            np.moveaxis(total(x[:, None] * z), -1, 0) for x in (z, self.design.build_matrix(rows))
        )
        return _Products(zz[:, 0, 0], zz, xz)

    def _compute_residuals(self, params: Params, rows: Rows) -> Array:
        """Return y - X beta (b, k, m), with 0 where the response is missing."""
        residuals = rows.x - self._get_linear_predictor(params, rows)[:, :, 0]
        residuals[..., np.isnan(rows.x[0])] = 0
        return residuals

    def _sum_residuals(
        self, residuals: Array, rows: Rows, total: Callable[[Array], Array]
    ) -> tuple[Array, Array]:
        """Return Z'r (b, k, s, q) and r'r (b, k, s)."""
        z = rows.get_cached(self._build_z)
        return total(residuals[:, :, None] * z).mT, total(residuals**2)

    def _integrate_effects(self, params: Params, zz: Array, zr: Array, rr: Array) -> _Posterior:
        variance, root = params["covariance"], params[ROOT][:, :, None]
        precision = np.eye(self.q) + root.mT @ zz @ root / variance[..., None, None]
        factors, shift = DENSE.factorize(precision), np.vecmat(zr, root) / variance[..., None]
        mean = np.matvec(factors.precision, shift)
        deviance = zz[:, 0, 0] * (LOG_2_PI + np.log(variance)) + factors.log_det
        deviance += rr / variance - np.vecdot(shift, mean)
        return _Posterior(deviance / -2, mean, factors.precision)

    def compute_cumulative_log_densities(self, params: Params, rows: Rows) -> Array:
        """Return the joint log-density (b, k, m) of each row and its subject's earlier ones."""
        z, accumulate = self._build_z(rows), rows.subjects.accumulate
        sums = self._sum_residuals(self._compute_residuals(params, rows), rows, accumulate)
        zz = np.moveaxis(accumulate(z[:, None] * z), -1, 0)
        return self._integrate_effects(params, zz, *sums).log_density

    # EM

    def initialize_params(self, mean: Array, variance: Array) -> Params:
        half = variance[..., :1].mean(1, keepdims=True).repeat(mean.shape[1], 1) / 2
        root = np.sqrt(half)[..., None] * np.diag(np.r_[1, np.full(self.q - 1, 0.3)])
        return super().initialize_params(mean, variance / 2) | {ROOT: root}

    def make_kernel(self, params: Params, offset: Array, has_missing: bool) -> Kernel:
        def evaluate(rows: Rows) -> tuple[Array, Summarize]:
            if not rows.has_units:  # each row is a subject of its own
                rows = rows.with_separate_subjects()
            products, subjects = rows.get_cached(self._sum_products), rows.subjects
            residuals = self._compute_residuals(params, rows)
            zr, rr = self._sum_residuals(residuals, rows, subjects.sum)
            posterior = self._integrate_effects(params, products.zz, zr, rr)

            def summarize(resp: Array) -> Stats:
                of_rows = {
                    SCORE: self.design.compute_sums(resp * residuals, rows),
                    INFORMATION: self.design.sum_outer_products(resp * ~np.isnan(rows.x), rows),
                    "second": np.vecdot(resp, residuals**2),
                }
                weights = resp[..., subjects.starts]
                return self._summarize(params, products, posterior, zr, of_rows, weights)

            log_density = subjects.expand(posterior.log_density / subjects.sizes)
            return log_density + offset[..., None], summarize

        return Kernel(evaluate, offset.size * (4 + 2 * self.q**2) + 2 * self.design.size)

    def _summarize(
        self,
        params: Params,
        products: _Products,
        posterior: _Posterior,
        zr: Array,
        of_rows: Stats,
        weights: Array,
    ) -> Stats:
        """Correct the least-squares sums `of_rows` for the effects. `weights` is (b, k, s)."""
        (sizes, zz, xz), (_, mean, covariance) = products, posterior
        root, variance = params[ROOT], params["covariance"][..., None]

        def sum_subjects(left: Array, right: Array) -> Array:
            """Return the weighted sums of the outer products of (b, k, s, ...) and (s, ...)."""
            flat = (left.reshape(*weights.shape, -1) * weights[..., None]).mT
            sums = flat @ right.reshape(len(right), -1)
            return sums.reshape(*weights.shape[:2], *left.shape[3:], *right.shape[1:])

        moment = covariance + DENSE.outer(mean, mean)
        cross = (zr * weights[..., None]).mT @ mean  # of Z'r and v
        information = sum_subjects(moment, zz)
        explained = np.einsum("bkjlic,bkcl->bkij", information, root)
        second = of_rows["second"] - (root * (2 * cross - explained)).sum((2, 3))
        score = of_rows[SCORE] - np.einsum("bkjpi,bkij->bkp", sum_subjects(mean, xz), root)
        loadings = xz @ root[:, :, None]
        absorbed = np.einsum(
            "bkspi,bksri->bkpr",
            loadings * weights[..., None, None],
            loadings @ covariance,
            optimize=True,
        )
        rows, columns = self.lower
        count = weights @ sizes
        return {
            "count": count,
            "mean_weight": count,
            "first": np.zeros((*count.shape, 1)),
            "second": second[..., None],
            SCORE: (score[..., None, :] / variance),
            INFORMATION: ((of_rows[INFORMATION] - absorbed / variance) / variance)[:, :, None],
            ROOT_SCORE: np.tril(cross - explained) / variance,
            ROOT_INFORMATION: information[:, :, columns[:, None], columns, rows[:, None], rows]
            / variance,
            EFFECT_SCATTER: (moment * weights[..., None, None]).sum(2),
            SUBJECT_COUNT: weights.sum(-1),
        }

    def maximize(self, params: Params, stats: Stats) -> Params:
        totals = {key: stats[key].sum(1) for key in (ROOT_SCORE, ROOT_INFORMATION, EFFECT_SCATTER)}
        root = params[ROOT][:, 0].copy()
        root[:, *self.lower] += solve_scoring_step(
            totals[ROOT_INFORMATION], totals[ROOT_SCORE][:, *self.lower]
        )
        moment = totals[EFFECT_SCATTER] / DENSE.broadcast(stats[SUBJECT_COUNT].sum(1))
        root = np.tril(root @ moment @ compute_inverse_cholesky(moment).mT)
        shared = root[:, None].repeat(params[ROOT].shape[1], 1)
        return super().maximize(params, stats) | {ROOT: shared}

    def compute_gradient(self, params: Params, stats: Stats) -> Params:
        return super().compute_gradient(params, stats) | {ROOT: stats[ROOT_SCORE]}

    def project_to_feasible(self, proposed: Params, safe: Params) -> Params:
        return super().project_to_feasible(proposed, safe) | {ROOT: proposed[ROOT]}

    # Description

    def count_parameters(self, k: int) -> int:
        return super().count_parameters(k) + len(self.lower[0])

    def make_local_coordinates(self, params: Params, count: Array) -> LocalCoordinates:
        directions = np.zeros((len(self.lower[0]), *params[ROOT].shape[1:]))
        unit = np.sqrt((params["covariance"].mean() + params[ROOT][0, 0] ** 2) / count.sum())
        directions[np.arange(len(directions)), :, *self.lower] = unit[self.lower][:, None]
        of_root = make_linear_coordinates(
            ROOT, params[ROOT], directions.reshape(len(directions), -1)
        )
        return concatenate_coordinates([super().make_local_coordinates(params, count), of_root])

    def impute(self, params: Params, rows: Rows, resp: Array) -> Array:
        """Add each subject's expected effects to the components' lines."""
        rows = rows if rows.has_units else rows.with_separate_subjects()
        sums = self._sum_residuals(self._compute_residuals(params, rows), rows, rows.subjects.sum)
        posterior = self._integrate_effects(params, self._sum_products(rows).zz, *sums)
        effects = rows.subjects.expand(params[ROOT][0] @ posterior.mean[0].mT)  # (k, q, m)
        z = self._build_z(rows.with_values(np.zeros(rows.x.shape)))
        return super().impute(params, rows, resp) + np.einsum("km,kqm,qm->m", resp, effects, z)

    def draw(self, component: Params, rng: Rng, like: Rows) -> Array:
        subjects = like.subjects
        effects = component[ROOT] @ rng.standard_normal((self.q, len(subjects.starts)))
        z = self._build_z(like.with_values(np.zeros(like.x.shape)))
        return super().draw(component, rng, like) + (z * subjects.expand(effects)).sum(0)

    def to_public_params(self, params: Params) -> Params:
        root = self.to_data_units @ params[ROOT]
        shared = {RANDOM_SD: np.linalg.norm(root, axis=-1), RANDOM_COVARIANCE: root @ root.mT}
        return super().to_public_params(params) | shared

    def from_public_params(self, public: Params) -> Params:
        inverse = np.linalg.inv(self.to_data_units)
        covariance = inverse @ public[RANDOM_COVARIANCE] @ inverse.T
        variances = DENSE.get_variances(covariance)
        root = np.linalg.cholesky(covariance + DENSE.from_variances(JITTER * variances + TINY))
        return super().from_public_params(public) | {ROOT: root}
