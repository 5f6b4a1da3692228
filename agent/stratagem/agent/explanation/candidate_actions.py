"""The joint actions that an explanation of a run compares: all feasible ones, or a neighborhood of the advised one.

A joint action is a row [action] of a plan matrix at the current step. It is *feasible* if it obeys the pins, the bans
and the reported starts, and fits the limits together with the mandatory actions of later steps.
"""

from typing import NamedTuple

import numpy as np

from stratagem.agent.execution.planners.step_options import StepOptions
from stratagem.agent.inference.belief.history import History
from stratagem.agent.model.action_set import InapplicableSteps
from stratagem.agent.model.compiled_mission import CompiledMission
from stratagem.agent.model.relevance import find_inert_actions
from stratagem.agent.runtime.arrays import UNKNOWN, States
from stratagem.agent.search.space.options import compute_open_options
from stratagem.agent.search.space.plan_space import PlanSpace

MAX_ENUMERATED_COUNT = 256
MAX_NEIGHBOR_COUNT = 1024


class CandidateActions(NamedTuple):
    """The joint actions to evaluate.

    Attributes:
        choices: [candidate, action] distinct rows. The advised action is first, and the one that does least is next.
        least_index: The index of the one that does least, which is the no-op unless an action is mandatory.
        is_complete: Whether there is no other feasible joint action.
    """

    choices: States
    least_index: int
    is_complete: bool


class CandidateLister:
    """Lists joint actions for the current step.

    Args:
        model: The mission. Its actions that affect nothing are left out.
        history: The run's history.
        inapplicable_steps: The steps at which each action cannot start.
        rng: Samples the neighbors if they are too many.
    """

    def __init__(
        self, model: CompiledMission, history: History, inapplicable_steps: InapplicableSteps, rng: np.random.Generator
    ) -> None:
        actions = model.actions
        step = history.last_completed_step + 1
        step_entries = step * len(actions.specs) + np.arange(len(actions.specs))
        open_options = compute_open_options(actions, history, inapplicable_steps, find_inert_actions(model))
        self._space = PlanSpace(actions, history, open_options, step_entries, relax_limits=True)
        self._options = StepOptions(self._space, step)
        self._least_choices = self._space.decode_plans(self._space.cheapest_plan_batch).plan_matrices[0, step]
        self._rng = rng

    def list_candidates(self, advised_choices: States) -> CandidateActions:
        """Return the candidates, given the advised action [action], which need not be feasible."""
        all_choices = self._enumerate_feasible()
        others = self._list_neighbors(advised_choices) if all_choices is None else all_choices
        choices = np.vstack((advised_choices, self._least_choices, others))
        _, first_indices = np.unique(choices, axis=0, return_index=True)
        least_index = int((advised_choices != self._least_choices).any())
        return CandidateActions(choices[np.sort(first_indices)], least_index, is_complete=all_choices is not None)

    def _enumerate_feasible(self) -> States | None:
        """Return all feasible joint actions, adding one action at a time, or None if they are too many."""
        rows: States = self._least_choices[None]
        for action, options in zip(self._options.open_actions, self._options.option_by_choice, strict=True):
            choices = np.flatnonzero(options != UNKNOWN)
            for choice in choices[choices != self._least_choices[action]].tolist():
                extended_rows = rows[rows[:, action] == self._least_choices[action]]
                extended_rows[:, action] = choice
                rows = np.vstack((rows, self._select_feasible(extended_rows)))
                if len(rows) > MAX_ENUMERATED_COUNT:
                    return None
        return rows

    def _list_neighbors(self, advised_choices: States) -> States:
        """Return the feasible joint actions with one choice changed, and then those with one action replaced."""
        open_indices, choices = (self._options.option_by_choice != UNKNOWN).nonzero()
        actions = self._options.open_actions[open_indices]
        distances = np.abs(choices - advised_choices[actions])
        # A change to an active action comes before the start of another, and a near integer before a far one.
        is_inactive = advised_choices[actions] == self._least_choices[actions]
        changes = np.lexsort((self._rng.random(len(actions)), is_inactive, distances))[
            np.count_nonzero(distances == 0) :
        ]
        changes = changes[:MAX_NEIGHBOR_COUNT]
        changed_rows = np.tile(advised_choices, (len(changes), 1))
        changed_rows[np.arange(len(changes)), actions[changes]] = choices[changes]

        active_actions = np.flatnonzero(advised_choices != self._least_choices)
        starts = np.flatnonzero(is_inactive[changes])
        pairs = self._rng.permutation(len(active_actions) * len(starts))[:MAX_NEIGHBOR_COUNT]
        dropped_indices, start_indices = np.unravel_index(pairs, (max(len(active_actions), 1), max(len(starts), 1)))
        replaced_rows = changed_rows[starts[start_indices]]
        dropped_actions = active_actions[dropped_indices]
        replaced_rows[np.arange(len(pairs)), dropped_actions] = self._least_choices[dropped_actions]
        return self._select_feasible(np.vstack((changed_rows, replaced_rows)))[:MAX_NEIGHBOR_COUNT]

    def _select_feasible(self, rows: States) -> States:
        """Return the feasible ones of `rows` [row, action]."""
        options = self._options.find_options(rows)
        is_feasible = (options != UNKNOWN).all(axis=1)
        plans = self._options.encode_options(options[is_feasible])
        is_feasible[is_feasible] = self._space.check_feasibility(plans, self._rng)
        feasible_rows: States = rows[is_feasible]
        return feasible_rows
