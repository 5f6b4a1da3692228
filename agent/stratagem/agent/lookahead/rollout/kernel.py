"""The rollout kernel: simulates decision lists to a given step, in bit-parallel blocks of 512 scenarios.

Random numbers are counter-based (SplitMix64), and depend only on the block's index, the step and the node. All
policies of a call therefore use common random numbers, and the result does not depend on how they are divided
among threads.
"""

import numpy as np

from stratagem.agent.inference.sampling.random_bits import GOLDEN_GAMMA, mix_bits
from stratagem.agent.inference.sampling.simd import (
    accumulate_bit_counts,
    broadcast_bit,
    load_vector,
    rotate_words,
    store_vector,
)
from stratagem.agent.lookahead.rollout.action_selection import apply_policy, index_rules_by_step
from stratagem.agent.lookahead.rollout.bernoulli_pool import SAMPLE_GROUP_COUNT, VARIANT_COUNT
from stratagem.agent.lookahead.rollout.bit_operations import execute_selects, load_literal
from stratagem.agent.lookahead.rollout.diagram_compiler import MaskLoadColumn
from stratagem.agent.lookahead.rollout.kernel_data import (
    CONJUNCTION_TERM,
    RolloutInputs,
    RolloutWorkspace,
    Singles,
)
from stratagem.agent.lookahead.rollout.step_program import ProgramTable
from stratagem.agent.model.constraint_counters import ConstraintCounters
from stratagem.agent.runtime.arrays import Ints, Rows, Words
from stratagem.agent.runtime.jit import inline_subroutine, kernel

_VARIANT_SHIFT = np.uint64(8)  # The bits of a random word below these give the rotation.


@inline_subroutine
def _load_masks(mask_loads: Rows, masks: Words, rows: Words, sample_group: int, step_seed: np.uint64) -> None:
    """Execute a step's `mask_loads`: each takes a random variant of its mask, rotated by a random amount."""
    for index in range(len(mask_loads)):
        random_bits = mix_bits(step_seed + mask_loads[index, MaskLoadColumn.NODE.value] * GOLDEN_GAMMA)
        first_variant = (
            mask_loads[index, MaskLoadColumn.MASK.value] * SAMPLE_GROUP_COUNT + sample_group
        ) * VARIANT_COUNT
        mask = load_vector(masks, first_variant + np.int64(random_bits >> _VARIANT_SHIFT) % VARIANT_COUNT)
        store_vector(rows, mask_loads[index, MaskLoadColumn.TARGET.value], rotate_words(mask, random_bits))


@inline_subroutine
def _reset_block(
    programs: ProgramTable,
    counters: ConstraintCounters,
    inputs: RolloutInputs,
    workspace: RolloutWorkspace,
    last_step: int,
    sample_group: int,
) -> None:
    """Set `workspace` to the initial states of `sample_group`, with full capacities and only the reported actions."""
    action_count = len(counters.first_finish_step)
    action_row_end = programs.plane_offsets[action_count]
    row_count = inputs.initial_rows.shape[1]
    for row in range(row_count):
        store_vector(workspace.rows, row, load_vector(inputs.initial_rows, sample_group * row_count + row))
    first_row = inputs.current_step * action_row_end
    for row in range(first_row, (last_step + 1) * action_row_end):
        store_vector(workspace.action_planes, row, broadcast_bit(0))
    for action in range(action_count):
        store_vector(workspace.has_finished, action, broadcast_bit(0))
        choice = inputs.executed_actions[inputs.current_step, action]
        if choice:
            choice_row = programs.plane_offsets[action] + choice - 1
            store_vector(workspace.action_planes, first_row + choice_row, broadcast_bit(1))
    for counter in range(len(counters.capacity)):
        first_bit = counters.bit_offsets[counter]
        for bit in range(first_bit, counters.bit_offsets[counter + 1]):
            capacity_bit = broadcast_bit(counters.capacity[counter] >> (bit - first_bit))
            store_vector(workspace.remaining_capacity, bit, capacity_bit)


@kernel
def simulate_policies(
    programs: ProgramTable,
    counters: ConstraintCounters,
    inputs: RolloutInputs,
    workspace: RolloutWorkspace,
    rules: Ints,
    policy_offsets: Ints,
    first_block: int,
    last_step: int,
    last_vote_step: int,
    sums: Singles,
) -> None:
    """Simulate each policy on the same blocks, and add its outputs to `sums`.

    Args:
        programs: The step programs.
        counters: The open options and their limits.
        inputs: The initial states and reward terms.
        workspace: This thread's memory.
        rules: [rule, `RuleColumn`] the concatenated decision lists.
        policy_offsets: [policy + 1] offsets into `rules`.
        first_block: The index of the first block. A block's index is its random seed.
        last_step: The last step to simulate.
        last_vote_step: Up to this step, all scenarios of a block take the options that most of them would take.
        sums: [policy, block, output, half word] receives each output's sum over the 32 scenarios of each half word.
    """
    block_count = sums.shape[1]
    output_count = sums.shape[2]
    rows = workspace.rows
    for policy_index in range(len(policy_offsets) - 1):
        policy = rules[policy_offsets[policy_index] : policy_offsets[policy_index + 1]]
        index_rules_by_step(counters, workspace, policy, inputs.current_step, last_step)
        for block in range(block_count):
            sample_group = (first_block + block) % SAMPLE_GROUP_COUNT
            objective_row = (policy_index * block_count + block) * output_count  # In `sums`.
            seed = mix_bits(np.uint64(first_block + block))
            _reset_block(programs, counters, inputs, workspace, last_step, sample_group)
            all_goals_hold = load_vector(rows, inputs.conjunction_row)
            for step in range(inputs.current_step, last_step + 1):
                seed = mix_bits(seed + GOLDEN_GAMMA)
                program = programs.program_by_step[step]
                if step > inputs.current_step:
                    selects = programs.selects[programs.select_offsets[program] : programs.select_offsets[program + 1]]
                else:
                    selects = inputs.first_selects
                first_load = programs.mask_load_offsets[program]
                end_load = programs.mask_load_offsets[program + 1]
                _load_masks(programs.mask_loads[first_load:end_load], inputs.masks, rows, sample_group, seed)
                execute_selects(selects[: programs.early_counts[program]], rows)
                uses_vote = step <= last_vote_step
                apply_policy(programs, counters, inputs, workspace, policy, step, uses_vote, sums, objective_row)
                execute_selects(selects[programs.early_counts[program] :], rows)
                for term in range(inputs.term_offsets[step], inputs.term_offsets[step + 1]):
                    holds = load_literal(rows, inputs.term_literal[term])
                    output = inputs.term_output[term]
                    if output == CONJUNCTION_TERM:
                        all_goals_hold &= holds
                    else:
                        accumulate_bit_counts(sums, objective_row + output, holds, inputs.term_weight[term])
            accumulate_bit_counts(sums, objective_row, all_goals_hold, 1.0)
