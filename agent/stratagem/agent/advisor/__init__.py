"""The advisor: discrete choice models that rank the candidates for a job and learn from the detailer's decisions.

A *case* is one choice set: a person or a job with its candidates. A *decision* is a case with the candidates that
were chosen, and the *detailer* is the human who chooses. `train`, `rank` and `assign` work on a `Scorer` without a
store. `LocalAdvisors` adds named advisors that store their rankings and retrain on feedback.
"""

from stratagem.agent.advisor.assignment import assign
from stratagem.agent.advisor.local_advisors import LocalAdvisors
from stratagem.agent.advisor.messages import Assignment, Feedback, Offers, Overview, Quotas, Ranking, Receipt, Version
from stratagem.agent.advisor.protocol import Advisors
from stratagem.agent.advisor.ranking import rank
from stratagem.agent.advisor.rules import Rules, Training, load_rules, parse_rules
from stratagem.agent.advisor.scorer import Scorer, load_scorer
from stratagem.agent.advisor.training.model_selection import train
from stratagem.agent.formats.tables.csv_reader import load_table
from stratagem.agent.formats.tables.table import Table

__all__ = [
    "Advisors",
    "Assignment",
    "Feedback",
    "LocalAdvisors",
    "Offers",
    "Overview",
    "Quotas",
    "Ranking",
    "Receipt",
    "Rules",
    "Scorer",
    "Table",
    "Training",
    "Version",
    "assign",
    "load_rules",
    "load_scorer",
    "load_table",
    "parse_rules",
    "rank",
    "train",
]
