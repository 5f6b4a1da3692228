"""Searches and evaluations where plain Monte Carlo scenarios rarely or never meet all goals."""

import math

import pytest
from pytest import approx

from stratagem.agent import Settings, parse_mission
from synthetic_missions import generate_combination_lock
from tests.support.search_problems import load_campaign


def test_enumeration_maximizes_a_success_that_no_scenario_contains(agent):
    mission = parse_mission("""
        actions: {try: {cost: 1}}
        effects: {won: {parents: [try], table: [0, 1e-8]}}
        goals: [{node: won}]
    """)
    plan = agent.plan(mission, Settings(method="sampled"))
    assert plan.steps == [{"try": "true"}]
    assert plan.value.mean == approx(1e-8)


def test_local_search_maximizes_a_rare_success_with_a_small_relative_error(agent):
    mission = parse_mission(generate_combination_lock(0, success_probability=0.25))
    value = agent.plan(mission, Settings(evaluations=100_000, method="sampled")).value
    assert value.mean == approx(0.25**10, abs=4 * value.stderr + 1e-18)
    assert value.stderr < 0.05 * value.mean


@pytest.mark.parametrize("name", ["s-1", "m-2"])
def test_importance_sampling_agrees_with_exact_inference(agent, name):
    mission = load_campaign(name)
    first_step = {goal.node.replace("task", "work"): "true" for goal in mission.goals}
    steps = [first_step] + [{}] * (mission.horizon - 1)
    exact = agent.evaluate(mission, steps, Settings(method="exact", seconds=0.02)).value
    sampled = agent.evaluate(mission, steps, Settings(method="sampled", seconds=0.02)).value
    assert sampled.mean == approx(exact.mean, abs=4 * math.hypot(sampled.stderr, exact.stderr))
    assert sampled.stderr < 0.1 * exact.mean
