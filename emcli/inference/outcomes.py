"""Distal outcomes by the BCH method (Bolck, Croon and Hagenaars, 2004; Vermunt, 2010).

Comparing assigned components attenuates their differences. Weighting each row by the inverse of the
matrix of classification errors undoes that, and the outcome has no effect on the fit.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
lazy from scipy.special import chdtrc

from emcli.distributions.parameters import Stats, sum_stats
from emcli.em.estep import EStep
from emcli.em.evaluation import assign_components
from emcli.errors import EmcliError
from emcli.rows import OUTCOMES, Array, Rows
from emcli.selection.result import FitResult
from emcli.spec.schema import ColumnSpec


class DistalOutcome(NamedTuple):
    column: ColumnSpec
    means: Array  # (k, levels or 1), in the report's order
    se: Array
    statistic: float  # Wald's, for equal means
    df: int
    p_value: float


def compute_distal_outcomes(result: FitResult) -> list[DistalOutcome]:
    specs, assigned = result.plan.spec.schema.outcomes, result.assessment.assigned
    if unused := [index for index in result.order if not assigned[index]]:
        raise EmcliError(
            f"--outcome: component {result.get_label(unused[0])} is the most probable for no row, "
            "so classification errors cannot be corrected. Try a smaller -k."
        )
    if len(result.order) < 2:
        raise EmcliError("--outcome compares components, and the fit has one. Give a larger -k.")
    # Sums are about one value of each outcome, which avoids cancellation.
    origins = np.nan_to_num(np.fmax.reduce(result.sampler.pool.rows.arrays[OUTCOMES], 1))
    origins *= [not spec.levels for spec in specs]
    step = EStep(result.model, result.params)
    sums = sum_stats(result.data.map_blocks(partial(_sum_block, step, specs, origins)))

    # errors[t, s] = P(assigned to s | in t). Row s of its inverse holds the weights of those rows.
    errors = sums["classification"] / sums["classification"].sum(1, keepdims=True)
    weights = np.linalg.pinv(errors)[:, result.order]
    return [
        _compare_means(spec, origins[j], weights, sums[f"first {j}"], sums[f"second {j}"])
        for j, spec in enumerate(specs)
    ]


def _sum_block(step: EStep, specs: Sequence[ColumnSpec], origins: Array, rows: Rows) -> Stats:
    """Sum v = (1, y) and v v' by assigned component, with weights w and w^2."""

    def sum_tile(tile: Rows, resp: Array) -> Stats:
        is_assigned = assign_components(resp)[0] == np.arange(len(resp))[:, None]
        weights = is_assigned * tile.counts
        sums = {"classification": resp @ weights.T}
        for j, (spec, values) in enumerate(zip(specs, tile.arrays[OUTCOMES], strict=True)):
            y = (
                values == np.arange(len(spec.levels))[:, None]
                if spec.levels
                else values - origins[j]
            )
            terms = np.nan_to_num(np.vstack([~np.isnan(values), y]).astype(float))
            sums[f"first {j}"] = weights @ terms.T
            sums[f"second {j}"] = (weights * tile.sampling_weights)[:, None] * terms @ terms.T
        return sums

    return sum_stats(sum_tile(tile, resp[0]) for tile, resp, _ in step.iter_posteriors(rows))


def _compare_means(
    spec: ColumnSpec, origin: float, weights: Array, first: Array, second: Array
) -> DistalOutcome:
    """Return the weighted means, with sandwich errors. `weights` is (assigned, k)."""
    weights = weights / (first[:, 0] @ weights)
    means = weights.T @ first[:, 1:]
    k, size = means.shape
    to_residuals = np.concatenate([-means[..., None], np.tile(np.eye(size), (k, 1, 1))], 2)
    influence = (weights[..., None, None] * to_residuals).reshape(len(weights), k * size, -1)
    covariance = np.nan_to_num((influence @ second @ influence.mT).sum(0))

    contrasts = np.kron(np.diff(np.eye(k), axis=0), np.eye(size))
    variances, axes = np.linalg.eigh(contrasts @ covariance @ contrasts.T)
    is_free = variances > 1e-10 * variances[-1]  # the proportions of all levels sum to 1
    differences = (contrasts @ means.ravel() @ axes)[is_free]
    statistic, df = float(differences**2 @ (1 / variances[is_free])), int(is_free.sum())
    se = np.sqrt(np.diag(covariance).clip(0)).reshape(k, size)
    p_value = float(chdtrc(df, statistic)) if df else np.nan
    return DistalOutcome(spec, means + origin, se, statistic, df, p_value)
