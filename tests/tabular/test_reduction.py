"""A reduced flat model has the values of the full one, in every state that a run can reach."""

import random

import numpy as np
import pytest
from pytest import approx

from stratagem.agent.execution.planners.flat_policy import create_flat_solution
from stratagem.agent.runtime.arrays import UNKNOWN
from stratagem.agent.tabular import reduction
from stratagem.agent.tabular.flattening import FlatteningOptions, get_flat_model
from stratagem.agent.tabular.limits import NotTabularError
from tests.support.legal_missions import generate_legal_mission
from tests.support.runs import RunDriver
from tests.support.tabular_missions import compile_document


@pytest.fixture(autouse=True)
def reduce_small_models(monkeypatch):
    monkeypatch.setattr(reduction, "MIN_COMBINATION_COUNT", 2)
    monkeypatch.setattr(reduction, "MIN_OMITTED_ACTION_COUNT", 0)


def create_road_document(length):
    """Return a mission on a one-way road, at each position of which an item may be collected. `wave` does nothing."""
    effects = {
        f"item{index}": {"initial": True, "value": f"prev.item{index} and not (take{index} and prev.at == {index})"}
        for index in range(length)
    }
    effects["at"] = {"range": f"0..{length}", "value": f"min(prev.at + (move and bernoulli(0.8)), {length})"}
    return {
        "horizon": 2 * length,
        "resources": {"hand": 1},
        "actions": {name: {"uses": {"hand": 1}} for name in ("move", "wave", *(f"take{i}" for i in range(length)))},
        "effects": effects,
        "rewards": {
            f"gain{index}": f"{index + 1} * (take{index} and prev.at == {index} and prev.item{index})"
            for index in range(length)
        },
    }


def generate_latch_document(seed):
    """Return a random mission whose Boolean effects mostly change in one direction only."""
    rng = random.Random(seed)
    names = [f"x{index}" for index in range(5)]

    def sample_conjunction(*other_literals):
        literals = [*(f"{prefix}prev.{name}" for name in names for prefix in ("", "not ")), "a", "b", *other_literals]
        return " and ".join(rng.sample(literals, rng.randint(1, 3)))

    forms = ["prev.{} or ({})", "prev.{} and not ({})", "prev.{} != ({})"]
    effects = {
        name: {
            "initial": 0.5,
            "value": rng.choices(forms, [3, 3, 1])[0].format(name, sample_conjunction("bernoulli(0.6)")),
        }
        for name in names
    }
    rewards = {f"gain{index}": f"{rng.randint(-3, 5)} * ({sample_conjunction()})" for index in range(2)}
    return {"horizon": 4, "actions": {"a": {}, "b": {}}, "effects": effects, "rewards": rewards}


def assert_values_are_preserved(document):
    model = compile_document(document)
    full, reduced = (get_flat_model(model, FlatteningOptions(is_reduced=option)) for option in (False, True))
    states = reduced.find_states(list(full.states.T), len(full.states))
    assert (states != UNKNOWN).all()
    expected, values = (create_flat_solution(flat).solver.state_values.upper for flat in (full, reduced))
    assert values[:, states] == approx(expected)
    return full, reduced


@pytest.mark.parametrize("seed", [*range(4), *range(12, 80)])
def test_random_latches_keep_their_values(seed):
    assert_values_are_preserved(generate_latch_document(seed))


@pytest.mark.parametrize("seed", [0, *range(12, 24)])
def test_illegal_commands_stay_illegal(seed):
    full, reduced = assert_values_are_preserved(generate_legal_mission(seed))
    states = reduced.find_states(list(full.states.T), len(full.states))
    actions = [full.actions.tolist().index(choices) for choices in reduced.actions.tolist()]
    expected = full.stages[0].transitions.is_legal[:, actions]
    assert np.array_equal(reduced.stages[0].transitions.is_legal[states], expected)


def test_passed_items_and_an_action_without_effect_are_dropped():
    _, reduced = assert_values_are_preserved(create_road_document(5))
    assert (len(reduced.states), len(reduced.actions)) == (2 * 5, 1 + 1 + 5)


def test_run_stays_exact_in_merged_states(agent):
    run = RunDriver(agent, create_road_document(4), evaluations=50)
    decision = run.send_report(1, done={"move": True}, observed={"at": 1})
    assert (decision.act, decision.lookahead.method) == ({"take1": "true"}, "exact")


def test_search_starts_again_if_merging_does_not_pay(monkeypatch):
    monkeypatch.setattr(reduction, "_TRIAL_STATE_COUNT", 2)
    monkeypatch.setattr(reduction, "_MIN_CHANGED_FRACTION", 1.1)
    full, reduced = assert_values_are_preserved(create_road_document(3))
    assert len(reduced.states) == len(full.states)


def test_state_with_too_many_outcomes_ends_the_search():
    effects = {f"y{index}": {"value": f"prev.y{index} != bernoulli(0.1)"} for index in range(20)}
    model = compile_document({"horizon": 2, "effects": effects, "rewards": {f"gain_{name}": name for name in effects}})
    with pytest.raises(NotTabularError, match="for one state"):
        get_flat_model(model, FlatteningOptions(max_state_work=10_000))
