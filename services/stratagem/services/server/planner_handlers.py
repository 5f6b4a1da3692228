"""The handlers of `PlannerService`. Each validates its request and calls the agent; planner.proto documents them."""

from collections.abc import Iterator
from typing import get_args

from stratagem.agent import Inquiry, Question, Requirement, Scope, Settings
from stratagem.agent.explanation.messages import Topic
from stratagem.agent.formats.networks.network_io import parse_network
from stratagem.services.proto_conversion import decode_message
from stratagem.services.server.handler import CallContext, CallStyle, Handler, PoolName, ResponseFields
from stratagem.services.server.request_parsing import parse_request_mission, parse_request_settings
from stratagem.v1 import planner_pb2

# The duration of a call, in multiples of the time limit in its settings.
_TIME_LIMITS_PER_CONTINGENCY_ROW = 1.1
_TIME_LIMITS_BEFORE_CONTINGENCY_ROWS = 1
_TIME_LIMITS_BEFORE_EXPLANATION_TOPICS = 2
_MIN_TIME_LIMIT_SECONDS = 1e-3


def _handle_plan(context: CallContext, request: planner_pb2.PlanRequest) -> ResponseFields:
    mission = parse_request_mission(request)
    settings = parse_request_settings(context, request)
    return {"plan": context.agent.plan(mission, settings, context.token)}


def _handle_stream_plans(context: CallContext, request: planner_pb2.StreamPlansRequest) -> Iterator[ResponseFields]:
    mission = parse_request_mission(request)
    settings = parse_request_settings(context, request)
    return ({"plan": plan} for plan in context.agent.stream_plans(mission, settings, context.token))


def _handle_evaluate(context: CallContext, request: planner_pb2.EvaluateRequest) -> ResponseFields:
    requirement = None
    if request.HasField("requirement"):
        requirement = Requirement.parse(decode_message(request.requirement), ("requirement",))
    mission = parse_request_mission(request)
    steps = [decode_message(step) for step in request.steps]
    settings = parse_request_settings(context, request)
    return {"plan": context.agent.evaluate(mission, steps, settings, requirement, context.token)}


def _handle_plan_contingencies(context: CallContext, request: planner_pb2.PlanContingenciesRequest) -> ResponseFields:
    mission = parse_request_mission(request)
    settings = parse_request_settings(context, request)
    scope = Scope.parse(decode_message(request.scope), ("scope",))
    time_limit_count = _TIME_LIMITS_PER_CONTINGENCY_ROW * scope.rows + _TIME_LIMITS_BEFORE_CONTINGENCY_ROWS
    settings = _fit_time_limit(context, settings, time_limit_count)
    return {"table": context.agent.contingencies(mission, settings, scope, context.token)}


def _handle_explain(context: CallContext, request: planner_pb2.ExplainRequest) -> ResponseFields:
    mission = parse_request_mission(request)
    inquiry = Inquiry.parse(decode_message(request.inquiry), ("inquiry",))
    settings = parse_request_settings(context, request)
    topic_count = len(inquiry.topics or get_args(Topic))
    settings = _fit_time_limit(context, settings, _TIME_LIMITS_BEFORE_EXPLANATION_TOPICS + topic_count)
    return {"explanation": context.agent.explain(mission, inquiry, settings, context.token)}


def _handle_query(context: CallContext, request: planner_pb2.QueryRequest) -> ResponseFields:
    network = parse_network(request.network)
    question = Question.parse(decode_message(request.question), ("question",))
    settings = parse_request_settings(context, request)
    return {"answer": context.agent.query(network, question, settings, context.token)}


def _fit_time_limit(context: CallContext, settings: Settings, time_limit_count: float) -> Settings:
    """Lower the time limit of a call that uses it `time_limit_count` times, so that the call meets its deadline."""
    seconds = max(context.token.available_seconds / time_limit_count, _MIN_TIME_LIMIT_SECONDS)
    budget = settings.start_budget()
    if budget.is_timed and seconds < budget.seconds:
        return settings.model_copy(update={"seconds": seconds})
    return settings


PLANNER_HANDLERS = {
    "Plan": Handler(_handle_plan, PoolName.PLANS),
    "StreamPlans": Handler(_handle_stream_plans, PoolName.PLANS, CallStyle.COMPUTED_STREAM),
    "Evaluate": Handler(_handle_evaluate, PoolName.PLANS),
    "PlanContingencies": Handler(_handle_plan_contingencies, PoolName.PLANS),
    "Explain": Handler(_handle_explain, PoolName.PLANS),
    "Query": Handler(_handle_query, PoolName.PLANS),
}
