"""Validation and encoding of one part of a table under a `DataSchema`."""

from collections.abc import Iterator

import numpy as np

from emcli.data.bounds import Bounds, BoundsReader
from emcli.data.levels import encode_labels, get_missing_labels, normalize_label
from emcli.distributions.base import is_count
from emcli.io.cells import parse_interval
from emcli.io.locations import ParseError
from emcli.io.part import Labels, Part
from emcli.rows import (
    CLASSES,
    EXPOSURE,
    KNOWN,
    LIMITS,
    LOWER,
    OUTCOMES,
    PROFILED,
    STEP,
    SUBJECT,
    TRIALS,
    UNKNOWN,
    UPPER,
    Array,
    Rows,
)
from emcli.spec.schema import LEVEL, ROUND, SINGLE_TRIALS, TRIAL, ColumnSpec, Covariate, DataSchema
from emcli.text import truncate_text
lazy from emcli.data.dates import encode_times
lazy from emcli.data.units import blank_rows, encode_subjects

# Kind of error -> (problem, remedy).
CELL_ERRORS = {
    "weight": (
        "a row's weight must be a non-negative number, not {}",
        "Correct it, or remove the row.",
    ),
    "trials": (
        "a number of trials must be a non-negative integer, not {}",
        "Correct it, or remove the row.",
    ),
    "successes": (
        "{} successes is more than the number of trials",
        "Check --trials, or choose the column of successes with -c, and any of frequencies with "
        "--row-weights.",
    ),
    "outcome": (
        "'{}' is not a binary outcome (0/1, H/T, true/false, yes/no)",
        "Correct it, name the success label with --heads or, if the column counts successes, "
        "give --trials.",
    ),
    "level": ("the fit has no level '{}'", "Correct it, or pass it to --na-value."),
    "unknown level": (
        "the fit has no level '{}'",
        "Correct it, pass it to --na-value, or use --unknown-levels missing.",
    ),
    "unknown outcome": (
        "'{}' is not a binary outcome (0/1, H/T, true/false, yes/no)",
        "Correct it, name the success label with --heads, or use --unknown-levels missing.",
    ),
    "support": (
        "{} is outside the {}",
        "Correct it, pass it to --na-value, or choose another --dist.",
    ),
    "boundary": (
        "{} is outside the {}",
        "Correct it, pass it to --na-value, make it a point mass with --masses, or choose "
        "another --dist.",
    ),
    "interval": (
        "the interval at {} lies wholly outside the {}",
        "Correct it, or choose another --dist.",
    ),
    "exposure": ("an exposure must be a positive number, not {}", "Correct it, or remove the row."),
    "subject": (
        "the subject is missing",
        "Fill it in, also where it is the same as in the row above, or remove the row.",
    ),
    "time": (
        "a row's position must be a number or an unambiguous date, not {}",
        "Write it as in 2024-03-31 or, if the rows are already in order, leave --order-by out.",
    ),
    "covariate": ("cannot simulate with a missing covariate", "Fill it in, or remove the row."),
    "censored covariate": (
        "'{}' is not an exact number, and a covariate cannot be censored",
        "Replace it with a number, pass it to --na-value, or remove that covariate.",
    ),
    "missing": (
        "the value is missing, and --missing is error",
        "Fill it in, or use --missing use or --missing drop.",
    ),
}


class EncodedPart:
    """The `rows` of a part, one for each input row. They are undefined if there are `errors`."""

    def __init__(
        self,
        schema: DataSchema,
        part: Part,
        is_to_be_drawn: bool = False,
        unknown_levels: str | None = None,
    ) -> None:
        """With `is_to_be_drawn`, rows have no values yet, but need their auxiliary columns.

        `unknown_levels` is the value of --unknown-levels, or None if the command lacks that flag.
        """
        self.unknown_levels = unknown_levels
        self.unknown_counts: dict[str, int] = {}  # by column, the unknown levels read as missing
        self.schema, self.part, self.fitted_columns = schema, part, set(schema.columns)
        censoring = schema.censoring
        self.reader = BoundsReader(censoring, part, schema.na_values)
        self.bounds: dict[str, Bounds] = {}  # of the columns that may hold intervals
        may_hold_text = *censoring.columns, *censoring.numeric_columns, schema.order_by
        plain = [name for name in schema.list_numeric_columns() if name not in may_hold_text]
        self.errors = [error for name in plain if (error := self._check_numeric(name))]
        self.limits = self.reader.read_limits() if censoring.limits else None
        weights = part.get_values(schema.weights) if schema.weights else None
        self.is_active = ~part.is_blank if weights is None else ~part.is_blank & (weights != 0)
        x, trials = self._encode_values()
        self.errors += self.reader.errors
        self.has_value = ~self.is_empty.all(0) | is_to_be_drawn
        if weights is not None:
            self._add_error("weight", schema.weights, self.has_value & ~(weights >= 0), weights)
        arrays = self._encode_auxiliary_arrays(x, trials)
        if schema.has_units:
            arrays |= self._encode_units()
        self.rows = Rows(x, weights, arrays, part.row_ids, bool(np.isnan(x).any()))
        if is_to_be_drawn:
            self._check_covariates_present("covariate")

    def _check_numeric(self, name: str) -> ParseError | None:
        """Return the error for non-numeric cells, with a remedy for the role of column `name`."""
        error = self.part.find_unparsed_cells(name, may_be_censored=name in self.fitted_columns)
        is_covariate = any(name == column for column, _ in self.schema.covariates)
        if error and is_covariate and parse_interval(error.cell, self.part.decimal):
            problem, remedy = CELL_ERRORS["censored covariate"]
            return error._replace(problem=problem.format(error.cell), remedy=remedy)
        return error

    def _encode_auxiliary_arrays(self, x: Array, trials: Array | None) -> dict[str, Array]:
        """Return `Rows.arrays`. `trials` are the lengths of any sequences of outcomes."""
        schema, part = self.schema, self.part
        arrays: dict[str, Array] = {}
        if isinstance(schema.trials, str):
            trials = self._read_count_column(schema.trials)
        elif schema.failures_column:
            trials = self._read_count_column(schema.failures_column) + x[0]
        if trials is not None:
            self._check_successes(x, trials)
        elif isinstance(schema.trials, float | int):
            self._check_successes(x, schema.trials)
        if trials is not None:
            arrays[TRIALS] = trials
        if schema.exposure:
            exposure = arrays[EXPOSURE] = part.get_values(schema.exposure)
            self._add_error("exposure", schema.exposure, self.has_value & ~(exposure > 0), exposure)
        for name, classes in ((KNOWN, schema.known), (CLASSES, schema.compare)):
            if classes:
                arrays[name] = encode_labels(part.labels[classes.column], classes.levels)
        if self.bounds:
            arrays[LOWER], arrays[UPPER] = np.full((2, *x.shape), np.nan)
            for j, name in enumerate(schema.columns):
                if name in self.bounds:
                    _, arrays[LOWER][j], arrays[UPPER][j] = self.bounds[name]
        if self.limits is not None and schema.censoring.limit_columns:
            arrays[LIMITS] = self.limits
        for name, covariates in schema.covariates_by_array.items():
            arrays[name] = np.vstack([*map(self._encode_covariate, covariates)])
        for name, specs in ((PROFILED, schema.profiled), (OUTCOMES, schema.outcomes)):
            if specs:
                arrays[name] = np.array([*map(self._encode_described_column, specs)])
        return arrays

    def _encode_units(self) -> dict[str, Array]:
        """Return each row's subject, and the key that orders its sequence. Either may be NaN."""
        schema, part, arrays = self.schema, self.part, dict[str, Array]()
        if name := schema.subject:
            ids = arrays[SUBJECT] = encode_subjects(part.labels[name], schema.na_values)
            self._add_error("subject", name, self.has_value & np.isnan(ids), ids)
        if name := schema.order_by:
            times = arrays[STEP] = encode_times(column := part.numbers[name])
            self._add_error(
                "time", name, self.has_value & np.isnan(times), column.raw_text or times
            )
        elif schema.is_markov:
            arrays[STEP] = part.row_ids.astype(float)
        return arrays

    def select_positioned_rows(self, is_usable: Array, has_blank_steps: bool) -> tuple[Array, Rows]:
        """Return a mask of the rows that have a position in a unit, and all rows for that use.

        Those outside `is_usable` lose their values. See `DataSchema.has_blank_steps`.
        """
        is_blank, keys = self.part.is_blank, self.rows.arrays.keys() & {SUBJECT, STEP}
        is_positioned: Array = ~np.isnan(np.sum([self.rows.arrays[key] for key in keys], 0))
        is_double_spaced = not (~is_blank[1:] & ~is_blank[:-1]).any() and is_blank.sum() > 1
        if is_double_spaced or not has_blank_steps:
            is_positioned &= ~is_blank
        return is_positioned, blank_rows(self.rows, is_usable)

    def _check_successes(self, x: Array, trials: Array | float) -> None:
        """Check that successes do not exceed `trials`. An interval is tested at its minimum."""
        for spec, successes in zip(self.schema.column_specs, x, strict=False):
            if spec.counts_successes:
                bounds = self.bounds.get(spec.name)
                minimum = np.fmin(successes, np.floor(bounds.lower) + 1) if bounds else successes
                self._add_error("successes", spec.name, minimum > trials, successes)

    def _encode_covariate(self, covariate: Covariate) -> Array:
        """Return the design terms, of shape (terms, m), with NaN for missing values."""
        column, levels = covariate
        if not levels:
            return self.part.get_values(column)[None]
        codes = self._encode_levels(ColumnSpec(column, LEVEL, levels=levels))
        return np.where(np.isnan(codes), np.nan, codes == np.arange(1, len(levels))[:, None])

    @property
    def has_missing_covariate(self) -> Array:
        """The mask of the rows with a missing covariate."""
        is_missing = np.zeros(self.part.size, bool)
        for name in self.schema.covariates_by_array:
            is_missing |= np.isnan(self.rows.arrays[name]).any(0)
        return is_missing

    def _check_covariates_present(self, kind: str) -> None:
        for covariate in self.schema.covariates:
            is_empty = np.isnan(self._encode_covariate(covariate)[0])
            self._add_error(kind, covariate.column, is_empty, is_empty)

    def _encode_described_column(self, spec: ColumnSpec) -> Array:
        """Encode a column that is summarized and not fitted. Invalid cells count as missing."""
        if spec.kind == LEVEL:
            codes = encode_labels(self.part.labels[spec.name], spec.levels)
            return np.where(codes == UNKNOWN, np.nan, codes)
        values = self.part.get_values(spec.name)
        return np.where(np.isfinite(values), values, np.nan)

    @property
    def groups(self) -> Array:
        """The --by group index of each row, or UNKNOWN."""
        by = self.schema.by
        if by is None:
            return np.zeros(self.part.size, np.intp)
        return encode_labels(self.part.labels[by.column], by.levels)

    def check_complete(self) -> None:
        for name, is_empty in zip(self.schema.columns, self.is_empty, strict=True):
            self._add_error("missing", name, is_empty, is_empty)
        self._check_covariates_present("missing")

    def _encode_values(self) -> tuple[Array, Array | None]:
        """Return the values (d, m) and any trial counts (m,). Set `is_empty` (columns, m)."""
        specs = self.schema.column_specs
        if self.schema.combination not in (ROUND, SINGLE_TRIALS):
            x = np.array([*map(self._encode_column, specs)])
            self.is_empty = np.isnan(x)
            return x, None
        successes, trials = np.array([*map(self._count_successes_and_trials, specs)]).swapaxes(0, 1)
        self.is_empty = trials == 0
        return np.where(trials.any(0), successes.sum(0), np.nan)[None], trials.sum(0)

    def _encode_column(self, spec: ColumnSpec) -> Array:
        if spec.kind == LEVEL:
            return self._encode_levels(spec)
        if spec.kind == TRIAL:
            successes, trials = self._count_successes_and_trials(spec)
            self._add_error("outcome", spec.name, trials > 1, self.part.labels[spec.name])
            return np.where(trials > 0, successes, np.nan)
        support = spec.support
        values, lower, upper = self._read_bounds(spec.name)
        is_outside = ~support.contains(values) & np.isfinite(values)
        if spec.name in self.bounds:
            is_outside &= np.isnan(lower)
            is_disjoint = (lower < upper) & ~support.overlaps(lower, upper)
            self._add_error("interval", spec.name, is_disjoint, values, spec.support_description)
        if is_outside.any():
            is_outside &= ~np.isin(values, spec.masses)
            is_boundary = np.isin(values, support.open_ends)
            range_text = spec.support_description
            self._add_error("boundary", spec.name, is_outside & is_boundary, values, range_text)
            self._add_error("support", spec.name, is_outside & ~is_boundary, values, range_text)
        return values

    def _read_bounds(self, name: str) -> Bounds:
        is_censored = name in self.schema.censoring.columns
        exact = Bounds(self.part.get_values(name), *np.full((2, 1), np.nan))
        bounds = self.reader.read_bounds(name) if is_censored else exact
        if self.limits is not None:
            bounds = self.reader.clip_to_limits(self.limits, name, bounds)
        if is_censored:
            self.bounds[name] = bounds
        return bounds

    def _encode_levels(self, spec: ColumnSpec) -> Array:
        labels = self.part.labels[spec.name]
        missing = get_missing_labels(self.schema.na_values)
        codes = encode_labels(labels, spec.levels)
        keys = map(normalize_label, labels.levels)
        is_present = labels.map_levels([key not in missing for key in keys])
        self._handle_unknown_cells("level", spec.name, (codes == UNKNOWN) & is_present, labels)
        return np.where((codes == UNKNOWN) | ~is_present, np.nan, codes)

    def _count_successes_and_trials(self, spec: ColumnSpec) -> tuple[Array, Array]:
        labels = self.part.labels[spec.name]
        missing = get_missing_labels(self.schema.na_values)
        sequences = [
            "" if normalize_label(text) in missing else spec.parse_trials(text)
            for text in labels.levels
        ]
        if None in sequences:
            is_invalid = labels.map_levels([text is None for text in sequences])
            self._handle_unknown_cells("outcome", spec.name, is_invalid, labels)
        successes = np.array([(trials or "").count("1") for trials in sequences], float)
        lengths = np.array([len(trials or "") for trials in sequences], float)
        return labels.map_levels(successes), labels.map_levels(lengths)

    def _handle_unknown_cells(
        self, kind: str, column: str, is_unknown: Array, labels: Labels
    ) -> None:
        """Record an error for the cells in `is_unknown`, or count them as missing values."""
        if self.unknown_levels != "missing":
            kind = f"unknown {kind}" if self.unknown_levels else kind
            self._add_error(kind, column, is_unknown, labels)
        elif count := int(np.count_nonzero(is_unknown & self.is_active)):
            self.unknown_counts[column] = count

    def _read_count_column(self, name: str) -> Array:
        counts = self.part.get_values(name)
        self._add_error("trials", name, self.has_value & ~is_count(counts), counts)
        return counts

    def _add_error(
        self, kind: str, column: str | None, is_invalid: Array, cells: Array | Labels, *details: str
    ) -> None:
        """Record an error at the first active row in `is_invalid`, quoting it from `cells`."""
        if not is_invalid.any():
            return
        rows = np.flatnonzero(is_invalid & self.is_active)
        if not rows.size:
            return
        if isinstance(cells, Labels):
            cell = truncate_text(cells.get_text(int(rows[0]))) or "a missing value"
        else:
            cell = "a missing value" if np.isnan(cells[rows[0]]) else f"{cells[rows[0]]:.15g}"
        problem, remedy = CELL_ERRORS[kind]
        if self.unknown_levels and "--dist" in remedy:  # a saved fit's model cannot change
            remedy = "Correct it, pass it to --na-value, or fit again with such values."
        location = int(self.part.row_ids[rows[0]])
        self.errors.append(
            ParseError(kind, location, column, problem.format(cell, *details), remedy, rows.size)
        )


def split_by_group(codes: Array, group_count: int) -> Iterator[tuple[int, Array | slice]]:
    """Yield (group, row indices) for each non-empty group in `codes`, skipping UNKNOWN."""
    if group_count == 1 and codes.size and not codes.any():
        yield 0, slice(None)
        return
    order = np.argsort(codes, kind="stable")
    starts = np.searchsorted(codes[order], range(group_count))
    for group, rows in enumerate(np.split(order, starts)[1:]):
        if rows.size:
            yield group, rows
