"""Executes a decision list for one step of a block, with a bit-sliced check of the action limits.

Each scenario has its own remaining capacity of every counter in `ConstraintCounters`, so a rule's action is taken in
exactly those scenarios in which its guard holds and the action is feasible and legal. A skipped action uses no
capacity.
"""

from stratagem.agent.inference.sampling.simd import (
    accumulate_bit_counts,
    broadcast_bit,
    is_zero_vector,
    load_vector,
    store_vector,
)
from stratagem.agent.lookahead.rollout.bit_operations import load_literal, subtract_constant, take_majority_vote
from stratagem.agent.lookahead.rollout.decision_list import RULE_WIDTH, JointMode, RuleColumn
from stratagem.agent.lookahead.rollout.diagram_compiler import FIRST_PLANE_ROW
from stratagem.agent.lookahead.rollout.joint_conditions import extend_command, find_violations, update_conditions
from stratagem.agent.lookahead.rollout.kernel_data import (
    RolloutInputs,
    RolloutWorkspace,
    ScenarioMask,
    Singles,
)
from stratagem.agent.lookahead.rollout.step_program import ProgramTable
from stratagem.agent.model.constraint_counters import ConstraintCounters, PredecessorColumn
from stratagem.agent.runtime.arrays import UNKNOWN, Ints
from stratagem.agent.runtime.jit import inline_subroutine

_COMPLETION_PASS_COUNT = 3
_LOOSE_COMPLETION_PASS = 1


@inline_subroutine
def index_rules_by_step(
    counters: ConstraintCounters, workspace: RolloutWorkspace, policy: Ints, first_step: int, last_step: int
) -> None:
    """List in `workspace.rules_by_step` the rules that may fire at each step, in order (a counting sort)."""
    offsets = workspace.rule_offsets
    for step in range(first_step, last_step + 2):
        offsets[step] = 0
    # The first pass counts, and leaves the end of each step's range. The second fills the ranges from their ends.
    for is_filling in (False, True):
        for rule in range(len(policy) - 1, -1, -1):
            ground_action = policy[rule, RuleColumn.GROUND_ACTION.value]
            start = max(policy[rule, RuleColumn.FIRST_STEP.value], first_step)
            end = min(policy[rule, RuleColumn.LAST_STEP.value], last_step) + 1
            for step in range(start, end):
                if counters.option_by_ground_action[step, ground_action] != UNKNOWN:
                    if is_filling:
                        offsets[step] -= 1
                        workspace.rules_by_step[offsets[step]] = rule
                    else:
                        offsets[step] += 1
        if not is_filling:
            for step in range(first_step, last_step + 1):
                offsets[step + 1] += offsets[step]


@inline_subroutine
def _select_feasible_scenarios(
    programs: ProgramTable,
    counters: ConstraintCounters,
    workspace: RolloutWorkspace,
    option: int,
    scenarios: ScenarioMask,
) -> ScenarioMask:
    """Return those of `scenarios` in which `option` fits the limits."""
    action = counters.action[option]
    action_row_end = programs.plane_offsets[len(counters.first_finish_step)]
    for index in range(counters.predecessor_offsets[action], counters.predecessor_offsets[action + 1]):
        scenarios &= load_vector(workspace.has_finished, counters.predecessors[index])
    start_step = counters.step[counters.step_offsets[option]]
    for row in range(programs.plane_offsets[action], programs.plane_offsets[action + 1]):
        scenarios &= ~load_vector(workspace.action_planes, start_step * action_row_end + row)  # One choice per step.

    for demand in range(counters.demand_offsets[option], counters.demand_offsets[option + 1]):
        counter = counters.demand_counter[demand]
        amount = counters.demand_amount[demand]
        # A ripple comparator, from the least significant bit.
        exceeds_capacity = broadcast_bit(0)
        for bit in range(counters.bit_offsets[counter], counters.bit_offsets[counter + 1]):
            capacity_is_clear = ~load_vector(workspace.remaining_capacity, bit)
            amount_bit = broadcast_bit(amount)
            exceeds_capacity = (capacity_is_clear & amount_bit) | (exceeds_capacity & (capacity_is_clear | amount_bit))
            amount >>= 1
        scenarios &= ~exceeds_capacity
        if amount or is_zero_vector(scenarios):  # A remaining amount has more bits than the whole capacity.
            return broadcast_bit(0)
    return scenarios


@inline_subroutine
def _take_option(
    programs: ProgramTable,
    counters: ConstraintCounters,
    workspace: RolloutWorkspace,
    option: int,
    scenarios: ScenarioMask,
) -> None:
    """Take `option` in `scenarios`: charge its demands, and schedule its starts."""
    action_row_end = programs.plane_offsets[len(counters.first_finish_step)]
    for demand in range(counters.demand_offsets[option], counters.demand_offsets[option + 1]):
        counter = counters.demand_counter[demand]
        first_bit = counters.bit_offsets[counter]
        end_bit = counters.bit_offsets[counter + 1]
        amount = counters.demand_amount[demand]
        subtract_constant(workspace.remaining_capacity, first_bit, end_bit, amount, scenarios)
    choice_row = programs.plane_offsets[counters.action[option]] + counters.choice[option] - 1
    for index in range(counters.step_offsets[option], counters.step_offsets[option + 1]):
        row = counters.step[index] * action_row_end + choice_row
        store_vector(workspace.action_planes, row, load_vector(workspace.action_planes, row) | scenarios)


@inline_subroutine
def _load_action_planes(workspace: RolloutWorkspace, step: int, action_row_end: int) -> None:
    """Copy the actions that start at `step` to the actions' bit planes."""
    for row in range(FIRST_PLANE_ROW, action_row_end):
        store_vector(workspace.rows, row, load_vector(workspace.action_planes, step * action_row_end + row))


@inline_subroutine
def apply_policy(  # noqa: C901
    programs: ProgramTable,
    counters: ConstraintCounters,
    inputs: RolloutInputs,
    workspace: RolloutWorkspace,
    policy: Ints,
    step: int,
    uses_majority_vote: bool,
    sums: Singles,
    objective_row: int,
) -> None:
    """Fire the rules of `step` in order, take the mandatory options, complete the command, and set its planes.

    Args:
        programs: The step programs.
        counters: The open options and their limits.
        inputs: The initial states and reward terms.
        workspace: The state of the block, after `index_rules_by_step` for `policy`.
        policy: The decision list.
        step: The step to act in.
        uses_majority_vote: Whether all scenarios take the options that most of them would take.
        sums: The kernel's result.
        objective_row: The row of `sums` from which the options' costs are subtracted.
    """
    action_row_end = programs.plane_offsets[len(counters.first_finish_step)]
    predecessor_choices = counters.predecessor_choices
    for entry in range(len(predecessor_choices)):
        action = predecessor_choices[entry, PredecessorColumn.ACTION.value]
        start_step = step - predecessor_choices[entry, PredecessorColumn.DURATION.value]
        has_finished = load_vector(workspace.has_finished, action)
        has_finished |= broadcast_bit(counters.first_finish_step[action] < step)
        if start_step >= inputs.current_step:
            choice_row = programs.plane_offsets[action] + predecessor_choices[entry, PredecessorColumn.CHOICE.value] - 1
            has_finished |= load_vector(workspace.action_planes, start_step * action_row_end + choice_row)
        store_vector(workspace.has_finished, action, has_finished)

    checks = inputs.legality
    program = programs.program_by_step[step]
    action_count = len(counters.first_finish_step)
    if len(checks.condition_rows):
        _load_action_planes(workspace, step, action_row_end)
        update_conditions(checks, workspace.rows, program, action_count)

    # One loop merges the three sources of options, so that the subroutines below are inlined only once.
    next_rule = workspace.rule_offsets[step]
    next_mandatory = counters.mandatory_offsets[step]
    next_completion = 0
    needs_completion = broadcast_bit(0)
    while True:
        mode = JointMode.PLANNED.value
        is_mandatory = False
        if next_rule < workspace.rule_offsets[step + 1]:
            rule = workspace.rules_by_step[next_rule]
            next_rule += 1
            ground_action = policy[rule, RuleColumn.GROUND_ACTION.value]
            option = counters.option_by_ground_action[step, ground_action]
            mode = policy[rule, RuleColumn.JOINT_MODE.value]
            scenarios = broadcast_bit(1)
            for column in range(RuleColumn.GUARD.value, RULE_WIDTH):
                scenarios &= load_literal(workspace.rows, policy[rule, column])
        elif next_mandatory < counters.mandatory_offsets[step + 1]:
            option = counters.mandatory_options[next_mandatory]
            scenarios = broadcast_bit(1)
            is_mandatory = True
            next_mandatory += 1
        elif next_completion < _COMPLETION_PASS_COUNT * len(checks.completion_actions):
            completion_pass, position = divmod(next_completion, len(checks.completion_actions))
            next_completion += 1
            if position == 0:
                needs_completion &= find_violations(checks, workspace.rows, action_count)
                if is_zero_vector(needs_completion):
                    break
            option = counters.option_by_ground_action[step, checks.completion_actions[position]]
            if option == UNKNOWN:
                continue
            is_loose = completion_pass == _LOOSE_COMPLETION_PASS
            mode = JointMode.LOOSE_COMPLETION.value if is_loose else JointMode.STRICT_COMPLETION.value
            scenarios = needs_completion & find_violations(checks, workspace.rows, counters.action[option])
        else:
            break
        if is_zero_vector(scenarios):
            continue

        action = counters.action[option]
        choice_row = programs.plane_offsets[action] + counters.choice[option] - 1
        first_start = counters.step_offsets[option]
        starts_now = counters.step[first_start] == step
        if starts_now and counters.step_offsets[option + 1] == first_start + 1 and not is_mandatory:
            is_legal = load_literal(workspace.rows, checks.choice_literals[choice_row])
            if uses_majority_vote and mode == JointMode.PLANNED.value:  # A plan keeps an action that is seldom legal.
                is_legal = broadcast_bit(not is_zero_vector(is_legal))
            scenarios &= is_legal
        else:  # A schedule stays valid if some of its starts are skipped.
            mode = JointMode.PLANNED.value
        if uses_majority_vote:
            scenarios = take_majority_vote(scenarios)
        if is_zero_vector(scenarios):
            continue

        scenarios = _select_feasible_scenarios(programs, counters, workspace, option, scenarios)
        if is_zero_vector(scenarios):
            continue
        if starts_now and checks.condition_offsets[action] < checks.condition_offsets[action + 1]:
            scenarios = extend_command(
                checks, workspace, program, action, choice_row, mode, uses_majority_vote, scenarios
            )
            if mode != JointMode.PLANNED.value:
                needs_completion |= scenarios
        _take_option(programs, counters, workspace, option, scenarios)
        accumulate_bit_counts(sums, objective_row, scenarios, -counters.cost[option])
        if uses_majority_vote:
            workspace.is_option_taken[option] |= not is_zero_vector(scenarios)

    _load_action_planes(workspace, step, action_row_end)
