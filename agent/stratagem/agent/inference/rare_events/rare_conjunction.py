"""The probability of a rare conjunction, by sequential importance sampling.

The conjunction is treated as additional evidence, so every sampled scenario satisfies it. The mean importance weight
estimates P(conjunction, evidence), which is then divided by an estimate of P(evidence).
"""

import numpy as np

from stratagem.agent.inference.engine import InferenceEngine
from stratagem.agent.inference.parameters.sampling import REPLICATE_COUNT, build_mean_sample
from stratagem.agent.inference.query import Query, get_terms
from stratagem.agent.inference.sampling.backward_sampling import sample_log_weights, select_evidence_schedule
from stratagem.agent.inference.statistics import OutputSummary
from stratagem.agent.inference.summary import SampleOutputs, summarize_outputs
from stratagem.agent.runtime import cost_model

_MAX_MULTIPLICATIONS = 1_000_000  # In one elimination pass.
_MAX_MULTIPLICATIONS_PER_VARIABLE = 200
_MAX_SAMPLE_COUNT = 4096
_WORDS_PER_SAMPLE = 2  # Their difference separates the sampling noise from the variance over the parameters.
_STDERR_INFLATION = 1.5  # Importance weights are right-skewed, so a low estimate comes with too small an error.


def estimate_rare_conjunction(
    engine: InferenceEngine, query: Query, seconds: float, rng: np.random.Generator
) -> OutputSummary | None:
    """Estimate the only output of `query`, a conjunction, on a graph that was pruned for one fixed plan.

    Returns:
        The summary for one plan and one output. None if `seconds` is too short, or if the conjunction has no terms.
    """
    variable_count = len(engine.graph.state_count)
    min_seconds = cost_model.estimate_backward_sampling_seconds(variable_count, 0) * REPLICATE_COUNT
    if not len(query.variable) or min_seconds > seconds:
        return None
    graph = engine.graph._replace(is_plan_independent=np.arange(variable_count) >= engine.graph.input_count)
    excluded_slots, _ = get_terms(graph, query, 0)
    schedule = select_evidence_schedule(
        graph,
        engine.pruned.model.node_count,
        min(_MAX_MULTIPLICATIONS, _MAX_MULTIPLICATIONS_PER_VARIABLE * variable_count),
        build_mean_sample(engine.pruned.distributions).probabilities,
        excluded_slots,
    )

    word_seconds = cost_model.estimate_backward_sampling_seconds(variable_count, schedule.multiplication_count)
    pass_count = 2 if engine.evidence_schedule else 1
    affordable_count = seconds / (_WORDS_PER_SAMPLE * word_seconds * pass_count)
    replicate_size = int(np.clip(affordable_count / REPLICATE_COUNT, 1, _MAX_SAMPLE_COUNT // REPLICATE_COUNT))
    sample_count = REPLICATE_COUNT * replicate_size
    samples = engine.sample_parameters(sample_count, REPLICATE_COUNT, rng)
    word_values = samples.probabilities.repeat(_WORDS_PER_SAMPLE, axis=1)

    log_evidence = np.zeros(sample_count)
    if engine.evidence_schedule:
        log_weights = sample_log_weights(engine.graph, engine.evidence_schedule, word_values, rng)
        log_evidence = np.logaddexp.reduce(log_weights.reshape(sample_count, -1), axis=1) - np.log(_WORDS_PER_SAMPLE)
    log_joint = sample_log_weights(graph, schedule, word_values, rng, excluded_slots).reshape(sample_count, -1)
    estimates = np.exp(log_joint - np.where(log_evidence > -np.inf, log_evidence, np.inf)[:, None])  # [sample, word]
    sampling_variance = estimates.var(axis=1, ddof=1) / _WORDS_PER_SAMPLE
    outputs = SampleOutputs(estimates.mean(axis=1)[None, None], log_evidence[None], sampling_variance[None, None])
    summary = summarize_outputs(outputs, samples)
    return summary if schedule.is_exact else summary._replace(stderr=summary.stderr * _STDERR_INFLATION)
