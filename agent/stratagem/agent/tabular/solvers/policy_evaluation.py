"""Monte Carlo evaluation of the policy that looks one step ahead on the alpha vectors.

The lower bound is the value of a conditional plan, but the greedy policy is another one: it usually does better, and
after vectors were dropped it may do worse. The difference is the expected discounted sum of the Bellman residuals
along the greedy policy's trajectories. Those are small, so the estimate has far less variance than a mean of returns.
Trajectories end at random and their later steps are weighted up (Russian roulette), which adds no bias. The steps
beyond `MAX_TRIAL_DEPTH` count with their lower bound.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from stratagem.agent.runtime.arrays import Bools, Floats
from stratagem.agent.runtime.budget import ComputeBudget
from stratagem.agent.tabular.solvers.belief_batches import BeliefBatch, advance_beliefs, select_greedy_actions
from stratagem.agent.tabular.solvers.expansion import Expansion
from stratagem.agent.tabular.solvers.problem import SparseBelief, Transitions
from stratagem.agent.tabular.solvers.query import Root
from stratagem.agent.tabular.solvers.search_state import SearchState, compute_survival_probabilities, record_work

_MAX_EPISODE_COUNT = 4096
_MIN_BATCH_SIZE = 8  # Episodes. Each thread simulates one such batch even if the budget is exhausted.
_MAX_BATCH_SIZE = 128


class PolicyEstimate(NamedTuple):
    """The value of a greedy policy.

    Attributes:
        mean: The estimate.
        stderr: Its standard error.
        episode_count: The number of simulated trajectories.
    """

    mean: float
    stderr: float
    episode_count: int


class _BatchResult(NamedTuple):
    """The weighted sum of the residuals [episode] of a batch, with the work and the kernel calls that it took."""

    corrections: Floats
    work: int
    call_count: int


def evaluate_greedy_policy(
    state: SearchState, roots: Sequence[Root], budget: ComputeBudget, rng: np.random.Generator
) -> PolicyEstimate:
    """Estimate the value of the greedy policy of `state`. The evaluations of `budget` are microseconds of work."""
    lower_bound = 0.0
    children = []
    probabilities = np.array([root.probability for root in roots])
    episode_counts = rng.multinomial(_MAX_EPISODE_COUNT, probabilities / probabilities.sum())
    for (probability, query), episode_count in zip(roots, episode_counts.tolist(), strict=True):
        values = state.evaluate_root(state.create_root(query), query.action_offsets, budget)
        lower_bound += probability * values.best_lower
        children += state.sample_children(values.select_action(), rng.random(episode_count))
    children = [children[index] for index in rng.permutation(len(children)).tolist()]
    corrections = _simulate_episodes(state, roots[0].query.step, children, budget, rng)
    stderr = float(corrections.std(ddof=1) / np.sqrt(len(corrections)))
    return PolicyEstimate(lower_bound + float(corrections.mean()), stderr, len(corrections))


def _simulate_episodes(
    state: SearchState, root_step: int, children: list[SparseBelief], budget: ComputeBudget, rng: np.random.Generator
) -> Floats:
    """Return the corrections [episode] of the trajectories from as many of the roots' `children` as `budget` allows."""
    thread_count = state.workers.thread_count
    corrections = []
    batch_size = _MIN_BATCH_SIZE
    while batch_size >= _MIN_BATCH_SIZE and len(children) >= batch_size * thread_count:
        start_progress = budget.progress
        batches = [BeliefBatch.from_beliefs([children.pop() for _ in range(batch_size)]) for _ in state.expansions]
        simulate_batch = partial(_simulate_batch, state, root_step)
        for result in state.workers.map_tasks(simulate_batch, batches, state.expansions, rng.spawn(thread_count)):
            corrections.append(result.corrections)
            record_work(budget, result.work, result.call_count)
        progress = budget.progress
        # The next batch may use half of what remains.
        growth = (1 - progress) / max(2 * (progress - start_progress), np.finfo(float).eps)
        batch_size = int(min(batch_size * min(growth, 2.0), _MAX_BATCH_SIZE))
    return np.concatenate(corrections)


def _simulate_batch(
    state: SearchState, root_step: int, batch: BeliefBatch, expansion: Expansion, rng: np.random.Generator
) -> _BatchResult:
    """Follow the greedy policy from the beliefs of `batch`, which are at the step after `root_step`."""
    problem = state.problem
    survival = compute_survival_probabilities(problem, root_step)
    sizes = np.sort(rng.random(batch.belief_count)).searchsorted(survival)  # The later trajectories end first.
    corrections = np.zeros(batch.belief_count)
    work = 0
    call_count = 0
    for depth, size in enumerate(sizes[sizes > 0].tolist(), 1):
        step = root_step + depth
        stage = state.get_stage_arrays(step)
        vectors = state.get_bounds(step).vectors
        is_candidate = _select_legal_actions(problem.get_stage(step).transitions, batch, size)
        actions = np.empty(size, np.int64)
        residuals = np.empty(size)
        next_bounds = state.get_bounds(step + 1)
        work += select_greedy_actions(
            stage, vectors, next_bounds, batch, is_candidate, expansion, actions, residuals, timestamp=0
        )
        corrections[:size] += problem.discount**depth / survival[depth - 1] * residuals
        children = BeliefBatch.allocate_arrays(size, state.partition.max_block_size)
        follows_vector = np.zeros(size, np.bool_)
        work += advance_beliefs(stage, vectors, batch, actions, follows_vector, rng.random(size), expansion, children)
        batch = children
        call_count += 2
    return _BatchResult(corrections, work, call_count)


def _select_legal_actions(transitions: Transitions, batch: BeliefBatch, belief_count: int) -> Bools:
    """Return the actions [belief, action] that a run may take in each of the first beliefs of `batch`."""
    if transitions.is_legal[batch.states[: batch.offsets[belief_count]]].all():
        return np.tile(transitions.is_allowed, (belief_count, 1))
    supports = np.split(batch.states, batch.offsets[1 : belief_count + 1])[:belief_count]
    return np.array([transitions.select_actions(states, transitions.is_allowed) for states in supports])
