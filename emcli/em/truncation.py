"""Truncation: rows outside some limits are not observed, and their number is unknown.

Each row's density is divided by P, the whole mixture's probability of lying within its limits.
For EM, each observed row stands for 1 / P that were drawn (Dempster, Laird and Rubin, 1977), so
the weights are those before truncation. The unobserved rows are all that were drawn, less those
within the limits; both are rows of intervals, which the distribution can already summarize.
"""

from typing import NamedTuple

import numpy as np

from emcli.distributions import intervals
from emcli.distributions.base import (
    Distribution,
    Kernel,
    Summarize,
    add_key_prefix,
    strip_key_prefix,
)
from emcli.distributions.marginals import build_marginal_distribution
from emcli.distributions.parameters import TINY, Params, Stats, sum_stats
from emcli.rows import (
    CLASSES,
    KNOWN,
    LIMITS,
    LOWER,
    PROFILED,
    UPPER,
    Array,
    Rng,
    Rows,
    concatenate_rows,
)

OBSERVED, UNOBSERVED = "observed/", "unobserved/"
MAX_REJECTION_ROUNDS = 200
_IRRELEVANT_TO_P = {LOWER, UPPER, KNOWN, CLASSES, PROFILED}


class Truncation(NamedTuple):
    limits: tuple[float, float]  # lowest and highest, unless the rows carry their own
    is_limited: tuple[bool, ...]  # for each column

    def truncate_kernel(self, kernel: Kernel, with_missing: Kernel) -> Kernel:
        """Both kernels give log(weight * density) before truncation."""

        def evaluate(rows: Rows) -> tuple[Array, Summarize]:
            joint, summarize_observed = kernel.evaluate(rows)
            of_limits, summarize_limits = with_missing.evaluate(
                rows.get_cached(self._make_limit_rows)
            )
            within, unbounded = np.split(of_limits, 2, axis=-1)
            log_p = np.logaddexp.reduce(within, 1, keepdims=True)
            joint -= log_p

            def summarize(resp: Array) -> Stats:
                observed = resp.sum((1, 2) if log_p.shape[-1] == 1 else 1, keepdims=True)
                signed = [-observed * np.exp(within - log_p), observed * np.exp(unbounded - log_p)]
                unobserved = summarize_limits(np.concatenate(signed, -1))
                return add_key_prefix(summarize_observed(resp), OBSERVED) | add_key_prefix(
                    unobserved, UNOBSERVED
                )

            return joint, summarize

        def finish(sums: Stats) -> Stats:
            observed = strip_key_prefix(sums, OBSERVED)
            unobserved = strip_key_prefix(sums, UNOBSERVED)
            return sum_stats([kernel.finish(observed), with_missing.finish(unobserved)])

        return Kernel(evaluate, kernel.floats_per_row, finish)

    def _make_limit_rows(self, rows: Rows) -> Rows:
        """Return two rows for each row, or for all if alike: within the limits, and unbounded."""
        are_alike = rows.arrays.keys() <= _IRRELEVANT_TO_P and not rows.has_missing
        rows = rows.take(slice(1)) if are_alike else rows
        is_limited = np.array(self.is_limited)[:, None] & ~np.isnan(rows.x)

        def make_interval_rows(lower: Array | float, upper: Array | float) -> Rows:
            cells = {LOWER: lower, UPPER: upper}
            bounds = {name: np.where(is_limited, end, np.nan) for name, end in cells.items()}
            x = np.where(is_limited, rows.x, np.nan)
            return Rows(x, arrays={**rows.arrays, **bounds}, has_missing=True)

        both = concatenate_rows(
            [make_interval_rows(*self.get_interval(rows)), make_interval_rows(-np.inf, np.inf)]
        )
        return both._replace(cache=None if rows.cache is None else {})

    def get_interval(self, rows: Rows) -> tuple[Array, Array]:
        """Return the observable values as (lower, upper], which includes both limits."""
        lowest, highest = rows.arrays.get(LIMITS, np.array(self.limits)[:, None])
        return np.nextafter(lowest, -np.inf), highest

    def redraw(self, distribution: Distribution, component: Params, rng: Rng, drawn: Rows) -> Array:
        """Return one component's draws, with each value outside the limits drawn again."""
        x, params = drawn.x.astype(float), {key: v[None, None] for key, v in component.items()}
        lower, upper = self.get_interval(drawn)
        is_outside = np.array(self.is_limited)[:, None] & ((x <= lower) | (x > upper))
        if any(block.masses for block in distribution.blocks):  # which have no quantile function
            for _ in range(MAX_REJECTION_ROUNDS):
                if not (at := np.flatnonzero(is_outside.any(0))).size:
                    break
                again = distribution.draw(component, rng, drawn.take(at))
                is_redrawn, current = is_outside[:, at], x[:, at]
                current[is_redrawn] = again[is_redrawn]
                x[:, at] = current
                is_outside &= (x <= lower) | (x > upper)
        at = np.flatnonzero(is_outside.any(0))
        for block in distribution.blocks:
            if (family := build_marginal_distribution(block)) and is_outside[block.positions].any():
                rows, cells = drawn.take(at), np.ix_(block.positions, at)
                row_params = family.get_row_params(block.extract_params(params), rows)
                probability = rng.random((len(block.positions), at.size)) + TINY
                within = intervals.compute_quantile(
                    family, row_params, probability, *self.get_interval(rows)
                )[0, 0]
                is_redrawn, first_draw = is_outside[cells], x[cells]
                x[cells] = np.where(is_redrawn, within, first_draw)
        return x

    def compute_log_joint(self, kernel: Kernel, like: Rows) -> Array:
        """Return log(weight * probability of lying within the limits), (b, k, m or 1)."""
        return np.split(kernel.evaluate(self._make_limit_rows(like))[0], 2, axis=-1)[0]

    def compute_log_probability(self, kernel: Kernel, rows: Rows) -> Array:
        """Return log P, (b, m or 1): the probability of lying within each row's limits."""
        return np.logaddexp.reduce(self.compute_log_joint(kernel, rows), 1)
