"""Numeric observations (`cuts`), and conditional or noisy ones (`seen`)."""

from collections import Counter
from typing import NamedTuple

import numpy as np
import pytest
from pytest import approx

from stratagem.agent import InvalidInput, Report, parse_mission
from stratagem.simulations import World
from tests.support.mission_texts import PROMOTION_MISSION

INSPECTION_MISSION = """
    horizon: 2
    actions: {inspect: {}}
    effects:
      damage:
        states: [none, some, much]
        initial: some
        rules: [{keep: true}]
        seen: {when: {inspect: true}, accuracy: 0.7}
    goals: [{node: damage, is: some}]
"""


class InspectionEpisode(NamedTuple):
    observed_while_idle: dict
    observed_on_inspection: dict
    payoff: float


@pytest.fixture(scope="module")
def episodes():
    """1,000 simulations of an idle step followed by an inspection."""
    mission = parse_mission(INSPECTION_MISSION)
    results = []
    for seed in range(1000):
        environment = World(mission, np.random.default_rng(seed))
        idle_report = environment.advance({})
        inspection_report = environment.advance({"inspect": "true"})
        results.append(
            InspectionEpisode(idle_report.observed, inspection_report.observed, environment.compute_payoff())
        )
    return results


@pytest.mark.parametrize(
    ("value", "expected_state"),
    [(0, "low"), (-1, "low"), (0.01, "mid"), ("0.049", "mid"), (5e-2, "high"), ("1e3", "high"), ("Mid", "mid")],
)
def test_numeric_observation_selects_its_bin(any_agent, value, expected_state):
    run = any_agent.start_run(parse_mission(PROMOTION_MISSION))
    decision = any_agent.observe(run.id, Report(step=1, observed={"errors": value}, done={}))
    assert decision.belief["errors"][expected_state] == 1


@pytest.mark.parametrize("value", ["nan", "inf", "3%", "0,02"])
def test_invalid_numeric_observation_is_rejected(agent, value):
    run = agent.start_run(parse_mission(PROMOTION_MISSION))
    with pytest.raises(InvalidInput, match=r"observed\.errors: .*or give a number"):
        agent.observe(run.id, Report(step=1, observed={"errors": value}))


def test_node_is_hidden_while_condition_is_false(episodes):
    assert all(episode.observed_while_idle == {} for episode in episodes)


def test_observation_frequencies_match_accuracy(episodes):
    counts = Counter(episode.observed_on_inspection["damage"] for episode in episodes)
    assert counts == approx({"none": 150, "some": 700, "much": 150}, abs=50)


def test_payoff_depends_on_true_state_only(episodes):
    assert all(episode.payoff == 1 for episode in episodes)
