"""The contract that every `OnlinePlanner` meets, and the injection of a planner into an agent."""

import numpy as np
import pytest
from pytest import approx

from stratagem.agent import Amendment, LocalAgent, Mission, Settings, parse_mission
from stratagem.agent.execution.planners.belief_tree import BeliefTreePlanner
from stratagem.agent.execution.planners.candidate_plan import CandidatePlan, evaluate_candidate
from stratagem.agent.execution.planners.closed_loop import ClosedLoopPlanner
from stratagem.agent.execution.planners.interface import WarmStart
from stratagem.agent.execution.planners.open_loop import OpenLoopFeedbackPlanner
from stratagem.agent.execution.planners.rollout import RolloutPlanner
from stratagem.simulations import World, example, simulate
from tests.support import enumeration_oracle
from tests.support.lookahead_missions import RETRYING, generate_observable_mission

PLANNERS = [OpenLoopFeedbackPlanner(), BeliefTreePlanner(), RolloutPlanner(), ClosedLoopPlanner()]
SETTINGS = Settings(evaluations=300, cores=1)
CONSTRAINED_RETRYING = RETRYING + "    constraints: [{node: open, at: 1, min: 0.9}]"


@pytest.fixture(params=PLANNERS, ids=lambda planner: type(planner).__name__)
def planner(request):
    return request.param


class NoOpPlanner:
    def select_action(self, planner_input, budget, warm_start):
        belief = planner_input.belief
        candidate = CandidatePlan.from_plan_matrix(belief, belief.history.executed_actions)
        return evaluate_candidate(planner_input, candidate, budget, warm_start)


class ColdStartPlanner:
    """Discards the warm start before each decision of another planner."""

    def __init__(self, planner):
        self._planner = planner

    def select_action(self, planner_input, budget, warm_start):
        return self._planner.select_action(planner_input, budget, WarmStart())


def follow_decisions(agent, mission, settings, seed=0):
    """Return all decisions of a run in a simulated world."""
    world = World(mission, np.random.default_rng(seed))
    run = agent.start_run(mission, settings)
    decisions = [run.decision]
    while not world.is_terminated:
        decisions.append(agent.observe(run.id, world.advance(decisions[-1].act)))
    return decisions


@pytest.mark.parametrize("seed", range(3))
def test_plan_begins_with_action_and_has_its_true_value(planner, seed):
    mission = generate_observable_mission(seed)
    decision = LocalAgent(planner=planner).start_run(Mission.parse(mission), SETTINGS).decision
    steps = decision.plan.steps
    assert steps[0] == decision.act
    if not decision.lost_goals:
        posterior = enumeration_oracle.ExactPosterior(
            mission, steps, enumeration_oracle.list_predicates(mission, "goals")
        )
        expected, _ = posterior.compute_payoff_moments(enumeration_oracle.make_payoff_function(mission, steps))
        assert decision.plan.value.mean == approx(expected, abs=4 * decision.plan.value.stderr + 1e-9)


@pytest.mark.parametrize("seed", range(3))
def test_executed_actions_form_a_feasible_plan(planner, seed):
    mission = generate_observable_mission(seed)
    decisions = follow_decisions(LocalAgent(planner=planner), Mission.parse(mission), SETTINGS, seed)
    assert [decision.act for decision in decisions[:-1]] in list(enumeration_oracle.iterate_feasible_plans(mission))


def test_same_seed_gives_same_decisions(planner):
    def record_decisions():
        decisions = follow_decisions(LocalAgent(planner=planner), parse_mission(RETRYING), SETTINGS)
        return [decision.model_dump(exclude={"seconds": True, "plan": {"seconds"}}) for decision in decisions]

    assert record_decisions() == record_decisions()


def test_empty_warm_start_gives_same_actions(planner):
    mission = parse_mission(RETRYING)
    warm_decisions = follow_decisions(LocalAgent(planner=planner), mission, SETTINGS)
    cold_decisions = follow_decisions(LocalAgent(planner=ColdStartPlanner(planner)), mission, SETTINGS)
    assert [decision.act for decision in cold_decisions] == [decision.act for decision in warm_decisions]


def test_pinned_action_is_selected(planner):
    agent = LocalAgent(planner=planner)
    run = agent.start_run(parse_mission(RETRYING), SETTINGS)
    wasteful_action = {"attempt": "true", "buy": "true"}
    decision = agent.amend_run(run.id, Amendment.parse({"pin": {"step": 1, "act": wasteful_action}}))
    assert decision.act == wasteful_action


def test_chance_constraint_overrides_gain_from_feedback(planner):
    run = LocalAgent(planner=planner).start_run(parse_mission(CONSTRAINED_RETRYING), Settings(evaluations=40_000))
    assert run.decision.act == {"buy": "true"}
    assert run.decision.violated == []


def test_minimal_time_limit_gives_feasible_decisions(planner):
    decisions = follow_decisions(LocalAgent(planner=planner), parse_mission(RETRYING), Settings(seconds=1e-6))
    assert decisions[-1].violated == []


@pytest.mark.parametrize("seconds", [1e-6, 1e-4, 3e-4, 1e-3, 3e-3])
@pytest.mark.parametrize("mission_name", ["rollout", "retrying"])
def test_default_planner_meets_limits_at_any_time_limit(agent, mission_name, seconds):
    if mission_name == "rollout":
        mission = example("rollout")
    else:
        mission = parse_mission(RETRYING.replace("horizon: 3", "horizon: 12"))
    assert follow_decisions(agent, mission, Settings(seconds=seconds))[-1].violated == []


def test_each_planner_reports_its_method():
    runs = [LocalAgent(planner=planner).start_run(parse_mission(RETRYING), SETTINGS) for planner in PLANNERS]
    methods = [run.decision.lookahead and run.decision.lookahead.method for run in runs]
    assert methods == [None, "exact", "rollouts", "exact"]


@pytest.mark.parametrize(("planner", "method"), [(BeliefTreePlanner(), None), (ClosedLoopPlanner(), "rollouts")])
def test_fallback_where_tree_does_not_apply(planner, method):
    lookahead = LocalAgent(planner=planner).start_run(parse_mission(CONSTRAINED_RETRYING), SETTINGS).decision.lookahead
    assert (lookahead and lookahead.method) == method


@pytest.mark.parametrize(("policy", "action"), [("replan", {}), ("open-loop-feedback", {"buy": "true"})])
def test_custom_planner_serves_only_replan_policy(policy, action):
    run = LocalAgent(planner=NoOpPlanner()).start_run(parse_mission(RETRYING), Settings(evaluations=300, policy=policy))
    assert run.decision.act == action


def test_long_simulation_keeps_custom_planner():
    settings = Settings(seconds=5)  # With the default planner, this would start worker processes at once.
    assert simulate(LocalAgent(planner=NoOpPlanner()), parse_mission(RETRYING), 4, settings=settings).mean == 0
