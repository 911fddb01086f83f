import gc
import os

os.environ["OPENBLAS_NUM_THREADS"] = "1"  # as the command sets it, before NumPy loads

import pytest

os.environ["EMCLI_TRACEBACK"] = "1"  # so that a crash is never mistaken for an error message
gc.set_threshold(200_000)  # as the command sets it


@pytest.fixture(autouse=True)
def _use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
