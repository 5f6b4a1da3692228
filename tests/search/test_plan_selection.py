"""The plan that a search selects on small missions: criteria, constraints, ties and limits."""

import math

import pytest
from pytest import approx

from stratagem.agent import Genetics, ImpossibleObservation, Infeasible, Mission, Settings, parse_mission
from tests.support import enumeration_oracle
from tests.support.random_missions import generate_mission

MAX_ENUMERATED_PLANS = 300
GAMBLE_TEMPLATE = """
criterion: %s
resources: {turns: 1}
actions: {gamble: {uses: {turns: 1}}, steady: {uses: {turns: 1}}}
effects:
  win:
    rules:
      - {if: {gamble: true}, p: {uniform: [0.3, 1.0]}}
      - {if: {steady: true}, p: 0.62}
      - {p: 0}
goals: [{node: win, is: true}]
"""
WET_GRASS_TEMPLATE = """
actions: {wet: {as: %s}}
events: {rain: {p: 0.2}}
effects: {wet: {parents: [rain], table: [0.1, 0.9]}}
goals: [{node: rain}]
"""


def get_score(document, plan):
    criterion = document.get("criterion", "mean" if document.get("objective") else "snr")
    score = plan.value.cvar if isinstance(criterion, dict) else getattr(plan.value, criterion)
    return -math.inf if score is None else score


def get_cost_and_action_count(plan):
    return plan.cost, sum(map(len, plan.steps))


def iterate_evaluations(agent, mission, step_lists):
    """Evaluate the plans that are consistent with the evidence. Other tests check `evaluate` against enumeration."""
    for steps in step_lists:
        try:
            yield agent.evaluate(mission, steps)
        except Infeasible, ImpossibleObservation:
            continue


@pytest.mark.parametrize("seed", range(200))
def test_plan_is_the_cheapest_optimal_feasible_plan(agent, seed):
    document = generate_mission(seed)
    feasible_steps = list(enumeration_oracle.iterate_feasible_plans(document))
    if len(feasible_steps) > MAX_ENUMERATED_PLANS:
        document |= {"budget": 2, "resources": {"crews": 1}}
        feasible_steps = list(enumeration_oracle.iterate_feasible_plans(document))
    mission = Mission.parse(document)
    evaluations = list(iterate_evaluations(agent, mission, feasible_steps))
    assert all(path.startswith("constraints") for plan in evaluations for path in plan.violated)
    compliant_plans = [plan for plan in evaluations if not plan.violated]
    if not compliant_plans:
        with pytest.raises((Infeasible, ImpossibleObservation)):
            agent.plan(mission)
        return
    min_score = max(get_score(document, plan) for plan in compliant_plans) - document.get("tolerance", 1e-9)
    optimal_plans = [plan for plan in compliant_plans if get_score(document, plan) >= min_score]

    best_plan = agent.plan(mission)
    assert best_plan.optimal
    assert best_plan.steps in feasible_steps
    assert get_score(document, best_plan) >= min_score
    assert get_cost_and_action_count(best_plan) == min(map(get_cost_and_action_count, optimal_plans))
    if seed % 4 == 0:
        evolved_plan = agent.plan(mission, Settings(search="genetic", genetics=Genetics(patience=10), evaluations=3000))
        assert evolved_plan.steps in feasible_steps
        assert get_score(document, evolved_plan) >= min_score


@pytest.mark.parametrize("method", ["exact", "sampled"])
@pytest.mark.parametrize(
    ("criterion", "expected_action"),
    [("mean", "gamble"), ("snr", "steady"), ("weighted_snr", "steady"), ("{cvar: 0.1}", "steady")],
)
def test_only_the_mean_criterion_selects_the_uncertain_action(agent, method, criterion, expected_action):
    plan = agent.plan(parse_mission(GAMBLE_TEMPLATE % criterion), Settings(method=method))
    assert plan.steps == [{expected_action: "true"}]


@pytest.mark.parametrize("seed", range(10))
def test_small_advantage_under_a_wide_prior_is_detected(agent, seed):
    mission = parse_mission((GAMBLE_TEMPLATE % "mean").replace("0.62", "0.6495"))
    assert agent.plan(mission, Settings(seed=seed)).steps == [{"gamble": "true"}]


@pytest.mark.parametrize("seed", range(10))
def test_constraint_at_exactly_the_mean_is_satisfied(agent, seed):
    mission = parse_mission(GAMBLE_TEMPLATE % "snr" + "constraints: [{node: win, min: 0.65}]")
    assert agent.plan(mission, Settings(seed=seed)).steps == [{"gamble": "true"}]


@pytest.mark.parametrize("seed", range(10))
def test_constraint_just_above_the_mean_is_infeasible(agent, seed):
    mission = parse_mission(GAMBLE_TEMPLATE % "snr" + "constraints: [{node: win, min: 0.652}]")
    with pytest.raises(Infeasible, match=r"constraints\[0\]: no plan meets this.*at least 0.652.*gives 0.6(5|49)"):
        agent.plan(mission, Settings(seed=seed))


def test_decimal_costs_fit_the_budget_exactly(agent):
    mission = parse_mission("""
        budget: 0.3
        actions: {a: {cost: 0.1}, b: {cost: 0.2}}
        effects: {won: {parents: [a, b], table: [0, 0.1, 0.1, 1]}}
        goals: [{node: won}]
    """)
    assert agent.plan(mission).steps == [{"a": "true", "b": "true"}]


def test_predecessor_without_an_effect_is_planned(agent):
    mission = parse_mission("""
        horizon: 2
        actions: {ask: {cost: 1}, build: {after: [ask]}}
        effects: {built: {parents: [build], table: [0, 1]}}
        goals: [{node: built}]
    """)
    assert agent.plan(mission).steps == [{"ask": "true"}, {"build": "true"}]


def test_intervention_does_not_change_the_probability_of_a_parent(agent):
    assert agent.plan(parse_mission(WET_GRASS_TEMPLATE % "intervention")).value.mean == approx(0.2)


def test_evidence_action_changes_the_probability_of_a_parent(agent):
    plan = agent.plan(parse_mission(WET_GRASS_TEMPLATE % "evidence"))
    assert plan.steps == [{"wet": "true"}]
    assert plan.value.mean == approx(0.18 / 0.26)


def test_error_names_the_limit_that_no_plan_satisfies(agent):
    mission = parse_mission("""
        budget: 1
        actions: {door: {cost: 2}}
        effects: {door: {table: [0.5]}}
        goals: [{node: door}]
    """)
    with pytest.raises(Infeasible, match="no plan satisfies budget"):
        agent.plan(mission)


def test_alternatives_are_distinct_and_sorted_by_score(agent, seaport):
    best_plan = agent.plan(seaport, Settings(top=5))
    plans = [best_plan, *best_plan.alternatives]
    assert len({str(plan.steps) for plan in plans}) == 5
    scores = [plan.value.snr for plan in plans]
    assert scores == approx(sorted(scores, reverse=True), abs=0.01)


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize(
    ("criterion", "probability"), [("mean", "0.2"), ("snr", "{beta: [2, 8]}"), ("{cvar: 0.2}", "{beta: [2, 8]}")]
)
def test_cheaper_plan_wins_an_exact_tie_despite_sampling_error(agent, criterion, probability, seed):
    mission = parse_mission(f"""
        criterion: {criterion}
        actions: {{cheap: {{cost: 1}}, costly: {{cost: 100}}}}
        effects:
          won:
            rules: [{{if: {{costly: true}}, p: {probability}}}, {{if: {{cheap: true}}, p: {{beta: [2, 8]}}}}, {{p: 0}}]
        goals: [{{node: won}}]
    """)
    assert agent.plan(mission, Settings(seed=seed)).steps == [{"cheap": "true"}]


def test_tiny_certain_gain_is_not_a_tie(agent):
    mission = parse_mission("""
        actions: {polish: {cost: 1}}
        effects: {won: {noisy_or: {causes: {polish: 0.000001}, leak: {beta: [2, 8]}}}}
        goals: [{node: won}]
    """)
    assert agent.plan(mission).steps == [{"polish": "true"}]
