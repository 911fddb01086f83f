"""A truncated fit whose likelihood has no interior maximum gets no standard errors."""

import numpy as np
import pytest
from scipy import stats

from tests.support import get_component_values, get_warning_codes, run_fit, write_csv

QUANTILES = (np.arange(60) + 0.5) / 60
# Each sample has a heavier tail than any truncated member of its family.
HEAVY_TAILS = {
    "gamma": 6 * stats.pareto(2.5).ppf(QUANTILES),
    "normal": 6 + stats.gamma(0.7, scale=2).ppf(QUANTILES),
    "lognormal": 6 * np.exp(stats.gamma(0.7, scale=0.5).ppf(QUANTILES)),
}


@pytest.mark.parametrize("distribution", HEAVY_TAILS)
def test_limiting_form_is_a_boundary(distribution):
    path = write_csv(HEAVY_TAILS[distribution])
    record = run_fit("mle", path, "--dist", distribution, "--truncated", "6,inf")
    assert "boundary" in get_warning_codes(record)
    errors = record["components"][0]["se"]
    assert np.isnan(np.hstack([np.array(se, float).ravel() for se in errors.values()])).all()


def test_identified_far_tail_is_not_a_boundary():
    tail = stats.truncnorm(3, np.inf).ppf((np.arange(20_000) + 0.5) / 20_000)
    record = run_fit("mle", write_csv(tail), "--dist", "normal", "--truncated", "3,inf")
    assert get_warning_codes(record) == []
    assert (
        abs(get_component_values(record, "mean")) < get_component_values(record, "mean", "se") < 1
    )
