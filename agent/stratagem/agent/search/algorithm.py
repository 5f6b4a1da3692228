"""The interface between the portfolio and its anytime search algorithms."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from stratagem.agent.runtime.arrays import States
from stratagem.agent.search.problem import SearchProblem
from stratagem.agent.search.relaxation import Relaxation
from stratagem.agent.search.scoring.session import ScoringSession


class SearchAlgorithm(Protocol):
    """An anytime search over the plans of one `SearchProblem`.

    An algorithm proposes only feasible plans, and scores them through a `ScoringSession`, which charges the budget
    and archives the best. The portfolio then selects the result from that archive.
    """

    def run(self) -> Iterator[None]:
        """Search until the algorithm's stopping rule or the budget ends it, yielding every few milliseconds.

        It is called once. The properties may be read at each yield and afterwards.
        """

    @property
    def session(self) -> ScoringSession | None:
        """The session whose archive holds the best plans; None until there is one. The algorithm may replace it."""

    @property
    def incumbent(self) -> States | None:
        """The best feasible plan [gene] so far, which need not be scored yet; None if there is none."""

    @property
    def is_complete(self) -> bool:
        """Whether every feasible plan was scored, or excluded by an upper bound."""

    @property
    def relaxation(self) -> Relaxation | None:
        """The relaxation that gives an incomplete search its optimality gap; None if the algorithm offers none."""


class InitialPlans(NamedTuple):
    """The plans [plan, gene] that a heuristic search starts from.

    Attributes:
        requested: The encodings of the caller's plans, which may be infeasible.
        feasible: Those after repair, followed by the cheapest plan, without any that could not be repaired.
    """

    requested: States
    feasible: States


def prepare_initial_plans(problem: SearchProblem, plan_matrices: Sequence[States]) -> InitialPlans:
    """Encode and repair the caller's `plan_matrices`, each [step, action]."""
    space = problem.space
    requested = np.array([space.encode_plan(plan_matrix) for plan_matrix in plan_matrices], np.int16)
    requested = requested.reshape(len(plan_matrices), space.gene_count)
    repaired = np.concatenate((requested, space.cheapest_plan_batch))
    is_feasible = space.repair_plans(repaired, problem.rng)
    return InitialPlans(requested, repaired[is_feasible])
