"""Columns as a reader returns them, and their conversion to numbers and labels.

A reader only splits cells and parses plain numbers. `cells` interprets all other text.
"""

import io
import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import count, zip_longest
from typing import NamedTuple
lazy from decimal import Decimal

import numpy as np

from emcli.io import cells
from emcli.io.part import NOT_A_NUMBER, Labels, Numbers
from emcli.io.records import open_csv_reader
from emcli.rows import Array

LEVEL_SAMPLE_SIZE = 200  # a column is text if a sample of this many levels has no number
_POWERS_OF_TEN = np.array([float(10**exponent) for exponent in range(23)])


class Column(NamedTuple):
    """A column of plain numbers, or a dictionary-encoded column of any cells."""

    array: Array  # (m,) the numbers, with NaN for a missing cell; or indices into `distinct`
    distinct: list[object] | None = None  # the last is '', for missing cells

    @classmethod
    def from_codes(cls, codes: Array, distinct: Sequence[object]) -> Column:
        """Build a column from `codes` that are -1 for a missing cell."""
        codes = np.where(codes < 0, len(distinct), codes)
        return cls(codes.astype(np.min_scalar_type(len(distinct))), [*distinct, ""])

    def find_empty_cells(self) -> Array:
        if self.distinct is None:
            return np.isnan(self.array)
        return np.array([cell == "" for cell in self.distinct]).take(self.array)

    def to_labels(self) -> Labels:
        assert self.distinct
        texts = [c.strip() if isinstance(c, str) else cells.to_text(c) for c in self.distinct]
        return Labels(self.array, texts)

    def to_numbers(self, na_values: Sequence[str], decimal: str | None) -> Numbers:
        """Convert the cells to float64, with NaN for `na_values`."""
        values = self.array
        if self.distinct:
            return _convert_text_column(self.to_labels(), self.distinct, na_values, decimal)
        if values.dtype.kind == "f" and values.itemsize < 8:
            # Codes are compared at the stored precision, so any spelling of a float32 matches it.
            return Numbers(widen_floats(_mask_na_values(values, na_values, decimal)))
        return Numbers(_mask_na_values(values.astype(float, copy=False), na_values, decimal))


class CsvDialect(NamedTuple):
    separator: str  # one ASCII character
    decimal: str
    field_count: int
    missing_tokens: frozenset[str]
    text_indices: frozenset[int]  # columns whose cells are kept as written


def read_small_csv(data: bytes, dialect: CsvDialect) -> list[Column] | None:
    """Read `data`, padding short rows. Return None for a long row or an unclosed quote."""
    # Only an unclosed quote absorbs the additional empty line.
    lines = io.StringIO(data.decode(errors="backslashreplace") + "\n")
    with open_csv_reader(lines, dialect.separator) as reader:
        *rows, last_row = reader
    if last_row or any(len(row) > dialect.field_count for row in rows):
        return None
    # The added first row makes every column appear, even if all rows are short.
    fields = zip_longest([""] * dialect.field_count, *rows, fillvalue="")
    return [
        _parse_field(field[1:], dialect, index in dialect.text_indices)
        for index, field in enumerate(fields)
    ]


def _parse_field(texts: Sequence[str], dialect: CsvDialect, is_text: bool) -> Column:
    missing = frozenset[str]() if is_text else dialect.missing_tokens
    distinct = [text for text in dict.fromkeys(texts) if text not in missing]
    code_by_text = dict.fromkeys(missing, -1) | dict(zip(distinct, count(), strict=False))
    codes = np.fromiter(map(code_by_text.__getitem__, texts), int, len(texts))
    # `float` alone would also accept 1_000, +nan and the digits of other scripts.
    if not is_text and re.fullmatch(rf"(?ai)[-+{dialect.decimal}\d\seinfty]*", "".join(distinct)):
        with suppress(ValueError):
            values = [float(text.replace(dialect.decimal, cells.POINT)) for text in distinct]
            return Column(np.array([*values, np.nan]).take(codes))
    return Column.from_codes(codes, distinct)


def _convert_text_column(
    labels: Labels, distinct: list[object], na_values: Sequence[str], decimal: str | None
) -> Numbers:
    """Convert a column that contains text, parsing each of its `distinct` values once."""
    missing = cells.MISSING_NUMBERS.union(na_values)

    def parse_cell(cell: object, mark: str) -> float:
        if not isinstance(cell, str):
            is_number = isinstance(cell, int | float | Decimal) and not isinstance(cell, bool)
            return float(cell) if is_number else NOT_A_NUMBER  # type: ignore[arg-type]
        if cells.normalize_cell(cell) in missing:
            return np.nan
        number = cells.parse_number(cell, mark)
        return NOT_A_NUMBER if number is None else number

    def parse_column(mark: str) -> Array:
        values = np.array([parse_cell(cell, mark) for cell in distinct])
        return labels.map_levels(_mask_na_values(values, na_values, decimal))

    sample = distinct[: -1 : len(distinct) // LEVEL_SAMPLE_SIZE + 1]
    if len(distinct) > LEVEL_SAMPLE_SIZE and not any(cells.is_number(str(cell)) for cell in sample):
        is_missing = labels.map_levels([level in missing for level in labels.levels])
        return Numbers(np.where(is_missing, np.nan, NOT_A_NUMBER), None, labels)
    if decimal:
        return Numbers(parse_column(decimal), None, labels)
    return Numbers.from_both_marks(parse_column(cells.POINT), parse_column(cells.COMMA), labels)


def widen_floats(values: Array) -> Array:
    """Convert to float64 by the shortest decimal that round-trips: -999.9, not -999.9000244."""
    widened = values.astype(float)
    magnitude = np.abs(widened)
    pending = np.flatnonzero((magnitude > 0) & (magnitude < np.inf))
    if values.dtype == np.float32:
        # Where powers of ten are exact, rounding is far faster than formatting.
        in_range = (magnitude[pending] > 1e-13) & (magnitude[pending] < 1e22)
        rows, pending = pending[in_range], pending[~in_range]
        exact = widened[rows]
        decimals = 5 - np.floor(np.log10(magnitude[rows])).astype(int)
        for _ in range(4):  # 6 to 9 significant digits; a shorter decimal is found at 6
            multiplier, divisor = (
                _POWERS_OF_TEN.take(n, mode="clip") for n in (decimals, -decimals)
            )
            widened[rows] = rounded = np.rint(exact * multiplier / divisor) * divisor / multiplier
            failed = np.flatnonzero(rounded.astype(np.float32) != exact)
            rows, exact, decimals = rows[failed], exact[failed], decimals[failed] + 1
    distinct, inverse = np.unique(values[pending], return_inverse=True)
    widened[pending] = distinct.astype(str).astype(float)[inverse]
    return widened


def _mask_na_values(values: Array, na_values: Sequence[str], decimal: str | None) -> Array:
    """Return `values` with NaN where they are numerically equal to one of `na_values`."""
    marks = decimal or cells.POINT, cells.POINT, cells.COMMA
    for text in na_values:
        codes = [code for mark in marks if (code := cells.parse_number(text, mark)) is not None]
        if codes:
            values = np.where(values == codes[0], np.nan, values)
    return values
