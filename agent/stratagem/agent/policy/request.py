"""One request to `solve`: the validation of its arguments, and the division of its budget."""

import numpy as np

from stratagem.agent.errors import InvalidInput
from stratagem.agent.model.lowering.compiler import compile_mission
from stratagem.agent.model.schema.mission import Mission
from stratagem.agent.policy.file_format import PolicyFileArgument
from stratagem.agent.policy.interface import SolveTask
from stratagem.agent.policy.loading import load_policy, load_policy_file
from stratagem.agent.policy.messages import DEFAULT_SOLVE_SECONDS, Solution, SolveProgressCallback, validate_rule_count
from stratagem.agent.policy.rules.fitting import fit_decision_list, load_rule_kernel, validate_rule_support
from stratagem.agent.policy.solver import PolicySolver
from stratagem.agent.requests import Settings
from stratagem.agent.runtime.cancellation import CancellationToken

_POLICY_FRACTION = 0.6  # Of the budget, if a decision list is requested too.


def solve_mission(
    mission: Mission,
    settings: Settings,
    token: CancellationToken,
    *,
    rules: int | None,
    policy_file: PolicyFileArgument,
    on_progress: SolveProgressCallback | None,
) -> Solution:
    """Implement `Agent.solve`. The budget starts before the mission is compiled."""
    if settings.seconds is None and settings.evaluations is None:
        settings = settings.model_copy(update={"seconds": DEFAULT_SOLVE_SECONDS})
    if settings.policy != "replan":
        message = f"must be replan, since `solve` optimizes a closed-loop policy, got {settings.policy}; or use `plan`"
        raise InvalidInput(message, ("settings", "policy"))
    if rules is not None:
        validate_rule_count(rules)
        load_rule_kernel()
    budget = settings.start_budget(token)
    model = compile_mission(mission)
    previous = load_policy_file(model, policy_file)
    solver = PolicySolver(model, settings, budget, previous, on_progress)
    if rules is None:
        return solver.compute_solution(1.0)
    validate_rule_support(model)
    solution = solver.compute_solution(_POLICY_FRACTION)
    task = SolveTask(model, settings, np.random.default_rng([settings.seed, rules]), lambda *_: None)
    decision_list = fit_decision_list(task, rules, budget, load_policy(model, solution.policy_file))
    return solution.model_copy(update={"rules": decision_list, "seconds": budget.elapsed_seconds})
