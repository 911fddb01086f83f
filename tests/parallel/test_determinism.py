"""By default the command forks. Its output must equal that of one thread, byte for byte."""

import os

import pytest

from emcli.parallel import limits
from tests.support import IRIS, run_expecting_success, run_subprocess

SEARCH = "gmm", IRIS, "-k", "2-3", "--covariance", "full,diag", "--json"
GROUPS = "gmm", IRIS, "--by", "Species", "-k", 1, "--bootstrap", 10, "--json"


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="only Linux forks")
@pytest.mark.parametrize("arguments", [SEARCH, GROUPS], ids=["search", "groups"])
def test_forking_and_spilling_do_not_change_the_output(arguments, monkeypatch):
    expected = run_expecting_success(*arguments, "--threads", 1)
    assert run_subprocess(*arguments) == expected

    forks, fork = [], os.fork
    monkeypatch.setattr(os, "fork", lambda: forks.append(1) or fork())
    monkeypatch.setattr(limits, "get_core_count", lambda: 3)
    assert run_expecting_success(*arguments, "--threads", 3) == expected
    assert forks
    assert run_expecting_success(*arguments, "--threads", 3, "--memory", "1MB") == expected
