"""Empirical-Bayes shrinkage of the components' covariances toward a common target.

Component j has the covariance (S_j + nu v_j T) / (n_j - 1 + nu), where S_j is its scatter, n_j its
row count and v_j its volume. The target T, the volumes and the degrees of freedom nu are estimated.
`Hyperparameters` adapts them during the search, and gives the evidence. `ShrinkagePrior` fixes nu,
so that the final run has an objective. docs/method.md gives the reasons.
"""

import math
from typing import NamedTuple

import numpy as np

from emcli.distributions.normal.covariance import DENSE, compute_inverse_cholesky
from emcli.rows import Array

VOLUME_DF = 12.0  # of the volumes' inverse-gamma prior, whose mode is 1
MAX_MEAN_PSEUDOCOUNT = 0.4  # of the means' prior, which enters only the evidence
INITIAL_EXTRA_DF = 30.0  # above d
MAX_DF_PER_ROW = 8.0  # of an average component; beyond it the covariances are practically tied
DF_GRID_SIZE = 12
RIDGE_ROWS_PER_COLUMN, INFLATION_ROWS = 3.0, 2.0  # of the correction, over the effective rows
NEWTON_TOLERANCE, MAX_NEWTON_STEPS = 1e-8, 20


class ComponentSums(NamedTuple):
    """What an E-step says of b mixtures' components."""

    row_counts: Array  # (b, k)
    mean: Array  # (b, k, d)
    scatter: Array  # (b, k, d, d), about `mean`


class Hyperparameters(NamedTuple):
    df: Array  # (b,)
    target: Array  # (b, d, d)
    volumes: Array  # (b, k)

    @classmethod
    def from_pooled(cls, sums: ComponentSums) -> Hyperparameters:
        b, k, d = sums.mean.shape
        target = sums.scatter.sum(1) / DENSE.broadcast(sums.row_counts.sum(1))
        return cls(np.full(b, d + INITIAL_EXTRA_DF), target, np.ones((b, k)))

    def take(self, members: Array) -> Hyperparameters:
        return Hyperparameters(*(values[members] for values in self))

    def get_pseudo_scatter(self) -> Array:
        """Return nu v_j T, (b, k, d, d)."""
        return DENSE.broadcast(self.df[:, None] * self.volumes) * self.target[:, None]

    def compute_log_prior(self, log_det: Array) -> Array:
        """Return the log prior (b,) of covariances to which these were fitted, given `log_det`."""
        d = self.target.shape[-1]
        # Twice the Kullback-Leibler divergence. Its trace terms cancel at the harmonic mean.
        divergence = (
            log_det - d * np.log(self.volumes) - DENSE.compute_log_det(self.target)[:, None]
        )
        # Adding log_det / 2 returns the degree of freedom that the mean takes, as REML does.
        log_prior = (log_det - self.df[:, None] * divergence).sum(1) / 2
        return log_prior + _compute_log_volume_prior(self.volumes)

    def update_target(self, sums: ComponentSums) -> Hyperparameters:
        """Take one fixed-point step of the target and the volumes toward the highest evidence."""
        df, row_count = self.df[:, None], np.maximum(sums.row_counts - 1, 1e-9)
        total = row_count + df
        covariance = (sums.scatter + self.get_pseudo_scatter()) / DENSE.broadcast(total)
        precision = DENSE.factorize(covariance).precision
        target_trace = DENSE.compute_product_trace(precision, self.target[:, None])
        scatter_trace = DENSE.compute_product_trace(precision, sums.scatter)
        factor = self.volumes * df / total
        volumes = (factor * scatter_trace + VOLUME_DF) / (
            factor * row_count * target_trace + VOLUME_DF
        )

        # EM's step is the harmonic mean. It is slow for a large nu, where pooling is nearly exact.
        weights = target_trace / total
        pooled = np.einsum("bk,bkij->bij", weights, sums.scatter)
        pooled /= DENSE.broadcast((weights * row_count * volumes).sum(1))
        harmonic = _compute_harmonic_mean(precision, volumes)
        is_pooled = self.df > sums.row_counts.mean(1)
        return Hyperparameters(
            self.df, np.where(DENSE.broadcast(is_pooled), pooled, harmonic), volumes
        )

    def select_df(self, sums: ComponentSums, mean_rows: Array) -> tuple[Hyperparameters, Array]:
        """Return these with the nu of the highest marginal likelihood, and its logarithm (b,).

        That is of the scatters under an inverse-Wishart prior, without the factors of 2 pi.
        `mean_rows` (b or 1,), the size of an average component, sets the largest nu.
        """
        count, d = sums.row_counts, sums.mean.shape[-1]
        root = compute_inverse_cholesky(self.target)[:, None]
        whitened = np.nan_to_num(root @ sums.scatter @ root.mT, posinf=0, neginf=0)
        eigenvalues = np.linalg.eigvalsh(whitened).clip(0) / self.volumes[..., None]
        log_det = d * np.log(self.volumes) - 2 * np.log(DENSE.get_variances(root)).sum(-1)

        max_extra_df = np.fmax(MAX_DF_PER_ROW * mean_rows, 2.0)
        grid = d + np.ceil(max_extra_df ** np.linspace(0, 1, DF_GRID_SIZE)[:, None] - 1e-6)
        df = grid[..., None]  # (grid, b, k)
        terms = _log_multigamma((df + count) / 2, d) - _log_multigamma(df / 2, d)
        terms -= count / 2 * (d * np.log(df / 2) + log_det)
        terms -= (df + count) / 2 * np.log1p(eigenvalues / df[..., None]).sum(-1)
        log_marginal = terms.sum(-1)
        best_df = np.take_along_axis(grid, log_marginal.argmax(0, keepdims=True), 0)[0]
        return self._replace(df=best_df), log_marginal.max(0)

    def compute_log_occam_factor(self, sums: ComponentSums) -> Array:
        """Return what integrating out the means, the volumes and the weights costs, (b,)."""
        (count, mean, scatter), df = sums, self.df[:, None]
        _, k, d = mean.shape
        n = count.sum(1, keepdims=True)

        # Means are normal about the overall mean, with covariance Sigma_j / pseudocount.
        covariance = (scatter + self.get_pseudo_scatter()) / DENSE.broadcast(count - 1 + df)
        offset = mean - ((count / n)[:, None] @ mean)
        whitened = DENSE.apply_matrix(compute_inverse_cholesky(covariance), offset)
        distance = np.vecdot(whitened, whitened)
        mean_distance = (count * distance).sum(1, keepdims=True) / n
        pseudocount = d / np.maximum(mean_distance, d / MAX_MEAN_PSEUDOCOUNT)
        ratio = pseudocount / (pseudocount + count)
        for_means = (d * np.log(ratio) - ratio * count * distance).sum(1) / 2

        # Laplace's approximation. One volume is free, since it is the target's scale.
        information = d * df * count / (df + count) / VOLUME_DF
        for_volumes = (np.log1p(information.mean(1)) - np.log1p(information).sum(1)) / 2
        for_volumes += _compute_log_volume_prior(self.volumes)

        # Weights are uniform on the simplex.
        for_weights = (_log_gamma(count + 1) - count * np.log(count / n)).sum(1)
        for_weights += math.lgamma(k) - _log_gamma(n[:, 0] + k)
        return for_means + for_volumes + for_weights


class ShrinkagePrior(NamedTuple):
    """A penalty on the covariances' divergences from a target that is profiled out."""

    df: float
    min_variances: Array  # (d,). No covariance is below this diagonal matrix
    corrections: Array  # (k, d, d), added to the scatters. See `compute_corrections`

    def fit_hyperparameters(self, precision: Array) -> Hyperparameters:
        """Return the target and the volumes that minimize the penalty of `precision`."""
        b, k, d, _ = precision.shape
        volumes = 1 / DENSE.compute_volume(precision)
        volumes *= (1 / volumes).mean(1, keepdims=True)
        # Newton's method in the log volumes, in which the profiled log prior is concave.
        for _ in range(MAX_NEWTON_STEPS):
            target = _compute_harmonic_mean(precision, volumes)
            relative = DENSE.broadcast(volumes) * (target[:, None] @ precision)
            traces = DENSE.get_variances(relative).sum(-1)
            gradient = self.df * (d - traces) + VOLUME_DF * (1 / volumes - 1)
            products = relative.reshape(b, k, -1) @ relative.mT.reshape(b, k, -1).mT
            information = DENSE.from_variances(self.df * traces + VOLUME_DF / volumes)
            information -= self.df / k * products
            step = DENSE.apply_matrix(DENSE.factorize(information).precision, gradient)
            step_size = np.abs(step).max(1, keepdims=True)
            if not (step_size > NEWTON_TOLERANCE).any():
                break
            damping = np.maximum(step_size, 1)
            volumes = volumes * np.exp(step / damping)
        return Hyperparameters(np.full(b, self.df), target, volumes)

    def compute_deficit(self, covariance: Array) -> Array:
        """Return what raises `covariance` to at least `min_variances` in every direction."""
        root = compute_inverse_cholesky(covariance)
        relative = np.nan_to_num(root * self.min_variances @ root.mT, posinf=0, neginf=0)
        if DENSE.get_variances(relative).sum(-1).max() <= 1:  # which bounds the eigenvalues
            return np.zeros_like(covariance)
        ratios, axes = np.linalg.eigh(relative)
        directions = covariance @ root.mT @ axes
        return DENSE.symmetrize(directions * (ratios - 1).clip(0)[..., None, :] @ directions.mT)


def compute_corrections(
    covariances: Array, row_counts: Array, complete_counts: Array, df: float
) -> Array:
    """Return the scatters (k, d, d) that adapt fitted `covariances` to rows not yet seen.

    A fit underestimates its narrowest directions, the more so the fewer rows are behind it. So
    each column's variance given the others is raised, and the matrix is rescaled to its variances.
    A stronger correction would move rows between the components in the final run.
    """
    k, d, _ = covariances.shape
    effective_counts = np.minimum(row_counts + df, row_counts.sum())[:, None]
    conditional_variances = 1 / DENSE.get_variances(DENSE.factorize(covariances).precision)
    ridge = RIDGE_ROWS_PER_COLUMN * d / effective_counts * conditional_variances
    variances = DENSE.get_variances(covariances)
    inflation = 1 + INFLATION_ROWS / effective_counts if k > 1 else 1
    scale = np.sqrt(inflation * variances / (variances + ridge))
    corrected = (covariances + DENSE.from_variances(ridge)) * DENSE.outer(scale, scale)
    # Only complete rows resist a correction in every direction. More weight would be amplified.
    return DENSE.broadcast(np.maximum(complete_counts - 1, 0)) * (corrected - covariances)


def _compute_harmonic_mean(precision: Array, volumes: Array) -> Array:
    """Return the harmonic mean (b, d, d) of the covariances, each divided by its volume."""
    mean_precision = np.einsum("bk,bkij->bij", volumes / volumes.shape[1], precision)
    return DENSE.factorize(mean_precision).precision


def _compute_log_volume_prior(volumes: Array) -> Array:
    return VOLUME_DF / 2 * (1 - np.log(volumes) - 1 / volumes).sum(1)


def _log_gamma(x: Array) -> Array:
    """Stirling's series, to 6e-4 for x >= 1. Importing SciPy would take longer than the search."""
    series = (1 / 12 - 1 / (360 * x * x)) / x
    return (x - 0.5) * np.log(x) - x + series + math.log(2 * math.pi) / 2


def _log_multigamma(x: Array, d: int) -> Array:
    """Return the logarithm of the multivariate gamma function, up to a constant in d."""
    return _log_gamma(x[..., None] - np.arange(d) / 2).sum(-1)
