"""The hyperparameters of --prior. They center it on one component that is fitted to all rows."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from emcli.distributions.base import Distribution
from emcli.distributions.capabilities import HasPrior
from emcli.distributions.design import Design, solve_scoring_step
from emcli.distributions.parameters import Stats, sum_stats
from emcli.em.dataset import Dataset, compute_moments
from emcli.rows import Array, Rows
from emcli.spec.model import ModelSpec, build_distribution

MIN_RESIDUAL_VARIANCE = 1e-16  # relative to the response's; with less, the fit is exact

type GetValues = Callable[[Rows], Array]


def compute_default_prior(spec: ModelSpec, data: Dataset) -> dict[str, Any]:
    distribution = build_distribution(spec)  # in which point masses are missing values
    block = distribution.blocks[spec.blocks.index(spec.prior_block)]
    family, design = block.distribution, block.design
    assert isinstance(family, HasPrior)
    get_values = partial(_get_coordinates, distribution, block.span)
    moments = compute_moments(get_values, data)
    if not (design and "covariance" in family.domains):
        return family.make_default_prior(data.n, *moments)
    sums = sum_stats(data.map_blocks(partial(_sum_products, design, get_values, moments.mean)))
    slopes = design.to_public_params(solve_scoring_step(sums["zz"], sums["zy"]))[:, 1:]
    residual = compute_moments(partial(_subtract_slopes, design, get_values, slopes), data)
    if (np.diag(residual.covariance) <= MIN_RESIDUAL_VARIANCE * np.diag(moments.covariance)).any():
        residual, slopes = moments, 0 * slopes
    return family.make_default_prior(data.n, *residual) | {"slopes": slopes.tolist()}


def _get_coordinates(distribution: Distribution, span: slice, rows: Rows) -> Array:
    return distribution.compute_coordinates(rows)[span]


def _sum_products(design: Design, get_values: GetValues, mean: Array, rows: Rows) -> Stats:
    """Return the normal equations of each response, over the rows where it is observed."""
    y = get_values(rows) - mean[:, None]
    return {
        "zz": design.sum_outer_products(~np.isnan(y) * rows.counts, rows),
        "zy": design.compute_sums(np.nan_to_num(y) * rows.counts, rows),
    }


def _subtract_slopes(design: Design, get_values: GetValues, slopes: Array, rows: Rows) -> Array:
    return get_values(rows) - slopes @ (design.get_terms(rows) - design.mean[:, None])
