"""The options that --init inherits from a saved fit."""

import numpy as np
import pytest
from pytest import approx

import emcli
from tests.support import PENGUINS, run_expecting_error, run_expecting_success, run_fit, write_csv


@pytest.mark.parametrize(
    "flags",
    [
        "-c time",
        "-c time --event died",
        "-c time --event died=0",
        "--interval time,end",
        "-c time --bin-width 1",
        "-c time --truncated 2,inf",
    ],
)
def test_init_inherits_columns_and_censoring(flags):
    rng = np.random.default_rng(0)
    time = rng.normal(9, 2, 80).round().clip(3)
    data = write_csv(
        other=rng.normal(size=80), time=time, end=time + 2, died=rng.integers(2, size=80)
    )
    arguments = "gmm", data, "-k", 1, *flags.split()
    run_expecting_success(*arguments, "-o", "start.json")
    first, refitted = run_fit(*arguments), run_fit("mix", data, "--init", "start.json")
    assert refitted["log_likelihood"] == approx(first["log_likelihood"])
    for key in ("columns", "event", "interval", "bin_width", "truncated"):
        assert refitted.get(key) == first.get(key)


@pytest.mark.parametrize(
    "keywords",
    [
        {"dist": "auto", "exclude": ["species", "sex"]},
        {"dist": "gamma", "columns": "body_mass_g"},
        {"dist": "t", "columns": ["bill_depth_mm", "body_mass_g"]},
        {"dist": "categorical", "columns": ["island", "species"]},
    ],
    ids=lambda keywords: keywords["dist"],
)
def test_init_inherits_distributions(keywords):
    saved = emcli.fit(PENGUINS, k=1, **keywords)
    refitted = emcli.fit(PENGUINS, init=saved)
    assert (refitted.distribution, refitted.columns) == (saved.distribution, saved.columns)
    assert refitted.log_likelihood == approx(saved.log_likelihood)
    saved.save("start.json")
    assert "'emcli mix' without --dist" in run_expecting_error(
        "gmm", PENGUINS, "--init", "start.json", code=2
    )
