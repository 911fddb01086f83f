"""Assemble the page: the summary, the figure, and the sections of the text report."""

import base64
from collections.abc import Sequence

from emcli.report.html.elements import convert_sections, format_element
from emcli.report.html.style import STYLE_SHEET
from emcli.report.html.summary import format_findings, format_messages
from emcli.report.text.header import describe_data, format_title, render_header
from emcli.report.text.report import render_report
from emcli.report.text.tables import ReportStyle
from emcli.results.format import FitRecord

REPORT_WIDTH = 120  # sections omit optional columns that exceed this
# The browser enforces that the page loads nothing and runs nothing.
CONTENT_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"


def render_page(
    record: FitRecord, source: str, style: ReportStyle, png: bytes, notes: Sequence[str] = ()
) -> str:
    """Return the HTML document for `record`, with the figure `png` embedded."""
    style, title = style._replace(width=REPORT_WIDTH), format_title(record)
    header = render_header(record, source, style)
    image = "data:image/png;base64," + base64.b64encode(png).decode()
    parts = [
        "<!DOCTYPE html>",
        '<html lang="en"><head><meta charset="utf-8">',
        f'<meta http-equiv="Content-Security-Policy" content="{CONTENT_POLICY}">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        format_element("title", title),
        f"<style>{STYLE_SHEET}</style></head><body><header>",
        format_element("h1", title),
        *(format_element("p", sentence) for sentence in describe_data(record, source)),
        "</header><main><h2>Summary</h2>",
        *format_findings(record),
        *format_messages(record, notes),
        "<figure><h2>Figure</h2>",
        f'<img alt="Plots of the data and the fitted model" src="{image}"></figure>',
        "<h2>Details</h2>",
        *convert_sections(render_report(record, source, style)[len(header) :]),
        "</main></body></html>",
    ]
    return "\n".join(parts) + "\n"
