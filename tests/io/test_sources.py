"""Every command gives the same result for every kind of input source."""

import gzip

import numpy as np
import pandas as pd
import pytest
from pytest import approx

from tests.io.samples import create_zip, to_rows, write_workbook
from tests.support import run_expecting_success, run_fit, write_csv, write_file

_rng = np.random.default_rng(0)
TABLE = pd.DataFrame(
    {
        "name": [f"p{i}" for i in range(24)],
        "x": _rng.normal(50, 4, 24).round(2),
        "y": np.where(np.arange(24) == 7, np.nan, _rng.normal(0, 1, 24).round(3)),
        "visits": _rng.poisson(3, 24),
        "won": _rng.random(24) < 0.6,
    }
)
TEXT = TABLE.to_csv(index=False).encode()
COMMANDS = {
    "mle": ["mle", "-c", "x"],
    "coins": ["coins", "-k", 1, "-c", "won"],
    "gmm": ["gmm", "-k", 1, "-c", "x,y"],
    "mix": ["mix", "-k", 1, "--dist", "poisson", "-c", "visits"],
    "predict": ["predict", "fit.json"],
}


def write_parquet():
    TABLE.to_parquet("a.parquet")
    return "a.parquet"


# Each returns the DATA arguments. With none, or with -, the table is read from stdin.
SOURCES = {
    "path": lambda: [write_file(TEXT)],
    "dash": lambda: ["-"],
    "bare pipe": list,
    "several files": lambda: [write_csv(TABLE[:9]), write_csv(TABLE.iloc[9:, ::-1])],
    "compressed": lambda: [write_file(gzip.compress(TEXT), "a.csv.gz")],
    "archive": lambda: [write_file(create_zip({"a.csv": TEXT}), "a.zip")],
    "workbook": lambda: [write_workbook(to_rows(TABLE))],
    "Parquet": lambda: [write_parquet()],
    "mixed formats": lambda: [write_workbook(to_rows(TABLE[:9]), "a.xls"), write_csv(TABLE[9:])],
}


@pytest.mark.parametrize("command", COMMANDS)
def test_every_source_gives_the_same_result(command):
    run_fit("mle", "-c", "x,y", "-o", "fit.json", stdin=TEXT)
    results = {}
    for source, create_arguments in SOURCES.items():
        data = create_arguments()
        arguments, stdin = [*COMMANDS[command], *data], TEXT if data in ([], ["-"]) else b""
        if command == "predict":
            scored = run_expecting_success(*arguments, stdin=stdin).table
            pd.testing.assert_frame_equal(scored[TABLE.columns], TABLE, obj=source)
            results[source] = len(scored), scored.log_density.sum()
        else:
            record = run_fit(*arguments, stdin=stdin)
            results[source] = record["n"], record["log_likelihood"]
    assert results == dict.fromkeys(SOURCES, (24, approx(results["path"][1])))
