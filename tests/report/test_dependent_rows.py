"""The plots and summaries of fits with subjects, and of hidden Markov models."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from pytest import approx

import emcli
from emcli.parallel.local import LocalStore
from emcli.pipeline import fit_inputs
from emcli.report.features import describe_state, find_distinguishing_features
from emcli.report.html.summary import format_findings
from emcli.report.plots import sequences, trajectories
from emcli.report.plots.context import PlotContext
from emcli.report.plots.histogram import compute_histogram
from emcli.report.plots.sequences import compute_state_series
from emcli.report.plots.trajectories import compute_trajectories, list_time_functions
from emcli.spec.parsing import build_fit_options, parse_keywords
from tests.support import ROOT, run_expecting_success, write_csv

CHICKS, NILE = (ROOT / "sample_data" / f"{name}.csv" for name in ("chicks", "nile"))


def fit_and_draw(command, draw, frame, **keywords):
    """Fit `frame`, and return the record with the result of `draw` on its plot context."""
    defaults = {"k": 2, "starts": 2, "dist": "normal", "columns": "y"}
    options = build_fit_options(command, parse_keywords(defaults | keywords))
    outcome = fit_inputs(
        [str(write_csv(frame))], options, lambda result, _: draw(PlotContext(result))
    )
    return outcome.results[0]


def compute_first_series(context):
    return compute_state_series(context, [0])


def compute_first_trajectories(context):
    return compute_trajectories(context, 0)


def make_sequences():
    """Return three sequences of 200, 100 and 300 rows, with overlapping states and a gap."""
    rng = np.random.default_rng(0)
    y = rng.normal(1.5 * (np.arange(600) // 37 % 2))
    y[50:60] = np.nan
    return pd.DataFrame({"id": np.repeat(["c", "a", "b"], [200, 100, 300]), "y": y})


def make_panel(subject_count=40):
    """Return 5 rows for each subject. Every fourth subject is in the second class."""
    subject, time = np.divmod(np.arange(5 * subject_count), 5)
    noise = np.random.default_rng(0).normal(0, 0.3, time.size)
    return pd.DataFrame({"id": subject, "time": time, "class": subject % 4 == 0, "noise": noise})


def test_series_has_the_predicted_states_across_blocks():
    frame = make_sequences()

    def draw(context):
        data = context.result.data
        rows = data.collect_rows()
        blocks = [rows.take(slice(start, start + 13)) for start in range(0, rows.size, 13)]
        data = data._replace(parts=LocalStore.from_item(blocks), small_blocks=None)
        return compute_first_series(PlotContext(context.result._replace(data=data)))

    record, series = fit_and_draw("hmm", draw, frame, subject="id", max_iter=8)
    assert series.edges.tolist() == [0, 200, 300, 600]
    assert series.values[0] == approx(frame["y"].to_numpy(), nan_ok=True)
    predicted = emcli.Fit(record).predict(frame)
    assert (series.states + 1).tolist() == predicted["component"].astype(int).tolist()
    assert (series.states != (predicted["p_2"] > 0.5)).any()  # so this tests the Viterbi path


def test_long_series_is_binned_without_losing_its_extremes(monkeypatch):
    for name, value in {"MAX_SERIES_ROWS": 100, "EXCERPT_ROWS": 20, "OVERVIEW_BINS": 30}.items():
        monkeypatch.setattr(sequences, name, value)
    monkeypatch.setattr(sequences, "MAX_SEQUENCES", 2)
    frame = make_sequences()
    record, series = fit_and_draw("hmm", compute_first_series, frame, subject="id", max_iter=8)
    bins = frame["y"].to_numpy()[:300].reshape(30, 10)
    assert series.values[0] == approx(bins[:2].ravel())
    assert series.overview.counts.sum(0).tolist() == [10] * 30
    assert np.fmax.reduce(series.overview.high[0]) == approx(bins.max(1), nan_ok=True)
    assert np.fmin.reduce(series.overview.low[0]) == approx(bins.min(1), nan_ok=True)
    assert "The first 2 of 3 sequences." in sequences.describe_series(series, record)


def test_mean_curves_follow_a_quadratic_in_time():
    frame = make_panel(200).assign(square=lambda f: f["time"] ** 2, dose=lambda f: f["id"] % 3)
    frame["y"] = frame["class"] * (5 + frame["square"]) + frame["noise"]
    _, (result, time_functions) = fit_and_draw(
        "mix",
        lambda context: (compute_first_trajectories(context), list_time_functions(context)),
        frame,
        on="dose,time,square",
        subject="id",
    )
    assert (result.x_label, time_functions) == ("time", [1, 2])
    components = [line.component for line in result.lines]
    assert np.bincount(components).tolist() == [75, 25]
    assert len(components) == trajectories.MAX_TRAJECTORIES
    assert components == [line.values[0] > 2.5 for line in result.lines]
    curve = result.curves[1]
    assert np.interp(range(5), curve.grid, curve.fitted) == approx(5 + np.arange(5) ** 2, abs=0.15)
    assert curve.observed == approx(frame[frame["class"]].groupby("time")["y"].mean())


def test_mean_curve_of_counts_is_averaged_over_a_subject_level_covariate():
    frame = make_panel().assign(baseline=lambda f: f["id"] % 5)
    frame["y"] = np.random.default_rng(0).poisson(np.exp(1 + frame["baseline"]))
    keywords = {"k": 1, "dist": "poisson", "on": "baseline", "subject": "id"}
    _, result = fit_and_draw("mix", compute_first_trajectories, frame, **keywords)
    assert result.x_label == trajectories.INDEX_LABEL
    assert result.lines[0].times.tolist() == [1, 2, 3, 4, 5]
    assert result.curves[0].fitted == approx(frame["y"].mean(), rel=1e-3)


def test_histogram_weights_components_by_rows_and_not_by_subjects():
    frame = make_panel().query("`class` or time < 1")
    frame = frame.assign(y=5 * frame["class"] + frame["noise"])
    record, histogram = fit_and_draw(
        "mix", lambda context: compute_histogram(context, 0, 60), frame, subject="id"
    )
    assert [component["weight"] for component in record["components"]] == approx([0.75, 0.25])
    areas = np.trapezoid(histogram.expected, histogram.grid) / np.diff(histogram.edges)[0]
    assert areas == approx([30, 50], rel=0.06)


def test_summary_counts_subjects_and_not_their_rows():
    frame = pd.concat([make_panel(8)] * 20)
    frame["y"] = frame["class"] + np.random.default_rng(0).normal(size=len(frame))
    record, _ = fit_and_draw("mix", lambda _: None, frame, subject="id")
    assert find_distinguishing_features(record) == [[], []]
    independent = {key: value for key, value in record.items() if key != "subject"}
    assert all(find_distinguishing_features(independent))
    summary = "".join(format_findings(record))
    assert "8 subjects into 2 classes" in summary
    assert "about 2 subjects" in summary


@pytest.mark.parametrize(
    ("state", "expected"),
    [
        (0, ["lasts 5.0 rows on average", "next is state 3, 75% of the time"]),
        (2, ["never left once entered"]),
    ],
)
def test_state_description_is_conditional_on_leaving(state, expected):
    record = {
        "k": 3,
        "transitions": [[0.8, 0.05, 0.15], [0.5, 0.5, 0], [0, 0, 1]],
        "components": [{"expected_duration": duration} for duration in (5, 2, None)],
    }
    assert describe_state(record, state) == expected


def test_terminal_plot_shows_the_change_in_the_nile():
    report = run_expecting_success("hmm", NILE, "-k", 2, "--starts", 4, "--plot").out
    canvas = [line.partition("│")[2] for line in report.split("flow by row")[1].splitlines()]
    last_high = max(line.rfind("○") for line in canvas)
    first_low = min(line.find("●") for line in canvas if "●" in line)
    assert last_high <= first_low
    assert first_low / max(map(len, canvas)) == approx(0.28, abs=0.03)


def test_loaded_chain_saves_a_page_that_describes_its_states():
    frame = make_sequences()[::5].assign(sign=lambda f: np.where(f["y"] > 0, "up", "down"))
    emcli.fit_hmm(frame, subject="id", k=2, starts=2, max_iter=5).save("fit.json")
    emcli.load("fit.json").save_report("page.html", frame)
    page = Path("page.html").read_text()
    assert all(text in page for text in ("3 sequences", "2 hidden states", "Next is state 2"))


def test_loaded_random_effects_fit_plots_every_subject_and_its_mean():
    keywords = {"columns": "weight", "on": "Time", "subject": "Chick"}
    emcli.fit(CHICKS, k=1, random_effects="intercept,Time", **keywords).save("fit.json")
    fit = emcli.load("fit.json")
    axes = fit.plot(CHICKS).axes[0]
    assert (axes.get_xlabel(), axes.get_ylabel()) == ("Time", "weight")
    assert len(axes.collections[0].get_segments()) == 50
    times, means = axes.lines[-1].get_data()
    coefficients = fit.components[0]["coefficients"]
    assert means == approx(coefficients["intercept"] + coefficients["Time"] * times)
