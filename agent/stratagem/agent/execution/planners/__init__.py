"""Online planners: each selects the current step's action of a run from its belief.

- `interface`: the input, output and warm start of a planner.
- `open_loop`: open-loop feedback control.
- `belief_tree`, `rollout`: closed-loop planning by backward induction, and by Monte Carlo rollouts.
- `dynamic_programming`, `flat_policy`: closed-loop planning on the flat model of a mission with few states.
- `decomposition`: closed-loop planning for a weakly coupled mission, with prices on what its components share.
- `closed_loop`: the default planner, which chooses among those four methods.
- `lookahead_base`: what the closed-loop planners share.
- `candidate_plan`: the final evaluation that turns a plan matrix into a planner's output.
- `risk_estimation`, `risk_allocation`, `risk_control`: chance constraints over a whole run, for any planner.
"""
