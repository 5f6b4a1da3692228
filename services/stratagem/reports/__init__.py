"""HTML reports of plans, policies, runs and advisor models. Each is a self-contained page without network requests."""

from stratagem.reports.advisors import advisor_report
from stratagem.reports.plans import plan_report
from stratagem.reports.policies import policy_report
from stratagem.reports.runs import run_report

__all__ = ["advisor_report", "plan_report", "policy_report", "run_report"]
