"""What the methods share that reuse the online planners: the first decision as an offline problem, and its limits."""

from stratagem.agent.execution.planners.interface import PlannerInput, WarmStart
from stratagem.agent.execution.planners.lookahead_base import DecisionContext
from stratagem.agent.inference.belief.belief import Belief
from stratagem.agent.lookahead.rollout.rollout_model import get_rollout_model, supports_lookahead
from stratagem.agent.model.compiled_mission import CompiledMission
from stratagem.agent.policy.interface import SolveTask
from stratagem.agent.runtime.budget import ComputeBudget
from stratagem.agent.search.planner import compute_initial_belief, read_start_plans
from stratagem.agent.tabular.routing import can_unroll, has_large_node

_PRECONDITION_TIME_FRACTION = 0.02


def create_first_context(task: SolveTask, budget: ComputeBudget, belief: Belief | None = None) -> DecisionContext:
    """Return the decision at step 1 in `belief`, by default the initial one. It needs the general engine.

    Raises:
        ImpossibleObservation: The mission's `observed` evidence has probability 0.
    """
    belief = belief or compute_initial_belief(task.model, task.rng, budget)
    model = belief.model
    if model.precondition_nodes:
        belief = belief.mark_inapplicable_steps(budget.allocate_seconds(_PRECONDITION_TIME_FRACTION), task.rng)
    planner_input = PlannerInput(
        belief=belief,
        objective=model.objective.start_at(1),
        missed_goals=frozenset(),
        settings=task.settings,
        seed_plans=read_start_plans(model, task.settings) if model is task.model else [],
        previous_plan=None,
        rng=task.rng,
    )
    return DecisionContext(planner_input, budget, WarmStart())


def has_lost_goal(context: DecisionContext) -> bool:
    """Return whether a goal is proved unreachable and makes all policies score alike. A run then pursues the others."""
    if not context.objective.requires_all_goals_reachable:
        return False
    return bool(context.planner_input.missed_goals or context.pruned.find_unreachable_goals())


def create_rollout_warm_start(model: CompiledMission) -> WarmStart:
    """Return a warm start with only the precomputation of the rollouts, if the mission allows them."""
    is_supported = (not has_large_node(model) or can_unroll(model)) and supports_lookahead(model)
    return WarmStart(rollout_model=get_rollout_model(model) if is_supported else None)
