"""Parquet: one file, or a directory of them with Hive partition keys in its paths."""

import os
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

import pandas as pd

from emcli.errors import EmcliError, import_extra
from emcli.io.files import translate_read_errors
from emcli.io.locations import SourceName
from emcli.io.sources import PARQUET_SUFFIXES, Source, dataframe
from emcli.io.sources.dataframe import TypedRows
from emcli.text import format_list

READ_BUFFER_SIZE = 1 << 20  # bytes; without one, pyarrow holds a whole row group's column
NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
# In these formats, a log determines which of the Parquet files hold the current rows.
TABLE_FORMAT_MARKERS = {
    "_delta_log": "a Delta Lake",
    "metadata/*.metadata.json*": "an Iceberg",
    ".hoodie": "a Hudi",
}


class DataFile(NamedTuple):
    path: str
    partition_keys: dict[str, str | None]


def open_parquet(path: str) -> Source:
    files, notes = [DataFile(os.path.abspath(path), {})], tuple[str, ...]()
    if os.path.isdir(path):
        with translate_read_errors(path):
            files, ignored = _list_files(path)
        if ignored:
            notes = (f"{path}: ignored files that are not Parquet: {format_list(ignored)}.",)
    parquet = import_extra("pyarrow.parquet", "parquet", f"Reading {path}")
    with translate_read_errors(files[0].path if os.path.isdir(path) else path):
        schema = parquet.read_schema(files[0].path)
    all_keys = dict.fromkeys(key for file in files for key in file.partition_keys)
    keys = [key for key in all_keys if key not in schema.names]
    frames = _read_frames(path, parquet, files, schema.names, keys)
    first = next(frames, pd.DataFrame(columns=[*schema.names, *keys]))
    layout = dataframe.build_typed_layout(path, first)
    stored_as = dict(layout.stored_as) | dict.fromkeys(keys, dataframe.STORED_AS_TEXT)
    for name in (schema.pandas_metadata or {}).get("index_columns", ()):
        if isinstance(name, str):
            stored_as[name] = dataframe.STORED_AS_INDEX
    for field in schema:
        if "pandas.period" in f"{field.type} {field.metadata}":
            stored_as[field.name] = dataframe.STORED_AS_DATES

    def iterate_parts() -> Iterator[TypedRows]:
        row = 1
        for frame in chain([first], frames):
            yield TypedRows(frame, row)
            row += len(frame)

    layout = layout._replace(stored_as=stored_as)
    return Source(SourceName(path, "row"), layout, iterate_parts(), notes=notes)


def _list_files(path: str) -> tuple[list[DataFile], list[str]]:
    """Return the Parquet files under the directory `path`, and the names of the other files."""
    root = directory = Path(os.path.abspath(path))
    while "=" in directory.name or directory.name == "data":  # a subdirectory of a table
        directory = directory.parent
        _reject_table_format(directory)

    def raise_error(error: OSError) -> None:
        raise error

    files, ignored = [], []
    for directory, subdirectories, names in root.walk(on_error=raise_error, follow_symlinks=True):
        _reject_table_format(directory)
        subdirectories[:] = [name for name in subdirectories if not _is_hidden(name)]
        keys = _parse_partition_keys(directory.relative_to(root))
        for file in (directory / name for name in names if not _is_hidden(name)):
            if _is_parquet(file):
                files.append(DataFile(str(file), keys))
            else:
                ignored.append(str(file.relative_to(root)))
    if not files:
        example = os.path.join(path, "*.csv")
        raise EmcliError(
            f"{path} is a directory with no Parquet files. Name the files in it, such as {example}."
        )
    return sorted(files, key=lambda file: file.path), sorted(ignored)


def _reject_table_format(directory: Path) -> None:
    for pattern, table_format in TABLE_FORMAT_MARKERS.items():
        if any(directory.glob(pattern)):
            raise EmcliError(
                f"{directory} is {table_format} table, whose Parquet files may include deleted "
                "rows. Export the table to one Parquet or CSV file with a tool that reads its log."
            )


def _is_hidden(name: str) -> bool:
    """Writers prefix metadata with '.' or '_', but `_key=value` is a partition."""
    return name.startswith(".") or (name.startswith("_") and "=" not in name)


def _is_parquet(file: Path) -> bool:
    """Hive and Trino write no suffix, so the magic number at either end counts too."""
    if file.name.lower().endswith(PARQUET_SUFFIXES):
        return True
    if not file.is_file():
        return False
    with file.open("rb") as stream:
        start = stream.read(4)
        stream.seek(-len(start), os.SEEK_END)
        return b"PAR1" in (start, stream.read())


def _parse_partition_keys(directory: Path) -> dict[str, str | None]:
    """Return the key=value components of `directory`. Values stay text, so 007 is not 7."""
    pairs = (part.split("=", 1) for part in directory.parts if "=" in part)
    return {unquote(k): None if value == NULL_PARTITION else unquote(value) for k, value in pairs}


def _read_frames(
    path: str, parquet: Any, files: list[DataFile], columns: list[str], keys: list[str]
) -> Iterator[pd.DataFrame]:
    size = dataframe.get_rows_per_part(len(columns))
    for file in files:
        with (
            translate_read_errors(file.path if os.path.isdir(path) else path),
            parquet.ParquetFile(
                file.path,
                pre_buffer=False,
                buffer_size=READ_BUFFER_SIZE,
                page_checksum_verification=True,
            ) as opened,
        ):
            if sorted(opened.schema_arrow.names) != sorted(columns):
                raise EmcliError(
                    f"{file.path} and {files[0].path} have different columns. "
                    "Files read together need the same columns."
                )
            for batch in opened.iter_batches(size, columns=columns, use_threads=False):
                frame = batch.to_pandas(ignore_metadata=True, integer_object_nulls=True)
                yield frame.assign(**{key: file.partition_keys.get(key) for key in keys})
