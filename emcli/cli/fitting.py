"""Run a fitting command: build the options, fit, and write the output."""

import os
import sys
from collections.abc import Mapping
from functools import partial
from itertools import combinations
from typing import Any, NamedTuple

from emcli.cli.console import get_terminal_width, print_message, resolve_input_paths, show_progress
from emcli.distributions import ALL
from emcli.errors import UsageError, import_extra
from emcli.pipeline import Outcome, fit_inputs
from emcli.report import styled_text
from emcli.results.files import check_output, is_same_path, open_output, to_json
from emcli.results.format import FitRecord
from emcli.selection.result import FitResult
from emcli.spec.options import Command, FitOptions
from emcli.spec.parsing import build_fit_options, build_options, decode_flags
from emcli.spec.unsupported import check_flags
lazy from emcli.report.html.page import render_page
lazy from emcli.report.plots.context import PlotContext
lazy from emcli.report.plots.figure import encode_fit_figure
lazy from emcli.report.plots.terminal import render_plot
lazy from emcli.report.text.report import render_report
lazy from emcli.report.text.tables import ReportStyle

FAILED, NOT_CONVERGED, WARNED = 1, 3, 4
FIGURE_FORMATS = ("png", "svg", "pdf")


class OutputOptions(NamedTuple):
    json: bool = False
    output: str | None = None
    plot: bool | None = None
    figure: str | None = None
    report: str | None = None
    digits: int = 5
    strict: bool = False
    quiet: bool = False

    @property
    def prints_json(self) -> bool:
        return self.json or self.output == "-"

    @property
    def figure_format(self) -> str:
        return os.path.splitext(self.figure or "")[1][1:].lower()


class PlotOutput(NamedTuple):
    lines: list[styled_text.Line]
    notes: list[str]
    png: bytes = b""  # the figure, for --report


def run_fit(command: Command, flags: Mapping[str, Any]) -> int:
    paths, output = resolve_input_paths(flags["data"]), build_options(OutputOptions, flags)
    check_flags({**flags, "json": output.prints_json})
    options = build_fit_options(command, decode_flags(flags))
    _check_outputs(output, [*paths, flags.get("init")])
    with show_progress(output.quiet) as progress:
        outcome = fit_inputs(
            paths, options, partial(_render_plots, output), progress, may_fork=True
        )
    if output.output not in (None, "-"):
        with open_output(output.output) as file:
            file.write(to_json(outcome.records))
    if output.report:
        _write_page(outcome, output, options)
    _print_results(outcome, output, options)
    _print_messages(outcome, output)
    return _get_exit_code(outcome, output, options)


def _check_outputs(output: OutputOptions, inputs: list[str | None]) -> None:
    paths = {"-o": output.output, "--figure": output.figure, "--report": output.report}
    for flag, path in paths.items():
        check_output(flag, path, inputs)
    given = [(flag, path) for flag, path in paths.items() if path]
    for (first_flag, first_path), (flag, path) in combinations(given, 2):
        if is_same_path(first_path, path):
            raise UsageError(f"{flag} {path} must differ from {first_flag}.")
    if output.figure and output.figure_format not in FIGURE_FORMATS:
        raise UsageError(f"--figure {output.figure} must end in .png, .svg or .pdf.")
    if output.report and not output.report.lower().endswith((".html", ".htm")):
        raise UsageError(f"--report {output.report} must end in .html.")
    if output.figure or output.report:
        import_extra("matplotlib", "plot", "--figure" if output.figure else "--report")


def _render_plots(output: OutputOptions, result: FitResult, record: FitRecord) -> PlotOutput:
    """Save any --figure, and return any terminal plot and the figure for --report."""
    is_plot_enabled = output.plot
    if is_plot_enabled is None:
        is_plot_enabled = sys.stdout.isatty() and not output.prints_json
    file_formats = {output.figure_format} if output.figure else set()
    if output.report:
        file_formats.add("png")
    if not (is_plot_enabled or file_formats):
        return PlotOutput([], [])
    context = PlotContext(result)
    figures = encode_fit_figure(context, record, file_formats) if file_formats else {}
    if output.figure:
        with open_output(output.figure) as file:
            file.write(figures[output.figure_format].content)
    shows_plot = is_plot_enabled and (output.plot or context.is_plotted_by_default)
    return PlotOutput(
        render_plot(context, record, get_terminal_width(sys.stdout)) if shows_plot else [],
        [*{note for figure in figures.values() for note in figure.notes}],
        figures["png"].content if output.report else b"",
    )


def _get_fits(outcome: Outcome[PlotOutput]) -> list[tuple[FitRecord, PlotOutput]]:
    return [result for result in outcome.results if isinstance(result, tuple)]


def _build_style(output: OutputOptions, options: FitOptions) -> ReportStyle:
    return ReportStyle(
        get_terminal_width(sys.stdout),
        output.digits,
        shows_every_iteration=options.inference.trace == "all",
        ranks_distributions=options.model.dist.default == ALL,
        is_by_column=options.model.dist.varies_by_column,
    )


def _write_page(outcome: Outcome[PlotOutput], output: OutputOptions, options: FitOptions) -> None:
    ((record, plot_output),) = _get_fits(outcome)  # --by is refused with --report
    style = _build_style(output, options)
    page = render_page(record, outcome.source, style, plot_output.png, outcome.notes)
    with open_output(output.report) as file:
        file.write(page.encode())


def _print_report(outcome: Outcome[PlotOutput], output: OutputOptions, options: FitOptions) -> None:
    style = _build_style(output, options)
    lines: list[styled_text.Line] = []
    for record, plot_output in _get_fits(outcome):
        if lines:
            lines += [[], []]
        lines += render_report(record, outcome.source, style) + plot_output.lines
    styled_text.write_lines(lines, sys.stdout)


def _print_results(
    outcome: Outcome[PlotOutput], output: OutputOptions, options: FitOptions
) -> None:
    if output.prints_json:
        sys.stdout.buffer.write(to_json(outcome.records))
    else:
        _print_report(outcome, output, options)
    sys.stdout.flush()


def _print_messages(outcome: Outcome[PlotOutput], output: OutputOptions) -> None:
    """Print notes, errors and warnings on stderr, after the result so that they are seen last."""
    notes = [
        *outcome.notes,
        *(note for _, plot_output in _get_fits(outcome) for note in plot_output.notes),
    ]
    if not output.quiet:
        for note in notes:
            print_message("Note", note)
    for result, record in zip(outcome.results, outcome.records, strict=True):
        prefix = f"{record['by']} = {record['group']}: " if "by" in record else ""
        if not isinstance(result, tuple):
            print_message("Error", prefix + result["error"])
            continue
        for warning in result[0]["warnings"]:
            print_message("Warning", prefix + warning["message"], warning["code"])


def _get_exit_code(outcome: Outcome[PlotOutput], output: OutputOptions, options: FitOptions) -> int:
    records = [record for record, _ in _get_fits(outcome)]
    if len(records) < len(outcome.results):
        return FAILED
    if output.strict and any(record["warnings"] for record in records):
        return WARNED
    has_fixed_iteration_count = options.run.tol == 0
    return (
        0
        if has_fixed_iteration_count or all(record["converged"] for record in records)
        else NOT_CONVERGED
    )
