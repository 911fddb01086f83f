"""Partitioning rows by their number of missing values changes no result."""

import numpy as np
from pytest import approx

from emcli.distributions.normal import conditional
from emcli.distributions.normal.covariance import DENSE
from emcli.rows import Rows


def test_partitioned_conditional_equals_the_padded_one():
    rng, d, m = np.random.default_rng(0), 12, 200
    x = np.where(rng.random((d, m)) < np.linspace(0, 0.9, m), np.nan, rng.normal(size=(d, m)))
    rows = Rows(x).with_values(x[:, rng.permutation(m)], has_missing=True)
    roots, resp = rng.normal(size=(2, 3, d, 2 * d)), rng.random((2, 3, m))
    precision = roots @ roots.mT

    def compute_results(subject):
        delta = np.tile(np.nan_to_num(rows.x), (2, 3, 1, 1))
        subject.fill(delta)
        sums = subject.sum_covariances(resp)
        return delta, subject.compute_log_det(), subject.get_variances(), sums

    partitioned = conditional.build_conditional(DENSE, precision, rows)
    padded = conditional.DenseConditional(precision, conditional.PatternRuns.build(rows))
    assert len(partitioned.parts) == conditional.WIDTH_CLASS_COUNT + 1
    for actual, expected in zip(*map(compute_results, (partitioned, padded)), strict=True):
        assert np.abs(actual - expected).max() == approx(0, abs=1e-10)
