"""`ModelSpec`, the one description of a model, and the mixture that is built from it."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from emcli.distributions import get_family
from emcli.distributions.base import Distribution, DistributionFamily, FamilySpec, PointMass
from emcli.distributions.capabilities import (
    HasCovarianceStructure,
    HasPrior,
    HasScale,
    HasUnivariateCdf,
)
from emcli.distributions.combinators.fixed_components import FixedComponents, NoiseComponent
from emcli.distributions.design import Design
from emcli.em.fixed import FixedParameter
from emcli.em.latent import LatentStructure
from emcli.em.model import Mixture
from emcli.em.weights import Weights
from emcli.rows import COVARIATES, WEIGHT_COVARIATES, Array
from emcli.spec.schema import DIMENSIONS, ColumnSpec, DataSchema, get_terms
lazy from emcli.distributions.combinators.censoring import CensoredDistribution
lazy from emcli.distributions.combinators.composite import ProductDistribution
lazy from emcli.distributions.combinators.log_transform import LogTransformedDistribution
lazy from emcli.distributions.combinators.point_masses import WithPointMasses
lazy from emcli.distributions.combinators.random_effects import RandomEffects
lazy from emcli.distributions.combinators.regression import build_regression
lazy from emcli.distributions.normal.elliptical import Elliptical
lazy from emcli.distributions.normal.shrinkage import ShrinkagePrior
lazy from emcli.em.logit_weights import ConstantNoiseWeights, LogitWeights
lazy from emcli.em.markov import MarkovChain, MarkovWeights
lazy from emcli.em.subjects import SharedComponents
lazy from emcli.em.truncation import Truncation

type Range = tuple[Array, Array]  # each column's lowest and highest value, (d,) each
type OptionalShrinkage = ShrinkagePrior | None  # a field's annotation would load the lazy import


class BlockSpec(NamedTuple):
    """The columns that share a family. Blocks are independent within a component."""

    family: str
    column_specs: tuple[ColumnSpec, ...]

    @property
    def columns(self) -> tuple[str, ...]:
        return tuple(column.name for column in self.column_specs)


@dataclass(frozen=True, eq=False)
class ModelSpec:
    """Everything about a model but its number of components and its parameters.

    `schema` gives each column's family, transform and point masses, and the censoring and
    covariates. A detector takes a spec and returns a new one.
    """

    schema: DataSchema
    covariance: str = "full"
    trials: float = 1.0  # the largest number of trials in a row
    exposure: float = 1.0  # the mean exposure
    design: Design | None = None  # of `schema.location_covariates`, scaled to the fitted rows
    weight_design: Design | None = None  # of `schema.weight_covariates`
    fixed: tuple[FixedParameter, ...] = ()
    zero_count: int = 0  # of the probabilities in a Markov chain's start
    prior: Mapping[str, Any] | None = None  # of `prior_block`
    shrinkage: OptionalShrinkage = None  # once the search has estimated it
    has_cure: bool = False
    noise_range: Range | None = None  # the support of the noise component, if there is one
    is_noise_weight_constant: bool = False  # under `weight_design`; else it has coefficients too
    has_masses_by_component: bool = False  # even in a lone column, as --known needs

    @classmethod
    def from_families(cls, families: Mapping[str, str], **fields: Any) -> ModelSpec:
        """Return the spec of plain numeric columns. `families` maps each name to its family."""
        columns = tuple(ColumnSpec(name, distribution=family) for name, family in families.items())
        return cls(DataSchema(columns), **fields)

    @cached_property
    def column_specs(self) -> tuple[ColumnSpec, ...]:
        """The model's dimensions. Pooled columns, or the trials of a round, are one."""
        return self.schema.dimensions

    @cached_property
    def columns(self) -> tuple[str, ...]:
        return tuple(column.name for column in self.column_specs)

    @cached_property
    def families(self) -> dict[str, str]:
        return {column.name: column.distribution for column in self.column_specs}

    @cached_property
    def blocks(self) -> tuple[BlockSpec, ...]:
        return tuple(
            BlockSpec(family, tuple(c for c in self.column_specs if c.distribution == family))
            for family in dict.fromkeys(self.families.values())
        )

    @cached_property
    def levels(self) -> dict[str, tuple[str, ...]]:
        return {column.name: column.levels for column in self.column_specs if column.levels}

    @cached_property
    def masses(self) -> tuple[PointMass, ...]:
        return _list_point_masses(self.column_specs)

    @cached_property
    def logged(self) -> tuple[str, ...]:
        return tuple(column.name for column in self.column_specs if column.is_logged)

    @cached_property
    def censored(self) -> tuple[str, ...]:
        """The columns that may hold intervals, or that are truncated."""
        return self.schema.censored

    @cached_property
    def prior_block(self) -> BlockSpec | None:
        """The block to which --prior applies."""
        families = ((block, get_family(block.family)) for block in self.blocks)
        ranks = {block: f.prior_rank for block, f in families if issubclass(f, HasPrior)}
        return min(ranks, key=ranks.__getitem__, default=None)

    @property
    def can_prior_bound_likelihood(self) -> bool:
        """Whether --prior would apply to a scale, or there is no scale that could collapse."""
        scaled = self.find_columns(HasScale)
        return bool(self.prior_block and (not scaled or self.prior_block.columns[0] in scaled))

    @property
    def has_mass_components(self) -> bool:
        """Whether point masses are components, rather than probabilities within each component."""
        is_by_component = self.has_masses_by_component or self.schema.has_units
        return len(self.columns) == 1 and not is_by_component

    @property
    def has_covariates(self) -> bool:
        return bool(self.schema.covariates)

    @property
    def has_structure(self) -> bool:
        """Whether --covariance applies to any block."""
        return bool(self.find_columns(HasCovarianceStructure))

    def find_columns(self, capability: type) -> list[str]:
        """Return the columns whose families are subclasses of `capability`."""
        return [
            name
            for name, family in self.families.items()
            if issubclass(get_family(family), capability)
        ]

    def find_dependent_columns(self) -> list[str]:
        """Return the censored columns whose probabilities would need a multivariate CDF."""
        dependent = []
        for block in self.blocks if self.censored else ():
            family = _build_family(self, block)
            if not (isinstance(family, HasUnivariateCdf) and family.has_independent_columns):
                dependent += [name for name in block.columns if name in self.censored]
        return dependent

    def replace_columns(self, column_specs: Iterable[ColumnSpec]) -> ModelSpec:
        """Return the spec with new `column_specs`, one for each of its dimensions."""
        columns = tuple(column_specs)
        if self.schema.combination != DIMENSIONS:  # all source columns follow the one dimension
            (new,) = columns
            columns = tuple(
                old._replace(
                    distribution=new.distribution, is_logged=new.is_logged, masses=new.masses
                )
                for old in self.schema.column_specs
            )
        return replace(self, schema=self.schema._replace(column_specs=columns))

    def map_columns(self, change: Callable[[ColumnSpec], ColumnSpec]) -> ModelSpec:
        return self.replace_columns(map(change, self.column_specs))


def add_unscaled_designs(spec: ModelSpec) -> ModelSpec:
    """Return `spec` with designs that leave its covariates in the data's units."""
    by_array = spec.schema.covariates_by_array
    designs = {name: Design(name, get_terms(covariates)) for name, covariates in by_array.items()}
    return replace(
        spec, design=designs.get(COVARIATES), weight_design=designs.get(WEIGHT_COVARIATES)
    )


def build_model(spec: ModelSpec) -> Mixture:
    mass_components: tuple[float, ...] = ()
    if spec.has_mass_components:
        mass_components = spec.column_specs[0].masses
        spec = spec.map_columns(lambda column: column._replace(masses=()))
    distribution = build_distribution(spec)
    noise = NoiseComponent(distribution, *spec.noise_range) if spec.noise_range else None
    truncation = None
    if limits := spec.schema.fixed_limits:
        truncation = Truncation(limits, tuple(name in spec.censored for name in spec.columns))
    weights: Weights | None = LogitWeights(spec.weight_design) if spec.weight_design else None
    if weights and noise and spec.is_noise_weight_constant:
        weights = ConstantNoiseWeights(weights)
    class_count = len(spec.schema.known.levels) if spec.schema.known else 0
    extras = FixedComponents(mass_components, spec.has_cure, noise, class_count)
    latent: LatentStructure | None = SharedComponents() if spec.schema.subject else None
    if spec.schema.is_markov:
        weights, latent = MarkovWeights(spec.zero_count), MarkovChain()
    return Mixture(distribution, extras, spec.fixed, truncation, weights, latent)


def build_distribution(spec: ModelSpec) -> Distribution:
    """Build the distribution of one component."""
    blocks = [_build_block(spec, block) for block in spec.blocks]
    return blocks[0] if len(blocks) == 1 else ProductDistribution(spec.columns, blocks)


def _build_block(spec: ModelSpec, block: BlockSpec) -> Distribution:
    """Wrap the block's family in each combinator that the spec calls for."""
    distribution: Distribution = _build_family(spec, block)
    if logged := tuple(column.name for column in block.column_specs if column.is_logged):
        assert isinstance(distribution, Elliptical)
        distribution = LogTransformedDistribution(distribution, logged)
    index_by_name = {name: index for index, name in enumerate(spec.columns)}
    positions = tuple(index_by_name[name] for name in block.columns)
    if spec.schema.random_effects:
        design = spec.design or Design(COVARIATES, ())
        indices = tuple(map(design.terms.index, spec.schema.random_terms))
        distribution = RandomEffects(distribution, design, indices)
    elif spec.design:  # a regression handles intervals too
        distribution = build_regression(distribution, spec.design, positions)
    elif not set(block.columns).isdisjoint(spec.censored):
        distribution = CensoredDistribution(distribution, positions)
    if masses := _list_point_masses(block.column_specs):
        distribution = WithPointMasses(distribution, masses, positions)
    return distribution


def _build_family(spec: ModelSpec, block: BlockSpec) -> DistributionFamily:
    has_prior = spec.prior is not None and block == spec.prior_block
    family_spec = FamilySpec(
        block.columns,
        spec.covariance,
        spec.trials,
        spec.exposure,
        tuple(column.levels for column in block.column_specs if column.levels),
        frozenset(fixed.name for fixed in spec.fixed if fixed.component is None),
        spec.prior if has_prior else None,
        spec.shrinkage,
    )
    return get_family(block.family)(family_spec)


def _list_point_masses(columns: Iterable[ColumnSpec]) -> tuple[PointMass, ...]:
    return tuple(PointMass(column.name, value) for column in columns for value in column.masses)
