"""Conversion of DataFrames, from any input format, to columns of NumPy arrays."""

import io
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from emcli.io import cells
from emcli.io.columns import Column, CsvDialect, widen_floats
from emcli.io.layout import (
    MAX_SAMPLE_CELLS,
    MAX_SAMPLE_RECORDS,
    Layout,
    check_column_count,
    make_unique_names,
)
from emcli.io.locations import LeftOutLines, SourceName, make_row_id
from emcli.io.part import Part
from emcli.io.sources import ParseJob, ParseResult, Source
from emcli.text import escape_cell

type Series = pd.Series[Any]


def is_numeric(column: Series) -> bool:
    return column.dtype.kind in "fiu"


def _get_narrow_float_type(dtype: Any) -> Any:
    """Return the NumPy type of a float16 or float32 `dtype`, nullable or not; otherwise None."""
    return f"f{dtype.itemsize}" if dtype.kind == "f" and getattr(dtype, "itemsize", 8) < 8 else None


def factorize_series(column: Series) -> Column:
    try:
        codes, distinct = pd.factorize(column)
    except TypeError, NotImplementedError:  # unhashable cells, such as lists
        codes, distinct = pd.factorize(column.astype(object).map(str, na_action="ignore"))
    if isinstance(distinct, pd.CategoricalIndex):
        distinct = distinct.astype(distinct.categories.dtype)
    if dtype := _get_narrow_float_type(column.dtype) or _get_narrow_float_type(distinct.dtype):
        distinct = pd.Index(widen_floats(distinct.to_numpy(dtype)))
    return Column.from_codes(codes, distinct.tolist())


def _extract_column(series: Series) -> Column:
    if not is_numeric(series):
        return factorize_series(series)
    if isinstance(series.dtype, np.dtype):
        return Column(series.to_numpy())
    return Column(series.to_numpy(_get_narrow_float_type(series.dtype) or float, na_value=np.nan))


def read_large_csv(data: bytes, dialect: CsvDialect) -> list[Column] | None:
    """Return the same columns as `read_small_csv`, several times faster."""
    separator, decimal, field_count, missing_tokens, text_indices = dialect
    missing: Any = [*missing_tokens]
    if text_indices:
        # pandas converts categories to numbers (007 to 7) unless one of them is non-numeric.
        data += (separator.join(["NA"] * field_count) + "\n").encode()
        missing = {j: [] if j in text_indices else missing for j in range(field_count)}
    try:
        frame = pd.read_csv(
            io.BytesIO(data),
            sep=separator,
            decimal=decimal,
            header=None,
            names=range(field_count),
            dtype=dict.fromkeys(text_indices, "category") or None,
            na_values=missing,
            keep_default_na=False,
            skip_blank_lines=False,
            skipinitialspace=True,
            low_memory=False,
            encoding_errors="backslashreplace",
        )
    except ValueError, OverflowError:
        return None
    frame = frame[:-1] if text_indices else frame
    return [_extract_column(series) for _, series in frame.items()]


CELLS_PER_PART = 1 << 19
STORED_AS_TEXT, STORED_AS_DATES, STORED_AS_INDEX = "text", "dates", "row numbers"


class TypedRows(NamedTuple):
    frame: pd.DataFrame
    first_line: int  # 1-based
    has_blank_rows: bool = False  # whether an all-missing row is a blank line rather than data

    def parse(self, job: ParseJob) -> ParseResult:
        frame, decimal = self.frame, job.options.decimal
        numbers, labels, label_names = {}, {}, set(job.labels)
        for name, (_, series) in zip(job.layout.names, frame.items(), strict=False):
            column = _extract_column(series)
            numbers[name] = column.to_numbers(job.options.na_values, decimal)
            if name in label_names:
                labels[name] = (column if column.distinct else factorize_series(series)).to_labels()
        blank = (
            frame.isna().all(axis=1).to_numpy()
            if self.has_blank_rows
            else np.zeros(len(frame), bool)
        )
        row_ids = make_row_id(job.source, self.first_line) + np.arange(len(frame))
        records = None
        if job.keep_records:
            texts = [_format_csv_column(column, job.raw_records) for _, column in frame.items()]
            records = [*map(",".join, zip(*texts, strict=True))]
        return ParseResult(
            Part(row_ids, numbers, labels, blank, decimal, None, records), LeftOutLines()
        )


def _format_csv_column(column: Series, raw: bool) -> list[str]:
    codes, distinct = factorize_series(column)
    assert distinct
    if is_numeric(column):
        texts = [*map(cells.to_text, distinct)]
    else:
        escape = str if raw else escape_cell
        texts = [cells.quote_cell(escape(cells.to_text(cell)), ",") for cell in distinct]
    return np.array(texts, object)[codes].tolist()


def get_rows_per_part(width: int) -> int:
    return max(CELLS_PER_PART // max(width, 1), 1)


def split_frame(frame: pd.DataFrame, first_line: int, has_blank_rows: bool) -> Iterator[TypedRows]:
    size = get_rows_per_part(frame.shape[1])
    for start in range(0, len(frame), size):
        yield TypedRows(frame.iloc[start : start + size], first_line + start, has_blank_rows)


def build_typed_layout(name: str, frame: pd.DataFrame) -> Layout:
    """Build the layout of a format with named, typed columns from the first rows of `frame`."""
    header = [str(column) for column in frame.columns]
    names = make_unique_names(header, len(header))
    sample = frame.iloc[
        : max(min(MAX_SAMPLE_RECORDS, MAX_SAMPLE_CELLS // max(len(names), 1)), 6)
    ].astype(object)
    first_rows = [[*map(cells.to_text, row)] for row in sample.where(sample.notna(), "").to_numpy()]
    stored_as = {}
    for column_name, (_, column) in zip(names, frame.items(), strict=True):
        if column.dtype.kind in "mM" or isinstance(column.dtype, pd.PeriodDtype):
            stored_as[column_name] = STORED_AS_DATES
        elif not is_numeric(column) and _is_text_column(column):
            stored_as[column_name] = STORED_AS_TEXT
    layout = Layout(names, header, first_rows, stored_as=stored_as)
    check_column_count(name, layout)
    return layout


def _is_text_column(column: Series) -> bool:
    if isinstance(column.dtype, pd.CategoricalDtype):
        return True
    return pd.api.types.infer_dtype(column.iloc[:10_000].dropna().astype(object)) == "string"


def _unbox_numpy_scalars(frame: pd.DataFrame) -> pd.DataFrame:
    """Return `frame` with Python numbers in place of the NumPy scalars in its object columns."""
    frame = frame.copy(deep=False)
    for index in np.flatnonzero(frame.dtypes.to_numpy() == np.dtype(object)).tolist():
        values = frame.iloc[:, index].to_numpy()
        if any(issubclass(kind, np.number) for kind in set(map(type, values))):
            unboxed = [*map(_unbox_scalar, values)]
            frame.isetitem(index, pd.Series(unboxed, frame.index, object))  # type: ignore[arg-type]
    return frame


def _unbox_scalar(cell: object) -> object:
    if isinstance(cell, np.floating):
        return float(str(cell))  # a float32 by its shortest decimal, as in a typed column
    return int(cell) if isinstance(cell, np.integer) and cell.dtype.kind != "m" else cell


def open_dataframe(frame: pd.DataFrame) -> Source:
    frame = _unbox_numpy_scalars(frame)
    name = SourceName("the data", "row")
    parts = len(frame) / get_rows_per_part(frame.shape[1])
    return Source(name, build_typed_layout(name.name, frame), split_frame(frame, 1, False), parts)
