"""Convert the text report's headings, paragraphs and tables to HTML."""

import html
from collections.abc import Iterable, Iterator
from itertools import groupby

from emcli.report.styled_text import ElementLine, Line, Paragraph
from emcli.report.text.tables import Column, Table, compute_decimal_padding, split_table
from emcli.text import escape_control_characters

PANEL_WIDTH = 105  # the characters of a table that fit across a printed page


def escape_text(text: str) -> str:
    return html.escape(escape_control_characters(text))


def format_element(tag: str, text: str, css_class: str = "") -> str:
    attribute = f' class="{css_class}"' if css_class else ""
    return f"<{tag}{attribute}>{escape_text(text)}</{tag}>"


def convert_lines(lines: Iterable[Line]) -> Iterator[str]:
    """Yield the HTML of each element in `lines`. Lines without an element are preformatted."""
    for _, group in groupby(lines, lambda line: id(_get_element(line))):
        element_lines = list(group)
        element = _get_element(element_lines[0])
        if isinstance(element, Paragraph):
            tag = "h3" if element.is_heading else "p"
            yield format_element(tag, element.text, "note" if element.style == "dim" else "")
        elif isinstance(element, Table):
            yield from map(_format_table, split_table(element, PANEL_WIDTH))
        elif texts := ["".join(text for text, _ in line) for line in element_lines if line]:
            yield "<pre>" + "\n".join(map(escape_text, texts)) + "</pre>"


def convert_sections(lines: Iterable[Line]) -> Iterator[str]:
    """Yield a <section> for each run of `lines` between blank lines outside a table."""
    for is_section, section in groupby(lines, lambda line: bool(line or _get_element(line))):
        if is_section:
            yield from ("<section>", *convert_lines(section), "</section>")


def _get_element(line: Line) -> object:
    return line.element if isinstance(line, ElementLine) else None


def _format_table(table: Table) -> str:
    stub = [[_format_row_header(cell, column) for cell in column.cells] for column in table.stub]
    rows = []
    for index, cells in enumerate(zip(*stub, *map(_format_cells, table.columns), strict=True)):
        has_values = not table.columns or any(column.cells[index] for column in table.columns)
        is_bold = index == table.bold_row or not has_values  # a row without values is a subheading
        rows.append(('<tr class="bold">' if is_bold else "<tr>") + "".join(cells) + "</tr>")
    head = "".join(_format_header_rows([*table.stub, *table.columns]))
    body = "\n".join(rows)
    return f'<div class="table"><table><thead>{head}</thead><tbody>\n{body}\n</tbody></table></div>'


def _format_header_rows(columns: list[Column]) -> Iterator[str]:
    if any(column.group for column in columns):
        yield "<tr>"
        for title, members in groupby(columns, lambda column: column.group):
            attribute = ' class="group"' if title else ""
            yield f'<th colspan="{len(list(members))}"{attribute}>{escape_text(title)}</th>'
        yield "</tr>"
    yield "<tr>"
    for column in columns:
        yield f'<th scope="col"{_format_class(column)}>{escape_text(column.title)}</th>'
    yield "</tr>"


def _format_class(column: Column) -> str:
    return ' class="text"' if column.is_text else ""


def _format_row_header(cell: str, column: Column) -> str:
    attribute = ' class="text indented"' if cell.startswith(" ") else _format_class(column)
    return f'<th scope="row"{attribute}>{escape_text(cell.strip(" "))}</th>'


def _format_cells(column: Column) -> Iterator[str]:
    """Yield the cells of `column`. The style sheet appends data-pad invisibly, to align them."""
    for cell, padding in zip(column.cells, compute_decimal_padding(column.cells), strict=True):
        is_padded = padding and not column.is_text
        attribute = f' data-pad="{escape_text(padding)}"' if is_padded else _format_class(column)
        yield f"<td{attribute}>{escape_text(cell)}</td>"
