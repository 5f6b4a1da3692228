"""Comparison of a run's decisions and of query answers with exact posteriors."""

from collections.abc import Callable
from dataclasses import dataclass, field

from stratagem.agent import Question, Report, Settings, parse_mission
from stratagem.agent.networks import parse_network
from tests.calibration.criteria import Estimate
from tests.calibration.plan_checks import PlanOracle


@dataclass(frozen=True)
class Posterior:
    """The exact posterior after some reports.

    Attributes:
        marginals: `{node: {state: probability}}` at the last completed step.
        parameter_means: `{parameter: posterior mean}`.
    """

    marginals: dict[str, dict[str, float]]
    plan_oracle: PlanOracle
    parameter_means: dict[str, float] = field(default_factory=dict)


def build_boolean_marginal(probability):
    return {"true": float(probability)}


def list_marginal_estimates(label, actual, expected, stderr, method):
    """Return one `Estimate` for each state in `expected`. Both arguments are `{node: {state: probability}}`."""
    return [
        Estimate(f"{label} P({node}={state})", actual[node].get(state, 0.0), probability, stderr, method == "exact")
        for node, marginal in expected.items()
        for state, probability in marginal.items()
    ]


@dataclass(frozen=True)
class RunCase:
    """A run whose reports all have a positive probability.

    Attributes:
        checked_counts: The numbers of reports after which the decision is checked.
        compute_posterior: Maps a prefix of `reports` to its `Posterior`.
        is_tractable: Exact filtering is cheap, so `belief_method` must be `exact`.
    """

    mission: dict
    settings: dict
    reports: list[dict]
    checked_counts: set[int]
    compute_posterior: Callable[[list[dict]], Posterior]
    is_tractable: bool = True

    def check_agent(self, agent, result):
        run = agent.start_run(parse_mission(self.mission), Settings(**self.settings))
        try:
            for report_count, report in enumerate(self.reports, 1):
                decision = agent.observe(run.id, Report.parse(report))
                if report_count in self.checked_counts:
                    posterior = self.compute_posterior(self.reports[:report_count])
                    self._check_decision(result, f"report {report_count}", decision, posterior)
        finally:
            agent.delete_run(run.id)

    def _check_decision(self, result, label, decision, posterior):
        method = decision.belief_method
        if self.is_tractable:
            result.require_exact_method(f"{label} belief_method", method)
        result.add_worst_estimate(
            list_marginal_estimates(label, decision.belief, posterior.marginals, decision.belief_stderr, method)
        )
        # A parameter's mean has no stated error, so it is checked only where the decision admits no error at all.
        if method == "exact" and decision.belief_stderr == 0:
            for name, mean in posterior.parameter_means.items():
                actual = decision.parameters[name].mean
                result.add_estimate(Estimate(f"{label} parameter {name}", actual, mean, 0.0, is_exact=True))
        posterior.plan_oracle.check_search_result(result, f"{label} plan", decision.plan)

    def get_inputs(self):
        return {"mission.json": self.mission, "settings.json": self.settings, "reports.jsonl": self.reports}


@dataclass(frozen=True)
class QueryCase:
    """A query of the nodes in `marginals`, whose evidence has a positive probability."""

    file_name: str
    network_text: str
    question: dict
    settings: dict
    marginals: dict[str, dict[str, float]]
    is_tractable: bool = True

    def check_agent(self, agent, result):
        question = Question(nodes=list(self.marginals), **self.question)
        answer = agent.query(parse_network(self.network_text), question, Settings(**self.settings))
        if self.is_tractable:
            result.require_exact_method("query method", answer.method)
        estimates = []
        for node, marginal in self.marginals.items():
            stderr = answer.stderr.get(node, 0.0)
            estimates += list_marginal_estimates("query", answer.marginals, {node: marginal}, stderr, answer.method)
        result.add_worst_estimate(estimates)

    def get_inputs(self):
        return {
            self.file_name: self.network_text,
            "settings.json": self.settings,
            "question.json": {"nodes": list(self.marginals), **self.question},
        }
