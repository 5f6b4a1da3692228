"""A step with wide hidden noise and a known forward interface gets a checkpoint by rejection sampling."""

import numpy as np
import pytest
from pytest import approx

from stratagem.agent import Mission
from stratagem.agent.inference import engine
from stratagem.agent.inference.belief.checkpoint_policy import CheckpointPolicy
from stratagem.agent.inference.belief.completed_rewards import compute_completed_rewards
from tests.support.filter_driver import build_reports, iterate_beliefs

NOISE_NODES = ("red", "green", "blue")
LEVEL_COUNT = 20
OUTCOMES = (True, False, True, True)  # Of `has_won`, by step.
LEVELS = np.indices([LEVEL_COUNT] * len(NOISE_NODES))  # [node, red, green, blue]
IS_WIN = (LEVELS[0] + LEVELS[1] > LEVELS[2] + 15) & (LEVELS[0] * LEVELS[2] % 3 > 0)


class NonExtendingPolicy(CheckpointPolicy):
    """Treats exact conditioning as too slow, as it is with more observed nodes."""

    def can_extend_window(self, model, window, seconds):
        return False


def build_noise_mission(win_table=IS_WIN, **effects):
    """Return hidden uniform noise with an observed outcome, which a `streak` carries to the next step."""
    levels = [f"level_{level}" for level in range(LEVEL_COUNT)]
    noise = {"states": levels, "p": dict.fromkeys(levels, 1 / LEVEL_COUNT)}
    return Mission.parse(
        {
            "horizon": 5,
            "events": dict.fromkeys(NOISE_NODES, noise | {"seen": "never"}),
            "effects": {
                "has_won": {"parents": list(NOISE_NODES), "table": win_table.astype(float).ravel().tolist()},
                "streak": {"value": "prev.has_won and has_won"},
                **effects,
            },
            "rewards": {"high_red": "red == 'level_19'"},
        }
    )


def filter_outcomes(mission, outcomes):
    reports = build_reports([{"has_won": outcome} for outcome in outcomes])
    return list(iterate_beliefs(mission, reports, 1, seconds=0.1, policy=NonExtendingPolicy()))


def compute_red_posterior(outcome):
    """Return the probability [level] of `red` given `has_won`, by enumeration."""
    counts = (outcome == IS_WIN).sum(axis=(1, 2))
    return counts / counts.sum()


@pytest.fixture(scope="module")
def results():
    results = filter_outcomes(build_noise_mission(), OUTCOMES)
    assert results[-1].belief.history.checkpoint.sampling_error
    return results


def test_no_step_stays_in_the_window(results):
    assert [result.belief.history.window_step_count for result in results] == [0] * len(OUTCOMES)


def test_marginals_are_within_the_reported_error_of_enumeration(results):
    for result, outcome in zip(results, OUTCOMES, strict=True):
        actual = list(result.summary.states["red"].values())
        assert actual == approx(compute_red_posterior(outcome), abs=4 * result.summary.stderr)


def test_marginals_are_reported_as_sampled(results):
    assert {result.summary.method for result in results} == {"sampled"}


def test_belief_stays_exact_for_later_steps(results):
    assert not any(result.belief.is_approximate for result in results)


def test_hidden_rewards_are_within_the_reported_error_of_enumeration(results):
    expected = sum(compute_red_posterior(outcome)[-1] for outcome in OUTCOMES)

    totals = compute_completed_rewards(results[-1].belief, 0.01, np.random.default_rng(0))

    assert totals.means[0] == approx(expected, abs=4 * totals.variances[0] ** 0.5)


def test_later_steps_select_no_evidence_schedule(results, monkeypatch):
    schedule_counts = []
    select_schedule = engine.select_evidence_schedule

    def count_selection(*arguments):
        schedule_counts[-1] += 1
        return select_schedule(*arguments)

    monkeypatch.setattr(engine, "select_evidence_schedule", count_selection)
    for step_count in (1, len(OUTCOMES)):
        schedule_counts.append(0)
        filter_outcomes(results[0].belief.model.mission, OUTCOMES[:step_count])

    assert schedule_counts[1] == schedule_counts[0]


def test_improbable_evidence_falls_back_to_general_inference():
    is_rare_win = (LEVELS == 7).all(axis=0)
    (result,) = filter_outcomes(build_noise_mission(is_rare_win + IS_WIN * 1e-9), [True])

    assert result.summary.states["red"]["level_7"] == approx(1, abs=0.01)


def test_hidden_interface_keeps_its_dependence_on_the_evidence():
    mission = build_noise_mission(was_high={"seen": "never", "value": "prev.red == 'level_19'"})

    _, result = filter_outcomes(mission, OUTCOMES[:2])

    assert result.summary.states["was_high"]["true"] == approx(compute_red_posterior(OUTCOMES[0])[-1], abs=0.02)


def test_hidden_past_goal_stays_exact():
    mission = Mission.parse(
        build_noise_mission().model_dump(exclude_unset=True, by_alias=True)
        | {"objective": "sum", "goals": [{"node": "red", "is": "level_19", "at": 1}]}
    )

    results = filter_outcomes(mission, OUTCOMES[:2])

    assert not any(result.belief.is_approximate for result in results)
