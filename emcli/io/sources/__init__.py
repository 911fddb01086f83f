"""One module for each input format. Each returns a layout and an iterator of unparsed parts."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple, Protocol

lazy import pandas as pd

from emcli.errors import EmcliError
from emcli.io.layout import Layout
from emcli.io.locations import LeftOutLines, ParseError, SourceName
from emcli.io.options import ReadOptions
from emcli.io.part import Part
lazy from emcli.io.sources.dataframe import open_dataframe
lazy from emcli.io.sources.delimited import open_delimited
lazy from emcli.io.sources.parquet import open_parquet
lazy from emcli.io.sources.workbook import open_workbook

type Input = str | pd.DataFrame  # a path, '-' for stdin, or a DataFrame

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
PARQUET_SUFFIXES = (".parquet", ".pq")


class ParseJob(NamedTuple):
    source: int  # index among the inputs
    layout: Layout
    options: ReadOptions
    labels: tuple[str, ...]  # columns whose text is required
    keep_records: bool
    raw_records: bool = False


class ParseResult(NamedTuple):
    part: Part
    left_out: LeftOutLines
    error: ParseError | None = None


class UnparsedPart(Protocol):
    """Unparsed consecutive rows of a source. Picklable, so that a worker can parse it."""

    def parse(self, job: ParseJob) -> ParseResult: ...


class Source(NamedTuple):
    name: SourceName
    layout: Layout
    parts: Iterator[UnparsedPart]
    estimated_part_count: float | None = None
    notes: tuple[str, ...] = ()


def open_source(
    data: Input, options: ReadOptions, is_remote: bool
) -> AbstractContextManager[Source]:
    """Open `data`. With `is_remote`, workers parse it, and may read a plain file directly."""
    is_workbook = isinstance(data, str) and data.lower().endswith(WORKBOOK_SUFFIXES)
    if options.sheet and not is_workbook:
        raise EmcliError("--sheet applies only to workbooks. Remove it.")
    if not isinstance(data, str):
        return nullcontext(open_dataframe(data))
    if is_workbook:
        return nullcontext(open_workbook(data, options))
    if data.lower().endswith(PARQUET_SUFFIXES) or os.path.isdir(data):
        return nullcontext(open_parquet(data))
    return open_delimited(data, options, is_remote)
