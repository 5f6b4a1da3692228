"""`solve` reports the value of a fitted value function truly, and its policy file is exact and validated."""

import json

import numpy as np
import pytest
from pytest import approx

from stratagem.agent import InvalidInput, Mission, Report
from stratagem.agent.model.lowering.compiler import compile_mission
from stratagem.agent.policy.methods.value_function import ValueFunctionPolicy
from stratagem.agent.policy.stored_arrays import StoredArray
from tests.support.policy_missions import (
    FOLLOWING,
    MISSION_BY_METHOD,
    compute_machine_value,
    solve_by_competing_method,
    solve_by_method,
)
from tests.support.value_learning_setup import build_guessing_mission

MISSION = MISSION_BY_METHOD["value-function"]


@pytest.fixture(scope="module")
def solution():
    return solve_by_method("value-function")


@pytest.fixture
def parameters(solution):
    return json.loads(solution.policy_file)["parameters"]


def parse_policy(parameters):
    return ValueFunctionPolicy.parse(compile_mission(MISSION), parameters)


def test_value_matches_backward_induction(solution):
    assert solution.value.mean == approx(compute_machine_value(MISSION.horizon), abs=4 * solution.value.stderr)


def test_value_excludes_knowledge_of_the_initial_state():
    mission = Mission.parse(build_guessing_mission({"initial": 0.3, "rules": [{"keep": True}]}, guess_step=1))
    value = solve_by_competing_method(ValueFunctionPolicy, mission).value
    assert value.mean == approx(0.7, abs=4 * value.stderr)


@pytest.mark.parametrize(("broken", "expected"), [("true", {"repair": "true"}), ("false", {})])
def test_run_follows_the_policy_without_time_to_train(agent, solution, broken, expected):
    run = agent.start_run(MISSION, FOLLOWING, policy_file=solution.policy_file)
    decision = agent.observe(run.id, Report(step=1, observed={"broken": broken}, done={}))
    assert (decision.policy_source, decision.act) == ("saved", expected)


def test_round_trip_is_exact(parameters):
    assert parse_policy(parameters).serialize_parameters().model_dump(mode="json") == parameters


def test_features_are_matched_by_name(parameters):
    reordered = parameters | {"features": parameters["features"][::-1]}
    for field in ("centers", "weights"):
        array = StoredArray.parse(parameters[field]).to_array("float32", tuple(parameters[field]["shape"]), ())
        reordered[field] = StoredArray.from_array(array[::-1], "float32").model_dump()
    assert parse_policy(reordered).serialize_parameters().model_dump(mode="json") == parameters


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("features", ["remaining steps"], "must list the mission's 4 features"),
        ("biases", np.zeros(3), r"must be \[64\]"),
        ("output_weights", np.full(64, np.inf), "must have finite numbers"),
        ("output_weights", np.full(64, 1e30), "must be at most 1e"),
        ("batches", -1, "0"),
    ],
)
def test_corrupt_field_is_rejected(parameters, field, value, message):
    if isinstance(value, np.ndarray):
        value = StoredArray.from_array(value, "float32").model_dump()
    with pytest.raises(InvalidInput, match=f"{field}.*{message}"):
        parse_policy(parameters | {field: value})
