"""Exact inference for all plans at once: the inputs are never eliminated, so the root has one entry for each plan.

With few inputs this costs about as much as evaluating a few plans one by one.
"""

from collections.abc import Callable
from math import prod
from typing import Self

import numpy as np

from stratagem.agent.inference.exact.decision_variables import build_event_mixture, convert_inputs_to_variables
from stratagem.agent.inference.exact.elimination_schedule import EliminationSchedule
from stratagem.agent.inference.exact.schedule_selection import build_partial_schedule
from stratagem.agent.inference.exact.variable_elimination import compute_evidence_tables, compute_log_root
from stratagem.agent.inference.extended_range import convert_log_probabilities
from stratagem.agent.inference.graph import Graph
from stratagem.agent.inference.query import Query
from stratagem.agent.inference.summary import SampleOutputs
from stratagem.agent.runtime.arrays import Floats, Ints, States

_MAX_PLAN_COUNT = 2**20


class PlanValueTable:
    """Tabulates a query over all joint choices of a graph's inputs. Construct it with `from_graph`.

    Args:
        plan_offsets: [decision variable] its index in a flat plan.
        graph: The graph with decision variables in place of the inputs.
        schedule: A schedule that eliminates all other variables.

    Attributes:
        schedule: That schedule.
        entry_count: The number of joint choices of the inputs that the root depends on.
    """

    def __init__(self, plan_offsets: Ints, graph: Graph, schedule: EliminationSchedule) -> None:
        self.schedule = schedule
        self.entry_count = int(schedule.entry_start[schedule.root + 1] - schedule.entry_start[schedule.root])
        self._graph = graph
        scope = schedule.scope[schedule.root, : schedule.rank[schedule.root]]
        self._axis_plan_offsets = plan_offsets[scope]
        suffix_sizes = graph.state_count[scope][::-1].cumprod()[::-1]
        self._axis_strides = np.append(suffix_sizes, 1)[1:]

    @classmethod
    def from_graph(cls, graph: Graph) -> Self | None:
        """Return the table for `graph`, or None if it has too many plans or is too wide."""
        if prod(graph.state_count[: graph.input_count].tolist()) > _MAX_PLAN_COUNT:
            return None
        # `compute_evidence_tables` computes the families that are flagged as plan-independent.
        is_chance_variable = np.arange(len(graph.state_count)) >= graph.input_count
        decision_graph = convert_inputs_to_variables(graph)._replace(is_plan_independent=is_chance_variable)
        schedule = build_partial_schedule(decision_graph, graph.input_count)
        return cls(graph.plan_offset, decision_graph, schedule) if schedule else None

    def may_underflow(self, parameter_means: Floats) -> bool:
        """Return whether `parameter_means` [row, 1] need extended range, which is several times slower."""
        return len(compute_evidence_tables(self._graph, self.schedule, parameter_means).exponents) > 0

    def bind_samples(self, parameter_values: Floats) -> Callable[[Query, States], SampleOutputs]:
        """Return a function that evaluates a query for flat plans under `parameter_values` [row, sample].

        The function tabulates a query when it first receives it, and keeps the table of the latest one.
        """
        cached: tuple[Query, SampleOutputs] | None = None

        def look_up_plans(query: Query, plans: States) -> SampleOutputs:
            nonlocal cached
            if cached is None or cached[0] is not query:
                cached = query, self._tabulate_query(query, parameter_values)
            _, table = cached
            entries = plans[:, self._axis_plan_offsets] @ self._axis_strides
            return SampleOutputs(table.values[entries], table.log_evidence[entries])

        return look_up_plans

    def _tabulate_query(self, query: Query, parameter_values: Floats) -> SampleOutputs:
        """Return the outputs, with the root's entries along the plan axis."""
        mixture = build_event_mixture(self._graph, query)
        log_evidence = compute_log_root(self._graph, self.schedule, parameter_values)
        log_normalizer = np.where(log_evidence > -np.inf, log_evidence, 0)
        shape = self.entry_count, len(mixture.constant), parameter_values.shape[1]
        values = np.zeros(shape) + mixture.constant[:, None]
        for coefficients, is_excluded in zip(mixture.coefficient.T, mixture.is_excluded, strict=True):
            log_joint = compute_log_root(self._graph, self.schedule, parameter_values, np.flatnonzero(is_excluded))
            values += coefficients[:, None] * convert_log_probabilities(log_joint - log_normalizer)[:, None]
        return SampleOutputs(values, log_evidence)
