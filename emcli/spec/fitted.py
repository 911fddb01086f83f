"""`FittedModel`: a spec and its parameters, which is all that `predict` and `simulate` need."""

from dataclasses import dataclass, replace
from functools import cached_property

from emcli.distributions.parameters import Params
from emcli.em.model import Mixture
from emcli.spec.model import ModelSpec, build_model
from emcli.spec.schema import NUMBER, DataSchema


@dataclass(frozen=True, eq=False)
class FittedModel:
    spec: ModelSpec
    params: Params
    order: list[int]  # the mixture's components in output order, with any cure and noise last
    labels: list[str]  # of the mixture's components
    by: str | None = None
    group: str | None = None
    rows_per_subject: float | None = None  # on average

    @cached_property
    def model(self) -> Mixture:
        return build_model(self.spec)

    @property
    def schema(self) -> DataSchema:
        return self.spec.schema

    @property
    def k(self) -> int:
        """The number of reported components: with point masses, and without cure or noise."""
        return len(self.order) - len(self.model.extras.labels)

    def allow_intervals(self) -> FittedModel:
        """Return the same fit, able to score intervals in each column with a univariate CDF."""

        def censor(columns: list[str]) -> ModelSpec:
            censoring = self.schema.censoring._replace(columns=tuple(columns))
            return replace(self.spec, schema=self.schema._replace(censoring=censoring))

        if self.schema.random_effects:
            return self
        numeric = [c.name for c in self.spec.column_specs if c.kind == NUMBER]
        dependent = censor(numeric).find_dependent_columns()
        return replace(self, spec=censor([name for name in numeric if name not in dependent]))
