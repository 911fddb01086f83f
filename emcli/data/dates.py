"""The keys of --order-by: numbers, or dates in seconds."""

import math
import re
import warnings
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime

import numpy as np
lazy import pandas as pd
lazy from pandas.tseries.api import guess_datetime_format

from emcli.io.part import Numbers
from emcli.rows import Array

UNUSED_FORMAT = re.compile(r"%Y.%d|%m\.%d")  # the day follows the year, or a month and a dot


def encode_times(column: Numbers) -> Array:
    """Return numbers as they are, and dates as seconds. Other or ambiguous text is NaN."""
    is_text = np.isinf(column.values)
    if not (column.raw_text and is_text.any()):
        return np.where(is_text | _are_misordered_dates(column.values), np.nan, column.values)
    texts, first = column.raw_text.levels, column.raw_text.get_text(int(is_text.argmax()))
    is_iso = not math.isnan(_parse_iso_date(first))
    seconds = [*map(_parse_iso_date, texts)] if is_iso else _parse_dates(texts, first)
    return np.where(is_text, column.raw_text.map_levels(seconds), column.values)


def _are_misordered_dates(values: Array) -> bool:
    """Whether all `values` are dates that sort wrongly as numbers: 09.1972, 01121999 or 1995.10."""
    values = values[np.isfinite(values)]
    whole, fraction = np.divmod((values * 10_000).round(2), 10_000)
    if fraction.any() and _are_years(whole):
        months = {*(fraction / 100).tolist()}  # 1995.1 may be January or October
        return 11 in months and 20 in months and months <= {11, 12, *range(10, 100, 10)}
    prefix, year = (whole, fraction) if fraction.any() else np.divmod(whole, 10_000)
    if not (values.size and _are_years(year) and prefix.min() >= 1):
        return False
    return bool(np.ptp(prefix) and (np.ptp(year) or prefix.max() > 12))


def _are_years(values: Array) -> bool:
    return bool(np.isin(values, range(1900, 2100)).all())


def _parse_iso_date(text: str) -> float:
    with suppress(ValueError):
        date = datetime.fromisoformat(re.sub(r"^(\d{4}-\d\d)$", r"\1-01", text))
        return date.replace(tzinfo=date.tzinfo or UTC).timestamp()
    return math.nan


def _parse_dates(texts: Sequence[str], example: str) -> Array:
    """Read `texts` in the format of `example`, with the day or the month first.

    The order that reads more of them wins. After a tie, a date that depends on the order is NaN.
    """
    with warnings.catch_warnings(action="ignore"):
        guesses = [guess_datetime_format(example, day_first) for day_first in (False, True)]
    formats = {guess for guess in guesses if guess and not UNUSED_FORMAT.match(guess)}
    formats = formats or {"%B %Y"}  # which pandas does not guess
    formats |= {each.replace("%B", "%b") for each in formats}  # "May" is both
    readings = np.array([_parse_with_format(texts, each) for each in formats])
    failure_counts = np.isnan(readings).sum(1)
    best = readings[failure_counts == failure_counts.min()]
    return np.where((best == best[0]).all(0), best[0], np.nan)


def _parse_with_format(texts: Sequence[str], date_format: str) -> Array:
    dates = pd.to_datetime([*texts], format=date_format, errors="coerce", utc=True)
    return np.asarray((dates - pd.Timestamp(0, tz=UTC)).total_seconds())
