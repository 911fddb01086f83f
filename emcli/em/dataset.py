"""The rows of a fit, in memory, on disk or on a cluster, and their ranges and moments."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from emcli.distributions.parameters import Stats, sum_stats
from emcli.parallel import Store
from emcli.parallel.local import LocalStore
from emcli.rows import STEP, SUBJECT, Array, Rows, concatenate_rows, find_distinct_values

# A store's unit: rows read together, with complete and incomplete rows in separate blocks.
type Part = list[Rows]

MAX_SMALL_VALUES = 1 << 16
MAX_SEQUENCE_BLOCK_VALUES, MIN_SEQUENCE_BLOCK_ROWS = 1 << 18, 8192


class Dataset(NamedTuple):
    parts: Store[Part]
    n: float  # sum of the row weights
    size: int  # rows stored, after merging duplicates
    small_blocks: Part | None = None  # all rows, if there are too few to benefit from threads
    unit_count: float | None = None  # for rows that are not independent; see `Rows.count_units`

    @classmethod
    def from_rows(cls, rows: Rows) -> Dataset:
        blocks = split_sequence(rows) if STEP in rows.arrays else rows.split_by_pattern()
        is_small = rows.x.size <= MAX_SMALL_VALUES
        cached = [block._replace(cache={}) for block in blocks] if is_small else None
        unit_count = rows.count_units() if rows.has_units else None
        return cls(LocalStore.from_item(blocks), rows.total, rows.size, cached, unit_count)

    @property
    def sample_size(self) -> float:
        """The n of the information criteria."""
        return self.unit_count or self.n

    @property
    def is_small(self) -> bool:
        return self.small_blocks is not None

    def map_blocks[R](
        self, function: Callable[[Rows], R], max_rows: int | None = None
    ) -> Iterator[R]:
        """Apply `function` to each block in order, after splitting blocks to about `max_rows`."""
        if self.small_blocks is not None:
            yield from map(function, self.small_blocks)
            return
        split = partial(_split_part, max_rows) if max_rows and self.size > max_rows else None
        for results in self.parts.map(partial(_map_part, function), split):
            yield from results

    def select_runs(self, runs: Array) -> Dataset:
        """Return the rows of the given `runs` of a batch, which all share these."""
        return self

    def iter_blocks(self) -> Iterator[Rows]:
        return self.map_blocks(_identity)

    def collect_blocks(self) -> list[Rows]:
        return list(self.iter_blocks())

    def collect_rows(self) -> Rows:
        """Return all rows as one block in memory."""
        return concatenate_rows(self.collect_blocks())._replace(cache=None)


def split_sequence(rows: Rows) -> Part:
    """Return consecutive blocks: one if `rows` are small, and else an even number, for threads."""
    max_rows = max(MAX_SEQUENCE_BLOCK_VALUES // len(rows.x), MIN_SEQUENCE_BLOCK_ROWS)
    count = 1 if rows.x.size <= MAX_SMALL_VALUES else 2 * math.ceil(rows.size / max_rows / 2)
    size = math.ceil(rows.size / count)
    blocks = (rows.take(slice(start, start + size)) for start in range(0, rows.size, size))
    return [b._replace(has_missing=b.has_missing and bool(np.isnan(b.x).any())) for b in blocks]


def _map_part[R](function: Callable[[Rows], R], part: Part) -> list[R]:
    return [function(block) for block in part]


def _split_part(max_rows: int, part: Part) -> list[Part]:
    return [[piece] for block in part for piece in block.split(max_rows)]


def _identity(rows: Rows) -> Rows:
    return rows


def find_subject_ids(data: Dataset) -> Array:
    """Return the distinct values of SUBJECT, ascending."""
    return find_distinct_values(np.concatenate([*data.map_blocks(_get_subject_ids)]))


def _get_subject_ids(rows: Rows) -> Array:
    return rows.arrays[SUBJECT][rows.subjects.starts]


class Moments(NamedTuple):
    mean: Array
    covariance: Array  # divided by n; missing values are replaced by the mean


def compute_ranges(data: Dataset) -> tuple[Array, Array]:
    """Return the minimum and maximum (d,) of each column."""
    lows, highs = zip(*data.map_blocks(_compute_block_range), strict=True)
    return np.fmin.reduce(lows), np.fmax.reduce(highs)


def _compute_block_range(rows: Rows) -> tuple[Array, Array]:
    return np.fmin.reduce(rows.x, 1), np.fmax.reduce(rows.x, 1)


def compute_moments(get_values: Callable[[Rows], Array], data: Dataset) -> Moments:
    """Return the mean and covariance of the points (e, m) that `get_values` gives for rows."""
    sums = sum_stats(data.map_blocks(partial(_sum_coordinates, get_values)))
    mean = sums["x"] / sums["observed"]
    scatter = sum(data.map_blocks(partial(_compute_scatter, get_values, mean)))
    return Moments(mean, scatter / np.sqrt(np.outer(sums["observed"], sums["observed"])))


def _sum_coordinates(get_values: Callable[[Rows], Array], rows: Rows) -> Stats:
    x = get_values(rows)
    return {"x": np.nan_to_num(x) @ rows.counts, "observed": ~np.isnan(x) @ rows.counts}


def _compute_scatter(get_values: Callable[[Rows], Array], mean: Array, rows: Rows) -> Array:
    delta = np.nan_to_num(get_values(rows) - mean[:, None])
    return delta * rows.counts @ delta.T
