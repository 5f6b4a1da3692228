"""A mission's network as a two-slice temporal Bayesian network, with cached families and schedules."""

from functools import cached_property, lru_cache

import numpy as np

from stratagem.agent.model.compiled_mission import CompiledMission
from stratagem.agent.runtime.arrays import Ints
from stratagem.agent.tabular.families import Family
from stratagem.agent.tabular.schedule import Operation, ScheduleRequest, build_schedule

# A column that is no variable. For a conjunctive objective, it is 1 once a goal has been missed.
MISSED_GOAL_COLUMN = -(2**60)

_CACHED_NETWORK_COUNT = 8
_CACHED_SCHEDULE_COUNT = 64


class StepNetwork:
    """The structure of the steps of one mission. Threads may share it.

    Attributes:
        model: The mission.
        diagrams: [step, node] the variable's diagram. An extra last row repeats that of the horizon.
        phases: [step] the first step with the same diagrams.
    """

    def __init__(self, model: CompiledMission) -> None:
        self.model = model
        diagrams = model.network.variable_diagrams.reshape(-1, model.node_count)
        self.diagrams: Ints = np.vstack((diagrams, diagrams[-1]))
        first_steps: dict[bytes, int] = {}
        self.phases = [first_steps.setdefault(row.tobytes(), step) for step, row in enumerate(self.diagrams)]
        self._families: dict[int, Family] = {}
        self._get_cached_schedule = lru_cache(_CACHED_SCHEDULE_COUNT)(self._build_schedule)

    def get_family(self, step: int, node: int) -> Family:
        """Return the distribution of `node` at `step`."""
        diagram = self.diagrams.item(step, node)
        if diagram not in self._families:
            self._families[diagram] = Family.from_diagram(self.model.network, diagram)
        return self._families[diagram]

    def get_column_family(self, step: int, column: int) -> Family:
        """Return the distribution of a `column` that is relative to `step`, and belongs to it or to the next step."""
        step_offset, node = divmod(column, self.model.node_count)
        return self.get_family(step + step_offset, node)

    def get_schedule(self, step: int, request: ScheduleRequest) -> list[Operation]:
        """Return the schedule for `request`, whose columns are relative to `step` and may reach into the next step."""
        return self._get_cached_schedule(self.phases[step], self.phases[step + 1], request)

    def get_state_count(self, column: int) -> int:
        """Return the number of states of a column."""
        if column == MISSED_GOAL_COLUMN:
            return 2
        return self.model.network.state_counts.item(column % self.model.node_count)

    def shift_column(self, column: int, step_count: int) -> int:
        """Return the column of the same node, `step_count` steps later."""
        return column if column == MISSED_GOAL_COLUMN else column + step_count * self.model.node_count

    @cached_property
    def interface_columns(self) -> tuple[int, ...]:
        """The columns of earlier steps that a step or a later one reads, and the missed goal's, in ascending order."""
        columns = {
            self.shift_column(parent, -step_count)
            for parents in self.model.lagged_parents
            for parent, lag in parents
            for step_count in range(1, lag + 1)
        }
        if self.model.objective.is_conjunctive:
            columns.add(MISSED_GOAL_COLUMN)
        return tuple(sorted(columns))

    @cached_property
    def outcome_counts(self) -> Ints:
        """[step, node] the most possible states that the variable has, given its parents."""
        network = self.model.network
        outcome_counts: Ints = np.maximum.reduceat(network.entry_counts, network.diagram_offsets[:-1])[self.diagrams]
        return outcome_counts

    def _build_schedule(self, step: int, next_step: int, request: ScheduleRequest) -> list[Operation]:
        def get_family(column: int) -> Family:
            is_next, node = divmod(column, self.model.node_count)
            return self.get_family(next_step if is_next else step, node)

        return build_schedule(request, get_family)


@lru_cache(maxsize=_CACHED_NETWORK_COUNT)
def get_step_network(model: CompiledMission) -> StepNetwork:
    """Return the step network of `model`."""
    return StepNetwork(model)
