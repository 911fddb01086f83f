"""--prior under --on: the family's prior at the means of the covariates, and one on the slopes.

Under an identity link it is the conjugate g-prior: each whitened slope has the prior of a mean.
Under a log or logit link, each standardized slope is standard logistic (Greenland and Mansournia,
2015). That is the distribution of logit(p) for a uniform p.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from emcli.distributions.base import COEFFICIENTS
from emcli.distributions.capabilities import HasPrior
from emcli.distributions.combinators.log_transform import LogTransform
from emcli.distributions.combinators.regression import (
    INFORMATION,
    SCORE,
    Regression,
)
from emcli.distributions.normal.elliptical import Elliptical
from emcli.distributions.parameters import Domain, Params, Stats
from emcli.distributions.univariate.base import ExponentialFamily
from emcli.rows import Array

DIFFERENCE_STEP = 1e-3  # on the link scale; it affects only step sizes


def add_regression_prior(
    regression: Regression, prior: Mapping[str, Any], params: Params, stats: Stats
) -> tuple[Stats, Array]:
    """Return `stats` plus the pseudo-observations, and the log prior density (b,)."""
    add = _add_conjugate_prior if regression.link is Domain.REAL else _add_logistic_prior
    coefficients = regression.split_by_response(params[COEFFICIENTS])
    return add(regression, prior, regression.get_centered_params(params), coefficients, stats)


def _add_conjugate_prior(
    regression: Regression,
    prior: Mapping[str, Any],
    centered: Params,
    coefficients: Array,
    stats: Stats,
) -> tuple[Stats, Array]:
    inner, design = regression.inner, regression.design
    family = inner.inner if isinstance(inner, LogTransform) else inner
    assert isinstance(family, Elliptical)
    stats, log_prior = family.add_prior(prior, centered, stats)
    center = design.from_public_params(np.c_[np.zeros(family.d), prior["slopes"]])
    center[:, 0] = prior["mean"]
    residuals, weight = center - coefficients, prior["shrinkage"]  # of one pseudo-row per term
    scatter = weight * residuals[..., 1:] @ residuals[..., 1:].mT
    form, factors = family.representation, family.factorize(centered)
    trace = form.compute_product_trace(form.from_matrix(scatter), factors.precision)
    log_prior = log_prior - (len(design.terms) * factors.log_det + trace).sum(1) / 2
    if family.has_independent_columns:  # the sums of a `JointRegression` lack the precision
        weight = weight * form.get_variances(factors.precision)[..., None]
    return family.add_pseudo_rows(stats, len(design.terms), scatter) | {
        SCORE: stats[SCORE] + weight * residuals,
        INFORMATION: stats[INFORMATION] + np.asarray(weight)[..., None] * np.eye(design.size),
    }, log_prior


def _add_logistic_prior(
    regression: Regression,
    prior: Mapping[str, Any],
    centered: Params,
    coefficients: Array,
    stats: Stats,
) -> tuple[Stats, Array]:
    family, link, key = regression.inner, regression.link, regression.location
    assert isinstance(family, ExponentialFamily)
    assert isinstance(family, HasPrior)
    no_rows = dict.fromkeys(family.term_names, np.zeros(centered[key].shape))
    pseudo_rows, log_prior = family.add_prior(prior, centered, no_rows)

    def compute_intercept_score(step: float) -> Array:
        location = link.apply_link_step(centered[key], step)
        gradient = family.compute_gradient({key: location}, pseudo_rows)[key]
        return gradient * link.compute_link_derivative(location)

    # With slopes s = B T', log density = s - 2 log(1 + exp(s)).
    transform = regression.design.get_standardizer()
    slopes = coefficients @ transform.T
    log_density = slopes - 2 * np.logaddexp(0, slopes)
    score = -np.tanh(slopes / 2) @ transform
    information = transform.T * (2 * np.exp(log_density))[..., None, :] @ transform
    score[..., 0] = intercept_score = compute_intercept_score(0)
    curvature = (intercept_score - compute_intercept_score(DIFFERENCE_STEP)) / DIFFERENCE_STEP
    information[..., 0, 0] = np.maximum(curvature, 0)
    extended = {SCORE: stats[SCORE] + score, INFORMATION: stats[INFORMATION] + information}
    return stats | extended, log_prior + log_density.sum((1, 2, 3))
