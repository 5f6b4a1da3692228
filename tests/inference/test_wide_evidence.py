"""Evidence that is too wide for exact elimination: estimates are within their errors, and rejections rest on proofs."""

import random
from itertools import combinations, product

import numpy as np
import pytest
from pytest import approx

from stratagem.agent import Amendment, ImpossibleObservation, Infeasible, Mission, Question, Settings, parse_mission
from stratagem.agent.inference.belief.history import History
from stratagem.agent.inference.belief.projection_error import MAX_ERROR
from stratagem.agent.inference.engine import InferenceEngine
from stratagem.agent.inference.exact.schedule_selection import build_mini_bucket_schedule
from stratagem.agent.inference.fidelity import Fidelity
from stratagem.agent.inference.graph import OPEN
from stratagem.agent.inference.pruning import prune_network
from stratagem.agent.inference.query import build_objective_query
from stratagem.agent.inference.sampling import backward_sampling, monte_carlo
from stratagem.agent.inference.satisfiability import prove_impossible
from stratagem.agent.model.lowering.compiler import compile_mission
from stratagem.agent.network_query import compile_network
from stratagem.agent.runtime.lru_cache import WeightedLruCache
from tests.support.filter_driver import MINIMAL_SEARCH, FilterRunDriver
from tests.support.joint_distribution_oracle import enumerate_posterior, generate_network, sum_marginal
from tests.support.wide_evidence import (
    build_count_case,
    sample_agreement_case,
    sample_count_case,
    sample_diagnosis_case,
    sample_parity_case,
)

SHORT_LIMIT = Settings(seconds=0.1, evaluations=20)
CASE_SAMPLERS = [sample_count_case, sample_agreement_case, sample_diagnosis_case, sample_parity_case]


@pytest.fixture(scope="module")
def count_case():
    return build_count_case([2, 2, 3, 1, 2, 0, 2, 1, 2], [3, 1, 2, 1, 1, 1, 2, 0, 4])


@pytest.fixture
def tiny_mini_buckets(monkeypatch):
    """Make small networks use sequential Monte Carlo, so that enumeration can check it."""

    def iterate_schedules(graph, node_count, max_multiplications):
        yield build_mini_bucket_schedule(graph, np.zeros(len(graph.state_count), np.int64), node_count, 2)

    monkeypatch.setattr(backward_sampling, "iterate_evidence_schedules", iterate_schedules)
    monkeypatch.setattr(backward_sampling, "_selections", WeightedLruCache(2**20))


def sample_evidence(seed):
    """Return a random network with many zeros, and random states for half of its nodes."""
    rng = random.Random(seed)
    network = generate_network(seed, 8, zero_fraction=0.4)
    return network, {name: rng.choice(network.variables[name].states) for name in list(network.variables)[4:]}


def compute_z_score(agent, case, settings):
    value = agent.evaluate(Mission.parse(case.mission | {"observed": case.observed}), [{}], settings).value
    return (value.mean - case.expected) / (value.stderr + 1e-9)


def build_pigeonhole_mission(pigeon_count, hole_count, horizon=1):
    """Return hidden pigeons, with a sensor for each pair that is true if the two are in different holes."""
    holes = [f"hole_{index}" for index in range(hole_count)]
    pigeon = {"states": holes, "p": dict.fromkeys(holes, 1 / hole_count), "seen": "never"}
    table = [float(first != second) for first in holes for second in holes]
    sensors = {
        f"apart_{first}_{second}": {"parents": [f"pigeon_{first}", f"pigeon_{second}"], "table": table}
        for first, second in combinations(range(pigeon_count), 2)
    }
    pigeons = {f"pigeon_{index}": pigeon for index in range(pigeon_count)}
    goals = [{"node": "pigeon_0", "is": "hole_0", "at": 1}]
    return Mission.parse({"horizon": horizon, "events": pigeons, "effects": sensors, "goals": goals})


def test_count_oracle_matches_reference_value(count_case):
    assert 1 - count_case.expected == approx(0.5952, abs=5e-5)


def test_run_estimates_entry_from_row_and_column_counts(agent, count_case):
    run = FilterRunDriver(agent, Mission.parse(count_case.mission | {"horizon": 2}))

    decision = run.send_report(1, observed=count_case.observed, done={})

    assert decision.belief_method != "exact"
    assert max(decision.plan.value.stderr, decision.belief_stderr) < 0.05
    assert decision.plan.value.mean == approx(count_case.expected, abs=4 * decision.plan.value.stderr)
    assert decision.belief[count_case.target]["true"] == approx(count_case.expected, abs=4 * decision.belief_stderr)


@pytest.mark.slow
def test_possible_counts_of_large_square_are_accepted(agent):
    row_counts = [3, 3, 2, 2, 1, 2, 2, 1, 2, 2, 4, 4]
    column_counts = [4, 1, 2, 2, 3, 2, 2, 3, 4, 1, 0, 4]
    case = build_count_case(row_counts, column_counts, has_oracle=False)
    run = FilterRunDriver(agent, Mission.parse(case.mission), SHORT_LIMIT)

    run.send_report(1, observed=case.observed)
    decision = run.send_report(1, done={})

    assert decision.step is None
    assert decision.belief["col_10"]["none"] == 1
    assert decision.belief["f_3_10"]["true"] <= decision.belief_stderr


@pytest.mark.parametrize("sample_case", CASE_SAMPLERS)
def test_estimate_is_within_four_errors(agent, sample_case):
    assert abs(compute_z_score(agent, sample_case(0), SHORT_LIMIT)) <= 4


@pytest.mark.slow
@pytest.mark.parametrize("sample_case", CASE_SAMPLERS)
def test_estimates_are_calibrated(agent, sample_case):
    z_scores = [compute_z_score(agent, sample_case(seed), Settings(seconds=0.1, seed=seed)) for seed in range(25)]

    assert np.abs(z_scores).max() <= 4


@pytest.mark.usefixtures("tiny_mini_buckets")
@pytest.mark.parametrize("seed", range(30))
def test_mini_bucket_query_matches_enumeration(agent, seed):
    network, given = sample_evidence(seed)
    settings = Settings(method="sampled", seconds=0.005, seed=seed)
    joint = enumerate_posterior(network, given, {})
    if not joint:
        with pytest.raises(ImpossibleObservation):
            agent.query(network, Question(given=given), settings)
        return

    answer = agent.query(network, Question(given=given), settings)

    for name, variable in network.variables.items():
        expected = {state: sum_marginal(joint, **{name: state}) for state in variable.states}
        assert answer.marginals[name] == approx(expected, abs=4 * answer.stderr.get(name, 1e-12))


@pytest.mark.parametrize("seed", range(40))
def test_sat_result_matches_enumeration(seed):
    network, given = sample_evidence(seed)
    model = compile_network(network)
    history = History.create_initial(model)
    for name, state_name in given.items():
        node, state = model.parse_observation(name, state_name, ())
        history.observations[1, node] = state

    pruned = prune_network(model, history, history.executed_actions, (), keep_all_evidence=True)

    is_proved_impossible = not pruned.is_consistent or prove_impossible(pruned.graph)
    assert is_proved_impossible == (not enumerate_posterior(network, given, {}))


@pytest.mark.slow
def test_wide_contradiction_is_rejected_until_overridden(agent):
    mission = build_pigeonhole_mission(14, 4)
    observed = dict.fromkeys(mission.effects, "true")
    run = FilterRunDriver(agent, mission, SHORT_LIMIT)

    with pytest.raises(ImpossibleObservation):
        run.send_report(1, observed=observed)
    run.send_report(1, observed=observed, override=True)

    assert run.send_report(1, done={}).step is None


@pytest.fixture(scope="module")
def unprovable_run(agent):
    """A run and its decision after impossible evidence. The pigeonhole formula has no short resolution proof."""
    mission = build_pigeonhole_mission(13, 12, horizon=2)
    run = FilterRunDriver(agent, mission, SHORT_LIMIT)
    return run, run.send_report(1, observed=dict.fromkeys(mission.effects, "true"), done={})


def test_evidence_without_proof_is_accepted_with_maximal_error(unprovable_run):
    _, decision = unprovable_run

    assert decision.belief_method != "exact"
    assert min(decision.belief_stderr, decision.plan.value.stderr) >= MAX_ERROR


def test_run_continues_after_evidence_without_proof(agent, unprovable_run):
    run, _ = unprovable_run

    agent.amend_run(run.run_id, Amendment(set={"horizon": 3}))
    run.send_report(2, done={})

    assert run.send_report(3, done={}).step is None


@pytest.fixture(scope="module")
def inspection_mission(count_case):
    """The count case, in which every count is "none" unless the action `inspect` is taken."""
    idle_rule = {"if": {"inspect": False}, "is": "none"}
    effects = {
        name: effect | {"rules": [idle_rule, *effect["rules"]]}
        for name, effect in count_case.mission["effects"].items()
    }
    changes = {"effects": effects, "actions": {"inspect": {}}, "observed": count_case.observed}
    return Mission.parse(count_case.mission | changes)


def test_search_finds_plan_whose_evidence_is_rare(agent, inspection_mission, count_case):
    plan = agent.plan(inspection_mission, MINIMAL_SEARCH)

    assert plan.steps == [{"inspect": "true"}]
    assert plan.value.mean == approx(count_case.expected, abs=4 * plan.value.stderr)


def test_plan_whose_evidence_is_impossible_is_infeasible(agent, inspection_mission):
    with pytest.raises(Infeasible):
        agent.evaluate(inspection_mission, [{}], SHORT_LIMIT)


@pytest.mark.slow
def test_parameter_is_learned_from_wide_evidence(agent):
    """The counts fix the number of defects at 13 of 81, so the posterior is Beta(1 + 13, 1 + 68)."""
    case = build_count_case([2, 2, 3, 1, 2, 0, 1, 1, 1], [3, 1, 2, 1, 1, 1, 2, 0, 2], has_oracle=False)
    changes = {
        "parameters": {"rate": {"beta": [1, 1]}},
        "events": {name: {"p": "rate", "seen": "never"} for name in [*case.mission["events"], "next"]},
        "observed": case.observed,
        "goals": [{"node": "next"}],
    }

    value = agent.evaluate(Mission.parse(case.mission | changes), [{}], SHORT_LIMIT).value

    assert value.stderr < 0.06
    assert value.mean == approx(14 / 83, abs=4 * value.stderr)


@pytest.mark.usefixtures("tiny_mini_buckets")
@pytest.mark.parametrize("seed", [0, 2, 3, 4, 5, *range(7, 12)])  # Seeds 1 and 6 give impossible evidence.
def test_scenarios_conditioned_on_each_plan_match_exact_inference(monkeypatch, seed):
    monkeypatch.setattr(monte_carlo, "_MIN_ESS", 10**9)  # Likelihood weighting is then never accepted.
    network, given = sample_evidence(seed)
    names = list(network.variables)
    mission = {
        "network": network,
        "actions": {names[0]: {"optional": True}, names[2]: {"optional": True, "as": "evidence"}},
        "observed": {name: given[name] for name in names[-2:]},
        "goals": [{"node": names[1], "is": network.variables[names[1]].states[0]}],
    }
    model = compile_mission(parse_mission(mission))
    open_plan = np.array([[0, 0], [OPEN, OPEN]], np.int16)
    pruned = prune_network(model, History.create_initial(model), open_plan, model.objective.predicate_variables)
    joint_choices = product(*(range(model.network.state_counts[action]) for action in range(2)))
    plan_matrices = np.array([[(0, 0), choices] for choices in joint_choices], np.int16)
    query = build_objective_query(pruned, model.objective, [])

    def evaluate_plans(method):
        evaluator = InferenceEngine(pruned, None).build_evaluator(Fidelity(method, 64), np.random.default_rng(seed))
        return evaluator(query, plan_matrices)

    expected = evaluate_plans("exact")
    actual = evaluate_plans("sampled")

    assert (actual.is_possible == expected.is_possible).all()
    assert (abs(actual.mean - expected.mean) <= 4 * actual.stderr + 1e-3).all()
