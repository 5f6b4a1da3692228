"""The marginal query: posterior marginals of network variables under one plan.

A query has two stages, so that the caller can choose an inference method by the query's cost in between:

    query = build_marginal_query(engine.pruned, variables)
    fidelity = engine.find_max_fidelity(seconds, "auto", query.outputs, max_sample_count)
    marginals = compute_marginals(query, engine.build_evaluator(fidelity, rng), plan_matrix)

`estimate_marginals` replaces the last two lines where the sample count should adapt to the error.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from stratagem.agent.inference.adaptive_evaluation import StoppingRule, estimate_outputs
from stratagem.agent.inference.engine import InferenceEngine
from stratagem.agent.inference.evaluator import Evaluator
from stratagem.agent.inference.pruning import PrunedGraph
from stratagem.agent.inference.query import Query, append_sums, build_predicate_query
from stratagem.agent.inference.statistics import OutputSummary
from stratagem.agent.model.predicates import StatePredicate
from stratagem.agent.requests import InferenceMethod
from stratagem.agent.runtime.arrays import UNKNOWN, Floats, Ints, States, compute_offsets, to_int_array


class MarginalQuery(NamedTuple):
    """A request for the marginals of some variables, and for the probabilities of some predicates.

    Attributes:
        outputs: One output for each state of each variable, followed by one for each predicate.
        variables: The network variables, in the order of their outputs.
        output_offsets: [variable + 1] the first output of each variable, and then that of the predicates.
    """

    outputs: Query
    variables: Sequence[int]
    output_offsets: Ints


@dataclass(frozen=True)
class Marginals:
    """The result of a `MarginalQuery`.

    Attributes:
        query: The query.
        evaluator: The evaluator that answered it, with its method and its parameter samples.
        summary: The statistics of the query's outputs, for a single plan.
    """

    query: MarginalQuery
    evaluator: Evaluator
    summary: OutputSummary

    @property
    def is_possible(self) -> bool:
        """Whether the evidence has a positive probability under the plan. If not, the other results are undefined."""
        return bool(self.summary.is_possible[0])

    @cached_property
    def probabilities(self) -> dict[int, Floats]:
        """The marginal [state] of each network variable, in the order of the query."""
        return self._split_by_variable(self.summary.mean[0].clip(0, 1))

    @property
    def predicate_probabilities(self) -> Floats:
        """The probability [predicate] of each predicate of the query."""
        return self.summary.mean[0, self.query.output_offsets[-1] :].clip(0, 1)

    @property
    def standard_deviations(self) -> dict[int, Floats]:
        """For each variable, the standard deviation [state] of its marginal over the posterior of the parameters."""
        return self._split_by_variable(self.summary.std[0])

    @property
    def sample_weights(self) -> Floats:
        """The normalized posterior weight [sample] of each of the evaluator's parameter samples."""
        weights: Floats = self.summary.weights[0]
        return weights

    @property
    def is_sampled(self) -> bool:
        """Whether the hidden states were sampled, as opposed to summed out."""
        return self.evaluator.scenario_count > 0

    @property
    def max_stderr(self) -> float:
        """The largest standard error of any output."""
        return float(self.summary.stderr.max(initial=self._min_stderr))

    @property
    def stderr_by_variable(self) -> dict[int, float]:
        """The largest standard error in each variable's marginal."""
        errors = self._split_by_variable(self.summary.stderr[0])
        return {variable: float(error.max(initial=self._min_stderr)) for variable, error in errors.items()}

    @property
    def _min_stderr(self) -> float:
        """The weight of one scenario, which is the error for a state that no scenario contains."""
        return 1 / self.evaluator.scenario_count if self.is_sampled else 0.0

    def _split_by_variable(self, values: Floats) -> dict[int, Floats]:
        """Return the slice of `values` [output] that belongs to each variable."""
        offsets = self.query.output_offsets.tolist()
        variables = enumerate(self.query.variables)
        return {variable: values[offsets[index] : offsets[index + 1]] for index, variable in variables}


def build_marginal_query(
    pruned: PrunedGraph, variables: Sequence[int], predicates: Sequence[StatePredicate] = ()
) -> MarginalQuery:
    """Build the query for the marginals of `variables` and the probabilities of `predicates`.

    Args:
        pruned: A graph that was pruned for these variables and for those of the predicates.
        variables: Distinct network variables. One whose state is known gets a constant marginal.
        predicates: Further events, which may cover several states of a variable.
    """
    network_variables = to_int_array(variables)
    _, nodes = pruned.model.split_variable(network_variables)
    state_counts = pruned.model.network.state_counts[nodes]
    output_offsets = compute_offsets(state_counts)
    output_variables = network_variables.repeat(state_counts)
    output_states = np.arange(len(output_variables)) - output_offsets[:-1].repeat(state_counts)
    known_states = pruned.propagation.known_state[output_variables]
    is_hidden = known_states == UNKNOWN
    # The output for a state of a hidden variable has a single term. For a known variable it is a constant.
    outputs = Query(
        conjunction_count=0,
        constant=(known_states == output_states).astype(np.float64),
        term_start=compute_offsets(is_hidden.astype(np.int64)),
        variable=pruned.propagation.graph_index[output_variables[is_hidden]],
        state=output_states[is_hidden],
        weight=np.ones(np.count_nonzero(is_hidden)),
    )
    if predicates:
        indicators = [[(predicate, 1.0)] for predicate in predicates]
        outputs = append_sums(outputs, build_predicate_query(pruned, [], indicators))
    return MarginalQuery(outputs, variables, output_offsets)


def compute_marginals(query: MarginalQuery, evaluator: Evaluator, plan_matrix: States) -> Marginals:
    """Answer `query` under `plan_matrix` [step, action], with an evaluator for the graph that it was built on."""
    return Marginals(query, evaluator, evaluator(query.outputs, plan_matrix[None]))


def estimate_marginals(
    query: MarginalQuery,
    engine: InferenceEngine,
    plan_matrix: States,
    method: InferenceMethod,
    seconds: float,
    rng: np.random.Generator,
    stopping_rule: StoppingRule | None = None,
) -> Marginals:
    """Answer `query` with as many parameter samples as fit in `seconds`, or by quadrature where that fits.

    Args:
        query: The query, built on `engine.pruned`.
        engine: The engine that chooses and builds the evaluator.
        plan_matrix: [step, action] the plan.
        method: The inference method for the hidden states.
        seconds: A limit on the estimated time.
        rng: The source of parameter samples and scenarios.
        stopping_rule: Accepts a result with fewer samples.
    """
    evaluator, summary = estimate_outputs(engine, query.outputs, plan_matrix, method, seconds, stopping_rule, rng)
    return Marginals(query, evaluator, summary)
