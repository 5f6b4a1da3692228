"""Variable indices and graph queries of a compiled mission."""

import numpy as np
import pytest

from stratagem.agent import parse_mission
from stratagem.agent.model.lowering.compiler import compile_mission

MISSION = """
    horizon: 3
    actions: {dig: {}}
    events: {rain: {p: 0.3}}
    effects: {hole: {noisy_or: {causes: {dig: 0.9}}}, mud: {parents: [prev.rain, hole], table: [0, 0, 0.1, 0.8]}}
    goals: [{node: mud, at: 2}]
"""


@pytest.fixture(scope="module")
def model():
    return compile_mission(parse_mission(MISSION))


def test_get_variable_matches_goal_variable(model):
    assert model.get_variable(2, model.chance_nodes["mud"]) == model.objective.goals[0].variable


def test_split_variable_returns_step_and_node(model):
    assert model.split_variable(model.objective.goals[0].variable) == (2, model.chance_nodes["mud"])


def test_variable_helpers_are_inverse_on_arrays(model):
    variables = np.arange((model.horizon + 1) * model.node_count)
    assert model.get_variable(*model.split_variable(variables)).tolist() == variables.tolist()


def test_lagged_parents_give_lag_in_steps(model):
    nodes = model.chance_nodes
    assert model.lagged_parents[nodes["mud"]] == {(nodes["rain"], 1), (nodes["hole"], 0)}


def test_interface_nodes_have_children_in_next_step(model):
    assert model.interface_nodes == [model.chance_nodes["rain"]]


def test_find_children_includes_children_in_next_step(model):
    assert model.find_children([model.chance_nodes["rain"]]) == {model.chance_nodes["mud"]}
