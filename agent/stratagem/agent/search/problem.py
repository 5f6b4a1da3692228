"""The optimization problem that all stages of one search share, and the division of its time between the stages."""

from dataclasses import dataclass

import numpy as np

from stratagem.agent.inference.belief.belief import Belief
from stratagem.agent.inference.engine import InferenceEngine
from stratagem.agent.inference.fidelity import Fidelity
from stratagem.agent.inference.parameters.tilt_fitting import fit_tilts
from stratagem.agent.inference.query import Query
from stratagem.agent.model.chance_constraints import TIGHT_CONSTRAINT_MARGIN
from stratagem.agent.model.objective import Objective
from stratagem.agent.requests import InferenceMethod, Settings
from stratagem.agent.runtime import cost_model
from stratagem.agent.runtime.arrays import States
from stratagem.agent.runtime.budget import ComputeBudget
from stratagem.agent.search.scoring.archive import PlanArchive
from stratagem.agent.search.scoring.diversity import DiversityFilter
from stratagem.agent.search.scoring.scorer import PlanScorer
from stratagem.agent.search.space.plan_space import PlanSpace

# The fraction of the time limit at which each stage ends.
SEARCH_END_FRACTION = 0.8
CLEANUP_END_FRACTION = 0.83  # The removal of redundant actions.
SELECTION_END_FRACTION = 0.9  # The race between the contenders.

# Fractions of the time limit for the tasks that follow.
BOUND_TIME_FRACTION = 0.03  # The upper bound.
FINAL_EVALUATION_TIME_FRACTION = 0.08  # The final evaluation of the best plan.

_TILT_TIME_FRACTION = 0.1
_MAX_TILT_PLAN_COUNT = 4


@dataclass(frozen=True)
class SearchProblem:
    """What to optimize, over which plans, and with which resources.

    Attributes:
        belief: The belief that the plans start from.
        engine: Inference on the network, with the open actions as inputs.
        space: The feasible plans.
        objective: The goals, the risk criterion and the chance constraints.
        query: The scoring query of `objective` on the graph of `engine`.
        settings: The request's settings.
        budget: The search's time and evaluations.
        rng: The random generator of the calling thread.
        stop_if_unreachable: Whether local search ends early if no plan seems able to meet all goals.
    """

    belief: Belief
    engine: InferenceEngine
    space: PlanSpace
    objective: Objective
    query: Query
    settings: Settings
    budget: ComputeBudget
    rng: np.random.Generator
    stop_if_unreachable: bool = False

    @property
    def has_tight_bounds(self) -> bool:
        """Whether a constraint allows a positive probability that is too small for the scenarios to resolve."""
        return any(0 < constraint.margin < TIGHT_CONSTRAINT_MARGIN for constraint in self.objective.constraints)

    def estimate_plan_seconds(self, fidelity: Fidelity) -> float:
        """Return the estimated time to score one plan at `fidelity`."""
        return self.engine.estimate_plan_seconds(fidelity, self.query) + cost_model.SECONDS_PER_SCORED_PLAN

    def choose_fidelity(
        self, seconds: float, method: InferenceMethod, max_sample_count: int, plan_count: int
    ) -> Fidelity:
        """Return the most accurate fidelity at which `plan_count` evaluations fit in `seconds`."""
        moment_order = self.objective.criterion.moment_order
        return self.engine.choose_fidelity(seconds, method, self.query, max_sample_count, plan_count, moment_order)

    def create_scorer(self, fidelity: Fidelity, seconds_per_plan: float = 0.0) -> PlanScorer:
        """Return a scorer on new samples, which may spend `seconds_per_plan` on rare terms."""
        return PlanScorer(self.objective, self.query, self.engine, fidelity, self.rng, seconds_per_plan)

    def create_archive(self) -> PlanArchive:
        """Return an empty archive for the number of plans that the settings request."""
        diversity_filter = DiversityFilter(
            mandatory_genes=self.space.constraints.mandatory_groups, is_single_step=self.belief.model.horizon == 1
        )
        has_constraints = bool(self.objective.constraints)
        return PlanArchive(self.objective.tolerance, has_constraints, self.settings.top, diversity_filter)

    def fit_tilts(self, plans: States) -> None:
        """Make the engine's later parameter samples cover the tails that matter to some of `plans` [plan, gene]."""
        if len(plans) > _MAX_TILT_PLAN_COUNT:
            plans = plans[np.linspace(0, len(plans) - 1, _MAX_TILT_PLAN_COUNT).astype(int)]
        outputs = range(1 + len(self.objective.constraints))  # The objective and the constraints.
        plan_matrices = self.space.decode_plans(plans).plan_matrices
        seconds = self.budget.allocate_seconds(_TILT_TIME_FRACTION)

        def can_continue() -> bool:
            return not self.budget.is_past_time_fraction(SELECTION_END_FRACTION)

        tilts = fit_tilts(self.engine, self.query, outputs, plan_matrices, seconds, self.rng, can_continue)
        if tilts:
            self.engine.tilts = tilts
