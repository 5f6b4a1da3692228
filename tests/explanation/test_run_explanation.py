"""`explain_run` gives each candidate action's expected value, as expectimax and matrix computations do."""

from functools import cache
from itertools import compress, count
from threading import Event

import numpy as np
import pytest
from pytest import approx

from stratagem.agent import Cancelled, LocalAgent, Mission, NotFound, Settings
from stratagem.agent.execution.planners.belief_tree import BeliefTreePlanner
from stratagem.agent.execution.planners.rollout import RolloutPlanner
from stratagem.agent.model.lowering.compiler import compile_mission
from stratagem.agent.model.relevance import find_inert_actions
from stratagem.agent.storage import MemoryStore
from tests.support.expectimax_oracle import compute_first_action_values
from tests.support.lookahead_missions import generate_observable_mission
from tests.support.runs import RunDriver

# A machine breaks with probability 0.3 in each step, and earns 4 in each step that it works.
MACHINE = """
horizon: 6
discount: 0.9
cost_weight: 1
actions: {repair: {cost: 2}, inspect: {cost: 0.2}}
effects:
  broken:
    seen: {when: {inspect: true}}
    rules: [{if: {repair: true}, p: 0}, {if: {prev.broken: true}, p: 1}, {p: 0.3}]
rewards: {output: "0 if broken else 4"}
"""
TRIANGLE = """
horizon: 2
cost_weight: 1
objective: sum
resources: {crews: 1}
actions: {dig: {cost: 1, uses: {crews: 1}}, pump: {cost: 1, uses: {crews: 1}}}
effects:
  dry: {rules: [{if: {pump: true}, p: 0.9}, {p: 0}]}
  deep: {rules: [{if: {dig: true}, p: 0.5}, {p: 0}]}
goals: [{node: dry, at: 1..2, weight: 3}, {node: deep, at: 1..2, weight: 10}]
"""
FIELD_COUNT = 10
SEED_SPACING = 100


class PlannerWithoutValuer(BeliefTreePlanner):
    """A custom planner that does not supply the values of other actions."""

    def select_action(self, planner_input, budget, warm_start):
        return super().select_action(planner_input, budget, warm_start)._replace(action_valuer=None)


def explain_first_step(mission, planner=None, **settings):
    """Return the first decision of a run, and its explanation."""
    agent = LocalAgent(planner=planner)
    run = RunDriver(agent, mission, **{"evaluations": 5000, "cores": 1} | settings)
    return run.first_decision, agent.explain_run(run.id)


def index_values(explanation):
    return {frozenset(candidate.act.items()): candidate.value for candidate in explanation.candidates}


def get_advised(explanation):
    (advised,) = (candidate for candidate in explanation.candidates if candidate.is_advised)
    return advised


def build_fields_mission():
    """Return a mission with 2**FIELD_COUNT joint actions, in which sowing field `index` gains `index - 4.5`."""
    indices = range(FIELD_COUNT)
    return {
        "horizon": 2,
        "objective": "sum",
        "cost_weight": 1,
        "actions": {f"sow{index}": {"cost": 5.5, "at": [1]} for index in indices},
        "effects": {
            f"crop{index}": {"rules": [{"if": {f"sow{index}": True}, "p": 0.5}, {"p": 0}]} for index in indices
        },
        "goals": [{"node": f"crop{index}", "at": 1, "weight": 2 * (index + 1)} for index in indices],
    }


@cache
def compute_oracle_values(seed):
    """Return a random mission without schedules, and the optimal value of each first action."""
    missions = map(generate_observable_mission, count(SEED_SPACING * seed))
    # The planners commit to a schedule at its start, and expectimax does not.
    mission = next(item for item in missions if not any("schedules" in action for action in item["actions"].values()))
    model = compile_mission(Mission.parse(mission))
    inert_names = set(compress(model.actions.names, find_inert_actions(model)))
    values = compute_first_action_values(mission)
    return mission, {
        frozenset(action): value for action, value in values.items() if inert_names.isdisjoint(dict(action))
    }


@pytest.mark.parametrize("seed", range(11, 20))
@pytest.mark.parametrize("planner", [None, PlannerWithoutValuer()], ids=["default", "custom"])
def test_values_match_expectimax(seed, planner):
    mission, expected_values = compute_oracle_values(seed)
    decision, explanation = explain_first_step(mission, planner)
    if not decision.lost_goals:
        assert index_values(explanation) == approx(expected_values, abs=1e-9)


@pytest.mark.parametrize("seed", range(11, 20))
def test_rollout_values_do_not_exceed_expectimax(seed):
    mission, optimal_values = compute_oracle_values(seed)
    decision, explanation = explain_first_step(mission, RolloutPlanner())
    for candidate in [] if decision.lost_goals else explanation.candidates:
        assert candidate.value <= optimal_values[frozenset(candidate.act.items())] + 5 * candidate.stderr + 1e-9


@pytest.mark.parametrize("planner", [RolloutPlanner(), None], ids=["rollouts", "default"])
def test_values_follow_resource_limit(planner):
    _, explanation = explain_first_step(TRIANGLE, planner)
    assert [(candidate.act, candidate.value) for candidate in explanation.candidates] == [
        ({"dig": "true"}, approx(8, abs=0.2)),
        ({"pump": "true"}, approx(5.7, abs=0.2)),
        ({}, approx(4, abs=0.2)),
    ]


def test_open_loop_feedback_gives_best_plan_after_each_action():
    _, explanation = explain_first_step(TRIANGLE, policy="open-loop-feedback")
    values = [candidate.value for candidate in explanation.candidates]
    assert (explanation.method, values) == ("open-loop", approx([8, 5.7, 4]))


def test_chance_constraint_marks_violating_actions():
    _, explanation = explain_first_step(TRIANGLE + "constraints: [{node: dry, at: 1, min: 0.5}]")
    assert [candidate.act for candidate in explanation.candidates if not candidate.violated] == [{"pump": "true"}]


def test_forbidden_action_is_not_listed():
    agent = LocalAgent()
    run = RunDriver(agent, TRIANGLE, evaluations=500)
    run.send_amendment(forbid={"step": 1, "act": {"dig": True}})
    assert [candidate.act for candidate in agent.explain_run(run.id).candidates] == [{"pump": "true"}, {}]


def test_jointly_illegal_action_is_not_listed():
    _, explanation = explain_first_step(
        TRIANGLE.replace("{crews: 1}\n", "{crews: 2}\nlegal: ['not (dig and pump)']\n", 1)
    )
    assert [candidate.act for candidate in explanation.candidates] == [{"dig": "true"}, {"pump": "true"}, {}]


@pytest.mark.parametrize("planner", [None, BeliefTreePlanner()], ids=["dynamic-programming", "tree"])
def test_advised_value_of_later_step_is_lookahead_value(planner):
    agent = LocalAgent(planner=planner)
    run = RunDriver(agent, MACHINE, evaluations=2000)
    run.send_report(1, done={"inspect": True}, observed={"broken": False})
    decision = run.send_report(2, done={})
    advised = get_advised(agent.explain_run(run.id))
    assert (advised.act, advised.value) == (decision.act, approx(decision.lookahead.value))


def test_dynamic_programming_agrees_with_belief_tree():
    _, flat_explanation = explain_first_step(MACHINE)
    _, tree_explanation = explain_first_step(MACHINE, BeliefTreePlanner())
    assert index_values(flat_explanation) == approx(index_values(tree_explanation))


def test_takeover_gives_same_values():
    store = MemoryStore()
    run = RunDriver(LocalAgent(store), MACHINE, evaluations=2000)
    run.send_report(1, done={})
    assert index_values(LocalAgent(store).explain_run(run.id)) == approx(index_values(run.agent.explain_run(run.id)))


def test_explanation_leaves_run_unchanged():
    run = RunDriver(LocalAgent(), TRIANGLE, evaluations=500)
    stored_run = run.get_run()
    run.agent.explain_run(run.id)
    assert run.get_run() == stored_run


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{"policy": "open-loop-feedback"}, {"planner": RolloutPlanner()}])
def test_large_action_space_lists_no_op_and_best_neighbors(settings):
    _, explanation = explain_first_step(build_fields_mission(), **settings)
    assert not explanation.is_complete
    assert {} in [candidate.act for candidate in explanation.candidates]
    assert [candidate.gain for candidate in explanation.candidates[:3]] == approx([0, -0.5, -0.5], abs=0.15)


@pytest.mark.slow
def test_tabular_values_match_backward_induction():
    level_count = 300
    horizon = 4
    mission = f"""
    horizon: {horizon}
    actions: {{push: {{range: [0, 2]}}}}
    effects:
      level:
        range: [0, {level_count - 1}]
        value: min(prev.level + push * bernoulli(0.5), {level_count - 1})
    rewards: {{gain: "level - 0.4 * push * push"}}
    """
    levels = np.arange(level_count)
    values = np.zeros(level_count)
    for _ in range(horizon):
        totals = levels + values
        action_values = [
            (totals + totals[(levels + push).clip(max=levels[-1])]) / 2 - 0.4 * push**2 for push in range(3)
        ]
        values = np.max(action_values, axis=0)
    _, explanation = explain_first_step(mission)
    value_by_push = {int(candidate.act.get("push", 0)): candidate.value for candidate in explanation.candidates}
    assert value_by_push == approx({push: action_values[push][0] for push in range(3)})


def test_ended_run_has_no_candidates():
    run = RunDriver(LocalAgent(), TRIANGLE, evaluations=100)
    run.send_report(1, done={})
    run.send_report(2, done={})
    explanation = run.agent.explain_run(run.id)
    assert (explanation.step, explanation.candidates) == (None, [])


def test_unknown_run_is_not_found():
    with pytest.raises(NotFound):
        LocalAgent().explain_run("none")


def test_cancelled_explanation_raises():
    run = RunDriver(LocalAgent(), TRIANGLE, evaluations=100)
    cancel = Event()
    cancel.set()
    with pytest.raises(Cancelled):
        run.agent.explain_run(run.id, Settings(), cancel)
