"""Conversion of a table to a `Dataset` for each group, with duplicate rows merged."""

from dataclasses import dataclass, field
from functools import partial
from itertools import compress
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from emcli.data import prepared
from emcli.data.encoder import EncodedPart, split_by_group
from emcli.data.prepared import Group
from emcli.em.dataset import Dataset
from emcli.errors import EmcliError
from emcli.io.locations import LeftOutLines, ParseError, find_first_error
from emcli.io.part import Part
from emcli.io.table import Table
from emcli.parallel import Backend, Store
from emcli.parallel.local import LocalBackend, LocalStore
from emcli.rows import KNOWN, SAMPLING_WEIGHT, UNKNOWN, WEIGHT_COVARIATES, Array, Rows
from emcli.spec.schema import POOLED, SINGLE_TRIALS, DataSchema
lazy from emcli.data.units import arrange_units

# Up to this size, rows are gathered in memory, so that duplicates merge across parts.
MAX_GATHERED_CELLS = 1 << 18
NO_VALUES, MISSING_VALUES, ZERO_WEIGHT = "no values", "empty cells", "zero weight"
MISSING_COVARIATE = "empty covariate"


@dataclass
class _GroupSummary:
    """Counts of one group's fitted and excluded rows."""

    n: float = 0
    squared_weights: float = 0  # the sum, over the observations, of their sampling weights squared
    has_fractional_weights: bool = False
    size: int = 0  # after duplicates are merged
    row_count: int = 0
    missing_count: int = 0
    has_value: Array | bool = False  # (d,)
    left_out: LeftOutLines = field(default_factory=LeftOutLines)

    def add(self, other: _GroupSummary) -> None:
        self.n += other.n
        self.squared_weights += other.squared_weights
        self.has_fractional_weights |= other.has_fractional_weights
        self.size += other.size
        self.row_count += other.row_count
        self.missing_count += other.missing_count
        self.has_value = self.has_value | other.has_value
        self.left_out.merge(other.left_out)


class _PreparedPart(NamedTuple):
    blocks: dict[int, list[Rows]]  # by group
    summaries: dict[int, _GroupSummary]
    error: ParseError | None


def prepare_groups(table: Table, schema: DataSchema, missing: str, backend: Backend) -> list[Group]:
    """Return one group, or one for each level of `schema.by`. This consumes `table`."""
    has_blank_steps = schema.has_blank_steps(len(table.layout.names))
    prepared = table.convert(partial(_prepare_part, schema, missing, has_blank_steps))
    summaries = _merge_summaries(table, prepared)
    if not any(summary.row_count for summary in summaries.values()):
        raise _build_no_rows_error(table, schema, missing)

    def build_group(code: int, parts: Store[list[Rows]]) -> Group:
        summary = summaries[code]
        names = [spec.name for spec in schema.dimensions]
        reasons = NO_VALUES, MISSING_VALUES, MISSING_COVARIATE
        dropped = sum(summary.left_out.get(reason, (0,))[0] for reason in reasons)
        summary.left_out.merge(table.read_state.left_out)
        has_value = np.broadcast_to(summary.has_value, len(names))
        data = Dataset(parts, summary.n, summary.size)
        if summary.squared_weights:
            data = _scale_weights(data, summary.n / summary.squared_weights)
        if schema.has_units and summary.row_count:
            is_sorted = not (schema.subject or schema.order_by)
            data = arrange_units(data, len(names), backend, is_sorted)
        else:
            data = _gather_if_small(data, len(names))
        return Group(
            schema.by.levels[code] if schema.by else None,
            data,
            summary.row_count,
            dropped,
            summary.missing_count,
            summary.left_out,
            tuple(compress(names, ~has_value)),
            summary.has_fractional_weights,
        )

    if schema.by is None:
        return [build_group(0, prepared.transform(_get_only_group, consume=True))]
    assert isinstance(backend, LocalBackend)
    stores: dict[int, LocalStore[list[Rows]]] = {
        code: LocalStore(backend, []) for code in sorted(summaries)
    }
    for blocks in prepared.map(attrgetter("blocks")):
        for code, part in blocks.items():
            stores[code].append(part)
    prepared.discard()
    return [build_group(code, store) for code, store in stores.items()]


def _merge_summaries(table: Table, prepared: Store[_PreparedPart]) -> dict[int, _GroupSummary]:
    """Return each group's summary over all parts. Raise if any cell is invalid."""
    results = list(prepared.map(attrgetter("summaries", "error")))
    table.read_state.locator.raise_first_error(error for _, error in results)
    summaries: dict[int, _GroupSummary] = {}
    for part_summaries, _ in results:
        for group, summary in part_summaries.items():
            summaries.setdefault(group, _GroupSummary()).add(summary)
    return summaries


def _build_no_rows_error(table: Table, schema: DataSchema, missing: str) -> EmcliError:
    if schema.covariates:
        remedy = "Check the covariates for missing values"
    elif missing == "drop":
        remedy = "Try --missing use"
    else:
        remedy = "Check any --row-weights"
    return EmcliError(
        f"{table.name} has no row left to fit. {remedy}, or choose other columns with -c."
    )


def _get_only_group(prepared: _PreparedPart, index: int) -> list[Rows]:
    return prepared.blocks.get(0, [])


def _scale_weights(data: Dataset, factor: float) -> Dataset:
    """Rescale sampling weights, so that they sum to Kish's effective sample size.

    Their scale is arbitrary, and in this one the criteria do not overstate the evidence.
    """
    parts = data.parts.transform(partial(_scale_part, factor), consume=True)
    return Dataset(parts, float(f"{data.n * factor:.12g}"), data.size)


def _scale_part(factor: float, part: list[Rows], index: int) -> list[Rows]:
    return [
        rows._replace(
            weights=rows.counts * factor,
            arrays={**rows.arrays, SAMPLING_WEIGHT: rows.arrays[SAMPLING_WEIGHT] * factor},
        )
        for rows in part
    ]


def _gather_if_small(data: Dataset, width: int) -> Dataset:
    """Return `data` as one in-memory block, if it has at most MAX_GATHERED_CELLS cells."""
    is_one_stored_part = len(data.parts) == 1 and not data.parts.is_in_memory
    if is_one_stored_part or not 0 < data.size * width <= MAX_GATHERED_CELLS:
        return data
    rows = data.collect_rows().merge_duplicates() if len(data.parts) > 1 else data.collect_rows()
    data.parts.discard()
    return Dataset.from_rows(rows)


def _prepare_part(
    schema: DataSchema, missing: str, has_blank_steps: bool, part: Part
) -> _PreparedPart:
    encoded = EncodedPart(schema, part)
    if missing == "error":
        encoded.check_complete()
    prepared = _PreparedPart({}, {}, find_first_error(encoded.errors))
    if prepared.error:
        return prepared
    missing_count = encoded.is_empty.sum(0) if encoded.is_empty.any() else np.zeros(part.size, bool)
    drops_incomplete = missing == "drop" and schema.combination != POOLED
    is_incomplete = encoded.has_value & (missing_count > 0)
    reasons = {
        ZERO_WEIGHT: ~encoded.is_active,
        NO_VALUES: encoded.is_active & ~encoded.has_value,
        MISSING_VALUES: encoded.is_active & is_incomplete & drops_incomplete,
    }
    is_fitted = ~np.logical_or.reduce([*reasons.values()])
    reasons[MISSING_COVARIATE] = is_fitted & encoded.has_missing_covariate
    is_fitted &= ~reasons[MISSING_COVARIATE]
    is_kept, all_rows = is_fitted, encoded.rows
    if schema.is_markov:  # a row that is not fitted keeps its position in time
        is_kept, all_rows = encoded.select_positioned_rows(is_fitted, has_blank_steps)
    elif schema.subject and schema.known:  # a subject's class may be on a row with no values
        is_positioned, all_rows = encoded.select_positioned_rows(is_fitted, False)
        has_class = is_positioned & (all_rows.arrays[KNOWN] != UNKNOWN)
        terms = all_rows.arrays.get(WEIGHT_COVARIATES, np.zeros((1, 1)))
        is_kept = is_fitted | (has_class & ~np.isnan(terms).any(0))
    groups = np.where(part.is_blank & ~is_kept, UNKNOWN, encoded.groups)
    for group, indices in split_by_group(groups, len(schema.by.levels) if schema.by else 1):
        fitted_count = int(is_fitted[indices].sum())
        summary = prepared.summaries[group] = _GroupSummary(row_count=fitted_count)
        missing_in_group, is_active = missing_count[indices], encoded.is_active[indices]
        summary.missing_count = int(missing_in_group.sum(where=is_active))
        rows = all_rows.take(indices)
        if summary.row_count < rows.size:
            for reason, mask in reasons.items():
                locations = part.row_ids[indices]
                is_excluded = mask[indices] & ~part.is_blank[indices]
                summary.left_out.add(reason, locations[is_excluded])
            rows = rows.take(is_kept[indices])
        if rows.size:
            if schema.has_sampling_weights:
                rows = rows._replace(arrays={**rows.arrays, SAMPLING_WEIGHT: rows.counts})
            elif schema.weights:
                summary.has_fractional_weights = bool((rows.counts % 1).any())
            rows = _to_long_format(rows, schema.combination).merge_duplicates()
            if schema.has_sampling_weights:
                summary.squared_weights = float(rows.counts @ rows.arrays[SAMPLING_WEIGHT])
            summary.n, summary.size = rows.total, rows.size
            summary.has_value = (~np.isnan(rows.x)).sum(1) > 0 if rows.has_missing else True
            prepared.blocks[group] = rows.split_by_pattern()
    return prepared


def _to_long_format(rows: Rows, combination: str) -> Rows:
    if combination == SINGLE_TRIALS:
        return prepared.expand_trials(rows)
    return prepared.pool_columns(rows) if combination == POOLED else rows
