"""The commands `run`, `simulate`, `replay`, `watch`, `refit` and `demo`."""

import json
import subprocess
import uuid
from pathlib import Path

import pytest
import yaml
from pytest import approx
from scipy import stats

from tests.support.environment import CLI_COMMAND

DECISION_KEYS = "step act plan belief parameters pruned awaiting lost_goals violated seconds"
MALFORMED_LINES = [
    b"step one",
    b"\xff",
    b"[1]",
    b'{"step": 1, "step": 2}',
    b'{"step": 1, "don": {}}',
    b'{"step": 1, "observed": {"\\ud800": 1}}',
]


@pytest.fixture
def log_file(run_cli):
    """The log of one simulated episode of the seaport mission."""
    run_cli("simulate seaport --episodes 1 --log episode.jsonl")
    return "episode.jsonl"


@pytest.fixture
def stored_run_flags(run_cli, log_file, address):
    """The flags that select a run on the server which has replayed `log_file`."""
    flags = f"--server {address} --id {uuid.uuid4().hex}"
    run_cli(f"replay seaport {log_file} {flags}")
    return flags


def test_run_answers_each_line_before_the_next():
    with subprocess.Popen([*CLI_COMMAND, "run", "seaport"], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:

        def send_line(line):
            process.stdin.write(line + b"\n")
            process.stdin.flush()
            return json.loads(process.stdout.readline())

        assert set(DECISION_KEYS.split()) <= json.loads(process.stdout.readline()).keys()
        for line in MALFORMED_LINES:
            assert send_line(line)["error"]["code"] == "INVALID_ARGUMENT"
        assert send_line(b'{"step": 1, "observed": {"tanks": true}}')["error"]["code"] == "IMPOSSIBLE_OBSERVATION"
        steps = [send_line(b'\n{"step": %d, "done": {}}\r' % step)["step"] for step in range(1, 6)]
        assert steps == [2, 3, 4, 5, None]
        process.stdin.close()
        assert process.wait() == 0


def test_simulate_json_has_documented_keys(run_cli, server_flag):
    result = run_cli(f"simulate seaport --episodes 20 --json {server_flag}")
    assert result.keys() == {"episodes", "policy", "mean", "stderr", "decision_seconds"}
    assert (result["episodes"], result["policy"], list(result["decision_seconds"])) == (20, "replan", ["median", "max"])


def test_simulate_compares_policies_on_common_scenarios(run_cli):
    command = "simulate seaport --episodes 30 --lost-orders 0.3 --json"
    result = run_cli(f"{command} --against idle --against fixed")
    idle, fixed = result["against"]
    assert (idle["policy"], idle["lead"]) == ("idle", approx(result["mean"]))
    assert fixed["mean"] == run_cli(f"{command} --policy fixed")["mean"]
    half_width = stats.t.ppf(0.975, 29) * fixed["lead_stderr"]
    assert fixed["lead_interval"] == approx([fixed["lead"] - half_width, fixed["lead"] + half_width], abs=1e-5)


def test_simulate_text_has_paired_difference(run_cli):
    assert "advantage of replan" in run_cli("simulate seaport --episodes 3 --against idle")


def test_simulated_log_replays_without_differences(run_cli, server_flag):
    run_cli(f"simulate seaport --episodes 1 --log episode.jsonl {server_flag}")
    result = run_cli(f"replay seaport episode.jsonl --json {server_flag}")
    assert (len(result["decisions"]), result["differences"]) == (6, [])
    assert "Every step was executed as advised." in run_cli(f"replay seaport episode.jsonl {server_flag}")


def test_replay_shows_amendments_reasons_and_differences(read_cli_text, server_flag):
    events = [
        {"forbid": {"step": 1, "act": {"stop_boats": True}}},
        {"step": 1, "doing": {"stop_boats": True}},
        {"step": 1, "done": {}},
    ]
    Path("log").write_text("\n".join(map(json.dumps, events)))
    output = read_cli_text(f"replay seaport log --speed 1000 {server_flag}")
    for text in ("the operator forbade stop_boats at step 1", "started stop_boats", "differently at step 1"):
        assert text in output


def test_watch_resumes_after_sequence_number(run_cli, stored_run_flags):
    updates = map(json.loads, run_cli(f"watch {stored_run_flags} --after 6").splitlines())
    assert [(update["sequence"], update["report"]["step"]) for update in updates] == [(8, 3), (10, 4), (12, 5)]


def test_refit_from_log_equals_refit_from_run(run_cli, log_file, stored_run_flags):
    run_cli(f"refit seaport {log_file} --out refitted.yaml")
    assert Path("refitted.yaml").read_text() == run_cli(f"refit seaport {stored_run_flags}")


def test_refitted_mission_keeps_its_parameters(run_cli, log_file):
    run_cli(f"refit seaport {log_file} --out refitted.yaml")
    assert yaml.safe_load(Path("refitted.yaml").read_text())["events"]["boats"]["p"]["within"] == [0.6, 1]
    assert run_cli("check refitted.yaml --json")["parameters"] == 3


def test_refit_does_not_overwrite_a_file(run_cli, log_file):
    error = run_cli(f"refit seaport {log_file} --out {log_file}", exit_code=2)
    assert f"{log_file}: cannot be written (File exists)" in error


def test_refit_rejects_run_of_another_mission(run_cli, stored_run_flags):
    assert "another mission" in run_cli(f"refit coupons {stored_run_flags}", exit_code=2)


def test_demo_plans_replans_and_compares(read_cli_text):
    output = read_cli_text("demo --episodes 10")
    expected_texts = ["listening on 127.0.0.1:", "0.8864", "Step 5, decided", "observed", "plan step", "→"]
    for text in [*expected_texts, "fixed plan replanning"]:
        assert text in output
