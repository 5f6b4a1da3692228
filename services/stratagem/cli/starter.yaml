# yaml-language-server: $schema=mission.schema.json
#
# An example mission to edit: repair two roofs before the rain gets in.
# After each change, `stratagem check` reports errors and warnings, and `stratagem plan` finds the best plan.
name: roofs
horizon: 5                      # Steps run from 1 to 5. The order within a step is events, actions, effects.

sets:                           # An entry that contains <roof> is repeated for each member.
  roof:
    barn: {worth: 4, days: 1}
    house: {worth: 10, days: 2}

parameters:
  skill: {beta: [8, 2]}         # A Beta prior with mean 0.8, as after ten repairs. A run updates it.

resources:
  crews: 1                      # Renewable: available again at every step.
  tarps: {stock: 1, deliveries: {3: 1}}   # Consumable.

actions:                        # The decision variables.
  mend_<roof>:
    duration: <roof.days>
    cost: 1
    uses: {crews: 1}
    requires: {prev.sound_<roof>: false}   # Otherwise the action has no effect.
  cover_<roof>: {cost: 0.2, uses: {tarps: 1}}

events:                         # The exogenous random variables.
  rain: {p: {by_step: [0.2, 0.5, 0.7, 0.3]}, seen: before}   # A forecast; the last entry repeats.

effects:                        # The state variables. A node is false or true, unless it lists its `states`.
  sound_<roof>:
    rules:                      # The first matching rule applies.
      - {if: {finished.mend_<roof>: true}, p: skill}
      - {keep: true}            # Keep the state of the previous step.
  dry_<roof>:
    rules:
      - {if: {rain: true, sound_<roof>: false, cover_<roof>: false}, p: 0.6}
      - {is: true}

goals:
  - {node: dry_<roof>, during: 1..5, weight: <roof.worth>}   # Or `at: 5`, or `by: 5`.
  - {node: sound_<roof>, by: 4, weight: 2}
objective: sum                  # The weighted sum of the goal probabilities. With `all`, the probability that all hold.
cost_weight: 1                  # The reduction of the objective per unit of cost.
budget: 4
