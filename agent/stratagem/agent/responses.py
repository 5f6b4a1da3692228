"""The results of the agent's operations.

Field names are also the names in JSON, in protobuf messages and in stored runs. A plan's *value* is its expected
objective for given parameters, so uncertain parameters make it a random variable.
"""

from collections.abc import Callable
from operator import not_

from pydantic import BaseModel, ConfigDict, Field

from stratagem.agent.errors import (
    Cancelled,
    Conflict,
    Exhausted,
    NotFound,
    Overloaded,
    StratagemError,
    Unauthenticated,
    Unavailable,
)
from stratagem.agent.requests import Amendment, Report


class ResponseModel(BaseModel):
    """The base class of all results: an immutable pydantic model."""

    model_config = ConfigDict(frozen=True, validate_by_name=True, serialize_by_alias=True, defer_build=True)


class Value(ResponseModel):
    """Statistics of a plan's value over the distribution of the uncertain parameters."""

    mean: float
    """The expected value."""
    std: float
    """The standard deviation that the uncertain parameters cause."""
    stderr: float
    """The standard error of `mean`; 0 if nothing was sampled."""
    snr: float | None = None
    """Taguchi's signal-to-noise ratio in dB, −10·log10((1 + 3·std²/mean²) / mean²); None unless `mean` is positive."""
    weighted_snr: float | None = None
    """The same ratio for each goal's probability, weighted; None if a goal has probability 0."""
    cvar: float | None = None
    """The conditional value at risk, if that is the criterion: the mean of the lower tail."""
    cvar_stderr: float | None = None
    """The standard error of `cvar`."""
    interval: list[float]
    """The 2.5% and 97.5% quantiles."""
    lower_bound: float
    """The 5% quantile."""
    normal_interval: list[float]
    """The two-sided 95% interval of a normal distribution with this `mean` and `std`."""
    normal_lower_bound: float
    """The 5% quantile of that normal distribution."""
    bias: float | None = None
    """With the factored method, `mean` minus the true expected value."""


class PredicateDescription(ResponseModel):
    """The predicate of a goal or a constraint: a node is in one of some states."""

    node: str
    """The node's name."""
    is_: list[str] = Field(alias="is")
    """The states that satisfy the predicate; `is` in JSON."""
    by: int | None = Field(None, exclude_if=not_)
    """If set, the predicate must hold at some step up to this one."""
    during: list[int] = Field(default_factory=list, exclude_if=not_)
    """If not empty, the predicate must hold at all of these steps."""


class PredicateAtStep(PredicateDescription):
    """A predicate with the step at which it is evaluated."""

    at: int
    """The step; with `by` or `during`, the last one."""


class PredicateProbability(PredicateAtStep):
    """The probability of a goal's or a constraint's predicate under a plan."""

    p: float
    """The probability, averaged over the uncertain parameters."""
    confidence: float | None = Field(None, exclude_if=lambda value: value is None)
    """For a constraint, the probability that its bounds hold, given the standard error of `p`."""


class ProbabilityTrajectory(PredicateDescription):
    """A goal's probability at each step up to its last; with `by` or `during`, that it has held so far."""

    mean: list[float]
    """The probability at each step, from step 1 on."""
    std: list[float]
    """Its standard deviation over the uncertain parameters."""


class RewardTrajectory(ResponseModel):
    """The sum of the mission's named rewards at each of a plan's steps, without the discount."""

    mean: list[float]
    """The expected reward at each step."""
    std: list[float]
    """Its standard deviation over the uncertain parameters."""


class JointOutcome(ResponseModel):
    """One entry of the joint distribution of the goals."""

    holds: list[bool]
    """Whether each of the plan's goals is met."""
    p: float
    """The probability of this combination."""


class RequirementResult(ResponseModel):
    """Whether a plan's value exceeds a required threshold."""

    level: float
    """The required threshold."""
    confidence: float
    """The required probability of exceeding it."""
    met: bool
    """Whether `share` is at least `confidence`."""
    share: float
    """The fraction of the parameter samples whose value exceeds `level`."""
    z: float | None = None
    """The z-score (mean − level) / std; None if std is 0."""
    z_needed: float
    """The z-score that meets the requirement if the value is normally distributed."""


class Plan(ResponseModel):
    """An open-loop plan, with its evaluation and the statistics of the search that found it."""

    steps: list[dict[str, str]]
    """For each step, the state of each action that is not idle."""
    first_step: int = Field(1, exclude_if=lambda step: step == 1)
    """The step of the first entry of `steps`: the current step in a decision of an ongoing run, and otherwise 1."""
    cost: float
    """The total cost of the actions, undiscounted. If `legal` or `terminal` can skip one, the expected cost paid."""
    value: Value
    """The value, from samples that are independent of those that selected the plan."""
    goals: list[PredicateProbability] = []
    """The probability of each goal."""
    rewards: dict[str, float] = Field(default_factory=dict, exclude_if=not_)
    """The expected discounted total of each of the mission's `rewards`, which is its share of `value.mean`."""
    rewards_stderr: dict[str, float] = Field(default_factory=dict, exclude_if=not_)
    """The standard error of each of `rewards` that has one."""
    truncation_bounds: list[float] = Field(default_factory=list, exclude_if=not_)
    """For an ongoing mission, a lower and an upper bound on the discounted value that `value` omits after `steps`."""
    constraints: list[PredicateProbability] = []
    """The probability that each chance constraint bounds."""
    over_time: list[ProbabilityTrajectory] = []
    """Each goal's probability over time. It is empty in decisions and in streamed improvements."""
    reward_over_time: RewardTrajectory | None = Field(None, exclude_if=lambda trajectory: trajectory is None)
    """The reward at each step. It is None without `rewards`, in decisions and in streamed improvements."""
    outcomes: list[JointOutcome] = []
    """The joint distribution of the goals, if there are at most six. It is empty wherever `over_time` is."""
    requirement: RequirementResult | None = None
    """The result of the `Requirement`, if one was given."""
    violated: list[str] = []
    """The field paths of the limits and constraints that the plan violates."""
    method: str
    """The inference method: "exact", "sampled", "factored", or "assumed-density" on an approximate belief."""
    optimal: bool = False
    """Whether no feasible plan scores higher by more than the tolerance plus four times `bound_stderr`."""
    bound: float | None = None
    """An upper bound on the score of every feasible plan under the mission's criterion, if one is known."""
    gap: float | None = None
    """`bound` minus this plan's score; 0 if it is optimal."""
    bound_stderr: float | None = None
    """The standard error of `bound` and `gap`."""
    evaluations: int = 0
    """The number of plans that were scored."""
    seconds: float = 0
    """The computation time."""
    alternatives: list[Plan] = []
    """The next best plans that differ materially, if `Settings.top` is above 1."""
    inert: list[str] = []
    """The irrelevant actions, which cannot change any goal, reward or constraint."""


class Answer(ResponseModel):
    """The result of a marginal query on a Bayesian network."""

    nodes: int
    """The number of nodes in the network, including decision and utility nodes."""
    marginals: dict[str, dict[str, float]] = {}
    """The posterior probability, by node and state."""
    method: str
    """The inference method: "exact", or "sampled" if any node was sampled."""
    stderr: dict[str, float] = {}
    """For each sampled node, the largest standard error among its states."""


class ParameterEstimate(ResponseModel):
    """The moments of a parameter's posterior distribution."""

    mean: float
    """The posterior mean."""
    std: float
    """The posterior standard deviation."""


class ActionInProgress(ResponseModel):
    """An action with a duration that started at a completed step and has not ended."""

    state: str
    """The state in which the action started."""
    started: int
    """Its first step."""
    ends: int
    """Its last step, which may be beyond the horizon."""


class LookaheadSummary(ResponseModel):
    """The result of the closed-loop lookahead for a decision."""

    method: str
    """The planner: "exact" or "approximate" (the belief tree or dynamic programming), "bounded" (dynamic programming
    whose bounds have not met), "decomposition", "value-function" or "rollouts"."""
    value: float | None = None
    """The expected value of the best policy found. None without time to estimate it, or with chance constraints."""
    value_kind: str = ""
    """Either "forecast", if the run can expect `value`, or "lower_bound", if it may do much better."""
    stderr: float = 0
    """The standard error of `value`."""
    gap: float | None = Field(None, exclude_if=lambda gap: gap is None)
    """The most by which an optimal policy's value exceeds `value`. None unless dynamic programming has bounded it."""
    overrules: bool = False
    """Whether the selected action differs from the first step of the best open-loop plan."""


class RiskBudget(PredicateAtStep):
    """The state of one chance constraint in a run, whose bounds apply to the whole run."""

    min: float
    """The lowest `p` with which the run satisfies the constraint."""
    max: float
    """The highest `p` with which the run satisfies the constraint: the remaining risk budget."""
    p: float
    """The predicate's probability under the current plan, given the observations."""
    allocated: float
    """The probability under the first plan, plus the change in `p` at each change of plan. The bounds apply to it."""
    stderr: float = 0
    """The standard error of `allocated`."""
    slack: float
    """The distance from `allocated` to the nearer of the mission's bounds; negative outside them."""
    occurred: bool = False
    """Whether the adverse outcome is now certain: `p` is 1 under a `max`, or 0 under a `min`."""


class PlanChange(ResponseModel):
    """One difference from the plan of the previous decision."""

    step: int
    """The step."""
    action: str
    """The action's name."""
    was: str | None = None
    """Its state in the previous plan; None if it was idle."""
    now: str | None = None
    """Its state in the new plan; None if it is idle."""


class ChangeAlarm(ResponseModel):
    """An alarm of the CUSUM change detector: a state was observed far more often than the model predicted."""

    node: str
    """The node's name."""
    state: str
    """The state."""
    since: int
    """The estimated first step of the change."""
    seen: int
    """The number of observations of the state since then."""
    expected: float
    """The predicted number."""


class StaffCandidate(ResponseModel):
    """A person who is eligible for one of an action's jobs."""

    person: str
    """The name on the roster."""
    job: str
    """The job."""
    probability: float
    """The advisor's probability that the operator chooses this person."""


class Decision(ResponseModel):
    """The action for a run's current step, with the plan and the belief behind it."""

    step: int | None = None
    """The current step, which is the first that is not completed; None once the run has ended."""
    act: dict[str, str] = {}
    """The state of each action to start now."""
    plan: Plan
    """The plan for all steps, with the completed ones as executed. Its value is conditional on all observations."""
    lookahead: LookaheadSummary | None = None
    """None under open-loop feedback, or if no future observation can affect `act`."""
    policy_source: str = Field("", exclude_if=not_)
    """In a run with a policy file: "saved" if `act` is that policy's or an improvement on it, and "online" if the
    policy does not cover this decision. Empty in other runs, and once the run has ended."""
    changes: list[PlanChange] = []
    """The differences from the previous decision's plan, from the current step on."""
    reason: str = ""
    """Why the plan changed or did not, as text for people."""
    belief: dict[str, dict[str, float]] = {}
    """The posterior probability at the last completed step, by node and state. A node with a `range` of more than 32
    states, or with more than 256 states, lists only its possible states, and at most the 2,048 most probable."""
    parameters: dict[str, ParameterEstimate] = {}
    """The posterior of each uncertain parameter."""
    belief_stderr: float = 0
    """The largest standard error in `belief`, including the estimated error of an approximate filter."""
    belief_method: str = ""
    """How `belief` was computed: "exact", "sampled" or "assumed-density". Empty if stored by release 0.1.0."""
    summed_up: int = 0
    """The last step that a checkpoint of the filter replaces; 0 without a checkpoint."""
    surprises: list[ChangeAlarm] = []
    """The active change alarms."""
    pruned: list[str] = []
    """The nodes that no longer affect the search."""
    awaiting: list[str] = []
    """The events that are observed before acting and not yet reported. Until they are, `act` is provisional."""
    lost_goals: list[PredicateAtStep] = []
    """The goals that the run has dropped as unreachable. The plan and its value are for the others."""
    unproved_lost_goals: list[PredicateAtStep] = []
    """Those of `lost_goals` that were dropped without a proof."""
    risk_budgets: list[RiskBudget] = []
    """The state of each of `plan.constraints`, in the same order."""
    under_way: dict[str, ActionInProgress] = {}
    """The actions that are in progress from an earlier step. `act` does not list them."""
    stock: dict[str, float] = {}
    """The amount of each consumable resource at the current step, including its delivery; negative if overdrawn."""
    staff: dict[str, list[str]] = {}
    """The people assigned to each staffed action of the current step."""
    candidates: dict[str, list[StaffCandidate]] = {}
    """The eligible people for each of those actions, by job and then by decreasing probability."""
    violated: list[str] = []
    """The field paths of the limits that were violated, and of the constraints that are exceeded or have occurred."""
    seconds: float
    """The computation time."""


class Run(ResponseModel):
    """The current state of a run."""

    id: str
    """The run's identifier."""
    mission: str
    """The mission's name."""
    sequence: int
    """The length of the run's log."""
    decision: Decision
    """The latest decision."""


class Update(ResponseModel):
    """A decision of a run, with the report or amendment that caused it. The first decision has neither."""

    sequence: int
    """The length of the run's log up to and including this decision."""
    report: Report | None = None
    """The report, if one caused the decision."""
    amendment: Amendment | None = None
    """The amendment, if one caused the decision."""
    decision: Decision
    """The decision."""


class EventOccurrence(ResponseModel):
    """An event that is in a state other than its first at some step."""

    node: str
    """The event's name."""
    state: str
    """The state."""
    at: int
    """The step."""


class Contingency(ResponseModel):
    """One combination of events, with the best plan for it."""

    events: list[EventOccurrence] = []
    """The events that occur. The others in the table's scope are in their first state."""
    p: float
    """The probability of the combination."""
    plan: Plan | None = None
    """The best plan if the combination is known in advance; None if no plan then satisfies the constraints."""
    usual_value: float | None = None
    """The expected value of the baseline plan given the combination."""


class ContingencyTable(ResponseModel):
    """The best plan for each of the most probable combinations of events."""

    usual: Plan
    """The baseline: the best plan without knowledge of the events."""
    rows: list[Contingency] = []
    """The combinations, by decreasing probability."""
    covered: float
    """The total probability of `rows`."""


class Refusal(ResponseModel):
    """The error response to one event in a stream. The event changed nothing."""

    code: str
    """The `code` of the error, such as "IMPOSSIBLE_OBSERVATION"."""
    message: str
    """The field, the offending value and the fix."""


def catch_rejection(submit_event: Callable[[], Decision]) -> Decision | Refusal:
    """Call `submit_event`, and return an error that the event's content caused as a `Refusal`.

    Errors that concern the run, the connection or the service propagate, since later events would meet them too.
    """
    try:
        return submit_event()
    except Cancelled, Conflict, Exhausted, NotFound, Overloaded, Unauthenticated, Unavailable:
        raise
    except StratagemError as error:
        return Refusal(code=error.code, message=str(error))
