"""The input, output and warm start of the `OnlinePlanner` that a run uses.

A *plan matrix* [step, action] holds the choice of each action variable at each step, where 0 is the no-op. Its row 0
is unused, and its rows up to the last completed step repeat the executed actions. Goals are identified by their
index in `Objective.goals`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from stratagem.agent.execution.planners.action_valuation import ActionValuer
from stratagem.agent.execution.planners.flat_policy import FlatSolution
from stratagem.agent.inference.belief.belief import Belief
from stratagem.agent.inference.pruning import PrunedGraph
from stratagem.agent.lookahead.belief_tree.tree import BeliefTree
from stratagem.agent.lookahead.decomposition.solver import DecomposedSolution
from stratagem.agent.lookahead.rollout.rollout_model import RolloutModel
from stratagem.agent.lookahead.value_learning.circuit import CompiledCircuit
from stratagem.agent.lookahead.value_learning.learner import LearnerState
from stratagem.agent.model.objective import Objective
from stratagem.agent.requests import Settings
from stratagem.agent.responses import LookaheadSummary, Plan
from stratagem.agent.runtime.arrays import Ints, States
from stratagem.agent.runtime.protocols import OnlinePlanner
from stratagem.agent.tabular.factored.value_iteration import FactoredSolution

_UNLIMITED_DEPTH = 2**30  # Steps.


@dataclass(frozen=True)
class PlannerInput:
    """The decision problem at a run's current step.

    Attributes:
        belief: The posterior given the run's history. It also holds the compiled mission and that history.
        objective: The mission's objective, with the run's remaining risk budgets as its chance constraints.
        missed_goals: The goals that the evidence has ruled out.
        settings: The run's settings.
        seed_plans: Plan matrices for a search to start from, the most promising first.
        previous_plan: The plan matrix of the previous decision, or None at the first.
        rng: The only source of randomness that the planner may use.
    """

    belief: Belief
    objective: Objective
    missed_goals: frozenset[int]
    settings: Settings
    seed_plans: Sequence[States]
    previous_plan: States | None
    rng: np.random.Generator


class ComparisonRecord(NamedTuple):
    """The results of the comparisons between the value function and the rollouts (see `method_selection`).

    Attributes:
        streak: The number of the value function's consecutive wins or, if negative, losses.
        decisions_until_comparison: The number of decisions that the last winner makes alone.
    """

    streak: int = 0
    decisions_until_comparison: int = 0


class WarmStart(NamedTuple):
    """The state that one decision passes to the next. It only saves work, so it is not logged.

    Attributes:
        belief_tree: The solved tree of the previous decision, if it is small enough to keep.
        failed_tree_depth: The number of remaining steps at which a tree last exceeded its time limit.
        base_policy: The decision list of the previous decision's rollouts.
        policy_advantage: The fraction of that policy's gain over the no-op policy that the open-loop plan lacked.
        decided_step: The step of the previous decision, or 0 if its action was provisional.
        lost_goals: The goals that the previous decision dropped.
        evaluation_slowdown: The measured time of a plan's final evaluation, divided by the cost model's estimate.
        search_slowdown: The same ratio for the set-up of a search.
        rollout_model: A reference that keeps the mission's precomputation cached for as long as the run is.
        circuit: The mission's circuit, if a fitted value function suits it.
        learner: That function so far.
        comparison_record: How it has compared with the rollouts.
        flat_solution: The flat model with its value function so far, if dynamic programming suits the mission.
        decomposed_solution: The prices and the components' value functions, if the mission is weakly coupled.
        factored_solution: The factored model with its value functions so far, if dynamic programming uses that instead.
    """

    belief_tree: BeliefTree | None = None
    failed_tree_depth: int = _UNLIMITED_DEPTH
    base_policy: Ints | None = None
    policy_advantage: float | None = None
    decided_step: int = 0
    lost_goals: tuple[int, ...] = ()
    evaluation_slowdown: float = 2.0
    search_slowdown: float = 2.0
    rollout_model: RolloutModel | None = None
    circuit: CompiledCircuit | None = None
    learner: LearnerState | None = None
    comparison_record: ComparisonRecord = ComparisonRecord()
    flat_solution: FlatSolution | None = None
    decomposed_solution: DecomposedSolution | None = None
    factored_solution: FactoredSolution | None = None


class PlannerOutput(NamedTuple):
    """A planner's decision. The selected action is the current step of `plan`.

    Attributes:
        plan: An open-loop plan that begins with the selected action, with its statistics.
        plan_matrix: The same plan as a matrix [step, action].
        lost_goals: The goals that were dropped from a conjunctive objective because they cannot be met.
        pruned: The unrolled graph of the decision, with the open actions as its inputs, if the planner built it.
        warm_start: The state for the next decision.
        gain_over_previous_plan: The gain over the rest of the previous plan, if the two were compared.
        lookahead: The estimated value of the closed-loop policy; None from open-loop feedback.
        proved_lost_goals: The goals that provably cannot be met together with the pursued ones.
        action_valuer: Evaluates other actions for an explanation. Without it, each is pinned and planned for again.
    """

    plan: Plan
    plan_matrix: States
    lost_goals: list[int]
    pruned: PrunedGraph | None
    warm_start: WarmStart
    gain_over_previous_plan: float | None = None
    lookahead: LookaheadSummary | None = None
    proved_lost_goals: frozenset[int] = frozenset()
    action_valuer: ActionValuer | None = None


type Planner = OnlinePlanner[PlannerInput, WarmStart, PlannerOutput]
