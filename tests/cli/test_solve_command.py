"""The `solve` command, and `--policy-file` on the commands that start runs."""

import io
import json
from pathlib import Path

import pytest
from markupsafe import escape

from stratagem.cli.main import main
from stratagem.cli.progress import ProgressLine
from tests.support.policy_missions import CONSTRAINED


@pytest.fixture
def seaport_policy(run_cli):
    run_cli("solve seaport --out policy.json")


def test_json_has_the_documented_fields(run_cli, server_flag):
    result = run_cli(f"solve seaport --seconds 30 --out policy.json --json {server_flag}")
    assert list(result) == ["value", "upper_bound", "method", "seconds"]
    assert json.loads(Path("policy.json").read_text())["value"] == result["value"]


def test_text_says_that_a_plan_is_open_loop(read_cli_text):
    Path("mission.json").write_text(json.dumps(CONSTRAINED))
    assert "no closed-loop method applies" in read_cli_text("solve mission.json --evaluations 100")


@pytest.mark.usefixtures("seaport_policy")
def test_run_starts_from_the_policy(run_cli, server_flag, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO()))
    decision = run_cli(f"run seaport --policy-file policy.json --seconds 0.001 --json {server_flag}")
    assert decision["policy_source"] == "saved"


@pytest.mark.usefixtures("seaport_policy")
def test_replay_of_a_simulation_shows_the_policy_source(run_cli, read_cli_text):
    run_cli("simulate seaport --policy-file policy.json --episodes 1 --seconds 0.001 --log log.jsonl")
    text = read_cli_text("replay seaport log.jsonl --policy-file policy.json --seconds 0.001")
    assert "policy from the policy file" in text
    assert "(of the fixed plan, not of the policy)" in text


@pytest.mark.usefixtures("seaport_policy")
@pytest.mark.parametrize("command", ["run", "simulate", "solve"])
def test_policy_for_another_mission_names_the_flag(run_cli, command):
    error = run_cli(f"{command} coupons --policy-file policy.json", exit_code=2)
    assert error.startswith("error: --policy-file: is a policy for another mission")


@pytest.mark.parametrize(
    "flag",
    ["--out missing/policy.json", "--out .", f"--out {'x' * 300}", f"--report {'x' * 300}.html"],
    ids=["missing directory", "directory", "long name", "long report name"],
)
def test_unwritable_output_is_rejected_before_solving(run_cli, flag):
    assert "cannot be written" in run_cli(f"solve depot --seconds 3000 {flag}", exit_code=2)


def test_report_may_not_overwrite_the_policy(run_cli):
    assert "name two files" in run_cli("solve depot --seconds 3000 --out a.html --report a.html", exit_code=2)


def test_rejected_request_leaves_the_outputs_unchanged(run_cli):
    Path("policy.json").write_text("previous")
    run_cli("solve seaport --rules 0 --out policy.json --report report.html", exit_code=2)
    assert {path.name: path.read_text() for path in Path().iterdir()} == {"policy.json": "previous"}


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_result_survives_a_full_disk(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    assert main(["solve", "seaport", "--out", "/dev/full", "--json"]) == 2
    output = capsys.readouterr()
    fallback_path = Path(output.err.split()[-1])
    assert json.loads(fallback_path.read_text())["value"] == json.loads(output.out)["value"]


@pytest.mark.parametrize(("interval_seconds", "expected_log"), [(0, "started\nfinished\n"), (3600, "")])
def test_final_text_ends_only_a_log_with_progress(monkeypatch, capsys, interval_seconds, expected_log):
    monkeypatch.setattr("stratagem.cli.progress._LOG_INTERVAL_SECONDS", interval_seconds)
    with ProgressLine() as progress_line:
        progress_line.show_text("started")
        progress_line.show_final_text("finished")
    assert capsys.readouterr().err == expected_log


@pytest.mark.slow
def test_empty_decision_list_is_explained(read_cli_text):
    mission = {"actions": {"act": {}}, "goals": [{"node": "act", "is": False}]}
    Path("mission.json").write_text(json.dumps(mission))
    assert "The search found no rule" in read_cli_text("solve mission.json --evaluations 100 --rules 1")


@pytest.mark.slow
def test_report_has_the_value(run_cli):
    run_cli("solve seaport --report report.html")
    assert "0.8864 (the policy is optimal)" in Path("report.html").read_text()


@pytest.mark.slow
def test_rules_reach_the_output_and_the_report(run_cli, server_flag):
    result = run_cli(f"solve inventory --evaluations 100 --rules 1 --report report.html --json {server_flag}")
    (rule,) = result["rules"]["rules"]
    assert escape(rule["text"]) in Path("report.html").read_text()
