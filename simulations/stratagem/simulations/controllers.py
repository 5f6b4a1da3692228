"""Controllers, which act in a simulated episode: a fixed plan, or a run of an agent."""

from typing import Protocol, override

from stratagem.agent import Agent, Contradiction, Decision, ImpossibleObservation, Mission, Report, Settings
from stratagem.agent.policy.file_format import PolicyFileArgument
from stratagem.agent.protocol import send_event
from stratagem.agent.requests import Line, PlanStepList, StepActions


class Controller(Protocol):
    """A policy with internal state, for one episode."""

    def select_action(self, step: int) -> StepActions:
        """Return the actions to take at `step`, given the reports so far."""

    def observe(self, report: Report) -> Report:
        """Process `report`, and return it in the form in which it was accepted, for the episode's log."""


class FixedPlanController(Controller):
    """Executes an open-loop plan, which has one entry for each step, and ignores all observations."""

    def __init__(self, steps: PlanStepList) -> None:
        self._steps = steps

    @override
    def select_action(self, step: int) -> StepActions:
        return self._steps[step - 1]

    @override
    def observe(self, report: Report) -> Report:
        return report


class ReplanningController(Controller):
    """Starts a run on `agent`, and follows its decisions. Without a `run_id`, `close` deletes the run.

    Attributes:
        decision: The current decision.
        previous_decision: The decision before it; at first the same one.
        decision_seconds: The computation time of each decision that had a step to decide.
    """

    def __init__(
        self,
        agent: Agent,
        mission: Mission,
        settings: Settings,
        run_id: str | None = None,
        policy_file: PolicyFileArgument = None,
    ) -> None:
        if policy_file is None:  # A user's own `Agent` may not have the parameter.
            run = agent.start_run(mission, settings, run_id)
        else:
            run = agent.start_run(mission, settings, run_id, policy_file=policy_file)
        self._agent = agent
        self._run_id = run.id
        self._is_temporary = not run_id
        self.decision = run.decision
        self.previous_decision = run.decision
        self.decision_seconds = [run.decision.seconds]

    @override
    def select_action(self, step: int) -> StepActions:
        return self.decision.act

    @override
    def observe(self, report: Report) -> Report:
        if self.decision.step is None:  # The agent's model has terminated, but the world has not.
            return report
        try:
            self.send_event(report)
        except ImpossibleObservation, Contradiction:
            # The world is the ground truth, even where the agent's model gives the report probability 0.
            report = report.model_copy(update={"override": True, "correct": True})
            self.send_event(report)
        return report

    def send_event(self, event: Line) -> Decision:
        """Send a report or an amendment to the run, and return its decision. A what-if event changes nothing."""
        decision = send_event(self._agent, self._run_id, event)
        if not event.what_if:
            self.previous_decision = self.decision
            self.decision = decision
            if decision.step is not None:
                self.decision_seconds.append(decision.seconds)
        return decision

    def close(self) -> None:
        """Delete the run, unless the caller has given it an id."""
        if self._is_temporary:
            self._agent.delete_run(self._run_id)
