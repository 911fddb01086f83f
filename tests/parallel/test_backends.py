"""The fit is identical in memory, on disk and on a cluster."""

import gzip
import os
import signal
import time

import numpy as np
import pytest

from emcli.io.sources import delimited
from emcli.parallel import cluster, local
from tests.io.samples import use_small_parts
from tests.support import (
    HEIGHTS,
    draw_clusters,
    run_expecting_error,
    run_fit,
    write_csv,
    write_file,
)

FIT_FLAGS = ("-k", 3, "--starts", 4)


@pytest.fixture
def large_csv(monkeypatch):
    """A file of several parts, too large to merge into one block, with missing values."""
    monkeypatch.setattr(delimited, "PART_SIZE", 1 << 20)
    x = draw_clusters(140_000, 2, 3).round(8)
    x[::50, 1] = np.nan
    return write_csv(x, group=np.arange(len(x)) % 2)


def test_spilling_to_disk_gives_the_same_fit(large_csv, monkeypatch, tmp_path):
    spills, options = [], (*FIT_FLAGS, "--bootstrap", 2)
    spill = local.LocalBackend._spill_parts
    monkeypatch.setattr(
        local.LocalBackend, "_spill_parts", lambda *arguments: spills.append(1) or spill(*arguments)
    )
    expected = run_fit("gmm", large_csv, *options)
    assert not spills
    assert run_fit("gmm", large_csv, *options, "--memory", "26MB", "--threads", 1) == expected
    assert run_fit("gmm", *options, "--memory", 0, stdin=large_csv.read_bytes()) == expected
    assert spills


def test_a_cluster_gives_the_same_fit_even_if_a_worker_dies(large_csv, monkeypatch):
    distributed = pytest.importorskip("distributed")
    expected = run_fit("gmm", large_csv, *FIT_FLAGS)
    settings = {
        "n_workers": 2,
        "threads_per_worker": 1,
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:0",
    }
    with distributed.LocalCluster(**settings) as workers:
        on_cluster = (*FIT_FLAGS, "--cluster", workers.scheduler_address)
        assert run_fit("gmm", large_csv, *on_cluster) == expected
        compressed = write_file(gzip.compress(large_csv.read_bytes(), 1), "a.gz")
        assert run_fit("gmm", compressed, *on_cluster) == expected
        invalid = write_file(large_csv.read_text() + "oops,1,1\n")
        assert "line 140002" in run_expecting_error("gmm", invalid, *on_cluster)

        calls, real_map = [], cluster.ClusterStore.map

        def map_and_kill_worker(store, *arguments):
            calls.append(store)
            if len(calls) == 14:  # EM is under way
                os.kill(next(iter(store.client.run(os.getpid).values())), signal.SIGKILL)
            return real_map(store, *arguments)

        monkeypatch.setattr(cluster.ClusterStore, "map", map_and_kill_worker)
        assert run_fit("gmm", large_csv, *on_cluster) == expected
        assert len(calls) > 14

        def install_other_version(path):
            import emcli

            emcli.__spec__.origin = path

        other_version = write_file("OLDER = True\n", "__init__.py").resolve()
        with distributed.Client(workers.scheduler_address) as client:
            address = min(client.nthreads())
            client.run(install_other_version, str(other_version), workers=[address])
        message = run_expecting_error("gmm", HEIGHTS, *on_cluster)
        assert f"another version on these workers: {address}. " in message


@pytest.mark.parametrize(
    "change",
    [
        lambda text: text[: len(text) // 2],
        lambda text: text.replace("7", "8"),
        lambda text: text.replace("\n", "\n1\n", 1),
        None,
    ],
    ids=["truncated", "edited", "shifted", "missing"],
)
def test_a_worker_with_another_copy_of_the_file_is_an_error(change, monkeypatch):
    distributed = pytest.importorskip("distributed")
    use_small_parts(monkeypatch, 1000)
    path, gather = write_csv(draw_clusters(600, 1, 2).round(3)), cluster.ClusterBackend.gather

    def gather_from_changed_file(backend, work, sources):
        sources = list(sources)  # the command has now read its own copy
        if change:
            path.write_text(change(path.read_text()))
        else:
            path.unlink()
        return gather(backend, work, sources)

    monkeypatch.setattr(cluster.ClusterBackend, "gather", gather_from_changed_file)
    settings = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "processes": False}
    with distributed.LocalCluster(n_workers=1, protocol="tcp://", **settings) as workers:
        message = run_expecting_error("mle", path, "--cluster", workers.scheduler_address)
    assert f"A worker's copy of {path.resolve()}" in message


def test_the_death_of_the_last_worker_is_an_error(monkeypatch):
    distributed = pytest.importorskip("distributed")
    settings = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "processes": False}
    real_map = cluster.ClusterStore.map
    with distributed.LocalCluster(n_workers=1, protocol="tcp://", **settings) as workers:

        def map_without_workers(store, *arguments):
            monkeypatch.setattr(cluster, "WORKER_TIMEOUT", 0.1)
            workers.scale(0)
            while store.client.nthreads():
                time.sleep(0.01)
            return real_map(store, *arguments)

        monkeypatch.setattr(cluster.ClusterStore, "map", map_without_workers)
        message = run_expecting_error("mle", HEIGHTS, "--cluster", workers.scheduler_address)
    assert "no worker left" in message


def test_a_local_cluster_reads_multiline_cells_in_later_parts(monkeypatch):
    use_small_parts(monkeypatch, 1000)
    notes = ["one line"] * 200 + ["two\nlines"] * 100
    path = write_csv(draw_clusters(300, 1, 2).round(3), note=notes)
    assert run_fit("mle", path, "--cluster", "local", "--threads", 1) == run_fit("mle", path)


def test_an_unreachable_scheduler_is_an_error(monkeypatch):
    import socket

    monkeypatch.setattr(cluster, "CONNECT_TIMEOUT", 0.5)
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))  # bound, but not listening
        assert "No Dask scheduler" in run_expecting_error(
            "gmm", HEIGHTS, "--cluster", f"tcp://127.0.0.1:{reserved.getsockname()[1]}"
        )
