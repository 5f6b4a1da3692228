"""Durative actions: continuation, aborts, and the timer encoding of long durations."""

import random

import pytest
from pytest import approx

from stratagem.agent import Mission, Report, Settings, parse_mission
from stratagem.agent.model.lowering import timers
from stratagem.agent.model.lowering.compiler import compile_canonical_json, compile_mission
from tests.support.mission_texts import build_fleet_mission

BRIDGE_MISSION = """
    horizon: 6
    resources: {crews: 1, steel: {stock: 2}}
    actions:
      build: {duration: 3, cost: 5, uses: {crews: 1, steel: 1}}
      open: {after: build, max_times: 1}
    effects: {bridge: {rules: [{if: {finished.build: true}, is: true}, {keep: true}]}}
    objective: sum
    cost_weight: 0.01
    goals: [{node: bridge, at: 1..6}, {node: open, by: 6}]
"""
# The bridge stands for 2 steps and opens, and both starts are paid for.
VALUE_AFTER_ABORT = 2 + 1 - 0.01 * (5 + 5)

VALVE_MISSION = """
    horizon: 4
    actions: {valve: {optional: true, duration: 3, max_times: 1, requires: {power: true}}}
    events: {power: {p: 0.8}}
    effects: {valve: {states: [shut, open], rules: [{is: shut}]}}
    objective: sum
    goals: [{node: valve, is: open, at: 1..4}]
"""


@pytest.fixture
def decision_after_abort(any_agent):
    """The decision after `build` starts at step 1 and is aborted at step 2."""
    run = any_agent.start_run(parse_mission(BRIDGE_MISSION))
    assert run.decision.plan.steps[0] == {"build": "true"}
    any_agent.observe(run.id, Report(step=1, done={"build": "true"}))
    return any_agent.observe(run.id, Report(step=2, done={"build": "false"}))


@pytest.fixture
def force_timers(monkeypatch):
    """Encode every duration as a timer."""
    monkeypatch.setattr(timers, "MAX_TOTAL_WINDOW_SIZE", -1)
    monkeypatch.setattr(timers, "MAX_WINDOW_SIZE_PER_STEP", -1)
    compile_canonical_json.cache_clear()
    yield
    compile_canonical_json.cache_clear()


def test_abort_ends_action_without_refunding_stock(decision_after_abort):
    assert decision_after_abort.under_way == {}
    assert decision_after_abort.stock == {"steel": 1}
    assert decision_after_abort.violated == []


def test_abort_releases_crew_for_restart(decision_after_abort):
    expected = [{"build": "true"}, {"build": "false"}, {"build": "true"}, {}, {}, {"open": "true"}]
    assert decision_after_abort.plan.steps == expected


def test_aborted_action_is_paid_and_never_finishes(any_agent, decision_after_abort):
    assert decision_after_abort.plan.value.mean == approx(VALUE_AFTER_ABORT)
    evaluated = any_agent.evaluate(parse_mission(BRIDGE_MISSION), decision_after_abort.plan.steps)
    assert evaluated.value.mean == approx(VALUE_AFTER_ABORT)


@pytest.mark.parametrize("done", [{}, {"build": "true"}], ids=["omitted", "listed"])
def test_action_in_progress_continues_without_restart(agent, done):
    run = agent.start_run(parse_mission(BRIDGE_MISSION))
    agent.observe(run.id, Report(step=1, done={"build": "true"}))
    decision = agent.observe(run.id, Report(step=2, done=done))
    assert dict(decision.under_way["build"]) == {"state": "true", "started": 1, "ends": 3}
    assert decision.act == {}
    assert decision.plan.cost == 5
    assert decision.stock == {"steel": 1}


@pytest.mark.parametrize(
    ("third_step", "expected"),
    [({}, [0.8, 0.8, 0.8, 0]), ({"valve": "idle"}, [0.8, 0.8, 0, 0])],
    ids=["completed", "aborted"],
)
def test_durative_action_sets_effect_while_active(agent, third_step, expected):
    plan = agent.evaluate(parse_mission(VALVE_MISSION), [{"valve": "open"}, {}, third_step, {}])
    assert [goal.p for goal in plan.goals] == approx(expected)


def test_long_duration_compiles_to_few_decision_nodes_per_step():
    model = compile_mission(Mission.parse(build_fleet_mission(10_000, 1, {"duration": 5000})))
    assert model.unrolled_diagram_size < 150 * model.horizon


def test_long_duration_ends_at_its_last_step(agent):
    mission = build_fleet_mission(1000, 5, {"duration": 400})
    mission["goals"] = [{"node": "fix_1", "at": [99, 100, 499, 500]}, {"node": "finished.fix_1", "at": "1..1000"}]
    steps = [{"fix_1": "true"} if step == 100 else {} for step in range(1, 1001)]
    plan = agent.evaluate(Mission.parse(mission), steps)
    assert [goal.at for goal in plan.goals if goal.p] == [100, 499, 499]


@pytest.mark.parametrize("seed", range(25))
def test_timer_matches_simulated_countdown(agent, force_timers, seed):
    rng = random.Random(seed)
    horizon = 80
    durations = {"slow": rng.choice([2, 3, 4, 7, 8, 15, 16, 31, 33, 100]), "fast": rng.randint(1, 9)}
    mission = {
        "horizon": horizon,
        "actions": {"work": {"states": ["idle", *durations], "duration": durations}},
        "objective": "sum",
        "goals": [{"node": "finished.work", "at": f"1..{horizon}"}],
    }
    steps = [{"work": rng.choice(["idle", *durations])} if rng.random() < 0.07 else {} for _ in range(horizon)]
    expected = []
    remaining_steps = 0
    for step in steps:
        remaining_steps = durations.get(step["work"], 0) if step else remaining_steps - 1
        expected.append(float(remaining_steps == 1))
    assert [goal.p for goal in agent.evaluate(Mission.parse(mission), steps).goals] == expected


def test_run_with_timer_schedules_start_for_deadline(agent, force_timers):
    mission = {
        "horizon": 8,
        "actions": {"work": {"duration": 5, "cost": 1}},
        "effects": {"done": {"rules": [{"if": {"finished.work": True}, "p": 0.9}, {"p": 0}]}},
        "goals": [{"node": "done", "at": 7}],
    }
    run = agent.start_run(Mission.parse(mission), Settings(evaluations=200))
    decision = run.decision
    start_steps = []
    for step in range(1, 7):
        if decision.act:
            start_steps.append(step)
        decision = agent.observe(run.id, Report(step=step, done=decision.act))
    assert start_steps == [3]
    assert decision.plan.value.mean == approx(0.9)
