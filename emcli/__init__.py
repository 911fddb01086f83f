"""Maximum-likelihood and mixture models by the EM algorithm. docs/python.md describes the API."""

from emcli.errors import EmcliError
lazy from emcli.api import Fit, GroupFits, fit, fit_groups, fit_hmm, load, load_groups
lazy from emcli.results.check import CheckResult

__all__ = [
    "CheckResult",
    "EmcliError",
    "Fit",
    "GroupFits",
    "fit",
    "fit_groups",
    "fit_hmm",
    "load",
    "load_groups",
]
