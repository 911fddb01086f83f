"""The default fit on uncleaned tables: with zeros, ties, outliers and many local optima."""

from functools import cache

import numpy as np
import pytest
from pytest import approx

from tests.support import (
    FAITHFUL,
    IRIS,
    draw_clusters,
    draw_two_normals,
    get_component_values,
    get_warning_codes,
    load_r_dataset,
    run_expecting_success,
    run_fit,
    write_csv,
)


def fit_default(*arguments):
    return run_fit("gmm", *arguments, "--trace", "none")


def fit_all_structures(*arguments):
    return fit_default(*arguments, "--covariance", "all")


def write_spending_table():
    """Two groups 40 sd apart in x. One spends exactly 0, and the other about 50."""
    rng = np.random.default_rng(0)
    spend = np.r_[np.zeros(300), rng.normal(50, 5, 300)]
    return write_csv(x=rng.normal(np.repeat([0, 40], 300)), spend=spend)


@pytest.mark.parametrize("flags", [[], ["--prior"], ["--covariance", "full"], ["-k", 2]])
def test_cluster_of_zeros_becomes_a_point_mass(flags):
    record = fit_default(write_spending_table(), *flags)
    assert record["masses"] == [{"column": "spend", "value": 0}]
    assert get_component_values(record, "rows") == approx([300, 300])
    assert get_component_values(record, "mass_probabilities") == approx([1, 0], abs=1e-6)
    assert record["components"][0]["mean"][1] is None


@pytest.mark.parametrize("flags", [[], ["--prior"]])
def test_without_point_masses_no_component_is_empty_and_rejections_warn(flags):
    record = fit_default(write_spending_table(), "--masses", "none", "--covariance", "full", *flags)
    assert get_component_values(record, "rows").min() > 0.5
    if record["k"] == 1:
        assert get_warning_codes(record) == ["rejected-fits"]
        assert "'spend'" in record["warnings"][0]["message"]


@pytest.mark.parametrize(
    ("package", "name"),
    [
        ("AER", "CreditCard"),
        ("modeldata", "credit_data"),
        ("modeldata", "mlc_churn"),
        ("AER", "NMES1988"),
    ],
)
def test_customer_tables_are_mixtures(package, name):
    path = write_csv(load_r_dataset(package, name).head(500))
    record = fit_default(path, "-k", "1-2", "--criterion", "bic")
    assert (record["k"], "rejected-fits" in get_warning_codes(record)) == (2, False)


def test_no_given_k_beats_the_chosen_one():
    path = write_csv(load_r_dataset("MASS", "biopsy").dropna().filter(like="V").head(250))
    chosen = fit_all_structures(path)
    assert chosen["k"] > 1
    assert chosen["bic"] <= min(fit_default(path, "-k", k, "--starts", 2)["bic"] for k in (1, 2))


@cache
def fit_default_once(source, *flags):
    """Fit a path or an R data set (package, name), sharing the record among tests."""
    return fit_default(
        write_csv(load_r_dataset(*source)) if isinstance(source, tuple) else source, *flags
    )


@pytest.mark.parametrize("source", [IRIS, FAITHFUL, ("MASS", "cats"), ("carData", "Davis")])
def test_all_structures_are_never_worse_than_full(source):
    full = fit_default_once(source, "--covariance", "full")
    assert fit_default_once(source, "--covariance", "all")["bic"] <= full["bic"] + 0.1


@pytest.mark.parametrize(
    ("source", "k", "structure", "mclust_bic"),
    [(IRIS, 2, "VEV", 561.73), (("MASS", "cats"), 2, "VEV", 731.77), (FAITHFUL, 3, "EEE", 2314.32)],
)
def test_all_structures_match_mclust(source, k, structure, mclust_bic):
    record = fit_default_once(source, "--covariance", "all")
    assert (record["k"], record["covariance"], get_warning_codes(record)) == (k, structure, [])
    assert record["bic"] <= mclust_bic
    assert record["bic"] == min(entry["bic"] or np.inf for entry in record["selection"])


def test_promising_structure_at_an_adjacent_k_is_searched():
    record = fit_all_structures(write_csv(load_r_dataset("MASS", "anorexia")[["Prewt", "Postwt"]]))
    assert (record["k"], record["covariance"]) == (2, "EII")
    assert record["bic"] <= 953.94  # mclust's


def test_pruning_the_leader_recovers_a_missed_optimum():
    record = fit_all_structures(write_csv(load_r_dataset("MASS", "GAGurine")))
    assert (record["k"], record["bic"]) == (5, approx(3318.15, abs=0.05))


def test_a_given_k_and_one_column_keep_full():
    assert (
        fit_default(IRIS, "-k", 3)["covariance"]
        == fit_default(IRIS, "-c", 3)["covariance"]
        == "full"
    )


@pytest.mark.parametrize("k", ["2", "auto"])
@pytest.mark.parametrize("outliers", [[1e9], [-1e9, 1e4], [40], [18]])
def test_outliers_are_assigned_to_the_noise(k, outliers):
    record = fit_default(write_csv(np.r_[draw_two_normals(), outliers]), "-k", k)
    assert get_component_values(record, "mean") == approx([0, 6], abs=0.15)
    assert get_component_values(record, "sd") == approx([1, 1], abs=0.1)
    assert (record["noise"]["assigned"], get_warning_codes(record)) == (
        approx(len(outliers), abs=2),
        ["outlier"],
    )
    assert "line 1002" in record["warnings"][0]["message"]


def test_multivariate_outlier_is_assigned_to_the_noise():
    rng = np.random.default_rng(1)
    x = draw_two_normals()
    record = fit_default(write_csv(x=np.r_[x, -1], y=np.r_[x + rng.normal(0, 0.2, 1000), 7]))
    assert (record["k"], record["noise"]["assigned"]) == (2, 1)


@pytest.mark.parametrize("seed", range(4))
def test_clean_table_gets_no_noise_or_point_masses(seed):
    record = fit_default(write_csv(draw_clusters(300, 3, 2, seed).round(1)))
    assert (record.keys() & {"noise", "masses"}, record["k"], get_warning_codes(record)) == (
        set(),
        2,
        [],
    )


def test_seeds_agree_or_warn_unstable():
    path = write_csv(load_r_dataset("DAAG", "possum").dropna().iloc[:, 5:])
    records = [fit_all_structures(path, "--seed", seed) for seed in range(3)]
    stable = {
        (r["k"], r["covariance"], round(r["bic"])) for r in records if not get_warning_codes(r)
    }
    assert len(stable) <= 1


def test_many_local_optima_warn_unstable():
    assert "unstable" in get_warning_codes(
        fit_all_structures(write_csv(load_r_dataset("MASS", "fgl")))
    )


def test_same_output_on_any_number_of_processes():
    groups = write_csv(x=draw_two_normals(), group=np.arange(1000) % 5)
    for arguments in ([IRIS], [IRIS, "--covariance", "all"], [groups, "--by", "group", "-k", 2]):
        outputs = {
            run_expecting_success("gmm", *arguments, "--json", "--threads", n).out_bytes
            for n in (1, 2)
        }
        assert len(outputs) == 1


def test_collinear_rows_are_not_a_component():
    guess = np.random.default_rng(0).integers(10, 90, 60)
    record = fit_default(write_csv(guess=guess, error=np.abs(guess - 45)))
    assert record["converged"]
    assert np.linalg.eigvalsh(get_component_values(record, "covariance")).min() > 1e-3


def test_sum_column_with_two_errors_gives_a_nonsingular_fit():
    """With noise for those two rows, the others are collinear, and every EM step fails."""
    rng = np.random.default_rng(0)
    entry, stay = rng.integers(700, 1100, 120), rng.integers(1, 140, 120)
    leaving = entry + stay + np.r_[100, 2, np.zeros(118)]
    record = fit_default(write_csv(entry=entry, leaving=leaving, stay=stay), "-k", "1-2")
    assert np.linalg.eigvalsh(get_component_values(record, "covariance")).min() > 1e-3


def test_floating_point_error_in_computed_differences_makes_no_spike():
    changes = np.diff((1000 + np.random.default_rng(0).normal(0, 0.4, 1500).cumsum()).round(1))
    noisy, clean = (run_fit("gmm", write_csv(x=x)) for x in (changes, changes.round(1)))
    assert (noisy["k"], noisy["log_likelihood"]) == (1, approx(clean["log_likelihood"]))
    assert noisy["goodness_of_fit"]["statistic"] == approx(clean["goodness_of_fit"]["statistic"])
