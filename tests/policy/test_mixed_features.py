"""`solve` and the default planner against expectimax, on random missions that combine many features."""

import numpy as np
import pytest

from stratagem.agent import Amendment, Mission, Report, Settings
from stratagem.agent.policy.methods import factored_values
from tests.support.factored_missions import force_factored_model
from tests.support.mixed_missions import ACTIONS, MixedOracle, generate_mixed_mission

SETTINGS = Settings(evaluations=300, cores=1, change_penalty=0)
FACTORED_VARIANT = 1
VARIANTS = (
    {"is_observed": True},
    {"is_observed": True},
    {},
    {"has_limits": True},
    {"is_observed": True, "has_limits": True},
    {"is_observed": True, "has_prior": True},
)


@pytest.fixture
def document(seed, monkeypatch):
    """The mission of `seed`. The variants need each of the exact methods."""
    variant = seed % len(VARIANTS)
    if variant == FACTORED_VARIANT:
        force_factored_model(monkeypatch)
        monkeypatch.setattr(factored_values, "has_small_flat_model", lambda _: False)
    return generate_mixed_mission(seed, **VARIANTS[variant])


def sample_observation(beliefs, rng):
    """Return a key of the unnormalized `beliefs`, with its normalized belief."""
    totals = np.array([sum(belief.values()) for belief in beliefs.values()])
    index = rng.choice(len(totals), p=totals / totals.sum())
    observation, belief = list(beliefs.items())[index]
    return observation, {state: weight / totals[index] for state, weight in belief.items()}


def format_states(items):
    return {name: "true" if value else "false" for name, value in items}


@pytest.mark.parametrize("seed", range(18))
def test_solve_matches_expectimax(agent, document):
    solution = agent.solve(Mission.parse(document), SETTINGS)
    optimum = pytest.approx(MixedOracle(document).compute_optimum(), abs=1e-4)
    assert (solution.value.mean, solution.upper_bound) == (optimum, optimum)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(18))
def test_each_action_is_optimal_under_a_pin(agent, document, seed):
    rng = np.random.default_rng(seed)
    pinned_value = int(rng.integers(2))
    oracle = MixedOracle(document, pins={(3, "a"): pinned_value})
    run = agent.start_run(Mission.parse(document), SETTINGS)
    pin = {"step": 3, "act": format_states([("a", pinned_value)])}
    decision = agent.amend_run(run.id, Amendment.parse({"pin": pin}))
    early, belief = sample_observation(oracle.list_initial_beliefs(), rng)
    past_actions = ()
    while decision.step and not any(state.is_terminated for state in belief):
        if early:
            decision = agent.observe(run.id, Report(step=decision.step, observed=format_states(early)))
        action = tuple(int(name in decision.act) for name in ACTIONS)
        action_values = oracle.compute_action_values(belief, past_actions)
        assert action_values[action] == pytest.approx(max(action_values.values()))
        past_actions += (action,)
        (late, early), belief = sample_observation(oracle.update_belief(belief, decision.step, action)[1], rng)
        decision = agent.observe(run.id, Report(step=decision.step, done=decision.act, observed=format_states(late)))
