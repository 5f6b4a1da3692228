"""An initial guard for each ground action, from the gradient of a mean-field relaxation of the mission.

In the relaxation each row holds a probability, and a select is a linear interpolation. From sampled states, the
typical step program runs a few steps forwards, and reverse-mode differentiation gives the gain of every action in each
state at once. Greedy rule induction then selects the conjunction of features that best predicts a positive gain.

The relaxed rows are arrays [row, lane], with one sampled state in each lane. There are several *styles* of guard,
which differ in the states that they are fitted on and in their preference for precision over coverage.
"""

from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stratagem.agent.inference.sampling.simd import ONES_ROW, ZEROS_ROW
from stratagem.agent.lookahead.rollout.decision_list import GUARD_LENGTH
from stratagem.agent.lookahead.rollout.diagram_compiler import FIRST_PLANE_ROW, TRUE_LITERAL, MaskLoadColumn
from stratagem.agent.lookahead.rollout.kernel_data import Singles
from stratagem.agent.lookahead.rollout.multiplexers import SelectColumn
from stratagem.agent.lookahead.rollout.step_program import CompiledDynamics
from stratagem.agent.model.compiled_mission import CompiledMission
from stratagem.agent.model.packed_network import get_leaf_entries
from stratagem.agent.model.relevance import find_inert_actions
from stratagem.agent.model.step_structure import find_action_descendants, find_observed_early_nodes
from stratagem.agent.runtime.arrays import Bools, Floats, Ints, Rows, compute_offsets
from stratagem.agent.runtime.jit import kernel

# The sample of states.
_LANE_COUNT = 64  # States in one batch.
_MIN_BATCH_COUNT = 4
_MAX_BATCHES_PER_FEATURE = 2  # Beyond the minimum.
_MAX_STATE_COUNT = 2048
_MAX_FIT_MULTIPLICATIONS = 4e8  # To fit one literal of every guard.
_NONZERO_DENSITY_RANGE = (0.05, 0.95)  # The fraction of the nodes of a uniformly random state that are not in state 0.
_RANDOM_WALK_STEP_COUNT = 16
_MAX_RANDOM_ACTION_COUNT = 12  # In one step of a random walk, on average.
_MAX_ACTION_PROBABILITY = 0.5

# The relaxed rollout.
_GRADIENT_STEP_COUNT = 8  # Besides those of `_count_delay_steps`.
_MAX_GRADIENT_STEP_COUNT = 40
_MAX_TAPE_LENGTH = 2**19  # Selects over all steps. Each takes 512 bytes.
_MAX_DIFFERENTIATED_SELECT_COUNT = 2**20  # Over all batches of one sample of states, beyond the minimum of batches.
_LATER_ACTION_PROBABILITY = 0.06  # Of each action, after the first step.
_TAPE_CONDITION = 0  # The tape's entry for a select's condition.
_TAPE_DIFFERENCE = 1  # Its entry for `if_set - if_clear`.

# Rule induction. A guard's quality is its total gain divided by a power of its coverage.
_LOOSE_COVERAGE_EXPONENT = 0.5
_STRICT_COVERAGE_EXPONENT = 0.8
_COVERAGE_PSEUDOCOUNT = 4  # States.
_MIN_QUALITY_RATIO = 1.02  # The improvement that justifies one more literal.
_RELATED_LITERAL_COUNT = 8
_MIN_FEATURE_NORM = 1e-6  # For a constant feature.


class RuleInitialization(NamedTuple):
    """The starting point of the policy search. Ground actions that are whole schedules have no entry.

    Attributes:
        guards: [style, ground action, literal] the guards, with the most predictive literal first.
        related_literals: [ground action, literal] the literals that correlate most with the action's gain.
        gains: [style, ground action] the action's mean gain where its guard holds.
        ordinal_correlations: [ground action, ordinal feature] the correlation of the action's gain with the feature's
            most predictive threshold, up to a positive factor for each ground action.
    """

    guards: Ints
    related_literals: Ints
    gains: Floats
    ordinal_correlations: Floats

    @property
    def ground_action_count(self) -> int:
        """The number of ground actions that have an entry. They precede the schedules."""
        return len(self.related_literals)


class _GainSample(NamedTuple):
    """The gains [ground action, state] in sampled states, and the truth value [literal, state] of each literal."""

    gains: Singles
    literal_values: Singles


class _FittedGuards(NamedTuple):
    """One style: the indices [ground action, position] of the guards' literals, and their mean gain [ground action]."""

    literal_indices: Ints
    gains: Floats


@kernel
def _differentiate_steps(  # noqa: C901
    selects: Rows,
    input_rows: Ints,
    input_values: Singles,
    row_rewards: Singles,
    rows: Singles,
    adjoints: Singles,
    tape: Singles,
    buffer: Singles,
) -> None:
    """Run relaxed steps forwards, and propagate the gradient of their total reward back to the first step.

    Args:
        selects: [instruction, `SelectColumn`] the program of each step.
        input_rows: The rows that are set before each step: the constants, the actions and the masks.
        input_values: [step, input row, lane] their values.
        row_rewards: [row] the reward for each unit of a row after each step. It may be empty.
        rows: [row, lane] the initial state, which is replaced by the final one.
        adjoints: [row, lane] zeros, which are replaced by the derivative with respect to each row at the first step.
        tape: [step, instruction, entry, lane] memory for what the backward pass needs.
        buffer: [lane] memory between loops. A select's rows often coincide, which would keep one loop from vectorizing.
    """
    for step in range(len(input_values)):
        for index in range(len(input_rows)):
            for lane in range(_LANE_COUNT):
                rows[input_rows[index], lane] = input_values[step, index, lane]
        for index in range(len(selects)):
            target = rows[selects[index, SelectColumn.TARGET.value]]
            condition = rows[selects[index, SelectColumn.CONDITION.value]]
            if_set = rows[selects[index, SelectColumn.IF_SET.value]]
            if_clear = rows[selects[index, SelectColumn.IF_CLEAR.value]]
            for lane in range(_LANE_COUNT):
                difference = if_set[lane] - if_clear[lane]
                tape[step, index, _TAPE_CONDITION, lane] = condition[lane]
                tape[step, index, _TAPE_DIFFERENCE, lane] = difference
            for lane in range(_LANE_COUNT):
                change = tape[step, index, _TAPE_CONDITION, lane] * tape[step, index, _TAPE_DIFFERENCE, lane]
                buffer[lane] = if_clear[lane] + change
            for lane in range(_LANE_COUNT):
                target[lane] = buffer[lane]
    for step in range(len(input_values) - 1, -1, -1):
        for row in range(len(row_rewards)):
            for lane in range(_LANE_COUNT):
                adjoints[row, lane] += row_rewards[row]
        for index in range(len(input_rows)):
            for lane in range(_LANE_COUNT):
                adjoints[input_rows[index], lane] = 0
        for index in range(len(selects) - 1, -1, -1):
            target = adjoints[selects[index, SelectColumn.TARGET.value]]
            condition = adjoints[selects[index, SelectColumn.CONDITION.value]]
            if_set = adjoints[selects[index, SelectColumn.IF_SET.value]]
            if_clear = adjoints[selects[index, SelectColumn.IF_CLEAR.value]]
            for lane in range(_LANE_COUNT):
                buffer[lane] = target[lane]
                target[lane] = 0
            for lane in range(_LANE_COUNT):
                condition[lane] += buffer[lane] * tape[step, index, _TAPE_DIFFERENCE, lane]
            for lane in range(_LANE_COUNT):
                if_set[lane] += buffer[lane] * tape[step, index, _TAPE_CONDITION, lane]
            for lane in range(_LANE_COUNT):
                if_clear[lane] += buffer[lane] - buffer[lane] * tape[step, index, _TAPE_CONDITION, lane]


def initialize_rules(
    model: CompiledMission, dynamics: CompiledDynamics, mask_probabilities: Floats
) -> RuleInitialization:
    """Fit the guards of all styles. `mask_probabilities` [mask] has the mean of each Bernoulli mask."""
    feature_rows = dynamics.features.rows
    literals = np.concatenate((2 * feature_rows, 2 * feature_rows + 1, [TRUE_LITERAL]))
    is_inert = find_inert_actions(model).copy()
    is_inert[dynamics.inert_actions] = True
    action_rows, costs, is_related = _tabulate_ground_actions(model, dynamics, is_inert, len(literals))
    state_count = _MAX_FIT_MULTIPLICATIONS / (1 + len(action_rows) * len(feature_rows))
    batch_count = int(np.clip(state_count, _MIN_BATCH_COUNT * _LANE_COUNT, _MAX_STATE_COUNT)) // _LANE_COUNT
    batch_count = min(batch_count, _MIN_BATCH_COUNT + _MAX_BATCHES_PER_FEATURE * len(feature_rows))
    relaxation = _RelaxedModel(model, dynamics, mask_probabilities)
    batch_count = min(
        batch_count, max(_MAX_DIFFERENTIATED_SELECT_COUNT // (1 + relaxation.tape_length), _MIN_BATCH_COUNT)
    )

    def sample_gains(states: Iterator[Singles], rewards: Singles) -> _GainSample:
        batches = [relaxation.compute_gains(rows, rewards) for rows in islice(states, batch_count)]
        row_gains, features = map(np.hstack, zip(*batches, strict=True))
        row_gains[ZEROS_ROW] = 0
        always_true = np.ones((1, features.shape[1]), np.float32)
        return _GainSample(row_gains[action_rows], np.concatenate((features, 1 - features, always_true)))

    row_rewards = _compute_row_rewards(model, dynamics)
    reachable = sample_gains(relaxation.iterate_reachable_states(), row_rewards)
    uniform = sample_gains(relaxation.iterate_uniform_states(), row_rewards)
    styles = [
        _fit_guards(reachable.gains - costs, reachable.literal_values, is_related, _LOOSE_COVERAGE_EXPONENT),
        _fit_robust_guards(uniform, is_related),
        _fit_guards(uniform.gains - costs, uniform.literal_values, np.ones_like(is_related), _LOOSE_COVERAGE_EXPONENT),
    ]
    # Small, certain penalties would hide the gradient towards a large, distant reward.
    main_rewards = np.where(abs(row_rewards) > abs(row_rewards).max() / 2, row_rewards, np.float32(0))
    if main_rewards.any() and (main_rewards != row_rewards).any():
        styles.append(_fit_robust_guards(sample_gains(relaxation.iterate_uniform_states(), main_rewards), is_related))

    centered_values = uniform.literal_values - uniform.literal_values.mean(axis=1, keepdims=True)
    correlations = (uniform.gains @ centered_values.T) / (np.linalg.norm(centered_values, axis=1) + _MIN_FEATURE_NORM)
    related_indices = (-correlations).argsort(axis=1)[:, :_RELATED_LITERAL_COUNT]
    is_fitted = np.repeat(~is_inert, np.diff(model.actions.resources.demands.choice_offsets))
    return RuleInitialization(
        guards=np.array([_expand_rows(literals[style.literal_indices], is_fitted, TRUE_LITERAL) for style in styles]),
        related_literals=_expand_rows(literals[related_indices], is_fitted, TRUE_LITERAL),
        gains=np.array([_expand_rows(style.gains, is_fitted, 0) for style in styles]),
        ordinal_correlations=_expand_rows(_select_ordinal_correlations(dynamics, correlations), is_fitted, 0),
    )


def _expand_rows[T: np.generic](values: NDArray[T], is_fitted: Bools, fill_value: int) -> NDArray[T]:
    """Return an array [ground action, ...] with `values` where `is_fitted`, and `fill_value` elsewhere."""
    expanded = np.full((len(is_fitted), *values.shape[1:]), fill_value, values.dtype)
    expanded[is_fitted] = values
    return expanded


def _select_ordinal_correlations(dynamics: CompiledDynamics, correlations: Singles) -> Floats:
    """Reduce `correlations` [ground action, literal] to the one of greatest magnitude in each ordinal feature."""
    features = dynamics.features
    index_by_row = {row: index for index, row in enumerate(features.rows.tolist())}
    selected = np.zeros((len(correlations), len(features.ordinal_features)))
    for column, feature in enumerate(features.ordinal_features):
        candidates = correlations[:, [index_by_row[row] for row in feature.rows]]
        selected[:, column] = candidates[np.arange(len(candidates)), abs(candidates).argmax(axis=1)]
    return selected


def _tabulate_ground_actions(
    model: CompiledMission, dynamics: CompiledDynamics, is_inert: Bools, literal_count: int
) -> tuple[Ints, Singles, Bools]:
    """Return each ground action's row, its cost [ground action, 1], and its related literals [ground action, literal].

    The actions in `is_inert` [action] are omitted. A no-op has no bit plane, and gets `ZEROS_ROW`. The last literal is
    the true one, which is always related.
    """
    actions = np.flatnonzero(~is_inert)
    offsets = compute_offsets(np.diff(model.actions.resources.demands.choice_offsets)[actions])
    rows = np.full(offsets[-1], ZEROS_ROW)
    costs = np.zeros((offsets[-1], 1), np.float32)
    is_related = np.ones((offsets[-1], literal_count), np.bool_)
    for index, action in enumerate(actions.tolist()):
        spec = model.actions.specs[action]
        ground_actions = slice(offsets[index], offsets[index + 1])
        is_related[ground_actions, :-1] = np.tile(dynamics.features.find_related_features(action), 2)
        rows[ground_actions][1:] = dynamics.programs.plane_offsets[action] + np.arange(spec.abort_choice - 1)
        costs[ground_actions, 0] = spec.costs
    costs *= model.objective.cost_weight
    return rows, costs, is_related


class _RelaxedModel:
    """Samples batches of states, as all rows at the start of a step, and differentiates the reward from them."""

    def __init__(self, model: CompiledMission, dynamics: CompiledDynamics, mask_probabilities: Floats) -> None:
        self._model = model
        self._dynamics = dynamics
        self._rng = np.random.default_rng(0)
        program = dynamics.typical_program
        self._selects = _relax_joint_conditions(model, dynamics)
        mask_loads = program.mask_loads.astype(np.int64)
        action_row_end = dynamics.action_row_end
        self._action_rows = slice(FIRST_PLANE_ROW, action_row_end)
        self._action_row_count = action_row_end - FIRST_PLANE_ROW

        # The inputs of a step are the constant rows and the action planes, at their own indices, and then the masks.
        self._input_rows = np.concatenate((np.arange(action_row_end), mask_loads[:, MaskLoadColumn.TARGET]))
        action_means = np.full(self._action_row_count, _LATER_ACTION_PROBABILITY)
        mask_means = mask_probabilities[mask_loads[:, MaskLoadColumn.MASK]]
        self._input_means = np.concatenate(([0, 1], action_means, mask_means))[:, None]
        is_early_mask = np.isin(mask_loads[:, MaskLoadColumn.NODE], list(find_observed_early_nodes(model)))
        self._early_inputs = action_row_end + is_early_mask.nonzero()[0]
        early_rows = self._selects[: program.early_count, SelectColumn.TARGET]
        self._is_early_feature = np.isin(dynamics.features.rows, early_rows)[:, None]

        step_count = _GRADIENT_STEP_COUNT + _count_delay_steps(model)
        max_step_count = min(_MAX_GRADIENT_STEP_COUNT, max(_MAX_TAPE_LENGTH // (1 + len(self._selects)), 1))
        step_count = min(step_count, model.horizon, max_step_count)
        self.tape_length = step_count * len(self._selects)
        self._input_values = np.empty((step_count, len(self._input_rows), _LANE_COUNT), np.float32)
        self._tape = np.empty((step_count, len(self._selects), 2, _LANE_COUNT), np.float32)
        self._buffer = np.empty(_LANE_COUNT, np.float32)

    def iterate_uniform_states(self) -> Iterator[Singles]:
        """Yield random states, reachable or not. One sampled step makes their observations depend on hidden nodes."""
        rng = self._rng
        state_counts = self._model.network.state_counts
        is_declared = np.array([[node.kind != "auxiliary"] for node in self._model.nodes])
        while True:
            density = rng.uniform(*_NONZERO_DENSITY_RANGE, _LANE_COUNT)
            nonzero_counts = np.maximum(state_counts[:, None] - 1, 1)
            nonzero_states = 1 + rng.integers(nonzero_counts, size=(len(state_counts), _LANE_COUNT))
            is_nonzero = (rng.random(nonzero_states.shape) < density) & is_declared
            rows = self._encode_states(np.where(is_nonzero, nonzero_states, 0))
            yield self._sample_step(rows, _MAX_ACTION_PROBABILITY)

    def iterate_reachable_states(self) -> Iterator[Singles]:
        """Yield the states along random walks from the mission's initial distribution."""
        network = self._model.network
        initial_diagrams = network.variable_diagrams[: self._model.node_count]
        cdfs = []
        for node, leaf in enumerate(network.diagram_offsets[initial_diagrams].tolist()):
            entries = get_leaf_entries(network, leaf)
            probabilities = np.zeros(network.state_counts[node])
            probabilities[network.entry_states[entries]] = network.probabilities[entries]
            cdfs.append(probabilities[:-1].cumsum()[:, None])
        action_probability = min(_MAX_RANDOM_ACTION_COUNT / self._dynamics.action_row_end, _MAX_ACTION_PROBABILITY)
        while True:
            rows = self._encode_states(np.array([(cdf < self._rng.random(_LANE_COUNT)).sum(axis=0) for cdf in cdfs]))
            for _ in range(min(self._model.horizon, _RANDOM_WALK_STEP_COUNT)):
                rows = self._sample_step(rows, action_probability)
                yield rows

    def compute_gains(self, rows: Singles, row_rewards: Singles) -> tuple[Singles, Singles]:
        """Return each action plane's gain [row, lane] and the features [feature, lane] in the states `rows`."""
        input_values = self._input_values
        input_values[:] = self._input_means
        input_values[0, self._action_rows] = 0
        input_values[0, self._early_inputs] = self._rng.random((len(self._early_inputs), _LANE_COUNT)) < 0.5
        next_rows = self._apply_first_step(rows)
        adjoints = np.zeros_like(rows)
        _differentiate_steps(
            self._selects, self._input_rows, input_values, row_rewards, rows.copy(), adjoints, self._tape, self._buffer
        )
        feature_rows = self._dynamics.features.rows
        features = np.where(self._is_early_feature, next_rows[feature_rows], rows[feature_rows])
        return adjoints[: self._dynamics.action_row_end], features

    def _encode_states(self, states: Ints) -> Singles:
        """Return rows in which the previous step has `states` [node, lane], and the state estimates are correct."""
        dynamics = self._dynamics
        rows = np.zeros((dynamics.row_count, _LANE_COUNT), np.float32)
        for node in self._model.interface_nodes:
            nonzero_states = np.arange(1, self._model.network.state_counts[node])
            rows[dynamics.lagged_rows[node, 1] + nonzero_states - 1] = nonzero_states[:, None] == states[node]
        for node, estimate_rows in dynamics.features.state_estimate_rows.items():
            first_row = dynamics.lagged_rows[node, 1]
            rows[estimate_rows] = rows[first_row : first_row + len(estimate_rows)]
        return rows

    def _sample_step(self, rows: Singles, max_action_probability: float) -> Singles:
        """Return sampled successors of `rows` under random actions. Most lanes have far fewer actions than the last."""
        inputs = self._input_values[0]
        inputs[:] = self._rng.random(inputs.shape) < self._input_means
        action_probabilities = max_action_probability * np.linspace(0, 1, _LANE_COUNT) ** 3
        inputs[self._action_rows] = self._rng.random((self._action_row_count, _LANE_COUNT)) < action_probabilities
        return self._apply_first_step(rows)

    def _apply_first_step(self, rows: Singles) -> Singles:
        """Return the successors of `rows` under the first step's input values."""
        next_rows = rows.copy()
        no_rewards = np.zeros(0, np.float32)
        first_inputs = self._input_values[:1]
        _differentiate_steps(
            self._selects,
            self._input_rows,
            first_inputs,
            no_rewards,
            next_rows,
            np.zeros_like(rows),
            self._tape,
            self._buffer,
        )
        return next_rows


def _relax_joint_conditions(model: CompiledMission, dynamics: CompiledDynamics) -> Rows:
    """Return the typical program's selects with each joint `legal` condition true.

    An action that is legal only together with others would otherwise have no gradient.
    """
    conditions = model.legality.conditions if model.legality else []
    rows = dynamics.programs.plane_offsets[[condition.node for condition in conditions if condition.is_joint]]
    selects = dynamics.typical_program.selects.copy()
    is_relaxed = np.isin(selects[:, SelectColumn.TARGET], rows)
    selects[is_relaxed, SelectColumn.IF_SET] = ONES_ROW
    selects[is_relaxed, SelectColumn.IF_CLEAR] = ONES_ROW
    return selects


def _count_delay_steps(model: CompiledMission) -> int:
    """Return the longest action's duration, plus 1 if some reward does not depend on the actions of its own step."""
    max_duration = max((max(spec.durations) for spec in model.actions.specs), default=1)
    reward_nodes = {factor.node for factor in model.objective.rewards.factors}
    return max_duration + int(not reward_nodes <= find_action_descendants(model))


def _compute_row_rewards(model: CompiledMission, dynamics: CompiledDynamics) -> Singles:
    """Return a stationary reward [row]: each literal earns the mean undiscounted weight of its terms at every step."""
    objective = model.objective
    weights = np.ones(len(objective.goals)) if objective.is_conjunctive else np.array(objective.undiscounted_weights)
    term_literals = np.append(dynamics.predicate_literals[: len(weights)], dynamics.reward_terms.literal)
    weights = np.append(weights, dynamics.reward_terms.weight)
    literals, literal_indices, counts = np.unique(term_literals, return_inverse=True, return_counts=True)
    mean_weights = np.bincount(literal_indices, weights) / counts
    rows, is_negated = np.divmod(literals, 2)
    rewards = np.bincount(rows, np.where(is_negated, -mean_weights, mean_weights), dynamics.row_count)
    rewards[:FIRST_PLANE_ROW] = 0
    return rewards.astype(np.float32)


def _fit_guards(gains: Singles, literal_values: Singles, is_allowed: Bools, coverage_exponent: float) -> _FittedGuards:
    """Grow each ground action's guard by the literal that keeps most gain in fewest states, while that clearly helps.

    The last literal is the true one. `is_allowed` [ground action, literal] restricts the choice.
    """
    literal_indices = np.empty((len(gains), GUARD_LENGTH), np.int64)
    is_covered = np.ones_like(gains)
    for position in range(GUARD_LENGTH):
        total_gains = (gains * is_covered) @ literal_values.T
        coverage = is_covered @ literal_values.T + _COVERAGE_PSEUDOCOUNT
        quality = np.where(is_allowed, total_gains / coverage**coverage_exponent, -np.inf)
        is_improved = quality.max(axis=1) > quality[:, -1].clip(0) * _MIN_QUALITY_RATIO
        literal_indices[:, position] = np.where(is_improved, quality.argmax(axis=1), -1)
        is_covered *= literal_values[literal_indices[:, position]]
    return _FittedGuards(literal_indices, _compute_covered_mean(gains, is_covered))


def _fit_robust_guards(sample: _GainSample, is_allowed: Bools) -> _FittedGuards:
    """Fit strict guards on the signed square roots of the gains, so that a few large gains do not dominate."""
    damped_gains = np.sign(sample.gains) * np.sqrt(abs(sample.gains))
    guards = _fit_guards(damped_gains, sample.literal_values, is_allowed, _STRICT_COVERAGE_EXPONENT)
    is_covered = sample.literal_values[guards.literal_indices].prod(axis=1)
    return guards._replace(gains=_compute_covered_mean(sample.gains, is_covered))


def _compute_covered_mean(gains: Singles, is_covered: Singles) -> Floats:
    """Return the mean [ground action] of `gains` [ground action, state] over the covered states."""
    means: Floats = (gains * is_covered).sum(axis=1, dtype=np.float64) / is_covered.sum(axis=1).clip(1)
    return means
