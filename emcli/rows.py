"""`Rows`, the block of encoded data on which all fitting code operates."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from itertools import chain, pairwise
from typing import Any, NamedTuple

import numpy as np

type Array = np.ndarray[Any, np.dtype[Any]]

type Rng = np.random.Generator

# Keys of `Rows.arrays`.
TRIALS = "trials"  # the number of trials, if it varies by row
EXPOSURE = "exposure"  # the factor on a count's mean
# (d, m) each: a censored value lies in (lower, upper], and x holds a placeholder for it.
LOWER, UPPER = "lower", "upper"  # NaN for uncensored values
LIMITS = "limits"  # (2, m) the truncation limits
PROFILED = "profiled"  # (p, m) the values of the --profile columns
COVARIATES = "covariates"  # (p, m) the terms of --on, in the data's units
WEIGHT_COVARIATES = "weight covariates"  # (p, m) the terms of --weights-on
SAMPLING_WEIGHT = "sampling weight"  # the survey weight of each observation merged into the row
OUTCOMES = "outcomes"  # (p, m) the values of the --outcome columns
# Rows that have either of these keep their order, and are never merged.
SUBJECT = "subject"  # a number that identifies the row's subject, whose rows are adjacent
STEP = "step"  # the row's index within its sequence
KNOWN = "known"  # the row's known component, or UNKNOWN
CLASSES = "classes"  # the row's class in the --compare column, or UNKNOWN

UNKNOWN = -1
MIN_DUPLICATE_PROPORTION = 1 / 20  # the proportion of duplicate rows above which they are merged


class Subjects(NamedTuple):
    """s runs of adjacent rows."""

    starts: Array
    sizes: Array

    @classmethod
    def from_rows(cls, rows: Rows) -> Subjects:
        ids = rows.arrays.get(SUBJECT, np.zeros(1))[: rows.size]
        starts = np.flatnonzero(np.diff(ids, prepend=np.nan))
        return cls(starts, np.diff(starts, append=rows.size))

    def sum(self, values: Array) -> Array:
        """Convert `values` (..., m) to their totals (..., s)."""
        return np.add.reduceat(values, self.starts, -1)

    def expand(self, values: Array) -> Array:
        """Repeat `values` (..., s) for each row, to (..., m)."""
        return values.repeat(self.sizes, -1)

    def accumulate(self, values: Array) -> Array:
        """Return the cumulative sums of `values` (..., m) within each subject."""
        sums, indices = values.copy(), np.arange(values.shape[-1]) - self.expand(self.starts)
        for lag in 1 << np.arange(int(self.sizes.max() - 1).bit_length()):
            sums[..., lag:] += np.where(indices[lag:] >= lag, sums[..., :-lag], 0)
        return sums


class Rows(NamedTuple):
    """m rows of d columns. Rows run along the last axis of every array."""

    x: Array  # (d, m), NaN for a missing value
    weights: Array | None = None  # (m,), or (b, m) for b bootstrap replicates; None for all 1
    arrays: Mapping[str, Array] = {}  # (..., m) each: auxiliary per-row data
    row_ids: Array | None = None  # (m,) where each row stands in the input
    has_missing: bool = False  # whether x may hold NaN
    cache: dict[Hashable, Any] | None = None  # for `get_cached`; only small, frequently used blocks

    @property
    def size(self) -> int:
        return int(self.x.shape[1])

    @property
    def counts(self) -> Array:
        """The frequency weight of each row."""
        return np.ones(self.size) if self.weights is None else self.weights

    @property
    def sampling_weights(self) -> Array | float:
        """The survey weight of one observation in each row. `counts` includes it."""
        return self.arrays.get(SAMPLING_WEIGHT, 1.0)

    @property
    def multiplicities(self) -> Array:
        """The number of observations in each row."""
        if SAMPLING_WEIGHT not in self.arrays:
            return self.counts
        return (self.counts / self.sampling_weights).round()

    @property
    def total(self) -> float:
        return float(self.size if self.weights is None else self.weights.sum())

    @property
    def has_units(self) -> bool:
        """Whether the rows belong to subjects or sequences, and so are not independent."""
        return SUBJECT in self.arrays or STEP in self.arrays

    @property
    def subjects(self) -> Subjects:
        """The runs of rows with equal SUBJECT. Without that array, all the rows are one."""
        return self.get_cached(Subjects.from_rows)

    def count_units(self) -> float:
        """Return the criteria's sample size: the subjects, or a sequence's rows with values."""
        if STEP in self.arrays:
            return float(self.counts @ ~np.isnan(self.x).all(0))
        return float(self.counts[self.subjects.starts].sum()) if self.has_units else self.total

    def drop_units(self) -> Rows:
        """Return these rows as independent ones."""
        return self.drop_array(SUBJECT).drop_array(STEP)

    def with_separate_subjects(self) -> Rows:
        return self._replace(arrays={**self.arrays, SUBJECT: np.arange(self.size)}, cache=None)

    def get_cached[T](self, compute: Callable[..., T], *arguments: Hashable) -> T:
        """Return `compute(self, *arguments)`, memoized if the block has a cache."""
        if self.cache is None:
            return compute(self, *arguments)
        key = (compute, *arguments)
        if key not in self.cache:
            self.cache[key] = compute(self, *arguments)
        return self.cache[key]

    def _make_cache(self) -> dict[Hashable, Any] | None:
        return None if self.cache is None else {}

    def with_values(self, x: Array, has_missing: bool = False) -> Rows:
        """Return these rows with values `x`. Set `has_missing` if `x` may have new NaNs."""
        return self._replace(
            x=x, has_missing=self.has_missing or has_missing, cache=self._make_cache()
        )

    def drop_array(self, name: str) -> Rows:
        """Return these rows without the array `name`."""
        if name not in self.arrays:
            return self
        arrays = {key: values for key, values in self.arrays.items() if key != name}
        return self._replace(arrays=arrays, cache=self._make_cache())

    def take(self, index: slice | Array) -> Rows:
        """Return the rows selected by `index`: a slice, integer indices or a mask."""

        def select(values: Array) -> Array:
            if isinstance(index, slice):
                return values[..., index]
            return values.compress(index, -1) if index.dtype == bool else values.take(index, -1)

        return Rows(
            select(self.x),
            None if self.weights is None else select(self.weights),
            {name: select(values) for name, values in self.arrays.items()},
            None if self.row_ids is None else select(self.row_ids),
            self.has_missing,
            self._make_cache(),
        )

    def split(self, max_rows: int) -> list[Rows]:
        """Return views of nearly equal size, with at most `max_rows` rows each.

        A subject is kept whole, whatever its size, and a block of a sequence is not split.
        """
        if self.size <= max_rows or STEP in self.arrays:
            return [self]
        return self.get_cached(Rows._split_into, -(-self.size // max_rows))

    def _split_into(self, piece_count: int) -> list[Rows]:
        size = -(-self.size // piece_count)
        cuts = range(0, self.size, size)
        if self.has_units:
            starts = self.subjects.starts
            cuts = find_distinct_values(starts[starts.searchsorted(cuts, "right") - 1]).tolist()
        return [self.take(slice(*span)) for span in pairwise([*cuts, self.size])]

    def get_exact_values(self) -> Array:
        """Return `x`, with NaN for censored values."""
        if LOWER not in self.arrays:
            return self.x
        return np.where(np.isnan(self.arrays[LOWER]), self.x, np.nan)

    def split_by_pattern(self) -> list[Rows]:
        """Split into blocks that are censored or not, and complete or not."""
        if self.has_units:
            return [self]
        if LOWER in self.arrays:
            is_exact = np.asarray(np.isnan(self.arrays[LOWER]).all(0))
            if is_exact.any() and not is_exact.all():
                return [
                    *self.take(is_exact)._split_by_missingness(),
                    *self.take(~is_exact)._split_by_missingness(),
                ]
        return self._split_by_missingness()

    def _split_by_missingness(self) -> list[Rows]:
        """Split into the complete rows, and the others sorted by missingness pattern."""
        if not self.has_missing:
            return [self]
        is_missing = np.isnan(self.x)
        order = argsort_by_pattern(is_missing)
        complete, partial = np.split(order, [self.size - np.count_nonzero(is_missing.any(0))])
        blocks = self.take(complete)._replace(has_missing=False), self.take(partial)
        return [block for block in blocks if block.size]

    def compute_hashes(self) -> Array:
        """Return a 64-bit hash of each row's values and covariates, invariant to column order."""
        total = np.zeros(self.size, np.uint64)
        terms = (self.arrays.get(name, ()) for name in (COVARIATES, WEIGHT_COVARIATES))
        for column in chain(self.x, *terms):
            total += mix_bits(column.view(np.uint64))
        return total

    def merge_duplicates(self) -> Rows:
        """Merge rows with equal values and arrays into one weighted row each."""
        if self.has_units:
            return self
        fields = [*self.x, *(row for array in self.arrays.values() for row in np.atleast_2d(array))]
        bits = [field.astype(float, copy=False).view(np.uint64) for field in fields]
        hashes = bits[0]
        for column in bits[1:]:
            hashes = mix_bits(hashes) + column
        ordered = np.sort(hashes)
        if np.count_nonzero(ordered[1:] == ordered[:-1]) <= self.size * MIN_DUPLICATE_PROPORTION:
            return self
        order = np.argsort(hashes)
        # Compare values, not hashes, so that a hash collision can only prevent a merge.
        differs_from_previous = np.zeros(self.size - 1, bool)
        for column in bits:
            ordered = column[order]
            differs_from_previous |= ordered[1:] != ordered[:-1]
        starts = np.flatnonzero(np.r_[True, differs_from_previous])
        first_occurrences = self.take(np.minimum.reduceat(order, starts))
        return first_occurrences._replace(weights=np.add.reduceat(self.counts[order], starts))


def concatenate_rows(blocks: Sequence[Rows]) -> Rows:
    """Concatenate `blocks`."""
    if len(blocks) == 1:
        return blocks[0]
    is_weighted = any(block.weights is not None for block in blocks)
    row_ids = [block.row_ids for block in blocks if block.row_ids is not None]
    return Rows(
        np.concatenate([block.x for block in blocks], -1),
        np.concatenate([block.counts for block in blocks], -1) if is_weighted else None,
        {
            name: np.concatenate([block.arrays[name] for block in blocks], -1)
            for name in blocks[0].arrays
        },
        np.concatenate(row_ids) if row_ids else None,
        any(block.has_missing for block in blocks),
    )


def argsort_by_pattern(is_missing: Array) -> Array:
    """Return row indices that put complete rows first and group equal columns of `is_missing`."""
    return np.lexsort([*np.packbits(is_missing, axis=0), is_missing.sum(0)])


def mix_bits(bits: Array) -> Array:
    """Mix 64-bit words so that every input bit affects every output bit."""
    mixed = (bits ^ (bits >> np.uint64(32))) * np.uint64(0x9E3779B97F4A7C15)
    mixed ^= mixed >> np.uint64(29)
    mixed *= np.uint64(0xBF58476D1CE4E5B9)
    return mixed ^ (mixed >> np.uint64(32))


def count_values(values: Array, weights: Array) -> tuple[Array, Array]:
    """Return the sorted distinct `values` of one column, and the total weight of each."""
    is_observed = ~np.isnan(values)
    if (weights == 1).all():  # several times as fast
        distinct, counts = np.unique(values[is_observed], return_counts=True)
        return distinct, counts.astype(float)
    distinct, codes = np.unique(values[is_observed], return_inverse=True)
    return distinct, np.bincount(codes, weights[is_observed], len(distinct))


MAX_CANCELLATION_ERROR = 1e-8  # relative to the rounding step


def estimate_rounding_steps(x: Array) -> Array:
    """Return each column's smallest difference between values, ignoring floating-point error."""
    return np.array([_estimate_rounding_step(column) for column in x])


def _estimate_rounding_step(column: Array) -> float:
    ordered = np.sort(column)
    differences = ordered[1:] - ordered[:-1]
    float_error = 4 * np.finfo(float).eps * np.abs(ordered[1:])
    significant = differences[differences > float_error]
    if not significant.size:
        return 0.0
    # A computed difference, such as 1012.3 - 1012.2, has the error of its larger operands.
    significant.sort()
    large_difference = significant[(significant.size - 1) * 9 // 10]
    return float(significant[significant.searchsorted(MAX_CANCELLATION_ERROR * large_difference)])


def remove_float_error(values: Array) -> Array:
    """Make the finite `values` (m,) equal where they differ only by floating-point error."""
    distinct, codes = np.unique(values, return_inverse=True)
    is_first = np.diff(distinct, prepend=-np.inf) >= _estimate_rounding_step(distinct)
    return distinct[is_first][is_first.cumsum() - 1][codes]


def find_distinct_values(values: Array | Sequence[float]) -> Array:
    """Return `np.unique(values)`, which imports numpy.ma unless it also returns counts."""
    return np.unique(values, return_counts=True)[0]


def find_bin_starts(values: Array, counts: Array, bin_count: float) -> Array:
    """Return the first index of each quantile bin of the sorted `values`. Ties share a bin."""
    starts = np.flatnonzero(np.diff(values, prepend=-np.inf))
    totals = np.add.reduceat(counts, starts)
    mid_ranks = (totals.cumsum() - totals / 2) / totals.sum()
    return starts[np.diff(np.floor(mid_ranks * bin_count), prepend=-1) > 0]
