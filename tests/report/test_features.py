"""Which differences the report mentions, and how it prints negligible probabilities."""

import re

import pytest

from emcli.report.features import find_distinguishing_features
from emcli.report.text.parameters import list_parameters
from tests.report.samples import FAST_FIT_FLAGS, make_customers
from tests.support import run_expecting_success, write_csv


def make_record(n, distribution, first, second):
    components = [{"weight": 0.5} | parameters for parameters in (first, second)]
    return {
        "n": n,
        "k": 2,
        "distribution": distribution,
        "columns": ["x"],
        "components": components,
    }


@pytest.mark.parametrize(
    ("n", "difference", "is_mentioned"),
    [(10**6, 0.2, False), (20, 0.6, False), (400, 0.6, True), (20, 3, True)],
)
def test_a_difference_of_means_must_be_large_and_significant(n, difference, is_mentioned):
    record = make_record(n, "normal", *({"mean": [m], "sd": [1]} for m in (0, difference)))
    assert [bool(found) for found in find_distinguishing_features(record)] == [is_mentioned] * 2


@pytest.mark.parametrize(("proportion", "is_mentioned"), [(0.03, False), (0.2, True)])
def test_a_level_that_is_rare_everywhere_is_not_high(proportion, is_mentioned):
    levels = ({"probabilities": {"x": {"a": p, "b": 1 - p}}} for p in (proportion, 0))
    features = find_distinguishing_features(make_record(10**6, "categorical", *levels))
    assert bool(features[0]) == is_mentioned


@pytest.mark.parametrize(
    ("n", "value", "expected"),
    [(10**9, 2.1e-127, "0.00000"), (500, 3e-7, "0.00000"), (10**7, 3e-7, "3e-07")],
)
def test_probability_that_implies_no_row_prints_as_zero(n, value, expected):
    values = {"probabilities": {"x": {"a": value}}}
    record = make_record(n, "categorical", values, values)
    _, parameter = list_parameters(record, record["components"][0])
    assert parameter.format_value(values, 5) == parameter.format_error(values, 5) == expected


def test_vanishing_poisson_rate_prints_as_zero():
    record = make_record(100, "poisson", {"rate": 2.1e-127}, {"rate": 3.0})
    _, rate = list_parameters(record, record["components"][0])
    assert [rate.format_value(component, 3) for component in record["components"]] == ["0", "3.00"]


def test_importance_is_one_line_unless_the_profile_is_requested():
    command = "mix", write_csv(make_customers()), *FAST_FIT_FLAGS
    report = run_expecting_success(*command).out
    assert re.search(r"^Most separating: age, visits, \w+\.\n\n", report, re.MULTILINE)
    assert "Column importance" not in report
    section = run_expecting_success(*command, "--profile").out.partition("Column importance")[2]
    names = [line.split()[0] for line in section.splitlines()[2:7]]
    assert (names[0], names[-1]) == ("age", "height")
