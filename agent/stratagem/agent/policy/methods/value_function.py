"""A fitted value function as a policy: offline TD learning from the initial belief, and a root search in a run."""

from math import hypot
from statistics import fmean
from typing import Annotated, Self, override

import numpy as np
from pydantic import Field

from stratagem.agent.execution.planners.interface import ComparisonRecord, PlannerOutput, WarmStart
from stratagem.agent.execution.planners.lookahead_base import DecisionContext, can_simulate_policies
from stratagem.agent.execution.planners.value_function import (
    ValueFunctionDecision,
    can_represent_decision,
    create_simulator,
    find_circuit,
)
from stratagem.agent.lookahead.rollout.policy_evaluator import compute_rollout_resolution
from stratagem.agent.lookahead.value_learning.circuit import CompiledCircuit
from stratagem.agent.lookahead.value_learning.learner import LearnerState, train_network
from stratagem.agent.lookahead.value_learning.network import (
    BIAS_ROW,
    FIRST_FEATURE_ROW,
    OUTPUT_ROW,
    UNIT_COUNT,
    ValueNetwork,
)
from stratagem.agent.lookahead.value_learning.simulator import BatchSimulator, PolicyEstimate
from stratagem.agent.lookahead.value_learning.vectors import Singles, allocate_rows
from stratagem.agent.model.compiled_mission import CompiledMission
from stratagem.agent.policy.interface import PARAMETERS_PATH, MethodResult, SavedPolicy, SolveTask
from stratagem.agent.policy.methods.first_decision import create_first_context, create_rollout_warm_start
from stratagem.agent.policy.methods.replicates import (
    MIN_REPLICATE_COUNT,
    PRIOR_REPLICATE_COUNT,
    combine_replicate_errors,
)
from stratagem.agent.policy.stored_arrays import StoredArray, make_corrupt_error
from stratagem.agent.runtime.budget import ComputeBudget
from stratagem.agent.validation import ValidatedModel

_TRAINING_FRACTION = 0.92  # Of the budget. The rest evaluates the result.
_ROUND_COUNT = 12  # Each has new particles and parameter samples.
_COMPARISON_FRACTION = 0.08  # Of a round, to compare its network with the best so far.
_MAX_COMPARISON_BATCH_COUNT = 64
_MAX_EVALUATION_BATCH_COUNT = 256  # In one round.
_MAX_WEIGHT = 1e18  # The product of two stays finite in single precision.


class ValueFunctionParameters(ValidatedModel):
    """The data of a `ValueFunctionPolicy`."""

    features: list[str]
    """The names of the network's inputs."""
    centers: StoredArray
    """[feature] what is subtracted from each."""
    weights: StoredArray
    """[feature, unit] the weights of the hidden layer."""
    biases: StoredArray
    """[unit] its biases."""
    output_weights: StoredArray
    """[unit] the weight of each unit in the value."""
    batches: Annotated[int, Field(ge=0, le=2**53)]
    """The number of batches that it was trained on."""


class ValueFunctionPolicy(SavedPolicy):
    """The greedy policy of a neural network over the predicted marginals."""

    method = "value-function"

    def __init__(self, learner: LearnerState) -> None:
        self._learner = learner

    @classmethod
    @override
    def optimize_policy(cls, task: SolveTask, previous: Self | None, budget: ComputeBudget) -> MethodResult | None:
        context = create_first_context(task, budget)
        circuit = find_circuit(task.model) if can_simulate_policies(context.belief) else None
        if circuit is None or not can_represent_decision(context, circuit):
            return None
        learner = previous.get_learner() if previous else None
        learner = _train_in_rounds(task, context, circuit, learner, budget.create_sub_budget(_TRAINING_FRACTION))
        estimates: list[PolicyEstimate] = []
        for remaining_count in range(PRIOR_REPLICATE_COUNT if task.model.parameters else MIN_REPLICATE_COUNT, 0, -1):
            if len(estimates) >= MIN_REPLICATE_COUNT and not budget.get_remaining_seconds():
                break
            simulator = create_simulator(context, circuit)
            round_budget = budget.create_sub_budget(1 / remaining_count)
            estimates.append(
                simulator.estimate_value((learner.network, None), round_budget, task.rng, _MAX_EVALUATION_BATCH_COUNT)
            )
        stderr = combine_replicate_errors([estimate.value for estimate in estimates])
        return MethodResult(
            cls(learner),
            mean=fmean(estimate.value.mean for estimate in estimates),
            stderr=hypot(stderr, compute_rollout_resolution(context.belief, context.objective)),
            episode_count=sum(estimate.episode_count for estimate in estimates),
            step_count=task.model.horizon if task.model.mission.is_ongoing else None,
        )

    @classmethod
    @override
    def parse(cls, model: CompiledMission, parameters: object) -> Self:
        stored = ValueFunctionParameters.parse(parameters, PARAMETERS_PATH)
        circuit = find_circuit(model) if create_rollout_warm_start(model).rollout_model else None
        if circuit is None:
            raise make_corrupt_error("the mission does not support a value function", PARAMETERS_PATH)
        names = circuit.features.names
        if sorted(stored.features) != sorted(names):
            raise make_corrupt_error(f"must list the mission's {len(names)} features", (*PARAMETERS_PATH, "features"))

        def read_array(field: str, *shape: int) -> Singles:
            array: Singles = getattr(stored, field).to_array("float32", shape, (*PARAMETERS_PATH, field))
            if abs(array).max(initial=0) > _MAX_WEIGHT:
                raise make_corrupt_error(f"must be at most {_MAX_WEIGHT:g} in size", (*PARAMETERS_PATH, field))
            return array

        index_by_name = {name: index for index, name in enumerate(stored.features)}
        order = [index_by_name[name] for name in names]
        weights = allocate_rows(FIRST_FEATURE_ROW + len(names))
        weights[BIAS_ROW] = read_array("biases", UNIT_COUNT)
        weights[OUTPUT_ROW] = read_array("output_weights", UNIT_COUNT)
        weights[FIRST_FEATURE_ROW:] = read_array("weights", len(names), UNIT_COUNT)[order]
        network = ValueNetwork(weights, read_array("centers", len(names))[order])
        return cls(LearnerState.from_network(names, network, stored.batches))

    def get_learner(self) -> LearnerState:
        """Return the state from which training continues."""
        return self._learner

    @override
    def serialize_parameters(self) -> ValueFunctionParameters:
        weights, centers = self._learner.network
        return ValueFunctionParameters(
            features=list(self._learner.feature_names),
            centers=StoredArray.from_array(centers, "float32"),
            weights=StoredArray.from_array(weights[FIRST_FEATURE_ROW:], "float32"),
            biases=StoredArray.from_array(weights[BIAS_ROW], "float32"),
            output_weights=StoredArray.from_array(weights[OUTPUT_ROW], "float32"),
            batches=self._learner.batch_count,
        )

    @property
    @override
    def byte_count(self) -> int:
        return self._learner.byte_count

    @override
    def create_warm_start(self, model: CompiledMission, step_offset: int) -> WarmStart | None:
        warm_start = create_rollout_warm_start(model)
        circuit = find_circuit(model) if warm_start.rollout_model else None
        if circuit is None or circuit.features.names != self._learner.feature_names:
            return None
        return warm_start._replace(circuit=circuit, learner=self._learner, comparison_record=ComparisonRecord(streak=1))

    @override
    def select_action(self, context: DecisionContext) -> PlannerOutput | None:
        circuit = context.warm_start.circuit
        if circuit is None or context.warm_start.learner is None:
            return None
        if not (can_simulate_policies(context.belief) and can_represent_decision(context, circuit)):
            return None
        return ValueFunctionDecision(context, circuit).compute_output()


def _train_in_rounds(
    task: SolveTask,
    context: DecisionContext,
    circuit: CompiledCircuit,
    learner: LearnerState | None,
    budget: ComputeBudget,
) -> LearnerState:
    """Train `learner` or a new network, and return the state after the round whose policy was the best."""
    learner = learner or LearnerState.create_initial(create_simulator(context, circuit), task.rng)
    best = learner
    for remaining_count in range(_ROUND_COUNT, 0, -1):
        round_budget = budget.create_sub_budget(1 / remaining_count)
        simulator = create_simulator(context, circuit)
        training_budget = round_budget.create_sub_budget(1 - _COMPARISON_FRACTION)
        learner = train_network(learner, simulator, training_budget, task.rng, task.thread_count)
        best_value, value = _compare_networks(simulator, [best.network, learner.network], round_budget, task.rng)
        if value >= best_value:
            best = learner
        task.report_progress(max(value, best_value), None)
        if budget.is_exhausted:
            break
    return best


def _compare_networks(
    simulator: BatchSimulator, networks: list[ValueNetwork], budget: ComputeBudget, rng: np.random.Generator
) -> list[float]:
    """Return the mean return of each network's greedy policy, on at least one common batch."""
    returns = simulator.sample_common_returns(
        [(network, None) for network in networks], budget, rng, _MAX_COMPARISON_BATCH_COUNT
    )
    means: list[float] = returns.mean(axis=1).tolist()
    return means
