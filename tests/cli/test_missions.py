"""The commands `init` and `check`."""

import json
from pathlib import Path

import jsonschema
import yaml


def test_check_prints_mission_size(run_cli):
    expected = "seaport is valid: 5 steps, 4 actions, 3 events, 6 effects, 3 parameters, 2 goals\n"
    assert run_cli("check seaport") == expected


def test_check_json_reports_ok(run_cli):
    assert run_cli("check coupons --json")["ok"]


def test_check_prints_warning_with_its_line(run_cli):
    Path("mission.yaml").write_text("events: {up: {p: 0.9}}\nactions: {wave: {}}\ngoals: [{node: up}]\n")
    assert run_cli("check mission.yaml").startswith("warning: mission.yaml:2: actions.wave: has no effect")


def test_starter_mission_matches_its_schema(run_cli):
    run_cli("init")
    text = Path("mission.yaml").read_text()
    schema_path = Path(text.splitlines()[0].removeprefix("# yaml-language-server: $schema="))
    # The round trip through JSON converts integer keys to strings, as an editor does.
    document = json.loads(json.dumps(yaml.safe_load(text)))
    jsonschema.validate(document, json.loads(schema_path.read_text()))


def test_starter_mission_has_optimal_plan_and_no_warning(run_cli):
    run_cli("init")
    assert run_cli("check mission.yaml --json")["warnings"] == []
    assert run_cli("plan mission.yaml --json")["optimal"]


def test_init_does_not_overwrite_a_mission(run_cli):
    Path("mission.yaml").write_text("existing")
    assert "mission.yaml: cannot be written (File exists)" in run_cli("init", exit_code=2)
    assert Path("mission.yaml").read_text() == "existing"


def test_init_replaces_its_earlier_schema(run_cli):
    run_cli("init")
    run_cli("init other.yaml")
    assert Path("other.yaml").exists()


def test_init_does_not_overwrite_a_foreign_schema(run_cli):
    Path("mission.schema.json").write_text("{}")
    assert "is not a mission schema" in run_cli("init", exit_code=2)
    assert [path.name for path in Path().iterdir()] == ["mission.schema.json"]
