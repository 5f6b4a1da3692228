"""`explain --id` lists the values of a stored run's candidate actions."""

import io
from pathlib import Path

import pytest
from pytest import approx

MISSION = """
horizon: 2
objective: sum
cost_weight: 1
actions: {pump: {cost: 1}}
effects: {dry: {rules: [{if: {pump: true}, p: 0.9}, {p: 0}]}}
goals: [{node: dry, at: 1..2, weight: 3}]
"""


@pytest.fixture
def run_flags(run_cli, server_flag, monkeypatch, request):
    """The flags that identify a run of `MISSION` at its first step."""
    Path("mission.yaml").write_text(MISSION)
    flags = f"--id {request.node.originalname} {server_flag or '--store runs.db'}"
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO()))
    run_cli(f"run mission.yaml --evaluations 100 {flags}")
    return flags


def test_json_has_value_of_each_action(run_cli, run_flags):
    candidates = run_cli(f"explain {run_flags} --json")["candidates"]
    assert [(item["act"], item["value"], item["is_advised"]) for item in candidates] == [
        ({"pump": "true"}, approx(3.4), True),
        ({}, approx(1.7), False),
    ]


def test_table_has_gain_over_advised_action(read_cli_text, run_flags):
    assert "pump 3.4000 advised nothing 1.7000 -1.7000" in read_cli_text(f"explain {run_flags}")


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ("", "give MISSION"),
        ("--id a", "--server or --store"),
        ("seaport --id a --store runs.db", "remove MISSION"),
        ("--id a --store runs.db", "no such file"),
    ],
)
def test_incomplete_arguments_are_rejected(run_cli, arguments, expected_message):
    assert expected_message in run_cli(f"explain {arguments}", exit_code=2)
