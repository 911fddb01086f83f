"""The table of membership coefficients, for --weights-on."""

import math
from collections.abc import Iterator

from emcli.distributions.design import INTERCEPT
from emcli.em.weights import WEIGHT_COEFFICIENTS
from emcli.report import numbers
from emcli.report.components import get_all_components, get_component_titles
from emcli.report.styled_text import Line
from emcli.report.text.estimates import get_uncertainty_titles
from emcli.report.text.parameters import Values
from emcli.report.text.tables import Column, ReportStyle, render_titled_table
from emcli.results.format import FitRecord

MAX_LOG_ODDS = 700


def render_membership(record: FitRecord, style: ReportStyle) -> list[Line]:
    titled = zip(get_component_titles(record), get_all_components(record), strict=True)
    varying = [(title, entry) for title, entry in titled if WEIGHT_COEFFICIENTS in entry]
    if len(varying) < 2:
        return []
    (reference_title, reference), *others = varying
    stub = Column("", list(reference["weight_coefficients"]), is_text=True)
    columns = [
        column._replace(group=title)
        for title, component in others
        for column in _build_membership_columns(record, component, style.digits)
    ]
    note = (
        "Odds ratios are per unit of a covariate, or relative to its reference level. "
        "The weights above are averages over the rows."
    )
    title = f"Membership (reference: {reference_title})"
    return render_titled_table(title, [stub], columns, style.width, note)


def _build_membership_columns(
    record: FitRecord, component: Values, digits: int
) -> Iterator[Column]:
    """Yield the log odds with their standard errors, and the odds ratios with their intervals."""

    def format_log_odds(values: Values) -> list[str]:
        return [
            numbers.format_number(value, digits) for value in values[WEIGHT_COEFFICIENTS].values()
        ]

    def format_odds_ratios(values: Values) -> list[str]:
        return [
            "" if term == INTERCEPT else _format_odds_ratio(value, digits)
            for term, value in values[WEIGHT_COEFFICIENTS].items()
        ]

    titles = get_uncertainty_titles(record)
    yield Column("log odds", format_log_odds(component))
    if "se" in component:
        yield Column(titles["se"], format_log_odds(component["se"]))
    yield Column("odds ratio", format_odds_ratios(component))
    for bound in ("ci_low", "ci_high") if "ci_low" in component else ():
        yield Column(titles[bound], format_odds_ratios(component[bound]))
    if "p_value" in component:
        p_values = component["p_value"][WEIGHT_COEFFICIENTS].values()
        yield Column(titles["p_value"], [*map(numbers.format_p_value, p_values)])


def _format_odds_ratio(log_odds: float | None, digits: int) -> str:
    """Format exp(`log_odds`), with enough digits to distinguish it from 1."""
    if not numbers.is_defined(log_odds) or abs(log_odds) > MAX_LOG_ODDS:
        return numbers.UNDEFINED
    ratio = math.exp(log_odds)
    return numbers.format_number(ratio, digits, ratio * abs(log_odds))
