"""Explanations of missions that are small enough for closed-form results."""

import pytest
from pytest import approx

from stratagem.agent import Inquiry, InvalidInput, Settings, parse_mission
from stratagem.agent.networks import parse_network
from tests.support.chain_network import CHAIN_BIF

# The road succeeds with probability 0.6, and the ferry with 0.9 unless there is a storm. A guide adds 0.1.
TRIP = parse_mission("""
name: trip
parameters: {stormy: {uniform: [0.1, 0.3]}}
resources: {us: 1}
actions: {road: {uses: {us: 1}, cost: 1}, ferry: {uses: {us: 1}, cost: 2}, guide: {cost: 4}}
events: {storm: {p: stormy}, bird: {p: 0.5}}
effects:
  there:
    rules:
      - {if: {ferry: true, storm: false, guide: true}, p: 1}
      - {if: {ferry: true, storm: false}, p: 0.9}
      - {if: {road: true, guide: true}, p: 0.7}
      - {if: {road: true}, p: 0.6}
      - {p: 0}
goals: [{node: there}]
criterion: mean
""")

# The risky action has the higher mean from a success rate of 0.45 up. The default criterion prefers the safe one.
RISKY_OR_SAFE = parse_mission("""
parameters: {success_rate: {uniform: [0.1, 0.9]}}
actions: {risky: {cost: 1}, safe: {cost: 1}}
budget: 1
events: {irrelevant: {p: 0.5}}
effects: {won: {rules: [{if: {risky: true}, p: success_rate}, {if: {safe: true}, p: 0.45}, {p: 0}]}}
goals: [{node: won}]
""")


@pytest.fixture(scope="module", params=["agent", "client"])
def trip_explanation(request):
    agent = request.getfixturevalue(request.param)
    return agent.explain(TRIP, Inquiry.parse({"against": {"steps": [{"road": "true"}]}}))


@pytest.fixture(scope="module")
def penalty_explanation(agent):
    """The explanation of a network whose evidence needs the action `a`, and whose only goal has a negative weight."""
    mission = {
        "network": parse_network(CHAIN_BIF),
        "effects": {"a": {"table": [0]}},
        "actions": {"a": {"optional": True}},
        "observed": {"b": "yes"},
        "goals": [{"node": "e", "is": "yes", "weight": -1}],
        "objective": "sum",
    }
    return agent.explain(parse_mission(mission))


class TestExplainedPlan:
    def test_default_is_best_plan(self, trip_explanation):
        assert trip_explanation.plan.steps == [{"ferry": "true", "guide": "true"}]

    def test_quantiles_span_value_range(self, trip_explanation):
        assert trip_explanation.quantiles[::199] == approx([0.7, 0.9], abs=2e-3)

    def test_evaluation_limit_makes_result_repeatable(self, agent, seaport):
        settings = Settings(evaluations=20_000)

        first = agent.explain(seaport, None, settings).model_dump(exclude={"plan", "front"})
        second = agent.explain(seaport, None, settings).model_dump(exclude={"plan", "front"})

        assert first == second

    def test_invalid_plan_is_rejected_with_field_path(self, any_agent):
        with pytest.raises(InvalidInput, match=r"against\.steps\[0\]\.raod: no action"):
            any_agent.explain(TRIP, Inquiry.parse({"against": {"steps": [{"raod": "true"}]}}))


class TestAblation:
    def test_contribution_is_loss_without_action(self, trip_explanation):
        contributions = [(result.action, result.cost, result.adds) for result in trip_explanation.actions]

        assert contributions == [("ferry", 2, approx(0.8, abs=1e-3)), ("guide", 4, approx(0.08, abs=1e-3))]

    def test_contribution_includes_successors(self, agent):
        mission = parse_mission("""
            horizon: 3
            actions: {dig: {cost: 1, max_times: 1}, build: {cost: 1, after: [dig], max_times: 1}}
            effects: {house: {rules: [{if: {prev.house: true}, p: 1}, {if: {build: true}, p: 0.8}, {p: 0}]}}
            goals: [{node: house}]
        """)

        contributions = agent.explain(mission, Inquiry(topics=["actions"])).actions

        assert [contribution.adds for contribution in contributions] == approx([0.8, 0.8])

    def test_action_that_evidence_requires_has_no_contribution(self, penalty_explanation):
        assert [contribution.adds for contribution in penalty_explanation.actions] == [None]


class TestSensitivity:
    def test_value_is_evaluated_at_both_quantiles(self, trip_explanation):
        (sensitivity,) = trip_explanation.parameters

        assert sensitivity.parameter == "stormy"
        assert (sensitivity.low, sensitivity.high) == approx((0.11, 0.29), abs=2e-3)
        assert (sensitivity.value_low, sensitivity.value_high) == approx((0.89, 0.71), abs=2e-3)

    def test_threshold_is_where_plans_are_equal(self, trip_explanation):
        (sensitivity,) = trip_explanation.parameters

        assert sensitivity.below is None
        assert sensitivity.above.at == approx(0.3, abs=2e-3)
        assert sensitivity.above.steps == [{"road": "true", "guide": "true"}]

    def test_threshold_is_found_for_unused_parameter_at_whose_mean_plan_loses(self, agent):
        explanation = agent.explain(RISKY_OR_SAFE, Inquiry(topics=["parameters"]))

        (sensitivity,) = explanation.parameters
        assert explanation.plan.steps == [{"safe": "true"}]
        assert sensitivity.below is None
        assert sensitivity.above.at == approx(0.45, abs=2e-3)

    def test_dominated_plan_has_threshold_at_zero(self, agent):
        (sensitivity,) = agent.explain(TRIP, Inquiry.parse({"plan": {"steps": [{"ferry": "true"}]}})).parameters

        assert sensitivity.below is None
        assert sensitivity.above.at == 0


class TestValueOfInformation:
    def test_value_is_expected_gain_from_replanning(self, trip_explanation):
        values = [(result.node, result.worth, result.is_exact) for result in trip_explanation.observations]

        assert values == [("storm", approx(0.2 * 0.7, abs=1e-3), True), ("bird", 0, True)]

    def test_observation_is_used_from_next_step(self, agent):
        mission = parse_mission("""
            horizon: 2
            actions: {dig: {cost: 0.3}}
            effects:
              gold: {initial: 0.4, rules: [{keep: true}], seen: never}
              rich: {rules: [{if: {dig: true, gold: true}, p: 1}, {p: 0}]}
            goals: [{node: rich}]
            cost_weight: 1
        """)

        (observation,) = agent.explain(mission, Inquiry(topics=["observations"])).observations

        assert (observation.node, observation.at) == ("gold", 1)
        assert observation.worth == approx(0.4 * 0.7 - 0.1)

    @pytest.mark.parametrize("plan", [None, {"steps": [{}]}])
    def test_gain_that_needs_no_observation_is_not_counted(self, agent, plan):
        explanation = agent.explain(RISKY_OR_SAFE, Inquiry.parse({"plan": plan, "topics": ["observations"]}))

        assert [(result.node, result.worth) for result in explanation.observations] == [("irrelevant", 0)]


class TestFailureModes:
    def test_failure_lists_associated_states(self, trip_explanation):
        (failure,) = trip_explanation.failures

        (storm,) = failure.causes
        assert failure.p == approx(0.2, abs=1e-3)
        assert (storm.node, storm.state) == ("storm", "true")
        assert (storm.p, storm.usual) == (approx(1), approx(0.2, abs=1e-3))

    def test_goal_with_negative_weight_fails_by_being_true(self, penalty_explanation):
        failure = penalty_explanation.failures[0]

        assert failure.is_unwanted
        assert failure.p == approx(0.3 + 0.3 * (0.01 + 0.15 + 0.42))


class TestParetoFront:
    def test_front_has_all_nondominated_plans(self, trip_explanation):
        front = trip_explanation.front

        points = [(plan.cost, round(plan.value.mean, 2), round(plan.value.lower_bound, 2)) for plan in front]

        assert points == [(0, 0, 0), (1, 0.6, 0.6), (2, 0.72, 0.64), (5, 0.7, 0.7), (6, 0.8, 0.71)]


class TestComparison:
    def test_advantage_is_difference_of_means(self, trip_explanation):
        assert trip_explanation.against.lead == approx(0.2, abs=1e-3)

    def test_changes_list_differing_actions(self, trip_explanation):
        changes = {(change.action, change.was, change.now) for change in trip_explanation.against.changes}

        assert changes == {("ferry", "true", None), ("guide", "true", None), ("road", None, "true")}
