"""The rollout search keeps its time limit and still estimates its policy's value, on a simulated clock."""

from types import SimpleNamespace

import numpy as np
import pytest
from pytest import approx

from stratagem.agent.lookahead.policy_improvement import RolloutSearch
from stratagem.agent.lookahead.rollout import policy_evaluator
from stratagem.agent.lookahead.rollout.decision_list import concatenate_rules, create_rules
from stratagem.agent.runtime import budget as budget_module
from stratagem.agent.runtime.arrays import to_int_array
from stratagem.agent.runtime.budget import ComputeBudget
from tests.support.rollout_setup import RolloutSetup

MISSION = {
    "horizon": 4,
    "actions": {"switch": {}},
    "events": {"outage": {"p": 0.25}},
    "rewards": {"total": "switch * (1 - outage)"},
}
OPTIMAL_VALUE = 4 * 0.75


@pytest.fixture
def run_search(monkeypatch):
    """Return a function that searches from the optimal policy, on a clock that only full blocks advance."""
    setup = RolloutSetup(MISSION)
    evaluator = setup.evaluator
    clock = SimpleNamespace(seconds=0.0)
    simulate_policies = policy_evaluator.simulate_policies

    def simulate_and_advance_clock(*arguments):
        *_, last_step, _, sums = arguments
        if last_step == evaluator.horizon:
            clock.seconds += sums.shape[0] * sums.shape[1] * evaluator.nominal_block_seconds
        simulate_policies(*arguments)

    monkeypatch.setattr(policy_evaluator, "simulate_policies", simulate_and_advance_clock)
    for module in (policy_evaluator, budget_module):
        monkeypatch.setattr(module, "perf_counter", lambda: clock.seconds)

    def select_root_action(block_count, change_penalty=0.0):
        policy = concatenate_rules(create_rules(np.array([setup.get_ground_action("switch")]), 1, 4))
        search = RolloutSearch(evaluator, to_int_array(()), change_penalty, False, np.random.default_rng(0))
        result = search.select_root_action(policy, ComputeBudget(block_count * evaluator.nominal_block_seconds))
        return result, clock.seconds / evaluator.nominal_block_seconds

    return select_root_action


@pytest.mark.parametrize("block_count", [1.5, 4.5, 5.5, 12, 40])
def test_value_is_estimated_if_one_block_fits(run_search, block_count):
    result, _ = run_search(block_count)
    assert result.value.mean == approx(OPTIMAL_VALUE, abs=0.15)


@pytest.mark.parametrize("block_count", [0.5, 1.5, 4.5, 40])
def test_search_simulates_no_more_blocks_than_fit(run_search, block_count):
    _, simulated_block_count = run_search(block_count)
    assert simulated_block_count <= block_count


@pytest.mark.parametrize(("change_penalty", "expected_option_count"), [(0.0, 1), (0.1, 0)])
def test_policy_acts_without_a_comparison_unless_changes_have_a_penalty(
    run_search, change_penalty, expected_option_count
):
    result, _ = run_search(0.5, change_penalty)
    assert len(result.root_action) == expected_option_count
