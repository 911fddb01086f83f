"""The sections after the estimates: fit statistics, convergence, tests and quantiles."""

from collections.abc import Iterator

from emcli.report import numbers
from emcli.report.components import (
    get_component_noun,
    get_fitted_columns,
    has_latent_classes,
    has_many_columns,
)
from emcli.report.styled_text import Line, render_paragraph
from emcli.report.text.parameters import get_resolution
from emcli.report.text.tables import Column, ReportStyle, render_titled_table
from emcli.results.format import BootstrapSummary, FitRecord, RatioTestEntry
from emcli.spec.options import DEFAULT_CONFIDENCE
from emcli.text import format_count

MIN_MEAN_CELL_COUNT = 5  # below this, G² does not have its chi-squared distribution


def get_confidence_level(record: FitRecord) -> float:
    summary = record.get("intervals") or record.get("bootstrap")
    return summary["level"] if summary else DEFAULT_CONFIDENCE


def render_summary(record: FitRecord, style: ReportStyle) -> list[Line]:
    lines: list[Line] = [[]]
    for sentence in _build_summary_sentences(record, style):
        lines += render_paragraph(sentence, style.width)
    return lines


def _build_summary_sentences(record: FitRecord, style: ReportStyle) -> Iterator[str]:
    aic, bic = (numbers.format_fixed(c, style.decimals - 1) for c in (record["aic"], record["bic"]))
    yield (
        f"Log-likelihood {numbers.format_fixed(record['log_likelihood'], style.decimals)}, "
        f"{format_count(record['n_parameters'], 'parameter')}; AIC {aic}, BIC {bic}."
    )
    if "log_posterior" in record:
        yield f"Log-posterior {numbers.format_fixed(record['log_posterior'], style.decimals)}."
    yield from _describe_goodness_of_fit(record)
    if "bivariate_residuals" in record and has_latent_classes(record):
        worst = record["bivariate_residuals"][0]
        yield (
            f"Largest bivariate residual: chi2 {worst['statistic']:,.2f} on {worst['df']} df, "
            f"between {' and '.join(worst['columns'])}."
        )
    if "entropy" in record and (has_many_columns(record) or has_latent_classes(record)):
        noun = get_component_noun(record)
        yield f"Entropy {record['entropy']:.3f}; 1 means perfectly separated {noun}s."
    if record["iterations"] > 0 or not record["converged"]:
        yield _describe_convergence(record)
    if "boundaries" in record:
        yield _describe_boundaries(record, style.digits)
    if "bootstrap" in record:
        yield f"Intervals are from {_format_replicates(record['bootstrap'])}."
    elif intervals := record.get("intervals"):
        is_wald = intervals["method"] == "wald"
        yield f"Intervals are from {"Wald's test" if is_wald else 'the modified likelihood ratio'}."
    if test := record.get("lrt"):
        yield (
            f"k = {record['k']} against {record['k'] + 1}: likelihood ratio statistic "
            f"{test['statistic']:.3f}, p = {test['p_value']:.3g} from {_format_replicates(test)}."
        )


def _describe_convergence(record: FitRecord) -> str:
    status = "Converged" if record["converged"] else "Stopped"
    sentence = f"{status} after {format_count(record['iterations'], 'iteration')}"
    if search := record.get("search"):
        sentence += f"; {search['reached_best']} of {search['starts']} starts reached this fit"
        if search["failed"]:
            sentence += f" ({search['failed']} failed)"
    return sentence + "."


def _describe_boundaries(record: FitRecord, digits: int) -> str:
    changes, resolution = [], get_resolution(record, 0)
    for boundary in record["boundaries"]:
        limits = boundary.get("ci_low"), boundary.get("ci_high")
        value, low, high = (
            numbers.format_number(x, digits, resolution) for x in (boundary["value"], *limits)
        )
        changes.append(f"from {boundary['below']} to {boundary['above']} at {value}")
        if any(map(numbers.is_defined, limits)):
            changes[-1] += f" ({_format_interval_title(record)}: {low} to {high})"
    return f"The most probable component changes {', '.join(changes)}."


def _format_interval_title(record: FitRecord) -> str:
    return f"{100 * get_confidence_level(record):.10g}% interval"


def _format_replicates(result: BootstrapSummary | RatioTestEntry) -> str:
    failed = f", of which {result['failed']:,} failed" if result["failed"] else ""
    return format_count(result["replicates"], "bootstrap replicate") + failed


def _describe_goodness_of_fit(record: FitRecord) -> Iterator[str]:
    if not (goodness := record.get("goodness_of_fit")):
        return
    if goodness["measure"] == "kuiper":
        sentence = f"Goodness of fit: Kuiper's statistic {goodness['statistic']:.3f}"
        if goodness["threshold"] < 1:
            yield f"{sentence}; above {goodness['threshold']:.3f} is a poor fit."
        else:
            yield f"{sentence}; too few rows to assess it."
        return
    if goodness["n"] < MIN_MEAN_CELL_COUNT * (goodness["df"] + record["n_parameters"] + 1):
        return
    sentence = (
        f"G² {goodness['statistic']:,.2f} on {format_count(goodness['df'], 'degree')} of freedom"
    )
    if goodness["df"] <= 0:
        sentence = f"G² {goodness['statistic']:,.2f}, with no residual degrees of freedom"
    if goodness["n"] < record["n"] * (1 - 1e-9):
        sentence += f", from the {format_count(goodness['n'], 'complete row')}"
    yield sentence + "."


def render_quantiles(record: FitRecord, style: ReportStyle) -> list[Line]:
    if not (entries := record.get("quantiles")):
        return []
    resolution = get_resolution(record, 0)

    def build_column(title: str, values: list[float | None], group: str = "") -> Column:
        are_integers = all(
            numbers.is_defined(x) and x.is_integer() and abs(x) < 1e15 for x in values
        )
        cells = [
            f"{x:.0f}" if are_integers else numbers.format_number(x, style.digits, resolution)
            for x in values
        ]
        return Column(title, cells, group)

    columns = [build_column("value", [entry["value"] for entry in entries])]
    if "ci_low" in entries[0]:
        group = _format_interval_title(record)
        columns.append(build_column("low", [entry["ci_low"] for entry in entries], group))
        columns.append(build_column("high", [entry["ci_high"] for entry in entries], group))
    stub = [
        Column(name, [_format_covariate(entry["at"][name]) for entry in entries])
        for name in entries[0].get("at", ())
    ]
    stub.append(Column("probability", [numbers.format_exact(e["probability"]) for e in entries]))
    title = f"Quantiles of {get_fitted_columns(record)[0]}{_format_conditions(record)}"
    return render_titled_table(title, stub, columns, style.width)


def _format_covariate(value: float | str) -> str:
    return value if isinstance(value, str) else numbers.format_exact(value)


def _format_conditions(record: FitRecord) -> str:
    conditions = [
        *(["before truncation"] if "truncated" in record else []),
        *([f"for one unit of {record['exposure']}"] if "exposure" in record else []),
        *([f"in {record['most_trials']:,} trials"] if "most_trials" in record else []),
    ]
    return "".join(f", {condition}" for condition in conditions)
