"""The mission's reward factors as weighted literals, which the rollout kernel counts at each step.

A factor's value of least magnitude is its baseline, and goes into a constant that is summed in double precision. The
states with each other value become one literal, so a large offset costs neither time nor precision.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from stratagem.agent.lookahead.rollout.diagram_compiler import DiagramCompiler
from stratagem.agent.model.rewards import RewardModel
from stratagem.agent.runtime.arrays import Floats, Ints, to_int_array


class RewardTerms(NamedTuple):
    """The undiscounted rewards of all steps.

    Attributes:
        step: [term] the step.
        literal: [term] the literal that earns the reward.
        weight: [term] the reward.
        constants: [step] the reward that every scenario earns besides the terms.
    """

    step: Ints
    literal: Ints
    weight: Floats
    constants: Floats


def compile_reward_terms(rewards: RewardModel, compiler: DiagramCompiler) -> RewardTerms:
    """Return the terms of `rewards`, and add the instructions for their literals to `compiler`."""
    constants = rewards.constants.sum(axis=0)
    steps = [to_int_array(())]
    literals = []
    weights = []
    for (node, factor_steps), values in _merge_factors(rewards).items():
        step_array = to_int_array(factor_steps)
        baseline = values[np.abs(values).argmin()]
        constants[step_array] += baseline
        for value in np.unique(values[values != baseline]).tolist():
            states = set(np.flatnonzero(values == value).tolist())
            steps.append(step_array)
            literals.append(compiler.compile_predicate(node, states))
            weights.append(value - baseline)
    step_counts = to_int_array(map(len, steps[1:]))
    return RewardTerms(
        step=np.concatenate(steps),
        literal=to_int_array(literals).repeat(step_counts),
        weight=np.array(weights, np.float64).repeat(step_counts),
        constants=constants,
    )


def _merge_factors(rewards: RewardModel) -> dict[tuple[int, Sequence[int]], Floats]:
    """Return the summed values [state] of the factors with each node and steps."""
    values_by_key: dict[tuple[int, Sequence[int]], Floats] = {}
    for factor in rewards.factors:
        key = factor.node, factor.steps if isinstance(factor.steps, range) else tuple(factor.steps)
        values_by_key[key] = values_by_key.get(key, 0.0) + factor.values
    return values_by_key
