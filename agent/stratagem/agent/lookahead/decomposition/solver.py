"""Solves a weakly coupled mission from its initial belief, and tests whether the result is good enough to act on.

Each round selects belief points under the current policies, and then improves the prices. The limits count operations
and not time, so that the choice of a planner is the same on every machine.
"""

from collections.abc import Sequence
from functools import lru_cache
from math import sqrt
from typing import NamedTuple

import numpy as np

from stratagem.agent.inference.belief.history import History
from stratagem.agent.lookahead.decomposition.belief_points import list_certain_beliefs, select_points, sort_points
from stratagem.agent.lookahead.decomposition.classes import Decomposition, decompose_mission
from stratagem.agent.lookahead.decomposition.filtering import Beliefs, FilterState, filter_history
from stratagem.agent.lookahead.decomposition.joint_policy import JointPolicy
from stratagem.agent.lookahead.decomposition.relaxation import (
    Relaxation,
    compute_dual_value,
    compute_passive_value,
    estimate_sweep_microseconds,
    improve_prices,
    solve_subproblems,
)
from stratagem.agent.lookahead.decomposition.subproblems import RelaxedProblem, build_relaxed_problem
from stratagem.agent.model.compiled_mission import CompiledMission
from stratagem.agent.model.tolerance import ROUNDING_TOLERANCE
from stratagem.agent.runtime.arrays import Floats
from stratagem.agent.runtime.budget import ComputeBudget
from stratagem.agent.runtime.cancellation import raise_if_cancelled

_CACHED_MISSION_COUNT = 4
_ROUND_ITERATION_COUNTS = (12, 64)
_ROUND_MICROSECONDS = 1_000_000  # The limit on the estimated work of one round's descent.
_MIN_ROUND_ITERATION_COUNT = 12  # A mission for which that limit allows fewer is not decomposed.
_TOTAL_SAMPLE_COUNT = 1024  # Belief points, over all classes.
_MIN_SAMPLE_COUNT = 16  # For one class.
_MAX_SAMPLE_COUNT = 32
_TEST_EPISODE_COUNT = 16
_MAX_RELATIVE_GAP = 0.05  # Of what the shared resources add to the relaxed problem's value.


class Estimate(NamedTuple):
    """A `mean` with its `stderr`."""

    mean: float
    stderr: float


class DecomposedSolution(NamedTuple):
    """What one decision passes to the next.

    Attributes:
        decomposition: The mission.
        relaxation: The prices and the components' policies.
        filter_states: The latest results of the filter.
        initial_value: The simulated value from step 1, until a decision has compared it with an open-loop plan's.
    """

    decomposition: Decomposition
    relaxation: Relaxation
    filter_states: tuple[FilterState, ...] = ()
    initial_value: Estimate | None = None


class InitialProblem(NamedTuple):
    """The `problem` at step 1, which has one subproblem for each class, and the `beliefs` [subproblem] before it."""

    problem: RelaxedProblem
    beliefs: Sequence[Beliefs]


def summarize_returns(returns: Floats) -> Estimate:
    """Return the mean of at least two `returns`."""
    return Estimate(float(returns.mean()), float(returns.std(ddof=1)) / sqrt(len(returns)))


def build_initial_problem(model: CompiledMission) -> InitialProblem | None:
    """Return the problem before any report, or None if `model` is not weakly coupled."""
    decomposition = decompose_mission(model)
    if decomposition is None:
        return None
    history = History.create_initial(model)
    problem = build_relaxed_problem(decomposition, history)
    filter_states = filter_history(decomposition, history, ())
    return InitialProblem(problem, filter_states[-1].beliefs) if problem and filter_states else None


def resample_points(
    problem: RelaxedProblem, relaxation: Relaxation | None, sample_count: int, rng: np.random.Generator
) -> Relaxation:
    """Return `relaxation` on at most `sample_count` new uncertain beliefs for each class. By default prices are 0."""
    raise_if_cancelled()
    prices = relaxation.prices if relaxation else np.zeros(len(problem.capacity))
    points = [
        select_points(subproblem, relaxation.policies[index] if relaxation else None, prices, sample_count, rng)
        for index, subproblem in enumerate(problem.subproblems)
    ]
    iteration_count = relaxation.iteration_count if relaxation else 0
    return solve_subproblems(problem, points, prices)._replace(iteration_count=iteration_count)


@lru_cache(maxsize=_CACHED_MISSION_COUNT)
def prepare_decomposed_solution(model: CompiledMission) -> DecomposedSolution | None:
    """Return the warm start of a run, or None if the mission is not weakly coupled, or its duality gap is large."""
    initial = build_initial_problem(model)
    if initial is None:
        return None
    problem, beliefs = initial
    rng = np.random.default_rng(0)
    relaxation = _run_rounds(initial, rng)
    if relaxation is None:
        return None
    policy = JointPolicy(problem, relaxation)
    returns = policy.simulate_returns(policy.start_episodes(beliefs, _TEST_EPISODE_COUNT), None, rng, None)
    assert returns is not None
    value = summarize_returns(returns)
    dual_value = compute_dual_value(problem, beliefs, relaxation)
    passive_value = compute_passive_value(problem, beliefs, [entry.points for entry in relaxation.policies])
    max_gap = _MAX_RELATIVE_GAP * abs(dual_value - passive_value) + ROUNDING_TOLERANCE * abs(dual_value)
    if dual_value - value.mean > max_gap + 2 * value.stderr:
        return None
    return DecomposedSolution(problem.decomposition, relaxation, initial_value=value)


def _run_rounds(initial: InitialProblem, rng: np.random.Generator) -> Relaxation | None:
    """Return the relaxation after all rounds, or None if an iteration takes too long."""
    problem = initial.problem
    sample_count = min(max(_TOTAL_SAMPLE_COUNT // len(problem.subproblems), _MIN_SAMPLE_COUNT), _MAX_SAMPLE_COUNT)
    if _estimate_certain_microseconds(problem) * _MIN_ROUND_ITERATION_COUNT > _ROUND_MICROSECONDS:
        return None
    relaxation = None
    for iteration_count in _ROUND_ITERATION_COUNTS:
        relaxation = resample_points(problem, relaxation, sample_count, rng)
        microseconds = estimate_sweep_microseconds(problem, [policy.points for policy in relaxation.policies])
        if microseconds * _MIN_ROUND_ITERATION_COUNT > _ROUND_MICROSECONDS:
            return None
        budget = ComputeBudget(max_evaluations=_ROUND_MICROSECONDS)
        relaxation = improve_prices(problem, initial.beliefs, relaxation, iteration_count, budget)
    return relaxation


def _estimate_certain_microseconds(problem: RelaxedProblem) -> float:
    """Return the time of one iteration on the certain beliefs alone, which is known before any backup."""
    classes = problem.decomposition.classes
    return estimate_sweep_microseconds(problem, [sort_points(list_certain_beliefs(entry)) for entry in classes])
