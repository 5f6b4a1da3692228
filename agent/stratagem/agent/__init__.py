"""The decision agent: missions, plans, runs and errors. It uses no network or database, and prints nothing."""

from stratagem.agent.errors import (
    AlreadyExists,
    Cancelled,
    Conflict,
    Contradiction,
    Exhausted,
    ImpossibleObservation,
    Infeasible,
    InvalidInput,
    NotFound,
    OutOfTurn,
    Overloaded,
    StratagemError,
    TooFewDecisions,
    Unauthenticated,
    Unavailable,
)
from stratagem.agent.explanation.messages import Explanation, Inquiry
from stratagem.agent.explanation.run_messages import RunExplanation
from stratagem.agent.formats.mission_io import load_mission, parse_mission
from stratagem.agent.formats.mission_source import Source
from stratagem.agent.lint import warnings_for
from stratagem.agent.local_agent import LocalAgent
from stratagem.agent.model.schema.mission import Mission
from stratagem.agent.policy.messages import Solution, SolveProgress
from stratagem.agent.protocol import Agent
from stratagem.agent.requests import (
    Adjustments,
    Amendment,
    Genetics,
    Line,
    Order,
    PlanSteps,
    Question,
    Report,
    Requirement,
    Scope,
    Settings,
)
from stratagem.agent.responses import Answer, ContingencyTable, Decision, Plan, Refusal, Run, Update, Value

__all__ = [
    "Adjustments",
    "Agent",
    "AlreadyExists",
    "Amendment",
    "Answer",
    "Cancelled",
    "Conflict",
    "ContingencyTable",
    "Contradiction",
    "Decision",
    "Exhausted",
    "Explanation",
    "Genetics",
    "ImpossibleObservation",
    "Infeasible",
    "Inquiry",
    "InvalidInput",
    "Line",
    "LocalAgent",
    "Mission",
    "NotFound",
    "Order",
    "OutOfTurn",
    "Overloaded",
    "Plan",
    "PlanSteps",
    "Question",
    "Refusal",
    "Report",
    "Requirement",
    "Run",
    "RunExplanation",
    "Scope",
    "Settings",
    "Solution",
    "SolveProgress",
    "Source",
    "StratagemError",
    "TooFewDecisions",
    "Unauthenticated",
    "Unavailable",
    "Update",
    "Value",
    "load_mission",
    "parse_mission",
    "warnings_for",
]
