"""Set placeholders expand like explicit loops, and errors refer to the source before expansion."""

import json
import random

import grpc
import pytest
import yaml
from pytest import approx

from stratagem.agent import InvalidInput, Mission, parse_mission
from stratagem.agent.model.lowering.compiler import compile_mission
from stratagem.v1 import mission_pb2, planner_pb2, planner_pb2_grpc
from tests.support.mission_texts import GRID_MISSION

PROTO_MEMBERS = [
    {"name": "a", "attributes": {"homes": 900, "risk": 0.5}},
    {"name": "b", "attributes": {"homes": 7, "risk": 1}},
]
PROTO_MISSION = mission_pb2.Mission(
    sets={"line": {"values": PROTO_MEMBERS}},
    events={"up_<line>": {"p": {"name": "<line.risk>"}}},
    goals=[{"node": "up_<line>", "from_set": {"weight": "<line.homes>"}}],
    objective="sum",
)


def generate_lines(seed):
    """Return random members for the set `line` of `GRID_MISSION`."""
    rng = random.Random(seed)
    lines = {}
    for name in rng.sample(["a", "b", "z", "01", "7", "north gate"], rng.randint(1, 5)):
        lines[name] = {
            "homes": rng.randint(1, 900),
            "feeders": rng.sample(list(lines), rng.randint(0, len(lines))),
            "days": rng.randint(1, 3),
            "risk": rng.choice([rng.random(), {"beta": [1, 3]}, {"by_step": [0.1, 0.4]}]),
            "shifts": rng.choice([1, "2..3", [1, 3]]),
        }
    return lines


def parse_grid_variants(lines):
    """Return `GRID_MISSION` over `lines`, parsed from JSON text, from a dictionary and by the constructor."""
    data = yaml.safe_load(GRID_MISSION) | {"sets": {"line": lines}}
    return [parse_mission(json.dumps(data)), parse_mission(data), Mission(**data)]


def build_grid_with_loops(lines):
    """Return `GRID_MISSION` over `lines` without sets."""
    actions = {}
    effects = {}
    outage_rules = []
    goals = []
    for name, line in lines.items():
        actions[f"fix_{name}"] = {
            "duration": line["days"],
            "at": line["shifts"],
            "uses": {"crews": 1},
            "after": [f"fix_{feeder}" for feeder in line["feeders"]],
        }
        condition = {f"finished.fix_{name}": True} | {f"up_{feeder}": True for feeder in line["feeders"]}
        effects[f"up_{name}"] = {"rules": [{"if": condition, "p": line["risk"]}, {"keep": True}]}
        outage_rules.append({"if": {f"up_{name}": False}, "p": line["risk"]})
        goals.append({"node": f"up_{name}", "weight": line["homes"]})
    count_rule = {"if": {"at_least": 2, "of": [f"prev.up_{name}" for name in lines]}, "is": True}
    effects["whole"] = {"rules": [*outage_rules, count_rule, {"is": False}]}
    return {
        "horizon": 3,
        "resources": {"crews": 1},
        "actions": actions,
        "effects": effects,
        "objective": "sum",
        "goals": [*goals, {"node": "whole"}],
    }


@pytest.fixture
def planner_stub(address):
    with grpc.insecure_channel(address) as channel:
        yield planner_pb2_grpc.PlannerServiceStub(channel)


@pytest.mark.parametrize("seed", range(20))
def test_expansion_equals_explicit_loops(seed):
    lines = generate_lines(seed)
    expected = compile_mission(Mission.parse(build_grid_with_loops(lines)))
    for mission in parse_grid_variants(lines):
        assert compile_mission(mission) is expected


@pytest.mark.parametrize("seed", range(20))
def test_parsed_mission_keeps_member_order(seed):
    lines = generate_lines(seed)
    for mission in parse_grid_variants(lines):
        assert [member.name for member in mission.sets["line"]] == list(lines)


def test_two_sets_in_one_key_give_cartesian_product():
    mission = parse_mission("""
        sets: {van: 1..2, town: [x, y]}
        actions: {go_<van>_<town>: {}}
        effects: {served_<town>: {noisy_or: {causes: {go_<van>_<town>: 0.5}}}}
        goals: [{node: served_<town>}]
    """)
    assert list(mission.actions) == ["go_1_x", "go_1_y", "go_2_x", "go_2_y"]
    assert mission.effects["served_y"].noisy_or.causes == {"go_1_y": 0.5, "go_2_y": 0.5}


def test_brackets_without_set_name_stay_literal():
    mission = parse_mission("{name: <line>, sets: {line: [a]}, events: {<b>x</b>: {p: 1}}, goals: [{node: <b>x</b>}]}")
    assert (mission.name, list(mission.events)) == ("<line>", ["<b>x</b>"])


def test_sets_expand_in_protobuf_mission(planner_stub):
    assert planner_stub.Plan(planner_pb2.PlanRequest(mission=PROTO_MISSION)).plan.value.mean == approx(457)


def test_protobuf_override_changes_set_attribute(planner_stub):
    request = planner_pb2.PlanRequest(mission=PROTO_MISSION, adjustments={"set": {"sets.line.a.risk": "0.1"}})
    assert planner_stub.Plan(request).plan.value.mean == approx(97)


def test_client_and_local_agent_agree_on_mission_with_sets(agent, client):
    assert client.plan(parse_mission(GRID_MISSION)).value == agent.plan(parse_mission(GRID_MISSION)).value


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("fix_<line>: {", "fix_<lin>: {", r"9: actions.fix_<lin>: no set 'lin'; did you mean 'line'\?"),
        (
            "<line.days>",
            "<line.day>",
            r"9: actions.fix_<line>.duration: line a has no attribute 'day'; did you mean 'days'",
        ),
        ("days: 2", "days: soon", "9: actions.fix_<line>.duration: for line b: expected an integer"),
        ("shifts: 2..3", "shifts: 2..4", "9: actions.fix_<line>.at: for line b: step 4 is past the horizon"),
        (
            "[fix_<line.feeders>]",
            "fix_<line.feeders>",
            r"9: .*after: <line.feeders> is not one name for line a; .*write \[",
        ),
        ("[a, b], days", "[a, d], days", "9: actions.fix_<line>.after: for line c: no action 'fix_d'"),
        (
            "{crews: 1}\na",
            "{crews: <line.days>}\na",
            "7: resources.crews: no enclosing entry is repeated for each line",
        ),
        (
            "  whole:",
            "  up_b: {table: [1]}\n  whole:",
            "15: effects.up_b: 'up_b' is given twice once the sets are expanded",
        ),
        ("{is: false}", "{is: flase}", r"19: effects.whole.rules\[2\].is: whole has no state 'flase'"),
        (
            "[prev.up_<line>]",
            "[prev.on_<line>]",
            r"18: effects.whole.rules\[1\].if.of\[0\]: for line a: no parent 'prev.on_a'",
        ),
        ("at_least: 2", "at_least: most", r"18: effects.whole.rules\[1\].if.at_least: expected an integer"),
        ("at_least: 2, ", "", r"18: effects.whole.rules\[1\].if: write a count as"),
        ("      - {is: false}\n", "", "16: effects.whole.rules: no rule matches .* for some counts"),
        ("{node: whole}", "{node: hole}", r"23: goals\[1\].node: no node 'hole'; did you mean 'whole'\?"),
        ("{node: whole}", "{node: whole, by: 4}", r"23: goals\[1\].by: step 4 is past the horizon"),
        ("{node: whole}", "{node: whole, by: 2, at: 1}", r"23: goals\[1\]: give only one of `at`, `by` and `during`"),
        ("{keep: true}", "{keep: true, p: 1}", r"14: effects.up_<line>.rules\[1\]: for line a: give exactly one of"),
        (
            "finished.fix_<line>",
            "finished.up_<line>",
            r"13: .*no parent 'finished.up_a'; did you mean 'finished.fix_a'\?",
        ),
        (
            "uses: {crews: 1}",
            "requires: {up_<line>: true}",
            "9: actions.fix_<line>.requires: for line .: .*fix_. → .* is a cycle",
        ),
        ("{crews: 1}\na", "{crews: {stock: 1, by_step: [1]}}\na", "7: resources.crews: give a number, "),
        ("  whole:", "  whole:\n    cuts: [1, 2]", "15: effects.whole: `cuts` lie between the states; give 1"),
        ("  whole:", "  whole:\n    initial: {by_step: [1]}", "16: effects.whole.initial: this is for one step"),
        (
            "  whole:",
            "  whole:\n    seen: {acuracy: 1}",
            r"16: effects.whole.seen.acuracy: .*did you mean 'accuracy'\?",
        ),
        ("  line:", "  none: []\n  line:", "3: sets.none: has too few entries"),
        ("  line:", "  twins: [a, a]\n  line:", "3: sets.twins: a member is listed twice"),
        ("  line:", "  all: 1..999999999\n  line:", "3: sets.all: has more than 100,000 members"),
    ],
)
def test_error_refers_to_unexpanded_source(old, new, message):
    assert old in GRID_MISSION
    with pytest.raises(InvalidInput, match=f"^grid.yaml:{message}"):
        parse_mission(GRID_MISSION.replace(old, new, 1), "grid.yaml")


def test_product_of_sets_above_limit_is_rejected():
    with pytest.raises(InvalidInput, match="would hold more than 4,000,000 values"):
        parse_mission("{sets: {a: 1..9999, b: 1..9999, c: 1..9999}, events: {e<a>_<b>_<c>: {p: 1}}, goals: []}")
