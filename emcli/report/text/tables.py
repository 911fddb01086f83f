"""Report options, and tables that fit a width by continuing in further panels."""

import re
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from emcli.report.styled_text import (
    ElementLine,
    Line,
    get_display_width,
    render_heading,
    render_paragraph,
    wrap_text,
)
from emcli.text import escape_control_characters


class ReportStyle(NamedTuple):
    width: int
    digits: int
    shows_every_iteration: bool = False  # --trace all
    ranks_distributions: bool = False  # --dist all
    is_by_column: bool = False  # whether --dist was given per column

    @property
    def decimals(self) -> int:
        """The number of decimals in a log-likelihood."""
        return max(self.digits - 1, 1)


GAP = "  "
MIN_VALUES_WIDTH = 30  # long stub labels are wrapped to leave this width
MIN_LABEL_WIDTH = 16
TITLE_ROW = -1
_NUMBER = re.compile(r"-?[\d,]+(?P<fraction>(?:\.\d*)?(?:e[-+]\d+)?%?)")


class Column(NamedTuple):
    title: str
    cells: Sequence[str]
    group: str = ""  # a spanning title, shared with adjacent columns
    is_text: bool = False  # left-aligned; numbers are aligned on the decimal point


class Table(NamedTuple):
    """The arguments of `render_table`, before any wrapping."""

    stub: Sequence[Column]
    columns: Sequence[Column]
    bold_row: int | None


class _Group(NamedTuple):
    """Columns under one spanning title, as lines of equal width."""

    width: int
    title: str
    lines: list[str]
    columns: Sequence[Column]


def render_table(
    stub: Sequence[Column], columns: Sequence[Column], width: int, bold_row: int | None = None
) -> list[Line]:
    """Render a table. The `stub` columns label the rows, and are repeated in every panel."""
    table = Table(stub, columns, bold_row)
    stub, columns, source_rows = _wrap_long_cells(stub, columns, width)
    lines, styles = list[Line](), {TITLE_ROW: "dim", bold_row: "bold"}
    for panel in _split_into_panels(stub, columns, width):
        titles, *rows = (GAP + GAP.join(r) for r in zip(*(g.lines for g in panel), strict=True))
        if lines:
            lines.append([])
        if any(group.title for group in panel):
            lines.append([(GAP + GAP.join(map(_format_group_title, panel)), "dim")])
        lines.append([(titles, "dim")])
        for row, source_row in zip(rows, source_rows, strict=True):
            lines.append([(row, styles.get(source_row, ""))])
    return [ElementLine(line, table) for line in lines]


def render_titled_table(
    title: str,
    stub: Sequence[Column],
    columns: Sequence[Column],
    width: int,
    note: str = "",
    bold_row: int | None = None,
) -> list[Line]:
    """Render a table between the heading `title` and a dimmed `note`."""
    table = render_table(stub, columns, width, bold_row)
    return render_heading(title, width) + table + render_paragraph(note, width, "dim")


def split_table(table: Table, width: int) -> list[Table]:
    """Return the panels of `table`, each with the stub and the columns that fit in `width`."""
    return [
        table._replace(columns=[column for group in panel[1:] for column in group.columns])
        for panel in _split_into_panels(table.stub, table.columns, width)
    ]


def count_panels(stub: Sequence[Column], columns: Sequence[Column], width: int) -> int:
    return len(_split_into_panels(stub, columns, width))


def _wrap_long_cells(
    stub: Sequence[Column], columns: Sequence[Column], width: int
) -> tuple[list[Column], list[Column], list[int]]:
    """Return the stub and columns with long cells wrapped, and each line's source row index."""
    widths = [_get_column_width(column) for column in stub]
    excess = sum(widths) + len(GAP) * len(stub) + MIN_VALUES_WIDTH - width
    if excess > 0 and max(widths) > MIN_LABEL_WIDTH:
        widths[widths.index(max(widths))] = max(max(widths) - excess, MIN_LABEL_WIDTH)
    remaining_width = width - sum(widths) - len(GAP) * (len(stub) + 1)
    widths += [max(remaining_width, MIN_VALUES_WIDTH - len(GAP))] * len(columns)

    originals = [*stub, *columns]
    wrapped_cells = [
        [_wrap_cell(text, max_width) for text in (column.title, *column.cells)]
        for column, max_width in zip(originals, widths, strict=True)
    ]
    heights = [max(map(len, row)) for row in zip(*wrapped_cells, strict=True)]
    wrapped_columns = []
    for column, texts in zip(originals, wrapped_cells, strict=True):
        lines = []
        for text, height in zip(texts, heights, strict=True):
            lines += text + [""] * (height - len(text))
        wrapped_columns.append(column._replace(title=lines[0], cells=lines[1:]))
    source_rows = [row for row, height in enumerate(heights, TITLE_ROW) for _ in range(height)]
    return wrapped_columns[: len(stub)], wrapped_columns[len(stub) :], source_rows[1:]


def _get_column_width(column: Column) -> int:
    return get_display_width(_align_column(column)[0])


def _wrap_cell(text: str, max_width: int) -> list[str]:
    """Wrap `text` to `max_width`, keeping its indent."""
    if get_display_width(escape_control_characters(text)) <= max_width or _NUMBER.fullmatch(text):
        return [text]
    indent = " " * (len(text) - len(text.lstrip(" ")))
    lines = wrap_text(text.lstrip(" "), max(max_width - len(indent), 2), break_long_words=True)
    return [indent + line for line in lines] or [""]


def _split_into_panels(
    stub: Sequence[Column], columns: Sequence[Column], width: int
) -> list[list[_Group]]:
    """Split `columns` into panels of `width`. A group is split only if it exceeds one panel."""
    labels = _build_group("", stub)
    max_width = width - len(GAP) - labels.width
    groups: list[_Group] = []
    for title, members in groupby(columns, lambda column: escape_control_characters(column.group)):
        grouped = list(members)
        runs = _split_columns(grouped, max_width) if title else ([column] for column in grouped)
        groups += [_build_group(title, run) for run in runs]
    panels, used = [[labels]], 0
    for group in groups:
        if used and used + len(GAP) + group.width > max_width:
            panels.append([labels])
            used = 0
        panels[-1].append(group)
        used += len(GAP) + group.width
    return panels


def _split_columns(columns: Sequence[Column], max_width: int) -> Iterator[list[Column]]:
    """Yield the longest runs of `columns` that fit in `max_width`."""
    run, used = list[Column](), 0
    for column in columns:
        width = len(GAP) + _get_column_width(column)
        if run and used + width > max_width:
            yield run
            run, used = [], 0
        run.append(column)
        used += width
    yield run


def _build_group(title: str, columns: Sequence[Column]) -> _Group:
    lines = [GAP.join(row) for row in zip(*map(_align_column, columns), strict=True)]
    width = max(get_display_width(lines[0]), get_display_width(title))
    return _Group(width, title, [_pad_text(line, width) for line in lines], columns)


def _align_column(column: Column) -> list[str]:
    """Return the title and cells of `column`, padded to equal width."""
    cells = [escape_control_characters(cell) for cell in column.cells]
    cells = [
        escape_control_characters(column.title),
        *(cells if column.is_text else _align_decimal_points(cells)),
    ]
    width = max(map(get_display_width, cells))
    return [_pad_text(cell, width, column.is_text) for cell in cells]


def compute_decimal_padding(cells: Sequence[str]) -> list[str]:
    """Return the end of the longest fraction that each cell lacks: '1', '2.50' give '.50', ''."""
    matches = [_NUMBER.fullmatch(cell) for cell in cells]
    longest = max((match["fraction"] for match in matches if match), key=len, default="")
    return [longest[len(match["fraction"]) :] if match else "" for match in matches]


def _align_decimal_points(cells: list[str]) -> list[str]:
    paddings = compute_decimal_padding(cells)
    return [cell + " " * len(padding) for cell, padding in zip(cells, paddings, strict=True)]


def _pad_text(text: str, width: int, is_left_aligned: bool = False) -> str:
    padding = " " * (width - get_display_width(text))
    return text + padding if is_left_aligned else padding + text


def _format_group_title(group: _Group) -> str:
    rule_width = group.width - get_display_width(group.title) - 2
    if not group.title or rule_width < 2:
        return _pad_text(group.title, group.width)
    return f"{'─' * (rule_width // 2)} {group.title} {'─' * (rule_width - rule_width // 2)}"
