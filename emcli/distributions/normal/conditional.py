"""Deviations of rows from the component means, with missing values marginalized.

With precision K, a row's missing values e have covariance C = inv(K_ee) and expected deviations
-C (K delta)_e, where delta is 0 at missing values.
"""

from collections.abc import Iterator
from typing import NamedTuple, Protocol

import numpy as np

from emcli.distributions.normal.covariance import (
    DENSE,
    DIAGONAL,
    CovarianceRepresentation,
    Factors,
    compute_inverse_cholesky,
)
from emcli.distributions.parameters import Stats
from emcli.rows import Array, Rows

MIN_LONG_RUN_ROWS = 32  # mean rows per pattern above which looping over patterns is fastest
# From this many entries in the patterns' padded matrices, rows are partitioned by their width.
MIN_PARTITIONED_ENTRIES, WIDTH_CLASS_COUNT = 10_000, 4


class Conditional(Protocol):
    def fill(self, delta: Array) -> None:
        """Write the expected deviations into the missing entries of `delta` (b, k, d, m)."""

    def compute_log_det(self) -> Array:
        """Return the log-determinant (b, k, m) of each row's C."""

    def get_variances(self) -> Array:
        """Return the diagonal (b, k, d, m) of each row's C, with 0 at observed values."""

    def sum_covariances(self, resp: Array) -> Array:
        """Return the weighted sum of the rows' C, which the M-step adds to the scatter."""


def build_conditional(form: CovarianceRepresentation, precision: Array, rows: Rows) -> Conditional:
    if form is DIAGONAL:
        return _DiagonalConditional(precision, np.isnan(rows.x).astype(float))
    runs = rows.get_cached(PatternRuns.build)
    if runs.is_valid.size < MIN_PARTITIONED_ENTRIES:
        return DenseConditional(precision, runs)
    parts = rows.get_cached(_partition_by_width)
    return _PartitionedConditional(
        [(indices, DenseConditional(precision, part)) for indices, part in parts]
    )


def _partition_by_width(rows: Rows) -> list[tuple[Array, PatternRuns]]:
    """Return the indices and runs of each set of rows with similar numbers of missing values."""
    is_missing = np.isnan(rows.x)
    widths = is_missing.sum(0)
    classes = -(-WIDTH_CLASS_COUNT * widths // widths.max())
    by_class = (np.flatnonzero(classes == index) for index in range(WIDTH_CLASS_COUNT + 1))
    return [(part, PatternRuns.from_mask(is_missing[:, part])) for part in by_class if part.size]


class _PartitionedConditional(NamedTuple):
    """Limits padding: a `DenseConditional` pads each C to the size of its largest."""

    parts: list[tuple[Array, Conditional]]  # the indices of some rows, and their conditional

    def fill(self, delta: Array) -> None:
        for indices, conditional in self.parts:
            part = delta.take(indices, -1)
            conditional.fill(part)
            delta[..., indices] = part

    def compute_log_det(self) -> Array:
        return self._merge_parts([part.compute_log_det() for _, part in self.parts])

    def get_variances(self) -> Array:
        return self._merge_parts([part.get_variances() for _, part in self.parts])

    def sum_covariances(self, resp: Array) -> Array:
        return np.sum([part.sum_covariances(resp[..., rows]) for rows, part in self.parts], 0)

    def _merge_parts(self, by_part: list[Array]) -> Array:
        """Concatenate arrays (..., rows of a part), in the rows' original order."""
        values = np.concatenate(by_part, -1)
        merged = np.empty_like(values)
        merged[..., np.concatenate([indices for indices, _ in self.parts])] = values
        return merged


class _DiagonalConditional(NamedTuple):
    precision: Array
    is_missing: Array

    def fill(self, delta: Array) -> None:
        """Do nothing: without correlations, the expected deviations are 0."""

    def compute_log_det(self) -> Array:
        return -np.log(self.precision) @ self.is_missing

    def get_variances(self) -> Array:
        return self.is_missing / self.precision[..., None]

    def sum_covariances(self, resp: Array) -> Array:
        return resp @ self.is_missing.T / self.precision


class PatternRuns(NamedTuple):
    """Runs of consecutive rows with the same missingness pattern."""

    starts: Array
    lengths: Array
    columns: Array  # (runs, width) the missing columns, padded with other columns
    is_valid: Array  # (runs, width, width) whether neither of two columns is padding
    selectors: Array  # (runs, most, d) `columns` as rows of the identity

    @property
    def n_missing(self) -> Array:
        return DENSE.get_variances(self.is_valid).sum(-1)

    @property
    def are_long(self) -> bool:
        return bool(self.lengths.sum() >= MIN_LONG_RUN_ROWS * len(self.starts))

    def iter_spans(self) -> Iterator[slice]:
        return map(slice, self.starts.tolist(), (self.starts + self.lengths).tolist(), strict=True)

    @classmethod
    def build(cls, rows: Rows) -> PatternRuns:
        return cls.from_mask(np.isnan(rows.x))

    @classmethod
    def from_mask(cls, is_missing: Array) -> PatternRuns:
        d, m = is_missing.shape
        starts = np.flatnonzero(np.r_[True, (is_missing[:, 1:] != is_missing[:, :-1]).any(0)])
        patterns = is_missing[:, starts].T
        columns = np.argsort(~patterns, axis=1, kind="stable")[:, : max(patterns.sum(1).max(), 1)]
        is_valid = np.take_along_axis(patterns, columns, 1)
        lengths, selectors = np.diff(starts, append=m), np.eye(d)[columns]
        return cls(starts, lengths, columns, DENSE.outer(is_valid, is_valid), selectors)


class DenseConditional:
    """Computes C once per run of rows, for all runs in one batch."""

    def __init__(self, precision: Array, runs: PatternRuns) -> None:
        self.precision, self.runs = precision, runs
        b, k, d, _ = precision.shape
        entries = runs.columns[:, :, None] * d + runs.columns[:, None, :]
        block = precision.reshape(b, k, d * d).take(entries, -1)
        self.root = compute_inverse_cholesky(
            np.where(runs.is_valid, block, np.eye(runs.columns.shape[1]))
        )
        self.covariance = self.root.mT @ self.root * runs.is_valid  # (b, k, runs, width, width)

    def fill(self, delta: Array) -> None:
        lengths, columns = self.runs.lengths, self.runs.columns
        b, k, d, m = delta.shape
        if self.runs.are_long:
            slopes = np.moveaxis(self._compute_slopes(), 2, 0)
            for slope, missing, span in zip(slopes, columns, self.runs.iter_spans(), strict=True):
                delta[:, :, missing, span] -= slope @ delta[..., span]
            return
        flat = delta.reshape(b, k, d * m)
        indices = columns.T.repeat(lengths, 1) * m + np.arange(m)  # (width, m)
        k_delta = (self.precision @ delta).reshape(flat.shape).take(indices, -1)
        by_row = np.ascontiguousarray(np.moveaxis(self.covariance, 2, -1)).repeat(lengths, -1)
        flat[..., indices] = flat.take(indices, -1) - np.einsum("bkijm,bkjm->bkim", by_row, k_delta)

    def _compute_slopes(self) -> Array:
        return self.covariance @ self.precision[:, :, self.runs.columns]

    def compute_completion(self) -> Array:
        """Return the matrices (b, k, runs, d, d) that impute a row's missing deviations."""
        return np.eye(self.precision.shape[-1]) - self.runs.selectors.mT @ self._compute_slopes()

    def compute_run_log_dets(self) -> Array:
        return 2 * np.log(DENSE.get_variances(self.root)).sum(-1)

    def compute_log_det(self) -> Array:
        return self.compute_run_log_dets().repeat(self.runs.lengths, -1)

    def get_variances(self) -> Array:
        by_run = np.einsum("bkrii,rid->bkdr", self.covariance, self.runs.selectors)
        return by_run.repeat(self.runs.lengths, -1)

    def sum_covariances(self, resp: Array) -> Array:
        return self.sum_run_covariances(np.add.reduceat(resp, self.runs.starts, axis=-1))

    def sum_run_covariances(self, counts: Array) -> Array:
        """Return the sum of the runs' C, weighted by `counts` (b, k, runs)."""
        selectors, d = self.runs.selectors, self.precision.shape[-1]
        expanded = (self.covariance * DENSE.broadcast(counts)) @ selectors
        return selectors.reshape(-1, d).T @ expanded.reshape(*counts.shape[:2], -1, d)


# From this many columns, it is faster to omit rows with negligible responsibility from the sums.
MIN_SPARSE_COLUMNS = 12
NEGLIGIBLE_RESPONSIBILITY = 1e-18


class Deviations(NamedTuple):
    delta: Array  # (b, k, d, m); conditional expectations at missing values
    distance: Array  # (b, k, m) squared Mahalanobis distance over the observed values
    log_det: Array  # (b, k, m or 1) of the covariance of the observed values
    n_observed: Array | int  # (m,) observed values per row
    conditional: Conditional | None = None  # of the missing values, if there are any

    def compute_sums(
        self, form: CovarianceRepresentation, resp: Array, mean_weight: Array
    ) -> Stats:
        """Return sums about the current means, weighted by `mean_weight` (`resp` for a normal)."""
        if self.delta.shape[2] >= MIN_SPARSE_COLUMNS and form is DENSE:
            first, second = self._compute_sparse_sums(mean_weight)
        else:
            weighted = self.delta * mean_weight[:, :, None]
            first, second = weighted.sum(-1), form.compute_scatter(weighted, self.delta)
        if self.conditional:
            second += self.conditional.sum_covariances(resp)
        return {
            "count": resp.sum(-1),
            "mean_weight": mean_weight.sum(-1),
            "first": first,
            "second": second,
        }

    def _compute_sparse_sums(self, mean_weight: Array) -> tuple[Array, Array]:
        b, k, d, _ = self.delta.shape
        first, second = np.empty((b, k, d)), np.empty((b, k, d, d))
        is_included = mean_weight > NEGLIGIBLE_RESPONSIBILITY * mean_weight.sum(1, keepdims=True)
        for component in np.ndindex(b, k):
            rows = np.flatnonzero(is_included[component])
            root = np.sqrt(mean_weight[component][rows])
            scaled = self.delta[component].take(rows, 1) * root
            first[component], second[component] = scaled @ root, scaled @ scaled.T
        return first, second


def compute_deviations(
    form: CovarianceRepresentation, mean: Array, factors: Factors, rows: Rows
) -> Deviations:
    mean = mean if mean.ndim == 4 else mean[..., None]  # a regression has a mean for each row
    delta, log_det = rows.x - mean, factors.log_det[..., None]
    if not (rows.has_missing and (is_missing := np.isnan(rows.x)).any()):
        return Deviations(delta, form.compute_distances(factors, delta), log_det, len(rows.x))
    np.copyto(delta, 0, where=is_missing)
    conditional = build_conditional(form, factors.precision, rows)
    conditional.fill(delta)
    # At the conditional mean, the whole row's distance is that of its observed values.
    distance = form.compute_distances(factors, delta)
    n_observed = len(is_missing) - is_missing.sum(0)
    return Deviations(
        delta, distance, log_det - conditional.compute_log_det(), n_observed, conditional
    )
