# Keep at least 16 of 20 trucks on the road each day, with three bays and few spare parts.
name: fleet
horizon: 14  # days

sets:
  truck:  # `wear` is the daily probability that it becomes worn, and `worn` is its initial state.
    1: &town {wear: 0.04, worn: false}
    2: *town
    3: *town
    4: *town
    5: *town
    6: *town
    7: *town
    8: *town
    9: *town
    10: {wear: 0.04, worn: true}
    11: {wear: 0.04, worn: true}
    12: {wear: 0.04, worn: true}
    13: &quarry {wear: 0.15, worn: false}
    14: *quarry
    15: *quarry
    16: *quarry
    17: *quarry
    18: {wear: 0.15, worn: true}
    19: {wear: 0.15, worn: true}
    20: {wear: 0.15, worn: true}

parameters:
  failure: {beta: [4, 16]}  # The daily probability that a worn truck breaks down. A run updates this prior.

resources:
  bays: 3
  parts: {stock: 6, deliveries: {5: 6, 10: 4}}

actions:
  service_<truck>:  # A day off the road, to undo the wear.
    requires: {prev.broken_<truck>: false}
    uses: {bays: 1, parts: 1}
    cost: 1
  repair_<truck>:
    requires: {prev.broken_<truck>: true}
    duration: 2
    uses: {bays: 1, parts: 2}
    cost: 3

effects:
  worn_<truck>:
    initial: <truck.worn>
    rules:
      - {if: {service_<truck>: true}, is: false}
      - {if: {finished.repair_<truck>: true}, is: false}
      - {if: {prev.worn_<truck>: false}, p: <truck.wear>}
      - {keep: true}
  broken_<truck>:
    rules:
      - {if: {finished.repair_<truck>: true}, is: false}
      - {if: {prev.broken_<truck>: false, prev.worn_<truck>: true, service_<truck>: false}, p: failure}
      - {keep: true}
  on_road_<truck>:
    value: not (broken_<truck> or service_<truck> or repair_<truck>)
  enough:
    value: sum([on_road_<truck>]) >= 16

# Each day with enough trucks earns 20, less the cost of the work.
objective: sum
cost_weight: 1
goals:
  - {node: enough, at: all, weight: 20}
