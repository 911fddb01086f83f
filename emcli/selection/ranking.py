"""--dist all: fits each family and ranks them. A probability is never ranked with a density."""

from dataclasses import replace
from functools import partial

import numpy as np

from emcli.distributions import REGISTRY, get_family, takes_trials
from emcli.distributions.base import BINARY, COUNTS, DistributionFamily, Support
from emcli.distributions.capabilities import HasFiniteOutcomes, HasLocation
from emcli.em.dataset import Dataset, compute_ranges
from emcli.errors import EmcliError, Progress
from emcli.rows import EXPOSURE, LOWER, UPPER, Rows
from emcli.selection.families import LARGEST_SMALL_COUNT
from emcli.selection.fit import select_model
from emcli.selection.plan import Plan
from emcli.selection.point_masses import detect_point_masses
from emcli.selection.result import FitResult
from emcli.selection.search.sampling import draw_pool
from emcli.spec.model import ModelSpec


def rank_families(plan: Plan, data: Dataset, progress: Progress) -> list[FitResult]:
    """Fit each comparable family, best first. That of `plan` is the data's default one."""
    pool = draw_pool(data, len(plan.spec.columns), plan.seed)
    default = get_family(plan.spec.blocks[0].family)
    is_discrete = default.support.is_discrete or EXPOSURE in pool.rows.arrays or _are_counts(data)
    # All must have the same point masses, or their likelihoods could not be compared.
    plan = plan._replace(detects_masses=plan.detects_masses and not is_discrete)
    plan = detect_point_masses(plan, pool)._replace(detects_masses=False)

    results: list[FitResult] = []
    errors: list[EmcliError] = []
    for name in REGISTRY:
        if not _is_comparable(get_family(name), plan.spec, is_discrete, data):
            continue
        spec = plan.spec.replace_columns(
            column._replace(distribution=name) for column in plan.spec.column_specs
        )
        structures = plan.structures if spec.has_structure else ("full",)
        if replace(spec, covariance=structures[-1]).find_dependent_columns():
            continue
        try:
            rival = plan._replace(spec=spec, structures=structures)
            results.append(select_model(rival, data, progress))
        except EmcliError as error:
            errors.append(error)
    if not results:
        raise errors[0]
    return sorted(results, key=lambda result: result.score)


def _is_comparable(
    family: type[DistributionFamily], spec: ModelSpec, is_discrete: bool, data: Dataset
) -> bool:
    """Whether `family` can be fitted to `data`, and compared with the default family in `spec`."""
    default = get_family(spec.blocks[0].family)
    if issubclass(family, HasFiniteOutcomes) and family is not default:  # those must be declared
        if takes_trials(family.name):
            return takes_trials(default.name) and spec.trials > 1
        is_binary = family.support is BINARY and not default.array_names
        return is_binary and _is_data_within(BINARY, spec, data)
    if spec.design and not issubclass(family, HasLocation):
        return False
    if spec.schema.exposure and EXPOSURE not in family.array_names:
        return False
    return family.support.is_discrete == is_discrete and _is_data_within(family.support, spec, data)


def _are_counts(data: Dataset) -> bool:
    """Integers are counts if they are small or reach 0, and rounded measurements otherwise."""
    low, high = compute_ranges(data)
    are_integers = all(data.map_blocks(partial(_is_within, COUNTS, ())))
    has_values = any(data.map_blocks(_has_exact_values))
    is_small = bool(low.max() == 0 or high.max() <= LARGEST_SMALL_COUNT)
    return are_integers and has_values and is_small


def _has_exact_values(rows: Rows) -> bool:
    return not np.isnan(rows.get_exact_values()).all()


def _is_data_within(support: Support, spec: ModelSpec, data: Dataset) -> bool:
    masses = tuple(column.masses for column in spec.column_specs)
    return all(data.map_blocks(partial(_is_within, support, masses)))


def _is_within(support: Support, masses: tuple[tuple[float, ...], ...], rows: Rows) -> bool:
    """Whether every cell is in `support`, or is one of its column's point `masses`."""
    is_allowed = support.contains(rows.x) | np.isnan(rows.x)
    if LOWER in rows.arrays:
        lower, upper = rows.arrays[LOWER], rows.arrays[UPPER]
        is_allowed = np.where(np.isnan(lower), is_allowed, support.overlaps(lower, upper))
    for index, values in enumerate(masses):
        is_allowed[index] |= np.isin(rows.x[index], values)
    return bool(is_allowed.all())
