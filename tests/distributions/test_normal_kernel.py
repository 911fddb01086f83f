"""A narrow, distant component uses the deviation kernel while the others use the expansion."""

import numpy as np
import pytest
from pytest import approx
from scipy.stats import norm

from emcli.distributions.base import FamilySpec
from emcli.distributions.normal.gaussian import Normal
from emcli.distributions.normal.kernel import Expansion
from emcli.rows import Rows


@pytest.mark.parametrize("incomplete_row_count", [0, 6, 300])
@pytest.mark.parametrize("covariance", ["full", "diag"])
def test_narrow_component_among_wide_ones_keeps_full_precision(
    covariance, incomplete_row_count, monkeypatch
):
    rng = np.random.default_rng(0)
    mean, sd = rng.normal(size=(2, 4, 3)) * 3, np.ones((2, 4, 3))
    sd[0, 1] = sd[1, 3] = 1e-7
    member = rng.integers(4, size=600)
    x = rng.normal(mean[0, member], sd[0, member]).T
    x[rng.integers(3, size=incomplete_row_count), np.arange(incomplete_row_count)] = np.nan
    rows = Rows(x, has_missing=incomplete_row_count > 0).split_by_pattern()[-1]
    normal = Normal(FamilySpec(("x", "y", "z"), covariance))
    params, offset = normal.initialize_params(mean, sd**2), rng.normal(size=(2, 4))
    expansion = Expansion.build(
        normal.representation, mean, params["covariance"], normal.factorize(params), offset
    )
    assert expansion.is_inexact.sum() == 2

    log_densities = norm.logpdf(rows.x, mean[..., None], sd[..., None])
    expected = np.nansum(log_densities, 2) + offset[..., None]
    resp = np.exp(expected - np.logaddexp.reduce(expected, 1, keepdims=True))

    def compute_statistics():
        kernel = normal.make_kernel(params, offset, rows.has_missing)
        joint, summarize = kernel.evaluate(rows)
        assert joint == approx(expected, rel=1e-9)
        return kernel.finish(summarize(resp))

    with np.errstate(all="ignore"):
        mixed = compute_statistics()
        monkeypatch.setattr(Expansion, "build", lambda *_: None)
        for key, exact in compute_statistics().items():
            assert mixed[key] == approx(exact, rel=1e-8, abs=1e-25), key
