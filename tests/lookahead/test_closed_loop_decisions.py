"""Both closed-loop methods choose the current action with later observations taken into account."""

import json

import pytest
from pytest import approx

from stratagem.agent import LocalAgent, Report, Settings, load_mission, parse_mission
from stratagem.agent.execution.planners.belief_tree import BeliefTreePlanner
from stratagem.agent.execution.planners.rollout import RolloutPlanner
from stratagem.simulations import simulate
from tests.support.environment import PROJECT_ROOT
from tests.support.lookahead_missions import RETRYING, SENSING, WAITING

PLANNER_BY_METHOD = {"exact": BeliefTreePlanner(), "rollouts": RolloutPlanner()}


@pytest.fixture(params=PLANNER_BY_METHOD)
def method(request):
    return request.param


def decide_first_step(mission_text, method=None, policy="replan"):
    agent = LocalAgent(planner=PLANNER_BY_METHOD.get(method))
    return agent.start_run(parse_mission(mission_text), Settings(evaluations=40_000, policy=policy)).decision


def assert_lookahead_value(decision, method, expected):
    assert decision.lookahead.method == method
    assert decision.lookahead.value == approx(expected, abs=4 * decision.lookahead.stderr + 1e-9)
    assert decision.lookahead.stderr <= (0 if method == "exact" else 0.01)
    assert decision.plan.steps[0] == decision.act


def load_competition_mission(shared, name):
    """Return a planning competition's mission and its published values."""
    published = json.loads((shared / "missions/ippc/index.json").read_text())[name]
    return load_mission(shared / f"missions/ippc/{name}.yaml"), published


@pytest.mark.parametrize(("cost", "action", "value"), [(0.3, {"look": "true"}, 0.6), (0.45, {}, 0.5)])
def test_senses_only_if_information_is_worth_its_cost(method, cost, action, value):
    decision = decide_first_step(SENSING.replace("COST", str(cost)), method)
    assert decision.act == action
    assert decision.lookahead.overrules == bool(action)
    assert "look" not in decision.pruned
    assert_lookahead_value(decision, method, value)


def test_waits_for_a_favorable_observation(method):
    decision = decide_first_step(WAITING, method)
    assert decision.act == {}
    assert decision.awaiting == ["calm"]
    assert_lookahead_value(decision, method, 1 - 0.4**2)


def test_pays_only_for_necessary_retries(method):
    decision = decide_first_step(RETRYING, method)
    assert decision.act == {"attempt": "true"}
    assert decision.plan.value.mean == approx(0.45)
    assert_lookahead_value(decision, method, 0.875 - 0.15 * 1.75)


@pytest.mark.parametrize(
    ("mission_text", "action"),
    [
        pytest.param(SENSING.replace("COST", "0.3"), {}, id="cheap-sensing"),
        pytest.param(SENSING.replace("COST", "0.45"), {}, id="expensive-sensing"),
        pytest.param(WAITING, {"sail": "true"}, id="waiting"),
        pytest.param(RETRYING, {"buy": "true"}, id="retrying"),
    ],
)
def test_open_loop_feedback_ignores_later_observations(mission_text, action):
    assert decide_first_step(mission_text, policy="open-loop-feedback").act == action


def test_explores_an_action_with_an_uncertain_effect(method):
    mission_text = """
        horizon: 6
        objective: sum
        resources: {hands: 1}
        actions: {old: {uses: {hands: 1}}, new: {uses: {hands: 1}}}
        effects: {win: {rules: [{if: {old: true}, p: 0.55}, {if: {new: true}, p: {experts: [0, 1]}}, {p: 0}]}}
        goals: [{node: win, at: 1..6}]
    """
    decision = decide_first_step(mission_text, method)
    assert decision.act == {"new": "true"}
    assert decision.lookahead.value == approx(0.5 * 6 + 0.5 * 5 * 0.55, abs=4 * decision.lookahead.stderr + 1e-9)


@pytest.mark.parametrize(("criterion", "action"), [("mean", "gamble"), ("snr", "steady"), ("{cvar: 0.2}", "steady")])
def test_follows_the_risk_criterion(method, criterion, action):
    mission_text = f"""
        horizon: 2
        criterion: {criterion}
        resources: {{hands: 1}}
        actions: {{steady: {{at: 1, uses: {{hands: 1}}}}, gamble: {{at: 1, uses: {{hands: 1}}}}, rest: {{}}}}
        effects:
          win:
            rules:
              - {{if: {{steady: true}}, p: 0.6}}
              - {{if: {{gamble: true}}, p: {{experts: [0.3, 1]}}}}
              - {{keep: true}}
        goals: [{{node: win}}]
    """
    assert decide_first_step(mission_text, method).act == {action: "true"}


def test_observation_without_its_sensing_action_counts(agent):
    mission_text = SENSING.replace("COST", "9").replace("horizon: 2", "horizon: 4").replace("at: 2", "at: 3")
    run = agent.start_run(parse_mission(mission_text.replace("[{node: rich}]", "[{node: rich, at: 3}]")))
    plans_left = run.decision.plan.steps[2] == {"left": "true"}
    agent.observe(run.id, Report(step=1, done={}))
    decision = agent.observe(run.id, Report(step=2, observed={"gold_left": not plans_left}, done={}))
    assert decision.lookahead.value == approx(0.9)
    assert decision.plan.value.mean == approx(0.9)


def test_value_counts_started_schedule_and_hidden_past_goal_once(method):
    mission = parse_mission("""
        horizon: 4
        cost_weight: 1
        actions: {patrol: {schedules: {all: {at: 1..3, cost: 0.1}}}, rest: {}}
        effects:
          intact: {initial: 0.5, rules: [{keep: true}], seen: never}
          calm: {rules: [{if: {patrol: true}, p: 1}, {p: 0.1}]}
        goals: [{node: intact, at: [1, 4]}, {node: calm, at: 3}]
    """)
    agent = LocalAgent(planner=PLANNER_BY_METHOD[method])
    run = agent.start_run(mission, Settings(evaluations=500))
    for report in (Report(step=1, done={"patrol": "true"}), Report(step=1)):
        assert_lookahead_value(agent.observe(run.id, report), method, 0.5 - 0.1)


@pytest.mark.parametrize("name", ["navigation-1", "navigation-5", "advising-1", "sysadmin-1", "life-1"])
def test_competition_mission_with_few_states_is_solved(agent, shared, name):
    mission, published = load_competition_mission(shared, name)
    lookahead = agent.start_run(mission, Settings(evaluations=500)).decision.lookahead
    assert lookahead.value + published["offset"] == approx(published["optimum"], abs=0.005)


@pytest.mark.parametrize("name", ["wildfire-1"])
def test_first_policy_for_competition_mission_is_near_optimal(agent, shared, name):
    mission, published = load_competition_mission(shared, name)
    lookahead = agent.start_run(mission, Settings(evaluations=2500)).decision.lookahead
    regret = published["optimum"] - published["offset"] - lookahead.value
    assert -4 * lookahead.stderr < regret < 0.12 * (published["optimum"] - published["idle"])


@pytest.mark.slow
def test_campaign_policy_beats_best_plan_in_simulation(agent):
    mission = load_mission(PROJECT_ROOT / "simulations/benchmarks/campaign/s-2.yaml")
    settings = Settings(evaluations=250, cores=1)
    estimated_value = agent.start_run(mission, settings).decision.lookahead.value
    assert estimated_value > 0.6  # The best known plan has 0.46.
    assert simulate(agent, mission, 12, settings=settings).mean > estimated_value - 0.25
