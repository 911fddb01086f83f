"""`DataSchema`: how a table's columns become the engine's rows, in a fit and in `predict`."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from emcli.distributions import AUTO, get_family
from emcli.distributions.base import POSITIVES, REALS, SUCCESSES, Support
from emcli.io import cells
from emcli.io.cells import fold_text, parse_outcomes
from emcli.rows import COVARIATES, WEIGHT_COVARIATES
from emcli.spec.options import IndicatorKind

# What a cell of a fitted column is.
NUMBER, LEVEL, TRIAL = "number", "level", "toss"
# How the fitted columns of a row combine.
DIMENSIONS = "side by side"  # each is a dimension of the model
ROUND = "round"  # all the row's trials are one count of successes
SINGLE_TRIALS = "single tosses"  # each of the row's trials is an observation
POOLED = "pooled"  # each cell is an observation

POOLED_NAME = "value"


class ColumnSpec(NamedTuple):
    """A fitted column: how its cells are read, and its family, transform and point masses."""

    name: str
    kind: str = NUMBER
    distribution: str = "normal"  # in whose support the values must lie
    levels: tuple[str, ...] = ()
    heads: str | None = None  # the spelling of 1, where T or the user's own word needs it
    tails: str | None = None  # the spelling of 0 beside the user's own word
    is_logged: bool = False
    masses: tuple[float, ...] = ()  # which may lie outside the support

    @property
    def counts_successes(self) -> bool:
        """Whether it counts successes out of some trials. A single trial does not."""
        return self.distribution != AUTO and get_family(self.distribution).support is SUCCESSES

    @property
    def support(self) -> Support:
        if self.is_logged:
            return POSITIVES
        return REALS if self.distribution == AUTO else get_family(self.distribution).support

    @property
    def support_description(self) -> str:
        owner = "range of --log:" if self.is_logged else f"{self.distribution} distribution's"
        return f"{owner} {self.support.description}"

    def parse_trials(self, cell: str) -> str | None:
        """Return the trials in `cell` as 0 and 1: '' if it is missing, and None if invalid."""
        if self.tails is not None:
            spellings = {fold_text(self.tails): "0", fold_text(self.heads or ""): "1"}
            read = spellings.get(fold_text(cell)) if cell else None
        else:
            read = parse_outcomes(cell, self.heads == "T" if self.heads else None)
        return "" if read is None and cells.is_missing(cell) else read


class ClassColumn(NamedTuple):
    """A column of names, and the names in the order of their codes."""

    column: str
    levels: tuple[str, ...]


class Covariate(NamedTuple):
    """A column of --on or --weights-on. Text has `levels`, of which the first is the reference."""

    column: str
    levels: tuple[str, ...] = ()


def get_terms(covariates: tuple[Covariate, ...]) -> tuple[str, ...]:
    """Return a name for each numeric covariate, and for each level but the reference."""
    terms: list[str] = []
    for column, levels in covariates:
        terms += [f"{column}={level}" for level in levels[1:]] if levels else [column]
    return tuple(terms)


class CensoringIndicator(NamedTuple):
    """The rows where `column` equals `value`, or is true if `value` is None, are of `kind`."""

    kind: IndicatorKind
    column: str
    value: str | None = None

    @property
    def flag(self) -> str:
        return "--" + self.kind.replace("_", "-")

    @property
    def argument(self) -> str:
        return self.column if self.value is None else f"{self.column}={self.value}"


class CensoringSpec(NamedTuple):
    """How a table shows values that are censored, binned or truncated."""

    columns: tuple[str, ...] = ()  # the fitted ones whose cells may be intervals
    # Between a column's classes: 0 for 50-55 and 55-60, and 1 for 50-54 and 55-59.
    class_gaps: Mapping[str, float] = {}
    interval: tuple[str, str] | None = None  # the lower bounds' column is the fitted one
    indicators: tuple[CensoringIndicator, ...] = ()
    bin_width: float | None = None
    limits: tuple[float | str, float | str] | None = None  # numbers or columns

    @property
    def limit_columns(self) -> tuple[str, ...]:
        return tuple(limit for limit in self.limits or () if isinstance(limit, str))

    @property
    def numeric_columns(self) -> tuple[str, ...]:
        """The columns of bounds and limits, which are read beside the fitted ones."""
        return (*(self.interval or ())[1:], *self.limit_columns)

    @property
    def label_columns(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(indicator.column for indicator in self.indicators))


class DataSchema(NamedTuple):
    column_specs: tuple[ColumnSpec, ...]
    combination: str = DIMENSIONS
    trials: float | str | None = None  # a number, or a column
    failures_column: str | None = None  # failures, which with the successes make up the trials
    weights: str | None = None
    has_sampling_weights: bool = False  # whether `weights` are survey weights, or else frequencies
    exposure: str | None = None
    known: ClassColumn | None = None
    compare: ClassColumn | None = None
    by: ClassColumn | None = None
    na_values: tuple[str, ...] = ()
    decimal: str | None = None
    profiled: tuple[ColumnSpec, ...] = ()
    outcomes: tuple[ColumnSpec, ...] = ()  # of --outcome
    censoring: CensoringSpec = CensoringSpec()
    location_covariates: tuple[Covariate, ...] = ()  # of --on
    weight_covariates: tuple[Covariate, ...] = ()  # of --weights-on
    subject: str | None = None
    is_markov: bool = False  # whether the rows are sequences of hidden states
    order_by: str | None = None
    random_effects: tuple[str, ...] = ()  # the intercept, and any covariates with random slopes

    @property
    def has_units(self) -> bool:
        """Whether rows depend on each other."""
        return bool(self.subject or self.is_markov)

    @property
    def random_terms(self) -> tuple[str, ...]:
        """The terms that have random slopes."""
        slopes = (c for c in self.location_covariates if c.column in self.random_effects[1:])
        return get_terms(tuple(slopes))

    @property
    def covariates_by_array(self) -> dict[str, tuple[Covariate, ...]]:
        """The covariates, by the names of the rows' arrays that hold their terms."""
        both = {COVARIATES: self.location_covariates, WEIGHT_COVARIATES: self.weight_covariates}
        return {name: covariates for name, covariates in both.items() if covariates}

    @property
    def covariates(self) -> tuple[Covariate, ...]:
        return tuple(dict.fromkeys((*self.location_covariates, *self.weight_covariates)))

    @property
    def columns(self) -> tuple[str, ...]:
        return tuple(column.name for column in self.column_specs)

    @property
    def described_columns(self) -> tuple[str, ...]:
        """The columns that are summarized by component, and need not be fitted."""
        return tuple(column.name for column in (*self.profiled, *self.outcomes))

    @property
    def frequencies(self) -> str | None:
        """The column of frequency weights."""
        return None if self.has_sampling_weights else self.weights

    @property
    def dimensions(self) -> tuple[ColumnSpec, ...]:
        """The model's columns: pooled columns, or the trials of a round, are one."""
        if self.combination == POOLED:
            return (self.column_specs[0]._replace(name=POOLED_NAME),)
        return self.column_specs if self.combination == DIMENSIONS else self.column_specs[:1]

    @property
    def censored(self) -> tuple[str, ...]:
        """The dimensions that may hold intervals, or that are truncated."""
        if self.censoring.limits or (self.combination == POOLED and self.censoring.columns):
            return tuple(column.name for column in self.dimensions if column.kind == NUMBER)
        return self.censoring.columns

    @property
    def fixed_limits(self) -> tuple[float, float] | None:
        """The limits of truncation, with an open end where each row has its own."""
        if not self.censoring.limits:
            return None
        low, high = self.censoring.limits
        lowest = -math.inf if isinstance(low, str) else low
        return lowest, math.inf if isinstance(high, str) else high

    def has_blank_steps(self, column_count: int) -> bool:
        """Whether a blank row of a table of `column_count` columns is a step in a sequence.

        It is if every column is fitted. Otherwise a date or a label would show on such a row.
        """
        return self.is_markov and column_count == len(self.column_specs)

    def list_numeric_columns(self) -> tuple[str, ...]:
        fitted = [column.name for column in self.column_specs if column.kind == NUMBER]
        others = (
            self.weights,
            self.trials,
            self.failures_column,
            self.exposure,
            self.order_by,
            *self.censoring.numeric_columns,
            *(column for column, levels in self.covariates if not levels),
        )
        return (*fitted, *(name for name in others if isinstance(name, str)))

    def list_label_columns(self) -> tuple[str, ...]:
        fitted = [column.name for column in self.column_specs if column.kind != NUMBER]
        return (
            *fitted,
            *self.censoring.label_columns,
            *(column for column, levels in self.covariates if levels),
            *(classes.column for classes in (self.known, self.compare, self.by) if classes),
            *([self.subject] if self.subject else []),
        )
