"""`solve` saves the alpha vectors of a mission with hidden state, and a run follows them."""

import json

import numpy as np
import pytest
from pytest import approx

from stratagem.agent import InvalidInput, Mission, Settings, load_mission
from stratagem.agent.model.lowering.compiler import compile_mission
from stratagem.agent.policy.loading import load_policy
from stratagem.agent.policy.stored_arrays import StoredArray
from tests.support.policy_missions import FOLLOWING, HIDDEN_MACHINE, ONGOING_KEYS, SOLVING

# The price is known before each decision, so each of its values has its own block and its own first belief.
PRICED_MACHINE = Mission.parse(
    HIDDEN_MACHINE
    | {
        "events": {"is_cheap": {"p": 0.25, "seen": "before"}},
        "rewards": {"output": "3 * (1 - broken)", "repairs": "-(2 - 1.5 * is_cheap) * repair"},
    }
)


def compute_optimal_value(broken_probability, step_count):
    """Return the value of `PRICED_MACHINE` by expectimax, before the price is known."""
    if step_count == 0:
        return 0.0

    def compute_step_value(probability):
        value = 3 * (1 - probability)
        for broken_likelihood in (0.8, 0.2):
            evidence = probability * broken_likelihood + (1 - probability) * (1 - broken_likelihood)
            value += evidence * compute_optimal_value(probability * broken_likelihood / evidence, step_count - 1)
        return value

    idle_value = compute_step_value(0.3 + 0.7 * broken_probability)
    repair_value = compute_step_value(0.0)
    return 0.25 * max(idle_value, repair_value - 0.5) + 0.75 * max(idle_value, repair_value - 2)


def read_array(fields):
    return StoredArray.parse(fields).to_array(fields["dtype"], fields["shape"], ())


def write_array(fields, array):
    fields.update(StoredArray.from_array(np.asarray(array), fields["dtype"]).model_dump())


@pytest.fixture
def document(agent):
    return json.loads(agent.solve(PRICED_MACHINE, SOLVING).policy_file)


def test_value_and_bound_match_expectimax(agent):
    solution = agent.solve(PRICED_MACHINE, SOLVING)
    expected = compute_optimal_value(0.0, 4)
    assert solution.method == "point-based"
    assert (solution.value.mean, solution.upper_bound) == approx((expected, expected), abs=1e-5)


def test_first_observation_of_a_hidden_initial_state_counts(agent):
    effects = {
        "prize": {"initial": 0.5, "value": "prev.prize", "seen": "never"},
        "hint": {"value": "prev.prize if bernoulli(0.8) else not prev.prize", "seen": "before"},
    }
    rewards = {"win": "guess == prev.prize"}
    mission = Mission.parse({"horizon": 2, "actions": {"guess": {}}, "effects": effects, "rewards": rewards})
    assert agent.solve(mission, SOLVING).value.mean == approx(2 * 0.8)


def test_continued_solve_keeps_the_value(agent):
    mission = Mission.parse(HIDDEN_MACHINE | ONGOING_KEYS)
    first = agent.solve(mission, SOLVING)
    second = agent.solve(mission, Settings(evaluations=1, cores=1), policy_file=first.policy_file)
    assert second.value.mean == approx(first.value.mean, abs=1e-3)


def test_order_of_the_stored_states_does_not_matter(document):
    model = compile_mission(PRICED_MACHINE)
    expected = load_policy(model, json.dumps(document).encode()).policy.serialize_parameters()
    parameters = document["parameters"]
    counts = read_array(parameters["counts"])
    rows = np.split(read_array(parameters["values"]), counts.cumsum()[:-1])
    order = np.arange(counts.size).reshape(counts.shape)[:, ::-1].ravel()
    write_array(parameters["values"], np.concatenate([rows[index] for index in order]))
    write_array(parameters["counts"], counts[:, ::-1])
    write_array(parameters["states"]["states"], read_array(parameters["states"]["states"])[::-1])
    assert load_policy(model, json.dumps(document).encode()).policy.serialize_parameters().values == expected.values


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("counts", 0, "counts: must be from 1 to"),
        ("counts", 30_000, "counts: must be from 1 to"),
        ("counts", 100, "counts: must be equal for states"),
        ("actions", 2, "actions: must be from -1 to 1"),
        ("values", np.nan, "must have finite numbers"),
    ],
)
def test_invalid_element_is_rejected(agent, document, name, value, message):
    array = read_array(document["parameters"][name])
    array.flat[0] = value
    write_array(document["parameters"][name], array)
    with pytest.raises(InvalidInput, match=message):
        agent.start_run(PRICED_MACHINE, FOLLOWING, policy_file=json.dumps(document).encode())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("path", "best_known"),
    [
        ("pomdp/tiger-grid.pomdp", 2.290),
        ("pomdp/RockSample_7_8.pomdpx", 20.885),
        ("missions/maintenance/imprl-4-of-4.json", -747.54),
    ],
)
def test_solve_is_within_one_percent_of_the_best_known_value(agent, shared, path, best_known):
    solution = agent.solve(load_mission(shared / path), Settings(evaluations=15_000, cores=1))
    assert best_known - 0.01 * abs(best_known) < solution.value.mean < solution.upper_bound
