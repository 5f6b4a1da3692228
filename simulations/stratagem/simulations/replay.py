"""Replays a recorded log of run events to an agent, and compares its recommendations with the executed actions."""

import math
import time
from collections.abc import Callable, Iterable
from contextlib import closing

from stratagem.agent import Agent, Decision, InvalidInput, Line, Mission, Report, Settings, StratagemError
from stratagem.agent.model.action_set import ActionSet
from stratagem.agent.model.lowering.compiler import compile_mission
from stratagem.agent.policy.file_format import PolicyFileArgument
from stratagem.agent.requests import StepActions
from stratagem.agent.responses import ResponseModel
from stratagem.simulations.controllers import ReplanningController

_MIN_SPEED = 1e-6  # Steps per second.


class ActionDifference(ResponseModel):
    """A step at which the executed actions differ from the agent's recommendation.

    Attributes:
        step: The step.
        advised: The recommended actions.
        done: The executed actions.
    """

    step: int
    advised: StepActions
    done: StepActions


class Replay(ResponseModel):
    """The result of `replay`.

    Attributes:
        decisions: The first decision, then one for each event of the log.
        differences: The steps at which the agent would have acted differently.
    """

    decisions: list[Decision]
    differences: list[ActionDifference]


def replay(
    agent: Agent,
    mission: Mission,
    log: Iterable[tuple[str, Line]],
    settings: Settings | None = None,
    *,
    speed: float | None = None,
    run_id: str | None = None,
    on_decision: Callable[[Line | None, Decision, Decision], None] | None = None,
    policy_file: PolicyFileArgument = None,
) -> Replay:
    """Start a run of `mission` on `agent`, and send it the events of `log`.

    Args:
        agent: A local or remote agent.
        mission: The mission that the log belongs to.
        log: The reports and amendments, each preceded by its source (such as "file:line") for error messages.
        settings: The run's settings.
        speed: The greatest number of steps per second. By default there is no delay.
        run_id: An id under which the run is kept. By default it is deleted at the end.
        on_decision: Called with each event, the decision before it and the decision after it. The first call has no
            event, and the first decision twice.
        policy_file: A policy for the run to start from, as in `Agent.start_run`.

    Raises:
        InvalidInput: `speed` is out of range.
        StratagemError: The agent rejected an event. The error names the event's source.
    """
    if speed is not None and not _MIN_SPEED <= speed < math.inf:
        raise InvalidInput(f"must be finite and at least {_MIN_SPEED:f} steps per second, got {speed}", ("speed",))
    tracker = _DifferenceTracker(compile_mission(mission).actions)
    with closing(ReplanningController(agent, mission, settings or Settings(), run_id, policy_file)) as controller:
        decisions = [controller.decision]
        start_time = time.monotonic()
        if on_decision:
            on_decision(None, controller.decision, controller.decision)
        for source, event in log:
            previous_decision = controller.decision
            report = _get_current_report(event, previous_decision)
            if speed and report is not None and report.done is not None:
                time.sleep(max(start_time + report.step / speed - time.monotonic(), 0))
            try:
                decision = controller.send_event(event)
            except StratagemError as error:
                raise error.with_source(source) from None
            decisions.append(decision)
            if report is not None:
                tracker.add_report(report, previous_decision)
            if on_decision:
                on_decision(event, previous_decision, decision)
    return Replay(decisions=decisions, differences=tracker.differences)


def _get_current_report(event: Line, decision: Decision) -> Report | None:
    """Return `event` if it is a real report on the step of `decision`."""
    if isinstance(event, Report) and event.step == decision.step and not event.what_if:
        return event
    return None


class _DifferenceTracker:
    """Compares each executed action with the recommendation at the time when that action was first reported."""

    def __init__(self, actions: ActionSet) -> None:
        self._actions = actions
        self._started_states: StepActions = {}  # The states that the current step's reports have given.
        self.differences: list[ActionDifference] = []
        # For the actions of the current step that have been reported as started. None stands for the no-op.
        self._recommendation_at_start: dict[str, str | None] = {}

    def add_report(self, report: Report, previous_decision: Decision) -> None:
        """Record a report on the current step, given the decision before it."""
        started_actions = {name: previous_decision.act.get(name) for name in report.doing}
        self._recommendation_at_start = started_actions | self._recommendation_at_start
        self._started_states |= report.doing
        if report.done is None:
            return
        recommendations = previous_decision.act | self._recommendation_at_start
        recommended = {name: state for name, state in recommendations.items() if state}
        executed = self._normalize_actions(self._started_states | report.done, previous_decision)
        if executed != recommended:
            self.differences.append(ActionDifference(step=report.step, advised=recommended, done=executed))
        self._recommendation_at_start = {}
        self._started_states = {}

    def _normalize_actions(self, states: StepActions, decision: Decision) -> StepActions:
        """Return the reported `states` of the step of `decision` as a plan has them: only the starts and the aborts."""
        normalized = {}
        for name, state in sorted(states.items()):
            spec = self._actions.specs[self._actions.index_by_name[name]]
            choice = spec.parse_choice(state, ())
            if name in decision.under_way:
                is_command = spec.format_choice(choice) != decision.under_way[name].state
            else:
                is_command = spec.is_start(choice)
            if is_command:
                normalized[name] = spec.format_choice(choice)
        return normalized
