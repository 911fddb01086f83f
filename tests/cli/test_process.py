"""Streams, exit codes, signals and output files, in real processes where that matters."""

import os
import pty
import resource
import signal
import subprocess
from pathlib import Path

import pytest

from tests.support import (
    COMMAND,
    FAITHFUL,
    HEIGHTS,
    IRIS,
    TOSSES,
    run_emcli,
    run_expecting_error,
    run_expecting_success,
    run_fit,
    write_file,
)


def start_process(*arguments, env=(), **options):
    options = {
        "stdin": subprocess.DEVNULL,
        "stdout": subprocess.PIPE,
        "stderr": subprocess.PIPE,
        # A shell has its background jobs ignore Ctrl-C, and their children would inherit that.
        "preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    } | options
    return subprocess.Popen([*COMMAND, *map(str, arguments)], env=os.environ | dict(env), **options)


def run_on_terminal(*arguments, env=()):
    primary, secondary = pty.openpty()
    child = start_process(
        *arguments,
        env={"TERM": "xterm-256color", **dict(env)},
        stdin=secondary,
        stdout=secondary,
        stderr=secondary,
    )
    os.close(secondary)
    output = b""
    with open(primary, "rb", buffering=0) as screen, pytest.raises(OSError, match="Input/output"):  # noqa: PT012
        while True:
            output += screen.read(65536)
    return child.wait(), output.decode()


def test_broken_pipe_is_silent():
    child = start_process("simulate", "--n", 10**9)
    child.stdout.readline()
    child.stdout.close()
    assert (child.wait(), child.stderr.read()) == (141, b"")


def test_ctrl_c_is_silent():
    child = start_process("simulate", "--n", 10**9)
    child.stdout.readline()
    child.send_signal(signal.SIGINT)
    assert (child.communicate()[1], child.returncode) == (b"", 130)


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_output_leaves_the_old_file(signal_number):
    write_file("old", "out.csv")
    child = start_process("simulate", "--n", 10**9, "-o", "out.csv")
    while not any(path.stat().st_size > 3 for path in Path().iterdir()):
        assert child.poll() is None
    child.send_signal(signal_number)
    assert child.wait() == 128 + signal_number
    assert {path.name: path.read_text() for path in Path().iterdir()} == {"out.csv": "old"}


def test_full_disk_gives_one_message():
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))

    rows = write_file(run_expecting_success("simulate", "--n", 5000).out_bytes)
    for arguments in (["simulate", "--n", 5000, "-o", "out.csv"], ["mle", rows, "--memory", 0]):
        child = start_process(*arguments, preexec_fn=limit_file_size)
        assert (child.communicate()[1].count(b"\n"), child.returncode) == (1, 1)
    assert list(Path().iterdir()) == [rows]


def test_no_data_on_a_terminal_prints_help():
    code, output = run_on_terminal("gmm")
    assert (code, "Examples:" in output) == (2, True)


def test_color_and_plot_only_on_a_terminal():
    assert "\x1b[34m" in run_on_terminal("gmm", HEIGHTS, "-k", 2)[1]
    plain = run_on_terminal("gmm", HEIGHTS, "-k", 2, env={"NO_COLOR": "1"})[1]
    assert ("\x1b[34m" in plain, "●" in plain) == (False, True)
    piped = run_expecting_success("gmm", HEIGHTS, "-k", 2)
    assert not {"\x1b", "●"} & set(piped.out + piped.err)


def test_an_ascii_locale():
    env = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    for arguments, word in (
        (["-c", "身高", write_file("身高\n1\n2\n4\n")], "身高"),
        (["正正反"], "0.66667"),
    ):
        child = start_process("mle", *arguments, env=env)
        assert (word in child.communicate()[0].decode(), child.returncode) == (True, 0)


@pytest.mark.parametrize("arguments", [["--help"], ["coins", "1101", "0011"], ["simulate"]])
def test_light_commands_import_nothing_heavy(arguments):
    imports = start_process(*arguments, env={"PYTHONPROFILEIMPORTTIME": "1"}).communicate()[1]
    assert (b"click" in imports, b"pandas" in imports, b"scipy" in imports) == (True, False, False)


def test_shell_completion():
    env = {"_EMCLI_COMPLETE": "bash_complete", "COMP_WORDS": "emcli gmm --cov", "COMP_CWORD": "2"}
    assert b"--covariance" in start_process(env=env).communicate()[0]


def test_output_never_replaces_an_input():
    data = write_file(HEIGHTS.read_bytes())
    os.symlink(data, "link.csv")
    run_fit("mle", data, "-o", "fit.json")
    for arguments in (
        ["gmm", data, "-o", data],
        ["gmm", data, "-o", "link.csv"],
        ["predict", "fit.json", data, "-o", data],
        ["predict", "fit.json", data, "-o", "fit.json"],
        ["simulate", "--model", "fit.json", "-o", "fit.json"],
    ):
        assert "also an input" in run_expecting_error(*arguments, code=2)
    with open(data) as redirected:
        assert start_process("gmm", "-o", data, stdin=redirected).wait() == 2
    assert data.read_bytes() == HEIGHTS.read_bytes()


def test_output_is_checked_first_and_keeps_its_permissions():
    assert "does not exist" in run_expecting_error("gmm", "absent.csv", "-o", "no/fit.json", code=2)
    write_file("", "fit.json").chmod(0o600)
    run_expecting_success("mle", HEIGHTS, "-o", "fit.json")
    assert Path("fit.json").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["gmm", HEIGHTS, "-k", "0"], "from 1 up"),
        (["gmm", HEIGHTS, "-k", "999"], "limit"),
        (["gmm", HEIGHTS, "--init-means", "60,70", "-k", 3], "2 components"),
        (["gmm", HEIGHTS, "--init-means", "60,70", "--init-sds", "1"], "2 means and 1 variance"),
        (["gmm", HEIGHTS, "--init-sds", "1,-1"], "above 0"),
        (["gmm", HEIGHTS, "--init-means", "nan"], "numbers"),
        (["gmm", HEIGHTS, "--init-weights", "0.5,0.9"], "sum to 1"),
        (["gmm", FAITHFUL, "--init-means", "2,3,4"], "2 values"),
        (["gmm", HEIGHTS, "--fix", "means"], "--init-means"),
        (
            ["gmm", HEIGHTS, "--explain", "--accelerate"],
            "--explain is not supported with --accelerate",
        ),
        (["gmm", HEIGHTS, "--figure", "a.jpg"], ".png"),
        (["gmm", HEIGHTS, "--covariance", "VVX"], "EII"),
        (["coins", "1101", "--init", "0.4,0.6"], "k - 1 weights"),
        (["coins", "1101", "--init", "0.4,0.6,1.2"], "between"),
        (["coins", TOSSES, "--fix", "means"], "only weights, p"),
        (["coins", "1101", "--by", "x"], "no columns"),
        (["mix", HEIGHTS, "--dist", "poisson", "--noise"], "--noise is not supported"),
        (["mix", HEIGHTS, "--dist", "gamma", "--prior"], "--prior is not supported"),
        (
            ["mix", HEIGHTS, "--dist", "weibull", "--covariance", "tied"],
            "--covariance is not supported",
        ),
        (["mix", HEIGHTS, "--dist", "t", "--trials", 3], "--trials is not supported"),
        (["mix", HEIGHTS, "--dist", "height=gauss"], "income=lognormal"),
        (["gmm", IRIS, "--known", "Species", "-k", 2], "3 classes"),
        (["simulate", "--means", "1,2,3", "--sds", "1,1"], "3 means"),
        (["simulate", "--trials", 3], "--coins"),
        (["simulate", "--coins", "0.5", "--means", "1"], "different models"),
        (["nonsense"], "No such command"),
    ],
)
def test_bad_usage(arguments, cause):
    assert cause in run_expecting_error(*arguments, code=2)


def test_one_failing_group_does_not_stop_the_others():
    path = write_file(HEIGHTS.read_text() + "NA,70\n")
    result = run_emcli("gmm", path, "--by", "sex", "-k", 1, "--json", "-o", "fits.json")
    assert [(record["group"], record.get("n")) for record in result.records] == [
        ("female", 453),
        ("male", 481),
        ("NA", None),
    ]
    assert (result.exit_code, result.err.startswith("Error: sex = NA: ")) == (1, True)
    scored = (
        run_expecting_success("predict", "fits.json", HEIGHTS)
        .table.groupby("sex")
        .log_density.sum()
    )
    assert scored.tolist() == pytest.approx(
        [record["log_likelihood"] for record in result.records[:2]]
    )
    unfitted = run_emcli("predict", "fits.json", path)
    assert (unfitted.exit_code, unfitted.out.splitlines()[-1]) == (1, "NA,70,,,")
