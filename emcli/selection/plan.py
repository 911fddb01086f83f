"""`Plan`, the engine's whole input besides the rows, and the candidate models that it calls for."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from emcli.distributions.parameters import Params
from emcli.em import dataset
from emcli.em.convergence import StoppingRule
from emcli.em.dataset import Dataset
from emcli.em.model import Mixture
from emcli.em.run import Runner
from emcli.errors import Progress
from emcli.rows import Array
from emcli.selection.search.sampling import CoordinateMap
from emcli.spec.model import ModelSpec, Range
lazy from emcli.selection.default_prior import compute_default_prior


class Start(NamedTuple):
    """A start that the user gives."""

    k: int  # counting any point masses
    public_params: Params  # (1, k, ...) each; any may be left out


class Plan(NamedTuple):
    """A spec, what is left open in it, and how to search."""

    spec: ModelSpec
    ks: range | None = None  # None: continue while the criterion improves
    structures: tuple[str, ...] = ("full",)
    has_default_structures: bool = False
    tries_every_structure: bool = True  # at every k, and not only the promising ones
    criterion: str = "bic"
    detects_masses: bool = False  # besides those in the spec
    may_be_poisson: tuple[str, ...] = ()  # columns for which that is a candidate
    noise: bool | None = False  # None: a candidate, if there are outliers
    is_noise_automatic: bool = False
    inlier_range: Range | None = None  # rows outside it start in the noise
    cure: bool | None = False  # None: a candidate, if there are right-censored values
    prior: bool = False
    class_names: tuple[str, ...] = ()  # of --known
    start: Start | None = None
    starts: int | None = None  # in each round of the search
    rule: StoppingRule = StoppingRule()
    accelerate: bool = True
    seed: int = 0

    @property
    def has_choice(self) -> bool:
        """Whether there is more than one candidate model."""
        return self.ks is None or len(self.ks) * len(self.structures) > 1

    def relax_tolerance(self, passes: int) -> Plan:
        """Return the plan whose default tolerance is relaxed after `passes`. A given one is not."""
        is_default = self.rule.stop == "auto" and self.rule.tol is None
        return self._replace(rule=self.rule._replace(relax_after=passes)) if is_default else self

    def make_runner(
        self, model: Mixture, is_collapsed: Callable[[Params], Array], progress: Progress
    ) -> Runner:
        """Return a runner of `model` under the user's stopping rule."""
        tick = partial(progress, "Running EM", None)
        return Runner(model, self.rule, is_collapsed, self.accelerate, tick)

    def make_specs(self, data: Dataset) -> dict[str, ModelSpec]:
        """Return a complete spec for each covariance structure, by the structure's name."""
        spec = replace(
            self.spec,
            prior=compute_default_prior(self.spec, data) if self.prior else None,
            shrinkage=None,
            has_cure=bool(self.cure),
            noise_range=dataset.compute_ranges(data) if self.noise else None,
            is_noise_weight_constant=self.spec.is_noise_weight_constant or self.is_noise_automatic,
        )
        return {name: replace(spec, covariance=name) for name in self.structures}


def make_geometry(model: Mixture, inlier_range: Range | None = None) -> CoordinateMap:
    return CoordinateMap(model.distribution, model.extras.masses, inlier_range)
