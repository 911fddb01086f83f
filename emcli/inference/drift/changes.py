"""The differences that `check` reports. Their fields are the keys of its JSON."""

from typing import Literal, NamedTuple

type Direction = Literal["higher", "lower"]
type ChangeKind = Literal["above", "below", "level", "mean", "correlation", "log-density"]


class QuantileChange(NamedTuple):
    probability: float
    expected: float
    observed: float
    percent: float | None  # None if the values are negative, or `expected` is 0


class Change(NamedTuple):
    """A significant difference between the new rows and the fit."""

    kind: ChangeKind
    columns: tuple[str, ...]
    direction: Direction | None  # of the values; None if they have no order
    expected: float  # a proportion of the rows, or else the statistic that `kind` names
    observed: float
    shift: float  # in standard deviations, as --tolerance is
    p_value: float  # adjusted for all the tests of the command
    value: float | str | None = None  # the threshold or level; None if each row has its own
    quantiles: tuple[QuantileChange, ...] = ()
    group: str | None = None
