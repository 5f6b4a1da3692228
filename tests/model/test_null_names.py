"""Only a document's unquoted null means "absent". The strings "null" and "~" are names."""

import pytest

from stratagem.agent import parse_mission
from stratagem.agent.advisor import Feedback
from stratagem.agent.formats.yaml_document import YamlDocument


@pytest.mark.parametrize("name", ["null", "~"])
def test_python_string_is_name(name):
    feedback = Feedback(ranking_id="r", chosen=name, detailer=name)
    assert (feedback.chosen, feedback.detailer) == ([name], name)


@pytest.mark.parametrize("name", ["null", "~"])
def test_name_survives_json_round_trip(name):
    feedback = Feedback(ranking_id="r", chosen=name, detailer=name)
    assert Feedback.model_validate_json(feedback.model_dump_json()) == feedback


@pytest.mark.parametrize(
    ("scalar", "expected"), [("null", []), ("~", []), ("", []), ('"null"', ["null"]), ("'~'", ["~"])]
)
def test_only_unquoted_null_is_absent_in_document(scalar, expected):
    document = YamlDocument(f"ranking_id: r\nchosen: {scalar}\n", "feedback")
    assert Feedback.parse(document.value).chosen == expected


def test_unquoted_null_can_name_state(any_agent):
    mission = parse_mission("""
        horizon: 1
        budget: null
        actions: {wait: {}}
        events: {result: {states: [null, positive], p: {null: 0.25, positive: 0.75}}}
        goals: [{node: result, is: null}]
    """)
    assert any_agent.plan(mission).goals[0].p == pytest.approx(0.25)
