"""`solve` chooses a method, and reports the value of the policy that it saves."""

import json
from math import hypot
from statistics import fmean
from threading import Event

import pytest

from stratagem.agent import InvalidInput, Mission, Report, Settings, parse_mission
from stratagem.agent.policy.methods import set_up
from stratagem.agent.policy.methods.decision_list import DecisionListPolicy
from stratagem.agent.policy.methods.value_function import ValueFunctionPolicy
from stratagem.agent.tabular.limits import WorkMeter
from stratagem.simulations import example, simulate
from tests.support import expectimax_oracle
from tests.support.lookahead_missions import SENSING, WAITING, generate_observable_mission
from tests.support.policy_missions import (
    CONSTRAINED,
    FOLLOWING,
    MACHINE,
    ONGOING_KEYS,
    SOLVING,
    compute_machine_value,
    solve_by_competing_method,
    solve_by_decision_list,
)
from tests.support.tabular_missions import force_tabular_engine

MAX_Z_SCORE = 4
# Seven uncertain probabilities need more nodes than the largest quadrature rule has, so the tree samples them.
MANY_PRIORS = {
    "horizon": 4,
    "objective": "sum",
    "cost_weight": 1,
    "actions": {"shelter": {"cost": 0.3}},
    "events": {f"cause_{index}": {"p": {"beta": [0.5, 5]}, "seen": "never"} for index in range(7)},
    "effects": {
        "harm": {"rules": [*({"if": {f"cause_{index}": True}, "p": 1} for index in range(7)), {"p": 0}]},
        "safe": {"rules": [{"if": {"harm": True, "shelter": False}, "p": 0}, {"p": 1}]},
    },
    "goals": [{"node": "safe", "at": "1..4"}],
}
SCHEDULED = MACHINE | {
    "cost_weight": 1,
    "actions": {
        "repair": {},
        "advertise": {"schedules": {"light": {"at": [1, 3], "cost": 1}, "heavy": {"at": [1, 2, 4], "cost": 2}}},
    },
    "rewards": MACHINE["rewards"] | {"sales": "2 * advertise"},
}


def assert_run_earns_value(agent, mission, solution, episode_count):
    simulation = simulate(agent, mission, episode_count, settings=FOLLOWING, policy_file=solution.policy_file)
    margin = MAX_Z_SCORE * hypot(simulation.stderr, solution.value.stderr) + sum(map(abs, simulation.truncation_bounds))
    assert simulation.mean == pytest.approx(solution.value.mean, abs=margin + 1e-9)


def test_dynamic_programming_matches_backward_induction(any_agent):
    solution = any_agent.solve(Mission.parse(MACHINE), SOLVING)
    assert [solution.value.mean, solution.upper_bound] == pytest.approx([compute_machine_value(4)] * 2)


def test_ongoing_value_covers_all_steps(agent):
    solution = agent.solve(Mission.parse(MACHINE | ONGOING_KEYS), SOLVING)
    assert solution.value.mean == pytest.approx(compute_machine_value(200, 0.8))


def test_tabular_engine_solves_and_follows(agent, monkeypatch):
    force_tabular_engine(monkeypatch)
    mission = Mission.parse(MACHINE | {"name": "tabular"})
    run = agent.start_run(mission, FOLLOWING, policy_file=agent.solve(mission, SOLVING).policy_file)
    decision = agent.observe(run.id, Report(step=1, observed={"broken": "true"}, done={}))
    assert (decision.act, decision.policy_source) == ({"repair": "true"}, "saved")


def test_policy_reacts_to_the_early_observation_of_step_1(agent):
    solution = agent.solve(parse_mission(WAITING), SOLVING)
    assert solution.value.mean == pytest.approx(0.6 * 1.05 + 0.4 * (1 - 0.4**2))


def test_policy_pays_for_information(agent):
    assert agent.solve(parse_mission(SENSING.replace("COST", "0.1")), SOLVING).value.mean == pytest.approx(0.8)


@pytest.mark.parametrize("seed", [0, *range(12, 20)])
def test_value_matches_expectimax(agent, seed):
    document = generate_observable_mission(seed)
    if document["events"]["wind"]["seen"] == "before":  # The oracle observes nothing before step 1.
        document["events"]["wind"]["seen"] = "after"
    optimum = max(expectimax_oracle.compute_first_action_values(document).values())
    assert agent.solve(Mission.parse(document), SOLVING).value.mean == pytest.approx(optimum, abs=1e-7)


def test_chance_constraint_gives_the_best_feasible_plan(agent):
    solution = agent.solve(Mission.parse(CONSTRAINED), SOLVING)
    assert (solution.method, solution.value.mean, solution.upper_bound) == ("open-loop", pytest.approx(1.8), None)


def test_unsatisfiable_constraint_is_reported(agent):
    mission = Mission.parse(CONSTRAINED | {"constraints": [{"node": "harm", "at": 3, "min": 0.9}]})
    assert agent.solve(mission, SOLVING).violated == ["constraints[0]"]


def test_decision_list_finds_the_optimal_rule():
    value = solve_by_decision_list(Mission.parse(MACHINE)).value
    assert value.mean == pytest.approx(compute_machine_value(4), abs=MAX_Z_SCORE * value.stderr)


@pytest.mark.slow
def test_ongoing_decision_list_has_the_infinite_horizon_value():
    solution = solve_by_decision_list(Mission.parse(MACHINE | ONGOING_KEYS | {"window": 1}))
    margin = MAX_Z_SCORE * solution.value.stderr + solution.truncation_bounds[1]
    assert solution.value.mean == pytest.approx(compute_machine_value(200, 0.8), abs=margin)


def test_continuing_with_a_tiny_budget_keeps_the_value():
    mission = Mission.parse(MACHINE)
    first = solve_by_decision_list(mission)
    second = solve_by_decision_list(mission, Settings(evaluations=1, seed=1), policy_file=first.policy_file)
    assert json.loads(second.policy_file)["parameters"] == json.loads(first.policy_file)["parameters"]


def test_continuing_may_change_to_a_better_method(agent):
    mission = Mission.parse(MACHINE)
    weak_solution = solve_by_decision_list(mission, Settings(evaluations=1))
    solution = agent.solve(mission, SOLVING, policy_file=weak_solution.policy_file)
    assert solution.value.mean == pytest.approx(compute_machine_value(4))


@pytest.mark.parametrize(("offset", "is_kept"), [(0.5, True), (-5, False)])
def test_continuing_keeps_the_stored_bound_unless_the_value_exceeds_it(offset, is_kept):
    mission = Mission.parse(MACHINE)
    stored_bound = compute_machine_value(4) + offset
    document = json.loads(solve_by_decision_list(mission).policy_file) | {"upper_bound": stored_bound}
    solution = solve_by_decision_list(mission, policy_file=json.dumps(document).encode())
    assert solution.upper_bound == (stored_bound if is_kept else None)


def test_policy_file_has_the_upper_bound(machine):
    assert json.loads(machine.policy_file)["upper_bound"] == pytest.approx(compute_machine_value(4))


@pytest.mark.slow
@pytest.mark.parametrize("policy_type", [DecisionListPolicy, ValueFunctionPolicy])
def test_standard_error_under_a_prior_matches_the_actual_error(policy_type):
    document = {
        "horizon": 4,
        "actions": {"shelter": {}},
        "events": {"storm": {"p": {"beta": [4, 4]}}},
        "rewards": {"damage": "-10 * storm", "rent": "-shelter"},
    }
    values = [
        solve_by_competing_method(policy_type, Mission.parse(document), Settings(evaluations=400, seed=seed)).value
        for seed in range(12)
    ]
    assert 0.2 < fmean(((value.mean + 20) / value.stderr) ** 2 for value in values) < 5


def test_stop_request_ends_the_enumeration_of_states(agent, monkeypatch):
    monkeypatch.setattr(set_up, "_MIN_SET_UP_SECONDS", 0)
    stop_event = Event()
    stop_event.set()
    solution = agent.solve(Mission.parse(MACHINE | {"name": "stopped"}), SOLVING, stop_event)
    assert solution.method != "dynamic-programming"


@pytest.mark.slow
def test_evaluation_limit_gives_the_same_file():
    mission = Mission.parse(MACHINE)
    assert solve_by_decision_list(mission).policy_file == solve_by_decision_list(mission).policy_file


@pytest.mark.slow
def test_stop_request_returns_a_usable_policy(agent):
    mission = example("depot")
    stop_event = Event()
    solution = agent.solve(mission, Settings(seconds=3600), stop_event, on_progress=lambda _: stop_event.set())
    assert agent.start_run(mission, FOLLOWING, policy_file=solution.policy_file).decision.policy_source == "saved"


@pytest.mark.parametrize("rules", [0, 65, 1.5])
def test_invalid_rule_count_is_rejected(any_agent, rules):
    with pytest.raises(InvalidInput, match="rules: must be an integer from 1 to 64"):
        any_agent.solve(Mission.parse(MACHINE), SOLVING, rules=rules)


@pytest.mark.slow
def test_sampled_tree_reports_the_value_of_new_episodes(agent):
    mission = Mission.parse(MANY_PRIORS)
    solution = agent.solve(mission, SOLVING)
    assert (solution.method, solution.upper_bound, solution.episodes > 0) == ("belief-tree", None, True)
    assert_run_earns_value(agent, mission, solution, 40)


@pytest.mark.slow
@pytest.mark.parametrize("document", [MACHINE, SCHEDULED, MACHINE | ONGOING_KEYS | {"discount": 0.6}])
def test_run_earns_the_value_of_a_decision_list(agent, document):
    mission = Mission.parse(document)
    assert_run_earns_value(agent, mission, solve_by_decision_list(mission), 40)


@pytest.mark.slow
@pytest.mark.parametrize("text", [WAITING, SENSING.replace("COST", "0.1")])
def test_run_earns_the_value_of_a_policy_graph(agent, text):
    mission = parse_mission(text)
    assert_run_earns_value(agent, mission, agent.solve(mission, SOLVING), 100)


@pytest.mark.slow
def test_flattening_gives_up_early_at_a_costly_state(agent, monkeypatch):
    checked_works = []
    check_work = WorkMeter.check_work

    def record_work(meter, work):
        check_work(meter, work)
        checked_works.append(work)

    monkeypatch.setattr(WorkMeter, "check_work", record_work)
    mission = example("maintenance").model_copy(update={"name": "without a cached refusal"})
    agent.solve(mission, Settings(evaluations=10))
    assert 0 < max(checked_works) < 5_000_000
