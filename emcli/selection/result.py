"""`FitResult`: a finished fit, as the engine holds it."""

from typing import NamedTuple

from emcli.distributions.parameters import Params
from emcli.em.dataset import Dataset
from emcli.em.evaluation import Assessment
from emcli.em.model import Mixture
from emcli.em.run import Run
from emcli.selection.plan import Plan
from emcli.selection.search.sampling import Sampler
from emcli.spec.model import ModelSpec
lazy from emcli.selection.search.candidates import Candidate
lazy from emcli.selection.search.halving import SearchResult


class SearchOutcome(NamedTuple):
    is_stable: bool = True  # whether another seed would probably give the same
    is_at_limit: bool = False  # whether `auto` stopped while the criterion was improving
    is_costly: bool = False  # if so, variants of the model start from this fit
    is_stacked: bool = False  # if so, the linear form of its model is accurate on its rows


class BestRun(NamedTuple):
    run: Run
    spec: ModelSpec
    model: Mixture
    ranked: "list[Candidate]"  # best first; the run is of the first
    search_outcome: SearchOutcome


class FitResult(NamedTuple):
    plan: Plan  # whose spec is that of the selected model
    model: Mixture
    data: Dataset
    sampler: Sampler
    run: Run
    assessment: Assessment
    order: list[int]  # the model's components in the report's order; without cure and noise
    candidates: "list[Candidate]"  # best first; none for a given start
    search_outcome: SearchOutcome

    @property
    def params(self) -> Params:
        return self.run.end.params

    @property
    def k(self) -> int:
        """The distribution's components, without any point masses."""
        return self.model.count_components(self.params)

    @property
    def score(self) -> float:
        """The criterion. Lower is better."""
        return self.assessment.criteria.get_value(self.plan.criterion)

    @property
    def search_result(self) -> SearchResult | None:
        return self.candidates[0].search_result if self.candidates else None

    @property
    def is_degenerate(self) -> bool:
        """Whether the search found only fits with a degenerate component."""
        return bool(self.candidates) and not self.candidates[0].is_nondegenerate

    @property
    def rank(self) -> tuple[bool, float]:
        """A sort key: non-degenerate fits come first, and then the lowest criterion."""
        return self.is_degenerate, self.score

    @property
    def uses_extras(self) -> bool:
        """False if automatic noise is the most probable component of no row."""
        return not self.plan.is_noise_automatic or bool(self.assessment.assigned[-1] > 0)

    @property
    def full_order(self) -> list[int]:
        """`order`, followed by the indices of any cure fraction and noise."""
        return [*self.order, *range(len(self.order), self.params["weight"].shape[1])]

    def get_label(self, index: int) -> int | str:
        """Return the number or name under which the component `index` is reported."""
        if index < len(self.plan.class_names):
            return self.plan.class_names[index]
        if index in self.order:
            return self.order.index(index) + 1
        return self.model.extras.labels[index - len(self.order)]
