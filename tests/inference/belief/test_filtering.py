"""`WindowFilter` as a `BeliefUpdater`: custom checkpoint policies, particles, and recomputation after late events."""

from itertools import pairwise
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pytest
from pytest import approx

from stratagem.agent import Amendment, Decision, LocalAgent, Mission, Report, Settings
from stratagem.agent.inference.belief.checkpoint_policy import CheckpointPolicy
from stratagem.agent.inference.belief.filtering import WindowFilter
from stratagem.agent.inference.belief.history import History
from stratagem.agent.model.lowering.compiler import compile_mission
from stratagem.agent.storage import MemoryStore
from stratagem.simulations import World
from tests.support.enumeration_oracle import ExactPosterior, get_states, list_chance_nodes
from tests.support.filter_driver import FilterRunDriver, build_reports, evaluate_idle_plan, filter_reports
from tests.support.forward_oracle import MISSING, filter_two_causes, filter_units, sample_readings
from tests.support.hidden_missions import (
    build_event_mission,
    build_reading_reports,
    build_two_cause_mission,
    build_unit_mission,
    build_wear_mission,
    get_unit_probabilities,
    simulate_idle_reports,
)
from tests.support.random_missions import generate_mission

RANDOM_SEEDS = [*range(1, 8), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(8, 120))]


class EveryStepPolicy(CheckpointPolicy):
    """Puts a checkpoint at every step, except for the last `window_step_count` completed ones."""

    def __init__(self, window_step_count):
        self._window_step_count = window_step_count

    def find_next_step(self, model, history, seconds):
        step = history.checkpoints[-1].step + 1 if history.checkpoints else 1
        return step if step <= history.last_completed_step - self._window_step_count else None


class ProjectingPolicy(EveryStepPolicy):
    """Projects at every step after the first."""

    def should_try_exact_message(self, model, window, seconds):
        return window.last_completed_step == 1

    def can_extend_window(self, model, window, seconds):
        return False


def filter_random_mission(seed, policy):
    """Return the belief after four sparsely observed steps of a random mission, and its goals' exact posterior."""
    rng = np.random.default_rng(seed)
    document = generate_mission(f"filter {seed}") | {"horizon": 5, "observed": {}, "constraints": []}
    document["actions"] = {name: {"states": get_states(document, name)} for name in ("push", "aid")}
    goals = [
        (str(name), get_states(document, name)[:1], int(rng.integers(1, 6)))
        for name in rng.choice(list_chance_nodes(document), 4)
    ]
    document["goals"] = [{"node": name, "is": states, "at": step} for name, states, step in goals]
    document |= {"objective": "all", "criterion": "mean"}
    mission = Mission.parse(document)
    world = World(mission, rng)
    reports = build_reports(
        {name: state for name, state in world.advance({}).observed.items() if rng.random() < 0.25} for _ in range(4)
    )
    observations = {(name, report.step): state for report in reports for name, state in report.observed.items()}
    belief = filter_reports(mission, reports, policy=policy).belief
    return belief, ExactPosterior(document, [{}] * 5, goals, observations, 4)


@pytest.mark.parametrize("seed", RANDOM_SEEDS)
def test_exact_checkpoints_match_enumeration(seed):
    belief, expected = filter_random_mission(seed, EveryStepPolicy(window_step_count=seed % 2))
    expected_value, _ = expected.compute_payoff_moments(all)

    plan = evaluate_idle_plan(belief)

    assert not belief.is_approximate
    assert plan.value.mean == approx(expected_value, abs=1e-9 + 4 * plan.value.stderr)
    assert [goal.p for goal in plan.goals] == approx(list(map(expected.compute_probability, range(4))), abs=1e-9)


@pytest.mark.parametrize("seed", RANDOM_SEEDS)
def test_projections_are_within_four_errors_of_enumeration(seed):
    belief, expected = filter_random_mission(seed, ProjectingPolicy(window_step_count=seed % 2))
    expected_value, _ = expected.compute_payoff_moments(all)

    value = evaluate_idle_plan(belief).value

    assert belief.is_approximate
    assert value.mean == approx(expected_value, abs=1e-9 + 4 * value.stderr)


def test_thinning_keeps_gaps_within_age():
    checkpoints = ()
    for step in range(1, 1001):
        checkpoints = CheckpointPolicy().thin_checkpoints((*checkpoints, SimpleNamespace(step=step)))

    assert len(checkpoints) < 25
    for earlier, later in pairwise(checkpoints):
        assert later.step - earlier.step <= max(1, 1000 - later.step)


def test_impossible_history_has_no_belief():
    model = compile_mission(build_event_mission(0))
    history = History.create_initial(model)
    node, state = model.parse_observation("a", "true", ())
    history.observations[1, node] = state

    assert WindowFilter(model, 0).update_belief(history, Settings().start_budget(), np.random.default_rng(0)) is None


@pytest.fixture(scope="module")
def two_parameter_run():
    """A belief after a checkpoint with two dependent parameters, its oracle, and 2,048 words of particles."""
    parameters = "{rate: {experts: [0.05, 0.2]}, hit: {experts: [0.9, 0.45]}}"
    mission = build_unit_mission(2, 130, "{p: rate}", parameters=parameters, hit_rate="hit")
    readings = sample_readings(5, 34, unit_count=2, onset=0.1, observed_fraction=0.5)
    belief = filter_reports(mission, build_reading_reports(readings)).belief
    rates = np.repeat([0.05, 0.2], 2)
    hit_rates = np.tile([0.9, 0.45], 2)
    weights, unit_probabilities = filter_units(np.zeros(4), rates[:, None], readings, hit_rates[:, None])
    return SimpleNamespace(
        belief=belief,
        particles=WindowFilter(belief.model, 0).sample_states(belief, 2048 * 64, np.random.default_rng(0)),
        posterior=dict(zip(zip(rates, hit_rates, strict=True), weights, strict=True)),
        unit_probabilities=unit_probabilities,
    )


def test_particles_follow_joint_parameter_posterior(two_parameter_run):
    parameters = two_parameter_run.belief.model.parameters
    parameter_values = two_parameter_run.particles.parameter_values
    values = {parameter.name: parameter_values[offset] for offset, parameter in parameters.items()}

    for (rate, hit_rate), expected in two_parameter_run.posterior.items():
        assert np.mean((values["rate"] == rate) & (values["hit"] == hit_rate)) == approx(expected, abs=0.02)


def test_particles_follow_state_posterior(two_parameter_run):
    model = two_parameter_run.belief.model

    planes = two_parameter_run.particles.bit_planes[model.get_variable(34, model.chance_nodes["bad_1"])]

    assert np.bitwise_count(planes).mean() / 64 == approx(two_parameter_run.unit_probabilities[0], abs=0.01)


@pytest.mark.parametrize(("count", "expected_word_count"), [(1, 1), (64, 1), (65, 2)])
def test_particle_count_is_rounded_up_to_words(two_parameter_run, count, expected_word_count):
    belief = two_parameter_run.belief

    particles = WindowFilter(belief.model, 0).sample_states(belief, count, np.random.default_rng(0))

    assert particles.parameter_values.shape[1] == expected_word_count


class LateReportDecisions(NamedTuple):
    on_time: Decision
    late: Decision
    restarted: Decision
    extended: Decision


@pytest.fixture(scope="module")
def late_report_decisions():
    """The decisions at step 97 of two runs, one of which gets the observation of step 40 last."""
    store = MemoryStore()
    agent = LocalAgent(store)
    mission = build_wear_mission("{beta: [1, 1]}", 0.7, 140)
    reports = simulate_idle_reports(build_wear_mission(0.15, 0.7, 140), 0)[:96]
    on_time_run = FilterRunDriver(agent, mission)
    late_run = FilterRunDriver(agent, mission)
    late_run.send_reports([*reports[:39], reports[39].model_copy(update={"observed": {}}), *reports[40:]])
    return LateReportDecisions(
        on_time=on_time_run.send_reports(reports)[-1],
        late=late_run.send_report(40, observed=reports[39].observed),
        restarted=LocalAgent(store).observe(late_run.run_id, Report(step=97, what_if=True)),
        extended=agent.amend_run(on_time_run.run_id, Amendment(set={"horizon": 150})),
    )


@pytest.mark.parametrize("variant", ["late", "restarted", "extended"])
def test_recomputed_checkpoints_give_identical_belief(late_report_decisions, variant):
    expected = late_report_decisions.on_time
    actual = getattr(late_report_decisions, variant)

    assert expected.summed_up == 96
    assert (actual.parameters, actual.belief) == (expected.parameters, expected.belief)


def test_belief_stays_exact_after_corrections_amendment_and_restart():
    store = MemoryStore()
    agent = LocalAgent(store)
    readings = sample_readings(6, 6, unit_count=30, onset=0.08, observed_fraction=0.2)
    readings[1, :2] = [MISSING, 0]
    run = FilterRunDriver(agent, build_two_cause_mission(30, 20))
    run.send_reports(build_reading_reports(readings))

    run.send_report(2, observed={"alarm_1": True})
    run.send_report(2, observed={"alarm_2": True}, correct=True)
    amended = agent.amend_run(run.run_id, Amendment(set={"horizon": 25, "goals": [{"node": "hot", "at": [2, 25]}]}))
    restarted = LocalAgent(store).observe(run.run_id, Report(step=7, what_if=True))

    readings[1, :2] = 1
    cause_posterior, expected = filter_two_causes(readings)
    for decision in (amended, restarted):
        assert get_unit_probabilities(decision.belief, 30) == approx(expected, abs=1e-9)
        assert decision.plan.value.mean == approx(cause_posterior[2:].sum(), abs=1e-9)
