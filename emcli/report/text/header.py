"""The report's header: the model's name, the input, and the flags that reproduce the model."""

import shlex
from collections.abc import Iterator

from emcli.distributions import get_family
from emcli.distributions.base import LEVELS, SUCCESSES
from emcli.distributions.capabilities import HasCovarianceStructure
from emcli.report.components import get_blocks, get_component_noun, get_fitted_columns
from emcli.report.numbers import format_exact
from emcli.report.styled_text import Line, render_paragraph
from emcli.report.text.tables import ReportStyle
from emcli.results.format import CensoredColumn, FitRecord, LeftOutLines, Limits
from emcli.spec.options import IndicatorKind
from emcli.text import escape_control_characters, format_count, format_list

MAX_LISTED_LINES = 3


def render_header(record: FitRecord, source: str, style: ReportStyle) -> list[Line]:
    lines = render_paragraph(format_title(record), style.width, "bold")
    for sentence in describe_data(record, source):
        lines += render_paragraph(sentence, style.width)
    return lines


def describe_data(record: FitRecord, source: str) -> list[str]:
    return [
        _describe_input(record, source),
        *_describe_censoring(record),
        *_describe_covariates(record),
        *_describe_units(record),
        *_describe_exclusions(record),
    ]


def format_title(record: FitRecord) -> str:
    title = _format_model_name(record)
    if "random_effects" in record:
        title += ", with random effects"
    if "cure" in record:
        title += " and a cure fraction"
    if "noise" in record:
        title += " and noise"
    structure = record.get("covariance")
    if structure and (structure != "full" or _has_joint_columns(record)):
        title += f", {structure} covariance"
    return f"{record['by']} = {record['group']}: {title}" if "by" in record else title


def _format_model_name(record: FitRecord) -> str:
    components = format_count(record["k"], get_component_noun(record))
    if "transitions" in record:
        title = "Mixed-type" if "blocks" in record else get_family(record["distribution"]).title
        return f"{title.replace('Latent class', 'Categorical')} hidden Markov model, {components}"
    if "blocks" in record:
        kind = "regressions" if "on" in record else "columns"
        return f"Mixture of mixed-type {kind}, {components}"
    distribution = get_family(record["distribution"])
    if "on" in record:
        name = f"{distribution.title} regression"
        return name if record["k"] == 1 else f"{name} mixture, {components}"
    if record["k"] == 1 and "noise" not in record:
        # With k = 1 there are no latent classes.
        name = "Categorical" if distribution.support is LEVELS else distribution.title
        return f"{name} distribution"
    if distribution.name in ("bernoulli", "binomial") and len(get_fitted_columns(record)) == 1:
        return f"Mixture of {format_count(record['k'], 'coin')}"
    return f"{distribution.title} mixture, {components}"


def _has_joint_columns(record: FitRecord) -> bool:
    return any(
        len(block.columns) > 1
        and issubclass(get_family(block.distribution), HasCovarianceStructure)
        for block in get_blocks(record)
    )


def _describe_input(record: FitRecord, source: str) -> str:
    columns, n = record["columns"], f"n = {record['n']:,.15g}"
    rows = f"Read {format_count(record['input']['rows'], 'row')} from {source}"
    if "row_weights" in record:
        rows += f", weighted by {record['row_weights']} to {n}"
    if "sampling_weights" in record:
        rows += f", weighted by {record['sampling_weights']} to an effective n = {record['n']:,.1f}"
    is_binomial = any(block.support is SUCCESSES for block in get_blocks(record))
    if is_binomial and isinstance(record.get("trials"), int):
        rows += f", {record['trials']:,} trials each"
    if "exposure" in record:
        rows += f", with exposure {record['exposure']}"
    if "pooled" in record:
        return f"{rows}. Pooled: {format_list(record['pooled'])}, to {n}."
    return f"{rows}. {'Columns' if len(columns) > 1 else 'Column'}: {format_list(columns)}."


def _describe_covariates(record: FitRecord) -> list[str]:
    sentences = []
    for subject, entries in (
        ("The mean" if len(get_fitted_columns(record)) == 1 else "Each mean", record.get("on")),
        ("Membership", record.get("weights_on")),
    ):
        names = [
            entry["column"] + (f" (reference: {entry['levels'][0]})" if "levels" in entry else "")
            for entry in entries or ()
        ]
        sentences += [f"{subject} depends on {format_list(names)}."] if names else []
    return sentences


def _describe_units(record: FitRecord) -> Iterator[str]:
    if "transitions" in record:
        count = format_count(record.get("n_subjects", 1), "sequence")
        by_subject = f" by {record['subject']}" if "subject" in record else ""
        yield f"{count}{by_subject}, in the order of {record.get('order_by', 'the rows')}."
    elif "subject" in record:
        count = format_count(record["n_subjects"], "subject")
        yield f"{count} by {record['subject']}, which is the n of the criteria."


def _describe_exclusions(record: FitRecord) -> list[str]:
    summary, sentences = record["input"], []
    if summary["left_out"]:
        columns = [f"{entry['column']} ({entry['reason']})" for entry in summary["left_out"]]
        sentences.append(f"Left out: {format_list(columns)}.")
    lines = summary.get("left_out_lines", {})
    if lines.keys() - {"header"}:
        reasons = [
            f"{_format_line_numbers(excluded)} ({reason})" for reason, excluded in lines.items()
        ]
        sentences.append(f"Lines not fitted: {'; '.join(reasons)}.")
    if summary["empty_cells"] or summary["dropped_rows"]:
        missing = format_count(summary["empty_cells"], "missing value")
        outcome = "with nothing observed" if "transitions" in record else "dropped"
        sentences.append(f"{missing}; {format_count(summary['dropped_rows'], 'row')} {outcome}.")
    return sentences


def _format_line_numbers(excluded: LeftOutLines) -> str:
    listed = excluded["lines"][:MAX_LISTED_LINES]
    remaining = excluded["count"] - len(listed)
    return ", ".join(map(str, listed)) + (f" and {remaining:,} more" if remaining else "")


_INDICATOR_MEANINGS: dict[IndicatorKind, str] = {
    "event": "exact",
    "censored": "right-censored",
    "left_censored": "left-censored",
}


def _describe_censoring(record: FitRecord) -> Iterator[str]:
    for entry in record.get("censoring", ()):
        if entry["left"] or entry["right"] or entry["interval"]:
            counts = _format_censoring_counts(entry, record)
            yield f"{entry['column']}: {counts}{_format_censoring_source(record)}."
    if limits := record.get("truncated"):
        yield (
            f"Truncated: only values {_format_limits(limits)} were observable. "
            "The estimates describe the population before truncation."
        )


def _format_censoring_counts(entry: CensoredColumn, record: FitRecord) -> str:
    are_bins = "bin_width" in record or "class_gap" in entry
    kinds = {
        "exact": entry["exact"],
        "binned" if are_bins else "interval-censored": entry["interval"],
        "left-censored": entry["left"],
        "right-censored": entry["right"],
    }
    return ", ".join(f"{count:,.10g} {kind}" for kind, count in kinds.items() if count)


def _format_censoring_source(record: FitRecord) -> str:
    conditions = [
        f"{meaning} where {record[kind]['column']} is {record[kind]['value'] or 'true'}"
        for kind, meaning in _INDICATOR_MEANINGS.items()
        if kind in record
    ]
    if conditions:
        return f" ({'; '.join(conditions)})"
    if interval := record.get("interval"):
        return f" (from {interval[0]} to {interval[1]})"
    return f" (each {format_exact(record['bin_width'])} wide)" if "bin_width" in record else ""


def _format_limits(limits: Limits) -> str:
    def format_limit(limit: float | str) -> str:
        return f"the row's {limit}" if isinstance(limit, str) else format_exact(limit)

    low, high = limits["low"], limits["high"]
    if low is None:
        return "of any size" if high is None else f"up to {format_limit(high)}"
    return f"from {format_limit(low)} " + ("up" if high is None else f"to {format_limit(high)}")


def render_flags(record: FitRecord, style: ReportStyle) -> list[Line]:
    if not (style.is_by_column or record.keys() & {"blocks", "log", "masses"}):
        return []
    arguments = ["--dist", _format_dist_option(record, style)]
    if "log" in record:
        arguments += ["--log", ",".join(record["log"])]
    arguments += ["--masses", _format_masses_option(record)]
    # Not wrapped, so that it can be copied.
    command: Line = [("  " + escape_control_characters(shlex.join(arguments)), "")]
    return [*render_paragraph("Column models, as flags:", style.width), command]


def _format_dist_option(record: FitRecord, style: ReportStyle) -> str:
    """Return the value of --dist. Keep it per column if so given: one name changes the model."""
    if "pooled" in record or not (style.is_by_column or "blocks" in record):
        return record["distribution"]
    names = {column: block.distribution for block in get_blocks(record) for column in block.columns}
    return ",".join(f"{column}={names[column]}" for column in record["columns"])


def _format_masses_option(record: FitRecord) -> str:
    """Return the value of --masses. An explicit 'none' disables their detection."""
    in_columns = [f"{m['column']}={format_exact(m['value'])}" for m in record.get("masses", [])]
    as_components = [format_exact(c["point"]) for c in record["components"] if "point" in c]
    return ",".join(in_columns + as_components) or "none"
