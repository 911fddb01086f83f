"""Fits saved by 0.3.0: a Markov chain, random effects and shrinkage. They are never regenerated."""

import json
from pathlib import Path

import pytest
from pytest import approx

import emcli
from tests.support import ROOT, run_fit


@pytest.mark.parametrize(
    ("name", "command"), [("nile", "hmm"), ("chicks", "gmm"), ("faithful", "gmm")]
)
def test_a_saved_fit_opens_whole(name, command):
    path = Path(__file__).with_name("format-1") / f"{name}.json"
    record, data = json.loads(path.read_text()), ROOT / f"sample_data/{name}.csv"
    fit = emcli.load(path)
    assert fit.to_dict() == record
    assert f"{record['log_likelihood']:.4f}" in fit.summary()
    assert fit.predict(data).log_density.sum() == approx(record["log_likelihood"])
    refit = run_fit(command, data, "--init", path)
    assert refit["log_likelihood"] == approx(record["log_likelihood"], abs=0.1)
