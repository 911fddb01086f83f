"""Checks that the rows can be fitted, and explains a search that found no fit."""

from dataclasses import replace
from functools import partial, reduce
from typing import NamedTuple

import numpy as np

from emcli.distributions.base import Block, Distribution
from emcli.distributions.capabilities import HasCovarianceStructure, HasPrior, HasScale, find_blocks
from emcli.em.dataset import Dataset
from emcli.em.model import MAX_PARAMETER_FLOATS, Mixture
from emcli.em.run import Run
from emcli.errors import EmcliError
from emcli.rows import KNOWN, LOWER, TRIALS, UNKNOWN, UPPER, Array, Rows
from emcli.selection.plan import Plan
from emcli.selection.search.sampling import Sample
from emcli.spec.model import build_distribution
from emcli.text import format_alternatives, format_count, format_list

MAX_RANGE = 1e140  # of a column, so that its squares can be summed


class DegenerateFitError(EmcliError):
    """Every start ended with a degenerate component, most often by collapsing along `column`."""

    def __init__(self, message: str, column: str | None = None) -> None:
        super().__init__(message)
        self.column = column

    def with_remedies(self, flags: list[str]) -> EmcliError:
        return EmcliError(f"{self} Try {format_alternatives(flags or ['more rows'])}.")


def check_size(plan: Plan, data: Dataset) -> None:
    k = plan.ks[-1] if plan.ks else 1
    distribution = build_distribution(replace(plan.spec, covariance=plan.structures[-1]))
    correlated = _find_correlated_blocks(distribution)
    numbers = max(
        [distribution.count_parameters(k), *(k * b.distribution.d**2 for b in correlated)]
    )
    if numbers > MAX_PARAMETER_FLOATS:
        raise EmcliError(
            f"{format_count(k, 'component')} in {format_count(distribution.d, 'column')} make a "
            f"model of {numbers:,} numbers, and the limit is {MAX_PARAMETER_FLOATS:,}. "
            "Choose columns with -c, lower -k, or use --covariance diag."
        )
    if plan.has_choice and data.n <= 2 < data.size:
        raise EmcliError(
            f"The row weights sum to {data.n:.3g}, and models cannot be compared on so little. "
            "Give one -k, or scale the weights to sum to the number of observations."
        )
    # Students fit more coins than their trials can identify, and get a warning instead.
    are_coins = all(TRIALS in block.distribution.array_names for block in distribution.blocks)
    is_by_subject = plan.spec.schema.subject and not plan.spec.schema.is_markov
    count, noun = (data.sample_size, "subject") if is_by_subject else (data.size, "distinct row")
    if plan.ks and plan.ks.start > count and not are_coins:
        raise EmcliError(
            f"{format_count(plan.ks.start, 'component')} cannot be fitted to "
            f"{format_count(count, noun)}. Try a smaller -k, or -k auto."
        )
    if is_by_subject and plan.spec.schema.known and any(data.map_blocks(_has_conflicting_classes)):
        raise EmcliError(
            f"--known: one {plan.spec.schema.subject} has several classes in "
            f"'{plan.spec.schema.known.column}', and a subject has one component. Correct them, "
            "or leave them empty."
        )


def _has_conflicting_classes(rows: Rows) -> bool:
    known, subjects = rows.arrays[KNOWN], rows.subjects
    highest = subjects.expand(np.maximum.reduceat(known, subjects.starts))
    return bool(((known != UNKNOWN) & (known != highest)).any())


def check_scale(pool: Sample) -> None:
    for block, _ in find_blocks(HasScale, pool.geometry.distribution):
        points = pool.points[block.span]
        spans = np.fmax.reduce(points, 1) - np.fmin.reduce(points, 1)
        for name, span in zip(block.distribution.columns, spans, strict=True):
            if 0 < span < 1 / MAX_RANGE or span > MAX_RANGE:
                raise EmcliError(
                    f"The values of '{name}' span {span:.3g}, and the squares of such numbers "
                    "cannot be computed. Check for a stray value, or give them in other units."
                )


def describe_collapse(run: Run) -> EmcliError:
    if not np.isfinite(run.end.objective):
        return EmcliError(
            "The start gives the data no likelihood at all. Give a start nearer the data."
        )
    return EmcliError(
        f"At iteration {len(run.trace)} a component collapsed onto too few distinct rows to have "
        "a variance, where the likelihood has no maximum. Try another start or none, a smaller -k, "
        "or --prior."
    )


def find_collapsing_column(model: Mixture, collapses: Array) -> str | None:
    """Return the column along which most starts collapsed. `collapses` is by coordinate."""
    counts = {
        column: collapses[index]
        for block, _ in find_blocks(HasScale, model.distribution)
        for index, column in enumerate(block.distribution.columns, block.span.start)
        if collapses[index]
    }
    return max(counts, key=counts.__getitem__, default=None)


def describe_failed_search(model: Mixture, k: int, data: Dataset, collapses: Array) -> EmcliError:
    distribution, rows = model.distribution, format_count(data.size, "distinct row")
    correlated = _find_correlated_blocks(distribution)
    simpler = ["--covariance diag"] if correlated else []
    if (
        all(isinstance(b.distribution, HasPrior) for b in distribution.blocks)
        and not model.has_prior
    ):
        simpler.append("--prior")
    if correlated and data.size <= (d := correlated[0].distribution.d):
        remedies = format_alternatives([*simpler, "fewer columns with -c"])
        return EmcliError(
            f"A covariance matrix of {d} columns needs at least {d + 1} distinct rows, and the "
            f"data have {data.size}. Try {remedies}."
        )
    if k > 1 or model.extras.labels:
        column = find_collapsing_column(model, collapses)
        values = f"tied or close values of '{column}'" if column else "too few rows"
        return DegenerateFitError(
            f"With k = {k + len(model.extras.masses)}, every start collapsed a component onto "
            f"{values}, among {rows}.",
            column,
        )
    if distribution.n_slopes:
        return EmcliError(
            f"The covariates give '{distribution.columns[0]}' exactly in all {rows}, so it has no "
            "variance to estimate. Try fewer covariates in --on, or more rows."
        )
    if correlated and (problem := _describe_missing_values(correlated[0], data)):
        remedies = format_alternatives([*simpler, "leaving those columns out with --exclude"])
        return EmcliError(
            "The covariance became singular, as it does if a column is a linear function of the "
            f"others in the rows that have them all. {problem}. Try {remedies}."
        )
    remedies = format_alternatives([*simpler, "other columns with -c", "the values in other units"])
    return EmcliError(
        f"The {rows} have too little variance, or values too extreme, for a "
        f"{distribution.name} distribution. Try {remedies}."
    )


def _describe_missing_values(block: Block, data: Dataset) -> str:
    """Return how many rows are complete in `block`, or "" if they all are."""
    *missing, incomplete = sum(
        data.map_blocks(partial(_count_missing, block.positions)), np.zeros(1)
    )
    if not incomplete:
        return ""
    by_column = zip(block.distribution.columns, missing, strict=True)
    columns = [name for name, count in by_column if 2 * count >= max(missing)]
    return (
        f"Only {data.size - incomplete:,.0f} of {data.size:,} distinct rows are complete, with "
        f"most missing values in {format_list(columns)}"
    )


def _count_missing(positions: Array, rows: Rows) -> Array:
    """Return the count of missing values in each column, and then that of incomplete rows."""
    is_missing = np.isnan(rows.x[positions])
    return np.append(is_missing.sum(1), is_missing.any(0).sum())


def _find_correlated_blocks(distribution: Distribution) -> list[Block]:
    structured = find_blocks(HasCovarianceStructure, distribution)
    return [block for block, joint in structured if joint.has_correlations]


class CensoringCounts(NamedTuple):
    """How many cells of each kind each column has (d,). Rows count by their weights."""

    exact: Array
    left: Array  # censored: open below
    right: Array
    interval: Array
    sum_of_left: Array  # of their upper bounds
    sum_of_right: Array
    highest_lower: Array  # of all cells; a value is both of its own bounds
    lowest_upper: Array

    @classmethod
    def from_dataset(cls, data: Dataset) -> CensoringCounts:
        return reduce(cls._merge_counts, data.map_blocks(_count_cells))

    def _merge_counts(self, other: CensoringCounts) -> CensoringCounts:
        return CensoringCounts._make(
            [
                *map(np.add, self[:-2], other[:-2], strict=True),
                np.fmax(self.highest_lower, other.highest_lower),
                np.fmin(self.lowest_upper, other.lowest_upper),
            ]
        )


def _count_cells(rows: Rows) -> CensoringCounts:
    lower, upper = rows.arrays[LOWER], rows.arrays[UPPER]
    is_inexact = ~np.isnan(lower)
    is_exact = ~(is_inexact | np.isnan(rows.x))
    is_left, is_right = lower == -np.inf, upper == np.inf
    is_interval = is_inexact & ~(is_left | is_right)
    kinds = is_exact, is_left, is_right, is_interval
    ends = np.where(is_left, upper, 0), np.where(is_right, lower, 0)
    return CensoringCounts._make(
        [
            *(np.vecdot(cells, rows.counts) for cells in (*kinds, *ends)),
            np.fmax.reduce(np.where(is_inexact, lower, rows.x), 1),
            np.fmin.reduce(np.where(is_inexact, upper, rows.x), 1),
        ]
    )


def check_cure(plan: Plan, data: Dataset) -> Plan:
    """Without right-censored values, refuse a given cure fraction and drop a candidate one."""
    if any(data.map_blocks(_has_right_censored_cells)):
        return plan
    if plan.cure:
        raise EmcliError(
            "--cure does not apply: no value is right-censored. Declare those that are with "
            "--event or --censored."
        )
    return plan._replace(cure=False)


def _has_right_censored_cells(rows: Rows) -> bool:
    return UPPER in rows.arrays and bool((rows.arrays[UPPER] == np.inf).any())


def check_intervals(columns: tuple[str, ...], data: Dataset) -> None:
    """Refuse a censored column whose likelihood has no maximum."""
    by_column = [
        CensoringCounts._make(column) for column in np.transpose(CensoringCounts.from_dataset(data))
    ]
    for name, counts in zip(columns, by_column, strict=True):
        if not counts.left + counts.right + counts.interval:
            continue
        # Current status data have only open intervals, with more failures at later inspections.
        is_current_status = counts.sum_of_left * counts.right > counts.sum_of_right * counts.left
        if not (counts.exact or counts.interval or is_current_status):
            raise EmcliError(
                f"Every cell of '{name}' is an open interval, so its location is not identified. "
                "It needs some exact values or closed intervals. Check the censoring flags."
            )
        if counts.highest_lower <= counts.lowest_upper:
            raise EmcliError(
                f"All the cells of '{name}' could be one value, {counts.lowest_upper:.12g}, so "
                "they show no variance to fit. It needs narrower intervals, or more rows."
            )
