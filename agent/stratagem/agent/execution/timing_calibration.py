"""Fits the time that a decision reserves for its last stages to this machine and its load.

A dry run calibrates the cost model for a run's first decision. Each decision then corrects a *margin* by its own
lateness, which covers whatever the model omits: the planner's last batch, legality checks and the response.
"""

from collections.abc import Callable
from functools import lru_cache
from time import thread_time

import numpy as np

from stratagem.agent.execution.overheads import estimate_decision_overheads
from stratagem.agent.execution.planners.candidate_plan import (
    CandidatePlan,
    estimate_evaluation_seconds,
    evaluate_candidate,
)
from stratagem.agent.execution.planners.interface import PlannerInput, WarmStart
from stratagem.agent.execution.planners.open_loop import search_open_loop_plan
from stratagem.agent.model.compiled_mission import CompiledMission
from stratagem.agent.requests import InferenceMethod, Settings
from stratagem.agent.runtime.budget import ComputeBudget
from stratagem.agent.search.planner import compute_initial_belief

# Fractions of the time limit.
INITIAL_MARGIN_FRACTION = 0.04
_MIN_MARGIN_FRACTION = 0.01
_MAX_MARGIN_FRACTION = 0.3
_TARGET_END_FRACTION = 0.99  # The rest is for storing the decision.
_MARGIN_DECAY = 0.8  # The fraction of the margin that remains after a decision that did not need it.

_CACHED_MISSION_COUNT = 32
_NEGLIGIBLE_OVERHEAD_FRACTION = 0.03  # Of the time limit.
_INSTANT_SECONDS = 1e-6  # A search under this limit stops at once, which leaves only its overhead.
_EVALUATION_REPEAT_COUNT = 2  # The first also pays for allocation.
_EVALUATION_SAFETY_FACTOR = 1.3


@lru_cache(maxsize=_CACHED_MISSION_COUNT)
def calibrate_timing(model: CompiledMission, seconds: float, method: InferenceMethod) -> WarmStart:
    """Time a search and a plan evaluation, and return a warm start with their slowdown relative to the cost model.

    All runs of the mission share the result, so it is measured in CPU time, which other load does not inflate. Each run
    then adapts to the load that its own decisions meet. The dry run also allocates the memory that a decision needs.

    Args:
        model: The mission.
        seconds: The time limit of the run's decisions.
        method: The run's inference method.

    Returns:
        A warm start with the default factors if the search's overhead is negligible, or exceeds `seconds` anyway.
    """
    rng = np.random.default_rng(0)
    settings = Settings(seconds=seconds, method=method)
    belief = compute_initial_belief(model, rng, settings.start_budget())
    overheads = estimate_decision_overheads(belief)
    if not _NEGLIGIBLE_OVERHEAD_FRACTION * seconds < overheads.search_seconds < seconds:
        return WarmStart()

    planner_input = PlannerInput(
        belief=belief,
        objective=model.objective,
        missed_goals=frozenset(),
        settings=settings,
        seed_plans=[],
        previous_plan=None,
        rng=rng,
    )

    def run_instant_search() -> CandidatePlan:
        return search_open_loop_plan(planner_input, ComputeBudget(_INSTANT_SECONDS), WarmStart(), budget_fraction=1.0)

    candidate = run_instant_search()  # This one also pays for allocation, so it is not timed.
    search_seconds = _measure_cpu_seconds(run_instant_search)
    evaluation_seconds = min(
        _measure_cpu_seconds(lambda: evaluate_candidate(planner_input, candidate, settings.start_budget(), WarmStart()))
        for _ in range(_EVALUATION_REPEAT_COUNT)
    )
    estimated_evaluation_seconds = estimate_evaluation_seconds(belief, settings.start_budget())
    return WarmStart(
        evaluation_slowdown=_EVALUATION_SAFETY_FACTOR * max(evaluation_seconds / estimated_evaluation_seconds, 1),
        search_slowdown=max(search_seconds / overheads.search_seconds, 1),
    )


def update_margin_fraction(margin_fraction: float, budget: ComputeBudget) -> float:
    """Return the next decision's margin, after one that reserved `margin_fraction` of `budget` and has just ended."""
    required_fraction = margin_fraction + budget.elapsed_seconds / budget.seconds - _TARGET_END_FRACTION
    return min(max(required_fraction, _MARGIN_DECAY * margin_fraction, _MIN_MARGIN_FRACTION), _MAX_MARGIN_FRACTION)


def _measure_cpu_seconds(function: Callable[[], object]) -> float:
    """Call `function`, and return the CPU time that this thread spent in it."""
    start_time = thread_time()
    function()
    return thread_time() - start_time
