import re
import shlex

import numpy as np
import pytest
from pytest import approx
from rich.cells import cell_len

from tests.report.samples import (
    FAST_FIT_FLAGS,
    GROUP,
    make_binary_answers,
    make_customers,
    make_skewed_values,
)
from tests.support import (
    FAITHFUL,
    draw_clusters,
    get_component_values,
    run_expecting_success,
    run_fit,
    write_csv,
)


def get_section(report, heading):
    """Return the lines of `report` from `heading` to the next blank line."""
    return report[report.index(f"\n{heading}") + 1 :].split("\n\n")[0].splitlines()


def parse_row(lines, label):
    line = next(line for line in lines if " ".join(line.split()).startswith(label + " "))
    return [float(word) for word in " ".join(line.split())[len(label) :].split()]


def parse_flags(report):
    return shlex.split(next(line for line in report.splitlines() if line.startswith("  --dist")))


def test_overview_comes_first_with_many_columns():
    report = run_expecting_success("mix", write_csv(make_customers()), *FAST_FIT_FLAGS).out
    overview = " ".join(" ".join(get_section(report, "Distinguishing")).split())
    assert report.index("Distinguishing") < report.index("Iterations") < report.index("Estimates")
    assert re.search(r"component 2: 40.0%, 120 rows mean age 5[45]\.\d (29|30)\.\d high", overview)
    assert "region = north" in overview
    assert "spend = 0" in overview
    assert "height" not in overview
    assert len(get_section(report, "Iterations")) <= 9


@pytest.mark.parametrize("name", ["spend", "Ann's spend, in $", "a=b"])
def test_printed_flags_reproduce_the_fit(name):
    path = write_csv(make_customers().rename(columns={"spend": name}))
    flags = parse_flags(run_expecting_success("mix", path, *FAST_FIT_FLAGS).out)
    assert flags[2:] == ["--log", name, "--masses", f"{name}=0"]
    first, repeated = (
        run_fit("mix", path, *FAST_FIT_FLAGS),
        run_fit("mix", path, *FAST_FIT_FLAGS, *flags),
    )
    assert repeated["log_likelihood"] == approx(first["log_likelihood"], abs=1e-6)


def test_point_mass_component_is_shown_and_reproduced():
    path = write_csv(x=np.r_[np.zeros(60), make_skewed_values()])
    report = run_expecting_success("mix", path, "-k", 3, "--starts", 2).out
    assert parse_row(get_section(report, "Estimates"), "point mass at") == [0]
    assert (
        run_expecting_success("mix", path, "-k", 3, "--starts", 2, *parse_flags(report)).out
        == report
    )


def test_point_mass_row_has_its_value_and_probability():
    table = make_customers()
    estimates = get_section(
        run_expecting_success("mix", write_csv(table), *FAST_FIT_FLAGS).out, "Estimates"
    )
    proportions = (table.spend == 0).groupby(GROUP).mean()
    assert parse_row(estimates, "point mass spend = 0") == approx(proportions.tolist(), abs=0.01)


def test_component_with_only_point_masses_has_undefined_estimates():
    table = make_customers()[["age", "height", "spend"]].assign(spend=GROUP * make_skewed_values())
    report = run_expecting_success(
        "gmm", write_csv(table), *FAST_FIT_FLAGS, "--masses", "spend=0", "--se", "--plot"
    ).out
    assert re.search(r"spend +- ", report)
    assert "nan" not in report


@pytest.mark.parametrize("name", ["gamma", "weibull", "lognormal", "beta", "negbin"])
def test_moments_are_in_data_units(name):
    x = {"beta": make_skewed_values() / 200, "negbin": (3 * make_skewed_values()).round()}.get(
        name, make_skewed_values()
    )
    command = "mix", write_csv(x=x), "--dist", name, *FAST_FIT_FLAGS
    estimates, moments = (
        get_section(run_expecting_success(*command).out, "Estimates"),
        run_fit(*command)["moments"],
    )
    for key in ("mean", "sd"):
        assert parse_row(estimates, key) == approx([m[key][0] for m in moments], rel=1e-3)


def test_correlations_replace_covariances():
    estimates = get_section(
        run_expecting_success("gmm", FAITHFUL, *FAST_FIT_FLAGS).out, "Estimates"
    )
    record = run_fit("gmm", FAITHFUL, *FAST_FIT_FLAGS)
    expected = get_component_values(record, "covariance")[:, 0, 1] / get_component_values(
        record, "sd"
    ).prod(1)
    assert parse_row(estimates, "correlation eruptions, waiting") == approx(expected, abs=1e-5)
    assert "covariance" not in "".join(estimates)
    assert (
        "strongest 10 of 28"
        in run_expecting_success("gmm", write_csv(draw_clusters(300, 8, 2)), *FAST_FIT_FLAGS).out
    )


def test_the_profile_has_columns_that_were_not_fitted():
    table = make_customers()
    lines = get_section(
        run_expecting_success(
            "gmm", write_csv(table), "-c", "age", *FAST_FIT_FLAGS, "--profile"
        ).out,
        "Profile",
    )
    expected = [*table.visits.groupby(GROUP).mean(), table.visits.mean()]
    assert parse_row(lines, "visits") == approx(expected, abs=0.05)
    assert any("region = north" in line for line in lines)


def test_entropy_is_reported_for_latent_classes():
    path = write_csv(make_binary_answers())
    assert (
        f"Entropy {run_fit('mix', path, *FAST_FIT_FLAGS)['entropy']:.3f}"
        in run_expecting_success("mix", path, *FAST_FIT_FLAGS).out
    )


def test_each_k_shows_its_best_structure():
    command = "gmm", FAITHFUL, "--covariance", "full,tied,diag", "--starts", 2, "-k"
    candidates = run_fit(*command, "1-3")["selection"]
    rows = [
        line.split()
        for line in get_section(run_expecting_success(*command, "1-3").out, "Choice")[2:-1]
    ]
    assert [row[0] for row in rows] == ["1", "2", "3"]
    for k, row in enumerate(rows, 1):
        assert row[5] == f"{min(c['bic'] for c in candidates if c['k'] == k and c['bic']):.2f}"
    rows = get_section(run_expecting_success(*command, 2).out, "Choice of covariance")[2:]
    assert [row.split()[0] for row in rows] == ["full", "tied", "diag"]


def test_a_ranking_is_always_shown():
    ranking = get_section(
        run_expecting_success("mle", "HHTHT", "--dist", "all").out, "Choice of distribution"
    )
    assert ranking[2].split()[0] == "bernoulli"
    report = run_expecting_success(
        "mix", write_csv(x=make_skewed_values()), "--dist", "all", "-k", "1-2", "--starts", 2
    ).out
    assert get_section(report, "Choice of distribution")[1].split()[:2] == ["distribution", "k"]


@pytest.mark.parametrize(
    "flags",
    [
        ["--se", "--profile", "--plot"],
        ["--bootstrap", 3],
        ["--explain", "--max-iter", 3, "--tol", 0],
        ["--trace", "all", "--noise"],
        ["--by", "shop"],
        ["--known", "kind", "--plot"],
        ["--exposure", "years", "--dist", "visits=negbin,age=t,height=t", "--plot"],
        ["--prior", "--compare", "kind"],
    ],
    ids=lambda flags: flags[0],
)
def test_mixed_models_fit_80_columns(flags):
    table = make_customers().replace("north", "the far north, " * 4 + "and beyond")
    extras = {
        "shop": np.tile(["a", "b"], 150),
        "kind": np.where(GROUP, "old", "young"),
        "years": np.tile([1, 1.5, 2], 100),
    }
    table = table.assign(**{name: x for name, x in extras.items() if name in flags})
    lines = run_expecting_success("mix", write_csv(table), *FAST_FIT_FLAGS, *flags).out.splitlines()
    assert max(cell_len(line) for line in lines if not line.startswith("  --dist")) <= 80
    assert not re.search(r"\b(nan|None)\b", "\n".join(lines))
