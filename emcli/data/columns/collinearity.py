"""Detection of columns that are linear in earlier ones, which makes the covariance singular."""

from collections.abc import Sequence
from functools import cache, partial
from itertools import compress
from typing import NamedTuple

import numpy as np

from emcli.io.part import Part
from emcli.io.table import Table
from emcli.rows import Array

SAMPLE_SIZE = 2000  # rows in which dependencies are found; all rows then confirm them
MAX_COMPARED_COLUMNS = 400
FLOAT64_TOLERANCE, FLOAT32_TOLERANCE = 1e-13, 2e-7  # many programs store single precision
# A column whose residuals exceed both of these has information that its sources lack:
MAX_RESIDUAL_UNITS = 5  # units of its last digit
MAX_RELATIVE_RESIDUAL = 1e-3  # of its interquartile range
MAX_RELATIVE_UNIT = 0.05  # of the IQR; a coarser unit is due to an outlier, not to rounding
MAX_ROUNDED_SOURCES = 8  # with more, a smooth series such as a spectrum also fits within rounding


class LinearDependency(NamedTuple):
    """column = means[-1] + slopes . (predictors - means[:-1]), to within `tolerance`."""

    column: str
    sources: list[str]  # the predictors with a non-negligible effect
    predictors: list[str]
    slopes: Array
    means: Array
    tolerance: float


class Precision(NamedTuple):
    """The numerical precision of d columns. Each field has shape (d,)."""

    float_error: Array
    finest_unit: Array  # the smallest last digit: 0.001 for 0.123 and 45.6
    coarsest_unit: Array  # the largest value's last digit: 0.1 there, with 3 significant digits
    iqr: Array  # the interquartile range of the distinct values


def find_linear_dependencies(
    table: Table, names: Sequence[str], allow_rounding: bool
) -> list[LinearDependency]:
    """Return the exact dependencies among `names`, or with `allow_rounding` the rounded ones."""
    if not 1 < len(names) <= MAX_COMPARED_COLUMNS:
        return []
    rows_per_part = SAMPLE_SIZE // len(table.parts) + 2
    x = np.concatenate(list(table.map(partial(_sample_complete_rows, names, rows_per_part))), 1)
    dependencies = _find_sample_dependencies(x, names, allow_rounding)
    if not dependencies:
        return []
    are_confirmed = np.all(list(table.map(partial(_check_dependencies, dependencies))), 0)
    return list(compress(dependencies, are_confirmed))


def _sample_complete_rows(names: Sequence[str], max_rows: int, part: Part) -> Array:
    x = np.array([part.get_values(name)[:: part.size // (4 * max_rows) + 1] for name in names])
    complete = x[:, ~np.isnan(x).any(0)]
    return complete[:, :: complete.shape[1] // max_rows + 1]


def _find_sample_dependencies(
    x: Array, names: Sequence[str], allow_rounding: bool
) -> list[LinearDependency]:
    """Apply Gram-Schmidt to `x` (d, n). A covariance matrix would lose half the digits."""
    if x.shape[1] < 4:
        return []
    means = x.mean(1)
    centered = x - means[:, None]
    retained: list[int] = []
    orthonormal = np.empty(x.shape)  # one row for each independent column
    dependencies = []
    get_precision = cache(partial(_estimate_precision, x, allow_rounding))  # rarely needed
    for j, column in enumerate(centered):
        basis = orthonormal[: len(retained)]
        residual = column - basis.T @ (basis @ column)
        residual -= basis.T @ (basis @ residual)
        if retained and residual @ residual < 1e-3 * (column @ column):
            scales = np.abs(centered[retained]).max(1)
            effects = np.linalg.lstsq(centered[retained].T / scales, column)[0]
            sources = np.compress(np.abs(effects) > 1e-2 * np.abs(effects).max(), retained)
            slopes = effects / scales
            is_source = np.isin(retained, sources)
            tolerance = _compute_tolerance(get_precision(), j, retained, slopes, is_source)
            if np.abs(residual).max() <= tolerance:
                named = [names[i] for i in sources], [names[i] for i in retained]
                dependencies.append(
                    LinearDependency(names[j], *named, slopes, means[[*retained, j]], tolerance)
                )
                continue
        # With nearly as many predictors as rows, any column would fit.
        if residual.any() and len(retained) < x.shape[1] // 2:
            orthonormal[len(retained)] = residual / np.linalg.norm(residual)
            retained.append(j)
    return dependencies


def _compute_tolerance(
    precision: Precision, column: int, predictors: list[int], slopes: Array, is_source: Array
) -> float:
    """Return the largest residual of `column` that floating point and rounding explain."""

    def propagate_errors(errors: Array) -> float:
        return float(np.abs(slopes) @ errors[predictors])

    float_error, finest, coarsest, iqr = precision
    error = float_error[column] + propagate_errors(float_error)
    # A copy in the same units and to the same digit needs no rounding.
    source_count, source_slopes = is_source.sum(), np.abs(slopes[is_source])
    has_same_unit = np.isclose(propagate_errors(finest), finest[column], rtol=0.02)
    is_same_scale = source_count == 1 and has_same_unit
    is_sum = np.allclose(source_slopes, np.median(source_slopes), rtol=0.25, atol=0)
    if not is_same_scale and (source_count <= MAX_ROUNDED_SOURCES or is_sum):
        max_error = max(MAX_RESIDUAL_UNITS * coarsest[column], MAX_RELATIVE_RESIDUAL * iqr[column])
        error += min((coarsest[column] + propagate_errors(coarsest)) / 2, max_error)
    return 1.2 * error


def _estimate_precision(x: Array, allow_rounding: bool) -> Precision:
    is_single = allow_rounding & _may_be_single_precision(x)
    float_error = np.where(is_single, FLOAT32_TOLERANCE, FLOAT64_TOLERANCE) * np.abs(x).max(1)
    lower, upper = np.array([np.quantile(np.unique(values), [0.25, 0.75]) for values in x]).T
    iqr = upper - lower
    finest = np.array([*map(_find_decimal_unit, x, float_error, strict=True)])

    # Formats such as %.6g write every mantissa to the same digit.
    mantissas = x / _floor_power_of_ten(x)
    mantissa_unit = np.array([_find_decimal_unit(row, 10 * FLOAT64_TOLERANCE) for row in mantissas])
    coarsest = mantissa_unit * _floor_power_of_ten(np.abs(x).max(1))
    is_rounding = (coarsest > finest) & (coarsest < MAX_RELATIVE_UNIT * iqr)
    coarsest = np.where(is_rounding, coarsest, finest)
    return Precision(float_error, finest * allow_rounding, coarsest * allow_rounding, iqr)


def _floor_power_of_ten(x: Array) -> Array:
    """Return the power of ten of each leading digit: 100 for 345, and 1 for 0."""
    magnitude = np.where(x == 0, 1, np.abs(x))
    return 10 ** np.floor(np.log10(magnitude))


def _may_be_single_precision(x: Array) -> Array:
    """Return (d,): whether all values have at most 8 digits, or equal a float32."""
    eight_digits = 1e7 * x / _floor_power_of_ten(x)
    is_short = np.abs(eight_digits - eight_digits.round()) < 1e-6
    is_float32 = np.abs(x - x.astype(np.float32)) <= 6e-9 * np.abs(x)
    return (is_short | is_float32).all(1)


def _find_decimal_unit(values: Array, error: float) -> float:
    """Return the largest power of ten that divides all `values`, to within `error`."""
    unit = 10 ** np.ceil(np.log10(np.abs(values).max() or 1))
    while (np.abs(values - np.round(values / unit) * unit) > error).any() and unit > error:
        unit /= 10
    return float(unit)


def _check_dependencies(dependencies: list[LinearDependency], part: Part) -> list[bool]:
    def is_satisfied(dependency: LinearDependency) -> bool:
        x = np.array(
            [part.get_values(name) for name in (*dependency.predictors, dependency.column)]
        )
        error = np.r_[dependency.slopes, -1] @ (x - dependency.means[:, None])
        return not (np.abs(error) > 2 * dependency.tolerance).any()

    return [is_satisfied(dependency) for dependency in dependencies]
