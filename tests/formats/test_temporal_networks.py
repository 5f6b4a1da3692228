"""GeNIe's temporal networks in queries and missions, against enumeration of the unrolled network."""

from itertools import product
from math import prod
from typing import NamedTuple

import pytest
from pytest import approx

from stratagem.agent import InvalidInput, Question, Settings, parse_mission
from stratagem.agent.networks import parse_network, serialize_network
from stratagem.simulations import simulate
from tests.support.network_files import format_xdsl_node, summarize_network

NETWORK = parse_network(f"""<smile id="t">
<nodes>
    {format_xdsl_node("cpt", "kind", body="0.4 0.6")}
    {format_xdsl_node("cpt", "start", body="0.3 0.7", attributes='dynamic="anchor"')}
    {format_xdsl_node("cpt", "x", "start", "0.9 0.1 0.2 0.8", attributes='dynamic="plate"')}
    {format_xdsl_node("cpt", "y", "kind x", "0.9 0.1 0.6 0.4 0.5 0.5 0.1 0.9", attributes='dynamic="plate"')}
    {format_xdsl_node("cpt", "end", "x", "1 0 0.5 0.5", attributes='dynamic="terminal"')}
</nodes>
<dynamic numslices="4">
    {format_xdsl_node("cpt", "x", "y", "0.8 0.2 0.3 0.7", states="", attributes='order="1"')}
    {format_xdsl_node("cpt", "x", "x", "0.9 0.1 0.7 0.3 0.4 0.6 0.05 0.95", states="", attributes='order="2"')}
</dynamic>
</smile>""")
YES = 0
NO = 1


class Trajectory(NamedTuple):
    """The state indices of the unrolled network. `x` and `y` have one for each of the four slices."""

    kind: int
    start: int
    end: int
    x: tuple[int, ...]
    y: tuple[int, ...]


def compute_joint_probability(trajectory):
    kind, start, end, x, y = trajectory
    # Each node's state, and its conditional probability of "yes".
    factors = [(kind, 0.4), (start, 0.3), (end, [1, 0.5][x[3]]), (x[0], [0.9, 0.2][start]), (x[1], [0.8, 0.3][y[0]])]
    factors += [(x[t], [0.9, 0.7, 0.4, 0.05][2 * y[t - 1] + x[t - 2]]) for t in (2, 3)]
    factors += [(y[t], [0.9, 0.6, 0.5, 0.1][2 * kind + x[t]]) for t in range(4)]
    return prod(probability if state == YES else 1 - probability for state, probability in factors)


def compute_probability(predicate):
    """Return the probability of the trajectories that satisfy `predicate`."""
    states = (YES, NO)
    sequences = list(product(states, repeat=4))
    trajectories = map(Trajectory._make, product(states, states, states, sequences, sequences))
    return sum(map(compute_joint_probability, filter(predicate, trajectories)))


def test_xdsl_round_trip_is_lossless():
    assert summarize_network(parse_network(serialize_network(NETWORK, "a.xdsl"))) == summarize_network(NETWORK)


def test_query_conditions_on_evidence_from_other_slices(any_agent):
    def matches_evidence(trajectory):
        return trajectory.y[1] == NO and trajectory.end == YES

    answer = any_agent.query(NETWORK, Question(given={"y@2": "no", "end": "yes"}, at=3))
    joint_probability = compute_probability(lambda trajectory: matches_evidence(trajectory) and trajectory.x[2] == YES)
    assert answer.marginals["x"]["yes"] == approx(joint_probability / compute_probability(matches_evidence))


def test_plan_value_matches_enumeration(any_agent):
    mission = parse_mission({"network": NETWORK, "goals": [{"node": "end", "is": "yes"}, {"node": "kind", "is": "no"}]})
    expected = compute_probability(lambda trajectory: trajectory.end == YES and trajectory.kind == NO)
    assert any_agent.plan(mission).value.mean == approx(expected)


@pytest.fixture(scope="module")
def extended_mission():
    """A mission of seven steps on the network of four slices."""
    actions = {"y": {"optional": True, "max_times": 1}}
    return parse_mission(
        {"network": NETWORK, "horizon": 7, "actions": actions, "goals": [{"node": "end", "is": "yes"}]}
    )


def test_horizon_overrides_the_slice_count(agent, extended_mission):
    assert agent.plan(extended_mission).steps == [{}] * 5 + [{"y": "yes"}, {}]


def test_extended_mission_can_be_simulated(agent, extended_mission):
    assert simulate(agent, extended_mission, 3, settings=Settings(evaluations=50)).mean > 0


def test_static_node_is_set_at_the_first_step(agent):
    goals = [{"node": "y", "is": "yes", "at": 3}]
    mission = parse_mission({"network": NETWORK, "goals": goals, "actions": {"kind": {"cost": 1}}, "budget": 1})
    assert agent.plan(mission).steps == [{"kind": "yes"}, {}, {}, {}]


def test_terminal_node_is_queried_at_the_last_step(agent):
    marginals = agent.query(NETWORK, Question(nodes=["end"], at=2)).marginals
    assert marginals["end"]["no"] == approx(compute_probability(lambda trajectory: trajectory.end == NO))


@pytest.mark.parametrize("keys", [{"observed": {"end": "yes"}}, {"goals": [{"node": "end", "is": "yes", "at": 2}]}])
def test_terminal_node_is_rejected_at_an_earlier_step(keys):
    with pytest.raises(InvalidInput, match="end is first sampled at step 4"):
        parse_mission({"network": NETWORK, "goals": [{"node": "y", "is": "yes", "at": 3}]} | keys)
