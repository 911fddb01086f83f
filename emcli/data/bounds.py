"""Parsing of a column's cells as exact values or as censoring intervals."""

from typing import NamedTuple

import numpy as np

from emcli.data.levels import get_missing_labels, normalize_label
from emcli.io import cells
from emcli.io.cells import Interval
from emcli.io.locations import ParseError
from emcli.io.part import NOT_A_NUMBER, Part
from emcli.rows import Array
from emcli.spec.schema import CensoringIndicator, CensoringSpec
from emcli.text import truncate_text

TRUE_KEYS, FALSE_KEYS = ("1", "true", "t", "yes", "y"), ("0", "false", "f", "no", "n")
_CORRECT_OR_REMOVE = "Correct it, or remove the row."


class Bounds(NamedTuple):
    """Arrays of shape (m,). A censored value is in (lower, upper]; otherwise both are NaN."""

    x: Array  # the exact value, or else the interval's midpoint or finite bound
    lower: Array
    upper: Array


class BoundsReader:
    """Reads the bounds in one part. The results are undefined for rows with `errors`."""

    def __init__(self, censoring: CensoringSpec, part: Part, na_values: tuple[str, ...]) -> None:
        self.censoring, self.part, self.na_values = censoring, part, na_values
        self.errors: list[ParseError] = []

    def read_bounds(self, name: str) -> Bounds:
        if self.censoring.interval:
            return self._read_bound_columns(*self.censoring.interval)
        bounds = self._parse_cells(name)
        is_exact = np.isnan(bounds.lower)
        if width := self.censoring.bin_width:
            lower, upper = _step_below(bounds.x - width / 2), _step_below(bounds.x + width / 2)
        elif self.censoring.indicators:
            is_left, is_right = self._find_censored_rows(name, bounds)
            # The recorded value is a limit, as in the cells <5 and >5.
            lower = np.where(is_left, -np.inf, bounds.x)
            upper = np.where(is_left, _step_below(bounds.x), np.inf)
            is_exact &= is_left | is_right
        else:
            return bounds
        is_exact &= ~np.isnan(bounds.x)
        return Bounds(
            bounds.x,
            np.where(is_exact, lower, bounds.lower),
            np.where(is_exact, upper, bounds.upper),
        )

    def read_limits(self) -> Array:
        """Return the lower and upper truncation limits, of shape (2, m) or (2, 1)."""
        limits = [
            self._read_limit_column(limit, unbounded)
            if isinstance(limit, str)
            else np.array([limit])
            for limit, unbounded in zip(self.censoring.limits or (), (-np.inf, np.inf), strict=True)
        ]
        return np.array(np.broadcast_arrays(*limits))

    def clip_to_limits(self, limits: Array, name: str, bounds: Bounds) -> Bounds:
        """Clip `bounds` to `limits`, and record an error for any value outside them."""
        lowest, highest = limits
        lower = np.maximum(bounds.lower, np.nextafter(lowest, -np.inf))
        upper = np.minimum(bounds.upper, highest)
        is_outside = np.where(
            np.isnan(lower),
            (bounds.x < lowest) | (bounds.x > highest),
            (lower >= upper) | (lowest >= highest),
        )
        problem = "{} is outside the limits in --truncated, so it could not be observed"
        self._add_error("limits", name, is_outside, problem, "Correct it, or widen the limits.")
        return Bounds(np.clip(bounds.x, lowest, highest), lower, upper)

    def _parse_cells(self, name: str) -> Bounds:
        values, _, texts = self.part.numbers[name]
        bounds = Bounds(values, *np.full((2, self.part.size), np.nan))
        if (rows := np.flatnonzero(np.isinf(values))).size and texts:
            codes, by_row = np.unique(texts.codes[rows], return_inverse=True)
            intervals = [cells.parse_interval(texts.levels[c], self.part.decimal) for c in codes]
            gap = self.censoring.class_gaps.get(name)
            bounds = bounds._replace(x=values.copy())
            parsed = np.array([_to_bounds(interval, gap) for interval in intervals])[by_row]
            bounds.x[rows], bounds.lower[rows], bounds.upper[rows] = parsed.T
        self._check_numeric(name, np.isinf(bounds.x))
        problem = "the bounds in '{}' are in the wrong order, or leave nothing between them"
        self._add_error("order", name, bounds.lower >= bounds.upper, problem, _CORRECT_OR_REMOVE)
        return bounds

    def _read_bound_columns(self, low_name: str, high_name: str) -> Bounds:
        low = self._read_limit_column(low_name, -np.inf)
        high = self._read_limit_column(high_name, np.inf)
        problem = f"the lower bound, {{}}, is above the upper one in '{high_name}'"
        remedy = "Correct it, or give the columns in the order --interval LOW,HIGH."
        self._add_error("order", low_name, low > high, problem, remedy)
        x = np.where(np.isinf(low), high, np.where(np.isinf(high), low, (low + high) / 2))
        x[np.isinf(x)] = np.nan
        is_inexact = (low != high) & ~np.isnan(x)
        lower = np.where(is_inexact, _step_below(low), np.nan)
        return Bounds(x, lower, np.where(is_inexact, high, np.nan))

    def _read_limit_column(self, name: str, unbounded: float) -> Array:
        """Return column `name`, with `unbounded` for its missing and infinite cells."""
        values, _, texts = self.part.numbers[name]
        is_text = np.isinf(values)
        if texts and is_text.any():
            is_open = [cells.parse_infinity(level) is not None for level in texts.levels]
            self._check_numeric(name, is_text & ~texts.map_levels(is_open), may_be_censored=False)
        return np.where(np.isfinite(values), values, unbounded)

    def _find_censored_rows(self, name: str, bounds: Bounds) -> tuple[Array, Array]:
        """Return the masks of the left-censored and right-censored rows of column `name`."""
        has_value = ~np.isnan(bounds.x)
        marked = {
            indicator.kind: self._read_indicator(indicator, has_value)
            for indicator in self.censoring.indicators
        }
        unmarked = np.zeros(self.part.size, bool)
        is_left, is_right = marked.get("left_censored", unmarked), marked.get("censored", unmarked)
        problem = "{} is marked by both --censored and --left-censored"
        remedy = "Correct the row, or give each flag its own COLUMN=VALUE."
        self._add_error("both sides", name, has_value & is_left & is_right, problem, remedy)
        if "event" in marked:
            is_right = ~marked["event"] & ~is_left
        agrees = np.where(is_left, bounds.lower == -np.inf, bounds.upper == np.inf)
        conflicts = (is_left | is_right) & ~np.isnan(bounds.lower) & ~agrees
        problem = "the interval {} contradicts the row's censoring indicator"
        self._add_error("indicator", name, conflicts, problem, _CORRECT_OR_REMOVE)
        return is_left, is_right

    def _read_indicator(self, indicator: CensoringIndicator, has_value: Array) -> Array:
        """Return the mask of the rows that `indicator` marks. Rows in `has_value` are validated."""
        _, name, value = indicator
        labels, missing = self.part.labels[name], get_missing_labels(self.na_values)
        keys = [normalize_label(level) for level in labels.levels]
        is_missing = labels.map_levels([key in missing for key in keys])
        problem = "the censoring indicator is missing"
        self._add_error("no indicator", name, has_value & is_missing, problem, _CORRECT_OR_REMOVE)
        if value is not None:
            return labels.map_levels([key == normalize_label(value) for key in keys])
        is_boolean = labels.map_levels([key.lower() in TRUE_KEYS + FALSE_KEYS for key in keys])
        meaning = "an event" if indicator.kind == "event" else "a censored row"
        remedy = f"Name the value that marks {meaning}, as in {indicator.flag} '{name}=VALUE'."
        is_invalid = has_value & ~is_missing & ~is_boolean
        self._add_error("status", name, is_invalid, "'{}' is neither true nor false", remedy)
        return labels.map_levels([key.lower() in TRUE_KEYS for key in keys])

    def _check_numeric(self, name: str, is_text: Array, may_be_censored: bool = True) -> None:
        if is_text.any() and (
            error := self.part.take(np.flatnonzero(is_text)).find_unparsed_cells(
                name, may_be_censored
            )
        ):
            self.errors.append(error)

    def _add_error(
        self, kind: str, name: str, is_invalid: Array, problem: str, remedy: str
    ) -> None:
        """Record an error at the first row in `is_invalid`. `problem` has {} for the cell."""
        if (rows := np.flatnonzero(is_invalid & ~self.part.is_blank)).size:
            column = self.part.numbers.get(name) or self.part.labels[name]
            problem = problem.replace("{}", truncate_text(column.get_text(int(rows[0]))), 1)
            location = int(self.part.row_ids[rows[0]])
            self.errors.append(ParseError(kind, location, name, problem, remedy, rows.size))


def has_unambiguous_intervals(part: Part, name: str) -> bool:
    """Return whether column `name` has intervals, none of them an ambiguous dashed range."""
    values, _, texts = part.numbers[name]
    counts = texts.take(np.flatnonzero(np.isinf(values))).count_levels() if texts else {}
    intervals = [
        interval for cell in counts if (interval := cells.parse_interval(cell, part.decimal))
    ]
    return bool(intervals) and not any(interval.is_range for interval in intervals)


def _step_below(x: Array) -> Array:
    """Convert a closed bound to an open one. This matters only for discrete distributions."""
    return np.nextafter(x, -np.inf)


def _to_bounds(interval: Interval | None, class_gap: float | None) -> tuple[float, float, float]:
    """Return (x, lower, upper), as in `Bounds`. `class_gap` is as in `CensoringSpec`."""
    if interval is None or not np.isfinite(interval[:2]).any():
        return NOT_A_NUMBER, np.nan, np.nan
    low, high, includes_low, includes_high, is_range, _ = interval
    if low == -np.inf:
        x = high
    elif high == np.inf:
        x = low
    else:
        x = (low + high) / 2
    if class_gap:  # the values were rounded, so each bound extends halfway to the next bin
        half = class_gap / 2
        return (
            x,
            low - half if includes_low else low + half,
            high + half if includes_high else high - half,
        )
    if low == high and includes_low and includes_high:
        return x, np.nan, np.nan
    includes_high &= not (is_range and class_gap == 0)  # adjacent bins are right-open
    return (
        x,
        np.nextafter(low, -np.inf) if includes_low else low,
        high if includes_high or high == np.inf else np.nextafter(high, -np.inf),
    )
