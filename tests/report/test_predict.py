import numpy as np
import pytest
from pytest import approx
from scipy.stats import multivariate_normal

from emcli.io.sources import delimited
from tests.support import (
    FAITHFUL,
    IRIS,
    draw_clusters,
    draw_two_normals,
    get_component_values,
    run_expecting_error,
    run_expecting_success,
    run_fit,
    write_csv,
)


@pytest.fixture
def faithful():
    return run_fit("gmm", FAITHFUL, "-k", 2, "--starts", 4, "-o", "fit.json")


def test_posterior_probabilities_match_scipy(faithful):
    table = run_expecting_success("predict", "fit.json", FAITHFUL).table
    assert list(table) == ["eruptions", "waiting", "component", "p_1", "p_2", "log_density"]
    x = table.iloc[:, :2]
    joint = np.array(
        [
            c["weight"] * multivariate_normal(c["mean"], c["covariance"]).pdf(x)
            for c in faithful["components"]
        ]
    )
    assert table[["p_1", "p_2"]].to_numpy().T == approx(joint / joint.sum(0), abs=1e-12)
    assert (table.component == joint.argmax(0) + 1).all()
    assert table.log_density.sum() == approx(faithful["log_likelihood"], rel=1e-12)


def test_rows_pass_through_as_written(faithful):
    rows = [
        b"id,WAITING,note,eruptions",
        b'007,8e1,"a, ""b""",3.60',
        b"008,,caf\xc3\xa9,1.8",
        b"009,NA,=1+1,",
        b",,,",
    ]
    scored = run_expecting_success(
        "predict", "fit.json", stdin=b"\r\n".join(rows)
    ).out_bytes.splitlines()
    assert [line.rsplit(b",", 4)[0] for line in scored] == rows
    assert [line.rsplit(b",", 4)[1] for line in scored] == [b"component", b"2", b"1", b"", b""]


def test_order_is_kept_across_chunks(monkeypatch):
    monkeypatch.setattr(delimited, "PART_SIZE", 70_000)
    x = draw_clusters(20_000, 2, 2)
    x[::7, 0] = np.nan
    path = write_csv(x, row=np.arange(20_000))
    record = run_fit("gmm", path, "-k", 2, "--starts", 2, "-o", "fit.json")
    table = run_expecting_success("predict", "fit.json", path).table
    assert (table.row == np.arange(20_000)).all()
    assert table.log_density.sum() == approx(record["log_likelihood"], rel=1e-12)


def test_imputation_is_the_conditional_mean():
    record = run_fit("mle", FAITHFUL, "-o", "fit.json")
    mean, covariance = (
        get_component_values(record, "mean"),
        get_component_values(record, "covariance"),
    )
    table = run_expecting_success(
        "predict", "fit.json", "--impute", stdin="eruptions,waiting\n4,\nNA,NA\n"
    ).table
    assert table.waiting.tolist() == approx(
        [mean[1] + covariance[0, 1] / covariance[0, 0] * (4 - mean[0]), mean[1]]
    )


def test_no_column_is_overwritten(faithful):
    scored = run_expecting_success("predict", "fit.json", FAITHFUL).out_bytes
    assert "--prefix" in run_expecting_error("predict", "fit.json", stdin=scored)
    assert (
        list(run_expecting_success("predict", "fit.json", "--prefix", "b_", stdin=scored).table)[-1]
        == "b_log_density"
    )


def test_columns_can_be_remapped(faithful):
    assert "no column 'eruptions'" in run_expecting_error(
        "predict", "fit.json", stdin="a,b\n80,4.5\n"
    )
    assert (
        run_expecting_success(
            "predict", "fit.json", "-c", "b,a", stdin="a,b\n80,4.5\n"
        ).table.component[0]
        == 2
    )
    assert "line 3" in run_expecting_error(
        "predict", "fit.json", stdin="eruptions,waiting\n4,80\n4,8o\n2,50\n"
    )


def test_headerless_input_and_overflowing_value(faithful):
    scored = run_expecting_success(
        "predict", "fit.json", stdin="4.5,80.5\n1e200,80.5\n"
    ).out.splitlines()
    assert (scored[1].split(",")[2], scored[2]) == ("2", "1e200,80.5,,,,")


def test_labels_of_classes_noise_and_point_masses():
    run_fit("gmm", IRIS, "--known", "Species", "-k", 3, "-o", "fit.json")
    table = run_expecting_success("predict", "fit.json", IRIS).table
    assert (table.component == table.Species).sum() == 147
    path = write_csv(np.r_[draw_two_normals(), np.full(200, 3.0), 1000])
    record = run_fit("gmm", path, "--noise", "-k", 3, "-o", "fit.json")
    table = run_expecting_success("predict", "fit.json", path).table
    assert table.component[-2:].tolist() == ["2", "noise"]
    assert table.log_density.sum() == approx(record["log_likelihood"])


@pytest.mark.parametrize("strings", [["HHT", "T", "", "HHHH"], ["110", "0", "", "1111"]])
def test_strings_of_trials_are_scored_as_they_were_fitted(strings):
    path = write_csv(tosses=strings * 3, name=list("abcd") * 3)
    record = run_fit("mle", path, "-c", "tosses", "--dist", "bernoulli", "-o", "fit.json")
    scored = run_expecting_success("predict", "fit.json", path, "--outliers", 1e-3).table
    expected = np.log([0.75**2 * 0.25, 0.25, np.nan, 0.75**4])
    assert scored.log_density[:4].to_numpy() == approx(expected, nan_ok=True)
    assert scored.log_density.sum() == approx(record["log_likelihood"])
    assert scored.tail_probability[0] == scored.tail_probability[1] < scored.tail_probability[3]


def test_a_string_of_trials_gets_the_mean_of_their_posteriors():
    run_expecting_success("coins", "1101001011", "--init", "0.4,0.6,0.7", "-o", "fit.json")
    heads, tails, string = run_expecting_success(
        "predict", "fit.json", stdin="toss\nH\nT\nHHT\n"
    ).table.p_1
    assert heads != approx(tails)
    assert string == approx((2 * heads + tails) / 3)
