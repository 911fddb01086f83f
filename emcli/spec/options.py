"""The options of a fit and of a simulation. Each field has the name of its flag."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from emcli.distributions import AUTO
from emcli.io.options import ReadOptions
from emcli.spec.values import Assignments, Distributions, GivenMasses, Grid

MAX_COMPONENTS = 200
DEFAULT_CONFIDENCE = 0.95

type Command = Literal["mle", "coins", "gmm", "mix", "hmm"]


type IndicatorArgument = str | tuple[str, str | None]
type IndicatorKind = Literal["event", "censored", "left_censored"]
# Each is the name of an option and of a JSON key.
INDICATOR_KINDS: tuple[IndicatorKind, ...] = ("event", "censored", "left_censored")


class ColumnOptions(NamedTuple):
    """The role of each column in the fit. Names are as the user spelled them."""

    columns: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    pool: bool = False
    heads: str | None = None
    row_weights: str | None = None
    sampling_weights: str | None = None
    trials: str | None = None  # a number, or a column
    exposure: str | None = None
    known: str | None = None
    compare: str | None = None
    by: str | None = None
    missing: str = "use"
    log: tuple[str, ...] = ()
    profile: bool = False
    outcome: tuple[str, ...] = ()
    # Bounds, indicators and limits are command-line text (LOW,HIGH; COLUMN[=VALUE]) or tuples.
    interval: str | tuple[str, str] | None = None
    bin_width: float | None = None
    event: IndicatorArgument | None = None
    censored: IndicatorArgument | None = None
    left_censored: IndicatorArgument | None = None
    truncated: str | tuple[float | str, float | str] | None = None
    on: tuple[str, ...] = ()
    weights_on: tuple[str, ...] = ()
    subject: str | None = None
    order_by: str | None = None
    random_effects: tuple[str, ...] = ()

    @property
    def indicator_arguments(self) -> dict[IndicatorKind, IndicatorArgument]:
        """The argument of each censoring indicator that is given."""
        return {kind: value for kind in INDICATOR_KINDS if (value := getattr(self, kind))}

    @property
    def has_covariates(self) -> bool:
        return bool(self.on or self.weights_on)


class ModelOptions(NamedTuple):
    dist: Distributions = Distributions()
    k: range | Literal["auto"] | None = None
    covariance: tuple[str, ...] = ()
    criterion: str | None = None  # None: evidence under shrinkage, and else bic
    prior: bool = False
    noise: bool | None = None  # None: only if outliers are detected
    cure: bool | None = None  # None: a candidate, when k is chosen for right-censored values
    masses: GivenMasses | None = None  # None: detected from the data
    fix: tuple[str, ...] = ()


class StartOptions(NamedTuple):
    # A saved fit or its path, or the weights and probabilities of coins.
    init: str | Mapping[str, Any] | list[float] | None = None
    init_weights: list[float] | None = None
    init_means: Grid | None = None
    init_sds: Grid | None = None
    init_variances: Grid | None = None

    @property
    def is_given(self) -> bool:
        return any(self)


class RunOptions(NamedTuple):
    starts: int | None = None
    accelerate: bool | None = None
    stop: str = "auto"
    tol: float | None = None
    max_iter: int | None = None
    seed: int = 0
    threads: int | None = None
    memory: float | None = None
    cluster: str | None = None


class InferenceOptions(NamedTuple):
    """The analyses to run on a fit, besides its point estimates."""

    se: bool = False
    bootstrap: int = 0
    lrt: int = 0
    explain: bool = False
    trace: str = "auto"
    quantiles: list[float] | None = None
    at: tuple[Assignments, ...] = ()
    confidence: float | None = None  # None: the parameters get no intervals
    names: tuple[str, ...] = ()


class FitOptions(NamedTuple):
    command: Command
    reading: ReadOptions
    columns: ColumnOptions
    model: ModelOptions
    start: StartOptions
    run: RunOptions
    inference: InferenceOptions

    @property
    def is_mixture(self) -> bool:
        return self.command != "mle" and self.model.k != range(1, 2)

    @property
    def detects_masses(self) -> bool:
        """Whether point masses are detected. Not for k = 1, which must equal `mle`."""
        is_free = not (self.start.is_given or self.model.fix or self.columns.random_effects)
        is_applicable = self.is_mixture or self.model.dist.default == AUTO
        return self.model.masses is None and is_free and is_applicable

    def get_values_by_name(self) -> dict[str, Any]:
        groups = self.reading, self.columns, self.model, self.start, self.run, self.inference
        return {name: value for group in groups for name, value in group._asdict().items()}


class PredictOptions(NamedTuple):
    columns: tuple[str, ...] = ()  # replace the fit's column names
    heads: str | None = None
    clusters: bool = False
    impute: bool = False
    prefix: str = ""
    outliers: float | None = None  # the tail probability below which a row is an outlier
    unknown_levels: str = "error"


class CheckOptions(NamedTuple):
    columns: tuple[str, ...] = ()  # replace the fit's column names
    heads: str | None = None
    unknown_levels: str = "error"
    row_weights: str | None = None
    direction: str = "both"
    tolerance: float | None = None
    significance: float | None = None


class PopulationOptions(NamedTuple):
    """The model that `simulate` samples from."""

    weights: list[float] | None = None
    means: Grid | None = None
    sds: Grid | None = None
    coins: tuple[list[float], list[float]] | None = None
    model: str | None = None


class SimulationOptions(NamedTuple):
    n: int = 100
    trials: int | None = None
    exact: bool = False
    seed: int | None = None
    labels: bool = False
