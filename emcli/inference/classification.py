"""Summaries of the posterior classification: decision boundaries and component profiles."""

from collections.abc import Hashable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from emcli.distributions.base import LEVELS
from emcli.distributions.parameters import (
    Params,
    Stats,
    concatenate_batches,
    select_members,
    sum_stats,
)
from emcli.em.estep import EStep
from emcli.em.marginal import Marginal
from emcli.inference.batches import get_batch_key, map_by_key
from emcli.rows import PROFILED, Array, Rows
from emcli.selection.result import FitResult

MAX_REFINEMENTS = 6  # each splits an interval at FRACTIONS of its width
FRACTIONS = np.linspace(0, 1, 257)
GRID_FRACTIONS, GRID_SDS = np.linspace(0, 1, 512), np.linspace(-3, 3, 13)
# Across a smaller change in the log-odds, linear interpolation errs by about its square.
MAX_INTERPOLATED_CHANGE = 1e-3


class Boundary(NamedTuple):
    value: float
    below: int  # the most probable component on each side
    above: int


def find_decision_boundaries(results: Sequence[FitResult]) -> list[list[Boundary]]:
    """Return each fit's boundaries, ascending; none unless its posterior depends on x alone."""

    def get_key(result: FitResult) -> Hashable:
        if not (conditions := _get_conditions(result)):
            return None
        return get_batch_key(result), *(values.tobytes() for values in conditions.arrays.values())

    return map_by_key(_find_boundaries_in_batch, results, get_key)


def _get_conditions(result: FitResult) -> Rows | None:
    """Return one row with the trials or exposure of all rows, or None if there is no boundary."""
    distribution, spec = result.model.distribution, result.plan.spec
    family = distribution.blocks[0].distribution
    is_conditional = spec.has_covariates or spec.schema.has_units
    if distribution.d > 1 or result.k < 2 or family.support is LEVELS or is_conditional:
        return None
    rows = result.sampler.get_sample().rows
    arrays = {name: rows.arrays[name] for name in family.array_names if name in rows.arrays}
    if any(np.ptp(values) for values in arrays.values()):
        return None
    return Rows(rows.x[:, :1], arrays={name: values[:1] for name, values in arrays.items()})


def _find_boundaries_in_batch(results: list[FitResult]) -> list[list[Boundary]]:
    boundaries: list[list[Boundary]] = [[] for _ in results]
    if not (conditions := _get_conditions(results[0])):
        return boundaries
    model, params = results[0].model, concatenate_batches([result.params for result in results])
    marginal = Marginal(model, params, like=conditions)
    grid = _build_grids(results, params, [*marginal.masses])
    labels = marginal.compute_log_joint(grid).argmax(1)
    owners, changes = (labels[:, 1:] != labels[:, :-1]).nonzero()
    before, after = labels[owners, changes], labels[owners, changes + 1]
    below, above = grid[owners, changes], grid[owners, changes + 1]
    fractions, active = np.full(len(owners), 0.5), np.arange(len(owners))
    for _ in range(MAX_REFINEMENTS):
        if not active.size:
            break
        points = np.outer(below[active], 1 - FRACTIONS) + np.outer(above[active], FRACTIONS)
        points = points.round() if marginal.is_discrete else points
        joint = Marginal(
            model, select_members(params, owners[active]), like=conditions
        ).compute_log_joint(points)
        indices = np.arange(len(active))
        changed = (joint.argmax(1) != before[active, None])[:, 1:].argmax(1) + 1
        below[active], above[active] = points[indices, changed - 1], points[indices, changed]
        log_odds = joint[indices, before[active]] - joint[indices, after[active]]
        excess = log_odds[indices, changed - 1]
        change = excess - log_odds[indices, changed]
        is_linear = (excess < change) & (change < MAX_INTERPOLATED_CHANGE)
        is_linear &= not marginal.is_discrete
        fractions[active[is_linear]] = (excess / change)[is_linear]
        active = active[~is_linear]
    values = below + fractions * (above - below)
    found = map(Boundary, values.tolist(), before.tolist(), after.tolist(), strict=True)
    for owner, boundary in zip(owners.tolist(), found, strict=True):
        boundaries[owner].append(boundary)
    return boundaries


def _build_grids(results: list[FitResult], params: Params, masses: list[float]) -> Array:
    """Return grids (b, m) over each fit's values, and denser within 3 sds of each component.

    A point that is out of range, or is one of `masses`, is replaced by a copy of the largest.
    """
    distribution = results[0].model.distribution
    columns = [result.sampler.get_sample().rows.x[0] for result in results]
    low, high = np.array([(x.min(), x.max()) for x in columns]).T[..., None]
    mean, variance = distribution.compute_moments(params)
    component_points = (mean + np.sqrt(variance) * GRID_SDS).reshape(len(results), -1)
    is_inside = (component_points > low) & (component_points < high)
    uniform = low * (1 - GRID_FRACTIONS) + high * GRID_FRACTIONS
    grid = np.hstack([uniform, np.where(is_inside, component_points, high)])
    grid = grid.round() if distribution.is_discrete else grid
    for mass in masses:
        grid[grid == mass] = np.nan
    return np.fmin(np.sort(grid), np.fmax.reduce(grid, 1, keepdims=True))


def compute_profiles(result: FitResult, n_levels: Sequence[int]) -> list[Array]:
    """Return responsibility-weighted means or level proportions for each profiled column.

    Each array is (components + 1, levels or 1), and its last row is for the whole sample.
    `n_levels` is 0 for a numeric column.
    """
    step = EStep(result.model, result.params).bind(result.data)
    sums = sum_stats(result.data.map_blocks(partial(_sum_block, step, tuple(n_levels))))
    return [sums[f"{j}"] / sums[f"rows {j}"][:, None] for j in range(len(n_levels))]


def _sum_block(step: EStep, n_levels: tuple[int, ...], block: Rows) -> Stats:
    def sum_tile(tile: Rows, resp: Array) -> Stats:
        weights = np.vstack([resp, np.ones(tile.size)]) * tile.counts
        sums: Stats = {}
        for j, (values, levels) in enumerate(zip(tile.arrays[PROFILED], n_levels, strict=True)):
            terms = (
                values[:, None] == np.arange(levels) if levels else np.nan_to_num(values)[:, None]
            )
            sums |= {f"{j}": weights @ terms, f"rows {j}": weights @ ~np.isnan(values)}
        return sums

    return sum_stats(sum_tile(tile, resp[0]) for tile, resp, _ in step.iter_posteriors(block))
