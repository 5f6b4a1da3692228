"""The subproblems of one decision: each has the members of a class that are allowed the same later actions.

The usage that a component cannot avoid, because of a pin or a required action, is charged to the capacity in advance.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from stratagem.agent.inference.belief.history import History
from stratagem.agent.lookahead.decomposition.backups import (
    BeliefPoints,
    PolicyGraph,
    back_up_steps,
    count_actions,
    create_workspace,
    fill_action_values,
)
from stratagem.agent.lookahead.decomposition.classes import ComponentClass, Decomposition
from stratagem.agent.lookahead.decomposition.filtering import Beliefs
from stratagem.agent.runtime.arrays import Bools, Floats, Ints


@dataclass(frozen=True, eq=False)
class Subproblem:
    """Some members of a class, which share one value function.

    Attributes:
        class_index: The index of their class.
        component_class: The class.
        members: [row] their indices in the class.
        is_allowed: [step, local action] what the limits allow and, after the current step, the pins and bans.
        is_allowed_now: [row, local action] the same for the current step, with its pins, bans and reported starts.
    """

    class_index: int
    component_class: ComponentClass
    members: Ints
    is_allowed: Bools
    is_allowed_now: Bools

    @cached_property
    def mandatory_usage(self) -> Floats:
        """[step, slot] the least usage of an allowed local action."""
        usage: Floats = np.where(self.is_allowed[:, :, None], self.component_class.usage, np.inf).min(axis=1)
        return usage

    @cached_property
    def usage(self) -> Floats:
        """[step, local action, slot] the usage beyond `mandatory_usage`."""
        usage: Floats = (self.component_class.usage - self.mandatory_usage[:, None]).clip(0)
        return usage

    @cached_property
    def limit_penalties(self) -> Floats:
        """[step, limit state, local action] 0 if it may be taken, and otherwise infinite.

        A pin can leave only actions that a limit state rules out. Their penalty is finite, and exceeds any gain.
        """
        is_allowed = self.is_allowed[:, None]
        is_valid = is_allowed & self.component_class.is_feasible
        is_forced = is_allowed & ~is_valid.any(axis=2, keepdims=True)
        return np.where(is_valid, 0.0, np.where(is_forced, 1 + self.component_class.return_range, np.inf))


class RelaxedProblem(NamedTuple):
    """The remaining steps of a weakly coupled mission.

    Attributes:
        decomposition: The mission.
        step: The current step.
        subproblems: The subproblems, in the order of their classes.
        capacity: [slot] what the earlier steps and the mandatory usage leave, at least 0.
    """

    decomposition: Decomposition
    step: int
    subproblems: tuple[Subproblem, ...]
    capacity: Floats

    def split_beliefs(self, class_beliefs: Sequence[Beliefs]) -> list[Beliefs]:
        """Return the beliefs [subproblem] of each subproblem's members, given `class_beliefs` [class]."""
        return [class_beliefs[entry.class_index].select_rows(entry.members) for entry in self.subproblems]


@dataclass(frozen=True, eq=False)
class ComponentPolicy:
    """The solution of a subproblem under some prices.

    Attributes:
        component_class: The class.
        points: The beliefs at which it was backed up.
        is_allowed: That of the subproblem.
        graph: The policy, from the step at which it was computed.
    """

    component_class: ComponentClass
    points: BeliefPoints
    is_allowed: Bools
    graph: PolicyGraph

    def compute_action_values(self, step: int, beliefs: Beliefs) -> Floats:
        """Return the values [row, local action] at `step`, net of the prices of the later steps' actions."""
        values = np.empty((len(beliefs.limit_states), self.is_allowed.shape[1]))
        workspace = create_workspace(values.shape[1], self.graph.successors.shape[2], len(self.points.beliefs))
        dynamics = self.component_class.dynamics
        fill_action_values(dynamics, self.points, self.graph.vectors, step, *beliefs, workspace, values)
        return values

    def evaluate_nodes(self, step: int, beliefs: Beliefs) -> Floats:
        """Return the value [row, point] of each node of `step`; minus infinity if it has another limit state."""
        is_applicable = beliefs.limit_states[:, None] == self.points.limit_states
        return np.where(is_applicable, beliefs.probabilities @ self.graph.vectors[step], -np.inf)

    def compute_action_counts(self, step: int, beliefs: Beliefs) -> Floats:
        """Return the expected number [step, local action] of components with `beliefs` at `step` that take it."""
        step_count, state_count, point_count = self.graph.vectors.shape
        masses = np.zeros((step_count, point_count, state_count))
        np.add.at(masses[step], self.evaluate_nodes(step, beliefs).argmax(axis=1), beliefs.probabilities)
        counts = np.zeros(self.is_allowed.shape)
        count_actions(self.component_class.dynamics, self.graph, step, masses, counts)
        return counts


def solve_subproblem(subproblem: Subproblem, points: BeliefPoints, prices: Floats, first_step: int) -> ComponentPolicy:
    """Back up `points` from the horizon to `first_step`, with `prices` [slot] on the usage."""
    component_class = subproblem.component_class
    step_count, action_count = subproblem.is_allowed.shape
    point_count, state_count = points.beliefs.shape
    observation_count = len(component_class.flat.observations)
    graph = PolicyGraph(
        vectors=np.zeros((step_count + 1, state_count, point_count)),
        actions=np.zeros((step_count, point_count), np.int64),
        successors=np.zeros((step_count, point_count, observation_count), np.int64),
    )
    bonuses = np.ascontiguousarray(-(subproblem.usage @ prices)[:, None] - subproblem.limit_penalties)
    workspace = create_workspace(action_count, observation_count, point_count)
    back_up_steps(component_class.dynamics, points, bonuses, first_step, workspace, graph)
    return ComponentPolicy(component_class, points, subproblem.is_allowed, graph)


def build_relaxed_problem(decomposition: Decomposition, history: History) -> RelaxedProblem | None:
    """Return the problem after `history`, or None if a component has no local action left at some step."""
    step = history.last_completed_step + 1
    is_choice_allowed = _find_allowed_choices(decomposition, history)
    capacity = decomposition.coupling.compute_remaining_capacity(history.executed_actions, step)
    subproblems = []
    for class_index, component_class in enumerate(decomposition.classes):
        choices = component_class.flat.actions
        is_allowed = is_choice_allowed[:, component_class.actions[:, None], choices].all(axis=3).swapaxes(0, 1)
        is_allowed &= component_class.is_allowed  # [member, step, local action]
        if not is_allowed[:, step:].any(axis=2).all():
            return None
        is_allowed_now = is_allowed[:, step].copy()
        has_no_abort = is_choice_allowed[0, component_class.actions[0], choices].all(axis=1)
        is_allowed[:, step] = component_class.is_allowed[step] & has_no_abort
        is_allowed[:, :step] = True
        members_by_mask: dict[bytes, list[int]] = {}
        for member, mask in enumerate(is_allowed):
            members_by_mask.setdefault(mask.tobytes(), []).append(member)
        for members in members_by_mask.values():
            subproblem = Subproblem(
                class_index, component_class, np.array(members), is_allowed[members[0]], is_allowed_now[members]
            )
            capacity -= len(members) * subproblem.mandatory_usage[step:].sum(axis=0)
            subproblems.append(subproblem)
    return RelaxedProblem(decomposition, step, tuple(subproblems), capacity.clip(0))


def _find_allowed_choices(decomposition: Decomposition, history: History) -> Bools:
    """Return whether the pins, bans and reported starts allow each choice [step, action, choice].

    An abort needs a pin. Row 0 has the choices that are allowed by default.
    """
    abort_choices = np.array([spec.abort_choice for spec in decomposition.model.actions.specs])
    choices = np.arange(abort_choices.max() + 1)
    is_allowed = np.tile(choices < abort_choices[:, None], (len(history.executed_actions), 1, 1))
    for step, action, choice in history.forbidden_choices:
        is_allowed[step, action, choice] = False
    for (step, action), choice in history.pinned_choices.items():
        is_allowed[step, action] = choices == choice
    current_step = history.last_completed_step + 1
    reported_choices = history.executed_actions[current_step]
    is_allowed[current_step, reported_choices > 0] = choices == reported_choices[reported_choices > 0, None]
    return is_allowed
