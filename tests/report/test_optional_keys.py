"""Every report renders for every kind of record, with or without its optional keys."""

import json
from pathlib import Path

import numpy as np
import pytest

from emcli.distributions import REGISTRY
from emcli.distributions.normal import elliptical
from emcli.report.text.report import render_report
from emcli.report.text.tables import ReportStyle
from emcli.results.format import FitRecord, ModelRecord
from tests.support import ROOT, draw_clusters, draw_customers, run_expecting_success, write_csv

FORMAT_1_DIRECTORY = ROOT / "tests/distributions/format-1"
# Each can be absent from any record. The other optional keys define the model.
DESCRIPTIVE_KEYS = FitRecord.__optional_keys__ - ModelRecord.__optional_keys__
MODELS = [
    "mle -c age --dist all --quantiles 0.5 --bootstrap 3",
    "mle -c age,months,low --covariance diag",
    "mle -c age,months,low --covariance spherical --dist t",
    "mle -c low --on age,region --log low --bootstrap 3",
    "mle --interval low,high --dist weibull --truncated 0.1,inf",
    "mle -c low --event is_event --dist gamma --row-weights months",
    "gmm -c age -k 1-2 --lrt 1 --compare segment --profile",
    "gmm -c age,months,low -k 2 --covariance diag --noise --se",
    "gmm -c age,months -k 2 --known segment --prior --explain",
    "gmm -c age -k 2 --weights-on months,region --se",
    "mix -c spend -k 3 --dist gamma --masses 0 --se --trace all",
    "mix -c visits -k 2 --dist poisson --exposure months --masses 0 --explain",
    "mix -c age,spend,region,visits -k 2 --bootstrap 3 --profile",
    "mix -c region,is_event -k 2 --dist categorical --explain",
    "coins -c is_event --explain",
    "coins -c visits --trials 99 -k 2 --se",
]
# Figures are slow, and the plot tests draw the other kinds.
MODELS_WITH_FIGURE = [model for model in MODELS if "--covariance diag" in model]


def render_to_text(record):
    style = ReportStyle(80, 5, shows_every_iteration=True)
    lines = render_report(record, "data.csv", style)
    return "\n".join("".join(text for text, _ in line) for line in lines)


def assert_renders_without_optional_keys(record):
    expected = f"Log-likelihood {record['log_likelihood']:.4f}"
    for absent in (set(), DESCRIPTIVE_KEYS, *({key} for key in DESCRIPTIVE_KEYS & set(record))):
        assert expected in render_to_text({key: record[key] for key in record.keys() - absent}), (
            absent
        )


@pytest.mark.parametrize("model", MODELS)
def test_report_and_plot(model, monkeypatch):
    monkeypatch.setattr(elliptical, "MAX_FULL_MATRIX_COLUMNS", 2)  # 3 columns have no matrix
    table = draw_customers(120)
    low = np.random.default_rng(0).gamma(4, size=120) + 0.1
    path = write_csv(table.assign(low=low, high=low + 1, is_event=np.arange(120) % 4 > 0))
    command, *flags = model.split()
    flags += ["--figure", "fit.svg"] * (model in MODELS_WITH_FIGURE)
    starts = () if command == "mle" else ("--starts", 2)
    result = run_expecting_success(command, path, *flags, *starts, "--plot", "-o", "fit.json")
    record = json.loads(Path("fit.json").read_text())
    assert f"Log-likelihood {record['log_likelihood']:.4f}" in result.out
    assert_renders_without_optional_keys(record)


@pytest.mark.parametrize("name", [*REGISTRY, "mixed"])
def test_format_1_fits(name):
    assert_renders_without_optional_keys(
        json.loads((FORMAT_1_DIRECTORY / f"{name}.json").read_text())
    )


def test_a_diagonal_covariance_too_wide_to_print():
    path = write_csv(draw_clusters(12, elliptical.MAX_FULL_MATRIX_COLUMNS + 1, 1).round(3))
    report_text = run_expecting_success("mle", path, "--covariance", "diag", "--trace", "none").out
    assert "The variance is divided by n" in report_text
