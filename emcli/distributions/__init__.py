"""The registry of distribution families. See base.py for their interface."""

import importlib
from functools import cache

lazy from emcli.distributions.base import SUCCESSES, DistributionFamily
lazy from emcli.errors import UsageError

# Name -> class path. Modules are imported on demand, because some import SciPy.
REGISTRY = {
    "bernoulli": "emcli.distributions.univariate.binomial.Bernoulli",
    "binomial": "emcli.distributions.univariate.binomial.Binomial",
    "betabinomial": "emcli.distributions.univariate.beta_binomial.BetaBinomial",
    "normal": "emcli.distributions.normal.gaussian.Normal",
    "poisson": "emcli.distributions.univariate.counts.Poisson",
    "negbin": "emcli.distributions.univariate.counts.NegativeBinomial",
    "exponential": "emcli.distributions.univariate.gamma.Exponential",
    "gamma": "emcli.distributions.univariate.gamma.Gamma",
    "lognormal": "emcli.distributions.univariate.lognormal.Lognormal",
    "weibull": "emcli.distributions.univariate.weibull.Weibull",
    "gumbel": "emcli.distributions.univariate.gumbel.Gumbel",
    "beta": "emcli.distributions.univariate.beta.Beta",
    "t": "emcli.distributions.normal.student.StudentT",
    "categorical": "emcli.distributions.categorical.Categorical",
}
MIXED = "mixed"  # the name of a mixed-type product distribution
AUTO, ALL = "auto", "all"  # in --dist: choose per column; rank families for all columns

STRUCTURES = (
    *("EII", "VII", "EEI", "VEI", "EVI", "VVI", "EEE"),
    *("VEE", "EVE", "VVE", "EEV", "VEV", "EVV", "VVV"),
)
SHRINKAGE = "shrinkage"  # full matrices, under a prior that draws them together
STRUCTURE_NAMES = {
    SHRINKAGE: "VVV",
    "full": "VVV",
    "tied": "EEE",
    "diag": "VVI",
    "spherical": "VII",
}


@cache
def get_family(name: str) -> type[DistributionFamily]:
    module, _, class_name = REGISTRY[name].rpartition(".")
    return getattr(importlib.import_module(module), class_name)


def takes_trials(name: str | None) -> bool:
    """Return whether `name` is a family of success counts out of a number of trials."""
    return name is not None and name in REGISTRY and get_family(name).support is SUCCESSES


def resolve_trial_family(requested: str | None, is_grouped: bool) -> str:
    """Return the family for binary outcomes. `is_grouped` means that a row has several trials."""
    if requested in (None, "binomial") or not takes_trials(requested):
        return "binomial" if is_grouped else "bernoulli"
    if not is_grouped:
        raise UsageError(
            f"--dist {requested} needs several trials per row. Give success counts with --trials."
        )
    return str(requested)
