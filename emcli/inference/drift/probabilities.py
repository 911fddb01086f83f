"""Map rows to probabilities under a fit, with each row's own distribution."""

from typing import NamedTuple

import numpy as np

from emcli.distributions.base import BINARY
from emcli.distributions.parameters import Params
from emcli.em.marginal import Marginal
from emcli.em.model import Mixture
from emcli.inference.goodness_of_fit import is_identically_distributed
from emcli.rows import (
    LIMITS,
    LOWER,
    TRIALS,
    UPPER,
    Array,
    Rows,
    find_distinct_values,
    remove_float_error,
)
from emcli.spec.fitted import FittedModel

# The ranks, as proportions, at which a shared CDF is evaluated. They are densest in the tails.
INTERPOLATION_RANKS = 1 / (1 + np.exp(-np.linspace(-12, 12, 2048)))
MAX_DISTINCT_PROPORTION = 0.9  # values with fewer ties than this are not considered rounded
IMPOSSIBLE_TAIL = 1e-9  # rounding does not explain a value this far into a tail


class CdfRanges(NamedTuple):
    """Each row's range of F(x), (m,) each. An exact, continuous value has `start` = `end`."""

    start: Array
    end: Array


class LevelCounts(NamedTuple):
    """The total weights of a column's levels or point masses, (levels,) each."""

    observed: Array
    expected: Array


class ColumnProbabilities(NamedTuple):
    weights: Array  # (m,) of the rows that have a value
    ranges: CdfRanges | None  # None for a categorical or binary column
    levels: LevelCounts


class ColumnDistribution(Marginal):
    """One numeric column's distribution for each of `rows`, after any truncation."""

    def __init__(self, model: Mixture, params: Params, column: int, rows: Rows) -> None:
        self.is_shared = is_identically_distributed(rows)
        template = rows.take(slice(1)) if self.is_shared else rows
        super().__init__(model, params, column, template)
        # Without the block's other columns, the cost is linear in the number of columns.
        index, self.column_in_block = self.column_in_block, 0
        self.row_params = {
            key: value[..., index : index + 1, :] if _has_column_axis(value) else value
            for key, value in self.row_params.items()
        }
        self.limits: Array | None = None
        if model.truncation and model.truncation.is_limited[column]:
            self.limits = template.arrays.get(LIMITS, np.array(model.truncation.limits)[:, None])
        if model.truncation and model.distribution.d > 1:  # other columns' limits reweight it
            others = np.zeros(template.x.shape)
            others[column] = np.nan
            truncated = model.compute_truncated_weights(params, template.with_values(others, True))
            ratios = np.nan_to_num(truncated / model.weights.get_row_weights(params, template)[0])
            self.weight = self.weight * ratios[: self.weight.shape[1]]
            self.noise_weight = self.noise_weight * ratios[-1]

    def evaluate_cdf(self, x: Array) -> Array:
        """Return P(X <= x), (m,), with one of `x` for each row unless `is_shared`."""
        if not self.is_shared or x.size <= INTERPOLATION_RANKS.size:
            return self._compute_exact_cdf(x)
        ranks = (INTERPOLATION_RANKS * x.size).astype(np.intp)
        order = np.argsort(x)
        ordered, cdf = x[order], np.empty(x.size)
        is_first = np.r_[True, ordered[1:] != ordered[:-1]]
        is_smooth = not (self.is_discrete or self.masses or np.isinf(ordered[[0, -1]]).any())
        if not is_smooth or is_first.sum() <= ranks.size:
            cdf[order] = self._compute_exact_cdf(ordered[is_first])[is_first.cumsum() - 1]
        else:
            nodes = ordered[np.r_[0, ranks, -1]]
            cdf[order] = np.interp(ordered, nodes, self._compute_exact_cdf(nodes))
        return cdf

    def _compute_exact_cdf(self, x: Array) -> Array:
        bounded = x.clip(-1, 2.0**53) if self.is_discrete else x
        if self.limits is None:
            cdf = self.compute_cdf(bounded)[0]
        else:
            cdf = self.compute_truncated_cdf(bounded, *self.limits)[0]
        # A CDF is NaN only where an extremely large value overflows.
        return np.where(np.isnan(cdf) | np.isinf(x), x > 0, cdf.clip(0, 1))


def _has_column_axis(value: Array) -> bool:
    return value.ndim > 1 and value.shape[-2] > 1


def select_observed_rows(rows: Rows, column: int) -> Rows:
    """Return the `rows` that have an exact or censored value in `column`."""
    is_missing = np.isnan(rows.x[column])
    return rows.take(~is_missing) if is_missing.any() else rows


def compute_column_probabilities(fit: FittedModel, rows: Rows, column: int) -> ColumnProbabilities:
    """Return the probabilities of `column`, in which all of `rows` have a value."""
    spec, x, weights = fit.spec.column_specs[column], rows.x[column], rows.counts
    if spec.levels:
        observed = np.bincount(x.astype(np.intp), weights, len(spec.levels))
        expected = _compute_level_probabilities(fit, rows, column, len(spec.levels)) @ weights
        return ColumnProbabilities(weights, None, LevelCounts(observed, expected))
    if spec.support is BINARY:
        trials = rows.arrays[TRIALS] if TRIALS in rows.arrays and len(rows.x) == 1 else 1
        distribution = ColumnDistribution(fit.model, fit.params, column, rows.drop_array(TRIALS))
        success = 1 - distribution.evaluate_cdf(np.zeros(rows.size))
        counts = LevelCounts(x[None] @ weights, (success * trials)[None] @ weights)
        return ColumnProbabilities(weights * trials, None, counts)
    distribution = ColumnDistribution(fit.model, fit.params, column, rows)
    ranges = compute_cdf_ranges(distribution, rows)
    by_mass = [_count_point_mass(distribution, rows, ranges, mass) for mass in spec.masses]
    return ColumnProbabilities(weights, ranges, LevelCounts(*np.reshape(by_mass, (-1, 2)).T))


def compute_cdf_ranges(distribution: ColumnDistribution, rows: Rows) -> CdfRanges:
    """Return each row's range of F. Spread uniformly over it, F is uniform under the fit."""
    column, x = distribution.column, rows.x[distribution.column]
    is_exact = ~np.isnan(rows.get_exact_values()[column])
    is_atom = np.isin(x, [*distribution.masses]) | distribution.is_discrete
    lower, upper = np.where(is_atom, np.nextafter(x, -np.inf), x), x
    if not is_exact.all():
        lower = np.where(is_exact, lower, rows.arrays[LOWER][column])
        upper = np.where(is_exact, upper, rows.arrays[UPPER][column])
    is_continuous = is_exact & ~is_atom
    end = distribution.evaluate_cdf(upper)
    if (edges := _find_rounding_edges(remove_float_error(x[is_continuous]))).size:
        is_rounded = is_continuous & (end > IMPOSSIBLE_TAIL) & (end < 1 - IMPOSSIBLE_TAIL)
        cells = np.searchsorted(edges, x).clip(1, edges.size - 1)
        lower = np.where(is_rounded, edges[cells - 1], lower)
        upper = np.where(is_rounded, edges[cells], upper)
        for mass in distribution.masses:  # the neighboring intervals must exclude it
            lower = np.where(is_rounded & (x > mass), np.maximum(lower, mass), lower)
            below = np.minimum(upper, np.nextafter(mass, -np.inf))
            upper = np.where(is_rounded & (x < mass), below, upper)
        end = distribution.evaluate_cdf(upper)
    if np.array_equal(lower, upper):
        return CdfRanges(end, end)
    return CdfRanges(np.minimum(distribution.evaluate_cdf(lower), end), end)


def _find_rounding_edges(values: Array) -> Array:
    """Return edges halfway between the distinct `values`, or none if they have few ties."""
    distinct = find_distinct_values(values)
    if not 1 < distinct.size <= MAX_DISTINCT_PROPORTION * values.size:
        return np.empty(0)
    midpoints = distinct[:-1] / 2 + distinct[1:] / 2
    return np.r_[2 * distinct[0] - midpoints[0], midpoints, 2 * distinct[-1] - midpoints[-1]]


def _count_point_mass(
    distribution: ColumnDistribution, rows: Rows, ranges: CdfRanges, mass: float
) -> tuple[float, float]:
    """Return the observed and expected weight at `mass`. An interval around it counts in part."""
    at = np.full(1 if distribution.is_shared else rows.size, mass)
    low, high = distribution.evaluate_cdf(np.nextafter(at, -np.inf)), distribution.evaluate_cdf(at)
    overlap = np.minimum(ranges.end, high) - np.maximum(ranges.start, low)
    exact = rows.get_exact_values()[distribution.column]
    censored = np.nan_to_num(overlap / (ranges.end - ranges.start)).clip(0, 1)
    observed = np.where(np.isnan(exact), censored, exact == mass)
    return float(observed @ rows.counts), float(((high - low) * rows.counts).sum())


def _compute_level_probabilities(
    fit: FittedModel, rows: Rows, column: int, level_count: int
) -> Array:
    """Return the probabilities (levels, m) of a categorical column."""
    model, specs = fit.model, fit.spec.column_specs
    block = next(block for block in model.distribution.blocks if column in block.positions)
    start = sum(len(specs[index].levels) for index in block.positions if index < column)
    all_levels = block.extract_params(fit.params)["probabilities"][0]
    by_component = all_levels[:, start : start + level_count]
    if noise := model.extras.noise:
        edges = np.tile(np.arange(-1.0, level_count), (len(specs), 1))
        by_component = np.vstack([by_component, np.diff(noise.compute_cdf(edges)[column])])
    return by_component.T @ model.compute_truncated_weights(fit.params, rows)
