"""The covariates of --on and --weights-on, from the flags to the model, in the order of the steps.

1. `add_covariates` looks the columns up in the header.
2. `add_levels` finds the levels of those that hold text, once the rows are read. `EncodedPart` then
   writes their terms into `Rows.arrays`: a number as it is, and an indicator for each later level.
3. `add_designs` centers and whitens the terms of a group's rows, and checks their rank.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from emcli.data.columns.categorical import infer_covariate_levels
from emcli.distributions.design import INTERCEPT, Design
from emcli.em.dataset import Dataset
from emcli.errors import EmcliError, UsageError
from emcli.io.column_names import ColumnNames
from emcli.io.table import Table
from emcli.rows import COVARIATES, WEIGHT_COVARIATES, Array, Rows
from emcli.spec.model import ModelSpec
from emcli.spec.options import ColumnOptions
from emcli.spec.schema import Covariate, DataSchema, get_terms
from emcli.text import format_list

MIN_RESIDUAL_VARIANCE = 1e-11  # of a standardized term, given the earlier terms
MIN_RELATIVE_SD = 1e-14  # a smaller ratio of sd to mean is rounding error


def add_covariates(
    schema: DataSchema, options: ColumnOptions, names: ColumnNames, is_fitted: Callable[[str], bool]
) -> DataSchema:
    """Return `schema` with the covariates in `options`. `is_fitted` tests if -c names a column."""

    def find_covariates(flag: str, patterns: tuple[str, ...]) -> tuple[Covariate, ...]:
        columns = names.find_all(patterns)
        if fitted := next(filter(is_fitted, columns), None):
            raise EmcliError(
                f"The column '{fitted}' is given to {flag}, so it cannot be fitted too. "
                "Name it once."
            )
        return tuple(map(Covariate, columns))

    return schema._replace(
        location_covariates=find_covariates("--on", options.on),
        weight_covariates=find_covariates("--weights-on", options.weights_on),
    )


def add_random_effects(
    schema: DataSchema, patterns: tuple[str, ...], names: ColumnNames
) -> DataSchema:
    """Return `schema` with the random intercept and the random slopes in `patterns`."""
    first, _, rest = patterns[0].partition(",")
    slopes = names.find_all([*filter(None, [rest]), *patterns[1:]])
    covariates = [column for column, _ in schema.location_covariates]
    if first.strip().lower() != INTERCEPT or not {*slopes} <= {*covariates}:
        raise UsageError(
            f"--random-effects {','.join(patterns)}: give {INTERCEPT}, followed by any covariates "
            "that are in --on."
        )
    return schema._replace(random_effects=(INTERCEPT, *(c for c in covariates if c in slopes)))


def add_levels(schema: DataSchema, table: Table, label_columns: tuple[str, ...]) -> DataSchema:
    """Return `schema` with the levels of each covariate in `label_columns` that holds text."""
    infer_levels = partial(infer_covariate_levels, table, label_columns=label_columns)
    return schema._replace(
        location_covariates=infer_levels(schema.location_covariates),
        weight_covariates=infer_levels(schema.weight_covariates),
    )


def add_designs(spec: ModelSpec, data: Dataset) -> ModelSpec:
    """Return `spec` with its covariates centered and whitened over the rows of `data`."""
    schema = spec.schema
    if schema.subject and schema.weight_covariates:
        _check_constant_by_subject(get_terms(schema.weight_covariates), data)
    return replace(
        spec,
        design=_build_design("--on", COVARIATES, schema.location_covariates, data),
        weight_design=_build_design(
            "--weights-on", WEIGHT_COVARIATES, schema.weight_covariates, data
        ),
    )


def _check_constant_by_subject(terms: tuple[str, ...], data: Dataset) -> None:
    varies = np.any([*data.map_blocks(_find_varying_terms)], 0)
    if varies.any():
        raise EmcliError(
            f"--weights-on: '{terms[varies.argmax()]}' varies within a subject, which has one "
            "component. Give a covariate that is constant for each subject, or move it to --on."
        )


def _find_varying_terms(rows: Rows) -> Array:
    terms, subjects = rows.arrays[WEIGHT_COVARIATES], rows.subjects
    return (terms != subjects.expand(terms[:, subjects.starts])).any(1)


def _build_design(
    flag: str, source: str, covariates: tuple[Covariate, ...], data: Dataset
) -> Design | None:
    if not (terms := get_terms(covariates)):
        return None
    mean = (
        np.sum([*data.map_blocks(partial(_sum_deviations, source, np.zeros(len(terms))))], 0)
        / data.n
    )
    # A second pass corrects the rounding error.
    mean += np.sum([*data.map_blocks(partial(_sum_deviations, source, mean))], 0) / data.n
    covariance = np.sum([*data.map_blocks(partial(_sum_scatter, source, mean))], 0) / data.n
    sd = np.sqrt(np.diag(covariance))
    for term, center, term_sd in zip(terms, mean, sd, strict=True):
        if not np.isfinite(term_sd):
            raise EmcliError(
                f"{flag}: the values of '{term}' are too large to be squared. Check for a stray "
                "value, or give them in other units."
            )
        if term_sd <= MIN_RELATIVE_SD * abs(center):
            raise EmcliError(
                f"{flag}: '{term}' is the same in every fitted row, so its effect cannot be told "
                "from the intercept. Leave that covariate out."
            )
    _check_collinearity(flag, terms, covariance / np.outer(sd, sd))
    return Design(source, terms, mean, covariance)


def _sum_deviations(source: str, center: Array, rows: Rows) -> Array:
    return (rows.arrays[source] - center[:, None]) @ rows.counts


def _sum_scatter(source: str, mean: Array, rows: Rows) -> Array:
    deviations = rows.arrays[source] - mean[:, None]
    return deviations * rows.counts @ deviations.T


def _check_collinearity(flag: str, terms: tuple[str, ...], correlation: Array) -> None:
    """Regress each term on those before it."""
    for j in range(1, len(terms)):
        slopes = np.linalg.solve(correlation[:j, :j], correlation[:j, j])
        if 1 - slopes @ correlation[:j, j] < MIN_RESIDUAL_VARIANCE:
            others = [f"'{terms[i]}'" for i in np.flatnonzero(np.abs(slopes) > 1e-4)]
            raise EmcliError(
                f"{flag}: the covariates are collinear. In the fitted rows, '{terms[j]}' follows "
                f"exactly from {format_list(others)}, so their effects cannot be told apart. "
                "Leave one of them out."
            )
