"""The Python API prints nothing, has no side effects, and raises only EmcliError."""

import gc
import logging
import os
import random
import signal
import subprocess
import sys
import threading
import tomllib
import warnings

import numpy as np
import pandas as pd
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

import emcli
from tests.support import FAITHFUL, ROOT, draw_clusters, draw_customers, write_file

GEYSER = pd.read_csv(FAITHFUL)
MIXED = ROOT / "tests/distributions/format-1/mixed.json"


def get_process_state():
    return {
        "numpy errors": np.geterr(),
        "threads": set(threading.enumerate()),
        "blas": [pool["num_threads"] for pool in threadpool_info()],
        "signals": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
        "logging": (logging.root.level, list(logging.root.handlers), logging.root.manager.disable),
        "environment": dict(os.environ),
        "random": (random.getstate(), np.random.get_state()[1].tolist(), np.random.get_state()[2]),
        "warnings": list(warnings.filters),
        "working directory": os.getcwd(),
    }


def call_every_function(table, array):
    mixed = emcli.fit(table, dist="auto", exposure="months", k=2, starts=4, se=True, profile=True)
    mixed.save("fit.json")
    emcli.load("fit.json").predict(table, impute=True)
    mixed.simulate(20)
    mixed.summary(), mixed.to_frame(), mixed._repr_html_()
    emcli.fit(FAITHFUL, k=1).predict(FAITHFUL)
    emcli.fit_groups(table, by="segment", columns="age", k=1, bootstrap=5).predict(table)
    emcli.fit(array, k=1, threads=2).predict(array, impute=True)
    with pytest.raises(emcli.EmcliError):
        emcli.fit(table, dist="beta")


def test_api_has_no_output_or_side_effects(capfd, monkeypatch):
    import scipy.special  # noqa: F401  (importing it adds warning filters, and a second BLAS)

    monkeypatch.delenv("OPENBLAS_NUM_THREADS")
    table, array = draw_customers(150), draw_clusters(70_000, 2, 1)
    array[::9, 0] = np.nan
    copies = table.copy(), array.copy()
    with np.errstate(all="raise"), warnings.catch_warnings(), threadpool_limits(2, "blas"):
        warnings.simplefilter("error")
        before = get_process_state()
        call_every_function(table, array)
        assert get_process_state() == before
    assert capfd.readouterr() == ("", "")
    pd.testing.assert_frame_equal(table, copies[0])
    np.testing.assert_array_equal(array, copies[1])


FRESH_PROCESS = """
import gc
import logging, os, signal, sys
from concurrent.futures import ThreadPoolExecutor
import emcli

def get_state():
    return dict(os.environ), logging.root.manager.disable, signal.getsignal(signal.SIGINT)

if __name__ == "__main__":
    for name in ("KMP_DUPLICATE_LIB_OK", "OPENBLAS_NUM_THREADS", "PYTHONHASHSEED"):
        os.environ.pop(name, None)
    os.environ["OMP_NUM_THREADS"] = "7"
    logging.disable(logging.DEBUG)
    before = get_state()
    with ThreadPoolExecutor() as pool:  # as a server would call it
        pool.submit(emcli.fit, [1.5, 2, 4], k=1, cluster="local", threads=1).result()
    assert "threadpoolctl" in sys.modules
    assert get_state() == before
"""


def test_first_imports_and_a_local_cluster_leave_the_process_unchanged():
    pytest.importorskip("distributed")
    command = [sys.executable, "-c", FRESH_PROCESS]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")


def test_import_loads_no_heavy_dependency():
    script = "import sys, emcli; print(*{'numpy', 'pandas', 'click'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], cwd=ROOT).strip() == b""


def test_wheel_includes_py_typed():
    build = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["hatch"]["build"]
    assert build == {"targets": {"wheel": {"packages": ["emcli"]}}}
    assert (ROOT / "emcli/py.typed").exists()


BAD_DATA = {
    "none": None,
    "number": 3,
    "empty list": [],
    "empty frame": GEYSER[:0],
    "no such file": "absent.csv",
    "null in a path": "a\0b.csv",
    "bytes": b"1,2\n3,4\n",
    "three axes": np.ones((3, 3, 3)),
    "ragged": {"a": [1, 2], "b": [1]},
    "infinite": [1.0, 2.0, np.inf, 4.0],
    "all empty": np.full((5, 2), np.nan),
    "constant": np.ones(20),
    "complex": np.arange(20) * 1j,
    "objects": [object(), object(), object()],
    "nested cells": pd.DataFrame({"a": [[1], [2], [3]], "b": [{}, {}, {}]}),
    "dates": pd.Series(pd.date_range("2020", periods=20)),
    "function": len,
}


@pytest.mark.parametrize("name", BAD_DATA)
def test_bad_data(name):
    with pytest.raises(emcli.EmcliError):
        emcli.fit(BAD_DATA[name], k=1)
    with pytest.raises(emcli.EmcliError):
        emcli.load(MIXED).predict(BAD_DATA[name])


@pytest.mark.parametrize(
    "keywords",
    [
        {"n_components": 2},
        {"k": 0},
        {"k": 2.5},
        {"k": True},
        {"k": np.array([1, 3])},
        {"k": np.array(0)},
        {"k": range(1, 9, 2)},
        {"seed": -1},
        {"seed": np.random.default_rng(0)},
        {"starts": np.array([4, 5])},
        {"columns": "height"},
        {"columns": {"a": 1}},
        {"dist": "cauchy"},
        {"se": "yes"},
        {"se": pd.NA},
        {"plain": np.array([1, 2])},
        {"no_noise": "no"},
        {"row_weights": np.ones(272)},
        {"row_weights": GEYSER.waiting},
        {"known": {"a": 1}},
        {"truncated": (1, np.nan)},
        {"interval": ("waiting", None)},
        {"masses": [np.inf]},
        {"memory": -1},
        {"encoding": 8},
        {"by": "waiting"},
        {"init": {"k": 2}},
        {"init": {}},
        {"init": "absent.json"},
        {"init_means": [[1, 2], [3]]},
        {"se": True, "explain": True, "accelerate": True},
    ],
    ids=lambda keywords: ",".join(keywords),
)
def test_bad_keywords(keywords):
    with pytest.raises(emcli.EmcliError) as raised:
        emcli.fit(GEYSER, **keywords)
    assert len(str(raised.value)) < 600


@pytest.mark.parametrize(
    "call",
    [
        lambda fit: fit.simulate(-1),
        lambda fit: fit.simulate(10, trials=5),
        lambda fit: fit.simulate(10, color="red"),
        lambda fit: fit.predict(GEYSER),
        lambda fit: fit.predict(draw_customers(9).assign(region="east")),
        lambda fit: fit.predict(draw_customers(9).assign(spend=-1)),
        lambda fit: fit.predict(np.ones((3, 2))),
        lambda fit: fit.save("absent/fit.json"),
        lambda fit: fit.save("."),
        lambda fit: fit.save(None),
        lambda fit: emcli.load(None),
        lambda fit: emcli.load("absent.json"),
        lambda fit: emcli.load(FAITHFUL),
        lambda fit: emcli.load(write_file("[]")),
        lambda fit: emcli.load(write_file(MIXED.read_text().replace('"mass_prob', '"prob'))),
        lambda fit: emcli.fit_groups(GEYSER, by="absent"),
        lambda fit: emcli.fit_groups(GEYSER, by=None, k=1),
    ],
)
def test_bad_calls(call):
    with pytest.raises(emcli.EmcliError):
        call(emcli.load(MIXED))


def test_spill_file_is_closed():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ResourceWarning)
        emcli.fit(FAITHFUL, k=1, memory="1M")
        gc.collect()
    assert [w.message for w in caught if "FileIO" in str(w.message)] == []
