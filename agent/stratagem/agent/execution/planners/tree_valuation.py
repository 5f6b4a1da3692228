"""The `ActionValuer` of the belief tree, which already holds the optimal value of each current action."""

import numpy as np

from stratagem.agent.execution.planners.action_valuation import ActionEstimates
from stratagem.agent.lookahead.belief_tree.tree import BeliefTree, collect_action_choices
from stratagem.agent.runtime.arrays import States
from stratagem.agent.runtime.budget import ComputeBudget


def look_up_tree_values(tree: BeliefTree, method: str, candidates: States, _budget: ComputeBudget) -> ActionEstimates:
    """Return the values of `candidates` [candidate, action] at the root of `tree`, as results of `method`."""
    history = tree.history
    started_choices = history.executed_actions[history.last_completed_step + 1]
    actions = [collect_action_choices(choices - started_choices) for choices in candidates]
    value_by_action = tree.compute_action_values()
    means = np.array([value_by_action.get(action, np.nan) for action in actions]) + tree.certain_reward
    stderrs = np.zeros(len(actions))
    difference_stderrs = np.zeros(len(actions))
    if actions[0] in value_by_action:
        for index in np.flatnonzero(~np.isnan(means)).tolist():
            stderrs[index] = tree.compute_stderr(actions[index])
            difference_stderrs[index] = tree.compute_stderr(actions[index], actions[0])
    resolution = tree.stages.resolution
    return ActionEstimates(method, means, np.hypot(stderrs, resolution), np.hypot(difference_stderrs, resolution))
