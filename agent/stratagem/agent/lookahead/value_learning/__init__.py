"""Approximate dynamic programming: a value function that is fitted to simulated episodes, and its greedy policy.

The simulation is vectorized. A *row* is a vector of 64 floats with one *lane* for each scenario of a *batch*. A node
has one row, a *plane*, for each of its states. Each scenario has two sets of rows: its true state, as indicators, and
its belief, as marginal probabilities. The policy reads only the belief.

The value function reads the *afterstate*: the marginals that the belief and the action predict for the end of the
step. One network therefore values all actions, and needs no expectation over their outcomes.

- `vectors`: the SIMD primitives.
- `information`, `layout`, `features`: what is hidden, the rows, and the value function's inputs.
- `instructions`, `routine_builder`, `stage_builder`, `circuit`: compile a step of the mission to `tables`.
- `scenarios`: the initial rows of a batch, from a belief's particles.
- `interpreter`, `transitions`, `filtering`, `limits`: simulate a step, update the beliefs, and check the limits.
- `network`, `greedy_policy`: the value function, and the joint action that maximizes it.
- `episodes`, `exploring_starts`, `training`: the kernels that simulate a batch, and fit the network to it.
- `simulator`, `learner`, `root_search`: evaluate and train within a budget, and select the current action.
"""
