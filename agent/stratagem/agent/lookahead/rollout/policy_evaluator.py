"""Monte Carlo policy evaluation with common random numbers.

All policies of one call are simulated on the same scenarios, and each call uses new ones. A result has one *sample*
for each word of each block: the mean over the word's 64 scenarios, which share one parameter sample. Samples that are
`PARAMETER_SAMPLE_COUNT` apart also share their parameters and initial states.

One *evaluation* of a compute budget is one policy on one block.
"""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from time import perf_counter

import numpy as np

from stratagem.agent.inference.belief.belief import Belief
from stratagem.agent.inference.belief.particles import Particles
from stratagem.agent.inference.paired_difference import PairedDifference
from stratagem.agent.inference.sampling.simd import HALF_WORD_BITS, VECTOR_HALF_WORDS
from stratagem.agent.lookahead.resolution import MIN_PROBABILITY, compute_resolution, list_term_weights
from stratagem.agent.lookahead.rollout.bernoulli_pool import PARAMETER_SAMPLE_COUNT, SAMPLE_GROUP_COUNT
from stratagem.agent.lookahead.rollout.decision_list import RuleColumn
from stratagem.agent.lookahead.rollout.inputs import (
    PARTICLE_COUNT,
    build_rollout_inputs,
    count_outputs,
    create_workspace,
)
from stratagem.agent.lookahead.rollout.kernel import simulate_policies
from stratagem.agent.lookahead.rollout.kernel_data import OBJECTIVE_OUTPUT, RolloutInputs
from stratagem.agent.lookahead.rollout.rollout_model import get_rollout_model
from stratagem.agent.model.constraint_counters import ConstraintCounters, remove_actions
from stratagem.agent.model.objective import Objective
from stratagem.agent.runtime import cost_model
from stratagem.agent.runtime.arrays import Floats, Ints, compute_offsets
from stratagem.agent.runtime.budget import ComputeBudget

_VIOLATION_PENALTY = 5.0  # For each unit of probability by which a constraint is violated, in ranges of the objective.
_SLOWDOWN_MEMORY_SECONDS = 1e-3  # A measurement this long has the same weight as all earlier ones together.
_MIN_SECONDS_PER_THREAD = 4e-4
_MAX_THREAD_COUNT = 8
_OPERATIONS_PER_REWARD_TERM = 3  # Its cost in selects.
_CHECK_PASS_COUNT = 4  # A step's checks of `legal` cost about this many evaluations of all conditions.
_BLOCK_SEED_RANGE = 2**56

_thread_pool = ThreadPoolExecutor(_MAX_THREAD_COUNT)


class PolicyEvaluator:
    """Simulates decision lists from one belief. Only one thread may use an instance.

    Args:
        belief: The belief to start from.
        particles: `PARTICLE_COUNT` equally weighted samples of `belief`.
        counters: The open options and their limits.
        pursued_goals: The indices of the goals that count.
        objective: The objective of the remaining steps, perhaps with other bounds on its chance constraints.
        thread_count: The greatest number of threads to use. It does not affect the results.
        rng: The source of the scenarios' seeds.

    Attributes:
        model: The compiled mission.
        rollout_model: Its precomputation.
        counters: The open options and their limits.
        objective: The objective of the remaining steps.
        current_step: The first step that is simulated.
        absolute_step: Its number in the run, which is greater if the mission is a window of an ongoing one.
        horizon: The mission's last step.
        has_checked_conditions: Whether rules are tested against `legal` conditions that couple actions.
        resolution: The expected value of the outcomes that may occur in no scenario.
        nominal_block_seconds: The cost model's time for one block of any policy. It does not depend on the clock.
    """

    def __init__(
        self,
        belief: Belief,
        particles: Particles,
        counters: ConstraintCounters,
        pursued_goals: Sequence[int],
        objective: Objective,
        thread_count: int,
        rng: np.random.Generator,
    ) -> None:
        model = belief.model
        self.model = model
        self.rollout_model = get_rollout_model(model)
        self.counters = remove_actions(counters, self.rollout_model.dynamics.inert_actions)
        self.current_step = belief.history.last_completed_step + 1
        self.absolute_step = belief.history.step_offset + self.current_step
        self.horizon = model.horizon
        self.resolution = compute_rollout_resolution(belief, objective)
        self.objective = objective
        self._criterion_weights = objective.criterion_weights
        if objective.criterion.is_per_goal:
            self._criterion_weights = self._criterion_weights[list(pursued_goals)]
        self._inputs = build_rollout_inputs(belief, particles, objective, pursued_goals)
        self._output_count = count_outputs(objective, len(pursued_goals))
        self._workspaces = [
            create_workspace(model, counters, self._inputs) for _ in range(min(thread_count, _MAX_THREAD_COUNT))
        ]
        self._next_block = SAMPLE_GROUP_COUNT * int(rng.integers(_BLOCK_SEED_RANGE))

        dynamics = self.rollout_model.dynamics
        self.has_checked_conditions = len(dynamics.legality_checks.condition_rows) > 0
        step_constants = dynamics.reward_terms.constants * objective.rewards.discounts
        self._constant_reward = step_constants[self.current_step :].sum()
        self._last_relevant_step = _find_last_relevant_step(objective, self._inputs, model.horizon)
        instruction_count = len(dynamics.typical_program.selects) + len(dynamics.typical_program.mask_loads)
        instruction_count += _OPERATIONS_PER_REWARD_TERM * len(dynamics.reward_terms.step) // model.horizon
        instruction_count += _CHECK_PASS_COUNT * np.diff(dynamics.legality_checks.select_offsets).max().item()
        step_seconds = cost_model.estimate_rollout_step_seconds(instruction_count, dynamics.action_row_end)
        step_count = self._last_relevant_step - self.current_step + 2  # The reset counts as one step.
        self.nominal_block_seconds = step_count * step_seconds
        self._slowdown = 1.0  # Measured time divided by nominal time.

    def estimate_block_seconds(self) -> float:
        """Return `nominal_block_seconds`, corrected by the speed that has been measured so far."""
        return self.nominal_block_seconds * self._slowdown

    def count_affordable_blocks(self, budget: ComputeBudget) -> float:
        """Return the number of blocks that fit the rest of `budget`."""
        return min(budget.get_remaining_seconds() / self.estimate_block_seconds(), budget.get_remaining_evaluations())

    def sample_scores(self, policies: Sequence[Ints], block_count: int, budget: ComputeBudget) -> Floats:
        """Simulate `policies` over the remaining steps, and return their scores [policy, sample] in units of value.

        A policy's mean score is the risk criterion, linearized at the policy with the best mean, less a penalty for
        violated chance constraints. Scores are comparable only within one call.
        """
        objective = self.objective
        half_means = self._simulate_charged(policies, block_count, budget)
        outputs = half_means[..., 0] / 2 + half_means[..., 1] / 2  # [policy, output, sample]
        scores: Floats = outputs[:, OBJECTIVE_OUTPUT]
        if not objective.criterion.is_risk_neutral:
            scores = self._apply_criterion(outputs, half_means)
        for output, constraint in enumerate(objective.constraints, OBJECTIVE_OUTPUT + 1):
            violations = constraint.linearize_violation(outputs[:, output])
            scores = scores - _VIOLATION_PENALTY * objective.value_range * violations
        return scores

    def sample_values(self, policies: Sequence[Ints], block_count: int, budget: ComputeBudget) -> Floats:
        """Simulate `policies` over the remaining steps, and return their rewards [policy, sample], net of cost."""
        half_means = self._simulate_charged(policies, block_count, budget)
        values: Floats = half_means[:, OBJECTIVE_OUTPUT].mean(axis=2)
        return values

    def estimate_value(self, policy: Ints, block_count: int, budget: ComputeBudget) -> PairedDifference[float]:
        """Return the expected reward of `policy` over the remaining steps, net of cost, with a cluster-robust error."""
        if block_count > SAMPLE_GROUP_COUNT:  # Every parameter sample must occur equally often.
            block_count -= block_count % SAMPLE_GROUP_COUNT
        values = self.sample_values([policy], block_count, budget)
        return PairedDifference.from_clustered_samples(values, PARAMETER_SAMPLE_COUNT).split_alternatives()[0]

    def find_majority_options(self, policy: Ints, last_step: int) -> Ints:
        """Return the options taken up to `last_step` if all scenarios do what `policy` does in most of them.

        They form a feasible open-loop plan. Mandatory options are left out.
        """
        is_taken = self._workspaces[0].is_option_taken
        is_taken[:] = False
        self._simulate_blocks([policy], 1, last_step, last_vote_step=last_step)
        is_taken[self.counters.mandatory_options] = False
        return is_taken.nonzero()[0]

    def find_legal_options(self, policy: Ints) -> Ints | None:
        """Return the `find_majority_options` of the current step, or None if they violate a checked condition."""
        options = self.find_majority_options(policy, self.current_step)
        checks = self._inputs.legality
        all_conditions = checks.condition_rows[checks.condition_offsets[-2] :]
        return options if np.bitwise_and.reduce(self._workspaces[0].rows[all_conditions]).any() else None

    def _apply_criterion(self, outputs: Floats, half_means: Floats) -> Floats:
        """Return the linearized criterion [policy, sample] of `outputs` [policy, output, sample]."""
        objective = self.objective
        selected = objective.criterion_outputs
        means = outputs[:, selected].mean(axis=2, keepdims=True)
        # The halves of a word share their parameters but not their noise, so their covariance is the variance that
        # the parameters cause.
        variances = (half_means[:, selected, :, 0] - means) * (half_means[:, selected, :, 1] - means)
        best = outputs[:, OBJECTIVE_OUTPUT].mean(axis=1).argmax()
        slopes, penalties = objective.criterion.compute_linearization(
            means[best, :, 0], variances[best].mean(axis=1), self._criterion_weights, objective.value_range
        )
        scores: Floats = slopes @ outputs[:, selected] - penalties @ variances
        return scores

    def _simulate_charged(self, policies: Sequence[Ints], block_count: int, budget: ComputeBudget) -> Floats:
        """Call `_simulate_blocks`, charge the work to `budget`, and update the measured speed."""
        start_time = perf_counter()
        # Nothing more is observed before the current action, so it must be the same in all scenarios.
        half_means = self._simulate_blocks(policies, block_count, self._last_relevant_step, self.current_step)
        half_means[:, OBJECTIVE_OUTPUT] += self._constant_reward
        budget.record_evaluations(len(policies) * block_count)
        nominal_seconds = len(policies) * block_count * self.nominal_block_seconds
        measured_slowdown = (perf_counter() - start_time) / nominal_seconds
        weight = nominal_seconds / (nominal_seconds + _SLOWDOWN_MEMORY_SECONDS)
        self._slowdown += weight * (measured_slowdown - self._slowdown)
        return half_means

    def _simulate_blocks(
        self, policies: Sequence[Ints], block_count: int, last_step: int, last_vote_step: int
    ) -> Floats:
        """Run the kernel on new blocks, and return the mean [policy, output, sample, half] over each half word."""
        rules = np.concatenate(policies)
        policy_offsets = compute_offsets(map(len, policies))
        self._reserve_rule_index(rules, policy_offsets, last_step)
        sums = np.zeros((len(policies), block_count, self._output_count, VECTOR_HALF_WORDS), np.float32)
        first_block = self._next_block
        self._next_block += block_count
        seconds = len(policies) * block_count * self.nominal_block_seconds
        part_count = max(min(len(self._workspaces), len(policies), int(seconds / _MIN_SECONDS_PER_THREAD)), 1)

        def simulate_part(part: int) -> None:
            start = len(policies) * part // part_count
            end = len(policies) * (part + 1) // part_count
            simulate_policies(
                self.rollout_model.dynamics.programs,
                self.counters,
                self._inputs,
                self._workspaces[part],
                rules,
                policy_offsets[start : end + 1],
                first_block,
                last_step,
                last_vote_step,
                sums[start:end],
            )

        futures = [_thread_pool.submit(simulate_part, part) for part in range(1, part_count)]
        simulate_part(0)
        for part, future in enumerate(futures, 1):
            if future.cancel():  # Other runs occupy the pool, so this thread is quicker.
                simulate_part(part)
            else:
                future.result()
        half_sums = sums.swapaxes(1, 2).reshape(len(policies), self._output_count, -1, 2)
        half_means: Floats = half_sums * np.float64(1 / HALF_WORD_BITS)
        return half_means

    def _reserve_rule_index(self, rules: Ints, policy_offsets: Ints, last_step: int) -> None:
        """Grow each workspace's `rules_by_step` to hold the pairs of a rule and a step of any one policy."""
        step_counts = np.minimum(rules[:, RuleColumn.LAST_STEP], last_step) - rules[:, RuleColumn.FIRST_STEP] + 1
        pair_offsets = compute_offsets(step_counts.clip(0))[policy_offsets]
        max_pair_count = (pair_offsets[1:] - pair_offsets[:-1]).max()
        if max_pair_count > len(self._workspaces[0].rules_by_step):
            self._workspaces = [
                workspace._replace(rules_by_step=np.empty(2 * max_pair_count, np.int64))
                for workspace in self._workspaces
            ]


def _find_last_relevant_step(objective: Objective, inputs: RolloutInputs, horizon: int) -> int:
    """Return the step after which the discount leaves less value than the rollouts' resolution, or the horizon."""
    if objective.is_conjunctive or objective.rewards.discount == 1 or objective.constraints or objective.cost_weight:
        return horizon
    cumulative_weights = np.append(0, abs(inputs.term_weight).cumsum(dtype=np.float64))
    later_weights = cumulative_weights[-1] - cumulative_weights[inputs.term_offsets[1:]]  # [step]
    return max(int((later_weights <= MIN_PROBABILITY * objective.value_range).argmax()), inputs.current_step)


def compute_rollout_resolution(belief: Belief, objective: Objective) -> float:
    """Return the expected value that the parameter samples, the Bernoulli pool and the particles can miss."""
    model = belief.model
    step_count = model.horizon - belief.history.last_completed_step
    resolution = compute_resolution(model, objective, belief.conjugate_posteriors, PARAMETER_SAMPLE_COUNT, step_count)
    has_hidden_past = len(belief.history_engine.graph.state_count) > 0
    if not has_hidden_past:
        return resolution
    return max(resolution, float(list_term_weights(objective).max(initial=0)) / PARTICLE_COUNT)
