"""What the figure's panels show: the projection, censoring, the Weibull plot and the search."""

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from pytest import approx
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

from emcli.pipeline import fit_inputs
from emcli.report.plots.cdf import compute_weibull_plot, to_weibull_scale
from emcli.report.plots.context import PlotContext
from emcli.report.plots.layout import build_panel_grids
from emcli.report.plots.panels import draw_regression, draw_scatter
from emcli.report.plots.projection import compute_projection
from emcli.report.plots.search_panels import draw_iterations, draw_selection, get_trace
from emcli.report.plots.terminal import render_plot
from emcli.spec.parsing import build_fit_options, parse_keywords
from tests.report.samples import GROUP, make_customers
from tests.support import FAITHFUL, write_csv


def fit_context(path, **keywords):
    """Return the plot context and the record of a fit of `path`."""
    options = build_fit_options("mix", parse_keywords({"k": 2, "starts": 2} | keywords))
    record, context = fit_inputs([str(path)], options, lambda r, _: PlotContext(r)).results[0]
    return context, record


def draw_panel(draw, *arguments):
    axes = Figure().subplots()
    draw(axes, *arguments)
    return axes


def render_plot_text(context, record):
    return "\n".join("".join(text for text, _ in line) for line in render_plot(context, record, 80))


def test_plots_lead_with_the_separating_columns():
    values = np.random.default_rng(0).normal(size=(300, 9))
    values[:, 7:] += np.outer(GROUP, [4, 8])
    context, record = fit_context(write_csv(values), dist="normal", covariance="diag")
    projection_grid, pairs, *_ = build_panel_grids(context, record)
    assert "Discriminant" in draw_panel(projection_grid.panels[0]).get_title()
    scatter = draw_panel(pairs.panels[pairs.column_count])
    assert (scatter.get_xlabel(), scatter.get_ylabel()) == ("x9", "x8")
    assert "x8 against x9" in render_plot_text(context, record)

    x, assignments = context.points.x.T, context.points.assignments
    expected = LinearDiscriminantAnalysis().fit_transform(x, assignments)[:, 0]
    first, second = compute_projection(context, record).scores
    assert abs(np.corrcoef(first, expected)[0, 1]) > 0.995
    assert np.corrcoef(first, second)[0, 1] == approx(0, abs=1e-6)


def test_projection_separates_mixed_types_with_missing_values():
    table = make_customers()
    table = table.mask(np.random.default_rng(0).random(table.shape) < 0.1)
    context, record = fit_context(write_csv(table))
    projection = compute_projection(context, record)
    assert np.isfinite(projection.scores).all()
    nearest = np.abs(projection.scores[0] - projection.centers[0, :, None]).argmin(0)
    assert (nearest == context.points.assignments).mean() > 0.97


def make_censored_lives(n=1500):
    """Return Weibull lives of shape 2, of which about half are censored at random times."""
    rng = np.random.default_rng(0)
    stress, limits = rng.random(n), rng.uniform(0, 200, n)
    lives = 100 * rng.weibull(2, n)
    return pd.DataFrame({"t": np.minimum(lives, limits), "failed": lives < limits, "x": stress})


def test_weibull_plot_of_censored_data_has_the_true_shape_and_scale():
    path = write_csv(make_censored_lives())
    plot = compute_weibull_plot(
        *fit_context(path, columns="t", event="failed", dist="weibull", k=1)
    )
    for values, probabilities in ((plot.values, plot.observed), (plot.grid, plot.expected)):
        is_used = (probabilities > 0.02) & (probabilities < 0.98)
        heights = to_weibull_scale(probabilities[is_used])
        slope, intercept = np.polyfit(np.log(values[is_used]), heights, 1)
        assert (slope, np.exp(-intercept / slope)) == approx((2, 100), rel=0.06)


def test_censored_regression_has_marked_points_and_exponential_residuals():
    table = make_censored_lives()
    table["t"] *= np.exp(-2 * table.x)
    keywords = {"columns": "t", "event": "failed", "on": "x", "dist": "weibull", "k": 1}
    context, record = fit_context(write_csv(table), **keywords)
    exact, censored = draw_panel(draw_regression, context, record, 0, 0).collections
    for points, rows in ((exact, table[table.failed]), (censored, table[~table.failed])):
        assert np.sort(points.get_offsets().data[:, 1]) == approx(np.sort(rows.t))
    assert not censored.get_facecolors().size
    assert "↑" in render_plot_text(context, record)
    plot = compute_weibull_plot(context, record)
    assert plot.observed == approx(1 - np.exp(-plot.values), abs=0.05)


def test_scatter_draws_censored_values_at_their_limit():
    x, y = np.random.default_rng(0).normal(10, 1, (2, 100)).round(3)
    path = write_csv(x=np.where(x < 9.5, "<9.5", x.astype(str)), y=y)
    context, record = fit_context(path, dist="normal", covariance="diag", k=1)
    axes = draw_panel(draw_scatter, context, record, 0, 1)
    assert axes.collections[1].get_offsets()[:, 0].tolist() == approx([9.5] * (x < 9.5).sum())
    assert [text.get_text() for text in axes.get_legend().get_texts()] == ["censored (less)"]


def test_trace_panel_has_the_log_posterior_by_iteration_number():
    context, record = fit_context(FAITHFUL, prior=True)
    record["trace"] = steps = record["trace"][::2]
    axes = draw_panel(draw_iterations, get_trace(context, record))
    assert axes.get_ylabel() == "log-posterior"
    expected = [[step["iteration"], step["log_posterior"]] for step in steps]
    assert axes.lines[0].get_xydata().tolist() == expected


def test_hopeless_candidates_are_marked_off_scale():
    model = {"distribution": "normal", "covariance": "full"}
    criteria = [90_000, 40_000, 1030, 1000, 1012, 1025, np.nan]
    selection = [{"k": k, "bic": bic} | model for k, bic in enumerate(criteria, 1)]
    axes = draw_panel(draw_selection, {"k": 4, "criterion": "bic", "selection": selection} | model)
    low, high = axes.get_ylim()
    assert low < 1000 < 1030 < high < 1200
    assert axes.lines[-1].get_xdata().tolist() == [1, 2]
