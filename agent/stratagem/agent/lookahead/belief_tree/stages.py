"""Divides the pruned, unrolled network into decision stages, as in an influence diagram.

The stage of a remaining step holds that step's effects, and the next step's `seen: before` events, which are known
at the next decision. The evidence and its ancestors form the *past stages*, which give the root belief.

A variable is *live* from its own stage to the last stage that reads it. The variables that are live across a boundary
are the state there. *Graph variables* index the pruned graph, and *network variables* the whole unrolled network.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from stratagem.agent.inference.belief.belief import Belief
from stratagem.agent.inference.belief.history import History
from stratagem.agent.inference.engine import InferenceEngine
from stratagem.agent.inference.graph import find_children, find_entry_variables
from stratagem.agent.inference.parameters.quadrature import build_quadrature, count_parameter_uses
from stratagem.agent.inference.parameters.sampling import build_mean_sample, sample_parameters
from stratagem.agent.inference.statistics import compute_relative_weights
from stratagem.agent.lookahead.belief_tree.joint_actions import JointAction
from stratagem.agent.lookahead.belief_tree.legal_actions import LegalityNodes, NodeOutcomes
from stratagem.agent.lookahead.belief_tree.stage_rewards import tabulate_rewards
from stratagem.agent.lookahead.belief_tree.transitions import DecisionStage, EnumerationWorkspace, Outcomes, StageTables
from stratagem.agent.lookahead.resolution import compute_resolution
from stratagem.agent.model.compiled_mission import CompiledMission
from stratagem.agent.model.distributions import ParameterDistribution
from stratagem.agent.model.objective import Objective
from stratagem.agent.model.step_structure import find_observed_early_nodes, find_step_ancestors
from stratagem.agent.runtime.arrays import UNKNOWN, Floats, Ints, States, to_int_array

PARAMETER_SAMPLE_COUNT = 64  # Where a quadrature rule needs too many nodes.
_MAX_LOG_RANGE = 600.0  # Of a product of probabilities within one stage. A float64 underflows at about 708.
_OBJECT_OVERHEAD_BYTES = 30_000


class _ParameterSamples(NamedTuple):
    """The nodes of a quadrature rule, or a random sample.

    Attributes:
        values: [parameter row, sample] the probabilities.
        weights: [sample] the relative weights.
        sampled_distributions: The distributions that are not integrated exactly, by parameter offset.
    """

    values: Floats
    weights: Floats
    sampled_distributions: dict[int, ParameterDistribution]


class DecisionStages:
    """The stages of one belief tree, with the tables that its kernel reads.

    Args:
        belief: The root belief.
        objective: The goals to pursue, and the remaining rewards.
        plan_matrix: [step, action] the executed actions, and `OPEN` wherever the tree decides.
        max_quadrature_node_count: The largest quadrature rule over the parameters. Beyond it, they are sampled.
        rng: The source of those samples.

    Attributes:
        graph: The pruned graph, whose inputs are the open actions.
        horizon: The last step.
        last_relevant_step: The last step of a goal, a reward or a `legal` condition. Later ones need no belief.
        discount: The factor by which each step's rewards have less weight than those of the step before.
        legality_nodes: The nodes by which illegal joint actions are pruned.
        tables: The rewards, hash keys and parameter values.
        sample_weights: [sample] the relative weight of each parameter sample.
        is_exact: Whether the parameters are integrated exactly.
        resolution: The expected value that the parameter samples can miss.
        terminal_reward: The reward for meeting all goals of a conjunctive objective.
    """

    def __init__(
        self,
        belief: Belief,
        objective: Objective,
        plan_matrix: States,
        max_quadrature_node_count: int,
        rng: np.random.Generator,
    ) -> None:
        model = belief.model
        self._model = model
        self._last_completed_step = belief.history.last_completed_step
        self.horizon = model.horizon
        last_objective_step = int(objective.variables.max(initial=0)) // model.node_count
        self.last_relevant_step = model.horizon if model.legality else last_objective_step
        self._observed_offsets, self._condition_nodes = _list_observations(model)
        self.discount = 1.0 if objective.is_conjunctive else objective.rewards.discount
        self.legality_nodes = LegalityNodes.from_model(model)
        first_step = self._last_completed_step + 1
        probed_nodes = np.append(self.legality_nodes.mask_nodes, self.legality_nodes.executed_nodes)
        probed_variables = model.get_variable(np.arange(first_step, model.horizon + 1)[:, None], probed_nodes).ravel()
        query_variables = np.concatenate(
            (objective.variables, probed_variables, self._list_future_observation_variables())
        )
        engine = belief.build_engine(plan_matrix, query_variables)
        self.graph = engine.graph
        self._propagation = engine.pruned.propagation
        self._rewards = tabulate_rewards(engine.pruned, objective, first_step)
        self.terminal_reward = self._rewards.terminal_reward

        samples = _choose_parameter_samples(engine, max_quadrature_node_count, rng)
        self.sample_weights = samples.weights
        self.is_exact = not samples.sampled_distributions
        self.resolution = 0.0
        if not self.is_exact:
            step_count = self.horizon - self._last_completed_step
            distributions = samples.sampled_distributions
            self.resolution = compute_resolution(model, objective, distributions, PARAMETER_SAMPLE_COUNT, step_count)
        hash_keys = np.random.default_rng(0).integers(2**64, size=self.graph.slot_start[-1], dtype=np.uint64)
        self.tables = StageTables(self._rewards.reward, self._rewards.fails_goal, hash_keys, samples.values)

        # These arrays are [graph variable]. Past stages have indices up to the last completed step.
        self._step, self._node = model.split_variable(self.graph.network_variable)
        self._stage = self._split_past_stages(self._assign_stages())
        # A reward counts at its own step even if an earlier stage determines it, so that a subtree includes it.
        self._reward_stage = self._stage if objective.is_conjunctive else np.maximum(self._stage, self._step)
        self._last_reading_stage = self._find_last_reading_stages(probed_variables)
        self._is_action = np.arange(len(self._stage)) < self.graph.input_count
        # For each step and observable network variable, the hash key of each value; no keys if the value is certain.
        self._observation_keys: dict[int, dict[int, list[int]]] = {}
        self._ancestors_by_nodes: dict[bytes, list[int]] = {}  # A cache for `build_probe_stage`.

    @cached_property
    def byte_count(self) -> int:
        """The approximate memory use."""
        fields = (*self.graph, *self._propagation, *self.tables)
        return _OBJECT_OVERHEAD_BYTES + sum(field.nbytes for field in fields if isinstance(field, np.ndarray))

    def find_last_read_steps(self) -> dict[tuple[int, int], int]:
        """Return the last step that reads each open plan entry, by its step and action."""
        action_count = len(self._model.actions.specs)
        plan_entries = (divmod(offset, action_count) for offset in self.graph.plan_offset.tolist())
        return dict(zip(plan_entries, self._last_reading_stage.tolist(), strict=False))  # Inputs come first.

    def create_workspace(self) -> EnumerationWorkspace:
        """Return memory for enumerating any of the stages."""
        variable_count = len(self._stage)
        max_depth = np.bincount(self._stage - self._stage.min(initial=0)).max(initial=0) + 1
        child_offsets, children = find_children(self.graph)
        return EnumerationWorkspace(
            value=np.full(variable_count, UNKNOWN),
            leaf_entry=np.full(variable_count, UNKNOWN),
            certain_value=np.full(variable_count, UNKNOWN),
            child_offsets=child_offsets,
            children=children,
            branch_position=np.zeros(max_depth, np.int64),
            path_weights=np.empty((max_depth, len(self.sample_weights))),
        )

    def sum_certain_rewards(self, last_completed_step: int) -> float:
        """Return the reward after `last_completed_step` that every policy earns."""
        return float(self._rewards.certain_rewards[last_completed_step + 1 :].sum())

    def iterate_past_stages(self) -> Iterator[DecisionStage]:
        """Yield the stages that hold the evidence, in order."""
        for stage_index in np.unique(self._stage[self._stage <= self._last_completed_step]).tolist():
            yield self._build_unobserved_stage(stage_index)

    def build_stage(self, step: int) -> DecisionStage:
        """Return the stage of a remaining `step`, and prepare `hash_observation` for that step."""
        stage = self._build_unobserved_stage(step)
        if step >= self.last_relevant_step:
            self._observation_keys[step] = {}
            return stage
        graph_index = self._propagation.graph_index
        known_state = self._propagation.known_state
        network_variables = self._model.get_variable(step, self._observed_offsets)
        network_conditions = self._model.get_variable(step, self._condition_nodes)
        has_condition = self._condition_nodes != UNKNOWN
        variables = graph_index[network_variables]
        conditions = np.where(has_condition, graph_index[network_conditions], UNKNOWN)
        is_never_shown = has_condition & (known_state[network_conditions] == 0)
        is_observed = (variables != UNKNOWN) & ~is_never_shown
        is_observed[is_observed] = self._stage[variables[is_observed]] == step

        certain_variables = network_variables[known_state[network_variables] != UNKNOWN].tolist()
        keys: dict[int, list[int]] = {network_variable: [] for network_variable in certain_variables}
        slot_start = self.graph.slot_start
        observed_pairs = zip(network_variables[is_observed].tolist(), variables[is_observed].tolist(), strict=True)
        for network_variable, variable in observed_pairs:
            slots = slice(slot_start.item(variable), slot_start.item(variable + 1))
            keys[network_variable] = self.tables.hash_key[slots].tolist()
        self._observation_keys[step] = keys
        return stage._replace(observed_variables=variables[is_observed], observation_conditions=conditions[is_observed])

    def build_probe_stage(self, stage: DecisionStage, step: int, nodes: Ints) -> DecisionStage:
        """Return the part of the `stage` of `step` that determines `nodes`. Its successor state is their values."""
        key = nodes.tobytes()
        if key not in self._ancestors_by_nodes:
            self._ancestors_by_nodes[key] = list(find_step_ancestors(self._model, nodes.tolist()))
        chance_variables = stage.chance_variables[self._step[stage.chance_variables] == step]
        network_variables = self._model.get_variable(step, nodes)
        unknown_variables = network_variables[self._propagation.known_state[network_variables] == UNKNOWN]
        return stage._replace(
            chance_variables=chance_variables[np.isin(self._node[chance_variables], self._ancestors_by_nodes[key])],
            reward_variables=to_int_array(()),
            next_state_variables=self._propagation.graph_index[unknown_variables],
            observed_variables=to_int_array(()),
            observation_conditions=to_int_array(()),
        )

    def read_probe_outcomes(self, outcomes: Outcomes, step: int, nodes: Ints) -> NodeOutcomes:
        """Return the states of `nodes` in the `outcomes` of their probe stage, including those that are certain."""
        known_states = self._propagation.known_state[self._model.get_variable(step, nodes)]
        states = np.tile(known_states.astype(np.int16), (len(outcomes.values), 1))
        states[:, known_states == UNKNOWN] = outcomes.values
        return NodeOutcomes(states, outcomes.action_node, outcomes.weights.sum(axis=1))

    def tabulate_actions(self, stage: DecisionStage, joint_actions: Sequence[JointAction]) -> Ints:
        """Return the choice [joint action, action variable] that each joint action gives the actions of `stage`."""
        action_count = len(self._model.actions.specs)
        plan_offsets = self.graph.plan_offset[stage.action_variables].tolist()
        column_by_offset = {offset: column for column, offset in enumerate(plan_offsets)}
        choices = np.zeros((len(joint_actions), len(column_by_offset)), np.int64)
        for row, joint_action in enumerate(joint_actions):
            for step, action, choice in joint_action.plan_entries:
                column = column_by_offset.get(step * action_count + action)
                if column is not None:
                    choices[row, column] = choice
        return choices

    def get_observation_keys(self, step: int) -> dict[int, list[int]]:
        """Return the hash key [state] of each uncertain network variable that is observed after acting at `step`."""
        return {variable: keys for variable, keys in self._observation_keys[step].items() if keys}

    def get_known_state(self, network_variable: int) -> int:
        """Return the state that constant propagation proves a variable to have, or `UNKNOWN`."""
        state: int = self._propagation.known_state.item(network_variable)
        return state

    def hash_observation(self, old_history: History, new_history: History) -> int | None:
        """Return the kernel's hash of what `new_history` observed in its last step; None if the stage excludes that."""
        keys = self._observation_keys[new_history.last_completed_step]
        observation_hash = 0
        for variable in np.flatnonzero(old_history.observations != new_history.observations).tolist():
            if variable not in keys:
                return None
            if keys[variable]:
                observation_hash += keys[variable][new_history.observations.item(variable)]
        return observation_hash % 2**64

    def _list_future_observation_variables(self) -> Ints:
        """Return the network variables that are observed before a later relevant decision, and their conditions."""
        steps = np.arange(self._last_completed_step + 1, self.last_relevant_step)
        offsets = np.append(self._observed_offsets, self._condition_nodes[self._condition_nodes != UNKNOWN])
        return self._model.get_variable(steps[:, None], offsets).ravel()

    def _assign_stages(self) -> Ints:
        """Return the stage [graph variable] of each variable, with one stage for each step."""
        steps = self._step
        early_nodes = list(find_observed_early_nodes(self._model))
        precedes_later_decision = np.isin(self._node, early_nodes) & (steps > self._last_completed_step + 1)
        open_stages = np.where(precedes_later_decision, steps - 1, steps)
        return np.where(self.graph.is_plan_independent, np.minimum(steps, self._last_completed_step), open_stages)

    def _split_past_stages(self, stages: Ints) -> Ints:
        """Return `stages` with the past ones split wherever the product of their probabilities could underflow."""
        past_variables = np.flatnonzero(stages <= self._last_completed_step)
        if not len(past_variables):
            return stages
        log_ranges = self._compute_log_ranges()
        if np.bincount(stages[past_variables], log_ranges[past_variables]).max() <= _MAX_LOG_RANGE:
            return stages
        past_variables = past_variables[stages[past_variables].argsort(kind="stable")]
        split_stages = []
        stage_count = 0
        total_range = 0.0
        previous_stage = UNKNOWN
        for stage, log_range in zip(stages[past_variables].tolist(), log_ranges[past_variables].tolist(), strict=True):
            total_range += log_range
            if stage != previous_stage or total_range > _MAX_LOG_RANGE:
                stage_count += 1
                total_range = log_range
            previous_stage = stage
            split_stages.append(stage_count)
        new_stages = stages.copy()
        new_stages[past_variables] = to_int_array(split_stages) - stage_count + self._last_completed_step
        return new_stages

    def _compute_log_ranges(self) -> Floats:
        """Return the negative logarithm [graph variable] of each variable's smallest nonzero probability."""
        graph = self.graph
        probabilities = graph.probability.copy()
        has_parameter = graph.parameter_row != UNKNOWN
        probabilities[has_parameter] = self.tables.parameter_values.max(axis=1)[graph.parameter_row[has_parameter]]
        log_ranges = np.zeros(len(graph.state_count))
        np.maximum.at(log_ranges, find_entry_variables(graph), -np.log(np.where(probabilities > 0, probabilities, 1)))
        return log_ranges

    def _find_last_reading_stages(self, probed_variables: Ints) -> Ints:
        """Return the latest stage [graph variable] of each variable, its children, its reward and its probe."""
        last_stages = np.where(self._rewards.has_reward, self._reward_stage, self._stage)
        probed = self._propagation.graph_index[probed_variables]
        probed = probed[probed != UNKNOWN]
        last_stages[probed] = self._step[probed]
        children = np.arange(len(self._stage)).repeat(np.diff(self.graph.parent_start))
        np.maximum.at(last_stages, self.graph.parents[: len(children)], self._stage[children])
        return last_stages

    def _build_unobserved_stage(self, stage_index: int) -> DecisionStage:
        """Return a stage without its observations."""
        stage = self._stage
        last_stage = self._last_reading_stage
        is_chance = ~self._is_action
        return DecisionStage(
            state_variables=(is_chance & (stage < stage_index) & (last_stage >= stage_index)).nonzero()[0],
            action_variables=(self._is_action & (stage <= stage_index) & (last_stage >= stage_index)).nonzero()[0],
            chance_variables=(is_chance & (stage == stage_index)).nonzero()[0],
            reward_variables=(self._rewards.has_reward & (self._reward_stage == stage_index)).nonzero()[0],
            next_state_variables=(is_chance & (stage <= stage_index) & (last_stage > stage_index)).nonzero()[0],
            observed_variables=to_int_array(()),
            observation_conditions=to_int_array(()),
        )


def _list_observations(model: CompiledMission) -> tuple[Ints, Ints]:
    """Return two arrays [observation] that describe what is observed between a step's action and the next decision.

    The first is the observed network variable, relative to the step's first one. The second is the node of the step
    that must be true for the observation to be made, or `UNKNOWN`.
    """
    offsets = []
    condition_nodes = []
    for name, node in model.observation_nodes.items():
        observability = model.nodes[node].observability
        if observability != "never":
            offsets.append(model.get_variable(1 if observability == "before" else 0, node))
            condition_nodes.append(model.observation_condition_nodes.get(name, UNKNOWN))
    return to_int_array(offsets), to_int_array(condition_nodes)


def _choose_parameter_samples(
    engine: InferenceEngine, max_node_count: int, rng: np.random.Generator
) -> _ParameterSamples:
    """Return a Gauss quadrature rule with at most `max_node_count` nodes or, failing that, a random sample.

    A policy's value is a polynomial in the parameters, so the quadrature is exact.
    """
    pruned = engine.pruned
    use_counts = count_parameter_uses(pruned)
    are_correlated = bool(engine.proposal and engine.proposal.copula) and len(pruned.distributions) > 1
    rule = None if are_correlated else build_quadrature(pruned.distributions, use_counts, max_node_count)
    if rule:
        return _ParameterSamples(rule.probabilities, compute_relative_weights(rule.log_weights), {})
    # An independent parameter that acts only once needs only its mean.
    sampled_distributions = {
        offset: distribution
        for offset, distribution in pruned.distributions.items()
        if use_counts[offset] > 1 or are_correlated
    }
    samples = sample_parameters(sampled_distributions, PARAMETER_SAMPLE_COUNT, 1, engine.proposal, rng)
    values = build_mean_sample(pruned.distributions).probabilities.repeat(PARAMETER_SAMPLE_COUNT, axis=1)
    row_offsets = pruned.model.network.parameter_offsets[pruned.propagation.parameter_columns]
    values[np.isin(row_offsets, list(sampled_distributions))] = samples.probabilities
    return _ParameterSamples(values, compute_relative_weights(samples.log_weights), sampled_distributions)
