"""A run's risk budget is charged for each change of plan, and survives corrections, amendments and restarts."""

import json

import pytest
from pytest import approx

from stratagem.agent import Amendment, LocalAgent, Mission, Report, Settings
from stratagem.agent.storage import LogEntry, MemoryStore
from stratagem.formatting.runs import build_outlook_rows

POLICIES = ["replan", "open-loop-feedback"]
RUSH = {"rush": "true"}
RUSH_MISSION = {
    "horizon": 6,
    "actions": {"rush": {}},
    "effects": {
        "crashed": {"rules": [{"if": {"prev.crashed": True}, "p": 1}, {"if": {"rush": True}, "p": 0.05}, {"p": 0}]},
        "early": {"rules": [{"if": {"rush": True}, "p": {"by_step": [1, 0.98, 0.96, 0.94, 0.92, 0.9]}}, {"p": 0}]},
    },
    "objective": "sum",
    "goals": [{"node": "early", "at": "1..6"}],
    "constraints": [{"node": "crashed", "max": 0.1}],
}
TWO_RUSHES = 1 - 0.95**2  # The probability of a crash in two rushed steps.


def start_rush_run(agent, mission=RUSH_MISSION, **settings):
    return agent.start_run(Mission.parse(mission), Settings(**{"evaluations": 300, "cores": 1} | settings))


def report_step(agent, run, step, done, crashed=False, **fields):
    return agent.observe(run.id, Report(step=step, observed={"crashed": crashed}, done=done, **fields))


def spend_budget(agent, run):
    report_step(agent, run, 1, RUSH)
    return report_step(agent, run, 2, RUSH)


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize(
    "settings", [{}, pytest.param({"method": "sampled"}, marks=pytest.mark.slow), {"evaluations": 2}, {"seconds": 1e-4}]
)
def test_run_stays_within_budget_at_any_compute_limit(agent, policy, settings):
    run = start_rush_run(agent, policy=policy, **settings)
    decision = run.decision
    rush_count = 0
    while decision.step:
        rush_count += bool(decision.act)
        decision = report_step(agent, run, decision.step, decision.act)
        assert decision.violated == []
    assert rush_count <= 2
    if not settings:
        assert rush_count == 2


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("method", ["auto", "sampled"])
def test_rare_risk_is_budgeted(agent, policy, method):
    crash_rules = [{"if": {"prev.crashed": True}, "p": 1}, {"if": {"rush": True}, "p": 4e-8}, {"p": 0}]
    mission = RUSH_MISSION | {
        "effects": RUSH_MISSION["effects"] | {"crashed": {"rules": crash_rules}},
        "constraints": [{"node": "crashed", "max": 1e-7}],
    }
    run = start_rush_run(agent, mission, policy=policy, method=method, evaluations=70)
    decision = spend_budget(agent, run)
    assert (decision.plan.steps.count(RUSH), decision.violated) == (2, [])
    assert report_step(agent, run, 3, RUSH).violated == ["constraints[0]"]


def test_decision_shows_remaining_budget(any_agent):
    run = start_rush_run(any_agent)
    decision = report_step(any_agent, run, 1, RUSH)
    (budget,) = decision.risk_budgets
    assert (budget.node, budget.at, budget.min, budget.stderr, budget.occurred) == ("crashed", 6, 0, 0, False)
    assert (budget.p, budget.allocated) == approx((0.05, TWO_RUSHES))
    assert (budget.max, budget.slack) == approx((0.15 - TWO_RUSHES, 0.1 - TWO_RUSHES))
    assert ["risk budget", "crashed is true at step 6: p = 0.05, allowed 0 to 0.0525"] in build_outlook_rows(decision)


@pytest.mark.parametrize("policy", POLICIES)
def test_adverse_outcome_is_reported_without_a_charge(agent, policy):
    run = start_rush_run(agent, policy=policy)
    decision = report_step(agent, run, 1, RUSH, crashed=True)
    assert (decision.violated, decision.plan.violated) == (["constraints[0]"], [])
    assert decision.risk_budgets[0].occurred
    assert "has occurred" in decision.reason
    assert decision.plan.steps == [RUSH] * 6


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("is_outcome_reported_first", [False, True])
def test_deviation_is_charged_whatever_its_outcome(agent, policy, is_outcome_reported_first):
    run = start_rush_run(agent, policy=policy)
    spend_budget(agent, run)
    if is_outcome_reported_first:
        assert agent.observe(run.id, Report(step=3, observed={"crashed": False})).act == {}
    decision = report_step(agent, run, 3, RUSH)
    assert decision.risk_budgets[0].allocated == approx(TWO_RUSHES + 0.05)
    assert decision.violated == decision.plan.violated == ["constraints[0]"]
    assert decision.plan.steps[3:] == [{}] * 3


def test_skipped_risk_is_refunded(agent):
    run = start_rush_run(agent)
    decision = report_step(agent, run, 1, {})
    assert decision.plan.steps == [{}, RUSH, RUSH, {}, {}, {}]
    assert decision.risk_budgets[0].allocated == approx(TWO_RUSHES)


def test_what_if_does_not_spend_budget(agent):
    run = start_rush_run(agent)
    spend_budget(agent, run)
    assert report_step(agent, run, 3, RUSH, what_if=True).violated == ["constraints[0]"]
    assert report_step(agent, run, 3, {}).risk_budgets[0].allocated == approx(TWO_RUSHES)


def test_corrected_action_is_charged(agent):
    run = start_rush_run(agent)
    spend_budget(agent, run)
    report_step(agent, run, 3, {})
    decision = agent.observe(run.id, Report(step=3, done=RUSH, correct=True))
    assert decision.risk_budgets[0].allocated == approx(TWO_RUSHES + 0.05)


def test_correction_charges_risk_taken_on_wrong_report(agent):
    run = start_rush_run(agent)
    report_step(agent, run, 1, RUSH, crashed=True)
    for step in (2, 3, 4):
        agent.observe(run.id, Report(step=step, done=RUSH))
    decision = agent.observe(run.id, Report(step=1, observed={"crashed": False}, correct=True))
    assert decision.risk_budgets[0].allocated == approx(TWO_RUSHES - 0.05 + 1 - 0.95**3)
    assert (decision.violated, decision.act) == (["constraints[0]"], {})


@pytest.mark.parametrize(
    ("amendment", "allocated", "violated"),
    [
        ({"set": {"constraints[0].max": 0.16}}, TWO_RUSHES + 0.05, []),
        ({"set": {"constraints[0].max": 0.05}}, TWO_RUSHES, ["constraints[0]"]),
        ({"set": {"horizon": 7}}, TWO_RUSHES, []),
        ({"set": {"constraints": [{"node": "crashed", "is": False, "min": 0.9}]}}, 1 - TWO_RUSHES, []),
        ({"set": {"goals[0].weight": 2}}, TWO_RUSHES, []),
        ({"pin": {"step": 4, "act": RUSH}}, TWO_RUSHES + 0.05, ["constraints[0]"]),
    ],
)
def test_amendment_keeps_spent_risk(agent, amendment, allocated, violated):
    run = start_rush_run(agent)
    spend_budget(agent, run)
    decision = agent.amend_run(run.id, Amendment.parse(amendment))
    assert decision.risk_budgets[0].allocated == approx(allocated)
    assert decision.violated == violated


def test_amended_probability_is_charged(agent):
    run = start_rush_run(agent)
    decision = agent.amend_run(run.id, Amendment(set={"effects.crashed.rules[1].p": 0.08}))
    assert decision.plan.steps.count(RUSH) == 1
    assert decision.risk_budgets[0].allocated == approx(0.08)


def test_restart_keeps_budget():
    store = MemoryStore()
    run = start_rush_run(LocalAgent(store))
    report_step(LocalAgent(store), run, 1, RUSH)
    decision = report_step(LocalAgent(store), run, 2, RUSH)
    assert (decision.act, decision.risk_budgets[0].allocated) == ({}, approx(TWO_RUSHES))


def test_log_without_budgets_allocates_from_its_next_decision():
    store = MemoryStore()
    run = start_rush_run(LocalAgent(store))
    logs = store.get_collection("runs")
    old_entries = []
    for entry in logs.read_entries(run.id):
        body = json.loads(entry.body)
        body.pop("risk_budgets", None)
        old_entries.append(LogEntry(entry.kind, json.dumps(body)))
    logs.append("old", logs.get_version("old"), old_entries)

    agent = LocalAgent(store)
    decision = report_step(agent, agent.get_run("old"), 1, RUSH)
    assert decision.violated == []
    assert decision.risk_budgets[0].allocated == approx(decision.risk_budgets[0].p)
