"""Comparison of a mission that was loaded from RDDL with pyRDDLGym, along a random trajectory."""

from dataclasses import dataclass
from math import sqrt
from random import Random

import numpy as np

from network_probe import IntractableMarginalError, NetworkProbe
from rddl_episodes import propose_joint_action
from rddl_oracle import Distribution, RddlOracle, States
from stratagem.agent.model.compiled_mission import CompiledMission

_PROPOSAL_COUNT = 8  # Joint actions whose legality is compared in each step.
_SAMPLE_COUNT = 4096  # For a distribution that cannot be computed exactly.


@dataclass
class Agreement:
    """The differences from pyRDDLGym along a trajectory.

    Attributes:
        step_count: The number of steps that were compared.
        probability_error: The largest absolute error in the probability of a state of a fluent.
        max_z_score: The largest error, in standard errors, in a frequency that stands in for a probability.
        reward_error: The largest error in a reward, relative to the reward if that exceeds 1.
        mismatch_count: The number of different initial values, legality verdicts and terminations.
    """

    step_count: int = 0
    probability_error: float = 0
    max_z_score: float = 0
    reward_error: float = 0
    mismatch_count: int = 0


def compare_trajectory(model: CompiledMission, oracle: RddlOracle, max_steps: int, seed: int) -> Agreement:
    """Follow random legal actions in `oracle`, and compare each step with the compiled mission."""
    rng = Random(seed)
    sampling_rng = np.random.default_rng(seed)
    probe = NetworkProbe(model)
    agreement = Agreement()
    agreement.mismatch_count += sum(
        probe.get_previous_state(name) != state for name, state in oracle.get_state().items()
    )
    for _ in range(min(oracle.horizon, max_steps)):
        act = _walk_legal_actions(model, probe, oracle, agreement, rng)
        if not oracle.is_legal(act):  # No action is legal in this state.
            break
        transition = oracle.take_step(act)
        values = {name: state for name, state in transition.values.items() if name in model.chance_nodes}
        probe.set_step(act, values)
        distributions = oracle.compute_distributions()
        for name in values.keys() | transition.observed.keys():
            _compare_distribution(probe, name, distributions[name], agreement, sampling_rng)
        reward_error = abs(probe.compute_expected_reward() - transition.reward) / max(abs(transition.reward), 1)
        agreement.reward_error = max(agreement.reward_error, reward_error)
        agreement.mismatch_count += probe.is_terminal() != transition.is_terminal
        agreement.step_count += 1
        if transition.is_terminal:
            break
        probe.advance_step()
    return agreement


def _compare_distribution(
    probe: NetworkProbe, name: str, expected: Distribution, agreement: Agreement, rng: np.random.Generator
) -> None:
    """Record the error in the distribution of a fluent: exactly if that is tractable, and otherwise by sampling."""
    try:
        actual = probe.compute_distribution(name)
    except IntractableMarginalError:
        actual = probe.sample_frequencies(name, _SAMPLE_COUNT, rng)
        for state in expected | actual:
            probability = expected.get(state, 0)
            stderr = max(sqrt(probability * (1 - probability) / _SAMPLE_COUNT), 1 / _SAMPLE_COUNT)
            agreement.max_z_score = max(agreement.max_z_score, abs(actual.get(state, 0) - probability) / stderr)
    else:
        errors = (abs(expected.get(state, 0) - actual.get(state, 0)) for state in expected | actual)
        agreement.probability_error = max(agreement.probability_error, *errors)


def _walk_legal_actions(
    model: CompiledMission, probe: NetworkProbe, oracle: RddlOracle, agreement: Agreement, rng: Random
) -> States:
    """Return the end of a random walk over legal joint actions, and count the proposals on which the two disagree."""
    probe.set_step({}, {})
    act = probe.get_executed_actions()
    proposals = [{}, act]
    for index in range(_PROPOSAL_COUNT):
        if index >= len(proposals):
            proposals.append(propose_joint_action(model, act, rng))
        probe.set_step(proposals[index], {})
        is_legal = oracle.is_legal(proposals[index])
        agreement.mismatch_count += probe.is_legal() != is_legal
        if is_legal:
            act = proposals[index]
    return act
