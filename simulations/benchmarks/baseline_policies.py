"""Rules of thumb for the example missions, as baselines. Each has the same observations as the agent.

Each rule's default parameters are the best of its entry in `PARAMETER_GRIDS`, by the section `tuning` of `runs.py`.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from stratagem.agent import Mission, Report
from stratagem.agent.requests import StepActions
from stratagem.simulations.controllers import Controller
from stratagem.simulations.episodes import create_episode_world, run_episode


class _HeuristicPolicy:
    """Keeps the latest observation of each node, and the last step of each job that it has started."""

    def __init__(self, mission: Mission) -> None:
        self._mission = mission
        self._latest_states: dict[str, str] = {}
        self._end_step_by_job: dict[str, int] = {}

    def observe(self, report: Report) -> Report:
        """Record a report's observations, and return it unchanged."""
        self._latest_states |= report.observed
        return report

    def _is_true(self, node: str) -> bool:
        return self._latest_states.get(node) == "true"

    def _get_jobs_in_progress(self, step: int) -> set[str]:
        return {job for job, end_step in self._end_step_by_job.items() if end_step >= step}


class StormPolicy(_HeuristicPolicy):
    """Inspects the unlit lines, and repairs the inspected ones that are down, by the number of homes downstream.

    Args:
        mission: The example `storm`.
        duration_exponent: A line's priority is its homes downstream, divided by its days of repair to this power.
        min_home_days: A repair starts only if it can restore more days of power for one home than this.
        waits_for_feeder: Whether a repair waits until each known failure upstream is in repair.
    """

    _PATROL_COUNT = 3

    def __init__(
        self, mission: Mission, duration_exponent: int = 1, min_home_days: int = 150, waits_for_feeder: bool = True
    ) -> None:
        super().__init__(mission)
        self._lines = {member.name: member.attributes for member in mission.sets["line"]}
        self._min_home_days = min_home_days
        self._waits_for_feeder = waits_for_feeder
        self._inspected_lines: set[str] = set()
        self._ranked_lines = sorted(
            self._lines,
            key=lambda line: -self._count_downstream_homes(line) / self._get_days(line) ** duration_exponent,
        )

    def select_action(self, step: int) -> StepActions:
        """Return the repairs and inspections to start."""
        lines_in_repair = self._get_jobs_in_progress(step)
        for line in self._lines:
            if self._is_true(f"lit_{line}") or line in lines_in_repair:
                self._latest_states[f"down_{line}"] = "false"
        unlit_lines = [
            line
            for line in self._ranked_lines
            if not (self._is_true(f"lit_{line}") or line in lines_in_repair) and self._is_worth_repairing(line, step)
        ]
        down_lines = [line for line in unlit_lines if self._is_down(line)]
        free_crew_count = 0 if self._is_true("gale") else (2 if step < 4 else 3) - len(lines_in_repair)
        repairs = self._select_repairs(down_lines, free_crew_count)
        inspections = [line for line in unlit_lines if line not in self._inspected_lines][: self._PATROL_COUNT]
        self._end_step_by_job |= {line: step + self._get_days(line) - 1 for line in repairs}
        self._inspected_lines.update(inspections)
        return {f"repair_{line}": "true" for line in repairs} | {f"inspect_{line}": "true" for line in inspections}

    def _select_repairs(self, down_lines: list[str], crew_count: int) -> list[str]:
        """Return at most `crew_count` of `down_lines`, which are in descending order of priority."""
        repairs: list[str] = []
        for _ in range(crew_count):
            waiting_lines = [line for line in down_lines if line not in repairs]
            blocking_lines = set(waiting_lines) if self._waits_for_feeder else set()
            repairs += [
                line
                for line in waiting_lines
                if line in self._inspected_lines and blocking_lines.isdisjoint(self._list_upstream_lines(line))
            ][:1]
        return repairs

    def _get_days(self, line: str) -> int:
        return int(self._lines[line]["days"])

    def _list_upstream_lines(self, line: str) -> list[str]:
        feeder = self._lines[line]["feeder"]
        return [feeder, *self._list_upstream_lines(feeder)] if feeder else []

    def _count_downstream_homes(self, line: str) -> int:
        fed_lines = (other for other, attributes in self._lines.items() if attributes["feeder"] == line)
        return int(self._lines[line]["homes"]) + sum(map(self._count_downstream_homes, fed_lines))

    def _is_down(self, line: str) -> bool:
        """Return whether an unlit line was inspected as down, or must be down because its feeder is lit."""
        feeder = self._lines[line]["feeder"]
        is_fed = self._is_true(f"lit_{feeder}") if feeder else f"lit_{line}" in self._latest_states
        return self._is_true(f"down_{line}") or is_fed

    def _is_worth_repairing(self, line: str, step: int) -> bool:
        restored_days = self._mission.step_count - step - self._get_days(line) + 2
        return restored_days * self._count_downstream_homes(line) > self._min_home_days


class StagedRolloutPolicy(_HeuristicPolicy):
    """Promotes a release while errors are low. If they are not, it waits, or rolls back and patches.

    Args:
        mission: The example `rollout`.
        patches_first: Whether it patches before the first release.
        max_medium_count: It rolls back after high errors, or after more consecutive days of medium ones than this.
        last_rollback_step: After this step it never rolls back, and promotes unless errors are high.
        canary_step_count: The least number of days of the first release at the canary stage.
    """

    def __init__(
        self,
        mission: Mission,
        patches_first: bool = True,
        max_medium_count: int = 1,
        last_rollback_step: int = 3,
        canary_step_count: int = 1,
    ) -> None:
        super().__init__(mission)
        self._needs_patch = patches_first
        self._max_medium_count = max_medium_count
        self._last_rollback_step = last_rollback_step
        self._canary_step_count = canary_step_count
        self._consecutive_medium_count = 0

    def select_action(self, step: int) -> StepActions:
        """Return the one action to start, or none."""
        stage = self._latest_states.get("stage", "none")
        errors = self._latest_states.get("errors", "low")
        self._consecutive_medium_count = self._consecutive_medium_count + 1 if errors == "mid" else 0
        if self._get_jobs_in_progress(step):
            return {}
        if self._needs_patch:
            self._needs_patch = False
            self._end_step_by_job["patch"] = step + 1
            return {"patch": "true"}
        can_roll_back = step <= self._last_rollback_step
        if can_roll_back and (errors == "high" or self._consecutive_medium_count > self._max_medium_count):
            self._needs_patch = True
            return {"rollback": "true"}
        is_acceptable = errors == "low" or (errors == "mid" and not can_roll_back)
        is_canary_complete = stage != "canary" or step > self._canary_step_count
        return {"promote": "true"} if is_acceptable and is_canary_complete and stage != "all" else {}


class FleetPolicy(_HeuristicPolicy):
    """Repairs broken trucks, and services worn ones while enough stay on the road. Those that wear slowly come first.

    Args:
        mission: The example `fleet`.
        max_broken_count: It leaves this many broken trucks without a repair, which saves parts.
        min_spare_count: A service must leave this many trucks on the road beyond the contract's minimum.
        final_step_count: It starts nothing in this many last steps.
    """

    _BAY_COUNT = 3
    _MIN_OPERATING_COUNT = 16
    _PART_DELIVERIES = {1: 6, 5: 6, 10: 4}  # By step.
    _PARTS_PER_REPAIR = 2

    def __init__(
        self, mission: Mission, max_broken_count: int = 2, min_spare_count: int = 0, final_step_count: int = 2
    ) -> None:
        super().__init__(mission)
        trucks = sorted(mission.sets["truck"], key=lambda truck: float(truck.attributes["wear"]))
        self._trucks = [truck.name for truck in trucks]
        self._latest_states = {f"worn_{truck.name}": truck.attributes["worn"] for truck in trucks}
        self._max_broken_count = max_broken_count
        self._min_spare_count = min_spare_count
        self._final_step_count = final_step_count
        self._part_count = 0

    def select_action(self, step: int) -> StepActions:
        """Return the repairs and services to start."""
        if step + self._final_step_count > self._mission.step_count:
            return {}
        self._part_count += self._PART_DELIVERIES.get(step, 0)
        in_repair = self._get_jobs_in_progress(step)
        waiting = [truck for truck in self._trucks if self._is_true(f"broken_{truck}") and truck not in in_repair]
        free_bay_count = self._BAY_COUNT - len(in_repair)
        excess_count = max(len(waiting) - self._max_broken_count, 0)
        repairs = waiting[: min(excess_count, free_bay_count, self._part_count // self._PARTS_PER_REPAIR)]
        self._part_count -= self._PARTS_PER_REPAIR * len(repairs)
        self._end_step_by_job |= dict.fromkeys(repairs, step + 1)

        operating = [truck for truck in self._trucks if truck not in waiting and truck not in in_repair]
        spare_count = len(operating) - self._MIN_OPERATING_COUNT
        service_count = min(free_bay_count - len(repairs), self._part_count)
        if spare_count >= 0:  # Below the minimum, further services lose nothing.
            service_count = min(service_count, max(spare_count - self._min_spare_count, 0))
        services = [truck for truck in operating if self._is_true(f"worn_{truck}")][:service_count]
        self._part_count -= len(services)
        return {f"repair_{name}": "true" for name in repairs} | {f"service_{name}": "true" for name in services}


HEURISTIC_POLICIES: dict[str, Callable[..., Controller]] = {
    "storm": StormPolicy,
    "rollout": StagedRolloutPolicy,
    "fleet": FleetPolicy,
}
"""By example, its rule. It takes the mission, and optionally the parameters of `PARAMETER_GRIDS`."""

PARAMETER_GRIDS: dict[str, dict[str, Sequence[int]]] = {
    "storm": {"duration_exponent": (0, 1), "min_home_days": (150, 1500), "waits_for_feeder": (False, True)},
    "rollout": {
        "patches_first": (False, True),
        "max_medium_count": (0, 1),
        "last_rollback_step": (0, 3, 5),
        "canary_step_count": (1, 2),
    },
    "fleet": {"max_broken_count": (0, 1, 2, 3), "min_spare_count": (-1, 0), "final_step_count": (1, 2)},
}


class PlayedEpisode(NamedTuple):
    """An episode's `payoff`, and the `reports` that its controller received."""

    payoff: float
    reports: list[Report]


def play_episode(mission: Mission, controller: Controller, seed: int, index: int) -> PlayedEpisode:
    """Let `controller` act in the scenario that `simulate` uses for the same `seed` and episode."""
    world = create_episode_world(mission, seed, index)
    reports = list(run_episode(world, controller, mission))
    return PlayedEpisode(world.compute_payoff(), reports)


def simulate_payoff(mission: Mission, controller: Controller, seed: int, episode_index: int) -> float:
    """Return the controller's payoff in the scenario that `simulate` uses for the same seed and episode."""
    return play_episode(mission, controller, seed, episode_index).payoff
