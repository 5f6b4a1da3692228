"""Feeds reports to the belief filter: directly, which skips the far slower decisions, or through a run."""

from typing import NamedTuple

import numpy as np

from stratagem.agent import Report, Settings
from stratagem.agent.execution.events import apply_event
from stratagem.agent.inference.belief.belief import Belief
from stratagem.agent.inference.belief.checkpoint_policy import CheckpointPolicy
from stratagem.agent.inference.belief.filtering import WindowFilter
from stratagem.agent.inference.belief.history import History
from stratagem.agent.inference.belief.summary import BeliefSummary
from stratagem.agent.inference.plan_evaluation import EvaluationOptions, evaluate_plan
from stratagem.agent.model.lowering.compiler import compile_mission

MINIMAL_SEARCH = Settings(evaluations=20)
SUMMARY_TIME_FRACTION = 0.06  # As in a decision.


class FilterResult(NamedTuple):
    step: int
    belief: Belief
    summary: BeliefSummary

    def get_moments(self, name):
        """Return the posterior mean and standard deviation of the first label of the parameter `name`."""
        parameters = self.belief.model.parameters
        (moments,) = (moments for offset, moments in self.summary.moments.items() if parameters[offset].name == name)
        return moments.means[0], moments.stds[0]


def build_reports(observations):
    """Return reports that complete one step each, without actions, with the given `observed` mappings."""
    return [Report(step=step, observed=observed, done={}) for step, observed in enumerate(observations, 1)]


def iterate_beliefs(mission, reports, interval, seconds=1.0, summary_seconds=None, policy=None):
    """Yield a `FilterResult` after every `interval` steps, for a time limit of `seconds`."""
    model = compile_mission(mission)
    belief_filter = WindowFilter(model, 0, policy or CheckpointPolicy())
    history = History.create_initial(model)
    rng = np.random.default_rng(0)
    for report in reports:
        _, history = apply_event(model, history, report)
        if report.step % interval == 0:
            belief = belief_filter.update_belief(history, Settings(seconds=seconds).start_budget(), rng)
            history = belief.history
            summary = belief.compute_summary(summary_seconds or SUMMARY_TIME_FRACTION * seconds, rng)
            yield FilterResult(report.step, belief, summary)


def filter_reports(mission, reports, **options):
    """Return the `FilterResult` after all `reports`. The `options` are those of `iterate_beliefs`."""
    (result,) = iterate_beliefs(mission, reports, len(reports), **options)
    return result


def evaluate_idle_plan(belief, method="exact"):
    """Return the statistics of the plan that takes no further action."""
    options = EvaluationOptions(method, 0.05, is_detailed=False)
    plan_matrix = belief.history.executed_actions
    return evaluate_plan(belief, belief.model.objective, plan_matrix, options, np.random.default_rng(0))


class FilterRunDriver:
    """Starts a run on `agent`, and sends reports to it."""

    def __init__(self, agent, mission, settings=MINIMAL_SEARCH):
        self._agent = agent
        self.run_id = agent.start_run(mission, settings).id

    def send_report(self, step, **fields):
        """Return the decision after a report with the given fields."""
        return self._agent.observe(self.run_id, Report.parse({"step": step, **fields}))

    def send_reports(self, reports):
        """Return the decision after each of `reports`."""
        return [self._agent.observe(self.run_id, report) for report in reports]
