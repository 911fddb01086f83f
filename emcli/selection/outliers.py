"""Detects outliers, which make a noise component a candidate.

Gross outliers lie beyond a gap in one column, and show before any fit. Others show only as rows
that a fit could not have produced.
"""

from dataclasses import replace

import numpy as np

from emcli.distributions.base import LEVELS, REALS, Block
from emcli.distributions.capabilities import HasLightTails, find_blocks
from emcli.distributions.marginals import build_marginal_distribution
from emcli.distributions.parameters import Params
from emcli.em.dataset import compute_ranges
from emcli.em.estep import EStep
from emcli.em.evaluation import assess_fit
from emcli.em.run import Runner
from emcli.rows import LOWER, UPPER, Array, Rows, count_values
from emcli.selection.result import FitResult
from emcli.selection.search import policy
from emcli.selection.search.degeneracy import DegeneracyCheck, RemovalEffect
from emcli.selection.search.sampling import WeightedRows
from emcli.spec.model import ModelSpec, Range, build_model
from emcli.spec.schema import ColumnSpec
lazy from emcli.selection.search.candidates import RANKING_RULE

MAX_OUTLIER_PROPORTION = 0.02
MAX_OUTLIER_ROWS = 3  # or that proportion of the rows, whichever is more
MIN_INLIER_VALUES = 10
TAIL_VALUES = 10  # the last inliers, whose range a gap is compared with
MIN_RATIO_TO_TAIL = 8.0
OUTLIER_RATIO = 20.0  # to the last inlier, which suffices beyond a short tail of positive values
OUTLIER_PROBABILITY = 1e-6  # that a sample from the fit would hold so distant a row
SMALL_COMPONENT_FACTOR = 5  # times the rows that outliers may number


def find_inlier_range(spec: ModelSpec, pool: WeightedRows) -> Range | None:
    """Return each column's range without its gross outliers, or None if no column has any."""
    columns = dict(zip(spec.columns, spec.column_specs, strict=True))
    if LOWER in pool.rows.arrays:  # an open interval does not say how far out its value lies
        is_open = np.isinf(pool.rows.arrays[LOWER]) | np.isinf(pool.rows.arrays[UPPER])
        pool = pool._replace(rows=pool.rows.with_values(np.where(is_open, np.nan, pool.rows.x)))
    bounds = pool.map_columns(
        lambda name, x: _find_inlier_bounds(columns[name], x, pool), spec.columns
    )
    low, high = np.transpose(bounds)
    return (low, high) if np.isfinite([low, high]).any() else None


def _find_inlier_bounds(column: ColumnSpec, x: Array, pool: WeightedRows) -> tuple[float, float]:
    """Return the lowest and highest inlier of `x` (m,). An end with no outlier is infinite."""
    support = column.support
    if support is LEVELS:
        return -np.inf, np.inf
    off_masses = np.where(np.isin(x, column.masses), np.nan, x) if column.masses else x
    values, counts = count_values(off_masses, pool.raw_counts / pool.unit_weight)
    is_skewed = support is not REALS
    scaled = values
    if is_skewed:
        scaled = np.log(values + 1.0 if support.is_discrete else values)
    # Values near 0 make the bulk of the logarithms wider than any gap above it.
    max_gap = np.log(OUTLIER_RATIO) if is_skewed and not support.is_discrete else np.inf
    high_count = _count_upper_outliers(scaled, counts, max_gap)
    low_count = 0 if is_skewed else _count_upper_outliers(-scaled[::-1], counts[::-1])
    low = min([values[low_count], *column.masses]) if low_count else -np.inf
    high = max([values[-high_count - 1], *column.masses]) if high_count else np.inf
    return low, high


def _count_upper_outliers(values: Array, counts: Array, max_gap: float = np.inf) -> int:
    """Count the highest of the ascending `values` beyond a gap wider than the bulk or `max_gap`."""
    max_rows = max(MAX_OUTLIER_PROPORTION * counts.sum(), MAX_OUTLIER_ROWS)
    rows_from_top = np.cumsum(counts[::-1])
    max_values = min(
        np.searchsorted(rows_from_top, max_rows, "right"), len(values) - MIN_INLIER_VALUES
    )
    if max_values < 1:
        return 0
    outlier_counts = np.arange(max_values, 0, -1)  # each possible answer
    last_inlier, first_outlier = values[-outlier_counts - 1], values[-outlier_counts]
    bulk = last_inlier - values[np.searchsorted(np.cumsum(counts), max_rows / 2)]
    if not (first_outlier - last_inlier > np.minimum(bulk, max_gap)).any():  # as in most columns
        return 0
    tail = last_inlier - values[-outlier_counts - TAIL_VALUES]
    min_gap = np.maximum(bulk, MIN_RATIO_TO_TAIL * np.minimum(tail, bulk / 2))
    gap = np.maximum(max_gap, 2 * tail)
    is_beyond_gap = first_outlier - last_inlier > np.minimum(min_gap, gap)
    # More than a few rows that lie together are a cluster.
    is_few = rows_from_top[outlier_counts - 1] <= MAX_OUTLIER_ROWS
    is_scattered = values[-1] - first_outlier > bulk
    return int(outlier_counts[is_beyond_gap & (is_few | is_scattered)].max(initial=0))


def find_improbable_rows(result: FitResult) -> Rows:
    """Return the rows too far from every normal component to have come from it, furthest first.

    Distant rows are oversampled, so a small sample holds these.
    """
    sample = result.sampler.get_sample()
    if result.plan.spec.schema.random_effects:  # a residual includes its subject's effects
        return sample.rows.take(slice(0))
    excess = np.zeros(sample.rows.size)
    log_odds = np.log(result.data.n / OUTLIER_PROBABILITY)
    is_exact = ~np.isnan(sample.rows.get_exact_values())
    for block, family in find_blocks(HasLightTails, result.model.distribution):
        params, d = block.extract_params(result.params), block.distribution.d
        points = np.where(is_exact[block.positions], sample.points[block.span], np.nan)
        if block.design:  # each response is judged by its own residual
            distance, d = _compute_residual_distance(block, params, sample.rows, points), 1
        else:
            tiles = Rows(points).split(max((1 << 20) // (result.k * d), 1))
            by_tile = [family.compute_squared_distances(params, tile.x)[0].min(0) for tile in tiles]
            distance = np.concatenate(by_tile)
        limit = d + 2 * np.sqrt(d * log_odds) + 2 * log_odds  # Laurent and Massart's tail bound
        excess = np.maximum(excess, distance - limit)
    return sample.rows.take(np.argsort(-excess)[: np.count_nonzero(excess > 0)])


def _compute_residual_distance(block: Block, params: Params, rows: Rows, points: Array) -> Array:
    """(m,): the largest squared standardized residual of `points`, in the nearest component."""
    regression = build_marginal_distribution(block)
    assert regression
    row_params = regression.get_row_params(params, rows)
    squares = (points - row_params["mean"]) ** 2 / row_params["variance"]
    return np.nan_to_num(squares[0]).max(1).min(0)


def find_noise_rows(result: FitResult) -> Rows:
    """Return the sampled rows whose most probable component is the noise, most probable first."""
    rows = result.sampler.get_sample().rows
    joint = EStep(result.model, result.params).compute_log_joint(rows)[0]
    margin = joint[-1] - joint[:-1].max(0)
    return rows.take(np.argsort(-margin)[: np.count_nonzero(margin > 0)])


def may_noise_improve_fit(result: FitResult) -> bool:
    """Whether a few rows distort the fit, and EM from it with noise added finds a better one."""
    pool, criterion = result.sampler.pool, result.plan.criterion
    row_count = result.data.n / pool.unit_weight
    max_rows = max(MAX_OUTLIER_PROPORTION / 2 * row_count, MAX_OUTLIER_ROWS)
    dropped = np.flatnonzero(_find_single_row_components(result, max_rows))
    if not (dropped.size or 0 < find_improbable_rows(result).size <= max_rows):
        return False
    spec = replace(
        result.plan.spec, noise_range=compute_ranges(pool.data), is_noise_weight_constant=True
    )
    if prior := spec.shrinkage:
        corrections = np.delete(prior.corrections, dropped, 0)
        spec = replace(spec, shrinkage=prior._replace(corrections=corrections))
    model = build_model(spec)
    start = {key: np.delete(value, dropped, 1) for key, value in result.params.items()}
    weight = np.c_[start["weight"], 2 * pool.unit_weight / pool.data.n]
    start["weight"] = weight / weight.sum()
    run = Runner(model, RANKING_RULE, DegeneracyCheck(model, pool).is_collapsed).run(
        pool.data, start
    )
    before = assess_fit(result.model, result.params, pool.data)
    after = assess_fit(model, run.end.params, pool.data)
    noise_rows = after.assigned[-1] / pool.unit_weight
    # A search would find the dropped components another use, so such a fit need only come near.
    limit = before.criteria.get_value(criterion) + (policy.CONTENDER_MARGIN if dropped.size else 0)
    return bool(after.criteria.get_value(criterion) < limit and 0 < noise_rows <= max_rows)


def _find_single_row_components(result: FitResult, max_outlier_rows: float) -> Array:
    """(k,): whether a component is small, and owes more to one row than to all its others."""
    has_small_weight = result.params["weight"] < policy.LARGE_WEIGHT
    if result.k == 1 or result.plan.class_names or not has_small_weight.any():
        return np.zeros(result.k, bool)
    rows = result.sampler.get_sample().unexpanded
    resp = EStep(result.model, result.params).compute_posterior(rows).resp
    has_few_rows = resp @ rows.counts < SMALL_COMPONENT_FACTOR * max_outlier_rows
    rests_on_one_row = RemovalEffect.from_responsibilities(resp, rows.counts).depends_on_one_row(
        -np.log(OUTLIER_PROBABILITY)
    )
    return (has_few_rows & has_small_weight & rests_on_one_row)[0, : result.k]
