"""Encoded data that are ready to fit, and their reshaping to one observation per row."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from emcli.em.dataset import Dataset
from emcli.errors import FitWarning
from emcli.io.locations import LineSummary, Locator
from emcli.rows import LOWER, TRIALS, UPPER, Rows
from emcli.spec.schema import DataSchema


class Group(NamedTuple):
    name: str | None  # None without --by
    data: Dataset
    rows: int  # input rows that are fitted
    dropped_rows: int = 0  # because of missing values
    empty_cells: int = 0  # in the fitted columns, of fitted and dropped rows
    left_out_lines: Mapping[str, LineSummary] = {}
    empty_columns: tuple[str, ...] = ()  # in which no fitted row has a value
    has_fractional_weights: bool = False


class PreparedData(NamedTuple):
    source: str
    schema: DataSchema
    groups: list[Group]
    excluded_columns: Mapping[str, str] = {}  # with the reasons
    notes: tuple[str, ...] = ()
    locator: Locator = Locator()
    warnings: tuple[FitWarning, ...] = ()  # about the input, so they apply to every group


def expand_trials(rows: Rows) -> Rows:
    """Return each binomial row as a 1 and a 0, weighted by its successes and failures."""
    doubled = rows.drop_array(TRIALS).take(np.tile(np.arange(rows.size), 2))
    weights = doubled.counts * np.r_[rows.x[0], rows.arrays[TRIALS] - rows.x[0]]
    outcomes = doubled._replace(x=np.repeat([[1.0, 0.0]], rows.size, 1), weights=weights)
    return outcomes.take(weights > 0)


def pool_columns(rows: Rows) -> Rows:
    """Return each non-missing cell of `rows` as a row with one column."""
    row, column = np.nonzero(~np.isnan(rows.x.T))
    bounds = {
        name: array[column, row][None]
        for name, array in rows.arrays.items()
        if name in (LOWER, UPPER)
    }
    cells = rows.drop_array(LOWER).drop_array(UPPER)._replace(x=rows.x[:0]).take(row)
    return cells._replace(
        x=rows.x[column, row][None], arrays={**cells.arrays, **bounds}, has_missing=False
    )
