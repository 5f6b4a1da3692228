"""Chooses between exact and sampled inference for queries about a belief, with a preference for exact results.

Exact inference may exceed the time that a query was given by a constant factor.
"""

from stratagem.agent.inference.belief.history import History
from stratagem.agent.inference.engine import InferenceEngine
from stratagem.agent.inference.fidelity import Fidelity
from stratagem.agent.inference.parameters.component_quadrature import ExactPosterior, integrate_components
from stratagem.agent.inference.query import Query
from stratagem.agent.requests import InferenceMethod

EXACT_TIME_FACTOR = 4
_MIN_EXACT_SECONDS = 0.01  # Available for exact inference however short the time limit.
_MIN_EXACT_SAMPLE_COUNT = 64


def choose_inference_method(engine: InferenceEngine, history: History, query: Query, seconds: float) -> InferenceMethod:
    """Return "exact" if the checkpoint is exact and `query` does not take far longer than `seconds`, else "auto"."""
    exact_seconds = _extend_time_limit(seconds)
    if history.has_approximate_states or not engine.can_schedule_within(exact_seconds):
        return "auto"
    required_seconds = engine.estimate_total_seconds(Fidelity("exact", _MIN_EXACT_SAMPLE_COUNT), query, plan_count=1)
    return "exact" if required_seconds <= exact_seconds else "auto"


def try_quadrature(
    engine: InferenceEngine, history: History, variables: set[int], seconds: float
) -> ExactPosterior | None:
    """Return the exact posteriors of the hidden `variables` and of the parameters, by Gauss quadrature.

    Returns:
        None if the graph has no parameters, if their priors are correlated, or if it takes far longer than `seconds`.
    """
    if not engine.pruned.distributions or (engine.proposal and engine.proposal.copula):
        return None
    return integrate_components(engine, variables, history.executed_actions, _extend_time_limit(seconds))


def _extend_time_limit(seconds: float) -> float:
    return max(EXACT_TIME_FACTOR * seconds, _MIN_EXACT_SECONDS)
