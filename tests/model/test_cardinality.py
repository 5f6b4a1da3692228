"""Cardinality constraints in conditions: `at_least`, `at_most`, `of` and `are`."""

import numpy as np
import pytest
from pytest import approx
from scipy import stats

from stratagem.agent import Report, Settings, parse_mission
from stratagem.agent.model.lowering.compiler import compile_mission

TRUCK_PROBABILITY = 0.6
COUNT_RANGES = [(100, 60, 100), (100, 1, 100), (100, 100, 100), (100, 55, 62), (301, 0, 175), (400, 243, 400)]


@pytest.fixture(scope="module", params=COUNT_RANGES, ids=str)
def count_range(request):
    """The number of parents, and the minimum and maximum count."""
    return request.param


@pytest.fixture(scope="module")
def fleet_mission(count_range):
    parent_count, min_count, max_count = count_range
    return parse_mission(f"""
        sets: {{truck: 1..{parent_count}}}
        events: {{up_<truck>: {{p: {TRUCK_PROBABILITY}}}}}
        effects:
          enough:
            rules: [{{if: {{at_least: {min_count}, at_most: {max_count}, of: [up_<truck>]}}, is: true}}, {{is: false}}]
        goals: [{{node: enough}}]
    """)


def test_count_of_independent_parents_is_binomial(agent, fleet_mission, count_range):
    parent_count, min_count, max_count = count_range
    binomial = stats.binom(parent_count, TRUCK_PROBABILITY)
    expected = binomial.cdf(max_count) - binomial.cdf(min_count - 1)
    assert agent.evaluate(fleet_mission, [{}], Settings(method="exact")).value.mean == approx(expected, rel=1e-9)


def test_encoding_size_is_linear_in_parent_count(fleet_mission, count_range):
    parent_count, _, _ = count_range
    assert len(compile_mission(fleet_mission).network.parent_distances) < 150 * parent_count


@pytest.mark.parametrize(("parent_count", "min_count"), [(300, 270), (1000, 900)])
@pytest.mark.parametrize("is_reached", [True, False])
@pytest.mark.slow
def test_observed_count_updates_hidden_parents(agent, parent_count, min_count, is_reached):
    mission = parse_mission(f"""
        sets: {{t: 1..{parent_count}}}
        effects:
          up_<t>: {{rules: [{{p: 0.9}}]}}
          ok: {{rules: [{{if: {{at_least: {min_count}, of: [up_<t>]}}, is: true}}, {{is: false}}]}}
        goals: [{{node: ok}}]
    """)
    belief = agent.observe(agent.start_run(mission).id, Report(step=1, observed={"ok": is_reached}, done={})).belief
    counts = np.arange(min_count, parent_count + 1) if is_reached else np.arange(min_count)
    expected = np.average(counts, weights=stats.binom.pmf(counts, parent_count, 0.9)) / parent_count
    marginals = [belief[f"up_{member}"]["true"] for member in range(1, parent_count + 1)]
    assert np.mean(marginals) == approx(expected, abs=0.002)


def test_are_selects_counted_states(agent):
    mission = parse_mission("""
        sets: {n: [a, b, c]}
        events: {tyre_<n>: {states: [new, worn, flat], p: {new: 0.5, worn: 0.3, flat: 0.2}}}
        effects: {ok: {rules: [{if: {at_least: 2, of: [tyre_<n>], are: [new, worn]}, is: true}, {is: false}]}}
        goals: [{node: ok}]
    """)
    assert agent.evaluate(mission, [{}]).value.mean == approx(0.8**3 + 3 * 0.8**2 * 0.2)
