"""The arguments that the rollout kernel shares with its subroutines.

An axis named `row` indexes 512-bit vectors. Such an array has a last axis of 8 words, which is not listed.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stratagem.agent.inference.sampling.simd import VECTOR_WORDS, WORD_BITS
from stratagem.agent.runtime.arrays import Bools, Ints, Rows, States, Words

BLOCK_SIZE = VECTOR_WORDS * WORD_BITS  # Scenarios.
OBJECTIVE_OUTPUT = 0
CONJUNCTION_TERM = -1  # Instead of an output: the term is one of the goals that must all hold.

type Singles = NDArray[np.float32]
type ScenarioMask = Any  # A `BitVector512` with one bit for each scenario. It exists only in compiled code.


class LegalityChecks(NamedTuple):
    """The tests by which a policy keeps its actions legal (see `legality_checks`).

    A *check* recomputes the conditions that one action affects. The index after the last action stands for all actions.

    Attributes:
        choice_literals: [action row] a literal that is true where the action's own condition allows the choice.
        condition_offsets: [action + 2] offsets into `condition_rows`.
        condition_rows: The rows of the checked conditions that each action affects.
        first_checks: [program] the index of the check of action 0. Those of the other actions follow.
        select_offsets: [check + 1] offsets into `selects`.
        selects: [instruction, `SelectColumn`].
        completion_actions: The ground actions that affect a checked condition.
    """

    choice_literals: Ints
    condition_offsets: Ints
    condition_rows: Ints
    first_checks: Ints
    select_offsets: Ints
    selects: Rows
    completion_actions: Ints


class RolloutInputs(NamedTuple):
    """The initial states of the rollouts, and the outputs to accumulate.

    An *output* is a weighted sum of *terms*, each a literal at one step. The outputs are the objective, then the
    chance constraints' predicates and, if the criterion needs them, the single goals.

    Attributes:
        current_step: The first step to simulate.
        executed_actions: [step, action] the actions that have been reported.
        initial_rows: [sample group, row] all rows at the start of the current step, sampled from the belief.
        first_selects: The selects of the current step. They leave the nodes alone that `initial_rows` has fixed.
        masks: [mask, sample group, variant] the rows of the Bernoulli pool.
        term_offsets: [step + 1] the range of each step's terms.
        term_literal: [term] the literal.
        term_output: [term] the output that the term adds to, or `CONJUNCTION_TERM`.
        term_weight: [term] the weight, discounted from the current step.
        conjunction_row: The initial row that marks where all past goals of a conjunctive objective hold. It is all
            zeros for an additive objective.
        legality: The tests of `legal`.
    """

    current_step: int
    executed_actions: States
    initial_rows: Words
    first_selects: Rows
    masks: Words
    term_offsets: Ints
    term_literal: Ints
    term_output: Ints
    term_weight: Singles
    conjunction_row: int
    legality: LegalityChecks


class RolloutWorkspace(NamedTuple):
    """The memory of one thread. The arrays of type `Words` are arrays of rows.

    Attributes:
        rows: [row] the state of the block.
        action_planes: [step × action row] the actions that each scenario has taken or scheduled.
        remaining_capacity: [counter bit] each counter's remaining capacity, as a bit-sliced integer.
        has_finished: [action] where the action has finished, if another action waits for it.
        held_conditions: [condition] the checked conditions of one action before its choice is added.
        is_option_taken: [option] whether a majority vote has taken the option.
        rule_offsets: [step + 1] offsets into `rules_by_step`.
        rules_by_step: The indices of the rules that may fire at each step.
    """

    rows: Words
    action_planes: Words
    remaining_capacity: Words
    has_finished: Words
    held_conditions: Words
    is_option_taken: Bools
    rule_offsets: Ints
    rules_by_step: Ints
