"""--subject and --random-effects, through the commands."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from pytest import approx

import emcli
from emcli.data import units
from tests.support import (
    ROOT,
    get_component_values,
    get_warning_codes,
    load_r_dataset,
    run_expecting_error,
    run_expecting_success,
    run_fit,
    write_csv,
)

CHICKS = ROOT / "sample_data/chicks.csv"
GROWTH = "-c", "weight", "--on", "Time", "--subject", "Chick"
SLEEP = "-c", "Reaction", "--on", "Days", "--subject", "Subject", "--random-effects"


def get_slopes(record, term, part=None):
    return [(c[part] if part else c)["coefficients"][term] for c in record["components"]]


def draw_panel(subject_count=120, seed=0):
    """Return two classes of subjects with 1 to 8 rows each, in random order."""
    rng = np.random.default_rng(seed)
    subject = np.arange(subject_count).repeat(rng.integers(1, 9, subject_count))
    is_second, t = subject % 3 == 0, rng.integers(8, size=len(subject))
    effects = rng.normal(size=subject_count)[subject]
    table = pd.DataFrame(
        {
            "id": [f"s{index}" for index in subject],
            "t": t,
            "y": rng.normal(np.where(is_second, 4 + t, -t / 2) + effects).round(3),
            "count": rng.poisson(np.where(is_second, 6, 1)),
            "toss": (rng.random(len(t)) < np.where(is_second, 0.85, 0.2)) * 1,
            "age": rng.normal(np.arange(subject_count) % 3 == 0).round(2)[subject],
            "truth": np.where(is_second, "b", "a"),
        }
    )
    return table.sample(frac=1, random_state=seed)


def test_growth_classes_match_flexmix():
    record = run_fit("gmm", CHICKS, *GROWTH, "-k", 3, "-o", "fit.json")
    assert record["log_likelihood"] == approx(-2574.6267, abs=1e-4)
    assert get_component_values(record, "weight") == approx([0.2057, 0.3489, 0.4454], abs=1e-4)
    assert get_slopes(record, "Time") == approx([3.5019, 7.2275, 11.8329], abs=1e-4)
    assert (record["n"], record["n_subjects"], record["subject"]) == (578, 50, "Chick")
    assert record["bic"] == approx(11 * np.log(50) - 2 * record["log_likelihood"])

    table = run_expecting_success("predict", "fit.json", CHICKS).table
    assert table.groupby("Chick").component.nunique().max() == 1
    assert table.log_density.sum() == approx(record["log_likelihood"])
    first_rows = write_csv(pd.read_csv(CHICKS).groupby("Chick").head(3))
    expected = table.groupby("Chick").head(3).log_density.to_numpy()
    assert run_expecting_success(
        "predict", "fit.json", first_rows
    ).table.log_density.to_numpy() == approx(expected)


@pytest.mark.parametrize(
    ("effects", "log_likelihood", "parameter_count", "sds"),
    [
        ("intercept", -897.0393, 4, [36.012, 30.895]),
        ("intercept,Days", -875.9697, 6, [23.781, 25.592]),
    ],
)
def test_random_effects_match_nlme(effects, log_likelihood, parameter_count, sds):
    table = load_r_dataset("lme4", "sleepstudy")
    record = run_fit("mle", path := write_csv(table), *SLEEP, effects, "-o", "fit.json")
    assert record["log_likelihood"] == approx(log_likelihood, abs=1e-4)
    assert record["n_parameters"] == parameter_count
    assert [record["random_effects"]["sd"][0], *record["components"][0]["sd"]] == approx(
        sds, abs=1e-3
    )
    scores = run_expecting_success("predict", "fit.json", path).table
    assert scores.log_density.sum() == approx(log_likelihood, abs=1e-4)
    refit = run_fit("mix", path, "--init", "fit.json", "--max-iter", 0, "--tol", 0)
    assert refit["log_likelihood"] == approx(record["log_likelihood"])


@pytest.mark.parametrize(("flags", "formula"), [([], "y ~ 1"), (["--on", "t"], "y ~ t")])
def test_unbalanced_random_intercepts_match_statsmodels(flags, formula):
    table = draw_panel()
    record = run_fit(
        "mle",
        write_csv(table),
        "-c",
        "y",
        "--subject",
        "id",
        "--random-effects",
        "intercept",
        *flags,
    )
    expected = smf.mixedlm(formula, table, groups=table.id).fit(reml=False)
    assert record["log_likelihood"] == approx(expected.llf, abs=1e-3)
    assert get_slopes(record, "intercept", "se") == approx([expected.bse_fe.iloc[0]], rel=0.01)


def test_a_variance_of_zero_converges():
    rng = np.random.default_rng(0)
    y = rng.normal(size=(30, 4))
    path = write_csv(id=np.arange(30).repeat(4), y=(y - y.mean(1, keepdims=True) * 0.9).ravel())
    record = run_fit("mle", path, "--subject", "id", "--random-effects", "intercept")
    assert record["log_likelihood"] == approx(run_fit("mle", path, "-c", "y")["log_likelihood"])
    assert record["iterations"] < 50


def test_growth_mixture_chooses_k_and_simulates_itself():
    path = write_csv(draw_panel())
    arguments = "-c", "y", "--on", "t", "--subject", "id", "--random-effects", "intercept"
    record = run_fit("gmm", path, *arguments, "--compare", "truth", "-o", "fit.json")
    assert (record["k"], record["compare"]["adjusted_rand_index"] > 0.9) == (2, True)
    assert np.sum(record["compare"]["table"]) == 120
    assert record["random_effects"]["sd"] == approx([1], abs=0.2)

    design = draw_panel(400, seed=1)[["id", "t"]]
    simulated = run_expecting_success(
        "simulate", "--model", "fit.json", write_csv(design), "--labels", "--seed", 0
    ).table
    assert (simulated[["id", "t"]].to_numpy() == design.to_numpy()).all()
    assert simulated.groupby("id").true_component.nunique().max() == 1
    refit = run_fit("gmm", write_csv(simulated), *arguments, "-k", 2)
    assert refit["random_effects"]["sd"] == approx(record["random_effects"]["sd"], abs=0.15)


@pytest.mark.parametrize(
    "arguments",
    [
        ("coins", "-c", "toss"),
        ("mix", "-c", "count,toss,y", "-k", 2),
        ("mix", "-c", "count", "--on", "t", "--dist", "negbin", "-k", 2),
        ("mix", "-c", "count", "-k", 2, "--weights-on", "age", "--se"),
        ("gmm", "-c", "y,count", "-k", 2, "--lrt", 2),
    ],
    ids=str,
)
def test_models_recover_the_classes(arguments):
    record = run_fit(
        arguments[0],
        write_csv(draw_panel()),
        *arguments[1:],
        "--subject",
        "id",
        "--compare",
        "truth",
    )
    assert record["compare"]["adjusted_rand_index"] > 0.55
    assert "not-identifiable" not in get_warning_codes(record)
    assert get_component_values(record, "subjects").sum() == approx(120)


def test_errors_and_the_bootstrap_count_subjects():
    arguments = "-c", "count", "--dist", "poisson", "-k", 2, "--subject", "id", "--se"
    record = run_fit("mix", write_csv(draw_panel()), *arguments, "--bootstrap", 200)
    se = get_component_values(record, "weight", "se")[0]
    assert se == approx(np.sqrt(2 / 9 / 120), rel=0.05)
    limits = [get_component_values(record, "weight", end)[0] for end in ("ci_low", "ci_high")]
    assert np.diff(limits).item() == approx(3.92 * se, rel=0.2)


def test_errors_without_random_effects_are_cluster_robust():
    table = draw_panel()
    fitted = smf.ols("y ~ t + age", table).fit(
        cov_type="cluster", cov_kwds={"groups": pd.factorize(table.id)[0], "use_correction": False}
    )
    record = run_fit("mle", write_csv(table), "-c", "y", "--on", "t,age", "--subject", "id")
    for term in ("t", "age"):
        assert get_slopes(record, term, "se") == approx([fitted.bse[term]], rel=1e-3)


def test_too_many_components_or_conflicting_classes_are_errors():
    table = draw_panel(12)
    arguments = "gmm", write_csv(table.assign(label=table.toss)), "-c", "y", "--subject", "id"
    assert "12 subjects" in run_expecting_error(*arguments, "-k", 13)
    assert "several classes" in run_expecting_error(*arguments, "--known", "label")


def test_order_files_groups_and_spilling_change_nothing(monkeypatch):
    table = draw_panel()
    arguments = "-c", "y", "--on", "t", "--subject", "id", "-k", 2
    expected = run_fit("gmm", write_csv(table.sort_values("id")), *arguments)["log_likelihood"]
    paths = [write_csv(table[start::3]) for start in range(3)]
    assert run_fit("gmm", *paths, *arguments)["log_likelihood"] == approx(expected)
    both = write_csv(pd.concat([table.assign(site="a"), table.assign(site="b")]))
    records = run_expecting_success("gmm", both, *arguments, "--by", "site", "--json").records
    assert [record["log_likelihood"] for record in records] == approx([expected] * 2)
    monkeypatch.setattr(units, "MAX_SORTED_VALUES", 100)
    spilled = run_fit("gmm", *paths, *arguments, "--memory", 0)
    assert (spilled["log_likelihood"], spilled["n_subjects"]) == (approx(expected), 120)


@pytest.mark.parametrize(("subject_count", "size"), [(3000, 2), (6, 1500)])
def test_sampled_search(subject_count, size):
    subject = np.arange(subject_count).repeat(size)
    x = np.random.default_rng(0).normal(subject % 2 * 3)
    fit = emcli.fit({"x": x, "id": subject}, subject="id")
    assert [component["mean"][0] for component in fit.components] == approx([0, 3], abs=0.1)


def test_simulation_without_a_table():
    run_expecting_success(
        "coins", write_csv(draw_panel()), "-c", "toss", "--subject", "id", "-o", "fit.json"
    )
    table = run_expecting_success("simulate", "--model", "fit.json", "-n", 400, "--labels").table
    assert list(table) == ["id", "toss", "true_component"]
    assert table.groupby("id").true_component.nunique().max() == 1
    assert set(table.groupby("id").size()) in ({4}, {5})


def test_a_repeated_identifier_gets_a_note():
    def get_notes(*arguments):
        return run_expecting_success("gmm", *arguments, "-k", 1).err

    assert "pass --subject Chick" in get_notes(CHICKS, "-c", "weight", "--on", "Time")
    assert "pass --subject id" in get_notes(write_csv(draw_panel(30)), "-c", "y")
    assert "--subject" not in get_notes(CHICKS, *GROWTH) + get_notes(ROOT / "sample_data/iris.csv")


@pytest.mark.parametrize(
    ("flags", "code", "message"),
    [
        (["--random-effects", "intercept"], 2, "no --subject"),
        (["--subject", "id", "--random-effects", "t"], 2, "give intercept, followed by"),
        (["--subject", "id", "--random-effects", "intercept", "--dist", "t"], 2, "linear normal"),
        (["--subject", "id", "--row-weights", "t"], 2, "its own row"),
        (["--subject", "id", "--weights-on", "t"], 1, "'t' varies within a subject"),
        (["--subject", "gaps"], 1, "line 3, column 'gaps': the subject is missing"),
    ],
)
def test_refusals(flags, code, message):
    table = draw_panel(20)
    path = write_csv(table.assign(gaps=table.id.where(np.arange(len(table)) != 1)))
    assert message in run_expecting_error("mix", path, "-c", "y", *flags, code=code)


def test_predict_takes_a_missing_covariate_from_the_same_subject_or_from_none():
    fit = emcli.fit(draw_panel(), columns="y", on="t", subject="id", weights_on="age", k=2)
    rows = pd.DataFrame(
        {"id": [*"abbc"], "age": [3, None, -3, None], "t": [1, 1, None, 1], "y": np.nan}
    )
    scores = fit.predict(rows, impute=True)
    assert scores.p_1[1] == approx(fit.predict(rows[2:3].assign(t=1)).p_1.item())
    assert scores.p_1.isna().tolist() == [False, False, False, True]
    assert scores.y.isna().tolist() == [False, False, True, True]


def test_imputation_includes_the_random_effects():
    table = pd.read_csv(CHICKS)
    table.loc[table.index[-1], "weight"] = np.nan
    fitted = smf.mixedlm("weight ~ Time", table.dropna(), groups="Chick").fit(reml=False)
    expected = fitted.predict(table[-1:]).item() + fitted.random_effects[50].item()
    fit = emcli.fit(
        table, columns="weight", on="Time", subject="Chick", random_effects="intercept", k=1
    )
    assert fit.predict(table, impute=True).weight.iloc[-1] == approx(expected, rel=1e-4)


def test_a_class_on_a_row_with_no_values_counts():
    table = draw_panel(40)
    is_labeled = table.id.isin(["s0", "s1", "s2", "s3"])
    on_every_row = table.assign(label=table.truth.where(is_labeled))
    baseline = on_every_row[is_labeled].drop_duplicates("id").assign(y=np.nan)
    arguments = "-c", "y", "--on", "t", "--subject", "id", "--known", "label", "-k", 2
    record, expected = (
        run_fit("gmm", write_csv(rows), *arguments)
        for rows in (pd.concat([baseline, table]), on_every_row)
    )
    for key in ("n", "n_subjects", "log_likelihood"):
        assert record[key] == approx(expected[key])


def test_subjects_that_differ_in_a_trailing_zero_are_distinct():
    path = write_csv(id=["1.1", "1.10", "2", "2.0"] * 3, y=np.arange(12.0) ** 2)
    assert run_fit("mle", path, "-c", "y", "--subject", "id")["n_subjects"] == 3
