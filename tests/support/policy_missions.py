"""Small missions for each method of `solve`, and ways to follow a policy."""

from functools import partial

import pytest

from stratagem.agent import LocalAgent, Mission, Settings, parse_mission
from stratagem.agent.policy import solver
from stratagem.agent.policy.methods.decision_list import DecisionListPolicy
from stratagem.agent.policy.methods.registry import COMPETING_METHODS, POLICY_TYPE_BY_METHOD
from tests.support.lookahead_missions import WAITING

# A run with this time limit follows its policy without a search.
FOLLOWING = Settings(seconds=1e-4, cores=1)
SOLVING = Settings(evaluations=400, cores=1)

# A broken machine earns nothing. Its repair costs 2, and it then works at once.
MACHINE = {
    "name": "machine",
    "horizon": 4,
    "actions": {"repair": {}},
    "effects": {
        "broken": {"rules": [{"if": {"repair": True}, "p": 0}, {"if": {"prev.broken": True}, "p": 1}, {"p": 0.3}]}
    },
    "rewards": {"output": "3 * (1 - broken)", "repairs": "-2 * repair"},
}
# The same machine, whose state only a noisy sensor shows.
HIDDEN_MACHINE = MACHINE | {"effects": {"broken": MACHINE["effects"]["broken"] | {"seen": {"accuracy": 0.8}}}}
ONGOING_KEYS = {"horizon": "ongoing", "discount": 0.8, "window": 8}
# A risky attempt succeeds more often, but the constraint allows only one.
CONSTRAINED = {
    "name": "constrained",
    "horizon": 3,
    "objective": "sum",
    "actions": {"attempt": {}},
    "effects": {
        "done": {"rules": [{"if": {"attempt": True}, "p": 0.6}, {"p": 0}]},
        "harm": {"rules": [{"if": {"prev.harm": True}, "p": 1}, {"if": {"attempt": True}, "p": 0.1}, {"p": 0}]},
    },
    "goals": [{"node": "done", "at": step, "weight": step} for step in (1, 2, 3)],
    "constraints": [{"node": "harm", "at": 3, "max": 0.15}],
}

MISSION_BY_METHOD = {
    "dynamic-programming": Mission.parse(MACHINE),
    "point-based": Mission.parse(HIDDEN_MACHINE),
    "belief-tree": parse_mission(WAITING),
    "decision-list": Mission.parse(MACHINE),
    "value-function": Mission.parse(MACHINE),
    "open-loop": Mission.parse(CONSTRAINED),
}


def solve_by_competing_method(policy_type, mission, settings=SOLVING, **arguments):
    """Solve `mission` as if no closed-loop method other than `policy_type` applied."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(solver, "list_optimizing_methods", lambda _: ())
        monkeypatch.setattr(solver, "COMPETING_METHODS", (policy_type,))
        return LocalAgent().solve(mission, settings, **arguments)


solve_by_decision_list = partial(solve_by_competing_method, DecisionListPolicy)


def solve_by_method(method):
    """Return the solution of the mission for `method`."""
    policy_type = POLICY_TYPE_BY_METHOD[method]
    solve = partial(solve_by_competing_method, policy_type) if policy_type in COMPETING_METHODS else LocalAgent().solve
    solution = solve(MISSION_BY_METHOD[method], SOLVING)
    assert solution.method == method
    return solution


def compute_machine_value(step_count, discount=1.0):
    """Return the optimal value of `MACHINE` by backward induction."""
    working_value = 0.0
    broken_value = 0.0
    for _ in range(step_count):
        repair_value = 1 + discount * working_value
        idle_value = 0.7 * (3 + discount * working_value) + 0.3 * discount * broken_value
        broken_value = max(repair_value, discount * broken_value)
        working_value = max(repair_value, idle_value)
    return working_value
