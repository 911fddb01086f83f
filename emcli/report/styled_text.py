"""Wrap and write lines of styled text. A line can reference its source paragraph or table."""

import textwrap
from collections.abc import Iterable
from typing import IO, NamedTuple

lazy from rich.cells import cell_len
lazy from rich.console import Console
lazy from rich.text import Text

from emcli.text import escape_control_characters

type Span = tuple[str, str]  # text and its Rich style
type Line = list[Span]


class Paragraph(NamedTuple):
    text: str
    style: str = ""
    is_heading: bool = False


class ElementLine(list[Span]):
    """One line of a paragraph or table. The HTML page renders `element` instead of its lines."""

    def __init__(self, spans: Line, element: object) -> None:
        super().__init__(spans)
        self.element = element


def get_display_width(text: str) -> int:
    """Return the width of `text` in terminal cells; a CJK character takes two."""
    if text.isascii():
        return len(text)
    return cell_len(text)


def write_lines(lines: Iterable[Line], stream: IO[str]) -> None:
    """Write `lines` to `stream`, with styles only if it is a terminal."""
    if not stream.isatty():
        stream.write("".join("".join(text for text, _ in line).rstrip() + "\n" for line in lines))
        return
    text = Text("\n").join(Text.assemble(*line) for line in lines)
    Console(file=stream).print(text, soft_wrap=True)


def wrap_text(text: str, width: int, break_long_words: bool = False) -> list[str]:
    """Wrap `text` to `width` terminal cells, escaping control characters."""
    text = escape_control_characters(text)
    # textwrap counts characters, so reduce the width to allow for wide ones.
    max_characters = width - min(get_display_width(text) - len(text), width // 2)
    return textwrap.wrap(
        text, max_characters, break_long_words=break_long_words, break_on_hyphens=False
    )


def render_paragraph(text: str, width: int, style: str = "") -> list[Line]:
    return _lay_out_paragraph(Paragraph(text, style), width)


def render_heading(text: str, width: int) -> list[Line]:
    return [[], *_lay_out_paragraph(Paragraph(text, "bold", is_heading=True), width)]


def _lay_out_paragraph(paragraph: Paragraph, width: int) -> list[Line]:
    lines = wrap_text(paragraph.text, width)
    return [ElementLine([(line, paragraph.style)], paragraph) for line in lines]
