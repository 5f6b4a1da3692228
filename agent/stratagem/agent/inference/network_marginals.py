"""Marginals of many variables of a Bayesian network, by the cheapest of three methods that fits the time limit.

1. One variable elimination with a backward pass, on the ancestral graph of all the variables.
2. One elimination for each variable on its own ancestral graph, which can have a much smaller treewidth.
3. Monte Carlo sampling, for the variables that remain.
"""

from collections.abc import Collection, Iterable
from math import inf
from typing import NamedTuple

import numpy as np

from stratagem.agent.errors import ImpossibleObservation
from stratagem.agent.inference.belief.history import History
from stratagem.agent.inference.engine import InferenceEngine
from stratagem.agent.inference.exact.variable_elimination import estimate_all_marginals_seconds
from stratagem.agent.inference.fidelity import MAX_SAMPLE_COUNT, MEAN_SAMPLE_COUNT, Fidelity
from stratagem.agent.inference.marginals import MarginalQuery, build_marginal_query, compute_marginals
from stratagem.agent.inference.pruning import prune_network
from stratagem.agent.model.compiled_mission import CompiledMission
from stratagem.agent.requests import InferenceMethod
from stratagem.agent.runtime.arrays import UNKNOWN, Floats
from stratagem.agent.runtime.budget import ComputeBudget

_MAX_UNSPLIT_SECONDS = 0.03  # Up to this, method 1 is used without trying method 2.
_SAMPLING_TIME_FRACTION = 0.4


class VariableMarginal(NamedTuple):
    """The marginal of one variable.

    Attributes:
        probabilities: [state] the posterior probabilities.
        stderr: Their largest standard error if they were sampled, else None.
    """

    probabilities: Floats
    stderr: float | None


def compute_network_marginals(
    model: CompiledMission,
    history: History,
    variables: Collection[int],
    method: InferenceMethod,
    budget: ComputeBudget,
    rng: np.random.Generator,
) -> dict[int, VariableMarginal]:
    """Return the marginal of each of the network `variables`.

    Args:
        model: A compiled network without uncertain parameters.
        history: The evidence and the interventions.
        variables: The query variables.
        method: "exact" regardless of the time limit, "sampled", or "auto" for exact wherever that fits.
        budget: The time limit.
        rng: The source of the scenarios.

    Raises:
        ImpossibleObservation: The evidence has probability 0.
        InvalidInput: `method` is "exact", and the treewidth is too large.
    """
    solver = _MarginalSolver(model, history, variables, budget, rng)
    if solver.pending and method != "sampled":
        solver.solve_exactly(inf if method == "exact" else budget.seconds)
    if solver.pending:
        solver.solve_remainder("exact" if method == "exact" else "sampled")
    return solver.marginals


class _MarginalSolver:
    """Moves variables from `pending` to `marginals`. The known ones are moved at construction."""

    def __init__(
        self,
        model: CompiledMission,
        history: History,
        variables: Collection[int],
        budget: ComputeBudget,
        rng: np.random.Generator,
    ) -> None:
        self._model = model
        self._history = history
        self._budget = budget
        self._rng = rng
        self._joint_engine = self._build_engine(variables)
        self.marginals: dict[int, VariableMarginal] = {}
        for variable in variables:
            state = self._joint_engine.pruned.propagation.known_state.item(variable)
            if state != UNKNOWN:
                _, node = model.split_variable(variable)
                indicator = np.arange(model.network.state_counts[node]) == state
                self.marginals[variable] = VariableMarginal(indicator.astype(np.float64), None)
        self.pending = set(variables).difference(self.marginals)

    def solve_exactly(self, seconds: float) -> None:
        """Solve the variables whose elimination fits in `seconds`, which may be infinite."""
        joint_seconds = _estimate_elimination_seconds(self._joint_engine)
        if joint_seconds > seconds or joint_seconds == inf:
            self._solve_separately(seconds, joint_seconds=inf)
            return
        if joint_seconds > _MAX_UNSPLIT_SECONDS and not self._solve_separately(seconds, joint_seconds):
            return
        if self.pending:
            self._solve_by_elimination(self._joint_engine, self.pending)

    def solve_remainder(self, method: InferenceMethod) -> None:
        """Solve all pending variables together by `method`, with the highest fidelity that fits."""
        engine = self._build_engine(self.pending)
        query = build_marginal_query(engine.pruned, sorted(self.pending))
        seconds = self._budget.allocate_seconds(_SAMPLING_TIME_FRACTION)
        self._solve_query(engine, query, engine.find_max_fidelity(seconds, method, query.outputs, MAX_SAMPLE_COUNT))

    def _solve_separately(self, seconds: float, joint_seconds: float) -> bool:
        """Solve variables one at a time, each with its ancestors, while the total is below `joint_seconds`.

        Returns:
            False if the budget was stopped.
        """
        total_seconds = 0.0
        for variable in sorted(self.pending, reverse=True):  # Descendants first.
            if variable not in self.pending:
                continue
            engine = self._build_engine([variable])
            variable_seconds = _estimate_elimination_seconds(engine)
            if total_seconds + variable_seconds > joint_seconds:
                break
            if variable_seconds < inf and total_seconds + variable_seconds <= seconds:
                self._solve_by_elimination(engine, self.pending.intersection(engine.graph.network_variable.tolist()))
                total_seconds += variable_seconds
            elif seconds < inf and self._budget.is_past_time_fraction(1 - _SAMPLING_TIME_FRACTION):
                break
            if self._budget.is_stopped:
                return False
        return True

    def _solve_by_elimination(self, engine: InferenceEngine, variables: set[int]) -> None:
        query = build_marginal_query(engine.pruned, sorted(variables))
        self._solve_query(engine, query, Fidelity("exact", MEAN_SAMPLE_COUNT))

    def _solve_query(self, engine: InferenceEngine, query: MarginalQuery, fidelity: Fidelity) -> None:
        """Evaluate `query`, and record the marginals of its variables."""
        evaluator = engine.build_evaluator(fidelity, self._rng)
        result = compute_marginals(query, evaluator, self._history.executed_actions)
        if not result.is_possible:
            raise ImpossibleObservation("the evidence has probability 0; change the evidence or the model", ("given",))
        errors = result.stderr_by_variable if result.is_sampled else {}
        for variable, probabilities in result.probabilities.items():
            self.marginals[variable] = VariableMarginal(probabilities, errors.get(variable))
        self.pending.difference_update(query.variables)

    def _build_engine(self, variables: Iterable[int]) -> InferenceEngine:
        pruned = prune_network(self._model, self._history, self._history.executed_actions, variables)
        return InferenceEngine(pruned, None)


def _estimate_elimination_seconds(engine: InferenceEngine) -> float:
    """Return the time for all marginals of the engine's graph; infinite if its treewidth is too large."""
    return estimate_all_marginals_seconds(engine.schedule, 1) if engine.schedule else inf
