# A storm has passed over a grid of twelve power lines. Restore power to the homes, with few crews and three patrols.
# The meters show where power is out, but not which lines beyond the first break are down too.
name: storm
horizon: 10  # days

sets:
  line:  # Each takes its power from its feeder. `risk` is the probability that the storm brought it down.
    north: {feeder: [], homes: 400, days: 3, risk: 0.6}
    mill: {feeder: north, homes: 900, days: 2, risk: 0.4}
    ridge: {feeder: north, homes: 150, days: 3, risk: 0.8}
    school: {feeder: mill, homes: 1200, days: 2, risk: 0.3}
    farms: {feeder: ridge, homes: 100, days: 2, risk: 0.7}
    south: {feeder: [], homes: 300, days: 2, risk: 0.5}
    harbour: {feeder: south, homes: 700, days: 3, risk: 0.7}
    market: {feeder: south, homes: 1500, days: 2, risk: 0.3}
    dunes: {feeder: harbour, homes: 200, days: 2, risk: 0.8}
    east: {feeder: [], homes: 200, days: 2, risk: 0.5}
    forest: {feeder: east, homes: 100, days: 3, risk: 0.9}
    clinic: {feeder: forest, homes: 1100, days: 2, risk: 0.4}

parameters:
  gust: {beta: [1, 24]}  # The probability that a day of gale brings an intact line down.

resources:
  crews: {by_step: [2, 2, 2, 3]}  # One more arrives on day 4.
  patrols: 3

actions:
  inspect_<line>: {uses: {patrols: 1}, cost: 20}
  repair_<line>:
    after: inspect_<line>  # A crew goes only where a patrol has made the site safe.
    requires: {gale: false}  # A repair that starts in a gale has no effect.
    duration: <line.days>
    uses: {crews: 1}
    cost: 150

events:
  gale: {p: {by_step: [0.3, 0.1, 0.1, 0.5, 0.4, 0.1]}, seen: before}  # The forecast.

effects:
  down_<line>:
    initial: <line.risk>
    seen: {when: {inspect_<line>: true}, accuracy: 0.95}
    rules:
      - {if: {finished.repair_<line>: true}, is: false}
      - {if: {gale: true, prev.down_<line>: false}, p: gust}
      - {keep: true}
  lit_<line>:
    value: not down_<line> and all([lit_<line.feeder>])

# The value is in days of power for one home, less the cost of the work in the same unit.
objective: sum
cost_weight: 1
goals:
  - {node: lit_<line>, at: all, weight: <line.homes>}
