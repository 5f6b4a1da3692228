"""Overrides (`Adjustments`) change a mission as an edit of its source would."""

import pytest

from stratagem.agent import Adjustments, InvalidInput, parse_mission
from stratagem.agent.model.lowering.compiler import compile_mission
from tests.support.mission_texts import GRID_MISSION


@pytest.mark.parametrize(
    ("adjustments", "old", "new"),
    [
        ({"set": {"budget": "40"}}, "horizon: 3", "horizon: 3\nbudget: 40"),
        ({"set": {"horizon": 5}}, "horizon: 3", "horizon: 5"),
        ({"set": {"objective": ""}}, "objective: sum", ""),
        ({"set": {"resources.crews": "{stock: 2}"}}, "resources: {crews: 1}", "resources: {crews: {stock: 2}}"),
        ({"set": {"crews": 2}}, "resources: {crews: 1}", "resources: {crews: 2}"),
        ({"set": {"sets.line.b.homes": "51"}}, "homes: 50", "homes: 51"),
        ({"set": {"goals[1].weight": "51"}}, "homes: 50", "homes: 51"),
        ({"set": {"actions.fix_b.duration": "3"}}, "days: 2", "days: 3"),
        ({"set": {"actions.fix_<line>.cost": "<line.homes>"}}, "{duration:", "{cost: <line.homes>, duration:"),
        ({"initial": {"whole": "true"}}, "  whole:", "  whole:\n    initial: true"),
        ({"initial": {"up_<line>": True}}, "  up_<line>:", "  up_<line>:\n    initial: true"),
    ],
)
def test_override_equals_edit_of_source(adjustments, old, new):
    assert old in GRID_MISSION
    adjusted = parse_mission(GRID_MISSION, adjustments=Adjustments(**adjustments))
    assert compile_mission(adjusted) is compile_mission(parse_mission(GRID_MISSION.replace(old, new)))


@pytest.mark.parametrize("field_path", ["crews", "resources.crews", "crews.stock"])
def test_numeric_override_of_stock_keeps_deliveries(field_path):
    text = GRID_MISSION.replace("resources: {crews: 1}", "resources: {crews: {stock: 1, deliveries: {2..3: 4}}}")
    supply = parse_mission(text, adjustments=Adjustments(set={field_path: "2"})).resources["crews"]
    assert (supply.stock, supply.deliveries) == (2, {2: 4, 3: 4})


def test_override_does_not_change_yaml_aliases():
    text = "{events: {a: &template {p: 0.5}, b: *template}, goals: [{node: a}]}"
    events = parse_mission(text, adjustments=Adjustments(set={"events.a.p": 0.1})).events
    assert (events["a"].p, events["b"].p) == (0.1, 0.5)


@pytest.mark.parametrize(
    ("adjustments", "message"),
    [
        ({"set": {"budgte": "4"}}, r"set budgte: no key 'budgte'; did you mean 'budget'\?"),
        ({"set": {"budget": "lots"}}, "set budget: budget: expected a number"),
        (
            {"set": {"resources.crew": "4"}},
            r"set resources.crew: resources: no resource 'crew'; did you mean 'crews'\?",
        ),
        ({"set": {"actions.fix_a.cots": "4"}}, r"set actions.fix_a.cots: .*did you mean 'cost'\?"),
        ({"set": {"goals[9].weight": "4"}}, r"set goals\[9\].weight: goals: expected a zero-based index below 4"),
        ({"set": {"sets.line.a.hoems": "4"}}, r"set sets.line.a.hoems: .*did you mean 'homes'\?"),
        ({"set": {"whole": "4"}}, "set whole: the path needs its section; use effects.whole"),
        ({"set": {"horizon": "2"}}, "grid.yaml:9: actions.fix_<line>.at: for line b: step 3 is past the horizon"),
        ({"initial": {"up_d": "true"}}, "initial up_d: no effect 'up_d'"),
        ({"initial": {"up_a": "on"}}, "initial up_a: effects.up_a.initial: up_a has no state 'on'"),
        ({"initial": {"fix_a": "true"}}, "initial fix_a: only an effect has an initial state"),
    ],
)
def test_error_names_invalid_override(adjustments, message):
    with pytest.raises(InvalidInput, match=f"^{message}"):
        parse_mission(GRID_MISSION, "grid.yaml", Adjustments(**adjustments))
