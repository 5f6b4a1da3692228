"""A ring of machines, which needs a factored model, and its optimal values by backward induction on full matrices."""

from itertools import product

import numpy as np

from stratagem.agent.execution.planners import preparation
from stratagem.agent.runtime.lru_cache import WeightedLruCache

MACHINE_COUNT = 3
REPAIR_COST = 0.75


def force_factored_model(monkeypatch, load_seconds=0.3):
    """Make no mission fit a flat model, and limit the backups before a run to an estimated `load_seconds`."""
    monkeypatch.setattr(preparation, "_cache", WeightedLruCache(1))
    monkeypatch.setattr(preparation, "create_flattening_options", lambda _: preparation.FlatteningOptions(max_work=0))
    monkeypatch.setattr(preparation, "MICROSECONDS_PER_SECOND", 1e6 * load_seconds / 0.3)


def create_ring_document(horizon, discount=1.0, double_pay_step=None):
    """Return the mission. A machine fails more often if the previous one is down, and one crew repairs them."""
    names = range(MACHINE_COUNT)
    survival = "bernoulli(0.9 if prev.up{} else 0.6)"
    pay = f"(1 + (step == {double_pay_step}))" if double_pay_step else "1"
    return {
        "horizon": horizon,
        "discount": discount,
        "resources": {"crew": 1},
        "actions": {f"repair{name}": {"uses": {"crew": 1}} for name in names},
        "effects": {
            f"up{name}": {
                "initial": name > 0,
                "value": f"repair{name} or (prev.up{name} and {survival.format((name - 1) % MACHINE_COUNT)})",
            }
            for name in names
        },
        "rewards": {f"output{name}": f"{name + 1} * {pay} * up{name}" for name in names}
        | {f"cost{name}": f"-{REPAIR_COST} * repair{name}" for name in names},
    }


def compute_ring_action_values(horizon, discount=1.0, double_pay_step=None, idle_step=None):
    """Return the initial value [action], where action 0 is idle and action 1 + i repairs machine i."""
    states = np.array(list(product((0, 1), repeat=MACHINE_COUNT)))
    is_repaired = np.eye(MACHINE_COUNT + 1, MACHINE_COUNT, k=-1)
    survival = states * np.where(np.roll(states, 1, axis=1), 0.9, 0.6)
    up_probabilities = np.maximum(survival[:, None], is_repaired)[:, :, None]  # [state, action, 1, machine]
    transitions = np.where(states, up_probabilities, 1 - up_probabilities).prod(axis=3)
    outputs = states @ np.arange(1, MACHINE_COUNT + 1)
    values = np.zeros(len(states))
    for step in range(horizon, 0, -1):
        next_values = (1 + (step == double_pay_step)) * outputs + discount * values
        action_values = transitions @ next_values - REPAIR_COST * is_repaired.sum(axis=1)
        values = action_values[:, 0] if step == idle_step else action_values.max(axis=1)
    return action_values[2 ** (MACHINE_COUNT - 1) - 1]
