"""The encodings and notations in which a mission can be written."""

import json

import pytest
import yaml

from stratagem.agent import load_mission, parse_mission
from stratagem.agent.model.lowering.compiler import compile_mission
from tests.support.environment import PROJECT_ROOT

SEAPORT_YAML = (PROJECT_ROOT / "simulations/missions/seaport.yaml").read_text()
COMPETITION_HORIZON = 40


def format_seaport_as_json(**options):
    return json.dumps(yaml.safe_load(SEAPORT_YAML), **options)


@pytest.mark.parametrize(
    "text",
    [
        SEAPORT_YAML.replace("\n", "\r\n").encode("utf-8-sig"),
        SEAPORT_YAML.encode("utf-16"),
        f"---\n{SEAPORT_YAML}\n\n---\n",
        SEAPORT_YAML + "budget:\nconstraints: null\n",
        SEAPORT_YAML.replace("stop_boats: {", "stop_boats: &once {").replace("{max_times: 1, at", "{<<: *once, at"),
        SEAPORT_YAML.replace("4..5", "[4, 5]"),
        SEAPORT_YAML + "objective: All\n",
        format_seaport_as_json(),
        format_seaport_as_json(indent="\t", sort_keys=True),
    ],
    ids=["windows", "utf-16", "dashes", "blank keys", "anchors", "listed steps", "capitals", "json", "json with tabs"],
)
def test_equivalent_documents_compile_to_same_model(text, seaport):
    assert compile_mission(parse_mission(text)) is compile_mission(seaport)


def test_scalars_are_literal_state_names(agent):
    mission = parse_mission("""
        events:
          dial: {states: [01, 1, no, beta], p: {01: 0.1, 1: 0.2, no: 0.3, beta: 0.4}}
          flag: {states: ["TRUE", "FALSE"], p: 0.9}
        effects:
          level: {states: [0, 1], initial: 1, parents: [prev.level], table: [0, 0.7]}
        goals: [{node: dial, is: 01}, {node: dial, is: [1, " No "]}, {node: flag, is: true}, {node: level, is: 1}]
    """)
    assert [goal.p for goal in agent.evaluate(mission, [{}]).goals] == pytest.approx([0.1, 0.5, 0.9, 0.7])


def test_json_surrogate_pairs_are_decoded():
    text = json.dumps({"events": {"🌧 rain": {"p": 0.5}}, "goals": [{"node": "🌧 rain", "is": True}]})
    assert list(parse_mission(text).events) == ["🌧 rain"]


@pytest.mark.parametrize("uses", ["{crews: {hard: 2, soft: 1}}", "{hard: {crews: 2}, soft: {crews: 1}}"])
def test_uses_accepts_both_nesting_orders(agent, uses):
    mission = parse_mission(f"""
        resources: {{crews: 1}}
        actions: {{push: {{states: [off, soft, hard], uses: {uses}}}}}
        effects: {{moved: {{parents: [push], table: [0, 0.5, 1]}}}}
        goals: [{{node: moved}}]
    """)
    assert agent.plan(mission).steps == [{"push": "soft"}]


@pytest.mark.slow
def test_idle_plan_of_competition_missions_has_published_value(agent, shared):
    index = json.loads((shared / "missions/ippc/index.json").read_text())
    for name, published in index.items():
        value = agent.evaluate(load_mission(shared / f"missions/ippc/{name}.yaml"), [{}] * COMPETITION_HORIZON).value
        tolerance = 4 * (value.stderr + published["idle_se"]) + 0.01
        assert value.mean + published["offset"] == pytest.approx(published["idle"], abs=tolerance), name
