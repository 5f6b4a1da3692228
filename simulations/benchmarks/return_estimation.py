"""A low-variance estimate of a policy's expected return, from the decisions of one of its episodes.

By the performance difference lemma (Kakade and Langford, 2002), a policy's value is that of any *reference policy*,
plus the expected sum of the reference's advantages of the policy's actions. Both terms come from many simulated
episodes of the reference, so the chance events of the played episode hardly matter. The reference is the greedy policy
of a fitted value function. A better one lowers the variance, and does not change the mean.

The estimate is unbiased if the state is known. With hidden state, the simulated reference uses an approximate filter
after each step's exact belief, which lowers the estimates of all policies a little.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self, override

import numpy as np

from stratagem.agent import LocalAgent, Mission, Report, Settings
from stratagem.agent.execution.planners.candidate_plan import CandidatePlan, evaluate_candidate
from stratagem.agent.execution.planners.interface import PlannerInput, PlannerOutput, WarmStart
from stratagem.agent.execution.planners.lookahead_base import DecisionContext
from stratagem.agent.execution.planners.value_function import create_simulator, find_circuit
from stratagem.agent.lookahead.value_learning.learner import LearnerState, train_network
from stratagem.agent.lookahead.value_learning.network import ValueNetwork
from stratagem.agent.lookahead.value_learning.simulator import BatchSimulator
from stratagem.agent.lookahead.value_learning.vectors import copy_aligned
from stratagem.agent.requests import StepActions
from stratagem.agent.runtime.budget import ComputeBudget
from stratagem.simulations.controllers import Controller

_REPLAY_SETTINGS = Settings(seconds=0.1, cores=1)
_TRAINING_EVALUATION_COUNT = 30_000  # About 3 s.
_VALUE_BATCH_COUNT = 64  # For the reference's own value.
_ADVANTAGE_BATCH_COUNT = 20  # For each step.


class RecordingController(Controller):
    """Keeps the `reports` of another controller's episode. The last one has only the actions until it is observed."""

    def __init__(self, controller: Controller) -> None:
        self._controller = controller
        self.reports: list[Report] = []

    @override
    def select_action(self, step: int) -> StepActions:
        act = self._controller.select_action(step)
        self.reports.append(Report(step=step, done=act))
        return act

    @override
    def observe(self, report: Report) -> Report:
        """Process the report that completes the last step."""
        self.reports[-1] = self._controller.observe(report)
        return self.reports[-1]


class _RecordingPlanner:
    """An `OnlinePlanner` that plans nothing, and keeps the last input of each step."""

    def __init__(self) -> None:
        self.input_by_step: dict[int, PlannerInput] = {}

    def select_action(self, planner_input: PlannerInput, budget: ComputeBudget, warm_start: WarmStart) -> PlannerOutput:
        self.input_by_step[planner_input.belief.history.last_completed_step + 1] = planner_input
        return evaluate_candidate(planner_input, CandidatePlan.create_no_op(planner_input.belief), budget, warm_start)


@dataclass(frozen=True)
class ReferencePolicy:
    """The greedy policy of `network`, for `mission`."""

    mission: Mission
    network: ValueNetwork

    @classmethod
    def train(cls, mission: Mission) -> Self:
        """Fit a network to `mission`. The result is repeatable."""
        simulator = _create_simulator(_replay_reports(mission, (), seed=0)[1])
        rng = np.random.default_rng(0)
        budget = ComputeBudget(max_evaluations=_TRAINING_EVALUATION_COUNT)
        learner = train_network(LearnerState.create_initial(simulator, rng), simulator, budget, rng, thread_count=1)
        return cls(mission, learner.network)

    @classmethod
    def load_network(cls, mission: Mission, path: Path) -> Self:
        """Return the policy that `save_network` wrote for `mission`."""
        with np.load(path) as arrays:
            return cls(mission, ValueNetwork(copy_aligned(arrays["weights"]), arrays["centers"]))

    def save_network(self, path: Path) -> None:
        """Write the network to the `.npz` file `path`."""
        np.savez(path, weights=self.network.weights, centers=self.network.centers)

    def estimate_return(self, reports: Sequence[Report], seed: int) -> float:
        """Return the estimate for the policy whose episode had the given `reports`, which name its actions."""
        input_by_step = _replay_reports(self.mission, reports, seed)
        rng = np.random.default_rng(seed)
        budget = ComputeBudget(max_evaluations=2**53)
        first_simulator = _create_simulator(input_by_step[1])
        total = first_simulator.estimate_value((self.network, None), budget, rng, _VALUE_BATCH_COUNT).value.mean
        for report in reports:
            if report.done is not None:
                simulator = _create_simulator(input_by_step[report.step])
                weight = simulator.simulation.discount ** (report.step - 1)
                total += weight * self._estimate_advantage(simulator, report.done, budget, rng)
        return total

    def _estimate_advantage(
        self, simulator: BatchSimulator, act: StepActions, budget: ComputeBudget, rng: np.random.Generator
    ) -> float:
        """Return what `act` at the current step gains over the reference's own action, if the reference follows."""
        nodes = simulator.problem.model.nodes
        candidates = simulator.problem.circuit.candidates
        action = np.array([act.get(nodes[node].name) == nodes[node].states[choice] for node, choice in candidates])
        policies = [(self.network, action), (self.network, None)]
        returns = simulator.sample_common_returns(policies, budget, rng, _ADVANTAGE_BATCH_COUNT)
        return float((returns[0] - returns[1]).mean())


def _replay_reports(mission: Mission, reports: Iterable[Report], seed: int) -> dict[int, PlannerInput]:
    """Return the decision problem of each step of the episode that had the given `reports`."""
    planner = _RecordingPlanner()
    agent = LocalAgent(planner=planner)
    run = agent.start_run(mission, _REPLAY_SETTINGS.model_copy(update={"seed": seed}))
    for report in reports:
        agent.observe(run.id, report)
    return planner.input_by_step


def _create_simulator(planner_input: PlannerInput) -> BatchSimulator:
    """Return a simulator from the belief of `planner_input`, whose mission must suit a fitted value function."""
    context = DecisionContext(planner_input, _REPLAY_SETTINGS.start_budget(), WarmStart())
    circuit = find_circuit(context.model)
    assert circuit is not None
    return create_simulator(context, circuit)
