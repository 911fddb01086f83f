"""Detect parameters left unidentified by censoring, separation or truncation."""

from collections.abc import Iterator

import numpy as np
lazy from scipy.optimize import minimize

from emcli.distributions.base import Block
from emcli.distributions.capabilities import HasScale, find_blocks
from emcli.distributions.combinators import regression
from emcli.distributions.parameters import Params
from emcli.em import logit_weights
from emcli.em.estep import EStep, e_step
from emcli.errors import FitWarning
from emcli.rows import Array, Rows
from emcli.selection.result import FitResult
from emcli.text import format_list
lazy from emcli.distributions.combinators.censoring import group_censored_values
lazy from emcli.distributions.design import Design
lazy from emcli.distributions.marginals import build_marginal_distribution
lazy from emcli.distributions.parameters import Stats

# Two intervals' proportions determine a location for any scale, so they do not inform the scale.
INTERVALS_FOR_LOCATION = 2
MIN_INFORMATIVE_ROWS = 1.0  # that inform the scale


def check_censored_components(result: FitResult) -> Iterator[FitWarning]:
    """Warn of components within one or two bins, or beyond the last censoring time.

    Such a component fits equally well at any scale. Unlike a degenerate component, it has a finite
    likelihood and a meaningful weight, so it is kept.
    """
    rows, params = result.sampler.pool.unexpanded, result.params
    resp = EStep(result.model, params).compute_posterior(rows).resp[:, : result.k]
    is_unidentified = np.zeros(result.k, bool)
    for block, family in find_blocks(HasScale, result.model.distribution):
        if family.minimum_rows:  # otherwise its scale is fixed or tied
            is_unidentified |= (
                _count_informative_rows(block, params, resp, rows)[0] < MIN_INFORMATIVE_ROWS
            )
    for index in np.flatnonzero(is_unidentified).tolist():
        yield FitWarning(
            "not-identifiable",
            f"Component {result.get_label(index)} lies within one or two intervals, or beyond the "
            "censored values. Its weight is identified, but its location and scale are not. "
            "Rely on the weight alone, or try a smaller -k.",
        )


def _count_informative_rows(block: Block, params: Params, resp: Array, rows: Rows) -> Array:
    """Return the (b, k) informative row counts in the least informative censored column of `block`.

    An exact value counts as 1, and an interval as the component's probability outside it. The
    result is infinite if no column is censored.
    """
    weights = resp * rows.counts
    cdf = build_marginal_distribution(block)
    exact_values = rows.get_exact_values()
    minimum = np.full(resp.shape[:2], np.inf)
    censored = group_censored_values(
        rows.with_values(rows.x[block.positions]), tuple(block.positions)
    )
    for column in {group.column for group in censored}:
        assert cdf
        cdf_params, by_interval = cdf.get_row_params(block.extract_params(params), rows), []
        for group in (group for group in censored if group.column == column):
            outside = -np.expm1(group.compute_log_probability(cdf, cdf_params))
            order = np.lexsort([group.lower, group.upper])
            lower, upper = group.lower[order], group.upper[order]
            is_new = np.r_[True, (lower[1:] != lower[:-1]) | (upper[1:] != upper[:-1])]
            evidence = (weights[..., group.indices] * outside)[..., order]
            by_interval.append(np.add.reduceat(evidence, np.flatnonzero(is_new), -1))
        interval_counts = np.sort(np.concatenate(by_interval, -1))[..., :-INTERVALS_FOR_LOCATION]
        position = block.positions[column]
        is_exact = ~np.isnan(exact_values[position])
        exact_counts = weights @ is_exact
        minimum = np.minimum(minimum, exact_counts + interval_counts.sum(-1))
    return minimum


MIN_INFORMATION = 1e-3  # for standardized covariates; a typical row contributes 1
MIN_RELATIVE_LOADING = 0.2  # relative to the largest loading; terms above it are named


def check_separation(result: FitResult) -> Iterator[FitWarning]:
    """Warn of coefficients along which the information is nearly zero.

    If covariates predict an outcome perfectly, their coefficients diverge (Albert and Anderson,
    1984), and EM stops where little information is left. An absent level has the same effect.
    """
    model, spec = result.model, result.plan.spec
    stats = e_step(model, result.params, result.data)
    if spec.weight_design:
        information = stats[logit_weights.INFORMATION][0]
        if terms := _format_unidentified_terms(spec.weight_design, information):
            yield FitWarning(
                "separation",
                f"Perfect separation: for some rows, {terms} can predict membership exactly, so "
                "the odds ratios diverge. The other estimates are valid. "
                "Remove that from --weights-on, merge rare levels, or try a smaller -k.",
            )
    for block in model.distribution.blocks:
        yield from _check_responses(result, block, block.extract_params(stats))


def _check_responses(result: FitResult, block: Block, stats: Stats) -> Iterator[FitWarning]:
    """Check each component's coefficients for the responses in `block`."""
    if not block.design:
        return
    is_discrete = block.distribution.support.is_discrete
    for index, matrices in enumerate(stats[regression.INFORMATION][0]):
        if not is_discrete:  # proportional across responses; rescale to rows, so units cancel
            matrices = matrices[:1] / matrices[0, 0, 0] * stats["count"][0, index]
        for column, information in zip(block.distribution.columns, matrices, strict=False):
            if terms := _format_unidentified_terms(block.design, information):
                yield _build_component_warning(result, index, terms, column, is_discrete)


def _build_component_warning(
    result: FitResult, index: int, terms: str, column: str, is_discrete: bool
) -> FitWarning:
    is_mixture = len(result.order) > 1
    location = f" in component {result.get_label(index)}" if is_mixture else ""
    remedy = "Remove that from --on, or merge rare levels" + ", or try a smaller -k" * is_mixture
    if is_discrete:
        return FitWarning(
            "separation",
            f"Perfect separation{location}: for some rows, {terms} can predict '{column}' exactly, "
            f"so the coefficients diverge. {remedy}.",
        )
    return FitWarning(
        "not-identifiable",
        f"The rows{location} barely vary in {terms}, so those coefficients are not identified. "
        f"{remedy}.",
    )


def _format_unidentified_terms(design: Design, information: Array) -> str:
    """Return the terms that load on the null space of `information`, as a list in text."""
    if not (information.size and np.isfinite(information).all()):
        return ""
    eigenvalues, eigenvectors = np.linalg.eigh(information)
    null_space = eigenvectors.T[eigenvalues < MIN_INFORMATION].reshape(-1, design.size)
    if not null_space.size:
        return ""
    loadings = np.linalg.norm(design.to_public_params(null_space)[:, 1:] * design.sd, axis=0)
    indices = np.flatnonzero(loadings >= MIN_RELATIVE_LOADING * loadings.max())
    return format_list([f"'{design.terms[j]}'" for j in indices])


MAX_SUSPECT_PROBABILITY = 0.01  # a fit with a larger P is not tested
LOG_PROBABILITY_STEP = 1.0
LIKELIHOOD_TOLERANCE = 0.01  # so the standard error of log P would be above 7
PENALTY = 10.0  # on the squared distance from the target log P
MAX_EVALUATIONS = 1500


def check_truncation_boundary(result: FitResult) -> Iterator[FitWarning]:
    """Warn if a much smaller probability P of being observed fits as well.

    Values in a tail may fit a limiting form best: a normal's mean goes to minus infinity, or a
    gamma's shape to 0. P then goes to 0 and EM's steps shrink with it, so EM stops at an arbitrary
    point.
    """
    log_p = _compute_log_probability(result, result.params)
    is_suspect = log_p < np.log(MAX_SUSPECT_PROBABILITY)
    if is_suspect and _has_equal_fit_at(result, log_p - LOG_PROBABILITY_STEP):
        yield FitWarning(
            "boundary",
            f"Only {np.exp(log_p):.2g} of the fitted population lies within the limits of "
            "--truncated, and a smaller proportion fits as well: the estimates lie on a boundary "
            "of the parameter space. They describe the observed values, but not the population, "
            "and have no standard errors. Try another --dist.",
        )


def _compute_log_probability(result: FitResult, params: Params) -> float:
    """Return the mean of log P over a sample of the rows."""
    model = result.model
    assert model.truncation
    kernel = model.drop_truncation().make_kernel(params, has_missing=True)
    return float(
        model.truncation.compute_log_probability(kernel, result.sampler.get_sample().rows).mean()
    )


def _has_equal_fit_at(result: FitResult, target_log_p: float) -> bool:
    """Search near `result` with Nelder-Mead, since gradients lose precision as P goes to 0."""
    model, pool = result.model, result.sampler.pool
    size, to_params = model.make_local_coordinates(result.params, result.data.n, pool.rows)
    if size < model.count_parameters(result.k):  # a parameter has already reached its bound
        return True
    baseline = e_step(model, result.params, pool.data)["log_likelihood"][0]

    def compute_loss(z: Array) -> float:
        params = to_params(z[None])
        excess = max(_compute_log_probability(result, params) - target_log_p, 0)
        log_likelihood = e_step(model, params, pool.data)["log_likelihood"][0]
        loss = float(baseline - log_likelihood + PENALTY * excess**2)
        return loss if np.isfinite(loss) else np.inf

    options = {
        "initial_simplex": np.eye(size + 1, size),
        "adaptive": True,
        "maxfev": MAX_EVALUATIONS,
        "xatol": np.inf,
        "fatol": LIKELIHOOD_TOLERANCE / 1000,
    }
    optimum = minimize(compute_loss, np.zeros(size), method="Nelder-Mead", options=options)
    return bool(optimum.fun < LIKELIHOOD_TOLERANCE)
