"""An invalid mission is rejected with its line, its field path and a fix."""

import pytest

from stratagem.agent import InvalidInput, parse_mission
from tests.support.mission_texts import SMALL_MISSION

# The "billion laughs" document: each level has 8 aliases of the previous one.
ALIAS_BOMB = "a0: &a0 [x, x, x, x, x, x, x, x]\n" + "".join(
    f"a{level + 1}: &a{level + 1} [{f'*a{level}, ' * 8}]\n" for level in range(12)
)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("horizon", "horizn", r":1: horizn: no key 'horizn'; did you mean 'horizon'\?"),
        ("horizon: 3", "horizon: 0", ":1: horizon: must be at least 1"),
        ("horizon: 3", "horizon: soon", ":1: horizon: expected an integer"),
        ("horizon: 3", "horizon: 3\nhorizon: 4", ":2: horizon: is given twice, first on line 1"),
        ("horizon: 3", "horizon: 3\nbudget: nan", ":2: budget: must be a finite number"),
        ("horizon: 3", "horizon: 3\ncriterion: best", ":2: criterion: use snr, mean, weighted_snr or {cvar: 0.1}"),
        (
            "horizon: 3",
            "horizon: 3\ncriterion: snr\ncost_weight: 1",
            ":2: criterion: snr requires nonnegative values",
        ),
        (
            "horizon: 3",
            "horizon: 3\nobserved: {rian: true}",
            r":2: observed.rian: no node 'rian'; did you mean 'rain'\?",
        ),
        ("horizon: 3", "horizon: 3\nconstraints: [{node: mud}]", r":2: constraints\[0\]: give `min`, `max` or both"),
        ("[2, 8]", "[2]", r":2: parameters.rate.beta: has too few entries, got \[2\]; give at least 2"),
        ("[2, 8]", "[2, 0]", r":2: parameters.rate.beta\[1\]: must be positive"),
        ("{beta: [2, 8]}", "{uniform: [0.6, 0.2]}", ":2: parameters.rate: .*put the smaller first"),
        ("{beta: [2, 8]}", "{bta: [2, 8]}", r":2: parameters.rate.bta: .*did you mean 'beta'\?"),
        ("{beta: [2, 8]}", "{experts: [0.1, 0.2], weights: [1]}", ":2: parameters.rate: give one weight for each"),
        ("cost: 1,", "cost: -1,", ":5: actions.dig.cost: must be at least 0"),
        ("cost: 1,", "at: 2..4,", ":5: actions.dig.at: step 4 is past the horizon, 3"),
        ("cost: 1,", "at: 2-3,", ":5: actions.dig.at: '2-3' is not a step; write 3, .* or 2..5"),
        ("cost: 1,", "after: [dig],", ":5: actions.dig.after: dig → dig is a precedence cycle"),
        ("cost: 1,", "cost: 1, schedules: {a: {at: 1}},", ":5: actions.dig: .*remove `cost` or `schedules`"),
        ("cost: 1,", "as: evidence,", ":5: actions.dig.as: only an action with the name of an effect"),
        ("uses: {crews", "uses: {crew", r":5: actions.dig.uses.crew: no resource 'crew'; did you mean 'crews'\?"),
        ("p: rate", "p: rte", r":7: events.rain.p: no parameter 'rte'; did you mean 'rate'\?"),
        ("p: rate", "p: 30%", ":7: events.rain.p: expected a probability from 0 to 1, such as 0.3, got '30%'"),
        ("p: rate", "p: 1.5", ":7: events.rain.p: must be at most 1"),
        ("p: rate", "p: {true: 0.5, false: 0.4}", ":7: events.rain.p: these probabilities sum to 0.9"),
        ("p: rate", "states: [a, b, c], p: 0.5", ":7: events.rain.p: rain has 3 states, so one number is not enough"),
        ("{p: rate}", "{}", ":7: events.rain.p: this key is required"),
        ("  rain: {", "  dig: {p: 1}\n  rain: {", ":7: events.dig: this is also the name of an action"),
        ("{dig: true}", "{dgi: true}", r":11: effects.hole.rules\[0\].if.dgi: no parent 'dgi'; did you mean 'dig'\?"),
        (
            "{dig: true}",
            "{dig: yes}",
            r":11: effects.hole.rules\[0\].if.dig: dig has no state 'yes'; use one of: false, true",
        ),
        ("{dig: true}", "{mud: true}", r": effects.\w+: \w+ → \w+ → \w+ is a cycle within one step"),
        ("{p: 0}", "{if: {rain: true}, p: 0}", ":10: effects.hole.rules: no rule matches {dig: false, rain: false}"),
        ("{p: 0}", "{p: 0, at: 1..2}", ":10: effects.hole.rules: no rule matches {dig: false} at step 3"),
        ("0.1, 0.8]", "0.1]", ":15: effects.mud.table: has 3 entries; give one for each .*, 4 in all"),
        ("[rain, hole]", "[rain, prev.hoel]", r":14: effects.mud.parents\[1\]: .*did you mean 'prev.hole'\?"),
        ("[rain, hole]", "[rain, hole", ":15: .*from line 14.*check brackets"),
        ("    parents", "\tparents", ":14: .*no tabs"),
        ("    parents", "    initial: wet\n    parents", ":14: effects.mud.initial: mud has no state 'wet'"),
        ("is: true}", "is: true, weight: -1}", r":17: goals\[0\].weight: a negative weight requires `objective: sum`"),
        ("node: hole", "node: hol", r":17: goals\[0\].node: .*did you mean 'hole'\?"),
        ("goals:\n  - {node: hole, is: true}", "", ": goals: this key is required"),
    ],
)
def test_error_gives_line_path_and_fix(old, new, message):
    assert old in SMALL_MISSION
    with pytest.raises(InvalidInput, match=f"^small.yaml(:\\d+)?{message}"):
        parse_mission(SMALL_MISSION.replace(old, new), "small.yaml")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("- a\n- b", "expected keys and values"),
        (b"name: caf\xe9", "save it as UTF-8"),
        ("a: 1\n---\nb: 2", "several documents"),
        ("[" * 100, "nested more than"),
        ("[" * 100_000, "nest"),
        (ALIAS_BOMB, "contains more than"),
        (SMALL_MISSION.replace("horizon: 3", "horizon: 1000000"), "at most 10,000"),
        (
            "horizon: 10000\ngoals: [{node: e0}]\nevents: {"
            + "".join(f"e{index}: {{p: 1}}, " for index in range(201))
            + "}",
            "node-steps",
        ),
    ],
    ids=["empty", "list", "latin-1", "two", "deep", "deeper", "aliases", "long", "large"],
)
def test_malformed_or_oversized_document_is_rejected(text, message):
    with pytest.raises(InvalidInput, match=message):
        parse_mission(text)


def test_incomplete_rules_are_rejected_if_phases_cover_every_step():
    effect = {"phases": [{"at": 1, "table": [0.5]}], "rules": [{"if": {"prev.mud": True}, "p": 1, "at": 1}]}
    with pytest.raises(InvalidInput, match=r"effects.mud.rules: no rule matches {prev.mud: false};"):
        parse_mission({"effects": {"mud": effect}, "goals": [{"node": "mud"}]})
