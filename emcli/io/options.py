"""Options for reading the input."""

from typing import NamedTuple


class ReadOptions(NamedTuple):
    """How to parse the input. A field that is None is detected from the input."""

    delimiter: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    header: bool | None = None
    header_rows: int | None = None
    skip_lines: int = 0
    skip_last: int = 0
    keep_rows: bool = False
    na_values: tuple[str, ...] = ()
    sheet: str | None = None
