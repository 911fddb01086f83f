"""Censored and binned values, which are known only to lie in an interval.

The inner distribution treats such a value as missing. Its CDF then supplies the interval's
probability and expected statistics, so its M-step, gradient, structures and priors all apply.
"""

from collections.abc import Iterator
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from emcli.distributions import intervals
from emcli.distributions.base import Block, Distribution, Kernel, Summarize
from emcli.distributions.capabilities import HasUnivariateCdf
from emcli.distributions.combinators.composite import DistributionWrapper
from emcli.distributions.parameters import Params, Stats
from emcli.rows import LOWER, UPPER, Array, Rng, Rows


class CensoredValues(NamedTuple):
    """One column's left-, right- or interval-censored values. Each kind has its own formula."""

    column: int  # index within the block
    indices: Array  # of the rows
    lower: Array
    upper: Array

    def extract_params(self, cell: Params) -> Params:
        """Select these values' parameters (b, k, m) from `cell`, which is (b, k, d, m)."""

        def select(values: Array) -> Array:
            if values.ndim > 1:
                values = values[..., self.column if values.shape[-2] > 1 else 0, :]
            return values.take(self.indices, -1) if values.shape[-1] > 1 else values

        return {key: select(values) for key, values in cell.items()}

    def compute_log_probability(self, univariate: HasUnivariateCdf, cell: Params) -> Array:
        return intervals.compute_log_probability(
            univariate, self.extract_params(cell), self.lower, self.upper
        )


def group_censored_values(rows: Rows, positions: tuple[int, ...]) -> list[CensoredValues]:
    """Group the censored values of the columns at `positions` among the fitted columns."""
    return list(_iterate_groups(rows, positions)) if LOWER in rows.arrays else []


def _iterate_groups(rows: Rows, positions: tuple[int, ...]) -> Iterator[CensoredValues]:
    for column, position in enumerate(positions):
        lower, upper = rows.arrays[LOWER][position], rows.arrays[UPPER][position]
        if not (is_censored := ~np.isnan(lower)).any():
            continue
        is_censored &= ~np.isnan(rows.x[column])  # an outer combinator may have masked the value
        is_right_open = upper == np.inf
        is_left_open = (lower == -np.inf) & ~is_right_open
        for is_in_group in (is_right_open, is_left_open, ~(is_right_open | is_left_open)):
            if (indices := np.flatnonzero(is_censored & is_in_group)).size:
                yield CensoredValues(column, indices, lower[indices], upper[indices])


class CensoredDistribution(DistributionWrapper):
    def __init__(self, inner: Distribution, positions: tuple[int, ...]) -> None:
        """`positions` index the columns of `inner` in the rows' LOWER and UPPER arrays."""
        assert isinstance(inner, HasUnivariateCdf)
        self.univariate: HasUnivariateCdf = inner
        self.inner = inner
        self.positions = positions
        self.name, self.columns, self.domains = inner.name, inner.columns, inner.domains

    def make_kernel(self, params: Params, offset: Array, has_missing: bool) -> Kernel:
        inner_kernel = cache(partial(self.inner.make_kernel, params, offset))

        def evaluate_inner(rows: Rows, has_missing: bool) -> tuple[Array, Summarize]:
            # The kernels with and without missing values have the same keys only after `finish`.
            joint, summarize = inner_kernel(has_missing).evaluate(rows)
            return joint, lambda resp: inner_kernel(has_missing).finish(summarize(resp))

        def evaluate_exact_values(rows: Rows) -> tuple[Array, Summarize]:
            exact_rows = rows.get_cached(_mask_censored_values, self.positions)
            joint, summarize = evaluate_inner(exact_rows, has_missing=True)
            if exact_rows.size == rows.size:
                return joint, summarize
            return joint.repeat(rows.size, -1), lambda resp: summarize(resp.sum(-1, keepdims=True))

        def evaluate(rows: Rows) -> tuple[Array, Summarize]:
            if not (groups := rows.get_cached(group_censored_values, self.positions)):
                return evaluate_inner(rows, has_missing)
            joint, summarize = evaluate_exact_values(rows)
            cell = self.univariate.get_row_params(params, rows)
            censored = [
                (group, group.compute_log_probability(self.univariate, cell)) for group in groups
            ]
            for group, log_p in censored:
                indices = slice(None) if group.indices.size == rows.size else group.indices
                joint[..., indices] += log_p
            return joint, lambda resp: self._add_expected_terms(
                summarize(resp), cell, censored, resp
            )

        return Kernel(evaluate, max(inner_kernel(has_missing).floats_per_row, 6 * offset.size))

    def _add_expected_terms(
        self, stats: Stats, cell: Params, censored: list[tuple[CensoredValues, Array]], resp: Array
    ) -> Stats:
        for group, log_p in censored:
            group_cell, group_resp = group.extract_params(cell), resp.take(group.indices, -1)
            scores = intervals.compute_link_scores(
                self.univariate, group_cell, group.lower, group.upper, log_p
            )
            for name, term in self.univariate.compute_expected_terms(group_cell, scores).items():
                sums = np.zeros((*resp.shape[:2], self.d))
                sums[..., group.column] = np.vecdot(
                    np.broadcast_to(term, group_resp.shape), group_resp
                )
                stats[name] = stats[name] + sums.reshape(stats[name].shape)
        return stats

    def compute_coordinates(self, rows: Rows) -> Array:
        points = self.inner.compute_coordinates(rows)
        return np.where(np.isinf(points), np.nan, points)  # the log of a bound of 0 is infinite

    def impute(self, params: Params, rows: Rows, resp: Array) -> Array:
        """Impute each censored value by its conditional mean within its interval."""
        filled = self.inner.impute(params, rows, resp)
        cell = self.univariate.get_row_params(params, rows)
        mean, variance = self.inner.compute_moments(params)
        for group in group_censored_values(rows, self.positions):
            moments = group.extract_params(
                {"mean": mean[..., None], "sd": np.sqrt(variance)[..., None]}
            )
            means = intervals.compute_conditional_mean(
                self.univariate, group.extract_params(cell), group.lower, group.upper, **moments
            )
            filled[group.column, group.indices] = (means[0] * resp[:, group.indices]).sum(0)
        return filled

    # Delegated to the inner distribution

    @property
    def blocks(self) -> tuple[Block, ...]:
        return self.inner.blocks

    def compute_moments(self, params: Params) -> tuple[Array, Array]:
        return self.inner.compute_moments(params)

    def draw(self, component: Params, rng: Rng, like: Rows) -> Array:
        return self.inner.draw(component, rng, like)


def _mask_censored_values(rows: Rows, positions: tuple[int, ...]) -> Rows:
    """Return `rows` with censored values set to NaN, or just one row if all values are NaN."""
    x = np.where(np.isnan(rows.arrays[LOWER][list(positions)]), rows.x, np.nan)
    masked = rows.with_values(x, has_missing=True)
    return masked.take(slice(1)) if np.isnan(x).all() else masked
