"""Evaluates one plan with an adaptive sample size: geometric growth until a stopping rule or a time limit is met.

Each round uses fresh parameter samples. Gauss quadrature, where it fits, replaces the sampled moments by exact ones;
the samples then supply only the quantiles.
"""

from collections.abc import Callable

import numpy as np

from stratagem.agent.inference.engine import InferenceEngine
from stratagem.agent.inference.evaluator import Evaluator
from stratagem.agent.inference.fidelity import MAX_SAMPLE_COUNT, Fidelity
from stratagem.agent.inference.query import Query
from stratagem.agent.inference.statistics import OutputSummary
from stratagem.agent.requests import InferenceMethod
from stratagem.agent.runtime.arrays import States

_INITIAL_SAMPLE_COUNT = 128
_INITIAL_WEIGHTED_SAMPLE_COUNT = 2048  # If evidence weights the parameter samples.
_SAMPLE_COUNT_GROWTH = 4  # The factor from one round to the next.
_QUADRATURE_TIME_FRACTION = 0.5

type StoppingRule = Callable[[OutputSummary], bool]


def estimate_outputs(
    engine: InferenceEngine,
    query: Query,
    plan_matrix: States,
    method: InferenceMethod,
    seconds: float,
    stopping_rule: StoppingRule | None,
    rng: np.random.Generator,
) -> tuple[Evaluator, OutputSummary]:
    """Evaluate one plan on as many parameter samples as fit in `seconds`.

    If quadrature fits too, it supplies the means and, where it can, the standard deviations.

    Args:
        engine: The engine for the graph.
        query: The outputs.
        plan_matrix: [step, action] the plan.
        method: The inference method.
        seconds: The limit on the estimated time.
        stopping_rule: If given, the exact and factored methods start with few samples, and take more only until it
            returns True.
        rng: The random generator.

    Returns:
        The last evaluator, and its result.
    """
    plan_matrices = plan_matrix[None]
    max_fidelity = engine.find_max_fidelity(seconds, method, query, MAX_SAMPLE_COUNT)
    quadrature = _find_moment_quadrature(engine, max_fidelity, seconds * _QUADRATURE_TIME_FRACTION, query)
    exact_moments = None
    if quadrature:
        exact_moments = engine.build_evaluator(quadrature, rng)(query, plan_matrices)
        remaining_seconds = seconds - engine.estimate_total_seconds(quadrature, query, 1)
        max_fidelity = engine.find_max_fidelity(remaining_seconds, "exact", query, MAX_SAMPLE_COUNT)

    sample_count = max_fidelity.sample_count
    if stopping_rule and max_fidelity.method != "sampled":
        is_weighted = engine.pruned.has_nonconjugate_evidence
        sample_count = _INITIAL_WEIGHTED_SAMPLE_COUNT if is_weighted else _INITIAL_SAMPLE_COUNT
    while True:
        fidelity = max_fidelity._replace(sample_count=min(sample_count, max_fidelity.sample_count))
        evaluator = engine.build_evaluator(fidelity, rng)
        summary = evaluator(query, plan_matrices)
        if quadrature and exact_moments:
            summary = _replace_moments(summary, exact_moments, quadrature.moment_order)
        is_final = fidelity == max_fidelity or evaluator.parameter_samples.is_exhaustive
        if is_final or (stopping_rule and stopping_rule(summary)):
            return evaluator, summary
        sample_count *= _SAMPLE_COUNT_GROWTH


def _find_moment_quadrature(
    engine: InferenceEngine, fidelity: Fidelity, seconds: float, query: Query
) -> Fidelity | None:
    """Return the quadrature of the highest order that fits in `seconds`, if it would improve on `fidelity`."""
    if fidelity.method != "exact" or engine.can_enumerate_parameters:
        return None
    with_variances = engine.find_quadrature_within(seconds, moment_order=2, query=query)
    return with_variances or engine.find_quadrature_within(seconds, moment_order=1, query=query)


def _replace_moments(summary: OutputSummary, exact_moments: OutputSummary, moment_order: int) -> OutputSummary:
    """Return `summary` with the moments up to `moment_order` taken from `exact_moments`."""
    summary = summary._replace(
        mean=exact_moments.mean, stderr=exact_moments.stderr, is_possible=exact_moments.is_possible
    )
    if moment_order > 1:
        return summary._replace(std=exact_moments.std, raw_std=exact_moments.std)
    return summary
