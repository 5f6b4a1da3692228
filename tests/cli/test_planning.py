"""The commands `plan`, `evaluate` and `contingencies`, and the overrides of a mission."""

import json
from pathlib import Path

import pytest
from pytest import approx


def test_plan_json_has_documented_keys(run_cli, server_flag):
    plan = run_cli(f"plan seaport --json {server_flag}")
    assert {"steps", "cost", "value", "goals", "method", "optimal", "evaluations", "seconds"} <= plan.keys()
    assert {"mean", "std", "stderr", "snr", "interval", "lower_bound"} <= plan["value"].keys()
    assert plan["goals"][0] == {"node": "port_taken", "is": ["true"], "at": 5, "p": approx(0.9588, abs=1e-4)}


def test_evaluate_tests_printed_plan_against_a_level(run_cli, server_flag):
    Path("plan.json").write_text(json.dumps(run_cli(f"plan seaport --json {server_flag}")))
    for level, is_met in ((0.87, True), (0.88, False)):
        plan = run_cli(f"evaluate seaport plan.json --require {level} --confidence 0.95 --json {server_flag}")
        assert (plan["value"]["mean"], plan["requirement"]["met"]) == (approx(0.8864, abs=1e-4), is_met)


def test_plan_text_has_steps_value_and_alternatives(read_cli_text):
    output = read_cli_text("plan seaport --top 2")
    for text in ("4 advance, stop_tanks", "success probability 0.8864", "proved optimal", "yes yes 0.8864", "Plan 2"):
        assert text in output


def test_plan_text_flags_an_approximation(read_cli_text):
    assert "an approximation: the true mean is 0.8864" in read_cli_text("plan seaport --method factored")


def test_contingencies_start_with_most_probable_events(run_cli, server_flag):
    table = run_cli(f"contingencies seaport --rows 2 --json {server_flag}")
    assert [row["p"] for row in table["rows"]] == approx([0.8 * 0.7 * 0.8, 0.8 * 0.3 * 0.8], abs=1e-5)


def test_contingencies_cover_only_named_event(read_cli_text, server_flag):
    assert "boats at 1 0.8000" in read_cli_text(f"contingencies seaport --event boats {server_flag}")


def test_initial_flag_equals_edited_mission(run_cli, server_flag, seaport_text):
    Path("edited.yaml").write_text(seaport_text.replace("  boat_threat:", "  boat_threat:\n    initial: true"))
    expected = run_cli(f"plan edited.yaml --json {server_flag}")
    assert run_cli(f"plan seaport --initial boat_threat=true --json {server_flag}")["value"] == expected["value"]


def test_set_flags_override_values(run_cli, server_flag):
    plan = run_cli(f"plan seaport --set actions.stop_boats.cost=2 --set budget=1 --json {server_flag}")
    assert plan["steps"][0] == {}


@pytest.mark.parametrize("command", ["plan seaport", "evaluate seaport plan.json"])
def test_csv_flag_writes_one_row_per_action(run_cli, command):
    plan = run_cli("plan seaport --json")
    Path("plan.json").write_text(json.dumps(plan))
    run_cli(f"{command} --csv plan.csv")
    header, *rows = Path("plan.csv").read_text().splitlines()
    assert (header, len(rows)) == ("step,action,state,last_step", sum(map(len, plan["steps"])))
