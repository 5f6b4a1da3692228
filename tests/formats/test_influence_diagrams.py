"""Influence diagrams as missions, against the maximum expected utility by enumeration."""

from collections import defaultdict
from itertools import product
from math import prod
from typing import NamedTuple

import numpy as np
import pytest
from pytest import approx

from stratagem.agent import InvalidInput, Report, Settings, load_mission, parse_mission
from stratagem.agent.formats.networks.bayesian_network import NetworkVariable, NodeDefinition, make_parent_links
from stratagem.agent.formats.networks.validation import build_network
from stratagem.agent.networks import load_network, parse_network, serialize_network
from stratagem.simulations import simulate
from tests.support.network_files import format_xdsl_node, summarize_network

SETTINGS = Settings(evaluations=20_000)


class Outcome(NamedTuple):
    """A state for every chance and decision node, with its probability given the decisions, and its utility."""

    states: dict[str, str]
    probability: float
    utility: float


def get_table_row(network, variable, state_indices):
    """Return the row of the variable's table for the parents' states in `state_indices`."""
    definition = variable.initial_definition
    parent_states = [state_indices[parent] for parent in variable.parents]
    row = np.ravel_multi_index(parent_states, network.get_parent_cardinalities(definition)) if parent_states else 0
    return definition.values[row]


def enumerate_outcomes(network):
    """Return the outcomes that have a positive probability."""
    variables = [variable for variable in network.variables.values() if variable.kind != "utility"]
    outcomes = []
    for combination in product(*(range(len(variable.states)) for variable in variables)):
        indices = {variable.name: index for variable, index in zip(variables, combination, strict=True)}
        probability = prod(
            get_table_row(network, node, indices)[indices[node.name]] for node in network.list_variables("chance")
        )
        if probability:
            states = {variable.name: variable.states[indices[variable.name]] for variable in variables}
            utility = sum(get_table_row(network, node, indices)[0] for node in network.list_variables("utility"))
            outcomes.append(Outcome(states, probability, utility))
    return outcomes


def group_outcomes(outcomes, names):
    """Partition the outcomes by the tuple of the states of the named nodes."""
    groups = defaultdict(list)
    for outcome in outcomes:
        groups[tuple(outcome.states[name] for name in names)].append(outcome)
    return dict(groups)


def sum_weighted_utilities(outcomes):
    return sum(outcome.probability * outcome.utility for outcome in outcomes)


def list_decisions(network, mission):
    """Return the decision nodes in the order of their steps."""
    return sorted(network.list_variables("decision"), key=lambda decision: mission.actions[decision.name].at)


def compute_optimal_value(network, mission):
    """Return the maximum expected utility, by backward induction with perfect recall."""

    def maximize_utility(outcomes, decisions):
        if not decisions:
            return sum_weighted_utilities(outcomes)
        decision, *later_decisions = decisions
        total = 0
        for information_set in group_outcomes(outcomes, decision.parents).values():
            alternatives = group_outcomes(information_set, [decision.name]).values()
            total += max(maximize_utility(alternative, later_decisions) for alternative in alternatives)
        return total

    return maximize_utility(enumerate_outcomes(network), list_decisions(network, mission))


def compute_run_value(agent, network, mission):
    """Return the exact expected utility of a run that observes only what each decision's information arcs give it."""
    decisions = list_decisions(network, mission)

    def get_advice(reports):
        run = agent.start_run(mission, SETTINGS)
        for report in reports:
            decision = agent.observe(run.id, report)
        agent.delete_run(run.id)
        return decision.act

    def follow_advice(outcomes, reports, step):
        if step > len(decisions):
            return sum_weighted_utilities(outcomes)
        decision = decisions[step - 1]
        observed_nodes = [name for name in decision.parents if network.variables[name].kind == "chance"]
        total = 0
        for states, information_set in group_outcomes(outcomes, observed_nodes).items():
            observation = Report(step=max(step - 1, 1), observed=dict(zip(observed_nodes, states, strict=True)))
            action = get_advice([*reports, observation])
            (chosen_state,) = action.values()
            remaining_outcomes = group_outcomes(information_set, [decision.name])[(chosen_state,)]
            later_reports = [*reports, observation, Report(step=step, done=action)]
            total += follow_advice(remaining_outcomes, later_reports, step + 1)
        return total

    return follow_advice(enumerate_outcomes(network), [], 1)


def generate_diagram(seed):
    """Return a diagram with five binary chance nodes, two or three decisions in a chain, and two utilities."""
    rng = np.random.default_rng(seed)
    variables = {}
    previous_decisions = []
    for name in ["c0", "c1", "d0", "c2", "c3", "d1", "c4", "d2"][: 8 - seed % 2]:
        parents = rng.permutation(list(variables))[: rng.integers(1, 3)].tolist()
        if name.startswith("d"):
            definition = NodeDefinition(make_parent_links(sorted({*parents[:1], *previous_decisions})))
            variables[name] = NetworkVariable(name, ("x", "y"), "decision", definition)
            previous_decisions = [name]
        else:
            definition = NodeDefinition(make_parent_links(parents), rng.dirichlet([0.5, 0.5], 2 ** len(parents)))
            variables[name] = NetworkVariable(name, ("x", "y"), "chance", definition)
    candidate_parents = list(variables)
    # A utility with six parents has so many values that it becomes a lottery.
    for name, parent_count in (("u0", 2), ("u1", 6 if seed % 3 == 0 else 3)):
        links = make_parent_links(rng.permutation(candidate_parents)[:parent_count].tolist())
        variables[name] = NetworkVariable(
            name, (), "utility", NodeDefinition(links, rng.normal(0, 10, 2**parent_count))
        )
    return build_network("diagram", variables)


@pytest.mark.parametrize("seed", range(24))
def test_run_achieves_the_maximum_expected_utility(agent, seed):
    network = generate_diagram(seed)
    mission = parse_mission({"network": network})
    assert compute_run_value(agent, network, mission) == approx(compute_optimal_value(network, mission))


@pytest.mark.parametrize("seed", range(24))
def test_xdsl_round_trip_is_lossless(seed):
    network = generate_diagram(seed)
    assert summarize_network(parse_network(serialize_network(network, "a.xdsl"))) == summarize_network(network)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["xmlbif/oil-wildcatter.xml", "xdsl/umbrella.xdsl", "dne/cost-of-testing.dne", "net/mildew-decision.net"]
)
def test_run_is_optimal_on_published_diagrams(shared, any_agent, name):
    network = load_network(shared / "networks" / name)
    mission = load_mission(shared / "networks" / name)
    assert compute_run_value(any_agent, network, mission) == approx(compute_optimal_value(network, mission))


@pytest.mark.parametrize(
    ("name", "expected"), [("xmlbif/oil-wildcatter.xml", 22.5), ("xdsl/umbrella.xdsl", 35 + 21 + 19.6)]
)
def test_published_diagram_has_its_known_value(shared, name, expected):
    path = shared / "networks" / name
    assert compute_optimal_value(load_network(path), load_mission(path)) == approx(expected, abs=1e-4)


def test_simulation_respects_the_information_arcs(agent):
    network = generate_diagram(4)
    mission = parse_mission({"network": network})
    result = simulate(agent, mission, 300, settings=SETTINGS)
    assert result.mean == approx(compute_optimal_value(network, mission), abs=4 * result.stderr)


def test_utilities_are_combined_by_weights_and_expressions(agent):
    nodes = [
        format_xdsl_node("cpt", "c", body="0.25 0.75"),
        format_xdsl_node("decision", "d"),
        format_xdsl_node("utility", "u", "c d", "4 1 0 3", states=""),
        format_xdsl_node("utility", "v", "d c", "1 2 3 4", states=""),
        format_xdsl_node("mau", "sum", "u v", "2 -1", states=""),
        format_xdsl_node("maux", "top", "sum u", "-sum^2 / 2 + Max(u, 1)", states=""),
        format_xdsl_node("mau", "scaled", "v", "10", states=""),
    ]
    mission = parse_mission({"network": parse_network(f"<smile><nodes>{''.join(nodes)}</nodes></smile>")})
    values = [agent.evaluate(mission, [{"d": state}]).value.mean for state in ("yes", "no")]
    assert values == approx([0.25 * (-24.5 + 4 + 10) + 0.75 * (-2 + 1 + 20), 0.25 * (0.5 + 30) + 0.75 * (1 + 40)])


def test_descendant_of_an_action_cannot_be_observed_before_it():
    effects = {
        "a": {"parents": ["act"], "table": [0.1, 0.9]},
        "b": {"parents": ["a"], "table": [0, 1], "seen": "before"},
    }
    with pytest.raises(InvalidInput, match=r"effects\.b\.seen: this node depends on an action"):
        parse_mission({"actions": {"act": {}}, "effects": effects, "goals": [{"node": "b"}]})
