"""Flatten a component's parameters into labeled scalars, for any distribution."""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations
from typing import Any, NamedTuple

from emcli.distributions.base import BINARY, COEFFICIENTS, COUNTS, LEVELS, MASS_PROBABILITIES
from emcli.report import numbers
from emcli.report.components import (
    Path,
    RecordBlock,
    get_blocks,
    get_fitted_columns,
    get_nested,
    get_scale,
)
from emcli.results.format import Component, FitRecord

type Values = Mapping[str, Any]  # a component, or its errors or sums in the same structure

MAX_COLUMNS_WITH_PAIRS = 5
WEIGHT, SUM_OF_WEIGHTS, POINT_MASS = "weight", "sum r", "point mass"
_COMMON_KEYS = {*Component.__annotations__, SUM_OF_WEIGHTS}
_PROBABILITY_KEYS = (WEIGHT, "p", "probabilities")
_MEAN_KEYS = ("rate", "mean")
MIN_EXPECTED_COUNT = 0.01  # in all rows; a probability or rate that implies less is printed as 0


class Parameter(NamedTuple):
    """One scalar that every parametric component has."""

    name: str
    detail: str  # its column, column pair, level or point mass; may be empty
    path: Path
    is_probability: bool = False
    is_off_diagonal: bool = False
    zero_below: float = 0.0  # a smaller magnitude is only EM converging to 0

    @property
    def label(self) -> str:
        return f"{self.name} {self.detail}".strip()

    def get_value(self, component: Values) -> float | None:
        """Return the value in `component`, or None if absent, as the mean is for noise."""
        try:
            value = get_nested(component, self.path)
        except KeyError:
            return None
        return math.nan if value is None else value

    def format_value(
        self, component: Values, digits: int, scale_source: Values | None = None
    ) -> str:
        """Format the value. A mean gets enough digits to resolve the sd in `scale_source`."""
        value = self.get_value(component)
        if value is None:
            return ""
        value = 0.0 if abs(value) < self.zero_below else value
        if self.is_probability:
            return numbers.format_probability(value, digits)
        return numbers.format_number(value, digits, self._get_resolution(scale_source or component))

    def format_error(self, errors: Values, digits: int) -> str:
        """Format the standard error in `errors`."""
        if (error := self.get_value(errors)) is None:
            return ""
        error = 0.0 if error < self.zero_below else error
        if self.is_probability and error < 10**-digits:
            return numbers.format_probability(error, digits)
        return numbers.format_number(error, digits)

    def _get_resolution(self, component: Values) -> float | None:
        *parent_path, column = self.path
        if parent_path[-1:] != ["mean"] or not isinstance(column, int):
            return None
        return get_scale(get_nested(component, tuple(parent_path[:-1])), column)


WEIGHT_PARAMETER = Parameter(WEIGHT, "", (WEIGHT,), is_probability=True)


def get_parametric_component(components: Sequence[Values]) -> Values:
    """Return the first component that is neither a point mass nor noise."""
    return next((c for c in components if not c.get("point_mass") and len(c) > 1), components[0])


def get_resolution(record: FitRecord, column: int) -> float | None:
    """Return a component's sd in `column`, as the `resolution` for values in data units."""
    sd = None if "log" in record else get_parametric_component(record["components"]).get("sd")
    return sd[column] if sd else None


def drop_incomparable_moments(record: FitRecord, component: Values) -> Values:
    """Drop a point mass's mean and sd if the other components' are on a different scale."""
    if component.get("point_mass") and ("moments" in record or "on" in record):
        return {key: value for key, value in component.items() if key in _COMMON_KEYS}
    return component


def list_parameters(record: FitRecord, component: Values) -> list[Parameter]:
    """Return the weight, then each block's parameters and point masses."""
    if WEIGHT in component:
        parameters = [WEIGHT_PARAMETER]
    else:
        zero_below = numbers.MIN_PROBABILITY
        parameters = [Parameter(SUM_OF_WEIGHTS, "", (SUM_OF_WEIGHTS,), zero_below=zero_below)]
    for block in get_blocks(record):
        parameters += list_block_parameters(record, block, component)
    return parameters


def list_block_parameters(
    record: FitRecord, block: RecordBlock, component: Values
) -> list[Parameter]:
    values = get_nested(component, block.path)
    parameters = [*_flatten_coefficients(block, values), *_flatten_block(record, block, values)]
    masses = record.get("masses", []) if MASS_PROBABILITIES in component else []
    for index, mass in enumerate(masses):
        if mass["column"] in block.columns:
            detail = f"{mass['column']} = {numbers.format_exact(mass['value'])}"
            path, zero_below = (MASS_PROBABILITIES, index), MIN_EXPECTED_COUNT / record["n"]
            parameters.append(Parameter(POINT_MASS, detail, path, True, zero_below=zero_below))
    return parameters


def get_column_label(record: FitRecord, column: str) -> str:
    """Return the label of `column` in parameter names; empty if it is the only column."""
    if column in record.get("log", []):
        return f"log {column}"
    return column if len(get_fitted_columns(record)) > 1 else ""


def _flatten_coefficients(block: RecordBlock, values: Values) -> Iterator[Parameter]:
    """Yield the coefficients, which are nested by column if there are several responses."""
    for name, value in values.get(COEFFICIENTS, {}).items():
        path = (*block.path, COEFFICIENTS, name)
        if isinstance(value, dict):
            yield from (Parameter("coefficient", f"{name}: {t}", (*path, t)) for t in value)
        else:
            yield Parameter("coefficient", name, path)


def _flatten_block(record: FitRecord, block: RecordBlock, values: Values) -> Iterator[Parameter]:
    columns = [get_column_label(record, column) for column in block.columns]
    for name, value in values.items():
        if name in _COMMON_KEYS:
            continue
        path, is_probability = (*block.path, name), name in _PROBABILITY_KEYS
        zero_below = _get_zero_threshold(record, block, name, values)
        if isinstance(value, dict):
            for column, levels in value.items():
                for level in levels:
                    detail = f"{column} = {level}"
                    yield Parameter(
                        name, detail, (*path, column, level), is_probability, zero_below=zero_below
                    )
        elif not isinstance(value, list):
            needs_label = len(columns) == 1 and "blocks" in record
            yield Parameter(
                name, columns[0] if needs_label else "", path, is_probability, zero_below=zero_below
            )
        elif not isinstance(value[0], list):
            for j, column in enumerate(columns):
                yield Parameter(name, column, (*path, j), is_probability, zero_below=zero_below)
        else:
            yield from _flatten_matrix(name, path, columns, with_diagonal="sd" not in values)


def _get_zero_threshold(record: FitRecord, block: RecordBlock, name: str, values: Values) -> float:
    """Return the magnitude below which the parameter `name` is printed as 0."""
    if SUM_OF_WEIGHTS in values:
        return numbers.MIN_PROBABILITY if block.support.is_discrete else 0.0
    # A rate per unit of exposure, like a probability per trial, can be arbitrarily small.
    is_row_mean = block.support is COUNTS and name in _MEAN_KEYS and "exposure" not in record
    is_row_probability = block.support in (LEVELS, BINARY) and name in _PROBABILITY_KEYS
    return MIN_EXPECTED_COUNT / record["n"] if is_row_mean or is_row_probability else 0.0


def _flatten_matrix(
    name: str, path: Path, columns: list[str], with_diagonal: bool
) -> Iterator[Parameter]:
    if with_diagonal:
        for i, column in enumerate(columns):
            yield Parameter(name, column, (*path, i, i))
    if len(columns) <= MAX_COLUMNS_WITH_PAIRS:
        for i, j in combinations(range(len(columns)), 2):
            detail = f"{columns[i]}, {columns[j]}"
            yield Parameter(name, detail, (*path, i, j), is_off_diagonal=True)
