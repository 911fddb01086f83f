"""Optional capabilities of distributions, as mixins. Test for a capability, not a family name."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from emcli.distributions.base import Block, Distribution, Support
from emcli.distributions.parameters import Domain, Params, Stats
from emcli.rows import Array, Rows
from emcli.text import format_count


def find_blocks[Capability](
    capability: type[Capability], distribution: Distribution
) -> Iterator[tuple[Block, Capability]]:
    """Yield (block, family) for each block of `distribution` whose family has `capability`."""
    for block in distribution.blocks:
        if isinstance(block.distribution, capability):
            yield block, block.distribution


class LinearForm(NamedTuple):
    """Log-densities as `coefficients @ features`."""

    coefficients: Array  # (b, k, f)
    finish: Callable[[Array], Stats]  # maps the features' weighted sums (b, k, f) to statistics


class HasLinearForm(ABC):
    """A distribution whose log-density is linear in f features of a complete row.

    The features do not depend on the parameters, so each run of a batch can have its own rows.
    """

    @property
    def is_linear(self) -> bool:
        """False if this instance has no such form, as when it wraps a family that has none."""
        return True

    @abstractmethod
    def compute_features(self, rows: Rows, center: Array) -> Array:
        """Return the features (f, m) of `rows`, whose coordinates have the mean `center` (e,)."""

    @abstractmethod
    def make_linear_form(self, params: Params, offset: Array, centers: Array) -> LinearForm:
        """Return the form of the log-densities plus `offset` (b, k). `centers` is (b, e)."""


def has_linear_form(distribution: Distribution) -> bool:
    return isinstance(distribution, HasLinearForm) and distribution.is_linear


def require_linear_form(distribution: Distribution) -> HasLinearForm:
    assert isinstance(distribution, HasLinearForm)
    return distribution


class HasUnivariateCdf(ABC):
    """A distribution with a marginal CDF per column, from which `intervals` derives the rest.

    The arrays in `row_params` broadcast to (b, k, d, m) and every method is elementwise, so each
    row may have its own parameters. Values of `x` must be within the support.
    """

    support: ClassVar[Support]
    row_param_domains: Mapping[str, Domain]  # the estimated entries of `row_params`
    has_closed_form_cdf: ClassVar[bool] = True  # else it is a count's, too slow for bisection

    @abstractmethod
    def get_row_params(self, params: Params, rows: Rows) -> Params:
        """Return the per-row parameters: `params`, and any trials or exposure of `rows`."""

    @abstractmethod
    def compute_log_density(self, row_params: Params, x: Array) -> Array: ...

    @abstractmethod
    def compute_log_tail(self, row_params: Params, x: Array, is_upper: bool) -> Array:
        """Return log P(X > x) if `is_upper`, else log P(X <= x), without underflow."""

    def compute_cdf(self, row_params: Params, x: Array) -> Array:
        """Return P(X <= x). Override this to avoid importing SciPy."""
        return np.exp(self.compute_log_tail(row_params, x, is_upper=False))

    @abstractmethod
    def get_link_units(self, row_params: Params) -> Params:
        """Return the approximate single-row standard error of each parameter, on its link scale."""

    def compute_quantile_derivatives(self, row_params: Params, x: Array) -> Params:
        """Return closed-form derivatives of the quantile `x` on each parameter's link scale.

        Optional: a tail's score then needs one density evaluation instead of two more tails.
        """
        return {}

    @abstractmethod
    def compute_expected_terms(self, row_params: Params, scores: Params) -> Stats:
        """Return the statistics of a value with link-scale `scores`, less a missing value's.

        This inverts `compute_gradient`. Sufficient statistics get their conditional means.
        """

    @property
    def has_independent_columns(self) -> bool:
        """Whether the joint distribution is the product of the marginals."""
        return True


class HasLocation(HasUnivariateCdf):
    """A distribution with a parameter whose link can be a linear function of covariates."""

    location: ClassVar[str] = "mean"  # its key in `params` and `row_params`
    public_location: ClassVar[str] = "mean"  # the public parameter that depends on it
    link_name: ClassVar[str] = "identity"  # the link function, as the report prints it

    @abstractmethod
    def compute_scores(self, row_params: Params, x: Array) -> Params:
        """Return the derivatives of `compute_log_density` on each parameter's link scale."""

    @abstractmethod
    def compute_location_information(self, row_params: Params) -> Array:
        """Return the location's approximate Fisher information. It affects only step sizes."""

    @abstractmethod
    def compute_row_mean(self, row_params: Params) -> Array: ...

    def compute_step_weights(self, row_params: Params, scores: Params) -> Array:
        """Return each row's weight in a scoring step for regression coefficients."""
        return self.compute_location_information(row_params)


class HasScale(ABC):
    """A density whose scale can collapse to 0, so its components can be degenerate."""

    @abstractmethod
    def compute_variance(self, params: Params) -> Array:
        """Return the variances (b, k, d) or covariances (b, k, d, d) of `compute_coordinates`."""

    @property
    def minimum_rows(self) -> int:
        """The fewest rows from which a component's scale can be estimated."""
        return 3

    @property
    def is_scale_fixed(self) -> bool:
        return False


class HasCovarianceStructure(ABC):
    """Components whose covariances are constrained by --covariance."""

    @abstractmethod
    def apply_structure(self, params: Params, weight: Array) -> Params:
        """Return the parameters nearest to `params` that satisfy the structure."""

    @abstractmethod
    def compute_structure_gains(
        self, params: Params, stats: Stats, names: Sequence[str]
    ) -> list[float]:
        """Return the increase in Q from one M-step under each structure in `names`, for b = 1."""

    @property
    @abstractmethod
    def is_spherical(self) -> bool:
        """Whether all columns have the same variance."""

    @property
    @abstractmethod
    def has_correlations(self) -> bool: ...


class HasPrior(ABC):
    """A conjugate prior, which is added to the statistics as pseudo-observations."""

    prior_description: ClassVar[str] = (
        "First, the prior adds its pseudo-observations to these sums."
    )
    prior_rank: ClassVar[int] = 2  # of several blocks, the first of the lowest rank gets the prior

    @staticmethod
    @abstractmethod
    def make_default_prior(n: float, mean: Array, covariance: Array) -> dict[str, Any]:
        """Return hyperparameters for `n` rows with the given `mean` and `covariance`."""

    @abstractmethod
    def add_prior(
        self, prior: Mapping[str, Any], params: Params, stats: Stats
    ) -> tuple[Stats, Array]:
        """Return `stats` plus the pseudo-observations, and the log prior density (b,)."""


class HasClosedFormErrors(ABC):
    @abstractmethod
    def compute_closed_form_errors(self, params: Params, n: float) -> Params | None:
        """Return the standard errors of one component on `n` complete rows, or None if unknown."""


class HasLightTails(ABC):
    """A distribution under which an outlier has negligible density."""

    @abstractmethod
    def compute_squared_distances(self, params: Params, points: Array) -> Array:
        """Return squared Mahalanobis distances (b, k, m) of `points` (d, m), skipping NaN."""


class HasHeavyTails:
    """A distribution that iteratively downweights outliers."""


class HasFiniteOutcomes(ABC):
    @abstractmethod
    def count_outcomes(self) -> float:
        """Return the number of possible rows, which bounds the identifiable parameters."""

    def explain_nonidentifiability(self, params: Params, n_parameters: int) -> str:
        """Return a message that explains why `n_parameters` are not identifiable."""
        determined = format_count(self.count_outcomes() - 1, "number")
        return (
            f"these columns determine at most {determined}, and the model has {n_parameters}. "
            "Use more columns or a smaller -k."
        )


class Derivation(NamedTuple):
    """The maximum-likelihood estimate of one distribution, in terms of its explained sums."""

    log_likelihood: str
    derivatives: tuple[str, ...]
    solution: tuple[str, ...]  # empty if there is no closed form


class HasExplanation(ABC):
    """A distribution whose M-step and maximum-likelihood estimate --explain can show."""

    formulas: ClassVar[Mapping[str, str]]  # keyed by the --fix name that disables each
    derivation: ClassVar[Derivation | None] = None  # None if one component has latent values too

    def get_derivation(self) -> Derivation | None:
        """Return None if this instance has constraints that the derivation does not cover."""
        return self.derivation

    @abstractmethod
    def get_explained_sums(self, params: Params, stats: Stats) -> Params:
        """Return the weighted sums of the M-step, keyed by the labels that --explain shows."""
