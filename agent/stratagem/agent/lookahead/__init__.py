"""Closed-loop planning algorithms for a compiled mission, which is a finite-horizon POMDP.

- `belief_tree`: the optimal policy of a small mission, by backward induction over its reachable beliefs.
- `decomposition`: Lagrangian relaxation of a mission whose components share only resources.
- `rollout`: bit-parallel Monte Carlo evaluation of policies.
- `policies`: the search for a base policy in the form of a decision list.
- `policy_improvement`: the selection of the current action by rollouts of that base policy.
- `resolution`: the smallest gain that sampling can establish.
- `mission_simulator`: the mission as a generative model.

`execution.planners` combines these into online planners.
"""
