"""Compute the series of a hidden Markov model and its states, in bounded memory."""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from emcli.em.dataset import Dataset
from emcli.report.components import get_fitted_columns
from emcli.report.plots.context import EXACT, PlotContext
from emcli.results.format import FitRecord
from emcli.rows import STEP, SUBJECT, Array, Rows

MAX_SEQUENCES = 20
MAX_SERIES_ROWS = 6000  # a longer series is binned, and only its first EXCERPT_ROWS are kept
EXCERPT_ROWS, OVERVIEW_BINS = 500, 600


class Overview(NamedTuple):
    """A long series in bins of consecutive rows, for c columns and k states."""

    bin_width: int
    counts: Array  # (k, bins) rows
    low: Array  # (c, k, bins), NaN where a state has no value
    high: Array


class StateSeries(NamedTuple):
    """The first sequences of the input, concatenated. States are in display order."""

    columns: list[int]
    edges: Array  # (s + 1,) the index of each sequence's first row, and then the row count
    values: Array  # (c, m) of the first m rows, NaN if missing
    censoring: Array  # (c, m)
    states: Array  # (m,)
    overview: Overview | None  # if m is less than the row count


def compute_state_series(context: PlotContext, columns: Sequence[int]) -> StateSeries:
    ids, lengths = _select_sequences(context.result.data)
    edges, selected = np.r_[0, lengths.cumsum()], list(columns)
    row_count, overview = int(edges[-1]), None
    if row_count > MAX_SERIES_ROWS:
        bin_width = math.ceil(row_count / OVERVIEW_BINS)
        counts = np.zeros((len(context.result.full_order), math.ceil(row_count / bin_width)))
        low, high = np.full((2, len(columns), *counts.shape), np.nan)
        overview = Overview(bin_width, counts, low, high)
    size = EXCERPT_ROWS if overview else row_count
    values, censoring = np.full((len(columns), size), np.nan), np.full((len(columns), size), EXACT)
    series = StateSeries(selected, edges, values, censoring, np.zeros(size, int), overview)
    for block, block_states in context.iter_states():
        sequences = _find_sequence_indices(ids, block)
        rows, states = block.take(sequences >= 0), block_states[sequences >= 0]
        indices = edges[sequences[sequences >= 0]] + rows.arrays[STEP].astype(int)
        x, kinds = context.locate_values(rows)
        x = np.array([x[j] / context.get_denominators(rows, j) for j in columns])
        x = x.reshape(len(columns), rows.size)
        is_kept = indices < size
        series.values[:, indices[is_kept]] = x[:, is_kept]
        series.censoring[:, indices[is_kept]] = kinds[selected][:, is_kept]
        series.states[indices[is_kept]] = states[is_kept]
        if overview:
            _add_to_overview(overview, indices, states, x)
    return series


def _add_to_overview(overview: Overview, indices: Array, states: Array, values: Array) -> None:
    cells = states * overview.counts.shape[1] + indices // overview.bin_width
    np.add.at(overview.counts.reshape(-1), cells, 1.0)
    for low, high, x in zip(overview.low, overview.high, values, strict=True):
        np.fmin.at(low.reshape(-1), cells, x)
        np.fmax.at(high.reshape(-1), cells, x)


def _select_sequences(data: Dataset) -> tuple[Array, Array]:
    """Return the IDs and lengths of the first MAX_SEQUENCES sequences, in the input's order."""
    first_rows = sorted(pair for pairs in data.map_blocks(_list_first_rows) for pair in pairs)
    ids = np.array([*dict.fromkeys(subject for _, subject in first_rows)][:MAX_SEQUENCES])
    return ids, np.sum([*data.map_blocks(partial(_count_sequence_rows, ids))], 0)


def _get_sequence_ids(rows: Rows) -> Array:
    return rows.arrays[SUBJECT][rows.subjects.starts] if SUBJECT in rows.arrays else np.zeros(1)


def _list_first_rows(rows: Rows) -> list[tuple[int, float]]:
    """Return the least row ID and the sequence ID of the earliest sequences in `rows`."""
    assert rows.row_ids is not None
    row_ids = np.minimum.reduceat(rows.row_ids, rows.subjects.starts)
    earliest = np.argsort(row_ids)[:MAX_SEQUENCES]
    return [*zip(row_ids[earliest].tolist(), _get_sequence_ids(rows)[earliest], strict=True)]


def _find_sequence_indices(ids: Array, rows: Rows) -> Array:
    """Return the index (m,) of each row's sequence in `ids`, or -1."""
    matches = _get_sequence_ids(rows) == ids[:, None]
    return rows.subjects.expand(np.where(matches.any(0), matches.argmax(0), -1))


def _count_sequence_rows(ids: Array, rows: Rows) -> Array:
    return np.bincount(_find_sequence_indices(ids, rows) + 1, minlength=len(ids) + 1)[1:]


def describe_series(series: StateSeries, record: FitRecord) -> str:
    """Return the caption, with the numbers of sequences and columns drawn if some are omitted."""
    sentences = ["States are those of the most probable path."] if record["k"] > 1 else []
    if (drawn := len(series.edges) - 1) < (total := record.get("n_subjects", 1)):
        sentences.append(f"The first {drawn} of {total:,} sequences.")
    if 0 < (drawn := len(series.columns)) < (total := len(get_fitted_columns(record))):
        sentences.append(f"{drawn} of {total:,} columns.")
    return " ".join(sentences)
