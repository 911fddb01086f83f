"""Histogram bins contain equal numbers of the values that rounding allows."""

import numpy as np
import pytest
from pytest import approx

from emcli.report.plots.axis import Axis
from emcli.report.plots.histogram import choose_count_edges, choose_edges, estimate_grid

NO_LIMITS = (-np.inf, np.inf)


def bin_values(values, bin_count, is_log=False, limits=NO_LIMITS):
    """Return the edges, and the density in each bin."""
    axis = Axis(values.min(), values.max(), is_log=is_log)
    grid = estimate_grid(*np.unique(values, return_counts=True))
    edges = choose_edges(axis, grid, bin_count, limits)
    counts = np.histogram(axis.transform(values), edges)[0]
    assert counts.sum() == values.size
    return edges, counts / np.diff(axis.inverse_transform(edges))


@pytest.mark.parametrize("bin_count", [13, 20, 33, 60])
@pytest.mark.parametrize(
    "grid_values",
    [np.arange(30.0), np.arange(30) * 0.3 + 1e6, np.round(np.arange(50, 80) * 2.54)],
    ids=["integers", "offset", "converted"],
)
def test_uniform_rounded_values_give_a_flat_histogram(grid_values, bin_count):
    imputed_mean = np.full(3, grid_values.mean() + 0.0123)
    _, densities = bin_values(np.r_[grid_values.repeat(100), imputed_mean], bin_count)
    assert densities[:-1] == approx(densities[0], rel=0.04)


def test_log_axis_has_no_empty_bins_between_integers():
    _, densities = bin_values(np.arange(1.0, 200).repeat(5), 40, is_log=True)
    assert densities == approx(5)


def test_truncation_limits_do_not_split_a_rounding_interval():
    _, densities = bin_values(np.arange(50.0, 91).repeat(6), 25, limits=(50, 90))
    assert densities == approx(6)


def test_separated_continuous_clusters_are_not_a_grid():
    values = np.random.default_rng(0).normal(np.arange(5).repeat(100), 0.01)
    assert estimate_grid(*np.unique(values, return_counts=True)).step < 1e-3


@pytest.mark.parametrize("is_log", [False, True])
def test_counts_in_multiples_of_five_leave_no_bin_empty(is_log):
    values = np.arange(5.0, 105, 5)
    axis = Axis(5, 100, is_log=is_log, shift=1)
    edges = choose_count_edges(axis, estimate_grid(values, np.full(values.size, 9)), 60)
    assert np.histogram(values, edges)[0].min() > 0
