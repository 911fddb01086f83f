"""Matching of a saved schema to the columns of a new table."""

import math
from collections.abc import Collection, Sequence
from functools import partial

import numpy as np

from emcli.data.columns.categorical import build_binary_specs, drop_missing_labels
from emcli.errors import EmcliError
from emcli.io.column_names import ColumnNames
from emcli.io.layout import Layout
from emcli.io.part import Labels, Numbers, Part
from emcli.io.table import RequiredColumns
from emcli.spec.schema import (
    DIMENSIONS,
    POOLED,
    POOLED_NAME,
    TRIAL,
    CensoringSpec,
    ClassColumn,
    ColumnSpec,
    Covariate,
    DataSchema,
)
from emcli.text import escape_cell, format_list


def match_schemas(
    saved: DataSchema, source: str, layout: Layout, replacements: Sequence[str]
) -> list[DataSchema]:
    """Return `saved` with the column names of `layout`: one schema for each pooled column.

    `replacements`, if any, are used instead of the fitted columns.
    """
    names = ColumnNames(layout.names, source)
    find_column = partial(_find_column, names)

    def find_fitted_column(name: str) -> str:
        is_absent = name not in names and escape_cell(name) not in names
        return name if is_absent and saved.covariates else find_column(name)  # covariates suffice

    columns = names.find_all(replacements)
    if not (columns or layout.header) and len(layout.names) == len(saved.column_specs):
        columns = tuple(layout.names)
    elif not columns and saved.combination == POOLED and POOLED_NAME in names:
        columns = (find_column(POOLED_NAME),)
    columns = columns or tuple(map(find_fitted_column, saved.columns))
    schema = match_covariates(saved, names)._replace(
        trials=find_column(saved.trials) if isinstance(saved.trials, str) else saved.trials,
        failures_column=saved.failures_column and find_column(saved.failures_column),
        exposure=saved.exposure and find_column(saved.exposure),
        by=saved.by and ClassColumn(find_column(saved.by.column), saved.by.levels),
    )
    if saved.combination == POOLED:
        unpooled = schema._replace(combination=DIMENSIONS)
        return [
            unpooled._replace(
                column_specs=(saved.column_specs[0]._replace(name=name),),
                censoring=_match_censoring(saved.censoring, {saved.columns[0]: name}, names),
            )
            for name in columns
        ]
    if len(columns) != len(saved.column_specs):
        raise EmcliError(
            f"The fitted columns are {format_list(saved.columns)}. Give as many in -c."
        )
    renamed = dict(zip(saved.columns, columns, strict=True))
    specs = tuple(spec._replace(name=renamed[spec.name]) for spec in saved.column_specs)
    censoring = _match_censoring(saved.censoring, renamed, names)
    return [schema._replace(column_specs=specs, censoring=censoring)]


def _find_column(names: ColumnNames, name: str) -> str:
    return names.find(name if name in names else escape_cell(name), by_position=False)


def match_covariates(saved: DataSchema, names: ColumnNames) -> DataSchema:
    """Match the columns that condition a row: its covariates, its subject and its position."""

    def match_columns(covariates: tuple[Covariate, ...]) -> tuple[Covariate, ...]:
        return tuple(Covariate(_find_column(names, name), levels) for name, levels in covariates)

    return saved._replace(
        subject=saved.subject and _find_column(names, saved.subject),
        order_by=saved.order_by and _find_column(names, saved.order_by),
        location_covariates=match_columns(saved.location_covariates),
        weight_covariates=match_columns(saved.weight_covariates),
    )


def _match_censoring(
    saved: CensoringSpec, renamed: dict[str, str], names: ColumnNames
) -> CensoringSpec:
    """Return `saved` without the indicator, upper bound and limit columns that `names` lacks."""

    def match_limit(end: float | str, unbounded: float) -> float | str:
        if not isinstance(end, str):
            return end
        return names.find(end) if end in names else unbounded

    low, high = saved.interval or ("", None)
    has_upper_bounds = high is not None and high in names and names.find(high) != renamed.get(low)
    indicators = tuple(
        indicator._replace(column=names.find(indicator.column))
        for indicator in saved.indicators
        if indicator.column in names
    )
    return CensoringSpec(
        tuple(renamed[name] for name in saved.columns if name in renamed),
        {renamed[name]: gap for name, gap in saved.class_gaps.items() if name in renamed},
        (renamed[low], names.find(high)) if high and has_upper_bounds else None,
        indicators,
        saved.bin_width,
        saved.limits
        and (match_limit(saved.limits[0], -math.inf), match_limit(saved.limits[1], math.inf)),
    )


def infer_success_labels(
    schema: DataSchema, part: Part, success_label: str | None, source: str
) -> DataSchema:
    """Return `schema` with success labels inferred from `part`, where the saved ones fail."""
    unresolved = {}
    for spec in schema.column_specs:
        if spec.kind == TRIAL:
            counts = drop_missing_labels(part.labels[spec.name].count_levels(), schema.na_values)
            if success_label or not spec.heads or not all(map(spec.parse_trials, counts)):
                unresolved[spec.name] = counts
    inferred = {spec.name: spec for spec in build_binary_specs(unresolved, success_label, source)}

    def update_labels(spec: ColumnSpec) -> ColumnSpec:
        new = inferred.get(spec.name, spec)
        return spec._replace(heads=new.heads, tails=new.tails) if new.heads else spec

    return schema._replace(column_specs=tuple(map(update_labels, schema.column_specs)))


def collect_schema_columns(
    schemas: Collection[DataSchema], absent: Collection[str]
) -> RequiredColumns:
    """Return the columns that `schemas` read, except those in `absent`."""
    numbers = [name for schema in schemas for name in schema.list_numeric_columns()]
    labels = [name for schema in schemas for name in schema.list_label_columns()]
    return RequiredColumns(
        tuple(name for name in numbers if name not in absent),
        tuple(name for name in labels if name not in absent),
    )


def add_missing_columns(part: Part, absent: Collection[str]) -> Part:
    """Return `part` with an all-missing column for each name in `absent`."""
    if not absent:
        return part
    missing_numbers = dict.fromkeys(absent, Numbers(np.full(part.size, np.nan)))
    missing_labels = dict.fromkeys(absent, Labels(np.zeros(part.size, np.intp), [""]))
    return part._replace(
        numbers=part.numbers | missing_numbers, labels=part.labels | missing_labels
    )
