"""Detection of frequency tables, in which one column counts the occurrences of each row."""

import math
import re
from collections.abc import Sequence
from functools import partial
from itertools import pairwise
lazy import shlex

import numpy as np

from emcli.data.columns.identifiers import ROW_NUMBERS
from emcli.data.columns.profile import ColumnProfile, Hint, get_column_hints
from emcli.data.resolution import MAX_CATEGORY_CODES, Candidates, get_columns_to_read
from emcli.distributions.base import is_count
from emcli.errors import EmcliError
from emcli.io import cells
from emcli.io.part import Part
from emcli.io.table import Table
from emcli.rows import Array, find_distinct_values
from emcli.spec.schema import LEVEL, TRIAL, DataSchema

MAX_ROWS, MAX_ROWS_FOR_NOTE = 20_000, 50
MIN_GRID_COVERAGE = 0.4  # of the possible values, or of their combinations, that have a row
MAX_TAIL_COUNT, MAX_TAIL_RATIO = 3, 0.05  # of a histogram's outer bin: absolute, or to its peak

_FREQUENCY_NAME = re.compile(r"freq(uenc(y|ies)|s)?\.?|häufigkeit|effectifs?|频数", re.IGNORECASE)
COUNT_NAME = re.compile(
    rf"{_FREQUENCY_NAME.pattern}|counts?|n|f|cnt|num(ber)?|anzahl|tally|人数|次数", re.IGNORECASE
)
_SERIES_NAME = r"(?i)(.*[\W_])?(t|time|date|minute|hour|day|week|month|year|trial|run)"

type Column = list[float | str]


def find_frequency_column(table: Table, draft: DataSchema, candidates: Candidates) -> str | None:
    """Return the column whose values show it to be the row weights, or None.

    Raise EmcliError if a column is plausible both as frequencies and as a measurement.
    """
    if draft.weights or table.read_state.row_count > MAX_ROWS:
        return None
    available = candidates.names
    if candidates.are_explicit:
        used = {
            *available,
            *candidates.excluded,
            *draft.list_numeric_columns(),
            *draft.list_label_columns(),
        }
        available = tuple(name for name in table.layout.names if name not in used)
    names = [name for name in available if COUNT_NAME.fullmatch(name)]
    names = [name for name in names if name not in candidates.distributions]
    if not names:
        return None
    columns = _read_columns(table, draft, candidates)
    for name in sorted(names, key=lambda name: not _FREQUENCY_NAME.fullmatch(name)):
        counts = np.array([np.nan if isinstance(cell, str) else cell for cell in columns[name]])
        present = counts[~np.isnan(counts)]
        if 2 * present.size > counts.size and present.max() > 1 and is_count(present).all():
            keys = _select_keys(table, candidates, columns, name)
            return _resolve_frequencies(table, draft, candidates, name, counts, keys)
    return None


def _resolve_frequencies(
    table: Table,
    draft: DataSchema,
    candidates: Candidates,
    name: str,
    counts: Array,
    keys: dict[str, Column],
) -> str | None:
    """Return `name` if `counts` tabulate `keys`, and None if they cannot. Otherwise raise."""
    rows = [*zip(*keys.values(), strict=True)]
    if not rows or len(set(rows)) < len(rows):
        return None
    censoring = draft.censoring
    has_frequency_name = bool(_FREQUENCY_NAME.fullmatch(name))
    if candidates.kind in (LEVEL, TRIAL):
        combination_count = math.prod(len(set(column)) for column in keys.values())
        is_plausible, is_evident = True, len(rows) >= MIN_GRID_COVERAGE * combination_count
    else:
        numeric = {key: column for key, column in keys.items() if _is_numeric(column)}
        values = list(numeric.values())
        is_series = any(re.fullmatch(_SERIES_NAME, key) for key in numeric)
        is_grid = bool(values) and _is_grid(values) and not is_series
        is_binned = bool(censoring.interval or censoring.bin_width or censoring.class_gaps)
        is_binned |= bool(_format_interval_flag(keys))
        are_factors = all(3 * len(set(column)) <= len(rows) for column in values)
        are_bounds = all(map(_may_be_bin_edges, values))
        may_be_values = len(values) < 2 or _is_grid(values) or are_factors or are_bounds
        is_plausible = is_grid or is_binned or (has_frequency_name and may_be_values)
        is_evident = is_grid and all(_is_histogram(column, counts) for column in values)
    if is_evident and has_frequency_name and not candidates.are_explicit:
        return name
    if is_plausible:
        argument = shlex.quote(name)
        interval_flag = "" if censoring.interval else _format_interval_flag(keys)
        raise EmcliError(
            f"{table.name}: '{name}' may be the number of observations in each row, or a "
            f"measurement. To weight the rows by it, pass --row-weights {argument}"
            f"{interval_flag}. To fit it, name it in -c, as in -c {argument}. "
            f"To ignore it, pass --exclude {argument}."
        )
    return None


def _format_interval_flag(keys: dict[str, Column]) -> str:
    """Return ' --interval LOW,HIGH' if two of `keys` bound disjoint bins, or else ''."""
    for low, high in pairwise(name for name, column in keys.items() if _is_numeric(column)):
        bounds = sorted(
            (lower, upper)
            for lower, upper in zip(keys[low], keys[high], strict=True)
            if isinstance(lower, float) and isinstance(upper, float)
        )
        if len(bounds) > 1 and all(a[0] < a[1] <= b[0] for a, b in pairwise(bounds)):
            return f" --interval {shlex.quote(f'{low},{high}')}"
    return ""


def _read_columns(table: Table, draft: DataSchema, candidates: Candidates) -> dict[str, Column]:
    """Return the cells by column. Under -c, only the layout's first rows have every column."""
    if candidates.are_explicit:
        names, decimal = table.layout.names, table.decisions.decimal or cells.POINT
        rows = [
            [text if (x := cells.parse_number(text, decimal)) is None else x for text in row]
            for row in table.layout.first_rows
            if len(row) >= len(names) and any(row)
        ]
    else:
        required = get_columns_to_read(draft, candidates)
        names = list(dict.fromkeys((*required.numbers, *required.labels)))
        # Levels such as <38 and >38 would both be read as 38.
        censoring = draft.censoring
        text_names = {*censoring.columns} - {*censoring.class_gaps, *candidates.partly_censored}
        rows = [row for part in table.map(partial(_read_rows, names, text_names)) for row in part]
    return {name: [row[index] for row in rows] for index, name in enumerate(names)}


def _read_rows(names: Sequence[str], text_names: set[str], part: Part) -> list[Column]:
    def read_cell(name: str, row: int) -> float | str:
        is_numeric = name in part.numbers and name not in text_names
        if is_numeric and math.isfinite(value := float(part.get_values(name)[row])):
            return value
        return (part.labels.get(name) or part.numbers[name]).get_text(row)

    return [
        [read_cell(name, row) for name in names] for row in np.flatnonzero(~part.is_blank).tolist()
    ]


def _select_keys(
    table: Table, candidates: Candidates, columns: dict[str, Column], count_name: str
) -> dict[str, Column]:
    """Return the columns whose combinations `count_name` would count."""
    keys = {}
    for name, column in columns.items():
        is_id = get_column_hints(table.layout, name).identifier == Hint.STRONG
        is_continuous = _is_numeric(column) and len(set(column)) > MAX_CATEGORY_CODES
        is_unfitted = (
            candidates.kind in (LEVEL, TRIAL) and is_continuous and candidates.are_explicit
        )
        if not (name == count_name or name in candidates.excluded or is_id or is_unfitted):
            keys[name] = column
    return keys


def _is_numeric(column: Column) -> bool:
    return 2 * sum(isinstance(cell, float) for cell in column) > len(column)


def _is_histogram(column: Column, counts: Array) -> bool:
    """Return whether `counts`, summed by the values in `column`, vary smoothly and have a tail.

    A measurement of each row would be independent of the value, or far from 0 at both ends.
    """
    is_present = np.array([isinstance(cell, float) for cell in column]) & ~np.isnan(counts)
    present = [cell for cell, is_used in zip(column, is_present, strict=True) if is_used]
    values, indices = np.unique(present, return_inverse=True)
    if len(values) < 3:
        return False
    heights = np.bincount(indices, counts[is_present])
    peak, mean = heights.max(), heights.mean()
    has_tail = min(heights[0], heights[-1]) <= max(MAX_TAIL_COUNT, MAX_TAIL_RATIO * peak)
    squared_deviation = np.sum((heights - mean) ** 2)
    total_variation = np.abs(np.diff(np.r_[0, heights, 0])).sum()
    # A von Neumann ratio below 1 is an autocorrelation above 0.5.
    is_smooth = total_variation == 2 * peak or np.sum(np.diff(heights) ** 2) < squared_deviation
    is_overdispersed = squared_deviation > mean * (2 * len(values) + 10)
    # A few small counts cannot be overdispersed, so there the values must not be row numbers.
    is_small_table = total_variation == 2 * peak and heights.min() > 0 and values[0] % 100 > 1
    has_support = is_overdispersed or (is_small_table and heights[0] < peak)
    return bool(has_tail and is_smooth and has_support and heights[-1] < peak)


def suggest_frequency_weights(
    candidates: Candidates, profiles: dict[str, ColumnProfile], exclusion_reasons: dict[str, str]
) -> list[str]:
    """Return a note if the one fitted column may count a column excluded as row numbers."""
    fitted = [name for name in candidates.names if name not in exclusion_reasons]
    if candidates.are_explicit or len(fitted) > 1:
        return []
    profile = profiles[fitted[0]]
    return [
        f"If '{fitted[0]}' is the frequency of each '{name}', add --row-weights '{fitted[0]}'."
        for name, reason in exclusion_reasons.items()
        if profile.are_counts
        and profile.numeric_count <= MAX_ROWS_FOR_NOTE
        and reason == ROW_NUMBERS
        and name != "column1"
    ]


def _may_be_bin_edges(column: Column) -> bool:
    """Return whether `column` is distinct and evenly spaced, as bin edges are."""
    return len(set(column)) == len(column) and _is_grid([column])


def _is_grid(columns: list[Column]) -> bool:
    """Return whether the rows cover at least MIN_GRID_COVERAGE of a regular grid."""
    point_count = 1.0
    for column in columns:
        values = find_distinct_values([value for value in column if not isinstance(value, str)])
        if len(values) > 1:
            steps = np.diff(values) / np.diff(values).min()
            point_count *= (
                steps.sum() + 1 if np.allclose(steps, steps.round(), atol=0.02) else np.inf
            )
    return len(set(zip(*columns, strict=True))) >= MIN_GRID_COVERAGE * point_count
