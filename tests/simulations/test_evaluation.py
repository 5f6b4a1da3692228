"""`simulate` compares policies on common random numbers, in this process or in workers."""

import pytest
from pytest import approx

from stratagem.agent import InvalidInput, LocalAgent, Settings
from stratagem.agent.execution.planners.rollout import RolloutPlanner
from stratagem.simulations import evaluation, simulate
from tests.support.lookahead_missions import build_shelter_mission


def test_replanning_gains_the_value_of_early_observation(any_agent):
    mission = build_shelter_mission(0.4)
    fixed = simulate(any_agent, mission, 150, "fixed")
    replanned = simulate(any_agent, mission, 150, "replan")
    assert fixed.mean == approx(2 * 0.6, abs=4 * fixed.stderr)
    assert replanned.mean == approx(2 * 0.8, abs=4 * replanned.stderr)
    # In the same worlds, each rainy step costs the fixed plan 1 and the replanning agent 0.5.
    assert 2 - fixed.mean == approx(2 * (2 - replanned.mean))


@pytest.mark.parametrize(("policy", "payoff"), [("fixed", 0), ("replan", 1)])
def test_world_may_contradict_the_agents_model(agent, policy, payoff):
    assert simulate(agent, build_shelter_mission(0), 3, policy, world=build_shelter_mission(1)).mean == payoff


def test_world_without_the_missions_action_is_rejected(agent):
    with pytest.raises(InvalidInput, match=r"world\.actions\.umbrella: no action"):
        simulate(agent, build_shelter_mission(0.4), world=build_shelter_mission(1, action_name="coat"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"episodes": 0}, "episodes: must be at least 1, got 0"),
        ({"lost_orders": 1.5}, "lost_orders: must be a probability from 0 to 1, got 1.5"),
        ({"against": ["replan"]}, "against: replan is the evaluated policy itself"),
    ],
)
def test_invalid_argument_is_named(agent, seaport, arguments, message):
    with pytest.raises(InvalidInput, match=message):
        simulate(agent, seaport, **arguments)


def test_cluster_with_custom_planner_is_rejected(seaport, closed_address):
    with pytest.raises(InvalidInput, match="cluster: its workers use the default planner"):
        simulate(LocalAgent(planner=RolloutPlanner()), seaport, cluster=f"tcp://{closed_address}")


@pytest.mark.slow
def test_replanning_compensates_for_action_failures(agent, seaport):
    fixed = simulate(agent, seaport, 300, "fixed", lost_orders=0.25)
    replanned = simulate(agent, seaport, 300, "replan", lost_orders=0.25)
    assert replanned.mean > fixed.mean


def test_simulation_deletes_its_runs(agent, seaport):
    run_ids = list(agent.list_runs())
    simulate(agent, seaport, 5, lost_orders=0.25)
    assert list(agent.list_runs()) == run_ids


@pytest.mark.slow
def test_worker_processes_give_the_same_episodes(agent, seaport, monkeypatch):
    def record_episodes(core_count):
        episodes = []

        def record_episode(index, episode):
            episodes.append((index, episode.payoff, episode.reports))

        settings = Settings(seconds=5, cores=core_count)  # So long that workers are started at once.
        simulate(agent, seaport, 6, settings=settings, lost_orders=0.3, on_episode=record_episode)
        return episodes

    expected = record_episodes(1)
    monkeypatch.setattr(evaluation, "count_cpus", lambda: 2)
    monkeypatch.setattr(agent, "start_run", None)  # Any episode in this process would now fail.
    assert record_episodes(2) == expected
