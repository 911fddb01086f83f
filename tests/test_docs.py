"""The docs describe the product: their commands run, and print what is shown."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from emcli.cli.commands import emcli
from scripts.generate_docs import render_pages
from tests import fork_server
from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# A ```sh block is run, and a ```text block straight after it is lines of its output.
EXAMPLE = re.compile(r"```sh\n(.*?)```\n(?:\n```text\n(.*?)```)?", re.DOTALL)
PYTHON_EXAMPLE = re.compile(EXAMPLE.pattern.replace("```sh", "```python"), re.DOTALL)
# Which of several equally good starts wins a search can depend on the last bit of a sum.
NOT_COMPARED = re.compile(r" *\.\.\.$| +\d+ +-\d+\.\d+ +0\.|Converged after")


@pytest.fixture(scope="module")
def forking_directory():
    """A directory with an `emcli` executable that does not import pandas again for each command."""
    with tempfile.TemporaryDirectory() as directory:  # short enough for a socket's path
        address, executable = f"{directory}/socket", Path(directory, "emcli")
        client = shlex.join([sys.executable, "-IS", fork_server.__file__, address])
        executable.write_text(f'#!/bin/sh\nexec {client} "$@"\n')
        executable.chmod(0o755)
        command = [sys.executable, "-m", fork_server.__name__, address]
        with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE) as server:
            try:
                assert server.stdout.readline() == b"ready\n"
                yield directory
            finally:
                server.terminate()


def run_script(script, first_directory=None):
    """Run `script` in bash, with `first_directory` first on PATH. Return stdout and stderr."""
    if not Path("sample_data").exists():
        os.symlink(ROOT / "sample_data", "sample_data")
    directories = first_directory, os.path.dirname(sys.executable), os.environ["PATH"]
    path = os.pathsep.join(filter(None, directories))
    process = subprocess.run(
        ["bash", "-e", "-c", script], env=os.environ | {"PATH": path}, text=True,
        stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT,
    )  # fmt: skip
    assert process.returncode == 0, script + process.stdout
    return process.stdout


def test_generated_pages_are_current():
    for path, text in render_pages().items():
        assert path.read_text() == text, f"{path.name} is stale. Run: make docs"


def test_the_python_examples(capsys):
    os.symlink(ROOT / "sample_data", "sample_data")
    examples, names = PYTHON_EXAMPLE.findall((ROOT / "docs/python.md").read_text()), {}
    assert examples
    for code, shown in examples:
        exec(code, names)
        assert capsys.readouterr().out.split() == shown.split(), code


@pytest.mark.parametrize(
    "page", [p for p in PAGES if "```sh" in p.read_text()], ids=lambda p: p.name
)
def test_examples(page, forking_directory):
    if "jq " in page.read_text() and not shutil.which("jq"):
        pytest.skip("jq is not installed")
    directory = None if page.name == "README.md" else forking_directory  # test the real one too
    for script, shown in EXAMPLE.findall(page.read_text()):
        printed = " ".join(run_script(script, directory).split())
        for line in shown.splitlines():
            assert NOT_COMPARED.match(line) or " ".join(line.split()) in printed, script


@pytest.mark.parametrize("name", emcli.commands)
def test_the_examples_in_help_run(name, forking_directory):
    examples = re.findall(r"^ +(emcli .*)", emcli.commands[name].help, re.MULTILINE)
    assert examples
    assert run_script("\n".join(examples), forking_directory)


def test_links_resolve():
    for page in PAGES:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name}: {target}"
