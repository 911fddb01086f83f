"""Detects point masses: values such as zeros and caps, repeated for a reason other than rounding.

Rounding and heaping repeat nearby values about as often. A point mass is a peak among them.
"""

from functools import partial

import numpy as np

from emcli.distributions.capabilities import HasCovarianceStructure
from emcli.rows import Array, count_values
from emcli.selection.plan import Plan
from emcli.selection.search.sampling import WeightedRows
from emcli.spec.model import ModelSpec
from emcli.spec.schema import ColumnSpec

MIN_ROWS, MIN_PROPORTION = 10, 0.02
MIN_ISOLATED_ROWS = 3  # of a value that is further from the others than their range
NEIGHBORHOOD_SDS = 2.0  # of the other values
MIN_RATIO_TO_NEIGHBORHOOD = 2.5  # to the count of any value in it
MIN_RATIO_TO_ADJACENT = 10.0  # to the smaller of the two adjacent counts; less is a rounded mode
MIN_OTHER_VALUES = 4
MIN_COLUMNS_FOR_SIMPLER = 4  # with point masses


def detect_point_masses(plan: Plan, pool: WeightedRows) -> Plan:
    """Return `plan` with the given point masses that occur in `pool`, and any detected ones."""
    columns = dict(zip(plan.spec.columns, plan.spec.column_specs, strict=True))
    detect = partial(_detect_in_column, plan, pool)
    exact = pool._replace(rows=pool.rows.with_values(pool.rows.get_exact_values()))
    detected = exact.map_columns(lambda name, x: detect(columns[name], x), plan.spec.columns)
    return _replace_spec(plan, plan.spec.replace_columns(detected))


def add_masses_for_ties(plan: Plan, pool: WeightedRows, name: str | None) -> Plan | None:
    """Make every frequent value of the column `name` a point mass. None if that adds none."""
    if name is None:
        return None
    index = plan.spec.columns.index(name)
    known = plan.spec.column_specs[index].masses
    masses = find_frequent_values(
        pool.rows.get_exact_values()[index], pool, known, requires_peak=False
    )
    spec = plan.spec.map_columns(lambda c: c._replace(masses=masses) if c.name == name else c)
    return None if masses == known else _replace_spec(plan, spec)


def _replace_spec(plan: Plan, spec: ModelSpec) -> Plan:
    plan = plan._replace(spec=spec)
    if plan.has_default_structures and plan.structures == ("full",):
        return plan._replace(structures=_get_default_structures(spec), tries_every_structure=True)
    return plan


def _get_default_structures(spec: ModelSpec) -> tuple[str, ...]:
    """Return the structures for a given k: full, and simpler ones beside many point masses.

    Few rows then have all their values, and the correlations may have no maximum.
    """
    with_masses = {mass.column for mass in spec.masses} & {
        *spec.find_columns(HasCovarianceStructure)
    }
    return ("full", "tied", "diag") if len(with_masses) >= MIN_COLUMNS_FOR_SIMPLER else ("full",)


def _detect_in_column(plan: Plan, pool: WeightedRows, column: ColumnSpec, x: Array) -> ColumnSpec:
    masses = tuple(value for value in column.masses if plan.start or (x == value).any())
    if plan.detects_masses and not column.support.is_discrete:
        masses = find_frequent_values(x, pool, masses)
        if plan.spec.has_mass_components and plan.ks:  # where each point mass counts in k
            masses = masses[: max(plan.ks[-1] - 1, len(column.masses))]
    return column._replace(masses=masses)


def find_frequent_values(
    x: Array, pool: WeightedRows, known: tuple[float, ...], requires_peak: bool = True
) -> tuple[float, ...]:
    """Return the `known` point masses of the values `x` (m,), then others by falling frequency."""
    values, row_counts = count_values(x, pool.raw_counts / pool.unit_weight)
    if row_counts.max(initial=0).round() < MIN_ISOLATED_ROWS:
        return known
    counts = (
        row_counts if pool.is_whole else count_values(x, pool.rows.counts / pool.unit_weight)[1]
    )
    is_frequent = (row_counts.round() >= MIN_ROWS) & (counts >= MIN_PROPORTION * counts.sum())
    if len(values) > MIN_OTHER_VALUES:
        is_frequent |= (row_counts.round() >= MIN_ISOLATED_ROWS) & _is_isolated(values, counts)

    masses, is_ordinary = known, ~np.isin(values, known)
    for i in sorted(np.flatnonzero(is_frequent & is_ordinary), key=lambda i: -counts[i]):
        is_other = is_ordinary & (values != values[i])
        if is_other.sum() < MIN_OTHER_VALUES:
            break
        offsets = values[is_other] - values[i]
        if not requires_peak or _is_frequency_peak(counts[i], offsets, counts[is_other]):
            masses += (values[i].item(),)
            is_ordinary = is_other
    return masses


def _is_isolated(values: Array, counts: Array) -> Array:
    """Whether each value is further from all others than the middle 90% of the rows are wide."""
    low, high = values[np.searchsorted(np.cumsum(counts), np.array([0.05, 0.95]) * counts.sum())]
    gaps = np.diff(values, prepend=-np.inf, append=np.inf)
    return np.minimum(gaps[1:], gaps[:-1]) > high - low


def _is_frequency_peak(count: float, offsets: Array, counts: Array) -> bool:
    """Whether `count` far exceeds the `counts` of the values at ascending `offsets` from it."""
    mean = np.average(offsets, weights=counts)
    sd = np.sqrt(np.average((offsets - mean) ** 2, weights=counts))
    is_nearby = np.abs(offsets) <= NEIGHBORHOOD_SDS * sd
    above = np.searchsorted(offsets, 0)
    is_extreme = above in (0, len(offsets))
    adjacent = 0 if is_extreme else (counts * is_nearby)[above - 1 : above + 1].min()
    nearby = counts[is_nearby].max(initial=0)
    lower_bound = count - 2 * np.sqrt(count)  # two Poisson sds
    return bool(
        lower_bound >= max(MIN_RATIO_TO_NEIGHBORHOOD * nearby, MIN_RATIO_TO_ADJACENT * adjacent)
    )
