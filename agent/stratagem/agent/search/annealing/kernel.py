"""The Metropolis loop of simulated annealing (Kirkpatrick et al., 1983), with racing over tiers of scenarios.

A move changes a few inputs of the bit-parallel circuit, which recomputes only what depends on them. The scenarios are
split into *tiers* of increasing size. The acceptance threshold is sampled first, and the move is evaluated on one tier
after another only while it could still reach that threshold. Most moves are rejected on the smallest tier.

The objective is a function of the first two moments, over the parameter samples, of each output of a query. Outputs are
stored for each *half word* of 32 scenarios. The two halves of a word share a parameter sample but no other noise, so
the product of their values is an unbiased estimate of the second moment. The mean-field relaxation of the circuit is a
single tier with a single value for each output.

Chance constraints enter as an adaptive penalty on their violation.
"""

from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stratagem.agent.inference.graph import Graph
from stratagem.agent.inference.query import Query
from stratagem.agent.inference.sampling.circuit import commit_changes, propagate_changes, set_action, undo_changes
from stratagem.agent.inference.sampling.circuit_layout import CircuitLayout
from stratagem.agent.inference.sampling.circuit_state import CircuitState
from stratagem.agent.inference.sampling.query_kernels import (
    PlaneWeights,
    accumulate_row_difference,
    accumulate_sum_changes,
    compute_conjunction_row,
)
from stratagem.agent.inference.sampling.simd import WORD_BITS, ZEROS_ROW
from stratagem.agent.model.action_constraints import ActionConstraints
from stratagem.agent.runtime.arrays import UNKNOWN, Bools, Floats, Ints, States
from stratagem.agent.runtime.jit import inline_subroutine, kernel, reduction_subroutine, subroutine
from stratagem.agent.search.space.neighborhood import MoveState, OptionIndex, apply_move, sample_uniform, undo_move

MAX_TIER_COUNT = 4
MIN_POSITIVE_VALUE = 1e-300
"""A floor that keeps logarithms finite and products positive."""

_MIN_SNR_MEAN = 1e-75  # Its fourth power does not underflow.
_MIN_RISK_ADJUSTED_FRACTION = 1 / 8  # Of the mean. It keeps the argument of the logarithm positive.
_RACING_Z_SCORE = 1.5  # A move that misses the threshold by fewer standard errors goes on to the next tier.
_BEST_PLAN_PENALTY = 1e12  # For each unit of violation, so that the best plan meets the constraints first.

# In units of the temperature.
_ACTION_PENALTY = 0.5  # For each active gene that a move adds.
_USELESS_ACTION_PENALTY = 3.0  # The same, if the move changes no output.
_MIN_WORSENING = 0.2  # A smaller loss does not count as a worsening move.
_PRICE_STEP = 0.004  # The change, at each attempt, in the price of the whole budget reserve.

MOMENTS_DTYPE = np.dtype(
    [
        ("mean", np.float64),
        ("second_moment", np.float64),
        # The effect of the move that is being evaluated, on the tiers so far.
        ("mean_change", np.float64),
        ("second_moment_change", np.float64),
        ("change_variance", np.float64),  # The sampling variance of `mean_change`.
    ],
    align=True,
)

CONTROLS_DTYPE = np.dtype(
    [
        ("temperature", np.float64),
        ("cooling_factor", np.float64),  # Multiplies `temperature` at each attempt.
        ("budget_reserve", np.float64),  # The part of the cost budget to keep unspent; 0 for none.
        ("cost_price", np.float64),  # The Lagrange multiplier on cost that keeps that reserve.
        ("penalty", np.float64),  # For each unit of constraint violation.
        ("penalty_growth", np.float64),  # Multiplies `penalty` at each attempt while a constraint is violated.
        ("max_penalty", np.float64),
        ("best_value", np.float64),  # The penalized objective of `AnnealingState.best_plan`.
        ("worsening_count", np.float64),  # The number of accepted worsening moves.
    ],
    align=True,
)


class ObjectiveForm(IntEnum):
    """How the moments of the outputs combine to a score."""

    LINEAR = 0  # The weighted sum of `mean - std_penalty * std`.
    LOGARITHMIC = 1  # The weighted sum of the logarithms of those.
    SNR = 2  # The weighted signal-to-noise ratio, in nepers.


class MomentObjective(NamedTuple):
    """A risk criterion and chance constraints as functions of the first two moments of each output.

    Attributes:
        form: The value of an `ObjectiveForm`.
        std_penalty: The number of standard deviations to subtract from each mean.
        cost_weight: The loss in score for each unit of cost.
        weights: [output] the output's weight in the score.
        min_mean: [output] the lower bound on its mean; -inf for none.
        max_mean: [output] the upper bound on its mean; inf for none.
        max_term_weight: [output] the largest absolute weight of its terms: the step in which one scenario changes it.
    """

    form: int
    std_penalty: float
    cost_weight: float
    weights: Floats
    min_mean: Floats
    max_mean: Floats
    max_term_weight: Floats


class Tier(NamedTuple):
    """One block of scenarios, with the outputs of the current plan on it.

    Attributes:
        circuit: The state of the circuit.
        weights: [half word] the importance weights, which sum to 1 over all tiers.
        values: [output, half word] the mean of each output.
        changes: [output, half word] the changes in `values` from the move that is being evaluated.
        is_changed: [output] whether `changes` may be nonzero.
    """

    circuit: CircuitState
    weights: Floats
    values: Floats
    changes: Floats
    is_changed: Bools


class AnnealingState(NamedTuple):
    """What a chain keeps between calls of the kernel, apart from its plan and its tiers.

    Attributes:
        input_by_entry: [step, action] the circuit input for an entry of the plan matrix, or `UNKNOWN`.
        input_choices: [input] the choice that each input has in the circuits.
        changed_inputs: The inputs that the last move changed.
        previous_choices: Their choices before that move.
        moments: [output] records of `MOMENTS_DTYPE`.
        controls: One mutable record of `CONTROLS_DTYPE`.
        best_plan: [gene] the best plan that the chain has visited.
    """

    input_by_entry: Ints
    input_choices: States
    changed_inputs: Ints
    previous_choices: States
    moments: NDArray[np.void]
    controls: Any
    best_plan: States


@subroutine
def compute_objective(
    objective: MomentObjective, moments: NDArray[np.void], evaluated_weight: float, scenario_count: int
) -> tuple[float, float]:
    """Return the score, without the cost, and the total constraint violation after the move that is being evaluated.

    If only some tiers are evaluated, their changes are extrapolated to all, and both results are optimistic by
    `_RACING_Z_SCORE` standard errors.

    Args:
        objective: The criterion and the constraints.
        moments: [output] records of `MOMENTS_DTYPE`.
        evaluated_weight: The total weight of the tiers that the move was evaluated on, in (0, 1].
        scenario_count: The number of scenarios in all tiers.
    """
    total = 0.0
    violation = 0.0
    for output in range(len(objective.weights)):
        record = moments[output]
        mean = record.mean + record.mean_change / evaluated_weight
        optimism = 0.0
        if evaluated_weight < 1:
            # The second term allows for an effect that no scenario has shown yet.
            change_variance = record.change_variance + (objective.max_term_weight[output] / scenario_count) ** 2
            optimism = _RACING_Z_SCORE * np.sqrt(change_variance * (1 - evaluated_weight)) / evaluated_weight
        deficit = max(0.0, objective.min_mean[output] - mean - optimism)
        excess = max(0.0, mean - optimism - objective.max_mean[output])
        violation += deficit + excess

        weight = objective.weights[output]
        if not weight:
            continue
        variance = max(0.0, record.second_moment + record.second_moment_change / evaluated_weight - mean**2)
        mean += optimism
        if objective.form == ObjectiveForm.SNR:
            squared_mean = max(mean, _MIN_SNR_MEAN) ** 2
            total += weight * (1 + 3 * variance / squared_mean) / squared_mean
        elif objective.form == ObjectiveForm.LOGARITHMIC:
            risk_adjusted = mean - objective.std_penalty * np.sqrt(variance)
            total += weight * np.log(max(risk_adjusted, mean * _MIN_RISK_ADJUSTED_FRACTION, MIN_POSITIVE_VALUE))
        else:
            total += weight * (mean - objective.std_penalty * np.sqrt(variance))
    if objective.form == ObjectiveForm.SNR:
        return -0.5 * np.log(total), violation
    return total, violation


@inline_subroutine
def _record_changed_inputs(constraints: ActionConstraints, move_state: MoveState, state: AnnealingState) -> int:
    """Update `input_choices` for the last move, list what changed in `changed_inputs`, and return the list's length."""
    count = 0
    for entry in range(move_state.scalars.undo_count):
        gene = move_state.undo_log[entry].gene
        action = constraints.action[gene]
        for value in (move_state.undo_log[entry].value, np.int64(move_state.plan[gene])):  # The old and the new one.
            option = constraints.option_offsets[gene] + value
            for step_index in range(constraints.step_offsets[option], constraints.step_offsets[option + 1]):
                step = constraints.step[step_index]
                input_index = state.input_by_entry[step, action]
                choice = move_state.plan_matrix[step, action]
                if input_index != UNKNOWN and state.input_choices[input_index] != choice:
                    state.changed_inputs[count] = input_index
                    state.previous_choices[count] = state.input_choices[input_index]
                    state.input_choices[input_index] = choice
                    count += 1
    return count


@inline_subroutine
def _measure_changes(
    layout: CircuitLayout, query: Query, plane_weights: PlaneWeights, tier: Tier, moments: NDArray[np.void]
) -> None:
    """Compute `tier.changes` from the uncommitted changes of its circuit, and add their effect to `moments`."""
    changes = tier.changes
    accumulate_sum_changes(layout, tier.circuit, plane_weights, changes, tier.is_changed)
    for output in range(len(changes)):
        if output < query.conjunction_count:  # A conjunction has no incremental update.
            tier.is_changed[output] = True
            for half_word in range(changes.shape[1]):
                changes[output, half_word] = -tier.values[output, half_word]
            row = compute_conjunction_row(layout, tier.circuit, query, output)
            accumulate_row_difference(tier.circuit, row, ZEROS_ROW, query.constant[output], changes[output])
        if tier.is_changed[output]:
            _accumulate_moment_changes(tier.weights, tier.values[output], changes[output], moments[output])


@reduction_subroutine
def _accumulate_moment_changes(weights: Floats, values: Floats, changes: Floats, record: Any) -> None:
    """Add the effect of the `changes` in one output's `values` [half word] to its `record` of `MOMENTS_DTYPE`."""
    mean_change = 0.0
    change_variance = 0.0
    for half_word in range(len(weights)):
        mean_change += weights[half_word] * changes[half_word]
        change_variance += (weights[half_word] * changes[half_word]) ** 2
    # The index from a word's first half to its second. It is 0 for the single value of the mean-field relaxation.
    stride = int(len(weights) > 1)
    product_change = 0.0
    for word in range(len(weights) >> stride):
        first = word << stride
        second = first + stride
        new_product = (values[first] + changes[first]) * (values[second] + changes[second])
        product_change += weights[first] * (new_product - values[first] * values[second])
    record.mean_change += mean_change
    record.second_moment_change += product_change * (1 + stride)
    record.change_variance += change_variance


@inline_subroutine
def _finish_tier(tier: Tier, is_accepted: bool) -> None:
    """Commit or undo the move on `tier`, and clear its changes."""
    if is_accepted:
        commit_changes(tier.circuit)
    else:
        undo_changes(tier.circuit)
    for output in range(len(tier.is_changed)):
        if tier.is_changed[output]:
            tier.is_changed[output] = False
            for half_word in range(len(tier.weights)):
                if is_accepted:
                    tier.values[output, half_word] += tier.changes[output, half_word]
                tier.changes[output, half_word] = 0.0


@inline_subroutine
def _finish_moments(moments: NDArray[np.void], is_accepted: bool) -> None:
    """Add the changes in `moments` to their totals if `is_accepted`, and clear them."""
    for output in range(len(moments)):
        record = moments[output]
        if is_accepted:
            record.mean += record.mean_change
            record.second_moment += record.second_moment_change
        record.mean_change = 0.0
        record.second_moment_change = 0.0
        record.change_variance = 0.0


@inline_subroutine
def _update_controls(controls: Any, unspent_budget: float, violation: float) -> None:
    """Cool by one attempt, and adapt the price of cost and the constraint penalty."""
    controls.temperature *= controls.cooling_factor
    # A reserve in the budget lets a move add an action without having to eject another.
    if controls.budget_reserve:
        price_step = _PRICE_STEP * controls.temperature / controls.budget_reserve
        if unspent_budget >= controls.budget_reserve:
            price_step = -price_step
        controls.cost_price = max(0.0, controls.cost_price + price_step)
    else:
        controls.cost_price = 0.0
    growth = controls.penalty_growth if violation else 1 / np.sqrt(controls.penalty_growth)
    penalty = max(controls.penalty * growth, controls.temperature, MIN_POSITIVE_VALUE)
    controls.penalty = min(penalty, controls.max_penalty)


@kernel
def run_metropolis_steps(  # noqa: C901 (each further subroutine would compile the inlined circuit once more)
    graph: Graph,
    layout: CircuitLayout,
    query: Query,
    plane_weights: PlaneWeights,
    objective: MomentObjective,
    constraints: ActionConstraints,
    option_index: OptionIndex,
    move_state: MoveState,
    state: AnnealingState,
    tiers: tuple[Tier, ...],
    cumulative_weights: Floats,
    moves: Ints,
) -> int:
    """Attempt each of `moves`, and accept or undo it by the Metropolis rule.

    Args:
        graph: The unrolled network.
        layout: The layout of its circuit.
        query: The outputs that `objective` reads.
        plane_weights: The terms of those outputs, by bit plane.
        objective: The function to maximize.
        constraints: The constraint table of the plan space.
        option_index: The lookup tables of the moves.
        move_state: The current plan, which is updated in place.
        state: The rest of the chain's state, which is updated in place.
        tiers: `MAX_TIER_COUNT` tiers at the current plan. Only the first `len(cumulative_weights)` are used.
        cumulative_weights: [tier] the total weight of each tier and those before it.
        moves: [attempt] a gene to drop, or `RANDOM_MOVE`.

    Returns:
        The number of attempts that gave a feasible plan, which was then evaluated.
    """
    controls = state.controls
    scalars = move_state.scalars
    scenario_count = 0
    for tier_index in range(len(cumulative_weights)):
        scenario_count += WORD_BITS * tiers[tier_index].circuit.bits.shape[1]
    score, violation = compute_objective(objective, state.moments, 1.0, scenario_count)
    evaluation_count = 0

    for attempt in range(len(moves) + 1):  # The extra iteration records the result of the last move.
        value = score - objective.cost_weight * scalars.total_cost - _BEST_PLAN_PENALTY * violation
        if value > controls.best_value:
            controls.best_value = value
            for gene in range(len(state.best_plan)):
                state.best_plan[gene] = move_state.plan[gene]
        if attempt == len(moves):
            break

        _update_controls(controls, constraints.cost_budget - scalars.total_cost, violation)
        temperature = controls.temperature
        penalty = controls.penalty
        previous_cost = scalars.total_cost
        previous_active_count = scalars.active_count
        if not apply_move(constraints, option_index, move_state, moves[attempt]):
            undo_move(constraints, move_state)
            continue
        evaluation_count += 1
        changed_count = _record_changed_inputs(constraints, move_state, state)

        # The Metropolis rule accepts a move whose gain is at least `threshold`.
        cost_change = (objective.cost_weight + controls.cost_price) * (scalars.total_cost - previous_cost)
        threshold = cost_change + temperature * np.log(sample_uniform(scalars))
        size_change = temperature * (scalars.active_count - previous_active_count)

        new_score = score
        new_violation = violation
        gain = 0.0
        is_accepted = True
        tier_count = 0
        while is_accepted and changed_count and tier_count < len(cumulative_weights):
            tier = tiers[tier_count]
            for input_index in state.changed_inputs[:changed_count]:
                set_action(layout, tier.circuit, input_index, state.input_choices[input_index])
            propagate_changes(graph, layout, tier.circuit)
            _measure_changes(layout, query, plane_weights, tier, state.moments)
            evaluated_weight = cumulative_weights[tier_count]
            new_score, new_violation = compute_objective(objective, state.moments, evaluated_weight, scenario_count)
            gain = new_score - score - penalty * (new_violation - violation)
            is_accepted = gain >= threshold + _ACTION_PENALTY * size_change
            tier_count += 1

        if is_accepted and new_score == score and new_violation == violation:
            is_accepted = threshold + _USELESS_ACTION_PENALTY * size_change <= 0
        elif is_accepted and gain - cost_change < -_MIN_WORSENING * temperature:
            controls.worsening_count += 1

        for tier_index in range(tier_count):
            _finish_tier(tiers[tier_index], is_accepted)
        if tier_count:
            _finish_moments(state.moments, is_accepted)
        if is_accepted:
            score = new_score
            violation = new_violation
        else:
            undo_move(constraints, move_state)
            for entry in range(changed_count):
                state.input_choices[state.changed_inputs[entry]] = state.previous_choices[entry]
    return evaluation_count
