"""Evidence and probabilities outside the range of a float, against rational arithmetic and log-space recursions."""

import math
import random
from fractions import Fraction
from itertools import product

import numpy as np
import pytest
from pytest import approx

from stratagem.agent import Mission, Question, Report, Settings, parse_mission
from stratagem.agent.inference.belief.conditioning import compute_belief
from stratagem.agent.inference.belief.history import History
from stratagem.agent.inference.engine import InferenceEngine
from stratagem.agent.inference.fidelity import Fidelity
from stratagem.agent.inference.graph import OPEN
from stratagem.agent.inference.pruning import prune_network
from stratagem.agent.inference.query import build_objective_query
from stratagem.agent.model.lowering.compiler import compile_mission
from stratagem.agent.networks import parse_network

FEW_EVALUATIONS = Settings(evaluations=20)
POSITIVE_SIGNALS = {f"Signal@{step}": "yes" for step in range(1, 401)}
# A constant hidden mode with a noisy signal at each of 400 steps. `Proof` = yes is possible only if the mode is `no`.
MODE_XDSL = """<?xml version="1.0"?>
<smile version="1.0" id="n"><nodes>
<cpt id="Mode" dynamic="plate"><state id="no"/><state id="yes"/><probabilities>0.25 0.75</probabilities></cpt>
<cpt id="Signal" dynamic="plate"><state id="no"/><state id="yes"/><parents>Mode</parents>
<probabilities>0.99 0.01 0.01 0.99</probabilities></cpt>
<cpt id="Proof" dynamic="plate"><state id="no"/><state id="yes"/><parents>Mode</parents>
<probabilities>0.5 0.5 1.0 0.0</probabilities></cpt>
</nodes><dynamic numslices="400">
<cpt id="Mode" order="1"><state id="no"/><state id="yes"/><parents>Mode</parents>
<probabilities>1 0 0 1</probabilities></cpt>
</dynamic></smile>"""


def build_binary_network(tables):
    """Build a network from {node: (parents, P(yes) for each combination of the parents' states)}."""
    lines = ["network n {\n}"] + [f"variable {node} {{ type discrete [ 2 ] {{ no, yes }}; }}" for node in tables]
    for node, (parents, probabilities) in tables.items():
        labels = [f"({', '.join(states)})" for states in product(("no", "yes"), repeat=len(parents))]
        rows = zip(labels if parents else ["table"], probabilities, strict=True)
        scope = f"{node} | {', '.join(parents)}" if parents else node
        lines.append(f"probability ( {scope} ) {{ {' '.join(f'{label} {1 - p!r}, {p!r};' for label, p in rows)} }}")
    return parse_network("\n".join(lines), "bif")


def compute_rational_posterior(tables, evidence_nodes):
    """Return P(yes) of each other node, given that the evidence nodes are `yes`."""
    hidden_nodes = [node for node in tables if node not in evidence_nodes]
    weights = {}
    for states in product((0, 1), repeat=len(hidden_nodes)):
        assignment = dict(zip(hidden_nodes, states, strict=True)) | dict.fromkeys(evidence_nodes, 1)
        weights[states] = Fraction(1)
        for node, (parents, probabilities) in tables.items():
            row = sum(assignment[parent] << bit for bit, parent in enumerate(reversed(parents)))
            probability = Fraction(probabilities[row])
            weights[states] *= probability if assignment[node] else 1 - probability
    total = sum(weights.values())
    return {
        node: float(sum(weight for states, weight in weights.items() if states[index]) / total)
        for index, node in enumerate(hidden_nodes)
    }


@pytest.mark.parametrize("method", ["exact", "sampled"])
def test_opposite_extreme_likelihoods_cancel(agent, method):
    tables = {"C": ([], [0.75])}
    tables |= {f"w{index}": (["C"], [1e-201, 0.1] if index < 2 else [0.1, 1e-201]) for index in range(4)}
    question = Question(nodes=["C"], given={f"w{index}": "yes" for index in range(4)})
    answer = agent.query(build_binary_network(tables), question, Settings(method=method, seconds=0.02))
    assert answer.marginals["C"]["yes"] == approx(0.75, abs=4 * answer.stderr.get("C", 1e-12))


def test_long_runs_of_opposite_signals_cancel(agent):
    given = {f"Signal@{step}": "yes" if step <= 200 else "no" for step in range(1, 401)}
    answer = agent.query(parse_network(MODE_XDSL, "xdsl"), Question(nodes=["Mode"], given=given))
    assert answer.method == "exact"
    assert answer.marginals["Mode"]["yes"] == approx(0.75, abs=1e-9)


def test_vanishing_posterior_stays_positive(agent):
    answer = agent.query(parse_network(MODE_XDSL, "xdsl"), Question(nodes=["Mode"], given=POSITIVE_SIGNALS))
    assert 0 < answer.marginals["Mode"]["no"] < 1e-300


def test_conclusive_evidence_restores_a_vanishing_posterior(agent):
    question = Question(nodes=["Mode"], given=POSITIVE_SIGNALS | {"Proof@400": "yes"})
    assert agent.query(parse_network(MODE_XDSL, "xdsl"), question).marginals["Mode"]["no"] == 1


@pytest.mark.parametrize("method", ["exact", "sampled"])
def test_evidence_below_the_float_range_gives_the_posterior(agent, method):
    sensors = {f"sensor_{index}": {"parents": ["cause"], "table": [1e-30, 1.05e-30]} for index in range(40)}
    mission = {
        "events": {"cause": {"p": 0.2}},
        "effects": sensors,
        "observed": dict.fromkeys(sensors, "true"),
        "goals": [{"node": "cause"}],
    }
    value = agent.evaluate(Mission.parse(mission), [{}], Settings(method=method, seconds=0.1)).value
    odds = 0.25 * 1.05**40
    assert value.mean == approx(odds / (1 + odds), abs=4 * value.stderr + 1e-9)
    assert value.stderr < 0.01


@pytest.fixture(scope="module", params=[(1, 1e-300), (2, 1e-150), (100, 1e-3), (400, 1e-3)], ids=str)
def sensor_network(request):
    """A cause `h` with some sensors. Together, their improbable state `yes` has a likelihood ratio of 3."""
    sensor_count, probability = request.param
    likelihoods = [probability, probability * 3 ** (1 / sensor_count)]
    sensors = {f"s{index}": (["h"], likelihoods) for index in range(sensor_count)}
    return build_binary_network({"h": ([], [0.5]), **sensors})


def list_sensors(network):
    return [name for name in network.variables if name != "h"]


def test_query_with_improbable_evidence_gives_the_posterior(agent, sensor_network):
    question = Question(given=dict.fromkeys(list_sensors(sensor_network), "yes"))
    assert agent.query(sensor_network, question).marginals["h"]["yes"] == approx(0.75)


def test_search_can_choose_improbable_evidence(agent, sensor_network):
    *observed_sensors, chosen_sensor = list_sensors(sensor_network)
    mission = {
        "network": sensor_network,
        "observed": dict.fromkeys(observed_sensors, "yes"),
        "actions": {chosen_sensor: {"as": "evidence"}},
        "goals": [{"node": "h", "is": "yes"}],
    }
    plan = agent.plan(parse_mission(mission))
    assert (plan.steps, plan.value.mean) == ([{chosen_sensor: "yes"}], approx(0.75))


@pytest.mark.parametrize("seed", range(25))
def test_random_extreme_network_matches_rational_arithmetic(agent, seed):
    rng = random.Random(seed)
    tables = {}
    for index in range(13):
        parents = rng.sample(list(tables)[:5], min(len(tables), rng.randint(1, 2)))
        scales = [1, 1, 1e-160] if index < 5 else [1, 1e-90, 1e-200, 1e-290]
        tables[f"n{index}"] = parents, [rng.uniform(0.1, 0.9) * rng.choice(scales) for _ in range(2 ** len(parents))]
    evidence_nodes = list(tables)[5:]
    network = build_binary_network(tables)
    question = Question(given=dict.fromkeys(evidence_nodes, "yes"))
    exact = agent.query(network, question)
    sampled = agent.query(network, question, Settings(method="sampled", seconds=0.005))
    for node, expected in compute_rational_posterior(tables, evidence_nodes).items():
        assert exact.marginals[node]["yes"] == approx(expected, rel=1e-9, abs=1e-300)
        assert exact.marginals[node]["yes"] > 0
        assert sampled.marginals[node]["yes"] == approx(expected, abs=5 * sampled.stderr[node])


@pytest.mark.parametrize(
    "fidelity", [Fidelity("exact", 32), Fidelity("exact", 32, is_tabulated=True), Fidelity("sampled", 64)]
)
@pytest.mark.parametrize("objective", ["all", "sum"])
def test_extreme_plan_dependent_evidence_gives_the_posterior(fidelity, objective):
    tables = [[1e-201, 2e-201, 0.1, 0.1]] * 2 + [[0.1, 0.1, 1e-201, 1e-201]] * 2
    effects = {f"w{index}": {"parents": ["cause", "act"], "table": table} for index, table in enumerate(tables)}
    mission = {
        "actions": {"act": {}},
        "events": {"cause": {"p": 0.75}},
        "effects": effects,
        "observed": dict.fromkeys(effects, "true"),
        "goals": [{"node": "cause"}],
        "objective": objective,
    }
    model = compile_mission(Mission.parse(mission))
    plan_matrices = np.array([[[0], [0]], [[0], [1]]], np.int16)
    pruned = prune_network(
        model, History.create_initial(model), np.array([[0], [OPEN]], np.int16), model.objective.predicate_variables
    )
    evaluator = InferenceEngine(pruned, None).build_evaluator(fidelity, np.random.default_rng(0))
    summary = evaluator(build_objective_query(pruned, model.objective, []), plan_matrices)
    assert (abs(summary.mean[:, 0] - [3 / 4, 3 / 7]) <= 4 * summary.stderr[:, 0] + 1e-12).all()
    assert summary.stderr.max() < 0.02


def test_filtering_without_checkpoint_matches_log_odds():
    effects = {
        "bad": {"initial": 0.5, "seen": "never", "rules": [{"keep": True}]},
        "alarm": {"rules": [{"if": {"bad": True}, "p": 0.99}, {"p": 0.01}]},
    }
    model = compile_mission(Mission.parse({"horizon": 399, "effects": effects, "goals": [{"node": "bad"}]}))
    initial = History.create_initial(model)
    initial.observations[1:, model.chance_nodes["alarm"]] = np.arange(1, 400) >= 200
    rng = np.random.default_rng(0)
    belief = compute_belief(model, History(399, initial.executed_actions, initial.observations), rng)
    assert belief.compute_summary(1.0, rng).states["bad"]["true"] == approx(1 / (1 + math.exp(-math.log(99))))


@pytest.mark.parametrize("method", ["exact", "factored"])
def test_goal_with_vanishing_probability_is_not_lost(agent, method):
    mission = {
        "actions": {"act": {}},
        "effects": {name: {"parents": ["act"], "table": [1e-200, 2e-200]} for name in ("first", "second")},
        "goals": [{"node": "first"}, {"node": "second"}],
    }
    decision = agent.start_run(Mission.parse(mission), Settings(evaluations=20, method=method)).decision
    assert decision.lost_goals == []
    assert decision.plan.value.mean > 0


def test_repeated_likelihood_reports_do_not_underflow(agent):
    mission = {"horizon": 2, "events": {"cause": {"p": 0.75}}, "goals": [{"node": "cause"}]}
    run = agent.start_run(Mission.parse(mission), FEW_EVALUATIONS)
    agent.observe(run.id, Report(step=1, done={}))
    for true_weight, false_weight in [(1e-200, 1)] * 3 + [(1, 1e-200)] * 3:
        likelihoods = {"cause": {"true": true_weight, "false": false_weight}}
        decision = agent.observe(run.id, Report(step=1, likelihoods=likelihoods))
    assert decision.belief["cause"]["true"] == approx(0.75)


@pytest.mark.parametrize("horizon", [2, 200])
def test_likelihood_product_outside_float_range_cancels_against_another_node(agent, horizon):
    effects = {
        "cause": {"initial": 0.75, "seen": "never", "rules": [{"keep": True}]},
        "copy": {"parents": ["cause"], "table": [0, 1]},
    }
    mission = {"horizon": horizon, "effects": effects, "goals": [{"node": "cause"}]}
    run = agent.start_run(Mission.parse(mission), FEW_EVALUATIONS)
    likelihoods = {"cause": {"true": 1e-200, "false": 1}, "copy": {"true": 1, "false": 1e-200}}
    for _ in range(3):
        agent.observe(run.id, Report(step=1, likelihoods=likelihoods))
    agent.observe(run.id, Report(step=1, likelihoods={"cause": likelihoods["cause"]}))
    decision = agent.observe(run.id, Report(step=1, done={}))
    for step in range(2, min(horizon, 40)):
        decision = agent.observe(run.id, Report(step=step, done={}))
    assert math.log(decision.belief["cause"]["true"]) == approx(math.log(3e-200))
