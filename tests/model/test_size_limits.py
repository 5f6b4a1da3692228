"""A mission that exceeds a size limit is rejected before it is expanded."""

import pytest

from stratagem.agent import Adjustments, InvalidInput, Mission, parse_mission
from stratagem.agent.model.schema import size_limits
from stratagem.agent.model.schema.set_expansion import SetExpander
from tests.support.mission_texts import MAX_STATE_NAMES, build_fleet_mission

UNIFORM = dict.fromkeys(MAX_STATE_NAMES, 1 / len(MAX_STATE_NAMES))
BASE_MISSION = {"events": {"rain": {"p": 0.5}}, "goals": [{"node": "rain"}]}


@pytest.mark.parametrize("parse", [parse_mission, Mission.parse])
@pytest.mark.parametrize(
    ("mission", "message"),
    [
        ({"sets": {"a": "1..3000", "b": "1..3000"}, "events": {"e<a>_<b>": {"p": 1}}}, "4,000,000 values"),
        ({"sets": {"a": "1..900", "b": "1..900"}, "events": {"e<a>_<b>": {"p": 1}}}, "nodes"),
        ({"sets": {f"a{index}": "1..100000" for index in range(11)}}, "1,000,000 members"),
        (build_fleet_mission(10_000, 101, {}), "2,000,000 node-steps"),
    ],
)
def test_oversized_sets_are_rejected_before_expansion(monkeypatch, parse, mission, message):
    monkeypatch.delattr(SetExpander, "expand_mission")
    with pytest.raises(InvalidInput, match=message):
        parse(BASE_MISSION | mission)


class AccessCountingList(list):
    """A list that counts how often an item is read by index, which the expander does once for each repetition."""

    access_count = 0

    def __getitem__(self, index):
        self.access_count += 1
        return super().__getitem__(index)


def test_nested_repetition_is_rejected_after_one_outer_member():
    predecessors = AccessCountingList(["y<b>"])
    with pytest.raises(InvalidInput, match="4,000,000 values"):
        parse_mission(
            BASE_MISSION | {"sets": {"a": "1..3000", "b": "1..3000"}, "actions": {"x<a>": {"after": predecessors}}}
        )
    assert predecessors.access_count == 3000


def test_node_step_limit_uses_overridden_horizon():
    mission = parse_mission(build_fleet_mission(10_000, 101, {}), adjustments=Adjustments(set={"horizon": "2"}))
    assert mission.horizon == 2


@pytest.mark.parametrize(
    ("mission", "message"),
    [
        ({"actions": {"x": {"at": ["1..10000"] * 501}}}, "actions.x.at: .* 5,000,000 steps"),
        ({"actions": {f"x{index}": {"states": MAX_STATE_NAMES} for index in range(2)}}, "more than 4,000,000"),
        (
            {"actions": {f"x{index}": {"states": MAX_STATE_NAMES, "at": 1} for index in range(20)}},
            "more than 50,000,000",
        ),
        ({"events": {"rain": {"states": MAX_STATE_NAMES, "p": UNIFORM, "once": "1..10000"}}}, "20,000,000 entries"),
    ],
)
def test_error_names_exceeded_limit(mission, message):
    with pytest.raises(InvalidInput, match=message):
        parse_mission(BASE_MISSION | {"horizon": 10_000} | mission)


def test_listed_steps_are_counted_for_each_mission_separately(monkeypatch):
    monkeypatch.setattr(size_limits, "MAX_LISTED_STEPS", 10)
    for _ in range(2):
        parse_mission(build_fleet_mission(5, 2, {"at": "1..5"}))
    with pytest.raises(InvalidInput, match="more than 10 steps"):
        parse_mission(build_fleet_mission(5, 3, {"at": "1..5"}))


def test_time_varying_tables_count_once_for_each_phase(monkeypatch):
    monkeypatch.setattr(size_limits, "MAX_STORED_ENTRIES", 100)
    parse_mission(BASE_MISSION | {"horizon": 60, "events": {"rain": {"p": {"by_step": [0.1, 0.2] * 30}}}})
    with pytest.raises(InvalidInput, match="more than 100 entries"):
        parse_mission(
            BASE_MISSION | {"horizon": 60, "events": {"rain": {"p": {"by_step": [step / 60 for step in range(60)]}}}}
        )
