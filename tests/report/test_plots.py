"""The series that plots show, and their text in the terminal and in figures."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from pytest import approx
from scipy import stats

from emcli.pipeline import fit_inputs
from emcli.report.components import build_palette
from emcli.report.plots.cdf import compute_quantile_pairs
from emcli.report.plots.context import PlotContext
from emcli.report.plots.histogram import compute_histogram
from emcli.report.plots.means import select_distinguishing_levels
from emcli.report.plots.nonparametric import estimate_distribution
from emcli.spec.parsing import build_fit_options, parse_keywords
from tests.report.samples import (
    FAST_FIT_FLAGS,
    GROUP,
    make_binary_answers,
    make_customers,
    make_skewed_values,
)
from tests.support import FAITHFUL, ROOT, draw_two_normals, run_expecting_success, write_csv


def fit_and_draw(draw, path, **keywords):
    """Fit `path`, and return the record with the result of `draw` on its plot context."""
    options = build_fit_options("mix", parse_keywords({"k": 2, "starts": 2} | keywords))
    return fit_inputs(
        [str(path)], options, lambda estimate, _: draw(PlotContext(estimate))
    ).results[0]


def compute_first_histogram(context):
    return context.get_axis(0), compute_histogram(context, 0, 60)


def test_skewed_data_get_a_log_axis_and_curves_of_the_right_area():
    _, (axis, bins) = fit_and_draw(
        compute_first_histogram, write_csv(x=make_skewed_values()), dist="gamma"
    )
    assert axis.is_log
    assert bins.observed.sum() == 300
    area = np.trapezoid(bins.expected.sum(0), bins.grid) / np.diff(bins.edges)[0]
    assert area == approx(300, rel=0.03)
    assert not fit_and_draw(compute_first_histogram, write_csv(x=draw_two_normals() + 4))[1][
        0
    ].is_log


def test_expected_counts_sum_to_the_row_count_under_exposure():
    rng = np.random.default_rng(0)
    years = rng.lognormal(0, 1, 300)
    path = write_csv(x=rng.poisson(years * (2 + 30 * GROUP)), years=years)
    _, (axis, bins) = fit_and_draw(compute_first_histogram, path, dist="poisson", exposure="years")
    assert axis.is_log
    scales = np.diff(bins.edges) / np.median(np.diff(bins.edges))
    assert bins.observed @ scales == approx(300)
    assert bins.expected.sum(0) @ scales == approx(300, rel=0.03)


def test_point_mass_is_drawn_beside_the_bins():
    path = write_csv(x=np.r_[np.zeros(60), make_skewed_values()])
    _, (_, bins) = fit_and_draw(compute_first_histogram, path, dist="gamma", k=3)
    (mass,) = bins.masses
    assert (mass.observed, mass.expected.sum()) == approx((60, 60))
    assert mass.position < bins.edges[0]
    report = run_expecting_success(
        "mix", path, "--dist", "gamma", "-k", 3, "--starts", 2, "--plot"
    ).out
    assert "60 rows at exactly 0" in report


def test_outlier_does_not_extend_the_axis():
    path = write_csv(x=np.r_[draw_two_normals(), 1e6])
    record, (axis, _) = fit_and_draw(compute_first_histogram, path, dist="normal")
    assert "noise" in record
    assert axis.high == draw_two_normals().max()
    assert "x (1 off scale)" in run_expecting_success("gmm", path, *FAST_FIT_FLAGS, "--plot").out


def test_latent_classes_get_a_profile_plot():
    path = write_csv(make_binary_answers())
    record, (levels, _) = fit_and_draw(
        lambda context: select_distinguishing_levels(context, 10), path
    )
    expected = [c["probabilities"]["q0"]["yes"] for c in record["components"]]
    assert (levels[0].label, levels[0].probabilities) == ("q0 = yes", approx(expected))
    assert (
        "Probability of each level"
        in run_expecting_success("mix", path, *FAST_FIT_FLAGS, "--plot").out
    )


def test_mixed_type_figure_has_a_panel_for_each_column_type():
    run_expecting_success("mix", write_csv(make_customers()), *FAST_FIT_FLAGS, "--figure", "a.svg")
    figure = Path("a.svg").read_text()
    for label in ("age", "log scale", "rows at 0", "visits", "region = south"):
        assert label in figure


@pytest.mark.parametrize("k", [1, 7, 8, 30, 200])
def test_component_colors_are_distinct(k):
    assert len(set(build_palette(k))) == k


LUNG, BINNED = (ROOT / "sample_data" / f"{name}.csv" for name in ("lung", "faithful_binned"))


def estimate_steps(path, **keywords):
    return fit_and_draw(
        lambda context: estimate_distribution(context.get_intervals(0)), path, k=1, **keywords
    )[1]


def test_kaplan_meier_matches_scipy():
    lung, estimate = (
        pd.read_csv(LUNG),
        estimate_steps(LUNG, columns="time", event="died", dist="weibull"),
    )
    expected = stats.ecdf(stats.CensoredData.right_censored(lung.time, lung.died == 0))
    assert estimate.name == "Kaplan-Meier"
    assert estimate.probabilities.cumsum()[:-1] == approx(
        expected.cdf.evaluate(estimate.upper[:-1])
    )


def test_turnbull_matches_isotonic_regression_for_current_status_data():
    from scipy.optimize import isotonic_regression

    rng = np.random.default_rng(0)
    inspections = np.sort(rng.uniform(1, 20, 40))
    has_failed = rng.exponential(10, 40) < inspections
    path = write_csv(
        low=np.where(has_failed, np.nan, inspections),
        high=np.where(has_failed, inspections, np.nan),
    )
    estimate = estimate_steps(path, interval="low,high", dist="exponential")
    cdf = [estimate.probabilities[estimate.upper <= time].sum() for time in inspections[has_failed]]
    assert cdf == approx(isotonic_regression(has_failed).x[has_failed], abs=0.005)


def test_histogram_of_binned_data_uses_its_bins():
    _, histogram = fit_and_draw(
        lambda s: compute_histogram(s, 0, 60), BINNED, row_weights="count", dist="normal"
    )
    assert histogram.edges == approx(np.arange(45, 96, 5))
    assert histogram.observed == approx(pd.read_csv(BINNED)["count"])


def test_truncated_density_integrates_to_the_row_count():
    path = write_csv(pd.read_csv(FAITHFUL).query("50 <= waiting <= 90"))
    keywords = {"columns": "waiting", "truncated": "50,90", "dist": "normal"}
    _, (histogram, pairs) = fit_and_draw(
        lambda s: (compute_histogram(s, 0, 60), compute_quantile_pairs(s)), path, **keywords
    )
    widths = np.diff(histogram.edges)
    assert histogram.edges[[0, -1]].tolist() == [49.5, 90.5]  # the data are whole minutes
    assert histogram.observed @ widths / widths[0] == approx(245)
    assert np.trapezoid(histogram.expected.sum(0), histogram.grid) / widths[0] == approx(245, 1e-3)
    assert pairs.fitted == approx(pairs.observed, abs=1.5)


def test_report_and_figure_for_censored_data():
    flags = "-c", "time", "--event", "died", "--dist", "weibull", "--plot", "--figure", "a.svg"
    report = run_expecting_success("mle", LUNG, *flags).out
    assert "165 exact, 63 right-censored" in report
    assert "Kaplan-Meier" in report
    figure = Path("a.svg").read_text()
    assert all(label in figure for label in ("Kaplan-Meier", "Weibull probability plot"))
