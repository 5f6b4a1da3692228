"""Random missions with short forms behave like their reference lowering to the core language."""

import random

import pytest
from pytest import approx

from stratagem.agent import ImpossibleObservation, Mission, Report, Settings
from stratagem.simulations import simulate
from tests.support.enumeration_oracle import ExactPosterior, get_states, list_predicates, make_payoff_function
from tests.support.reference_lowering import (
    CONSTRUCTS,
    ReferencePlanChecker,
    generate_short_form_mission,
    list_all_plans,
    lower_mission,
    lower_plan,
)

CHANCE_NODES = ["wind", "spark", "fire"]
CASES = [(construct, seed) for construct in CONSTRUCTS for seed in range(8)] + [("all", seed) for seed in range(50)]

for_each_case = pytest.mark.parametrize(("construct", "seed"), CASES)


def generate_case(construct, seed):
    """Return a mission dictionary that uses one construct, or "all"."""
    return generate_short_form_mission(f"{construct} {seed}", CONSTRUCTS if construct == "all" else [construct])


def find_violations(data, steps):
    return ReferencePlanChecker(data, steps).violations


def list_feasible_plans(data):
    return [steps for steps in list_all_plans(data) if not find_violations(data, steps)]


def compute_reference_moments(core, steps, observations=None, last_completed_step=0):
    """Return the mean and standard deviation of a plan's value in the lowered mission `core`."""
    posterior = ExactPosterior(core, steps, list_predicates(core, "goals"), observations, last_completed_step)
    return posterior.compute_payoff_moments(make_payoff_function(core, steps))


@for_each_case
def test_plan_value_matches_reference(agent, construct, seed):
    data = generate_case(construct, seed)
    mission = Mission.parse(data)
    for steps in random.Random(seed).sample(list_all_plans(data), 2):
        mean, std = compute_reference_moments(lower_mission(data), steps)
        exact = agent.evaluate(mission, steps).value
        assert (exact.mean, exact.std) == approx((mean, std), abs=1e-7)
    sampled = agent.evaluate(mission, steps, Settings(method="sampled", seconds=0.01)).value
    assert sampled.mean == approx(mean, abs=5 * sampled.stderr + 1e-9)


@for_each_case
def test_plan_violations_match_reference(agent, construct, seed):
    data = generate_case(construct, seed)
    mission = Mission.parse(data)
    for steps in random.Random(seed).sample(list_all_plans(data), 2):
        assert set(agent.evaluate(mission, steps).violated) == find_violations(data, steps)


@for_each_case
def test_search_finds_optimum_of_reference(agent, construct, seed):
    data = generate_case(construct, seed)
    core = lower_mission(data)
    feasible_plans = list_feasible_plans(data)
    plan = agent.plan(Mission.parse(data))
    assert plan.optimal
    assert plan.steps in feasible_plans
    expected_mean, _ = compute_reference_moments(core, plan.steps)
    assert plan.value.mean == approx(expected_mean, abs=1e-9)
    core_mission = Mission.parse(core)
    for steps in random.Random(seed).sample(feasible_plans, min(len(feasible_plans), 12)):
        assert plan.value.mean >= agent.evaluate(core_mission, steps).value.mean - 1e-9


@for_each_case
@pytest.mark.slow
def test_genetic_search_returns_feasible_plan(agent, construct, seed):
    data = generate_case(construct, seed)
    steps = agent.plan(Mission.parse(data), Settings(search="genetic", evaluations=40)).steps
    assert steps in list_all_plans(data)
    assert not find_violations(data, steps)


@pytest.mark.parametrize("seed", range(40))
def test_exhaustive_search_evaluates_exactly_the_feasible_plans(agent, seed):
    data = generate_short_form_mission(seed, ["duration", "stock", "by_step"])
    # These goals make every action relevant at every step.
    data["goals"] = [{"node": name, "is": get_states(data, name)[1:], "at": "1..3"} for name in data["actions"]]
    plan = agent.plan(Mission.parse(data | {"objective": "sum"}))
    assert plan.evaluations == len(list_feasible_plans(data))


class ReferenceRun:
    """The history of a run, with the checks of a decision against the reference lowering."""

    def __init__(self, data):
        self._data = data
        self._core = lower_mission(data)
        self._executed_steps = []
        self._observations = {}  # In terms of the lowered mission.
        self._posterior = None

    def execute_step(self, planned_actions, rng):
        """Record and return the next step's actions: the planned ones that can start, and some random aborts."""
        in_progress = ReferencePlanChecker(self._data, self._executed_steps).in_progress
        actions = {name: state for name, state in planned_actions.items() if name not in in_progress}
        actions |= {name: get_states(self._data, name)[0] for name in in_progress if rng.random() < 0.3}
        self._executed_steps.append(actions)
        return actions

    def try_observe(self, observed):
        """Record the latest step's observations, unless they have probability 0. Return whether they are recorded."""
        step = len(self._executed_steps)
        observations = dict(self._observations)
        for name, state in observed.items():
            core_name = f"{name}_report" if f"{name}_report" in self._core["effects"] else name
            observations[core_name, step] = state
        predicates = [(name, get_states(self._data, name)[-1:], step) for name in CHANCE_NODES]
        core_steps = lower_plan(self._data, self._executed_steps)
        posterior = ExactPosterior(self._core, core_steps, predicates, observations, step)
        if not posterior.evidence_probability:
            return False
        self._observations = observations
        self._posterior = posterior
        return True

    def assert_belief_matches(self, decision):
        assert decision.belief.keys() == set(CHANCE_NODES)
        for index, name in enumerate(CHANCE_NODES):
            last_state = get_states(self._data, name)[-1]
            assert decision.belief[name][last_state] == approx(self._posterior.compute_probability(index), abs=1e-9)
        expected_rate, _ = self._posterior.compute_parameter_moments(self._core["parameters"]["rate"])
        assert decision.parameters["rate"].mean == approx(expected_rate, abs=1e-7)

    def assert_resources_match(self, decision):
        checker = ReferencePlanChecker(self._data, self._executed_steps)
        assert decision.stock == checker.stock
        assert {name: dict(execution) for name, execution in decision.under_way.items()} == checker.in_progress

    def assert_plan_matches(self, decision):
        step = len(self._executed_steps)
        assert decision.plan.steps[:step] == self._executed_steps
        idle_completion = self._executed_steps + [{}] * (self._data["horizon"] - step)
        unavoidable_violations = find_violations(self._data, idle_completion)
        assert set(decision.violated) == find_violations(self._data, decision.plan.steps) == unavoidable_violations
        if not decision.lost_goals:
            core_steps = lower_plan(self._data, decision.plan.steps)
            expected_mean, _ = compute_reference_moments(self._core, core_steps, self._observations, step)
            assert decision.plan.value.mean == approx(expected_mean, abs=1e-7)


@for_each_case
def test_run_decisions_match_reference(any_agent, construct, seed):
    data = generate_case(construct, seed)
    rng = random.Random(seed)
    reference = ReferenceRun(data)
    run_id = any_agent.start_run(Mission.parse(data)).id
    for step, planned_actions in enumerate(rng.choice(list_all_plans(data)), 1):
        actions = reference.execute_step(planned_actions, rng)
        observed = {name: rng.choice(get_states(data, name)) for name in CHANCE_NODES if rng.random() < 0.4}
        if not reference.try_observe(observed):
            with pytest.raises(ImpossibleObservation):
                any_agent.observe(run_id, Report(step=step, observed=observed, done=actions))
            observed = {}
            assert reference.try_observe(observed)
        decision = any_agent.observe(run_id, Report(step=step, observed=observed, done=actions))
        reference.assert_belief_matches(decision)
        reference.assert_resources_match(decision)
        reference.assert_plan_matches(decision)


@pytest.mark.parametrize("seed", range(8))
def test_simulated_mean_payoff_matches_plan_value(agent, seed):
    data = generate_case("all", seed)
    data["events"]["wind"]["seen"] = "before"
    mission = Mission.parse(data)
    result = simulate(agent, mission, 400, "fixed")
    assert result.mean == approx(agent.plan(mission).value.mean, abs=4 * result.stderr + 0.01)
