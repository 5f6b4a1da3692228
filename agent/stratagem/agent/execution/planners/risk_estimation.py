"""Estimates the probabilities that chance constraints bound, for several plans on common random numbers."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from stratagem.agent.inference.belief.belief import Belief
from stratagem.agent.inference.fidelity import MAX_SAMPLE_COUNT
from stratagem.agent.inference.graph import OPEN
from stratagem.agent.inference.parameters.tilt_fitting import fit_tilts
from stratagem.agent.inference.query import build_predicate_query
from stratagem.agent.inference.rare_events.rare_terms import RareTermEvaluator
from stratagem.agent.inference.summary import summarize_replicates
from stratagem.agent.model.objective import Objective
from stratagem.agent.requests import InferenceMethod
from stratagem.agent.runtime.arrays import Floats, States

_MIN_RARE_EVENT_SECONDS = 0.008  # However short the time limit, since plain sampling cannot check a tight bound.
_PROPOSAL_FIT_TIME_FRACTION = 0.5  # Of an estimate's time, to fit the importance sampling proposal.
_OBJECTIVE_OUTPUT = 0  # It is an empty conjunction here.
_FIRST_CONSTRAINT_OUTPUT = 1


class RiskEstimate(NamedTuple):
    """The probabilities of the constrained predicates under several plans. All arrays are [plan, constraint].

    Attributes:
        probability: The probability that the predicate holds, given the observations.
        variance: The sampling variance of `probability`.
        difference: The probability minus that under the first plan; 0 if the evidence is impossible under either.
        difference_variance: The sampling variance of `difference`.
    """

    probability: Floats
    variance: Floats
    difference: Floats
    difference_variance: Floats


class RiskEstimator(NamedTuple):
    """The inference settings for the constrained predicates.

    Attributes:
        objective: Its chance constraints give the predicates, and their bounds give the precision that is needed.
        method: The inference method.
        seconds: The time for each call of `estimate_risks`.
        rng: The source of the samples.
    """

    objective: Objective
    method: InferenceMethod
    seconds: float
    rng: np.random.Generator

    def estimate_risks(self, belief: Belief, plans: Sequence[States]) -> RiskEstimate:
        """Evaluate `plans`, each a matrix [step, action], under `belief` on common random numbers."""
        predicates = [constraint.predicate for constraint in self.objective.constraints]
        plan_matrices = np.array(plans)
        common_entries = plan_matrices[0].copy()
        common_entries[(plan_matrices != common_entries).any(axis=0)] = OPEN
        engine = belief.build_engine(common_entries, [predicate.variable for predicate in predicates])
        query = build_predicate_query(engine.pruned, [[]], [[(predicate, 1.0)] for predicate in predicates])
        margins = self.objective.get_constraint_margins(first_output=_FIRST_CONSTRAINT_OUTPUT)

        fit_seconds = _PROPOSAL_FIT_TIME_FRACTION * self.seconds
        engine.tilts = fit_tilts(engine, query, list(margins), plan_matrices, fit_seconds, self.rng)
        fidelity = engine.choose_fidelity(
            self.seconds, self.method, query, MAX_SAMPLE_COUNT, len(plans), moment_order=1
        )
        evaluator = engine.build_evaluator(fidelity, self.rng)
        seconds_per_plan = max(self.seconds, _MIN_RARE_EVENT_SECONDS) / len(plans)
        evaluate_plans = RareTermEvaluator(
            engine, evaluator, query, _OBJECTIVE_OUTPUT, margins, seconds_per_plan, self.rng
        )
        estimate = evaluate_plans(plan_matrices)
        summary = estimate.summary
        unobserved_error = estimate.unobserved_error

        outputs = slice(_FIRST_CONSTRAINT_OUTPUT, None)
        probability = summary.mean[:, outputs].clip(0, 1)
        is_comparable = summary.is_possible & summary.is_possible[0]
        difference = np.where(is_comparable[:, None], probability - probability[0], 0.0)
        difference_variance = unobserved_error[:, outputs] ** 2 + unobserved_error[0, outputs] ** 2
        replicate_count = evaluator.parameter_samples.replicate_count
        if replicate_count > 1 and len(plans) > 1 and summary.stderr.any():
            replicate_means = summarize_replicates(summary, replicate_count).mean[:, outputs]
            replicate_means = replicate_means.reshape(len(plans), replicate_count, -1)
            difference_variance += (replicate_means - replicate_means[0]).var(axis=1, ddof=1) / replicate_count
        return RiskEstimate(probability, summary.stderr[:, outputs] ** 2, difference, difference_variance)
