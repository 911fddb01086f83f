"""summary(), to_frame(), plot() and the notebook display."""

import pickle
from pathlib import Path

import matplotlib
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from matplotlib._pylab_helpers import Gcf
from pytest import approx

import emcli
from emcli.report.plots.context import PlotContext
from emcli.report.plots.figure import create_styled_figure
from tests.support import (
    FAITHFUL,
    IRIS,
    ROOT,
    SAXONY,
    TOSSES,
    draw_customers,
    run_expecting_success,
)

GEYSER = pd.read_csv(FAITHFUL)
MIXED = ROOT / "tests/distributions/format-1/mixed.json"


@pytest.fixture(scope="module")
def geyser():
    return emcli.fit(GEYSER, k=2, starts=2, se=True, bootstrap=10)


def test_summary_is_the_commands_report():
    summary = emcli.fit(FAITHFUL, k="1-2", covariance="diag", starts=2, se=True).summary(digits=3)
    flags = ("-k", "1-2", "--covariance", "diag", "--starts", 2, "--se", "--digits", 3)
    assert summary.startswith(run_expecting_success("gmm", FAITHFUL, *flags).out)


def test_summary_has_the_warnings_and_survives_saving():
    result = emcli.fit(GEYSER, init_means=[[2, 55], [4, 80]], max_iter=1)
    result.save("fit.json")
    assert "Warning [not-converged]" in result.summary()
    assert emcli.load("fit.json").summary() == result.summary()
    with pytest.raises(emcli.EmcliError, match="digits=0"):
        result.summary(digits=0)


def test_frame_has_each_parameter_once(geyser):
    frame = geyser.to_frame()
    assert list(frame)[4:] == ["estimate", "se", "ci_low", "ci_high"]
    assert len(frame) == geyser.n_parameters + 1  # the weights sum to 1
    row = frame.query("component == 2 and parameter == 'covariance'").squeeze()
    component = geyser.components[1]
    sources = component, component["se"], component["ci_low"], component["ci_high"]
    expected = [source["covariance"][0][1] for source in sources]
    assert row.tolist() == [2, "covariance", "eruptions", "waiting", *expected]


def test_frame_of_a_regression_matches_statsmodels():
    frame = emcli.fit(GEYSER, columns="waiting", on="eruptions", k=1).to_frame()
    expected = sm.OLS(GEYSER.waiting, sm.add_constant(GEYSER.eruptions)).fit().params
    coefficients = frame[frame.parameter == "coefficients"]
    assert coefficients.estimate.tolist() == approx(expected.tolist())
    assert coefficients[["column", "term"]].iloc[1].tolist() == ["waiting", "eruptions"]


def test_frame_has_levels_point_masses_and_noise():
    frame = emcli.load(MIXED).to_frame()
    levels = frame[frame.parameter == "probabilities"]
    assert set(levels.term) == {"north", "south"}
    assert levels.groupby("component").estimate.sum().tolist() == approx([1, 1])
    assert "spend" in set(frame[frame.parameter == "mass_probabilities"].column)
    values = np.r_[np.zeros(50), GEYSER.waiting, 900]
    frame = emcli.fit(values, k=2, masses=0, noise=True, starts=2).to_frame()
    weights = frame[frame.parameter == "weight"]
    assert (weights.component.tolist(), weights.estimate.sum()) == (["1", "2", "noise"], approx(1))
    assert frame[frame.parameter == "point"].estimate.tolist() == [0]


def test_html_escapes_names():
    tag = "<img src=x>"
    table = pd.DataFrame({tag: GEYSER.waiting, f"{tag}g": [f"{tag}a"] * 271 + [f"{tag}b"]})
    fits = emcli.fit_groups(table, by=f"{tag}g", columns=[tag], k=1)
    page = fits[f"{tag}a"]._repr_html_()
    assert f"{GEYSER.waiting[:271].mean():.5g}" in page
    assert "<img" not in page + fits._repr_html_()
    assert "&lt;img src=x&gt;b" in fits._repr_html_()


def get_points(figure):
    return np.asarray(figure.axes[0].collections[0].get_offsets())


def test_plot_has_the_log_likelihood_by_iteration(geyser):
    (axes,) = (axes for axes in geyser.plot().axes if axes.get_xlabel() == "iteration")
    assert [*axes.lines[0].get_ydata()] == [entry["log_likelihood"] for entry in geyser.trace]


def test_warnings_name_keywords_and_the_record_names_flags():
    fit = emcli.fit(GEYSER, k=2, max_iter=1)
    assert "`max_iter`" in fit.warnings[0]["message"]
    assert "--max-iter" in fit.to_dict()["warnings"][0]["message"]


def test_plot_leaves_matplotlib_unchanged_and_needs_data_after_pickling(geyser):
    before = dict.copy(matplotlib.rcParams), Gcf.get_num_fig_managers()
    figure = geyser.plot()
    assert (dict.copy(matplotlib.rcParams), Gcf.get_num_fig_managers()) == before
    assert (figure.axes[0].get_xlabel(), figure.axes[0].get_ylabel()) == ("eruptions", "waiting")
    assert figure._repr_png_().startswith(b"\x89PNG")

    assert len(pickle.dumps(geyser)) < len(pickle.dumps(geyser.to_dict())) + 200
    restored = pickle.loads(pickle.dumps(geyser))
    with pytest.raises(emcli.EmcliError, match="as `data`"):
        restored.plot()
    np.testing.assert_array_equal(get_points(restored.plot(GEYSER.to_numpy())), get_points(figure))


@pytest.mark.parametrize(
    ("data", "keywords"),
    [
        (TOSSES, {"dist": "binomial"}),
        (SAXONY, {"dist": "binomial", "trials": 12, "row_weights": "Freq"}),
        ({"heads": [5, 9, 8, 4, 7], "tails": [5, 1, 2, 7, 3]}, {"dist": "binomial"}),
        ({"x": [*"abbabbbaab"]}, {"dist": "bernoulli", "heads": "a"}),
        (IRIS, {"columns": "Petal*", "pool": True}),
        ({"lo": GEYSER.waiting, "hi": GEYSER.waiting + 3}, {"interval": ("lo", "hi")}),
        (draw_customers(60), {"dist": "auto", "exposure": "months", "exclude": "segment"}),
    ],
)
def test_loaded_fit_is_plotted_with_its_own_parameters_and_rows(data, keywords, monkeypatch):
    def record_log_likelihood(result):
        log_likelihoods.append(result.assessment.criteria.log_likelihood)

    log_likelihoods = []
    emcli.fit(data, k=1, **keywords).save(Path("fit.json"))
    monkeypatch.setattr(emcli.api, PlotContext.__name__, record_log_likelihood)
    monkeypatch.setattr(emcli.api, create_styled_figure.__name__, lambda *_: record_log_likelihood)
    loaded = emcli.load("fit.json")
    loaded.plot(data)
    assert log_likelihoods == approx([loaded.log_likelihood])


def test_groups_are_summarized_tabulated_and_plotted():
    iris = pd.read_csv(IRIS)
    fits = emcli.fit_groups(iris, by="Species", columns=["Sepal.Length", "Sepal.Width"], k=1)
    means = fits.to_frame().query("parameter == 'mean' and column == 'Sepal.Width'")
    expected = iris.groupby("Species")["Sepal.Width"].mean().to_dict()
    assert means.set_index("group").estimate.to_dict() == approx(expected)
    assert all(f"Species = {group}" in fits.summary() for group in fits)
    assert get_points(fits["setosa"].plot())[:, 0].max() == approx(5.8)
    with pytest.raises(emcli.EmcliError, match="No row has Species = 'setosa'"):
        fits["setosa"].plot(iris[50:])
