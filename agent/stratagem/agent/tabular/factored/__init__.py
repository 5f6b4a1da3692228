"""Value iteration for a factored MDP, on dense arrays over the product of its state variables.

No transition matrix is built. A backup applies one small factor at a time, so that it costs a few operations for each
pair of a state and a joint action, and its cost is known before it starts.

- `step_graph`: the variables of one transition, and deterministic functions of them as decision diagrams.
- `state_variables`: the state variables, without unreachable values and with equivalent values merged.
- `state_rewards`: the move of rewards to the previous step, which lets more values merge.
- `factors`: the transition factors, the rewards and the legal actions, as tables over those variables.
- `model`: the factored form of a mission.
- `backup`: the Bellman backup. `elimination` and `afterstates` are its two methods for the expectation.
- `lookahead`: the expected next value of a few states and joint actions.
- `value_iteration`: the resumable solution, with bounds on its error.

An *axis* is a state variable, by its index, or `ACTION_AXIS` for the joint action.
"""
