"""Output is neither lost nor misleading, whatever the command's environment."""

import errno
import io
import json
import os
import re
import shutil
import signal
import stat
import subprocess
from pathlib import Path

import numpy as np
import pytest
from pytest import approx

from tests.support import (
    COMMAND,
    get_component_values,
    run_emcli,
    run_expecting_error,
    run_expecting_success,
    run_fit,
    write_csv,
    write_file,
)

X = np.random.default_rng(0).normal(np.repeat([0, 6], 20)).round(3)
PNG = b"\x89PNG"


def run_in_shell(redirection, *arguments, **environment):
    return subprocess.run(
        ["sh", "-c", f'exec "$@" {redirection}', "sh", *COMMAND, *map(str, arguments)],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        env=os.environ | environment,
    )


@pytest.mark.parametrize("output", ["a.png", "./a.png", "directory/../a.png", "link.png"])
def test_the_fit_and_the_figure_cannot_share_a_file(output):
    os.mkdir("directory")
    os.symlink("a.png", "link.png")
    assert "--figure" in run_expecting_error(
        "mle", write_csv(x=X), "-o", output, "--figure", "a.png", code=2
    )
    assert not Path("a.png").exists()


def test_repeated_fix_accumulates():
    start = ("gmm", write_csv(x=X), "--init-means", "1,5", "--init-weights", "0.3,0.7")
    record = run_fit(*start, "--fix", "weights", "--fix", "means")
    assert (get_component_values(record, "weight"), get_component_values(record, "mean")) == (
        approx([0.3, 0.7]),
        approx([1, 5]),
    )
    assert record == run_fit(*start, "--fix", "weights,means")


@pytest.mark.parametrize("mode", [0o664, 0o666, 0o640, 0o755], ids=oct)
def test_a_replaced_file_keeps_its_mode(mode):
    path = write_file("old", "out.csv")
    path.chmod(mode)
    run_expecting_success("simulate", "-o", path)
    assert (stat.S_IMODE(path.stat().st_mode), path.read_text() == "old") == (mode, False)


def test_a_file_that_cannot_be_replaced_is_overwritten(monkeypatch):
    def raise_busy(*_):
        raise OSError(errno.EBUSY, "Device or resource busy")  # as for a bind-mounted file

    expected, path = (
        run_expecting_success("simulate", "--seed", 1).out_bytes,
        write_file("old" * 10_000, "out.csv"),
    )
    monkeypatch.setattr(os, "replace", raise_busy)
    run_expecting_success("simulate", "--seed", 1, "-o", path)
    assert {path.name: path.read_bytes() for path in Path().iterdir()} == {"out.csv": expected}

    monkeypatch.setattr(shutil, "copyfile", raise_busy)
    message = run_expecting_error("simulate", "--seed", 1, "-o", path)
    (temporary,) = Path().glob(".emcli-*")
    assert (temporary.name in message, temporary.read_bytes()) == (True, expected)


def test_sighup_leaves_no_temporary_file():
    write_file("old", "out.csv")
    child = subprocess.Popen(
        [*COMMAND, "simulate", "--n", str(10**9), "-o", "out.csv"],
        preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL),  # even under nohup
    )
    while not any(path.stat().st_size > 3 for path in Path().iterdir()):
        assert child.poll() is None
    child.send_signal(signal.SIGHUP)
    assert child.wait() == 128 + signal.SIGHUP
    assert {path.name: path.read_text() for path in Path().iterdir()} == {"out.csv": "old"}


def test_a_closed_stdout_is_one_message_unless_the_fit_is_saved():
    result = run_in_shell(">&-", "mle", "1101")
    assert (result.returncode, result.stderr.count("\n"), "-o FILE" in result.stderr) == (
        1,
        1,
        True,
    )
    assert run_in_shell(">&-", "mle", "1101", "-o", "fit.json").returncode == 0
    assert json.loads(Path("fit.json").read_text())["n"] == 4


def test_a_closed_stderr_loses_no_report():
    warned = ("coins", "1101001011", "--init", "0.4,0.6,0.7")
    result = run_in_shell("2>&-", *warned)
    assert (result.returncode, result.stdout) == (0, run_expecting_success(*warned).out)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("=1+1", "'=1+1"),
        ("@SUM(A1)", "'@SUM(A1)"),
        ("+a", "'+a"),
        ("a\x1b[31m", "a\\x1b[31m"),
        ("-1.5", "-1.5"),
    ],
)
def test_class_labels_are_escaped_in_csv(name, expected):
    classes = np.repeat([name, "other"], 20)
    run_fit("gmm", write_csv(x=X, kind=classes), "--known", "kind", "-k", 2, "-o", "known.json")
    assert (
        run_expecting_success("predict", "known.json", write_csv(x=X)).table.component[0]
        == expected
    )
    run_fit("mle", write_csv(kind=classes), "--dist", "categorical", "-o", "levels.json")
    drawn = run_expecting_success("simulate", "--model", "levels.json", "--n", 30, "--seed", 0)
    assert set(drawn.table.kind) == {expected, "other"}
    assert (
        run_expecting_success("predict", "levels.json", stdin=drawn.out_bytes)
        .table.log_density.notna()
        .all()
    )


def test_a_figure_ignores_the_users_backend_and_settings():
    write_file("text.usetex: True\nbackend: module://not_installed\n", "matplotlibrc")
    arguments = ("mle", write_csv(x=X), "--figure", "a.png", "-o", "fit.json")
    result = run_in_shell("", *arguments, MPLBACKEND="module://matplotlib_inline.backend_inline")
    assert result.returncode == 0, result.stderr
    assert Path("a.png").read_bytes().startswith(PNG)
    assert Path("fit.json").exists()


def test_missing_glyph_gives_a_note():
    result = run_expecting_success("mle", write_csv(**{"size\U0010fffd": X}), "--figure", "a.png")
    assert "font" in result.err
    assert Path("a.png").read_bytes().startswith(PNG)


def test_explain_shows_no_update_of_fixed_weights():
    start = ("coins", "5,9,8,4,7", "--trials", 10, "--init", "0.5,0.6,0.5", "--explain")
    assert "weight = " in run_expecting_success(*start).out
    output = run_expecting_success(*start, "--fix", "weights").out
    assert ("weight = " in output, "weights held fixed" in output) == (False, True)


def test_explain_keeps_the_input_order():
    start = ("coins", "5,9,8,4,7", "--trials", 10, "--init", "0.5,0.6,0.5", "--explain")
    first_cells = re.findall(
        r"^ *(\d+)\b.* 0\.\d+ +0\.\d+", run_expecting_success(*start).out, re.MULTILINE
    )
    assert "5 9 8 4 7" in " ".join(first_cells)


@pytest.mark.parametrize("distribution", ["t", "normal"])
def test_degenerate_fit_error_names_only_applicable_remedies(distribution):
    path = write_csv(x=np.tile([0.5, 1.5, 4.5], 8), y=np.tile([2.5, 0.5, 3.5], 8))
    flags = ("--dist", distribution, "--covariance", "spherical", "-k", 3, "--starts", 2)
    result = run_emcli("mix", path, *flags)
    assert result.exit_code == 1
    assert not re.search(r"(with|Try),? or\b|--covariance", result.err)
    assert distribution == "normal" or not re.search("(?<!gmm with )--prior", result.err)


def test_terminal_without_a_size(monkeypatch):
    """As Windows' NUL is."""

    class Nul(io.TextIOWrapper):
        def isatty(self):
            return True

    monkeypatch.setattr(io, "TextIOWrapper", Nul)
    assert "Log-likelihood" in run_expecting_success("mle", write_csv(x=X)).out


def test_patterns_are_expanded_where_the_shell_leaves_them(monkeypatch):
    write_file("x\n1\n2\n", "a.csv")
    write_file("x\n4\n", "b.csv")
    assert "no such file" in run_expecting_error("mle", "*.csv")
    run_fit("mle", "a.csv", "b.csv")  # so that nothing is first imported as if on Windows
    with monkeypatch.context() as patch:
        patch.setattr(os, "name", "nt")
        result = run_emcli("mle", "*.csv", "--json")
    assert result.records[0]["n"] == 3
