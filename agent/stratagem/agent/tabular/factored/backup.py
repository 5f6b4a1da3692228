"""The Bellman backup of a factored MDP: the expectation of the next values, and then the maximum over the actions."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from math import prod
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from stratagem.agent.runtime.arrays import Bools, Floats, Ints
from stratagem.agent.runtime.jit import kernel
from stratagem.agent.tabular.factored.afterstates import AfterstateExpectation
from stratagem.agent.tabular.factored.elimination import VariableElimination
from stratagem.agent.tabular.factored.factors import ACTION_AXIS, Table, TransitionFactor, compute_grid_offsets
from stratagem.agent.tabular.limits import NotTabularError

# Estimated times.
_CALL_SECONDS = 5e-5
_ACTION_VALUE_SECONDS = 1.8e-9
_STATE_SECONDS = 1e-8

type Policy = NDArray[np.int16]  # [state] a joint action.


class Expectation(Protocol):
    """A method that computes the expected next value for each state and joint action.

    Attributes:
        next_axes: The state variables, in the order of the input's dimensions.
        axes: The dimensions of the result.
        seconds: The estimated time of one call.
    """

    next_axes: list[int]
    axes: tuple[int, ...]
    seconds: float

    def compute_expectations(self, next_values: Floats) -> Floats:
        """Return the flattened expectations over `axes`, given the flattened values over `next_axes`."""


class _Offsets(NamedTuple):
    """The position of a state and a joint action in an array: `by_state[state] + action_stride * action`."""

    by_state: Ints
    action_stride: int


class BellmanOperator:
    """The backups under one phase's transitions, by the `Expectation` that is estimated to be fastest.

    Args:
        factors: The transition factors.
        sizes: By axis, its number of values.

    Attributes:
        seconds: The estimated time of a backup.

    Raises:
        NotTabularError: An intermediate array would be too large.
    """

    def __init__(self, factors: Sequence[TransitionFactor], sizes: Mapping[int, int]) -> None:
        self._sizes = sizes
        self._shape = [sizes[axis] for axis in range(len(sizes) - 1)]
        self._offsets_by_axes: dict[tuple[int, ...], _Offsets] = {}
        methods: list[Expectation] = []
        for create_method in (VariableElimination, AfterstateExpectation):
            with suppress(NotTabularError):
                methods.append(create_method(factors, sizes))
        if not methods:
            raise NotTabularError("the state variables depend on too many others for a factored backup")
        self._expectation = min(methods, key=lambda method: method.seconds)
        self.seconds = self._expectation.seconds + estimate_maximum_seconds(sizes)

    def back_up_values(
        self, next_values: Floats, rewards: Table, legality: Table, is_allowed: Bools
    ) -> tuple[Floats, Policy]:
        """Return the best value [state] and the first joint action that has it.

        Args:
            next_values: [state] the discounted values of the next step.
            rewards: The expected rewards.
            legality: Whether a joint action is legal.
            is_allowed: [joint action] whether it may be taken. A state without a legal one has the value −∞.
        """
        expectation = self._expectation
        inputs = next_values.reshape(self._shape).transpose(expectation.next_axes).flatten()
        values = np.empty(len(next_values))
        policy = np.empty(len(next_values), np.int16)
        _maximize_over_actions(
            (expectation.compute_expectations(inputs), self._get_offsets(expectation.axes)),
            (rewards.values.ravel(), self._get_offsets(rewards.axes)),
            (legality.values.ravel(), self._get_offsets(legality.axes)),
            np.flatnonzero(is_allowed),
            values,
            policy,
        )
        return values, policy

    def _get_offsets(self, axes: tuple[int, ...]) -> _Offsets:
        """Return the offsets in a contiguous array with those `axes`."""
        if axes not in self._offsets_by_axes:
            strides = {axis: prod(self._sizes[later] for later in axes[index + 1 :]) for index, axis in enumerate(axes)}
            by_state = compute_grid_offsets(self._shape, [strides.get(axis, 0) for axis in range(len(self._shape))])
            self._offsets_by_axes[axes] = _Offsets(by_state, strides.get(ACTION_AXIS, 0))
        return self._offsets_by_axes[axes]


def load_backup_kernels() -> None:
    """Call the kernels of a backup, on a model with one state and one joint action."""
    table = Table((), np.zeros((), np.int64))
    factors = [TransitionFactor(table, np.arange(2), {0: np.zeros(1, np.int64)}, np.ones(1))]
    sizes = {ACTION_AXIS: 1, 0: 1}
    VariableElimination(factors, sizes).compute_expectations(np.zeros(1))
    rewards = Table((), np.zeros(()))
    legality = Table((), np.ones((), np.bool_))
    BellmanOperator(factors, sizes).back_up_values(np.zeros(1), rewards, legality, np.ones(1, np.bool_))


def estimate_maximum_seconds(sizes: Mapping[int, int]) -> float:
    """Return the time of a backup without its expectation, given the number of values of each axis."""
    return _CALL_SECONDS + prod(sizes.values()) * (_ACTION_VALUE_SECONDS + _STATE_SECONDS / sizes[ACTION_AXIS])


@kernel
def _maximize_over_actions(
    expectations: tuple[Floats, _Offsets],
    rewards: tuple[Floats, _Offsets],
    legality: tuple[Bools, _Offsets],
    actions: Ints,
    values: Floats,
    policy: Policy,
) -> None:
    """Fill `values` and `policy` [state] with the greatest sum of reward and expectation among the legal `actions`."""
    expected_values, expectation_offsets = expectations
    reward_values, reward_offsets = rewards
    is_legal, legality_offsets = legality
    for state in range(len(values)):
        expectation_start = expectation_offsets.by_state[state]
        reward_start = reward_offsets.by_state[state]
        legality_start = legality_offsets.by_state[state]
        best_value = -np.inf
        best_action = actions[0]
        for index in range(len(actions)):
            action = actions[index]
            if is_legal[np.uint64(legality_start + action * legality_offsets.action_stride)]:
                value = expected_values[np.uint64(expectation_start + action * expectation_offsets.action_stride)]
                value += reward_values[np.uint64(reward_start + action * reward_offsets.action_stride)]
                best_action = action if value > best_value else best_action
                best_value = max(value, best_value)
        values[state] = best_value
        policy[state] = best_action
