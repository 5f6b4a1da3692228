"""Lagrangian decomposition of a weakly coupled (PO)MDP (Hawkins, 2003; Adelman and Mersereau, 2008).

A mission is *weakly coupled* if it consists of *components* whose rewards add up, and which interact only through
linear limits on their actions. A price on each of those *coupling constraints* makes the components independent. Their
action values under the prices then select a feasible joint action.

- `partition`: the components of a network.
- `restriction`: one component as a mission of its own.
- `coupling`, `limit_automaton`: the limits between components, and those within one.
- `classes`: the flat model of each distinct component.
- `filtering`: the components' beliefs in a run.
- `subproblems`, `backups`, `belief_points`: point-based value iteration for one class under given prices.
- `relaxation`: the prices, by subgradient descent on the Lagrangian dual.
- `knapsack`, `joint_policy`: the selection of a joint action, and the simulation of that policy.
- `solver`: the solution from the initial belief, and the test of its duality gap.

A *local action* is a joint action of one component. A *slot* is one coupling constraint. Values and prices are
discounted to step 1, and the first axis of an array [step, ...] is the mission's step, whose row 0 is unused.
"""
