"""A command imports only the features that it uses."""

import os
import subprocess
import sys
from importlib.util import find_spec

import pytest

from tests.support import HEIGHTS, ROOT, run_expecting_success

OPTIONAL = {
    "emcli.data.covariates",
    "emcli.distributions.normal.shrinkage",
    "emcli.em.logit_weights",
    "emcli.inference.quantiles",
    "emcli.data.columns.mixed",
    "emcli.report.text",
    "scipy",
}


def list_imported_modules(arguments, stdin=""):
    command = [sys.executable, "-X", "importtime", "-m", "emcli", *arguments]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    log = subprocess.run(
        command, input=stdin, env=environment, capture_output=True, text=True, check=True
    ).stderr
    imported = {line.rpartition("|")[2].strip() for line in log.splitlines()}
    assert "emcli.cli.main" in imported
    return imported


@pytest.mark.parametrize(
    ("arguments", "unused"),
    [
        (
            ["coins", "1101001011", "--init", "0.4,0.6,0.7", "--json"],
            {"pandas", "emcli.selection.search.search", "emcli.distributions.normal.elliptical"},
        ),
        (["--help"], {"numpy"}),
        (
            ["simulate", "--n", "100"],
            {"pandas", "emcli.em.run", "emcli.selection.search", "emcli.io.table"},
        ),
        (["mle", str(HEIGHTS), "--json"], {"emcli.selection.zero_inflation"}),
    ],
)
def test_unused_features_are_not_imported(arguments, unused):
    assert [name for name in OPTIONAL | unused if not find_spec(name)] == []
    assert not list_imported_modules(arguments) & (OPTIONAL | unused)


# Each costs at least 2% of a small command's time.
SLOW_MODULES = {
    "concurrent.futures",
    "ctypes",
    "hmac",
    "numpy.ma",
    "pandas",
    "rich",
    "scipy",
    "threadpoolctl",
    "traceback",
}
SMALL_COMMANDS = [
    "gmm heights.csv -k 2",
    "gmm faithful.csv --json",
    "mix penguins.csv -k 2",
    "mle -",
    "gmm tone.csv -c tuned --on stretchratio -k 2",
    "mle biochemists.csv -c art --on ment --dist poisson",
    "coins saxony.csv --trials 12 -k 1",
    "gmm heights.csv --by sex -k 1",
    "predict fit.json heights.csv",
]


@pytest.mark.parametrize("command", SMALL_COMMANDS)
def test_a_small_file_needs_no_slow_module(command):
    run_expecting_success("mle", HEIGHTS, "-o", "fit.json")
    arguments = [
        HEIGHTS.with_name(word) if word.endswith(".csv") else word for word in command.split()
    ]
    assert not list_imported_modules(arguments, HEIGHTS.read_text()) & SLOW_MODULES


def test_a_large_file_is_read_with_pandas():
    assert "pandas" in list_imported_modules(["mle"], "x\n" + "1.25\n2.5\n4.75\n" * 80_000)


def test_scipy_is_imported_without_its_unused_dependencies():
    imported = list_imported_modules(["mle", HEIGHTS, "--dist", "t"])
    assert "scipy.special._ufuncs" in imported
    assert not imported & {"numpy.f2py", "numpy.testing"}
