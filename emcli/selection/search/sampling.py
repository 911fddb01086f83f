"""Weighted samples that represent the data in the search, and their derived coordinates.

Remote rows are drawn more often and weighted less. A sample depends on the rows' values and the
seed, never on their order. Rows that are not independent are sampled uniformly, in whole units.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import cached_property, partial
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from emcli.distributions.base import Distribution
from emcli.distributions.parameters import TINY
from emcli.em.dataset import Dataset
from emcli.parallel.executor import map_in_threads
from emcli.rows import (
    KNOWN,
    LOWER,
    STEP,
    SUBJECT,
    UPPER,
    Array,
    Rng,
    Rows,
    argsort_by_pattern,
    concatenate_rows,
    estimate_rounding_steps,
    find_distinct_values,
    mix_bits,
)
from emcli.selection.search import partitions, policy

MIN_THREADED_ROWS = 10_000
MAX_WHITENED_COLUMNS = 500


class Scaling(NamedTuple):
    mean: Array
    sd: Array

    @classmethod
    def from_points(cls, x: Array, weights: Array) -> Scaling:
        is_missing, values = np.isnan(x), x.copy()
        observed = np.maximum(~is_missing @ weights if is_missing.any() else weights.sum(), TINY)
        values[is_missing] = 0
        mean = values @ weights / observed
        values -= mean[:, None]
        values[is_missing] = 0
        sd = np.sqrt(np.square(values, out=values) @ weights / observed)
        return cls(mean, np.where(sd > 0, sd, 1))

    def standardize(self, x: Array) -> Array:
        """Return the z-scores of `x` (e, m). Missing values become 0, the mean."""
        standard = x - self.mean[:, None]
        standard /= self.sd[:, None]
        standard[np.isnan(standard)] = 0
        return standard


class CoordinateMap(NamedTuple):
    """Maps rows to coordinates, with NaN for point masses and outliers."""

    distribution: Distribution
    masses: tuple[float, ...] = ()
    inlier_range: tuple[Array, Array] | None = None  # per column; a row outside it is an outlier

    def is_excluded(self, rows: Rows) -> Array:
        is_point_mass = np.isin(rows.x[0], () if self.distribution.is_discrete else self.masses)
        if self.inlier_range is None:
            return is_point_mass
        low, high = self.inlier_range
        return is_point_mass | ((low > rows.x.T) | (high < rows.x.T)).any(1)

    def compute_points(self, rows: Rows) -> Array:
        points = self.distribution.compute_coordinates(rows)
        if self.masses or self.inlier_range:
            return np.where(self.is_excluded(rows), np.nan, points)
        return points


class WeightedRows(NamedTuple):
    """Some or all of the rows, with two sets of weights."""

    rows: Rows  # with sampling weights, which sum to the total weight of the data
    raw_counts: Array  # (m,) the original row weights
    is_whole: bool  # whether these are all the rows

    def take(self, index: Array) -> WeightedRows:
        return WeightedRows(self.rows.take(index), self.raw_counts[index], self.is_whole)

    def map_columns[R](self, function: Callable[[str, Array], R], names: Sequence[str]) -> list[R]:
        """Apply `function` to each column's name and values, in threads if the columns are long."""
        columns = zip(names, self.rows.x, strict=True)
        apply = map_in_threads if self.rows.size >= MIN_THREADED_ROWS else map
        return list(apply(lambda column: function(*column), columns))

    @property
    def unit_weight(self) -> float:
        """The weight of one input row: 1, or the median weight if that is fractional."""
        middle = len(self.raw_counts) // 2
        return min(1.0, float(np.partition(self.raw_counts, middle)[middle]))


class Sample:
    """`WeightedRows` under a `CoordinateMap`, with cached derived quantities."""

    def __init__(self, geometry: CoordinateMap, weighted: WeightedRows) -> None:
        is_missing = np.isnan(geometry.compute_points(weighted.rows))
        self.has_missing = weighted.rows.has_missing or bool(
            is_missing.any() and len(is_missing) > 1
        )
        self.geometry, self.n_patterns = geometry, 1
        if self.has_missing:  # contiguous missingness patterns are faster
            order = (
                np.arange(weighted.rows.size)
                if weighted.rows.has_units
                else argsort_by_pattern(is_missing)
            )
            weighted = weighted.take(order)
            self.n_patterns += int(np.count_nonzero(np.diff(is_missing[:, order]).any(0)))
        self.rows, self.raw_counts, self.is_whole = weighted
        self.unit_weight = weighted.unit_weight
        self.data = Dataset.from_rows(self.rows)
        self.initializers: dict[object, Any] = {}  # by model
        # The mean number of data rows that one sampled row represents.
        self.expansion_factor = float(self.data.n / self.raw_counts.sum())
        # Log-likelihoods this close count as one optimum.
        self.optimum_tolerance = policy.OPTIMUM_TOLERANCE * self.expansion_factor

    @cached_property
    def unlabeled(self) -> Rows:
        """The rows without their known classes."""
        return self.rows.drop_array(KNOWN)._replace(cache={} if self.data.is_small else None)

    @cached_property
    def unexpanded(self) -> Rows:
        """The rows weighted by their input row counts, without sampling weights."""
        cache: dict[Hashable, Any] | None = {} if self.data.is_small else None
        return self.rows._replace(weights=self.raw_counts / self.unit_weight, cache=cache)

    @cached_property
    def points(self) -> Array:
        return self.geometry.compute_points(self.rows)

    @cached_property
    def scaling(self) -> Scaling:
        return Scaling.from_points(self.points, self.rows.counts)

    @cached_property
    def standardized(self) -> Array:
        return self.scaling.standardize(self.points)

    @cached_property
    def whitened(self) -> Array:
        """Uncorrelated coordinates of unit variance."""
        standard, proportions = self.standardized, self.rows.counts / self.data.n
        if len(standard) > min(self.rows.size / 2, MAX_WHITENED_COLUMNS):
            return standard
        variances, axes = np.linalg.eigh(standard * proportions @ standard.T)
        is_nonzero = variances > 1e-12 * variances[-1]
        if not is_nonzero.any():
            return standard
        return (axes[:, is_nonzero] / np.sqrt(variances[is_nonzero])).T @ standard

    @cached_property
    def steps(self) -> Array:
        """The rounding step (e,) of each coordinate."""
        steps = estimate_rounding_steps(self.points)
        for block in self.geometry.distribution.blocks:
            if block.design:
                steps[block.span] *= [*map(_estimate_step_fraction, self.rows.x[block.positions])]
        return steps

    def get_regression_points(self, response: int) -> Array:
        """Return the standardized coordinates (1 + p, m) of one response and the covariates."""
        distribution = self.geometry.distribution
        responses = [j for b in distribution.blocks for j in range(b.span.start, b.span.stop)]
        terms = distribution.blocks[0].span.stop + np.arange(distribution.n_slopes)
        return self.standardized[[responses[response], *terms]]

    def draw_regression_points(self, rng: Rng) -> Array:
        """Return `get_regression_points` for a random response."""
        d = self.geometry.distribution.d
        return self.get_regression_points(int(rng.integers(d))) if d > 1 else self.standardized

    @cached_property
    def local_scale(self) -> float:
        """The minimum over coordinates of (median spacing * number of spacings) / sd.

        It is about 3 for normal data, and tiny for narrow clusters that are far apart.
        """
        widths = []
        for values, sd in zip(self.points, self.scaling.sd, strict=True):
            spacings = np.diff(np.sort(values))
            if (spacings := np.sort(spacings[spacings > 1e-14 * sd])).size:
                widths.append(spacings[spacings.size // 2] * spacings.size / sd)
        return float(min(widths, default=1))

    @cached_property
    def value_codes(self) -> Array:
        """Integer codes (e, m) of each coordinate's distinct values. Each NaN has its own."""
        ranked = [np.unique(row, return_inverse=True, equal_nan=False)[1] for row in self.points]
        return np.array(ranked)

    @cached_property
    def is_open_interval(self) -> Array:
        """A mask (d, m) of the left- and right-censored values."""
        if LOWER not in self.rows.arrays:
            return np.zeros(self.rows.x.shape, bool)
        return np.isinf(self.rows.arrays[LOWER]) | np.isinf(self.rows.arrays[UPPER])

    @cached_property
    def has_open_intervals(self) -> bool:
        return LOWER in self.rows.arrays and bool(self.is_open_interval.any())

    @cached_property
    def has_ties(self) -> bool:
        has_repeated_rows = (self.raw_counts > self.unit_weight).any()
        return bool(has_repeated_rows or self.value_codes.max(1).min() < self.rows.size - 1)


def _estimate_step_fraction(values: Array) -> float:
    """Return an upper bound on the rounding step, as a fraction of the smallest spacing.

    Along a steep regression line, even precise values are widely spaced. The differences between
    the spacings then reveal the rounding step.
    """
    distinct = find_distinct_values(values[~np.isnan(values)])
    spacings = np.sort(np.diff(distinct))
    differences = np.diff(spacings, prepend=0)
    nonzero = differences[differences > 64 * np.finfo(float).eps * np.abs(distinct).max(initial=0)]
    return float(nonzero.min() / nonzero[0]) if nonzero.size else 1.0


PILOT_ROWS = 2000  # used to fit the importance function


def draw_pool(data: Dataset, width: int, seed: int) -> WeightedRows:
    """Return all rows of `data` if they fit the pool limits, or else a weighted sample."""
    size = max(min(policy.MAX_POOL_ROWS, policy.MAX_POOL_VALUES // width), PILOT_ROWS)
    if data.size <= size:
        rows = data.collect_rows()
        return WeightedRows(rows, rows.counts, is_whole=True)
    if data.unit_count:
        draw = partial(_draw_units, seed, size / data.size, data.unit_count)
        rows = concatenate_rows([*data.map_blocks(draw)])
        return WeightedRows(_apply_sampling_weights(rows, np.ones(1), data.n), rows.counts, False)
    rng = np.random.default_rng(seed)
    pilot_salt, salt = rng.integers(1 << 63, size=2, dtype=np.uint64)
    pilot_blocks = data.map_blocks(partial(_draw_by_hash, pilot_salt, PILOT_ROWS / data.n, None))
    pilot = concatenate_rows([rows for rows, _ in pilot_blocks])
    oversampling = SamplingImportance.from_pilot(
        attrgetter("x"), pilot.take(np.argsort(pilot.compute_hashes())), rng
    )
    drawn = data.map_blocks(partial(_draw_by_hash, salt, size / data.n / 2, oversampling), 1 << 15)
    blocks, probabilities = zip(*drawn, strict=True)
    rows = concatenate_rows(blocks)
    return WeightedRows(
        _apply_sampling_weights(rows, np.concatenate(probabilities), data.n), rows.counts, False
    )


class Sampler:
    """Draws and caches samples of any size from the pool."""

    def __init__(self, geometry: CoordinateMap, pool: WeightedRows, seed: int) -> None:
        self.geometry, self.seed = geometry, seed
        if not pool.rows.has_units:
            pool = pool.take(_compute_canonical_order(geometry, pool.rows))
        self.pool = Sample(geometry, pool)
        self._samples: dict[int, Sample] = {}

    def get_sample(self, size: int = 0) -> Sample:
        size = size or policy.INITIAL_SAMPLE_SIZE
        if self.pool.rows.size <= 1.5 * size:
            return self.pool
        if size not in self._samples:
            draw = (
                self._draw_unit_sample if self.pool.rows.has_units else self._draw_systematic_sample
            )
            self._samples[size] = draw(size)
        return self._samples[size]

    def get_subsample(self, data: Dataset) -> Dataset:
        """Return about data.size / SAMPLE_GROWTH rows, and at least INITIAL_SAMPLE_SIZE."""
        return self.get_sample(
            max(data.size // policy.SAMPLE_GROWTH, policy.INITIAL_SAMPLE_SIZE)
        ).data

    @cached_property
    def _sampling_weights(self) -> Array:
        rows, rng = self.pool.rows, np.random.default_rng(self.seed)
        pilot = rows.take(slice(None, None, max(rows.size // PILOT_ROWS, 1)))
        oversampling = SamplingImportance.from_pilot(self.geometry.compute_points, pilot, rng)(rows)
        if self.geometry.inlier_range:
            oversampling[self.geometry.is_excluded(rows)] = policy.MAX_OVERSAMPLING
        return rows.counts * oversampling

    def _draw_unit_sample(self, size: int) -> Sample:
        pool = self.pool.rows._replace(weights=None)
        rows = _draw_units(self.seed + 1, size / pool.size, pool.count_units(), pool)
        weighted = _apply_sampling_weights(rows, np.ones(1), self.pool.data.n)
        return Sample(self.geometry, WeightedRows(weighted, rows.counts, False))

    def _draw_systematic_sample(self, size: int) -> Sample:
        probability = self._sampling_weights
        for _ in range(4):  # redistribute the excess of probabilities capped at 1
            probability = np.minimum(probability * size / probability.sum(), 1)
        cumulative = np.floor(
            np.cumsum(probability) + np.random.default_rng([self.seed, size]).random()
        )
        is_drawn = np.diff(cumulative, prepend=0) > 0
        rows = _apply_sampling_weights(
            self.pool.rows.take(is_drawn), probability[is_drawn], self.pool.data.n
        )
        return Sample(self.geometry, WeightedRows(rows, self.pool.raw_counts[is_drawn], False))


def _compute_canonical_order(geometry: CoordinateMap, rows: Rows) -> Array:
    """Return a row order that is invariant to units and to the order of rows and columns."""
    points = geometry.compute_points(rows)
    standard = Scaling.from_points(points, rows.counts).standardize(points)
    return np.argsort((standard * (1 + standard / np.pi)).sum(0))  # the square breaks ties


class SamplingImportance(NamedTuple):
    """The factor by which a row is oversampled, about 2 on average.

    It is large for a row that is far from all anchors, or near an anchor with few rows.
    """

    get_points: Callable[[Rows], Array]
    scaling: Scaling
    anchors: Array
    rarity: Array  # per anchor, inversely proportional to its row count
    typical_distance: float

    @classmethod
    def from_pilot(
        cls, get_points: Callable[[Rows], Array], pilot: Rows, rng: Rng
    ) -> SamplingImportance:
        points, proportions = get_points(pilot), pilot.counts / pilot.total
        scaling = Scaling.from_points(points, pilot.counts)
        standard = scaling.standardize(points)
        anchors = partitions.draw_centers(standard, pilot.counts, 1, policy.ANCHOR_COUNT, rng)[0]
        distance, nearest = partitions.find_nearest_centers(standard, anchors)
        rarity = 1 / (
            policy.ANCHOR_COUNT * np.maximum(nearest @ proportions, 1 / policy.MAX_OVERSAMPLING)
        )
        return cls(get_points, scaling, anchors, rarity, max(float(distance @ proportions), 1e-9))

    def __call__(self, rows: Rows) -> Array:
        standard = self.scaling.standardize(self.get_points(rows))
        distance, nearest = partitions.find_nearest_centers(standard, self.anchors)
        rarity = np.maximum(self.rarity @ nearest, 0.5)
        return np.minimum(rarity + distance / self.typical_distance, policy.MAX_OVERSAMPLING)


def _draw_by_hash(
    salt: np.uint64, rate: float, oversampling: SamplingImportance | None, rows: Rows
) -> tuple[Rows, Array]:
    """Return the rows selected by hashing, and their inclusion probabilities."""
    importance = rows.counts * (oversampling(rows) if oversampling else 1)
    probability = np.minimum(rate * importance, 1)
    drawn = np.flatnonzero(mix_bits(rows.compute_hashes() + salt) < probability * 2.0**64)
    return rows.take(drawn), probability[drawn]


def _draw_units(seed: int, rate: float, unit_count: float, rows: Rows) -> Rows:
    """Return about `rate` of `rows`, as subjects or as windows of a sequence."""
    salt = np.random.default_rng(seed).integers(1 << 63, dtype=np.uint64)

    def is_drawn(keys: Array, probability: float) -> Array:
        return mix_bits(mix_bits(keys.astype(np.uint64)) + salt) < probability * 2.0**64

    assert rows.row_ids is not None
    subjects = rows.arrays.get(SUBJECT, 0)
    if STEP in rows.arrays:
        return rows.take(is_drawn(subjects + rows.arrays[STEP] // policy.SAMPLED_WINDOW_ROWS, rate))
    subject_rate = min(max(rate, policy.MIN_SAMPLED_SUBJECTS / unit_count), 1)
    is_kept = is_drawn(rows.arrays[SUBJECT], subject_rate)
    return rows.take(is_kept & is_drawn(rows.row_ids, rate / subject_rate))


def _apply_sampling_weights(rows: Rows, probability: Array, n: float) -> Rows:
    weights = rows.counts / probability
    return rows._replace(weights=weights * (n / weights.sum()), cache=None)
