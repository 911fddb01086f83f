"""The quantities that get confidence intervals: parameters, quantiles and decision boundaries.

Each is the root in x of an excess, which is smooth in the parameters even where the quantity is an
integer or infinite. Intervals are found by inverting tests that the excess is 0.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from emcli.distributions.intervals import bisect_floats
from emcli.distributions.parameters import Domain, ParamLayout, Params
from emcli.em.marginal import Marginal
from emcli.em.model import Mixture
from emcli.inference.classification import Boundary
from emcli.rows import Array, Rows
from emcli.selection.result import FitResult

# Maps x (b or 1, q) to (b, q), which is positive where the quantity exceeds x.
type Excess = Callable[[Array], Array]


class Estimands(NamedTuple):
    """q scalar functions of the parameters."""

    values: Array  # (q,) at the fit
    bracket: Array  # (2, q), within which the excess decreases
    make_excess: Callable[[Params], Excess]

    def solve(self, params: Params, thresholds: Array | float = 0) -> Array:
        """Return the least x (b, q) at which the excess is at most `thresholds`."""
        excess, shape = self.make_excess(params), (len(params["weight"]), len(self.values))
        lower, upper = (np.broadcast_to(end, shape).copy() for end in self.bracket)
        return bisect_floats(lambda x: ~(excess(x) > thresholds), lower, upper)

    def mark_unbounded(self, limits: Array) -> Array:
        """Return `limits` (2, q), made infinite where they only reached an end of the bracket."""
        margin = 1e-9 * np.nan_to_num(np.diff(self.bracket, axis=0), posinf=0)
        is_at_end = np.abs(limits - self.bracket) <= margin
        return np.where(is_at_end, np.array([[-np.inf], [np.inf]]), limits)


class LinkedParameters:
    """A mixture's public parameters as vectors (b, q), with a link function for each element."""

    def __init__(self, model: Mixture, params: Params) -> None:
        self.model, public = model, model.to_public_params(params)
        self.layout = ParamLayout(public)
        self.values = self.layout.flatten(public)[0]
        domains = self.layout.flatten(_find_domains(model, public))[0]
        self.masks = {domain: domains == domain.value for domain in Domain}

    def compute_wald_limits(self, se: Params, critical_value: float) -> Array:
        """Return limits (2, q) that are symmetric on the link scale, and so within range."""
        steps = np.outer([-critical_value, critical_value], self.layout.flatten(se))
        for domain, mask in self.masks.items():
            values, step = self.values[mask], steps[:, mask]
            step = np.where(step == 0, 0, step / domain.compute_link_derivative(values))
            steps[:, mask] = domain.apply_link_step(values, step.clip(-500, 500))
        return steps

    def make_estimands(self, is_selected: Array) -> Estimands:
        masks = [self.masks[domain][is_selected] for domain in (Domain.REAL, Domain.PROBABILITY)]

        def apply_links(x: Array) -> Array:
            return np.where(masks[0], x, np.log(np.where(masks[1], x / (1 - x), x)))

        def make_excess(params: Params) -> Excess:
            values = self.layout.flatten(self.model.to_public_params(params))[:, is_selected]
            linked = apply_links(values)
            return lambda x: linked - apply_links(x)

        bracket = np.array([np.where(masks[0], -np.inf, 0), np.where(masks[1], 1, np.inf)])
        return Estimands(self.values[is_selected], bracket, make_excess)


def _find_domains(model: Mixture, public: Params) -> Params:
    """Return the `Domain` value of each element of `public`."""
    domains = model.weights.public_domains.copy()
    for block in model.distribution.blocks:
        for key in block.extract_params(public).keys() - domains.keys():
            domains[block.prefix + key] = block.distribution.get_public_domain(key)
    codes = {key: np.full(value.shape, domains[key].value) for key, value in public.items()}
    for code in codes.values():
        if code.ndim == 4:  # of a matrix, only the diagonal is positive
            code[:] = np.where(np.eye(code.shape[-1]), Domain.POSITIVE.value, Domain.REAL.value)
    return codes


def make_quantile_estimands(
    result: FitResult, probabilities: Array, arrays: Mapping[str, Array]
) -> Estimands:
    """Return quantiles before any truncation, each at its own covariates in `arrays`."""
    like = Rows(np.empty((1, len(probabilities))), arrays=arrays)

    def make_excess(params: Params) -> Excess:
        marginal = Marginal(result.model, params, like=like)

        def compute_excess(x: Array) -> Array:
            below, above = (marginal.compute_tail(x, is_upper) for is_upper in (False, True))
            cumulative_hazard = -np.where(below < 0.5, np.log1p(-below), np.log(above))
            return np.log(-np.log1p(-probabilities) / np.abs(cumulative_hazard))

        return compute_excess

    values = Marginal(result.model, result.params, like=like).compute_quantiles(probabilities)[0]
    return Estimands(values, np.outer([-np.inf, np.inf], np.ones(len(values))), make_excess)


def make_boundary_estimands(result: FitResult, boundaries: Sequence[Boundary]) -> Estimands:
    """Return the decision boundaries, whose excess is the posterior log odds of the two sides."""
    values, below, above = map(np.array, zip(*boundaries, strict=True))
    rows, indices = result.sampler.get_sample().rows, np.arange(len(values))
    like = rows.take(np.zeros_like(indices))  # whose trials or exposure are those of every row

    def make_excess(params: Params) -> Excess:
        marginal = Marginal(result.model, params, like=like)

        def compute_excess(x: Array) -> Array:
            joint = marginal.compute_log_joint(np.floor(x + 0.5) if marginal.is_discrete else x)
            return joint[:, below, indices] - joint[:, above, indices]

        return compute_excess

    observed = rows.x[0][~np.isin(rows.x[0], result.model.extras.masses)]
    midpoints = (values[1:] + values[:-1]) / 2
    ends = np.r_[observed.min(), midpoints, observed.max()]
    return Estimands(values, np.array([ends[:-1], ends[1:]]), make_excess)
