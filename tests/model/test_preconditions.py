"""Actions with `requires`, which are no-ops if their precondition is false."""

import pytest
from pytest import approx

from stratagem.agent import Report, parse_mission
from tests.support.mission_texts import PROMOTION_MISSION

CHAIN_MISSION = """
    horizon: 3
    actions: {dig: {requires: {permit: true}}, pour: {after: dig}, paint: {after: pour}}
    events: {permit: {p: 0.4}}
    objective: sum
    goals: [{node: pour, by: 3}, {node: paint}]
"""


@pytest.mark.parametrize("observed", [{"errors": 0.2}, {"alarm": True}], ids=["observed", "inferred"])
@pytest.mark.parametrize("schedules", ["", "schedules: {daily: {at: 1..3}}, "], ids=["free", "scheduled"])
def test_run_skips_action_only_while_precondition_is_known_false(agent, observed, schedules):
    text = PROMOTION_MISSION.replace("{requires", "{" + schedules + "requires")
    text = text.replace("actions: {", "actions: {ship: {after: promote}, ")
    run = agent.start_run(parse_mission(text))

    decision = agent.observe(run.id, Report(step=1, observed=observed, done={"promote": "true"}))
    assert decision.plan.steps == [{"promote": "true"}, {}, {"promote": "true"}]
    assert decision.violated == []

    decision = agent.observe(run.id, Report(step=2, observed={"errors": "low"}, done={}))
    assert decision.act == {"promote": "true"}
    assert decision.violated == []


def test_successor_is_no_op_until_predecessor_takes_effect(agent):
    assert [goal.p for goal in agent.plan(parse_mission(CHAIN_MISSION)).goals] == approx([1 - 0.6**2, 0.4])


def test_run_retries_failed_predecessor(agent):
    run = agent.start_run(parse_mission(CHAIN_MISSION))
    decision = agent.observe(run.id, Report(step=1, observed={"permit": False}, done={"dig": True}))
    assert decision.act == {"dig": "true"}
    assert decision.plan.value.mean == approx(0.4)
