"""The normal E-step kernel: a polynomial expansion where accurate, and deviations elsewhere."""

from typing import NamedTuple

import numpy as np

from emcli.distributions.base import Kernel, Summarize, add_key_prefix, strip_key_prefix
from emcli.distributions.capabilities import LinearForm
from emcli.distributions.normal.conditional import (
    DenseConditional,
    Deviations,
    PatternRuns,
    compute_deviations,
)
from emcli.distributions.normal.covariance import DENSE, DIAGONAL, CovarianceRepresentation, Factors
from emcli.distributions.parameters import Stats, compute_weighted_sums
from emcli.rows import Array, Rows

LOG_2_PI = np.log(2 * np.pi)
MAX_AMPLIFICATION = 1e5
MAX_INEXACT_PROPORTION = 1 / 2  # of the components
ROUNDING_TOLERANCE = 64 * np.finfo(float).eps


class Expansion(NamedTuple):
    """Normal log-densities as polynomials in the rows' deviations from one center.

    With features 1, x and x_i x_j, the E-step and its sums are one matrix product each. The
    relative error is about eps * (distance from the center / sd)^2. Components where that matters
    are marked `is_inexact`, and must be evaluated from their own means.
    """

    representation: CovarianceRepresentation
    center: Array  # (d,), or (b, d) if each run has its own rows
    mean: Array  # (b, k, d), relative to the center
    covariance: Array
    factors: Factors
    offset: Array
    is_inexact: Array = np.zeros((1, 1), bool)  # (b, k)

    @classmethod
    def build(
        cls,
        form: CovarianceRepresentation,
        mean: Array,
        covariance: Array,
        factors: Factors,
        offset: Array,
    ) -> Expansion | None:
        """Return the expansion of these components, or None if it would not be faster."""
        if form.count_products(mean.shape[-1]) + mean.shape[-1] > 2 * mean.size + 1:
            return None  # too few components to amortize building the features
        is_usable = np.isfinite(factors.log_det + mean.sum(-1))
        usable_means = mean[is_usable]
        center = usable_means.sum(0) / max(len(usable_means), 1)
        mean = mean - center
        amplification = (mean**2 + form.get_variances(covariance)) * form.get_variances(
            factors.precision
        )
        is_inexact = (amplification > MAX_AMPLIFICATION).any(-1)
        if np.count_nonzero(is_inexact) > MAX_INEXACT_PROPORTION * is_inexact.size:
            return None
        return cls(form, center, mean, covariance, factors, offset, is_inexact)

    def make_linear_form(self) -> LinearForm:
        """Return the polynomials of complete rows."""
        constant = self.offset - (self.mean.shape[-1] * LOG_2_PI + self.factors.log_det) / 2
        coefficients = self._compute_coefficients(constant, self.mean, self.factors.precision)
        return LinearForm(coefficients, self._finish_sums)

    def make_complete_kernel(self) -> Kernel:
        coefficients = self.make_linear_form().coefficients
        return self._make_kernel(coefficients.reshape(self.offset.size, -1), has_missing=False)

    def make_incomplete_diagonal_kernel(self) -> Kernel:
        """Return a kernel with one more feature per column, which is 1 where it is observed."""
        linear, (b, k, _) = self.factors.precision * self.mean, self.mean.shape
        by_column = (LOG_2_PI + np.log(self.covariance) + linear * self.mean) / -2
        parts = [self.offset[..., None], linear, self.factors.precision / -2, by_column]
        return self._make_kernel(np.concatenate(parts, -1).reshape(b * k, -1), has_missing=True)

    def evaluate_by_runs(self, rows: Rows, runs: PatternRuns) -> tuple[Array, Summarize]:
        """Evaluate incomplete `rows` under dense covariances, with one polynomial per run."""
        (b, k, d), conditional = self.mean.shape, DenseConditional(self.factors.precision, runs)
        completion = conditional.compute_completion()  # (b, k, runs, d, d)
        mean = self.mean[:, :, None]
        log_det = self.factors.log_det[..., None] - conditional.compute_run_log_dets()
        constant = self.offset[..., None] - ((d - runs.n_missing) * LOG_2_PI + log_det) / 2
        precision = self.factors.precision[:, :, None] @ completion  # of the observed values
        coefficients = self._compute_coefficients(constant, mean, precision)
        coefficients = np.moveaxis(coefficients, 2, 0).reshape(len(runs.starts), b * k, -1)

        features = make_features(self.representation, self.center, rows)
        joint = np.empty((b * k, rows.size))
        for run, span in enumerate(runs.iter_spans()):
            run_features, run_joint = features[:, span], joint[:, span]
            np.matmul(coefficients[run], run_features, out=run_joint)

        def summarize(resp: Array) -> Stats:
            flat = resp.reshape(b * k, -1)
            sums = np.stack([flat[:, span] @ features[:, span].T for span in runs.iter_spans()], 1)
            sums = sums.reshape(b, k, len(runs.starts), -1)
            first, second = self._center_sums(sums, sums[..., :1], mean)
            second = (completion @ second @ completion.mT).sum(2)
            second += conditional.sum_run_covariances(sums[..., 0])
            return _make_stats(
                sums[..., 0].sum(-1), DENSE.apply_matrix(completion, first).sum(2), second
            )

        return joint.reshape(b, k, -1), summarize

    def _make_kernel(self, coefficients: Array, has_missing: bool) -> Kernel:
        (b, k, _), width = self.mean.shape, coefficients.shape[1]

        def evaluate(rows: Rows) -> tuple[Array, Summarize]:
            features = make_features(self.representation, self.center, rows, has_missing)
            joint = (coefficients @ features).reshape(b, k, -1)
            return joint, lambda resp: {
                "sums": compute_weighted_sums(features, resp.reshape(b * k, -1))
            }

        def finish(stats: Stats) -> Stats:
            return self._finish_sums(stats["sums"].reshape(b, k, width), has_missing)

        return Kernel(evaluate, b * k + width, finish)

    def _finish_sums(self, sums: Array, has_missing: bool = False) -> Stats:
        d = self.mean.shape[-1]
        count, observed = sums[..., 0], sums[..., -d:] if has_missing else sums[..., :1]
        first, second = self._center_sums(sums, observed, self.mean)
        if has_missing:  # a missing value contributes the component's variance
            second += (count[..., None] - observed) * self.covariance
        return _make_stats(count, first, second)

    def _compute_coefficients(self, constant: Array, mean: Array, precision: Array) -> Array:
        linear = self.representation.apply_matrix(precision, mean)
        constant = constant - np.vecdot(linear, mean) / 2
        quadratic = self.representation.get_product_coefficients(precision) / -2
        return np.concatenate([constant[..., None], linear, quadratic], -1)

    def _center_sums(self, sums: Array, observed: Array, mean: Array) -> tuple[Array, Array]:
        """Convert the feature `sums` to first and second sums about `mean`."""
        form, d = self.representation, mean.shape[-1]
        raw_first = sums[..., 1 : d + 1]
        raw_second = form.from_products(sums[..., d + 1 : d + 1 + form.count_products(d)], d)
        first = raw_first - observed * mean
        second = raw_second - form.outer(raw_first, mean) - form.outer(mean, first)
        # A variance can fall below the rounding error of these sums in one step. Keep it positive;
        # the component is then `is_inexact` in the next step.
        rounding_error = ROUNDING_TOLERANCE * form.get_variances(raw_second)
        is_unresolved = form.get_variances(second) - first**2 / observed < rounding_error
        if is_unresolved.any():
            second += form.from_variances(d * rounding_error * is_unresolved)
        return first, second


def make_features(
    form: CovarianceRepresentation, center: Array, rows: Rows, with_observed: bool = False
) -> Array:
    """Return 1, x - `center` and its products, with 0 for missing values."""
    d = len(center)
    end = 1 + d + form.count_products(d)
    features = np.empty((end + d if with_observed else end, rows.size))
    features[0], x = 1, features[1 : d + 1]
    np.subtract(rows.x, center[:, None], out=x)
    if with_observed:
        features[end:] = ~np.isnan(x)
    if rows.has_missing:
        np.copyto(x, 0, where=np.isnan(x))
    form.fill_products(x, features[d + 1 : end])
    return features


def _make_stats(count: Array, first: Array, second: Array) -> Stats:
    return {"count": count, "mean_weight": count, "first": first, "second": second}


_EXACT_PREFIX = "exact/"  # the prefix of the sums that replace inexact ones


def make_normal_kernel(
    form: CovarianceRepresentation,
    mean: Array,
    covariance: Array,
    factors: Factors,
    offset: Array,
    has_missing: bool,
) -> Kernel:
    expansion = Expansion.build(form, mean, covariance, factors, offset)
    if expansion is None:
        return _make_deviation_kernel(form, mean, factors, offset)
    if not has_missing:
        kernel = expansion.make_complete_kernel()
    elif form is DIAGONAL:
        kernel = expansion.make_incomplete_diagonal_kernel()
    else:
        kernel = _make_pattern_kernel(
            expansion, _make_deviation_kernel(form, mean, factors, offset)
        )
    if not expansion.is_inexact.any():
        return kernel

    def select_inexact(values: Array) -> Array:
        """Return the `values` of the inexact components, as a single mixture."""
        return values[expansion.is_inexact][None]

    exact = _make_deviation_kernel(
        form, select_inexact(mean), Factors(*map(select_inexact, factors)), select_inexact(offset)
    )
    return _replace_components(kernel, expansion.is_inexact, exact)


def _make_deviation_kernel(
    form: CovarianceRepresentation, mean: Array, factors: Factors, offset: Array
) -> Kernel:
    """Return the kernel that computes each row's Mahalanobis distance from each component."""

    def evaluate(rows: Rows) -> tuple[Array, Summarize]:
        return evaluate_deviations(form, offset, compute_deviations(form, mean, factors, rows))

    return Kernel(evaluate, 2 * mean.size)


def evaluate_deviations(
    form: CovarianceRepresentation, offset: Array, deviation: Deviations
) -> tuple[Array, Summarize]:
    joint = deviation.distance * -0.5
    joint += offset[..., None] - (deviation.n_observed * LOG_2_PI + deviation.log_det) / 2
    return joint, lambda resp: deviation.compute_sums(form, resp, resp)


def _make_pattern_kernel(expansion: Expansion, fallback: Kernel) -> Kernel:
    """Return a kernel that uses `expansion` for long pattern runs, and `fallback` otherwise."""

    def evaluate(rows: Rows) -> tuple[Array, Summarize]:
        runs = rows.get_cached(PatternRuns.build)
        return expansion.evaluate_by_runs(rows, runs) if runs.are_long else fallback.evaluate(rows)

    return fallback._replace(evaluate=evaluate)


def _replace_components(kernel: Kernel, is_replaced: Array, replacement: Kernel) -> Kernel:
    """Return `make_kernel`, with `replacement` for the components where `is_replaced` (b, k)."""

    def evaluate(rows: Rows) -> tuple[Array, Summarize]:
        joint, summarize_all = kernel.evaluate(rows)
        joint[is_replaced], summarize_replaced = replacement.evaluate(rows)

        def summarize(resp: Array) -> Stats:
            replaced_sums = summarize_replaced(resp[is_replaced][None])
            return summarize_all(resp) | add_key_prefix(replaced_sums, _EXACT_PREFIX)

        return joint, summarize

    def finish(sums: Stats) -> Stats:
        stats = kernel.finish({key: sums[key] for key in sums if not key.startswith(_EXACT_PREFIX)})
        for key, value in replacement.finish(strip_key_prefix(sums, _EXACT_PREFIX)).items():
            stats[key][is_replaced] = value[0]
        return stats

    return Kernel(evaluate, kernel.floats_per_row + replacement.floats_per_row, finish)
