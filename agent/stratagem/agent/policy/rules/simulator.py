"""Simulates decision lists on one mission, on common random numbers.

One *evaluation* of a compute budget is one list on one batch of 64 episodes.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from stratagem.agent.errors import InvalidInput
from stratagem.agent.lookahead.value_learning.circuit import CompiledCircuit, get_circuit
from stratagem.agent.lookahead.value_learning.scenarios import (
    InitialStates,
    Scenarios,
    build_initial_states,
    create_scenarios,
)
from stratagem.agent.lookahead.value_learning.tables import Circuit
from stratagem.agent.lookahead.value_learning.vectors import LANE_COUNT, allocate_rows
from stratagem.agent.model.compiled_mission import CompiledMission
from stratagem.agent.model.constraint_counters import build_constraint_counters, fits_counter_limit
from stratagem.agent.model.relevance import find_inert_actions
from stratagem.agent.policy.rules.command_tables import build_command_tables, build_legality_table
from stratagem.agent.policy.rules.kernel import GroundRules, QuantityTable, RuleProgram, RuleSimulation, simulate_rules
from stratagem.agent.policy.rules.language import (
    MAX_CONDITION_COUNT,
    Condition,
    Quantity,
    Rule,
    Rules,
    compute_tolerance,
)
from stratagem.agent.policy.rules.vocabulary import Vocabulary
from stratagem.agent.runtime.arrays import UNKNOWN, Floats, compute_offsets, to_int_array
from stratagem.agent.search.planner import compute_initial_belief
from stratagem.agent.search.space.options import compute_open_options
from stratagem.agent.search.space.plan_space import PlanSpace

RULES_PATH = ("rules",)
_TEST_COUNT = MAX_CONDITION_COUNT + 1  # The last is for the level.
_CACHED_MISSION_COUNT = 2  # The windows of the search and of the evaluation.
_CACHED_RULE_COUNT = 1024
_SUMMARY_SECONDS = 0.1  # For the exact marginals of the initial states.
_SEED_RANGE = 2**62


@lru_cache(maxsize=_CACHED_MISSION_COUNT)
def require_circuit(model: CompiledMission) -> CompiledCircuit:
    """Return the circuit of `model`.

    Raises:
        InvalidInput: The mission is too large.
    """
    circuit = get_circuit(model) if fits_counter_limit(model.actions) else None
    if circuit is None:
        raise InvalidInput("the mission is too large to simulate decision lists; solve it without rules", RULES_PATH)
    return circuit


class _Test(NamedTuple):
    """One test of `GroundRules`."""

    quantity: int = UNKNOWN
    sign: float = 1.0
    threshold: float = 0.0


class RuleSimulator:
    """Simulates episodes from a mission's first step. Only one thread may use an instance.

    Args:
        model: The mission. It may be another window than that of `vocabulary`.
        vocabulary: The commands and the quantities of the rules.
        rng: The source of the scenarios.
    """

    def __init__(self, model: CompiledMission, vocabulary: Vocabulary, rng: np.random.Generator) -> None:
        self._model = model
        self._circuit = require_circuit(model)
        self._rng = rng
        self._belief = compute_initial_belief(model, rng)
        self._initial_marginals = self._compute_initial_marginals()
        self._index_by_command = {command: index for index, command in enumerate(vocabulary.commands)}
        self._index_by_quantity = {quantity: index for index, quantity in enumerate(vocabulary.quantities)}
        self._get_ground_rules = lru_cache(_CACHED_RULE_COUNT)(self._ground_rule)
        self._no_rules = _stack_ground_rules([], [], [], 1.0)
        self._first_seed = 0

        history = self._belief.history
        objective = model.objective
        space = PlanSpace(
            model.actions,
            history,
            compute_open_options(model.actions, history, {}, find_inert_actions(model)),
            None,
            relax_limits=False,
        )
        if space.option_counts and not space.repair_plans(space.cheapest_plan_batch, rng)[0]:
            message = "a decision list needs mandatory actions that fit the limits and wait for no other action"
            raise InvalidInput(f"{message}; solve this mission without rules", RULES_PATH)
        counters = build_constraint_counters(
            model.actions, space.constraints, history.executed_actions, objective.cost_weight
        )
        commands, limits = build_command_tables(model, self._circuit, counters, vocabulary.commands)
        discounts = np.ones(model.horizon + 1) if objective.is_conjunctive else objective.rewards.discounts
        self._constant_reward = float(objective.rewards.discounted_constants.sum())
        self._simulation = RuleSimulation(
            self._count_met_goals() if objective.is_conjunctive else self._circuit.tables,
            *self._sample_scenarios(),
            limits=limits,
            commands=commands,
            legality=build_legality_table(model, self._circuit),
            quantities=self._build_quantity_table(vocabulary.quantities),
            discounts=discounts.astype(np.float32),
            scheduled_lanes=np.zeros((model.horizon + 1, len(vocabulary.commands)), np.uint64),
            costs=allocate_rows(),
        )

    def renew_scenarios(self) -> None:
        """Replace all batches by independent ones, with new parameters and initial states."""
        initial, scenarios = self._sample_scenarios()
        self._simulation = self._simulation._replace(initial=initial, scenarios=scenarios)

    def compile_rules(self, rules: Rules) -> RuleProgram:
        """Return `rules` in the form that `sample_returns` takes."""
        parts = [self._get_ground_rules(rule) for rule in rules]
        ground_rules = GroundRules._make(map(np.concatenate, zip(self._no_rules, *parts, strict=True)))
        quantities = np.unique(np.append(ground_rules.quantities, ground_rules.priority_quantities))
        return RuleProgram(
            ground_rules=ground_rules,
            offsets=compute_offsets(len(part.commands) for part in parts),
            quantities=quantities[quantities != UNKNOWN],
            open_lanes=np.zeros(len(ground_rules.commands), np.uint64),
            leading_lanes=np.zeros(len(ground_rules.commands), np.uint64),
        )

    def sample_returns(self, program: RuleProgram, batches: range) -> Floats:
        """Return the objective [batch, lane] of each episode. The episodes of one lane share their parameters."""
        rewards = np.empty((len(batches), LANE_COUNT), np.float32)
        costs = np.empty_like(rewards)
        simulate_rules(self._simulation, program, np.uint64(self._first_seed + batches.start), rewards, costs)
        objective = self._model.objective
        if objective.is_conjunctive:
            rewards = (np.rint(rewards) == len(objective.goals)).astype(np.float32)
        return rewards.astype(np.float64) - costs + self._constant_reward

    def _sample_scenarios(self) -> tuple[InitialStates, Scenarios]:
        """Sample the true parameters and initial states. The beliefs have the exact means, not those of the sample."""
        self._first_seed = int(self._rng.integers(_SEED_RANGE))
        particles = self._belief.sample_particles(LANE_COUNT, self._rng)
        scenarios = create_scenarios(self._circuit, particles)
        for (mean, _), row in self._circuit.probability_rows.items():
            scenarios.belief[row] = mean
        initial = build_initial_states(self._model, self._circuit, self._belief.history, particles)
        for index, row in enumerate(initial.rows.tolist()):
            initial.marginals[index] = self._initial_marginals.get(row, initial.marginals[index])
        return initial, scenarios

    def _compute_initial_marginals(self) -> dict[int, float]:
        """Return the probability of each plane of the declared nodes at step 0, by row."""
        model = self._model
        marginals: dict[int, float] = {}
        for name, probabilities in self._belief.compute_summary(_SUMMARY_SECONDS, self._rng).states.items():
            node = model.chance_nodes[name]
            rows = self._circuit.layout.planes.get((node, 1))
            if rows and len(probabilities) == len(rows):
                marginals.update(zip(rows, map(probabilities.__getitem__, model.nodes[node].states), strict=True))
        return marginals

    def _count_met_goals(self) -> Circuit:
        """Return the circuit whose reward is 1 for each goal that holds."""
        tables = self._circuit.tables
        output_by_row = {row: output for output, row in enumerate(tables.output_rows.tolist())}
        weights = np.zeros_like(tables.reward_weights)
        for goal in self._model.objective.goals:
            planes = self._circuit.layout.planes[self._model.split_variable(goal.variable)[1], 0]
            weights[goal.step, [output_by_row[planes[state]] for state in goal.states]] += 1
        outputs = np.flatnonzero(weights.any(axis=0)).astype(tables.reward_outputs.dtype)
        return tables._replace(reward_weights=weights, reward_outputs=outputs)

    def _build_quantity_table(self, quantities: Sequence[Quantity]) -> QuantityTable:
        planes = self._circuit.layout.planes
        entries = [
            [
                (row, weight)
                for name, lag, weights in quantity
                for row, weight in zip(planes[self._model.chance_nodes[name], lag], weights, strict=True)
                if weight
            ]
            for quantity in quantities
        ]
        return QuantityTable(
            offsets=compute_offsets(map(len, entries)),
            rows=to_int_array(row for terms in entries for row, _ in terms),
            weights=np.array([weight for terms in entries for _, weight in terms], np.float32),
            step_weights=np.array([not quantity for quantity in quantities], np.float32),
            values=allocate_rows(len(quantities)),
        )

    def _ground_rule(self, rule: Rule) -> GroundRules:
        """Return one ground rule for each member and each amount that `rule` may start, the greatest amount first."""
        commands = []
        tests = []
        priority_quantities = []
        amount_indices = range(rule.amount_index, -1, -1) if rule.level else (rule.amount_index,)
        for member in rule.members:
            member_tests = [self._compile_test(condition, member) for condition in rule.conditions]
            member_tests += [_Test()] * (MAX_CONDITION_COUNT - len(member_tests))
            priority = self._index_by_quantity[rule.priority.feature.get_quantity(member)] if rule.priority else UNKNOWN
            for amount_index in amount_indices:
                level_test = _Test()
                if rule.level:
                    quantity, sign, _ = self._compile_test(rule.level, member)
                    threshold = sign * rule.level.threshold + rule.action.amounts[amount_index]
                    level_test = _Test(quantity, sign, threshold - compute_tolerance(threshold))
                commands.append(self._index_by_command[rule.action.commands[member][amount_index]])
                tests.append([*member_tests, level_test])
                priority_quantities.append(priority)
        priority_sign = 1.0 if rule.priority and rule.priority.is_descending else -1.0
        return _stack_ground_rules(commands, tests, priority_quantities, priority_sign)

    def _compile_test(self, condition: Condition, member: int) -> _Test:
        sign = 1.0 if condition.is_above else -1.0
        quantity = self._index_by_quantity[condition.feature.get_quantity(member)]
        return _Test(quantity, sign, sign * (condition.threshold + compute_tolerance(condition.threshold)))


def _stack_ground_rules(
    commands: list[int], tests: list[list[_Test]], priority_quantities: list[int], priority_sign: float
) -> GroundRules:
    columns = np.array(tests, np.float64).reshape(-1, _TEST_COUNT, len(_Test._fields))
    quantities, signs, thresholds = np.moveaxis(columns, 2, 0)
    return GroundRules(
        commands=to_int_array(commands),
        quantities=quantities.astype(np.int64),
        signs=signs.astype(np.float32),
        thresholds=thresholds.astype(np.float32),
        priority_quantities=to_int_array(priority_quantities),
        priority_signs=np.full(len(commands), priority_sign, np.float32),
    )
