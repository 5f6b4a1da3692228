"""The proto messages and the pydantic models have the same fields, and values survive the conversion."""

from typing import TypeAliasType, get_args

import pytest
from pydantic import BaseModel, Field

from stratagem import agent
from stratagem.agent import Mission, advisor
from stratagem.services.proto_conversion import (
    FROM_SET,
    KEYWORD_FLAGS,
    decode_message,
    encode_message,
    is_union,
    is_wrapper,
)
from stratagem.v1 import advisor_pb2, explain_pb2, mission_pb2, plan_pb2, planner_pb2, policy_pb2, runs_pb2
from tests.support.random_missions import generate_mission

ROOT_MODELS = [
    agent.Adjustments,
    agent.Answer,
    agent.ContingencyTable,
    agent.Explanation,
    agent.Inquiry,
    agent.Mission,
    agent.Plan,
    agent.Question,
    agent.Refusal,
    agent.Report,
    agent.Requirement,
    agent.Run,
    agent.RunExplanation,
    agent.Scope,
    agent.Settings,
    agent.Solution,
    agent.SolveProgress,
    agent.Update,
    advisor.Assignment,
    advisor.Feedback,
    advisor.Overview,
    advisor.Quotas,
    advisor.Ranking,
    advisor.Receipt,
    advisor.Rules,
]
# The models whose Python name differs from their message's.
MESSAGE_NAME_BY_MODEL_NAME = {
    "ActionInProgress": "UnderWay",
    "ParameterForecast": "Forecast",
    "AssociatedState": "Cause",
    "ChangeAlarm": "Surprise",
    "EventOccurrence": "Occurrence",
    "LookaheadSummary": "Lookahead",
    "PairedComparison": "Rival",
    "ParameterEstimate": "Estimate",
    "PlanChange": "Change",
    "PredicateAtStep": "Claim",
    "PredicateProbability": "Chance",
    "ProbabilityTrajectory": "Trajectory",
    "RequirementResult": "Verdict",
    "StaffCandidate": "Candidate",
    "SwitchingThreshold": "Switch",
}


def collect_models(annotations):
    """Return the pydantic models that the type `annotations` refer to, at any depth."""
    models = set()
    pending = list(annotations)
    while pending:
        annotation = pending.pop()
        pending += get_args(annotation)
        if isinstance(annotation, TypeAliasType):
            pending.append(annotation.__value__)
        elif isinstance(annotation, type) and issubclass(annotation, BaseModel) and annotation not in models:
            models.add(annotation)
            annotation.model_rebuild()
            pending += [field.annotation for field in annotation.model_fields.values()]
    return models


def test_every_message_has_the_fields_of_its_model():
    model_fields = {
        MESSAGE_NAME_BY_MODEL_NAME.get(model.__name__, model.__name__): {
            field.alias or name for name, field in model.model_fields.items()
        }
        for model in collect_models(ROOT_MODELS)
    }
    message_fields = {
        name: set(descriptor.fields_by_name) - {FROM_SET, *(KEYWORD_FLAGS if module is mission_pb2 else ())}
        for module in (advisor_pb2, explain_pb2, mission_pb2, plan_pb2, planner_pb2, policy_pb2, runs_pb2)
        for name, descriptor in module.DESCRIPTOR.message_types_by_name.items()
        if not (is_wrapper(descriptor) or is_union(descriptor) or name.endswith(("Request", "Response", "SparseEntry")))
    }
    assert message_fields == model_fields


@pytest.mark.parametrize("seed", range(60))
def test_mission_survives_a_round_trip(seed):
    mission = Mission.parse(generate_mission(seed))
    data = encode_message(planner_pb2.PlanRequest, mission=mission).SerializeToString()
    assert Mission.parse(decode_message(planner_pb2.PlanRequest.FromString(data).mission)) == mission


def test_renamed_field_is_an_error():
    class RenamedRefusal(BaseModel):
        code: str = "NOT_FOUND"
        text: str = "no run"

    with pytest.raises(TypeError, match=r"no field or alias for stratagem\.v1\.Refusal\.message"):
        encode_message(runs_pb2.DriveRunResponse, refusal=RenamedRefusal())


def test_alias_keeps_the_wire_name_of_a_renamed_field():
    class AliasedRefusal(BaseModel):
        code: str = "NOT_FOUND"
        text: str = Field(default="no run", alias="message")

    assert encode_message(runs_pb2.DriveRunResponse, refusal=AliasedRefusal()).refusal.message == "no run"


def test_unknown_keyword_is_an_error():
    with pytest.raises(TypeError, match="has no field 'id'"):
        encode_message(runs_pb2.GetRunRequest, id="a")


def test_value_without_a_union_branch_is_an_error():
    with pytest.raises(TypeError, match="no branch for Settings"):
        encode_message(runs_pb2.RefitMissionRequest, logs=[[agent.Settings()]])
