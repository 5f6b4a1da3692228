"""How a run accepts, rejects, overrides and corrects reports."""

import pytest
from pytest import approx

from stratagem.agent import Contradiction, ImpossibleObservation, InvalidInput, OutOfTurn
from tests.support.runs import REAP_AND_PICK, RunDriver, start_harvest_run


def test_report_updates_belief_and_parameters(any_agent, seaport):
    decision = RunDriver(any_agent, seaport).send_report(1, observed={"boats": True, "boat_threat": True}, done={})
    assert decision.belief["boat_threat"] == {"false": 0, "true": 1}
    assert decision.parameters["boats"].mean == approx((1 - 0.6**3) / 3 / ((1 - 0.6**2) / 2), abs=1e-6)


def test_late_report_equals_a_timely_one(agent, seaport):
    timely_run = RunDriver(agent, seaport)
    timely_run.send_report(1, observed={"boat_threat": True}, done={"stop_boats": True})
    expected = timely_run.send_report(2, done={})
    late_run = RunDriver(agent, seaport)
    late_run.send_report(1, done={"stop_boats": True})
    late_run.send_report(2, done={})
    decision = late_run.send_report(1, observed={"boat_threat": True})
    assert (decision.step, decision.plan.steps) == (3, expected.plan.steps)
    assert decision.belief["heavy_losses"] == approx(expected.belief["heavy_losses"], abs=1e-3)


@pytest.mark.parametrize(
    ("fields", "error_type", "pattern"),
    [
        ({"step": 3, "done": {}}, OutOfTurn, "first complete step 2"),
        ({"step": 9}, OutOfTurn, "ends at step 5"),
        ({"step": 1, "done": {}}, OutOfTurn, "already completed"),
        ({"step": 0, "done": {}}, OutOfTurn, "step 0 is the initial state"),
        ({"step": 1, "observed": {"boat_threat": False, "boats": True}}, Contradiction, '"correct": true'),
        (
            {"step": 2, "observed": {"aircraft": True, "boat_threat": True}, "done": {}},
            ImpossibleObservation,
            "observed.boat_threat: .*override",
        ),
        ({"step": 2, "observed": {"aircraft": True, "bots": True}}, InvalidInput, "did you mean 'boats'"),
        ({"step": 2, "observed": {"aircraft": "maybe"}}, InvalidInput, "use one of: false, true"),
        ({"step": 2, "observed": {"advance": True}}, InvalidInput, "under `done`"),
        ({"step": 2, "done": {"advanse": True}}, InvalidInput, "done.advanse: .*did you mean 'advance'"),
    ],
)
def test_rejected_report_changes_nothing(any_agent, seaport, fields, error_type, pattern):
    run = RunDriver(any_agent, seaport)
    run.send_report(1, observed={"boats": False}, done={})
    stored_run = run.get_run()
    with pytest.raises(error_type, match=pattern):
        run.send_report(**fields)
    assert run.get_run() == stored_run
    assert run.send_report(2, observed={"aircraft": False}, done={}).step == 3


@pytest.mark.parametrize(
    "prior", ["1e-200", "{beta: [0.001, 1000]}", "{uniform: [0, 1e-14]}", "{experts: [0, 0.5], weights: [1, 1e-30]}"]
)
def test_observation_of_tiny_probability_is_accepted(agent, prior):
    mission = f"""
        horizon: 2
        parameters: {{other: {{beta: [1, 1]}}}}
        events: {{meteor: {{p: {prior}}}, rain: {{p: other}}}}
        effects: {{crater: {{parents: [meteor, rain], table: [0, 0, 0.5, 0.6]}}}}
        goals: [{{node: rain}}]
    """
    decision = RunDriver(agent, mission).send_report(1, observed={"crater": True}, done={})
    assert decision.belief["meteor"]["true"] == approx(1)
    assert decision.belief["rain"]["true"] == approx(6 / 11, abs=0.03)


def test_overridden_observation_affects_its_descendants(any_agent, seaport):
    run = RunDriver(any_agent, seaport)
    decision = run.send_report(1, observed={"boats": True, "aircraft": True}, done={}, override=True)
    assert decision.belief["aircraft"]["true"] == 1
    assert decision.belief["air_threat"]["true"] == approx(0.9)


def test_override_updates_only_the_parameters_of_possible_observations(any_agent, seaport):
    run = RunDriver(any_agent, seaport)
    decision = run.send_report(1, observed={"boats": True, "aircraft": True}, done={}, override=True)
    assert decision.parameters["aircraft"] == run.first_decision.parameters["aircraft"]
    assert decision.parameters["boats"].mean > 0.81


def test_override_accepts_a_late_report_that_makes_a_later_observation_impossible(agent, seaport):
    run = RunDriver(agent, seaport)
    run.send_report(1, done={})
    run.send_report(2, observed={"boat_threat": True}, done={})
    with pytest.raises(ImpossibleObservation, match="boat_threat is true at step 2"):
        run.send_report(1, observed={"boat_threat": False})
    assert run.send_report(1, observed={"boat_threat": False}, override=True).belief["boat_threat"]["true"] == 1


def test_corrected_observation_replaces_the_earlier_parameter_update(agent, seaport):
    run = RunDriver(agent, seaport)
    run.send_report(1, observed={"boats": True}, done={})
    decision = run.send_report(1, observed={"boats": False}, correct=True)
    assert decision.parameters["boats"].mean == approx(0.6 + 0.4 / 3, abs=1e-6)


def test_corrected_actions_replace_those_of_a_completed_step(any_agent):
    run = start_harvest_run(any_agent)
    run.send_report(1, observed={"grain": True}, done=REAP_AND_PICK)
    decision = run.send_report(1, done={"reap": True}, correct=True)
    assert (decision.step, decision.plan.steps[0]) == (2, {"reap": "true"})
    assert decision.belief["fruit"]["true"] == 0


def test_corrected_actions_must_allow_the_observations(any_agent):
    run = start_harvest_run(any_agent)
    run.send_report(1, observed={"grain": True}, done=REAP_AND_PICK)
    with pytest.raises(ImpossibleObservation):
        run.send_report(1, done={}, correct=True)


def test_current_step_is_planned_around_started_and_idle_actions(any_agent):
    run = start_harvest_run(any_agent)
    decision = run.send_report(1, doing={"fish": True})
    assert (decision.step, decision.act["fish"], decision.plan.cost) == (1, "true", 10)
    assert run.send_report(1, doing={"reap": False}).act == {"fish": "true"}


def test_started_action_can_be_withdrawn_only_by_a_correction(any_agent):
    run = start_harvest_run(any_agent)
    run.send_report(1, doing={"fish": True})
    run.send_report(1, doing={"reap": False})
    with pytest.raises(Contradiction):
        run.send_report(1, doing={"fish": False})
    run.send_report(1, doing={"fish": False, "pick": True}, correct=True)
    decision = run.send_report(1, done={"reap": True})
    assert (decision.step, decision.plan.steps[0], decision.violated) == (2, REAP_AND_PICK, [])


def test_action_cannot_start_at_a_completed_step(any_agent):
    run = start_harvest_run(any_agent)
    run.send_report(1, done=REAP_AND_PICK)
    with pytest.raises(OutOfTurn):
        run.send_report(1, doing={"reap": True})
