"""The lognormal distribution: an independent normal in the logarithm of each column."""

from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from emcli.distributions.base import POSITIVES, DistributionFamily, FamilySpec
from emcli.distributions.capabilities import Derivation, HasExplanation, HasPrior, HasScale
from emcli.distributions.combinators.log_transform import LogTransform
from emcli.distributions.normal.gaussian import Normal
from emcli.distributions.parameters import Domain, Params, Stats
from emcli.rows import Array


class Lognormal(LogTransform, DistributionFamily, HasScale, HasExplanation, HasPrior):
    name = "lognormal"
    title = "Lognormal"
    support = POSITIVES
    public_location = "meanlog"
    prior_rank = 1
    formulas: ClassVar = {"": "meanlog = sum r log x / sum r"}
    derivation = Derivation(
        "-n log(sdlog) - sum (log x - meanlog)^2 / (2 sdlog^2) - sum log x - n log(2 pi) / 2",
        (
            "dL/d meanlog = (sum log x - n meanlog) / sdlog^2",
            "dL/d sdlog = sum (log x - meanlog)^2 / sdlog^3 - n / sdlog",
        ),
        ("meanlog = sum log x / n", "sdlog = sqrt(sum (log x - meanlog)^2 / n)"),
    )

    def __init__(self, spec: FamilySpec) -> None:
        DistributionFamily.__init__(self, spec)
        LogTransform.__init__(self, Normal(spec._replace(covariance="diag")), spec.columns)

    def compute_variance(self, params: Params) -> Array:
        return params["covariance"]

    @staticmethod
    def make_default_prior(n: float, mean: Array, covariance: Array) -> dict[str, Any]:
        return Normal.make_default_prior(n, mean, covariance)

    def add_prior(
        self, prior: Mapping[str, Any], params: Params, stats: Stats
    ) -> tuple[Stats, Array]:
        return self.inner.add_prior(prior, params, stats)

    def get_explained_sums(self, params: Params, stats: Stats) -> Params:
        sums = self.inner.get_explained_sums(params, stats)
        return {
            name.replace("x", "log x").replace("mean", "meanlog"): value
            for name, value in sums.items()
        }

    def to_public_params(self, params: Params) -> Params:
        return {"meanlog": params["mean"], "sdlog": np.sqrt(params["covariance"])}

    def get_public_domain(self, key: str) -> Domain:
        return super().get_public_domain("mean" if key == "meanlog" else key)

    def from_public_params(self, public: Params) -> Params:
        return {"mean": public["meanlog"], "covariance": public["sdlog"] ** 2}
