"""Missions that several test modules edit and parse. Tests match the line numbers of the texts."""

MAX_STATE_NAMES = [f"s{index}" for index in range(256)]  # As many as a node may have.

SMALL_MISSION = """\
horizon: 3
parameters: {rate: {beta: [2, 8]}}
resources: {crews: 1}
actions:
  dig: {cost: 1, uses: {crews: 1}}
events:
  rain: {p: rate}
effects:
  hole:
    rules:
      - {if: {dig: true}, p: 0.9}
      - {p: 0}
  mud:
    parents: [rain, hole]
    table: [0, 0, 0.1, 0.8]
goals:
  - {node: hole, is: true}
"""

GRID_MISSION = """\
horizon: 3
sets:
  line:
    a: {homes: 900, feeders: [], days: 1, risk: {beta: [1, 3]}, shifts: [1, 2]}
    b: {homes: 50, feeders: [a], days: 2, risk: 0.2, shifts: 2..3}
    c: {homes: 70, feeders: [a, b], days: 1, risk: 0.5, shifts: 1}
resources: {crews: 1}
actions:
  fix_<line>: {duration: <line.days>, at: <line.shifts>, uses: {crews: 1}, after: [fix_<line.feeders>]}
effects:
  up_<line>:
    rules:
      - {if: {finished.fix_<line>: true, up_<line.feeders>: true}, p: <line.risk>}
      - {keep: true}
  whole:
    rules:
      - {if: {up_<line>: false}, p: <line.risk>}
      - {if: {at_least: 2, of: [prev.up_<line>]}, is: true}
      - {is: false}
objective: sum
goals:
  - {node: up_<line>, weight: <line.homes>}
  - {node: whole}
"""

PROMOTION_MISSION = """
    horizon: 3
    actions: {promote: {requires: {prev.errors: [low, mid]}}}
    effects:
      errors: {states: [low, mid, high], cuts: [0.01, 0.05], rules: [{p: {low: 0.5, mid: 0.3, high: 0.2}}]}
      alarm: {rules: [{if: {errors: high}, is: true}, {is: false}]}
    objective: sum
    goals: [{node: promote, at: 1..3}]
"""


def build_fleet_mission(horizon, unit_count, action):
    """Return a mission dictionary with independent units, each with a repair action whose entry is `action`."""
    rules = [{"if": {"fix_<u>": True}, "p": 0.9}, {"if": {"prev.up_<u>": True}, "p": 0.97}, {"p": 0}]
    return {
        "horizon": horizon,
        "sets": {"u": f"1..{unit_count}"},
        "actions": {"fix_<u>": action},
        "effects": {"up_<u>": {"rules": rules}},
        "objective": "sum",
        "goals": [{"node": "up_<u>"}],
    }
