"""The integer encoding of the feasible plans, on which all search algorithms work.

A *plan* is a vector [gene] with one gene for each option group of the `ActionConstraints` table. A gene's value is the
index of an option within its group, so the zero vector is the cheapest plan. Decoding a plan gives its *plan matrix*
[step, action], which inference evaluates.
"""

from collections.abc import Iterator
from functools import cached_property
from math import log2, prod
from typing import NamedTuple

import numpy as np

from stratagem.agent.inference.belief.history import History
from stratagem.agent.model.action_constraints import ActionConstraints, compile_action_constraints
from stratagem.agent.model.action_set import ActionSet
from stratagem.agent.model.tolerance import ROUNDING_TOLERANCE
from stratagem.agent.runtime.arrays import Bools, Floats, Ints, States
from stratagem.agent.runtime.budget import ComputeBudget
from stratagem.agent.search.space import feasibility, neighborhood
from stratagem.agent.search.space.constraint_checker import ResourceUsage, create_empty_usage
from stratagem.agent.search.space.neighborhood import MoveState, OptionIndex
from stratagem.agent.search.space.options import OpenOptions

_MAX_CACHED_TABLES = 16  # For one `OpenOptions`.
_ITERATIONS_PER_BATCH = 200_000  # Of the enumeration: about two milliseconds.

# Counting the feasible plans.
_COUNTING_END_FRACTION = 0.25  # Of the time limit.
_MAX_COUNTED_PLANS = 2_000_000
_COUNTING_BATCH_GENES = 2**15
# A batch is sparse if it runs out of iterations before it is full. Many such batches make enumeration too slow.
_BASE_SPARSE_BATCHES = 2
_PLANS_PER_SPARSE_BATCH = 10_000


class DecodedPlans(NamedTuple):
    """A batch of plans in the form that a scorer takes.

    Attributes:
        plan_matrices: [plan, step, action] the choices, including the executed ones.
        costs: [plan] the cost of the plan's options.
        action_counts: [plan] the number of starts in the remaining steps.
    """

    plan_matrices: States
    costs: Floats
    action_counts: Floats


class PlanSpace:
    """The feasible plans for the remaining steps of a run.

    Args:
        actions: The mission's actions.
        history: The executed actions and the pinned choices.
        open_options: The options that remain after `history`.
        relevant_entries: The indices into a flattened plan matrix that can affect the objective. Options that set none
            of them are left out. None keeps all options.
        relax_limits: Whether to raise the limits, where necessary, so that the cheapest plan is feasible.

    Attributes:
        constraints: The constraint table.
        option_counts: [gene] the number of values of each gene.
        combination_count: The number of plans, feasible or not. It may be infinite.
        plan_matrix_size: The number of entries of a plan matrix.
    """

    def __init__(
        self,
        actions: ActionSet,
        history: History,
        open_options: OpenOptions,
        relevant_entries: Ints | None,
        relax_limits: bool,
    ) -> None:
        self._actions = actions
        self._executed_actions = history.executed_actions
        if relax_limits:
            self.constraints = _compile_relaxed_constraints(actions, history, open_options, relevant_entries)
        else:
            self.constraints = _get_cached_constraints(actions, history, open_options, relevant_entries)
        option_offsets = self.constraints.option_offsets
        self.option_counts: list[int] = (option_offsets[1:] - option_offsets[:-1]).tolist()
        self.combination_count = prod(map(float, self.option_counts))
        self.plan_matrix_size = history.executed_actions.size

    @property
    def gene_count(self) -> int:
        """The length of a plan."""
        return len(self.option_counts)

    @property
    def cheapest_plan_batch(self) -> States:
        """A new array [1, gene] with the plan that takes every default option."""
        return np.zeros((1, self.gene_count), np.int16)

    @cached_property
    def gene_by_option(self) -> Ints:
        """The gene of each option, [option]."""
        return self.constraints.compute_option_groups()

    @cached_property
    def option_index(self) -> OptionIndex:
        """The lookup tables of the neighborhood moves."""
        return neighborhood.build_option_index(self.constraints, len(self._executed_actions))

    def decode_plans(self, plans: States) -> DecodedPlans:
        """Return the plan matrices, costs and action counts of `plans` [plan, gene]."""
        return DecodedPlans(*feasibility.decode_plans(self.constraints, plans, self._executed_actions))

    def decode_plan(self, plan: States) -> States:
        """Return the plan matrix [step, action] of `plan` [gene]."""
        plan_matrix: States = self.decode_plans(plan[None]).plan_matrices[0]
        return plan_matrix

    def encode_plan(self, plan_matrix: States) -> States:
        """Return the plan [gene] nearest to `plan_matrix` [step, action]. It may be infeasible.

        Each gene takes the option whose matching starts most outnumber its other starts, and the cheapest on a tie.
        """
        constraints = self.constraints
        step_option = constraints.compute_step_options()
        step_action = constraints.action[self.gene_by_option[step_option]]
        is_match = plan_matrix[constraints.step, step_action] == constraints.choice[step_option]
        agreement = np.bincount(step_option, np.where(is_match, 1, -1), len(self.gene_by_option))
        default_options = constraints.option_offsets[:-1]
        nearest_options = np.lexsort((-agreement, self.gene_by_option))[default_options]
        return (nearest_options - default_options).astype(np.int16)

    def find_options(self, plan_matrix: States) -> Ints:
        """Return the table indices of the non-default options of the plan nearest to `plan_matrix`."""
        plan = self.encode_plan(plan_matrix)
        options: Ints = (self.constraints.option_offsets[:-1] + plan)[plan > 0]
        return options

    def decode_options(self, options: Ints) -> States:
        """Return the plan matrix that takes `options`, given as table indices, and the default in all other groups."""
        genes = self.gene_by_option[options]
        plan = np.zeros(self.gene_count, np.int16)
        plan[genes] = options - self.constraints.option_offsets[genes]
        return self.decode_plan(plan)

    def sample_uniform_plans(self, count: int, rng: np.random.Generator) -> States:
        """Return `count` plans [plan, gene] with uniformly random genes. They may be infeasible."""
        return rng.integers(self.option_counts, size=(count, self.gene_count), dtype=np.int16)

    def repair_plans(self, plans: States, rng: np.random.Generator) -> Bools:
        """Reset in place the genes of `plans` [plan, gene] that do not fit, and return which plans are now feasible."""
        gene_order = rng.permutation(self.gene_count)
        rotations = rng.integers(self.gene_count + 1, size=len(plans)) % max(self.gene_count, 1)
        is_feasible = np.empty(len(plans), np.bool_)
        usage, prefix_costs = self._repair_workspace
        feasibility.repair_plans(self.constraints, usage, prefix_costs, plans, gene_order, rotations, is_feasible)
        return is_feasible

    def repair_plan(self, plan: States, rng: np.random.Generator) -> bool:
        """Repair one `plan` [gene] in place, and return whether it is now feasible."""
        return bool(self.repair_plans(plan[None], rng)[0])

    def check_feasibility(self, plans: States, rng: np.random.Generator) -> Bools:
        """Return whether each of `plans` [plan, gene] is feasible, which is when a repair leaves it unchanged."""
        repaired_plans = plans.copy()
        is_feasible: Bools = self.repair_plans(repaired_plans, rng) & (repaired_plans == plans).all(axis=1)
        return is_feasible

    def iterate_feasible_plans(self, batch_size: int) -> Iterator[States]:
        """Yield every feasible plan once, in batches [plan, gene] of at most `batch_size`.

        A batch takes about two milliseconds at most, so it may be empty.
        """
        usage, prefix_costs = self._create_workspace()
        plan = np.zeros(self.gene_count, np.int16)
        gene = 0
        while gene >= 0:
            batch = np.empty((batch_size, self.gene_count), np.int16)
            plan_count, gene = feasibility.enumerate_plans(
                self.constraints, usage, prefix_costs, plan, gene, batch, _ITERATIONS_PER_BATCH
            )
            yield batch[:plan_count]

    def is_enumerable(self, max_plan_count: float, budget: ComputeBudget, rng: np.random.Generator) -> bool:
        """Return whether at most `max_plan_count` plans are feasible, and their enumeration is fast enough."""
        if self.combination_count <= max_plan_count:
            return True
        max_plan_count = min(max_plan_count, _MAX_COUNTED_PLANS)
        independent_gene_count = self._count_independent_genes(rng)
        if max_plan_count < 1 or independent_gene_count > log2(max_plan_count):
            return False
        batch_size = max(1, _COUNTING_BATCH_GENES // (self.gene_count + 1))
        max_sparse_batches = _BASE_SPARSE_BATCHES + max_plan_count / _PLANS_PER_SPARSE_BATCH
        plan_count = 0
        sparse_batch_count = 0
        for batch in self.iterate_feasible_plans(batch_size):
            plan_count += len(batch)
            if len(batch) < batch_size:
                sparse_batch_count += 1
            if plan_count > max_plan_count or sparse_batch_count > max_sparse_batches:
                return False
            if budget.is_past_time_fraction(_COUNTING_END_FRACTION):
                return False
        return True

    def create_move_state(self, rng: np.random.Generator) -> MoveState:
        """Return the state of a new local search at the cheapest plan. `rng` seeds its moves."""
        plan_matrix, usage, cost = _measure_cheapest_plan(self._actions, self.constraints, self._executed_actions)
        return neighborhood.create_move_state(self.gene_count, plan_matrix, usage, cost, rng)

    def set_current_plan(self, state: MoveState, plan: States) -> None:
        """Set `state` to the feasible `plan` [gene]."""
        self.sample_neighbors(state, plan, 0)

    def sample_neighbors(self, state: MoveState, plan: States, max_count: int) -> States:
        """Set `state` to the feasible `plan` [gene], and return up to `max_count` feasible neighbors [plan, gene]."""
        neighbors = np.empty((max_count, len(plan)), np.int16)
        count = neighborhood.sample_neighbors(self.constraints, self.option_index, state, plan, neighbors)
        return neighbors[:count]

    def _count_independent_genes(self, rng: np.random.Generator) -> int:
        """Return a number k such that at least 2**k plans are feasible.

        It counts the active genes of one dense feasible plan that are not predecessors. Any subset can be dropped.
        """
        dense_plan = np.array(self.option_counts, np.int16) - 1
        self.repair_plan(dense_plan, rng)
        is_predecessor = np.isin(self.constraints.action, self.constraints.predecessors)
        return int(np.count_nonzero(dense_plan[~is_predecessor]))

    def _create_workspace(self) -> tuple[ResourceUsage, Floats]:
        """Return the `usage` and `prefix_costs` arguments of the feasibility kernels."""
        return create_empty_usage(self.constraints), np.zeros(self.gene_count + 1)

    @cached_property
    def _repair_workspace(self) -> tuple[ResourceUsage, Floats]:
        return self._create_workspace()


def _get_cached_constraints(
    actions: ActionSet, history: History, open_options: OpenOptions, relevant_entries: Ints | None
) -> ActionConstraints:
    """Return the constraint table from the cache in `open_options`, compiling it on a miss."""
    cache = open_options.constraint_cache
    key = None if relevant_entries is None else relevant_entries.tobytes()
    constraints = cache.get(key)
    if constraints is None:
        constraints = compile_action_constraints(
            actions, open_options.options, history.executed_actions, open_options.spent_cost, relevant_entries
        )
        if len(cache) < _MAX_CACHED_TABLES:
            cache[key] = constraints
    return constraints


def _compile_relaxed_constraints(
    actions: ActionSet, history: History, open_options: OpenOptions, relevant_entries: Ints | None
) -> ActionConstraints:
    """Compile a constraint table whose limits admit the cheapest plan."""
    forced_actions = {action for (_, action), choice in history.pinned_choices.items() if choice}
    forced_actions.update(action for action, spec in enumerate(actions.specs) if spec.is_required)
    constraints = compile_action_constraints(
        actions,
        open_options.options,
        history.executed_actions,
        open_options.spent_cost,
        relevant_entries,
        exempt_actions=forced_actions,
    )
    _, usage, cost = _measure_cheapest_plan(actions, constraints, history.executed_actions)
    return constraints._replace(
        cost_budget=max(constraints.cost_budget, cost + ROUNDING_TOLERANCE),
        capacity=np.maximum(constraints.capacity, usage.slot_load + ROUNDING_TOLERANCE),
        max_starts=np.maximum(constraints.max_starts, usage.start_count),
    )


def _measure_cheapest_plan(
    actions: ActionSet, constraints: ActionConstraints, executed_actions: States
) -> tuple[States, ResourceUsage, float]:
    """Return the plan matrix without the executed actions, the resource usage and the cost of the cheapest plan."""
    cheapest_plans = np.zeros((1, len(constraints.action)), np.int16)
    decoded = DecodedPlans(*feasibility.decode_plans(constraints, cheapest_plans, executed_actions))
    plan_matrix = decoded.plan_matrices[0] - executed_actions
    usage = create_empty_usage(constraints)
    usage.start_count[:] = np.count_nonzero(plan_matrix, axis=0)
    usage.slot_load[:] = actions.resources.compute_usage(actions.iterate_intervals(plan_matrix))
    return plan_matrix, usage, decoded.costs.item()
