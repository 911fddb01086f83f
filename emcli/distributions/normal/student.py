"""Student's t: a normal whose precision is multiplied by a latent gamma variable u per row.

"covariance" holds the scale matrix. "tail" is 1 / df, in which the likelihood is smooth at the
normal limit.
"""

from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
from scipy.special import betaln, digamma, gammaln

from emcli.distributions import parameters
from emcli.distributions.base import FamilySpec, Kernel, Summarize
from emcli.distributions.capabilities import HasHeavyTails
from emcli.distributions.intervals import compute_log_t_cdf
from emcli.distributions.normal.conditional import Deviations, compute_deviations
from emcli.distributions.normal.elliptical import PSEUDOCOUNT, DeviationEvaluator, Elliptical
from emcli.distributions.parameters import Domain, Params, Stats
from emcli.distributions.univariate.gamma import solve_shape
from emcli.rows import Array, Rng, Rows

MAX_DF = 200.0  # beyond this, a t is indistinguishable from a normal
NEAR_NORMAL_DF = 10.0
# With tails heavier than Cauchy's, a component could collapse onto one row and absorb the outliers.
MIN_DF_IN_MIXTURE = 1.0


def _get_tail_bounds(tail: Array) -> tuple[float, float]:
    is_mixture = tail.shape[1] > 1
    return 1 / MAX_DF, 1 / MIN_DF_IN_MIXTURE if is_mixture else np.inf


class StudentT(Elliptical, HasHeavyTails):
    name = "t"
    title = "Student t"
    formulas: ClassVar = {"": "u = (df + d) / (df + distance^2); mean = sum r u x / sum r u"}

    def __init__(self, spec: FamilySpec) -> None:
        super().__init__(spec)
        self.domains = {**self.domains, "tail": Domain.POSITIVE}
        self.row_param_domains = {**self.row_param_domains, "tail": Domain.POSITIVE}

    def initialize_params(self, mean: Array, variance: Array) -> Params:
        return super().initialize_params(mean, variance) | {"tail": np.full(mean.shape[:2], 0.1)}

    def make_kernel(self, params: Params, offset: Array, has_missing: bool) -> Kernel:
        form, mean, factors = self.representation, params["mean"], self.factorize(params)
        evaluate = self.make_deviation_evaluator(params, offset)
        return Kernel(
            lambda rows: evaluate(compute_deviations(form, mean, factors, rows)),
            2 * mean.size + 4 * offset.size,
        )

    def make_deviation_evaluator(self, params: Params, offset: Array) -> DeviationEvaluator:
        form, df = self.representation, 1 / params["tail"][..., None]
        # Evaluate the special functions once for each possible number of observed values.
        n_observed = np.arange(self.d + 1)
        exponent = (df + n_observed) / 2
        constants = offset[..., None] + gammaln(exponent) - gammaln(df / 2)
        constants -= n_observed / 2 * np.log(df * np.pi)
        log_u_at_mean = digamma(exponent) - np.log(df / 2)

        def evaluate(deviation: Deviations) -> tuple[Array, Summarize]:
            observed = np.atleast_1d(deviation.n_observed)
            base = deviation.distance / df + 1
            log_base = np.log(base)

            def summarize(resp: Array) -> Stats:
                u = 2 * exponent[..., observed] / df / base
                log_u = log_u_at_mean[..., observed] - log_base
                return deviation.compute_sums(form, resp, resp * u) | {
                    "log u": np.vecdot(resp, log_u)
                }

            constant = constants[..., observed] - deviation.log_det / 2
            return constant - exponent[..., observed] * log_base, summarize

        return evaluate

    def get_precision_weights(self, params: Params, deviation: Deviations) -> Array:
        df = 1 / params["tail"][..., None]
        return (df + deviation.n_observed) / (df + deviation.distance)

    def maximize(self, params: Params, stats: Stats) -> Params:
        df = 2 * solve_shape((stats["mean_weight"] - stats["log u"]) / stats["count"] - 1)
        return super().maximize(params, stats) | {"tail": (1 / df).clip(*_get_tail_bounds(df))}

    def compute_gradient(self, params: Params, stats: Stats) -> Params:
        half_df = 0.5 / params["tail"]
        by_half_df = stats["count"] * (np.log(half_df) + 1 - digamma(half_df))
        by_half_df += stats["log u"] - stats["mean_weight"]
        return super().compute_gradient(params, stats) | {"tail": -2 * half_df**2 * by_half_df}

    def add_prior(
        self, prior: Mapping[str, Any], params: Params, stats: Stats
    ) -> tuple[Stats, Array]:
        """Add the normal's prior. df has none, so its count and sum of u - log u are restored."""
        extended, log_prior = super().add_prior(prior, params, stats)
        return extended | {
            "count": stats["count"],
            PSEUDOCOUNT: extended["count"] - stats["count"],
            "log u": stats["log u"] + prior["shrinkage"],
        }, log_prior

    def project_to_feasible(self, proposed: Params, safe: Params) -> Params:
        # Near the normal limit, the likelihood has a nearly linear ridge in the tail and the scale,
        # and steps overshoot the bound. Shorten the whole step, to stay on the ridge.
        tail, safe_tail = proposed["tail"], safe["tail"]
        is_on_ridge = (safe_tail > 1 / MAX_DF) & (safe_tail < 1 / NEAR_NORMAL_DF)
        overshoots = is_on_ridge & (tail < 1 / MAX_DF)
        if tail.shape[1] == 1 and overshoots.any():
            fraction = np.where(overshoots, (safe_tail - 1 / MAX_DF) / (safe_tail - tail), 1)[:, 0]
            proposed = {
                key: safe[key] + ((proposed[key] - safe[key]).T * fraction).T
                for key in self.domains
            }
        projected = super().project_to_feasible(proposed, safe)
        return projected | {"tail": projected["tail"].clip(*_get_tail_bounds(safe["tail"]))}

    def count_parameters(self, k: int) -> int:
        return super().count_parameters(k) + k

    def draw(self, component: Params, rng: Rng, template: Rows) -> Array:
        df = 1 / component["tail"]
        u = rng.chisquare(df, template.size) / df
        return (
            component["mean"][:, None]
            + self.draw_normal_deviations(component, rng, template.size) / u**0.5
        )

    def make_local_coordinates(self, params: Params, count: Array) -> parameters.LocalCoordinates:
        tail = params["tail"]
        low, high = _get_tail_bounds(tail)
        unit, to_bound = (tail + 0.1) / np.sqrt(count), np.minimum(tail - low, high - tail)
        tails = parameters.make_elementwise_coordinates("tail", tail, unit, to_bound)
        return parameters.concatenate_coordinates(
            [super().make_local_coordinates(params, count), tails]
        )

    def get_row_params(self, params: Params, rows: Rows) -> Params:
        return super().get_row_params(params, rows) | {"tail": params["tail"][..., None, None]}

    def compute_log_density(self, row_params: Params, x: Array) -> Array:
        df = 1 / row_params["tail"]
        constant = -betaln(df / 2, 0.5) - np.log(df * row_params["variance"]) / 2
        return constant - (df + 1) / 2 * np.log1p(self.standardize(row_params, x) ** 2 / df)

    def compute_scores(self, row_params: Params, x: Array) -> Params:
        df, residual = 1 / row_params["tail"], x - row_params["mean"]
        distance = residual**2 / row_params["variance"]
        u = (df + 1) / (df + distance)
        by_variance = (u * distance - 1) / 2
        by_df = digamma((df + 1) / 2) - digamma(df / 2) - np.log1p(distance / df)
        return {
            "mean": u * residual / row_params["variance"],
            "variance": by_variance,
            "tail": -df / 2 * by_df - by_variance,
        }

    def compute_log_tail(self, row_params: Params, x: Array, is_upper: bool) -> Array:
        z = self.standardize(row_params, x)
        return compute_log_t_cdf(1 / row_params["tail"], -z if is_upper else z)

    def get_link_units(self, row_params: Params) -> Params:
        return super().get_link_units(row_params) | {"tail": 1 + 0.1 / row_params["tail"]}

    def compute_expected_terms(self, row_params: Params, scores: Params) -> Stats:
        return super().compute_expected_terms(row_params, scores) | {
            "log u": -2 * row_params["tail"] * scores["tail"]
        }

    @property
    def has_independent_columns(self) -> bool:
        return self.d == 1  # even uncorrelated columns share their row's u

    def get_explained_sums(self, params: Params, stats: Stats) -> Params:
        sums = super().get_explained_sums(params, stats)
        weighted = {name.replace(" r ", " r u "): value for name, value in sums.items()}
        return {"sum r u": stats["mean_weight"], **weighted, "sum r log u": stats["log u"]}

    def to_public_params(self, params: Params) -> Params:
        scale = self.representation.to_matrix(params["covariance"])
        return {"mean": params["mean"], "scale": scale, "df": 1 / params["tail"]}

    def from_public_params(self, public: Params) -> Params:
        scale = self.representation.from_matrix(public["scale"])
        return {"mean": public["mean"], "covariance": scale, "tail": 1 / public["df"]}
