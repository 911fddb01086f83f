"""Censoring options as command-line text and as tuples."""

import math

import pytest

from emcli.data.resolution import resolve_censoring
from emcli.errors import UsageError
from emcli.io.column_names import ColumnNames
from emcli.spec.options import ColumnOptions


def resolve_options(**options):
    names = ColumnNames(["a", "b", "a,b", "b,a", "x", "x=1", "2020"], "table")
    return resolve_censoring(names, ColumnOptions(**options))


@pytest.mark.parametrize(
    ("option", "text", "pair"),
    [
        ("interval", "A,b", ("A", "b")),
        ("truncated", "a,inf", ("a", math.inf)),
        ("truncated", "0,5", (0, 5)),
        ("event", "a", ("a", None)),
        ("censored", "a=x=1", ("a", "x=1")),
        ("left_censored", "x=1", ("x=1", None)),
    ],
)
def test_text_and_tuple_are_equivalent(option, text, pair):
    assert resolve_options(**{option: text}) == resolve_options(**{option: pair})


def test_tuples_are_not_parsed():
    assert resolve_options(interval=("a,b", "a")).interval == ("a,b", "a")
    assert resolve_options(truncated=("2020", 9)).limits == ("2020", 9)
    assert resolve_options(event=("x", "1")).indicators == (("event", "x", "1"),)


@pytest.mark.parametrize("limits", [(5, 1), (math.nan, 1), ("a", -math.inf)])
def test_unordered_limits_are_rejected(limits):
    with pytest.raises(UsageError, match="LOW must be below HIGH"):
        resolve_options(truncated=limits)
