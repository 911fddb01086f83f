"""Standard errors from the observed information, by finite differences of the exact gradient."""

from functools import partial, reduce
from typing import NamedTuple

import numpy as np

from emcli.distributions.capabilities import HasClosedFormErrors
from emcli.distributions.parameters import (
    Domain,
    LocalCoordinates,
    ParamLayout,
    Params,
    concatenate_batches,
    select_members,
)
from emcli.em.estep import EStep, e_step
from emcli.em.model import Mixture
from emcli.em.weights import INITIAL_PROBABILITIES, TRANSITIONS, WEIGHT_COEFFICIENTS
from emcli.errors import FitWarning, Progress
from emcli.inference.undefined_parameters import find_undefined_parameters
from emcli.rows import Array, Rows
from emcli.selection.result import FitResult
from emcli.spec.schema import DataSchema

MAX_PARAMETERS = 1500
DIFFERENCE_STEP = 0.01  # in local coordinates, whose unit is about one standard error
MIN_EIGENVALUE = 1e-6  # a direction with a smaller eigenvalue is not identified
MAX_FLOATS = 1 << 15  # of parameters in one batch
MAX_DEPENDENT_ROWS = 1 << 18  # over one batch
MIN_SANDWICH_SUBJECTS = 30  # in every component

_NOT_A_MAXIMUM = FitWarning(
    "not-a-maximum",
    "There are no standard errors: these estimates are not at a maximum of the likelihood. "
    "Let EM converge, or try another start.",
)
_FLAT_LIKELIHOOD = FitWarning(
    "not-identifiable",
    "Some parameters have no standard error, because the likelihood is flat along them: "
    "there are too many components, or columns never observed together.",
)


class StandardErrors(NamedTuple):
    se: Params  # by public parameter name; NaN where undefined
    warnings: list[FitWarning]
    are_available: bool = True
    coordinates: LocalCoordinates | None = None  # in which the estimate is standard normal


def compute_standard_errors(
    result: FitResult, warning_codes: set[str], needs_coordinates: bool, progress: Progress
) -> StandardErrors:
    model, params = result.model, result.params
    exact = _compute_closed_form_errors(result)
    if exact and not needs_coordinates:
        return StandardErrors(exact, [])
    public = model.to_public_params(params)
    unknown = {key: np.full_like(value, np.nan) for key, value in public.items()}
    if (size := result.assessment.criteria.n_parameters) > MAX_PARAMETERS:
        message = (
            f"There are no standard errors: the model has {size:,} parameters, and the limit for "
            f"them is {MAX_PARAMETERS:,}. Try --bootstrap."
        )
        return StandardErrors(unknown, [FitWarning("too-large", message)], are_available=False)
    if warning_codes & {"redundant", "saddle", "boundary"}:  # the maximum is not unique
        return StandardErrors(unknown, [])

    coordinates = model.make_local_coordinates(params, result.data.n, result.sampler.pool.rows)
    layout = ParamLayout(public)
    steps = DIFFERENCE_STEP * np.eye(coordinates.size)
    up, down = coordinates.to_params(steps), coordinates.to_params(-steps)
    information = _compute_information(result, coordinates, up, down, progress)
    eigenvalues, directions = np.linalg.eigh(information)
    if not np.isfinite(eigenvalues).all() or (eigenvalues < -100 * MIN_EIGENVALUE).any():
        return StandardErrors(unknown, [_NOT_A_MAXIMUM], are_available=False)

    # The delta method.
    differences = layout.flatten(model.to_public_params(up)) - layout.flatten(
        model.to_public_params(down)
    )
    gradients = differences / (2 * DIFFERENCE_STEP)  # (coordinates, parameters)
    is_flat = eigenvalues < MIN_EIGENVALUE
    root = directions[:, ~is_flat].T / np.sqrt(eigenvalues[~is_flat, None])  # covariance = R'R
    if _needs_sandwich(result.plan.spec.schema):
        root = _compute_sandwich_root(result, up, down, root)
    se = np.linalg.norm(root @ gradients, axis=0)
    squared_gradients = (directions.T @ gradients) ** 2
    is_unidentified = squared_gradients[is_flat].sum(0) > 1e-4 * squared_gradients.sum(0)
    errors = layout.unflatten(np.where(is_unidentified, np.nan, se)[None])
    if model.weights.design:
        errors["weight"] = np.hypot(errors["weight"], _compute_covariate_error(result))
    has_missing_errors = _has_missing_errors(result, public, errors)
    warnings = _mark_boundaries(errors, model)
    if has_missing_errors and not warning_codes & {_FLAT_LIKELIHOOD.code, "separation"}:
        warnings.append(_FLAT_LIKELIHOOD)
    standardized = _standardize_coordinates(result, coordinates, root) if len(root) else None
    return StandardErrors(exact or errors, warnings, coordinates=standardized)


def _standardize_coordinates(
    result: FitResult, coordinates: LocalCoordinates, root: Array
) -> LocalCoordinates:
    """Return coordinates along the rows of `root`, which move positive parameters' logarithms."""
    domains = result.model.distribution.domains
    positive = {key: result.params[key] for key in domains if domains[key] is Domain.POSITIVE}

    def to_params(z: Array) -> Params:
        params = coordinates.to_params(z @ root)
        for key, value in positive.items():
            params[key] = value * np.exp(np.nan_to_num(params[key] / value - 1))
        return params

    return LocalCoordinates(len(root), to_params)


def _needs_sandwich(schema: DataSchema) -> bool:
    """Without random effects, a subject's rows usually stay correlated within its component."""
    has_clusters = schema.subject and not (schema.is_markov or schema.random_effects)
    return bool(has_clusters or schema.has_sampling_weights)


def _compute_sandwich_root(result: FitResult, up: Params, down: Params, root: Array) -> Array:
    """Return the root of V B V, where V = root' root and B = sum of w^2 score score'.

    B is too small if it sums over few subjects, and then no variance may fall below that in V.
    """
    step = EStep(result.model, concatenate_batches([up, down]))
    products = np.sum([*result.data.map_blocks(partial(_sum_score_products, step))], 0)
    variances, axes = np.linalg.eigh(root @ products @ root.T)
    least_count = result.params["weight"].min() * result.data.sample_size
    has_few_subjects = result.model.latent and least_count < MIN_SANDWICH_SUBJECTS
    return (axes * np.sqrt(variances.clip(1 if has_few_subjects else 0))).T @ root


def _sum_score_products(step: EStep, rows: Rows) -> Array:
    def sum_tile(tile: Rows, log_density: Array) -> Array:
        scores = np.subtract(*np.split(log_density, 2)) / (2 * DIFFERENCE_STEP)
        if tile.has_units:
            by_subject = tile.subjects.sum(scores)
            return by_subject @ by_subject.T
        return scores * (tile.counts * tile.sampling_weights) @ scores.T

    return reduce(np.add, (sum_tile(tile, logs) for tile, _, logs in step.iter_posteriors(rows)))


def _has_missing_errors(result: FitResult, public: Params, errors: Params) -> bool:
    """Return whether any defined parameter in `public` has a NaN standard error."""
    masks = find_undefined_parameters(result.model.distribution, public, result.data.n)
    return any(
        (np.isnan(error) & ~masks.get(key, np.False_)).any() for key, error in errors.items()
    )


def _compute_covariate_error(result: FitResult) -> Array:
    """Return the sampling error (1, components) that the covariates add to the mean weights."""
    rows, latent = result.sampler.pool.rows, result.model.latent
    rows = latent.select_unit_rows(rows) if latent else rows
    weights = result.model.weights.get_row_weights(result.params, rows)
    proportions = rows.counts / rows.total
    deviations = weights - (weights @ proportions)[..., None]
    return np.sqrt(deviations**2 @ proportions / result.data.sample_size) * (weights.shape[1] > 1)


def _compute_closed_form_errors(result: FitResult) -> Params | None:
    model, distribution = result.model, result.model.distribution
    is_plain = not (result.sampler.pool.has_missing or model.fixed or model.has_prior)
    is_plain &= not (result.plan.spec.has_covariates or _needs_sandwich(result.plan.spec.schema))
    has_one_component = result.params["weight"].size == 1
    if is_plain and has_one_component and isinstance(distribution, HasClosedFormErrors):
        errors = distribution.compute_closed_form_errors(result.params, result.data.n)
        return errors and {"weight": np.zeros((1, 1)), **errors}
    return None


def _compute_information(
    result: FitResult, coordinates: LocalCoordinates, up: Params, down: Params, progress: Progress
) -> Array:
    """Return the negative Hessian in local coordinates.

    With J the Jacobian of the parameters, the Hessian is J' (d gradient) + gradient . (d J).
    """
    model, layout, size = result.model, ParamLayout(result.params), coordinates.size

    def compute_gradient(params: Params) -> Array:
        stats, _ = model.add_prior(params, e_step(model, params, result.data))
        # A parameter on its bound can have an infinite gradient, but never moves.
        return np.nan_to_num(
            layout.flatten(model.compute_gradient(params, stats)), posinf=0, neginf=0
        )

    param_changes = layout.flatten(up) - layout.flatten(down)
    gradient_changes = np.empty_like(param_changes)
    batch_size = max(min(MAX_FLOATS // layout.size, 32), 1)
    if model.latent:  # whose tiles do not shrink with the batch
        batch_size = min(batch_size, max(MAX_DEPENDENT_ROWS // result.data.size, 1))
    for start in range(0, size, batch_size):
        progress("Standard errors", start / size)
        batch = slice(start, start + batch_size)
        gradient_changes[batch] = compute_gradient(select_members(up, batch)) - compute_gradient(
            select_members(down, batch)
        )
    hessian = param_changes @ gradient_changes.T / (2 * DIFFERENCE_STEP) ** 2
    hessian += _compute_constraint_curvature(
        coordinates, layout, compute_gradient(result.params)[0]
    )
    return (hessian + hessian.T) / -2


def _compute_constraint_curvature(
    coordinates: LocalCoordinates, layout: ParamLayout, gradient: Array
) -> Array | float:
    """Return gradient . (d J), which is zero unless a nonlinear constraint is active."""

    def to_flat_params(z: Array) -> Array:
        return layout.flatten(coordinates.to_params(z))

    center = to_flat_params(np.zeros((1, coordinates.size)))[0]

    def compute_second_difference(z: Array) -> Array:
        return (
            ((to_flat_params(z) - center) + (to_flat_params(-z) - center))
            @ gradient
            / DIFFERENCE_STEP**2
        )

    probes = np.random.default_rng(0).standard_normal((4, coordinates.size))
    if not np.abs(compute_second_difference(DIFFERENCE_STEP * probes)).max() > 1e-4:
        return 0.0
    steps = DIFFERENCE_STEP * np.eye(coordinates.size)
    diagonal = compute_second_difference(steps)
    pairwise = [compute_second_difference(steps + s) for s in steps]
    return (np.array(pairwise) - diagonal - diagonal[:, None]) / 2


def _mark_boundaries(errors: Params, model: Mixture) -> list[FitWarning]:
    """Set to NaN the zero errors of free parameters, which lie on a bound, and warn of them."""
    on_boundary = []
    for key, se in errors.items():
        name = key.rpartition("/")[2]
        is_fixed = model.fixed.get_mask(key, se.shape[1])
        se[:, is_fixed] = 0
        is_on_bound = se == 0
        is_on_bound[:, is_fixed] = False
        # The errors of these can be truly 0.
        is_matrix = se.ndim == 4
        is_only_weight = key in model.weights.public_domains and se.size == 1
        has_reference = key == WEIGHT_COEFFICIENTS
        if is_on_bound.any() and not (is_matrix or is_only_weight or has_reference):
            se[is_on_bound] = np.nan
            # A chain's weights are no parameters, and one sequence has a certain first state.
            if TRANSITIONS not in errors or key not in ("weight", INITIAL_PROBABILITIES):
                on_boundary.append(name)
    message = (
        f"An estimate of {' and of '.join(dict.fromkeys(on_boundary))} lies on the boundary of its "
        "range, where a standard error or an interval is not valid, so none is given."
    )
    return [FitWarning("boundary", message)] if on_boundary else []
