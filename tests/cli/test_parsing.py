"""The syntax of the command line, its help pages and its shell completion."""

import shlex
import subprocess
import sys
from typing import get_args

import pytest

from stratagem.agent import Requirement, Scope, Settings
from stratagem.agent.advisor import Offers, Quotas, Training
from stratagem.agent.explanation.messages import Topic
from stratagem.agent.networks import Learning
from stratagem.cli.app import build_app, parse_command_line
from stratagem.services.server.config import list_setting_specs
from stratagem.simulations.episodes import SimulatedPolicy


@pytest.fixture(scope="module")
def app():
    return build_app()


def parse_line(line):
    """Return the command of `line` as a `functools.partial`."""
    return parse_command_line(shlex.split(line))


def get_option(app, command, flag):
    _, (*_, command_app), _ = app.parse_commands(command)
    return command_app.assemble_argument_collection()[flag]


@pytest.mark.parametrize(
    "line", ["plan m --seed 3 --json", "plan --seed 3 --json m", "plan --seed=3 m --json", "plan m --seed 1 --seed 3"]
)
def test_option_position_and_form_are_free(line):
    command = parse_line(line)
    assert (command.args, command.keywords["options"].seed) == (("m",), 3)


@pytest.mark.parametrize("value", ["none", "null", "-", "-5", "[1, 2]", '{"a": 1}', "@file", "./a//b", "a,b"])
def test_text_is_passed_verbatim(value):
    command = parse_command_line(["advisor", "feedback", "a", "id", value, "--detailer", value, "--cases", value])
    assert (command.args[2], command.keywords["detailer"], command.keywords["cases_file"]) == (value, value, value)


def test_repeatable_option_takes_one_value_each_time():
    command = parse_line("plan --set 'a=[1, 2]' m --set b=")
    assert (command.args, command.keywords["overrides"].values) == (("m",), ("a=[1, 2]", "b="))


@pytest.mark.parametrize(
    ("arguments", "expected_sizes"),
    [("d.csv --hidden 2 4", (2, 4)), ("--hidden=2 d.csv", (2,)), ("d.csv --hidden 2 4 --hidden 8 9", (8, 9))],
)
def test_multi_value_option(arguments, expected_sizes):
    command = parse_line(f"advisor train {arguments} --out m.json")
    assert (command.args, command.keywords["training"].hidden_sizes) == (("d.csv",), expected_sizes)


def test_negative_number_is_a_value():
    assert parse_line("evaluate m p.json --require -1.5").keywords["required_level"] == -1.5


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "a command is required. See `stratagem --help`."),
        ("advisor", "a command is required. See `stratagem advisor --help`."),
        ("plot", "no command 'plot'"),
        ("--version", "expected a command, got the option --version"),
        ("plan --mission seaport", "give MISSION without a flag"),
        ("plan seaport --sec 1", "did you mean --seconds?"),
        ("plan seaport --seed", "--seed requires a value"),
        ("advisor train --hidden 2 decisions.csv --out q.json", "--hidden consumes every value"),
        ("serve --log-level loud", "--log-level: must be one of debug, info"),
        ("plan", "MISSION"),
        ("plan seaport '[bold]extra[/]'", "unexpected argument '[bold]extra[/]'"),
        ("plan seaport --no-json", "--no-json"),
        ("plan seaport --seed 1.5", "--seed: expected an integer, got '1.5'"),
        ("plan seaport --seconds none", "--seconds: expected a number, got 'none'"),
        ("plan seaport --method none", "--method: must be one of auto, exact"),
        ("plan seaport --set budget", "--set: expected name=value, got 'budget'"),
        ("plan seaport --csv mission.yaml", "ends in .csv"),
        ("plan seaport --report missing/page.html", "in a directory that exists"),
        ("learn data.csv", "--out is required"),
        ("advisor versions a --store a.db --server 127.0.0.1:0", "--store, --server"),
    ],
)
def test_usage_error_is_one_line_with_exit_code_2(run_cli, line, message):
    error = run_cli(line, exit_code=2)
    assert message in error
    assert error.count("\n") == 1


@pytest.mark.parametrize(
    ("command", "flag", "literal_type"),
    [
        ("run", "--method", Settings.model_fields["method"].annotation),
        ("run", "--search", Settings.model_fields["search"].annotation),
        ("run", "--policy", Settings.model_fields["policy"].annotation),
        ("simulate", "--policy", SimulatedPolicy),
        ("explain", "--only", Topic),
        ("advisor train", "--model", Training.model_fields["model"].annotation),
        ("advisor train", "--select-by", Training.model_fields["select_by"].annotation),
        ("advisor rank", "--for-each", Offers.model_fields["for_each"].annotation),
        ("advisor assign", "--by", Quotas.model_fields["by"].annotation),
    ],
)
def test_choices_match_request_models(app, command, flag, literal_type):
    assert set(get_option(app, command, flag).get_choices()) == set(get_args(literal_type))


@pytest.mark.parametrize(
    ("command", "model", "field_names"),
    [
        ("run", Settings, "seed method search policy change_penalty"),
        ("plan", Settings, "top"),
        ("evaluate", Requirement, "confidence"),
        ("contingencies", Scope, "rows"),
        ("learn", Learning, "bins max_parents seed"),
        ("advisor train", Training, "model seed hidden shares restarts select_by penalty"),
        ("advisor rank", Offers, "for_each"),
        ("advisor assign", Quotas, "by"),
    ],
)
def test_shown_defaults_match_request_models(app, command, model, field_names):
    for field_name in field_names.split():
        default = model.model_fields[field_name].default
        expected = " ".join(map(str, default)) if isinstance(default, list) else str(default)
        assert get_option(app, command, "--" + field_name.replace("_", "-")).parameter.show_default == expected


def test_serve_has_a_flag_for_each_setting():
    for spec in list_setting_specs():
        is_switch = spec.metavar is None
        value = spec.choices[0] if spec.choices else "none"
        command = parse_line(f"serve {spec.flag}" if is_switch else f"serve {spec.flag} {value}")
        assert command.keywords == {spec.field: True if is_switch else value}


@pytest.mark.parametrize("command", ["", "plan", "serve", "advisor", "advisor feedback"])
def test_help_page_is_printed(run_cli, command):
    assert f"Usage: stratagem {command}" in run_cli(f"{command} -h")


@pytest.mark.parametrize("command", ["init", "explain", "refit", "simulate", "advisor rank", "advisor feedback"])
def test_help_page_names_optional_arguments(run_cli, command):
    page = run_cli(f"{command} -h")
    assert page.count("Usage:") == 1
    assert "[ARGS" not in page
    assert "CHOICE..." not in page


def test_help_imports_no_slow_module():
    program = """
import sys
from stratagem.cli.main import main
main(["--help"]), main(["plan", "--help"]), main(["advisor", "train", "--help"]), main(["plan"])
sys.exit(not {"stratagem.agent", "numpy", "pydantic", "grpc"}.isdisjoint(sys.modules))
"""
    assert subprocess.run([sys.executable, "-c", program], capture_output=True).returncode == 0


def test_completion_script_is_installed(run_cli, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("USERPROFILE", str(tmp_path))
    run_cli("--install-completion --shell bash --output completion.bash")
    script = (tmp_path / "completion.bash").read_text()
    for word in ("contingencies", "feedback", "--lost-orders", "branch-and-bound", "--tls-cert"):
        assert word in script
