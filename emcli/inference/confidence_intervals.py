"""Confidence intervals for parameters, quantiles and decision boundaries.

| Intervals  | A small problem        | Any other  |
|------------|------------------------|------------|
| Analytic   | Likelihood ratio (r*)  | Wald       |
| Bootstrap  | Studentized, for k = 1 | Percentile |
"""

from collections.abc import Sequence
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from emcli.distributions.parameters import (
    LocalCoordinates,
    Params,
    concatenate_batches,
    select_members,
)
from emcli.em.estep import EStep
from emcli.errors import EmcliError, Progress
from emcli.inference.estimands import Estimands, LinkedParameters
from emcli.inference.profile_likelihood import (
    STEP,
    ProfileLikelihood,
    differentiate,
    make_stencil,
)
from emcli.inference.standard_errors import StandardErrors
from emcli.rows import Array, Rows
from emcli.selection.result import FitResult
lazy from emcli.inference.bootstrap import iter_replicates

# Within these, second derivatives are cheap enough to take at every limit or replicate.
MAX_SMALL_PARAMETERS, MAX_SMALL_ROWS = 8, 2000
MAX_INVERSION_STEPS, INVERSION_TOLERANCE = 12, 1e-3


class Intervals(NamedTuple):
    method: str
    level: float
    parameters: tuple[Params, Params] | None  # the lower and upper limits, by public name
    derived: list[Array]  # limits (2, q) for each of the other estimands
    replicates: int = 0
    failed: int = 0


def is_small_problem(result: FitResult) -> bool:
    """Whether a small-sample method applies: it needs a likelihood of independent rows."""
    schema = result.plan.spec.schema
    has_likelihood = not (result.model.has_prior or schema.has_sampling_weights or schema.has_units)
    has_few_parameters = result.assessment.criteria.n_parameters <= MAX_SMALL_PARAMETERS
    return has_likelihood and has_few_parameters and result.data.size <= MAX_SMALL_ROWS


def compute_analytic_intervals(
    result: FitResult,
    errors: StandardErrors,
    derived: Sequence[Estimands],
    level: float,
    includes_parameters: bool,
) -> Intervals:
    critical_value, coordinates = NormalDist().inv_cdf((1 + level) / 2), errors.coordinates
    profile = None
    if coordinates and is_small_problem(result):
        profile = ProfileLikelihood(result.model, coordinates, result.data.collect_rows())

    def find_limits(estimands: Estimands) -> Array:
        limits = np.full(estimands.bracket.shape, np.nan)
        if profile:
            limits = profile.find_limits(estimands, critical_value)
        if coordinates and np.isnan(limits).any():
            critical_values = np.array([[critical_value], [-critical_value]])
            wald = _invert_wald_test(estimands, coordinates, critical_values)
            limits = np.where(np.isnan(limits), wald, limits)
        return limits

    parameters = None
    if includes_parameters:
        linked = LinkedParameters(result.model, result.params)
        limits = linked.compute_wald_limits(errors.se, critical_value)
        if profile and (is_free := linked.layout.flatten(errors.se)[0] > 0).any():
            limits[:, is_free] = find_limits(linked.make_estimands(is_free))
        parameters = linked.layout.unflatten(limits[:1]), linked.layout.unflatten(limits[1:])
    method = "likelihood-ratio" if profile else "wald"
    others = [each.mark_unbounded(find_limits(each)) for each in derived]
    return Intervals(method, level, parameters, others)


def _invert_wald_test(
    estimands: Estimands, coordinates: LocalCoordinates, critical_values: Array
) -> Array:
    """Return the x (2, q) at which excess(x) / se(x) equals `critical_values` (2, q or 1).

    The ratio need not be monotonic, so a fixed-point iteration finds the nearest solution.
    """
    steps = STEP * np.eye(coordinates.size)
    up, down = (estimands.make_excess(coordinates.to_params(z)) for z in (steps, -steps))
    params = coordinates.to_params(np.zeros((2, coordinates.size)))

    def compute_errors(x: Array) -> Array:
        return np.array([np.linalg.norm(up(end) - down(end), axis=0) for end in x[:, None]])

    limits = np.tile(estimands.values.clip(max=np.finfo(float).max ** 0.25), (2, 1))
    se = np.full(limits.shape, np.nan)
    for _ in range(MAX_INVERSION_STEPS):
        updated = compute_errors(limits) / (2 * STEP)
        updated = np.where(np.isfinite(updated), updated, se)
        if np.allclose(updated, se, INVERSION_TOLERANCE, 0, equal_nan=True):
            break
        se = updated
        limits = estimands.solve(params, critical_values * se)
    return np.where(np.isnan(se), np.nan, limits)


def compute_bootstrap_intervals(
    result: FitResult,
    errors: StandardErrors,
    derived: Sequence[Estimands],
    level: float,
    replicate_count: int,
    progress: Progress,
) -> Intervals:
    linked = LinkedParameters(result.model, result.params)
    se = linked.layout.flatten(errors.se)[0]
    is_regular = result.k == 1 and not result.model.distribution.is_discrete
    coordinates = errors.coordinates if is_regular and is_small_problem(result) else None
    studentized = [linked.make_estimands(se > 0), *derived] if coordinates else []
    batches, pivots = [], list[Array]()
    for params, data in iter_replicates(result, replicate_count, progress):
        batches.append(params)
        if studentized:
            pivots += _compute_pivots(result, studentized, params, data.collect_rows())
    if not batches:
        raise EmcliError(
            "No bootstrap replicate converged: a component has too few rows to resample, or is "
            "not identifiable. Try a smaller -k, or --prior."
        )
    replicates, tails = concatenate_batches(batches), np.array([1 - level, 1 + level]) / 2
    public = linked.layout.flatten(result.model.to_public_params(replicates))
    limits = np.quantile(public, tails, axis=0)
    if coordinates:
        ends = np.cumsum([len(each.values) for each in studentized])[:-1]
        z = NormalDist().inv_cdf(tails[1])
        percentiles = _compute_percentiles(np.array(pivots), tails)[::-1]
        # An infinite quantile has no pivots.
        percentiles = np.where(np.isfinite(percentiles), percentiles, np.array([[z], [-z]]))
        critical_values = np.split(percentiles, ends, 1)
        profile = ProfileLikelihood(result.model, coordinates, result.data.collect_rows())
        # Resamples of few rows vary too little, so the likelihood's interval is the narrowest.
        limits[:, se > 0], *others = (
            _join_intervals(
                _invert_wald_test(estimands, coordinates, values),
                profile.find_limits(estimands, z),
            )
            for estimands, values in zip(studentized, critical_values, strict=True)
        )
    else:
        others = [_compute_percentiles(each.solve(replicates), tails) for each in derived]
    if errors.are_available:  # a parameter with no standard error gets no interval
        limits[:, np.isnan(se)] = np.nan
    return Intervals(
        "studentized" if coordinates else "percentile",
        level,
        (linked.layout.unflatten(limits[:1]), linked.layout.unflatten(limits[1:])),
        [*map(Estimands.mark_unbounded, derived, others, strict=True)],
        replicate_count,
        replicate_count - len(public),
    )


def _join_intervals(first: Array, second: Array) -> Array:
    """Return the outer limits (2, q), ignoring a NaN."""
    low = np.fmin(first[0], second[0])
    high = np.fmax(first[1], second[1])
    return np.array([low, high])


def _compute_percentiles(values: Array, tails: Array) -> Array:
    """Return order statistics (2, q) of `values` (b, q), so that those of counts are integers."""
    ordered, counts = np.sort(values, 0), np.count_nonzero(~np.isnan(values), 0)
    low, high = np.outer(tails, counts - 1)
    ranks = np.array([np.floor(low), np.ceil(high)], int)
    return np.take_along_axis(ordered, ranks, 0)


def _compute_pivots(
    result: FitResult, estimands: Sequence[Estimands], replicates: Params, rows: Rows
) -> list[Array]:
    """Return each replicate's change in the excesses, divided by its own standard errors."""
    model, pivots, unweighted = result.model, [], rows._replace(weights=None, cache={})

    def compute_excesses(params: Params) -> Array:
        return np.hstack([each.make_excess(params)(each.values[None]) for each in estimands])

    at_fit = compute_excesses(result.params)[0]
    for member, weights in enumerate(rows.counts):
        replicate = select_members(replicates, [member])
        p, to_params = model.make_local_coordinates(replicate, result.data.n, unweighted)
        params = to_params(make_stencil(p))
        log_density = EStep(model, params).compute_posterior(unweighted).log_density
        hessian = differentiate(np.nan_to_num(log_density @ weights), p).hessian
        excess, gradient, _ = differentiate(compute_excesses(params).T, p)
        variance = np.vecdot(gradient @ np.linalg.pinv(-hessian, hermitian=True), gradient)
        pivots.append((excess - at_fit) / np.sqrt(variance))
    return pivots
