"""The default fit on real data, and on known failure cases of EM."""

import numpy as np
import pandas as pd
import pytest
from pytest import approx

from emcli.distributions import STRUCTURES
from emcli.rows import Rows
from emcli.selection.search import budget
from emcli.selection.search.sampling import CoordinateMap, Sampler, WeightedRows
from emcli.selection.search.search import Search, WarmStart
from emcli.spec.model import ModelSpec, build_model
from tests.support import (
    FAITHFUL,
    HEIGHTS,
    IRIS,
    draw_clusters,
    draw_two_normals,
    get_component_values,
    get_warning_codes,
    load_r_dataset,
    run_expecting_error,
    run_expecting_success,
    run_fit,
    write_csv,
)

PENGUIN_COLUMNS = "bill_length_mm,bill_depth_mm,flipper_length_mm,body_mass_g"


@pytest.mark.parametrize(
    ("source", "columns", "k", "best"),
    [
        (FAITHFUL, "eruptions,waiting", 2, -1130.26),
        (FAITHFUL, "eruptions,waiting", 3, -1114.44),
        (FAITHFUL, "waiting", 2, -1034.0),
        (IRIS, "1,2,3,4", 3, -180.19),
        (("MASS", "galaxies"), "1", 3, -769.62),
        (("MASS", "galaxies"), "1", 4, -763.89),
        (("MASS", "crabs"), "FL,RW,CL,CW,BD", 4, -1223.69),
        (HEIGHTS, "height", 2, -2499.15),
        (("palmerpenguins", "penguins"), PENGUIN_COLUMNS, 3, -5150.69),
        (("datasets", "quakes"), "lat,long,depth", 5, -10324.21),
    ],
)
def test_best_known_optimum_for_any_seed(source, columns, k, best):
    path = write_csv(load_r_dataset(*source)) if isinstance(source, tuple) else source
    for seed in range(10):
        record = run_fit("gmm", path, "-c", columns, "-k", k, "--seed", seed, "--trace", "none")
        assert record["log_likelihood"] == approx(best, abs=0.02)
        assert get_warning_codes(record) == []


@pytest.mark.parametrize(
    ("d", "distance", "missing_rate", "k"),
    [(1, 1e6, 0, "auto"), (1, 1e7, 0, 3), (3, 1e8, 0, 3), (3, 1e5, 0.12, "auto")],
)
def test_distant_cluster_does_not_merge_the_near_ones(d, distance, missing_rate, k):
    rng, sizes = np.random.default_rng(1), [100, 100, 40]
    means, sds = np.repeat([0, 12, distance], sizes), np.repeat([1, 2, 0.01], sizes)
    x = rng.normal(means, sds, (d, 240)).T
    x[rng.random(x.shape) < missing_rate] = np.nan
    record = run_fit("gmm", write_csv(x), "-k", k, "--missing", "use")
    assert len(record["columns"]) == d
    expected = [np.nanmean(group, 0) for group in np.split(x, [100, 200])]
    assert get_component_values(record, "mean") == approx(np.squeeze(expected), abs=0.1)


def test_saddle_is_detected_with_a_distant_cluster():
    x = np.r_[draw_two_normals(), np.random.default_rng(0).normal(1e6, 1, 100)]
    start = ["--init-means", "3,3.0001,1000000", "--init-sds", "3,3.0001,1"]
    assert "saddle" in get_warning_codes(
        run_fit("gmm", write_csv(x), *start, "--stop", "loglik", "--tol", 0.01)
    )


def test_warm_start_from_a_larger_fit_removes_the_redundant_component():
    rows = Rows(draw_clusters(400, 2, 3, seed=1, apart=3).T.copy())
    model = build_model(ModelSpec.from_families({"x": "normal", "y": "normal"}))
    sampler = Sampler(CoordinateMap(model.distribution), WeightedRows(rows, rows.counts, True), 0)
    with np.errstate(all="ignore"):
        three, four = (Search(model, k, sampler, budget.SearchBudget()).run().best for k in (3, 4))
        pruned = Search(model, 3, sampler, budget.PRUNING).run([WarmStart(model, four.end)]).best
    assert pruned.objective == approx(three.objective, abs=0.1)


def test_close_candidates_are_ranked_on_all_the_rows_and_not_on_a_sample():
    """The variances differ by about what BIC can detect on all rows, but not on a sample."""
    rng = np.random.default_rng(0)
    x = np.r_[rng.normal(0, 1, 100_000), rng.normal(8, 1.014, 100_000)]
    record = run_fit("gmm", write_csv(x), "-k", 2, "--covariance", "all", "--trace", "none")
    variances = x.reshape(2, -1).var(1)
    gain = 50_000 * np.log(variances.mean() ** 2 / variances.prod())
    likelihoods = sorted(entry["log_likelihood"] for entry in record["selection"])
    assert likelihoods[-1] - likelihoods[0] == approx(gain, abs=0.5)


def test_overlapping_clusters_converge_to_the_optimum():
    path = write_csv(np.random.default_rng(0).normal(np.repeat([0, 2], [3000, 1000])))
    first = run_fit("gmm", path, "-k", 2, "-o", "fit.json")
    more = run_fit(
        "gmm", path, "--init", "fit.json", "--tol", 0, "--max-iter", 2000, "--trace", "none"
    )
    assert more["log_likelihood"] - first["log_likelihood"] < 1e-6


@pytest.mark.parametrize("structure", STRUCTURES)
def test_units_and_origin_do_not_matter(structure):
    x = np.c_[
        draw_two_normals(), draw_two_normals(1) * 0.5 + np.random.default_rng(2).normal(size=1000)
    ]
    plain = run_fit("gmm", write_csv(x), "-k", 2, "--covariance", structure)
    for scale, shift in ((1e-9, 0), (1e9, 0), (1, 1.7e9)):
        moved = run_fit("gmm", write_csv(x * scale + shift), "-k", 2, "--covariance", structure)
        assert (get_component_values(moved, "mean") - shift) / scale == approx(
            get_component_values(plain, "mean"), abs=1e-5
        )
        assert get_component_values(moved, "sd") / scale == approx(
            get_component_values(plain, "sd"), rel=1e-5
        )


@pytest.mark.parametrize("structure", ["full", "tied", "diag", "VEE", "EVV", "VEI", "EVI"])
def test_each_column_may_have_its_own_units(structure):
    x, scale = pd.read_csv(IRIS).to_numpy()[:, :4].astype(float), np.array([1e-8, 1, 1e8, 30])
    plain, scaled = (
        run_fit("gmm", write_csv(values), "-k", 3, "--covariance", structure)
        for values in (x, x * scale)
    )
    assert get_component_values(scaled, "mean") / scale == approx(
        get_component_values(plain, "mean"), rel=1e-5
    )


@pytest.mark.parametrize("d", [1, 2])
def test_narrow_distant_clusters(d):
    clusters = np.random.default_rng(0).normal(0, 0.001, (2, 300, d))
    clusters[1, :, 0] += 1e6
    record = run_fit("gmm", write_csv(clusters.reshape(-1, d)), "-k", 2)
    assert get_component_values(record, "sd") == approx(clusters.std(1).squeeze(), rel=1e-6)


@pytest.mark.parametrize(("sd", "angle"), [(1000, 0), (30, np.pi / 4)])
def test_clusters_with_a_high_variance_noise_column(sd, angle):
    rotation = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
    x = np.c_[draw_two_normals(), np.random.default_rng(1).normal(0, sd, 1000)] @ rotation
    record = run_fit("gmm", write_csv(x, truth=np.repeat(["a", "b"], 500)), "--compare", "truth")
    assert record["k"] == 2
    assert record["compare"]["adjusted_rand_index"] > 0.97


@pytest.mark.parametrize("seed", range(3))
def test_small_dense_cluster_inside_a_large_one(seed):
    rng = np.random.default_rng(seed)
    x = np.r_[rng.normal(size=(5000, 2)), rng.normal(1, 0.1, (200, 2))]
    record = run_fit("gmm", write_csv(x), "-k", 2)
    assert get_component_values(record, "mean")[1] == approx([1, 1], abs=0.04)
    assert get_component_values(record, "rows")[1] == approx(200, rel=0.15)


def test_tiny_remote_cluster_survives_sampling():
    rng = np.random.default_rng(0)
    x = np.r_[
        rng.normal(size=(150_000, 2)), rng.normal(4, 1, (150_000, 2)), rng.normal(20, 0.3, (30, 2))
    ]
    assert get_component_values(run_fit("gmm", write_csv(x), "-k", 3), "rows")[2] == approx(30)


@pytest.mark.parametrize("n", [300, 6000])
def test_order_of_rows_and_columns_does_not_matter(n):
    x = draw_clusters(n, 3, 3, apart=1.5)
    first = run_fit("gmm", write_csv(x), "-k", 5)
    other = run_fit(
        "gmm", write_csv(np.random.default_rng(1).permutation(x)[:, [0, 2, 1]]), "-k", 5
    )
    assert get_component_values(other, "mean")[:, [0, 2, 1]] == approx(
        get_component_values(first, "mean"), abs=1e-4
    )


def test_same_input_same_output_on_any_number_of_threads():
    path = write_csv(draw_clusters(60_000, 3, 3))
    assert (
        len(
            {
                run_expecting_success("gmm", path, "-k", 3, "--json", "--threads", t).out_bytes
                for t in (1, 2, 5)
            }
        )
        == 1
    )


@pytest.mark.parametrize("n", [200, 2000, 50_000])
def test_rounding_is_not_a_component(n):
    assert run_fit("gmm", write_csv(np.random.default_rng(n).normal(0, 1.5, n).round()))["k"] == 1


@pytest.mark.parametrize("factor", [1, 0.0254])
def test_heaped_heights_are_two_groups(factor):
    assert run_fit("gmm", write_csv(height=pd.read_csv(HEIGHTS).height * factor))["k"] == 2


@pytest.mark.parametrize(("heap", "fine"), [(5, 0), (5, 1), (5, 6), (10, 1)])
def test_heaping_among_finer_values_is_not_a_component(heap, fine):
    rng = np.random.default_rng(fine)
    x = rng.normal(170, 9, 3000)
    heaped = np.where(rng.random(3000) < 0.4, (x / heap).round() * heap, x.round(fine))
    assert run_fit("gmm", write_csv(heaped))["k"] == 1


def test_default_population_is_two_groups():
    draws = (run_expecting_success("simulate", "--seed", seed).out_bytes for seed in range(10))
    assert all(run_fit("gmm", "--trace", "none", stdin=rows)["k"] == 2 for rows in draws)


@pytest.mark.parametrize(("n", "d"), [(30, 1), (100, 2), (60, 4), (400, 3)])
def test_spurious_clusters_are_not_components(n, d):
    samples = (np.random.default_rng([n, seed]).normal(size=(n, d)) for seed in range(5))
    assert sum(run_fit("gmm", write_csv(x))["k"] == 1 for x in samples) >= 4


@pytest.mark.parametrize("k", ["2", "auto"])
def test_point_mass_is_reported(k):
    rest = np.random.default_rng(0).normal(5, 1, 500)
    record = run_fit("gmm", write_csv(np.r_[np.zeros(500), rest]), "-k", k)
    mass, normal = record["components"]
    assert (mass["point_mass"], mass["mean"], mass["sd"], mass["weight"]) == (
        True,
        [0],
        [0],
        approx(0.5),
    )
    assert (normal["mean"][0], normal["sd"][0]) == approx((rest.mean(), rest.std()))
    expected = 1000 * np.log(0.5) - 250 * (np.log(2 * np.pi * rest.var()) + 1)
    assert (record["log_likelihood"], record["n_parameters"]) == approx((expected, 3))
    assert get_warning_codes(record) == ["point-mass"]


@pytest.mark.parametrize(("rows", "mean", "sd"), [(100, 50, 5), (900, 20, 1)])
def test_a_point_mass_beside_rounded_values(rows, mean, sd):
    x = np.r_[np.zeros(rows), np.random.default_rng(0).normal(mean, sd, 900).round()]
    assert get_component_values(run_fit("gmm", write_csv(x)), "rows") == approx([rows, 900])


@pytest.mark.parametrize("rows", [3, 15])
def test_sentinel_value_is_a_point_mass(rows):
    record = run_fit("gmm", write_csv(np.r_[draw_two_normals(), np.full(rows, -999)]))
    assert get_component_values(record, "mean") == approx([-999, 0, 6], abs=0.15)
    assert "--na-value=-999" in record["warnings"][0]["message"]


@pytest.mark.parametrize("sd", [0.45, 0.6, 1])
def test_a_rounded_peak_is_no_point_mass(sd):
    x = np.random.default_rng(0).normal(np.repeat([10, 40], 500), np.repeat([sd, 8], 500)).round()
    record = run_fit("gmm", write_csv(x))
    assert (get_component_values(record, "mean"), get_warning_codes(record)) == (
        approx([10, 40], abs=0.8),
        [],
    )


def test_a_prior_does_not_fit_the_rounding():
    assert run_fit("gmm", HEIGHTS, "--prior")["k"] == 2
    assert (
        run_fit("gmm", write_csv(np.random.default_rng(0).normal(0, 1.5, 2000).round()), "--prior")[
            "k"
        ]
        == 1
    )


def test_one_component_may_be_narrower_than_the_rounding():
    assert get_component_values(
        run_fit("gmm", write_csv(np.r_[np.full(97, 5), 6, 6, 4]), "-k", 1), "mean"
    ) == approx(5.01)


def test_best_run_is_replaced_if_it_collapses():
    for seed in range(2):
        x = np.random.default_rng(seed).lognormal(0.7, 1, 2000).round()
        assert get_component_values(run_fit("gmm", write_csv(x)), "sd").min() > 12**-0.5


@pytest.mark.parametrize(("seed", "outlier"), [(0, 1e3), (1, 1e3), (2, 1e9)])
def test_t_mixture_is_robust_to_any_outlier(seed, outlier):
    record = run_fit("mix", write_csv(np.r_[draw_two_normals(seed), outlier]), "--dist", "t")
    assert get_component_values(record, "mean") == approx([0, 6], abs=0.2)


def test_fractional_row_weights():
    path = write_csv(x=np.r_[np.zeros(500), draw_two_normals()[500:]], w=0.001)
    record = run_fit("gmm", path, "--row-weights", "w", "-k", 2)
    assert (get_component_values(record, "weight"), get_warning_codes(record)[-1]) == (
        approx([0.5, 0.5]),
        "small-weights",
    )
    assert "sum to 1" in run_expecting_error("gmm", path, "--row-weights", "w")


@pytest.mark.parametrize("k", ["2", "auto"])
def test_outlier_is_reported_and_gets_no_component(k):
    record = run_fit("gmm", write_csv(np.r_[draw_two_normals(), 1000]), "-k", k)
    assert record["n"] == 1001
    assert get_component_values(record, "rows").min() > 2.5
    assert get_warning_codes(record) == ["outlier"]
    assert "line 1002 (1000)" in record["warnings"][0]["message"]


@pytest.mark.parametrize("command", [["gmm", "--noise"], ["mix", "--dist", "t"]])
def test_an_outlier_is_absorbed_on_request(command):
    record = run_fit(*command, write_csv(np.r_[draw_two_normals(), 1000]), "-k", 2)
    assert get_component_values(record, "mean") == approx([0, 6], abs=0.15)


def test_too_few_rows_are_refused():
    wide = write_csv(np.random.default_rng(0).normal(size=(20, 50)))
    assert "--covariance diag" in run_expecting_error("gmm", wide, "--covariance", "full")
    assert run_fit("gmm", wide)["k"] == 1
    assert run_fit("gmm", wide, "--covariance", "diag")["k"] == 1
    assert run_fit("gmm", wide, "--prior", "-k", 1)["converged"]
    assert "3 distinct rows" in run_expecting_error("gmm", "-k", 4, stdin="x\n1.5\n2.5\n7\n7\n")
    assert "-k auto" in run_expecting_error("gmm", "-k", 3, stdin="x\n1.5\n2.5\n7\n7\n")


def test_collapse_of_a_given_start_reports_the_iteration():
    message = run_expecting_error(
        "gmm",
        write_csv(np.r_[draw_two_normals(), 1000]),
        "--init-means",
        "3,1000",
        "--init-sds",
        "3,1",
    )
    assert "iteration 1" in message


@pytest.mark.parametrize("k", [9, 13])
def test_auto_steps_geometrically_and_then_tries_the_neighbors_of_the_best(k):
    x = np.random.default_rng(0).normal(np.arange(k).repeat(60) * 12)
    record = run_fit("gmm", write_csv(x))
    tried = {entry["k"] for entry in record["selection"]}
    assert (record["k"], get_warning_codes(record)) == (k, [])
    assert {k - 1, k + 1} < tried < set(range(1, max(tried) + 1))


@pytest.mark.parametrize(("criterion", "k"), [("bic", 2), ("icl", 1), ("aic", 3)])
def test_criteria(criterion, k):
    record = run_fit("gmm", HEIGHTS, "-k", "1-3", "--criterion", criterion)
    assert record["k"] == k
    assert record[criterion] == min(entry[criterion] for entry in record["selection"])


def test_all_structures_on_old_faithful():
    record = run_fit("gmm", FAITHFUL, "--covariance", "all")
    assert (record["covariance"], record["k"]) == ("EEE", 3)
    assert record["bic"] <= 2314.30
