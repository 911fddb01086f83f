"""Parameters that are fixed at their initial values (--fix), in all components or in one.

Users name public parameters. Each is traced to the internal keys that it depends on, and a mask
over the components restores those after every M-step, so a family needs no code for it.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from emcli.distributions import parameters
from emcli.distributions.base import (
    COEFFICIENTS,
    IS_LOCATION_FIXED,
    MASS_PROBABILITIES,
    Block,
    Distribution,
)
from emcli.distributions.parameters import Domain, LocalCoordinates, ParamLayout, Params, Stats
from emcli.rows import EXPOSURE, Array, Rows
lazy from emcli.distributions.combinators.regression import Regression
lazy from emcli.distributions.marginals import build_marginal_distribution
lazy from emcli.distributions.normal.elliptical import Elliptical
lazy from emcli.distributions.univariate.base import Univariate

WEIGHT = "weight"
PLURALS = {WEIGHT: "weights", "mean": "means", "sd": "sds"}
ALIASES = {plural: name for name, plural in PLURALS.items()} | {"covariance": "sd"}
DIFFERENCE_STEP = 1e-4  # in standard errors from one row
# Fixed values make the model misspecified, so the expected information can be too small.
SCORING_DAMPING = 0.5


class FixedParameter(NamedTuple):
    word: str  # as given, such as "means:1"
    name: str  # the public parameter, such as "mean"
    component: int | None = None  # 0-based index; None for all components


class _Constraint(NamedTuple):
    """A `FixedParameter` within one block."""

    block: Block
    name: str
    keys: tuple[str, ...]  # the internal parameters that it depends on, with their prefixes
    component: int | None


def find_dependencies(distribution: Distribution) -> dict[str, tuple[str, ...]]:
    """Map each public parameter to the internal keys that it depends on, by propagating NaN."""
    shape = (1, 1, distribution.n_coordinates)
    params = distribution.initialize_params(np.full(shape, 0.5), np.ones(shape))
    by_key = {
        key: distribution.to_public_params(params | {key: value * np.nan})
        for key, value in params.items()
    }
    return {
        name: tuple(key for key, public in by_key.items() if np.isnan(public[name]).any())
        for name in distribution.to_public_params(params)
    }


class FixedParameters:
    """Applies --fix to a mixture. It is false if no parameter is fixed."""

    def __init__(self, distribution: Distribution, parameters: Sequence[FixedParameter]) -> None:
        self.parameters = tuple(parameters)
        self.weight_components = [fixed.component for fixed in parameters if fixed.name == WEIGHT]
        has_constraints = len(self.weight_components) < len(parameters)
        self.dependencies = find_dependencies(distribution) if has_constraints else {}
        constraints = [
            _Constraint(block, fixed.name, keys, fixed.component)
            for fixed in parameters
            for block in distribution.blocks
            if (keys := self.dependencies.get(block.prefix + fixed.name))
        ]
        # A function of several keys, such as a gamma's scale, is restored after the keys are.
        self.constraints = sorted(constraints, key=lambda constraint: len(constraint.keys))
        self.internal_keys = {key for constraint in constraints for key in constraint.keys}

    def __bool__(self) -> bool:
        return bool(self.parameters)

    def __contains__(self, name: str) -> bool:
        """Whether the parameter `name` is fixed in all components."""
        return any(fixed[1:] == (ALIASES.get(name, name), None) for fixed in self.parameters)

    def get_mask(self, public_key: str, size: int) -> Array:
        """Return in which of `size` components a prefixed public parameter cannot vary."""
        if public_key == WEIGHT:
            mask = _make_mask(self.weight_components, size)
            return mask | (bool(self.weight_components) and (~mask).sum() == 1)  # they sum to 1
        keys = self.dependencies.get(public_key)
        return _make_mask([c.component for c in self.constraints if c.keys == keys], size)

    def count_parameters(self, k: int, n_weights: int) -> int:
        """Return the number of free parameters that are removed from a mixture of k components."""
        count = min(int(_make_mask(self.weight_components, n_weights).sum()), n_weights - 1)
        for keys, (block, name, *_) in {c.keys: c for c in self.constraints}.items():
            components = [c.component for c in self.constraints if c.keys == keys]
            count += _count_scalars(block, name, keys[0], int(_make_mask(components, k).sum()))
        return count

    def add_masks(self, stats: Stats) -> Stats:
        """Return `stats` with the masks (k,) that estimates of a scale need for fixed locations."""
        for block, _, keys, component in self.constraints:
            if keys[0].removeprefix(block.prefix) in ("mean", COEFFICIENTS) and len(keys) == 1:
                mask = _make_mask([component], stats[block.prefix + "count"].shape[1])
                key = block.prefix + IS_LOCATION_FIXED
                stats = stats | {key: mask | stats.get(key, False)}
        return stats

    def constrain_m_step(self, estimates: Params, params: Params, stats: Stats) -> Params:
        """Replace `estimates`, the M-step from `params`, by the step given the fixed values."""
        for prefix, block in {c.block.prefix: c.block for c in self.constraints}.items():
            family = block.distribution
            constraints = [
                constraint
                for constraint in self.constraints
                if constraint.block.prefix == prefix and constraint.name != MASS_PROBABILITIES
            ]
            if constraints and isinstance(family, Univariate) and len(family.domains) > 1:
                stepped = _take_scoring_step(family, constraints, params, stats)
                components = [constraint.component for constraint in constraints]
                estimates = estimates | {
                    key: _select_components(components, value, estimates[key])
                    for key, value in block.add_prefix(stepped).items()
                    if key in estimates
                }
        return self.restore(estimates, params)

    def restore(self, proposed: Params, current: Params) -> Params:
        """Return `proposed` with the fixed parameters at their values in `current`."""
        if self.weight_components:
            weight = current[WEIGHT]
            is_fixed = self.get_mask(WEIGHT, weight.shape[1])
            if not is_fixed.all():  # the free weights keep their ratios and their total
                free = proposed[WEIGHT] * ~is_fixed
                scale = (weight * ~is_fixed).sum(1, keepdims=True) / free.sum(1, keepdims=True)
                weight = np.where(is_fixed, weight, free * scale)
            proposed = proposed | {WEIGHT: weight}
        return self._restore_components(proposed, current)

    def _restore_components(self, proposed: Params, current: Params) -> Params:
        for block, name, keys, component in self.constraints:
            restored = current
            if len(keys) > 1:
                family = block.distribution
                new, old = (
                    family.to_public_params(block.extract_params(p)) for p in (proposed, current)
                )
                restored = block.add_prefix(family.from_public_params(new | {name: old[name]}))
            proposed = proposed | {
                key: _select_components([component], restored[key], proposed[key]) for key in keys
            }
        return proposed

    def get_weight_coordinates(self, params: Params, n: float) -> LocalCoordinates:
        """Return coordinates for the free weights: each fixed weight is a simplex of its own."""
        weight = params[WEIGHT]
        is_fixed = self.get_mask(WEIGHT, weight.shape[1])
        return parameters.make_simplex_coordinates(WEIGHT, weight, is_fixed.cumsum() * is_fixed, n)

    def restrict_coordinates(self, full: LocalCoordinates, params: Params) -> LocalCoordinates:
        """Return the distribution's coordinates without those that move only fixed parameters."""
        if not self.constraints:
            return full

        def get_params(z: Array) -> Params:
            return self._restore_components(full.to_params(z), params)

        moved = get_params(np.eye(full.size + 1, full.size))  # the last row is the origin
        vectors = ParamLayout(moved).flatten(moved)
        basis = np.eye(full.size)[(vectors[:-1] != vectors[-1]).any(1)]
        return LocalCoordinates(len(basis), lambda z: get_params(z @ basis))


def _make_mask(components: Sequence[int | None], size: int) -> Array:
    return np.array([None in components or index in components for index in range(size)], bool)


def _select_components(components: Sequence[int | None], selected: Array, other: Array) -> Array:
    """Return `selected` (b, k, ...) in `components`, and `other` in the rest."""
    mask = _make_mask(components, other.shape[1])
    return np.where(mask.reshape(-1, *[1] * (other.ndim - 2)), selected, other)


def _count_scalars(block: Block, name: str, key: str, k: int) -> int:
    """Return the number of free scalars in the public parameter `name` of k components."""
    family, key = block.distribution, key.removeprefix(block.prefix)
    if name == MASS_PROBABILITIES:
        return k * len(block.masses)
    if block.design and name == COEFFICIENTS:
        return k * family.d * block.design.size
    if isinstance(family, Elliptical) and key != "mean":
        return family.structure.count_parameters(k, family.d) if key == "covariance" and k else k
    return family.count_parameters(k) if len(family.domains) == 1 else k * family.d


def _take_scoring_step(
    family: Univariate, constraints: Sequence[_Constraint], params: Params, stats: Stats
) -> Params:
    """Return the parameters after a step of Fisher scoring along the constraints, on link scales.

    The family's own M-step may estimate its parameters jointly, so a mask alone is not enough.
    With inverse information C and a constraint's gradient a, C - C a a' C / (a' C a) replaces C.
    """
    block, domains = constraints[0].block, family.domains
    params, stats = block.extract_params(params), block.extract_params(stats)
    if isinstance(regression := build_marginal_distribution(block), Regression):
        params = regression.get_centered_params(params)
    rows = Rows(np.zeros((family.d, 1)), arrays={EXPOSURE: np.array([family.spec.exposure])})
    cell = family.get_row_params(params, rows)
    units = {key: unit[..., 0] for key, unit in family.get_link_units(cell).items()}
    inverse = _compute_inverse_information(family, cell, stats)
    for constraint in constraints:
        name = constraint.name
        if isinstance(regression, Regression) and name == COEFFICIENTS:
            name = regression.location
        normal = _compute_constraint_gradient(family, params, name)
        column = np.matvec(inverse, normal)
        row = np.vecmat(normal, inverse) / np.vecdot(normal, column)[..., None]
        reduced = inverse - np.nan_to_num(column[..., None] * row[..., None, :], posinf=0, neginf=0)
        inverse = _select_components([constraint.component], reduced, inverse)
    gradient = family.compute_gradient(params, stats)
    scores = [
        gradient[key] * domain.compute_link_derivative(params[key])
        for key, domain in domains.items()
    ]
    step = SCORING_DAMPING * np.matvec(inverse, np.stack(scores, -1))
    limits = [
        units[key] if domains[key] is Domain.REAL else np.fmin(units[key], 1) for key in domains
    ]
    step /= np.maximum((np.abs(step) / np.stack(np.broadcast_arrays(*limits), -1)).max(-1), 1)[
        ..., None
    ]
    stepped = {
        key: domains[key].apply_link_step(params[key], step[..., j])
        for j, key in enumerate(domains)
    }
    return family.project_to_feasible(stepped, params)


def _compute_inverse_information(family: Univariate, cell: Params, stats: Stats) -> Array:
    """Return the derivative (b, k, d, keys, keys) of the M-step with respect to the total score."""
    domains, units = family.domains, family.get_link_units(cell)
    params = {key: cell[key] for key in domains}
    zeros = {key: np.zeros_like(value) for key, value in params.items()}
    row_stats = family.compute_expected_terms(cell, zeros)
    origin, columns = family.estimate(params, row_stats), []
    for key in domains:
        score = DIFFERENCE_STEP / units[key]
        moved = family.estimate(params, family.compute_expected_terms(cell, zeros | {key: score}))
        steps = [
            (moved[j] - origin[j]) / domains[j].compute_link_derivative(params[j]) for j in domains
        ]
        columns.append(np.concatenate(steps, -1) / score)
    row_count = family.count_observations(stats)[..., None] / family.count_observations(row_stats)
    inverse = np.stack(columns, -1) / row_count[..., None]
    return np.nan_to_num(inverse + inverse.mT, posinf=0, neginf=0) / 2


def _compute_constraint_gradient(family: Univariate, params: Params, name: str) -> Array:
    """Return a multiple (b, k, d, keys) of the gradient of the parameter `name`, on link scales."""

    def get_value(key: str, step: float) -> Array:
        moved = params | {key: family.domains[key].apply_link_step(params[key], step)}
        return (moved | family.to_public_params(moved))[name]

    slopes = [
        get_value(key, DIFFERENCE_STEP) - get_value(key, -DIFFERENCE_STEP) for key in family.domains
    ]
    return np.stack(slopes, -1)
