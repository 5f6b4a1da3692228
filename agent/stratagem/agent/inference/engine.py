"""The inference engine: selects a method and a sample size that fit a time limit, and builds the evaluator.

There are three methods, which all take a graph, a query, flat plans and parameter samples:

- `exact`: variable elimination (`exact.variable_elimination`), optionally tabulated for all plans at once;
- `sampled`: Monte Carlo simulation (`sampling.monte_carlo`);
- `factored`: mean-field propagation (`mean_field`).

The uncertain parameters are enumerated if they have few values, integrated by Gauss quadrature if that is small, and
sampled otherwise. All times are estimates of `runtime.cost_model`, so the choices do not depend on the clock.
"""

from dataclasses import replace
from functools import cached_property

import numpy as np

from stratagem.agent.errors import InvalidInput
from stratagem.agent.inference.evaluator import Evaluator, bind_exact_inference, bind_mean_field
from stratagem.agent.inference.exact.elimination_schedule import EliminationSchedule
from stratagem.agent.inference.exact.plan_value_table import PlanValueTable
from stratagem.agent.inference.exact.schedule_selection import build_full_schedule
from stratagem.agent.inference.exact.variable_elimination import choose_lane_count, estimate_exact_seconds
from stratagem.agent.inference.fidelity import (
    MAX_MONTE_CARLO_SAMPLE_COUNT,
    MEAN_SAMPLE_COUNT,
    MIN_SAMPLE_COUNT,
    Fidelity,
)
from stratagem.agent.inference.parameters.proposal import Proposal
from stratagem.agent.inference.parameters.quadrature import (
    build_quadrature,
    count_parameter_uses,
    count_quadrature_nodes,
)
from stratagem.agent.inference.parameters.sampling import (
    REPLICATE_COUNT,
    ParameterSamples,
    build_mean_sample,
    count_support_points,
    enumerate_support,
    sample_parameters,
)
from stratagem.agent.inference.parameters.tilting import TiltMixture
from stratagem.agent.inference.pruning import PrunedGraph
from stratagem.agent.inference.query import Query, count_sum_terms
from stratagem.agent.inference.sampling.backward_sampling import select_evidence_schedule
from stratagem.agent.inference.sampling.circuit_layout import (
    MAX_BOTTOM_UP_STATES,
    CircuitLayout,
    build_circuit_layout,
    count_node_operations,
)
from stratagem.agent.inference.sampling.monte_carlo import MAX_WORDS_PER_SAMPLE, MonteCarloEvaluator
from stratagem.agent.inference.sampling.plan_dependent_evidence import count_plan_dependent_evidence
from stratagem.agent.inference.sampling.simd import WORD_BITS
from stratagem.agent.inference.subgraph import extract_subgraph
from stratagem.agent.model.distributions import ParameterDistribution
from stratagem.agent.requests import InferenceMethod
from stratagem.agent.runtime import cost_model
from stratagem.agent.runtime.arrays import Ints, compute_offsets

_MAX_QUADRATURE_NODES = 2**16
_MAX_STORED_VALUES = 2**23  # Floats in the parameter samples, or in the outputs.
_MAX_EVIDENCE_MULTIPLICATIONS = 300_000  # In one elimination pass over the plan-independent evidence.

# Any shorter time limit counts as this, so that a small graph is always evaluated exactly.
_MIN_SECONDS = 0.004
_MIN_MONTE_CARLO_SECONDS = _MIN_SECONDS / 4
_ORDERING_TIME_FRACTION = 0.5  # Of a time limit: the most that finding an elimination order may take.


class InferenceEngine:
    """Builds evaluators for one pruned graph, and caches the schedules and the layout that they share.

    Attributes:
        pruned: The graph with its parameters' distributions.
        graph: The graph of `pruned`.
        proposal: The importance proposal for parameters that have nonconjugate evidence, if any.
        tilts: An importance proposal for the tails of the priors. A caller may set it to the result of `fit_tilts`.
    """

    def __init__(self, pruned: PrunedGraph, proposal: Proposal | None) -> None:
        self.pruned = pruned
        self.graph = pruned.graph
        self.proposal = proposal
        self.tilts: TiltMixture | None = None
        self._support_size = count_support_points(pruned.distributions)  # Infinite if they cannot be enumerated.
        self._restrictions: dict[bytes, tuple[InferenceEngine, Ints]] = {}

    def restrict_to_variables(self, variables: Ints) -> tuple[InferenceEngine, Ints]:
        """Return an engine for the subgraph that `variables` depend on, and each variable's index in that subgraph."""
        key = variables.tobytes()
        if key not in self._restrictions:
            subgraph, new_variable = extract_subgraph(self.graph, variables)
            self._restrictions[key] = InferenceEngine(replace(self.pruned, graph=subgraph), self.proposal), new_variable
        return self._restrictions[key]

    # Structures that are derived from the graph.

    @cached_property
    def schedule(self) -> EliminationSchedule | None:
        """The schedule for exact inference, or None if the graph is too wide."""
        return build_full_schedule(self.graph, self.pruned.model.node_count)

    @cached_property
    def evidence_schedule(self) -> EliminationSchedule | None:
        """The schedule for backward sampling, or None if there is no plan-independent evidence."""
        if not self.pruned.has_plan_independent_evidence:
            return None
        means = build_mean_sample(self.pruned.distributions).probabilities
        return select_evidence_schedule(self.graph, self.pruned.model.node_count, _MAX_EVIDENCE_MULTIPLICATIONS, means)

    @cached_property
    def plan_value_table(self) -> PlanValueTable | None:
        """The tabulation of all plans, or None if it would be too large."""
        return PlanValueTable.from_graph(self.graph)

    @cached_property
    def layout(self) -> CircuitLayout:
        """The layout of the circuit for Monte Carlo simulation."""
        return build_circuit_layout(self.graph)

    @cached_property
    def operation_count(self) -> int:
        """The approximate number of operations in that circuit."""
        graph = self.graph
        operation_counts = np.diff(graph.diagram_start) * (graph.state_count - 1)  # [variable]
        is_top_down = graph.state_count > MAX_BOTTOM_UP_STATES
        if is_top_down.any():
            top_down_counts = np.diff(compute_offsets(count_node_operations(graph))[graph.diagram_start])
            operation_counts[is_top_down] = top_down_counts[is_top_down]
        return int(operation_counts.sum())

    # Parameters.

    @property
    def can_enumerate_parameters(self) -> bool:
        """Whether the parameters are discrete, with few enough joint values to enumerate."""
        return self._support_size < np.inf

    @property
    def sampling_distributions(self) -> dict[int, ParameterDistribution]:
        """The distribution that each parameter is sampled from before any tilt, by the parameter's offset."""
        proposals = self.proposal.marginal_proposals if self.proposal else {}
        distributions = self.pruned.distributions
        return {offset: proposals.get(offset, distribution) for offset, distribution in distributions.items()}

    @cached_property
    def parameter_uses(self) -> dict[int, int]:
        """The degree of an output as a polynomial in each parameter, by the parameter's offset."""
        return count_parameter_uses(self.pruned)

    def sample_parameters(self, sample_count: int, replicate_count: int, rng: np.random.Generator) -> ParameterSamples:
        """Return weighted parameter samples in `replicate_count` independent Latin hypercubes."""
        distributions = self.pruned.distributions
        return sample_parameters(distributions, sample_count, replicate_count, self.proposal, rng, self.tilts)

    def _get_polynomial_degrees(self, moment_order: int) -> dict[int, int]:
        return {offset: moment_order * use_count for offset, use_count in self.parameter_uses.items()}

    def _count_storable_samples(self, query: Query, plan_count: int) -> int:
        """Return the number of parameter samples whose values and outputs fit in `_MAX_STORED_VALUES`."""
        values_per_sample = max(len(self.pruned.propagation.parameter_columns), len(query.constant) * plan_count, 1)
        return _MAX_STORED_VALUES // values_per_sample

    def _count_actual_samples(self, fidelity: Fidelity) -> int:
        """Return the number of parameter samples of an exact or factored evaluator."""
        if self.can_enumerate_parameters and fidelity.sample_count != MEAN_SAMPLE_COUNT and not fidelity.moment_order:
            return int(self._support_size)
        return fidelity.sample_count

    # Run times. These methods pass the graph's sizes to the cost model.

    def estimate_setup_seconds(self, fidelity: Fidelity) -> float:
        """Return the time to build an evaluator."""
        column_count = len(self.pruned.propagation.parameter_columns)
        seconds = cost_model.estimate_parameter_sampling_seconds(fidelity.sample_count, column_count)
        if fidelity.method == "sampled":
            seconds += cost_model.estimate_scenario_setup_seconds(
                fidelity.sample_count * fidelity.words_per_sample,
                len(self.graph.probability),
                self.operation_count,
                self.estimate_evidence_word_seconds(),
            )
        elif fidelity.method == "exact" and self.schedule:
            lane_count = choose_lane_count(self.schedule, fidelity.sample_count)
            seconds += cost_model.estimate_allocation_seconds(self.schedule.entry_start.item(-1) * lane_count)
        return seconds

    def estimate_plan_seconds(self, fidelity: Fidelity, query: Query) -> float:
        """Return the time to evaluate one plan; infinite for the exact method if the graph is too wide."""
        output_count = len(query.constant)
        if fidelity.method == "sampled":
            return cost_model.estimate_sampled_plan_seconds(
                self.operation_count,
                fidelity.sample_count * fidelity.words_per_sample,
                len(query.variable),
                output_count,
                count_plan_dependent_evidence(self.graph),
            )
        sample_count = self._count_actual_samples(fidelity)
        if fidelity.is_tabulated:
            return cost_model.estimate_output_seconds(sample_count, output_count)
        if fidelity.method == "factored":
            node_count = len(self.graph.tested_variable)
            return cost_model.estimate_factored_plan_seconds(node_count, sample_count, output_count)
        if self.schedule is None:
            return np.inf
        pass_seconds = estimate_exact_seconds(self.schedule, sample_count)
        return cost_model.estimate_exact_plan_seconds(pass_seconds, sample_count, output_count, query.conjunction_count)

    def estimate_tabulation_seconds(self, fidelity: Fidelity, query: Query) -> float:
        """Return the time to tabulate `query` for all plans; infinite if the table would be too large."""
        table = self.plan_value_table
        if table is None:
            return np.inf
        sample_count = self._count_actual_samples(fidelity)
        value_count = table.entry_count * sample_count * len(query.constant)
        if value_count > _MAX_STORED_VALUES:
            return np.inf
        pass_count = 1 + query.conjunction_count + count_sum_terms(query)
        pass_seconds = estimate_exact_seconds(table.schedule, sample_count)
        return cost_model.estimate_tabulation_seconds(pass_count, pass_seconds, value_count)

    def estimate_evidence_word_seconds(self) -> float:
        """Return the time of backward sampling for one word of scenarios; 0 without plan-independent evidence."""
        schedule = self.evidence_schedule
        if schedule is None:
            return 0.0
        return cost_model.estimate_backward_sampling_seconds(len(schedule.order), schedule.multiplication_count)

    def estimate_proposal_fit_seconds(self) -> float:
        """Return the time of one round of fitting an importance proposal."""
        pass_seconds = 0.0
        if self.evidence_schedule:
            pass_seconds = estimate_exact_seconds(self.evidence_schedule, cost_model.PROPOSAL_FIT_SAMPLE_COUNT)
        return cost_model.estimate_proposal_fit_seconds(pass_seconds, len(self.pruned.distributions))

    def estimate_min_evaluation_seconds(self, predicate_count: int) -> float:
        """Return the time of `evaluate_plan` at the lowest fidelity, for `predicate_count` goals and constraints."""
        setup_seconds = self.estimate_setup_seconds(Fidelity("sampled", MIN_SAMPLE_COUNT))
        distribution_count = len(self.pruned.distributions)
        return cost_model.estimate_min_evaluation_seconds(setup_seconds, predicate_count, distribution_count)

    def can_schedule_within(self, seconds: float) -> bool:
        """Return whether `seconds` is enough to search for an elimination order."""
        return cost_model.estimate_ordering_seconds(len(self.graph.state_count)) <= max(seconds, _MIN_SECONDS)

    def estimate_total_seconds(self, fidelity: Fidelity, query: Query, plan_count: int) -> float:
        """Return the time to build an evaluator and to evaluate `plan_count` plans with it."""
        return self.estimate_setup_seconds(fidelity) + plan_count * self.estimate_plan_seconds(fidelity, query)

    def _fits_within(self, seconds: float, fidelity: Fidelity, query: Query, plan_count: int) -> bool:
        min_seconds = _MIN_MONTE_CARLO_SECONDS if fidelity.method == "sampled" else _MIN_SECONDS
        return self.estimate_total_seconds(fidelity, query, plan_count) <= max(seconds, min_seconds)

    # Selection of a fidelity.

    def find_quadrature(
        self, moment_order: int, query: Query, max_count: float, plan_count: int = 1
    ) -> Fidelity | None:
        """Return an exact fidelity whose quadrature nodes integrate the priors without error.

        Args:
            moment_order: 1 for means, and 2 for standard deviations too.
            query: The outputs, which must fit in memory.
            max_count: The limit on the number of nodes.
            plan_count: The number of plans in one call of the evaluator.

        Returns:
            None if there is no such rule within the limits, or if enumeration is no larger. Evidence on a parameter
            makes an output a ratio of polynomials, whose second moment no rule gives.
        """
        if not moment_order or self._support_size == 1 or (self.proposal and self.proposal.copula):
            return None
        if moment_order > 1 and (self.pruned.has_nonconjugate_evidence or count_plan_dependent_evidence(self.graph)):
            return None
        node_count = count_quadrature_nodes(self.pruned.distributions, self._get_polynomial_degrees(moment_order))
        max_node_count = min(max_count, self._count_storable_samples(query, plan_count))
        if node_count >= self._support_size or node_count > max_node_count:
            return None
        return Fidelity("exact", int(node_count), replicate_count=1, moment_order=moment_order)

    def find_quadrature_within(
        self, seconds: float, moment_order: int, query: Query, plan_count: int = 1
    ) -> Fidelity | None:
        """Return the result of `find_quadrature` if it can evaluate `plan_count` plans in `seconds`, or else None."""
        fidelity = self.find_quadrature(moment_order, query, _MAX_QUADRATURE_NODES, plan_count)
        if fidelity and self._fits_within(seconds, fidelity, query, plan_count):
            return fidelity
        return None

    def find_max_fidelity(
        self, seconds: float, method: InferenceMethod, query: Query, max_sample_count: int, plan_count: int = 1
    ) -> Fidelity:
        """Return the largest sample sizes that can evaluate `plan_count` plans in `seconds`, or else the smallest.

        The method `auto` becomes `exact` if that fits at the smallest size, and otherwise `sampled`. The number of
        parameter samples is `max_sample_count` divided by a power of two.
        """
        if method == "auto":
            method = "exact" if self._can_infer_exactly(seconds, query, plan_count) else "sampled"
        if method == "sampled":
            fidelity = Fidelity(method, min(max_sample_count, MAX_MONTE_CARLO_SAMPLE_COUNT), MAX_WORDS_PER_SAMPLE)
        else:
            fidelity = Fidelity(method, max_sample_count)
        while fidelity.sample_count > max(MIN_SAMPLE_COUNT, self._count_storable_samples(query, plan_count)):
            fidelity = fidelity._replace(sample_count=fidelity.sample_count // 2)
        # The minimum protects the integration over parameters, and comparisons between plans.
        is_plain_estimate = method == "sampled" and self._support_size == 1 and plan_count == 1
        min_sample_count = REPLICATE_COUNT if is_plain_estimate else MIN_SAMPLE_COUNT
        while fidelity.is_reducible(min_sample_count) and not self._fits_within(seconds, fidelity, query, plan_count):
            fidelity = fidelity.halve_cost()
        return fidelity

    def _can_infer_exactly(self, seconds: float, query: Query, plan_count: int) -> bool:
        """Return whether variable elimination fits in `seconds` at the smallest sample size."""
        if not self.can_schedule_within(seconds * _ORDERING_TIME_FRACTION) or self.schedule is None:
            return False
        return self._fits_within(seconds, Fidelity("exact", MIN_SAMPLE_COUNT), query, plan_count)

    def choose_fidelity(
        self,
        seconds: float,
        method: InferenceMethod,
        query: Query,
        max_sample_count: int,
        plan_count: int,
        moment_order: int,
    ) -> Fidelity:
        """Return quadrature up to `moment_order` if it fits in `seconds`, and otherwise `find_max_fidelity`."""
        if method in ("auto", "exact") and self.can_schedule_within(seconds * _ORDERING_TIME_FRACTION):
            quadrature = self.find_quadrature_within(seconds, moment_order, query, plan_count)
            if quadrature:
                return quadrature
        return self.find_max_fidelity(seconds, method, query, max_sample_count, plan_count)

    # Construction of an evaluator.

    def build_evaluator(self, fidelity: Fidelity, rng: np.random.Generator) -> Evaluator:
        """Return an evaluator on fresh samples.

        Raises:
            InvalidInput: The method is `exact` and the graph is too wide.
        """
        samples = self._generate_samples(fidelity, rng)
        if fidelity.method != "sampled":
            return self.build_evaluator_for_samples(fidelity, samples)
        compute_outputs = MonteCarloEvaluator(
            self.graph, self.layout, self.evidence_schedule, samples.probabilities, fidelity.words_per_sample, rng
        )
        scenario_count = len(samples.log_weights) * fidelity.words_per_sample * WORD_BITS
        return Evaluator(fidelity.method, samples, scenario_count, compute_outputs)

    def _generate_samples(self, fidelity: Fidelity, rng: np.random.Generator) -> ParameterSamples:
        """Return the means, quadrature nodes, an enumeration or random samples, as `fidelity` and the priors allow."""
        distributions = self.pruned.distributions
        if fidelity.method == "sampled":
            if self._support_size * REPLICATE_COUNT <= fidelity.sample_count:
                return enumerate_support(distributions, fidelity.sample_count // int(self._support_size))
            return self.sample_parameters(fidelity.sample_count, fidelity.replicate_count, rng)
        if fidelity.sample_count == MEAN_SAMPLE_COUNT:
            return build_mean_sample(distributions)
        if fidelity.moment_order:
            nodes = build_quadrature(distributions, self._get_polynomial_degrees(fidelity.moment_order), np.inf)
            if nodes:
                return nodes
        if self.can_enumerate_parameters:
            return enumerate_support(distributions)
        return self.sample_parameters(fidelity.sample_count, fidelity.replicate_count, rng)

    def build_evaluator_for_samples(self, fidelity: Fidelity, samples: ParameterSamples) -> Evaluator:
        """Return an exact or factored evaluator on the given `samples`, whatever `fidelity.sample_count` is.

        Raises:
            InvalidInput: The method is `exact` and the graph is too wide.
        """
        if fidelity.is_tabulated and self.plan_value_table:
            compute_outputs = self.plan_value_table.bind_samples(samples.probabilities)
        elif fidelity.method == "factored":
            compute_outputs = bind_mean_field(self.graph, samples.probabilities)
        elif self.schedule:
            compute_outputs = bind_exact_inference(self.graph, self.schedule, samples.probabilities)
        else:
            message = "this mission is too wide for exact inference (its treewidth is too high); use auto or sampled"
            raise InvalidInput(message, ("method",))
        return Evaluator(fidelity.method, samples, 0, compute_outputs)
