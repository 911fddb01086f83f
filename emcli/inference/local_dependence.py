"""Bivariate residuals: the association left between columns that the model holds independent.

Each is Pearson's statistic for a pair's two-way table, against the table that the components imply
(Vermunt and Magidson, 2005). Unlike G², it needs no table of whole response patterns.
"""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from emcli.distributions.capabilities import HasCovarianceStructure, find_blocks
from emcli.distributions.parameters import TINY, Stats, sum_stats
from emcli.em.estep import EStep
from emcli.errors import FitWarning
from emcli.rows import EXPOSURE, TRIALS, Array, Rows, count_values, find_bin_starts
from emcli.selection.result import FitResult
from emcli.text import format_count

NUMERIC_BINS = 4
MAX_ROWS, MAX_CELLS = 20_000, 400  # stored rows that are used; bins of all the columns
MAX_REPORTED_PAIRS = 300
SIGNIFICANCE_LEVEL = 0.01  # for all the pairs together
MIN_EFFECT_SIZE = 0.15  # Cohen's w; 0.1 is small and 0.3 is medium


class BivariateResidual(NamedTuple):
    columns: tuple[str, str]
    statistic: float
    df: int
    is_large: bool  # both statistically and practically significant


def compute_bivariate_residuals(result: FitResult) -> list[BivariateResidual]:
    """Return the residuals, most significant first."""
    columns = result.plan.spec.columns
    if (
        2 * len(columns) > MAX_CELLS
        or not (is_independent := _find_independent_pairs(result)).any()
    ):
        return []
    edges = _find_bin_edges(result)
    if sum(map(len, edges)) > MAX_CELLS:
        return []
    stride = math.ceil(result.data.size / MAX_ROWS)
    tabulate = partial(_tabulate_block, EStep(result.model, result.params), edges, stride)
    sums = sum_stats(result.data.map_blocks(tabulate))

    owners = np.repeat(np.arange(len(edges)), [*map(len, edges)])
    membership = (owners == np.arange(len(edges))[:, None]).astype(float)  # (d, bins)
    proportions = sums["margins"] / (sums["margins"] @ membership.T + TINY)[:, owners]
    pair_counts = sums["pair counts"][:, owners][:, :, owners]
    expected = np.einsum("ka,kb,kab->ab", proportions, proportions, pair_counts)
    # An expected count below 1 would let a single row dominate.
    terms = (sums["observed"] - expected) ** 2 / np.maximum(expected, 1)
    free_bins = np.maximum(membership @ (sums["margins"].sum(0) > 0) - 1, 0)
    all_df, all_n = np.outer(free_bins, free_bins), sums["pair counts"].sum(0)
    first, second = np.nonzero(is_independent & (all_df > 0) & (all_n > 0))
    statistics = (membership @ terms @ membership.T)[first, second]
    df, n = all_df[first, second], all_n[first, second]

    # Wilson and Hilferty's normal score, and a bound on its tail with Bonferroni's correction.
    scores = (np.cbrt(statistics / df) - 1 + 2 / (9 * df)) / np.sqrt(2 / (9 * df))
    is_large = scores > math.sqrt(2 * math.log(max(len(df), 1) / SIGNIFICANCE_LEVEL))
    is_large &= statistics - df > n * MIN_EFFECT_SIZE**2
    return [
        BivariateResidual(
            (columns[first[i]], columns[second[i]]), statistics[i].item(), int(df[i]), is_large[i]
        )
        for i in np.argsort(-scores, kind="stable")[:MAX_REPORTED_PAIRS]
    ]


def _find_independent_pairs(result: FitResult) -> Array:
    """Return a mask (d, d) of the pairs above the diagonal whose independence is an assumption."""
    d = result.model.distribution.d
    is_independent = np.triu(np.ones((d, d), bool), 1)
    for block, family in find_blocks(HasCovarianceStructure, result.model.distribution):
        if family.has_correlations or len(result.plan.structures) > 1:
            is_independent[np.ix_(block.positions, block.positions)] = False
    # Exposure, trials and censoring limits may be shared by a row's columns, and so relate them.
    spec, rows = result.plan.spec, result.sampler.pool.rows
    related = [np.isin(spec.columns, [*spec.censored])]
    for name in rows.arrays.keys() & {EXPOSURE, TRIALS}:
        uses_array = np.zeros(d, bool)
        for block in result.model.distribution.blocks:
            uses_array[block.positions] = name in block.distribution.array_names
        related.append(uses_array & (np.ptp(rows.arrays[name]) != 0))
    return is_independent & ~np.any([np.outer(mask, mask) for mask in related], 0)


def _find_bin_edges(result: FitResult) -> list[Array]:
    """Return each column's lowest value in each bin: its levels, or else about its quartiles."""
    rows, spec, edges = result.sampler.get_sample().rows, result.plan.spec, []
    for name, column in zip(spec.columns, rows.x, strict=True):
        values, counts = count_values(column, rows.counts)
        if name in spec.levels:
            values = np.arange(len(spec.levels[name]))
        elif len(values) > NUMERIC_BINS:
            values = values[find_bin_starts(values, counts, NUMERIC_BINS)]
        edges.append(np.r_[-np.inf, values[1:]])
    return edges


def _tabulate_block(step: EStep, edges: Sequence[Array], stride: int, rows: Rows) -> Stats:
    def tabulate(tile: Rows, weighted_resp: Array) -> Stats:
        indicators = np.vstack(
            [
                (x >= lows[:, None]) & (x < np.r_[lows[1:], np.inf][:, None])
                for x, lows in zip(tile.x, edges, strict=True)
            ]
        ).astype(float)
        is_observed = (~np.isnan(tile.x)).astype(float)
        return {
            "observed": indicators * tile.counts @ indicators.T,
            "margins": weighted_resp @ indicators.T,
            "pair counts": np.array([is_observed * r @ is_observed.T for r in weighted_resp]),
        }

    posteriors = step.iter_posteriors(rows.take(slice(None, None, stride)) if stride > 1 else rows)
    return sum_stats(tabulate(tile, resp[0] * tile.counts) for tile, resp, _ in posteriors)


def check_local_dependence(residuals: Sequence[BivariateResidual]) -> Iterator[FitWarning]:
    if not (large := [residual for residual in residuals if residual.is_large]):
        return
    (first, second), statistic, df, _ = large[0]
    others = f", as are {format_count(len(large) - 1, 'other pair')}" if len(large) > 1 else ""
    yield FitWarning(
        "local-dependence",
        f"'{first}' and '{second}' are associated within the components (chi2 {statistic:,.1f} on "
        f"{df} df){others}. The model holds them independent, so k may be overestimated. Leave one "
        "out with --exclude, combine the two, or try a larger -k.",
    )
