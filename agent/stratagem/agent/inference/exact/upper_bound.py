"""Upper bounds on the outputs of every completion of a partial plan, for branch and bound.

The best plan maximizes over the actions outside the sum over the chance variables. Moving a maximum inside a sum can
only increase the result: the action then adapts to variables that a fixed plan cannot observe (an information
relaxation). The relaxed problem is one max-sum variable elimination for each event of the query.
"""

from collections.abc import Sequence

import numpy as np

from stratagem.agent.inference.engine import InferenceEngine
from stratagem.agent.inference.exact.decision_variables import (
    EventMixture,
    build_event_mixture,
    convert_inputs_to_variables,
)
from stratagem.agent.inference.exact.elimination_schedule import EliminationSchedule
from stratagem.agent.inference.exact.schedule_selection import build_staged_schedule
from stratagem.agent.inference.exact.variable_elimination import (
    choose_lane_count,
    estimate_exact_seconds,
    evaluate_exact,
)
from stratagem.agent.inference.graph import Graph, list_parents
from stratagem.agent.inference.parameters.sampling import ParameterSamples
from stratagem.agent.inference.query import Query, count_sum_terms
from stratagem.agent.inference.sampling.plan_dependent_evidence import count_plan_dependent_evidence
from stratagem.agent.inference.statistics import OutputSummary
from stratagem.agent.inference.summary import SampleOutputs, summarize_outputs
from stratagem.agent.runtime import cost_model
from stratagem.agent.runtime.arrays import UNKNOWN, Bools, Ints, States

_MAX_TERM_COUNT = 4000
_MAX_WORK_RATIO = 30  # A tighter bound is preferred up to this multiple of the cheapest one's multiplications.
_STAGES_PER_STEP = 3  # The effects of actions, the actions, and the exogenous variables.
_EMPTY_PLAN = np.empty((1, 0), np.int16)


class UpperBound:
    """Evaluates the max-sum relaxation for partial plans. Construct it with `build_upper_bound`.

    Args:
        plan_offsets: [decision variable] its index in a flat plan.
        graph: The graph with decision variables in place of the inputs.
        schedule: A schedule that maximizes over those.
        mixture: The outputs to bound.
    """

    def __init__(self, plan_offsets: Ints, graph: Graph, schedule: EliminationSchedule, mixture: EventMixture) -> None:
        self._graph = graph
        self._schedule = schedule
        self._mixture = mixture
        self._slot_variables = np.arange(len(graph.state_count)).repeat(graph.state_count)
        self._slot_states = np.arange(len(self._slot_variables)) - graph.slot_start[self._slot_variables]
        self._decision_slots = slice(graph.slot_start[len(plan_offsets)])
        self._slot_plan_offsets = plan_offsets[self._slot_variables[self._decision_slots]]

    def estimate_plan_seconds(self, sample_count: int) -> float:
        """Return the estimated time to bound one partial plan under `sample_count` parameter samples."""
        pass_count = len(self._mixture.is_excluded) + 1
        return pass_count * estimate_exact_seconds(self._schedule, sample_count)

    def __call__(self, partial_plans: States, samples: ParameterSamples) -> OutputSummary:
        """Return upper bounds on the outputs, for flat plans that hold UNKNOWN for each undecided action."""
        plan_count = len(partial_plans)
        sample_count = samples.probabilities.shape[1]
        query = self._build_event_query(partial_plans)
        lane_count = choose_lane_count(self._schedule, sample_count)
        event_bounds, log_evidence = evaluate_exact(
            self._graph, self._schedule, query, _EMPTY_PLAN, samples.probabilities, lane_count
        )
        values = self._mixture.coefficient @ event_bounds.reshape(plan_count, -1, sample_count)
        values += self._mixture.constant[:, None]
        return summarize_outputs(SampleOutputs(values, log_evidence.repeat(plan_count, axis=0)), samples)

    def _build_event_query(self, partial_plans: States) -> Query:
        """Return one conjunction for each plan and event, which also excludes the choices that the plan rejects."""
        choices = partial_plans[:, self._slot_plan_offsets]
        is_rejected = (choices != UNKNOWN) & (choices != self._slot_states[self._decision_slots])
        is_excluded = np.repeat(self._mixture.is_excluded[None], len(partial_plans), axis=0)
        is_excluded[:, :, self._decision_slots] = is_rejected[:, None]
        outputs, slots = np.nonzero(is_excluded.reshape(-1, len(self._slot_states)))
        output_count = len(partial_plans) * len(self._mixture.is_excluded)
        return Query(
            conjunction_count=output_count,
            constant=np.ones(output_count),
            term_start=outputs.searchsorted(np.arange(output_count + 1)),
            variable=self._slot_variables[slots],
            state=self._slot_states[slots],
            weight=np.ones(len(slots)),
        )


def build_upper_bound(
    engine: InferenceEngine, query: Query, negated_outputs: Sequence[int], max_seconds: float
) -> UpperBound | None:
    """Build a bound on the outputs of `query`, followed by the negatives of the sums `negated_outputs`.

    Returns:
        None if one bound would take more than `max_seconds`, if the graph has no input or is too wide, or if some
        evidence depends on the plan. In the last case an output is a ratio, which the relaxation does not bound.
    """
    graph = engine.graph
    if count_plan_dependent_evidence(graph) or not graph.input_count or len(query.variable) > _MAX_TERM_COUNT:
        return None
    if engine.schedule is None:
        return None
    event_count = count_sum_terms(query) + 1
    if cost_model.estimate_upper_bound_seconds(event_count, estimate_exact_seconds(engine.schedule, 1)) > max_seconds:
        return None

    decision_graph = convert_inputs_to_variables(graph)
    candidates = (build_staged_schedule(decision_graph, stages) for stages in _list_stage_assignments(engine))
    schedules = [schedule for schedule in candidates if schedule]
    if not schedules:
        return None
    max_multiplications = _MAX_WORK_RATIO * min(schedule.multiplication_count for schedule in schedules)
    tightest = next(schedule for schedule in schedules if schedule.multiplication_count <= max_multiplications)
    mixture = build_event_mixture(decision_graph, query, negated_outputs)
    return UpperBound(graph.plan_offset, decision_graph, tightest._replace(maximized_count=graph.input_count), mixture)


def _list_stage_assignments(engine: InferenceEngine) -> list[Ints]:
    """Return elimination stages [variable], from the tightest bound to the loosest.

    An action adapts to the variables that are eliminated after it. Under these assignments those are, in turn, none,
    the earlier steps, and also the exogenous variables of its own step.
    """
    graph = engine.graph
    model = engine.pruned.model
    is_input = np.arange(len(graph.state_count)) < graph.input_count
    actions_last = is_input.astype(np.int64)
    steps, _ = model.split_variable(graph.network_variable)
    by_step = _STAGES_PER_STEP * (model.horizon - steps) + actions_last
    exogenous_last = np.where(_find_input_descendants(graph), by_step, by_step + _STAGES_PER_STEP - 1)
    return [actions_last, by_step, exogenous_last]


def _find_input_descendants(graph: Graph) -> Bools:
    """Return whether each variable is an input or a descendant of one."""
    is_descendant = [True] * graph.input_count
    for parents in list_parents(graph)[graph.input_count :]:
        is_descendant.append(any(is_descendant[parent] for parent in parents))
    return np.array(is_descendant)
