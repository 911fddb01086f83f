"""The saved format, defined once. `make docs` writes docs/fit.schema.json from these types.

An undefined number is NaN in a new record, and null in JSON.
"""

from typing import Any, Literal, NotRequired, TypedDict

lazy import msgspec


class WorstRange(TypedDict):
    """Where the rows' proportion is furthest from the fitted probability. An open end is null."""

    low: float | None
    high: float | None
    scale: str
    observed: float
    expected: float


class GoodnessOfFit(TypedDict):
    """Kuiper's distance has `threshold` and `worst_range`; G-squared has `df` and `n`."""

    measure: Literal["kuiper", "g-squared"]
    statistic: float
    threshold: NotRequired[float]
    worst_range: NotRequired[WorstRange]
    df: NotRequired[int]
    n: NotRequired[float]


class QuantileEntry(TypedDict):
    probability: float
    at: NotRequired[dict[str, float | str]]
    value: float | None
    ci_low: NotRequired[float | None]
    ci_high: NotRequired[float | None]


FORMAT = 1

type Number = float | None
# A distribution's printed parameters by name, and whatever else the context adds.
type Parameters = dict[str, Any]


class Component(TypedDict):
    """Also has the distribution's parameters, under their own names or in `blocks`."""

    weight: float
    blocks: NotRequired[list[Parameters]]
    mass_probabilities: NotRequired[list[float]]
    coefficients: NotRequired[dict[str, Number | dict[str, Number]]]
    weight_coefficients: NotRequired[dict[str, Number]]
    name: NotRequired[str]
    point_mass: NotRequired[bool]
    point: NotRequired[float]
    rows: NotRequired[float]
    assigned: NotRequired[float]
    certainty: NotRequired[Number]
    subjects: NotRequired[float]
    expected_duration: NotRequired[Number]
    se: NotRequired[Parameters]
    ci_low: NotRequired[Parameters]
    ci_high: NotRequired[Parameters]
    p_value: NotRequired[Parameters]  # of the coefficients


class NoiseEntry(Component):
    density: Number
    low: list[float]
    high: list[float]


class BlockEntry(TypedDict):
    distribution: str
    columns: list[str]


class MassEntry(TypedDict):
    column: str
    value: float


class Reading(TypedDict, total=False):
    decimal: str
    na_values: list[str]
    heads: dict[str, str]
    tails: dict[str, str]


class CensoredColumn(TypedDict):
    """How many cells are exact, and left-, right- and interval-censored, counting row weights."""

    column: str
    exact: float
    left: float
    right: float
    interval: float
    class_gap: NotRequired[float]


class IndicatorEntry(TypedDict):
    """Marks the rows where `column` equals `value`, or is true if `value` is null."""

    column: str
    value: str | None


class Limits(TypedDict):
    """Each is a number, a column, or null for none."""

    low: float | str | None
    high: float | str | None


class CovariateEntry(TypedDict):
    """Text has `levels`, of which the first is the reference."""

    column: str
    levels: NotRequired[list[str]]


class RandomEffectsEntry(TypedDict):
    terms: list[str]
    sd: list[Number]
    covariance: list[list[Number]]


class SharedParameters(TypedDict, total=False):
    """The parameters that belong to no one component."""

    transitions: list[list[Number]]
    initial_probabilities: list[Number]
    random_effects: RandomEffectsEntry


class Identity(TypedDict):
    format: int
    by: NotRequired[str]
    group: NotRequired[str]


class FailedGroup(Identity):
    error: str


class ModelRecord(Identity, SharedParameters):
    """All that is needed to read and score new rows."""

    distribution: str
    columns: list[str]
    k: int
    covariance: NotRequired[str | None]
    blocks: NotRequired[list[BlockEntry]]
    log: NotRequired[list[str]]
    masses: NotRequired[list[MassEntry]]
    trials: NotRequired[int | str | None]
    most_trials: NotRequired[int]
    rounds: NotRequired[bool]
    tails: NotRequired[str]
    exposure: NotRequired[str]
    mean_exposure: NotRequired[float]
    pooled: NotRequired[list[str]]
    censoring: NotRequired[list[CensoredColumn]]
    interval: NotRequired[list[str]]
    event: NotRequired[IndicatorEntry]
    censored: NotRequired[IndicatorEntry]
    left_censored: NotRequired[IndicatorEntry]
    bin_width: NotRequired[float]
    truncated: NotRequired[Limits]
    on: NotRequired[list[CovariateEntry]]
    weights_on: NotRequired[list[CovariateEntry]]
    subject: NotRequired[str]
    n_subjects: NotRequired[int]
    rows_per_subject: NotRequired[float]
    order_by: NotRequired[str]
    reading: NotRequired[Reading]
    components: list[Component]
    cure: NotRequired[Component]
    noise: NotRequired[NoiseEntry]


class LeftOutColumn(TypedDict):
    column: str
    reason: str


class LeftOutLines(TypedDict):
    count: int
    lines: list[int]
    files: NotRequired[list[str]]


class InputSummary(TypedDict):
    rows: int
    dropped_rows: int
    empty_cells: int
    left_out: list[LeftOutColumn]
    left_out_lines: NotRequired[dict[str, LeftOutLines]]


class WorkedRow(TypedDict):
    values: list[float | str | None]
    count: float
    trials: NotRequired[float]
    densities: NotRequired[list[float]]
    forward: NotRequired[list[Number]]
    backward: NotRequired[list[Number]]
    responsibilities: list[float]


class Working(TypedDict):
    rows: list[WorkedRow]
    sums: list[Parameters]
    formulas: NotRequired[str]
    expected_counts: NotRequired[SharedParameters]
    scaled: NotRequired[bool]  # whether the rows' forward variables sum to 1


class DerivationEntry(TypedDict):
    """Formulas as text. `sums` has the values of their terms at the estimate."""

    log_likelihood: str
    derivatives: list[str]
    solution: list[str]
    sums: Parameters


class Iteration(SharedParameters):
    iteration: int
    log_likelihood: float
    log_posterior: NotRequired[float]
    cure_weight: NotRequired[float]
    noise_weight: NotRequired[float]
    components: list[Component]
    q: NotRequired[float]
    lower_bound: NotRequired[float]
    working: NotRequired[Working]


class CandidateEntry(TypedDict):
    """The criteria are null if the model had no non-degenerate fit."""

    k: int
    distribution: str
    covariance: str | None
    log_likelihood: Number
    n_parameters: int | None
    aic: Number
    bic: Number
    icl: Number
    sabic: NotRequired[Number]
    log_evidence: NotRequired[Number]
    entropy: NotRequired[Number]
    smallest_weight: NotRequired[Number]
    lrt_p_value: NotRequired[Number]  # against k - 1


class ShrinkageEntry(TypedDict):
    """Component j is shrunk toward `volumes[j]` times `target`, which is of the joint columns."""

    degrees_of_freedom: float
    target: list[list[float]]
    volumes: list[float]
    corrections: list[list[list[float]]]  # added to each component's scatter matrix


class SearchSummary(TypedDict):
    starts: int
    reached_best: int
    failed: int


class BoundaryEntry(TypedDict):
    value: float
    below: int | str
    above: int | str
    ci_low: NotRequired[Number]
    ci_high: NotRequired[Number]


class ClusterEntry(TypedDict):
    """A mode of the density. Components are numbered from 1, and `weight` is their total."""

    components: list[int]
    weight: float
    mode: list[float]
    shared_components: NotRequired[list[int]]


class Comparison(TypedDict):
    column: str
    classes: list[str]
    table: list[list[float]]
    adjusted_rand_index: float
    cluster_adjusted_rand_index: NotRequired[float]


class BootstrapSummary(TypedDict):
    level: float
    replicates: int
    failed: int


class IntervalSummary(TypedDict):
    level: float
    method: str


class ResidualEntry(TypedDict):
    """Pearson's statistic for the two-way table of `columns`."""

    columns: list[str]
    statistic: float
    df: int


class OutcomeEntry(TypedDict):
    """For each component, a mean or, if there are `levels`, a proportion for each."""

    column: str
    levels: NotRequired[list[str]]
    means: list[Number | list[Number]]
    se: list[Number | list[Number]]
    statistic: Number
    df: int
    p_value: Number


class RatioTestEntry(TypedDict):
    statistic: float
    p_value: float
    replicates: int
    failed: int


class Moments(TypedDict):
    """One component's mean and sd by column, in the data's units; null for a categorical column."""

    mean: list[Number]
    sd: list[Number]


class ColumnProfile(TypedDict):
    """A mean or, if there are `levels`, a proportion for each."""

    column: str
    levels: NotRequired[list[str]]
    overall: float | list[Number] | None
    components: list[float | list[Number] | None]


class ImportanceEntry(TypedDict):
    """The proportion of the entropy of a row's component that this column alone removes."""

    column: str
    score: float


type WarningCode = Literal[
    "not-converged", "not-identifiable", "saddle", "redundant", "spike", "point-mass",
    "empty-component", "outlier", "k-at-limit", "boundary", "not-a-maximum", "too-large",
    "small-weights", "unstable", "unused-indicator", "rejected-fits", "poor-fit", "separation",
    "local-dependence",
]  # fmt: skip


class WarningEntry(TypedDict):
    code: WarningCode
    message: str


class FitRecord(ModelRecord):
    """What --json prints and -o saves. With --by, each line is one such object."""

    n: float
    log_likelihood: float
    log_posterior: NotRequired[float]
    n_parameters: int
    aic: float
    bic: float
    icl: float
    converged: bool
    iterations: int
    accelerated: bool
    seed: int
    input: InputSummary
    se: NotRequired[SharedParameters]
    ci_low: NotRequired[SharedParameters]
    ci_high: NotRequired[SharedParameters]
    moments: NotRequired[list[Moments]]
    entropy: NotRequired[float]
    prior: NotRequired[dict[str, Any]]
    shrinkage: NotRequired[ShrinkageEntry]
    fixed: NotRequired[list[str]]
    row_weights: NotRequired[str]
    sampling_weights: NotRequired[str]
    known: NotRequired[str]
    criterion: NotRequired[str]
    search: NotRequired[SearchSummary]
    boundaries: NotRequired[list[BoundaryEntry]]
    clusters: NotRequired[list[ClusterEntry]]
    column_importance: NotRequired[list[ImportanceEntry]]
    compare: NotRequired[Comparison]
    profile: NotRequired[list[ColumnProfile]]
    goodness_of_fit: NotRequired[GoodnessOfFit]
    bivariate_residuals: NotRequired[list[ResidualEntry]]
    outcomes: NotRequired[list[OutcomeEntry]]
    quantiles: NotRequired[list[QuantileEntry]]
    intervals: NotRequired[IntervalSummary]
    derivation: NotRequired[DerivationEntry]
    bootstrap: NotRequired[BootstrapSummary]
    lrt: NotRequired[RatioTestEntry]
    trace: NotRequired[list[Iteration]]
    selection: list[CandidateEntry]
    warnings: list[WarningEntry]


def make_json_schema() -> dict[str, Any]:
    (fit, failed), definitions = msgspec.json.schema_components([FitRecord, FailedGroup])
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": f"An emcli fit, format {FORMAT}",
        "if": {"required": ["error"]},
        "then": failed,
        "else": fit,
        "$defs": definitions,
    }
