import numpy as np
from pytest import approx

from tests.support import TOSSES, get_component_values, run_expecting_success, run_fit


def test_samples_differ_unless_seeded():
    assert (
        run_expecting_success("simulate").out_bytes != run_expecting_success("simulate").out_bytes
    )
    assert (
        run_expecting_success("simulate", "--seed", 3).out_bytes
        == run_expecting_success("simulate", "--seed", 3).out_bytes
    )
    assert run_expecting_success("simulate", "--n", 0).out == "height\n"


def test_exact_counts_and_labels_across_blocks():
    groups = (
        run_expecting_success("simulate", "--n", 200_001, "--exact", "--labels", "--seed", 0)
        .table.groupby("true_component")
        .height
    )
    assert groups.size().tolist() == [120_001, 80_000]
    assert (*groups.mean(), *groups.std()) == approx((170, 160, 0.5, 0.1), abs=0.005)


def test_enough_digits_for_any_scale():
    table = run_expecting_success(
        "simulate",
        "--means",
        "1e9,1e-9/1e9,1e-9",
        "--sds",
        "1e-3,1e-12/1e-3,1e-12",
        "--n",
        5000,
        "--seed",
        0,
    ).table
    assert table.std().to_numpy() / [1e-3, 1e-12] == approx([1, 1], rel=0.05)


def test_coins_round_trip():
    rows = run_expecting_success(
        "simulate", "--coins", "0.3,0.2,0.7", "--trials", 10, "--n", 5000, "--seed", 0
    ).out_bytes
    record = run_fit("coins", "--trials", 10, stdin=rows)
    assert (
        get_component_values(record, "weight")[0],
        *get_component_values(record, "p"),
    ) == approx((0.3, 0.2, 0.7), abs=0.02)


def test_toss_strings_round_trip():
    saved = run_fit("coins", TOSSES, "-o", "fit.json")
    refitted = run_fit(
        "coins",
        stdin=run_expecting_success(
            "simulate", "--model", "fit.json", "--n", 20_000, "--seed", 0
        ).out_bytes,
    )
    assert get_component_values(refitted, "p") == approx(get_component_values(saved, "p"), abs=0.02)


def test_noise_and_point_masses_are_drawn_too():
    rng = np.random.default_rng(0)
    x = np.r_[np.zeros(300), rng.normal(5, 1, 600), rng.uniform(-50, 50, 100)]
    run_fit("gmm", "--noise", "-k", 2, "-o", "fit.json", stdin="\n".join(map(str, x)))
    table = run_expecting_success(
        "simulate", "--model", "fit.json", "--n", 1000, "--exact", "--labels"
    ).table
    assert set(table.column1[table.true_component == "1"]) == {0}
    assert (table.true_component == "noise").sum() == approx(100, abs=15)
