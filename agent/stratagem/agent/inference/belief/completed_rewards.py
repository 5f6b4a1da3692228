"""The rewards of a run's completed steps.

A reward whose node is known counts exactly, and a hidden one by its posterior mean. A checkpoint stores the totals up
to its step, so that its message needs no reward variable. Later evidence therefore revises only the rewards of the
steps in the filter's window, as in fixed-lag smoothing.
"""

import numpy as np

from stratagem.agent.inference.adaptive_evaluation import estimate_outputs
from stratagem.agent.inference.belief.belief import Belief
from stratagem.agent.inference.belief.checkpoint import RewardTotals
from stratagem.agent.inference.belief.history import History
from stratagem.agent.inference.belief.method_selection import choose_inference_method
from stratagem.agent.inference.belief.particle_statistics import estimate_reward_totals
from stratagem.agent.inference.belief.particles import Particles
from stratagem.agent.inference.query import build_entry_query
from stratagem.agent.model.compiled_mission import CompiledMission
from stratagem.agent.model.rewards import RewardEntries
from stratagem.agent.runtime.arrays import UNKNOWN


def has_completed_rewards(model: CompiledMission) -> bool:
    """Return whether a decision's value includes rewards of completed steps, which that of an ongoing run omits."""
    return not (model.mission.is_ongoing or model.objective.rewards.is_empty)


def list_window_reward_variables(model: CompiledMission, history: History) -> list[int]:
    """Return the variables whose rewards `compute_completed_rewards` adds to those of the checkpoint."""
    if not has_completed_rewards(model):
        return []
    variables = model.objective.rewards.variables
    steps = _get_window_steps(history)
    start, stop = variables.searchsorted([model.get_variable(steps.start, 0), model.get_variable(steps.stop, 0)])
    window_variables: list[int] = variables[start:stop].tolist()
    return window_variables


def compute_completed_rewards(
    belief: Belief, seconds: float, rng: np.random.Generator, particles: Particles | None = None
) -> RewardTotals:
    """Return the totals of the steps up to the last completed one.

    Args:
        belief: The posterior.
        seconds: The estimated time for the hidden rewards.
        rng: The random generator.
        particles: Samples of `list_window_reward_variables` to use for the hidden rewards, in place of inference.
    """
    history = belief.history
    rewards = belief.model.objective.rewards
    steps = _get_window_steps(history)
    if not steps and history.checkpoint and history.checkpoint.reward_totals:
        return history.checkpoint.reward_totals
    entries = rewards.select_steps(steps).entries
    known_states = belief.history_engine.pruned.propagation.known_state[entries.variable]
    means = rewards.discounted_constants[:, steps.start : steps.stop].sum(axis=1)
    means += np.bincount(entries.term, entries.weight * (known_states == entries.state), rewards.term_count)
    totals = RewardTotals(means, np.zeros_like(means))
    if (known_states == UNKNOWN).any():
        hidden_entries = RewardEntries._make(column[known_states == UNKNOWN] for column in entries)
        if particles:
            totals = totals.add_totals(estimate_reward_totals(particles, hidden_entries, rewards.term_count))
        else:
            totals = totals.add_totals(_estimate_hidden_rewards(belief, hidden_entries, seconds, rng))
    earlier_totals = history.checkpoint.reward_totals if history.checkpoint else None
    return totals.add_totals(earlier_totals) if earlier_totals else totals


def _get_window_steps(history: History) -> range:
    return range(max(history.checkpoint_step, 0) + 1, history.last_completed_step + 1)


def _estimate_hidden_rewards(
    belief: Belief, entries: RewardEntries, seconds: float, rng: np.random.Generator
) -> RewardTotals:
    history = belief.history
    plan_matrix = history.build_partial_plan_matrix()[: history.last_completed_step + 2]
    engine = belief.build_engine(plan_matrix, np.unique(entries.variable))
    constants = np.zeros(belief.model.objective.rewards.term_count)
    query = build_entry_query(engine.pruned, entries, entries.term, constants)
    method = choose_inference_method(engine, history, query, seconds)
    _, summary = estimate_outputs(engine, query, history.executed_actions, method, seconds, None, rng)
    return RewardTotals(summary.mean[0], summary.stderr[0] ** 2)
