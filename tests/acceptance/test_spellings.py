"""Equivalent spellings of a mission have the same optimal value under the exact methods."""

import numpy as np
import pytest
from pytest import approx

from maintenance_fleets import STATES, System, build_mission_data
from spellings import SPELLINGS
from stratagem.agent import LocalAgent, Mission, Settings
from stratagem.agent.execution.planners.belief_tree import BeliefTreePlanner
from stratagem.agent.execution.planners.closed_loop import ClosedLoopPlanner


def generate_system_data(seed):
    """Return one or two components over a few steps, with random costs and a random initial damage."""
    rng = np.random.default_rng(seed)
    component_count = 1 + seed % 2
    system = System(component_count, int(rng.integers(20, 80)), min_working_count=1, hides_failures=seed % 3 == 0)
    data = build_mission_data(system)
    probabilities = rng.dirichlet(np.ones(len(STATES))).tolist()
    data["effects"]["damage_<unit>"]["initial"] = dict(zip(STATES, probabilities, strict=True))
    return data | {"horizon": 5 - component_count}


def decide_first_step(planner, data):
    return LocalAgent(planner=planner).start_run(Mission.parse(data), Settings(evaluations=300)).decision.lookahead


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize("seed", [0, 12, 13, 14, 15])
def test_default_planner_finds_the_original_optimum(seed, spelling):
    """The belief tree solves the original, and the default planner mostly uses dynamic programming."""
    data = generate_system_data(seed)
    expected = decide_first_step(BeliefTreePlanner(), data)
    actual = decide_first_step(ClosedLoopPlanner(), SPELLINGS[spelling].rewrite(data))
    assert (expected.method, actual.value) == ("exact", approx(expected.value, rel=1e-6))


@pytest.mark.slow
@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize("seed", range(2))
def test_belief_tree_finds_the_original_optimum(seed, spelling):
    data = generate_system_data(seed)
    expected, actual = (
        decide_first_step(BeliefTreePlanner(), entry) for entry in (data, SPELLINGS[spelling].rewrite(data))
    )
    assert actual is not None
    assert (actual.method, actual.value) == ("exact", approx(expected.value, rel=1e-9))
