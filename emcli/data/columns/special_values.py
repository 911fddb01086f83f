"""Log transforms, point masses and missing-value sentinels of numeric columns."""

import re
from functools import partial

import numpy as np

from emcli.data.columns.profile import MAX_DISCRETE_VALUES, ColumnProfile
from emcli.errors import UsageError
from emcli.io.column_names import ColumnNames
from emcli.io.locations import ParseError, find_first_error
from emcli.io.part import Part
from emcli.io.table import Table
from emcli.spec.options import FitOptions
from emcli.spec.schema import NUMBER, POOLED, ColumnSpec, DataSchema
from emcli.spec.values import GivenMasses
from emcli.text import format_list

MIN_MASS_ROWS = 3  # fewer rows outside the support are more likely errors


def apply_special_values(
    table: Table,
    schema: DataSchema,
    profiles: dict[str, ColumnProfile],
    logged: tuple[str, ...],
    options: FitOptions,
) -> DataSchema:
    """Return `schema` with --log, --masses, and the point masses that the values require."""
    is_saved = bool(options.start.init)
    given = _resolve_point_masses(table, schema, options.model.masses or (), is_saved)
    numbers = [spec.name for spec in schema.column_specs if spec.kind == NUMBER]
    for flag, names in (("--log", logged), ("--masses", given)):
        if unfitted := [name for name in names if name not in numbers]:
            raise UsageError(
                f"{flag} names {format_list(unfitted)}, which is not fitted as numbers. "
                "Check -c and --dist."
            )
    if schema.combination == POOLED and logged:
        logged = schema.columns

    def complete_spec(spec: ColumnSpec) -> ColumnSpec:
        if spec.kind != NUMBER:
            return spec
        name, profile = spec.name, profiles[spec.name]
        spec = spec._replace(is_logged=name in logged, masses=given.get(name, ()))
        detect_masses = options.detects_masses
        detected = _detect_boundary_masses(table, schema, spec, profile) if detect_masses else ()
        if not options.reading.keep_rows:
            may_be_mass = detect_masses and name not in schema.censoring.columns
            detected += _detect_sentinel_mass(table, schema, spec, profile, may_be_mass)
        return spec._replace(masses=(*spec.masses, *detected))

    specs = tuple(map(complete_spec, schema.column_specs))
    if schema.combination == POOLED:  # one sample has one set of point masses
        masses = tuple(dict.fromkeys(value for spec in specs for value in spec.masses))
        specs = tuple(spec._replace(masses=masses) for spec in specs)
    return schema._replace(column_specs=specs)


def _resolve_point_masses(
    table: Table, schema: DataSchema, masses: GivenMasses, is_saved: bool
) -> dict[str, tuple[float, ...]]:
    """Return `masses` by column. Unless `is_saved`, each must occur in the table."""
    names, by_column = ColumnNames(table.layout.names, table.name), dict[str, tuple[float, ...]]()
    numbers = tuple(spec.name for spec in schema.column_specs if spec.kind == NUMBER)
    for pattern, value in masses:
        columns = numbers if pattern is None else names.find_all([pattern])
        # A non-numeric column is kept, so that the caller rejects it by name.
        matching = [
            name
            for name in columns
            if is_saved or name not in numbers or _count_value(table, None, name, value)
        ]
        if not matching:
            where = format_list(columns) or "a numeric column"
            raise UsageError(f"--masses {value:.15g}: no row has that value in {where}.")
        for name in matching:
            if value not in by_column.setdefault(name, ()):
                by_column[name] += (value,)
    return by_column


def _detect_boundary_masses(
    table: Table, schema: DataSchema, spec: ColumnSpec, profile: ColumnProfile
) -> tuple[float, ...]:
    """Return the excluded boundaries of the support that several rows have, as 0 for gamma."""
    boundaries = [end for end in spec.support.open_ends if end in (profile.low, profile.high)]
    count = partial(_count_value, table, schema.frequencies, spec.name)
    return tuple(end for end in boundaries if count(end) >= MIN_MASS_ROWS)


def _detect_sentinel_mass(
    table: Table, schema: DataSchema, spec: ColumnSpec, profile: ColumnProfile, detect_masses: bool
) -> tuple[float, ...]:
    """Return a sentinel such as -999 as a point mass if it can be one, or else raise."""
    detected = find_undeclared_sentinel(table, spec.name, profile)
    if not detected or detected[0] in spec.masses:
        return ()
    sentinel, error = detected
    is_univariate_continuous = len(schema.dimensions) == 1 and not spec.support.is_discrete
    has_enough_rows = (
        error.occurrences >= MIN_MASS_ROWS and len(profile.values) > MAX_DISCRETE_VALUES
    )
    if not (detect_masses and is_univariate_continuous and has_enough_rows):
        table.read_state.locator.raise_first_error([error])
    return (sentinel,)


def _count_value(table: Table, weights: str | None, column: str, value: float) -> float:
    return sum(table.map(partial(_count_value_in_part, weights, column, value)))


def _count_value_in_part(weights: str | None, column: str, value: float, part: Part) -> float:
    has_value = part.get_values(column) == value
    return float(np.nansum(part.get_values(weights)[has_value]) if weights else has_value.sum())


_SENTINEL = re.compile(r"-?9{2,}(\.9+)?|-?9{2,}[78]|-8{3,}|-7{3,}|-32768|-9")
ADJACENT_SENTINEL_COUNT = 3
MIN_SENTINEL_DISTANCE = 2  # times the range of the other values


def find_undeclared_sentinel(
    table: Table, name: str, profile: ColumnProfile
) -> tuple[float, ParseError] | None:
    """Return the minimum or maximum of column `name` and its error, if it is a sentinel."""
    sentinels = [end for end in (profile.low, profile.high) if _SENTINEL.fullmatch(f"{end:.15g}")]
    if not sentinels:
        return None
    ranges, errors = zip(*table.map(partial(_locate_sentinels, name, sentinels)), strict=True)
    low, high = min(low for low, _ in ranges), max(high for _, high in ranges)
    for sentinel, part_errors in zip(sentinels, zip(*errors, strict=True), strict=True):
        error = find_first_error(part_errors)
        is_distant = max(low - sentinel, sentinel - high) > MIN_SENTINEL_DISTANCE * (high - low) > 0
        is_only_negative = sentinel <= -99 and 0 <= low < high
        is_large = sentinel <= -99 or sentinel >= 999
        if error and (is_distant or is_only_negative) and (error.occurrences > 1 or is_large):
            return sentinel, error
    return None


def _locate_sentinels(
    name: str, sentinels: list[float], part: Part
) -> tuple[tuple[float, float], list[ParseError | None]]:
    """Return the range of the other values, and an error for each of `sentinels` that occurs."""
    values = part.get_values(name)
    # Surveys distinguish reasons for nonresponse by codes such as -999, -998 and -997.
    adjacent = [x - np.sign(x) * step for x in sentinels for step in range(ADJACENT_SENTINEL_COUNT)]
    others = values[np.isfinite(values) & ~np.isin(values, adjacent)]

    def build_error(sentinel: float) -> ParseError | None:
        locations = part.row_ids[values == sentinel]
        if not locations.size:
            return None
        problem = f"{sentinel:.15g} is far from all other values, and may be a missing-value code"
        remedy = f"If so, pass --na-value={sentinel:.15g}. If it is valid, pass --keep-rows."
        return ParseError("sentinel", int(locations[0]), name, problem, remedy, len(locations))

    return (others.min(initial=np.inf), others.max(initial=-np.inf)), [*map(build_error, sentinels)]
