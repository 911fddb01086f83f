"""The base class of the normal and t distributions: a mean and a structured covariance.

Statistics are sums about the current means, which avoids cancellation. "first" and "second" are the
weighted sums of deviations and of their outer products. "mean_weight" and "count" are the total
weights of a mean and of a covariance.
"""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from emcli.distributions import parameters
from emcli.distributions.base import IS_LOCATION_FIXED, DistributionFamily, FamilySpec, Summarize
from emcli.distributions.capabilities import (
    HasCovarianceStructure,
    HasExplanation,
    HasLocation,
    HasPrior,
    HasScale,
)
from emcli.distributions.normal.conditional import Deviations, compute_deviations
from emcli.distributions.normal.covariance import DENSE, DIAGONAL, CovarianceRepresentation, Factors
from emcli.distributions.normal.structures import (
    Structure,
    make_covariance_coordinates,
    make_mean_coordinates,
)
from emcli.distributions.parameters import Domain, Params, Stats
from emcli.rows import Array, Rng, Rows
lazy from emcli.distributions.normal.shrinkage import ShrinkagePrior

MAX_FULL_MATRIX_COLUMNS = 500
PSEUDOCOUNT = "pseudocount"  # in statistics: rows that count toward the covariances alone

type DeviationEvaluator = Callable[[Deviations], tuple[Array, Summarize]]


class Elliptical(
    DistributionFamily, HasScale, HasCovarianceStructure, HasExplanation, HasLocation, HasPrior
):
    prior_rank = 1

    def __init__(self, spec: FamilySpec) -> None:
        super().__init__(spec)
        # A covariance extrapolated out of its domain gives a NaN likelihood, and is rejected.
        self.domains = {"mean": Domain.REAL, "covariance": Domain.REAL}
        self.row_param_domains = {"mean": Domain.REAL, "variance": Domain.POSITIVE}
        self.structure = Structure.from_name(spec.covariance, self.d)
        self.representation = self.structure.representation
        self._latest: tuple[Array, Factors] | None = None

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_latest": None}

    def factorize(self, params: Params) -> Factors:
        """Factorize the covariances. The latest result is cached, since a step reuses it."""
        latest, covariance = self._latest, params["covariance"]
        if latest is None or latest[0] is not covariance:
            latest = self._latest = covariance, self.representation.factorize(covariance)
        return latest[1]

    def initialize_params(self, mean: Array, variance: Array) -> Params:
        return {"mean": mean, "covariance": self.representation.from_variances(variance)}

    @abstractmethod
    def make_deviation_evaluator(self, params: Params, offset: Array) -> DeviationEvaluator:
        """Return `Kernel.evaluate` as a function of the rows' deviations from their means."""

    def get_precision_weights(self, params: Params, deviation: Deviations) -> Array | float:
        """Return the expected factor (b, k, m) on each row's precision: 1 for a normal."""
        return 1.0

    def maximize(self, params: Params, stats: Stats) -> Params:
        shift, scatter = self.center_statistics(stats)
        covariance = self.structure.estimate(scatter, _count_rows(stats), params["covariance"])
        return {
            "mean": params["mean"] + shift,
            "covariance": self.representation.symmetrize(covariance),
        }

    def center_statistics(self, stats: Stats) -> tuple[Array, Array]:
        """Return the M-step's shift of the means, and the scatter about the shifted means."""
        shift = self._compute_mean_shift(stats)
        return shift, stats["second"] - self.representation.outer(shift, stats["first"])

    def _compute_mean_shift(self, stats: Stats) -> Array:
        shift = stats["first"] / stats["mean_weight"][..., None]
        if IS_LOCATION_FIXED in stats:
            shift[:, stats[IS_LOCATION_FIXED]] = 0
        return shift

    def compute_gradient(self, params: Params, stats: Stats) -> Params:
        form, covariance = self.representation, params["covariance"]
        precision = self.factorize(params).precision
        excess = stats["second"] - form.broadcast(_count_rows(stats)) * covariance
        return {
            "mean": form.apply_matrix(precision, stats["first"]),
            "covariance": form.multiply_matrices(
                precision, form.multiply_matrices(excess, precision)
            )
            / 2,
        }

    def compute_feasible_gradient(self, params: Params, stats: Stats, target: Params) -> Params:
        """Replace the scatter by its projection onto the structure, which is in `target`.

        The gradient's component normal to a nonlinear constraint would give the accelerator a false
        curvature.
        """
        if not self.structure.is_convex:
            stats = stats | {
                "second": self.representation.broadcast(_count_rows(stats)) * target["covariance"]
            }
        return self.compute_gradient(params, stats)

    def project_to_feasible(self, proposed: Params, safe: Params) -> Params:
        projected = super().project_to_feasible(proposed, safe)
        if self.spec.shrinkage:
            return self.apply_variance_floor(self.spec.shrinkage, projected)
        if self.structure.is_convex:
            return projected
        return self.apply_structure(projected, np.ones(safe["mean"].shape[:2]))

    def count_parameters(self, k: int) -> int:
        return k * self.d + self.structure.count_parameters(k, self.d)

    def make_local_coordinates(self, params: Params, count: Array) -> parameters.LocalCoordinates:
        mean, covariance = params["mean"], params["covariance"]
        means = make_mean_coordinates(mean, self.representation.to_matrix(covariance), count)
        covariances = make_covariance_coordinates(self.structure, covariance, count)
        return parameters.concatenate_coordinates([means, covariances])

    def compute_moments(self, params: Params) -> tuple[Array, Array]:
        return params["mean"], self.representation.get_variances(params["covariance"])

    def compute_conditional_moments(
        self, params: Params, rows: Rows
    ) -> tuple[Array, Array | float]:
        """Return each value's mean and variance (b, k, d, m), given its row's observed values."""
        mean, factors = params["mean"], self.factorize(params)
        deviation = compute_deviations(self.representation, mean, factors, rows)
        variance = deviation.conditional.get_variances() if deviation.conditional else 0.0
        return mean[..., None] + deviation.delta, variance

    def impute(self, params: Params, rows: Rows, resp: Array) -> Array:
        return (self.compute_conditional_moments(params, rows)[0][0] * resp[:, None]).sum(0)

    def draw_normal_deviations(self, component: Params, rng: Rng, size: int) -> Array:
        """Draw (d, size) values from the normal with mean 0 and the covariance of `component`."""
        standard = rng.standard_normal((self.d, size))
        return self.representation.correlate_draws(component["covariance"], standard)

    @property
    def has_public_matrices(self) -> bool:
        """Whether public covariances are full matrices. Wide diagonal ones would be too large."""
        return self.has_correlations or self.d <= MAX_FULL_MATRIX_COLUMNS

    def to_json(self, value: Array) -> Any:
        return value.tolist()

    def from_json(self, value: Any) -> Array:
        return np.array(value, float)

    # HasPrior

    @staticmethod
    def make_default_prior(n: float, mean: Array, covariance: Array) -> dict[str, Any]:
        """Return Fraley and Raftery's (2007) prior. Each fit divides its scale by k^(2/d)."""
        d = len(mean)
        scale = covariance * n / max(n - 1, 1)
        if n <= d or not np.isfinite(DENSE.factorize(scale).log_det):
            scale = np.diag(np.diag(scale))
        return {"mean": mean.tolist(), "shrinkage": 0.01, "dof": d + 2, "scale": scale.tolist()}

    def add_prior(
        self, prior: Mapping[str, Any], params: Params, stats: Stats
    ) -> tuple[Stats, Array]:
        form, (_, k, d) = self.representation, params["mean"].shape
        scale = form.from_matrix(np.array(prior["scale"])) / k ** (2 / d)
        if self.structure.is_spherical:  # one inverse gamma for a spherical variance
            scale, pseudocount = np.full(d, scale.mean() / d), (prior["dof"] + 2) / d
        else:  # an inverse Wishart for a matrix, an inverse gamma for each variance of a diagonal
            pseudocount = prior["dof"] + 1 + (d if form is DENSE else 1)
        if self.structure.is_shared:
            scale, pseudocount = scale / k, pseudocount / k
        pseudocount += 1  # the mean's prior has the component's covariance too
        from_prior_mean = np.array(prior["mean"]) - params["mean"]
        second = scale + prior["shrinkage"] * form.outer(from_prior_mean, from_prior_mean)
        factors = self.factorize(params)
        trace = form.compute_product_trace(second, factors.precision)
        extended = {
            "count": stats["count"] + pseudocount,
            "mean_weight": stats["mean_weight"] + prior["shrinkage"],
            "first": stats["first"] + prior["shrinkage"] * from_prior_mean,
            "second": stats["second"] + second,
        }
        return stats | extended, (pseudocount * factors.log_det + trace).sum(1) / -2

    # Shrinkage

    def add_pseudo_rows(self, stats: Stats, count: Array | float, scatter: Array) -> Stats:
        """Return `stats` plus `count` rows with the matrices `scatter`, in the covariances."""
        second = stats["second"] + self.representation.from_matrix(scatter)
        return stats | {
            "second": second,
            PSEUDOCOUNT: stats.get(PSEUDOCOUNT, 0) + np.asarray(count),
        }

    def apply_variance_floor(self, prior: ShrinkagePrior, params: Params) -> Params:
        form, covariance = self.representation, params["covariance"]
        deficit = prior.compute_deficit(form.to_matrix(covariance))
        return params | {"covariance": covariance + form.from_matrix(deficit)}

    # HasUnivariateCdf

    def get_row_params(self, params: Params, rows: Rows) -> Params:
        variance = self.representation.get_variances(params["covariance"])
        return {"mean": params["mean"][..., None], "variance": variance[..., None]}

    def get_link_units(self, row_params: Params) -> Params:
        return {"mean": np.sqrt(row_params["variance"]), "variance": np.ones(1)}

    def compute_quantile_derivatives(self, row_params: Params, x: Array) -> Params:
        return {"mean": np.ones(1), "variance": (x - row_params["mean"]) / 2}

    def compute_expected_terms(self, row_params: Params, scores: Params) -> Stats:
        variance = row_params["variance"]
        return {"first": variance * scores["mean"], "second": 2 * variance * scores["variance"]}

    def standardize(self, row_params: Params, x: Array) -> Array:
        return (x - row_params["mean"]) / np.sqrt(row_params["variance"])

    # HasLocation

    def compute_location_information(self, row_params: Params) -> Array:
        return 1 / row_params["variance"]

    def compute_row_mean(self, row_params: Params) -> Array:
        return row_params["mean"]

    # HasScale

    def compute_variance(self, params: Params) -> Array:
        return params["covariance"]

    @property
    def minimum_rows(self) -> int:
        if self.structure.is_shared or self.is_scale_fixed:
            return 0
        return self.d + 2 if self.structure.has_free_matrices else 3

    @property
    def is_scale_fixed(self) -> bool:
        return not self.spec.fixed.isdisjoint(("sd", "covariance", "scale"))

    # HasCovarianceStructure

    def apply_structure(self, params: Params, weight: Array) -> Params:
        return params | {
            "covariance": self.structure.project_covariance(params["covariance"], weight)
        }

    def compute_structure_gains(
        self, params: Params, stats: Stats, names: Sequence[str]
    ) -> list[float]:
        _, scatter = self.center_statistics(stats)
        count, current = _count_rows(stats), params["covariance"]

        def compute_structure_q(name: str) -> float:
            structure = Structure.from_name(name, self.d)
            convert = (
                self.representation.get_variances
                if structure.representation is DIAGONAL
                else self.representation.to_matrix
            )
            covariance = convert(current)
            for _ in range(1 if structure.has_closed_form else 3):
                covariance = structure.estimate(convert(scatter), count, covariance)
            form = structure.representation
            return compute_q(form, form.factorize(covariance), convert(scatter), count).item()

        before = compute_q(
            self.representation, self.factorize(params), stats["second"], count
        ).item()
        return [compute_structure_q(name) - before for name in names]

    @property
    def is_spherical(self) -> bool:
        return self.structure.is_spherical

    @property
    def has_correlations(self) -> bool:
        return self.structure.code[2] != "I"

    # HasExplanation

    def get_explained_sums(self, params: Params, stats: Stats) -> Params:
        shift, weight = self._compute_mean_shift(stats), stats["mean_weight"][..., None]
        about_old_mean = self.representation.get_variances(stats["second"])
        return {
            "sum r x": stats["first"] + weight * params["mean"],
            "sum r (x - mean)^2": about_old_mean - shift * (2 * stats["first"] - weight * shift),
        }


def _count_rows(stats: Stats) -> Array:
    """Return the total weight (b, k) of each covariance."""
    return stats["count"] + stats[PSEUDOCOUNT] if PSEUDOCOUNT in stats else stats["count"]


def compute_q(
    form: CovarianceRepresentation, factors: Factors, scatter: Array, count: Array
) -> Array:
    """Return the part (b,) of Q that depends on the means and the covariances."""
    trace = form.compute_product_trace(scatter, factors.precision)
    return (count * factors.log_det + trace).sum(1) / -2
