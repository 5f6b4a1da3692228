"""A decision's reason, labels and forecasts are accurate."""

import json

import pytest

from stratagem.agent import LocalAgent, Report, parse_mission
from stratagem.agent.execution.planners.rollout import RolloutPlanner
from stratagem.agent.lookahead.rollout import rollout_model
from stratagem.agent.runtime.cancellation import CancellationToken
from stratagem.agent.storage import MemoryStore
from stratagem.formatting.runs import build_outlook_rows
from tests.support.runs import RunDriver, start_run_with_planner

PUMP_MISSION = """
    horizon: 5
    actions: {repair: {cost: 15}, inspect: {cost: 1}}
    effects:
      damage:
        states: [good, worn, failed]
        seen: {when: {inspect: true}, accuracy: 0.9}
        rules:
          - {if: {repair: true}, is: good}
          - {if: {prev.damage: good}, p: {good: 0.8, worn: 0.2}}
          - {if: {prev.damage: worn}, p: {worn: 0.6, failed: 0.4}}
          - {keep: true}
      down: {rules: [{if: {damage: failed}, is: true}, {is: false}]}
    objective: sum
    cost_weight: 1
    goals: [{node: down, at: 1..5, weight: -100}]
"""
# Shelter is optimal once the expected rate of rain exceeds 0.6.
RAIN_MISSION = """
    horizon: 3
    objective: sum
    cost_weight: 1
    parameters: {rate: {beta: [1, 1]}}
    actions: {shelter: {cost: 0.6, at: 3}}
    events: {rain: {p: rate}, hidden: {p: 0.5, seen: never}}
    effects:
      puddle: {rules: [{if: {hidden: true}, p: rate}, {p: rate}]}
      wet: {rules: [{if: {rain: true, shelter: false}, p: 1}, {p: 0}]}
    goals: [{node: wet, weight: -1}]
"""
POLICIES = ["replan", "open-loop-feedback"]


def start_run(agent, mission, evaluations=1100, **settings):
    return RunDriver(agent, mission, evaluations=evaluations, cores=1, **settings)


def get_expected_value(decision):
    return decision.lookahead.value if decision.lookahead else decision.plan.value.mean


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize(
    ("amendment", "is_loss"),
    [
        ({"pin": {"step": 1, "act": {"repair": "true"}}}, True),
        ({"forbid": {"step": 4, "act": {"repair": "true"}}}, True),
        ({"set": {"budget": 0}}, True),
        ({"set": {"actions.repair.cost": 5}}, False),
    ],
)
def test_reason_has_the_sign_of_an_amendments_effect(agent, policy, amendment, is_loss):
    run = start_run(agent, PUMP_MISSION, policy=policy)
    decision = run.send_amendment(**amendment, what_if=True)
    new_value = get_expected_value(decision)
    assert (new_value < get_expected_value(run.first_decision)) == is_loss
    assert ("loses value" if is_loss else "rises by") in decision.reason
    assert f"to {new_value:.4g}" in decision.reason


@pytest.mark.parametrize("delivery", ["single", "split", "restarted"])
def test_stored_forecast_excludes_its_observation(delivery):
    store = MemoryStore()
    run = start_run(LocalAgent(store), RAIN_MISSION, policy="open-loop-feedback")
    if delivery == "split":
        run.send_report(1, observed={"rain": True})
        run.send_amendment(forbid={"step": 3, "act": {"shelter": "true"}})
    elif delivery == "restarted":
        run.agent = LocalAgent(store)
    run.send_report(1, observed={"rain": True}, done={})
    *_, report_entry, _ = store.get_collection("runs").read_entries(run.id)
    ((node, state, _, start_step, observed_count, expected_count),) = json.loads(report_entry.body)["doubts"]
    assert (node, state, start_step, observed_count, expected_count) == ("rain", "true", 1, 1, 0.5)


@pytest.mark.parametrize("node", ["rain", "puddle"])
def test_reason_gives_the_prior_forecast(agent, node):
    run = start_run(agent, RAIN_MISSION, policy="open-loop-feedback")
    assert f"{node} was true (forecast 50%)" in run.send_report(1, observed={node: True}, done={}).reason


@pytest.mark.parametrize("policy", POLICIES)
def test_reason_states_that_a_search_was_truncated(policy):
    mission = parse_mission(PUMP_MISSION)
    service, run = start_run_with_planner(RolloutPlanner(), mission, evaluations=2, cores=1, policy=policy)
    for step in (1, 2, 3):
        report = Report(step=step, observed={"down": step == 3}, done={})
        reason = service.submit_event(run.id, report, CancellationToken()).reason
        assert "evaluation limit stopped the search" in reason
        assert "no other fixed plan" not in reason


def test_reason_names_added_steps_without_goals(agent):
    run = start_run(agent, RAIN_MISSION)
    assert "no goals" not in run.first_decision.reason
    assert "Steps 4..6 have no goals" in run.send_amendment(set={"horizon": 6, "goals[0].at": 3}).reason


@pytest.mark.parametrize(("planner", "value_kind"), [(None, "forecast"), (RolloutPlanner(), "lower_bound")])
def test_lookahead_value_names_its_kind(planner, value_kind):
    _, run = start_run_with_planner(planner, parse_mission(PUMP_MISSION), evaluations=1100, cores=1)
    decision = run.decision
    assert decision.lookahead.value_kind == value_kind
    assert value_kind.replace("_", " ") in dict(build_outlook_rows(decision))["with replanning"]


def test_text_flags_only_an_approximate_belief(agent):
    decision = start_run(agent, RAIN_MISSION).first_decision
    approximate_decision = decision.model_copy(update={"belief_method": "assumed-density", "belief_stderr": 0.02})
    assert "belief" not in dict(build_outlook_rows(decision))
    assert "assumed-density" in dict(build_outlook_rows(approximate_decision))["belief"]


@pytest.mark.parametrize(("horizon", "search", "is_proved"), [(6, "auto", True), (24, "genetic", False)])
def test_lost_goal_without_a_proof_is_marked(agent, horizon, search, is_proved):
    mission = f"""
        horizon: {horizon}
        budget: 1
        actions: {{left: {{cost: 1}}, right: {{cost: 1}}, wait: {{}}}}
        effects:
          west: {{rules: [{{if: {{left: true, wait: true}}, p: 0.9}}, {{keep: true}}]}}
          east: {{rules: [{{if: {{right: true, wait: true}}, p: 0.9}}, {{keep: true}}]}}
        goals: [{{node: west, weight: 2}}, {{node: east}}]
    """
    decision = start_run(agent, mission, evaluations=20_000, policy="open-loop-feedback", search=search).first_decision
    assert [goal.node for goal in decision.lost_goals] == ["east"]
    assert decision.unproved_lost_goals == ([] if is_proved else decision.lost_goals)


def test_run_keeps_its_rollout_model_after_the_cache_evicts_it(monkeypatch):
    run = start_run(LocalAgent(), PUMP_MISSION.replace("cost: 15", "cost: 14"))
    rollout_model.get_rollout_model.cache_clear()
    monkeypatch.setattr(rollout_model, "RolloutModel", None)  # Building one would now raise.
    assert run.send_report(1, done={}).lookahead.value < 0
