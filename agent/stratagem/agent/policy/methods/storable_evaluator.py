"""Rollouts of the decision lists that a policy file can hold and that a run can follow exactly."""

from collections.abc import Sequence
from typing import override

import numpy as np

from stratagem.agent.execution.planners.lookahead_base import DecisionContext
from stratagem.agent.inference.belief.filtering import WindowFilter
from stratagem.agent.inference.sampling.simd import ZEROS_ROW
from stratagem.agent.lookahead.rollout.decision_list import RuleColumn, concatenate_rules, convert_plan_to_policy
from stratagem.agent.lookahead.rollout.diagram_compiler import TRUE_LITERAL
from stratagem.agent.lookahead.rollout.inputs import PARTICLE_COUNT
from stratagem.agent.lookahead.rollout.policy_evaluator import PolicyEvaluator
from stratagem.agent.policy.methods.feature_names import index_features_by_name
from stratagem.agent.runtime.arrays import Floats, Ints, States
from stratagem.agent.runtime.cpu import count_cpus

_FALSE_LITERAL = TRUE_LITERAL ^ 1


class StorableEvaluator(PolicyEvaluator):
    """A `PolicyEvaluator` that simulates `project_policy` of each policy, after a fixed choice of schedules.

    A search on it therefore optimizes the projection.

    Args:
        context: The decision to simulate from.
        plan_matrix: A plan [step, action] whose schedules every policy keeps.
        is_offline: Whether the first action may depend on that step's `seen: before` nodes, and the rules of an ongoing
            mission must apply at all steps.
    """

    def __init__(self, context: DecisionContext, plan_matrix: States, *, is_offline: bool) -> None:
        model = context.model
        planner_input = context.planner_input
        settings = planner_input.settings
        particles = WindowFilter(model, settings.seed).sample_states(context.belief, PARTICLE_COUNT, planner_input.rng)
        super().__init__(
            context.belief,
            particles,
            context.constraint_counters,
            range(len(context.objective.goals)),
            context.objective,
            settings.cores or count_cpus(),
            planner_input.rng,
        )
        self._choice_count = model.actions.resources.demands.choice_offsets.item(len(model.actions.specs))
        plan_policy = convert_plan_to_policy(self.counters, context.plan_space.find_options(plan_matrix))
        self._schedule_rules = plan_policy[plan_policy[:, RuleColumn.GROUND_ACTION] >= self._choice_count]
        self._is_stationary = is_offline and model.mission.is_ongoing
        # The features read step 0 as if it were observed. Where it is uncertain, all scenarios must start alike.
        observed_nodes = (
            node for node in model.observation_nodes.values() if model.nodes[node].observability != "never"
        )
        self._skips_vote = is_offline and not any(node in particles.bit_planes for node in observed_nodes)
        literals = np.arange(2 * self.rollout_model.dynamics.row_count)
        is_kept = np.isin(literals // 2, [TRUE_LITERAL // 2, *index_features_by_name(model).values()])
        self._projected_literals = np.where(is_kept, literals, TRUE_LITERAL)
        self._projected_literals[literals // 2 == ZEROS_ROW] = (_FALSE_LITERAL, TRUE_LITERAL)

    def project_policy(self, policy: Ints) -> Ints:
        """Return `policy` without schedules, without conditions on unnamed features, and without void rules."""
        rules: Ints = policy[policy[:, RuleColumn.GROUND_ACTION] < self._choice_count]
        guards = self._projected_literals[rules[:, RuleColumn.GUARD :]]
        rules[:, RuleColumn.GUARD :] = guards
        step_counts = rules[:, RuleColumn.LAST_STEP].clip(max=self.horizon) - rules[:, RuleColumn.FIRST_STEP] + 1
        is_kept = step_counts > 0
        if self._is_stationary:
            is_kept = 2 * step_counts > self.horizon
            rules[:, RuleColumn.FIRST_STEP] = 1
            rules[:, RuleColumn.LAST_STEP] = self.horizon
        is_kept &= (guards != _FALSE_LITERAL).all(axis=1)
        projection: Ints = rules[is_kept]
        return projection

    @override
    def _simulate_blocks(
        self, policies: Sequence[Ints], block_count: int, last_step: int, last_vote_step: int
    ) -> Floats:
        projections = [concatenate_rules(self._schedule_rules, self.project_policy(policy)) for policy in policies]
        return super()._simulate_blocks(projections, block_count, last_step, 0 if self._skips_vote else last_vote_step)
