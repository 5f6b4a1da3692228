"""Builds the rollout kernel's arguments: initial bit planes from a belief's particles, reward terms, and memory."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from stratagem.agent.inference.belief.belief import Belief
from stratagem.agent.inference.belief.history import History
from stratagem.agent.inference.belief.particles import Particles
from stratagem.agent.inference.sampling.simd import ONES_ROW, ONES_WORD, VECTOR_WORDS, WORD_BITS
from stratagem.agent.lookahead.rollout.bernoulli_pool import PARAMETER_SAMPLE_COUNT, SAMPLE_GROUP_COUNT
from stratagem.agent.lookahead.rollout.kernel_data import (
    CONJUNCTION_TERM,
    OBJECTIVE_OUTPUT,
    RolloutInputs,
    RolloutWorkspace,
)
from stratagem.agent.lookahead.rollout.multiplexers import SelectColumn
from stratagem.agent.lookahead.rollout.rollout_model import get_rollout_model
from stratagem.agent.lookahead.rollout.step_program import CompiledDynamics
from stratagem.agent.model.compiled_mission import CompiledMission
from stratagem.agent.model.constraint_counters import ConstraintCounters
from stratagem.agent.model.objective import Objective
from stratagem.agent.runtime.arrays import UNKNOWN, Floats, Ints, Rows, Words, to_int_array

PARTICLE_COUNT = WORD_BITS * PARAMETER_SAMPLE_COUNT  # One word of particles for each parameter sample.
_CACHE_LINE_BYTES = 64


class _Terms(NamedTuple):
    """The terms of the outputs, as arrays [term]. The fields are those of `RewardTerms`, with a discount."""

    step: Ints
    literal: Ints
    output: Ints
    weight: Floats


def count_outputs(objective: Objective, pursued_goal_count: int) -> int:
    """Return the number of outputs of a rollout (see `RolloutInputs`)."""
    goal_output_count = pursued_goal_count if objective.criterion.is_per_goal else 0
    return 1 + len(objective.constraints) + goal_output_count


def build_rollout_inputs(
    belief: Belief, particles: Particles, objective: Objective, pursued_goals: Sequence[int]
) -> RolloutInputs:
    """Return the kernel's inputs for rollouts from the current step of `belief`.

    Args:
        belief: Gives the mission and the history.
        particles: `PARTICLE_COUNT` equally weighted samples of `belief`.
        objective: The objective of the remaining steps.
        pursued_goals: The indices of the goals that count.
    """
    model = belief.model
    history = belief.history
    rollout_model = get_rollout_model(model)
    dynamics = rollout_model.dynamics
    step = history.last_completed_step + 1
    fixed_nodes = [
        node
        for node in range(len(model.actions.specs), model.node_count)
        if history.observations.item(step, node) != UNKNOWN or model.get_variable(step, node) in particles.bit_planes
    ]
    if model.legality:  # An action that has been reported was executed, even if it is illegal.
        steps, nodes, _ = model.legality.list_reported_choices(history.executed_actions, history.last_completed_step)
        fixed_nodes += nodes[steps == step].tolist()

    rows = np.zeros((dynamics.row_count, PARAMETER_SAMPLE_COUNT), np.uint64)
    rows[ONES_ROW] = ONES_WORD
    _write_particles(rows, model, dynamics, particles, step, fixed_nodes)
    _write_history_features(rows, dynamics, history)
    _write_state_estimates(rows, dynamics)
    if objective.is_conjunctive:
        rows[dynamics.spare_row] = _evaluate_past_goals(objective, particles, pursued_goals, step)

    executed_actions = history.executed_actions.copy()
    executed_actions[:, dynamics.inert_actions] = 0

    terms = _list_terms(dynamics, objective, pursued_goals)
    order = terms.step.argsort(kind="stable")
    return RolloutInputs(
        current_step=step,
        executed_actions=executed_actions,
        initial_rows=np.ascontiguousarray(rows.reshape(-1, SAMPLE_GROUP_COUNT, VECTOR_WORDS).swapaxes(0, 1)),
        first_selects=_build_first_selects(dynamics, step, fixed_nodes),
        masks=rollout_model.bernoulli_pool.get_masks(particles.parameter_values),
        term_offsets=terms.step[order].searchsorted(np.arange(model.horizon + 2)),
        term_literal=terms.literal[order],
        term_output=terms.output[order],
        term_weight=terms.weight[order].astype(np.float32),
        conjunction_row=dynamics.spare_row,
        legality=dynamics.legality_checks,
    )


def create_workspace(model: CompiledMission, counters: ConstraintCounters, inputs: RolloutInputs) -> RolloutWorkspace:
    """Return the memory for one thread. The caller must size `rules_by_step` for its policies."""
    dynamics = get_rollout_model(model).dynamics
    return RolloutWorkspace(
        rows=_allocate_rows(dynamics.row_count),
        action_planes=_allocate_rows((model.horizon + 1) * dynamics.action_row_end),
        remaining_capacity=_allocate_rows(counters.bit_offsets[-1]),
        has_finished=_allocate_rows(len(model.actions.specs)),
        held_conditions=_allocate_rows(np.diff(inputs.legality.condition_offsets).max()),
        is_option_taken=np.zeros(len(counters.ground_action), np.bool_),
        rule_offsets=np.empty(model.horizon + 2, np.int64),
        rules_by_step=np.empty(0, np.int64),
    )


def _allocate_rows(row_count: int) -> Words:
    """Return an uninitialized array [row, word] in which each row fills exactly one cache line."""
    words = np.empty((row_count + 1) * VECTOR_WORDS, np.uint64)
    first_word = -words.ctypes.data % _CACHE_LINE_BYTES // words.itemsize
    return words[first_word : first_word + row_count * VECTOR_WORDS].reshape(row_count, VECTOR_WORDS)


def _write_particles(
    rows: Words,
    model: CompiledMission,
    dynamics: CompiledDynamics,
    particles: Particles,
    step: int,
    fixed_nodes: list[int],
) -> None:
    """Write the particles to the lagged planes, and to the planes of the `fixed_nodes` of the current `step`."""
    variable_rows = [
        (model.get_variable(step - lag, node), first_row)
        for (node, lag), first_row in dynamics.lagged_rows.items()
        if lag <= step
    ]
    plane_offsets = dynamics.programs.plane_offsets
    variable_rows += [(model.get_variable(step, node), plane_offsets.item(node)) for node in fixed_nodes]
    for variable, first_row in variable_rows:
        planes = particles.bit_planes.get(variable)
        known_state = particles.known_states.item(variable)
        if planes is not None:
            rows[first_row : first_row + len(planes)] = planes
        elif known_state > 0:
            rows[first_row + known_state - 1] = ONES_WORD


def _write_history_features(rows: Words, dynamics: CompiledDynamics, history: History) -> None:
    """Set the rows of the history features that the completed steps make true."""
    for feature in dynamics.features.history_features:
        action = dynamics.features.action_by_node.get(feature.node)
        states = history.observations[:, feature.node] if action is None else history.executed_actions[:, action]
        states = states[: history.last_completed_step + 1]
        states = states[states != UNKNOWN]
        if feature.is_latest:
            states = states[-1:]
        if not set(feature.states).isdisjoint(states.tolist()):
            rows[feature.row] = ONES_WORD


def _write_state_estimates(rows: Words, dynamics: CompiledDynamics) -> None:
    """Set the estimate of each hidden node to its most frequent state among the particles."""
    for node, estimate_rows in dynamics.features.state_estimate_rows.items():
        first_row = dynamics.lagged_rows[node, 1]
        counts = np.bitwise_count(rows[first_row : first_row + len(estimate_rows)]).sum(axis=1, dtype=np.int64)
        mode = int(np.append(PARTICLE_COUNT - counts.sum(), counts).argmax())
        if mode:
            rows[estimate_rows[mode - 1]] = ONES_WORD


def _evaluate_past_goals(objective: Objective, particles: Particles, pursued_goals: Sequence[int], step: int) -> Words:
    """Return the particles [parameter sample] in which all pursued goals before `step` hold."""
    all_goals_hold = np.full(PARAMETER_SAMPLE_COUNT, ONES_WORD)
    for index in pursued_goals:
        goal = objective.goals[index]
        planes = particles.bit_planes.get(goal.variable)
        if goal.step < step and planes is not None:  # A pursued goal whose state is known holds.
            masks_by_state = np.vstack((~np.bitwise_or.reduce(planes), planes))
            all_goals_hold &= np.bitwise_or.reduce(masks_by_state[list(goal.states)])
    return all_goals_hold


def _build_first_selects(dynamics: CompiledDynamics, step: int, fixed_nodes: list[int]) -> Rows:
    """Return the selects of `step`, with the results for `fixed_nodes` redirected to the spare row."""
    programs = dynamics.programs
    redirected_rows = np.arange(dynamics.row_count, dtype=np.uint32)
    for node in fixed_nodes:
        redirected_rows[programs.plane_offsets[node] : programs.plane_offsets[node + 1]] = dynamics.spare_row
    program = programs.program_by_step[step]
    selects = programs.selects[programs.select_offsets[program] : programs.select_offsets[program + 1]].copy()
    selects[:, SelectColumn.TARGET] = redirected_rows[selects[:, SelectColumn.TARGET]]
    return selects


def _list_terms(dynamics: CompiledDynamics, objective: Objective, pursued_goals: Sequence[int]) -> _Terms:
    """Return the terms of the objective, of the chance constraints and, if the criterion reads them, of each goal."""

    def create_indicators(predicates: Ints, outputs: Ints) -> _Terms:
        steps = dynamics.predicate_steps[predicates]
        return _Terms(steps, dynamics.predicate_literals[predicates], outputs, np.ones(len(predicates)))

    goals = to_int_array(pursued_goals)
    constraints = np.arange(len(objective.constraints))
    goal_output = CONJUNCTION_TERM if objective.is_conjunctive else OBJECTIVE_OUTPUT
    rewards = dynamics.reward_terms
    groups = [
        create_indicators(goals, np.full(len(goals), goal_output))._replace(weight=np.array(objective.weights)[goals]),
        _Terms(
            step=rewards.step,
            literal=rewards.literal,
            output=np.full(len(rewards.step), OBJECTIVE_OUTPUT),
            weight=rewards.weight * objective.rewards.discounts[rewards.step],
        ),
        create_indicators(len(objective.goals) + constraints, 1 + constraints),
    ]
    if objective.criterion.is_per_goal:
        groups.append(create_indicators(goals, 1 + len(constraints) + np.arange(len(goals))))
    return _Terms._make(map(np.concatenate, zip(*groups, strict=True)))
