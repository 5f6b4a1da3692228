"""The fixed costs of a decision, from which its stages are sized to fit the time limit."""

from stratagem.agent.inference.belief.belief import Belief
from stratagem.agent.runtime.cost_model import DecisionOverheads, estimate_overheads


def estimate_decision_overheads(belief: Belief) -> DecisionOverheads:
    """Return the cost model's fixed costs for a decision at the current step of `belief`."""
    model = belief.model
    return estimate_overheads(
        diagram_node_count=estimate_remaining_diagram_size(belief),
        predicate_count=len(model.objective.predicates),
        parameter_count=len(model.parameter_offsets),
        posterior_word_seconds=belief.history_engine.estimate_evidence_word_seconds(),
    )


def estimate_remaining_diagram_size(belief: Belief) -> float:
    """Return the approximate number of decision diagram nodes in the steps that are not completed."""
    model = belief.model
    return model.unrolled_diagram_size * (1 - belief.history.last_completed_step / model.horizon)
