"""Fixtures that call the command line in this process."""

import json
import shlex

import pytest

from stratagem.cli.main import main
from tests.support.environment import PROJECT_ROOT


@pytest.fixture
def run_cli(capsys, tmp_path, monkeypatch):
    """A function that runs a command line in an empty directory, and checks its exit code.

    It returns standard output, parsed if the line has `--json`. After a failure it returns standard error.
    """
    monkeypatch.chdir(tmp_path)

    def run_line(line, exit_code=0):
        actual_exit_code = main(shlex.split(line))
        output = capsys.readouterr()
        assert actual_exit_code == exit_code, output.err
        if exit_code:
            assert output.out == ""
            return output.err
        return json.loads(output.out) if "--json" in line else output.out

    return run_line


@pytest.fixture
def read_cli_text(run_cli):
    """A function that returns the output of a command line, with each run of whitespace as one space."""
    return lambda line: " ".join(run_cli(line).split())


@pytest.fixture(params=["local", "server"])
def server_flag(request):
    """No flag, and then the flag that sends the command to a running service."""
    return f"--server {request.getfixturevalue('address')}" if request.param == "server" else ""


@pytest.fixture(scope="session")
def seaport_text():
    """The source of the seaport example."""
    return (PROJECT_ROOT / "simulations/missions/seaport.yaml").read_text()
