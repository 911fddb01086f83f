"""Present a fit record in Python: as text, as a table of parameters, and as HTML."""

import html
import io
import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations, combinations_with_replacement
from typing import Any, cast

import numpy as np
import pandas as pd
lazy from matplotlib.figure import Figure

from emcli.dataframes import decode_labels
from emcli.keywords import translate_flags
from emcli.report import styled_text
from emcli.report.components import get_all_components, get_blocks, get_component_labels, get_nested
from emcli.report.text.report import render_report
from emcli.report.text.tables import ReportStyle
from emcli.results.format import Component, FitRecord, WarningEntry
lazy from emcli.report.html.page import render_page
lazy from emcli.report.plots.figure import encode_figure

# A parameter's name, column and term, and its path in a component.
type Parameter = tuple[str, str | None, str | None, tuple[str | int, ...]]

REPORT_WIDTH = 80
MAX_HTML_ROWS = 40
_UNCERTAINTY_KEYS = ("se", "ci_low", "ci_high", "p_value")
# Keys under which null means "not applicable" rather than NaN.
_NULLABLE_KEYS = {
    "covariance", "trials", "n_parameters", "event", "censored", "left_censored", "truncated",
}  # fmt: skip


def format_summary(record: Mapping[str, Any], source: str, digits: int) -> str:
    """Return the report that the commands print, followed by any warnings."""
    with np.errstate(all="ignore"):
        lines = render_report(_restore_nans(record), source, _build_style(record, digits))
    for warning in _format_warnings(record):
        lines += [[], *styled_text.render_paragraph(warning, REPORT_WIDTH)]
    styled_text.write_lines(lines, stream := io.StringIO())
    return stream.getvalue()


def format_page(
    record: Mapping[str, Any],
    source: str,
    figure: Figure,
    digits: int = 5,
    notes: Sequence[str] = (),
) -> str:
    """Return the HTML page of --report, with `figure` embedded. Write it as UTF-8."""
    restored = _restore_nans({**record, "warnings": translate_warnings(record)})
    png = encode_figure(figure, "png").content
    with np.errstate(all="ignore"):
        return render_page(restored, source, _build_style(record, digits), png, notes)


def _build_style(record: Mapping[str, Any], digits: int) -> ReportStyle:
    distributions = {entry["distribution"] for entry in record["selection"]}
    return ReportStyle(REPORT_WIDTH, digits, ranks_distributions=len(distributions) > 1)


def _restore_nans(value: Any) -> Any:
    """Undo the JSON encoding of NaN as null in `value`."""
    if isinstance(value, Mapping):
        return {
            key: item
            if key in _NULLABLE_KEYS and not isinstance(item, list)
            else _restore_nans(item)
            for key, item in value.items()
        }
    if isinstance(value, list):
        return [*map(_restore_nans, value)]
    return math.nan if value is None else value


def translate_warnings(record: Mapping[str, Any]) -> list[WarningEntry]:
    """Return the warnings of `record`, with keywords instead of flags in their messages."""
    names = [*record["columns"], *(entry["column"] for entry in record["input"]["left_out"])]
    return [
        {"code": warning["code"], "message": translate_flags(warning["message"], names)}
        for warning in record["warnings"]
    ]


def _format_warnings(record: Mapping[str, Any]) -> list[str]:
    return [f"Warning [{w['code']}]: {w['message']}" for w in translate_warnings(record)]


def tabulate_parameters(record: Mapping[str, Any]) -> pd.DataFrame:
    """Return one row per parameter of each component, with any standard error and interval."""
    fit = cast(FitRecord, record)
    components = get_all_components(fit)
    keys = [key for key in _UNCERTAINTY_KEYS if any(key in component for component in components)]
    rows = []
    for index, component in enumerate(components):
        sources: list[Any] = [component, *(component.get(key, {}) for key in keys)]
        for *description, path in _list_parameters(fit, component, index >= fit["k"]):
            rows.append([index, *description, *(_get_number(source, path) for source in sources)])
    for index, *description, path in _list_shared_parameters(fit):
        sources = [record, *(record.get(key, {}) for key in keys)]
        rows.append([index, *description, *(_get_number(source, path) for source in sources)])
    frame = pd.DataFrame(
        rows, columns=["component", "parameter", "column", "term", "estimate", *keys]
    )
    frame["component"] = decode_labels(get_component_labels(fit), frame["component"].to_numpy())
    return frame.astype({"column": "str", "term": "str"})


def _get_number(source: Mapping[str, Any], path: tuple[str | int, ...]) -> float:
    try:
        number = get_nested(source, path)
    except KeyError, TypeError:
        return math.nan
    return math.nan if number is None else float(number)


def _list_parameters(
    record: FitRecord, component: Component, is_extra: bool
) -> Iterator[Parameter]:
    """Yield the parameters of `component`. Noise and cure (`is_extra`) have only a weight."""
    yield "weight", None, None, ("weight",)
    for term in component.get("weight_coefficients", {}):
        yield "weight_coefficients", None, term, ("weight_coefficients", term)
    if "point" in component:
        yield "point", record["columns"][0], None, ("point",)
    if is_extra or "point" in component:
        return
    non_parameters = Component.__annotations__.keys() - {"coefficients"}
    for block in get_blocks(record):
        params = get_nested(component, block.path)
        for name, value in params.items():
            if name not in non_parameters:
                for column, detail, path in _list_entries(value, block.columns, "sd" in params):
                    yield name, column, detail, (*block.path, name, *path)
    for index, mass in enumerate(record.get("masses", [])):
        path = "mass_probabilities", index
        yield "mass_probabilities", mass["column"], f"{mass['value']:.15g}", path


def _list_shared_parameters(
    record: FitRecord,
) -> Iterator[tuple[int, str, None, str | None, tuple[str | int, ...]]]:
    """Yield a chain's parameters by state, and the random effects' under every component."""
    labels = get_component_labels(record)
    terms = record["random_effects"]["terms"] if "random_effects" in record else []
    for j in range(record["k"]):
        if "transitions" in record:
            yield j, "initial_probabilities", None, None, ("initial_probabilities", j)
            for to, label in enumerate(labels):
                yield j, "transitions", None, label, ("transitions", j, to)
        for i, term in enumerate(terms):
            yield j, "random_sd", None, term, ("random_effects", "sd", i)
        for pair in combinations(range(len(terms)), 2):
            term = ", ".join(terms[i] for i in pair)
            yield j, "random_covariance", None, term, ("random_effects", "covariance", *pair)


def _list_entries(
    value: Any, columns: Sequence[str], omit_diagonal: bool
) -> Iterator[tuple[str | None, str | None, tuple[str | int, ...]]]:
    """Yield the column, term and path of each number in the parameter `value`."""
    only_column = columns[0] if len(columns) == 1 else None
    if isinstance(value, Mapping):  # by term, or by column and then by term or level
        for key, item in value.items():
            if isinstance(item, Mapping):
                yield from ((key, term, (key, term)) for term in item)
            elif isinstance(item, list):
                yield from ((column, key, (key, j)) for j, column in enumerate(columns))
            else:
                yield only_column, key, (key,)
    elif not isinstance(value, list):
        yield only_column, None, ()
    elif isinstance(value[0], list):  # a symmetric matrix
        get_pairs = combinations if omit_diagonal else combinations_with_replacement
        for i, j in get_pairs(range(len(columns)), 2):
            yield columns[i], columns[j], (i, j)
    else:
        yield from ((column, None, (j,)) for j, column in enumerate(columns))


def format_fit_html(record: Mapping[str, Any]) -> str:
    """Return the model, its criteria, a table of parameters by component, and any warnings."""
    frame = tabulate_parameters(record)
    frame["cell"] = frame["estimate"].map("{:.5g}".format)
    if "se" in frame:
        frame["cell"] += [f" ± {se:.2g}" if se > 0 else "" for se in frame["se"]]
    frame["row"] = frame["parameter"]
    for key, separator in (("column", ": "), ("term", ", ")):
        frame["row"] += (separator + frame[key]).fillna("")
    table = frame.pivot_table("cell", "row", "component", "first", fill_value="", sort=False)
    title = f"{record['distribution']} model, k = {record['k']}"
    if "by" in record:
        title = f"{record['by']} = {record['group']}: {title}"
    criteria = (
        f"n = {record['n']:,.15g}, log-likelihood {record['log_likelihood']:.4f}, "
        f"{record['n_parameters']} parameters, BIC {record['bic']:.2f}"
    )
    return _format_html(title, criteria, table.rename_axis(index=None), _format_warnings(record))


def format_groups_html(records: Mapping[str, Mapping[str, Any]], errors: Mapping[str, str]) -> str:
    """Return a table with one row per group in `records`, followed by the `errors`."""
    keys = ["distribution", "k", "n", "log_likelihood", "bic", "converged"]
    rows = [
        [*(record[key] for key in keys), ", ".join(entry["code"] for entry in record["warnings"])]
        for record in records.values()
    ]
    table = pd.DataFrame(rows, list(records), [*keys, "warnings"])
    notes = [f"{group}: {error}" for group, error in errors.items()][:MAX_HTML_ROWS]
    return _format_html("Fits by group", f"{len(rows)} fitted, {len(errors)} failed", table, notes)


def _format_html(title: str, subtitle: str, table: pd.DataFrame, notes: Sequence[str]) -> str:
    # The two classes stop MathJax from typesetting a name such as $x$.
    return (
        '<div class="tex2jax_ignore mathjax_ignore">'
        f"<p><strong>{html.escape(title)}</strong><br>{html.escape(subtitle)}</p>"
        + table.to_html(escape=True, border=0, max_rows=MAX_HTML_ROWS, max_cols=MAX_HTML_ROWS)
        + "".join(f"<p>{html.escape(note)}</p>" for note in notes)
        + "</div>"
    )
