"""`solve`: algorithm selection among the solution methods, within one compute budget.

1. The first method that converges to the optimum and fits the mission is used.
2. Otherwise each approximate method has a short trial, and the best continues with the remaining time.
3. Without any closed-loop method, the policy is the best open-loop plan.
"""

from collections.abc import Sequence
from functools import partial, reduce
from math import hypot

import numpy as np

from stratagem.agent.execution.ongoing.truncation import bound_omitted_return
from stratagem.agent.model.compiled_mission import CompiledMission
from stratagem.agent.policy.file_format import StoredValue
from stratagem.agent.policy.interface import MethodResult, SavedPolicy, SolveTask
from stratagem.agent.policy.loading import LoadedPolicy, load_policy, serialize_policy
from stratagem.agent.policy.messages import Solution, SolutionValue, SolveProgress, SolveProgressCallback
from stratagem.agent.policy.methods.open_loop import OpenLoopPolicy
from stratagem.agent.policy.methods.registry import COMPETING_METHODS, TABULAR_METHODS, list_optimizing_methods
from stratagem.agent.requests import Settings
from stratagem.agent.runtime.budget import ComputeBudget
from stratagem.agent.runtime.cancellation import raise_if_cancelled
from stratagem.agent.tabular.routing import is_tabular

# Fractions of the budget that remains at each point.
_METHOD_FRACTION = 0.96  # The rest is for writing the file and reading it back.
_TRIAL_FRACTION = 0.3  # For the trials of all competing methods together.

_MIN_PROGRESS_INTERVAL_SECONDS = 0.2
_SIGNIFICANT_Z_SCORE = 2.0


def _is_significantly_better(value: MethodResult | StoredValue, other: MethodResult) -> bool:
    return value.mean - other.mean > _SIGNIFICANT_Z_SCORE * hypot(value.stderr, other.stderr)


class PolicySolver:
    """Runs one `solve`.

    Args:
        model: The mission.
        settings: The seed, the cores and the inference method.
        budget: The budget of the whole request, whose clock gives the reported times.
        previous: A policy to continue from.
        on_progress: Called when a method starts, and at intervals while it reports progress.
    """

    def __init__(
        self,
        model: CompiledMission,
        settings: Settings,
        budget: ComputeBudget,
        previous: LoadedPolicy | None,
        on_progress: SolveProgressCallback | None,
    ) -> None:
        self._model = model
        self._settings = settings
        self._budget = budget
        self._previous = previous
        self._on_progress = on_progress
        self._rng = np.random.default_rng(settings.seed)
        self._next_progress_seconds = 0.0
        self._upper_bounds: list[float] = []  # Each holds for all policies, whichever method gave it.

    def compute_solution(self, budget_fraction: float) -> Solution:
        """Optimize a policy with `budget_fraction` of the remaining budget. The result has no `rules`."""
        model = self._model
        budget = self._budget.create_sub_budget(_METHOD_FRACTION * budget_fraction)
        result = self._keep_better_previous(self._run_suitable_method(budget), budget)
        upper_bound = self._select_upper_bound(result)
        content = serialize_policy(model, result, upper_bound)
        load_policy(model, content)  # This proves that the file is valid, and lets the next run start at once.
        step_count = result.step_count
        return Solution(
            value=SolutionValue(mean=result.mean, stderr=result.stderr),
            upper_bound=upper_bound,
            method=result.policy.method,
            seconds=self._budget.elapsed_seconds,
            episodes=result.episode_count,
            steps=step_count,
            truncation_bounds=bound_omitted_return(model, step_count) if step_count else [],
            violated=list(result.violated),
            policy_file=content,
        )

    def _select_upper_bound(self, result: MethodResult) -> float | None:
        """Return the least upper bound. That of the previous file counts unless the value of `result` exceeds it."""
        upper_bounds = list(self._upper_bounds)
        stored_bound = self._previous.stored_upper_bound if self._previous else None
        if stored_bound is not None and stored_bound >= result.mean:
            upper_bounds.append(stored_bound)
        return min(upper_bounds, default=None)

    def _run_suitable_method(self, budget: ComputeBudget) -> MethodResult:
        """Return the result of the method that suits the mission."""
        model = self._model
        optimizing_methods = list_optimizing_methods(model)
        competing_methods = COMPETING_METHODS
        if model.objective.constraints:  # A run meets them by allocating risk to a fixed plan at each step.
            optimizing_methods = ()
            competing_methods = ()
        elif is_tabular(model, "run", self._settings):
            optimizing_methods = TABULAR_METHODS
            competing_methods = ()
        for policy_type in optimizing_methods:
            if result := self._run_method(policy_type, budget.create_sub_budget(1.0)):
                return result
        result = self._run_competition(competing_methods, budget) or self._run_method(OpenLoopPolicy, budget)
        assert result is not None
        return result

    def _run_competition(self, policy_types: Sequence[type[SavedPolicy]], budget: ComputeBudget) -> MethodResult | None:
        """Continue the method with the best trial, or the earlier one in a tie, and evaluate it on new episodes."""
        trials: list[MethodResult] = []
        for index, policy_type in enumerate(policy_types):
            if not trials and index == len(policy_types) - 1:
                return self._run_method(policy_type, budget.create_sub_budget(1.0))
            if trial := self._run_method(policy_type, budget.create_sub_budget(_TRIAL_FRACTION / len(policy_types))):
                trials.append(trial)
        if not trials:
            return None
        policy = reduce(lambda best, trial: trial if _is_significantly_better(trial, best) else best, trials).policy
        return self._run_method(type(policy), budget.create_sub_budget(1.0), policy)

    def _keep_better_previous(self, result: MethodResult, budget: ComputeBudget) -> MethodResult:
        """Return `result`, unless it is significantly worse than a previous policy of another method."""
        previous = self._previous
        if previous is None or previous.policy.method == result.policy.method:
            return result
        if not _is_significantly_better(previous.stored_value, result):
            return result
        continued = self._run_method(type(previous.policy), budget.create_sub_budget(1.0))
        return continued if continued and continued.mean > result.mean else result

    def _run_method(
        self, policy_type: type[SavedPolicy], budget: ComputeBudget, start_policy: SavedPolicy | None = None
    ) -> MethodResult | None:
        """Run one method from `start_policy` or, by default, from the previous policy if that is of its type."""
        raise_if_cancelled()
        if start_policy is None and self._previous and type(self._previous.policy) is policy_type:
            start_policy = self._previous.policy
        report_progress = partial(self._report_progress, policy_type.method)
        report_progress(None, None)
        task = SolveTask(self._model, self._settings, self._rng, report_progress)
        result = policy_type.optimize_policy(task, start_policy, budget)
        if result and result.upper_bound is not None:
            self._upper_bounds.append(result.upper_bound)
        return result

    def _report_progress(self, method: str, value: float | None, upper_bound: float | None) -> None:
        """Pass a method's progress to the caller, unless the last report was too recent."""
        seconds = self._budget.elapsed_seconds
        if self._on_progress and seconds >= self._next_progress_seconds:
            self._next_progress_seconds = seconds + _MIN_PROGRESS_INTERVAL_SECONDS
            self._on_progress(SolveProgress(seconds=seconds, method=method, value=value, upper_bound=upper_bound))
