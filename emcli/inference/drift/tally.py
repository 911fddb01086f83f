"""Additive statistics of new rows under one fit, in memory that does not grow with the rows."""

from typing import NamedTuple

import numpy as np

from emcli.inference.drift.probabilities import (
    CdfRanges,
    ColumnProbabilities,
    compute_column_probabilities,
    select_observed_rows,
)
from emcli.rows import LOWER, UPPER, Array, Rows, concatenate_rows, mix_bits
from emcli.spec.fitted import FittedModel

_LOWER_TAILS = np.array([0.0001, 0.001, 0.01, 0.025, 0.05, 0.1, 0.2, 0.35])
# The fit's quantiles at which the rows are counted.
THRESHOLDS = np.r_[_LOWER_TAILS, 0.5, 1 - _LOWER_TAILS[::-1]]


class ColumnTally(NamedTuple):
    """Sums of row weights. An array is empty if it does not apply to the column."""

    total: float
    effective_size: float  # the number of independent values that `total` is worth
    above: Array  # (thresholds,) the rows above each of THRESHOLDS
    observed: Array  # (levels,) the rows at each level or point mass
    expected: Array  # (levels,)

    def add(self, other: ColumnTally) -> ColumnTally:
        return ColumnTally(
            self.total + other.total,
            self.effective_size + other.effective_size,
            self.above + other.above,
            self.observed + other.observed,
            self.expected + other.expected,
        )


def compute_effective_size(weights: Array) -> float:
    """Return the sum of frequency `weights`, and for fractional ones at most Kish's size."""
    total = float(weights.sum())
    if (weights == weights.round()).all():
        return total
    return min(total, total**2 / float(weights @ weights))


def tally_columns(fit: FittedModel, rows: Rows) -> dict[int, ColumnTally]:
    """Return the tally of each column, by index, that has a value in `rows`."""
    tallies = {}
    for column in range(len(rows.x)):
        if (observed := select_observed_rows(rows, column)).size:
            tallies[column] = _tally_column(compute_column_probabilities(fit, observed, column))
    return tallies


def _tally_column(probabilities: ColumnProbabilities) -> ColumnTally:
    weights, ranges, levels = probabilities
    above = _sum_weights_above(ranges, weights) if ranges else np.empty(0)
    return ColumnTally(float(weights.sum()), compute_effective_size(weights), above, *levels)


def _sum_weights_above(ranges: CdfRanges, weights: Array) -> Array:
    """Return the weight above each of THRESHOLDS, with each row spread uniformly over its range."""
    start, end = ranges
    bins = np.searchsorted(THRESHOLDS, start)
    above = np.bincount(bins, weights, THRESHOLDS.size + 1)[::-1].cumsum()[::-1][1:]
    if start is not end:
        spanning = np.flatnonzero(np.searchsorted(THRESHOLDS, end) > bins)
        start, end, weights = start[spanning], end[spanning], weights[spanning]
        for index, threshold in enumerate(THRESHOLDS):
            fractions = (end - threshold).clip(0) / (end - start)
            above[index] += (fractions * (start <= threshold)) @ weights
    return above


class Tally:
    """Each column's sums over all rows, and a uniform sample of at most `capacity` rows."""

    def __init__(self, capacity: int) -> None:
        self.columns: dict[int, ColumnTally] = {}
        self.total = 0.0
        self.capacity = capacity
        self._row_count = 0
        self._max_key = 2**64 - 1  # a row is sampled if the hash of its index is at most this
        self._blocks: list[Rows] = []  # with those hashes as their `row_ids`

    def add_rows(self, rows: Rows, columns: dict[int, ColumnTally]) -> None:
        """Add `rows`, whose `tally_columns` is `columns`."""
        for index, tally in columns.items():
            self.columns[index] = self.columns[index].add(tally) if index in self.columns else tally
        keys = mix_bits(np.arange(rows.size, dtype=np.uint64) + np.uint64(self._row_count + 1))
        self.total += rows.total
        self._row_count += rows.size
        if (sampled := rows._replace(row_ids=keys).take(keys <= self._max_key)).size:
            self._blocks.append(sampled)
        while sum(block.size for block in self._blocks) > self.capacity:
            self._max_key //= 2
            sample = self.get_sample()
            assert sample.row_ids is not None
            self._blocks = [sample.take(sample.row_ids <= self._max_key)]

    @property
    def is_sample_complete(self) -> bool:
        return self._row_count <= self.capacity

    def get_sample(self) -> Rows:
        if any(LOWER in block.arrays for block in self._blocks):  # parts may differ in that
            self._blocks = [*map(_add_bounds, self._blocks)]
        return concatenate_rows(self._blocks)


def _add_bounds(rows: Rows) -> Rows:
    exact = dict.fromkeys((LOWER, UPPER), np.full(rows.x.shape, np.nan))
    return rows._replace(arrays={**exact, **rows.arrays})


def subsample_rows(sample: Rows, max_rows: int) -> Rows:
    """Return a uniform subsample of at most `max_rows` of the rows of `Tally.get_sample`."""
    assert sample.row_ids is not None
    return sample.take(np.argsort(sample.row_ids)[:max_rows]) if sample.size > max_rows else sample
