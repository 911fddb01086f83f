"""--quantiles and --at: which quantiles are requested, and at which covariate values."""

import math
from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

from emcli.data.levels import normalize_label
from emcli.distributions.design import Design
from emcli.errors import UsageError
from emcli.inference.estimands import Estimands, make_quantile_estimands
from emcli.io.cells import POINT, fold_text, parse_number
from emcli.rows import Array
from emcli.selection.result import FitResult
from emcli.spec.schema import Covariate
from emcli.spec.values import Assignments
from emcli.text import format_list

type CovariateValues = dict[str, float | str]

MAX_DISTANCE = 100  # in sds, beyond which a linear predictor may reach its limit


class Quantiles(NamedTuple):
    probabilities: list[float]
    at: list[CovariateValues]  # for each probability; empty without --at
    estimands: Estimands


def resolve_quantiles(
    result: FitResult, probabilities: Sequence[float], at: Sequence[Assignments]
) -> Quantiles:
    """Return each of `probabilities` at each set of covariate values in `at`."""
    schema = result.plan.spec.schema
    settings = [_resolve_values(schema.covariates, assignments) for assignments in at]
    pairs = list(product(settings or [{}], probabilities))
    by_quantile, levels = [values for values, _ in pairs], [level for _, level in pairs]
    arrays = {
        name: np.array([_encode_terms(covariates, values) for values in by_quantile]).T
        for name, covariates in schema.covariates_by_array.items()
        if settings
    }
    if design := result.plan.spec.design:
        _check_extrapolation(design, arrays[design.source])
    return Quantiles(levels, by_quantile, make_quantile_estimands(result, np.array(levels), arrays))


def _check_extrapolation(design: Design, terms: Array) -> None:
    offsets = np.abs(terms.T - design.mean).max(0)
    distances = np.where(offsets > 1, offsets / design.sd, 0)  # a rare level is within 1
    if distances.max() > MAX_DISTANCE:
        raise UsageError(
            f"--at: {design.terms[distances.argmax()]} is {distances.max():,.0f} standard "
            "deviations from its mean in the data. Check its value and its units."
        )


def _resolve_values(covariates: Sequence[Covariate], assignments: Assignments) -> CovariateValues:
    names = [covariate.column for covariate in covariates]
    by_folded_name = {fold_text(name): name for name in names}
    given = [
        (name if name in names else by_folded_name.get(fold_text(name), name), text)
        for name, text in assignments
    ]
    if sorted(name for name, _ in given) != sorted(names):
        raise UsageError(
            f"--at names {format_list([name for name, _ in given])}, and the covariates are "
            f"{format_list(names)}. Give one value for each covariate."
        )
    return {each.column: _parse_value(each, dict(given)[each.column]) for each in covariates}


def _parse_value(covariate: Covariate, text: str) -> float | str:
    column, levels = covariate
    if levels:
        by_label = {normalize_label(level): level for level in levels}
        if (level := text if text in levels else by_label.get(normalize_label(text))) is None:
            raise UsageError(f"--at: {column} has no level '{text}'. It has {format_list(levels)}.")
        return level
    if (number := parse_number(text, POINT)) is None or not math.isfinite(number):
        raise UsageError(f"--at: {column} is numeric, and '{text}' is not a finite number.")
    return number


def _encode_terms(covariates: Sequence[Covariate], values: CovariateValues) -> list[float]:
    terms: list[float] = []
    for column, levels in covariates:
        value = values[column]
        terms += [float(value == level) for level in levels[1:]] if levels else [float(value)]
    return terms
