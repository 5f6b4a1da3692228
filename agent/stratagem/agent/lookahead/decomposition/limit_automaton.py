"""A deterministic automaton for the limits within one component: durations, `max_times`, `after` and private resources.

Its *limit state* follows from the component's past actions, so it is always known. State 0 is that before step 1.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from stratagem.agent.model.action_set import ActionSet
from stratagem.agent.runtime.arrays import Bools, Ints, States
from stratagem.agent.tabular.limits import check_limit

_MAX_TRANSITION_COUNT = 2048


class LimitAutomaton(NamedTuple):
    """The transitions. They include those that violate a limit, since a report may have them.

    Attributes:
        next_states: [limit state, local action] the next limit state.
        is_feasible: [limit state, local action] whether the local action keeps the limits.
    """

    next_states: Ints
    is_feasible: Bools


class _ActionStatus(NamedTuple):
    """What the limits need to know about one action before a step.

    Attributes:
        active_choice: The choice that is in progress, or 0.
        remaining_step_count: The steps for which that choice is still active.
        start_count: The starts so far, up to `max_times`; 0 if that cannot bind.
        has_finished: Whether it has finished once; False unless it is a predecessor.
    """

    active_choice: int = 0
    remaining_step_count: int = 0
    start_count: int = 0
    has_finished: bool = False


type _LimitState = tuple[_ActionStatus, ...]


def build_limit_automaton(
    actions: ActionSet, choices: States, fits_resources: Callable[[Sequence[int]], bool]
) -> LimitAutomaton:
    """Enumerate the limit states by breadth-first search.

    Args:
        actions: The component's actions.
        choices: [local action, action] the commands.
        fits_resources: Returns whether the private resources suffice for the active choices [action] of a step.

    Raises:
        NotTabularError: There are too many limit states.
    """
    states = [tuple(_ActionStatus() for _ in actions.specs)]
    index_by_state = {states[0]: 0}
    next_states = []
    is_feasible = []
    for state in states:  # The list grows in the loop.
        check_limit(len(states) * len(choices), _MAX_TRANSITION_COUNT, "combinations of actions in progress")
        for commands in choices.tolist():
            started = tuple(
                _apply_command(actions, action, state[action], commands[action]) for action in range(len(state))
            )
            next_state = tuple(_complete_step(actions, action, status) for action, status in enumerate(started))
            if next_state not in index_by_state:
                index_by_state[next_state] = len(states)
                states.append(next_state)
            next_states.append(index_by_state[next_state])
            active_choices = [status.active_choice for status in started]
            is_feasible.append(_may_start(actions, state, commands) and fits_resources(active_choices))
    shape = (len(states), len(choices))
    return LimitAutomaton(np.array(next_states, np.int64).reshape(shape), np.array(is_feasible).reshape(shape))


def _apply_command(actions: ActionSet, action: int, status: _ActionStatus, choice: int) -> _ActionStatus:
    """Return the `status` of `action` after the command `choice`, within the same step."""
    spec = actions.specs[action]
    if choice == spec.abort_choice:
        return status._replace(active_choice=0, remaining_step_count=0)
    if not choice:
        return status
    start_count = min(status.start_count + 1, spec.max_times) if spec.max_times < actions.horizon else 0
    return _ActionStatus(choice, spec.durations[choice], start_count, status.has_finished)


def _complete_step(actions: ActionSet, action: int, status: _ActionStatus) -> _ActionStatus:
    """Return the `status` of `action` one step later."""
    if status.remaining_step_count > 1:
        return status._replace(remaining_step_count=status.remaining_step_count - 1)
    is_finishing = bool(status.active_choice and actions.is_predecessor[action])
    return _ActionStatus(start_count=status.start_count, has_finished=status.has_finished or is_finishing)


def _may_start(actions: ActionSet, state: _LimitState, commands: Sequence[int]) -> bool:
    """Return whether each action that `commands` [action] starts is idle, has a start left and need not wait."""
    return all(
        not status.active_choice
        and status.start_count < spec.max_times
        and all(state[predecessor].has_finished for predecessor in spec.predecessors)
        for spec, status, choice in zip(actions.specs, state, commands, strict=True)
        if spec.is_start(choice)
    )
