"""The interface that every distribution implements, and the supports.

A distribution maps rows to log-densities, weighted rows to additive statistics, and statistics to
parameters. Shapes use b mixtures in a batch, k components, d columns and m rows.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import numpy as np

from emcli.distributions.design import Design
from emcli.distributions.parameters import Domain, LocalCoordinates, Params, Stats
from emcli.rows import Array, Rng, Rows
lazy from emcli.distributions.normal.shrinkage import ShrinkagePrior


class Support(NamedTuple):
    description: str  # for messages
    contains: Callable[[Array], Array]
    is_discrete: bool = False
    open_ends: tuple[float, ...] = ()  # excluded end points, which need point masses
    ends: tuple[float, float] = (-np.inf, np.inf)

    def overlaps(self, lower: Array, upper: Array) -> Array:
        """Return whether each interval (lower, upper] intersects the support."""
        low, high = self.ends
        if self.is_discrete:
            return np.floor(np.minimum(upper, high)) > np.floor(np.maximum(lower, low - 1))
        return np.minimum(upper, high) > np.maximum(lower, low)


def _is_unrestricted(x: Array) -> Array:
    return np.ones(x.shape, bool)


def _is_positive(x: Array) -> Array:
    return x > 0


def _is_nonnegative(x: Array) -> Array:
    return x >= 0


def _is_proportion(x: Array) -> Array:
    return (x > 0) & (x < 1)


def is_count(x: Array) -> Array:
    return (x >= 0) & (x == np.floor(x)) & (x < 2**53)


def _is_binary(x: Array) -> Array:
    return (x == 0) | (x == 1)


_HALF_LINE = (0.0, np.inf)
REALS = Support("numbers", _is_unrestricted)
POSITIVES = Support("numbers above 0", _is_positive, open_ends=(0.0,), ends=_HALF_LINE)
NON_NEGATIVES = Support("numbers from 0 up", _is_nonnegative, ends=_HALF_LINE)
PROPORTIONS = Support("numbers between 0 and 1", _is_proportion, open_ends=(0.0, 1.0), ends=(0, 1))
COUNTS = Support("whole numbers from 0 to 9e15", is_count, is_discrete=True, ends=_HALF_LINE)
SUCCESSES = Support(
    "whole numbers from 0 to the number of trials", is_count, is_discrete=True, ends=_HALF_LINE
)
BINARY = Support("0 and 1", _is_binary, is_discrete=True, ends=(0, 1))
LEVELS = Support("levels", _is_unrestricted, is_discrete=True)


MASS_PROBABILITIES = "mass_probabilities"  # public parameter of a block with point masses
COEFFICIENTS = "coefficients"  # public parameter of a block with covariates
# Public parameters of random effects, which are the same in all components.
RANDOM_KEYS = RANDOM_SD, RANDOM_COVARIANCE = "random_sd", "random_covariance"
IS_LOCATION_FIXED = "is location fixed"  # an optional mask (k,) among the M-step's statistics

# Weighted responsibilities (b, k, m) -> statistics.
type Summarize = Callable[[Array], Stats]


class Kernel(NamedTuple):
    """A distribution's part of the E-step, at fixed parameters.

    `evaluate(rows)` returns the log-densities plus the offset (b, k, m), and a function that maps
    responsibilities to weighted sums. That function reuses the intermediate results of the
    densities.
    """

    evaluate: Callable[[Rows], tuple[Array, Summarize]]
    floats_per_row: int  # working memory, which determines the tile size
    # Converts the sums over tiles to the statistics that `maximize` reads. The result includes
    # "count" (b, k), and is still additive.
    finish: Callable[[Stats], Stats] = dict


class Distribution(ABC):
    """The distribution of one component over d columns."""

    name: str
    columns: tuple[str, ...]
    domains: Mapping[str, Domain]  # of the internal parameters

    @property
    def d(self) -> int:
        return len(self.columns)

    @cached_property
    def n_coordinates(self) -> int:
        return len(self.compute_coordinates(Rows(np.empty((self.d, 0)))))

    @cached_property
    def is_discrete(self) -> bool:
        """Whether rows have probabilities rather than densities."""
        return all(block.distribution.support.is_discrete for block in self.blocks)

    @cached_property
    def n_slopes(self) -> int:
        """The number of coefficients of one response, besides the intercept."""
        return max(len(block.design.terms) if block.design else 0 for block in self.blocks)

    # EM

    @abstractmethod
    def initialize_params(self, mean: Array, variance: Array) -> Params:
        """Return starting parameters from the coordinates' `mean` and `variance` (b, k, e)."""

    @abstractmethod
    def make_kernel(self, params: Params, offset: Array, has_missing: bool) -> Kernel:
        """Return the E-step kernel. `offset` (b, k) holds log weights, added to log-densities."""

    @abstractmethod
    def maximize(self, params: Params, stats: Stats) -> Params:
        """Run the M-step on `stats` computed at `params`. It need only increase Q."""

    @abstractmethod
    def compute_gradient(self, params: Params, stats: Stats) -> Params:
        """Return the gradient of Q at `params`, which equals that of the log-likelihood."""

    def compute_feasible_gradient(self, params: Params, stats: Stats, target: Params) -> Params:
        """Return the gradient tangent to nonlinear constraints. `target` is the M-step result."""
        return self.compute_gradient(params, stats)

    @abstractmethod
    def project_to_feasible(self, proposed: Params, safe: Params) -> Params:
        """Return the extrapolated parameters `proposed`, made feasible with reference to `safe`."""

    # Description

    @property
    @abstractmethod
    def blocks(self) -> tuple[Block, ...]:
        """The families that it is composed of, with their columns."""

    @abstractmethod
    def count_parameters(self, k: int) -> int:
        """Return the number of free parameters in `k` components."""

    @abstractmethod
    def compute_coordinates(self, rows: Rows) -> Array:
        """Map `rows` to points (e, m) in which Euclidean distance is meaningful for clustering."""

    @abstractmethod
    def make_local_coordinates(self, params: Params, count: Array) -> LocalCoordinates:
        """Parameterize the neighborhood of `params` (b = 1), given `count` (k,) rows."""

    @abstractmethod
    def compute_moments(self, params: Params) -> tuple[Array, Array]:
        """Return each component's mean and variance (b, k, d), in the data's units."""

    @abstractmethod
    def impute(self, params: Params, rows: Rows, resp: Array) -> Array:
        """Return imputed values (d, m), for one mixture and responsibilities `resp` (k, m)."""

    @abstractmethod
    def draw(self, component: Params, rng: Rng, template: Rows) -> Array:
        """Draw (d, m) values from `component` (no b or k axis), given the arrays of `template`."""

    @abstractmethod
    def to_public_params(self, params: Params) -> Params:
        """Convert internal parameters to those that are reported and saved."""

    @abstractmethod
    def from_public_params(self, public: Params) -> Params:
        """Invert `to_public_params`."""


class FamilySpec(NamedTuple):
    """The constructor arguments of a family. Each family ignores those that do not apply."""

    columns: tuple[str, ...]
    covariance: str = "full"
    trials: float = 1.0  # per row, unless the rows have a TRIALS array
    exposure: float = 1.0  # the mean, if the rows have an EXPOSURE array
    levels: tuple[tuple[str, ...], ...] = ()  # of each categorical column
    fixed: frozenset[str] = frozenset()  # public names that --fix applies to in all components
    prior: Mapping[str, Any] | None = None
    shrinkage: "ShrinkagePrior | None" = None


class DistributionFamily(Distribution):
    """A distribution in the registry, as opposed to a combinator."""

    title: ClassVar[str]  # as in "Gaussian mixture"
    support: ClassVar[Support] = REALS
    array_names: ClassVar[tuple[str, ...]] = ()  # the keys of `Rows.arrays` that it uses
    has_closed_form: ClassVar[bool] = True  # whether one M-step suffices from any parameters

    def __init__(self, spec: FamilySpec) -> None:
        self.spec = spec
        self.columns = spec.columns

    @cached_property
    def blocks(self) -> tuple[Block, ...]:
        return (Block(self, np.arange(self.d), slice(0, self.n_coordinates)),)

    def project_to_feasible(self, proposed: Params, safe: Params) -> Params:
        return {
            key: domain.project_to_feasible(proposed[key], safe[key])
            for key, domain in self.domains.items()
        }

    def count_parameters(self, k: int) -> int:
        return k * self.d * len(self.domains)

    def compute_coordinates(self, rows: Rows) -> Array:
        return rows.x

    def to_public_params(self, params: Params) -> Params:
        return {key: params[key] for key in self.domains}

    def from_public_params(self, public: Params) -> Params:
        return {key: public[key] for key in self.domains}

    def get_public_domain(self, key: str) -> Domain:
        """Return the range of the public parameter `key`. By default, a derived one is a scale."""
        of_combinators = {COEFFICIENTS: Domain.REAL, MASS_PROBABILITIES: Domain.PROBABILITY}
        return of_combinators.get(key) or self.domains.get(key, Domain.POSITIVE)

    def to_json(self, value: Array) -> Any:
        """Convert one component's `value` of a public parameter. One element becomes a scalar."""
        return value.tolist() if value.size > 1 else value.item()

    def from_json(self, value: Any) -> Array:
        return np.array(value, float, ndmin=1)


class PointMass(NamedTuple):
    """A value of a column that has its own probability."""

    column: str
    value: float


class Block(NamedTuple):
    """A family and its columns within a composite distribution."""

    distribution: DistributionFamily
    positions: Array  # of its columns among all those fitted
    span: slice  # of its columns' coordinates among all the coordinates
    prefix: str = ""  # of its parameters' keys
    masses: tuple[PointMass, ...] = ()
    logged: tuple[str, ...] = ()  # log-transformed columns
    design: Design | None = None  # of the covariates on which its location depends

    def extract_params(self, params: Params) -> Params:
        """Return this block's entries of `params`, without the key prefix."""
        return strip_key_prefix(params, self.prefix)

    def add_prefix(self, params: Params) -> Params:
        """Invert `extract_params`."""
        return add_key_prefix(params, self.prefix)


def add_key_prefix[T](params: Mapping[str, T], prefix: str) -> dict[str, T]:
    return {prefix + key: value for key, value in params.items()}


def strip_key_prefix(params: Params, prefix: str) -> Params:
    if not prefix:
        return params
    return {key[len(prefix) :]: value for key, value in params.items() if key.startswith(prefix)}
