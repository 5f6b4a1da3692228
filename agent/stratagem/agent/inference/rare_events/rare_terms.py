"""Monte Carlo evaluation with separate estimators for the terms that the sampled scenarios cannot resolve.

N scenarios seldom contain an outcome whose probability is below 1/N. That matters for a goal with a large weight, and
for a constraint with a tight bound. Such terms are split off into *parts*, and each part is evaluated on the subgraph
of its own ancestors: exactly if the treewidth allows. Otherwise the most precise of plain sampling, a Fréchet bound and
cross-entropy importance sampling gives the error. The mean-field value only places an estimate within that error,
because with a common cause it is wrong by orders of magnitude.

The *resolution* of an output is its range divided by N: the effect of an outcome that occurs in a single scenario.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from stratagem.agent.inference.engine import InferenceEngine
from stratagem.agent.inference.evaluator import Evaluator
from stratagem.agent.inference.fidelity import Fidelity
from stratagem.agent.inference.parameters.sampling import ParameterSamples
from stratagem.agent.inference.query import (
    Query,
    append_sums,
    build_sum_query,
    compute_output_ranges,
    find_term_outputs,
    group_query_terms,
    split_slots,
)
from stratagem.agent.inference.rare_events import cross_entropy
from stratagem.agent.inference.rare_events.deviations import Deviations, compute_deviations
from stratagem.agent.inference.rare_events.frechet_bounds import bound_marginals
from stratagem.agent.inference.sampling.plan_dependent_evidence import count_plan_dependent_evidence
from stratagem.agent.inference.statistics import OutputSummary, compute_relative_weights
from stratagem.agent.inference.summary import SampleOutputs, summarize_outputs
from stratagem.agent.runtime.arrays import UNKNOWN, Bools, Floats, Ints, States, compute_offsets
from stratagem.agent.runtime.cost_model import estimate_pruning_seconds

_MIN_HIT_COUNT = 20  # A term is resolved if its sampling variance is that of at least this many occurrences.
_MIN_CONSTRAINT_HIT_COUNT = 200  # Expected scenarios at a constraint's bound, below which its terms are split off.
_MAX_PART_COUNT = 8  # For the objective, and for the constraints. The terms of more nodes form a single part.
_BOUND_Z_SCORE = 3.0  # The distance to a rigorous bound counts as this many standard errors.
_ADEQUATE_RELATIVE_ERROR = 0.02  # Of the expected deviation. Importance sampling is not needed below this.
_SAMPLED_BOUND_INFLATION = 2.0  # For a Fréchet bound that is averaged over random parameter samples.
_EXTRACTION_TIME_FACTOR = 32  # The time to set up a part and sample again, as a multiple of that to prune the graph.
_MAX_BOUND_WORK = 2**21  # Parameter samples times diagram nodes, for one plan.


class RefinedEstimate(NamedTuple):
    """The result of a `RareTermEvaluator`.

    Attributes:
        summary: The statistics of the outputs. Its `stderr` includes `unobserved_error`.
        unobserved_error: [plan, output] the error that the variation between samples does not show.
        limits: [(lower, upper), plan, output] rigorous bounds on the constraints' probabilities; by default 0 and 1.
    """

    summary: OutputSummary
    unobserved_error: Floats
    limits: Floats


class _Part(NamedTuple):
    """Some terms of some outputs."""

    outputs: Ints  # In the original query.
    split_outputs: slice  # The outputs of the split query that hold the sums of these terms.
    engine: InferenceEngine  # For their subgraph.
    query: Query  # Their sums, on the subgraph.


class _PartEstimate(NamedTuple):
    """The refined sums of a part."""

    means: Floats  # [plan, output]
    errors: Floats  # [plan, output]
    limits: Floats  # [(lower, upper), plan, output]


class RareTermEvaluator:
    """Wraps an evaluator for one query.

    Args:
        engine: The engine that built `evaluator`.
        evaluator: It is refined only if it samples scenarios.
        query: The outputs.
        objective_output: The index of the objective among them.
        constraint_margins: For the output of each constraint, the distance of its bound from 0 or 1.
        seconds_per_plan: The limit on the estimated time to refine one plan.
        rng: The random generator for importance sampling.
        is_for_ranking: Whether to skip importance sampling for a constraint that a rigorous bound already decides.
        summand_outputs: The outputs that are summands of the objective, and are refined together with it.
        extraction_seconds: The limit on the estimated time to extract the subgraphs of the objective's parts. Terms
            that it leaves unrefined keep their resolution as an error.

    Attributes:
        evaluator: The wrapped evaluator.
        required_seconds: The least time in which importance sampling could refine one plan; 0 if no plan so far has
            needed it.
    """

    def __init__(
        self,
        engine: InferenceEngine,
        evaluator: Evaluator,
        query: Query,
        objective_output: int,
        constraint_margins: Mapping[int, float],
        seconds_per_plan: float,
        rng: np.random.Generator,
        is_for_ranking: bool = False,
        summand_outputs: Sequence[int] = (),
        extraction_seconds: float = np.inf,
    ) -> None:
        self.evaluator = evaluator
        self.required_seconds = 0.0
        self._engine = engine
        self._query = query
        self._objective_output = objective_output
        self._summand_outputs = summand_outputs
        self._decisive_margins = constraint_margins if is_for_ranking else {}
        self._seconds_per_plan = seconds_per_plan
        self._extraction_seconds = extraction_seconds
        self._rng = rng
        self._parts: list[_Part] = []
        self._split_query = query  # The query with weight 0 on the parts' terms, followed by the parts' sums.
        self._has_objective_parts = False
        if not evaluator.scenario_count:
            return
        self._term_outputs = find_term_outputs(query)
        _, self._term_nodes = engine.pruned.model.split_variable(engine.graph.network_variable[query.variable])
        tight_outputs = [
            output
            for output, margin in constraint_margins.items()
            if margin * evaluator.scenario_count < _MIN_CONSTRAINT_HIT_COUNT
        ]
        self._add_parts(np.isin(self._term_outputs, tight_outputs), _MAX_PART_COUNT)

    def __call__(self, plan_matrices: States) -> RefinedEstimate:
        """Evaluate `plan_matrices` [plan, step, action]."""
        plan_count = len(plan_matrices)
        limits = np.zeros((2, plan_count, len(self._query.constant)))
        limits[1] = 1
        if not self.evaluator.scenario_count:
            summary = self.evaluator(self._query, plan_matrices)
            return RefinedEstimate(summary, np.zeros_like(summary.stderr), limits)

        plans = plan_matrices.reshape(plan_count, plan_matrices[0].size)
        samples = self.evaluator.parameter_samples
        outputs = self.evaluator.compute_outputs(self._split_query, plans)
        summary = summarize_outputs(outputs, samples)
        if not self._has_objective_parts and self._split_objective(summary):
            outputs = self.evaluator.compute_outputs(self._split_query, plans)
            summary = summarize_outputs(outputs, samples)
        resolutions = compute_output_ranges(self._engine.graph, self._split_query) / self.evaluator.scenario_count
        errors = np.tile(resolutions, (plan_count, 1))
        if self._parts:
            outputs, errors = self._merge_parts(outputs, summary, errors, plans, limits)
            summary = summarize_outputs(outputs, samples)
        return RefinedEstimate(summary._replace(stderr=np.hypot(summary.stderr, errors)), errors, limits)

    def _split_objective(self, summary: OutputSummary) -> bool:
        """Add parts for the nodes whose weight in the objective is too large for the best plan's sampling variance.

        Returns:
            Whether there is such a node.
        """
        output = self._objective_output
        is_objective_term = self._term_outputs == output
        graph = self._engine.graph
        part_seconds = _EXTRACTION_TIME_FACTOR * estimate_pruning_seconds(max(len(graph.tested_variable), 1))
        if output < self._query.conjunction_count or not is_objective_term.any():
            return False
        if part_seconds > self._extraction_seconds:
            return False
        groups = group_query_terms(graph, self._query)
        _, group_nodes = self._engine.pruned.model.split_variable(graph.network_variable[groups.variables])
        node_weights = np.bincount(group_nodes, np.where(groups.outputs == output, groups.compute_ranges(), 0.0))
        best_stderr = summary.stderr[summary.mean[:, output].argmax(), output]
        is_heavy = node_weights > best_stderr * self.evaluator.scenario_count / _MIN_HIT_COUNT**0.5
        is_refined_term = is_objective_term | np.isin(self._term_outputs, self._summand_outputs)
        self._add_parts(
            is_refined_term & is_heavy[self._term_nodes], min(self._extraction_seconds / part_seconds, _MAX_PART_COUNT)
        )
        self._has_objective_parts = bool(is_heavy.any())
        return self._has_objective_parts

    def _add_parts(self, is_selected: Bools, max_part_count: float) -> None:
        """Move the terms with `is_selected` [term] into a part for each network node, or else into a single one."""
        nodes = np.unique(self._term_nodes[is_selected])
        if len(nodes) > max_part_count:
            self._add_part(np.flatnonzero(is_selected))
            return
        for node in nodes:
            self._add_part(np.flatnonzero(is_selected & (self._term_nodes == node)))

    def _add_part(self, terms: Ints) -> None:
        """Move `terms` into a new part, and give their sums outputs of their own in the split query."""
        query = self._query
        outputs, term_counts = np.unique(self._term_outputs[terms], return_counts=True)
        sums = build_sum_query(
            compute_offsets(term_counts), query.variable[terms], query.state[terms], query.weight[terms]
        )
        engine, new_variable = self._engine.restrict_to_variables(np.unique(sums.variable))
        first_output = len(self._split_query.constant)
        split_outputs = slice(first_output, first_output + len(outputs))
        self._parts.append(_Part(outputs, split_outputs, engine, sums._replace(variable=new_variable[sums.variable])))
        remaining_weights = self._split_query.weight.copy()
        remaining_weights[terms] = 0
        self._split_query = append_sums(self._split_query._replace(weight=remaining_weights), sums)

    def _merge_parts(
        self, split: SampleOutputs, summary: OutputSummary, resolutions: Floats, plans: States, limits: Floats
    ) -> tuple[SampleOutputs, Floats]:
        """Add the best available estimate of each part to its outputs, and tighten `limits` in place.

        `split`, `summary` and `resolutions` are those of the split query.

        Returns:
            The outputs of the original query, and their unobserved errors [plan, output].
        """
        assert split.sampling_variance is not None
        output_count = len(self._query.constant)
        values = split.values[:, :output_count].copy()
        sampling_variance = split.sampling_variance[:, :output_count].copy()
        unobserved_variance = resolutions[:, :output_count] ** 2
        for part in self._parts:
            exact_values = self._evaluate_exactly(part, plans)
            if exact_values is not None:
                values[:, part.outputs] += exact_values
                continue
            part_resolutions = resolutions[:, part.split_outputs]
            stderrs = summary.stderr[:, part.split_outputs]
            is_resolved = (stderrs > part_resolutions * _MIN_HIT_COUNT**0.5) & (split.weighting is None)
            means = summary.mean[:, part.split_outputs]
            errors = np.hypot(stderrs, part_resolutions)
            if not is_resolved.all():
                means, errors, limits[:, :, part.outputs] = self._refine_part(part, plans, means, errors)
            # Resolved terms keep their samples, which are paired between plans.
            keeps_samples = is_resolved[..., None]
            values[:, part.outputs] += np.where(keeps_samples, split.values[:, part.split_outputs], means[..., None])
            part_variance = split.sampling_variance[:, part.split_outputs]
            sampling_variance[:, part.outputs] += np.where(keeps_samples, part_variance, 0)
            unobserved_variance[:, part.outputs] += np.where(is_resolved, part_resolutions, errors) ** 2
        weighting = split.weighting
        if weighting:
            weighting = weighting._replace(output_ranges=weighting.output_ranges[:output_count])
        return SampleOutputs(values, split.log_evidence, sampling_variance, weighting), np.sqrt(unobserved_variance)

    def _get_part_samples(self, part: _Part) -> ParameterSamples:
        """Return the evaluator's parameter samples, or only one if the part depends on no parameter."""
        samples = self.evaluator.parameter_samples
        return samples if _has_parameters(part) else _take_first_sample(samples)

    def _evaluate_exactly(self, part: _Part, plans: States) -> Floats | None:
        """Return the part's sums [plan, output, sample or 1], or None if exact inference does not fit in the time."""
        samples = self._get_part_samples(part)
        # With a moment order, the cost is estimated for exactly this number of samples.
        fidelity = Fidelity("exact", len(samples.log_weights), moment_order=1)
        seconds = self._seconds_per_plan / len(self._parts)
        engine = part.engine
        if not engine.can_schedule_within(seconds) or engine.estimate_plan_seconds(fidelity, part.query) > seconds:
            return None
        return engine.build_evaluator_for_samples(fidelity, samples).compute_outputs(part.query, plans).values

    def _refine_part(self, part: _Part, plans: States, sampled_means: Floats, sampled_errors: Floats) -> _PartEstimate:
        """Improve the Monte Carlo estimates [plan, output] of a part's sums."""
        graph = part.engine.graph
        samples = self._get_part_samples(part)
        uses_all_samples = len(samples.log_weights) * len(graph.tested_variable) <= _MAX_BOUND_WORK
        if not uses_all_samples:
            samples = _take_first_sample(samples)
        mean_field = part.engine.build_evaluator_for_samples(Fidelity("factored", len(samples.log_weights)), samples)
        deviations = compute_deviations(graph, part.query, lambda query: mean_field(query, plans).mean)

        # From here on, an estimate is a sum minus its baseline.
        sampled = sampled_means - deviations.baselines
        approximate = deviations.sum_by_output(deviations.weights * deviations.probabilities)
        is_plausible = (abs(approximate) > abs(sampled)) & (abs(approximate - sampled) <= sampled_errors)
        estimates = np.where(is_plausible & uses_all_samples, approximate, sampled)
        errors = sampled_errors + abs(estimates - sampled)

        lower, upper = self._bound_deviations(part, plans, deviations, samples if uses_all_samples else None)
        estimates = estimates.clip(lower, upper)
        errors = np.minimum(errors, np.maximum(upper - estimates, estimates - lower) / _BOUND_Z_SCORE)

        decisive_margins = [self._decisive_margins.get(output, 0) for output in part.outputs.tolist()]
        is_undecided = np.maximum(upper, -lower) > decisive_margins
        is_imprecise = errors > _ADEQUATE_RELATIVE_ERROR * abs(estimates)
        for index in np.flatnonzero((is_imprecise & is_undecided).any(axis=1)).tolist():
            result = self._sample_deviations(part, plans[index], deviations, index)
            if result:
                weighted_estimates, weighted_errors = result
                is_better = weighted_errors < errors[index]
                estimates[index, is_better] = weighted_estimates[is_better]
                errors[index, is_better] = weighted_errors[is_better]
        return _PartEstimate(
            means=deviations.baselines + estimates.clip(lower, upper),
            errors=errors,
            limits=deviations.baselines + np.array([lower, upper]),
        )

    def _bound_deviations(
        self, part: _Part, plans: States, deviations: Deviations, samples: ParameterSamples | None
    ) -> tuple[Floats, Floats]:
        """Return lower and upper bounds [plan, output] on the sums minus their baselines.

        Without `samples`, or if evidence reweights the parameters, each uncertain entry is bounded by 1.
        """
        if samples is None or self._engine.pruned.has_nonconjugate_evidence:
            row_count = len(self.evaluator.parameter_samples.probabilities)
            samples = ParameterSamples(np.ones((row_count, 1)), np.zeros(1))
        weights = compute_relative_weights(samples.log_weights)
        bounds = bound_marginals(part.engine.graph, plans, samples.probabilities, weights / weights.sum())
        if count_plan_dependent_evidence(part.engine.graph):
            bounds[:] = 1
        elif len(weights) > 1 and not samples.is_exhaustive:
            bounds *= _SAMPLED_BOUND_INFLATION
        extremes = deviations.weights * bounds[:, deviations.slots]
        return deviations.sum_by_output(np.minimum(extremes, 0)), deviations.sum_by_output(np.maximum(extremes, 0))

    def _sample_deviations(
        self, part: _Part, plan: States, deviations: Deviations, plan_index: int
    ) -> tuple[Floats, Floats] | None:
        """Return one plan's sums minus their baselines [output], and their errors, by importance sampling.

        The result is None if there is too little time, or if the subgraph lacks evidence that bears on its parameters.
        """
        graph = part.engine.graph
        observed_count = np.count_nonzero(graph.observed_state != UNKNOWN)
        drops_evidence = observed_count < np.count_nonzero(self._engine.graph.observed_state != UNKNOWN)
        if drops_evidence and self._engine.pruned.has_nonconjugate_evidence and _has_parameters(part):
            return None
        required_seconds = cross_entropy.estimate_min_seconds(graph) * len(self._parts)
        self.required_seconds = max(self.required_seconds, required_seconds)
        if required_seconds > self._seconds_per_plan:
            return None
        part.engine.tilts = self._engine.tilts
        variables, states = split_slots(graph, deviations.slots)
        query = build_sum_query(deviations.entry_start, variables, states, deviations.weights[plan_index])
        seconds = self._seconds_per_plan / len(self._parts)
        return cross_entropy.estimate_rare_outputs(part.engine, query, plan, seconds, self._rng)


def _has_parameters(part: _Part) -> bool:
    return bool((part.engine.graph.parameter_row != UNKNOWN).any())


def _take_first_sample(samples: ParameterSamples) -> ParameterSamples:
    return ParameterSamples(np.ascontiguousarray(samples.probabilities[:, :1]), np.zeros(1), is_exhaustive=True)
