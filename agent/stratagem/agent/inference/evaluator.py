"""The interface that all inference methods share: a query and some plans in, statistics out.

An evaluator is an inference method that is bound to one graph and one set of parameter samples.
`InferenceEngine.build_evaluator` creates one.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from stratagem.agent.inference.exact.elimination_schedule import EliminationSchedule
from stratagem.agent.inference.exact.variable_elimination import (
    choose_lane_count,
    estimate_exact_seconds,
    evaluate_exact,
)
from stratagem.agent.inference.graph import Graph
from stratagem.agent.inference.mean_field import evaluate_mean_field
from stratagem.agent.inference.parameters.sampling import ParameterSamples
from stratagem.agent.inference.query import Query
from stratagem.agent.inference.statistics import OutputSummary
from stratagem.agent.inference.summary import SampleOutputs, summarize_outputs
from stratagem.agent.runtime.arrays import Floats, States
from stratagem.agent.runtime.cancellation import raise_if_cancelled

_CANCELLATION_INTERVAL_SECONDS = 0.004
_MIN_PASS_SECONDS = 1e-9  # Avoids a division by 0 for an empty graph.

type OutputFunction = Callable[[Query, States], SampleOutputs]


@dataclass(frozen=True)
class Evaluator:
    """Evaluates plans with common random numbers: the same parameter samples and scenarios at every call.

    Attributes:
        method: The inference method.
        parameter_samples: The samples.
        scenario_count: The total number of scenarios; 0 unless the method is `sampled`.
        compute_outputs: Evaluates a query for flat plans, under each parameter sample.
    """

    method: str
    parameter_samples: ParameterSamples
    scenario_count: int
    compute_outputs: OutputFunction

    def __call__(self, query: Query, plan_matrices: States) -> OutputSummary:
        """Return the statistics of `query` for `plan_matrices` [plan, step, action]."""
        plans = plan_matrices.reshape(len(plan_matrices), plan_matrices[0].size)
        return summarize_outputs(self.compute_outputs(query, plans), self.parameter_samples)


def bind_mean_field(graph: Graph, parameter_values: Floats) -> OutputFunction:
    """Bind mean-field propagation to `parameter_values` [row, sample]."""
    return lambda query, plans: SampleOutputs(*evaluate_mean_field(graph, query, plans, parameter_values))


def bind_exact_inference(graph: Graph, schedule: EliminationSchedule, parameter_values: Floats) -> OutputFunction:
    """Bind variable elimination to `parameter_values` [row, sample], in batches that allow cancellation."""
    sample_count = parameter_values.shape[1]
    lane_count = choose_lane_count(schedule, sample_count)
    pass_seconds = max(estimate_exact_seconds(schedule, lane_count), _MIN_PASS_SECONDS)
    batch_size = lane_count * max(1, int(_CANCELLATION_INTERVAL_SECONDS / pass_seconds))

    def compute_outputs(query: Query, plans: States) -> SampleOutputs:
        batches = []
        for start in range(0, sample_count, batch_size):
            raise_if_cancelled()
            batch_values = np.ascontiguousarray(parameter_values[:, start : start + batch_size])
            batches.append(evaluate_exact(graph, schedule, query, plans, batch_values, lane_count))
        if len(batches) == 1:
            return SampleOutputs(*batches[0])
        values, log_evidence = zip(*batches, strict=True)
        return SampleOutputs(np.concatenate(values, axis=-1), np.concatenate(log_evidence, axis=-1))

    return compute_outputs
